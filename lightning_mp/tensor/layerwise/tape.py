"""Pairs a column layer with the row layer that it feeds, which spares two all-to-alls in each direction.

The column layer computes (all samples, this rank's features), and its caller expects (this rank's samples, all
features). So the caller gets a `PendingTensor`, and the elementwise calls on it are only written on a tape. If every
rank reaches a row layer with the same tape, the tape runs on the features, and nothing moves. Any other use fetches
this rank's samples and runs the tape on those, after which the pending tensors are ordinary ones.
"""

import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_mp._compat.autograd import pack_hook
from lightning_mp._compat.dispatch import in_transform, outside_transforms
from lightning_mp._compat.recomputation import unrecorded
from lightning_mp.tensor import cut as cuts
from lightning_mp.tensor.containers import map_tensors
from lightning_mp.tensor.context import context_of
from lightning_mp.tensor.cut import Cut
from lightning_mp.tensor.fallback import name_of
from lightning_mp.tensor.layerwise.meetings import Meetings
from lightning_mp.tensor.placement import Shard
from lightning_mp.tensor.redistribute import redistribute
from lightning_mp.tensor.rules.dense import autocast_dtype
from lightning_mp.tensor.rules.pointwise import ARITHMETIC
from lightning_mp.tensor.sharded import LazyTensor, become, proxy
from lightning_mp.tensor.steps import Aligned, Call, Reshaped, Split, functions

_DROPOUTS = frozenset(functions("dropout"))
_PLAIN_ARGUMENTS = (Tensor, int, float, str, torch.dtype, torch.device, type(None))
_BLANK = torch.empty(0, device="cpu")  # stands for the operands in a call on the tape, which must not keep them alive


class PendingTensor(LazyTensor):
    """`local` has no rows. It shows the dtype and the device, and what a call does to them."""

    tape: "Tape"
    slot: int  # its place among the tape's values
    cut: Cut  # of its features
    needs_grad: bool
    successor: Tensor | None = None
    is_piece: bool = False  # it is a view with gaps, from a split

    detach = Tensor.detach  # type: ignore[assignment]
    requires_grad = property(lambda self: self.needs_grad, lambda self, flag: self.requires_grad_(flag))  # type: ignore[assignment]

    def read(self) -> Tensor:  # type: ignore[override]
        return self.tape.value_of(self) if self.successor is None else self.successor

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return repr(self.read())


class Modes(NamedTuple):
    """What changes the meaning of a call. All calls on one tape are made under the same."""

    device: str
    grad: bool
    inference: bool
    autocast: torch.dtype | None
    pack_hook: Callable | None  # so that no tape leads into an activation checkpoint

    @classmethod
    def now(cls, tensor: Tensor) -> "Modes":
        grad, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        return cls(tensor.device.type, grad, inference, autocast_dtype(tensor), pack_hook())


class _Entry(NamedTuple):
    """A call on the tape. Its two forms take the operands' values."""

    operands: list[int]
    results: list[int]
    on_samples: Callable[..., Sequence[Tensor]]
    on_features: Callable[..., Sequence[Tensor]]


class _Source(NamedTuple):
    """A column layer's output."""

    local: Tensor
    cut: Cut
    shape: tuple[int, ...]  # as the caller sees it
    label: str


def can_record(step: Any) -> bool:
    """Whether a tape takes this call, if its operands are all pending. The planner asks too."""
    if isinstance(step, Reshaped):
        return step.shape[-1:] == step.tensor.shape[-1:]
    if isinstance(step, Split):
        return step.axis == step.tensor.ndim - 1 and all(step.sizes)
    if not isinstance(step, Aligned) or not (step.call.func in ARITHMETIC or step.call.func in _DROPOUTS):
        return False
    is_plain = all(isinstance(each, _PLAIN_ARGUMENTS) for each in (*step.call.args, *step.call.kwargs.values()))
    return is_plain and len({operand.shape for operand in step.operands}) == 1


