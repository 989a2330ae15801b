"""Computes a large weight's gradient in memory that already exists, since a CPU maps new memory page by page.

It reuses the buffer that `zero_grad` has just released. Under gradient accumulation it adds to `.grad` in place.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lightning_mp._compat.autograd import accumulating_leaf, has_node_hooks
from lightning_mp._compat.dispatch import in_dispatch_mode
from lightning_mp._compat.tensors import hooks_of, storage_users

LEAST_BYTES = 128 << 10  # The allocator reuses smaller blocks by itself.


class GradientMemory:
    """An engine has one for each training run. It never writes to memory that other code can still read."""

    def __init__(self) -> None:
        self.is_active = False  # whether the engine is running a backward pass
        self.accumulates = False  # whether the run has made several backward passes for one update
        self.idle_hooks: set[Any] = set()  # hooks that need not see the gradients of the current pass
        self._spares: dict[int, Tensor] = {}  # released gradients, by the id of their weight
        self._served: set[int] = set()  # the ids of the weights whose gradients have come from `product`
        self._updates: int | None = None  # the number of optimizer steps before the last backward pass

    @contextmanager
    def backward_pass(self, updates: int, idle_hooks: set[Callable]) -> Iterator[None]:
        self.accumulates |= updates == self._updates
        was_active, self.is_active, self._updates, self.idle_hooks = self.is_active, True, updates, idle_hooks
        try:
            yield
        finally:
            self.is_active = was_active
            self.release()

    def serves(self, weight: Tensor) -> bool:
        """Returns whether `product` may save an allocation for this weight."""
        return weight.nbytes >= LEAST_BYTES and weight.is_leaf and (self.accumulates or weight.is_cpu)

    def keep(self, weight: Tensor) -> None:
        """Keeps the buffer of a gradient that is about to be set to None. A GPU's allocator does that by itself."""
        grad = weight.grad
        if id(weight) in self._served and type(grad) is Tensor and grad.is_cpu and grad.layout == torch.strided:
            self._spares[id(weight)] = grad.detach()

    def release(self) -> None:
        """Frees the buffers. The engine does so before a forward pass, so that they add nothing to its peak."""
        self._spares.clear()

    def product(self, left: Tensor, right: Tensor, weight: Tensor, node: Any) -> Tensor | None:
        """Returns the weight's gradient `left @ right` for `node`, or adds it to `.grad` and returns None."""
        if not self.is_active or weight.nbytes < LEAST_BYTES or torch.is_grad_enabled() or in_dispatch_mode():
            return left.mm(right)
        leaf = accumulating_leaf(node, 1)
        if leaf is None or type(left) is not Tensor or type(right) is not Tensor or torch.is_autocast_enabled("cpu"):
            return left.mm(right)
        grad = leaf.grad
        self._served.add(id(leaf))
        if grad is None and _is_free(spare := self._spares.pop(id(leaf), None)) and _fits(spare, weight):
            return torch.mm(left, right, out=spare)
        is_unwatched = all(self.idle_hooks.issuperset(hooks.values()) for hooks in hooks_of(leaf) if hooks)
        if is_unwatched and _fits(grad, weight) and not has_node_hooks(node.next_functions[1][0]):
            grad.addmm_(left, right)
            return None
        return left.mm(right)


def _fits(grad: Any, weight: Tensor) -> bool:
    is_plain = type(grad) is Tensor and grad.layout == torch.strided and not grad.requires_grad
    return is_plain and (grad.shape, grad.dtype) == (weight.shape, weight.dtype) and grad.is_contiguous()


def _is_free(spare: Tensor | None) -> bool:
    """Returns whether no tensor, array, storage object or process uses the memory, and no attribute is set on it."""
    if spare is None or spare.is_shared() or spare.is_inference():
        return False
    fresh = torch.empty(0)
    storage, unshared = spare.untyped_storage(), fresh.untyped_storage()
    is_own = storage.resizable() and storage.nbytes() == spare.nbytes and not vars(storage)
    return is_own and (storage_users(spare), sys.getrefcount(storage)) == (
        storage_users(fresh),
        sys.getrefcount(unshared),
    )
