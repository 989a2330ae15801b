"""The tensor classes, and the functions that wrap and gather them.

The classes have the full shape but no storage. So C++ code cannot mistake a shard for the full tensor: it reaches
`__torch_dispatch__`, which gathers or raises. `dispatch.py` adds that method, and `parameters.py` adds `.data`.
"""

import copy
import math
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_mp._compat.dispatch import in_fake_mode
from lightning_mp._compat.dynamo import breaks_the_graph, count_edits
from lightning_mp._compat.recomputation import unrecorded
from lightning_mp._compat.tensors import (
    GRADIENT_ATTRIBUTES,
    has_storage,
    looks_channels_last,
    negative_view,
    without_storage,
)
from lightning_mp.comm import call_sites
from lightning_mp.tensor import mirrors, ranges, sparse
from lightning_mp.tensor.context import Context, context_of
from lightning_mp.tensor.placement import Copied, Replicate, Shard
from lightning_mp.tensor.redistribute import redistribute, tracked

_UNVERSIONED = "_lightning_mp_unversioned"


class Proxy(Tensor):
    """The base class of tensors that stand for a full tensor. Frequently read attributes bypass dispatch."""

    local: Tensor
    sizes: torch.Size
    context: Any = None  # the mesh's `Context`, or None for a tensor that is still in a checkpoint
    label: str = "a sharded tensor"  # names the weight that it derives from, in errors and collectives' tags
    call_digest: int | None = None  # a digest of the calls that produced it: see `consistency.py`
    is_noted: bool = False  # whether it has been offered a name: see `records.py`

    __setattr__ = object.__setattr__  # bypasses the patch in `bypasses.py`, which is for ordinary tensors

    def __init_subclass__(cls) -> None:
        cls.__module__ = "torch"  # Libraries such as opt_einsum choose their backend by it.

    shape = property(lambda self: self.sizes)  # type: ignore[assignment]
    ndim = property(lambda self: len(self.sizes))  # type: ignore[assignment]
    dtype = property(lambda self: self.local.dtype)  # type: ignore[assignment]
    device = property(lambda self: self.local.device)  # type: ignore[assignment]
    is_sparse = property(lambda self: False)  # type: ignore[assignment]

    def dim(self) -> int:
        return len(self.sizes)

    def size(self, dim: Any = None) -> Any:
        return self.sizes if dim is None else self.sizes[dim]

    def numel(self) -> int:
        return math.prod(self.sizes)

    def gathered(self) -> Tensor:
        return full_tensor(self)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        """Shows the local shard. It is never a collective, since debuggers and loggers print on one rank."""
        return f"{type(self).__name__}(shape={tuple(self.sizes)}, this rank's part: {self.local!r})"

    def __format__(self, spec: str) -> str:
        return format(full_tensor(self), spec) if spec or not self.sizes else repr(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return ordinary(self, full_tensor(self.detach())).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict) -> Tensor:
        return full_tensor(self.detach()).clone()


class Root(NamedTuple):
    """Describes the tensor that owns a view's memory: where its shard lies in the storage, and what it is."""

    sharding: Shard
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int
    is_of_parameter: bool
    is_gradient: bool
    number: int


class Lineage(NamedTuple):
    """A view's root, and the view calls that lead from it. It holds no tensor, and so keeps no graph alive."""

    root: Root
    calls: tuple[tuple[Callable, tuple, dict, int | None], ...]

    @classmethod
    def starting_at(cls, tensor: "ShardedTensor", gradient_of: Tensor | None = None) -> "Lineage":
        local: Any = tensor.local
        flags = type(tensor if gradient_of is None else gradient_of) is ShardedParameter, gradient_of is not None
        root = tensor.sharding, local.shape, local.stride(), local.storage_offset(), *flags, tensor.number
        return tuple.__new__(cls, (tuple.__new__(Root, root), ()))  # this hot path skips the constructors


