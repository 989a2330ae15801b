"""Modes under which code that was written for real tensors runs on the meta device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_mp._compat.dispatch import TorchDispatchMode
from lightning_mp._compat.operators import GROUPED_MM, UNSAFE_VIEW, edits_operands
from lightning_mp._compat.tensors import wrapped_tensors
from lightning_mp.tensor.containers import map_tensors, tensors_in
from lightning_mp.tensor.sharded import Proxy

_MOST_REAL_BYTES = 1 << 28
_SELECTIONS = (torch.ops.aten.nonzero, torch.ops.aten.masked_select)
_READS = (Tensor.tolist, Tensor.numpy, Tensor.__array__)


def blank_on_meta(tensor: Tensor) -> Tensor:
    """Returns a meta tensor with the same shape, strides and dtype. It does not touch the tensor's device."""
    if tensor.is_meta:
        return tensor
    blank = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    return blank.requires_grad_().clone() if tensor.requires_grad else blank


class MetaKernels(TorchDispatchMode):
    """Runs any operator on meta tensors. Real operands become meta, a value reads as 0, and a mask selects all."""

    def __init__(self) -> None:
        super().__init__()
        self._known: dict[Any, Any] = {}  # This caches results, since meta kernels are slow and models repeat calls.

    def __torch_dispatch__(self, func: Any, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        tensors = tensors_in((args, kwargs))
        if any(isinstance(tensor, Proxy) or wrapped_tensors(tensor) for tensor in tensors):
            return NotImplemented
        if func.namespace == "c10d":  # The user's own collective has no other ranks to talk to.
            return func(*map_tensors(blank_on_meta, args), **kwargs)
        if func.is_view or func.namespace == "lightning_mp" or not any(tensor.is_meta for tensor in tensors):
            return func(*args, **kwargs)
        if func.overloadpacket is torch.ops.aten.index and any(t.dtype == torch.bool for t in tensors[1:]):
            return func(blank_on_meta(args[0]), map_tensors(_as_real_mask, args[1]))
        target = args[0] if edits_operands(func) and args else None
        if not all(tensor.is_meta for tensor in tensors):
            args, kwargs = map_tensors(lambda tensor: tensor.to("meta"), (args, kwargs))
        result = self.run(func, args, kwargs)
        return target if target is not None and result is args[0] else result

    def run(self, func: Any, args: tuple, kwargs: dict) -> Any:
        """Runs an operator whose operands are all meta. Without a meta kernel, it runs on zeros on the CPU."""
        key = (func, _signature(args), _signature(list(kwargs.items())))
        if key in self._known:
            known = self._known[key]
            return args[0] if known is None else torch.empty_strided(*known[:2], dtype=known[2], device="meta")
        if func.overloadpacket is GROUPED_MM:
            return _grouped_product(*args, **kwargs)
        try:
            result = func(*args, **kwargs)
        except (NotImplementedError, RuntimeError):
            if sum(tensor.nbytes for tensor in tensors_in(args)) > _MOST_REAL_BYTES:
                raise
            fill = torch.ones if func.overloadpacket in _SELECTIONS else torch.zeros
            args, kwargs = map_tensors(lambda t: fill(t.shape, dtype=t.dtype, device="cpu"), (args, kwargs))
            result = func(*args, **kwargs)
            return result if "device" in kwargs else map_tensors(lambda tensor: tensor.to("meta"), result)
        if isinstance(result, Tensor) and result.is_meta and func.overloadpacket is not UNSAFE_VIEW:
            if not edits_operands(func):
                self._known[key] = _signature(result)
            elif torch.Tag.pointwise in func.tags and result is args[0]:
                self._known[key] = None
        return result


def _grouped_product(a: Tensor, b: Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Tensor:
    """Returns the result of a grouped matmul. torch's own meta kernel accepts only half precision."""
    groups = (len(offs),) if a.ndim == b.ndim == 2 else (len(a),) if a.ndim == b.ndim else ()
    return a.new_empty((*groups, a.shape[-2], b.shape[-1]), dtype=out_dtype)


def _as_real_mask(index: Tensor) -> Tensor:
    """Replaces a meta mask by a real one that selects everything, since its values decide the result's shape."""
    return torch.ones(index.shape, dtype=index.dtype, device="cpu") if index.is_meta else index


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_signature, value)) if isinstance(value, (list, tuple)) else (type(value), value)


class MetaDevices(TorchFunctionMode):
    """Replaces every accelerator by the meta device, since a fork must not touch a GPU. Meta tensors stay meta."""

    def __torch_function__(self, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = dict(kwargs or {})
        tensors = tensors_in((args, kwargs))
        all_are_real = all(tensor.is_cpu for tensor in tensors)
        if func in (Tensor.cuda, Tensor.pin_memory) or (func is Tensor.cpu and not all_are_real):
            return blank_on_meta(args[0])
        if func in _READS and not all_are_real:
            return func(torch.zeros(args[0].shape, dtype=args[0].dtype, device="cpu"), *args[1:], **kwargs)

        def device(asked: Any) -> Any:
            return asked if all_are_real and str(asked).startswith("cpu") else "meta"

        if kwargs.get("device") is not None:
            kwargs["device"] = device(kwargs["device"])
        if func is Tensor.to and len(args) > 1 and isinstance(args[1], (str, int, torch.device)):
            args = (args[0], device(args[1]), *args[2:])
        if all_are_real or all(tensor.is_meta for tensor in tensors):
            return _call_with_one_dtype(func, args, kwargs)

        def operand(tensor: Tensor) -> Tensor:
            """Returns a meta tensor, except for scalars and indices, whose values may decide a shape."""
            is_index = func is Tensor.__getitem__ and tensor is not args[0]
            return tensor if tensor.is_cpu and (is_index or not tensor.ndim) else blank_on_meta(tensor)

        return _call_with_one_dtype(func, *map_tensors(operand, (args, kwargs)))


def _call_with_one_dtype(func: Callable, args: tuple, kwargs: dict) -> Any:
    """Calls `func`, and retries with the operands in one dtype. The meta device has no autocast to do that."""
    try:
        return func(*args, **kwargs)
    except RuntimeError:
        dtypes = [tensor.dtype for tensor in tensors_in((args, kwargs)) if tensor.is_floating_point()]
        if len(set(dtypes)) < 2:
            raise
    args, kwargs = map_tensors(lambda t: t.to(dtypes[0]) if t.is_floating_point() else t, (args, kwargs))
    return func(*args, **kwargs)
