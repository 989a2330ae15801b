"""Which folder a run gets. Each call of `start` is rank 0 of a job, at a later second."""

import itertools
import os
from pathlib import Path
from unittest import mock

import pytest
from omegaconf import OmegaConf

from lightning_mp.app import folders


@pytest.fixture(autouse=True)
def clock():
    seconds = itertools.count(10)
    OmegaConf.register_new_resolver("now", lambda form: form.replace("%S", str(next(seconds))), replace=True)
    yield
    OmegaConf.clear_resolver("now")


def start(rate=1, folder="out [1]/${now:day/%S}", agents=(), trains=True, **slurm):
    config = OmegaConf.create({"rate": rate, "hydra": {"run": {"dir": folder}, "overrides": {"task": []}}})
    with mock.patch.dict(os.environ, {f"SLURM_{name}": str(value) for name, value in slurm.items()}):
        return folders.choose(config, config.hydra.run, list(agents), trains)


def test_each_step_of_a_requeued_job_gets_its_own_folder_back(capsys):
    first = [start(rate, JOB_ID=7, JOB_START_TIME=100) for rate in (1, 2, 1)]
    second = [start(rate, JOB_ID=7, JOB_START_TIME=200, RESTART_COUNT=1) for rate in (1, 2, 1, 3)]
    assert second[:3] == first and len(set(second)) == 4
    assert capsys.readouterr().err.count("has no earlier run with these settings") == 1
    assert [start(rate, JOB_ID=7, JOB_START_TIME=300, RESTART_COUNT=2) for rate in (1, 2, 1, 3)] == second


def test_a_variable_that_the_config_reads_is_a_setting():
    first = [start("${oc.env:SLURM_X}", JOB_ID=7, X=x) for x in (1, 2)]
    assert [start("${oc.env:SLURM_X}", JOB_ID=7, X=x, RESTART_COUNT=1) for x in (1, 2)] == first


@pytest.mark.parametrize("has_start_time", [True, False])
def test_a_reused_job_id_is_a_new_job(has_start_time):
    old = [start(rate, JOB_ID=7, JOB_START_TIME=100 * has_start_time) for rate in (1, 2)]
    new = start(JOB_ID=7, JOB_START_TIME=200 * has_start_time)
    requeued = {"JOB_ID": 7, "JOB_START_TIME": 300 * has_start_time, "RESTART_COUNT": 1}
    assert new not in old and start(**requeued) == new
    assert not has_start_time or start(2, **requeued) not in old


def test_other_jobs_and_the_tasks_of_an_array_keep_apart():
    jobs = [{"JOB_ID": 7}, {"JOB_ID": 8}, {"JOB_ID": 7, "CLUSTER_NAME": "other"}]
    jobs += [{"ARRAY_JOB_ID": 9, "ARRAY_TASK_ID": task} for task in (0, 1)]
    first = [start(**job) for job in jobs]
    assert len(set(first)) == 5 and [start(**job, RESTART_COUNT=1) for job in jobs] == first


def test_a_torchrun_job_is_known_by_any_of_its_agents():
    first, other = start(agents="ab", JOB_ID=7), start(agents="cd", JOB_ID=7)
    assert first != other and start(agents="eb", JOB_ID=7) == start(agents="ef", JOB_ID=7) == first
    for _ in range(2):  # SLURM restarts the job, and then torchrun does
        assert start(agents="gh", JOB_ID=7, JOB_START_TIME=1, RESTART_COUNT=1) == other


def test_two_torchrun_jobs_with_one_run_id_have_different_agents(monkeypatch):
    def agent(error_file):
        monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", f"/tmp/torchelastic_{error_file}/0/error.json")
        return folders.torchrun_agent()

    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    assert agent("a/none_b/attempt_0") == agent("a/none_b/attempt_1") != agent("c/none_d/attempt_0")


def test_runs_of_the_same_second_get_a_folder_each():
    OmegaConf.register_new_resolver("now", lambda form: form.replace("%S", "59"), replace=True)
    assert [start(JOB_ID=job) for job in (1, 2)] == ["out [1]/day/59", "out [1]/day/59_2"]
    assert start(JOB_ID=2, RESTART_COUNT=1) == "out [1]/day/59_2"


def test_a_restart_does_not_overwrite_what_a_later_step_left_in_the_users_folder():
    assert start(1, "mine", JOB_ID=7) == start(2, "mine", JOB_ID=7) == start(3, "mine", trains=False) == "mine"
    Path("mine/last.ckpt").touch()
    with pytest.raises(FileExistsError, match="checkpoints of a later step"):
        start(1, "mine", JOB_ID=7, RESTART_COUNT=1)
    assert start(2, "mine", JOB_ID=7, RESTART_COUNT=1) == start(3, "mine", JOB_ID=7, RESTART_COUNT=1) == "mine"
