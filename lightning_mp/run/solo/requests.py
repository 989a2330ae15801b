"""What one rank may ask of the others in a roll call. All ranks then call the same method with the same arguments."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lightning_mp.comm.group import Group
from lightning_mp.params.weight_store import store_of
from lightning_mp.tensor import mirrors
from lightning_mp.tensor.context import context_of
from lightning_mp.tensor.mode import Order
from lightning_mp.tensor.records import Record
from lightning_mp.tensor.redistribute import gather
from lightning_mp.tensor.sharded import distrust_version

if TYPE_CHECKING:
    from lightning_mp.run.solo.gate import Gate


class Requests:
    """The public methods are collective over `everyone`, the ranks of the roll call. `name` names a tensor."""

    def __init__(self, gate: "Gate", everyone: Group) -> None:
        self._gate, self._everyone = gate, everyone

    def _find(self, name: str) -> tuple[Record, Tensor, Sequence[int]] | None:
        """Returns the tensor's record, this rank's shard and the ranks that hold the shards, if this one has it."""
        record = self._gate.names.find(name)
        local = None if record is None else record.find()
        return None if record is None or local is None else (record, local, self._gate.members(record.sharding.group))

    def send(self, name: str, receiver: int, order: Order) -> Tensor | None:
        """Gathers a tensor on `receiver`. Returns None on the other ranks, and if one no longer has its shard."""
        tag = f"sending a tensor to rank {receiver}"
        if (found := self._find(name)) is None:
            self._everyone.gather_objects(((), 0), tag)
            return None
        record, local, members = found
        group = record.sharding.group
        effects = context_of(group).effects if group is self._gate.mesh.model else None
        edits = 0 if effects is None else effects.edits[record.label]
        by_rank = self._everyone.gather_objects((members, edits), tag)
        if receiver not in members or any(by_rank[rank][0] != members for rank in members):
            return None
        if any(by_rank[rank][1] != edits for rank in members):
            group.health.fail(
                f"{record.label} is read when only some ranks have edited their shards of it. Go through the weights "
                "in the same order on all ranks, and not in that of a `set`."
            )
        mirrors.flush(local)
        with group.steady():  # all ranks must agree on this, though one may be in a step
            return gather(local, record.sharding, tag, members.index(receiver), order)

    @torch.inference_mode(False)
    def mirror(self, name: str, holder: int, strides: tuple[int, ...]) -> None:
        """Opens a mirror on the ranks that hold a tensor's shards. On `holder` it uses that rank's copy."""
        found = self._find(name)
        copy = self._gate.reader.take_copy(name) if holder == self._everyone.rank else None
        by_rank = self._everyone.gather_objects(() if found is None else found[2], f"following a copy on rank {holder}")
        if found is None:
            return
        record, local, members = found
        if holder not in members or any(by_rank[rank] != members for rank in members):
            return
        sharding, key = record.sharding, mirrors.key_of(local, record.sharding)
        copy = local.new_empty_strided(sharding.shape_of(local.shape), strides) if copy is None else copy
        mirrors.flush(local)
        distrust_version(local)
        mirror = mirrors.Mirror(local, sharding, record.label, copy)
        with sharding.group.steady():
            mirror.open(None if mirrors.find(local, key) else key, owns_memory=True).gather()

    def gather(self, name: str, dtype: torch.dtype | None) -> Tensor | None:
        """All-gathers a tensor over the replicas. Returns None if a rank lacks its shard."""
        found = self._find(name)
        if self._everyone.any([found is None], "looking for a tensor's shards")[0]:
            return None
        assert found is not None
        record, local, _ = found
        mirrors.flush(local)
        return store_of(context_of(self._gate.mesh.model)).gather_on_request(record, local, dtype)

    def list_state(self, number: int) -> None:
        """Lists the state of the run's ZeRO-1 optimizer with that number."""
        self._gate.owner.optimizers()[number].state.show()
        self._gate.name_new_tensors()
