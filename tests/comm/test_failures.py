"""Each failure is caused for real. Those that need a launcher are in test_launch.py."""

import gc
import os
import resource
import signal
import time
import warnings
from pathlib import Path

import psutil
import pytest
import torch
from lab import Lab, Task, matches_one_device, mlp, vectors
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from ranks import errors, outcomes, rank
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from lightning_mp.comm import health
from lightning_mp.comm.transports import shared_memory

both = pytest.mark.parametrize("shared", [True, False], ids=["shared memory", "gloo"])


def failing(lab, trouble, **flags):
    def after_two_steps(trainer, module, *_):
        if trainer.global_step == 2:
            trouble(module)

    more = flags.pop("callbacks", [])
    callback = LambdaCallback(on_train_batch_end=after_two_steps)
    return [
        each.error for each in outcomes(lab.world, lambda: lab.fit(Task(mlp()), callbacks=[callback, *more], **flags))
    ]


@both
def test_a_rank_that_raises_ends_all_with_its_cause(shared):
    saver = ModelCheckpoint(save_on_exception=True)
    found = failing(
        Lab(2, 2, shared_memory=shared), lambda _: rank() == 3 and 1 / 0, callbacks=[saver], enable_checkpointing=True
    )
    assert all("ZeroDivisionError" in error for error in found), found


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_one_rank_stops_all_in_time_to_save(number):
    def trouble(_):
        return rank() == 1 and os.kill(os.getpid(), number)

    saver = ModelCheckpoint(".", "stopped", save_on_exception=True)
    assert all(failing(Lab(2), trouble, callbacks=[saver], enable_checkpointing=True))
    saved = torch.load("stopped.ckpt")
    assert saved["global_step"] == 2 and saved["state_dict"]["net.1.weight"].shape == (23, 10)


@both
@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_is_killed_ends_all(shared, victim):
    found = failing(Lab(2, shared_memory=shared), lambda _: rank() == victim and os.kill(os.getpid(), signal.SIGKILL))
    assert "ended or was killed" in found[1 - victim], found


@both
def test_a_rank_that_stalls_is_given_up_after_the_timeout(shared):
    found = failing(Lab(2, shared_memory=shared, timeout=2), lambda _: rank() and time.sleep(5))
    assert "`timeout`" in found[0] and found[1], found


@both
@pytest.mark.parametrize("mesh", [(2, 1), (1, 2), (2, 2)], ids=str)
def test_streams_of_unequal_length_are_named(shared, mesh):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(vectors(steps=steps))

    def work():
        nonlocal steps
        steps = 3 + (rank() == lab.world - 1)
        lab.fit(Task(mlp()), DataLoader(Stream(), batch_size=None))

    lab, steps = Lab(*mesh, shared_memory=shared, timeout=10), 0
    found = errors(lab.world, work)
    assert all("unequal length" in error for error in found), found


def test_ranks_that_build_different_modules_are_named():
    found = errors(2, lambda: Lab(2).fit(Task(nn.Linear(10, 5 + rank()))))
    assert all("net.bias is" in error for error in found)


def test_all_ranks_can_go_on_after_an_error_that_all_raised():
    def scenario(lab):
        module, stop = Task(mlp()), LambdaCallback(on_train_epoch_end=lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            lab.fit(module, callbacks=[stop])
        return lab.fit(module)

    matches_one_device(scenario)


def test_a_frozen_rank_zero_is_given_up_after_the_timeout():
    """Over gloo. test_launch.py has it over shared memory."""

    def freeze(trainer, *_):
        if trainer.global_step == 2 and rank() == 0:
            os.kill(os.getpid(), signal.SIGSTOP)

    def work():
        Path(f"{rank()}.pid").write_text(str(os.getpid()))
        try:
            lab.fit(Task(mlp()), callbacks=[LambdaCallback(on_train_batch_end=freeze)])
        finally:
            os.kill(int(Path("0.pid").read_text()), signal.SIGKILL)

    lab = Lab(2, shared_memory=False, timeout=3)
    error = outcomes(2, work)[1].error
    assert error.startswith("RankError") and "Rank 0" in error and "`timeout`" in error, error


def test_a_rank_that_raises_late_keeps_its_exception_and_all_can_go_on():
    def raise_in_turn(trainer, _):
        while rank() == 1 and not trainer.strategy._mesh.health.aborted():  # until rank 0 has given up on it
            time.sleep(0.02)
        raise ZeroDivisionError

    def scenario(lab):
        health.RENDEZVOUS_SECONDS, module = 0.2, Task(mlp())
        with pytest.raises(ZeroDivisionError):
            lab.fit(module, callbacks=[LambdaCallback(on_train_epoch_end=raise_in_turn)])
        return lab.fit(module)

    matches_one_device(scenario)


@pytest.mark.parametrize(("mesh", "shared"), [((2, 2), True), ((2, 1), False)], ids=str)
def test_trainers_after_failures_or_with_other_timeouts_hold_no_more(mesh, shared):
    def held():
        gc.collect()
        process, segments = psutil.Process(), Path("/proc/self/maps").read_text().count("/lightning_mp_")
        return process.num_fds(), process.num_threads(), segments

    def fail(*_):
        if rank() == 0:
            raise ZeroDivisionError

    def scenario(lab):
        gc.freeze()  # collections are quick then
        health.RENDEZVOUS_SECONDS, module, kept = 0.1, Task(mlp()), []
        lab.trainer().fit(module, lab.loader())
        before = held()
        for timeout in (61, 62):
            with pytest.raises((ZeroDivisionError, health.RankError)) as caught:
                lab.trainer(callbacks=[LambdaCallback(on_train_start=fail)]).fit(module, lab.loader())
            kept.append(caught)  # as a notebook keeps a traceback
            lab.trainer({"timeout": timeout}).fit(module, lab.loader())
        kept.clear()
        del caught
        deadline = time.monotonic() + 20  # the old connections are closed in the background
        while lab.mp and any(now > then for now, then in zip(held(), before)):
            assert time.monotonic() < deadline, (held(), before)
            time.sleep(0.1)
        return lab.fit(module)

    matches_one_device(scenario, *mesh, shared_memory=shared, keep_sharded=True)


@pytest.mark.parametrize("trouble", ["another container", "full"])
def test_without_shared_memory_it_falls_back_with_a_notice(trouble):
    def scenario(lab):
        if trouble == "another container":  # where the path leads to some other file
            Path("other").touch()
            shared_memory.address_of = lambda segment: ("other", os.fstat(segment.fileno()))
        else:
            resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))
        with warnings.catch_warnings(record=True, action="always") as caught:
            result = lab.fit(Task(mlp()))
        assert not lab.mp or rank() or any("Shared memory cannot be used" in str(each.message) for each in caught)
        return result

    matches_one_device(scenario)