class ShardedTensor(Proxy):
    """A tensor of which each rank stores one shard. `local` is that shard, and it is what autograd sees."""

    sharding: Shard
    lineage: Lineage | None = None
    gathers_output: bool = False  # set on the weight of a column-parallel layer that feeds no row-parallel one
    reshaped_from: tuple[int, ...] = ()  # a matrix's shape before a reshape; unlike `lineage`, it is equal on all ranks
    last_grad: Tensor | None = None  # caches the wrapped gradient, which optimizers read several times a step
    own_grad: Tensor | None = None  # a full gradient from a backward pass that only this rank ran
    sparse_grad: Tensor | None = None  # replicated on every rank: see `sparse.py`
    number: int = 0  # a serial number, which restarts whenever the ranks enter lockstep

    is_leaf = property(lambda self: self.local.is_leaf)  # type: ignore[assignment]
    requires_grad = property(  # type: ignore[assignment]
        lambda self: self.local.requires_grad, lambda self, flag: self.local.requires_grad_(flag)
    )

    @property
    def grad_fn(self) -> Any:  # type: ignore[override]
        node = self.local.grad_fn
        return node if node is None or not self.context.modes else _node_of_mode(self) or node

    @property
    def scatters_output(self) -> bool:
        """Whether this is the weight of a row-parallel layer that reduce-scatters its output by tokens."""
        return self.label in self.context.by_tokens

    def as_lineage(self) -> Lineage:
        """Returns the lineage for an alias of this tensor, such as `detach` gives."""
        return self.lineage or Lineage.starting_at(self)

    def make_view(self, lineage: Lineage) -> None:
        """Marks a new tensor as a view. Views get no serial number, since ranks may differ in which views they make."""
        self.lineage = lineage
        self.context.made -= 1

    def is_of_parameter(self) -> bool:
        """Returns whether its memory is that of a parameter or of a parameter's gradient."""
        return isinstance(self, ShardedParameter) or (self.lineage is not None and self.lineage.root.is_of_parameter)

    @property  # type: ignore[override]
    def grad(self) -> Tensor | None:
        grad, context = self.local.grad, self.context
        if self.own_grad is not None:
            return self.own_grad
        if self.sparse_grad is not None or (grad is not None and grad.is_sparse and sparse.is_allowed(self)):
            sparse.settle(self)  # a user's hook may run before the one from `sparse.allow`
            grad = self.local.grad
            if grad is None:
                return self.sparse_grad
        if grad is None:
            self.last_grad = None
            return None
        for mode in context.modes:
            if (found := mode.gradient(self)) is not None:
                return found
        if getattr(self.last_grad, "local", None) is not grad:
            self.last_grad = self.wrapped_gradient()
        return self.last_grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if value is not None and value.shape != self.sizes:
            raise RuntimeError(f"assigned a gradient of shape {tuple(value.shape)} to a tensor of {tuple(self.sizes)}")
        for mode in self.context.modes:
            if mode.try_assign(self, "grad", value):
                return
        if value is None and self.context.gradient_memory is not None:
            self.context.gradient_memory.keep(self.local)
        for mode in self.context.modes:
            mode.before_assigning(self, "grad", value)
        self.sparse_grad = value if value is not None and value.is_sparse else None
        value = value if self.sparse_grad is None else None
        self.local.grad = None if value is None else own_part(value, self.sharding)
        self.last_grad = self.own_grad = None
        note_assignment(self, "grad", value)

    def wrapped_gradient(self) -> "ShardedTensor":
        assert self.local.grad is not None
        wrapped = wrap(self.local.grad, self.sharding, label=f"the gradient of {self.label}")
        wrapped.make_view(Lineage.starting_at(wrapped, self))
        return wrapped

    def __copy__(self) -> Tensor:
        twin = wrap(self.local.detach().requires_grad_(self.requires_grad), self.sharding, type(self), self.label)
        twin.make_view(self.as_lineage())
        return twin

    def __deepcopy__(self, memo: dict) -> Tensor:
        if self.context.undecided is not None:
            return self.context.undecided.decide(partial(self.__deepcopy__, memo), "copying", self)
        for mode in self.context.modes:
            if (found := mode.deepcopy(self)) is not None:
                memo[id(self)] = found
                return found
        local = copy.deepcopy(local_tensor(self).data, memo)
        twin = memo[id(self)] = wrap(local, self.sharding, type(self), self.label)
        twin.requires_grad, twin.gathers_output = self.requires_grad, self.gathers_output
        if self.lineage is not None:
            twin.lineage = self.lineage._replace(root=self.lineage.root._replace(number=twin.number))
        if isinstance(self, ShardedParameter):
            self.copies = (*(ref for ref in self.copies if ref() is not None), weakref.ref(twin))
            if self.own_class is not None:
                vars(twin).update(copy.deepcopy(users_attributes(self), memo), own_class=self.own_class)
        return twin


