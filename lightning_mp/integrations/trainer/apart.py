"""Tells the engine where in a Trainer call the user's code runs, which may differ from rank to rank.

Such code may run anywhere but in the loop over the training batches. There the ranks are taken to be together, so that
a step pays nothing, except in the hooks that some rank has code for.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from lightning.pytorch import Trainer

from lightning_mp._compat.patches import Patches
from lightning_mp._compat.trainer import run_patches
from lightning_mp.comm.mesh import Mesh
from lightning_mp.integrations.trainer.hooks import users_hooks
from lightning_mp.params.reshard import is_sharded
from lightning_mp.run.engine import Engine
from lightning_mp.run.solo.serving import Serving

_BEFORE_AN_UPDATE = ("on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping")
_OUTSIDE_A_RUN = ("setup", "on_load_checkpoint", "on_fit_end", "teardown")


def serve_in_hooks(patches: Patches, trainer: Trainer, engine: Engine, agreed: Collection[str]) -> None:
    """Collective. The engine's `Agreement` does so in the `agreed` hooks."""
    everyones = engine.mesh.world.distinct(sorted(users_hooks(trainer, agreed)), "comparing the hooks")
    watched = set().union(*everyones.values())

    @contextmanager
    def checking_gradients(hook: AbstractContextManager) -> Iterator[None]:
        with hook:
            yield
        engine.check_gradients()

    def around_hook(owner: str, name: str, *args: Any) -> AbstractContextManager:
        if name == "on_exception":  # only then is it known whether all ranks are there to serve
            trainer.strategy.on_exception(*args)
        hook = engine.apart(name) if (owner, name) in watched else nullcontext()
        return checking_gradients(hook) if name in _BEFORE_AN_UPDATE and owner == "module" else hook

    names = {"on_exception", *_BEFORE_AN_UPDATE, *(name for _, name in watched)}
    run_patches.around_hooks(patches, trainer, names, around_hook)
    run_patches.around_training(patches, trainer, engine.together, engine.apart)


def serve_outside_runs(patches: Patches, trainer: Trainer, current_mesh: Callable[[], Mesh | None]) -> None:
    """A module that stays sharded is so in the first and the last hooks of a Trainer call too."""

    @contextmanager
    def serving(mesh: Mesh, name: str) -> Iterator[None]:
        with Patches() as meanwhile:
            gate = Serving(meanwhile, trainer.lightning_module, mesh, lambda: trainer.optimizers, divides=True).gate
            yield
            with gate.together(f"the end of {name}"):
                pass

    def around_hook(owner: str, name: str, *args: Any) -> AbstractContextManager:
        mesh = current_mesh()
        is_needed = mesh is not None and mesh.world.size > 1 and is_sharded(trainer.lightning_module)
        return serving(mesh, name) if mesh is not None and is_needed else nullcontext()

    run_patches.around_hooks(patches, trainer, _OUTSIDE_A_RUN, around_hook)
