import random
import sys
import warnings
from dataclasses import dataclass

import lightning as L
import numpy as np
import pytest
import torch
import torch.distributed as dist
from lab import Lab, Task, matches_one_device, mlp, regression, vectors
from lightning.pytorch.plugins.environments import LightningEnvironment
from ranks import on_mesh, rank
from torch import nn
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    random_split,
)

from lightning_mp.comm.health import RankError
from lightning_mp.run.batch import BatchBroadcast
from lightning_mp.run.loaders import Loaders

X, Y = vectors()[0]


class Noisy(Dataset):
    def __len__(self):
        return 11

    def __getitem__(self, index):
        return X[index] + torch.randn(10) * random.random() + np.random.rand(), Y[index]


class Stream(IterableDataset):
    def __iter__(self):
        return (Noisy()[index] for index in range(11))


@dataclass
class Labels:
    values: torch.Tensor
    names: list


def train(lab, module, loader, **flags):
    lab.trainer(max_epochs=2, use_distributed_sampler=True, **flags).fit(module, loader)
    return module.state_dict()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("stream", [False, True], ids=["shuffled", "iterable"])
def test_random_data_is_rank_zeros(stream, workers):
    def scenario(lab):
        random.seed(rank()), np.random.seed(rank()), torch.manual_seed(rank())
        if workers:
            L.seed_everything(3, workers=True, verbose=False)
        loader = DataLoader(Stream() if stream else Noisy(), 4, shuffle=not stream, num_workers=workers)
        return train(lab, Task(nn.Sequential(nn.Dropout(0.2), mlp())), loader)

    matches_one_device(scenario)


def test_a_draw_on_rank_zero_alone_does_not_part_the_ranks():
    def scenario(lab):
        draw = L.pytorch.callbacks.LambdaCallback(
            on_train_batch_start=lambda *_: rank() or torch.rand(3).sum() < 0 or None
        )
        return lab.fit(Task(nn.Sequential(mlp(), nn.Dropout(0.3), nn.LayerNorm(5))), callbacks=[draw])

    matches_one_device(scenario)


def test_nested_batches_of_varying_shapes():
    def loss(net, batch):
        assert batch["labels"].names == ["é"] * len(batch["x"][0]) and batch["none"] is None
        return regression(net, (batch["x"][0].mean(1), batch["labels"].values)) * float(batch["array"].sum())

    def scenario(lab):
        batches = [
            {"x": [torch.randn(10, 50 * n, n).permute(2, 1, 0)], "labels": Labels(Y[:n], ["é"] * n)}
            | {
                "none": None,
                "array": np.full(2, 0.1 * n),
                "empty": torch.empty(0, 3),
                "sparse": torch.eye(2).to_sparse(),
            }
            for n in (3, 1, 7)
        ]
        return train(lab, Task(mlp(), loss), DataLoader(batches, batch_size=None, collate_fn=lambda batch: batch))

    matches_one_device(scenario, 3)


def test_several_loaders():
    class Several(Task):
        def training_step(self, batch):
            return regression(self.net, batch["a"]) + regression(self.net, batch["b"])

        def validation_step(self, batch, index, dataloader_idx):
            super().validation_step(batch)

    def scenario(lab):
        L.seed_everything(1, verbose=False)
        module, trainer = Several(mlp()), lab.trainer(max_epochs=2, num_sanity_val_steps=1)
        loaders = {"a": DataLoader(Noisy(), 4, shuffle=True), "b": DataLoader(Stream(), 2)}
        trainer.fit(module, loaders, list(loaders.values()))
        return module.state_dict(), trainer.callback_metrics

    matches_one_device(scenario)


def test_a_step_that_takes_the_iterator():
    class Pulls(Task):
        def training_step(self, dataloader_iter):
            return regression(self.net, next(dataloader_iter)[0])

    matches_one_device(lambda lab: train(lab, Pulls(mlp()), DataLoader(Stream(), 4)) if L.seed_everything(1) else None)


def unseeded():
    return np.random.default_rng().normal()


class Jittered(Dataset):
    """Its labels show which samples it has."""

    def __init__(self, rows=slice(None), noise=unseeded):
        self.x, self.y, self.noise = X[rows], Y[rows], noise

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + self.noise(), self.y[index]

    def describe(self):
        return dist.get_rank()


