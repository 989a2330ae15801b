"""The functions on lists of tensors that optimizers, clipping and gradient scalers use."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_mp._compat.dispatch import in_fake_mode
from lightning_mp._compat.operators import check_and_unscale, foreach_norm, on_lists
from lightning_mp.comm import labels, ops
from lightning_mp.comm.transports.base import HALVES
from lightning_mp.tensor.consistency import Arguments
from lightning_mp.tensor.containers import map_tensors, tensors_in
from lightning_mp.tensor.fallback import on_whole
from lightning_mp.tensor.redistribute import tracked
from lightning_mp.tensor.rules.pointwise import NAMES
from lightning_mp.tensor.sharded import Proxy, ShardedTensor, note_edit, wrap
from lightning_mp.tensor.steps import HANDLERS


def _local(tensor: Tensor) -> Tensor:
    return tensor.local if isinstance(tensor, ShardedTensor) else tensor


def _agree(items: Sequence[Any]) -> bool:
    """Whether the tensors at one place of the lists can be replaced by their slices."""
    first = items[0]
    if not isinstance(first, ShardedTensor):
        return not any(isinstance(item, Proxy) for item in items)
    return all(
        (item.sharding, item.shape) == (first.sharding, first.shape)
        if isinstance(item, ShardedTensor)
        else not isinstance(item, Tensor) or (item.ndim == 0 and not isinstance(item, Proxy))
        for item in items
    )


def _elementwise(func: Callable, *args: Any, **kwargs: Any) -> Any:
    def listed(arg: Any) -> bool:
        return isinstance(arg, (list, tuple)) and len(arg) > 0

    loose = tensors_in([[arg for arg in args if not listed(arg)], kwargs])
    if any(isinstance(t, Proxy) or t.ndim for t in loose) or any(map(tracked, tensors_in(args))):
        return NotImplemented
    places = list(zip(*filter(listed, args)))
    if len(places) > 1 and not all(map(_agree, places)):  # gather one at a time
        results = [func(*([a[i]] if listed(a) else a for a in args), **kwargs) for i in range(len(places))]
        return args[0] if func.__name__.endswith("_") else tuple(result[0] for result in results)
    if not _agree(places[0]):
        return on_whole(func, args, kwargs)
    results = func(*map_tensors(_local, args), **kwargs)
    firsts, digests = [place[0] for place in places], _record(func, args, kwargs, places)
    if func.__name__.endswith("_"):
        for target in firsts:
            if isinstance(target, ShardedTensor):
                note_edit(target)
        return None if results is None else args[0]
    outputs = list(results)
    for index, first in enumerate(firsts):
        if isinstance(first, ShardedTensor):
            outputs[index] = wrap(outputs[index], first.sharding, label=first.label)
            outputs[index].call_digest = digests.get(index)
    return tuple(outputs)


def _record(func: Callable, args: tuple, kwargs: dict, places: list[tuple]) -> dict[int, int]:
    """Tells the consistency check of one call for each place, since the lists' order may differ between ranks."""
    digests, common = {}, [arg for arg in (*args, *kwargs.values()) if not isinstance(arg, (list, tuple))]
    for index, place in enumerate(places):
        check = place[0].context.check if isinstance(place[0], ShardedTensor) else None
        if check is not None and check.is_recording() and not in_fake_mode():
            operands = [*place, *common]
            sharded = [each for each in operands if isinstance(each, ShardedTensor)]
            whole = [each for each in operands if isinstance(each, Tensor) and not isinstance(each, Proxy)]
            digests[index] = check.note_call(Arguments.of(func.__name__, operands, {}), sharded, whole, is_input=False)
            if func.__name__.endswith("_"):
                check.note_mixing(digests[index], place[0].label, None)
    return digests


def _groups(tensors: Sequence[Tensor]) -> list[Any]:
    """In the same order on all ranks. There are none if a tensor has no slice to work on."""
    groups = {t.sharding.group if isinstance(t, ShardedTensor) else None for t in tensors if isinstance(t, Proxy)}
    return [] if None in groups else sorted(groups, key=lambda group: group.handle)  # type: ignore[union-attr]


def _norms(func: Callable, tensors: Sequence[Tensor], ord: float = 2, dtype: Any = None) -> Any:
    """One collective for all the tensors of a group."""
    groups = _groups(tensors)
    if not groups or ord <= 0 or any(map(tracked, tensors)) or len({(t.dtype, t.device) for t in tensors}) > 1:
        return NotImplemented
    parts = [part if (part := _local(t)).numel() else part.new_zeros(1) for t in tensors]
    result = dtype or parts[0].dtype.to_real()
    norms = list(func(parts, ord, dtype=torch.float32 if result in HALVES else dtype))
    for group in groups:
        _combine_norms(norms, tensors, group, ord)
    return tuple(norm.to(result) for norm in norms)


def _combine_norms(norms: list[Tensor], tensors: Sequence[Tensor], group: Any, ord: float) -> None:
    """Replaces the norms of the slices by those of the whole, for the tensors of this group."""
    # By name, since a list that was made from a set has another order on each rank.
    names = {
        i: f"{t.label} {t.ndim if in_fake_mode() else t.shape}"
        for i, t in enumerate(tensors)
        if isinstance(t, ShardedTensor) and t.sharding.group is group
    }
    places = sorted(names, key=names.__getitem__)
    tag = f"the norms of sharded tensors ({labels.combined([names[i] for i in places])})"
    mine = torch.stack([norms[i] for i in places])
    everyones = ops.all_gather(mine, [len(places)] * group.size, group.handle, tag)
    for i, norm in zip(places, torch.linalg.vector_norm(everyones.view(group.size, -1), ord, 0).unbind()):
        norms[i] = norm


def _unscale(func: Callable, grads: Sequence[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> Any:
    """An overflow in any slice makes every rank skip the step."""
    groups = _groups(grads)
    if not groups:
        return NotImplemented
    func([_local(grad) for grad in grads], found_inf, inverse_scale)
    for group in groups:
        ops.all_reduce_(found_inf, group.handle, "the gradient scaler's check for overflow")
    found_inf.clamp_(max=1)
    return None


HANDLERS.update(dict.fromkeys(on_lists([*NAMES, "zero", "copy"]), _elementwise))
HANDLERS[foreach_norm] = _norms
HANDLERS[check_and_unscale] = _unscale
