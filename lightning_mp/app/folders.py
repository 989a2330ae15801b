"""Chooses a run's folder: a new one, or the one that the same run had before SLURM or torchrun restarted it.

The hidden folder `_RECORDS` in it says whose it is. Besides the files named below, that holds an empty marker file for
each attempt of the SLURM job that has used the folder, and one for each torchrun agent.
"""

import copy
import glob
import json
import os
import re
import socket
import sys
import time
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

import psutil
from omegaconf import DictConfig, OmegaConf

from lightning_mp.app.origins import fill_in_defaults

_RECORDS = Path(".lightning_mp_run")
OWNER = _RECORDS / "owner.json"  # the SLURM job and the settings of the run or sweep
BEGUN = _RECORDS / "begun"  # the identity of the training job that has the folder
FINISHED = _RECORDS / "finished"  # exists once that job has finished
CLAIMED = _RECORDS / "results.json"  # glob patterns for the results that jobs have written
_NOW, _ANY = re.compile(r"\$\{now:[^}]*\}"), "ANY_TIME"


def digest(value: Any) -> str:
    return sha256(repr(value).encode()).hexdigest()[:20]


def torchrun_agent() -> str:
    """Returns a name for this node's torchrun process, which outlives restarts. Its run id need not be unique."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return ""
    # Each agent makes a folder with a random name for its attempts' error files, unless its logs are turned off.
    folder = os.environ.get("TORCHELASTIC_ERROR_FILE", "").rpartition("attempt_")[0]
    return digest((socket.gethostname(), folder or psutil.Process(os.getppid()).create_time()))


def choose(config: DictConfig, section: DictConfig, agents: list[str], trains: bool) -> str:
    """Returns the folder, on rank 0. It differs from `section.dir` only if that has the current time in it."""
    wanted, pattern = str(section.dir), _at_any_time(section)
    job, restarts = _slurm_job(), int(os.environ.get("SLURM_RESTART_COUNT") or 0)
    record = {"settings": _settings(config), "job": job, "restarts": restarts, "created": time.time()}
    record["allocated"] = int(os.environ.get("SLURM_JOB_START_TIME") or 0)
    attempt = f"attempt-{digest(job)}-{restarts}"
    folder = _earlier(pattern, record, agents, attempt) if trains and (restarts or agents) else None
    if folder is None:
        folder = _make(wanted, must_be_new=pattern != glob.escape(wanted))
        if not trains:  # A test in the folder of a training run leaves that run its owner.
            return str(folder)
        if restarts and any(folder.rglob("*.ckpt")) and not (folder / _RECORDS / attempt).exists():
            raise FileExistsError(
                f"The job was restarted, and {folder} holds the checkpoints of a later step, or of a run with other "
                "settings. Give each run a folder of its own, and pass a checkpoint as ckpt_path to resume from it."
            )
        if restarts or int(os.environ.get("TORCHELASTIC_RESTART_COUNT") or 0):
            print("The job was restarted, but has no earlier run with these settings. This is new.", file=sys.stderr)
        (folder / _RECORDS).mkdir(exist_ok=True)
        for pattern in ("attempt-*", "agent-*"):
            for claim in (folder / _RECORDS).glob(pattern):
                claim.unlink()
        _claim(folder, attempt)
        (folder / OWNER).write_text(json.dumps(record))
    for agent in agents:
        _claim(folder, f"agent-{agent}")
    return str(folder)


def _earlier(pattern: str, own: dict[str, Any], agents: list[str], attempt: str) -> Path | None:
    """Returns the folder of this run's previous attempt, if it has had one."""
    records = {}
    for folder in map(Path, glob.glob(pattern)):
        with suppress(OSError, ValueError):
            if (record := json.loads((folder / OWNER).read_text()))["job"] == own["job"]:
                records[folder] = record
    # A cluster may reuse a job's id. This job is the last one that began under it.
    began = max((each["allocated"] for each in records.values() if not each["restarts"]), default=0)
    same = [f for f, each in records.items() if each["settings"] == own["settings"] and each["allocated"] >= began]
    for folder in same:
        if any((folder / _RECORDS / f"agent-{agent}").exists() for agent in agents):
            return folder
    # Steps with equal settings take their folders in turn. If SLURM does not say when a job began, the newest is first.
    same.sort(key=lambda folder: records[folder]["created"], reverse=not began)
    return next((folder for folder in same if own["restarts"] and _claim(folder, attempt)), None)


def _claim(folder: Path, name: str) -> bool:
    """Creates a marker file, and returns False if another process already has."""
    try:
        (folder / _RECORDS / name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def _make(wanted: str, must_be_new: bool) -> Path:
    """Creates the folder. If it must be new but exists, as for two runs in one second, its name gets a number."""
    folder, number = Path(wanted), 1
    while True:
        try:
            folder.mkdir(parents=True, exist_ok=not must_be_new)
            return folder
        except FileExistsError:
            if not must_be_new or not folder.exists():  # A file or a broken link is in the way.
                raise
            number += 1
            folder = Path(f"{Path(wanted)}_{number}")


def _at_any_time(section: DictConfig) -> str:
    """Returns a glob for the folders that `section.dir` has named at other times, with or without a number."""
    raw: Any = OmegaConf.to_container(section, resolve=False)
    section.dir = _NOW.sub(lambda now: re.sub(r"%-?\w", _ANY, now[0]), str(raw["dir"]))
    pattern, section.dir = glob.escape(str(section.dir)), raw["dir"]
    return pattern.rstrip("/").replace(_ANY, "*") + "*" if _ANY in pattern else pattern


def _slurm_job() -> list[str | None]:
    names = ("ARRAY_JOB_ID", "ARRAY_TASK_ID") if "SLURM_ARRAY_JOB_ID" in os.environ else ("JOB_ID",)
    return [os.environ.get(f"SLURM_{name}") for name in ("CLUSTER_NAME", *names)]


def _settings(config: DictConfig) -> str:
    """Returns a digest of the config. Interpolations count as written, with the environment variables they read."""
    fill_in_defaults(config := copy.deepcopy(config))
    plain: Any = OmegaConf.to_container(config, resolve=False)
    text = repr([plain.pop("hydra")["overrides"]["task"], plain])
    return digest([text, *map(os.environ.get, re.findall(r"oc\.env:\s*(\w+)", text))])
