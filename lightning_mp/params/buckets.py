"""Groups gradients into buckets, each of which is averaged by one all-reduce."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_mp.comm.group import Group
from lightning_mp.comm.transports.base import Wait
from lightning_mp.tensor.sharded import Proxy, full_tensor

_PACKED_BYTES = 64 << 10  # Over shared memory, a larger gradient is reduced more quickly in place than in a bucket.


class _Bucket:
    def __init__(self, group: Group) -> None:
        self.group, self.leaves, self.bytes = group, list[Tensor](), 0
        self.awaited: set[int] = set()  # the ids of the leaves that have no gradient from this pass yet
        self._pending: tuple[Tensor, bool, Wait] | None = None

    @torch.no_grad()
    def start(self) -> None:
        """Starts the all-reduce, with zeros for the leaves that have no gradient."""
        for leaf in self.leaves:
            if isinstance(leaf.grad, Proxy):  # A hook or a custom function has returned a sharded tensor.
                leaf.grad = full_tensor(leaf.grad, "averaging gradients")
        grads = [leaf.grad for leaf in self.leaves]
        in_place = len(grads) == 1 and grads[0] is not None and not grads[0].is_sparse and grads[0].is_contiguous()
        parts = [(torch.zeros_like(t) if g is None else g.to_dense()).reshape(-1) for t, g in zip(self.leaves, grads)]
        flat = (parts[0] if in_place else torch.cat(parts)).div_(self.group.size)
        self._pending = flat, in_place, self.group.start_all_reduce(flat, "averaging gradients")

    @torch.no_grad()
    def finish(self) -> dict[int, Tensor]:
        """Waits, and stores the means in `.grad`. Returns those of the leaves that have no `.grad`, by their ids."""
        if self._pending is None:
            return {}
        (flat, in_place, wait), self._pending = self._pending, None
        wait()
        if in_place:
            return {}
        unclaimed = {}
        for leaf, mean in zip(self.leaves, flat.split([t.numel() for t in self.leaves])):
            if leaf.grad is None:
                unclaimed[id(leaf)] = mean.view(leaf.shape)
            elif leaf.grad.is_sparse:
                leaf.grad = mean.view(leaf.shape).to_sparse(leaf.grad.sparse_dim())
            else:
                leaf.grad.copy_(mean.view(leaf.shape))
        return unclaimed


class Buckets:
    """The buckets of some leaves, each of which is given with its group. They start in the same order on all ranks.

    Only those of the `overlapping` group start during the backward pass. A group that carries other collectives then
    has to wait until the pass has ended, or its ranks might disagree on the order.
    """

    def __init__(self, leaves: Sequence[tuple[Tensor, Group]], bucket_bytes: int, overlapping: Group | None) -> None:
        last: dict[_Bucket, int] = {}  # the position of each bucket's last leaf
        filling: dict[tuple, _Bucket] = {}
        for position, (leaf, group) in enumerate(leaves):
            kind = group, leaf.dtype, leaf.device
            is_large = leaf.nbytes >= bucket_bytes or (group.shares_memory(leaf) and leaf.nbytes > _PACKED_BYTES)
            if not is_large and (kind not in filling or filling[kind].bytes + leaf.nbytes > bucket_bytes):
                filling[kind] = _Bucket(group)
            bucket = _Bucket(group) if is_large else filling[kind]
            bucket.leaves.append(leaf)
            bucket.bytes += leaf.nbytes
            last[bucket] = position
        self._buckets = sorted(last, key=lambda bucket: (bucket.group is not overlapping, last[bucket]))
        self._bucket_of = {id(leaf): bucket for bucket in self._buckets for leaf in bucket.leaves}
        self._overlapping = overlapping
        self._started = 0  # how many buckets have started in this pass
        self._stale: list[_Bucket] = []  # those that got a further gradient after they had started

    def begin(self) -> None:
        """Prepares for a backward pass."""
        self._started, self._stale = 0, []
        for bucket in self._buckets:
            bucket.awaited = set(map(id, bucket.leaves))

    def before_gradient(self, leaf_id: int) -> None:
        """Handles a leaf's second gradient in one pass, which reentrant checkpointing gives.

        If the leaf's bucket has started, it is finished now and reduced again later. Averaging a mean does no harm.
        """
        bucket = self._bucket_of.get(leaf_id)
        if bucket is not None and not bucket.awaited and bucket in self._buckets[: self._started]:
            bucket.finish()
            if bucket not in self._stale:
                self._stale.append(bucket)

    def after_gradient(self, leaf_id: int) -> None:
        """Starts the buckets that are now complete, if all earlier ones have started."""
        if leaf_id in self._bucket_of:
            self._bucket_of[leaf_id].awaited.discard(leaf_id)
        for bucket in self._buckets[self._started :]:
            if bucket.awaited or bucket.group is not self._overlapping:
                break
            bucket.start()
            self._started += 1

    def finish(self) -> None:
        """Collective. Averages all gradients. A leaf that no rank has used keeps no gradient, as on one device."""
        for bucket in self._buckets[self._started :] + self._stale:
            bucket.start()
        for group in dict.fromkeys(bucket.group for bucket in self._buckets):
            _finish_group(group, [bucket for bucket in self._buckets if bucket.group is group])


def _finish_group(group: Group, buckets: list[_Bucket]) -> None:
    leaves = [leaf for bucket in buckets for leaf in bucket.leaves]
    unused = [index for index, leaf in enumerate(leaves) if leaf.grad is None]  # on this rank
    users = torch.ones(len(leaves), dtype=torch.int32, device=leaves[0].device)
    if unused:
        users[unused] = 0
    wait = group.start_all_reduce(users, "finding unused parameters")
    group.compare_queued("the end of a backward pass")
    means = {leaf_id: mean for bucket in buckets for leaf_id, mean in bucket.finish().items()}
    wait()
    counts = users.tolist() if unused else []  # Only a rank with an unused parameter waits for its device.
    for index in unused:
        if counts[index] and id(leaf := leaves[index]) in means:
            leaf.grad = torch.empty_like(leaf, requires_grad=False).copy_(means[id(leaf)])
