"""Opens a strategy that the first release pickled, as `save_hyperparameters` may have done."""

from typing import Any

from lightning_mp.integrations.trainer.checkpoints import Checkpoints
from lightning_mp.run.config import Config


def is_old(state: dict[str, Any]) -> bool:
    return "_settings" in state


def migrated(strategy: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Its attributes under today's names. Those that it did not have yet are left to the caller."""
    state = dict(state)
    fields = dict(vars(state.pop("_settings")), timeout=state["_timeout"])
    fields["is_auto"] = fields.pop("automatic_grid")
    state["_config"], state["_auto"] = Config(**fields), state.pop("_choice")
    state["_checkpoints"] = Checkpoints(strategy, fields["sharded_checkpoint"])
    return state
