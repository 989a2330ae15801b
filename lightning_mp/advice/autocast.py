"""Autocast for the meta device, which has none. It covers the operators that decide a step's memory and traffic."""

from collections.abc import Callable
from typing import Any

import torch

from lightning_mp._compat.operators import FUSED_ATTENTION, temporary_library
from lightning_mp._compat.patches import Patches
from lightning_mp.tensor import imitation, products
from lightning_mp.tensor.containers import map_tensors, tensors_in

_aten = torch.ops.aten
_KEY = "AutogradMeta"  # The casts run above autograd, as autocast's do, so they are saved and differentiated.
_TO_HALF = (
    *(_aten.linear, _aten.mm, _aten.addmm, _aten.bmm, _aten.baddbmm, _aten.prelu, _aten.convolution),
    *(getattr(_aten, f"{kind}{dimensions}d") for kind in ("conv", "conv_transpose") for dimensions in (1, 2, 3)),
    *(_aten.scaled_dot_product_attention, FUSED_ATTENTION),
)
_TO_FLOAT32 = (_aten.cross_entropy_loss, _aten.nll_loss, _aten.mse_loss, _aten.binary_cross_entropy_with_logits)
_TO_FLOAT32_ON_A_GPU = (_aten.layer_norm, _aten.group_norm, _aten.softmax, _aten.log_softmax)


def autocast_on_meta(patches: Patches, dtype: torch.dtype, as_on_a_cpu: bool) -> None:
    """Registers casting kernels until `patches` is undone. They cast while `imitation.autocast` is set."""
    library = temporary_library(patches, "aten")
    widened = _TO_FLOAT32 if as_on_a_cpu else _TO_FLOAT32 + _TO_FLOAT32_ON_A_GPU
    for packet, target in (dict.fromkeys(_TO_HALF, dtype) | dict.fromkeys(widened, torch.float32)).items():
        operator = getattr(packet, next(name for name in ("int", "input", "default") if name in packet.overloads()))
        library.impl(operator, _casting(torch.library.get_kernel(operator, _KEY), target), _KEY, with_keyset=True)


def _casting(kernel: Any, dtype: torch.dtype) -> Callable:
    def call(keys: Any, *args: Any, **kwargs: Any) -> Any:
        dtypes = {each.dtype for each in tensors_in((args, kwargs)) if each.is_floating_point()}
        may_be_backward = len(dtypes) == 1 and not torch.is_grad_enabled()  # Autocast leaves a backward pass as it is.
        if imitation.autocast is not None and not may_be_backward:
            args, kwargs = map_tensors(lambda tensor: products.autocast_to(tensor, dtype), (args, kwargs))
        with imitation.without_autocast():
            return kernel.call_boxed(keys, *args, **kwargs)

    return call
