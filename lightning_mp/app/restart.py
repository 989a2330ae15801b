"""Decides whether a job starts anew, resumes from a checkpoint of its earlier attempt, or has already finished."""

import secrets
import sys
from contextlib import suppress
from pathlib import Path

from lightning_mp.app import metrics_file, results
from lightning_mp.app.folders import BEGUN, FINISHED, OWNER, digest
from lightning_mp.app.job import Job
from lightning_mp.app.peers import Peers
from lightning_mp.checkpoint import latest


def begin(job: Job, root: Path, overrides: list[str], settings: dict[str, str], peers: Peers) -> bool:
    """Checks the job and then readies its folder, on all peers. Returns False if an earlier attempt has finished it.

    `root` is the run's or the sweep's folder, and `settings` are files to store in the job's folder.
    """
    folder, trains = job.folder, job.action == "fit"
    progress = peers.once(lambda: _progress(job, _identity(root, overrides))) if trains else None
    if progress == str(FINISHED):
        return False
    if progress is not None:
        job.config.update(ckpt_path=str(folder / progress), trust_ckpt=True)  # This very run wrote it.
    job.check(peers)

    def ready_folder() -> tuple[str, int]:
        if job.action == "test" and (folder / BEGUN).exists():  # The training run may still be logging.
            job.log_subfolder = results.TEST_LOGS
        if progress is None:
            results.take_over(job, settings)
            if trains:
                (folder / FINISHED).unlink(missing_ok=True)
                (folder / BEGUN).write_text(_identity(root, overrides))
        return job.log_subfolder, len(metrics_file.read(folder)[1]) if trains and job.config["ckpt_path"] else 0

    job.log_subfolder, job.earlier_rows = peers.once(ready_folder)
    return True


def _identity(root: Path, overrides: list[str]) -> str:
    """Returns a name that all attempts of a job have, and no other job."""
    with suppress(FileNotFoundError):
        return digest([(root / OWNER).read_text(), overrides])
    return secrets.token_hex()


def _progress(job: Job, identity: str) -> str | None:
    """Returns `FINISHED`, or else the newest complete checkpoint that this job has written, relative to its folder."""
    folder, begun = job.folder, job.folder / BEGUN
    path = latest.newest(filter(None, [str(folder / "checkpoints/last.ckpt"), latest.newest_requeued(folder)]))
    if not begun.exists() or begun.read_text() != identity:
        if path and not results.resumes_in_place(job):
            print(f"{path} is another run's, so this run does not resume from it.", file=sys.stderr)
        return None
    if (folder / FINISHED).exists():
        print(f"The job was restarted, and this run had finished. The results are in {folder}", flush=True)
        return str(FINISHED)
    if path is None or latest.newest([str(begun), path]) != path:  # An older checkpoint is another job's.
        print(f"The job was restarted before its first checkpoint, so it begins again in {folder}", flush=True)
        return None
    print(f"The job was restarted, and resumes from {path}", flush=True)
    return path.removeprefix(f"{folder}/")
