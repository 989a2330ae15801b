"""Group, instance and batch norms over a split axis. The ranks gather a mean and a variance for each channel."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

from lightning_mp._compat.autograd import direct
from lightning_mp._compat.dispatch import in_fake_mode, without_autocast
from lightning_mp.tensor import imitation
from lightning_mp.tensor.context_parallel.formats import conformed
from lightning_mp.tensor.context_parallel.rules import is_split_along, sample_rule
from lightning_mp.tensor.descriptions import Aligned, Call, Description, describe, kept
from lightning_mp.tensor.fallback import name_of
from lightning_mp.tensor.placement import Copied, Replicate
from lightning_mp.tensor.redistribute import redistribute
from lightning_mp.tensor.rules.across import of_all_ranks
from lightning_mp.tensor.sharded import ShardedTensor, full_tensor, wrap


class _Moments(Function):
    """Returns the mean and the sum of the squared deviations, in at least float32. It saves nothing but its input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dims: list[int]) -> tuple[Tensor, Tensor]:
        mean = x.mean(dims, keepdim=True, dtype=torch.promote_types(x.dtype, torch.float32))
        ctx.save_for_backward(x, mean)
        return mean, (x - mean).square_().sum(dims, keepdim=True)

    @staticmethod
    def backward(ctx: Any, of_mean: Tensor, of_squares: Tensor) -> tuple[Tensor, None]:
        x, mean = ctx.saved_tensors
        return (x * (2 * of_squares)).add_(of_mean * mean.numel() / x.numel() - 2 * of_squares * mean), None


@dataclass(slots=True)
class _Norm:
    """Normalises each of `groups` groups of channels, over `dims` too."""

    call: Call
    x: ShardedTensor
    groups: int
    dims: list[int]
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    example: Callable[[Tensor, Any, Any], Tensor]  # the same call on another input, weight and bias
    running: tuple[Tensor, Tensor, float] | None = None  # the mean, the variance and the momentum

    def run(self) -> Any:
        x, group, tag = self.x, self.x.sharding.group, f"the statistics for {name_of(self.call.func)}"
        with without_autocast(), imitation.without_autocast():
            own = direct(_Moments)(x.local, self.dims)
            count = torch.full_like(own[0], x.local.numel() // own[0].numel())
            by_rank = of_all_ranks(
                torch.stack([count, *own]).flatten(2).unflatten(2, (self.groups, -1)), x.sharding, tag
            )
            counts, means, squares = by_rank.unbind(1)  # each is (ranks, samples, groups, channels of a group)
            total = x.numel() // means[0, ..., 0].numel()
            mean = (counts * means).sum((0, 3))[..., None] / total
            variance = (squares + counts * (means - mean).square()).sum((0, 3))[..., None] / total
            self._update(mean, variance * (total / (total - 1)))
            scale = (variance + self.eps).rsqrt().expand_as(means[0])
            if self.weight is not None:
                scale = scale * full_tensor(self.weight, tag).view(self.groups, -1)
            shift = (
                -mean * scale if self.bias is None else full_tensor(self.bias, tag).view(self.groups, -1) - mean * scale
            )
            both = redistribute(torch.stack([scale, shift]), Replicate(group), Copied(group), tag)
            scale, shift = both.view(2, *own[0].shape)
            y = (x.local * scale).add_(shift)
        return wrap(conformed(y, x, self._on_small, tag, whole=1), x.sharding, label=x.label)

    def _on_small(self, small: Tensor) -> Tensor:
        given = self.weight, self.bias
        return self.example(small, *(None if t is None else small.new_ones(t.shape, dtype=t.dtype) for t in given))

    @torch.no_grad()
    def _update(self, mean: Tensor, variance: Tensor) -> None:
        if self.running is not None:
            for old, new in zip(self.running[:2], (mean, variance)):
                updated = old * (1 - self.running[2]) + new.mean(0).flatten() * self.running[2]
                (old if in_fake_mode() else old.data).copy_(updated)  # torch's kernel counts no version either


def _is_valid(call: Call, x: Any) -> bool:
    """Returns whether the usual rule accepts the call, and every rank has a part of the input."""
    is_split = isinstance(x, ShardedTensor) and x.sharding.cut.complete and x.is_floating_point() and x.numel() > 0
    return is_split and describe(call.func, call.args, call.kwargs) is not None


def _keeping(call: Call, x: Tensor, *mixed: int) -> Aligned:
    operands = call.tensors()
    return Aligned(call, operands, [kept(x.ndim, *mixed), *([None] for _ in operands[1:])])


@sample_rule("group_norm")
def _group_norm(
    call: Call, input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Description | None:
    if not _is_valid(call, input) or is_split_along(input, [1]):
        return None
    if is_split_along(input, [0]):
        return _keeping(call, input, *range(1, input.ndim))
    dims = list(range(2, input.ndim))
    return _Norm(call, input, num_groups, dims, weight, bias, eps, lambda x, *both: F.group_norm(x, num_groups, *both))


@sample_rule(F.batch_norm, F.instance_norm)
def _channel_norm(
    call: Call,
    input: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    *,
    momentum: float,
    eps: float,
    **uses_input: bool,
) -> Description | None:
    if not _is_valid(call, input) or is_split_along(input, [1]):
        return None
    if not any(uses_input.values()):
        return _keeping(call, input, 1)
    dims = [*[0] * (call.func is F.batch_norm), *range(2, input.ndim)]
    if not is_split_along(input, dims):
        return _keeping(call, input, *range(1, input.ndim)) if running_mean is None else None

    def example(x: Tensor, weight: Any, bias: Any) -> Tensor:
        return call.func(x, None, None, weight, bias, eps=eps, **uses_input)

    running = None if running_mean is None else (running_mean, running_var, momentum)
    return _Norm(call, input, input.shape[1], dims, weight, bias, eps, example, running)
