"""Measures this machine's rates, with all ranks busy at once, as they are in training."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from datetime import timedelta
from functools import cache, partial
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch import nn

from lightning_mp._compat.checkout import child_environment
from lightning_mp._compat.trainer.internals import usable_cores
from lightning_mp.advice.machine import Machine
from lightning_mp.advice.meter import FRESH_BYTES, Meter, Work
from lightning_mp.comm.group import Group
from lightning_mp.comm.process_mesh import ProcessMesh
from lightning_mp.params.host_memory import container_limit

Probe = Callable[[], object]

_SECONDS = 3.0
_MOST_RANKS = 8
_HELD_BY_AN_IDLE_RANK = 400e6


def _memory(device: torch.device, ranks: int) -> float:
    if device.type != "cpu":
        return torch.get_device_module(device).get_device_properties(device).total_memory
    return min(psutil.virtual_memory().total, container_limit()) / ranks - _HELD_BY_AN_IDLE_RANK


def _timed(probes: dict[str, Probe], world: Group, device: torch.device) -> dict[str, float]:
    """Returns each probe's median time on the slowest rank. Probes take turns, so that a busy moment spoils none."""
    times: dict[str, list[float]] = {name: [] for name in probes}
    while len(times["dense"]) < 4 or sum(sum(each[1:]) for each in times.values()) < _SECONDS:
        for name, probe in probes.items():
            start = time.perf_counter()
            probe()
            if device.type != "cpu":
                torch.accelerator.synchronize(device)
            times[name].append(max(world.gather_objects(time.perf_counter() - start, "measuring the machine")))
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def _passes(net: nn.Module, shape: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> Probe:
    """Returns a probe that runs the forward and backward passes of `net`."""
    net, x = net.to(device, dtype), torch.randn(shape, device=device, dtype=dtype, requires_grad=True)
    grad = torch.randn_like(net(x))
    return lambda: torch.autograd.grad(net(x), [x, *net.parameters()], grad)


def _probes(on: torch.device, scale: int) -> dict[str, Probe]:
    """Returns a small workload for each rate. `scale` is 1 on a CPU, and larger to keep a GPU busy."""
    width, rows, single = 1024 * scale, 256 * scale, torch.float32
    half_rows = 1 if scale == 1 else rows  # A CPU without bfloat16 instructions is very slow at it.
    tiny = nn.Sequential(*(layer for _ in range(8) for layer in (nn.Linear(4, 4), nn.GELU())))
    blocks = torch.randn(6, scale**2 << 20, device=on, dtype=single).unbind()
    gelu_backward = torch.ops.aten.gelu_backward.grad_input
    return {
        "dense": _passes(nn.Linear(width, width, device=on), (rows, width), on, single),
        "half": _passes(nn.Linear(width, width, device=on), (half_rows, width), on, torch.bfloat16),
        "convolution": _passes(nn.Conv2d(64, 128, 3, padding=1), (8 * scale**2, 64, 16, 16), on, single),
        "plain": lambda: [torch.add(a, b, out=c) for a, b, c in (blocks[:3], blocks[3:])],
        "costly": lambda: [
            torch.ops.aten.gelu.out(blocks[0], out=blocks[2]),
            gelu_backward(*blocks[3:5], grad_input=blocks[5]),
        ],
        "fresh": lambda: torch.ones(FRESH_BYTES // 4, device=on, dtype=single),
        "tiny": _passes(tiny, (4, 4), on, single),
    }


def _work(probe: Probe) -> Work:
    probe()
    with Meter() as meter:
        probe()
    return meter.work


@torch.inference_mode(False)
@torch.enable_grad()
def measure(world: Group, node: Group, device: torch.device) -> Machine:
    """Measures the ranks of `world`, which must all call it. `node` has the ranks of this host."""
    cpu = device.type == "cpu"
    scale, groups = 1 if cpu else 8, dict.fromkeys((node, world))
    small, large = (torch.zeros(size, device=device, dtype=torch.float32) for size in (64, scale << 20))
    with torch.random.fork_rng(devices=[] if cpu else [device]):
        work = {name: _work(probe) for name, probe in _probes(torch.device("meta"), scale).items()}
        sums = {
            f"{g.size} {len(t)}": partial(g.all_reduce, t, "measuring the link") for g in groups for t in (small, large)
        }
        seconds = _timed(_probes(device, scale) | sums, world, device)

    def link(group: Group) -> tuple[float, float]:
        """Returns the latency of one hop of a tree, and the bandwidth of a ring."""
        for_small, for_large = (seconds[f"{group.size} {len(t)}"] for t in (small, large))
        hops, sent = max(group.size - 1, 1).bit_length(), 2 * (1 - 1 / max(group.size, 2)) * large.nbytes
        return for_small / hops, sent / for_large

    bandwidth = work["plain"].bytes / seconds["plain"]

    def rate(name: str, amount: float) -> float:
        """Returns `amount` per second, without the time for memory traffic, which the cost model adds separately."""
        return amount / max(seconds[name] - work[name].bytes / bandwidth, seconds[name] / 4)

    latency, node_bandwidth = link(node)
    network_latency, network_bandwidth = link(world)
    machine = Machine(
        flops=rate("dense", work["dense"].flops),
        half_flops=rate("half", work["half"].flops),
        memory_bandwidth=bandwidth,
        operation_seconds=seconds["tiny"] / work["tiny"].operations,
        memory=_memory(device, node.size),
        node_size=node.size,
        latency=latency,
        bandwidth=node_bandwidth,
        network_latency=network_latency,
        network_bandwidth=network_bandwidth,
        convolution_flops=rate("convolution", work["convolution"].convolution_flops),
        costly_rate=rate("costly", work["costly"].costly_elements),
        fresh_bandwidth=rate("fresh", FRESH_BYTES) if cpu else None,
        is_cpu=cpu,
        shares_memory=node.shares_memory(small),
        is_measured=True,
    )
    return world.broadcast_object(machine, 0, "measuring the machine")


@cache
def measure_here(devices: int, shared_memory: bool) -> Machine:
    """Measures in new processes. Missing GPUs are assumed to be like those present, and CPU ranks share the cores."""
    gpus, cores = torch.cuda.device_count(), usable_cores()
    ranks = min(devices, gpus or max(cores, 2), _MOST_RANKS)
    if ranks == 1 < devices:
        raise ValueError("A link between GPUs cannot be measured on one. Name a link, such as 'nvlink' or 'pcie'.")
    environment = {"OMP_NUM_THREADS": str(max(cores // devices, 1)), **child_environment()}
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "errors"), "w+") as errors:
        code = f"from {__name__} import _rank; _rank()"
        command = [sys.executable, "-c", code, folder, str(ranks), str(shared_memory)]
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
    rates = [name for name in vars(machine) if name.endswith(("flops", "rate", "bandwidth"))]
    rates.remove("network_bandwidth")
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
    world = ProcessMesh.shared(ranks, 0, timeout, shared_memory, device).world
    machine = measure(world, world, device)
    if rank == 0:
        Path(folder, "machine").write_text(json.dumps(asdict(machine)))
    dist.destroy_process_group()
