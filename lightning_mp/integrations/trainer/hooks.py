"""Finds the user's hooks that all ranks run, and keeps the ranks of a replica in agreement around them."""

import inspect
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from lightning.pytorch import Callback, Trainer

from lightning_mp._compat.patches import Patches
from lightning_mp.comm.group import Group
from lightning_mp.run.engine import Engine

# The hooks that Lightning calls on every rank.
_HOOKS = {name for name in vars(Callback) if name.startswith("on_") and "checkpoint" not in name} - {"on_exception"}
_HOOKS |= {"configure_optimizers", "configure_gradient_clipping", "optimizer_zero_grad", "lr_scheduler_step"}
# Those too, but the engine's own collectives are inside them or right beside them.
_FURTHER_HOOKS = {"on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer", "optimizer_step"}
_FURTHER_HOOKS |= {"on_validation_model_zero_grad"}


def keep_agreement_in_hooks(patches: Patches, trainer: Trainer, engine: Engine) -> Collection[str]:
    """Collective. Lightning enters its profiler for each hook of each callback, which is how they are seen here.

    Returns the names that they have there.
    """
    agreement, of_module = engine.agreement, _title_of(trainer.lightning_module)
    assert agreement is not None
    actions = _common_hooks(trainer, of_module, engine.mesh.model)
    for hook in ("on_train_epoch_end", "on_train_end"):  # before the weights are saved
        actions.setdefault(f"{of_module}.{hook}", None)
    before_update = f"{of_module}.on_before_optimizer_step"
    profiler = trainer.profiler  # type: ignore[attr-defined]
    profile = profiler.profile

    @contextmanager
    def in_agreement(action: str) -> Iterator[Any]:
        hook = action.rpartition(".")[2]
        is_frequent = "batch" in hook or hook.rpartition("_")[2] not in ("start", "end")
        with agreement.hook(hook, actions.get(action), is_frequent), profile(action) as entered:
            yield entered

    def around(action: str) -> AbstractContextManager:
        is_watched = action in actions or (engine.optimizer_may_draw and action == before_update)
        return in_agreement(action) if is_watched else profile(action)

    patches.set(profiler, "profile", around)
    return actions.keys()


def _title_of(owner: Any) -> str:
    is_callback = hasattr(owner, "state_key")
    return f"[Callback]{owner.state_key}" if is_callback else f"[LightningModule]{type(owner).__name__}"


def _common_hooks(trainer: Trainer, of_module: str, replica: Group) -> dict[str, str | None]:
    """Where each is defined, by the name that Lightning gives its profiler. A callback may be on some ranks only."""
    owners: list[tuple[str, Any]] = [(_title_of(each), each) for each in trainer.callbacks]  # type: ignore[attr-defined]
    owners.append((of_module, trainer.lightning_module))
    counts = Counter(title for title, _ in owners)
    hooks = {
        (title, hook): getattr(owner, hook) for title, owner in owners for hook in _HOOKS if _is_users(owner, hook)
    }
    mine = {(title, hook, counts[title]) for title, hook in hooks}
    common = mine.intersection(*replica.gather_objects(mine, "comparing the hooks"))
    return {f"{title}.{hook}": _place_of(hooks[title, hook]) for title, hook, _ in common}


def _place_of(function: Any) -> str | None:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code and f"{code.co_filename}:{code.co_firstlineno}"


def users_hooks(trainer: Trainer, besides: Collection[str]) -> set[tuple[str, str]]:
    """Those in which this rank may run code of the user's, each with its kind of owner."""
    owners = [("module", trainer.lightning_module), ("datamodule", getattr(trainer, "datamodule", None))]
    owners += [("callbacks", callback) for callback in trainer.callbacks]  # type: ignore[attr-defined]
    return {
        (kind, hook)
        for kind, owner in owners
        for hook in _HOOKS | _FURTHER_HOOKS
        if _is_users(owner, hook) or (kind == "callbacks" and _is_inherited(owner, hook))
        if f"{_title_of(owner)}.{hook}" not in besides
    }


def _is_inherited(callback: Any, hook: str) -> bool:
    """By a class of the user's. It may call that class's own methods, as the hooks of `ModelCheckpoint` do."""
    bases = [base for base in type(callback).__mro__ if base.__name__ != "Callback"]
    return not _is_lightnings(type(callback)) and any(hook in vars(base) for base in bases)


def _is_users(owner: Any, hook: str) -> bool:
    method = getattr(owner, hook, None)
    return callable(method) and not _is_lightnings(inspect.unwrap(method))


def _is_lightnings(code: Any) -> bool:
    return str(getattr(code, "__module__", None)).partition(".")[0] in ("lightning", "pytorch_lightning")
