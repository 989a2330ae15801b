"""The patches that must be in force before the strategy's first hook, and after its teardown."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer

from lightning_mp._compat.frames import with_room
from lightning_mp._compat.patches import Patches
from lightning_mp.comm import call_sites
from lightning_mp.comm.health import RankError
from lightning_mp.integrations.trainer import averaging, resuming, users_hooks


def run(trainer: Trainer, call: Callable, *args: Any, **kwargs: Any) -> Any:
    """Runs a Trainer call such as `fit` on this rank. The launcher calls it."""
    strategy: Any = trainer.strategy
    try:
        with Patches() as patches:
            strategy._habits.watch(patches, trainer)
            users_hooks.watch_outside_runs(
                patches, trainer, lambda: None if strategy._call else strategy._usable_mesh()
            )
            averaging.wait_for_values(patches, trainer)
            return with_room(resuming.run_trainer_call, trainer, call, *args, **kwargs)
    except RankError as error:  # The cause is in the user's code or on another rank, so our frames are left out.
        raise error.with_traceback(call_sites.users_traceback(error.__traceback__)) from None
