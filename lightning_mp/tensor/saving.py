"""Keeps autograd from saving a tensor that the backward pass can get back, such as a gathered one."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from lightning_mp._compat.autograd import saved_tensor_hooks
from lightning_mp._compat.recomputation import is_recomputed
from lightning_mp._compat.tensors import is_alias, version_or_zero


class NotSaving:
    """A context for one call. Autograd saves its other tensors as usual, also through any outer hooks."""

    def __init__(self) -> None:
        self._values: list[tuple[Tensor, Callable[[], Tensor]]] = []
        self._hooks: torch.autograd.graph.saved_tensors_hooks | None = None

    def __enter__(self) -> Self:
        if torch.is_grad_enabled() and not is_recomputed():  # Activation checkpointing saves nothing anyway.
            self._outer = saved_tensor_hooks()
            self._hooks = torch.autograd.graph.saved_tensors_hooks(self._pack, _unpack)
            self._hooks.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        hooks, self._hooks, self._values = self._hooks, None, []  # The graph keeps the hooks, and so this object.
        if hooks is not None:
            hooks.__exit__(*error)

    @property
    def is_active(self) -> bool:
        return self._hooks is not None

    def add(self, value: Tensor, restore: Callable[[], Tensor]) -> None:
        """Has the backward pass call `restore` for `value` or any view of it. The result must have the same strides."""
        self._values.append((value, restore))

    def has_memory_of(self, tensor: Tensor) -> bool:
        return self._find(tensor) is not None

    def _find(self, tensor: Tensor) -> tuple[Tensor, Callable[[], Tensor]] | None:
        is_plain = type(tensor) is Tensor and tensor.layout == torch.strided
        return next((each for each in self._values if is_plain and is_alias(tensor, each[0])), None)

    def _pack(self, tensor: Tensor) -> Callable[[], Tensor]:
        found = self._find(tensor)
        if found is not None and tensor.dtype == found[0].dtype and not (tensor.is_conj() or tensor.is_neg()):
            restore, geometry = found[1], (tensor.shape, tensor.stride(), tensor.storage_offset())
            return lambda: restore().as_strided(*geometry)
        if self._outer is not None:
            return partial(self._outer[1], self._outer[0](tensor))
        return partial(unchanged, tensor.detach(), version_or_zero(tensor), "An operand of a layer")


def _unpack(packed: Callable[[], Tensor]) -> Tensor:
    return packed()


def unchanged(tensor: Tensor, version: int, name: str) -> Tensor:
    """Returns a saved tensor, or raises if it was edited. Autograd skips that check where hooks saved the tensor."""
    if version_or_zero(tensor) != version:
        raise RuntimeError(
            f"{name} is needed for gradient computation, and has been modified by an inplace operation since the "
            "forward pass."
        )
    return tensor
