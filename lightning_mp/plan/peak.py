"""Predicts a rank's peak memory and one device's from the traced step, at no cost of a further run.

It counts the results of the step's calls for as long as they live, and adds the weights with their gradients and
optimizer state. It does not see what a kernel holds inside, so it is coarser than `advise`.
"""

import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_mp._compat.tensors import has_storage, storage_id
from lightning_mp.tensor.descriptions import Aligned, Description
from lightning_mp.tensor.products import autocast_dtype
from lightning_mp.tensor.sharded import Pending, Proxy, ShardedTensor

_SHARDS = "shards"
ACTIVATIONS = "activations that every rank has in full"
WEIGHTS = "replicated weights, with their gradients and state"
_GATHERED = "tensors that {} takes in full: declare its independent axes with `register_rule`"
_COPIES_OF_LOGITS = 2  # Beside the logits, a loss and its backward pass hold so many at a time.


class Peak(NamedTuple):
    """Sizes are in bytes."""

    of_rank: int
    of_one_device: int
    causes: Sequence[tuple[int, str]] = ()  # what a rank holds in full; the largest come first


@dataclass
class _Block:
    own: int
    on_one_device: int
    cause: str


class Tally:
    """Follows the memory of a step's results. `sample_ranks` is the number of ranks that split one device's batch."""

    def __init__(self, root: nn.Module, sample_ranks: int = 1) -> None:
        self._root, self._sample_ranks = root, sample_ranks
        self._stored = {
            storage_id(local) for t in (*root.parameters(), *root.buffers()) if (local := _stored(t)) is not None
        }
        self._devices = {each.device.type for each in root.parameters()}
        self._blocks: dict[int, _Block] = {}
        self._held, self._at_peak = Counter[str](), Counter[str]()  # by cause
        self._on_one_device = self._peak_on_one_device = 0
        self._is_autocast = False

    def note_call(
        self, operands: list[Tensor], results: list[Tensor], description: Description | None, gathered_for: str | None
    ) -> None:
        """`gathered_for` is the function's name, if it takes full tensors because no rule covers it."""
        self._note_results(results, operands)
        if gathered_for is not None:
            self._blame(gathered_for, [*operands, *results])
        elif isinstance(description, Aligned) and description.is_loss:
            self._note_loss(description.operands[0])

    def _note_results(self, results: Iterable[Tensor], operands: Sequence[Tensor]) -> None:
        for tensor in results:
            local = tensor.blank if isinstance(tensor, Pending) else _stored(tensor)  # type: ignore[attr-defined]
            if local is None or tensor.device.type not in self._devices:
                continue
            if (key := storage_id(local)) in self._blocks or key in self._stored:
                continue
            if any((each := _stored(operand)) is not None and storage_id(each) == key for operand in operands):
                continue  # It is a view of something from before the step.
            storage = local.untyped_storage()
            self._blocks[key] = self._add(tensor, storage.nbytes())
            weakref.finalize(storage, self._free, key).atexit = False
            self._is_autocast |= autocast_dtype(tensor) is not None

    def _note_loss(self, logits: Tensor) -> None:
        """Counts what a loss holds inside. One on shards needs a single copy."""
        size = (logits.local if isinstance(logits, ShardedTensor) else logits).numel() * max(logits.itemsize, 4)
        for copy in range(_COPIES_OF_LOGITS if logits.requires_grad else 1):
            self._add(logits, size, is_held=not copy or not isinstance(logits, Proxy))

    def _blame(self, function: str, tensors: Iterable[Tensor]) -> None:
        """Notes that these operands or results are not sharded because no rule covers the function."""
        cause = _GATHERED.format(function)
        for tensor in tensors:
            if isinstance(tensor, ShardedTensor):  # It is gathered, and most likely saved.
                self._held[cause] += tensor.nbytes * tensor.requires_grad
            elif (local := _stored(tensor)) is not None and (block := self._blocks.get(storage_id(local))):
                self._held[block.cause] -= block.own
                self._held[cause] += block.own
                block.cause = cause
        self._note_peak()

    def _add(self, tensor: Tensor, size: int, is_held: bool = True) -> _Block:
        if isinstance(tensor, ShardedTensor):
            block = _Block(size, size * tensor.numel() // max(tensor.local.numel(), 1), _SHARDS)
        else:
            block = _Block(size, size * self._sample_ranks, ACTIVATIONS)
        block.own *= is_held and not isinstance(tensor, Pending)
        self._held[block.cause] += block.own
        self._on_one_device += block.on_one_device
        self._peak_on_one_device = max(self._peak_on_one_device, self._on_one_device)
        self._note_peak()
        return block

    def _note_peak(self) -> None:
        if self._held.total() >= self._at_peak.total():
            self._at_peak = self._held.copy()

    def _free(self, key: int) -> None:
        block = self._blocks.pop(key)
        self._held[block.cause] -= block.own
        self._on_one_device -= block.on_one_device

    def peak(self, state_copies: float, own_state_copies: float) -> Peak:
        """The arguments count a trained weight's gradient and optimizer state, on one device and on this rank."""
        held, on_one_device = self._at_peak.copy(), self._peak_on_one_device
        for weight in self._root.parameters():
            if not nn.parameter.is_lazy(weight):
                cast = 2 / weight.itemsize if self._is_autocast and weight.dtype == torch.float32 else 0
                is_sharded = isinstance(weight, ShardedTensor)
                size = weight.local.nbytes if isinstance(weight, ShardedTensor) else weight.numel() * weight.itemsize
                held[_SHARDS if is_sharded else WEIGHTS] += int(
                    size * (1 + cast + own_state_copies * weight.requires_grad)
                )
                on_one_device += int(
                    weight.numel() * weight.itemsize * (1 + cast + state_copies * weight.requires_grad)
                )
        causes = [(size, cause) for cause, size in held.most_common() if cause != _SHARDS and size > 0]
        return Peak(held.total(), on_one_device, causes)


def _stored(tensor: Any) -> Tensor | None:
    """Returns the ordinary tensor that has this rank's memory of `tensor`, if there is one."""
    local = tensor.local if isinstance(tensor, ShardedTensor) else tensor
    return local if type(local) in (Tensor, nn.Parameter) and has_storage(local) else None


def state_copies(optimizers: Iterable[Any]) -> int:
    """Guesses how many tensors of a weight's size an optimizer keeps, since it has none before its first step."""
    defaults = [getattr(each, "defaults", {}) for each in optimizers]
    return max((2 if "betas" in each else bool(each.get("momentum", True)) for each in defaults), default=0)
