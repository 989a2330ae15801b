"""Makes the test process cheap to fork, and does once what each forked rank would otherwise do for itself."""

import ctypes
import functools
import gc
import sys
import warnings
from pathlib import Path

import torch
import torch.nn.functional as F
from lab import ACCELERATOR, Lab, Task, mlp
from lightning.fabric.utilities import registry

from lightning_mp.tensor.context import TORCH_PATCHES

_MADV_COLLAPSE = 25


def prepare_for_forks():
    with warnings.catch_warnings(action="ignore"):
        _fill_caches()
    gc.collect()
    gc.freeze()  # Otherwise each collection in a fork walks, and so copies, every object that the imports have made.
    gc.set_threshold(700)  # the default, which startup/ has raised in a worker of xdist
    _use_huge_pages()


def _fill_caches():
    registry.entry_points = functools.cache(registry.entry_points)  # Each Trainer would read every package's metadata.
    Lab().trainer(accelerator="cpu").validate(Task(mlp()), Lab().loader(), verbose=False)
    TORCH_PATCHES.hold()  # They are undone at once.
    if ACCELERATOR == "cpu":  # The compiler would start CUDA, which does not survive a fork.
        # The first backward pass starts a thread for each device, and forks of such a process cannot run autograd.
        # It comes first, since in a CUDA build of torch the compiler registers a device even if there is no GPU.
        torch.ones((), requires_grad=True).backward()
        torch.compile(lambda x: F.gelu(x @ x.t()), backend="aot_eager", dynamic=True)(torch.ones(2, 3))
        torch.compiler.reset()


def _use_huge_pages():
    """Moves the present heap into huge pages, which halves the cost of a fork. Linux before 6.1 ignores it."""
    if sys.platform != "linux":
        return
    madvise = ctypes.CDLL(None).madvise
    for line in Path("/proc/self/maps").read_text().splitlines():
        addresses, permissions, _, _, _, *name = line.split()
        if permissions == "rw-p" and name in ([], ["[heap]"]):
            start, stop = (int(each, 16) for each in addresses.split("-"))
            madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), _MADV_COLLAPSE)
