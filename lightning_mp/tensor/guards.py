"""Doors in torch that bypass `__torch_function__`. Each guard gathers sharded arguments and otherwise only passes
the call on, so they are installed once, with the first sharded module, and stay."""

import functools
import gc
from collections.abc import Callable
from types import BuiltinFunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch._functorch import eager_transforms, vmap
from torch.autograd import Function
from torch.autograd.function import FunctionMeta, _SingleLevelFunction
from torch.utils import _foreach_utils

from lightning_mp.tensor.collectives import direct
from lightning_mp.tensor.fallback import on_whole
from lightning_mp.tensor.sharded import Proxy, ShardedParameter, ShardedTensor, map_tensors, tensors_in, whole

watchers: list[Callable[[str, Callable, tuple, dict], Any]] = []  # a mode would not see a custom function's call

_applying: list[type] = []


@functools.cache
def install() -> None:
    # Since torch 2.14 `Function.apply` is the C function itself, and before that it passed the call on to its base.
    owner: Any = _SingleLevelFunction if isinstance(vars(Function)["apply"], classmethod) else Function
    owner.apply = classmethod(_apply)
    if owner is Function:
        _rebind_aliases()
    doors = [(torch._C.ScriptFunction, "__call__"), (vmap, "_add_batch_dim"), (eager_transforms, "_wrap_for_grad")]
    for owner, name in doors:
        setattr(owner, name, _gathering(getattr(owner, name)))
    data: Any = torch._C.TensorBase.__dict__["data"]
    nn.Parameter.data = property(data.__get__, lambda self, value: data.__set__(self, whole(value)))  # type: ignore[assignment]
    nn.TransformerEncoder.forward = _zeroing_padding(nn.TransformerEncoder.forward)  # type: ignore[method-assign]
    listable: list[Any] = _foreach_utils._foreach_supported_types
    listable += [ShardedTensor, ShardedParameter]  # clipping then needs one exchange for all norms


def _rebind_aliases() -> None:
    """A name such as `gelu = Gelu.apply` would go round the guard. A class's namespace cannot be edited so."""
    for namespace in [each for each in gc.get_objects() if type(each) is dict]:
        for name, value in list(namespace.items()):
            if type(value) is BuiltinFunctionType and value.__name__ == "apply":
                cls = value.__self__
                ours = str(namespace.get("__package__")).partition(".")[0] == "lightning_mp"
                if isinstance(cls, FunctionMeta) and not ours and "__module__" not in namespace:
                    namespace[name] = MethodType(_apply, cls)


def refuse_unguarded(args: tuple) -> None:
    """For a call with forward gradients off, as they are inside a custom function."""
    if not _applying and not torch.is_inference_mode_enabled():
        for tensor in tensors_in(args):
            if isinstance(tensor, Proxy) and tensor.requires_grad:
                raise RuntimeError(
                    f"A torch.autograd.Function got {getattr(tensor, 'label', 'a sharded tensor')} through a stored "
                    "reference to its `apply`, so its gradient would be lost. Call it as `TheFunction.apply(...)`."
                )


def _any_sharded(value: Any) -> bool:
    return any(isinstance(tensor, Proxy) for tensor in tensors_in(value))


def _gathering(function: Callable) -> Callable:
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if _any_sharded((args, kwargs)):
            return on_whole(function, args, kwargs, keep_views=False)
        return function(*args, **kwargs)

    return guarded


class _Attach(Function):
    """A custom function returned a sharded tensor. Forward: its whole value. Backward: into that function."""

    @staticmethod
    def forward(ctx: Any, output: Proxy) -> Tensor:
        return whole(output, "the result of an autograd.Function").detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def _apply(cls: type[Function], *args: Any, **kwargs: Any) -> Any:
    apply = direct(cls)

    def custom_autograd_function(*args: Any, **kwargs: Any) -> Any:
        _applying.append(cls)
        try:
            result = apply(*args, **kwargs)
        finally:
            _applying.pop()
        return map_tensors(lambda t: direct(_Attach)(t) if isinstance(t, Proxy) else t, result)

    guarded = _gathering(custom_autograd_function)
    return watchers[-1](cls.__name__, guarded, args, kwargs) if watchers else guarded(*args, **kwargs)


def _zeroing_padding(forward: Callable) -> Callable:
    """In evaluation `nn.TransformerEncoder` skips padding and leaves zeros there, but not for tensor subclasses."""

    @functools.wraps(forward)
    def guarded(
        self: Any, src: Tensor, mask: Any = None, src_key_padding_mask: Any = None, is_causal: Any = None
    ) -> Tensor:
        padding = None if mask is not None or src_key_padding_mask is None else src_key_padding_mask.bool()
        if padding is None or not _would_skip_padding(self, src, padding):
            return forward(self, src, mask, src_key_padding_mask, is_causal)
        for layer in self.layers:
            src = layer(src, src_mask=None, is_causal=bool(is_causal), src_key_padding_mask=src_key_padding_mask)
        src = src.masked_fill(padding[..., None], 0)
        return src if self.norm is None else self.norm(src)

    return guarded


def _would_skip_padding(encoder: Any, src: Tensor, padding: Tensor) -> bool:
    """torch's conditions for that path, where only sharding or the planner's watching stands in its way."""
    first = encoder.layers[0]
    if first.training or not getattr(encoder, "use_nested_tensor", False) or src.ndim != 3:
        return False
    tensors = [src, *first.parameters()]
    return (
        torch.overrides.has_torch_function(tensors)
        and torch.backends.mha.get_fastpath_enabled()
        and not torch.is_autocast_enabled()
        and not (torch.is_grad_enabled() and any(t.requires_grad for t in tensors))
        and bool((padding[:, 1:] >= padding[:, :-1]).all())
    )
