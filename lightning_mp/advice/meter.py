"""Counts the work and the memory of a model that runs on the meta device."""

import re
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from lightning_mp._compat.operators import (
    FUSED_ATTENTION,
    FUSED_ATTENTION_BACKWARD,
    GROUPED_MM,
    READ_SCALAR,
    UNSAFE_VIEW,
    edits_operands,
)
from lightning_mp.plan.without_values import MetaKernels
from lightning_mp.tensor.containers import tensors_in

_aten = torch.ops.aten
_PRODUCTS_OF_ATTENTION = {FUSED_ATTENTION: 2, FUSED_ATTENTION_BACKWARD: 5}
_CONVOLUTIONS = (_aten.convolution, _aten.convolution_backward)
_COSTLY = re.compile(r"gelu|silu|mish|elu|softplus|(tanh|sigmoid|exp|log|erf|sin|cos)_?$|_(log_)?softmax$|max_pool")
# Backward passes do these in place, on a temporary of their own, unless a dispatch mode is watching.
_IN_PLACE_IF_UNWATCHED = (_aten.scatter_add, _aten.scatter, _aten.index_put, _aten.index_add)
FRESH_BYTES = 32 << 20


@dataclass
class Work:
    flops: float = 0
    convolution_flops: float = 0
    bytes: float = 0  # The bytes that are read and written, except for the operands of products.
    costly_elements: float = 0  # The elements of functions that a CPU computes slower than it reads them.
    fresh_bytes: float = 0  # The bytes of results so large that a CPU's allocator maps new pages each time.
    fusable_bytes: float = 0  # The part of `bytes` that a fused optimizer would mostly avoid.
    operations: float = 0


class Footprint:
    """Counts the bytes of new tensors for as long as they live."""

    def __init__(self) -> None:
        self.held = self._peak = 0

    def add(self, results: list[Tensor], operands: list[Tensor], is_peak: bool) -> None:
        """Counts new storages. Without `is_peak` they raise the peak only at the next call, after operands may go."""
        known = {id(each.untyped_storage()) for each in operands if each.layout == torch.strided}
        for storage in [each.untyped_storage() for each in results if each.layout == torch.strided]:
            if id(storage) not in known:
                known.add(id(storage))
                self.held += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes()).atexit = False
        if is_peak:
            self._peak = max(self._peak, self.held)

    def _free(self, size: int) -> None:
        self.held -= size

    def take_peak(self) -> int:
        """Returns the peak since the last call."""
        peak, self._peak = self._peak, self.held
        return peak


class Meter(MetaKernels):
    """Counts each operator's work and memory.

    The result of `all()` reads as True, as it mostly is in a real step. Models then skip the masks that they do not
    need.
    """

    def __init__(self) -> None:
        super().__init__()
        self.work, self.footprint = Work(), Footprint()
        self._check: Tensor | None = None  # The last result of `all()`.

    def __torch_dispatch__(self, func: Any, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func.overloadpacket is READ_SCALAR and args[0] is self._check:
            return True
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if func is _aten.all.default and isinstance(result, Tensor) and result.is_meta:
            self._check = result
        if result is not NotImplemented:
            self.work.operations += 1
            if not func.is_view:
                is_peak = torch.is_grad_enabled() or func.overloadpacket not in _IN_PLACE_IF_UNWATCHED
                self.footprint.add(tensors_in(result), tensors_in((args, kwargs)), is_peak)
        return result

    def run(self, func: Any, args: tuple, kwargs: dict) -> Any:
        result = super().run(func, args, kwargs)
        self._count(func, args, kwargs, tensors_in((args, kwargs)), result)
        return result

    def _count(self, func: Any, args: tuple, kwargs: dict, operands: list[Tensor], result: Any) -> None:
        packet, work, touched = func.overloadpacket, self.work, tensors_in(result)
        if packet in _CONVOLUTIONS:
            work.convolution_flops += flop_registry[packet](*args, **kwargs, out_val=result)
        elif packet in _PRODUCTS_OF_ATTENTION:
            work.flops += 2 * _PRODUCTS_OF_ATTENTION[packet] * operands[0].numel() * operands[2].shape[-2]
        elif packet is GROUPED_MM:  # Each row, or each column, belongs to one group.
            (a, b), is_batched = operands[:2], operands[0].ndim == operands[1].ndim == 3
            work.flops += 2 * a.shape[-2] * a.shape[-1] * b.shape[-1] * (len(a) if is_batched else 1)
        elif packet in flop_registry:
            work.flops += flop_registry[packet](*args, **kwargs, out_val=result)
        elif packet in (_aten.embedding, _aten.index_select, _aten.gather):
            touched = touched * 2
        elif packet in (UNSAFE_VIEW, _aten.empty_like, _aten.new_empty):
            touched = []
        else:
            touched += operands
        if _COSTLY.match(packet.__name__):
            work.costly_elements += max(t.numel() for t in touched)
        if touched and not edits_operands(func):
            work.fresh_bytes += sum(t.nbytes for t in tensors_in(result) if t.nbytes >= FRESH_BYTES)
        work.bytes += sum(t.nbytes for t in touched)
