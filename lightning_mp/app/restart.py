"""What a job takes over from its earlier attempts, and what it moves away of other runs in its folder."""

import glob
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning_mp._compat.patches import Patches
from lightning_mp._compat.trainer.run_patches import replace_checkpoint_search, save_before_requeue_in
from lightning_mp.app import metrics_file, results
from lightning_mp.app.folders import RECORD, digest
from lightning_mp.app.job import Job
from lightning_mp.app.origins import leaves
from lightning_mp.app.peers import Peers
from lightning_mp.checkpoint import latest, storage

FINISHED = RECORD.with_name("finished")


def begin(job: Job, root: Path, overrides: list[str], settings: dict[str, str], peers: Peers) -> Job | None:
    """Collective. What is left of `job`, or None if it has finished. Nothing is moved until the job is checked.

    `root` is the run's or the sweep's folder, and `settings` are files to store in the job's.
    """
    trains, folder = job.config["action"] == "fit", job.folder
    name = peers.once(lambda: _name(root, overrides))
    found = peers.once(lambda: _progress(job, name)) if trains else None
    if found == str(FINISHED):
        return None
    if found is not None:
        job.config.update(ckpt_path=str(folder / found), trust_ckpt=True)  # this run wrote it
    job.check(peers)
    if job.config["action"] == "test" and peers.once(
        (folder / results.BEGUN).exists
    ):  # the training may still be logging
        job = replace(job, logs=results.TEST_LOGS)
    if found is None:
        peers.once(lambda: _take_folder(job, name, settings))
    if not trains or job.config["ckpt_path"] is None:
        return job
    return replace(job, earlier_rows=peers.once(lambda: len(metrics_file.read(folder)[1])))


def _name(root: Path, overrides: list[str]) -> str:
    """On rank 0. All attempts of a job have the same."""
    with suppress(FileNotFoundError):
        return digest([(root / RECORD).read_text(), overrides])
    return secrets.token_hex()


def _progress(job: Job, name: str) -> str | None:
    """On rank 0. The newest whole checkpoint that this job has written, or `FINISHED`, relative to its folder.

    The file `results.BEGUN` names the job, and a checkpoint that is older than that file is another job's.
    """
    folder, begun = job.folder, job.folder / results.BEGUN
    path = latest.newest(filter(None, [str(folder / "checkpoints/last.ckpt"), latest.newest_requeued(folder)]))
    if not begun.exists() or begun.read_text() != name:
        if path and not _resumes_in_place(job):
            print(f"{path} is another run's, so this run does not resume from it.", file=sys.stderr)
        return None
    if (folder / FINISHED).exists():
        print(f"The job was restarted, and this run had finished. The results are in {folder}", flush=True)
        return str(FINISHED)
    if path is None or latest.newest([str(begun), path]) != path:
        print(f"The job was restarted before its first checkpoint, so it begins again in {folder}", flush=True)
        return None
    print(f"The job was restarted, and resumes from {path}", flush=True)
    return path.removeprefix(f"{folder}/")


def _resumes_in_place(job: Job) -> bool:
    """Whether it goes on from a checkpoint of the run that had its folder."""
    path = Path(str(job.config["ckpt_path"]).removeprefix("file://")).resolve()
    own = [job.folder / "checkpoints", *job.folder.glob("hpc_ckpt_*.ckpt")]
    return any(path.is_relative_to(each.resolve()) for each in own)


def _take_folder(job: Job, name: str, settings: dict[str, str]) -> None:
    """On rank 0."""
    folder, trains = job.folder, job.config["action"] == "fit"
    values = (str(value) for key, value in leaves("", job.config) if not key.startswith("report."))
    needed = list(filter(os.path.exists, (os.path.expanduser(each.removeprefix("file://")) for each in values)))
    if trains and _resumes_in_place(job):
        needed.append(str(folder / metrics_file.NAME))
    written = [*job.outputs(), *map(glob.escape, settings)]
    if target := results.make_room(folder, written, results.OF_A_RUN if trains else (), needed):
        print(f"The earlier results that this run replaces are kept in {target}", file=sys.stderr)
    for path, text in settings.items():
        storage.write_text(folder / path, text)
    if trains:
        (folder / FINISHED).unlink(missing_ok=True)
        (folder / results.BEGUN).write_text(name)


@contextmanager
def only_own_checkpoints(trainer: Any, folder: Path) -> Iterator[None]:
    """Under SLURM, a Trainer call without `ckpt_path` loads any `hpc_ckpt_*` in its `default_root_dir`, even a test.

    Jobs may share that directory, so the requeue signal saves into the run's `folder`, and only `begin` resumes.
    """

    def resolve(lightnings: Any, state: Any, path: str | None, **known: bool) -> Any:
        return path and lightnings(state, path, **known)

    with Patches() as patches:
        replace_checkpoint_search(patches, trainer, lambda: None, resolve)
        save_before_requeue_in(patches, trainer, str(folder))
        yield
