"""Averages gradients over the ranks that hold the same weights, while the backward pass is still running."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle, unserializable_hook

from lightning_mp._compat.accumulators import is_updated_in_backward
from lightning_mp._compat.autograd import after_backward_pass
from lightning_mp.comm.group import Group
from lightning_mp.comm.mesh import Mesh
from lightning_mp.comm.transports.base import Wait
from lightning_mp.params import sparse_mean
from lightning_mp.params.fsdp.scheduler import Scheduler
from lightning_mp.params.fsdp.shards import is_fsdp
from lightning_mp.params.layout import Layout
from lightning_mp.tensor import sparse
from lightning_mp.tensor.sharded import Proxy, full_tensor, local_tensor

_PACKED_BYTES = 64 << 10  # over shared memory, a larger gradient is quicker summed where it is


class _Bucket:
    """Gradients that travel together."""

    def __init__(self, group: Group) -> None:
        self.group, self.leaves, self.bytes = group, list[Tensor](), 0
        self.waiting = 0
        self._sent: tuple[Tensor, bool, Wait] | None = None
        self.unclaimed: list[tuple[Tensor, Tensor]] = []  # averages for leaves that had no gradient here

    @torch.no_grad()
    def start(self) -> None:
        for leaf in self.leaves:
            if isinstance(leaf.grad, Proxy):  # a hook or a custom function has returned a sharded tensor
                leaf.grad = full_tensor(leaf.grad, "averaging gradients")
        grads = [leaf.grad for leaf in self.leaves]
        in_place = len(grads) == 1 and grads[0] is not None and not grads[0].is_sparse and grads[0].is_contiguous()
        parts = [(torch.zeros_like(t) if g is None else g.to_dense()).reshape(-1) for t, g in zip(self.leaves, grads)]
        flat = (parts[0] if in_place else torch.cat(parts)).div_(self.group.size)
        self._sent = flat, in_place, self.group.start_all_reduce(flat, "averaging gradients")

    @torch.no_grad()
    def finish(self) -> None:
        if self._sent is None:
            return
        (flat, in_place, wait), self._sent = self._sent, None
        wait()
        self.unclaimed = []
        if in_place:
            return
        for leaf, mean in zip(self.leaves, flat.split([t.numel() for t in self.leaves])):
            if leaf.grad is None:
                self.unclaimed.append((leaf, mean.view(leaf.shape)))
            elif leaf.grad.is_sparse:
                leaf.grad = mean.view(leaf.shape).to_sparse(leaf.grad.sparse_dim())
            else:
                leaf.grad.copy_(mean.view(leaf.shape))


@torch.no_grad()
def _average_at_once(group: Group, tag: str, leaf: Tensor) -> None:
    """For a parameter whose optimizer steps as soon as the gradient is there, which is too early for a bucket."""
    assert leaf.grad is not None
    mean = leaf.grad.to_dense().contiguous().div_(group.size)
    group.start_all_reduce(mean, tag)()
    leaf.grad = mean.to_sparse(leaf.grad.sparse_dim()) if leaf.grad.is_sparse else mean


class Reducer:
    """Each gradient is averaged over the group that its parameter's layout names.

    Buckets leave in a fixed order. A parameter that no rank used keeps no gradient, as on one device.
    """

    def __init__(
        self, module: nn.Module, mesh: Mesh, layerwise: bool, bucket_bytes: int, exchange: Scheduler | None = None
    ) -> None:
        """Collective. The `exchange` averages the gradients of divided weights."""
        self._exchange = exchange
        self._module, self._mesh, self._layerwise, self._bucket_bytes = module, mesh, layerwise, bucket_bytes
        # Layers that were made from a set have another order on each rank.
        names = mesh.world.broadcast_object(list(dict(module.named_parameters())), 0, "ordering the parameters")
        self.blocked = False  # while gradients are accumulated
        self.follows_any_backward = False  # in manual optimization, `loss.backward()` may be called directly
        self._slices: list[Tensor] = []  # of all the parameters
        self._leaves: list[tuple[Tensor, Group]] = []  # those that have somebody to be averaged with
        self._tables: list[tuple[Tensor, Group]] = []  # parameters with sparse gradients, which go into no bucket
        self._handles: list[RemovableHandle] = []
        self._hooks: set[Callable] = set()
        self._bucketings: dict[tuple[bool, ...], list[_Bucket]] = {}  # by which leaves need a gradient
        self._buckets: list[_Bucket] | None = None  # during a backward pass
        self._bucket_of: dict[int, _Bucket] = {}
        self._ready: set[int] = set()
        self._started = 0  # buckets, from the first
        self._again: list[_Bucket] = []  # those that got a further gradient after they had left
        self._places = {name: place for place, name in enumerate(names)}

    def attach(self) -> None:
        """Call before each step: parameters may have been added or replaced."""
        places = self._places
        named = sorted(self._module.named_parameters(), key=lambda pair: (places.get(pair[0], len(places)), pair[0]))
        parameters = [p for _, p in named if p.is_floating_point() or p.is_complex()]
        slices = [local_tensor(parameter) for parameter in parameters]
        self._buckets = None
        if len(slices) == len(self._slices) and all(new is old for new, old in zip(slices, self._slices)):
            return
        self.detach()
        self._slices, tables = slices, sparse_mean.sparse_tables(self._module)
        names = {id(parameter): name for name, parameter in named}
        for parameter, leaf in zip(reversed(parameters), reversed(slices)):  # the order in which gradients arrive
            group = Layout.of(parameter, self._mesh).reduction_group(self._layerwise)
            if group is None or group.size == 1:
                continue
            if is_updated_in_backward(parameter) and leaf.requires_grad:
                average = partial(_average_at_once, group, f"averaging the gradient of {names[id(parameter)]}")
                self._handles.append(leaf.register_post_accumulate_grad_hook(average))
                continue
            if sparse.is_allowed(parameter) or (id(parameter) in tables and not is_fsdp(parameter)):
                self._tables.append((parameter, group))
            else:
                self._leaves.append((leaf, group))
                if parameter is not leaf:
                    sparse.forbid(leaf)
            wanted = leaf.requires_grad
            leaf.requires_grad_()
            self._hooks.add(arriving := unserializable_hook(partial(self._arriving, id(leaf))))
            self._handles.append(leaf.register_hook(arriving))
            self._handles.append(leaf.register_post_accumulate_grad_hook(self._accumulated))
            leaf.requires_grad_(wanted)

    def detach(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles, self._slices, self._leaves, self._bucketings, self._bucket_of = [], [], [], {}, {}
        self._hooks, self._tables = set(), []

    def idle_hooks(self) -> set[Callable]:
        """Those of its hooks that the next backward pass need not run."""
        return {*self._hooks, self._accumulated} if self.blocked else set()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self.blocked = self.blocked, True
        try:
            yield
        finally:
            self.blocked = before

    @contextmanager
    def backward_pass(self) -> Iterator[None]:
        if not self.blocked:
            self._begin()
        yield
        self._finish()

    def _begin(self) -> None:
        wanted = tuple(leaf.requires_grad for leaf, _ in self._leaves)
        if wanted not in self._bucketings:
            self._bucketings[wanted] = self._fill([pair for pair in self._leaves if pair[0].requires_grad])
        self._buckets, self._ready, self._started, self._again = self._bucketings[wanted], set(), 0, []
        self._bucket_of = {id(leaf): bucket for bucket in self._buckets for leaf in bucket.leaves}
        for bucket in self._buckets:
            bucket.waiting = len(bucket.leaves)

    def _fill(self, leaves: list[tuple[Tensor, Group]]) -> list[_Bucket]:
        """The buckets, in the order in which they leave."""
        last: dict[_Bucket, int] = {}  # the place of each one's last leaf
        filling: dict[Any, _Bucket] = {}
        for place, (leaf, group) in enumerate(leaves):
            kind, alone = (group, leaf.dtype, leaf.device), leaf.nbytes >= self._bucket_bytes
            alone |= group.shares_memory(leaf) and leaf.nbytes > _PACKED_BYTES
            if not alone and (kind not in filling or filling[kind].bytes + leaf.nbytes > self._bucket_bytes):
                filling[kind] = _Bucket(group)
            bucket = _Bucket(group) if alone else filling[kind]
            bucket.leaves.append(leaf)
            bucket.bytes += leaf.nbytes
            last[bucket] = place
        return sorted(last, key=lambda bucket: (bucket.group is not self._mesh.data, last[bucket]))

    def _arriving(self, key: int, _: Tensor) -> None:
        """A second gradient for a leaf, as reentrant checkpointing gives. Averaging a mean again does no harm."""
        bucket = self._bucket_of.get(key)
        if self._buckets is not None and key in self._ready and bucket in self._buckets[: self._started]:
            assert bucket is not None
            bucket.finish()
            if bucket not in self._again:
                self._again.append(bucket)

    def notice_pass(self) -> None:
        """From a hook on a gradient."""
        if self._buckets is None and self.follows_any_backward:
            if not self.blocked:
                self._begin()
            # After the pass's other callbacks, so that a rank on which one raises keeps the others from updating.
            after_backward_pass(partial(after_backward_pass, self._finish))

    def _accumulated(self, leaf: Tensor) -> None:
        self.notice_pass()
        if self._buckets is None or id(leaf) in self._ready or id(leaf) not in self._bucket_of:
            return
        self._ready.add(id(leaf))
        self._bucket_of[id(leaf)].waiting -= 1
        for bucket in self._buckets[self._started :]:
            # A group that also carries the layers' collectives has to wait, or its ranks might disagree on the order.
            if bucket.waiting or bucket.group is not self._mesh.data or self._exchange is not None:
                break
            bucket.start()
            self._started += 1

    def _finish(self) -> None:
        buckets, self._buckets = self._buckets, None
        if self._exchange is not None and buckets is None:  # under `no_sync` the replicas need not meet
            self._exchange.finish_reductions()
        elif self._exchange is not None:
            self._exchange.wait("averaging gradients")
            self._exchange.accumulating.clear()
        if buckets is None:
            return
        for bucket in buckets[self._started :] + self._again:
            bucket.start()
        for group in dict.fromkeys(bucket.group for bucket in buckets):
            own = [bucket for bucket in buckets if bucket.group is group]
            leaves = [leaf for bucket in own for leaf in bucket.leaves]
            used = torch.ones(len(leaves), dtype=torch.int32, device=leaves[0].device)
            missing = {id(leaf): place for place, leaf in enumerate(leaves) if leaf.grad is None}
            if missing:
                used[list(missing.values())] = 0
            wait = group.start_all_reduce(used, "finding unused parameters")
            group.compare_queued("the end of a backward pass")
            for bucket in own:
                bucket.finish()
            wait()
            counts = used.tolist() if missing else []  # only a rank with an unused parameter waits for its device
            for bucket in own:
                for leaf, mean in bucket.unclaimed:
                    if leaf.grad is None and counts[missing[id(leaf)]]:
                        leaf.grad = torch.empty_like(leaf, requires_grad=False).copy_(mean)
                bucket.unclaimed = []
        for table, group in self._tables:
            if table.requires_grad:
                sparse_mean.average(table, group)
