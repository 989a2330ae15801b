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
from lightning_mp.tensor.descriptions import handles
from lightning_mp.tensor.fallback import run_gathered
from lightning_mp.tensor.redistribute import tracked
from lightning_mp.tensor.rules.pointwise import NAMES
from lightning_mp.tensor.sharded import Proxy, ShardedTensor, note_edit, wrap


def _local(tensor: Tensor) -> Tensor:
    return tensor.local if isinstance(tensor, ShardedTensor) else tensor


def _agree(items: Sequence[Any]) -> bool:
    """Returns whether the items at one index of the lists can be replaced by their local shards."""
    first = items[0]
    if not isinstance(first, ShardedTensor):
        return not any(isinstance(item, Proxy) for item in items)
    return all(
        (item.sharding, item.shape) == (first.sharding, first.shape)
        if isinstance(item, ShardedTensor)
        else not isinstance(item, Tensor) or (item.ndim == 0 and not isinstance(item, Proxy))
        for item in items
    )


@handles(*on_lists([*NAMES, "zero", "copy"]))
def _elementwise(func: Callable, *args: Any, **kwargs: Any) -> Any:
    def listed(arg: Any) -> bool:
        return isinstance(arg, (list, tuple)) and len(arg) > 0

    loose = tensors_in([[arg for arg in args if not listed(arg)], kwargs])
    if any(isinstance(t, Proxy) or t.ndim for t in loose) or any(map(tracked, tensors_in(args))):
        return NotImplemented
    rows = list(zip(*filter(listed, args)))
    if len(rows) > 1 and not all(map(_agree, rows)):  # gather one at a time
        results = [func(*([a[i]] if listed(a) else a for a in args), **kwargs) for i in range(len(rows))]
        return args[0] if func.__name__.endswith("_") else tuple(result[0] for result in results)
    if not _agree(rows[0]):
        return run_gathered(func, args, kwargs)
    results = func(*map_tensors(_local, args), **kwargs)
    firsts, digests = [row[0] for row in rows], _record(func, args, kwargs, rows)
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


def _record(func: Callable, args: tuple, kwargs: dict, rows: list[tuple]) -> dict[int, int]:
    """Records one call for each index of the lists, since their order may differ between ranks. Returns the digests."""
    digests, common = {}, [arg for arg in (*args, *kwargs.values()) if not isinstance(arg, (list, tuple))]
    for index, row in enumerate(rows):
        check = row[0].context.check if isinstance(row[0], ShardedTensor) else None
        if check is not None and check.is_recording() and not in_fake_mode():
            operands = [*row, *common]
            sharded = [each for each in operands if isinstance(each, ShardedTensor)]
            replicated = [each for each in operands if isinstance(each, Tensor) and not isinstance(each, Proxy)]
            digests[index] = check.note_call(
                Arguments.of(func.__name__, operands, {}), sharded, replicated, is_input=False
            )
            if func.__name__.endswith("_"):
                check.note_mixing(digests[index], row[0].label, None)
    return digests


def _groups(tensors: Sequence[Tensor]) -> list[Any]:
    """Returns the tensors' groups in the same order on all ranks, or none if some proxy has no local shard."""
    groups = {t.sharding.group if isinstance(t, ShardedTensor) else None for t in tensors if isinstance(t, Proxy)}
    return [] if None in groups else sorted(groups, key=lambda group: group.handle)  # type: ignore[union-attr]


@handles(foreach_norm)
def _norms(func: Callable, tensors: Sequence[Tensor], ord: float = 2, dtype: Any = None) -> Any:
    """Computes the norms with one collective for each group."""
    groups = _groups(tensors)
    if not groups or ord <= 0 or any(map(tracked, tensors)) or len({(t.dtype, t.device) for t in tensors}) > 1:
        return NotImplemented
    shards = [shard if (shard := _local(t)).numel() else shard.new_zeros(1) for t in tensors]
    result = dtype or shards[0].dtype.to_real()
    norms = list(func(shards, ord, dtype=torch.float32 if result in HALVES else dtype))
    for group in groups:
        _combine_norms(norms, tensors, group, ord)
    return tuple(norm.to(result) for norm in norms)


def _combine_norms(norms: list[Tensor], tensors: Sequence[Tensor], group: Any, ord: float) -> None:
    """Replaces the norms of the local shards by those of the full tensors, for the tensors of this group."""
    # They are sorted by name, since a list that was made from a set has another order on each rank.
    names = {
        i: f"{t.label} {t.ndim if in_fake_mode() else t.shape}"
        for i, t in enumerate(tensors)
        if isinstance(t, ShardedTensor) and t.sharding.group is group
    }
    indices = sorted(names, key=names.__getitem__)
    tag = f"the norms of sharded tensors ({labels.combined([names[i] for i in indices])})"
    mine = torch.stack([norms[i] for i in indices])
    gathered = ops.all_gather(mine, [len(indices)] * group.size, group.handle, tag)
    for i, norm in zip(indices, torch.linalg.vector_norm(gathered.view(group.size, -1), ord, 0).unbind()):
        norms[i] = norm


@handles(check_and_unscale)
def _unscale(func: Callable, grads: Sequence[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> Any:
    """Unscales the local shards. An overflow in any of them makes every rank skip the optimizer step."""
    groups = _groups(grads)
    if not groups:
        return NotImplemented
    func([_local(grad) for grad in grads], found_inf, inverse_scale)
    for group in groups:
        ops.all_reduce_(found_inf, group.handle, "the gradient scaler's check for overflow")
    found_inf.clamp_(max=1)
    return None
