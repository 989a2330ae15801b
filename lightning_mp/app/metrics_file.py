"""Carries metrics.csv over a restart. Lightning's CSVLogger deletes the file that it finds."""

import csv
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning_mp.app.folders import RECORD

_NAME = "metrics.csv"
KEPT = RECORD.with_name(_NAME)


def set_aside(folder: Path) -> None:
    """On rank 0. An attempt that ended before it loaded its checkpoint has done so already."""
    if not (folder / KEPT).exists():
        with suppress(FileNotFoundError):
            (folder / _NAME).rename(folder / KEPT)


def restore(folder: Path, trainer: Any, _: Any, checkpoint: dict[str, Any]) -> None:
    """The hook `on_load_checkpoint`. The rows from the checkpoint's step on are left out, since those steps recur."""
    if not trainer.is_global_zero or not (folder / KEPT).exists():
        return
    with (folder / KEPT).open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["step"] and int(row["step"]) < checkpoint["global_step"]]
    writer = trainer.logger.experiment
    (folder / _NAME).unlink(missing_ok=True)
    writer.metrics[:] = rows
    writer.save()
    (folder / KEPT).unlink()
