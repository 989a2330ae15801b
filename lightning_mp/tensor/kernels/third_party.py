"""Declarations for the custom Functions of flash-attn, Liger and Mamba. Nothing here imports those packages.

Projects often copy these kernels, so they are known by their names. Their parameters change between releases, so
tensors are matched by the parameters' names. A call with a float tensor or an option that is not listed is gathered.
"""

import inspect
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_mp.tensor.containers import tensors_in
from lightning_mp.tensor.descriptions import Call, Composite, Description
from lightning_mp.tensor.kernels.declared import Declared
from lightning_mp.tensor.kernels.signature import fits, parse
from lightning_mp.tensor.logits.heads import head


class _Known(NamedTuple):
    operands: dict[str, str]  # by parameter; "|" separates the forms that it may have
    results: str  # Those after ";" are returned only if an argument `return_...` is true.
    split: str
    has_own_dropout: bool = False


def _attention(tokens: str, key_tokens: str) -> _Known:
    q, k = f"{tokens} h", f"{key_tokens} h"
    operands = {"q": f"{q} d", "k": f"{k} d", "v": f"{k} e", "alibi_slopes": "h | batch h", "learnable_sink": "h"}
    return _Known(operands, f"{q} e", "h", has_own_dropout=True)


def _packed_attention(tokens: str, key_tokens: str) -> _Known:
    operands = {"q": f"{tokens} h d", "kv": f"{key_tokens} two h d", "qkv": f"{tokens} three h d"}
    return _Known(operands | {"alibi_slopes": "h | batch h"}, f"{tokens} h d", "h", has_own_dropout=True)


_GATE = _Known({"a": "... f", "b": "... f"}, "... f", "... f")
_NORM = _Known({"X": "... d", "W": "d", "B": "d"}, "... d", "...")
_ROTATION = _Known({"q": "b h s d", "k": "b h s d", "cos": "...", "sin": "..."}, "b h s d, b h s d", "h")
_SCAN = {"u": "b d l", "delta": "b d l", "z": "b d l", "A": "d n", "D": "d", "delta_bias": "d"}
_SCAN |= dict.fromkeys("BC", "d n | b n l | b g n l")
_CHUNK_SCAN = {"x": "b l h p", "z": "b l h p", "dt": "b l h", "A": "h", "dt_bias": "h", "D": "h | h p"}
_CHUNK_SCAN |= {"B": "b l h n", "C": "b l h n", "initial_states": "b h p n"}
_KNOWN = {
    "FlashAttnFunc": _attention("b s", "b t"),
    "FlashAttnVarlenFunc": _attention("s", "..."),
    **dict.fromkeys(("FlashAttnKVPackedFunc", "FlashAttnQKVPackedFunc"), _packed_attention("b s", "b t")),
    **dict.fromkeys(("FlashAttnVarlenKVPackedFunc", "FlashAttnVarlenQKVPackedFunc"), _packed_attention("s", "t")),
    **dict.fromkeys(("LigerSiLUMulFunction", "LigerGELUMulFunction"), _GATE),
    **dict.fromkeys(("LigerRMSNormFunction", "LigerLayerNormFunction"), _NORM),
    **dict.fromkeys(("LigerRopeFunction", "LigerQwen2VLMRopeFunction"), _ROTATION),
    "SelectiveScanFn": _Known(_SCAN, "b d l; b d n", "d"),
    "MambaChunkScanCombinedFn": _Known(_CHUNK_SCAN, "b l h p; b h p n", "h"),
    "CausalConv1dFn": _Known({"x": "b d l", "weight": "d w", "bias": "d"}, "b d l", "d"),
}


def rule_for(cls: Any) -> Callable[..., Description | None] | None:
    package = cls.__module__.partition(".")[0]
    if (package, cls.__name__) in _REWRITES:
        return partial(_REWRITES[package, cls.__name__].describe, cls, inspect.signature(cls.forward))
    if cls.__name__ in _KNOWN:
        return partial(_declare, _KNOWN[cls.__name__], list(inspect.signature(cls.forward).parameters)[1:])
    return None


def _declare(known: _Known, parameters: list[str], call: Call, *args: Any, **kwargs: Any) -> Declared | None:
    names = {id(value): name for name, value in (*zip(parameters, args), *kwargs.items())}
    named = dict(zip(parameters, args)) | kwargs
    operands, given = [], iter([name for name, value in named.items() if isinstance(value, Tensor)])
    for tensor in call.tensors():
        # Lengths and indices have no heads, so they are passed whole.
        forms = known.operands.get(
            next(given) if id(tensor) in names else "", "" if tensor.is_floating_point() else "..."
        )
        operands.append(next((form for form in forms.split("|") if form and fits(form.split(), tensor.ndim)), None))
    results, _, optional = known.results.partition(";")
    if any(value is True for name, value in named.items() if name.startswith("return_")):
        results = optional and f"{results},{optional}"
    if None in operands or not results:
        return None
    try:
        signature = parse(f"{','.join(map(str, operands))}->{results}", known.split)
    except ValueError:  # An operand that gives a result its shape is missing.
        return None
    axes = signature.axes([each.shape for each in call.tensors()])
    return axes and Declared(call, axes, is_users=False, has_own_dropout=known.has_own_dropout)


