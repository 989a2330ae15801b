"""The gate decides whether a call runs in lockstep or solo, wherever the user's code may differ between ranks.

It is in one of three states:

- *Open*: before a rank uses a sharded tensor or joins a collective, it answers a roll call.
- *Lockstep*: the ranks are known to make the same calls, as in a training step. They compute on their shards.
- *Solo*: for one call, this rank fetches full tensors from the others, which wait in the roll call.

One decision covers an entire call of a module, so a forward pass costs one roll call. Each replica decides for itself.
If they shard the weights, all must still join each all-gather. They do so until their next roll call, and prefetch
the weights that the same call used the last time.
"""

import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import takewhile
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from lightning_mp._compat.dispatch import unobserved
from lightning_mp._compat.dynamo import ignoring_compile
from lightning_mp.comm import call_sites
from lightning_mp.comm.group import Group
from lightning_mp.comm.mesh import Mesh
from lightning_mp.params.weight_store import store_of
from lightning_mp.run.solo import answers, calls, roll_call
from lightning_mp.run.solo.names import Names
from lightning_mp.run.solo.reader import Reader
from lightning_mp.run.solo.requests import Requests
from lightning_mp.run.solo.roll_call import Answer, Answers, going_in_any_order, going_in_lockstep, going_solo
from lightning_mp.tensor.calls import uses_values
from lightning_mp.tensor.context import context_of
from lightning_mp.tensor.dispatch import redispatch
from lightning_mp.tensor.fallback import name_of
from lightning_mp.tensor.fingerprints import sharded_in
from lightning_mp.tensor.mode import Level, Turn, Undecided
from lightning_mp.tensor.parameters import assign_data
from lightning_mp.tensor.sharded import Proxy, ShardedTensor

CALLS_USER_CODE = True  # See `tensor/compiled/recording.py`.
_WAITING = (
    "None of these can go on without the others. One rank may read, copy, run or save the model alone. But all must "
    "make the same collective calls (`sync_dist=True`, `barrier`, `trainer.save_checkpoint`), take the same steps, and "
    "join the backward pass of a forward pass that they made together."
)


class GateOwner(Protocol):
    """What the gate needs to know of the run that it belongs to."""

    module: nn.Module

    def optimizers(self) -> Sequence[Any]: ...

    def owned(self) -> Iterable[tuple[str, Tensor]]:
        """Lists the weights and the optimizers' state, each under a path that is the same on all ranks."""

    def random_digest(self) -> int: ...

    def realigned(self, random_states_differ: bool) -> AbstractContextManager:
        """Gives the ranks of the replica equal buffers, modes and random states, for a module that they all run."""


