"""Lets one rank use a sharded module alone, and keeps the ranks alike afterwards."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

from torch import Tensor, nn

from lightning_mp._compat.dispatch import tree_leaves
from lightning_mp._compat.patches import Patches
from lightning_mp.comm import places
from lightning_mp.comm.mesh import Mesh
from lightning_mp.params.fsdp.shards import fsdp_of, is_fsdp
from lightning_mp.params.optimizer.order import parameters_of
from lightning_mp.params.optimizer.zero1 import Zero1State
from lightning_mp.params.reshard import reshard
from lightning_mp.run.module_state import Look, ModuleState
from lightning_mp.run.solo.gate import Gate
from lightning_mp.run.solo.patches import lead_to_gate
from lightning_mp.run.solo.reader import NotKept
from lightning_mp.tensor.consistency import ConsistencyCheck
from lightning_mp.tensor.context import context_of
from lightning_mp.tensor.fingerprints import are_alike
from lightning_mp.tensor.sharded import ShardedTensor


class Serving:
    """Collective, and so are its methods. It opens a gate, which `patches` end.

    `divides` says that the replicas divide weights or the optimizer's state.
    """

    def __init__(
        self, patches: Patches, module: nn.Module, mesh: Mesh, optimizers: Callable[[], Sequence[Any]], divides: bool
    ) -> None:
        self._module, self._mesh, self._optimizers = module, mesh, optimizers
        self._context = context_of(mesh.model)
        if fsdp_of(self._context) is not None:
            patches.set(fsdp_of(self._context), "is_run", True)
        outer = self._context.undecided  # of the run in whose hook this one is
        if isinstance(outer, Gate):
            patches.enter(outer.together("the start of a run"))
        self.gate = gate = Gate(mesh, mesh.world if divides else mesh.model, module, self._owned, optimizers)
        gate.realign = self.realigned
        self._state = ModuleState(module, mesh.model)
        if mesh.model.size > 1 and not self._context.splits_samples and not mesh.is_fake:
            patches.set(self._context, "check", ConsistencyCheck(mesh.model))
        lead_to_gate(patches, gate, self.check_gradients)
        patches.on_undo(gate.end)
        gate.open()

    def _owned(self) -> Iterator[tuple[str, Tensor]]:
        yield from self._module.named_parameters()
        for number, optimizer in enumerate(self._optimizers()):
            states = getattr(optimizer, "state", {})
            for view, state in enumerate(states.views() if isinstance(states, Zero1State) else [states]):
                for place, parameter in enumerate(parameters_of(optimizer)):
                    tensors = [each for each in tree_leaves(state.get(parameter)) if isinstance(each, Tensor)]
                    yield from ((f"state {number}.{view}.{place}.{i}", each) for i, each in enumerate(tensors))

    def realigned(self, _: bool = False) -> AbstractContextManager:
        """Before a module runs on all ranks."""
        if self.gate.has_run_alone:
            self.share_module_state()
        return nullcontext()

    def look_at_module(self) -> Look | None:
        """Not collective. None if no code of the user's can have changed it since the last step."""
        was_open, self.gate.was_open = self.gate.was_open, not self.gate.is_together
        return self._state.look() if was_open and not self._context.splits_samples else None

    def share_module_state(self, looks: Sequence[Look | None] = (None,)) -> None:
        """Under `layerwise` each rank has its own, as under DDP."""
        self.gate.has_run_alone = False
        if not self._context.splits_samples:
            self._state.share(looks)

    def check_gradients(self) -> None:
        """Before they are added to, or used for an update."""
        if not self.gate.gradients_may_differ:
            return
        differing, place = self._differing_gradients()
        self.gate.gradients_may_differ = self.gate.is_in_replica  # whose backward pass will be its own
        if differing:
            self._mesh.health.fail(
                f"The ranks that share {differing[0]} have different gradients of it, since some of them ran a "
                f"backward pass or cleared gradients alone{places.aside(place)}. Use `torch.autograd.grad` there, "
                "or do it where Lightning clears the gradients afterwards, as at the end of a batch or an epoch.",
                is_placed=True,
            )

    @contextmanager
    def resharding(self) -> Iterator[None]:
        with self.gate.together("resharding"), self.gate.names.resharding():
            self.drop_differing_gradients()
            yield

    def drop_differing_gradients(self) -> None:
        """Before the weights are resharded. A rank keeps what is whole on it."""
        if self.gate.gradients_may_differ:
            for name in self._differing_gradients()[0]:
                if isinstance(parameter := self._module.get_parameter(name), ShardedTensor):
                    parameter.local.grad = parameter.sparse_grad = None

    def _differing_gradients(self) -> tuple[list[str], str | None]:
        reader = self.gate.reader
        mine = (
            reader.describe_gradients(self._module, with_values=not self._context.splits_samples),
            reader.gradient_place,
        )
        everyones, their_places = zip(*self._mesh.model.gather_objects(mine, "comparing the gradients"))
        first = everyones[0].items()
        names = [
            name for name, found in first if not all(are_alike(found, each.get(name, found)) for each in everyones)
        ]
        if fsdp_of(self._context) is not None and not self.gate.is_in_replica:
            divided = {name: mine[0][name] for name, p in self._module.named_parameters() if is_fsdp(p)}
            told = self._mesh.world.distinct((divided, reader.gradient_place), "comparing the gradients").values()
            names += [name for name in divided if any(each.get(name) != divided[name] for each, _ in told)]
            their_places += tuple(place for _, place in told)
        return names, next(filter(None, their_places), None)

    def make_whole(self, leftovers: list[Tensor]) -> None:
        """At the end of a run. Each rank gives the sharded tensors that it alone still holds."""
        with self.gate.apart("a run"), self.gate.solo():
            for tensor in leftovers:
                with suppress(NotKept):
                    reshard(tensor, None)
