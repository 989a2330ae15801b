"""Makes room for a run in a folder that earlier runs have used. Their results move to `earlier/<number>`."""

import glob
import itertools
import json
import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from lightning_mp.checkpoint import storage

RECORDS = Path(".lightning_mp_run")
BEGUN = RECORDS / "begun"  # names the training run that has the folder
_CLAIMED = RECORDS / "results.json"  # the patterns of the names that runs have written in the folder
_NEVER_EDITED = (".ckpt", ".distcp", ".safetensors")  # a save replaces such a file, so a hard link keeps the old one

LOGS = ["metrics.csv", "hparams.yaml"]
TEST_LOGS = "test_logs"  # has the `LOGS` of a test in the folder of a training run
CHECKPOINTS = ["checkpoints/last.ckpt", "checkpoints/diverged.ckpt", "hpc_ckpt_*.ckpt"]
OF_A_RUN = ["metrics.json", *LOGS, TEST_LOGS, *CHECKPOINTS, "model"]


def make_room(
    folder: Path, written: Collection[str], outdated: Collection[str] = (), needed: Collection[str] = ()
) -> Path | None:
    """Move away what the run will write, and what it makes outdated. Returns where to, if there was anything.

    Both are given as glob patterns. A result that holds one of the `needed` paths is copied, and stays too.
    """
    claimed, inputs = _claimed(folder), [Path(each).resolve() for each in needed]

    def is_needed(name: str) -> bool:
        return any(each.is_relative_to((folder / name).resolve()) for each in inputs)

    # The user may have copied the checkpoint to resume from to where the run saves.
    claimed |= {pattern for pattern in CHECKPOINTS if any(map(is_needed, _matches(folder, pattern)))}
    for pattern in set(written) - claimed:
        if names := _matches(folder, pattern):
            raise FileExistsError(
                f"{folder / names[0]} is in the way, and no run of lightning-mp has written it. Move it, or choose "
                "another folder with hydra.run.dir."
            )
    names = sorted({name for pattern in claimed & {*written, *outdated} for name in _matches(folder, pattern)})
    target = _new_subfolder(folder / "earlier") if names else folder
    kept = set(filter(is_needed, names))
    for name in names:
        source, destination = folder / name, target / name
        destination.parent.mkdir(parents=True, exist_ok=True)
        if name not in kept:
            shutil.move(source, destination)
        elif source.is_dir():
            shutil.copytree(source, destination, copy_function=_link_or_copy)
        else:
            _link_or_copy(str(source), str(destination))
    claimed = {pattern for pattern in claimed if pattern not in outdated or _matches(folder, pattern)}.union(written)
    storage.write_text(folder / _CLAIMED, json.dumps(sorted(claimed)))
    return target if names else None


def _claimed(folder: Path) -> set[str]:
    with suppress(FileNotFoundError):
        return set(json.loads((folder / _CLAIMED).read_text()))
    # Earlier releases kept no list. A training run left its record, and Hydra its copy of the settings.
    settings = filter(Path.is_file, (folder / ".hydra/hydra.yaml", folder / "multirun.yaml"))
    if not (folder / BEGUN).exists() and not any(b"app_name: lightning-mp" in each.read_bytes() for each in settings):
        return set()
    has_model = (folder / "model/model.safetensors").exists()
    of_hydra = [f".hydra/{name}.yaml" for name in ("config", "hydra", "overrides")]
    return {*OF_A_RUN, *of_hydra, "multirun.yaml", "plan.json"} - (set() if has_model else {"model"})


def _matches(folder: Path, pattern: str) -> list[str]:
    """An empty folder is in nobody's way."""
    names = glob.glob(pattern, root_dir=folder)
    return [name for name in names if not (folder / name).is_dir() or any((folder / name).iterdir())]


def _new_subfolder(parent: Path) -> Path:
    parent.mkdir(exist_ok=True)
    numbers = itertools.count(1 + max((int(name) for name in os.listdir(parent) if name.isdecimal()), default=0))
    while True:
        with suppress(FileExistsError):
            (path := parent / str(next(numbers))).mkdir()
            return path


def _link_or_copy(source: str, destination: str) -> None:
    if source.endswith(_NEVER_EDITED):
        with suppress(OSError):  # not every file system has hard links
            return os.link(os.path.realpath(source), destination)
    shutil.copy2(source, destination)
