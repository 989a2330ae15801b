"""Runs a scenario on one device and on a mesh, and compares what it returns."""

import gc
import os
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from ranks import alone, rank, results
from torch import nn
from torch.utils.data import DataLoader

from lightning_mp import HybridParallelStrategy

ACCELERATOR = os.environ.get("LAB_ACCELERATOR", "cpu")  # "cuda" in a test with the mark `cuda`
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


def needs_jit(name):
    return pytest.mark.skipif(not hasattr(torch.jit, name), reason=f"this torch has no torch.jit.{name}")


def regression(net, batch):
    return F.mse_loss(net(batch[0]), batch[1])


def vectors(inputs=(10,), outputs=(5,), steps=4):
    """Global batches of 12 samples."""
    stream = torch.Generator().manual_seed(1)
    return [tuple(torch.randn(12, *shape, generator=stream) for shape in (inputs, outputs)) for _ in range(steps)]


def tokens(vocabulary=53, length=6, steps=4):
    stream = torch.Generator().manual_seed(1)
    return [(torch.randint(3, vocabulary, (12, length), generator=stream),) for _ in range(steps)]


def mlp(*between):
    return nn.Sequential(nn.LayerNorm(10), nn.Linear(10, 23), *(between or [nn.Tanh()]), nn.Linear(23, 5))


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.05, momentum=0.9)


class Net(nn.Module):
    """A function `(self, x)` and its parts."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def pair(function, **parts):
    return Net(function, up=nn.Linear(10, 23), down=nn.Linear(23, 5), **parts)


class Task(L.LightningModule):
    def __init__(self, net, loss=regression, optimizer=sgd):
        super().__init__()
        self.net, self.loss, self.make_optimizer = net, loss, optimizer

    def training_step(self, batch):
        return self.loss(self.net, batch)

    def validation_step(self, batch):
        self.log("val", self.loss(self.net, batch), sync_dist=True, batch_size=len(batch[0]))

    def test_step(self, batch):
        self.log("test", self.loss(self.net, batch), sync_dist=True, batch_size=len(batch[0]))

    def predict_step(self, batch):
        return self.net(batch[0])

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


class Lab:
    """Trainers for a mesh of `mp` × `dp` ranks, or without `mp` plain ones for one device."""

    def __init__(self, mp=None, dp=1, nodes=1, **options):
        self.mp, self.nodes, self.options = mp, nodes, options
        self.world = (mp or 1) * dp
        self.peers = 1 if options.get("layerwise") else mp or 1
        self.replicas = self.world // self.peers
        self.folder = Path("mesh" if mp else "alone")

    @property
    def replica(self):
        return rank() // self.peers

    def strategy(self, options):
        settings = {"model_parallel_size": self.mp, "min_shard_size": 0, "timeout": 60, **self.options}
        return HybridParallelStrategy(**{**settings, **dict(options)}) if self.mp else "auto"

    def trainer(self, options=(), **flags):
        usual = {"max_epochs": 1, "num_sanity_val_steps": 0, "use_distributed_sampler": False, "precision": "64-true"}
        self.last = L.Trainer(
            devices=self.world // self.nodes,
            num_nodes=self.nodes,
            strategy=self.strategy(options),
            default_root_dir=self.folder,
            **{"accelerator": ACCELERATOR, **QUIET, **usual, **flags},
        )
        return self.last

    def loader(self, batches=None):
        """This replica's part of each global batch."""
        if isinstance(batches, DataLoader):
            return batches
        parts = [tuple(t.chunk(self.replicas)[self.replica] for t in batch) for batch in batches or vectors()]
        return DataLoader(parts, batch_size=None)

    def fit(self, module, data=None, ckpt_path=None, **flags):
        """Train and validate. Returns the checkpoint as plain torch reads it, and this rank's module."""
        trainer, loader = self.trainer(**flags), self.loader(data)
        trainer.fit(module, loader, loader, ckpt_path=ckpt_path)
        trainer.save_checkpoint(self.folder / "end.ckpt")
        saved = torch.load(self.folder / "end.ckpt", "cpu", weights_only=True)
        trainer.strategy.barrier()
        return {
            "weights": saved["state_dict"],
            "optimizer": [optimizer["state"] for optimizer in saved["optimizer_states"]],
            "logged": dict(trainer.callback_metrics),
            "module": {name: tensor.clone() for name, tensor in module.state_dict().items()},
        }

    def run(self, scenario):
        return results(self.world, lambda: scenario(self), self.nodes)


def assert_same(got, want, tolerance=1e-9, where=""):
    if isinstance(want, (list, tuple)):
        assert len(got) == len(want), where
        got, want = dict(enumerate(got)), dict(enumerate(want))
    if isinstance(want, dict):
        assert set(got) == set(want), where
        for key in want:
            assert_same(got[key], want[key], tolerance, f"{where}/{key}")
    elif isinstance(want, (torch.Tensor, float)):
        got, want = torch.as_tensor(got), torch.as_tensor(want)
        assert (type(got), got.shape, got.dtype) == (type(want), want.shape, want.dtype), where
        error = (got.double() - want.double()).norm() / want.double().norm().clamp(min=1e-2)
        assert error <= tolerance, f"{where}: relative error {error:.1e}"
    else:
        assert got == want, where


def matches_one_device(scenario, mp=2, dp=1, tolerance=1e-9, **options):
    """`scenario(lab)` must return the same on every rank as on one device."""
    want = alone(lambda: scenario(Lab()))
    assert want is not None
    for got in Lab(mp, dp, **options).run(scenario):
        assert_same(got, want, tolerance)
    return want


def each_matches_one_device(scenarios, mp=2, dp=1, tolerance=1e-9, **options):
    """`matches_one_device` for scenarios by name, in one launch of the ranks. None may leave a library patched."""

    def run_all(*mesh, **options):
        found = {}
        for number, (name, scenario) in enumerate(scenarios.items()):
            if rank() == 0:
                print(f"Running {name!r} on {mesh or 'one device'}", flush=True)  # pytest shows it after a failure.
            lab = Lab(*mesh, **options)
            lab.folder /= str(number)
            gc.collect()  # The last scenario's sharded tensors end here, and with them the patches of torch.
            torch.manual_seed(0)
            found[name] = scenario(lab)
        return found

    want = alone(run_all)
    assert want and all(each is not None for each in want.values())
    for got in results(mp * dp, lambda: run_all(mp, dp, **options)):
        assert_same(got, want, tolerance)
