"""Scripts that were written for DDP take every process for a replica."""

import warnings
from itertools import chain
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lab import Lab, Task, matches_one_device, mlp, vectors
from lightning.pytorch.callbacks import BasePredictionWriter
from ranks import errors, rank
from torch.distributed import all_gather_object
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Sampler, TensorDataset

X, Y = (torch.cat(part)[:45] for part in zip(*vectors()))


def warnings_of(function):
    with warnings.catch_warnings(record=True, action="always") as caught:
        function()
    return [str(each.message) for each in caught if "replica" in str(each.message)]


class Resumable(DistributedSampler):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.start, self.lengths, self.stream = 3, [8, 16], torch.Generator().manual_seed(0)

    def __iter__(self):
        indices, self.start = list(super().__iter__())[self.start :], 0
        return iter(indices[::-1] if torch.rand((), generator=self.stream) < 0.5 else indices)


class StoresIndices(DistributedSampler):
    def __init__(self, *args):
        super().__init__(*args)
        self.buckets = {"all": list(super().__iter__())}

    def __iter__(self):
        return iter(self.buckets["all"])


class StoresLength(Sampler):
    def __init__(self, *args):
        self.inner = DistributedSampler(*args)
        self.length = len(self.inner)

    def __iter__(self):
        return iter(self.inner)

    def __len__(self):
        return self.length


@pytest.mark.parametrize(("mesh", "drop_last"), [((3, 1), True), ((2, 2), False)], ids=str)
def test_a_sampler_for_all_processes_gives_what_one_for_the_replicas_gives(mesh, drop_last):
    def scenario(lab):
        found = []
        for ranks, own in [(lab.world, rank()), (lab.replicas, lab.replica)]:
            torch.manual_seed(0)
            sampler = Resumable(X, ranks, own, drop_last=drop_last)
            found.append(lab.fit(Task(mlp()), DataLoader(TensorDataset(X, Y), 12, sampler=sampler), max_epochs=2))
        return [each["module"] for each in found]

    for by_rank, by_replica in Lab(*mesh).run(scenario):
        torch.testing.assert_close(by_rank, by_replica, rtol=0, atol=0)


@pytest.mark.parametrize("kind", [StoresIndices, StoresLength])
def test_a_sampler_that_cannot_be_split_anew_is_refused(kind):
    def work():
        Lab(2).fit(Task(mlp()), DataLoader(TensorDataset(X, Y), 6, sampler=kind(X, 2, rank())))

    assert all("splits the data 2 ways" in error for error in errors(2, work))


@pytest.mark.parametrize(
    ("mesh", "options", "sizes"),
    [((2, 1), {}, [2, 1]), ((1, 2), {}, [1, 2]), ((2, 2), {}, [2, 2]), ((2, 1), {"layerwise": True}, [2, 2])],
    ids=str,
)
def test_counting_processes_gets_one_warning_where_ranks_share_a_replica(mesh, options, sizes):
    class Data(L.LightningDataModule):
        def setup(self, stage):
            self.batch_size = 24 // self.trainer.world_size

        def train_dataloader(self):
            return lab.loader()

    class Counts(Task):
        def training_step(self, batch):
            strategy, self.counted = self.trainer.strategy, [torch.ones(()), torch.ones(())]
            dist.all_reduce(self.counted[0], group=strategy.model_parallel_group)
            dist.all_reduce(self.counted[1], group=strategy.data_parallel_group)
            dist.barrier()
            self.log("loss", loss := super().training_step(batch), sync_dist=True)
            if self.global_step > 1:
                all_gather_object([None] * self.trainer.world_size, "a result")
            return loss

    def scenario(lab):
        module, trainer = Counts(mlp()), lab.trainer()
        return warnings_of(lambda: trainer.fit(module, Data())), module.counted, trainer.world_size

    lab = Lab(*mesh, **options)
    said, counted, world_size = lab.run(scenario)[0]
    assert (counted, world_size) == (sizes, lab.world)
    assert len(said) == (0 if lab.replicas == lab.world else 2)
    for message, remedy in zip(said, ["data_parallel_size", "data_parallel_group"]):
        assert message.startswith(__file__)
        assert remedy in message


def test_a_prediction_writer_may_wait_for_the_others():
    class Writer(BasePredictionWriter):
        def write_on_epoch_end(self, trainer, module, predictions, indices):
            name = trainer.strategy.broadcast(f"parts of {trainer.global_rank} {trainer.num_devices}")
            torch.save(list(zip(chain(*indices[0]), torch.cat(predictions))), f"{name}.{trainer.global_rank}")
            trainer.strategy.barrier()
            if dist.is_initialized():
                dist.barrier()
            if trainer.is_global_zero:
                parts = [torch.load(path) for path in Path().glob(f"{name}.*")]
                self.merged = sorted(chain(*parts), key=lambda pair: pair[0]), module.net[1].weight.norm()

    def scenario(lab):
        trainer = lab.trainer(callbacks=[writer := Writer("epoch")], use_distributed_sampler=True)
        trainer.predict(Task(mlp()), DataLoader(TensorDataset(X), 5), return_predictions=False)
        return trainer.strategy.broadcast(getattr(writer, "merged", None))

    matches_one_device(scenario, 2, 2)


def test_a_stream_that_gives_every_replica_the_same_samples_gets_a_warning():
    class Stream(IterableDataset):
        def __init__(self, start, step):
            self.rows = slice(start, 40, step)

        def __iter__(self):
            return zip(X[self.rows], Y[self.rows])

    def scenario(lab):
        streams = Stream(0, 1), Stream(lab.replica, 2)
        return [warnings_of(lambda s=s: lab.trainer().fit(Task(mlp()), DataLoader(s, 5))) for s in streams]

    same, split = Lab(1, 2).run(scenario)[0]
    assert (len(same), split) == (1, [])
    assert "the same first batch" in same[0]
