"""Measures this machine's rates, with all ranks busy at once, as they are in training."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from datetime import timedelta
from functools import cache
from pathlib import Path

import torch
import torch.distributed as dist
from lightning.fabric.utilities.data import _num_cpus_available
from torch import nn

from lightning_mp.advice.machine import Machine
from lightning_mp.advice.meter import Meter, Work
from lightning_mp.comm.grid import Grid
from lightning_mp.comm.group import Group
from lightning_mp.strategy.updates import PIECE

_SECONDS = 0.25  # for each rate
_MOST_RANKS = 8
_HELD_BY_AN_IDLE_RANK = 400e6


def _memory(device: torch.device, ranks: int) -> float:
    if device.type != "cpu":
        return torch.get_device_module(device).get_device_properties(device).total_memory
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for limit in map(Path, ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")):
        if limit.is_file() and limit.read_text().strip().isdigit():
            total = min(total, int(limit.read_text()))
    return total / ranks - _HELD_BY_AN_IDLE_RANK


def _timed(function: Callable[[], object], world: Group, device: torch.device) -> float:
    """The median time of a call. The ranks begin each call together, and the slowest counts."""
    times: list[float] = []
    while len(times) < 4 or sum(times[1:]) < _SECONDS:
        start = time.perf_counter()
        function()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        times.append(max(world.gather_objects(time.perf_counter() - start, "measuring the machine")))
    return statistics.median(times[1:])


def _passes(net: nn.Module, shape: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> Callable[[], object]:
    net, x = net.to(device, dtype), torch.randn(shape, device=device, dtype=dtype, requires_grad=True)
    grad = torch.randn_like(net(x))
    return lambda: torch.autograd.grad(net(x), [x, *net.parameters()], grad)


def _update(device: torch.device, scale: int) -> Callable[[], object]:
    weights = [torch.randn(PIECE * scale, device=device, dtype=torch.float32) for _ in range(16)]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    return torch.optim.AdamW(weights, foreach=False).step


def _work(make: Callable[[torch.device], Callable[[], object]]) -> Work:
    function, meter = make(torch.device("meta")), Meter()
    function()
    with meter:
        function()
    return meter.work


@torch.inference_mode(False)
@torch.enable_grad()
def measure(world: Group, node: Group, device: torch.device) -> Machine:
    """Collective. `node` has the ranks of this host."""
    cpu, single = device.type == "cpu", torch.float32
    scale = 1 if cpu else 8

    def rate(make: Callable[[torch.device], Callable[[], object]], quantity: str) -> float:
        return getattr(_work(make), quantity) / _timed(make(device), world, device)

    def dense(dtype: torch.dtype, rows: int) -> float:
        width = 1024 * scale
        return rate(lambda on: _passes(nn.Linear(width, width, device=on), (rows, width), on, dtype), "flops")

    def link(group: Group) -> tuple[float, float]:
        small, large = (torch.zeros(size, device=device, dtype=single) for size in (64, scale << 20))
        first, second = (_timed(lambda t=t: group.sum_(t, "measuring the link"), world, device) for t in (small, large))  # type: ignore[misc]
        return first / max(group.size - 1, 1).bit_length(), 2 * (1 - 1 / max(group.size, 2)) * large.nbytes / second

    with torch.random.fork_rng(devices=[] if cpu else [device]):
        tiny = nn.Sequential(*(layer for _ in range(8) for layer in (nn.Linear(4, 4), nn.GELU())))
        operations = _work(lambda on: _passes(nn.Sequential(nn.Linear(4, 4), nn.GELU()), (4, 4), on, single)).operations
        inside = link(node)
        between = inside if node.size == world.size else link(world)
        machine = Machine(
            flops=dense(single, 128 * scale**2),
            half_flops=dense(torch.bfloat16, 2 if cpu else 128 * scale**2),  # some CPUs take seconds for more
            memory_bandwidth=rate(lambda on: _passes(nn.GELU(), (scale, scale << 20), on, single), "bytes"),
            operation_seconds=_timed(_passes(tiny, (4, 4), device, single), world, device) / (8 * operations),
            memory=_memory(device, node.size),
            node_size=node.size,
            latency=inside[0],
            bandwidth=inside[1],
            network_latency=between[0],
            network_bandwidth=between[1],
            convolution_flops=rate(
                lambda on: _passes(nn.Conv2d(64, 128, 3, padding=1), (8 * scale**2, 64, 16, 16), on, single),
                "convolution_flops",
            ),
            update_bandwidth=rate(lambda on: _update(on, scale**2), "bytes"),
            is_cpu=cpu,
            shares_memory=node.shares_memory(torch.empty(0, device=device)),
            is_measured=True,
        )
    return world.broadcast_object(machine, 0, "measuring the machine")


@cache
def measure_here(devices: int, shared_memory: bool) -> Machine:
    """In processes of their own. Devices beyond the GPUs present are taken to be like them; CPUs share the cores."""
    gpus, cores = torch.cuda.device_count(), _num_cpus_available()
    ranks = min(devices, gpus or max(cores, 2), _MOST_RANKS)
    if ranks == 1 < devices:
        raise ValueError("A link between GPUs cannot be measured on one. Name a link, such as 'nvlink' or 'pcie'.")
    environment = {**os.environ, "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(max(cores // devices, 1)))}
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "errors"), "w+") as errors:
        command = [
            sys.executable,
            "-c",
            f"from {__name__} import _rank; _rank()",
            folder,
            str(ranks),
            str(shared_memory),
        ]
        processes = [subprocess.Popen([*command, str(r)], env=environment, stderr=errors) for r in range(ranks)]
        try:
            failed = any(process.wait() for process in processes)
        finally:
            for process in processes:
                process.kill()
                process.wait()
        if failed:
            raise OSError(f"Could not measure this machine; name a link. {Path(errors.name).read_text()[-500:]}")
        machine = Machine(**json.loads(Path(folder, "machine").read_text()))
    if gpus:
        return machine
    crowd = max(devices / max(cores, ranks), 1)
    rates = ("flops", "half_flops", "convolution_flops", "memory_bandwidth", "update_bandwidth", "bandwidth")
    slower = {name: getattr(machine, name) / crowd for name in rates}
    slower |= {"operation_seconds": machine.operation_seconds * crowd, "latency": machine.latency * crowd}
    return replace(machine, node_size=devices, memory=_memory(torch.device("cpu"), devices), **slower)


def _rank() -> None:
    folder, ranks, shared_memory, rank = sys.argv[1], int(sys.argv[2]), sys.argv[3] == "True", int(sys.argv[4])
    device = torch.device("cuda", rank) if torch.cuda.device_count() else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    timeout, backend = timedelta(minutes=2), dist.get_default_backend_for_device(device)
    dist.init_process_group(backend, Path(folder, "store").as_uri(), timeout, ranks, rank)
    world = Grid.shared(ranks, 0, timeout, shared_memory).world
    machine = measure(world, world, device)
    if rank == 0:
        Path(folder, "machine").write_text(json.dumps(asdict(machine)))
    dist.destroy_process_group()
