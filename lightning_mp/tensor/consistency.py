"""Checks that the ranks of a replica work on shards of the same computation, in every step and hook.

Each rank runs the user's code by itself, and anything in its process can make that differ: an unseeded generator, the
order of a set, its rank. So each rank records the replicated values that meet a shard, and the ranks compare their
records when they next synchronise. They record:

- a sketch of each replicated operand, of the loss and of the first replicated gradient, and of all replicated gradients
  in steps 1, 2, 4, ... and in each epoch's first;
- the float arguments, which may differ by rounding too;
- a digest of the calls and other arguments behind each tensor that is communicated or edited.

A record's key is the digest of its call. So a call that only one rank makes, for example to inspect an activation, is
compared with nothing. It matters only if its result is later combined with other ranks' shards.
"""

import math
import weakref
import zlib
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from itertools import takewhile
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from lightning_mp._compat.autograd import first_to_run, in_backward_pass, node_number
from lightning_mp._compat.dispatch import is_observed, unobserved
from lightning_mp._compat.tensors import base_of, version_or_zero
from lightning_mp.comm.group import Group
from lightning_mp.tensor.containers import tensors_in
from lightning_mp.tensor.sketch import distance, has_values, rounding, sketch

# Once rounding has made the ranks differ, it may flip a ReLU or a router's choice, and later values differ far more.
_AFTER_ROUNDING = 0.25
_MOST_SUSPECT_STEPS = 3
_FLOAT_ROUNDING = 3e-5  # a float may have come from a tensor's `item()`
_INPUT = "gave {} different inputs"
_NUMBER = "used different numbers in a call on {}"
_CALLS = "made different calls on {}, or gave them different arguments"
_GRADIENT = "got different gradients for a result of {}"
_RESULT = "got different results from {}"
_LOSS = "got different values of {}"


