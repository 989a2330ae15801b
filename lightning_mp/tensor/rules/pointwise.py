"""Functions of single elements, and casts."""

from typing import Any

import torch
from torch import Tensor

from lightning_mp.tensor.descriptions import Aligned, Call, Composite, functions, rule
from lightning_mp.tensor.sharded import Proxy

NAMES = """
    abs acos acosh add addcdiv addcmul asin asinh atan atan2 atanh bitwise_and bitwise_not bitwise_or bitwise_xor ceil
    celu clamp clamp_max clamp_min clip clone copysign cos cosh div divide elu eq erf erfc erfinv exp exp2 expit expm1
    floor floor_divide fmax fmin fmod frac ge gelu gt hardshrink hardsigmoid hardswish hardtanh hypot isfinite isinf
    isnan le leaky_relu lerp log log10 log1p log2 logaddexp logical_and logical_not logical_or logical_xor logit
    logsigmoid lt masked_fill maximum minimum mish mul multiply nan_to_num ne neg negative pow reciprocal relu relu6
    remainder round rsqrt rsub selu sgn sigmoid sign silu sin sinh softplus softshrink softsign sqrt square sub subtract
    tan tanh tanhshrink threshold true_divide trunc xlogy
""".split()  # noqa: SIM905
_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "div")
_OPERATORS = [f"__{r}{name}__" for name in _BINARY for r in ("", "r")]
_OPERATORS += [f"__{name}__" for name in ("neg", "pos", "abs", "invert", "eq", "ne", "lt", "le", "gt", "ge")]
_IN_PLACE = [f"{name}_" for name in (*NAMES, "zero", "fill", "copy", "detach")] + [f"__i{n}__" for n in _BINARY]
_CASTS = "bfloat16 bool cpu cuda double float half int long contiguous zeros_like ones_like empty_like full_like"
CASTS = frozenset(functions(f"{_CASTS} to clone"))


@rule(*NAMES, *_OPERATORS, _CASTS, "detach")
def _pointwise(call: Call, *args: Any, inplace: bool = False, **kwargs: Any) -> Aligned:
    return Aligned(call, call.tensors(), in_place=inplace)


@rule(*_IN_PLACE)
def _in_place(call: Call, target: Tensor, *args: Any, **kwargs: Any) -> Aligned:
    return Aligned(call, call.tensors(), in_place=True)


@rule("where")
def _where(call: Call, condition: Tensor, input: Any, other: Any) -> Aligned:
    return Aligned(call, call.tensors())


@rule("prelu")
def _prelu(call: Call, input: Tensor, weight: Tensor) -> Aligned:
    axes = range(-input.ndim, 0)
    return Aligned(call, [input, weight], [axes, [axes[1] if weight.numel() > 1 else None] * weight.ndim])


@rule("to")
def _to(call: Call, x: Tensor, *args: Any, **kwargs: Any) -> Aligned | Composite:
    if args and isinstance(args[0], Tensor):
        return Composite(lambda: x.to(args[0].device, args[0].dtype, *args[1:], **kwargs))
    return Aligned(call, [x])


@rule("type_as")
def _type_as(call: Call, x: Tensor, other: Tensor) -> Composite:
    return Composite(lambda: x.to(other.device, other.dtype))


@rule("type")
def _type(call: Call, x: Tensor, dtype: Any = None, non_blocking: bool = False) -> Aligned | Composite | None:
    if dtype is None:
        return Composite(x.local.type) if isinstance(x, Proxy) else None
    return Aligned(call, [x]) if isinstance(dtype, (torch.dtype, type, str)) else None
