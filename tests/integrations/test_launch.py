"""Every way to start the ranks, and how a launched job ends."""

import logging
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import program
import psutil
import pytest
import torch
from lab import Lab, Task, assert_same, matches_one_device, mlp
from ranks import alone, finished, free_port, python


def assert_trained():
    def on_one_device():
        Lab().trainer().fit(module := program.Program())
        return module.state_dict()

    got = torch.load("weights")
    assert_same(got, alone(on_one_device))


def test_a_script_starts_its_other_ranks():
    subprocess.run([sys.executable, program.__file__, "popen"], check=True)
    assert_trained()


def test_spawning():
    finished(python(program.__file__, "spawn"))
    assert_trained()


def test_a_notebook_forks():
    """In a new process: Lightning will not fork from the fork of one that has asked about CUDA, as the tests' has."""
    cells = [
        "import sys; sys.ps1 = '>>> '",
        "import torch, lab, program",
        "assert lab.Lab(2).trainer().strategy._start_method == 'fork'",
        "torch.save(program.train().state_dict(), 'weights')",
    ]
    path = os.pathsep.join([os.environ["PYTHONPATH"], str(Path(program.__file__).parent)])
    subprocess.run([sys.executable, "-c", "\n".join(cells)], check=True, env={**os.environ, "PYTHONPATH": path})
    assert_trained()


def test_torchrun_restarts_a_job_that_has_failed(monkeypatch):
    agent = logging.getLogger("torch.distributed.elastic.multiprocessing.api")  # It reports the ranks' errors.
    monkeypatch.setattr(agent, "handlers", [logging.FileHandler("output", delay=True)])
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    torchrun += ["--run-path", "--start-method=fork"]  # This spares four Pythons their imports.
    assert "the first attempt" in finished(python(*torchrun, "--max-restarts=1", program.__file__, "none", "once"))
    assert_trained()


def test_slurm():
    job = {"SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "2", "SLURM_JOB_NAME": "job", "SLURM_JOB_ID": "7"}
    job |= {"SLURM_NODELIST": "127.0.0.1", "SLURM_NODEID": "0", "MASTER_PORT": str(free_port())}
    for task in [python(program.__file__, "none", **job, SLURM_PROCID=r, SLURM_LOCALID=r) for r in "01"]:
        finished(task)
    assert_trained()


def test_lightning_cli_reads_yaml_as_people_write_it():
    pytest.importorskip("jsonargparse")
    lines = [
        "trainer:",
        "  accelerator: cpu",
        "  devices: 2",
        "  max_epochs: 1",
        "  precision: 64-true",
        "  strategy:",
        "    class_path: lightning_mp.HybridParallelStrategy",
        "    init_args:",
        "      model_parallel_size: '2'",
        "      min_shard_size: 0",
        "      timeout: 60",
        "      plan: {net.1: Column}",
        "    dict_kwargs: {find_unused_parameters: true}",
    ]
    Path("run.yaml").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    finished(python(program.__file__, "fit", "--config", "run.yaml"))
    assert_trained()


@pytest.mark.parametrize("mp", [2, 4])
def test_two_nodes_share_memory_inside_and_use_gloo_between(mp):
    def scenario(lab):
        result = lab.fit(Task(mlp()))
        if lab.mp:
            mesh = lab.last.strategy._mesh
            assert [g.shares_memory(torch.empty(0)) for g in (mesh.model, mesh.data, mesh.world)] == [
                mp == 2,
                False,
                False,
            ]
        return result

    matches_one_device(scenario, mp, 4 // mp, nodes=2)


@pytest.mark.parametrize(
    ("trouble", "said"),
    [
        ("raise0", "the first cause"),
        ("raise1", "the first cause"),
        ("kill0", "killed"),
        ("kill1", "code -9"),
        ("interrupt", ""),
        ("freeze", "did not answer within `timeout`"),
    ],
)
def test_a_failure_ends_the_whole_job(trouble, said):
    job = python(program.__file__, "popen", trouble)
    try:
        files = [Path("0.pid"), Path("1.pid")]
        while not all(file.exists() and file.read_text() for file in files):
            assert job.is_alive(), Path("output").read_text()
            time.sleep(0.05)
        pids = [int(file.read_text()) for file in files]
        if trouble.startswith("kill"):
            os.kill(pids[int(trouble[-1])], signal.SIGKILL)
        elif trouble == "interrupt":
            os.killpg(job.pid, signal.SIGINT)
        deadline = time.monotonic() + 30
        job.join(30)
        assert job.exitcode
        while any(map(running, pids)):
            assert time.monotonic() < deadline
            time.sleep(0.1)
    finally:
        if job.is_alive():
            os.killpg(job.pid, signal.SIGKILL)
    text = Path("output").read_text()
    assert said in text or (trouble == "kill1" and "Rank 1 ended or was killed" in text), text


def running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
