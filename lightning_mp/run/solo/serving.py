"""Owns a run's gate, and brings the ranks back into the same state after one of them has run solo."""

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from torch import Tensor, nn

from lightning_mp._compat.dispatch import tree_leaves
from lightning_mp._compat.patches import Patches
from lightning_mp.comm import call_sites
from lightning_mp.comm.mesh import Mesh
from lightning_mp.params.optimizer.order import parameters_of
from lightning_mp.params.optimizer.zero1 import Zero1State
from lightning_mp.params.placement import is_data_sharded
from lightning_mp.params.reshard import reshard
from lightning_mp.params.weight_store import store_of
from lightning_mp.run.module_state import Look, ModuleState
from lightning_mp.run.random_state import RandomState
from lightning_mp.run.solo.gate import Gate
from lightning_mp.run.solo.patches import lead_to_gate
from lightning_mp.run.solo.reader import NotKept
from lightning_mp.tensor.consistency import ConsistencyCheck
from lightning_mp.tensor.context import context_of
from lightning_mp.tensor.fingerprints import are_alike
from lightning_mp.tensor.sharded import ShardedTensor

CALLS_USER_CODE = True  # See `tensor/compiled/recording.py`.


class Serving:
    """Creating it is collective, and so are its methods. It opens a gate, which ends with `patches`.

    `spans_replicas` says that the replicas shard weights or optimizer state, so that a solo rank needs them all.
    """

    def __init__(
        self,
        patches: Patches,
        module: nn.Module,
        mesh: Mesh,
        optimizers: Callable[[], Sequence[Any]],
        spans_replicas: bool,
        random_state: RandomState | None = None,
    ) -> None:
        self.module, self._mesh, self._optimizers, self._random = module, mesh, optimizers, random_state
        self.drew_differently = False  # the ranks have drawn different random numbers in the current hook
        self._context = context_of(mesh.model)
        store_of(self._context).enter_run(patches)
        outer = self._context.undecided  # the gate of an outer run, if this one runs in its hook
        if isinstance(outer, Gate):
            patches.enter(outer.lockstep("the start of a run"))
        self.gate = gate = Gate(mesh, mesh.world if spans_replicas else mesh.model, self)
        self._state = ModuleState(module, mesh.model)
        if mesh.model.size > 1 and not self._context.splits_samples and not mesh.is_fake:
            patches.set(self._context, "check", ConsistencyCheck(mesh.model))
        lead_to_gate(patches, gate, self.check_gradients)
        patches.on_undo(gate.end)
        gate.open()

    def optimizers(self) -> Sequence[Any]:
        return self._optimizers()

    def owned(self) -> Iterator[tuple[str, Tensor]]:
        yield from self.module.named_parameters()
        for number, optimizer in enumerate(self._optimizers()):
            states = getattr(optimizer, "state", {})
            for view, state in enumerate(states.views() if isinstance(states, Zero1State) else [states]):
                for place, parameter in enumerate(parameters_of(optimizer)):
                    tensors = [each for each in tree_leaves(state.get(parameter)) if isinstance(each, Tensor)]
                    yield from ((f"state {number}.{view}.{place}.{i}", each) for i, each in enumerate(tensors))

    def random_digest(self) -> int:
        return 0 if self._random is None else self._random.digest()

    @contextmanager
    def realigned(self, random_states_differ: bool) -> Iterator[None]:
        """A module that runs in lockstep draws the first rank's numbers.

        If it draws none, each rank keeps its own state.
        """
        if self.gate.has_run_solo:
            self.share_module_state()
        if self._random is None or not random_states_differ:
            yield
            return
        own = self._random.dump()
        self._random.share(self._mesh.model, "calling a module")
        shared = self._random.digest()
        yield
        if self._random.digest() == shared:
            self._random.restore(io.BytesIO(own))
        else:
            self.drew_differently = True

    def look_at_module(self) -> Look | None:
        """Summarises the module's state on this rank.

        Returns None if no user code can have changed it since the last step.
        """
        was_open, self.gate.was_open = self.gate.was_open, not self.gate.in_lockstep
        return self._state.look() if was_open and not self._context.splits_samples else None

    def share_module_state(self, looks: Sequence[Look | None] = (None,)) -> None:
        """Broadcasts buffers and modes, unless each rank has its own samples, and so its own state as under DDP."""
        self.gate.has_run_solo = False
        if not self._context.splits_samples:
            self._state.share(looks)

    def check_gradients(self) -> None:
        """Raises if solo code has left the ranks with different gradients.

        Call it before they are accumulated or used.
        """
        if not self.gate.gradients_may_differ:
            return
        differing, place = self._differing_gradients()
        self.gate.gradients_may_differ = self.gate.is_in_replica  # a single replica's backward pass is not averaged
        if differing:
            self._mesh.health.fail(
                f"The ranks that share {differing[0]} have different gradients of it, since some of them ran a "
                f"backward pass or cleared gradients alone{call_sites.aside(place)}. Use `torch.autograd.grad` there, "
                "or do it where Lightning clears the gradients afterwards, as at the end of a batch or an epoch.",
                has_call_site=True,
            )

    @contextmanager
    def resharding(self) -> Iterator[None]:
        with self.gate.lockstep("resharding"), self.gate.names.resharding():
            self.drop_differing_gradients()
            yield

    def drop_differing_gradients(self) -> None:
        """Clears the sharded gradients that differ between ranks, before resharding. A rank keeps its full ones."""
        if self.gate.gradients_may_differ:
            for name in self._differing_gradients()[0]:
                if isinstance(parameter := self.module.get_parameter(name), ShardedTensor):
                    parameter.local.grad = parameter.sparse_grad = None

    def _differing_gradients(self) -> tuple[list[str], str | None]:
        reader = self.gate.reader
        mine = (
            reader.describe_gradients(self.module, with_values=not self._context.splits_samples),
            reader.gradient_call_site,
        )
        by_rank, their_call_sites = zip(*self._mesh.model.gather_objects(mine, "comparing the gradients"))
        first = by_rank[0].items()
        names = [name for name, found in first if not all(are_alike(found, each.get(name, found)) for each in by_rank)]
        if store_of(self._context).spans_replicas and not self.gate.is_in_replica:
            divided = {name: mine[0][name] for name, p in self.module.named_parameters() if is_data_sharded(p)}
            told = self._mesh.world.distinct((divided, reader.gradient_call_site), "comparing the gradients").values()
            names += [name for name in divided if any(each.get(name) != divided[name] for each, _ in told)]
            their_call_sites += tuple(place for _, place in told)
        return names, next(filter(None, their_call_sites), None)

    def unshard_leftovers(self, leftovers: list[Tensor]) -> None:
        """Unshards the tensors that only this rank still holds, at the end of a run."""
        with self.gate.outside_lockstep("a run"), self.gate.solo():
            for tensor in leftovers:
                with suppress(NotKept):
                    reshard(tensor, None)
