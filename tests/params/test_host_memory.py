"""The memory limits of cgroups, on a fake /proc and /sys, and the comparison of the hosts."""

import math
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from ranks import on_mesh, rank

from lightning_mp.comm.group import Group
from lightning_mp.params import host_memory

V1 = "36 32 0:33 {} /sys/fs/cgroup/memory rw,relatime shared:9 - cgroup cgroup rw,memory\n"
V2 = "42 32 0:39 {} /sys/fs/cgroup rw,relatime - cgroup2 cgroup2 rw\n"
LAYOUTS = {  # /proc/self/cgroup, the mounts, and the files under /sys/fs/cgroup
    "a SLURM job's limit is on an ancestor": (
        "0::/job_7/step_0/task_1",
        V2.format("/"),
        {"job_7/step_0/task_1/memory.max": "max", "job_7/step_0/memory.max": 9, "job_7/memory.max": 5}
        | {"job_8/memory.max": 1},
    ),
    "version 1 beside version 2": (
        "5:cpu,cpuacct:/other\n4:memory:/slurm/job_7/step_0\n0::/",
        V1.format("/") + V2.format("/").replace("fs/cgroup", "fs/cgroup/unified"),
        {"memory/slurm/job_7/memory.limit_in_bytes": 5, "memory/memory.limit_in_bytes": 2**63 - 4096}
        | {"memory/other/memory.limit_in_bytes": 1},
    ),
    "a container with a cgroup namespace": ("0::/", V2.format("/"), {"memory.max": 5}),
    "a container that mounts its own cgroup": (
        "4:memory:/docker/abc/inner",
        V1.format("/docker/abc"),
        {"memory/memory.limit_in_bytes": 9, "memory/inner/memory.limit_in_bytes": 5},
    ),
    "a container that hides the ancestor": (
        "4:memory:/pod/abc",
        V1.format("/pod/abc"),
        {"memory/memory.limit_in_bytes": 9, "memory/memory.stat": "cache 0\nhierarchical_memory_limit 5"},
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_lowest_limit_of_the_process_counts(layout):
    assert host_memory.container_limit(Path()) == math.inf
    cgroups, mounts, files = LAYOUTS[layout]
    files = {f"sys/fs/cgroup/{name}": value for name, value in files.items()}
    for name, value in (files | {"proc/self/cgroup": cgroups, "proc/self/mountinfo": mounts.strip()}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{value}\n")
    assert host_memory.container_limit(Path()) == 5


def test_the_ranks_of_a_host_share_its_limit():
    def work(mesh):
        host_memory.socket = SimpleNamespace(gethostname=lambda: "aba"[rank()])
        host_memory.psutil.Process.memory_info = lambda _: SimpleNamespace(rss=100)
        host_memory._growth, host_memory.container_limit = int, lambda: 1000
        return [host_memory.lack_of_room([needed[rank()]], mesh.world) for needed in ([300, 800, 400], [300, 800, 450])]

    assert on_mesh(3, work) == [[None, (750, 800)]] * 3


def test_the_comparison_runs_as_many_lines_for_any_number_of_ranks():
    def lines(world):
        events = []

        def trace(frame, *_):
            events.append(frame.f_code.co_filename == host_memory.__file__)
            return trace

        sys.settrace(trace)
        try:
            host_memory.lack_of_room([], world)
        finally:
            sys.settrace(None)
        return sum(events)

    assert lines(Group.fake(8)) == lines(Group.fake(1024)) > 0
