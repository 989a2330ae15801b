"""Gathers the sharded tensors in a step's output, since callbacks may read it on one rank only."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from lightning_utilities import apply_to_collection

from lightning_mp.tensor.sharded import Proxy, full_tensor


def _holds_proxy(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return isinstance(value, Proxy)
    if isinstance(value, (Mapping, list, tuple)):
        return any(map(_holds_proxy, value.values() if isinstance(value, Mapping) else value))
    return dataclasses.is_dataclass(value) and _holds_proxy(getattr(value, "__dict__", ()))


def with_full_tensors(output: Any) -> Any:
    if not _holds_proxy(output):
        return output
    return apply_to_collection(output, Proxy, full_tensor, "the output of a step", allow_frozen=True)
