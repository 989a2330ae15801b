"""benchmarks/gpu.py: its steps on the stand-in CUDA device and on a CPU, and what it does about steps that go wrong."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from ranks import finished, python

BENCHMARKS = Path(__file__).resolve().parents[1] / "benchmarks"
sys.path.append(str(BENCHMARKS))

from gpu_check import catalogue, launch, runner  # noqa: E402
from gpu_check.comparisons import BFLOAT16  # noqa: E402
from gpu_check.lab import Task, are_gpus  # noqa: E402
from gpu_check.llama import Llama  # noqa: E402
from gpu_check.report import Report  # noqa: E402
from gpu_check.steps import ALONE, PAIR, Step  # noqa: E402


def verdicts(output):
    report = Path("report.md").read_text()
    assert "**Passed**" in report and report in output, report + output
    assert f"torch {torch.__version__.partition('+')[0]}" in report and "ms a step" in report
    rows = [line.strip("| ").split(" | ") for line in report.splitlines() if line.startswith("|")][2:]
    return {(name, grid): verdict for name, grid, verdict, *_ in rows}


def run_the_check(*words):
    """In a new process. Returns each step's verdict."""
    command = [sys.executable, BENCHMARKS / "gpu.py", "--report", "report.md", *words]
    done = subprocess.run(command, capture_output=True, text=True, timeout=560)
    assert done.returncode == 0, done.stdout + done.stderr
    return verdicts(done.stdout)


@pytest.mark.cuda
def test_every_step_passes_on_the_stand_in():
    output = finished(python(BENCHMARKS / "gpu.py", "--report", "report.md"), seconds=560)
    assert verdicts(output) == {(step.name, str(grid)): "passed" for step, grid in catalogue.select([])}


def test_steps_pass_on_a_cpu_or_are_skipped():
    assert run_the_check("--cpu", "float32 2x1", "eight: lightning_mp", "sync_batchnorm") == {
        ("float32", "2x1"): "passed",
        ("one rank of eight: lightning_mp", "1x1"): "passed",
        ("sync_batchnorm", "2x2"): "skipped",
    }


def checked(*steps, seconds=300):
    report = Report(Path("report.md"))
    runner.run([(step, grid) for step in steps for grid in step.grids], 0, report, time.monotonic() + seconds)
    assert not multiprocessing.active_children()
    return report


def fails(lab):
    if lab.rank == 1:
        raise KeyError("the cause")
    time.sleep(600)


def crashes(lab):
    os.kill(os.getpid(), signal.SIGKILL)


def hangs(lab):
    time.sleep(600)


def reads_the_report(lab):
    return f"{Path('report.md').read_text().count('Unfinished')} unfinished report"


def test_steps_that_fail_crash_and_hang_are_reported_and_the_rest_go_on(monkeypatch):
    monkeypatch.setattr(launch, "GRACE", 0.2)
    monkeypatch.setattr(runner, "START_SECONDS", 0)
    report = checked(
        Step("fails", fails, grids=[PAIR]),
        Step("crashes", crashes, grids=[PAIR]),
        Step("passes", reads_the_report, grids=[PAIR]),
        Step("hangs", hangs, grids=[PAIR], seconds=3),
        Step("lacks a package", hangs, grids=[PAIR], needs="no_such_package"),
        Step("passes again", reads_the_report, grids=[PAIR]),
    )
    assert [row.verdict for row in report.rows] == ["FAILED", "CRASHED", "passed", "HUNG", "skipped", "passed"]
    assert not report.passed and report.rows[-1].result == "1 unfinished report"
    text = Path("report.md").read_text()
    for words in ("rank 1: KeyError: 'the cause'", "in fails", "--- rank 0: HUNG", "status -9", "in hangs"):
        assert words in text


def test_a_step_leaves_later_ones_the_time_that_they_have_reserved():
    steps = Step("early", hangs, grids=[ALONE]), Step("late", reads_the_report, grids=[ALONE], reserved=600)
    report = checked(*steps, seconds=60)
    assert [row.verdict for row in report.rows] == ["NOT RUN", "passed"] and not report.passed


def wrong_gradient(lab):
    module = Task(Llama())
    module.net.norm.weight.register_hook(lambda grad: grad * (1 if lab.alone else 1.2))
    return lab.fit(module)


def nothing_sharded(lab):
    return lab.fit(Task(Llama()), options={"plan": {"*": "replicate"}})


def not_a_number(lab):
    return {"fine": torch.ones(1), "spoilt": torch.tensor(torch.nan if lab.rank else 1.0)}


@pytest.mark.parametrize(
    ("function", "words"),
    [(wrong_gradient, "change of net.norm.weight"), (nothing_sharded, "not sharded"), (not_a_number, "spoilt")],
)
def test_a_wrong_result_fails_even_with_the_widest_tolerance(function, words):
    (row,) = checked(Step("wrong", function, BFLOAT16, grids=[PAIR])).rows
    assert row.verdict == "FAILED" and words in row.result, row


def test_words_select_steps():
    assert [(step.name, str(grid)) for step, grid in catalogue.select(["BF"])] == [
        ("bf16-mixed", "2x1"),
        ("bf16-mixed", "2x2"),
    ]
    assert {grid for _, grid in catalogue.select(["eight", "2x1"])} == {ALONE, PAIR}
    with pytest.raises(ValueError, match="No step has 'cliping'"):
        catalogue.select(["cliping"])


@pytest.mark.skipif(not are_gpus(torch.cuda.device_count()), reason="needs a GPU")
def test_on_a_gpu():
    """The whole of benchmarks/gpu.py, over NCCL. It takes some minutes."""
    assert set(run_the_check().values()) == {"passed"}
