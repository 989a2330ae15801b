"""Finds the hooks in which the user's code runs, and puts the engine's checks around them.

Such code may differ from rank to rank. A hook that all ranks of a replica define runs under the engine's `Agreement`,
which checks that the ranks stay equal. Any other hook of the user's only opens the gate, so that one rank can use a
sharded tensor solo. The rest of the loop over the training batches runs in lockstep, and so pays for neither.
"""

import inspect
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from lightning.pytorch import Callback, Trainer

from lightning_mp._compat.patches import Patches
from lightning_mp._compat.trainer import hooks, run_patches
from lightning_mp.comm.group import Group
from lightning_mp.comm.mesh import Mesh
from lightning_mp.params.reshard import is_sharded
from lightning_mp.run.engine import Engine
from lightning_mp.run.solo.serving import Serving

# Lightning calls these hooks on every rank.
_HOOKS = {name for name in vars(Callback) if name.startswith("on_") and "checkpoint" not in name} - {"on_exception"}
_HOOKS |= {"configure_optimizers", "configure_gradient_clipping", "optimizer_zero_grad", "lr_scheduler_step"}
# These hooks get no check of agreement, since the engine's own collectives run inside them or right beside them.
_UNCHECKED = {"on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer", "optimizer_step"}
_UNCHECKED |= {"on_validation_model_zero_grad"}
_BEFORE_AN_UPDATE = ("on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping")
_OUTSIDE_A_RUN = ("setup", "on_load_checkpoint", "on_fit_end", "teardown")


def watch_in_run(patches: Patches, trainer: Trainer, engine: Engine) -> None:
    """Collective. Watches the hooks of a run whose engine has started."""
    checked = () if engine.loaders is None else _check_agreement(patches, trainer, engine)
    if engine.serving is not None:
        _open_gate(patches, trainer, engine, checked)


def watch_outside_runs(patches: Patches, trainer: Trainer, current_mesh: Callable[[], Mesh | None]) -> None:
    """Opens a gate in the first and last hooks of a Trainer call, if the module is sharded there without an engine."""

    @contextmanager
    def serving(mesh: Mesh, name: str) -> Iterator[None]:
        with Patches() as temporary:
            gate = Serving(
                temporary, trainer.lightning_module, mesh, lambda: trainer.optimizers, spans_replicas=True
            ).gate
            yield
            with gate.lockstep(f"the end of {name}"):
                pass

    def around_hook(owner: str, name: str, *args: Any) -> AbstractContextManager:
        mesh = current_mesh()
        if mesh is None or mesh.world.size == 1 or not is_sharded(trainer.lightning_module):
            return nullcontext()
        return serving(mesh, name)

    hooks.around_hook_calls(patches, trainer, _OUTSIDE_A_RUN, around_hook)


def _check_agreement(patches: Patches, trainer: Trainer, engine: Engine) -> Collection[str]:
    """Collective. Checks the hooks that all ranks of the replica define, and returns their profiler actions."""
    agreement, module_title = engine.agreement, _title_of(trainer.lightning_module)
    assert agreement is not None
    actions = _common_hooks(trainer, engine.mesh.model)
    for hook in (
        "on_train_epoch_end",
        "on_train_end",
    ):  # The weights are often saved next, so these are always checked.
        actions.setdefault(f"{module_title}.{hook}", None)
    before_update = f"{module_title}.on_before_optimizer_step"

    @contextmanager
    def checking(action: str, inner: AbstractContextManager) -> Iterator[Any]:
        hook = action.rpartition(".")[2]
        is_frequent = "batch" in hook or hook.rpartition("_")[2] not in ("start", "end")
        with agreement.hook(hook, actions.get(action), is_frequent), inner as entered:
            yield entered

    def around_hook(action: str, inner: AbstractContextManager) -> AbstractContextManager:
        is_checked = action in actions or (engine.optimizer_may_draw and action == before_update)
        return checking(action, inner) if is_checked else inner

    hooks.around_each_hook(patches, trainer, around_hook)
    return actions.keys()


