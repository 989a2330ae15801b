"""A checkpoint inside another one saves its inputs through the outer one's hooks, which return ordinary tensors.

So the inner checkpoint saves only the shard of each sharded input, and its second run wraps that shard again.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from lightning_mp._compat.autograd import saved_tensor_hooks
from lightning_mp._compat.patches import Patches
from lightning_mp._compat.recomputation import before_checkpoints
from lightning_mp.tensor.context import TORCH_PATCHES
from lightning_mp.tensor.sharded import Proxy, ShardedTensor, build_pending, wrap


@TORCH_PATCHES.installs
def _install(patches: Patches) -> None:
    before_checkpoints(patches, _with_shards)


def _with_shards(function: Callable, args: tuple) -> tuple[Callable, tuple]:
    build_pending(args)  # The checkpoint would keep the placeholder.
    if saved_tensor_hooks() is None:
        return function, args
    # Positions count from the end, since the checkpoint's own settings may come before the function's arguments.
    sharded = {place - len(args): each for place, each in enumerate(args) if isinstance(each, Proxy) and each.context}
    makers = {place: _maker_of(each) for place, each in sharded.items()}

    def run_again(*saved: Any, **kwargs: Any) -> Any:
        inputs = list(saved)
        for place, make in makers.items():
            inputs[place] = make(saved[place])
        return function(*inputs, **kwargs)

    return run_again, tuple(each.local if place - len(args) in sharded else each for place, each in enumerate(args))


def _maker_of(tensor: Proxy) -> Callable:
    """Returns a function that rebuilds `tensor` from its saved shard.

    The function holds the tensor itself only if that is a weight or a `ReplicatedView`.
    """
    if isinstance(tensor, ShardedTensor) and not tensor.is_of_parameter():
        return partial(wrap, sharding=tensor.sharding, label=tensor.label)
    return lambda _: tensor
