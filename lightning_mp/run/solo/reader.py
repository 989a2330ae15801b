"""The mode of a rank that is solo: it fetches each sharded tensor when it is used, and frees it afterwards."""

import gc
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd import Function

from lightning_mp._compat.autograd import direct, node_class
from lightning_mp._compat.dispatch import in_fake_mode, tree_leaves, unobserved
from lightning_mp._compat.recomputation import unrecorded
from lightning_mp._compat.tensors import storage_users, version_of
from lightning_mp.comm import call_sites
from lightning_mp.comm.group import Group
from lightning_mp.run.solo.calls import run_solo
from lightning_mp.tensor import mirrors
from lightning_mp.tensor.calls import uses_values
from lightning_mp.tensor.fingerprints import Fingerprint, fingerprint
from lightning_mp.tensor.geometry import Geometry, blank_like, order_of_root, root_of
from lightning_mp.tensor.mode import Mode, Order
from lightning_mp.tensor.parameters import replace
from lightning_mp.tensor.records import record_of
from lightning_mp.tensor.redistribute import tracked
from lightning_mp.tensor.rules.autograd import run_hooks
from lightning_mp.tensor.sharded import ReplicatedView, ShardedTensor, base_of, full_tensor, ordinary, reinterpret
from lightning_mp.tensor.swap import become

if TYPE_CHECKING:
    from lightning_mp.run.solo.gate import Gate

_MIXED_GRAPH = (
    "A training step's backward pass led into a forward pass that this rank had made alone, or on other inputs than "
    "the other ranks of its replica. Detach that result, or compute it in the step."
)


class NotKept(RuntimeError):
    """The other ranks no longer have their shards of a tensor."""


