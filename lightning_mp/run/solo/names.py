"""Gives sharded tensors names by which a solo rank can ask the others for their shards.

A weight or an optimizer's state is named after its path in the module. Any other tensor is named by the order in which
the ranks made it in lockstep. Each rank keeps its shard of such a tensor for as long as any rank still holds the
tensor, which is a distributed reference count. Its updates travel with the roll calls, as `News`.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor

from lightning_mp._compat.tensors import has_storage
from lightning_mp.comm.group import Group
from lightning_mp.params.weight_store import store_of
from lightning_mp.tensor import mirrors
from lightning_mp.tensor.context import Context
from lightning_mp.tensor.records import RECORDS, Record, key_of, record_of, records_in
from lightning_mp.tensor.sharded import ShardedParameter, ShardedTensor, base_of, is_gradient

Owned = Callable[[], Iterable[tuple[str, Tensor]]]  # lists the weights and optimizer state with their paths


class News(NamedTuple):
    """What a rank tells the others about its tensors at a roll call."""

    made: int  # a checksum of how many tensors it has made
    gradients: list[tuple[str, str]]  # the gradients that it holds: each one's name, and its weight's name
    dropped: list[str]
    unknown: list[str]  # names that another rank has dropped, and that this rank never knew


class Names:
    """This rank's table of names. `members` returns a group's ranks, numbered as in the roll call."""

    def __init__(self, context: Context, owned: Owned, model: Group, members: Callable[[Group], Sequence[int]]) -> None:
        self._context, self._owned, self._model, self._members = context, owned, model, members
        self._by_name: weakref.WeakValueDictionary[str, Record] = weakref.WeakValueDictionary()
        self._kept: dict[str, tuple[Record, Tensor | None]] = {}
        self._idle: set[str] = set()  # names of kept shards that may have lost their last holder
        self._gradients: list[tuple[str, str]] = []
        self._unknown: list[str] = []
        self._stamp, self._common_stamp, self._made = "", "", 0  # the latest stamps of this replica and of all ranks
        self._unconfirmed: list[Record] = []  # the records that were named by order since the last roll call

    def find(self, name: str) -> Record | None:
        return self._by_name.get(name)

    def is_owned(self, tensor: Any) -> bool:
        """Returns whether the tensor shares memory with a weight, a gradient or optimizer state.

        This scans all of them.
        """
        records = records_in(base_of(tensor))
        return is_gradient(tensor) or any(records_in(base_of(each)) is records for _, each in self._owned_shards())

    def name_new_tensors(self, stamp: str, in_replica: bool) -> None:
        """Names the tensors that were made in lockstep. `stamp` is equal on all ranks, and is never used again."""
        context, self._stamp = self._context, stamp
        self._common_stamp = self._common_stamp if in_replica else stamp
        made, context.made = context.made, 0
        self._made = hash((self._made, made))
        paths: dict[tuple, tuple[str, ShardedTensor]] | None = None
        for tensor in self._note_new_tensors():
            base = base_of(tensor)
            root = base.as_lineage().root
            if record_of(base) is None and not root.is_gradient and has_storage(base.local):
                if paths is None:
                    paths = {(id(records_in(each)), key_of(each)): (path, each) for path, each in self._owned_shards()}
                if found := paths.get((id(records_in(base)), key_of(base))):
                    # ZeRO-1 makes new views of its state after each update, so those are named without a stamp.
                    is_zero1_state = root.sharding.group is not self._model and not store_of(context).spans_replicas
                    path = found[0] if is_zero1_state else f"{found[0]} {self._stamp_for(base)}"
                    self._add(path, found[1], is_owned=True)
                elif (name := f"{stamp}.{root.number}") not in self._by_name:
                    self._unconfirmed.append(self._add(name, base))
            self._note(tensor)

    def note_gradient(self, weight: ShardedTensor, gradient: ShardedTensor) -> None:
        """Names a gradient that perhaps only this rank has read. The others learn the name at the next roll call."""
        if (of_weight := record_of(weight)) is not None:
            name = f"the gradient of {of_weight.name} {self._stamp_for(weight)}"
            record = record_of(gradient) or self._add(name, gradient)
            self._gradients.append((record.name, of_weight.name))

    def _stamp_for(self, tensor: ShardedTensor) -> str:
        return self._stamp if tensor.sharding.group is self._model else self._common_stamp

    def forget_holder(self, tensor: Any) -> None:
        """Stops counting a tensor as a holder, since it is about to become an ordinary tensor."""
        if (record := record_of(tensor)) is not None:
            record.holders.pop(id(tensor), None)
            self._idle.add(record.name)

    def start_over(self) -> None:
        """Releases all kept shards. The remaining tensors will be noted again, under their present names."""
        for record, _ in self._kept.values():
            record.holders.clear()
            record.dropped_by.clear()
        self._kept.clear()
        for tensor in self._context.live:
            tensor.is_noted = False

    @contextmanager
    def resharding(self) -> Iterator[None]:
        """Releases the kept shards while the body runs, so that the old shards of resharded tensors are freed."""
        held = [record for record, _ in self._kept.values() if record.holders]
        for record in held:
            self._kept[record.name] = record, None
            self._idle.add(record.name)
            record.holders.clear()
        yield
        for record in held:
            self._kept[record.name] = record, record.find()
        for tensor in self._context.live:
            if tensor.is_noted:
                self._note(tensor)

    def news(self) -> tuple:
        self._note_new_tensors()
        idle = [self._idle.pop() for _ in range(len(self._idle))]
        dropped = sorted(name for name in idle if name in self._kept and not self._kept[name][0].holders)
        news = News(self._made, self._gradients, dropped, self._unknown)
        self._made, self._gradients, self._unknown = 0, [], []
        return tuple(news)

    def between_replicas(self, in_replica: Sequence[tuple]) -> tuple:
        """Returns the part of this rank's news that concerns other replicas.

        `in_replica` is the news of its replica's ranks.
        """
        told = [News(*each) for each in in_replica]
        mine = told[self._model.rank]
        made = mine.made if any(map(self._spans_replicas, self._unconfirmed)) else None
        dropped = [name for name in mine.dropped if self._spans_replicas(self._kept[name][0])]
        return made, len({news.made for news in told}) > 1, mine.gradients, dropped, mine.unknown

    def _spans_replicas(self, record: Record) -> bool:
        return record.sharding.group is not self._model

    def hear(self, by_rank: Mapping[int, tuple], is_summary: bool) -> bool:
        """Applies the ranks' news. Returns whether names had to be withdrawn in any replica.

        A summary has only this replica's news, since `between_replicas` was equal on all ranks.
        """
        told, replica = {rank: News(*each) for rank, each in by_rank.items()}, self._members(self._model)

        def speakers(rank: int, record: Record) -> Iterable[int]:
            return self._members(record.sharding.group) if is_summary and self._spans_replicas(record) else [rank]

        for rank, news in told.items():
            for name, of_weight in news.gradients:
                if (record := self._keep_gradient(name, of_weight, rank)) is not None:
                    record.dropped_by.difference_update(speakers(rank, record))
        gone = set[Record]()
        for rank, news in told.items():
            self._unknown += [name for name in news.dropped if name not in self._kept]
            for record in [self._kept[name][0] for name in (*news.dropped, *news.unknown) if name in self._kept]:
                record.dropped_by.update(speakers(rank, record))
                gone.add(record)
        for record in gone:
            if record.dropped_by.issuperset(self._members(record.sharding.group)):
                self._withdraw(record)
        unconfirmed, self._unconfirmed = self._unconfirmed, []
        if len({told[rank].made for rank in replica}) > 1:  # equal serial numbers may then mean different tensors
            for record in unconfirmed:
                self._withdraw(record)
        replicas_differ = store_of(self._context).spans_replicas and len({news.made for news in told.values()}) > 1
        for record in filter(self._spans_replicas, unconfirmed if replicas_differ else ()):
            self._withdraw(record)
        return replicas_differ or any(each.made != told[r - r % len(replica)].made for r, each in told.items())

    def _keep_gradient(self, name: str, of_weight: str, holder: int) -> Record | None:
        """Keeps this rank's shard of a gradient that `holder` has read.

        Returns its record, or None if there is no such shard.
        """
        weight = self._by_name[of_weight].leaf() if of_weight in self._by_name else None
        if weight is not None and holder not in self._members(weight.sharding.group):
            return None
        if name not in self._kept and weight is not None and weight.local.grad is not None:
            self._add(name, weight.wrapped_gradient())
        return self._kept[name][0] if name in self._kept else None

    def _owned_shards(self) -> Iterable[tuple[str, ShardedTensor]]:
        return ((path, each) for path, each in self._owned() if isinstance(each, ShardedTensor))

    def _add(self, name: str, tensor: ShardedTensor, is_owned: bool = False) -> Record:
        root = tensor.as_lineage().root
        local = tensor.local.detach().as_strided(root.shape, root.strides, root.offset)
        record = records_in(tensor)[key_of(tensor)] = Record(
            name, tensor.label, mirrors.Alias(local), root.sharding, is_owned
        )
        if tensor.is_leaf and not (tensor.lineage and tensor.lineage.calls):
            record.leaf = weakref.ref(tensor)
        self._register(record)
        return record

    def _register(self, record: Record) -> None:
        self._by_name[record.name] = record
        if not record.is_owned and record.name not in self._kept and (local := record.find()) is not None:
            self._kept[record.name] = record, local
            self._idle.add(record.name)

    def _withdraw(self, record: Record) -> None:
        self._by_name.pop(record.name, None)
        if (local := self._kept.pop(record.name, (record, None))[1]) is not None:
            records = vars(local.untyped_storage())[RECORDS]
            for key in [key for key, each in records.items() if each is record]:
                del records[key]

    def _note_new_tensors(self) -> list[Any]:
        found = []
        for tensor in reversed(self._context.live):
            if tensor.is_noted:
                break
            tensor.is_noted = True
            found.append(tensor)
            self._note(tensor)
        return found[::-1]

    def _note(self, tensor: Any) -> None:
        """Counts the tensor as a holder of its record."""
        record = record_of(tensor)
        if record is None:
            return
        self._register(record)
        if isinstance(tensor, ShardedParameter) and not isinstance(record.leaf(), ShardedParameter):
            record.leaf = weakref.ref(tensor)  # its `.data` was set to a tensor that already had a name
        if not record.is_owned:
            key, holders, idle, name = id(tensor), record.holders, self._idle, record.name

            def gone(_: object) -> None:
                holders.pop(key, None)
                idle.add(name)

            holders[key] = weakref.ref(tensor, gone)