class Arguments(NamedTuple):
    """A summary of a call's name and its arguments other than tensors."""

    digest: int  # covers all but the floats, and is the same in every process
    floats: list[float]

    @classmethod
    def of(cls, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> "Arguments":
        floats: list[float] = []
        named = [(key, value) for key, value in kwargs.items() if key != "device"]  # each rank has its own device
        return cls(_digest((name, args, named), floats), floats)

    def checksum(self) -> int:
        """Returns a digest that covers the floats too."""
        return zlib.crc32(repr(self).encode())


@lru_cache(maxsize=1 << 14)
def _digest_of_text(text: str) -> int:
    return zlib.crc32(text.encode())


def _digest(value: Any, floats: list[float]) -> int:
    """Hashes a value and collects its floats.

    Python's hash of ints and tuples is stable across processes; that of str is not.
    """
    if isinstance(value, Tensor):
        return 0
    if isinstance(value, (tuple, list)):
        return hash(tuple([_digest(each, floats) for each in value]))
    if isinstance(value, int):
        return 2 * value  # Python gives -1 and -2 the same hash
    if isinstance(value, slice):
        return _digest((value.start, value.stop, value.step), floats)
    if isinstance(value, (str, torch.dtype)):
        return _digest_of_text(str(value))
    if isinstance(value, (float, complex, np.floating)):
        floats += (float(value.real), float(value.imag)) if isinstance(value, complex) else (float(value),)
    elif isinstance(value, (np.ndarray, np.integer)):
        return zlib.crc32(value.tobytes())
    return 1


def digest_of(tensor: Any) -> int:
    """Returns the digest of the calls that produced a sharded tensor."""
    return _digest_of_text(tensor.label) if tensor.call_digest is None else tensor.call_digest


class Record(NamedTuple):
    key: int
    label: str  # the label of the sharded tensor that the value was combined with
    what: str  # a template for the error message
    tolerance: float  # 0 for integers
    values: Any  # a list of floats, or a sketch that is still on a device


class Report(NamedTuple):
    """Everything that a rank has recorded between two comparisons."""

    records: list[Record]
    digests: dict[str, int]  # for each label, the sum of the digests of communicated or edited tensors
    is_compiled: bool  # ranks may break graphs at different points, so the digests are not comparable

    def checksum(self) -> int:
        return hash((sum(self.digests.values()), *[(each.key, *each.values) for each in self.records]))


_EMPTY = Report([], {}, False).checksum()


class _InFlight:
    """A report whose sketches are being copied from the device to the host."""

    def __init__(self, report: Report) -> None:
        self.report = report
        self._places = [place for place, each in enumerate(report.records) if isinstance(each.values, Tensor)]
        if self._places:
            with unobserved():
                sketches = [report.records[place].values for place in self._places]
                device = sketches[0].device
                self._copy = torch.stack([each.to(device) for each in sketches]).to("cpu", non_blocking=True)
                self._copied = torch.accelerator.current_stream(device).record_event()

    def has_arrived(self, wait: bool) -> bool:
        if self._places:
            if not self._copied.query():
                if not wait:
                    return False
                self._copied.synchronize()
            records = self.report.records
            for place, values in zip(self._places, self._copy.tolist()):
                records[place] = records[place]._replace(values=values)
            self._places = []
        return True


class ConsistencyCheck:
    """Records and compares what the ranks of one replica compute on their common batch."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self._is_paused = False
        self.compiled_rounding = 0.0  # the relative difference that the compiled kernels so far may cause
        self.starts_epoch = False  # whether the next training step is an epoch's first
        self._steps = 0
        # In a step that sketches only its first gradient: the hooks that may be needed, by their nodes' numbers.
        self._unregistered: dict[int, list[Callable]] | None = None
        self._has_loss = False  # whether the last training step returned a loss
        self._records: list[Record] = []
        self._digests: dict[str, int] = {}
        self._sketched: dict[tuple, tuple[Any, Any]] = {}  # a cache, since many layers read one mask or input
        self._in_flight = deque[_InFlight]()
        self._has_rounded_differently = False
        self._suspect_steps = 0

    # Recording

    def is_recording(self) -> bool:
        """Returns False inside a rule, and during recomputation, which may stop at a different point on each rank."""
        return not self._is_paused and not (in_backward_pass() and torch.is_grad_enabled())

    def run_unrecorded(self, run: Callable[[], Any]) -> tuple[Any, bool]:
        """Runs a rule, whose own calls may depend on the rank. Returns its result, and whether it has communicated."""
        sent, self._is_paused = self.group.collectives, True
        try:
            return run(), self.group.collectives != sent
        finally:
            self._is_paused = False

    def note_call(self, arguments: Arguments, sharded: Sequence[Any], full: Iterable[Tensor], is_input: bool) -> int:
        """Records a call's replicated operands and returns its digest.

        `is_input` marks a layer's inputs, which are no masks.
        """
        key, label = hash((arguments.digest, *map(digest_of, sharded))), sharded[0].label
        if arguments.floats:
            self._records.append(Record(key, label, _NUMBER, _FLOAT_ROUNDING, arguments.floats))
        for place, tensor in enumerate(full, key + 1):
            # An activation is identified by its id. A table is identified by its base, since each block may take its
            # own view of it.
            base = None if is_input or type(tensor) is not Tensor else base_of(tensor)
            source, view = tensor, ()
            if base is not None:
                source, view = base, (tensor.shape, tensor.stride(), tensor.storage_offset())  # type: ignore[assignment]
            known, record = self._sketched.get(name := (id(source), version_or_zero(source), view), (None, None))
            if known is None or known() is not source:
                record = self._note(place, label, _INPUT, tensor, not (is_input or tensor.requires_grad))
                self._sketched[name] = weakref.ref(source), record
            elif record is not None:  # another rank may have a new tensor here, so the record is repeated
                self._records.append(Record(place, label, _INPUT, record.tolerance, record.values))
        return key

    def note_checksum(self, key: int, label: str, checksum: int) -> None:
        self._records.append(Record(key, label, _CALLS, 0.0, [float(checksum)]))

    def note_mixing(self, key: int, label: str, result: Any) -> None:
        """Records a call that communicated or edited shards. The gradients of its replicated results will follow."""
        self._digests[label] = self._digests.get(label, 0) + key
        for place, tensor in enumerate(tensors_in(result)):
            if type(tensor) is Tensor and (node := tensor.grad_fn) is not None:
                hook = partial(self._note_gradient, key - 1 - place, label, tensor.output_nr)
                if self._unregistered is None:
                    node.register_prehook(hook)
                else:
                    self._unregistered.setdefault(node_number(node), []).append(hook)

    def note_compiled_results(self, key: int, label: str, results: Sequence[Any]) -> None:
        """Records a graph's results.

        Its inputs are compared, so these only reveal different rounding by the kernels.
        """
        for place, tensor in enumerate(results):
            if type(tensor) is Tensor and tensor.requires_grad:
                self._note(hash((key, place)), label, _RESULT, tensor, False, math.inf)
        self.note_mixing(key, label, results)

    def start_step(self, is_manual: bool) -> None:
        """Decides which gradients a training step compares. With `is_manual` it runs its own backward passes.

        If the first gradient agrees, later ones can differ only through a hook or a custom Function. So most steps
        sketch only the first.
        """
        self._steps += 1
        is_thorough = is_manual or not self._has_loss or self.starts_epoch or self._steps.bit_count() == 1
        self._unregistered, self.starts_epoch = None if is_thorough else {}, False

    def end_step(self, loss: Any) -> None:
        """Records a training step's loss, which all ranks have however their graphs are compiled."""
        hooks, self._unregistered, self._has_loss = self._unregistered, None, has_values(loss)
        if hooks and self._has_loss and (node := first_to_run(loss.grad_fn, hooks)) is not None:
            for hook in hooks[node_number(node)]:
                node.register_prehook(hook)
        if self._has_loss:
            with unobserved():  # a GPU's loss may be near 0 by chance, so an appended 1 sets the scale
                padded = torch.nn.functional.pad(loss.detach().reshape(-1), (0, 1), value=not loss.is_cpu)
            coarsest = max((each.tolerance for each in self._records if each.tolerance < 1), default=0.0)
            self._note(0, "the loss", _LOSS, padded, False, coarsest)  # autocast has ended by now

    def _note_gradient(self, key: int, label: str, output: int, grads: tuple) -> None:
        self._note(key, label, _GRADIENT, grads[output], False)

    def _note(
        self, key: int, label: str, what: str, tensor: Any, may_be_mask: bool, tolerance: float = 0.0
    ) -> Record | None:
        if is_observed():
            with unobserved():
                return self._note(key, label, what, tensor, may_be_mask, tolerance)
        if not has_values(tensor):
            return None
        values, least = sketch(tensor, may_be_mask), rounding(tensor)
        tolerance = least and max(least, tolerance, self.compiled_rounding)
        record = Record(key, label, what, tolerance, values.tolist() if values.is_cpu else values)
        self._records.append(record)
        return record

    # Comparing

    def checksums(self, wait: bool) -> list[int]:
        """Closes the current report, and returns the checksums of the reports that have reached the host.

        Without `wait`, the latest reports are returned by a later call.
        """
        self._in_flight.append(_InFlight(Report(self._records, dict(self._digests), self.compiled_rounding > 0)))
        self._records = []
        self._digests.clear()
        self._sketched.clear()
        return [each.report.checksum() for each in takewhile(lambda each: each.has_arrived(wait), self._in_flight)]

    def compare(self, by_rank: Sequence[list[int]]) -> None:
        """Compares all ranks' `checksums`, and exchanges the reports if they differ.

        Either all ranks raise or none does.
        """
        for checksums in zip(*by_rank):
            report, suspects = self._in_flight.popleft().report, []
            if len(set(checksums)) > 1:
                first, *others = self.group.distinct(report, "comparing the ranks' computations").values()
                suspects = [found for other in others if (found := self._find_suspect(first, other))]
            if suspects or checksums[0] != _EMPTY:
                self._suspect_steps = self._suspect_steps + 1 if suspects else 0
            if self._suspect_steps >= _MOST_SUSPECT_STEPS:
                self._reject(suspects[0].what, suspects[0].label)

    def compare_now(self, tag: str) -> None:
        """Collective. Compares all reports so far, which waits for the device."""
        self.compare(self.group.gather_objects(self.checksums(wait=True), tag))

    def _find_suspect(self, first: Report, other: Report) -> Record | None:
        """Raises if the reports differ by more than rounding. Returns a record that a flipped ReLU may explain, if any.

        Rounding errors start small, so the first floats that differ show whether rounding is the cause.
        """
        differing = [(each, gap) for each, theirs in _pairs(first, other) if (gap := distance(each.values, theirs))]
        origin, gap = next((pair for pair in differing if pair[0].tolerance), (None, math.nan))
        if origin is not None and gap <= origin.tolerance:
            self._has_rounded_differently, origin = True, None
        elif differing and not self._has_rounded_differently:
            self._reject(differing[0][0].what, differing[0][0].label)
        for each, gap in differing:
            if gap > max(_AFTER_ROUNDING, each.tolerance):
                self._reject(each.what, each.label)
        if first.digests != other.digests and not first.is_compiled and not other.is_compiled:
            label = min(label for label, _ in first.digests.items() ^ other.digests.items())
            self._reject(_CALLS, label)
        return origin

    def _reject(self, what: str, label: str) -> NoReturn:
        self.group.health.fail(
            f"The ranks of one replica {what.format(label)}, so they mixed shards of different computations. The code "
            "depends on something of each process's own, such as its rank, the order of a set or an unseeded "
            "generator. Use `trainer.strategy.data_parallel_rank` in place of the rank, sort the set, and seed the "
            "generator. If the cause is a GPU kernel that is not deterministic, give the Trainer `deterministic=True`.",
            has_call_site=True,
        )


def _pairs(first: Report, other: Report) -> Iterable[tuple[Record, list[float]]]:
    """Pairs the first rank's records with the other rank's values, for the keys that both have equally often."""
    counts, theirs = Counter(each.key for each in first.records), defaultdict[int, deque](deque)
    for each in other.records:
        theirs[each.key].append(each.values)
    common = {key for key, count in counts.items() if len(theirs[key]) == count}
    return [(each, theirs[each.key].popleft()) for each in first.records if each.key in common]
