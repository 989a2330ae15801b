"""Brings sharded tensors to rank 0, which writes them. Every writer gathers through this file."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from torch import Tensor, nn

from lightning_mp._compat.tensors import storage_id
from lightning_mp.checkpoint import errors
from lightning_mp.checkpoint.walk import Path, gathered_inside_objects, replaced
from lightning_mp.comm.health import RankError
from lightning_mp.comm.mesh import Mesh
from lightning_mp.params.layout import Layout
from lightning_mp.tensor.redistribute import gather
from lightning_mp.tensor.sharded import Proxy, ShardedTensor, full_tensor, local_tensor, ordinary

_REQUEST_TAG = "writing a checkpoint's tensors"


class TensorStream:
    """Gathers the tensors of one save on rank 0, either at once or one at a time while rank 0 writes.

    For the latter, all ranks `offer` their tensors and then enter `writing`. There rank 0 requests each tensor when it
    needs it, in any order, and the other ranks serve its requests. So rank 0 holds one full tensor at a time.
    """

    def __init__(self, mesh: Mesh) -> None:
        self._mesh, self._is_finished = mesh, False
        self._gathered: dict[tuple, Tensor | None] = {}
        # A request names a list and a position in it. There is a list for each process group, since a rank holds only
        # the tensors of the groups in which it sends.
        self._offered: dict[tuple, list[Tensor]] = defaultdict(list)

    def replace(self, checkpoint: dict[str, Any], function: Callable[[Tensor, Path], Any]) -> dict[str, Any]:
        """Applies `function` to the tensors in the checkpoint's containers, and gathers those inside other objects."""
        return replaced(gathered_inside_objects(checkpoint, self.gather), function)

    def gather(self, tensor: Tensor, _: Path = ()) -> Tensor | None:
        """Returns the full tensor on rank 0, as a collective. Tied tensors are gathered once, and so stay tied."""
        if not isinstance(tensor, ShardedTensor):
            return full_tensor(tensor, "a checkpoint")
        if not self._sends(tensor):
            return None
        if (key := tie_key(tensor)) not in self._gathered:
            self._gathered[key] = _gather(tensor)
        full = self._gathered[key]
        return ordinary(tensor, full) if full is not None and isinstance(tensor, nn.Parameter) else full

    def offer(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Returns a function with which rank 0 gets the full tensor inside `writing`."""
        if not isinstance(tensor, Proxy) or not self._sends(tensor):
            return lambda: tensor
        group: tuple = ()
        if isinstance(tensor, ShardedTensor):
            group = tuple(tensor.sharding.group is each for each in (self._mesh.model, self._mesh.data))
        self._offered[group].append(tensor)
        return partial(self._request, group, len(self._offered[group]) - 1)

    @contextmanager
    def writing(self, path: Any) -> Iterator[None]:
        """Rank 0 writes `path` inside this block. The others serve it as they leave, and all raise if it fails."""
        with errors.writing(path, self._mesh):
            try:
                yield
            finally:
                if not self._mesh.health.broken:
                    self.finish()

    def finish(self) -> None:
        """Ends the requests on rank 0, and serves them until then on the other ranks.

        Rank 0 calls it before it commits its file, since a collective that is queued on a GPU may still fail.
        """
        if self._is_finished:
            return
        self._is_finished = True
        while (request := self._mesh.world.broadcast_object(None, 0, _REQUEST_TAG)) is not None:
            group, position = request
            if position < len(self._offered[group]):
                _gather(self._offered[group][position])
        self._mesh.drain("saving a checkpoint")

    def _request(self, group: tuple, position: int) -> Tensor:
        self._mesh.world.broadcast_object((group, position), 0, _REQUEST_TAG)
        full = _gather(self._offered[group][position])
        assert full is not None
        return full

    def _sends(self, tensor: Tensor) -> bool:
        """Returns whether this rank joins the tensor's gather. Of several replicas, only the first does."""
        layout = Layout.of(tensor, self._mesh)
        return layout.stored is None or layout.is_saved_by_this_group


def tie_key(tensor: ShardedTensor) -> tuple:
    """Returns a key that is equal for tied tensors."""
    return storage_id(tensor.local), tensor.local.storage_offset(), tensor.local.stride(), tensor.shape, tensor.sharding


def _gather(tensor: Tensor) -> Tensor | None:
    """Returns a sharded tensor's full value in CPU memory on the first rank of its group, and None on the others."""
    if not isinstance(tensor, ShardedTensor):
        return full_tensor(tensor)
    try:
        full = gather(local_tensor(tensor), tensor.sharding, f"saving {tensor.label}")
        return None if full is None else full.cpu()
    except Exception as error:
        # Usually memory ran out. The other ranks are in the gather, and must learn why it stops.
        with suppress(RankError):
            tensor.sharding.group.health.fail(f"{type(error).__name__}: {error}", has_call_site=True)
        raise
