"""Routes each torch function that is called on a sharded tensor.

A call goes to the first of these that takes it: an active mode, the cache, its handler or its rule, and the fallback,
which runs it on all-gathered tensors.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_mp._compat.autograd import forward_grad_enabled
from lightning_mp._compat.dispatch import in_dispatch_mode, in_forward_ad, in_transform
from lightning_mp._compat.tensors import version_or_zero
from lightning_mp.tensor import aliasing, call_cache, custom_functions, mirrors, parameters  # noqa: F401  (`parameters` adds `.data`)
from lightning_mp.tensor.call_cache import CachedCall, add_to_signature
from lightning_mp.tensor.call_kind import CallKind
from lightning_mp.tensor.calls import edited_by
from lightning_mp.tensor.consistency import ConsistencyCheck, digest_of
from lightning_mp.tensor.containers import tensors_in
from lightning_mp.tensor.context_parallel.rules import describe_on_sample
from lightning_mp.tensor.descriptions import HANDLERS, RULES, Composite, Description, Lowerable, describe
from lightning_mp.tensor.fallback import name_of, run_gathered
from lightning_mp.tensor.local_call import Call, LocalCall
from lightning_mp.tensor.mode import Mode
from lightning_mp.tensor.redistribute import tracked
from lightning_mp.tensor.rules import (  # noqa: F401  (importing them registers their rules)
    across,
    attention,
    autograd,
    axes,
    channels,
    contractions,
    convolution,
    dense,
    dropout,
    filling,
    flex,
    foreach,
    grouped,
    loss,
    memory,
    noise,
    pointwise,
    shapes,
    tables,
)
from lightning_mp.tensor.sharded import SHARDED_TYPES, Pending, Proxy, ShardedTensor, build_pending, reject_tracing


def _torch_function(cls: type, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:
    """Runs a call through the cache if it can. Nearly every call comes this way, so this function avoids helpers."""
    kwargs = kwargs or {}
    is_watched = in_dispatch_mode() or in_transform() or in_forward_ad()  # A recomputation must repeat every operation.
    if is_watched or func not in RULES or not (forward_grad_enabled() or torch.is_inference_mode_enabled()):
        return _without_cache(func, args, kwargs)
    signature: list[Any] = [func, len(args), *kwargs]
    tensors: list[Any] = []
    shards: list[Tensor] = []
    local_args = add_to_signature(args, signature, tensors, shards)
    local_values = add_to_signature(kwargs.values(), signature, tensors, shards) if kwargs else ()
    for tensor in tensors:
        if type(tensor) in SHARDED_TYPES:
            context = tensor.context
            break
    else:
        return _without_cache(func, args, kwargs)
    if local_args is None or local_values is None or context.mirrors:
        return _without_cache(func, args, kwargs)
    for mode in context.modes:
        if mode.intercepts(func, args, tensors):
            return _through(context.modes, func, args, kwargs, tensors)

    key = tuple(signature)
    cached = context.call_cache.get(key)
    if cached is None:
        if func in HANDLERS:
            return _run(func, args, kwargs, tensors, None)
        description = _describe(func, args, kwargs, tensors)
        if not isinstance(description, Lowerable):
            return _run_described(func, args, kwargs, tensors, description, None)
        lowered = description.lower()
        if not isinstance(lowered, LocalCall) or not call_cache.is_cacheable(lowered, tensors):
            return _run_described(func, args, kwargs, tensors, description, partial(description.execute, lowered))
        kind = CallKind.of(func, args, kwargs, tensors, description)
        cached = CachedCall(lowered, bool(lowered.operands_to_move(tensors)), kind, aliasing.FIXES.get(func))
        call_cache.store(context.call_cache, key, cached)

    check = context.check
    collectives = check and check.group.collectives
    if cached.moves_operands:
        result = cached.local_call.run(Call(func, args, kwargs), tensors)
    else:
        local_kwargs = dict(zip(kwargs, local_values)) if kwargs else kwargs
        result = cached.local_call.apply(tensors, shards, func, local_args, local_kwargs)
    if cached.fix_aliasing is not None:
        result = cached.fix_aliasing(func, args, kwargs, result)
    if check is None:
        return result
    kind, has_communicated = cached.kind, check.group.collectives != collectives
    if kind.is_plain and type(result) is ShardedTensor and not has_communicated and result is not tensors[0]:
        result.call_digest = hash((kind.arguments.digest, *map(digest_of, tensors)))  # `record` would do no more.
    elif check.is_recording():
        kind.record(check, tensors, result, has_communicated)
    return result


def _without_cache(func: Callable, args: tuple, kwargs: dict) -> Any:
    if not forward_grad_enabled():
        custom_functions.reject_unguarded(args)
    tensors = tensors_in((args, kwargs) if kwargs else args)
    if any(isinstance(each, Pending) for each in tensors):
        build_pending(tensors)
        return func(*args, **kwargs)
    for tensor in tensors:
        if isinstance(tensor, Proxy) and (context := tensor.context) is not None and (context.modes or context.mirrors):
            return _through(context.modes, func, args, kwargs, tensors)
    return _run(func, args, kwargs, tensors, None)


def _through(modes: Sequence[Mode], func: Callable, args: tuple, kwargs: dict, tensors: list[Tensor]) -> Any:
    """Gives the call to the first of the `modes` that intercepts it, or else to its rule."""
    for index, mode in enumerate(modes):
        if mode.intercepts(func, args, tensors):
            proceed = partial(_through, modes[index + 1 :], func, args, kwargs, tensors)
            return mode.run_call(func, args, kwargs, tensors, proceed)
    return run_on_shards(func, args, kwargs, tensors)


def redispatch(func: Callable, args: tuple, kwargs: dict) -> Any:
    """Dispatches a call from the start, for a mode that has changed which modes are active."""
    return _torch_function(Proxy, func, (), args, kwargs)


def run_on_shards(
    func: Callable,
    args: tuple,
    kwargs: dict,
    tensors: list[Tensor],
    run_description: Callable[[Description], Any] | None = None,
) -> Any:
    """Runs a call past all modes, and keeps its operands' mirrors current.

    `run_description` replaces `Description.run`.
    """
    sharded = [tensor for tensor in tensors if isinstance(tensor, Proxy) and tensor.context is not None]
    mirrored = [(t.local, version_or_zero(t.local)) for t in sharded if t.context.mirrors and mirrors.of(t.local)]
    for local, _ in mirrored:
        mirrors.flush(local)
    result = _run(func, args, kwargs, tensors, run_description)
    for local, version in mirrored:
        is_named_in_place = name_of(func).endswith("_") and not name_of(func).endswith("__")
        if version_or_zero(local) != version or is_named_in_place:
            mirrors.refresh(local)
    return result


def _run(
    func: Callable, args: tuple, kwargs: dict, tensors: list[Any], run_description: Callable[[Description], Any] | None
) -> Any:
    """Runs a call by its handler or its rule, or else by the fallback."""
    if func in HANDLERS:
        result = HANDLERS[func](func, *args, **kwargs)
        return _fall_back(func, args, kwargs, tensors) if result is NotImplemented else result
    description = None if in_transform() or in_forward_ad() else _describe(func, args, kwargs, tensors)
    run = None if run_description is None or description is None else partial(run_description, description)
    return _run_described(func, args, kwargs, tensors, description, run)


def _describe(func: Callable, args: tuple, kwargs: dict, tensors: list[Any]) -> Description | None:
    group = next((each.context.sample_group for each in tensors if type(each) in SHARDED_TYPES), None)
    return describe(func, args, kwargs) if group is None else describe_on_sample(Call(func, args, kwargs), group)


def _run_described(
    func: Callable,
    args: tuple,
    kwargs: dict,
    tensors: list[Any],
    description: Description | None,
    run: Callable[[], Any] | None,
) -> Any:
    """Runs a description, or `run` in its place, and records the call for the consistency check."""
    if description is None:
        return _fall_back(func, args, kwargs, tensors)
    is_verbatim = isinstance(description, Composite) and description.verbatim  # Its calls record themselves.
    check, run = None if is_verbatim else _recording_check(tensors), run or description.run
    result, has_communicated = (run(), False) if check is None else check.run_unrecorded(run)
    if result is NotImplemented:
        return _fall_back(func, args, kwargs, tensors)
    if func in aliasing.FIXES:
        result = aliasing.FIXES[func](func, args, kwargs, result)
    if check is not None:
        CallKind.of(func, args, kwargs, tensors, description).record(check, tensors, result, has_communicated)
    return result


def _fall_back(func: Callable, args: tuple, kwargs: dict, tensors: list[Any]) -> Any:
    check = _recording_check(tensors)
    result = run_gathered(func, args, kwargs)  # Its all-gathers record themselves.
    if check is not None and (isinstance(result, Proxy) or edited_by(func, args, kwargs)):
        CallKind.of(func, args, kwargs, tensors, None).record(check, tensors, result, has_communicated=False)
    return aliasing.fix_cast(func, args, kwargs, result) if func in pointwise.CASTS else result


def _recording_check(tensors: list[Any]) -> ConsistencyCheck | None:
    for tensor in tensors:
        if isinstance(tensor, Proxy) and (context := tensor.context) is not None:
            check = context.check
            return check if check is not None and check.is_recording() else None
    return None


def _torch_dispatch(cls: type, func: Any, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:
    """Runs a call that comes from C++. That is below autograd, where a gradient could no longer reach the shards."""
    kwargs = kwargs or {}
    reject_tracing(f"{func} reaches one below its rules")
    proxies = [t for t in tensors_in((args, kwargs)) if isinstance(t, Proxy)]
    if func.overloadpacket is torch.ops.aten.set_:
        raise RuntimeError(f"Compiled code would share the memory of {proxies[0].label}, which is sharded. {_REMEDY}")
    needy = [t for t in proxies if tracked(t)]
    if needy and isinstance(needy[0], Pending) and func is not torch.ops.aten.detach.default:
        raise RuntimeError(
            f"{func} got a head's logits from C++, as in `torch.as_tensor(logits, dtype=...)`, so their gradient would "
            "be lost. Use `logits.to(...)`, or pass `lightning_mp.full_tensor(logits)`."
        )
    if needy and func is not torch.ops.aten.detach.default:
        raise RuntimeError(f"Compiled code called {func} on {needy[0].label}, so its gradient would be lost. {_REMEDY}")
    with torch.no_grad():
        return run_gathered(func, args, kwargs)


_REMEDY = (
    "Call that code from a torch.autograd.Function, or replicate the layer with `plan={'<its name>': 'replicate'}`."
)


Proxy.__torch_function__ = classmethod(_torch_function)  # type: ignore[assignment, method-assign]
Proxy.__torch_dispatch__ = classmethod(_torch_dispatch)  # type: ignore[assignment]