setattr(ShardedTensor, GRADIENT_ATTRIBUTES[1], vars(ShardedTensor)["grad"])


class ShardedParameter(ShardedTensor, nn.Parameter):
    """The user's own Parameter object, while it is sharded."""

    hooks: tuple[dict | None, dict | None] = (None, None)  # the user's gradient hooks and post-accumulate hooks
    copies: tuple[weakref.ref, ...] = ()  # its deep copies, which are resharded with it so that averaging is local
    own_class: type | None = None  # a library's subclass of Parameter, which it has again once it is unsharded

    @property  # type: ignore[override]
    def __class__(self) -> type:
        """Libraries know their own parameters by `isinstance` or by the class's name."""
        return self.own_class or ShardedParameter

    @__class__.setter
    def __class__(self, cls: type) -> None:
        vars(object)["__class__"].__set__(self, cls)


SHARDED_TYPES = (ShardedTensor, ShardedParameter)  # `isinstance` is slow for a tensor of another class


class ReplicatedView(Proxy):
    """A view of a sharded tensor that no cut describes, such as `weight[::2]`. Each use gathers the base."""

    base: ShardedTensor
    order: tuple[int, ...] | None  # the memory order in which the base is gathered
    geometry: Any  # the view's shape, strides and offset within the gathered base
    on_one_device: Any  # the shape, strides and offset that it would have on one device
    kind: tuple[torch.dtype, bool, bool]  # its dtype, conjugate bit and negative bit
    cache: tuple[int, Tensor] | None = None  # the base's version and its gathered value

    dtype = property(lambda self: self.kind[0])  # type: ignore[assignment]
    requires_grad = property(  # type: ignore[assignment]
        lambda self: self.local.requires_grad, lambda self, flag: self.requires_grad_(flag)
    )
    is_leaf = property(lambda self: not self.local.requires_grad)  # type: ignore[assignment]

    @property
    def grad_fn(self) -> Any:  # type: ignore[override]
        """Returns a real node even for a view of a leaf, since torch finds a leaf's AccumulateGrad node through one."""
        if self.local.grad_fn is not None or not self.local.requires_grad:
            return self.base.grad_fn
        return _node_of_mode(self.base) or node_of_view(self.local)

    def is_conj(self) -> bool:
        return self.kind[1]

    def is_neg(self) -> bool:
        return self.kind[2]

    def cached_base(self) -> Tensor | None:
        if self.cache is not None and self.cache[0] == count_edits(self.local) and trusts_version(self.local):
            return self.cache[1]
        return None

    def gathered_base(self, tag: str) -> Tensor:
        cached = self.cached_base()
        return all_gather(self.base, tag, self.order) if cached is None else cached

    def within(self, gathered_base: Tensor) -> Tensor:
        return reinterpret(gathered_base, self.geometry, *self.kind)


def base_of(tensor: Any) -> ShardedTensor:
    """Returns the sharded tensor that a `ReplicatedView` is a view of. Any other tensor is returned as it is."""
    return tensor.base if isinstance(tensor, ReplicatedView) else tensor


def is_gradient(tensor: Any) -> bool:
    """Returns whether a sharded tensor is a `.grad`, or a view of one."""
    lineage = base_of(tensor).lineage
    return lineage is not None and lineage.root.is_gradient


def autograd_leaf(tensor: ShardedTensor, exposed: bool) -> tuple[Tensor, Shard | None] | None:
    """Asks the modes: see `Mode.autograd_leaf`."""
    return next(filter(None, (mode.autograd_leaf(tensor, exposed) for mode in tensor.context.modes)), None)


def _node_of_mode(view: ShardedTensor) -> Any:
    """Returns the `grad_fn` for a view whose gradient a mode collects at a leaf of its own, and otherwise None."""
    found = autograd_leaf(view, exposed=True)
    return found and node_of_view(found[0])


