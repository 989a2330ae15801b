"""TorchScript and the exporters cannot hold a sharded weight, so they are given a module with mirrors of them."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

from torch import Tensor, nn

from lightning_mp._compat.modules import own_buffers, own_parameters
from lightning_mp._compat.patches import Patches
from lightning_mp._compat.torch_patches import wrap_exporters
from lightning_mp.comm import call_sites
from lightning_mp.params.linear import show_cuts
from lightning_mp.tensor.context import TORCH_PATCHES, Context
from lightning_mp.tensor.rules.memory import mirrored
from lightning_mp.tensor.sharded import Proxy, ordinary


@TORCH_PATCHES.installs
def _install(patches: Patches) -> None:
    wrap_exporters(patches, _with_full_module)


def _with_full_module(export: Callable) -> Callable:
    @functools.wraps(export)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        module = next((each for each in (*args, *kwargs.values()) if isinstance(each, nn.Module)), None)
        with Patches() as patches:
            patches.replace(nn.TransformerEncoder, "forward", inspect.unwrap)  # TorchScript reads its source.
            if module is not None and any(isinstance(t, Proxy) for t in chain(module.parameters(), module.buffers())):
                patches.enter(_full_weights(module))
            return export(*args, **kwargs)

    return guarded


@contextmanager
def _full_weights(root: nn.Module) -> Iterator[None]:
    """Temporarily replaces the module's sharded parameters and buffers by full tensors."""
    tables = [table for module in root.modules() for table in (own_parameters(module), own_buffers(module))]
    sharded = [(table, name, t) for table in tables for name, t in table.items() if isinstance(t, Proxy)]
    copies = {key: _copy(tensor) for key, tensor in {id(tensor): tensor for *_, tensor in sharded}.items()}
    try:
        for table, name, tensor in sharded:
            table[name] = copies[id(tensor)]
        show_cuts(root)
        yield
    finally:
        for table, name, tensor in sharded:
            table[name] = tensor
        show_cuts(root)


def _copy(tensor: Proxy) -> Tensor:
    copy = ordinary(tensor, mirrored(tensor.detach(), "exporting"))
    if copy.requires_grad:
        copy.register_hook(
            functools.partial(_reject_training, tensor.context, tensor.label, call_sites.users_call_site())
        )
    return copy


def _reject_training(context: Context, label: str, call_site: str | None, _: Tensor) -> None:
    if context.is_training:
        raise RuntimeError(
            f"The module that was scripted, traced or exported at {call_site} has a copy of {label}, which is "
            "sharded, so training it would not change the weight. Make it before the run, which keeps its weights "
            "replicated."
        )
