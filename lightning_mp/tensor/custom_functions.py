"""Intercepts each custom `torch.autograd.Function`. Unless `kernels/` covers it, it runs on gathered tensors."""

from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.overrides import TorchFunctionMode

from lightning_mp._compat.autograd import direct, node_class
from lightning_mp._compat.dispatch import function_modes, in_fake_mode
from lightning_mp._compat.dynamo import count_edits
from lightning_mp._compat.patches import Patches
from lightning_mp._compat.recomputation import INPUT_SAVER
from lightning_mp._compat.tensors import PARAMETER_FLAG
from lightning_mp._compat.torch_patches import redirect_aliases, replace_function_apply, users_modules
from lightning_mp.tensor import mirrors
from lightning_mp.tensor.containers import map_tensors, tensors_in
from lightning_mp.tensor.context import TORCH_PATCHES
from lightning_mp.tensor.fallback import carry_edits, run_gathered
from lightning_mp.tensor.kernels import plain
from lightning_mp.tensor.kernels.registry import OF_FUNCTIONS, kernel_for
from lightning_mp.tensor.sharded import (
    Proxy,
    ShardedParameter,
    ShardedTensor,
    build_pending,
    full_tensor,
    reject_tracing,
)

_EDITS_IN_BACKWARD = "a custom Function edits a weight in its backward pass"
_in_apply = ContextVar("in_apply", default=False)  # true inside a call that came through `apply`


@TORCH_PATCHES.installs
def _install(patches: Patches) -> None:
    replace_function_apply(patches, apply)


def guard_aliases(patches: Patches, root: nn.Module) -> None:
    """Covers a Function that a layer has stored, as in `self.activation = Gelu.apply`, and declared functions."""
    layers = list(root.modules())
    owners = [*layers, *{base for layer in layers for base in type(layer).__mro__}]
    redirect_aliases(patches, owners)
    for owner in (*owners, *users_modules()) if OF_FUNCTIONS else ():
        for name, value in list(vars(owner).items()):
            if isinstance(value, (FunctionType, BuiltinFunctionType)) and value in OF_FUNCTIONS:
                patches.set(owner, name, OF_FUNCTIONS[value])


class SeesCustomFunctions(TorchFunctionMode):
    """A torch function mode that also sees calls of custom Functions, which torch does not pass to modes."""

    def custom_function(self, cls: type[Function], apply: Callable, args: tuple, kwargs: dict) -> Any:
        raise NotImplementedError


def reject_unguarded(args: tuple) -> None:
    """Raises if a custom Function got a sharded tensor without passing through `apply`.

    The dispatcher calls this when forward-mode gradients are off, which is the case inside a custom Function.
    """
    if not _in_apply.get() and not torch.is_inference_mode_enabled():
        for tensor in tensors_in(args):
            if isinstance(tensor, Proxy) and tensor.requires_grad:
                raise RuntimeError(
                    f"A torch.autograd.Function got {tensor.label} through a stored reference to its `apply`, so its "
                    "gradient would be lost. Call it as `TheFunction.apply(...)`."
                )


