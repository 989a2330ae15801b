"""Runs a custom Function that is written in torch's own operations on the sharded tensors themselves.

Each operation in its forward and backward pass then goes through its rule, so no declaration is needed. Autograd sees
a Function of ours, whose tensors are the local shards. The dry run finds out which Functions are plain, since one that
reads raw memory is better served by gathering its operands once.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.overrides import TorchFunctionMode

from lightning_mp._compat.autograd import direct, with_forward_grad
from lightning_mp._compat.dispatch import in_fake_mode, in_forward_ad, in_transform
from lightning_mp.tensor.calls import AUTOGRAD
from lightning_mp.tensor.containers import tensors_in
from lightning_mp.tensor.fallback import name_of
from lightning_mp.tensor.redistribute import as_gradient
from lightning_mp.tensor.sharded import Proxy, ShardedParameter, ShardedTensor, full_tensor, to_local, wrap

CALLS_USER_CODE = True  # See `tensor/compiled/recording.py`.
_RAW_MEMORY = {"data_ptr", "const_data_ptr", "untyped_storage", "storage", "numpy", "__array__", "__dlpack__"}
_READS = {"item", "tolist", "__bool__", "__int__", "__float__"}  # The dry run would see only one branch after these.


def key_of(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


class _Context:
    """The `ctx` that the user's Function sees. `node` is that of `_OnShards`, which saves the local shards."""

    __slots__ = ("__dict__", "node")

    def __init__(self, node: Any) -> None:
        self.node, self.__dict__ = node, node.attributes

    @property
    def needs_input_grad(self) -> tuple[bool, ...]:
        return self.node.needs_input_grad[1:]

    @property
    def saved_tensors(self) -> tuple:
        return tuple(wrapper(local) for wrapper, local in zip(self.node.wrappers, self.node.saved_tensors))

    def save_for_backward(self, *tensors: Any) -> None:
        self.node.wrappers = list(map(_wrapper_for, tensors))
        self.node.save_for_backward(*map(_local, tensors))

    def save_for_forward(self, *_: Tensor) -> None:
        """Forward-mode gradients never come this way."""

    def mark_dirty(self, *tensors: Tensor) -> None:
        self.node.mark_dirty(*map(_local, tensors))

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self.node.mark_non_differentiable(*map(_local, tensors))

    def set_materialize_grads(self, value: bool) -> None:
        self.node.set_materialize_grads(value)


def _local(value: Any) -> Any:
    return value.local if isinstance(value, ShardedTensor) else full_tensor(value, "a custom Function")


def _wrapper_for(value: Any) -> Callable[[Any], Any]:
    """Returns the inverse of `_local` for tensors that are sharded as `value` is. It keeps no activation alive."""
    if isinstance(value, ShardedParameter):
        return lambda _: value
    return _gradient_wrapper_for(value)


def _gradient_wrapper_for(value: Any) -> Callable[[Any], Any]:
    if not isinstance(value, ShardedTensor):
        return lambda local: local
    sharding, label, gathers_output = value.sharding, value.label, value.gathers_output

    def wrapper(local: Tensor | None) -> Tensor | None:
        if local is None:
            return None
        tensor = wrap(as_gradient(local), sharding, label=label)
        tensor.gathers_output = gathers_output
        return tensor

    return wrapper


def _forward(cls: Any, context: Any, args: tuple) -> Any:
    if cls.setup_context is Function.setup_context:
        return cls.forward(context, *args)
    result = cls.forward(*args)
    cls.setup_context(context, args, result)
    return result


def _as_tuple(result: Any) -> tuple:
    return result if isinstance(result, tuple) else (result,)


