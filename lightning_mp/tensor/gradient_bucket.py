"""The buffer in which small gradients join the all-reduce of a layer's input gradient. `joint_sums.py` fills it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lightning_mp.comm import labels
from lightning_mp.comm.group import Group
from lightning_mp.tensor.placement import Copied, Shard


@dataclass(eq=False)
class SmallGradient:
    """The gradient of a replicated tensor that was used under the placement `target`."""

    target: Copied | Shard
    shape: torch.Size
    tag: str
    value: Tensor | None = None  # this rank's partial gradient while it is queued, and then the sum
    starts_at_once: bool = False  # whether it is large enough for an all-reduce of its own, and so is not queued

    def write(self, flat: Tensor) -> None:
        """Writes this rank's summand. The gradient of a shard is padded with zeros."""
        target, value, full = self.target, self.value, flat.view(self.shape)
        assert value is not None
        if isinstance(target, Shard):
            target.cut.put(full.zero_(), target.axis, target.group.rank, value)
        else:
            full.copy_(value)


@dataclass
class GradientQueue:
    """The small gradients of a mesh that wait for an all-reduce."""

    waiting: list[SmallGradient] = field(default_factory=list)
    # Unused sequence numbers of autograd, just below that of the last column layer's node.
    node_numbers: list[int] = field(default_factory=list)
    count: int = 0  # how many small gradients this step has set up

    def start_step(self) -> None:
        self.node_numbers, self.count = [], 0

    def take(self, group: Group, like: Tensor) -> list[SmallGradient]:
        """Removes and returns the gradients that fit into one buffer with `like`, in the same order on all ranks."""
        found = [
            each
            for each in self.waiting
            if each.value is not None
            and (each.target.group, each.value.dtype, each.value.device) == (group, like.dtype, like.device)
        ]
        self.waiting = [each for each in self.waiting if each not in found]
        return found


class Bucket:
    """One flat buffer for an all-reduce. The caller writes a gradient of `shape` into `main`, before the `others`."""

    def __init__(self, shape: Sequence[int], others: Sequence[SmallGradient], like: Tensor, tag: str) -> None:
        sizes = [math.prod(shape), *(each.shape.numel() for each in others)]
        self.flat = like.new_empty(sum(sizes))
        main, *self._segments = self.flat.split_with_sizes(sizes)
        self.main, self._others = main.view(shape), others
        self.tag = f"{tag}, with others ({labels.combined([each.tag for each in others])})"
        for each, segment in zip(others, self._segments):
            each.write(segment)

    def unpack(self) -> Tensor:
        """Returns `main` after the all-reduce. The others get copies of their sums, which may become a `.grad`."""
        for each, segment in zip(self._others, self._segments):
            each.value = segment.view(each.shape).clone()
        return self.main
