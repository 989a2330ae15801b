"""Spares a large weight's gradient its fresh memory, which a CPU has to map page by page while the product runs."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lightning_mp._compat.autograd import accumulating_leaf, has_node_hooks
from lightning_mp._compat.dispatch import in_dispatch_mode
from lightning_mp._compat.tensors import hooks_of, storage_users

LEAST_BYTES = 128 << 10  # below that, the allocator keeps its memory anyway


class GradientMemory:
    """An engine has one for a training run. It never writes to memory that anybody else can still read."""

    def __init__(self) -> None:
        self.is_active = False  # in a backward pass of the engine's
        self.accumulates = False  # the run has made several backward passes for one update
        self.idle_hooks: set[Any] = set()  # which need not hear of the gradients of that pass
        self._spares: dict[int, Tensor] = {}  # by the weight
        self._served: set[int] = set()  # the weights whose gradients have come from `product`
        self._updates: int | None = None  # that the run had made at the last backward pass

    @contextmanager
    def backward_pass(self, updates: int, idle_hooks: set[Callable]) -> Iterator[None]:
        self.accumulates |= updates == self._updates
        was_active, self.is_active, self._updates, self.idle_hooks = self.is_active, True, updates, idle_hooks
        try:
            yield
        finally:
            self.is_active = was_active
            self.let_go()

    def serves(self, weight: Tensor) -> bool:
        """Whether `product` can spare this weight anything."""
        return weight.nbytes >= LEAST_BYTES and weight.is_leaf and (self.accumulates or weight.is_cpu)

    def keep(self, weight: Tensor) -> None:
        """The weight's gradient is about to be cleared. A GPU's allocator keeps its memory by itself."""
        grad = weight.grad
        if id(weight) in self._served and type(grad) is Tensor and grad.is_cpu and grad.layout == torch.strided:
            self._spares[id(weight)] = grad.detach()

    def let_go(self) -> None:
        """Before a forward pass, so that the spares add nothing to its peak."""
        self._spares.clear()

    def product(self, left: Tensor, right: Tensor, weight: Tensor, node: Any) -> Tensor | None:
        """The weight's gradient, `left @ right`, for `node` to return. None if it has been added to `.grad` here."""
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
    """Whether no tensor, array, storage object or other process shares its memory, and no record is tied to that."""
    if spare is None or spare.is_shared() or spare.is_inference():
        return False
    fresh = torch.empty(0)
    storage, unshared = spare.untyped_storage(), fresh.untyped_storage()
    is_own = storage.resizable() and storage.nbytes() == spare.nbytes and not vars(storage)
    return is_own and (storage_users(spare), sys.getrefcount(storage)) == (
        storage_users(fresh),
        sys.getrefcount(unshared),
    )