class _OnShards(Function):
    """`call` holds the user's Function and its arguments, and is given its result. The tensors are local shards."""

    @staticmethod
    def forward(ctx: Any, call: list[Any], *_: Any) -> tuple:
        ctx.cls, args = call
        ctx.attributes, ctx.wrappers = {}, []
        ctx.inputs = [(each.shape, each.sharding) if isinstance(each, ShardedTensor) else None for each in args]
        with with_forward_grad():  # Otherwise the dispatcher takes these for calls in a Function that it has not seen.
            call.append(result := _forward(ctx.cls, _Context(ctx), args))
        ctx.outputs = list(map(_gradient_wrapper_for, _as_tuple(result)))
        return tuple(map(_local, _as_tuple(result)))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple:
        found = _as_tuple(ctx.cls.backward(_Context(ctx), *(wrapper(g) for wrapper, g in zip(ctx.outputs, grads))))
        tag = f"a gradient from {ctx.cls.__name__}"

        def own(grad: Tensor | None, of_input: Any, is_needed: bool) -> Tensor | None:
            if grad is None or not is_needed:
                return None
            if of_input is None:
                return full_tensor(grad, tag)
            shape, sharding = of_input
            return to_local(grad if grad.shape == shape else grad.sum_to_size(shape), sharding, tag)

        return None, *map(own, found, ctx.inputs, ctx.needs_input_grad[1:])


def can_run(args: tuple, kwargs: dict) -> bool:
    """Returns whether `run` can serve a call. Modes keep their own tensors, which get the general treatment."""
    for each in tensors_in(args):
        if isinstance(each, Proxy):
            if not isinstance(each, ShardedTensor) or not each.context.in_lockstep or each.context.splits_samples:
                return False
            if each.context.mirrors or any(mode.owns(each) for mode in each.context.modes):
                return False
    return not (kwargs or in_transform() or in_forward_ad() or in_fake_mode())


def run(cls: type[Function], args: tuple) -> Any:
    call: list[Any] = [cls, args]
    outputs = direct(_OnShards)(call, *map(_local, args))
    result, finished = call.pop(), []
    for given, output in zip(_as_tuple(result), outputs):
        if not isinstance(given, ShardedTensor):
            finished.append(output)
        elif given.local is output:  # Autograd has attached its node to the shard itself.
            finished.append(given)
        else:  # The Function has returned an operand, of which autograd has made a view.
            finished.append(view := _gradient_wrapper_for(given)(output))
            view.make_view(given.as_lineage())
    return tuple(finished) if isinstance(result, tuple) else finished[0]


class _Watch(TorchFunctionMode):
    is_plain = True

    def __torch_function__(self, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func in AUTOGRAD or name_of(func) in _RAW_MEMORY | _READS:
            self.is_plain = False
            raise RuntimeError("This Function is not plain.")
        return func(*args, **kwargs or {})


class _Recorder:
    """Stands for autograd's node while `is_plain` calls a Function's two passes directly."""

    def __init__(self, args: tuple) -> None:
        self.attributes, self.wrappers, self.saved_tensors = dict[str, Any](), list[Callable](), tuple[Any, ...]()
        self.needs_input_grad = (False, *(isinstance(each, Tensor) and each.is_floating_point() for each in args))

    def save_for_backward(self, *tensors: Tensor) -> None:
        self.saved_tensors = tensors

    def mark_non_differentiable(self, *_: Any) -> None:
        pass

    set_materialize_grads = mark_non_differentiable


def _blank(value: Any) -> Any:
    return torch.empty(value.shape, dtype=value.dtype, device="meta") if isinstance(value, Tensor) else value


def is_plain(cls: Any, args: tuple) -> bool:
    """Returns whether both passes of a Function run on meta tensors, with torch's operations only.

    It calls the user's code an extra time, so only a dry run may ask.
    """
    if cls.__module__.startswith("torch."):  # torch looks for their nodes, as for a module's backward hooks.
        return False
    blanks = tuple(map(_blank, args))
    context = _Context(_Recorder(blanks))
    try:
        with torch.no_grad(), _Watch() as watch:
            results = _as_tuple(_forward(cls, context, blanks))
            cls.backward(context, *map(_blank, results))
    except Exception:
        return False
    return watch.is_plain
