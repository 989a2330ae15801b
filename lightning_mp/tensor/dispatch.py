"""Sends each call on a sharded tensor to its rule, or else to the gathered tensors."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from lightning_mp._compat.autograd import forward_grad_enabled
from lightning_mp._compat.dispatch import in_dispatch_mode, in_forward_ad, in_transform
from lightning_mp._compat.tensors import is_alias, version_or_zero
from lightning_mp.tensor import custom_functions, mirrors, parameters, shortcuts  # noqa: F401  (`parameters` adds `.data`)
from lightning_mp.tensor.call_kind import CallKind
from lightning_mp.tensor.calls import edited_by
from lightning_mp.tensor.consistency import ConsistencyCheck, digest_of
from lightning_mp.tensor.containers import tensors_in
from lightning_mp.tensor.fallback import name_of, on_whole
from lightning_mp.tensor.geometry import blank_like, note_view
from lightning_mp.tensor.mode import Mode
from lightning_mp.tensor.redistribute import tracked
from lightning_mp.tensor.rules import (  # noqa: F401  (importing them registers their rules)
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
from lightning_mp.tensor.sharded import SHARDED_TYPES, Proxy, ShardedTensor, refuse_tracing
from lightning_mp.tensor.steps import HANDLERS, RULES, Composite, Step, describe

_UNFINISHED = shapes.MAY_VIEW | pointwise.CASTS


def _torch_function(cls: type, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:
    """Takes a shortcut if nothing is special about the moment, and leaves one for the next such call."""
    kwargs = kwargs or {}
    is_watched = in_dispatch_mode() or in_transform() or in_forward_ad()  # a recomputation must repeat every operation
    if is_watched or func not in RULES or not (forward_grad_enabled() or torch.is_inference_mode_enabled()):
        return _in_any_state(func, args, kwargs)
    parts: list[Any] = [func, len(args), *kwargs]
    tensors: list[Any] = []
    slices = shortcuts.signature(args, parts, tensors)
    named = shortcuts.signature(kwargs.values(), parts, tensors) if kwargs else ()
    for tensor in tensors:
        if type(tensor) in SHARDED_TYPES:
            context = tensor.context
            break
    else:
        return _in_any_state(func, args, kwargs)
    if slices is None or named is None or context.mirrors:
        return _in_any_state(func, args, kwargs)
    for mode in context.modes:
        if mode.intercepts(func, args, tensors):
            return _through(context.modes, func, args, kwargs, tensors)
    key = tuple(parts)
    shortcut, kind = context.shortcuts.get(key, (None, None))
    if shortcut is None:
        return _run(func, args, kwargs, tensors, None, partial(shortcuts.remember, context.shortcuts, key, tensors))
    check = context.check
    sent = check and check.group.collectives
    result = shortcut(func, tensors, slices, dict(zip(kwargs, named)) if kwargs else kwargs)
    result = _finish(func, args, kwargs, result) if func in _UNFINISHED else result
    if check is None:
        return result
    has_communicated = check.group.collectives != sent
    if kind.is_plain and type(result) is ShardedTensor and not has_communicated and result is not tensors[0]:
        result.call_digest = hash((kind.arguments.digest, *map(digest_of, tensors)))  # all that `record` would do
    elif check.is_recording():
        kind.record(check, tensors, result, has_communicated)
    return result


def _in_any_state(func: Callable, args: tuple, kwargs: dict) -> Any:
    if not forward_grad_enabled():
        custom_functions.refuse_unguarded(args)
    tensors = tensors_in((args, kwargs) if kwargs else args)
    for tensor in tensors:
        if isinstance(tensor, Proxy) and (context := tensor.context) is not None and (context.modes or context.mirrors):
            return _through(context.modes, func, args, kwargs, tensors)
    return _run(func, args, kwargs, tensors, None)


def _through(modes: Sequence[Mode], func: Callable, args: tuple, kwargs: dict, tensors: list[torch.Tensor]) -> Any:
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
    tensors: list[torch.Tensor],
    run_step: Callable[[Step], Any] | None = None,
) -> Any:
    """Runs a call past all modes, and keeps its operands' mirrors current. `run_step` replaces `Step.run`."""
    sharded = [tensor for tensor in tensors if isinstance(tensor, Proxy) and tensor.context is not None]
    mirrored = [(t.local, version_or_zero(t.local)) for t in sharded if t.context.mirrors and mirrors.of(t.local)]
    for local, _ in mirrored:
        mirrors.flush(local)
    result = _run(func, args, kwargs, tensors, run_step)
    for local, version in mirrored:
        is_named_in_place = name_of(func).endswith("_") and not name_of(func).endswith("__")
        if version_or_zero(local) != version or is_named_in_place:
            mirrors.refresh(local)
    return result


def _run(
    func: Callable,
    args: tuple,
    kwargs: dict,
    tensors: list[Any],
    run_step: Callable[[Step], Any] | None,
    remember: Callable | None = None,
) -> Any:
    result, check = NotImplemented, _recording_check(tensors)
    if func in HANDLERS:
        if (result := HANDLERS[func](func, *args, **kwargs)) is not NotImplemented:
            return _finish(func, args, kwargs, result) if func in _UNFINISHED else result
    elif not in_transform() and not in_forward_ad() and (step := describe(func, args, kwargs)) is not None:
        kind = partial(CallKind.of, func, args, kwargs, tensors, step)
        if check is None or (isinstance(step, Composite) and step.verbatim):  # the calls in its body are recorded
            result, has_communicated = step.run() if run_step is None else run_step(step), None
        else:
            result, has_communicated = check.run_unrecorded(step.run)
        if result is not NotImplemented:
            if remember is not None:
                remember(step, result, kind)
            result = _finish(func, args, kwargs, result) if func in _UNFINISHED else result
            if check is not None and has_communicated is not None:
                kind().record(check, tensors, result, has_communicated)
            return result
    result = on_whole(func, args, kwargs)  # its gathers record themselves
    if check is not None and (isinstance(result, Proxy) or edited_by(func, args, kwargs)):
        CallKind.of(func, args, kwargs, tensors, None).record(check, tensors, result, has_communicated=False)
    return _cast(func, args, kwargs, result) if func in pointwise.CASTS else result


