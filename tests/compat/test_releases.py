"""Other releases of torch, other systems, and a checkout with nothing optional installed."""

import gc
import importlib
import os
import runpy
import signal
import subprocess
import sys
import threading
import time
import warnings
from importlib import resources
from unittest.mock import patch

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lab import QUIET, Lab, Task, assert_same, matches_one_device, mlp
from lightning.pytorch.accelerators import CPUAccelerator, MPSAccelerator
from ranks import alone, errors
from torch import nn
from torch.overrides import TorchFunctionMode

import lightning_mp
from lightning_mp import HybridParallelStrategy
from lightning_mp._compat import checkout, dispatch, releases, systems, torch_patches
from lightning_mp.comm import ops
from lightning_mp.params.optimizer import updates
from lightning_mp.run import probes
from lightning_mp.tensor import bypasses, custom_functions, fallback, mirrors

FUTURE = "3.0.0.dev1+cpu"
REMEDY = r'pip install "torch>=2\.11,<2\.\d+"'


def imported_anew():
    ops.LIBRARY._destroy()  # an operator can be defined only once
    for name in [name for name in sys.modules if name.partition(".")[0] == "lightning_mp"]:
        del sys.modules[name]
    return importlib.import_module("lightning_mp")


def test_the_probes_hold_and_leave_no_trace():
    def work():
        gc.collect()  # the sharded tensors of earlier tests in this process
        before = torch.get_rng_state(), id(nn.TransformerEncoder.forward)
        with torch.inference_mode(), torch.autocast("cpu"), warnings.catch_warnings(action="error"):
            probes.run_probes()
        assert_same((torch.get_rng_state(), id(nn.TransformerEncoder.forward)), before)

    alone(work)


def passing_through(function):
    return function


BREAKAGES = {
    "patching torch": lambda: delattr(torch_patches.vmap, "_flat_vmap"),
    "borrowed memory": lambda: setattr(torch, "_lazy_clone", lambda tensor: tensor),
    "swapping a tensor's contents": lambda: setattr(torch._C, "_swap_tensor_impl", lambda *_: None),
    "a function without a rule": lambda: setattr(fallback._Gathered, "write_back", lambda _: None),
    "`.data`": lambda: setattr(bypasses, "_assigning", passing_through),
    "raw memory": lambda: setattr(mirrors.Mirror, "flush", lambda _: None),
    "the error from `data_ptr`": lambda: setattr(torch._C, "_set_throw_on_mutable_data_ptr", lambda _: None),
    "a storage's count of users": lambda: setattr(torch._C, "_storage_Use_Count", lambda _: 2),
    "the patch of autograd.Function": lambda: setattr(custom_functions, "replace_function_apply", lambda *_: None),
    "the patch of torch.func": lambda: setattr(bypasses, "gathering", passing_through),
    "selective checkpointing": lambda: setattr(torch._C, "_len_torch_dispatch_stack", lambda: 0),
    "dropout": lambda: setattr(torch._VF, "dropout", lambda x, p, train: x * (torch.rand_like(x) >= p) / (1 - p)),
}


@pytest.mark.parametrize("name", BREAKAGES)
def test_a_probe_names_what_is_broken(name):
    def work():
        gc.collect()  # the sharded tensors of earlier tests in this process, and so their patches
        BREAKAGES[name]()
        with pytest.raises(RuntimeError, match=f"(?s)the check of {name} has failed.*{REMEDY}"):
            probes.run_probes()

    alone(work)


def test_a_newer_torch_warns_once_and_trains_as_ever():
    def scenario(lab):
        torch.__version__ = FUTURE
        probes.check_torch.cache_clear()
        with warnings.catch_warnings(record=True, action="always") as caught:
            result = [lab.fit(Task(mlp(nn.Dropout(0.3)))) for _ in range(2)]
        notices = [each for each in caught if f"and this is {FUTURE}" in str(each.message)]
        assert len(notices) == (lab.mp is not None and os.environ["RANK"] == "0")
        return result

    matches_one_device(scenario, 2)


def test_a_newer_torch_that_fails_a_probe_stops_every_rank():
    def work():
        torch.__version__ = FUTURE
        probes.check_torch.cache_clear()
        BREAKAGES["the error from `data_ptr`"]()
        Lab(2).fit(Task(mlp()))

    assert all(f"cannot run on torch {FUTURE}" in error and "data_ptr" in error for error in errors(2, work))


