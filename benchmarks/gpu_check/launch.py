"""The processes of one grid. They run one step after another, since starting them takes longer than a step."""

import faulthandler
import gc
import io
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, TextIO

import torch
from turns import enter_rank, free_port

from gpu_check.lab import Lab, are_gpus
from gpu_check.steps import Grid

GRACE = 15.0  # seconds that the other ranks get to end a step after one has failed
_LINES = 16  # of a traceback, and of what a rank has printed
_STACK = "(most recent call first):"

# NCCL refuses two ranks on one card unless it takes them for different hosts, which then talk through sockets.
SHARING = {
    "NCCL_HOSTID": "rank{rank}",
    "NCCL_NET": "Socket",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_P2P_DISABLE": "1",
    "NCCL_SHM_DISABLE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}


@dataclass
class Outcome:
    verdict: str
    value: Any = None  # what the step returned
    summary: str = ""
    details: str = ""


class Launch:
    """`cards` is 0 for a run on the CPU."""

    def __init__(self, grid: Grid, cards: int, folder: Path) -> None:
        # CUDA does not survive a fork, and any import may have started it. Without it, forking spares the imports.
        context: Any = multiprocessing.get_context("spawn" if are_gpus(cards) else "fork")
        self._logs = [folder / f"{grid}-{rank}.log" for rank in range(grid.ranks)]
        self._pipes: list[Connection] = []
        self._processes: list[multiprocessing.Process] = []
        port = free_port()
        for rank, log in enumerate(self._logs):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(grid, rank, cards, port, log, theirs))
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def begin(self, function: Callable[[Lab], Any], folder: Path, deadline: float) -> None:
        folder.mkdir()
        for pipe, log in zip(self._pipes, self._logs):
            log.write_bytes(b"")
            with suppress(OSError):  # `outcomes` tells of a rank that has ended
                pipe.send((function, folder, deadline))

    def outcomes(self, deadline: float) -> list[Outcome]:
        """Of each rank. After any but "passed" the launch must be ended."""
        found: dict[int, Outcome] = {}
        while waiting := [pipe for rank, pipe in enumerate(self._pipes) if rank not in found]:
            ready = wait(waiting, max(deadline - time.monotonic(), 0))
            if not ready:
                break
            for rank in (rank for rank, pipe in enumerate(self._pipes) if pipe in ready):
                found[rank] = self._receive(rank)
                if found[rank].verdict != "passed":
                    deadline = min(deadline, time.monotonic() + GRACE)
        ranks = range(len(self._pipes))
        return [found.get(rank) or Outcome("HUNG", None, "no answer in time", self._printed(rank)) for rank in ranks]

    def end(self) -> None:
        for process in self._processes:
            process.kill()
        deadline = time.monotonic() + 5  # a process that is stuck in the driver may outlast even a kill
        for process, pipe in zip(self._processes, self._pipes):
            process.join(max(deadline - time.monotonic(), 0))
            pipe.close()

    def _receive(self, rank: int) -> Outcome:
        try:
            value, error, trace = torch.load(io.BytesIO(self._pipes[rank].recv_bytes()), map_location="cpu")
        except (EOFError, OSError):
            self._processes[rank].join(1)
            summary = f"its process ended with status {self._processes[rank].exitcode}"
            return Outcome("CRASHED", None, summary, self._printed(rank))
        if error is None:
            return Outcome("passed", value)
        return Outcome("FAILED", None, error, f"{self._printed(rank)}\n{_end_of(trace)}".strip("\n"))

    def _printed(self, rank: int) -> str:
        """The end of its output, and the innermost calls of the last stack in it, which is the main thread's."""
        output, *stacks = self._logs[rank].read_text(errors="replace").split(_STACK)
        calls = [_STACK, *stacks[-1].strip("\n").splitlines()[:_LINES]] if stacks else []
        return "\n".join([_end_of(output), *(call[:300] for call in calls)])


def _end_of(text: str) -> str:
    return "\n".join(line[:600] for line in text.splitlines()[-_LINES:])


def _serve(grid: Grid, rank: int, cards: int, port: int, log: Path, pipe: Connection) -> None:
    """The life of a rank. It ends by itself if the check is killed."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    sys.stdout = sys.stderr = output = log.open("a", buffering=1, encoding="utf-8")
    for descriptor in (1, 2):
        os.dup2(output.fileno(), descriptor)
    gc.freeze()  # or every collection would go through all that was imported
    enter_rank(rank, grid.ranks, port)
    os.environ["NODE_RANK"] = "0"
    if cards < grid.ranks:
        os.environ.update({name: value.format(rank=rank) for name, value in SHARING.items()})
    while os.getppid() == parent.pid:
        if pipe.poll(1):
            function, folder, deadline = pipe.recv()
            with _last_words(output, deadline - time.monotonic()):
                answer = _attempt(function, Lab(grid, rank, cards, folder))
            pipe.send_bytes(answer)
    os._exit(1)


@contextmanager
def _last_words(output: TextIO, seconds: float) -> Iterator[None]:
    """The stack is printed on a crash, and shortly before the time is up. Soon after that the process ends."""
    faulthandler.enable(output, all_threads=False)  # for each step, since a Trainer resets all signal handlers
    faulthandler.dump_traceback_later(max(seconds - 1, 0.1), file=output)
    signal.alarm(max(int(seconds), 0) + 20)
    yield
    signal.alarm(0)
    faulthandler.cancel_dump_traceback_later()
    faulthandler.disable()


def _attempt(function: Callable[[Lab], Any], lab: Lab) -> bytes:
    try:
        lab.prepare()
        torch.save((function(lab), None, None), answer := io.BytesIO())
        torch.load(io.BytesIO(answer.getvalue()), map_location="cpu")  # it refuses all but ordinary tensors and values
    except BaseException as error:
        torch.save((None, f"{type(error).__name__}: {error}", traceback.format_exc()), answer := io.BytesIO())
    return answer.getvalue()
