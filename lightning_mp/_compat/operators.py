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

safe_softmax = torch._safe_softmax  # a row that is masked altogether gives zeros
grouped_mm = torch._grouped_mm  # behind `F.grouped_mm`
foreach_norm = torch._foreach_norm
check_and_unscale = torch._amp_foreach_non_finite_check_and_unscale_  # the gradient scaler's
UNSAFE_VIEW = _aten._unsafe_view  # a reshape of a fresh result, which torch does not call a view
GROUPED_MM = _aten._grouped_mm
READ_SCALAR = _aten._local_scalar_dense  # behind `item()` and `bool()`
FUSED_ATTENTION = _aten._scaled_dot_product_flash_attention_for_cpu
FUSED_ATTENTION_BACKWARD = _aten._scaled_dot_product_flash_attention_for_cpu_backward


def on_lists(names: Iterable[str]) -> list[Callable]:
    """The foreach forms of the named functions, in place or not, and the fused kernels of optimizers."""
    listed = [f"_foreach_{name}{end}" for name in names for end in ("", "_")]
    listed += [f"_fused_{name}_" for name in ("adam", "adamw", "sgd", "adagrad")]
    return [getattr(torch, name) for name in listed if hasattr(torch, name)]


def works_on_lists(name: str) -> bool:
    return name.startswith(("_foreach_", "_fused_"))


def edits_operands(operator: Any) -> bool:
    return operator._schema.is_mutable


def chunk_size(options: Any, input: Tensor, classes: int) -> int:
    """The rows for which `F.linear_cross_entropy` would have logits at a time."""
    sizes = {"num_batches": input.shape[0], "in_features": input.shape[1], "num_classes": classes}
    return options._adjust(**sizes, dtype=input.dtype, device=input.device).batch_chunk_size


def attention_is_fused(*args: Any, **kwargs: Any) -> bool:
    """Whether `F.scaled_dot_product_attention` would take a fused kernel for these arguments."""
    return torch._fused_sdp_choice(*args, **kwargs) != SDPBackend.MATH.value


def keep_in_order(library: torch.library.Library, name: str) -> None:
    """A compiler must neither drop nor merge the calls of this operator, nor move one past another."""
    library._register_effectful_op(f"{library.ns}::{name}", EffectType.ORDERED)


def temporary_library(patches: Patches, namespace: str) -> torch.library.Library:
    """For further kernels of existing operators, which end with `patches`."""
    library = torch.library.Library(namespace, "IMPL")
    patches.on_undo(library._destroy)
    return library


def fuse_attention_on_meta(patches: Patches, as_on_a_cpu: bool) -> None:
    """The meta device would compute attention step by step, and keep a square matrix that no real device does.

    Only a CPU has no fused kernel with dropout, or for values of another width than the queries.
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
        width = max(value.shape[-1], query.shape[-1])  # this kernel takes only one
        padded = [each if each.shape[-1] == width else F.pad(each, (0, width - each.shape[-1])) for each in operands]
        return FUSED_ATTENTION(*padded)[0][..., : value.shape[-1]]

    patches.set(F, "scaled_dot_product_attention", attention)
