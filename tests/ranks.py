"""Runs a function in real processes, forked from the test's, that see each other as a launcher's ranks would."""

import atexit
import contextlib
import io
import multiprocessing
import os
import runpy
import secrets
import signal
import socket
import sys
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

from lightning_mp._compat.frames import with_room
from lightning_mp.comm.process_mesh import ProcessMesh
from lightning_mp.tensor.context import context_of

SECONDS = 180
_fork = multiprocessing.get_context("fork")


@dataclass
class Outcome:
    result: object = None
    error: str | None = "the process ended without a word"
    trace: str = ""


def free_port():
    """Below those that the system hands out, one of which another test's connection might get before it is used."""
    while True:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", 10_000 + secrets.randbelow(20_000)))
            return probe.getsockname()[1]


def _work(function, environment, pipe):
    os.environ.update(environment)
    try:
        outcome = Outcome(with_room(function), None)
    except BaseException as error:
        outcome = Outcome(None, f"{type(error).__name__}: {error}", traceback.format_exc())
    stored = io.BytesIO()
    torch.save(outcome, stored)
    pipe.send_bytes(stored.getvalue())
    sys.stdout.flush()
    if outcome.error is None:  # rank 0 holds the store, which the others may still need
        pipe.poll(SECONDS)
    os._exit(0)


def outcomes(world, function, nodes=1, linger=True):
    """What each rank returned or raised. With `linger`, a rank that has returned lives until all have."""
    common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": world}
    processes, pipes, found = [], [], [Outcome() for _ in range(world)]
    for rank in range(world):
        own = {**common, "RANK": rank, "LOCAL_RANK": rank % (world // nodes), "NODE_RANK": rank // (world // nodes)}
        environment = {name: str(value) for name, value in own.items()} if world > 1 else {}
        ours, theirs = _fork.Pipe()
        processes.append(_fork.Process(target=_work, args=(function, environment, theirs)))
        processes[-1].start()
        theirs.close()
        pipes.append(ours)
    waiting, deadline = list(pipes), time.monotonic() + SECONDS
    try:
        while waiting:
            ready = wait(waiting, deadline - time.monotonic())
            assert ready, f"ranks {[pipes.index(pipe) for pipe in waiting]} hang; the others: {found}"
            for pipe in ready:
                waiting.remove(pipe)
                try:
                    found[pipes.index(pipe)] = torch.load(io.BytesIO(pipe.recv_bytes()), "cpu", weights_only=False)
                except (EOFError, ConnectionResetError):
                    continue
                if not linger:
                    processes[pipes.index(pipe)].kill()
    finally:
        for process in processes:
            process.kill()
            process.join()
    return found


def results(world, function, nodes=1):
    found = outcomes(world, function, nodes)
    failed = sorted((each for each in found if each.error), key=lambda each: each.error.startswith("RankError"))
    if failed:
        raise AssertionError(failed[0].trace or failed[0].error)
    return [each.result for each in found]


def errors(world, function):
    """Every rank must raise."""
    found = [each.error for each in outcomes(world, function)]
    assert all(found), found
    return found


def alone(function):
    return results(1, function)[0]


def script(world, path, *words, before=lambda: None):
    """Runs a file as `world` ranks that a launcher has started, which spares each the imports. Returns its output."""

    def work():
        before()
        sys.argv = [str(path), *words]
        torch.set_default_dtype(torch.float32)
        with contextlib.redirect_stdout(output := io.StringIO()):
            runpy.run_path(str(path), run_name="__main__")
        return output.getvalue()

    return results(world, work)[0]


def python(*words, **environment):
    """Starts `python *words` in a fork, which spares it the imports. It leads a session and writes to "output"."""

    def work():
        os.setsid()
        os.environ.update(environment)
        with open("output", "a", buffering=1) as output:
            for stream in (1, 2):
                os.dup2(output.fileno(), stream)
        sys.stdout, sys.stderr = (os.fdopen(stream, "w", buffering=1) for stream in (1, 2))
        torch.set_default_dtype(torch.float32)
        atexit._clear()
        try:
            if words[0] == "-m":
                sys.argv = list(words[1:])
                runpy.run_module(words[1], run_name="__main__", alter_sys=True)
            else:
                sys.argv = list(map(str, words))
                runpy.run_path(sys.argv[0], run_name="__main__")
        finally:
            atexit._run_exitfuncs()

    process = _fork.Process(target=work)
    process.start()
    return process


def finished(process, status=0, seconds=SECONDS):
    """Waits for a result of `python`, and returns its output."""
    process.join(seconds)
    if process.exitcode is None:
        os.killpg(process.pid, signal.SIGKILL)
    output = Path("output").read_text()
    assert process.exitcode is not None and status in (None, process.exitcode), output
    return output


def rank():
    return int(os.environ.get("RANK", "0"))


def on_mesh(world, function, model_size=None, shared_memory=True, backend="gloo", device="cpu"):
    """`function(mesh)` on each rank, with no Trainer."""

    def work():
        own = torch.device("cuda", rank()) if device == "cuda" else torch.device(device)
        if own.type == "cuda":
            torch.cuda.set_device(own)
        dist.init_process_group(backend, device_id=own if backend == "nccl" else None)
        mesh = ProcessMesh.shared(model_size or world, 0, timedelta(seconds=60), shared_memory, own)
        context = context_of(mesh.model)  # noqa: F841  (as an engine holds it)
        return function(mesh)

    return results(world, work)
