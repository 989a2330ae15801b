"""torch's private operators, and the private parts of `torch.library`."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._library.effects import EffectType
from torch.nn.attention import SDPBackend

from lightning_mp._compat.patches import Patches

_aten = torch.ops.aten

safe_softmax = torch._safe_softmax  # a fully masked row gives zeros
grouped_mm = torch._grouped_mm  # behind `F.grouped_mm`
weight_norm = torch._weight_norm  # behind both of torch's `weight_norm` functions
scaled_mm = torch._scaled_mm  # the product of float8 matrices
foreach_norm = torch._foreach_norm
check_and_unscale = torch._amp_foreach_non_finite_check_and_unscale_  # behind the gradient scaler
UNSAFE_VIEW = _aten._unsafe_view  # a reshape of a fresh result, which torch does not call a view
GROUPED_MM = _aten._grouped_mm
READ_SCALAR = _aten._local_scalar_dense  # behind `item()` and `bool()`
FUSED_ATTENTION = _aten._scaled_dot_product_flash_attention_for_cpu
FUSED_ATTENTION_BACKWARD = _aten._scaled_dot_product_flash_attention_for_cpu_backward


def on_lists(names: Iterable[str]) -> list[Callable]:
    """Returns the foreach forms of the named functions, in place and out of place, and the fused optimizer kernels."""
    listed = [f"_foreach_{name}{end}" for name in names for end in ("", "_")]
    listed += [f"_fused_{name}_" for name in ("adam", "adamw", "sgd", "adagrad")]
    return [getattr(torch, name) for name in listed if hasattr(torch, name)]


def works_on_lists(name: str) -> bool:
    return name.startswith(("_foreach_", "_fused_"))


def edits_operands(operator: Any) -> bool:
    return operator._schema.is_mutable


def spellings_of_operator(function: Any) -> list[Callable]:
    """Returns the functions as which a `torch.library` operator reaches `__torch_function__`, or none for any other."""
    overload = function._opoverload if isinstance(function, torch.library.CustomOpDef) else function
    if isinstance(overload, torch._ops.OpOverloadPacket):
        return [overload, *(getattr(overload, name) for name in overload.overloads())]
    return [overload, overload.overloadpacket] if isinstance(overload, torch._ops.OpOverload) else []


def chunk_size(options: Any, input: Tensor, classes: int) -> int:
    """Returns the number of rows for which `F.linear_cross_entropy` would hold logits at a time."""
    sizes = {"num_batches": input.shape[0], "in_features": input.shape[1], "num_classes": classes}
    return options._adjust(**sizes, dtype=input.dtype, device=input.device).batch_chunk_size


def attention_is_fused(*args: Any, **kwargs: Any) -> bool:
    """Returns whether `F.scaled_dot_product_attention` would use a fused kernel for these arguments."""
    return torch._fused_sdp_choice(*args, **kwargs) != SDPBackend.MATH.value


def keep_in_order(library: torch.library.Library, name: str) -> None:
    """Forbids compilers to drop, merge or reorder the calls of an operator."""
    library._register_effectful_op(f"{library.ns}::{name}", EffectType.ORDERED)


def temporary_library(patches: Patches, namespace: str) -> torch.library.Library:
    """Returns a library for adding kernels to existing operators. They are removed when `patches` end."""
    library = torch.library.Library(namespace, "IMPL")
    patches.on_undo(library._destroy)
    return library


def fuse_attention_on_meta(patches: Patches, as_on_a_cpu: bool) -> None:
    """Uses fused attention on the meta device, which would otherwise save a score matrix that real devices do not.

    With `as_on_a_cpu`, attention stays unfused where a CPU has no fused kernel: with dropout, or if the values have
    another width than the queries.
    """
    original: Callable = F.scaled_dot_product_attention

    def attention(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        masks = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
        operands, drops = (query, key, value), kwargs.get("dropout_p", args[1] if len(args) > 1 else 0)
        if (
            torch.overrides.has_torch_function((*operands, *masks))
            or any(each.ndim != 4 or len(each) != len(query) or each.shape[1] > query.shape[1] for each in operands)
            or (as_on_a_cpu and (drops or value.shape[-1] != query.shape[-1]))
        ):
            return original(query, key, value, *args, **kwargs)
        if value.shape[-1] == query.shape[-1]:
            return FUSED_ATTENTION(*operands)[0]
        width = max(value.shape[-1], query.shape[-1])  # this kernel needs equal widths
        padded = [each if each.shape[-1] == width else F.pad(each, (0, width - each.shape[-1])) for each in operands]
        return FUSED_ATTENTION(*padded)[0][..., : value.shape[-1]]

    patches.set(F, "scaled_dot_product_attention", attention)
