"""Keeps every contender's Trainer alive and lets them run a few steps in turn, so that noise meets all alike."""

import logging
import multiprocessing
import os
import resource
import socket
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import lightning as L
import torch
from contenders import RANKS, Contender
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode
from workloads import Classifier, Workload

from lightning_mp._compat.frames import with_room

QUIET: dict[str, Any] = dict.fromkeys(
    ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
)
_WARM_UP = 4  # steps, whose losses are compared
_SQUARE, _PRODUCTS = 2048, 2
PEAK = Contender(lambda work: (Classifier(work.build()), None), processes=1, connected=False)  # it only multiplies


class _Turns(L.Callback):
    """Reports after each turn and waits to be told the length of the next."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe, self._left, self._start, self._losses = pipe, _WARM_UP, 0.0, list[float]()

    def on_train_batch_end(self, trainer: L.Trainer, module: Any, outputs: Any, *_: Any) -> None:
        if len(self._losses) < _WARM_UP:
            self._losses.append(outputs["loss"].item())
        self._left -= 1
        if not self._left:
            seconds = time.perf_counter() - self._start
            self._pipe.send((seconds, self._losses, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024))
            self._left = self._pipe.recv()
            self._start = time.perf_counter()


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def enter_rank(rank: int, ranks: int, port: int) -> None:
    if ranks > 1:
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": ranks, "RANK": rank, "LOCAL_RANK": rank}
        os.environ.update({name: str(value) for name, value in place.items()})
    warnings.simplefilter("ignore")
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)


def on_ranks(ranks: int, function: Callable, *args: Any) -> list[Any]:
    """Each rank runs `function(rank, ranks, port, *args, results)`, and puts one item into `results`."""
    fork, port = multiprocessing.get_context("fork"), free_port()
    results = fork.SimpleQueue()
    processes = [fork.Process(target=function, args=(rank, ranks, port, *args, results)) for rank in range(ranks)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    if any(process.exitcode for process in processes):
        raise SystemExit("A rank failed.")
    return [results.get() for _ in processes]


def _train(work: Workload, contender: Contender, rank: int, port: int, pipe: Connection) -> None:
    devices = contender.processes if contender.connected else 1
    enter_rank(rank, devices, port)
    os.environ["OMP_NUM_THREADS"] = str(RANKS // contender.processes)
    torch.set_num_threads(RANKS // contender.processes)
    # The one batch is soon learned by heart. Its gradients are then subnormal, and Intel's CPUs ten times as slow.
    torch.set_flush_denormal(True)
    torch.manual_seed(0)
    module, strategy = contender.prepare(work)
    batch = tuple(t.chunk(RANKS)[rank].clone() if contender.splits_batch else t for t in work.batch())
    flags = {"use_distributed_sampler": False, "max_epochs": 1, "callbacks": [_Turns(pipe)], **QUIET}
    trainer = L.Trainer(accelerator="cpu", devices=devices, strategy=strategy, **flags)
    # This package's Trainer calls make that room by themselves. Without it, the others' speed would depend on luck.
    with_room(trainer.fit, module, DataLoader([batch] * 100_000, batch_size=None))  # type: ignore[arg-type]


def _multiply(work: Workload, pipe: Connection) -> None:
    """Reports the time that the products of a turn would take at the rate of a large square one, on both cores."""
    torch.set_num_threads(RANKS)
    with FlopCounterMode(display=False) as counter:
        Classifier(work.build()).training_step(work.batch()).backward()
    a, b, out = torch.randn(3, _SQUARE, _SQUARE)
    steps = 1
    while True:
        start = time.perf_counter()
        for _ in range(_PRODUCTS):
            torch.mm(a, b, out=out)
        rate = _PRODUCTS * 2 * _SQUARE**3 / (time.perf_counter() - start)
        pipe.send((steps * counter.get_total_flops() / rate, [], 0.0))
        steps = pipe.recv()


@dataclass
class Result:
    milliseconds: list[float] = field(default_factory=list)  # a step, in each turn
    losses: list[float] = field(default_factory=list)
    megabytes: float = 0.0  # peak resident memory of the largest rank


def race(work: Workload, contenders: dict[str, Contender], turns: int) -> dict[str, Result]:
    fork, processes = multiprocessing.get_context("fork"), []
    pipes: dict[str, list[Connection]] = {name: [] for name in contenders}
    results = {name: Result() for name in contenders}
    try:
        for name, contender in contenders.items():
            port = free_port()
            for rank in range(contender.processes):
                ours, theirs = fork.Pipe()
                task = partial(_multiply, work) if contender is PEAK else partial(_train, work, contender, rank, port)
                processes.append(fork.Process(target=task, args=(theirs,)))
                processes[-1].start()
                theirs.close()
                pipes[name].append(ours)
            losses = [pipe.recv()[1] for pipe in pipes[name]]
            results[name].losses = [sum(step) / len(step) for step in zip(*losses)]
        for _ in range(turns):
            for name, result in results.items():
                for pipe in pipes[name]:
                    pipe.send(work.steps)
                seconds, _, megabytes = zip(*(pipe.recv() for pipe in pipes[name]))
                result.milliseconds.append(1000 * max(seconds) / work.steps)
                result.megabytes = max(megabytes)
    finally:
        for process in processes:
            process.kill()
            process.join()
    return results
