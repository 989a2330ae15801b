"""Averages gradients over the ranks that hold the same weights, while the backward pass is still running."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle, unserializable_hook

from lightning_mp._compat.accumulators import is_updated_in_backward
from lightning_mp._compat.autograd import after_backward_pass
from lightning_mp.comm.group import Group
from lightning_mp.comm.mesh import Mesh
from lightning_mp.params import sparse_mean
from lightning_mp.params.buckets import Buckets
from lightning_mp.params.layout import Layout
from lightning_mp.params.placement import is_data_sharded
from lightning_mp.params.weight_store import WeightStore
from lightning_mp.tensor import sparse
from lightning_mp.tensor.sharded import local_tensor


class Reducer:
    """Averages each gradient over the group that its parameter's layout names."""

    def __init__(self, module: nn.Module, mesh: Mesh, replicas: Group, bucket_bytes: int, store: WeightStore) -> None:
        """Collective. `replicas` are the ranks with other samples. `store` averages the gradients of its weights."""
        self._module, self._mesh, self._store = module, mesh, store
        self._replicas, self._bucket_bytes = replicas, bucket_bytes
        # Layers that were built from a set have another order on each rank.
        names = mesh.world.broadcast_object(list(dict(module.named_parameters())), 0, "ordering the parameters")
        self._order = {name: index for index, name in enumerate(names)}
        self.is_accumulating = False  # whether backward passes only accumulate, as under `no_sync`
        self.follows_any_backward = False  # In manual optimization, the user may call `loss.backward()` directly.
        self._active: Buckets | None = None  # during a backward pass that averages
        self._handles: list[RemovableHandle] = []
        self._hooks: set[Callable] = set()
        self._shards: list[Tensor] = []  # the local tensors of all parameters
        self._dense: list[tuple[Tensor, Group]] = []  # those that are averaged in buckets, each with its group
        self._sparse: list[tuple[Tensor, Group]] = []  # the parameters that may get sparse gradients
        self._buckets: dict[tuple[bool, ...], Buckets] = {}  # by which of `_dense` need a gradient

    def attach(self) -> None:
        """Puts hooks on the parameters. Call it before each step, since parameters may have been added or replaced."""
        order = self._order
        named = sorted(self._module.named_parameters(), key=lambda pair: (order.get(pair[0], len(order)), pair[0]))
        named = [(name, p) for name, p in named if p.is_floating_point() or p.is_complex()]
        shards = [local_tensor(parameter) for _, parameter in named]
        self._active = None
        if len(shards) == len(self._shards) and all(new is old for new, old in zip(shards, self._shards)):
            return
        self.detach()
        self._shards, tables = shards, sparse_mean.sparse_tables(self._module)
        if (handle := self._store.register_gradient_hook(self.notice_pass)) is not None:
            self._handles.append(handle)
        for (name, parameter), leaf in zip(reversed(named), reversed(shards)):  # Gradients arrive in this order.
            group = Layout.of(parameter, self._mesh).reduction_group(self._replicas)
            if group is None or group.size == 1:
                continue
            if is_updated_in_backward(parameter) and leaf.requires_grad:
                average = partial(_average_now, group, f"averaging the gradient of {name}")
                self._handles.append(leaf.register_post_accumulate_grad_hook(average))
                continue
            if sparse.is_allowed(parameter) or (id(parameter) in tables and not is_data_sharded(parameter)):
                self._sparse.append((parameter, group))
            else:
                self._dense.append((leaf, group))
                if parameter is not leaf:
                    sparse.forbid(leaf)
            self._add_hooks(leaf)

    def _add_hooks(self, leaf: Tensor) -> None:
        """A frozen leaf gets them too, since it may be unfrozen during the step."""
        requires_grad, before = leaf.requires_grad, unserializable_hook(partial(self._before_gradient, id(leaf)))
        leaf.requires_grad_()
        self._handles += [leaf.register_hook(before), leaf.register_post_accumulate_grad_hook(self._after_gradient)]
        self._hooks.add(before)
        leaf.requires_grad_(requires_grad)

    def detach(self) -> None:
        """Removes the hooks, and forgets the parameters."""
        while self._handles:
            self._handles.pop().remove()
        self._hooks, self._shards, self._dense, self._sparse, self._buckets = set(), [], [], [], {}

    def idle_hooks(self) -> set[Callable]:
        """Returns those of the reducer's hooks that the next backward pass need not run."""
        return {*self._hooks, self._after_gradient} if self.is_accumulating else set()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self.is_accumulating = self.is_accumulating, True
        try:
            yield
        finally:
            self.is_accumulating = before

    @contextmanager
    def backward_pass(self) -> Iterator[None]:
        self._begin()
        yield
        self._finish()

    def notice_pass(self) -> None:
        """Follows a backward pass that the user has started directly. Hooks on gradients call it."""
        if self._active is None and self.follows_any_backward:
            self._begin()
            # It finishes after the pass's other callbacks, so a rank on which one raises keeps all from updating.
            after_backward_pass(partial(after_backward_pass, self._finish))

    def _begin(self) -> None:
        if self.is_accumulating:
            return
        key = tuple(leaf.requires_grad for leaf, _ in self._dense)
        if key not in self._buckets:
            leaves = [(leaf, group) for leaf, group in self._dense if leaf.requires_grad]
            overlapping = None if self._store.spans_replicas else self._mesh.data
            self._buckets[key] = Buckets(leaves, self._bucket_bytes, overlapping)
        self._active = self._buckets[key]
        self._active.begin()

    def _before_gradient(self, leaf_id: int, _: Tensor) -> None:
        if self._active is not None:
            self._active.before_gradient(leaf_id)

    def _after_gradient(self, leaf: Tensor) -> None:
        self.notice_pass()
        if self._active is not None:
            self._active.after_gradient(id(leaf))

    def _finish(self) -> None:
        buckets, self._active = self._active, None
        self._store.end_backward(syncs=buckets is not None)
        if buckets is None:  # Under `no_sync` the replicas need not wait for each other.
            return
        buckets.finish()
        for table, group in self._sparse:
            if table.requires_grad:
                sparse_mean.average(table, group)


@torch.no_grad()
def _average_now(group: Group, tag: str, leaf: Tensor) -> None:
    """Averages the gradient of a parameter that is updated during the backward pass, and so cannot await a bucket."""
    assert leaf.grad is not None
    mean = leaf.grad.to_dense().contiguous().div_(group.size)
    group.start_all_reduce(mean, tag)()
    leaf.grad = mean.to_sparse(leaf.grad.sparse_dim()) if leaf.grad.is_sparse else mean
