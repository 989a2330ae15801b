"""The fallback for calls without a rule: gather the operands, make the call, and write edits back to the shards.

This makes any code correct, so rules only add speed. A result that is a view of a gathered operand becomes a
`ReplicatedView`, so that later edits of it reach the shards too.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_mp._compat.dispatch import OPERATOR_TYPES, in_fake_mode, in_forward_ad, in_transform, outside_transforms
from lightning_mp._compat.dynamo import PLAIN_TYPES, count_edits
from lightning_mp._compat.recomputation import unrecorded
from lightning_mp._compat.tensors import has_storage, is_alias, version_of
from lightning_mp.tensor import mirrors
from lightning_mp.tensor.containers import map_tensors, tensors_in
from lightning_mp.tensor.geometry import Geometry, blank_like, kind_of, replicated_view, view_of_root
from lightning_mp.tensor.placement import Replicate
from lightning_mp.tensor.redistribute import redistribute
from lightning_mp.tensor.sharded import (
    LazyTensor,
    Proxy,
    ReplicatedView,
    ShardedTensor,
    all_gather,
    build_pending,
    distrust_version,
    wrap,
)
from lightning_mp.tensor.swap import become


def name_of(func: Callable) -> str:
    name = getattr(func, "__name__", type(func).__name__)
    return func.__self__.__name__ if name == "__get__" else name  # type: ignore[attr-defined]


def carry_edits(tensor: ShardedTensor, before: Tensor, full_after: Tensor) -> None:
    """Writes the elements that differ from `before` into the local shard.

    On a GPU it rewrites the entire shard, since checking for a difference first would make the host wait for the
    device.
    """
    local = tensor.local
    in_flight = tensor.lineage is not None and tensor.lineage.root.is_gradient  # an all-reduce may be running on it
    writable = local.is_floating_point() and local.itemsize > 1 and 0 not in local.stride() and not in_flight
    carry = mirrors.merge if writable and not (local.is_cpu or local.is_meta) else mirrors.carry_over
    carry(local, before, tensor.sharding.take(full_after))


class _Gathered:
    """The gathered value of `base`, for the duration of one call."""

    def __init__(self, base: ShardedTensor, view: ReplicatedView | None, tag: str, edits_unseen: bool) -> None:
        self.base, self.tag = base, tag
        self.true = Geometry.of(blank_like(base, tag))
        with unrecorded():
            self.order = self.true.order() if view is None else view.order
        self.value = all_gather(base, tag, self.order) if view is None else view.gathered_base(tag)
        if (census := base.context.census) is not None and view is None and not base.is_of_parameter():
            census.gathers[tag] += base.nbytes
        if self.value.is_inference():  # an inference tensor has no version counter
            with torch.inference_mode(False):
                self.value = self.value.clone()
        self.version, self.grad_fn, self.geometry = version_of(self.value), self.value.grad_fn, Geometry.of(self.value)
        mode = base.context.ranks_mode
        self.check_unedited = None if mode is None else mode.make_edit_check(base, self.value, edits_unseen)
        if in_fake_mode():
            self.edits = count_edits(self.value)
        elif self.check_unedited is None:
            with unrecorded():
                self.before = base.local.detach().clone()

    def write_back(self) -> None:
        base, value = self.base, self.value
        if self.check_unedited is not None:
            return self.check_unedited()
        if Geometry.of(value) != self.geometry:  # the call has resized it, as `out=` may
            if base.lineage is not None or base.is_of_parameter():
                raise resizing_error(self.tag, base)
            become(base, value.view_as(value))
            return
        if value.grad_fn is not self.grad_fn and torch.is_grad_enabled():
            base.local.copy_(redistribute(value, Replicate(base.sharding.group), base.sharding, self.tag))
        elif in_fake_mode():  # a compiler tracks every edit
            if count_edits(value) != self.edits:
                base.local.detach().copy_(base.sharding.take(value.detach()))
        else:  # kernels and `.data` can edit without raising the version, so compare values
            with unrecorded():
                carry_edits(base, self.before, value.detach())
            if version_of(value) != self.version:
                torch.autograd.graph.increment_version(base.local)
        if base.context.mirrors:
            mirrors.refresh(base.local)

    def view(self, out: Tensor, true: Geometry | None) -> ReplicatedView:
        base, gathered = self.base, Geometry.of(out)
        detached = out.requires_grad != base.requires_grad
        if detached or not isinstance(base, nn.Parameter):  # use another object, since `t_` may change the user's
            base = wrap(base.local.detach() if detached else base.local, base.sharding, label=base.label)
            base.make_view(self.base.as_lineage())
        if true is None:
            true = gathered._replace(offset=gathered.offset + self.true.offset * base.itemsize // out.itemsize)
        view = replicated_view(base, self.order, kind_of(out), gathered, true)
        if out.dtype != base.dtype:
            distrust_version(self.base.local)
        shows_edits = in_fake_mode() or view.local.grad_fn is not None  # in eager code a leaf can change unnoticed
        if shows_edits and self.value.requires_grad == view.local.requires_grad:
            view.cache = (count_edits(view.local), self.value)
        return view


def resizing_error(tag: str, tensor: Any) -> RuntimeError:
    return RuntimeError(
        f"{tag} would change the shape or the memory of {tensor.label} in place, and what shares that memory cannot "
        "follow while it is sharded. Assign a new tensor in its place, or to a parameter's `.data`."
    )


def run_gathered(func: Callable, args: tuple, kwargs: dict, opaque: bool = False) -> Any:
    """Calls `func` on gathered tensors.

    `opaque` marks a function that is not torch's own. It has its own backward pass, and must not be called twice.
    """
    opaque = opaque or getattr(func, "is_opaque", False) is True
    tag, transformed, edits_unseen = name_of(func), in_transform(), opaque or isinstance(func, OPERATOR_TYPES)
    build_pending(tensors := tensors_in((args, kwargs)))
    for tensor in tensors:
        if isinstance(tensor, (ShardedTensor, ReplicatedView)) and tensor.context.undecided is not None:
            return tensor.context.undecided.decide(
                partial(run_gathered, func, args, kwargs, opaque), tag, (args, kwargs)
            )
    gathered: dict[int, _Gathered] = {}
    stand_ins: dict[int, tuple[Tensor, Tensor]] = {}

    def to_full(given: Tensor) -> Tensor:
        if isinstance(given, LazyTensor):
            if func is Tensor.copy_ and given is not args[0]:  # the checkpoint should not keep a second copy
                return given.read()
            become(given, given.read())
        if not isinstance(given, (ShardedTensor, ReplicatedView)):
            return given
        tensor = view_of_root(given, tag) if tag.startswith(("as_strided", "slice_inverse")) else given
        view = tensor if isinstance(tensor, ReplicatedView) else None
        base: Any = tensor if view is None else view.base
        if id(base) not in gathered:
            gathered[id(base)] = _Gathered(base, view, tag, edits_unseen)
        value = gathered[id(base)].value
        value = value if view is None else view.within(value)
        stand_ins[id(value)] = (value, given)
        return value

    def from_full(out: Tensor) -> Tensor:
        if id(out) in stand_ins:
            return stand_ins[id(out)][1]
        if type(out) not in PLAIN_TYPES or out.is_nested or out.layout != torch.strided or not has_storage(out):
            return out
        found = next((g for g in gathered.values() if isinstance(g.base, Proxy) and is_alias(out, g.value)), None)
        if found is None or (opaque and (out.requires_grad or not found.true.is_dense())):
            return out
        if found.true.is_dense():
            return found.view(out, None)
        # The gathered tensor is dense, but one device's has gaps, which decide whether the call makes a view. So repeat
        # the call on meta tensors with one device's strides.
        blanks = {id(t): blank_like(t, tag) for t in tensors_in((args, kwargs)) if isinstance(t, Proxy)}
        blank_args, blank_kwargs = map_tensors(lambda t: blanks.get(id(t), t), (args, kwargs))
        twins = tensors_in(func(*blank_args, **blank_kwargs))
        twin = next(twin for twin, each in zip(twins, tensors_in(result)) if each is out)
        return found.view(out, Geometry.of(twin)) if any(is_alias(twin, b) for b in blanks.values()) else out

    with outside_transforms() if transformed else nullcontext():
        full_args, full_kwargs = map_tensors(to_full, (args, kwargs))
    result = func(*full_args, **full_kwargs)
    with outside_transforms() if transformed else nullcontext():
        for each in gathered.values():
            each.write_back()
            if edits_unseen:
                distrust_version(each.base.local)
    if transformed or in_forward_ad():  # wrapping a view would lose its batch axis or its tangent
        return map_tensors(lambda out: stand_ins[id(out)][1] if id(out) in stand_ins else out, result)
    return map_tensors(from_full, result)