def node_of_view(leaf: Tensor) -> Any:
    with torch.inference_mode(False), torch.enable_grad(), unrecorded():
        return leaf.view_as(leaf).grad_fn


def reinterpret(memory: Tensor, geometry: Any, dtype: torch.dtype, conj: bool, neg: bool) -> Tensor:
    """Returns a view with the given geometry, dtype and bits into a tensor that fills its storage."""
    if dtype != memory.dtype:
        count = memory.nbytes // max(dtype.itemsize, memory.itemsize) * max(dtype.itemsize // memory.itemsize, 1)
        flat = memory.as_strided((count,), (1,), 0)
        if flat.is_complex() and dtype == flat.dtype.to_real():
            memory = torch.view_as_real(flat)
        elif dtype.is_complex and dtype.to_real() == flat.dtype:
            memory = torch.view_as_complex(flat.view(-1, 2))
        else:
            memory = flat.view(dtype)
    view = memory.as_strided(*geometry)
    view = view.conj() if conj else view
    return negative_view(view) if neg else view


def distrust_version(local: Tensor) -> None:
    """Notes that the shard may from now on be edited without its version counter rising."""
    if has_storage(local) and not in_fake_mode():
        vars(local.untyped_storage())[_UNVERSIONED] = True


def trusts_version(local: Tensor) -> bool:
    return in_fake_mode() or _UNVERSIONED not in vars(local.untyped_storage())


class LazyTensor(Proxy):
    """A tensor that is still in its checkpoint. Copying it into a sharded tensor reads only the local shard."""

    read: Callable[[], Tensor]
    read_part: Callable[[Shard], Tensor]  # reads this rank's shard into new memory
    patches: Any  # keeps the patches alive, which `parameter.data = this` needs

    requires_grad = property(lambda self: False, lambda self, flag: self.requires_grad_(flag))  # type: ignore[assignment]

    def detach(self) -> Tensor:
        return self


class Pending(Proxy):
    """A result that has not been computed, and may never be: see `logits/`. It has its own `__torch_function__`."""

    def build(self) -> None:
        """Computes the value, and turns this object into it."""
        raise NotImplementedError


def build_pending(tensors: Iterable[Tensor]) -> None:
    for each in tensors:
        if isinstance(each, Pending):
            each.build()


def reject_tracing(why: str) -> None:
    """Raises while a graph is being compiled, for work that a graph cannot repeat. The backend then leaves it eager."""
    if in_fake_mode():
        raise RuntimeError(why)


def note_edit(tensor: ShardedTensor) -> None:
    """Counts an in-place edit. Each rank edits only its own shard, so the ranks later compare their counts."""
    if (effects := tensor.context.effects) is not None:
        effects.edits[tensor.label] += 1
        if effects.is_in_step and tensor.label not in effects.call_sites and tensor.is_of_parameter():
            effects.call_sites[tensor.label] = call_sites.users_call_site()


def note_assignment(tensor: ShardedTensor, field: str, value: Tensor | None) -> None:
    """Remembers an ordinary tensor that was assigned to `.data` or `.grad`.

    On one device the two would now share memory. If the tensor still exists at the next step, the sharing is restored.
    """
    assigned = tensor.context.assigned
    if value is None or isinstance(value, Proxy) or not isinstance(tensor, nn.Parameter):
        if assigned and tensor in assigned:
            assigned[tensor].pop(field, None)
        return
    assigned.setdefault(tensor, {})[field] = mirrors.Alias(value)


def proxy(cls: type[Any], local: Tensor, shape: Any, context: Context | None, dtype: torch.dtype | None = None) -> Any:
    tensor = without_storage(cls, shape, dtype or local.dtype, local.device)
    tensor.local, tensor.sizes, tensor.context = local, torch.Size(shape), context
    if context is not None:
        context.live.add(tensor)
    return tensor


def wrap(
    local: Tensor, sharding: Shard, cls: type[ShardedTensor] = ShardedTensor, label: str = Proxy.label
) -> ShardedTensor:
    sizes = torch.Size(sharding.shape_of(local.shape))
    return wrap_sized(local, sharding, sizes, context_of(sharding.group), label, cls)


