"""What a training job takes over from its earlier attempts: their results, or their newest checkpoint."""

import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning_mp._compat.patches import Patches
from lightning_mp._compat.trainer.run_patches import replace_checkpoint_search, save_before_requeue_in
from lightning_mp.app import metrics_file
from lightning_mp.app.folders import RECORD, digest
from lightning_mp.app.job import Job
from lightning_mp.app.peers import Peers
from lightning_mp.checkpoint import latest

_BEGUN, FINISHED = RECORD.with_name("begun"), RECORD.with_name("finished")


def remainder(job: Job, root: Path, overrides: list[str], peers: Peers) -> Job | None:
    """Collective. What is left of `job`, or None if it has finished. `root` is the run's or the sweep's folder."""
    found = peers.once(lambda: _progress(job, root, overrides)) if job.config["action"] == "fit" else None
    if found is None:
        return job
    if found == str(FINISHED):
        return None
    job.config.update(ckpt_path=str(job.folder / found), trust_ckpt=True)  # this run wrote it
    return replace(job, is_restarted=True)


def _progress(job: Job, root: Path, overrides: list[str]) -> str | None:
    """On rank 0. The newest whole checkpoint that this job has written, or `FINISHED`, relative to its folder.

    The file `_BEGUN` names the job, and a checkpoint that is older than that file is another job's.
    """
    folder, begun, owner = job.folder, job.folder / _BEGUN, secrets.token_hex()
    with suppress(FileNotFoundError):
        owner = (root / RECORD).read_text()
    name = digest([owner, overrides])
    path = latest.newest(filter(None, [str(folder / "checkpoints/last.ckpt"), latest.newest_requeued(folder)]))
    if not begun.exists() or begun.read_text() != name:
        if path and not Path(job.config["ckpt_path"] or "").is_relative_to(folder):
            print(
                f"{path} is another run's. This run does not resume from it, and will overwrite that run's results. "
                "To resume, pass it as ckpt_path.",
                file=sys.stderr,
            )
        begun.parent.mkdir(exist_ok=True)
        for each in (FINISHED, metrics_file.KEPT):
            (folder / each).unlink(missing_ok=True)
        begun.write_text(name)
        return None
    if (folder / FINISHED).exists():
        print(f"The job was restarted, and this run had finished. The results are in {folder}", flush=True)
        return str(FINISHED)
    if path is None or latest.newest([str(begun), path]) != path:
        print(f"The job was restarted before its first checkpoint, so it begins again in {folder}", flush=True)
        return None
    print(f"The job was restarted, and resumes from {path}", flush=True)
    if "logger" not in job.config["trainer"]:  # the file is the command's own
        metrics_file.set_aside(folder)
    return path.removeprefix(f"{folder}/")


@contextmanager
def only_own_checkpoints(trainer: Any, folder: Path) -> Iterator[None]:
    """Under SLURM, a Trainer call without `ckpt_path` loads any `hpc_ckpt_*` in its `default_root_dir`, even a test.

    Jobs may share that directory, so the requeue signal saves into the run's `folder`, and only `remainder` resumes.
    """

    def resolve(lightnings: Any, state: Any, path: str | None, **known: bool) -> Any:
        return path and lightnings(state, path, **known)

    with Patches() as patches:
        replace_checkpoint_search(patches, trainer, lambda: None, resolve)
        save_before_requeue_in(patches, trainer, str(folder))
        yield