@pytest.mark.parametrize(
    ("version", "remove", "reason"),
    [
        ("2.9.1+cu128", lambda: None, "too old"),
        (FUTURE, lambda: delattr(torch._C, "_is_alias_of"), "_is_alias_of"),
        (FUTURE, lambda: delattr(torch.utils._python_dispatch, "_pop_mode_temporarily"), "_pop_mode_temporarily"),
        (FUTURE, lambda: sys.modules.update({"torch._functorch.pyfunctorch": None}), "pyfunctorch"),
    ],
    ids=["old", "attribute", "name", "module"],
)
def test_importing_explains_a_torch_that_cannot_work(version, remove, reason):
    def work():
        torch.__version__ = version
        remove()
        with pytest.raises(ImportError, match=f"cannot run on torch.*{reason}.*{REMEDY}"):
            imported_anew()

    alone(work)


def test_a_missing_package_is_not_blamed_on_torch(monkeypatch):
    monkeypatch.setattr(torch, "__version__", FUTURE)
    with pytest.raises(ModuleNotFoundError, match="^No module"), releases.explained_imports():
        importlib.import_module("a_missing_package")


@pytest.mark.parametrize(("function", "inner"), [(nn.init.constant_, "fill_"), (F.softmax, "softmax")])
def test_a_body_runs_where_torch_cannot_redispatch(function, inner, monkeypatch):
    class Notes(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    monkeypatch.delattr(torch.overrides, "redispatch_function", raising=False)
    seen, x = [], torch.zeros(2)
    with Notes():
        got = dispatch.run_body(function, (x, 0), {})
    assert getattr(torch.Tensor, inner) in seen and function not in seen
    assert_same(got, function(x, 0))


def test_an_adam_with_an_unknown_option_keeps_its_own_kernel():
    optimizer = torch.optim.AdamW([torch.zeros(1)])
    assert updates.leaves_kernel_open(optimizer, optimizer.param_groups[0])
    optimizer.defaults["cautious"] = True
    assert not updates.leaves_kernel_open(optimizer, optimizer.param_groups[0])


def test_only_the_command_needs_hydra():
    def work():
        optional = ("hydra", "omegaconf", "jsonargparse")
        sys.modules.update(dict.fromkeys([*optional, *(name for name in sys.modules if name.startswith(optional))]))
        package = imported_anew()
        assert package.advice.machine.Machine.of("nvlink").flops == 5e13
        assert package.integrations.trainer.launch.default_start_method(False) == "popen"
        with pytest.raises(SystemExit, match="pip install hydra-core"):
            runpy.run_module("lightning_mp", run_name="__main__")

    alone(work)


def test_a_checkout_has_its_configs_and_its_children_find_it(monkeypatch):
    assert resources.files("lightning_mp.configs") == checkout.CONFIGS
    monkeypatch.delenv("PYTHONPATH")
    find = [sys.executable, "-c", "import importlib.util as u; print(u.find_spec('lightning_mp').origin)"]
    assert subprocess.check_output(find, env=checkout.child_environment(), text=True).strip() == lightning_mp.__file__


@pytest.mark.parametrize("can_aim", [True, False], ids=["posix", "windows"])
def test_a_timer_interrupts_the_main_thread(can_aim):
    def work():
        if not can_aim:
            del signal.pthread_kill
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.01, systems.signal_main_thread, (signal.SIGINT,)).start()
            for _ in range(3000):
                time.sleep(0.01)

    alone(work)


@patch.object(MPSAccelerator, "is_available", lambda *_: True)
def test_apple_silicon_runs_on_the_cpu():
    for strategy in (HybridParallelStrategy(model_parallel_size=2), "lightning_mp"):
        with pytest.warns(UserWarning, match="runs on the CPU"):
            trainer = L.Trainer(devices=4, strategy=strategy, **QUIET)
        assert isinstance(trainer.accelerator, CPUAccelerator) and trainer.num_devices == 4
    for flags in ({"accelerator": "mps", "strategy": HybridParallelStrategy()}, {"strategy": "ddp"}):
        with pytest.raises(ValueError, match="MPS accelerator"):
            L.Trainer(**flags, **QUIET)