def wrap_sized(
    local: Tensor, sharding: Shard, sizes: torch.Size, context: Context, label: str, cls: type = ShardedTensor
) -> ShardedTensor:
    """A faster `wrap` for callers that know the full shape and the context. Nearly every call on a shard ends here."""
    tensor, number = without_storage(cls, sizes, local.dtype, local.device), context.made
    tensor.local, tensor.sizes, tensor.context = local, sizes, context
    tensor.sharding, tensor.label, tensor.number = sharding, label, number
    context.live.add(tensor)
    context.made = number + 1
    return tensor


def renew(tensor: ShardedTensor) -> None:
    """Gives a tensor a new serial number, after its memory has been replaced."""
    context = tensor.context
    context.live.add(tensor)
    tensor.is_noted, tensor.number = False, context.made
    context.made += 1


def sharding_of(tensor: Any) -> Shard | None:
    return tensor.sharding if type(tensor) in SHARDED_TYPES else None


def is_split(tensor: Any) -> bool:
    """Returns whether it is sharded over ranks that split each sample, which is context parallelism."""
    return isinstance(tensor, ShardedTensor) and tensor.sharding.group is tensor.context.sample_group


@breaks_the_graph  # Dynamo sees no shard, and would continue with the full tensor
def local_tensor(tensor: Tensor) -> Tensor:
    """Returns the shard of `tensor` that this rank stores. An ordinary tensor is returned as it is."""
    if isinstance(tensor, Pending):
        tensor.build()
    if not isinstance(tensor, ShardedTensor):
        return full_tensor(tensor)
    if tensor.context.mirrors:
        mirrors.flush(tensor.local)
    return tensor.local


def ordinary(like: Tensor, value: Tensor) -> Tensor:
    """Returns `value` as a leaf with the class and `requires_grad` of `like`."""
    if not isinstance(like, nn.Parameter):
        return value.requires_grad_(like.requires_grad)
    parameter = nn.Parameter(value, like.requires_grad)
    if isinstance(like, ShardedParameter) and like.own_class is not None:
        parameter.__class__ = like.own_class
        vars(parameter).update(users_attributes(like))
    return parameter


def field_names(tensor: Proxy) -> list[str]:
    """Returns the names of the attributes that belong to its class."""
    return [name for cls in type(tensor).__mro__ if issubclass(cls, Proxy) for name in cls.__annotations__]


def users_attributes(tensor: Proxy) -> dict[str, Any]:
    return {name: value for name, value in vars(tensor).items() if name not in field_names(tensor)}


def memory_order(local: Tensor, axis: int) -> tuple[int, ...] | None:
    """Returns the axes from outermost to innermost in memory, or None if contiguous.

    Dropout masks depend on this order.
    """
    strides, sizes = local.stride(), local.shape
    placed = [d for d in range(len(sizes)) if strides[d] and (sizes[d] > 1 or d == axis)]
    ranked = sorted(placed, key=lambda d: (-strides[d], bool(sizes[d] <= 1)))
    if ranked == placed:
        return None
    if ranked[-1] == 1 and 1 in sizes[2:] and looks_channels_last(local):
        return (0, *range(2, len(sizes)), 1)
    moved = dict(zip(placed, ranked))
    return tuple(moved.get(d, d) for d in range(len(sizes)))


def agreed_order(tensor: ShardedTensor, tag: str) -> tuple[int, ...] | None:
    """Returns a `memory_order` that is equal on all ranks. Strides say nothing about an axis with one element."""
    group, axis, cut = tensor.sharding
    order = memory_order(tensor.local, axis)
    if min(cut.counts) > 1 or tensor.ndim == 1:
        return order
    for mode in tensor.context.modes:
        if (found := mode.memory_order(tensor, order)) is not NotImplemented:
            return found
    if tensor.context.undecided is not None:
        return tensor.context.undecided.decide(partial(agreed_order, tensor, tag), tag, tensor)
    return group.broadcast_object(order, cut.counts.index(max(cut.counts)), tag)