# A fused kernel that sums over the sharded axis cannot run on a shard. It is rewritten in terms of calls that can.


class _Rewrite(NamedTuple):
    """`body` takes the Function's arguments by name. Any other must have its default, or be `ignored`."""

    body: Callable
    ignored: set[str]
    options: Sequence[str] = ()  # the names that `body` takes as `**options`
    declines: tuple[str, str] | None = None  # an argument and a value, whose meaning depends on the release

    def describe(self, cls: type, signature: inspect.Signature, call: Call, *args: Any, **kwargs: Any) -> Any:
        given = dict(list(signature.bind(None, *args, **kwargs).arguments.items())[1:])
        own = {*inspect.signature(self.body).parameters, *self.options}
        others = {name: value for name, value in given.items() if name not in own and name not in self.ignored}
        if tensors_in(others) or any(value != signature.parameters[name].default for name, value in others.items()):
            return None
        if self.declines is not None and given.get(self.declines[0]) == self.declines[1]:
            return None
        return Composite(partial(self.body, cls, **{name: given[name] for name in own & given.keys()}), verbatim=True)


class _LigerOptions(NamedTuple):
    ignore_index: int = -100
    lse_square_scale: float = 0.0  # the weight of the z-loss
    label_smoothing: float = 0.0
    reduction: str = "mean"
    softcap: float | None = None


def _liger_loss(cls: Any, logits: Tensor, target: Tensor, weight: Tensor | None, options: _LigerOptions) -> tuple:
    """Liger computes in float32, and gives a mean over no tokens as 0. A result not asked for is None."""
    ignore_index, z_scale, smoothing, reduction, softcap = options
    logits = logits.float() if softcap is None else torch.tanh(logits.float() / softcap) * softcap
    weight, valid = None if weight is None else weight.float(), target != ignore_index
    summing = "none" if reduction == "none" else "sum"
    loss = F.cross_entropy(
        logits, target, weight, ignore_index=ignore_index, reduction=summing, label_smoothing=smoothing
    )
    if reduction == "mean":
        count = (valid if weight is None else weight[target * valid] * valid).sum()
        loss = loss / count.masked_fill(count == 0, 1)
    if z_scale:
        z_loss = z_scale * logits.logsumexp(-1).square() * valid
        z_loss = z_loss / valid.sum().clamp(min=1) if reduction == "mean" else z_loss
        loss = loss + (z_loss if reduction == "none" else z_loss.sum())
    unasked = [None for name in inspect.signature(cls.forward).parameters if name.startswith("return_")]
    return loss, *unasked


def _liger_logits_loss(cls: Any, _input: Tensor, target: Tensor, weight: Tensor | None = None, **options: Any) -> tuple:
    loss, *unasked = _liger_loss(cls, _input, target, weight, _LigerOptions(**options))
    return loss.to(_input.dtype), *unasked


def _liger_linear_loss(
    cls: Any,
    _input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ce_weight: Tensor | None = None,
    **options: Any,
) -> tuple:
    return _liger_loss(cls, head(_input, weight, bias), target, ce_weight, _LigerOptions(**options))


def _mamba_block(
    cls: Any,
    xz: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    x_proj_weight: Tensor,
    delta_proj_weight: Tensor,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    A: Tensor,
    D: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = True,
) -> Tensor:
    """Runs the block's convolution and projections as layers, around the package's own scan. `xz` is (b, 2 d, l)."""
    (x, z), (channels, _, width), rank = xz.chunk(2, 1), conv1d_weight.shape, delta_proj_weight.shape[1]
    x = F.silu(F.conv1d(F.pad(x, (width - 1, 0)), conv1d_weight, conv1d_bias, groups=channels))
    projected = F.linear(x.mT, x_proj_weight)  # (b, l, rank + 2 n)
    delta, (B, C) = F.linear(projected[..., :rank], delta_proj_weight).mT, projected[..., rank:].mT.chunk(2, 1)
    scan = sys.modules[cls.__module__].SelectiveScanFn.apply
    return F.linear(scan(x, delta, A, B, C, D, z, delta_bias, delta_softplus).mT, out_proj_weight, out_proj_bias)


_REWRITES = {
    ("liger_kernel", "LigerCrossEntropyFunction"): _Rewrite(_liger_logits_loss, {"in_place"}, _LigerOptions._fields),
    ("liger_kernel", "LigerFusedLinearCrossEntropyFunction"): _Rewrite(
        _liger_linear_loss, {"accum_dtype", "chunk_mem_const"}, _LigerOptions._fields, declines=("reduction", "none")
    ),
    ("mamba_ssm", "MambaInnerFn"): _Rewrite(_mamba_block, {"checkpoint_lvl", "b_c_dt_rms_eps"}),
}
