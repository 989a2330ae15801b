"""Runs any function on gathered tensors, and carries edits and views back to the sharded ones."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

from lightning_mp.tensor.collectives import scatter
from lightning_mp.tensor.sharded import (
    Proxy,
    ShardedTensor,
    Stored,
    WholeView,
    agreed_order,
    become,
    gather,
    map_tensors,
    proxy,
    wrap,
)

_SILENT_WRITERS = ("_fused_", "_amp_", "batch_norm", "instance_norm")  # they edit without counting a version
_is_alias = torch._C._is_alias_of  # type: ignore[attr-defined]


def name_of(func: Callable) -> str:
    name = getattr(func, "__name__", type(func).__name__)
    return func.__self__.__name__ if name == "__get__" else name  # type: ignore[attr-defined]


class _Gathered:
    def __init__(self, base: ShardedTensor, view: WholeView | None, what: str) -> None:
        self.base, self.what = base, what
        self.order = agreed_order(base, what) if view is None else view.order
        self.value = gather(base, what, self.order) if view is None else view.gathered_base(what)
        if self.value.is_inference():  # it would not count its versions
            with torch.inference_mode(False):
                self.value = self.value.clone()
        self.before = (self.value._version, self.value.grad_fn, self.value.stride())

    def write_back(self, silent: bool) -> None:
        base, value = self.base, self.value
        version, grad_fn, strides = self.before
        if value.shape != base.shape or value.stride() != strides:  # `t_`, `unsqueeze_`, or resized as an `out`
            become(base, value.view_as(value))
        elif value._version != version:
            with torch.set_grad_enabled(torch.is_grad_enabled() and value.grad_fn is not grad_fn):
                base.local.copy_(scatter(value, base.sharding, self.what))
        elif silent:
            base.local.data.copy_(base.sharding.take(value.detach()))

    def view(self, out: Tensor) -> WholeView:
        base = self.base
        if out.requires_grad != base.requires_grad:
            base = wrap(base.local.detach(), base.sharding)
        view = proxy(WholeView, base.local, out.shape)
        view.base, view.order, view.geometry = base, self.order, (out.shape, out.stride(), out.storage_offset())
        if self.value.grad_fn is not None and view.local.grad_fn is not None:  # a leaf changes without a trace
            view.cache = (view.local._version, self.value)
        return view


def on_whole(func: Callable, args: tuple, kwargs: dict, keep_views: bool = True) -> Any:
    """`keep_views=False` is for functions whose views have a backward of their own."""
    what, transformed = name_of(func), torch._C._are_functorch_transforms_active()
    gathered: dict[int, _Gathered] = {}
    stand_ins: dict[int, tuple[Tensor, Tensor]] = {}

    def to_whole(tensor: Tensor) -> Tensor:
        if isinstance(tensor, Stored):
            become(tensor, tensor.read())
        if not isinstance(tensor, Proxy):
            return tensor
        view = tensor if isinstance(tensor, WholeView) else None
        base: Any = tensor if view is None else view.base
        if id(base) not in gathered:
            gathered[id(base)] = _Gathered(base, view, what)
        value = gathered[id(base)].value
        value = value if view is None else value.as_strided(*view.geometry)
        stand_ins[id(value)] = (value, tensor)
        return value

    def from_whole(out: Tensor) -> Tensor:
        if id(out) in stand_ins:
            return stand_ins[id(out)][1]
        if keep_views and not transformed and not out.is_nested and out.layout == torch.strided:
            for each in gathered.values():
                plain = out.dtype == each.value.dtype and not (out.is_conj() or out.is_neg())
                if plain and isinstance(each.base, Proxy) and _is_alias(out, each.value):
                    return each.view(out)
        return out

    with temporarily_clear_interpreter_stack() if transformed else nullcontext():
        args, kwargs = map_tensors(to_whole, (args, kwargs))
    result = func(*args, **kwargs)
    silent = what.startswith(_SILENT_WRITERS) or "distributed" in (getattr(func, "__module__", None) or "")
    for each in gathered.values():
        each.write_back(silent)
    if isinstance(result, np.ndarray) and what == "numpy":
        result.flags.writeable = False  # an edit could not reach the slices
    return map_tensors(from_whole, result)
