"""Sends each call on a sharded tensor to its rule, or else to the gathered tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

from lightning_mp.tensor import guards
from lightning_mp.tensor.collectives import tracked
from lightning_mp.tensor.fallback import on_whole
from lightning_mp.tensor.rules import attention, autograd, axes, dense, foreach, loss, noise, pointwise  # noqa: F401
from lightning_mp.tensor.rules.shapes import VIEWS
from lightning_mp.tensor.sharded import Proxy, ShardedTensor, tensors_in
from lightning_mp.tensor.steps import HANDLERS, Aligned, Composite, Step, describe


def _torch_function(cls: type, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:
    kwargs = kwargs or {}
    result = NotImplemented
    if not torch._C._is_fwd_grad_enabled():
        guards.refuse_unguarded(args)
    if func in HANDLERS:
        result = HANDLERS[func](func, *args, **kwargs)
    elif not torch._C._are_functorch_transforms_active() and forward_ad._current_level < 0:
        step = describe(func, args, kwargs)
        if step is not None and (not own_samples or _same_on_all_ranks(step, func, args, kwargs)):
            result = step.run()
    return on_whole(func, args, kwargs) if result is NotImplemented else result


own_samples = False  # whether any group of this process has ever been layerwise; it spares the others a check


def _same_on_all_ranks(step: Step, func: Callable, args: tuple, kwargs: dict) -> bool:
    """Rules take whole operands and numbers to be the same on all ranks, which a layerwise step cannot promise."""
    tensors = tensors_in((args, kwargs))
    if not any(isinstance(t, ShardedTensor) and t.sharding.group.own_samples for t in tensors):
        return True
    if isinstance(step, (dense.Dense, dense.Lookup, Composite)) or func in VIEWS:
        return True
    if not isinstance(step, Aligned) or any(tracked(t) for t in tensors):
        return False
    only_sharded = not kwargs and all(isinstance(arg, ShardedTensor) for arg in args)
    return step.in_place or only_sharded or step.across is not None and len(tensors) == 1 or func in pointwise.CASTS


def _torch_dispatch(cls: type, func: Any, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:
    """Reached only from C++, below autograd, where a gradient could no longer find the slices."""
    kwargs = kwargs or {}
    needy = [t for t in tensors_in((args, kwargs)) if isinstance(t, Proxy) and tracked(t)]
    if needy and func is not torch.ops.aten.detach.default:
        label = getattr(needy[0], "label", ShardedTensor.label)
        raise RuntimeError(
            f"Compiled code called {func} on {label}, so its gradient would be lost. Call that code from a "
            "torch.autograd.Function, or keep the layer whole with `plan={'<its name>': 'replicate'}`."
        )
    with torch.no_grad():
        return on_whole(func, args, kwargs, keep_views=False)


Proxy.__torch_function__ = classmethod(_torch_function)  # type: ignore[assignment, method-assign]
Proxy.__torch_dispatch__ = classmethod(_torch_dispatch)  # type: ignore[assignment]
