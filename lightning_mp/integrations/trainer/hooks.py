"""Finds the user's hooks that all ranks run, and keeps the ranks of a replica in agreement around them."""

import inspect
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from lightning.pytorch import Callback, Trainer

from lightning_mp._compat.patches import Patches
from lightning_mp.comm.group import Group
from lightning_mp.engine.engine import Engine

# The hooks that Lightning calls on every rank.
_HOOKS = {name for name in vars(Callback) if name.startswith("on_") and "checkpoint" not in name} - {"on_exception"}
_HOOKS |= {"configure_optimizers", "configure_gradient_clipping", "optimizer_zero_grad", "lr_scheduler_step"}
# Those too, but the engine's own collectives are inside them or right beside them.
_FURTHER_HOOKS = {"on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer", "optimizer_step"}
_FURTHER_HOOKS |= {"on_validation_model_zero_grad"}


def keep_agreement_in_hooks(patches: Patches, trainer: Trainer, engine: Engine) -> None:
    """Collective. Lightning enters its profiler for each hook of each callback, which is how they are seen here."""
    agreement, of_module = engine.agreement, f"[LightningModule]{type(trainer.lightning_module).__name__}"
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


def _common_hooks(trainer: Trainer, of_module: str, replica: Group) -> dict[str, str | None]:
    """Where each is defined, by the name that Lightning gives its profiler. A callback may be on some ranks only."""
    owners: list[tuple[str, Any]] = [(f"[Callback]{each.state_key}", each) for each in trainer.callbacks]  # type: ignore[attr-defined]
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


def users_hooks(trainer: Trainer) -> set[tuple[str, str]]:
    """Those in which this rank may run code of the user's, each with its kind of owner."""
    owners = [("module", trainer.lightning_module), ("datamodule", getattr(trainer, "datamodule", None))]
    found = {(kind, hook) for kind, owner in owners for hook in _HOOKS | _FURTHER_HOOKS if _is_users(owner, hook)}
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        # A hook that a subclass inherits may call one of its own methods, as those of `ModelCheckpoint` do.
        inherited = {name for base in type(callback).__mro__ if base.__name__ != "Callback" for name in vars(base)}
        hooks = _HOOKS & inherited if not _is_lightnings(type(callback)) else set()
        found |= {("callbacks", hook) for hook in _HOOKS if hook in hooks or _is_users(callback, hook)}
    return found


def _is_users(owner: Any, hook: str) -> bool:
    method = getattr(owner, hook, None)
    return callable(method) and not _is_lightnings(inspect.unwrap(method))


def _is_lightnings(code: Any) -> bool:
    return str(getattr(code, "__module__", None)).partition(".")[0] in ("lightning", "pytorch_lightning")