class _Fetched(Function):
    """Puts a fetched tensor into the graph. Its gradient goes to `leaf`, a placeholder for the sharded tensor."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor, value: list[Tensor], problem: str | None) -> Tensor:
        ctx.leaf, ctx.problem = leaf, problem
        return value.pop()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        if ctx.problem:
            raise RuntimeError(ctx.problem)
        return grad, None, None


class _Copy:
    """A fetched tensor whose raw memory the user has asked for."""

    def __init__(self, value: Tensor, label: str, is_owned: bool) -> None:
        self.value, self.label, self.is_owned, self.place = value, label, is_owned, call_sites.users_call_site()
        self.bits, self._own_users = mirrors.checksum(value), storage_users(value)
        self.has_address = False  # with a bare address, nobody can tell whether it is still in use

    def is_held(self) -> bool:
        return storage_users(self.value) > self._own_users


class Reader(Mode):
    """This rank runs code by itself. The others send it their shards, and it cannot edit those."""

    def __init__(self, gate: "Gate") -> None:
        self._gate = gate
        self._leaves: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._gradients: weakref.WeakValueDictionary[int, ShardedTensor] = weakref.WeakValueDictionary()
        self._copies: dict[str, _Copy] = {}
        self.gradient_call_site: str | None = None  # the call site where this rank last changed gradients solo

    # Calls

    def intercepts(self, func: Callable, args: tuple, tensors: list[Tensor]) -> bool:
        return uses_values(func, args)

    def run_call(
        self, func: Callable, args: tuple, kwargs: dict, tensors: list[Tensor], proceed: Callable[[], Any]
    ) -> Any:
        return run_solo(self, func, args, kwargs)

    def before_collective(self, group: Group, tag: str) -> None:
        self._gate.before_collective(group, tag)

    # Values

    def memory_order(self, tensor: ShardedTensor, local_order: Order) -> Order:
        return local_order

    def deepcopy(self, tensor: ShardedTensor) -> Tensor:
        return ordinary(tensor, full_tensor(tensor.detach()))

    def all_gather(self, tensor: ShardedTensor, tag: str, order: Order) -> Tensor:
        """Fetches the full tensor, which only this rank receives."""
        with unobserved(), torch.no_grad():
            if tensor.lineage is None or not tensor.lineage.calls:
                value = self._fetch(tensor, order)
            else:
                layout = order or tuple(range(tensor.ndim))
                value = torch.empty_permuted(tensor.shape, layout, dtype=tensor.dtype, device=tensor.device)
                value.copy_(self._within(self._fetch_root(tensor), tensor))
        if not tracked(tensor):
            return value
        problem = (
            f"All ranks computed {tensor.label} together, so one rank alone cannot follow its gradient back. Let that "
            "rank make the forward pass alone too, or all make the backward pass."
        )
        return direct(_Fetched)(self._leaf_for(tensor), [value], None if tensor.is_leaf else problem)

    def _fetch(self, tensor: ShardedTensor, order: tuple[int, ...] | None) -> Tensor:
        self._drop_copies()
        record = record_of(tensor)
        value = None if record is None else self._gate.fetch(record.name, order)
        if value is None:
            raise NotKept(
                f"Only this rank still has its shard of {tensor.label}, so it cannot gather it. Keep what a "
                "training step computes on all ranks, or return it from the step. Of a weight, keep a `.clone()`."
            )
        return value

    def _fetch_root(self, tensor: ShardedTensor | ReplicatedView) -> Tensor:
        root = root_of(tensor)
        return self._fetch(root, order_of_root(root, None))

    @staticmethod
    def _within(root: Tensor, view: ShardedTensor | ReplicatedView) -> Tensor:
        return reinterpret(root, Geometry.of(blank_like(view, None)), view.dtype, view.is_conj(), view.is_neg())

    # Gradients: they are full tensors and this rank's own, as under DDP

    def gradient(self, tensor: ShardedTensor) -> ShardedTensor:
        """Returns the wrapped gradient.

        It is cached weakly, so that the other ranks keep their shards only while it is used.
        """
        gradient = self._gradients.get(id(tensor))
        if gradient is None or gradient.local is not tensor.local.grad:
            gradient = self._gradients[id(tensor)] = tensor.wrapped_gradient()
            with unobserved():
                self._gate.names.note_gradient(tensor, gradient)
        return gradient

    def again(self) -> AbstractContextManager:
        """Returns the context in which a solo call is recomputed for its backward pass."""
        if self._gate.in_lockstep:
            self.reject(_MIXED_GRAPH)
        return self._gate.solo()

    def is_in_own_graph(self, operands: Any) -> bool:
        """Returns whether a backward pass from the operands would reach a tensor that this rank has fetched."""
        nodes = [t.grad_fn for t in tree_leaves(operands) if type(t) is Tensor and t.grad_fn] if self._leaves else []
        seen = set(nodes)
        for node in nodes:
            following = {each for each, _ in node.next_functions if each is not None} - seen
            nodes += following
            seen |= following
        return any(isinstance(node, node_class(_Fetched)) for node in nodes)

    def in_graph(self, tensor: Tensor) -> Tensor:
        """Returns the leaf that replaces `tensor` among the inputs of `autograd.grad`."""
        if not isinstance(tensor, (ShardedTensor, ReplicatedView)):
            return tensor
        if not self._leaves:
            self._gate.mesh.health.fail(
                f"This rank alone asked for a gradient with respect to {tensor.label}, in a forward pass that all "
                "ranks made together. Let it make the forward pass alone too, or all make the backward pass."
            )
        return self._leaf_for(base_of(tensor)) if tensor.requires_grad else torch.zeros(())

    def _leaf_for(self, tensor: ShardedTensor) -> Tensor:
        """Returns a leaf with the tensor's full shape and no memory, which lives as long as the graph."""
        leaf = self._leaves.get(id(tensor))
        if leaf is None:
            with torch.inference_mode(False), unobserved():
                leaf = tensor.local.new_zeros(()).expand(tensor.shape).requires_grad_()
            leaf.register_hook(lambda grad: run_hooks(getattr(tensor, "hooks", (None, None))[0], grad))
            leaf.register_post_accumulate_grad_hook(lambda each: self._accumulate(tensor, each))
            self._leaves[id(tensor)] = leaf
        return leaf

    def _accumulate(self, tensor: ShardedTensor, leaf: Tensor) -> None:
        if self._gate.in_lockstep:
            self.reject(_MIXED_GRAPH)
        grad, before, leaf.grad = leaf.grad, tensor.grad, None
        assert grad is not None
        if isinstance(before, ShardedTensor):
            before = self.all_gather(before, "a gradient", None)
        self._set_gradient(tensor, grad if before is None else grad + before)
        for hook in list((getattr(tensor, "hooks", (None, None))[1] or {}).values()):
            hook(tensor)

    def _set_gradient(self, tensor: ShardedTensor, value: Tensor | None) -> None:
        tensor.own_grad = value if not isinstance(value, (ShardedTensor, ReplicatedView)) else value.gathered()
        if value is None:
            tensor.local.grad = tensor.last_grad = tensor.sparse_grad = None
        self.gradient_call_site = call_sites.users_call_site()

    def describe_gradients(self, module: nn.Module, with_values: bool) -> dict[str, Fingerprint]:
        """Returns a fingerprint of each gradient for the ranks to compare. A solo gradient equals no other rank's."""
        found = {}
        for name, parameter in module.named_parameters():
            if isinstance(parameter, ShardedTensor):
                is_own, is_set = parameter.own_grad is not None, parameter.local.grad is not None
                known = is_set if parameter.sparse_grad is None else parameter.sparse_grad
                found[name] = fingerprint(f"of rank {self._gate.mesh.world.rank}" if is_own else known)
            else:
                found[name] = fingerprint(parameter.grad if with_values else parameter.grad is not None)
        return found

    # Edits

    def try_assign(self, tensor: Any, field: str, value: Any) -> bool:
        if field == "grad":
            self._set_gradient(tensor, value)
        else:
            if isinstance(tensor, (ShardedTensor, ReplicatedView)):
                self.make_own(tensor)
            tensor.data = full_tensor(value.detach(), "`.data`")
        return True

    def make_edit_check(self, tensor: ShardedTensor, full: Tensor, compares_values: bool) -> Callable[[], None]:
        def state() -> tuple:
            with unrecorded():
                bits = mirrors.checksum(full) if compares_values and not in_fake_mode() else None
            return version_of(full), Geometry.of(full), bits

        before = state()
        return lambda: None if state() == before else self.reject_edit(tensor.label)

    def make_own(self, tensor: ShardedTensor | ReplicatedView) -> None:
        """Makes a copy or an activation an ordinary tensor on this rank, with all that shares its memory."""
        names, record = self._gate.names, record_of(tensor)
        if names.is_owned(tensor):
            self.reject_edit(tensor.label)
        sharing = [each for each in tensor.context.live if record_of(each) is record]
        with unobserved(), torch.inference_mode(False), torch.no_grad():
            root = self._fetch_root(tensor)
            values = [self._within(root, each).data for each in sharing]
            for each in sharing:
                names.forget_holder(each)
            for each, value in zip(sharing, values):
                if isinstance(each, nn.Parameter):
                    replace(each, value)
                else:
                    become(each, value.requires_grad_(each.requires_grad and each.is_leaf))

    def reject_edit(self, label: str, place: str | None = None) -> NoReturn:
        self._gate.mesh.health.fail(
            f"This rank edited {label}{call_sites.aside(place)}, and the others did not, or with other values. "
            "It is sharded, so that would change only a part of it. Make every edit on all ranks, not under "
            "`is_global_zero`, and not with random numbers after code on some ranks only has drawn some. To divide an "
            "optimizer's work among the ranks, use shard_optimizer=True.",
            has_call_site=place is not None,
        )

    def reject(self, message: str) -> NoReturn:
        self._gate.mesh.health.fail(message)

    # Raw memory

    def memory(self, tensor: ShardedTensor | ReplicatedView, wants_address: bool) -> Tensor:
        """Returns an ordinary tensor in a full copy of the memory.

        The copy is reused until the ranks re-enter lockstep.
        """
        record = record_of(tensor)
        with unobserved(), torch.inference_mode(False), torch.no_grad():
            copy = None if record is None else self._copies.get(record.name)
            if copy is None:
                value = self._fetch_root(tensor)
                assert record is not None
                copy = self._copies[record.name] = _Copy(value, tensor.label, record.is_owned)
            copy.has_address |= wants_address
            return self._within(copy.value, tensor)

    def check_memory(self) -> None:
        for copy in self._copies.values():
            self._check(copy)

    def release(self, is_checked: bool = True) -> None:
        """Drops the copies, since the tensors may now change. Those that `mirror_copies` will need stay."""
        if not is_checked:
            self.check_memory()
        self._copies = {name: copy for name, copy in self._copies.items() if copy.is_owned and copy.is_held()}

    def mirror_copies(self) -> None:
        """Turns each copy that the user still holds into a mirror on all ranks, before weights or their state can
        change.
        """
        if not any(copy.is_owned and copy.is_held() for copy in self._copies.values()):
            return
        self.check_memory()
        gc.collect()  # an exporter leaves reference cycles behind
        for name in [name for name, copy in self._copies.items() if copy.is_owned and copy.is_held()]:
            self._gate.mirror(name, self._copies[name].value.stride())

    def take_copy(self, name: str) -> Tensor:
        return self._copies.pop(name).value

    def _drop_copies(self) -> None:
        for name in [name for name, copy in self._copies.items() if not copy.has_address and not copy.is_held()]:
            self._check(self._copies.pop(name))

    def _check(self, copy: _Copy) -> None:
        with unobserved():
            if mirrors.checksum(copy.value) != copy.bits:
                self.reject_edit(f"the memory of {copy.label}", copy.place)