class Streamed(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples())


def once(samples):
    """A stream that cannot start again."""
    iterator = (sample for sample in samples)
    return Streamed(lambda: iterator)


def batches_from(loader, mesh):
    """Through the check, as a loop would take them."""
    loaders = Loaders(BatchBroadcast(mesh.model, torch.device("cpu")), mesh.data)
    loaders.inspect(loader)
    return [loaders.share(batch, "training") for batch in loader]


def test_noise_is_told_from_data_that_is_split_by_rank():
    def work(mesh):
        mine, own_generator = slice(rank(), None, 2), np.random.default_rng()
        shuffled = RandomSampler(X, generator=torch.Generator().manual_seed(rank()))
        valid = [
            DataLoader(Jittered(), 4),
            DataLoader(Jittered(noise=own_generator.normal), 4, sampler=shuffled),
            DataLoader(Streamed(lambda: (Jittered()[i] for i in range(12))), 4),
            DataLoader(once(Jittered(noise=own_generator.normal)), 4),
        ]
        for loader in valid:
            torch.manual_seed(0)
            with warnings.catch_warnings(action="error"):
                labels = torch.cat([y for _, y in batches_from(loader, mesh)])
            assert torch.equal(labels.sort(0).values, Y.sort(0).values)
            state = torch.get_rng_state()
            torch.manual_seed(0), iter(loader)  # which draws the workers' seed
            assert torch.equal(state, torch.get_rng_state())
        split = [
            DataLoader(Jittered(mine), 2),
            DataLoader(Jittered(slice(rank(), None)), 1),
            DataLoader(TensorDataset(X, Y), 2, sampler=SubsetRandomSampler(range(12)[mine])),
            DataLoader(Streamed(lambda: (x + unseeded() for x in X[dist.get_rank() :: 2])), 2),
            DataLoader(once(X[mine]), 2),
            list(X[mine]),
        ]
        for loader in split:
            with pytest.raises(ValueError, match="data_parallel_rank"):
                batches_from(loader, mesh)

    on_mesh(2, work)


def test_data_that_each_process_has_drawn_is_rank_zeros_or_refused_if_it_may_be_a_slice():
    class Prepared(L.LightningDataModule):
        def prepare_data(self):
            torch.rand(3)

        def setup(self, stage):
            self.inputs = torch.randn(12, 10)

        def train_dataloader(self):
            return DataLoader(TensorDataset(self.inputs, Y), 4)

    def scenario(lab):
        torch.manual_seed(rank())
        drawn = train(lab, Task(mlp()), DataLoader(random_split(TensorDataset(X, Y), [9, 3])[0], 3))
        lab.trainer().fit(prepared := Task(mlp()), Prepared())
        if lab.mp:  # its launcher has told it the rank
            torch.manual_seed(rank())
            with pytest.raises((ValueError, RankError), match="gives each rank other samples"):
                train(lab, Task(mlp()), DataLoader(Subset(TensorDataset(X, Y), range(rank(), 12, 2)), 3))
        return drawn, prepared.state_dict()

    matches_one_device(scenario)


def test_an_unseeded_script_that_has_read_its_rank_may_have_sliced_its_data_by_it():
    class Slices(Task):
        def train_dataloader(self):
            return DataLoader(TensorDataset(X[self.read_rank() :: 2], Y[rank() :: 2]), 3)

    def fit(lab, read_rank):
        torch.manual_seed(rank())
        trainer = lab.trainer()
        module.read_rank = read_rank
        trainer.fit(module)

    def scenario(lab):
        LightningEnvironment.creates_processes_externally = False  # as if Lightning had started the ranks
        type(lab.trainer().strategy.launcher)._call_children_scripts = lambda launcher: None
        sys.modules["lightning.pytorch.strategies.launchers.subprocess_script"]._launch_process_observer = id
        for read_rank in (lambda: module.global_rank, lambda: module.local_rank, lambda: dist.get_rank()):
            with pytest.raises((ValueError, RankError), match="gives each rank other samples"):
                fit(lab, read_rank)
        fit(lab, rank)

    module = Slices(mlp())
    Lab(2).run(scenario)
