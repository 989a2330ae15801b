"""Keeps deferred tensors out of the way of `torch.compile` and fake tensors, which decline classes they do not know."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_mp._compat.dispatch import in_fake_mode, let_compiled_code_accept, tree_map_only, without_dispatch_modes


def is_tracing() -> bool:
    return torch.compiler.is_compiling() or in_fake_mode()


def call_unrecorded(subclass: type[Tensor], func: Callable, args: tuple, kwargs: dict) -> Any:
    """Makes a call that is only being traced, as if the tensors of `subclass` were ordinary ones."""
    let_compiled_code_accept(subclass)
    try:
        return func(*args, **kwargs)
    except TypeError as error:  # only operators are declined; a question such as `_is_view` needs the tensor itself
        if "Multiple dispatch failed" not in str(error):
            raise
    with without_dispatch_modes():
        args, kwargs = tree_map_only(subclass, lambda tensor: tensor.as_subclass(Tensor), (args, kwargs))
    return func(*args, **kwargs)
