"""The command under SLURM, torchrun and on several plain nodes. SLURM is its variables and a stub `scontrol`."""

import csv
import os
import shutil
import time
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest

pytest.importorskip("hydra")

from omegaconf import OmegaConf
from ranks import finished, free_port, outcomes, python, rank
from test_command import MAIN, metrics

from lightning_mp.app import main, peers, workers  # noqa: F401  (so that no fork has to import them)

TINY = ["model.hidden=16", "model.context=4", "data.path=../text", "data.batch_size=4", "trainer.max_steps=12"]
COMMON = ["trainer.enable_progress_bar=false", "parallelism.min_shard_size=0", "+trainer.log_every_n_steps=1"]
COMMON += ["+trainer.callbacks.own._target_=interruptions.Interrupt"]
SHARDED = ["parallelism.sharded_checkpoint=true", "parallelism.keep_sharded=true"]


def prepare_cluster(monkeypatch):
    """Runs save every fifth step. Returns the file in which `scontrol` lists its calls."""
    monkeypatch.setattr("lightning_mp.app.divergence.SAVE_EVERY", 5)
    stub = Path("bin/scontrol").absolute()
    stub.parent.mkdir()
    stub.write_text('#!/bin/sh\necho "$@" >> "$0.calls"\n')
    stub.chmod(0o755)
    monkeypatch.setenv("PATH", f"{stub.parent}{os.pathsep}{os.environ['PATH']}")
    return stub.with_suffix(".calls")


def srun(*words, nodes=1, tasks=2, status=0, each=lambda task: {}, **variables):
    """`tasks` run on each node. Their clocks differ by hours, so no two would name a folder alike."""
    job = {"SLURM_NTASKS": nodes * tasks, "SLURM_NTASKS_PER_NODE": tasks, "SLURM_JOB_NAME": "job", "SLURM_JOB_ID": 7}
    job |= {"SLURM_NODELIST": "127.0.0.1", "MASTER_PORT": free_port(), **variables}
    Path("output").write_text("")
    started = []
    for task in range(nodes * tasks):
        own = {"SLURM_PROCID": task, "SLURM_LOCALID": task % tasks, "SLURM_NODEID": task // tasks, **each(task)}
        environment = {name: str(value) for name, value in (job | own | {"TZ": f"UTC+{task}"}).items()}
        started.append(python(MAIN, *words, f"trainer.devices={tasks}", f"trainer.num_nodes={nodes}", **environment))
    return [finished(task, status) for task in started][-1]


def only_folder(pattern="outputs/*/*"):
    (folder,) = Path().glob(pattern)
    return folder


def steps():
    """Those that have begun since the last call."""
    found = list(map(int, Path("steps").read_text().split()))
    Path("steps").write_text("")
    return found


def results(folder):
    with Path(folder, "metrics.csv").open() as file:
        cells = [(int(row["step"]), name, x) for row in csv.DictReader(file) for name, x in sorted(row.items()) if x]
    return metrics(folder), [cell[:2] for cell in cells], [float(cell[2]) for cell in cells]


def assert_same_results(got, want):
    assert got[1] == want[1]
    assert got[0] == pytest.approx(want[0], rel=1e-5) and got[2] == pytest.approx(want[2], rel=1e-5)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """The folder of a run without interruptions."""
    root = tmp_path_factory.mktemp("unbroken")
    (root / "text").write_text("Pack my box with five dozen liquor jugs. " * 6)
    (root / "run").mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root / "run")
        srun(*TINY, *COMMON, tasks=1)
        return only_folder().absolute()


@pytest.fixture
def scontrol_calls(unbroken, monkeypatch):
    shutil.copy(unbroken.parents[3] / "text", "text")
    calls = prepare_cluster(monkeypatch)
    Path("run").mkdir()
    monkeypatch.chdir("run")
    return calls


def test_a_requeued_job_resumes_from_its_newest_whole_checkpoint(unbroken, scontrol_calls):
    array = {"SLURM_ARRAY_JOB_ID": 5, "SLURM_ARRAY_TASK_ID": 2}
    attempt = partial(srun, *TINY, *COMMON, *SHARDED, nodes=2, tasks=1, **array)
    attempt(INTERRUPT="requeue 1,kill 4", status=9)
    assert scontrol_calls.read_text() == "requeue 5_2\n" and steps() == [0, 1, 2, 3, 4]
    folder = only_folder()
    shown = attempt(INTERRUPT="kill 7", status=9, SLURM_RESTART_COUNT=1)  # as when a node fails
    assert shown.count(f"resumes from {folder.absolute()}/hpc_ckpt_1.ckpt") == 1 and steps() == [2, 3, 4, 5, 6, 7]
    (folder / "hpc_ckpt_2.ckpt").mkdir()  # a save that did not finish
    shown = attempt(SLURM_RESTART_COUNT=2)
    assert f"resumes from {folder.absolute()}/checkpoints/last.ckpt" in shown and steps() == [*range(5, 12)]
    assert_same_results(results(only_folder()), results(unbroken))
    assert (folder / "checkpoints/last.ckpt").is_dir()


