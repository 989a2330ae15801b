"""What holds from the first hook of a Trainer call to its last. The launcher runs each rank's call through `run`."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer

from lightning_mp._compat.frames import with_room
from lightning_mp._compat.patches import Patches
from lightning_mp.comm import places
from lightning_mp.comm.health import RankError
from lightning_mp.integrations.trainer import apart, averaging, own_collectives, resuming
from lightning_mp.integrations.trainer.own_samplers import OwnSamplers


def run(trainer: Trainer, call: Callable, *args: Any, **kwargs: Any) -> Any:
    strategy: Any = trainer.strategy
    try:
        with Patches() as patches:
            if strategy._habits.watch(patches, trainer):
                patches.set(strategy._habits, "samplers", OwnSamplers(patches, trainer, strategy._habits))
                own_collectives.watch(patches, strategy)
            apart.serve_outside_runs(patches, trainer, lambda: strategy._usable_mesh() if not strategy._call else None)
            averaging.wait_for_values(patches, trainer)
            return with_room(resuming.run_trainer_call, trainer, call, *args, **kwargs)
    except RankError as error:  # its cause is in the user's code, or on another rank
        raise error.with_traceback(places.users_traceback(error.__traceback__)) from None
