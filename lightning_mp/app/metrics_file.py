"""Lets a run add to the metrics.csv that it finds. Lightning's CSVLogger would delete it."""

import csv
import io
from pathlib import Path
from typing import Any

from lightning_mp._compat.patches import Patches
from lightning_mp.checkpoint import storage

NAME = "metrics.csv"


def read(folder: Path) -> tuple[list[str], list[dict[str, str]]]:
    """Returns the columns and the rows of the file, which may be missing."""
    path = folder / NAME
    reader = csv.DictReader(io.StringIO(path.read_text() if path.exists() else ""))
    return list(reader.fieldnames or ()), list(reader)


def append_to(folder: Path, trainer: Any, loggers: Any) -> None:
    """Makes the logger append. Its writer deletes the file only in its constructor, so that gets another name."""
    with Patches() as patches:
        patches.set(loggers.csv_logs.ExperimentWriter, "NAME_METRICS_FILE", f".no-{NAME}")
        writer = trainer.logger.experiment
    writer.metrics_file_path, writer.metrics_keys = str(folder / NAME), read(folder)[0]
    if not writer.metrics_keys:  # A killed run has left the file empty, and the writer would add no header.
        (folder / NAME).unlink(missing_ok=True)


def rewind(folder: Path, count: int, trainer: Any, _: Any, checkpoint: dict[str, Any]) -> None:
    """The hook `on_load_checkpoint`. It drops the rows of the steps that the resumed run will repeat.

    It also drops all rows after the first `count`, which this attempt's test of the untrained model has added.
    """
    if not trainer.is_global_zero:
        return
    columns, rows = read(folder)
    writer = csv.DictWriter(text := io.StringIO(), columns, extrasaction="ignore")
    writer.writeheader()
    writer.writerows(row for row in rows[:count] if row["step"] and float(row["step"]) < checkpoint["global_step"])
    storage.write_text(folder / NAME, text.getvalue())