def test_a_job_that_began_with_a_checkpoint_resumes_from_its_own(unbroken, scontrol_calls):
    words = [*TINY, *COMMON, "hydra.run.dir=mine"]
    srun(*words, tasks=1, INTERRUPT="requeue 5,kill 7", status=9)
    shutil.copy("mine/checkpoints/last.ckpt", "fifth.ckpt")
    steps()
    attempt = partial(srun, *words, "ckpt_path=fifth.ckpt", tasks=1, SLURM_JOB_ID=8)
    assert "is another run's" in attempt(INTERRUPT="kill 6", status=9) and steps() == [5, 6]
    shown = attempt(INTERRUPT="kill 11", status=9, SLURM_RESTART_COUNT=1)  # the folder has only the other job's
    assert "before its first checkpoint" in shown and steps() == [*range(5, 12)]
    os.remove("fifth.ckpt")
    assert "resumes from" in attempt(SLURM_RESTART_COUNT=2) and steps() == [10, 11]
    assert metrics("mine") == pytest.approx(metrics(unbroken), rel=1e-5) and not Path("outputs").exists()
    assert "is another run's" in srun(*words, tasks=1, SLURM_JOB_ID=9) and steps() == [*range(12)]


def test_a_requeued_sweep_skips_the_jobs_that_had_finished(unbroken, scontrol_calls):
    attempt = partial(srun, "--multirun", *TINY[:-1], *COMMON, "trainer.max_steps=2,12", nodes=2, tasks=1)
    attempt(INTERRUPT="kill 6", status=9)
    assert steps() == [0, 1, *range(7)]
    assert attempt(SLURM_RESTART_COUNT=1).count("this run had finished") == 1 and steps() == [*range(5, 12)]
    assert_same_results(results(only_folder("multirun/*/*") / "1"), results(unbroken))


def test_torchrun_resumes_after_a_restart(unbroken, scontrol_calls):
    def torchrun(*options, **variables):
        forked = ["--start-method=fork", "--run-path", "--max-restarts=1", "--monitor-interval=0.1"]
        return python("-m", "torch.distributed.run", *options, *forked, str(MAIN), *words, **variables)

    words = [*TINY, *COMMON, "trainer.devices=1", "trainer.num_nodes=2"]
    options = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    for node in [torchrun(*options, f"--node-rank={r}", INTERRUPT="raise 7", TZ=f"UTC+{r}") for r in "01"]:
        shown = finished(node)
    assert shown.count("resumes from") == 1 and steps() == [*range(8), *range(5, 12)]
    assert_same_results(results(only_folder()), results(unbroken))


def test_plain_nodes_use_one_folder(unbroken, scontrol_calls):
    words = [*TINY, *COMMON, *SHARDED, "trainer.devices=1", "trainer.num_nodes=2", "hydra.run.dir=runs/${now:%H%M%S}"]
    master = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    for node in [python(MAIN, *words, **master, NODE_RANK=r, TZ=f"UTC+{r}") for r in "10"]:
        finished(node)
    assert_same_results(results(only_folder("runs/*")), results(unbroken))


def test_bad_input_on_one_node_ends_all_tasks(scontrol_calls):
    shown = srun("data.path=${oc.env:TEXT}", nodes=2, tasks=1, status=1, each=lambda r: {"TEXT": ["../text", "no"][r]})
    assert shown.count("is no file") == 2 and shown.count("(on rank 1)") == 1 and "Traceback" not in shown


def test_tasks_wait_for_a_long_download_but_not_for_a_task_that_has_died():
    def work():
        peers._HEARTBEAT_SECONDS = 0.02
        job = peers.Peers.join(OmegaConf.create({"trainer": {"num_nodes": 1}, "parallelism": {}}), lambda: 2)
        job.once(lambda: None)
        job._timeout = timedelta(seconds=0.7)
        assert job.once_on_each_node(lambda: time.sleep(1.5) or rank()) == {0: 0}
        if rank() == 1:
            os._exit(9)
        job.once(lambda: None)

    assert outcomes(2, work)[0].error.startswith("PeerError: Not all of the job's 2 processes answered")


def test_a_job_that_is_killed_after_its_last_step_only_has_to_test(unbroken, scontrol_calls):
    attempt = partial(srun, *TINY, *COMMON, "+trainer.default_root_dir=root", tasks=1)
    attempt(INTERRUPT="requeue 1,kill 3", status=9)
    Path("root").mkdir(exist_ok=True)
    Path("root/hpc_ckpt_2.ckpt").write_text("another job's")
    own = f"{only_folder()}/hpc_ckpt_1.ckpt"
    assert own in attempt(INTERRUPT="test 12", status=9, SLURM_RESTART_COUNT=1) and steps()
    assert "resumes from" in attempt(SLURM_RESTART_COUNT=2) and not steps()
    assert_same_results(results(only_folder()), results(unbroken))


def test_a_folders_name_may_use_hydras_resolver_and_the_users_files_in_it_stay(scontrol_calls):
    Path("mlp/.run").mkdir(parents=True)
    Path("mlp/.run/train.xml").write_text("an editor's settings")
    srun(*TINY, *COMMON, "hydra.run.dir=${hydra:runtime.choices.model}", tasks=1)
    assert Path("mlp/metrics.json").exists() and Path("mlp/.run/train.xml").exists()
