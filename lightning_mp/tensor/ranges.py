"""Gives each rank some ranges of a sharded axis: its shard with a halo, a shifted one, or that of another cut.

Only the indices that a rank lacks are sent. The backward pass sends their gradients the other way, and adds them up.
"""

import bisect
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from lightning_mp._compat.autograd import direct
from lightning_mp._compat.recomputation import unrecorded
from lightning_mp._compat.tensors import is_batched, with_batch, without_batch
from lightning_mp.comm import ops
from lightning_mp.comm.group import Group
from lightning_mp.tensor.cut import Cut
from lightning_mp.tensor.placement import Shard

Wanted = tuple[tuple[tuple[int, int], ...], ...]  # for each rank, the starts and stops of its ranges
_MOST_RUNS = 16  # for each rank; every run is a copy of its own


class _Piece(NamedTuple):
    """Some adjacent indices. The positions are those in the sender's tensor and in the receiver's."""

    sender: int
    receiver: int
    source: int
    target: int
    length: int


class Route(NamedTuple):
    """What one rank sends and receives. Lengths count indices of the axis."""

    group: Group
    axis: int  # counted from the end
    pieces: tuple[_Piece, ...]  # those that concern this rank, in the same order on all ranks
    lengths: tuple[int, int]  # of this rank's tensor, before and after
    largest: int  # the most that any rank sends to another
    total: int  # what all ranks send
    changes_nothing: bool  # on any rank

    def reversed(self) -> "Route":
        pieces = tuple(_Piece(p.receiver, p.sender, p.target, p.source, p.length) for p in self.pieces)
        return self._replace(pieces=pieces, lengths=self.lengths[::-1])


def has_few_runs(cut: Cut) -> bool:
    """Returns whether a `Route` serves the cut. That of a flattened grid may have a run for each row."""
    return cut.tiles <= _MOST_RUNS and len(cut.runs[1]) <= _MOST_RUNS * cut.ranks


def route(source: Shard, ndim: int, wanted: Wanted) -> Route:
    """Returns the route that gives each rank its ranges, one after the other. Indices out of bounds get zeros."""
    return Route(source.group, source.axis - ndim, *_pieces(source.cut, wanted, source.group.rank))


def of_cut(cut: Cut) -> Wanted:
    return tuple(map(tuple, cut.ranges))


@lru_cache(maxsize=1024)
def _pieces(cut: Cut, wanted: Wanted, rank: int) -> tuple[tuple[_Piece, ...], tuple[int, int], int, int, bool]:
    edges, owners = (each.tolist() for each in cut.runs)
    pieces, sent = list[_Piece](), dict[tuple[int, int], int]()
    for receiver, spans in enumerate(wanted):
        offset = 0
        for start, stop in spans:
            first = max(bisect.bisect_right(edges, start) - 1, 0)
            for run in range(first, min(bisect.bisect_left(edges, stop), len(owners))):
                sender, low, high = owners[run], max(start, edges[run]), min(stop, edges[run + 1])
                if sender != receiver:
                    sent[sender, receiver] = sent.get((sender, receiver), 0) + high - low
                if rank in (sender, receiver):
                    pieces.append(_Piece(sender, receiver, cut.position(low, sender), offset + low - start, high - low))
            offset += stop - start
    lengths = cut.counts[rank], sum(stop - start for start, stop in wanted[rank])
    return tuple(pieces), lengths, max(sent.values(), default=0), sum(sent.values()), wanted == of_cut(cut)


def fetch(local: Tensor, route: Route, tag: str, order: Sequence[int] | None = None) -> Tensor:
    """Returns this rank's ranges, differentiably, with its axes in the memory `order`. It may be `local` itself."""
    if route.changes_nothing:
        return local
    if is_batched(local):
        plain, level = without_batch(local)
        return with_batch(fetch(plain, route, tag), level)
    return direct(_Fetch)(local, route, tag, order)


class _Fetch(Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, route: Route, tag: str, order: Sequence[int] | None) -> Tensor:
        ctx.route = route, tag, order
        ctx.set_materialize_grads(False)
        with unrecorded():
            return _exchange(local, route, tag, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None, None]:
        route, tag, order = ctx.route
        return None if grad is None else fetch(grad, route.reversed(), f"gradient of {tag}", order), None, None, None


def _exchange(local: Tensor, route: Route, tag: str, order: Sequence[int] | None) -> Tensor:
    """Adds each piece to its place in a tensor of zeros. The longest piece that stays on this rank is just copied."""
    axis, rank, shape = route.axis, route.group.rank, list(local.shape)
    shape[axis] = length = route.lengths[1]
    result = torch.empty_permuted(shape, tuple(order or range(local.ndim)), dtype=local.dtype, device=local.device)
    own = sorted((p for p in route.pieces if p.sender == p.receiver), key=lambda p: -p.length)
    main, *others = own or [_Piece(rank, rank, 0, 0, 0)]
    before, middle, after = result.split_with_sizes(
        [main.target, main.length, length - main.target - main.length], axis
    )
    before.zero_(), middle.copy_(local.narrow(axis, main.source, main.length)), after.zero_()
    terms = [(each, local.narrow(axis, each.source, each.length)) for each in others]
    for piece, term in terms + (_sent_around(local, route, tag) if route.total else []):
        result.narrow(axis, piece.target, piece.length).add_(term)
    return result


def _sent_around(local: Tensor, route: Route, tag: str) -> list[tuple[_Piece, Tensor]]:
    """Runs the all-to-all. Returns the pieces that this rank has received, each with its values."""
    group, axis = route.group, route.axis % local.ndim
    outer, inner = local.shape[:axis], local.shape[axis + 1 :]
    width = math.prod(outer) * math.prod(inner)
    leaving = sorted((p for p in route.pieces if p.receiver != group.rank), key=lambda p: p.receiver)
    arriving = sorted((p for p in route.pieces if p.sender != group.rank), key=lambda p: p.sender)
    sent, received = [0] * group.size, [0] * group.size
    for piece in leaving:
        sent[piece.receiver] += piece.length * width
    for piece in arriving:
        received[piece.sender] += piece.length * width
    flat = torch.cat([local.new_empty(0), *(local.narrow(axis, p.source, p.length).reshape(-1) for p in leaving)])
    flat = ops.all_to_all(flat, sent, received, route.largest * width, route.total * width, group.handle, tag)
    parts = flat.split_with_sizes([piece.length * width for piece in arriving])
    return [(piece, part.view(*outer, piece.length, *inner)) for piece, part in zip(arriving, parts)]
