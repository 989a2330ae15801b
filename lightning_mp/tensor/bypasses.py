"""Patches the entry points of torch that bypass `__torch_function__`, so that they handle sharded tensors.

Ordinary tensors pass through unchanged. The patches are active while any mesh has a `Context`.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_mp._compat.patches import Patches
from lightning_mp._compat.tensors import GRADIENT_ATTRIBUTES
from lightning_mp._compat.torch_patches import Wrappers, accept_in_foreach_kernels, wrap_bypasses
from lightning_mp.tensor.containers import tensors_in
from lightning_mp.tensor.context import TORCH_PATCHES
from lightning_mp.tensor.fallback import resizing_error, run_gathered
from lightning_mp.tensor.parameters import assign_data, new_parameter
from lightning_mp.tensor.redistribute import tracked
from lightning_mp.tensor.rules.flex import in_place_of_operator
from lightning_mp.tensor.rules.memory import mirrored, set_memory
from lightning_mp.tensor.sharded import Proxy, ShardedParameter, ShardedTensor, full_tensor


@TORCH_PATCHES.installs
def _install(patches: Patches) -> None:
    wrappers = Wrappers(
        opaque_call=gathering,
        set_attribute=_assigning,
        as_subclass=_changing_class,
        set_memory=_setting,
        make_parameter=_making_a_parameter,
        swap_tensors=_rejecting_swaps,
        to_dlpack=_exporting,
        transformer_encoder=_zeroing_padding,
        flex_operator=_attending,
        flatten_rnn=_flattening,
    )
    wrap_bypasses(patches, wrappers)
    # With foreach kernels, clipping needs one collective for all norms, and optimizers stay fast on a GPU.
    accept_in_foreach_kernels(patches, (ShardedTensor, ShardedParameter))


def _any_sharded(value: Any) -> bool:
    return any(isinstance(tensor, Proxy) for tensor in tensors_in(value))


def gathering(function: Callable) -> Callable:
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if _any_sharded((args, kwargs)):
            return run_gathered(function, args, kwargs, opaque=True)
        return function(*args, **kwargs)

    return guarded


def _assigning(set_attribute: Callable) -> Callable:
    """Intercepts `ordinary.data = sharded`, which would otherwise leave a tensor without storage."""

    def guarded(self: Tensor, name: str, value: Any) -> None:
        if not isinstance(value, Proxy) or name not in ("data", *GRADIENT_ATTRIBUTES):
            set_attribute(self, name, value)
        elif name == "data":
            assign_data(self, value)
        else:
            set_attribute(self, name, full_tensor(value, "`.grad`"))

    return guarded


def _setting(set_: Callable) -> Callable:
    def guarded(*args: Any, **kwargs: Any) -> Any:
        return (set_memory if _any_sharded((args, kwargs)) else set_)(*args, **kwargs)

    return guarded


def _changing_class(as_subclass: Callable) -> Callable:
    def guarded(self: Tensor, cls: type) -> Tensor:
        if not isinstance(self, Proxy):
            return as_subclass(self, cls)
        if cls is Tensor or issubclass(cls, Proxy):
            return self[...]
        return as_subclass((full_tensor if tracked(self) else mirrored)(self, "as_subclass"), cls)

    return guarded


def _making_a_parameter(make: Callable) -> Any:
    def guarded(cls: type, data: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(data, Proxy):
            return make(cls, data, *args, **kwargs)
        # `requires_grad` has another name and another default in `Tensor._make_subclass`.
        given, default = [*args, *kwargs.values()], make.__name__ == "__new__"
        return new_parameter(cls, data, given[0] if given else default, make)

    return staticmethod(guarded)


def _rejecting_swaps(swap: Callable) -> Callable:
    def guarded(t1: Tensor, t2: Tensor) -> None:
        for tensor in (t1, t2):
            if isinstance(tensor, Proxy):
                raise resizing_error("swap_tensors", tensor)
        swap(t1, t2)

    return guarded


def _exporting(to_dlpack: Callable) -> Callable:
    return lambda data, *args, **kwargs: to_dlpack(mirrored(data, "to_dlpack"), *args, **kwargs)


def _attending(operator: Callable) -> Callable:
    """Intercepts the operator behind `flex_attention`, which arrives uncompiled only if compiling is disabled."""

    def guarded(*args: Any) -> Any:
        return operator(*args) if torch.compiler.is_dynamo_compiling() else in_place_of_operator(*args)

    return guarded


def _flattening(flatten: Callable) -> Callable:
    """Skips moving sharded recurrent weights into one buffer. cuDNN then makes that buffer in each call."""

    @functools.wraps(flatten)
    def guarded(self: Any) -> None:
        if not _any_sharded(list(self.parameters(recurse=False))):
            flatten(self)

    return guarded


def _zeroing_padding(forward: Callable) -> Callable:
    """Imitates the fast path of `nn.TransformerEncoder`, which zeroes padding but is skipped for tensor subclasses."""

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
    """Returns whether torch would take its fast path if the tensors were not sharded or being traced."""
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
