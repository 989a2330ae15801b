"""The module's FSDP-sharded weights, and the collectives that move them and their gradients.

The scheduler decides the order of transfers, and this file carries them out. Each takes one collective. Grouping
several weights into a bucket belongs here.
"""

from collections import deque
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lightning_mp._compat.tensors import storage_id
from lightning_mp.comm.group import Group
from lightning_mp.params.fsdp.schedule import Kind, Transfer
from lightning_mp.params.fsdp.transfers import Route
from lightning_mp.tensor import mirrors
from lightning_mp.tensor.sharded import ShardedTensor, is_gradient, local_tensor

# This fraction of the weights may be prefetched. The same budget applies to the cache and to pending reduce-scatters.
_WINDOW = 1 / 32


class Weights:
    """A list of weights that is in the same order on all replicas, so that a transfer can name one by its index."""

    def __init__(self, tensors: Sequence[ShardedTensor], replicas: Group) -> None:
        self.tensors, self._replicas = tensors, replicas
        self.routes = [Route(each.local.shape, each.sharding, each.label) for each in tensors]
        self.gathered_bytes = [each.nbytes * replicas.size // each.sharding.group.size for each in tensors]
        self.total_bytes = sum(each.nbytes for each in tensors)
        self.window = int(_WINDOW * sum(self.gathered_bytes))
        self._shards = [each.local for each in tensors]
        self._by_id = {id(each): index for index, each in enumerate(tensors)}
        self._by_storage: dict[int, int] = {}

    def are(self, tensors: Sequence[ShardedTensor]) -> bool:
        """Returns whether these are the listed tensors, and none has been resharded since."""
        return len(tensors) == len(self.tensors) and all(
            new is old and getattr(new, "local", None) is shard
            for new, old, shard in zip(tensors, self.tensors, self._shards)
        )

    @property
    def can_overlap(self) -> bool:
        """Whether collectives run in the background. Those over shared memory do not."""
        return not self._replicas.shares_memory(self._shards[0])

    def has_mirror(self, index: int) -> bool:
        """Returns whether the weight may be edited through a mirror, so that it must not be prefetched or cached."""
        weight = self.tensors[index]
        return bool(weight.context.mirrors and mirrors.of(weight.local))

    def transfer_of(self, tensor: ShardedTensor, dtype: torch.dtype | None = None) -> Transfer | None:
        """Returns the transfer that gathers a listed weight, an alias of one, or its gradient. Otherwise None."""
        local, index = tensor.local, self._by_id.get(id(tensor))
        if index is not None and self._shards[index] is local:
            return Transfer(Kind.WEIGHT, index, dtype)
        if is_gradient(tensor):
            kind, index = Kind.GRADIENT, self._find_gradient(storage_id(local))
        else:
            kind, index = Kind.WEIGHT, self._find_weight(storage_id(local))
        if index is None or self.tensors[index].sharding != tensor.sharding or self._shards[index].shape != local.shape:
            return None
        return Transfer(kind, index, dtype)

    def _find_gradient(self, storage: int) -> int | None:
        grads = enumerate(shard.grad for shard in self._shards)
        return next((index for index, grad in grads if grad is not None and storage_id(grad) == storage), None)

    def _find_weight(self, storage: int) -> int | None:
        index = self._by_storage.get(storage)
        if index is None or storage_id(self._shards[index]) != storage:  # Setting `.data` changes a shard's storage.
            self._by_storage = {storage_id(shard): index for index, shard in enumerate(self._shards)}
        return self._by_storage.get(storage)

    def start_gathering(self, transfer: Transfer) -> Callable[[], Tensor]:
        """Starts the all-gather of a weight or of its gradient. Returns a function that waits for the result."""
        weight = self.tensors[transfer.weight]
        local, route = local_tensor(weight), self.routes[transfer.weight]
        if transfer.kind == Kind.GRADIENT:
            local = torch.zeros_like(local) if local.grad is None else local.grad
            route = Route(local.shape, weight.sharding, f"the gradient of {weight.label}")
        return route.start_gathering(local, transfer.dtype)


class Reductions:
    """A queue of reduce-scatters. Each adds the mean of the replicas' gradients to a local shard's `.grad`."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._pending: deque[tuple[int, Callable[[], Tensor]]] = deque()
        self._pending_bytes = 0
        self._created: list[int] = []  # the weights that had no `.grad` before

    def start(self, index: int, gradient: Tensor | None) -> None:
        """Starts a reduce-scatter, in which None counts as zeros. Waits for the earlier ones that exceed the budget."""
        weights = self._weights
        self._pending.append((index, weights.routes[index].start_averaging(gradient, weights.tensors[index].local)))
        self._pending_bytes += weights.gathered_bytes[index]
        if not weights.can_overlap:
            self.finish()
        while len(self._pending) > 1 and self._pending_bytes > weights.window:
            self._finish_oldest()

    def finish(self) -> None:
        while self._pending:
            self._finish_oldest()

    def drop_unused(self, used: int) -> None:
        """Removes the new all-zero gradients of weights that no replica has used. `used` has a bit for each weight."""
        for index in self._created:
            if not used >> index & 1:
                self._weights.tensors[index].local.grad = None

    def _finish_oldest(self) -> None:
        index, wait = self._pending.popleft()
        self._pending_bytes -= self._weights.gathered_bytes[index]
        local = self._weights.tensors[index].local
        if local.grad is None:
            local.grad = wait()
            self._created.append(index)
        else:
            local.grad.add_(wait())