def _recording_check(tensors: list[Any]) -> ConsistencyCheck | None:
    for tensor in tensors:
        if isinstance(tensor, Proxy) and (context := tensor.context) is not None:
            check = context.check
            return check if check is not None and check.is_recording() else None
    return None


def _finish(func: Callable, args: tuple, kwargs: dict, result: Any) -> Any:
    return (_as_view_or_copy if func in shapes.MAY_VIEW else _cast)(func, args, kwargs, result)


def _as_view_or_copy(func: Callable, args: tuple, kwargs: dict, result: Any) -> Any:
    """A result shares its operand's memory exactly if it would on one device, and then it remembers how."""
    x = args[0] if args else next(t for t in tensors_in(kwargs))
    if not isinstance(x, ShardedTensor) or result is x:
        return result
    if func in shapes.RESHAPES:
        blank, is_view = _blank_if_unlike(x) if func in shapes.MAY_COPY else None, is_alias(result.local, x.local)
        if is_view and blank is not None and not is_alias(blank.reshape(result.sizes), blank):
            x.context.made -= 1  # the view and its clone count as one tensor, like another rank's direct copy
            result = result.clone()
        elif is_view:
            note_view(result, x, torch.Tensor.reshape, (result.sizes,), {}, None)
            x.context.made += func in shapes.MAY_COPY and _others_may_copy(x)
        if len(result.sizes) == 2:
            result.reshaped_from = x.sizes
    elif func in shapes.DETACHES:
        result.make_view(x.as_lineage())
    else:
        others = kwargs and {name: value for name, value in kwargs.items() if value is not x}
        for piece, view in enumerate(result) if isinstance(result, tuple) else [(None, result)]:  # type: ignore[list-item]
            if is_alias(view.local, x.local):
                note_view(view, x, func, args[1:], others, piece)
    return result


def _others_may_copy(x: Any) -> bool:
    """Whether another rank may have copied where this one got a view, as happens if some slice has a single head.

    A copy gets a serial number and a view gets none, so the caller then counts the view, to keep the ranks in step.
    """
    return isinstance(x, ShardedTensor) and min(x.sharding.cut.counts) <= 1


def _blank_if_unlike(x: Any) -> torch.Tensor | None:
    """Returns `blank_like(x)`, whose strides decide between a view and a copy as on one device.

    The result is None where the slice's own strides are sure to lead to the same decision, which saves time.
    """
    if not isinstance(x, ShardedTensor):
        return blank_like(x, None)
    root, calls = x.lineage or (x, ())
    if min(root.sharding.cut.counts) <= 1:
        return blank_like(x, None)
    has_strides = min(x.sharding.cut.counts) > 1
    is_alike = not calls or (has_strides and all(call[0] in shapes.LEAVE_NO_GAPS for call in calls))
    return None if is_alike else blank_like(x, None)


def _cast(func: Callable, args: tuple, kwargs: dict, result: Any) -> Any:
    x: Any = args[0] if args else None
    blank = _blank_if_unlike(x) if func is torch.Tensor.contiguous else None
    if func is torch.Tensor.contiguous and result is x:
        layout = kwargs.get("memory_format", torch.contiguous_format)  # a slice may have no gaps where the whole has
        if blank is not None and not blank.is_contiguous(memory_format=layout):
            return x.clone(memory_format=layout)
        x.context.made += _others_may_copy(x)
        return x
    if isinstance(result, ShardedTensor) and result.local.is_meta and x is not None and not x.is_meta:
        refuse_tracing("it moves one to the meta device")
        return blank_like(result, None).requires_grad_(result.requires_grad)  # it has no values to divide
    if isinstance(x, ShardedTensor) and x.context.mirrors and func in (torch.Tensor.to, torch.Tensor.cpu):
        # A writer asks for addresses on all ranks, and then for the host's copy on the one rank that saves.
        leaves_device = isinstance(result, ShardedTensor) and result.local.is_cpu and not x.local.is_cpu
        if leaves_device and not result.requires_grad and memory.has_mirror(x):
            return func(memory.mirrored(x, name_of(func)), *args[1:], **kwargs)
    return result


def _torch_dispatch(cls: type, func: Any, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:
    """Reached only from C++, below autograd, where a gradient could no longer find the slices."""
    kwargs = kwargs or {}
    refuse_tracing(f"{func} reaches one below its rules")
    proxies = [t for t in tensors_in((args, kwargs)) if isinstance(t, Proxy)]
    if func.overloadpacket is torch.ops.aten.set_:
        raise RuntimeError(f"Compiled code would share the memory of {proxies[0].label}, which is sharded. {_REMEDY}")
    needy = [t for t in proxies if tracked(t)]
    if needy and func is not torch.ops.aten.detach.default:
        raise RuntimeError(f"Compiled code called {func} on {needy[0].label}, so its gradient would be lost. {_REMEDY}")
    with torch.no_grad():
        return on_whole(func, args, kwargs)


_REMEDY = (
    "Call that code from a torch.autograd.Function, or keep the layer whole with `plan={'<its name>': 'replicate'}`."
)


Proxy.__torch_function__ = classmethod(_torch_function)  # type: ignore[assignment, method-assign]
Proxy.__torch_dispatch__ = classmethod(_torch_dispatch)  # type: ignore[assignment]
