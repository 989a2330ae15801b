"""Makes room for a job in a folder that earlier runs have used. Their results move to `earlier/<number>`.

Before a job writes a result, it adds the result's name to the list `CLAIMED`. A file that is not on that list is the
user's, and is never moved or overwritten.
"""

import glob
import itertools
import json
import os
import shutil
import sys
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from lightning_mp.app.folders import BEGUN, CLAIMED
from lightning_mp.app.job import Job
from lightning_mp.app.origins import leaves
from lightning_mp.checkpoint import storage

_LOGS = ["metrics.csv", "hparams.yaml"]
TEST_LOGS = "test_logs"  # the subfolder in which a test logs if the folder is a training run's
CHECKPOINTS = ["checkpoints/last.ckpt", "checkpoints/diverged.ckpt", "hpc_ckpt_*.ckpt"]
ALL_RESULTS = ["metrics.json", *_LOGS, TEST_LOGS, *CHECKPOINTS, "model"]
_NEVER_EDITED = (".ckpt", ".distcp", ".safetensors")  # A save replaces such a file, so a hard link keeps the old one.


def take_over(job: Job, settings: dict[str, str]) -> None:
    """Moves away the results that the job replaces, and stores its `settings` files. Only rank 0 calls this."""
    folder, trains = job.folder, job.action == "fit"
    values = (str(value) for key, value in leaves(job.config) if not key.startswith("report."))
    needed = list(filter(os.path.exists, (os.path.expanduser(each.removeprefix("file://")) for each in values)))
    if trains and resumes_in_place(job):
        needed.append(str(folder / "metrics.csv"))
    if target := make_room(
        folder, [*_outputs(job), *map(glob.escape, settings)], ALL_RESULTS if trains else (), needed
    ):
        print(f"The earlier results that this run replaces are kept in {target}", file=sys.stderr)
    for path, text in settings.items():
        storage.write_text(folder / path, text)


def resumes_in_place(job: Job) -> bool:
    """Returns whether `ckpt_path` is one of the checkpoints in the job's own folder."""
    path = Path(str(job.config["ckpt_path"]).removeprefix("file://")).resolve()
    own = [job.folder / "checkpoints", *job.folder.glob("hpc_ckpt_*.ckpt")]
    return any(path.is_relative_to(each.resolve()) for each in own)


def _outputs(job: Job) -> list[str]:
    """Returns glob patterns for what the job will write in its folder."""
    if job.action == "plan":
        paths = [os.path.normpath(job.folder / str(name)) for name in job.config["report"].values() if name]
        return [glob.escape(os.path.relpath(p, job.folder)) for p in paths if Path(p).is_relative_to(job.folder)]
    patterns = ["metrics.json"]
    if job.uses_default_logger:
        patterns += [job.log_subfolder] if job.log_subfolder else _LOGS
    if job.action == "fit":
        patterns += [*CHECKPOINTS, "model"] if job.task.is_pretrained else CHECKPOINTS
    return patterns


def make_room(
    folder: Path, written: Collection[str], outdated: Collection[str] = (), needed: Collection[str] = ()
) -> Path | None:
    """Moves away the results that a job will write or makes outdated. Returns their new folder, if there were any.

    `written` and `outdated` are glob patterns. A result that contains one of the `needed` paths is copied instead.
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
    storage.write_text(folder / CLAIMED, json.dumps(sorted(claimed)))
    return target if names else None


def _claimed(folder: Path) -> set[str]:
    with suppress(FileNotFoundError):
        return set(json.loads((folder / CLAIMED).read_text()))
    # A folder from a release without that list is recognised by a training run's record, or by Hydra's settings.
    settings = filter(Path.is_file, (folder / ".hydra/hydra.yaml", folder / "multirun.yaml"))
    if not (folder / BEGUN).exists() and not any(b"app_name: lightning-mp" in each.read_bytes() for each in settings):
        return set()
    has_model = (folder / "model/model.safetensors").exists()
    hydra_files = [f".hydra/{name}.yaml" for name in ("config", "hydra", "overrides")]
    return {*ALL_RESULTS, *hydra_files, "multirun.yaml", "plan.json"} - (set() if has_model else {"model"})


def _matches(folder: Path, pattern: str) -> list[str]:
    """Returns the names in `folder` that match, except those of empty folders."""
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
        with suppress(OSError):  # Not every file system has hard links.
            return os.link(os.path.realpath(source), destination)
    shutil.copy2(source, destination)