class GatheredParameter(Tensor):
    """The gathered value of a parameter, which also has the parameter's gradient and attributes.

    A Function that recomputes in its backward pass uses the module's parameter there, but asks autograd for the
    gradient of its own argument. So this tensor must stand for the parameter in `torch.autograd.grad`.
    """

    value: Tensor
    parameter: ShardedTensor

    is_leaf = property(lambda self: True)  # type: ignore[assignment]
    grad = property(  # type: ignore[assignment]
        lambda self: self.parameter.grad, lambda self, grad: setattr(self.parameter, "grad", grad)
    )

    def __getattr__(self, name: str) -> Any:
        own = vars(vars(self).get("parameter", self))
        if name not in own or name in ("local", "sharding", "context"):
            raise AttributeError(f"'Parameter' object has no attribute {name!r}")
        return own[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(GatheredParameter, name) or name in GatheredParameter.__annotations__:
            super().__setattr__(name, value)
        else:
            setattr(self.parameter, name, value)

    def __hash__(self) -> int:
        return hash(self.parameter)

    @classmethod
    def __torch_function__(cls, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs, values = dict(kwargs or {}), {}

        def to_parameter(tensor: Tensor) -> Tensor:
            return tensor.parameter if isinstance(tensor, GatheredParameter) else tensor

        def to_value(tensor: Tensor) -> Tensor:
            if not isinstance(tensor, GatheredParameter):
                return tensor
            values[id(tensor.value)] = tensor
            return tensor.value

        if func is torch.autograd.grad:
            args = (args[0], map_tensors(to_parameter, args[1]), *args[2:])
        elif func in (torch.autograd.backward, Tensor.backward):
            kwargs["inputs"] = map_tensors(to_parameter, kwargs.get("inputs"))
        args, kwargs = map_tensors(to_value, (args, kwargs))
        return map_tensors(lambda out: values.get(id(out), out), func(*args, **kwargs))


setattr(GatheredParameter, PARAMETER_FLAG, True)


def _equals(parameter: ShardedParameter, other: Any = None) -> Any:
    """Makes a gathered parameter equal to its original, so that it finds the original's entry in a dict."""
    return (
        True
        if isinstance(other, GatheredParameter) and other.parameter is parameter
        else Tensor.__eq__(parameter, other)
    )


ShardedParameter.__eq__ = _equals  # type: ignore[assignment, method-assign]


def _as_given(value: Tensor, given: Tensor) -> Tensor:
    if not isinstance(given, ShardedTensor) or not isinstance(given, nn.Parameter):
        return value
    stand_in = value.as_subclass(GatheredParameter)
    stand_in.value, stand_in.parameter = value, given
    return stand_in


def _carry_edits_of_backward(node: Any, value: Tensor, weight: ShardedTensor) -> None:
    """Writes edits back to the shard, if the Function updates its copy of a weight in the backward pass."""
    if in_fake_mode():
        edits = count_edits(value)
        node.register_hook(lambda *_: None if count_edits(value) == edits else reject_tracing(_EDITS_IN_BACKWARD))
        return
    find, before = mirrors.Alias(value), list[Tensor]()

    def look(*_: Any) -> None:
        if (kept := find()) is not None:
            before[:] = [weight.sharding.take(kept).clone()]

    def carry(*_: Any) -> None:
        if before and (kept := find()) is not None:
            carry_edits(weight, before.pop(), kept)

    node.register_prehook(look)
    node.register_hook(carry)


class _Attach(Function):
    """Gathers a sharded tensor that a custom Function has returned, and passes the gradient on to that Function."""

    @staticmethod
    def forward(ctx: Any, output: Proxy) -> Tensor:
        return full_tensor(output, "the result of an autograd.Function").detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def apply(cls: type[Function], *args: Any, **kwargs: Any) -> Any:
    def run(args: tuple, kwargs: dict) -> Any:
        before = _in_apply.set(True)
        try:
            result = direct(cls)(*args, **kwargs)
        finally:
            _in_apply.reset(before)
        return map_tensors(lambda t: direct(_Attach)(t) if isinstance(t, Proxy) else t, result)

    def guarded(*args: Any, **kwargs: Any) -> Any:
        given = tensors_in((args, kwargs))
        lead = next((tensor for tensor in given if isinstance(tensor, Proxy)), None)
        if lead is None:
            return run(args, kwargs)
        if plain.can_run(args, kwargs) and plain.key_of(cls) in lead.context.plain_functions:
            return plain.run(cls, args)

        def custom_autograd_function(*args: Any, **kwargs: Any) -> Any:
            originals, values = iter(given), tensors_in((args, kwargs))
            weights = [(v, t) for v, t in zip(values, given) if isinstance(t, ShardedTensor) and t.is_of_parameter()]
            weights = [(value, weight) for value, weight in weights if weight.context.in_lockstep]
            with ExitStack() as mirrored:  # the Function may also reach a weight through its module
                for value, weight in weights:
                    if not value.is_meta and not in_fake_mode():
                        mirror = mirrors.Mirror(weight.local, weight.sharding, weight.label, value)
                        mirrored.callback(mirror.open(mirror).close)
                result = run(*map_tensors(lambda value: _as_given(value, next(originals)), (args, kwargs)))
            node = next((t.grad_fn for t in tensors_in(result) if isinstance(t.grad_fn, node_class(cls))), None)
            if node is not None:
                for value, weight in weights:
                    _carry_edits_of_backward(node, value, weight)
            return result

        custom_autograd_function.__name__ = cls.__name__
        return run_gathered(custom_autograd_function, args, kwargs, opaque=True)

    build_pending(args)
    if cls is INPUT_SAVER:  # the recomputation must get the same tensors as the forward pass
        return run(args, kwargs)
    if (kernel := kernel_for(cls, args, kwargs)) is not None:
        return kernel(*args, **kwargs)
    for mode in reversed(function_modes()):
        if isinstance(mode, SeesCustomFunctions):
            return mode.custom_function(cls, guarded, args, kwargs)
    return guarded(*args, **kwargs)
