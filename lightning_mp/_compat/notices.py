"""Messages that only rank 0 prints. They use the Trainer's own channel, through a package that needs no Lightning."""

from collections.abc import Sequence

from lightning_utilities.core.rank_zero import rank_zero_info as rank_zero_info
from lightning_utilities.core.rank_zero import rank_zero_only
from lightning_utilities.core.rank_zero import rank_zero_warn as rank_zero_warn

rank_zero_only.rank = getattr(rank_zero_only, "rank", 0)  # type: ignore[attr-defined]  # a Trainer sets it


def some(names: Sequence[str]) -> str:
    """Lists the first few names, for a message."""
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
