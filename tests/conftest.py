import logging
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ["HF_HUB_OFFLINE"] = "1"  # No test needs the hub, and bitsandbytes would download a kernel from it.
# The checkout need not be installed, for this process or for those that the tests start.
sys.path.insert(0, str(Path(__file__).parents[1]))
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [sys.path[0], str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")])
)

# Otherwise gloo's thread interrupts the one that holds its lock, and then spins for the rest of its time slice.
if sys.platform == "linux":
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

import pytest
import torch
import torch._dynamo
import torch._inductor.compile_fx
import torch.export._trace
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("ranks", "lab")

import lightning_mp  # noqa: E402, F401  (ranks are forked from this process, so they need import nothing)

pytest_plugins = ["fake_cuda.plugin"]

torch.set_default_dtype(torch.float64)  # for the data that test files make when they are imported, too
settings.register_profile("quick", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("quick")
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job would ignore Ctrl-C
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
logging.getLogger("lightning.fabric").setLevel(logging.ERROR)


def pytest_collection_finish():
    from forking import prepare_for_forks

    prepare_for_forks()


@pytest.fixture(autouse=True)
def float64_in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    # The ranks of two tests outnumber the cores, so one that waits should soon sleep.
    monkeypatch.setattr("lightning_mp.comm.transports.shared_memory._YIELD_SECONDS", 3e-4)
    monkeypatch.setattr("lightning_mp.advice.measure._SECONDS", 0)  # Its fewest rounds will do.
