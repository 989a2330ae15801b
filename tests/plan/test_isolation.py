"""The fork in which a dry run takes place."""

import ctypes
import multiprocessing
import os
import signal
import socket
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from lightning_mp.plan import isolation
from lightning_mp.plan.isolation import OutOfTime, Unfinished, run_isolated


def test_it_can_read_and_import():
    Path("data").write_text("kept")

    def function(reply):
        import this  # noqa: F401
        import wave

        reply((Path("data").read_text(), os.listdir(), wave.__name__))

    assert run_isolated(function, 60) == ("kept", ["data"], "wave")


def test_it_changes_nothing_outside(capfd):
    Path("data").write_text("kept")
    os.mkdir("folder")
    ours, theirs = socket.socketpair()
    ours.setblocking(False)
    signals = []
    before = signal.signal(signal.SIGUSR2, lambda *_: signals.append(1))
    with open("log", "w") as log, ours, theirs:
        attempts = [
            lambda: print("hello", flush=True),
            lambda: (log.write("line"), log.flush()),
            lambda: Path("data").write_text("lost"),
            lambda: Path("new").touch(),
            lambda: (Path("data").read_text(), torch.save(torch.ones(1), "data")),
            lambda: np.save("new", np.ones(1)),
            lambda: os.remove("data"),
            lambda: os.rename("data", "new"),
            lambda: os.rmdir("folder"),
            lambda: os.mkdir("new"),
            lambda: subprocess.run(["touch", "new"]),
            lambda: os.system("touch new"),
            lambda: theirs.send(b"message"),
            lambda: os.kill(os.getppid(), signal.SIGUSR2),
        ]

        def function(reply):
            for attempt in attempts:
                with suppress(OSError, RuntimeError):
                    attempt()
            with pytest.raises(OSError):
                socket.socket()
            reply("done")

        assert run_isolated(function, 60) == "done"
        with pytest.raises(BlockingIOError):
            ours.recv(1)
    signal.signal(signal.SIGUSR2, before)
    assert sorted(os.listdir()) == ["data", "folder", "log"] and not signals and capfd.readouterr() == ("", "")
    assert (Path("data").read_text(), Path("log").read_text()) == ("kept", "")


@pytest.mark.skipif(ctypes.CDLL(None).syscall(444, None, 0, 1) < 1, reason="the kernel has no Landlock")
def test_c_code_removes_no_file():
    Path("data").touch()
    assert run_isolated(lambda reply: reply(ctypes.CDLL(None).unlink(b"data")), 60) == -1
    assert Path("data").exists()


def test_it_cannot_write_to_shared_memory():
    shared = torch.zeros(3).share_memory_()
    assert run_isolated(lambda reply: reply(shared.sum().item()), 60) == 0
    with pytest.raises(Unfinished, match="signal 11 .* shared memory"):
        run_isolated(lambda reply: reply(shared.add_(1).tolist()), 60)
    assert not shared.any()


def spin():
    while True:
        pass


@pytest.mark.parametrize(
    ("work", "seconds", "limit"),
    [(threading.Event().wait, 600, "idle for 0.3 seconds"), (spin, 0.5, "more than 0.5 seconds")],
    ids=["waits", "spins"],
)
def test_it_is_stopped_and_can_still_reply(work, seconds, limit, monkeypatch):
    def function(reply):
        try:
            work()
        except OutOfTime as error:
            reply(f"so far, since {error}")

    monkeypatch.setattr(isolation, "_IDLE_SECONDS", 0.3)
    children = psutil.Process().children()
    answer = run_isolated(function, seconds)
    assert answer.startswith("so far") and limit in answer
    assert psutil.Process().children() == children


def test_it_may_sleep():
    assert run_isolated(lambda reply: reply(time.sleep(1.5) or "awake"), 60) == "awake"


def test_an_exception_is_told_with_its_line():
    with pytest.raises(Unfinished, match=r"ZeroDivisionError at .*test_isolation.py:\d+: division by zero"):
        run_isolated(lambda reply: reply(1 / 0), 60)


def test_it_ends_with_a_killed_parent():
    parent = multiprocessing.get_context("fork").Process(target=run_isolated, args=(lambda _: time.sleep(60), 60))
    parent.start()
    while not (forks := psutil.Process(parent.pid).children()):
        time.sleep(0.01)
    time.sleep(0.2)
    parent.kill()
    parent.join()
    deadline = time.monotonic() + 20
    with suppress(psutil.NoSuchProcess):
        while forks[0].status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.01)
