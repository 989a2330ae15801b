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


def keep_agreement_in_hooks(patches: Patches, trainer: Trainer, engine: Engine) -> None:
    """Collective. Lightning enters its profiler for each hook of each callback, which is how they are seen here."""
    agreement, of_module = engine.agreement, f"[LightningModule]{type(trainer.lightning_module).__name__}"
    assert agreement is not None
    actions = _common_hooks(trainer, of_module, engine.mesh.model)
    actions |= {f"{of_module}.on_train_epoch_end", f"{of_module}.on_train_end"}  # before the weights are saved
    before_update = f"{of_module}.on_before_optimizer_step"
    profiler = trainer.profiler  # type: ignore[attr-defined]
    profile = profiler.profile

    @contextmanager
    def in_agreement(action: str) -> Iterator[Any]:
        with agreement.hook(action.rpartition(".")[2]), profile(action) as entered:
            yield entered

    def around(action: str) -> AbstractContextManager:
        is_watched = action in actions or (engine.optimizer_may_draw and action == before_update)
        return in_agreement(action) if is_watched else profile(action)

    patches.set(profiler, "profile", around)


def _common_hooks(trainer: Trainer, of_module: str, replica: Group) -> set[str]:
    """Under the names that Lightning gives its profiler. A callback may be there on some ranks only."""
    owners: list[tuple[str, Any]] = [(f"[Callback]{each.state_key}", each) for each in trainer.callbacks]  # type: ignore[attr-defined]
    owners.append((of_module, trainer.lightning_module))
    counts = Counter(title for title, _ in owners)
    mine = {(f"{title}.{hook}", counts[title]) for title, owner in owners for hook in _HOOKS if _is_users(owner, hook)}
    return {action for action, _ in mine.intersection(*replica.gather_objects(mine, "comparing the hooks"))}


def _is_users(owner: Any, hook: str) -> bool:
    method = getattr(owner, hook, None)
    if not callable(method):
        return False
    package = str(getattr(inspect.unwrap(method), "__module__", None)).partition(".")[0]
    return package not in ("lightning", "pytorch_lightning")
