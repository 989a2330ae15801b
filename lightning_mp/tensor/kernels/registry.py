"""Makes a declared kernel a torch function with a rule, so that modes, the planner and the fallback all serve it."""

import inspect
from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any
from weakref import WeakKeyDictionary

from torch.autograd import Function
from torch.overrides import handle_torch_function

from lightning_mp._compat.autograd import direct
from lightning_mp._compat.dispatch import in_function_mode
from lightning_mp._compat.operators import spellings_of_operator
from lightning_mp.tensor.containers import tensors_in
from lightning_mp.tensor.descriptions import RULES, Call, Description
from lightning_mp.tensor.kernels import third_party
from lightning_mp.tensor.kernels.declared import Declared
from lightning_mp.tensor.kernels.signature import Signature, parse
from lightning_mp.tensor.sharded import Proxy

Rule = Callable[..., Description | None]
_OF_CLASSES: WeakKeyDictionary[type, Callable | None] = WeakKeyDictionary()
OF_FUNCTIONS: dict[Callable, Callable] = {}  # the torch function that stands for each declared Python function


def register_rule(function: Any, signature: str, split: str) -> Any:
    """Declares along which axes a custom kernel is independent, so that it runs on each rank's shards.

    Args:
        function: A `torch.autograd.Function`, a `torch.library` operator, or a function.
        signature: Names the axes of each tensor argument and result, as in "b s h d, d -> b s h d". "..." stands for
            any number of axes. Other arguments are passed on, and the last tensors may be optional.
        split: The independent axes, as in "b h". An operand without such an axis is passed whole.

    Returns `function`, or for a Python function a wrapper of it. A run also redirects the globals and the layers'
    attributes that hold such a function. Call the wrapper where you keep it elsewhere, as in a closure.
    """
    if isinstance(owner := getattr(function, "__self__", None), type) and issubclass(owner, Function):
        function = owner  # It was given as `TheFunction.apply`.
    name = getattr(function, "__name__", repr(function))
    if not callable(function) or not isinstance(signature, str) or not isinstance(split, str):
        raise TypeError(f'register_rule takes a function and two strings, as in ({name}, "... f -> ... f", "... f").')
    try:
        rule = partial(_describe, parse(signature, split), f"{name}, {signature!r},")
    except ValueError as error:
        raise ValueError(f"The signature {signature!r} of {name} cannot be used: {error}.") from None
    if isinstance(function, type) and issubclass(function, Function):
        _OF_CLASSES[function] = _with_rule(_applying(function), rule)
    elif spellings := spellings_of_operator(function):
        RULES.update(dict.fromkeys(spellings, rule))
    else:
        OF_FUNCTIONS[function] = _with_rule(function, rule)
        return OF_FUNCTIONS[function]
    return function


def kernel_for(cls: type[Function], args: tuple, kwargs: dict) -> Callable | None:
    """Returns the torch function that stands for this call of a custom Function, if a declaration covers the call."""
    if cls not in _OF_CLASSES:
        rule = third_party.rule_for(cls)
        _OF_CLASSES[cls] = rule and _with_rule(_applying(cls), rule)
    kernel = _OF_CLASSES[cls]
    if kernel is None or not _is_watched(args, kwargs):
        return None
    return None if RULES[kernel](Call(kernel, args, kwargs), *args, **kwargs) is None else kernel


class FalseSignature(Exception):
    """A kernel was called with tensors that its signature does not describe. No rule catches this."""


def _describe(signature: Signature, what: str, call: Call, *_: Any, **__: Any) -> Declared:
    shapes = [tuple(each.shape) for each in call.tensors()]
    if (axes := signature.axes(shapes)) is None:
        raise FalseSignature(
            f"The signature that `register_rule` was given for {what} does not fit tensors of the shapes {shapes}. "
            "Name the axes of each tensor argument, in their order."
        )
    return Declared(call, axes)


def _applying(cls: type[Function]) -> Callable:
    def apply(*args: Any, **kwargs: Any) -> Any:
        return direct(cls)(*args, **kwargs)

    apply.__name__ = cls.__name__
    return apply


def _is_watched(args: tuple, kwargs: dict) -> bool:
    return in_function_mode() or any(isinstance(each, Proxy) for each in tensors_in((args, kwargs)))


def _with_rule(function: Callable, rule: Rule) -> Callable:
    """Returns `function` as a torch function that has the rule."""

    def kernel(*args: Any, **kwargs: Any) -> Any:
        if not _is_watched(args, kwargs):
            return function(*args, **kwargs)
        if kwargs:  # A signature lists the tensors in the order of the parameters.
            bound = inspect.signature(function).bind(*args, **kwargs)
            args, kwargs = bound.args, bound.kwargs
        return handle_torch_function(
            kernel, [t for t in tensors_in((args, kwargs)) if isinstance(t, Proxy)], *args, **kwargs
        )

    update_wrapper(kernel, function, updated=())
    kernel.is_opaque = True  # type: ignore[attr-defined]  # See `run_gathered`.
    RULES[kernel] = rule
    return kernel
