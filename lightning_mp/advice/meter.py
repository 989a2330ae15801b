"""Runs a model without memory, on the meta device, and counts its work."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from lightning_mp.tensor.containers import map_tensors, tensors_in
from lightning_mp.tensor.sharded import Proxy

_aten = torch.ops.aten
_PRODUCTS_OF_ATTENTION = {
    _aten._scaled_dot_product_flash_attention_for_cpu: 2,
    _aten._scaled_dot_product_flash_attention_for_cpu_backward: 5,
}
_CONVOLUTIONS = (_aten.convolution, _aten.convolution_backward)
_COSTLY = re.compile(r"gelu|silu|mish|elu|softplus|(tanh|sigmoid|exp|log|erf|sin|cos)_?$|_(log_)?softmax$|max_pool")
_MOST_REAL_BYTES = 1 << 28
FRESH_BYTES = 32 << 20


@dataclass
class Work:
    flops: float = 0
    convolution_flops: float = 0
    bytes: float = 0  # read and written, other than the operands of products
    costly_elements: float = 0  # of functions that take a CPU longer to compute than to read and write
    fresh_bytes: float = 0  # of results so large that a CPU's allocator gets new pages for them each time
    fusable_bytes: float = 0  # those of `bytes` that a fused optimizer would mostly spare
    operations: float = 0


def _described(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_described, value)) if isinstance(value, (list, tuple)) else (type(value), value)


class Meter(TorchDispatchMode):
    """Real tensors that meet meta ones lose their values, and code that needs a value gets zeros."""

    def __init__(self) -> None:
        super().__init__()
        self.work = Work()
        self._known: dict[Any, Any] = {}  # meta kernels are slow, and models repeat themselves

    def __torch_dispatch__(self, func: Any, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        tensors = tensors_in((args, kwargs))
        if any(isinstance(t, Proxy) for t in tensors):
            return NotImplemented
        self.work.operations += 1
        if func.is_view or not any(t.is_meta for t in tensors):
            return func(*args, **kwargs)
        target = args[0] if func._schema.is_mutable and args else None
        if not all(t.is_meta for t in tensors):
            args, kwargs = map_tensors(lambda t: t.to("meta"), (args, kwargs))
        result = self._run(func, args, kwargs)
        self._count(func, args, kwargs, tensors, result)
        return target if target is not None and result is args[0] else result

    def _run(self, func: Any, args: tuple, kwargs: dict) -> Any:
        key = (func, _described(args), _described(list(kwargs.items())))
        if key in self._known:
            known = self._known[key]
            return args[0] if known is None else torch.empty_strided(*known[:2], dtype=known[2], device="meta")
        try:
            result = func(*args, **kwargs)
        except (NotImplementedError, RuntimeError):
            if sum(t.nbytes for t in tensors_in(args)) > _MOST_REAL_BYTES:
                raise
            args, kwargs = map_tensors(lambda t: torch.zeros(t.shape, dtype=t.dtype, device="cpu"), (args, kwargs))
            result = func(*args, **kwargs)
            return result if "device" in kwargs else map_tensors(lambda t: t.to("meta"), result)
        if isinstance(result, Tensor) and result.is_meta and func is not _aten._unsafe_view.default:
            if not func._schema.is_mutable:
                self._known[key] = _described(result)
            elif torch.Tag.pointwise in func.tags and result is args[0]:
                self._known[key] = None
        return result

    def _count(self, func: Any, args: tuple, kwargs: dict, operands: list[Tensor], result: Any) -> None:
        packet, work, touched = func.overloadpacket, self.work, tensors_in(result)
        if packet in _CONVOLUTIONS:
            work.convolution_flops += flop_registry[packet](*args, **kwargs, out_val=result)
        elif packet in _PRODUCTS_OF_ATTENTION:
            work.flops += 2 * _PRODUCTS_OF_ATTENTION[packet] * operands[0].numel() * operands[2].shape[-2]
        elif packet in flop_registry:
            work.flops += flop_registry[packet](*args, **kwargs, out_val=result)
        elif packet in (_aten.embedding, _aten.index_select, _aten.gather):
            touched = touched * 2
        elif packet in (_aten._unsafe_view, _aten.empty_like, _aten.new_empty):
            touched = []
        else:
            touched += operands
        if _COSTLY.match(packet.__name__):
            work.costly_elements += max(t.numel() for t in touched)
        if touched and not func._schema.is_mutable:
            work.fresh_bytes += sum(t.nbytes for t in tensors_in(result) if t.nbytes >= FRESH_BYTES)
        work.bytes += sum(t.nbytes for t in touched)


@contextmanager
def fused_attention() -> Iterator[None]:
    """The meta device would compute attention step by step, and keep a square matrix that no real device does."""
    original: Callable = F.scaled_dot_product_attention

    def attention(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if torch.overrides.has_torch_function(tensors_in((query, key, value, args, kwargs))) or query.ndim != 4:
            return original(query, key, value, *args, **kwargs)
        return torch._scaled_dot_product_flash_attention_for_cpu(query, key, value)[0]

    F.scaled_dot_product_attention = attention
    try:
        yield
    finally:
        F.scaled_dot_product_attention = original