class Tape:
    """It serves all column layers that come one after the other, as the two of a gated MLP do."""

    def __init__(self, meetings: Meetings, samples: Shard, modes: Modes) -> None:
        self._meetings, self.samples, self.modes = meetings, samples, modes
        self.number = meetings.register(self)
        self.checksum = 0  # of the calls, for the ranks to compare
        self.is_paired = False  # a row layer has taken its values by features
        self._sources: dict[int, _Source] = {}
        self._entries: list[_Entry] = []
        self._pending: list[weakref.ref[PendingTensor]] = []  # by slot
        self._has_edits = False
        self._by_features: dict[int, Tensor] = {}
        self._by_samples: dict[int, Tensor] = {}

    def is_held(self) -> bool:
        return any(ref() is not None for ref in self._pending)

    def is_fetched(self) -> bool:
        return self.number not in self._meetings.unfetched

    def is_open(self, tensor: Tensor) -> bool:
        return not self.is_paired and not self.is_fetched() and self.modes == Modes.now(tensor)

    # Recording

    def begin(self, local: Tensor, cut: Cut, shape: tuple[int, ...], label: str) -> PendingTensor:
        """`local` is a column layer's (all samples, this rank's features)."""
        self._sources[len(self._pending)] = _Source(local, cut, shape, label)
        self._note(label, len(self._pending))
        return self._new(local.new_empty(0, cut.size), shape, cut, local.requires_grad, label)

    def record(self, step: Any, operands: Sequence[PendingTensor]) -> Any:
        """The call's pending result, or `NotImplemented` if it must run now."""
        first = operands[0]
        if not self.is_open(first) or any(each.tape is not self or each.cut is not first.cut for each in operands):
            return NotImplemented
        if isinstance(step, Split):
            return self._split(first, step.sizes)
        if isinstance(step, Reshaped):
            return NotImplemented if first.is_piece else self._reshape(first, step.shape)
        if step.call.func in _DROPOUTS and step.compute is not None:
            return NotImplemented if first.is_piece else self._dropout(first, step)
        return self._elementwise(step.call, operands, step.in_place)

    def _elementwise(self, call: Call, operands: Sequence[PendingTensor], in_place: bool) -> Any:
        first = operands[0]
        with unrecorded():
            like = call.on([each.local for each in operands])
        if like is first.local and not in_place:  # a cast that changes nothing
            return NotImplemented if first.is_piece else first
        if not isinstance(like, Tensor) or like.device != first.device:
            return NotImplemented
        needs_grad = self.modes.grad and like.is_floating_point() and any(each.needs_grad for each in operands)
        result = first if in_place else self._new(like, first.shape, first.cut, needs_grad, first.label)
        result.needs_grad |= needs_grad
        blank = Call(call.func, *map_tensors(lambda _: _BLANK, (call.args, call.kwargs)))

        def run(*values: Tensor) -> list[Tensor]:
            return [blank.on(values)]

        description = name_of(call.func), map_tensors(lambda _: None, (call.args, call.kwargs))
        self._add(description, operands, [result], run, run)
        return result

    def _dropout(self, x: PendingTensor, step: Aligned) -> PendingTensor:
        """The mask is drawn now and for this rank's samples, as DDP would. So it is the one thing that must travel."""
        with unrecorded():
            noise = step.call.on([x.local.new_ones(x.shape)])
        multiply = Tensor.mul_ if step.in_place else Tensor.mul
        samples, features, tag = self.samples, Shard(self.samples.group, 1, x.cut), f"the dropout after {x.label}"

        def on_features(value: Tensor) -> list[Tensor]:
            return [multiply(value, redistribute(noise.view(-1, features.cut.size), samples, features, tag))]

        result = x if step.in_place else self._new(x.local, x.shape, x.cut, x.needs_grad, x.label)
        self._add("dropout", [x], [result], lambda value: [multiply(value, noise)], on_features)
        return result

    def _reshape(self, x: PendingTensor, shape: tuple[int, ...]) -> PendingTensor:
        result = self._new(x.local, shape, x.cut, x.needs_grad, x.label)
        self._add("reshape", [x], [result], lambda value: [value.view(shape)], lambda value: [value])
        return result

    def _split(self, x: PendingTensor, sizes: list[int]) -> tuple[PendingTensor, ...]:
        pieces = []
        for start, stop in pairwise(accumulate(sizes, initial=0)):
            like, cut = x.local.new_empty(0, stop - start), cuts.between(x.cut, start, stop)
            pieces.append(self._new(like, (*x.shape[:-1], cut.size), cut, x.needs_grad, x.label))
            pieces[-1].is_piece = True
        own = [piece.cut.counts[self.samples.group.rank] for piece in pieces]
        self._add(("split", sizes), [x], pieces, lambda value: value.split(sizes, -1), lambda v: v.split(own, -1))
        return tuple(pieces)

    def _new(self, like: Tensor, shape: Sequence[int], cut: Cut, needs_grad: bool, label: str) -> PendingTensor:
        tensor = proxy(PendingTensor, like, shape, context_of(self.samples.group))
        tensor.tape, tensor.slot, tensor.cut = self, len(self._pending), cut
        tensor.needs_grad, tensor.label = needs_grad, label
        self._pending.append(weakref.ref(tensor))
        return tensor

    def _add(
        self,
        description: object,
        operands: Sequence[PendingTensor],
        results: Sequence[PendingTensor],
        on_samples: Callable,
        on_features: Callable,
    ) -> None:
        entry = _Entry([t.slot for t in operands], [t.slot for t in results], on_samples, on_features)
        self._entries.append(entry)
        self._has_edits |= results[0] is operands[0]
        self._note(description, entry.operands, entry.results)

    def _note(self, *description: object) -> None:
        self.checksum = zlib.crc32(repr(description).encode(), self.checksum)

    # Running

    def by_features(self, tensor: PendingTensor) -> Tensor:
        """(all samples, this rank's features). All ranks must ask, with equal checksums."""
        if not self.is_paired:
            self.is_paired, values = True, self._by_features
            for slot, source in self._sources.items():  # a source may still be fetched, so it must stay as it is
                values[slot] = source.local.clone() if self._has_edits else source.local
            for entry in self._entries:
                values.update(zip(entry.results, entry.on_features(*(values[slot] for slot in entry.operands))))
        return self._by_features[tensor.slot]

    def fetch(self) -> None:
        with self._as_recorded():
            for slot, source in self._sources.items():
                features, tag = Shard(self.samples.group, 1, source.cut), f"the output of {source.label}"
                self._by_samples[slot] = redistribute(source.local, features, self.samples, tag).view(source.shape)
        self._sources, self._by_features = {}, {}

    def value_of(self, tensor: PendingTensor) -> Tensor:
        """As an ordinary tensor. The whole tape runs at once, since later edits must not reach earlier calls."""
        self._meetings.fetch(self.number)
        values = self._by_samples
        with self._as_recorded():
            for entry in self._entries:
                values.update(zip(entry.results, entry.on_samples(*(values[slot] for slot in entry.operands))))
            self._entries = []
            if self.is_paired and self.modes.grad:  # it stays pending, so that `dispatch.py` can refuse its gradient
                return values[tensor.slot][...]
        for slot, ref in enumerate(self._pending):
            if isinstance(pending := ref(), PendingTensor):
                become(pending, values[slot])
                # That object now has the pending tensor's C++ part, which an activation checkpoint may have saved.
                values[slot].successor = pending  # type: ignore[attr-defined]
        self._pending, self._by_samples = [], {}
        return tensor

    @contextmanager
    def _as_recorded(self) -> Iterator[None]:
        """Whatever has made the tape run may be under other modes, or inside another activation checkpoint."""
        modes = self.modes
        with ExitStack() as stack:
            if in_transform():
                stack.enter_context(outside_transforms())
            stack.enter_context(unrecorded())
            stack.enter_context(torch.inference_mode(modes.inference))
            stack.enter_context(torch.set_grad_enabled(modes.grad))
            if modes.device != "meta":
                stack.enter_context(torch.autocast(modes.device, modes.autocast, modes.autocast is not None))
            if pack_hook() not in (None, modes.pack_hook):
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved))
            yield
