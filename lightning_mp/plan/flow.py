"""Finds the features that must stay on one rank, by replaying a trace on labels in place of values.

Every index of a weight's axis has a label. A layer's output carries the labels of its output features, through every
reshape, and labels that meet in a sum or a product are joined. The joined sets turn out to be heads, groups of heads,
or the two halves of a gate. Label arrays have length 1 on the axes along which they do not vary.
"""

import bisect
import math
import operator
from collections.abc import Collection, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from lightning_mp.plan.trace import (
    AlignedCall,
    ByGroupsCall,
    Event,
    IndexedCall,
    JoinedCall,
    LookupCall,
    OpaqueCall,
    ReshapedCall,
    Side,
    Trace,
    Use,
    Value,
)

Port = tuple[str, int]  # The name of a weight, and one of its axes.

READ_BY_EVERY_HEAD = "every head reads all of them"
_MIXED = "it mixes all the features"
_MOST_LABELS = 1 << 22


class Exit(NamedTuple):
    """A call that would have to all-gather the features of `port` if that were sharded."""

    port: Port
    function: str
    why: str
    elements: int
    is_loss: bool = False


class Flow:
    """The result of replaying a trace. The `closed` ports are taken to be replicated, and get no labels."""

    def __init__(self, trace: Trace, ranks: int, closed: Collection[Port]) -> None:
        self._closed, self._layers, self._ranks = closed, {layer.weight: layer for layer in trace.layers}, ranks
        self._labels: dict[int | None, np.ndarray] = {}
        self._edges: list[tuple[np.ndarray, np.ndarray]] = []  # Pairs of labels that are still to be joined.
        self._folded: list[np.ndarray] = []  # Labels that vary along several axes. Only one of those can be sharded.
        self._starts = [0]  # The first label of each port.
        self.ports: dict[Port, range] = {}  # The labels of each port.
        self._order: list[Port] = []  # The ports in the order of their labels.
        self.sinks: set[Port] = set()  # The input axes of layers that read another layer's features.
        self.per_head: dict[str, str] = {}  # Maps a weight that is applied to each head to the heads' own weight.
        self.exits: list[Exit] = []
        for event in trace.events:
            self._follow(event)
        self.sets = np.arange(self._starts[-1], dtype=np.int32)  # The smallest label that each label is joined with.
        self._first_labels = np.array(self._starts)
        self._merge()
        for labels in self._folded:
            axes = _varying(_compressed(self.sets[labels]))
            self._mix(labels, [next((d for d in axes if labels.shape[d] >= ranks), axes[-1])] if axes else [])
        self._merge()

    def port_of(self, label: Any) -> Port:
        return self._order[bisect.bisect_right(self._starts, label) - 1]

    def port_numbers(self, labels: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._first_labels, labels, side="right") - 1

    def _port(self, weight: str, side: Side) -> np.ndarray:
        """Returns the labels of some indices of a weight's axis. An axis gets its labels at its first use."""
        port = (weight, side.axis)
        if port not in self.ports:
            self._starts.append(self._starts[-1] + self._layers[weight].shape[side.axis])
            self.ports[port] = range(*self._starts[-2:])
            self._order.append(port)
            if side.stacked > 1:
                matrices = np.arange(*self._starts[-2:], dtype=np.int32).reshape(side.stacked, -1)
                self._join(matrices, matrices[:1])
        return np.arange(side.span.start, side.span.stop, side.span.step, dtype=np.int32) + self.ports[port].start

    def _follow(self, event: Event) -> None:
        match event:
            case Use():
                self._use(event)
            case LookupCall(table, result) if table in self._layers and (table, 1) not in self._closed:
                self._assign([result], self._port(table, Side(1, range(result.shape[-1]))))
            case ByGroupsCall():
                self._by_groups(event)
            case AlignedCall():
                self._aligned(event)
            case JoinedCall():
                self._joined(event)
            case ReshapedCall():
                self._reshaped(event)
            case IndexedCall():
                self._indexed(event)
            case OpaqueCall(name, operands, _, why):
                for number, shape, _ in operands:
                    if number in self._labels:
                        self._exit(self._labels[number], name, why, math.prod(shape))

    def _use(self, use: Use) -> None:
        """Joins the input's labels with those of the weight's input axis, and labels the output."""
        layer, x, y = self._layers[use.weight], use.x, use.y
        name = "linear" if layer.groups is None else "convolution"
        if layer.groups is not None and layer.groups > 1:
            by_groups = layer.is_cut_by_groups(self._ranks) and (use.weight, 0) not in self._closed
            call = ByGroupsCall(name, [x], [y], len(x.shape) + use.x_axis, layer.groups)
            self._by_groups(call, use.weight if by_groups else None)
            return
        labels = self._labels.get(x.number)
        if labels is not None and any(x.axes[d] is not None for d in _varying(labels)):
            self.per_head[use.weight] = self.port_of(labels.flat[0])[0]
            self._aligned(AlignedCall(name, [x], [y]))
            return
        if labels is not None and (use.weight, use.inputs.axis) in self._closed:
            self._exit(labels, name, "a layer that is not cut by rows reads them", math.prod(x.shape))
        elif (features := self._along(x, len(x.shape) + use.x_axis, name)) is not None:
            self.sinks.add((use.weight, use.inputs.axis))
            port = self._port(use.weight, use.inputs)
            self._join(port, features)
            if len(port) >= use.multiple * self._ranks > self._ranks:
                self._join(port, port[np.arange(len(port)) // use.multiple * use.multiple])
        if (use.weight, use.outputs.axis) not in self._closed:
            self._assign([y], self._port(use.weight, use.outputs).reshape(-1, *[1] * (-1 - use.y_axis)))

    def _along(self, value: Value, axis: int, name: str) -> np.ndarray | None:
        """Returns one label for each index of `axis`, for a call that mixes all other axes."""
        labels = self._labels.get(value.number)
        if labels is not None and labels.shape[axis] == 1:
            self._exit(labels, name, _MIXED, math.prod(value.shape))
            return None
        return None if labels is None else self._mix(labels, [axis]).ravel()

    def _by_groups(self, call: ByGroupsCall, weight: str | None = None) -> None:
        """Joins the channels of each group. The first axis of a convolution's `weight` has the same groups."""
        name, (x,), (y,), axis, groups = call.name, call.operands, call.results, call.axis, call.groups
        runs = [] if (channels := self._along(x, axis, name)) is None else [channels.reshape(groups, -1)]
        if weight is not None:
            if runs:
                self.sinks.add((weight, 0))
            runs.append(self._port(weight, Side(0, range(self._layers[weight].shape[0]))).reshape(groups, -1))
        if runs and groups == 1:
            self._exit(runs[0], name, _MIXED, math.prod(x.shape))
        elif runs:
            for each in runs:
                self._join(each, runs[0][:, :1])
            labels = runs[0][:, 0].repeat(y.shape[axis] // groups)
            self._assign([y], labels.reshape(-1, *[1] * (len(y.shape) - 1 - axis)))

    def _aligned(self, call: AlignedCall) -> None:
        """Joins the labels of the operands wherever they meet at the same index of the result."""
        name, operands, results = call.name, call.operands, call.results
        lead = None  # The labels of the first operand that has any, arranged along the result's axes.
        for value, shape, axes in operands:
            labels = self._labels.get(value)
            if labels is None:
                continue
            kept: dict[Any, int] = {axes[d]: d for d in _varying(labels) if axes[d] is not None}
            if not kept or (lead is not None and not any(-a <= lead.ndim and lead.shape[a] > 1 for a in kept)):
                why = READ_BY_EVERY_HEAD if lead is not None else _MIXED
                self._exit(labels, name, why, 0 if call.reduces_shards else math.prod(shape), call.is_loss)
                if call.keeps_shards and lead is None:
                    return self._assign(results, labels)
                continue
            order = [kept[axis] for axis in sorted(kept)]
            moved = np.moveaxis(self._mix(labels, order), order, range(len(order)))
            moved = moved.reshape([labels.shape[kept[axis]] if axis in kept else 1 for axis in range(min(kept), 0)])
            if lead is None:
                lead = moved
                continue
            for axis in range(-min(moved.ndim, lead.ndim), 0):  # Grouped-query attention has fewer key heads.
                if 1 < moved.shape[axis] < lead.shape[axis]:
                    moved = moved.repeat(lead.shape[axis] // moved.shape[axis], axis)
            self._join(lead, moved)
        if lead is not None:
            shape = results[0].shape if results else ()
            for axis in range(-min(lead.ndim, len(shape)), 0):  # Attention may have had labels only on its key heads.
                if 1 < lead.shape[axis] < shape[axis]:
                    lead = lead.repeat(shape[axis] // lead.shape[axis], axis)
            self._assign(results, lead)

    def _joined(self, call: JoinedCall) -> None:
        name, operands, results, axis = call.name, call.operands, call.results, call.axis
        parts: list[Any] = [self._labels.get(value) for value, _, _ in operands]
        if any(part is None for part in parts) or all(part.shape[axis] == 1 for part in parts):
            self._aligned(AlignedCall(name, operands, results))
            return
        sizes = [max(part.shape[d] for part in parts) for d in range(parts[0].ndim)]
        shapes = [(*sizes[:axis], shape[axis], *sizes[axis + 1 :]) for _, shape, _ in operands]
        self._assign(results, np.concatenate([np.broadcast_to(*pair) for pair in zip(parts, shapes)], axis))

    def _reshaped(self, call: ReshapedCall) -> None:
        name, old, new = call.name, call.operands[0].shape, call.results[0].shape
        labels = self._labels.get(call.operands[0].number)
        if labels is None or 0 in new:
            return
        products = [list(accumulate(shape, operator.mul)) for shape in (old, new)]
        edges = sorted(set(products[0]) & set(products[1]))
        # A reshape maps runs of adjacent axes to each other. These lists number each axis's run.
        before, after = ([bisect.bisect_left(edges, n) for n in each] for each in products)
        varying = {before[d] for d in _varying(labels)}
        spread = [size if run in varying else 1 for size, run in zip(old, before)]
        if math.prod(spread) > _MOST_LABELS:
            self._exit(labels, name, "it merges the features with the samples", math.prod(old))
            return
        shape = [size if run in varying else 1 for size, run in zip(new, after)]
        labels = _compressed(np.broadcast_to(labels, spread).reshape(shape))
        if len(_varying(labels)) > 1:
            self._folded.append(labels)
        self._assign(call.results, labels)

    def _indexed(self, call: IndexedCall) -> None:
        name, labels = call.name, self._labels.get(call.operands[0].number)
        if labels is None:
            return
        for index, result in zip(call.indices, call.results):
            items, sizes = list(index), iter(labels.shape)
            for position, item in enumerate(index):
                if item is not None and next(sizes) == 1:  # The labels do not vary along this axis.
                    items[position] = 0 if isinstance(item, int) else slice(None)
            taken = np.asarray(labels[tuple(items)])
            if taken.size == 1:
                self._exit(taken, name, "it picks one feature", math.prod(result.shape))
            self._assign([result], taken)

    def _assign(self, results: list[Value], labels: np.ndarray) -> None:
        for value, shape, _ in results:
            if labels.size > 1 and labels.ndim <= len(shape):
                self._labels[value] = labels.reshape((1,) * (len(shape) - labels.ndim) + labels.shape)

    def _exit(self, labels: np.ndarray, name: str, why: str, elements: int, is_loss: bool = False) -> None:
        self.exits.append(Exit(self.port_of(labels.flat[0]), name, why, elements, is_loss))

    def _mix(self, labels: np.ndarray, kept: Sequence[int]) -> np.ndarray:
        """Joins the labels along all axes but the `kept` ones. Returns one label of each joined set."""
        first = labels[tuple(slice(None if d in kept else 1) for d in range(labels.ndim))]
        if kept and first.size < labels.size:
            self._join(labels, first)
        return first

    def _join(self, a: np.ndarray, b: np.ndarray) -> None:
        a, b = np.broadcast_arrays(a, b)
        differ = a != b
        self._edges.append((a[differ], b[differ]))

    def _merge(self) -> None:
        if self._edges:
            self.sets = connected(self.sets, *map(np.concatenate, zip(*self._edges)))
            self._edges = []


def connected(sets: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Joins each element of `a` with that of `b` (union-find). `sets` maps an element to its set's least member."""
    while (differ := sets[a] != sets[b]).any():
        a, b = sets[a[differ]], sets[b[differ]]
        np.minimum.at(sets, np.maximum(a, b), np.minimum(a, b))
        while not np.array_equal(sets, further := sets[sets]):
            sets = further
    return sets


def _varying(labels: np.ndarray) -> list[int]:
    return [d for d, size in enumerate(labels.shape) if size > 1]


def _compressed(labels: np.ndarray) -> np.ndarray:
    """Returns the labels with length 1 on each axis along which they are constant."""
    for axis in _varying(labels):
        first = labels.take([0], axis)
        labels = first if (labels == first).all() else labels
    return labels