def _open_gate(patches: Patches, trainer: Trainer, engine: Engine, checked: Collection[str]) -> None:
    """Collective. Opens the gate in each hook for which any rank has code. The `checked` hooks open it themselves."""
    of_all_ranks = engine.mesh.world.distinct(sorted(_own_hooks(trainer, checked)), "comparing the hooks")
    watched = set().union(*of_all_ranks.values())

    @contextmanager
    def checking_gradients(hook: AbstractContextManager) -> Iterator[None]:
        with hook:
            yield
        engine.check_gradients()

    def around_hook(owner: str, name: str, *args: Any) -> AbstractContextManager:
        if name == "on_exception":  # The strategy must first find out whether all ranks are still there to serve.
            trainer.strategy.on_exception(*args)
        hook = engine.outside_lockstep(name) if (owner, name) in watched else nullcontext()
        return checking_gradients(hook) if name in _BEFORE_AN_UPDATE and owner == "module" else hook

    names = {"on_exception", *_BEFORE_AN_UPDATE, *(name for _, name in watched)}
    hooks.around_hook_calls(patches, trainer, names, around_hook)
    run_patches.around_training(patches, trainer, engine.lockstep, engine.outside_lockstep)


def _title_of(owner: Any) -> str:
    """Returns the name by which Lightning's profiler knows a callback or a module."""
    is_callback = hasattr(owner, "state_key")
    return f"[Callback]{owner.state_key}" if is_callback else f"[LightningModule]{type(owner).__name__}"


def _common_hooks(trainer: Trainer, replica: Group) -> dict[str, str | None]:
    """Collective. Maps the profiler action of each hook that all ranks of the replica define to its file and line."""
    owners = [(_title_of(each), each) for each in (*trainer.callbacks, trainer.lightning_module)]  # type: ignore[attr-defined]
    counts = Counter(title for title, _ in owners)
    methods = {
        (title, hook): getattr(owner, hook) for title, owner in owners for hook in _HOOKS if _is_users(owner, hook)
    }
    mine = {(title, hook, counts[title]) for title, hook in methods}
    common = mine.intersection(*replica.gather_objects(mine, "comparing the hooks"))
    return {f"{title}.{hook}": _definition_of(methods[title, hook]) for title, hook, _ in common}


def _definition_of(function: Any) -> str | None:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code and f"{code.co_filename}:{code.co_firstlineno}"


def _own_hooks(trainer: Trainer, besides: Collection[str]) -> set[tuple[str, str]]:
    """Returns the kind of owner and the name of each hook in which this rank may run the user's code."""
    owners = [("module", trainer.lightning_module), ("datamodule", getattr(trainer, "datamodule", None))]
    owners += [("callbacks", callback) for callback in trainer.callbacks]  # type: ignore[attr-defined]
    return {
        (kind, hook)
        for kind, owner in owners
        for hook in _HOOKS | _UNCHECKED
        if _is_users(owner, hook) or (kind == "callbacks" and _is_inherited(owner, hook))
        if f"{_title_of(owner)}.{hook}" not in besides
    }


def _is_inherited(callback: Any, hook: str) -> bool:
    """Returns whether a user's class inherits the hook. As in `ModelCheckpoint`, it may call overridden methods."""
    bases = [base for base in type(callback).__mro__ if base.__name__ != "Callback"]
    return not _is_lightnings(type(callback)) and any(hook in vars(base) for base in bases)


def _is_users(owner: Any, hook: str) -> bool:
    method = getattr(owner, hook, None)
    return callable(method) and not _is_lightnings(inspect.unwrap(method))


def _is_lightnings(code: Any) -> bool:
    return str(getattr(code, "__module__", None)).partition(".")[0] in ("lightning", "pytorch_lightning")