def order_for_moving(tensor: ShardedTensor, tag: str) -> tuple[int, ...] | None:
    """Returns the order that a tensor keeps when its shards move. A weight with very short shards counts as contiguous.

    So unlike `agreed_order`, it never asks another rank about a weight, and compiled code can gather any.
    """
    return None if min(tensor.sharding.cut.counts) <= 1 and tensor.is_of_parameter() else agreed_order(tensor, tag)


def all_gather(tensor: ShardedTensor, tag: str, order: tuple[int, ...] | None) -> Tensor:
    for mode in tensor.context.modes:
        if (full := mode.all_gather(tensor, tag, order)) is not None:
            return full
    target, check = Replicate(tensor.sharding.group), tensor.context.check
    full = redistribute(local_tensor(tensor), tensor.sharding, target, f"gathering {tensor.label} for {tag}", order)
    if check is not None and tensor.call_digest is not None and check.is_recording():
        check.note_mixing(tensor.call_digest, tensor.label, full)
    return full


def full_tensor(tensor: Tensor, tag: str = "reading it") -> Tensor:
    """Returns the full value as an ordinary tensor, differentiably. An ordinary tensor is returned as it is.

    The result must not be edited. `tag` names the collective in error messages.
    """
    if not isinstance(tensor, Proxy):
        return tensor
    if isinstance(tensor, LazyTensor):
        return tensor.read()
    if isinstance(tensor, Pending):
        tensor.build()
        return full_tensor(tensor, tag)
    if tensor.context.undecided is not None:
        return tensor.context.undecided.decide(partial(full_tensor, tensor, tag), tag, tensor)
    if isinstance(tensor, ReplicatedView):
        return tensor.within(tensor.gathered_base(tag))
    assert isinstance(tensor, ShardedTensor)
    return all_gather(tensor, tag, agreed_order(tensor, tag))


def to_local(tensor: Tensor, target: Shard | Copied, tag: str, jointly: Callable | None = None) -> Tensor:
    """Returns this rank's local tensor for any tensor under `target`, differentiably. The result must not be edited.

    `jointly` replaces `redistribute` for an ordinary tensor whose gradient is to join another all-reduce.
    """
    if isinstance(tensor, ShardedTensor) and tensor.sharding == target:
        return tensor.local
    if isinstance(tensor, LazyTensor) and isinstance(target, Shard):
        return tensor.read_part(target)
    if isinstance(tensor, ShardedTensor) and _moves_directly(tensor, target):
        return redistribute(local_tensor(tensor), tensor.sharding, target, tag, order_for_moving(tensor, tag))
    source = Replicate(target.group)
    if isinstance(tensor, Proxy) or not tracked(tensor):
        return redistribute(full_tensor(tensor, tag), source, target, tag)
    replicated_inputs, kind = context_of(target.group).replicated_inputs, (target, tensor.dtype)
    if (tap := replicated_inputs.find(tensor, kind)) is not None:
        return tap
    tap = redistribute(tensor, source, target, tag) if jointly is None else jointly(tensor, target, tag)
    return replicated_inputs.leave(tensor, kind, tap)


def _moves_directly(tensor: ShardedTensor, target: Shard | Copied) -> bool:
    """Returns whether it is part of a split sample, which must not take the way through a full tensor."""
    group, axis, cut = tensor.sharding
    if not (is_split(tensor) and group is target.group and tensor.context.in_lockstep):
        return False
    return isinstance(target, Copied) or target.axis != axis or all(map(ranges.has_few_runs, (cut, target.cut)))


def own_part(tensor: Tensor, sharding: Shard) -> Tensor:
    """Returns this rank's shard in memory of its own, so that keeping it does not keep a full tensor alive."""
    if isinstance(tensor, ShardedTensor) and tensor.sharding == sharding:
        return local_tensor(tensor)
    is_image = tensor.ndim > 3  # it may be in channels-last format
    if isinstance(tensor, LazyTensor):
        part = tensor.read_part(sharding)
        return part if is_image else part.contiguous()
    full = full_tensor(tensor.detach(), "resharding")
    part, order = sharding.take(full), memory_order(full, -1) if is_image else None
    if order is None:
        return part.clone(memory_format=torch.preserve_format if is_image else torch.contiguous_format)
    return torch.empty_permuted(part.shape, order, dtype=part.dtype, device=part.device).copy_(part)
