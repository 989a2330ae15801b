"""Queries of a tensor's memory, and calls that reshape or replace it in place."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from lightning_mp._compat.tensors import VIEW_REPLAYS, is_alias, is_view
from lightning_mp.tensor import mirrors
from lightning_mp.tensor.containers import map_tensors
from lightning_mp.tensor.descriptions import handles
from lightning_mp.tensor.fallback import name_of, resizing_error
from lightning_mp.tensor.geometry import Geometry, blank_like, order_of_root, root_of
from lightning_mp.tensor.sharded import (
    Proxy,
    ReplicatedView,
    ShardedTensor,
    all_gather,
    build_pending,
    distrust_version,
    full_tensor,
    reinterpret,
    reject_tracing,
)
from lightning_mp.tensor.swap import become

# The results of these calls hold the memory that they use, unlike a bare address.
_KEEP_THEIR_MEMORY = ("numpy", "__array__", "__dlpack__", "to_dlpack", "as_subclass", "exporting")


@handles("stride storage_offset is_contiguous dim_order")
def _ask_for_the_layout(func: Callable, x: Proxy, *args: Any, **kwargs: Any) -> Any:
    return func(blank_like(x, name_of(func)), *args, **kwargs)


@handles("_base _is_view")
def _ask_for_the_base(func: Callable, x: Any) -> Any:
    lineage = getattr(x, "lineage", None)
    has_base = isinstance(x, ReplicatedView) or bool(lineage and lineage.calls and is_view(x.local))
    if func is is_view:
        return has_base
    return root_of(x) if has_base else None


def _reject_replay(x: Proxy, *_: Any, **__: Any) -> NoReturn:
    raise RuntimeError(f"torch cannot repeat how this view of {x.label} was made, since that is sharded. Clone it.")


for _name in VIEW_REPLAYS:
    setattr(Proxy, _name, _reject_replay)


class Address(int):
    """An address that keeps its memory alive."""

    owner: Tensor

    @classmethod
    def at(cls, address: int, owner: Tensor) -> "Address":
        found = cls(address)
        found.owner = owner
        return found

    def __add__(self, offset: int) -> Any:
        total = int(self) + offset
        return Address.at(total, self.owner) if type(total) is int else total

    __radd__ = __add__

    def __reduce__(self) -> tuple:
        return int, (int(self),)


def has_mirror(tensor: ShardedTensor) -> bool:
    with torch.no_grad():
        root = root_of(tensor)
    return mirrors.find(root.local, mirrors.key_of(root.local, root.sharding)) is not None


def mirrored(tensor: Tensor, tag: str) -> Tensor:
    """Returns an ordinary tensor without gradient in the tensor's mirror. It all-gathers unless that is current."""
    build_pending([tensor])
    if not isinstance(tensor, (ShardedTensor, ReplicatedView)):
        if isinstance(tensor, Proxy):
            become(tensor, full_tensor(tensor))
        return tensor
    reject_tracing(f"{tag} needs the memory of one")
    if tensor.context.undecided is not None:
        return tensor.context.undecided.decide(partial(mirrored, tensor, tag), tag, tensor)
    with torch.no_grad():
        root, true = root_of(tensor), Geometry.of(blank_like(tensor, tag))
    key = mirrors.key_of(root.local, root.sharding)
    mirror = mirrors.find(root.local, key)
    # A backward pass changes gradients unseen, and perhaps not on every rank.
    is_gradient = root.lineage is not None and root.lineage.root.is_gradient
    if mirror is None or is_gradient or mirror.is_stale():
        for mode in tensor.context.modes:
            if (found := mode.memory(tensor, wants_address=tag not in _KEEP_THEIR_MEMORY)) is not None:
                return found
    if mirror is None:
        mirrors.flush(root.local)
        distrust_version(tensor.local)
        with torch.inference_mode(False), torch.no_grad():
            mirror = mirrors.Mirror(
                root.local, root.sharding, root.label, all_gather(root, tag, order_of_root(root, tag)).clone()
            )
        mirror.open(key, owns_memory=True)
    else:
        mirror.flush()
        if is_gradient or mirror.is_stale():
            mirror.refresh()
    return reinterpret(mirror.value, true, tensor.dtype, tensor.is_conj(), tensor.is_neg())


@handles("data_ptr const_data_ptr")
def _address(func: Callable, x: Proxy) -> Address:
    memory = mirrored(x, name_of(func))
    return Address.at(func(memory), memory)


@handles("untyped_storage storage storage_type numpy __array__ __dlpack__ __cuda_array_interface__")
def _raw_memory(func: Callable, x: Proxy, *args: Any, **kwargs: Any) -> Any:
    memory = mirrored(x, name_of(func))
    return func(memory.requires_grad_() if x.requires_grad else memory, *args, **kwargs)  # torch raises where it would.


@handles(Tensor.is_set_to)
def _is_set_to(func: Callable, x: Tensor, other: Tensor) -> bool:
    if not isinstance(x, Proxy) or not isinstance(other, Proxy):
        return False
    same_memory = is_alias(x.local, other.local)
    return same_memory and Geometry.of(blank_like(x, "is_set_to")) == Geometry.of(blank_like(other, "is_set_to"))


@handles("t_ transpose_ swapaxes_ swapdims_ squeeze_ unsqueeze_ as_strided_")
def _become_a_view(func: Callable, x: Proxy, *args: Any, **kwargs: Any) -> Any:
    if isinstance(x, nn.Parameter) or (x.is_leaf and x.requires_grad):
        raise resizing_error(name_of(func), x)
    with torch.set_grad_enabled(x.requires_grad):
        view = getattr(x, name_of(func).removesuffix("_"))(*args, **kwargs)
    if view is not x:
        become(x, view)
    return x


@handles("resize_ resize_as_")
def _resize(func: Callable, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(x, Proxy):
        return x.resize_(args[0].shape, **kwargs)
    blank = blank_like(x, name_of(func))
    args = map_tensors(lambda t: torch.empty(t.shape, device="meta"), args)
    resized = func(Geometry.of(blank).blank(x.dtype), *args, **kwargs)
    if resized.numel() > x.numel() and isinstance(x, ShardedTensor):
        return NotImplemented
    if resized.numel() > x.numel() or x.requires_grad or isinstance(x, nn.Parameter):
        raise resizing_error(name_of(func), x)
    become(x, x.as_strided(*Geometry.of(resized)))
    return x


def set_memory(target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Runs `target.set_(...)`, where the target or the source is sharded."""
    if target.requires_grad and torch.is_grad_enabled():
        raise resizing_error("set_", target if isinstance(target, Proxy) else args[0])
    if len(args) == 1 and not kwargs and isinstance(args[0], Tensor):
        target.data = args[0]
    else:
        args, kwargs = map_tensors(lambda t: mirrored(t, "set_"), (args, kwargs))
        target.data = torch.empty(0, dtype=target.dtype, device=target.device).set_(*args, **kwargs)
    return target