class Gate(Undecided):
    """Creating a gate is collective, and it starts in lockstep.

    `group` is the replica, or all ranks if the replicas shard weights or optimizer state.
    """

    def __init__(self, mesh: Mesh, group: Group, owner: GateOwner) -> None:
        self.mesh, self._group, self.owner, self._context = mesh, group, owner, context_of(mesh.model)
        self.names = Names(self._context, owner.owned, mesh.model, self.members)
        self.reader = Reader(self)
        self._requests = Requests(self, group)
        self.has_run_solo = False  # a rank of this replica ran a module solo, so buffers and modes may differ
        self.solo_calls = 0  # how many modules this rank has called solo
        self.was_open = False  # whether it has been open since the engine last cleared this flag
        self.gradients_may_differ = False
        self.trusts_order = False  # lets ranks at the same call site read the weights in different orders
        self._is_in_any_order = False  # whether the ranks make the current call on different tensors
        self._ahead: set[int] = set()  # the ranks that have run a module solo since the replica's last barrier
        self._module_call: answers.ModuleCall | None = None
        self._callers = set(call_sites.stack())  # these frames, such as the launcher's, may differ between ranks
        self._token = group.broadcast_object(secrets.token_hex(4), 0, "the start of a run")
        self._roll_calls = self._openings = 0
        self._is_ended = self.is_in_replica = False
        self.names.start_over()

    # The states

    @property
    def in_lockstep(self) -> bool:
        return self._is_ended or self._context.ranks_mode not in (self, self.reader)

    @property
    def all_in_lockstep(self) -> bool:
        return self.in_lockstep and not self.is_in_replica

    @property
    def in_module_call(self) -> bool:  # type: ignore[override]
        return self._module_call is not None

    def open(self) -> None:
        """Leaves lockstep, and names the tensors that the ranks have made in it."""
        self.name_new_tensors(self.is_in_replica)
        self._set(is_open=True)
        self.was_open = True

    def name_new_tensors(self, in_replica: bool = False) -> None:
        self._openings += 1
        with unobserved():
            self.names.name_new_tensors(f"{self._token}.{self._roll_calls}.{self._openings}", in_replica)

    def close(self, in_replica: bool = False) -> None:
        self._set(in_replica=in_replica)
        self._context.made = 0

    def end(self) -> None:
        self.close()
        self.names.start_over()
        self.reader.release()
        self._callers, self._is_ended = set(), True
        # Break the reference cycles, so that the context and its patches end at once.
        del self.reader, self.names, self._requests, self.owner

    def _set(self, is_open: bool = False, is_solo: bool = False, in_replica: bool = False) -> None:
        """Sets the state. `in_replica` means that only this tensor-parallel group is in lockstep."""
        store = store_of(self._context)
        self.is_in_replica = in_replica and store.spans_replicas
        store.reach_others_by(self if in_replica else None)
        self._context.set_mode(Level.RANKS, self if is_open else self.reader if is_solo else None)

    @contextmanager
    def _in_state(self, is_solo: bool = False) -> Iterator[None]:
        before = self._context.undecided is self, self._context.ranks_mode is self.reader, self.is_in_replica
        self._set(is_solo=is_solo)
        try:
            yield
        finally:
            self._set(*before)

    def solo(self) -> AbstractContextManager:
        """Runs the body solo, without a roll call."""
        return self._in_state(is_solo=True)

    def lockstep(self, tag: str, group: Group | None = None) -> AbstractContextManager:
        """Collective over `group`, by default all ranks. Runs the body in lockstep."""
        return nullcontext() if self.in_lockstep else self._closed(tag, group or self._group)

    @contextmanager
    def _closed(self, tag: str, group: Group) -> Iterator[None]:
        self.wait(tag, self.members(group))
        self.close(in_replica=group is not self._group)
        try:
            yield
        finally:
            self.open()

    def in_replica(self, tag: str) -> AbstractContextManager:
        return self.lockstep(tag, self.mesh.model)

    @contextmanager
    def outside_lockstep(self, tag: str, ends_with_barrier: bool = False) -> Iterator[None]:
        """Collective. Opens the gate for the user's code inside `lockstep`, and ends with a barrier.

        `ends_with_barrier` says that the body itself ends with a barrier within the replica.
        """
        if not self.in_lockstep or self._is_cut_off():
            yield
            return
        with store_of(self._context).outside_step(f"the start of {tag}"):
            self.open()
            try:
                yield
                if not ends_with_barrier or self._group is not self.mesh.model:
                    self.wait_for_all(f"the end of {tag}")
            finally:
                self.close()

    # Calls

    def intercepts(self, func: Callable, args: tuple, tensors: list[Tensor]) -> bool:
        return uses_values(func, args)

    def run_call(
        self, func: Callable, args: tuple, kwargs: dict, tensors: list[Tensor], proceed: Callable[[], Any]
    ) -> Any:
        turn = calls.turn_of(func, args, kwargs)
        per_replica = turn <= Turn.GRADIENT and calls.is_per_replica(func, args, kwargs)
        return self.decide(partial(redispatch, func, args, kwargs), name_of(func), (args, kwargs), turn, per_replica)

    def try_assign(self, tensor: Tensor, field: str, value: Any) -> bool:
        is_sharded = isinstance(tensor, Proxy)
        turn = Turn.GRADIENT if field == "grad" else Turn.EDIT_OF_WEIGHTS if is_sharded else Turn.EDIT
        assign = partial(setattr, tensor, "grad", value) if field == "grad" else partial(assign_data, tensor, value)
        self.decide(assign, f"setting .{field}", (tensor, value) if is_sharded else value, turn)
        return True

    def list_state(self, optimizer: Any) -> bool:
        number = next((number for number, each in enumerate(self.owner.optimizers()) if each is optimizer), None)
        if number is not None:
            self._ask(Requests.list_state, number)
        return number is not None

    def decide(
        self, function: Callable[[], Any], name: str, operands: Any, turn: Turn = Turn.READ, per_replica: bool = False
    ) -> Any:
        """Returns `function()`, run in the state that a roll call decides on. `operands` are its arguments.

        With `per_replica`, each replica decides for itself, even if an operand is sharded over the replicas.
        """
        call = self._module_call
        if self._is_cut_off():
            with self._in_state():
                return function()
        if call is not None:
            group, in_lockstep = self.mesh.model, self._decide_for_module(call, operands)
        else:
            if turn >= Turn.EDIT:
                self.reader.mirror_copies()
            group = self.mesh.model if per_replica else self._widest_group(operands)
            in_lockstep = self._decide(name, operands, turn, group, per_replica)
        if in_lockstep:
            self.close(in_replica=call is not None or group is not self._group)
        else:
            self._set(is_solo=True)
        if call is not None:
            call.is_decided = True
            return function()
        try:
            return function()
        finally:
            self._leave()

    def call_module(self, call: Callable, module: nn.Module, args: tuple, kwargs: dict) -> Any:
        """Calls a module, which is decided on at its first use of a sharded tensor.

        The root module is not decided on as a unit, since its code may depend on the rank.
        """
        if self._module_call is not None or module is self.owner.module:
            return call(module, *args, **kwargs)
        self._module_call = current = answers.ModuleCall(module, (args, kwargs))
        try:
            result = call(module, *args, **kwargs)
            if current.is_decided and self.in_lockstep and self._context.check is not None:
                self._context.check.compare_now(f"the end of {type(module).__name__}")
            return result
        finally:
            self._module_call = None
            current.ending.close()
            if current.is_decided:
                self._leave()

    def gradient(self, tensor: ShardedTensor) -> Tensor:
        return self.reader.gradient(tensor)

    def _leave(self) -> None:
        in_any_order, self._is_in_any_order = self._is_in_any_order, False
        if self.in_lockstep and not in_any_order:  # otherwise the ranks' new tensors do not correspond
            self.open()
        else:
            self._set(is_open=True)

    def _decide(self, name: str, operands: Any, turn: Turn, group: Group, prefetches: bool) -> bool:
        # If each rank has its own samples, the values of ordinary operands are expected to differ.
        with_values = not self._context.splits_samples or group is not self.mesh.model
        must_go_solo = turn == Turn.GRADIENT and self.reader.is_in_own_graph(operands)
        prefetch = self._prefetch_key(name, operands) if prefetches else None
        start = Answer(turn, self.members(group), name, self._place(), must_go_solo=must_go_solo, prefetch=prefetch)
        return self._roll_call(partial(answers.for_call, start, operands, with_values, self.trusts_order), name)[0]

    def _decide_for_module(self, call: answers.ModuleCall, operands: Any) -> bool:
        replica, name = self.members(self.mesh.model), type(call.module).__name__
        start = Answer(Turn.READ, replica, name, self._place(), prefetch=self._prefetch_key(name, operands))
        with_values = not self._context.splits_samples

        def answer() -> Answer:
            have_own_caches = with_values and len(self._ahead.intersection(replica)) > 1
            found = answers.for_module(start, call, operands, with_values)
            return found._replace(must_go_solo=have_own_caches, value=self.owner.random_digest())

        in_lockstep, by_rank = self._roll_call(answer, name)
        if in_lockstep:
            with self._in_state():
                call.ending.enter_context(self.owner.realigned(len({by_rank[rank].value for rank in replica}) > 1))
        else:  # compiling solo would bring this rank to torch's recompile limit before the others
            call.ending.enter_context(ignoring_compile())
        return in_lockstep

    def _prefetch_key(self, name: str, operands: Any) -> str | None:
        """Returns a key for prefetching weights.

        Calls with the same name and first tensors likely gather the same weights.
        """
        gathers = store_of(self._context).spans_replicas
        return " ".join([name, *(t.label for t in sharded_in(operands))]) if gathers else None

    def _place(self) -> int:
        """Returns a checksum of the user's call stack.

        It is the last resort for telling a guarded call from the same call in common code, which follows it. The
        operands decide whether lockstep is right. Ranks whose call sites differ go solo, which is right too.
        """
        frames = takewhile(lambda frame: frame not in self._callers, call_sites.stack())
        return hash(tuple(frame.f_lineno for frame in frames if call_sites.is_users(frame)))

    def _widest_group(self, operands: Any) -> Group:
        if self._group is self.mesh.model:
            return self._group
        groups = {tensor.sharding.group for tensor in sharded_in(operands)}
        return self.mesh.model if groups <= {self.mesh.model} else self._group

    # Waiting, and serving requests meanwhile

    def wait(self, tag: str, among: Sequence[int], value: Any = None) -> list[Any]:
        """Waits until the ranks `among` all wait for `tag`.

        Returns their values, or only this replica's if all replicas agree.
        """
        if self._is_cut_off():
            return [value] * len(among)
        self.reader.check_memory()
        self.reader.mirror_copies()
        by_rank = self._roll_call(lambda: Answer(Turn.WAIT, among, tag, value=value), tag)[1]
        return [answer.value for rank, answer in by_rank.items() if rank in among]

    def wait_for_all(self, tag: str, value: Any = None) -> list[Any]:
        return self.wait(tag, self.members(self._group), value)

    def wait_for_ranks(self, tag: str, ranks: Sequence[int]) -> None:
        """Waits for the given global ranks, as far as they take part in this gate."""
        first = self.mesh.world.rank - self._group.rank
        among = sorted(rank - first for rank in ranks if 0 <= rank - first < self._group.size)
        if len(among) > 1:
            # `members` gives the mesh's groups as ranges too.
            evenly = range(among[0], among[-1] + 1, among[1] - among[0])
            self.wait(tag, evenly if list(evenly) == among else tuple(among))

    def gather_in_replica(self, value: Any, tag: str) -> list[Any]:
        """Works as `gather_objects`, but the values travel with the roll call."""
        if self.in_lockstep or self._is_cut_off():
            return self.mesh.model.gather_objects(value, tag)
        return self.wait(tag, self.members(self.mesh.model), value)

    def _ask(self, request: Callable, *args: Any) -> Any:
        """Has all ranks call a method of `Requests`, and returns this rank's result."""
        everyone, name = self.members(self._group), request.__name__
        return self._roll_call(lambda: Answer(Turn.REQUEST, everyone, (name, *args)), f"a request to {name}")[0]

    def fetch(self, name: str, order: tuple[int, ...] | None) -> Tensor | None:
        """Returns the full tensor with this name, or None if a rank lacks its shard."""
        return self._ask(Requests.send, name, self._group.rank, order)

    def mirror(self, name: str, strides: tuple[int, ...]) -> None:
        """Turns this rank's copy of a tensor into a mirror, which all ranks that hold a shard keep up to date."""
        self._ask(Requests.mirror, name, self._group.rank, strides)

    def gather_weight(self, gather: Callable[[], Tensor]) -> Tensor:
        """Runs a weight's all-gather that the other replicas join without being asked in a roll call."""
        with self._in_state(), unobserved():
            return gather()

    def gather_from_replicas(self, name: str, dtype: torch.dtype | None) -> Tensor | None:
        """All-gathers a tensor over the replicas, by a request. Returns None if a rank lacks its shard."""
        return self._ask(Requests.gather, name, dtype)

    def before_collective(self, group: Group, tag: str) -> None:
        if len(among := self.members(group)) > 1:
            self.wait(tag, among)

    def _roll_call(self, answer: Callable[[], Answer], doing: str) -> tuple[Any, Answers]:
        """Answers roll calls and serves requests until this rank can go on.

        Returns whether it goes on in lockstep, or the result of its own request, together with the last answers.
        """
        group, replica, mine = self._group, self.members(self.mesh.model), None
        store = store_of(self._context)
        if self.is_in_replica:  # otherwise the tensors made so far would have no names
            self.name_new_tensors(in_replica=True)
        with self._in_state(), unobserved():
            while True:
                store.stop_prefetching()
                mine = mine or answer()
                by_rank, names_were_withdrawn = self._exchange(mine)
                if store.spans_replicas:  # outside a step, a backward pass is not averaged across replicas
                    self.gradients_may_differ |= any(each.turn == Turn.GRADIENT for each in by_rank.values())
                if names_were_withdrawn:
                    mine = None
                elif requests := dict.fromkeys(each.what for each in by_rank.values() if each.turn == Turn.REQUEST):
                    results = {request: getattr(self._requests, request[0])(*request[1:]) for request in requests}
                    if mine.turn == Turn.REQUEST:
                        return results[mine.what], by_rank
                elif in_lockstep := going_in_lockstep(by_rank):
                    if keys := {by_rank[rank].prefetch for rank in in_lockstep} - {None}:
                        store.start_prefetching(min(map(str, keys)))
                    if group.rank in in_lockstep:
                        self._rejoin(mine, replica)
                        return True, by_rank
                elif in_lockstep := going_in_any_order(by_rank):
                    if group.rank in in_lockstep:
                        self._rejoin(mine, replica)
                        self._is_in_any_order = True
                        return True, by_rank
                elif solo_ranks := going_solo(by_rank):
                    self._part([rank for rank in solo_ranks if rank in replica], by_rank)
                    if group.rank in solo_ranks:
                        return False, by_rank
                    mine = None if self._ahead else mine
                else:
                    self._reject(doing)

    def _exchange(self, mine: Answer) -> tuple[Answers, bool]:
        """Runs one round of a roll call. Returns the relevant answers, and whether any names had to be withdrawn."""
        mine, model = mine._replace(names=self.names.news()), self.mesh.model
        by_rank = told = roll_call.gather(mine, model, self._group.rank - model.rank)
        is_summary = False
        if self._group is not model:
            shared = self.names.between_replicas([each.names for each in told.values()])
            summary = roll_call.summarise(told, shared, self._group)
            is_summary, by_rank = summary is not None, summary or roll_call.gather(mine, self._group)
            told = told if is_summary else by_rank
        self._roll_calls, self._openings = self._roll_calls + 1, 0
        return by_rank, self.names.hear({rank: each.names for rank, each in told.items()}, is_summary)

    def _rejoin(self, answer: Answer, replica: Sequence[int]) -> None:
        self.reader.release(is_checked=answer.turn == Turn.WAIT)
        if answer.turn == Turn.WAIT and all(rank in answer.among for rank in replica):
            self._ahead.clear()

    def _part(self, ranks: list[int], by_rank: Answers) -> None:
        for rank in ranks:
            self.gradients_may_differ |= by_rank[rank].turn == Turn.GRADIENT
            if by_rank[rank].value is not None:  # that rank is about to run a module
                self._ahead.add(rank)
                self.has_run_solo = True
                self.solo_calls += rank == self._group.rank

    def _reject(self, doing: str) -> None:
        texts = self._group.distinct(f"'{doing}'{call_sites.aside(call_sites.users_call_site())}", "a disagreement")
        first = self.mesh.world.rank - self._group.rank
        listed = ", ".join(f"rank {first + rank} is at {text}" for rank, text in texts.items())
        self.mesh.health.fail(f"The ranks are out of step: {listed}. {_WAITING}", has_call_site=True)

    def _is_cut_off(self) -> bool:
        """Returns True if the other ranks cannot be reached: after a failure, or in the fork of a dry run."""
        return self._group.health.broken or self.mesh.is_fake

    def members(self, group: Group) -> range:
        """Returns the group's ranks that take part in the roll call, numbered as they are there."""
        own, width = self._group, self.mesh.model.size
        if group is own or group is self.mesh.world:
            return range(own.size)
        if group is self.mesh.model:
            return range(own.rank - group.rank, own.rank - group.rank + width)
        return range(own.rank % width, own.size, width)
