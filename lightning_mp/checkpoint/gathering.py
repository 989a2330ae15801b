"""Brings the sharded tensors of a checkpoint to rank 0: all of them at once, or each when it is written."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import IO, Any

import torch
from torch import Tensor, nn

from lightning_mp._compat.serialization import LATE_DTYPES, LateTensor
from lightning_mp._compat.tensors import storage_id
from lightning_mp.checkpoint.walk import replaced, with_whole_objects
from lightning_mp.comm.health import Health, RankError
from lightning_mp.comm.mesh import Mesh
from lightning_mp.params.layout import Layout
from lightning_mp.tensor import heap
from lightning_mp.tensor.redistribute import gather
from lightning_mp.tensor.sharded import ShardedTensor, full_tensor, ordinary

_ASKING = "writing a checkpoint's tensors"
_LATE_BYTES = 1 << 16  # smaller tensors are gathered at once


def _identity(tensor: ShardedTensor) -> tuple:
    """Tied tensors have the same."""
    return storage_id(tensor.local), tensor.local.storage_offset(), tensor.local.stride(), tensor.shape, tensor.sharding


def takes_part(tensor: ShardedTensor, mesh: Mesh) -> bool:
    layout = Layout.of(tensor, mesh)
    return layout.stored is None or layout.is_saved_by_this_group


@contextmanager
def stopping_all_ranks(health: Health) -> Iterator[None]:
    """Around a gather. If it fails on this rank, as when memory runs out, the others stop and name the cause."""
    try:
        yield
    except Exception as error:
        with suppress(RankError):
            health.fail(f"{type(error).__name__}: {error}", is_placed=True)
        raise


def _on_first_rank(tensor: ShardedTensor) -> Tensor | None:
    with stopping_all_ranks(tensor.sharding.group.health):
        value = gather(tensor.local, tensor.sharding, f"saving {tensor.label} in a checkpoint")
        return None if value is None else value.cpu()


def collector(mesh: Mesh) -> Callable:
    """A function that gives rank 0 a tensor's whole value, and the other ranks None. Ties stay ties."""
    done: dict[tuple, Tensor | None] = {}

    def to_rank_zero(tensor: Tensor, _: object = None) -> Tensor | None:
        if not isinstance(tensor, ShardedTensor):
            return full_tensor(tensor, "a checkpoint")
        if not takes_part(tensor, mesh):
            return None
        if (key := _identity(tensor)) not in done:
            done[key] = _on_first_rank(tensor)
        value = done[key]
        return ordinary(tensor, value) if value is not None and isinstance(tensor, nn.Parameter) else value

    return to_rank_zero


def collected(checkpoint: dict[str, Any], mesh: Mesh) -> dict[str, Any]:
    """Collective. Only rank 0's result is complete."""
    to_rank_zero = collector(mesh)
    return replaced(with_whole_objects(checkpoint, to_rank_zero), to_rank_zero)


class Stream:
    """Collective. Rank 0 may `write` the checkpoint, and holds one large tensor at a time. Then all must `finish`."""

    def __init__(self, checkpoint: dict[str, Any], mesh: Mesh) -> None:
        self._mesh, self._to_rank_zero, self._is_finished = mesh, collector(mesh), False
        # Rank 0 asks for a tensor by the kind of its group, and by its place among those of that kind.
        self._tensors: dict[tuple, list[ShardedTensor]] = defaultdict(list)
        self._late: dict[tuple, LateTensor] = {}
        self._checkpoint = replaced(with_whole_objects(checkpoint, self._to_rank_zero), self._set_aside)

    def _set_aside(self, tensor: Any, _: object) -> Any:
        is_large = type(tensor) is ShardedTensor and tensor.dtype in LATE_DTYPES and tensor.nbytes >= _LATE_BYTES
        if not is_large or not takes_part(tensor, self._mesh):
            return self._to_rank_zero(tensor)
        kind = tuple(tensor.sharding.group is group for group in (self._mesh.model, self._mesh.data))
        ask = partial(self._ask, kind, len(self._tensors[kind]))
        self._tensors[kind].append(tensor)
        return self._late.setdefault(_identity(tensor), LateTensor(tensor.shape, tensor.dtype, ask))

    def _ask(self, kind: tuple, place: int) -> Tensor:
        heap.release()
        self._mesh.world.broadcast_object((kind, place), 0, _ASKING)
        value = _on_first_rank(self._tensors[kind][place])
        assert value is not None and value.is_contiguous() and value.untyped_storage().nbytes() == value.nbytes
        return value

    def write(self, file: IO[bytes]) -> None:
        torch.save(self._checkpoint, file)
        self.finish()  # a device's collective may yet fail, and the file must then not count
        if any(each.is_missing for each in self._late.values()):
            raise RuntimeError("This torch's `save` has not asked for all tensors. Set sharded_checkpoint=True.")

    def finish(self) -> None:
        """The other ranks send what rank 0 asks for, until it has come here too."""
        if self._is_finished:
            return
        self._is_finished = True
        while (asked := self._mesh.world.broadcast_object(None, 0, _ASKING)) is not None:
            for tensor in self._tensors[asked[0]][asked[1] : asked[1] + 1]:
                _on_first_rank(tensor)
        self._mesh.drain("saving a checkpoint")
        self._checkpoint, self._tensors, self._late = {}, {}, {}  # they refer back to this object
