"""The strategy's collectives on values. They run over the ranks that have different samples."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_mp.integrations.trainer.counting import Counting
from lightning_mp.tensor.cut import even
from lightning_mp.tensor.placement import Copied, Shard
from lightning_mp.tensor.redistribute import redistribute
from lightning_mp.tensor.sharded import full_tensor


def reduce(tensor: Tensor, counting: Counting, reduce_op: Any, lightnings: Callable, is_users: bool) -> Tensor:
    """Reduces the tensor so that each sample counts once.

    `lightnings` is `DDPStrategy.reduce`, which handles all but plain sums and means. `is_users` says that the user's
    code has called, and not Lightning's logging.
    """
    tensor, tag = full_tensor(tensor, "strategy.reduce"), "a value logged with sync_dist=True"
    ranks = counting.ranks_for([tensor], tag, counts_copies=(is_sum := reduce_op in ("sum", None, dist.ReduceOp.SUM)))
    if is_sum and is_users:
        counting.habits.note_combining(over_processes=ranks is not counting.replicas)
    if ranks.size == 1:
        return tensor
    if ranks is not counting.replicas and reduce_op in ("mean", "avg") and not tensor.is_floating_point():
        tensor = tensor.to(torch.get_default_dtype())  # Lightning divides sums by the mean of the batch sizes.
    is_real = tensor.is_floating_point() or tensor.dtype in (torch.int32, torch.int64)
    if reduce_op in ("mean", "avg", "sum") and is_real and tensor.is_contiguous():
        total = ranks.all_reduce(tensor.detach(), tag)
        if reduce_op != "sum":  # The mean of integers is an integer, as under DDP.
            total.div_(ranks.size, rounding_mode=None if total.is_floating_point() else "trunc")
        return tensor
    ranks.meet(tag)
    return lightnings(tensor, ranks.process_group, reduce_op)


def all_gather(tensor: Tensor, counting: Counting, sync_grads: bool) -> Tensor:
    """Stacks the tensors of the ranks that have different samples.

    With one replica the tensor is returned unchanged, as on one device, unless the script expects several ranks.
    """
    tensor = full_tensor(tensor, "all_gather")
    ranks = counting.ranks_for([tensor], "all_gather", counts_copies=True)
    counting.habits.note_combining(over_processes=ranks is not counting.replicas)
    if ranks.size == 1:
        habits = counting.habits
        if habits.is_told_distributed or not habits.hook.counts_replicas:
            return tensor.unsqueeze(0)
        habits.hook.has_gathered_from_one = bool(habits.hook.name)
        return tensor
    tensor = tensor if sync_grads else tensor.detach()
    stacked, tag = Shard(ranks, 0, even(ranks.size, ranks.size)), f"all_gather of {tuple(tensor.shape)}"
    return redistribute(tensor.unsqueeze(0), stacked, Copied(ranks), tag)
