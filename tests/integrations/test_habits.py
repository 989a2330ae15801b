"""Scripts that were written for DDP take every process for a replica."""

import os
import pickle
import statistics
import time
import warnings
from itertools import chain, count

import lightning as L
import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.distributed.nn.functional as distributed_nn
import torchmetrics
import yaml
from lab import Lab, Task, assert_same, matches_one_device, mlp, vectors
from lightning.pytorch.callbacks import BasePredictionWriter
from omegaconf import OmegaConf
from ranks import errors, free_port, rank
from torch.distributed import all_gather_object, get_world_size
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Sampler, TensorDataset

from lightning_mp._compat.patches import Patches
from lightning_mp.comm.group import Group
from lightning_mp.comm.health import RankError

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


class Data(L.LightningDataModule):
    def setup(self, stage):
        self.batch_size = 12 // self.trainer.world_size
        self.validation = DataLoader(TensorDataset(X, Y), 4, sampler=DistributedSampler(X, shuffle=False))
        self.validation_batches = len(self.validation)
        self.downloads = self.trainer.global_rank == 0

    def train_dataloader(self):
        sampler = DistributedSampler(X, self.trainer.world_size, self.trainer.global_rank)
        return DataLoader(TensorDataset(X, Y), self.batch_size, sampler=sampler)

    def val_dataloader(self):
        sampler = StoresIndices(X)  # as a library's own, it leaves the numbers to torch.distributed
        return [self.validation, DataLoader(TensorDataset(X, Y), 8 // dist.get_world_size(), sampler=sampler)]


class Scaled(Task):
    def configure_optimizers(self):
        trainer = self.trainer
        optimizer = torch.optim.SGD(self.parameters(), self.rate * trainer.num_devices * trainer.num_nodes)
        steps = len(trainer.datamodule.train_dataloader()) + trainer.datamodule.validation_batches
        return [optimizer], [
            {"scheduler": torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps), "interval": "step"}
        ]

    def training_step(self, batch):
        outputs = self.all_gather(self.net(batch[0]), sync_grads=True)
        if self.trainer.world_size > 1:
            outputs = outputs.flatten(0, 1)
        return super().training_step(batch) + outputs.view(len(batch[0]) * self.trainer.world_size, 5).std()

    def validation_step(self, batch, index, dataloader_idx):
        self.log("samples", float(len(batch[0])), reduce_fx="sum", sync_dist=True)
        self.log("batches", 1.0, reduce_fx="sum", sync_dist=True)

    def on_train_batch_end(self, output, batch, index):
        self.log("seen", float(len(batch[0]) * self.trainer.world_size), on_epoch=True, reduce_fx="sum")


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_script_that_counts_processes_gives_what_ddp_gives_on_a_device_for_each_replica(replicas):
    def scenario(lab):
        if lab.mp == 1:
            lab.strategy = lambda options: "ddp"
            os.environ.setdefault("MASTER_PORT", str(free_port()))
        trainer, module, data = lab.trainer(), Scaled(mlp()), Data()
        module.rate = 0.02 * trainer.world_size
        early = DistributedSampler(X, trainer.world_size, trainer.global_rank)
        assert not warnings_of(lambda: trainer.fit(module, data))
        assert data.downloads == (rank() == 0)
        return module.state_dict(), trainer.callback_metrics, list(early)

    want = Lab(1, replicas).run(scenario)
    for number, got in enumerate(Lab(2, replicas).run(scenario)):
        assert_same(got, want[number // 2])


@pytest.mark.parametrize(("options", "sizes"), [({}, [2, 1]), ({"layerwise": True}, [2, 2])], ids=str)
def test_a_collective_over_all_processes_keeps_its_meaning_and_gets_one_warning(options, sizes):
    class Counts(Task):
        def training_step(self, batch):
            strategy, self.counted = self.trainer.strategy, [torch.ones(()) for _ in range(3)]
            dist.all_reduce(self.counted[0], group=strategy.model_parallel_group)
            dist.all_reduce(self.counted[1], group=strategy.data_parallel_group)
            dist.barrier()
            if self.trainer.world_size > 0 and self.trainer.world_size != 0:  # a guard counts nothing
                dist.all_reduce(torch.ones(()))
            dist.all_gather_object(ranks := [None] * self.trainer.world_size, rank())
            dist.all_reduce(self.counted[2])
            assert (ranks, self.counted[2] / self.trainer.world_size) == ([0, 1], 1)
            return super().training_step(batch)

        def on_train_epoch_end(self):
            all_gather_object([None] * self.trainer.world_size, "a result")

    def scenario(lab):
        module, trainer = Counts(mlp()), lab.trainer()
        return warnings_of(lambda: trainer.fit(module, lab.loader())), module.counted[:2]

    said, counted = Lab(2, **options).run(scenario)[0]
    assert counted == sizes
    assert len(said) == (0 if options else 1)
    assert all(message.startswith(__file__) and "data_parallel_group" in message for message in said)


class Averages(Task):
    """Each mean reads the world size before its all-reduce."""

    def training_step(self, batch):
        loss = super().training_step(batch)
        size, means, count = (
            self.trainer.world_size,
            loss.detach().repeat(3),
            torch.tensor([len(batch[0])]).to(self.device),
        )
        if size > 1:
            means[1] /= self.trainer.world_size
            dist.all_reduce(means)
            dist.all_reduce(count, async_op=True).wait()
            means[0] /= size
            means[2] = means[2].item() / dist.get_world_size()
        self.found = means, count
        return loss


@pytest.mark.parametrize("replicas", [2, pytest.param(1, marks=pytest.mark.cuda)])
def test_an_all_reduce_of_a_hook_that_counts_replicas_runs_over_them(replicas):
    def scenario(lab):
        said = warnings_of(lambda: lab.trainer().fit(module, lab.loader()))
        assert len(said) == (lab.mp is not None and rank() == 0)
        return module.found

    module = Averages(mlp())
    matches_one_device(scenario, 2, replicas)


class MixesRanks(Task):
    def training_step(self, batch):
        dist.all_reduce(torch.tensor(rank()) / self.trainer.world_size)


class AsksForBoth(Task):
    def training_step(self, batch):
        dist.all_reduce(torch.tensor([len(batch[0]) * self.trainer.world_size, get_world_size()]))


class AsksForBothInTurn(Task):
    def training_step(self, batch):
        dist.all_reduce(total := torch.tensor(1.0 * self.trainer.world_size))
        total /= dist.get_world_size(dist.group.WORLD)


class Gathers(Task):
    def training_step(self, batch):
        size = self.trainer.world_size
        dist.all_gather_object([None] * size, 1.0)


class Differentiates(Task):
    def training_step(self, batch):
        distributed_nn.all_reduce(super().training_step(batch) / self.trainer.world_size)


class Keeps(Task):
    """It keeps something made of the world size, by which it could divide its sum."""

    def __init__(self, net, kept=lambda size: size, size=None):
        super().__init__(net)
        self.kept, self.size = kept, size

    def setup(self, stage):
        self.size = self.size or self.kept(self.trainer.world_size)

    def training_step(self, batch):
        dist.all_reduce(torch.ones(()))


class SumsThenDivides(Task):
    def on_train_start(self):
        dist.all_reduce(torch.ones(()))

    def on_train_end(self):
        return 1.0 / self.trainer.world_size


class DividesThenSums(Task):
    on_train_start, on_train_end = SumsThenDivides.on_train_end, SumsThenDivides.on_train_start


class SplitsWork(Task):
    def on_train_end(self):
        start = self.global_rank
        return X[start :: self.trainer.world_size]


class SplitsByTorchsRank(Task):
    def on_train_end(self):
        size = self.trainer.world_size
        return X[dist.get_rank() :: size]


class GathersOwnValues(Task):
    def on_train_end(self):
        size = self.trainer.world_size
        return self.all_gather(0.5 + rank()).sum() / size


class DividesByProcesses(Task):
    def on_train_end(self):
        return self.trainer.strategy.reduce(torch.ones(()), reduce_op="sum") / dist.get_world_size()


class DividesBatch(Task):
    def setup(self, stage):
        self.batch_size = 12 // dist.get_world_size()


class CountsSamples(Task):
    def training_step(self, batch):
        dist.all_reduce(torch.ones(()))
        self.seen = 100 + len(batch[0]) * self.trainer.world_size


class CountsFirst(Task):
    def on_train_end(self):
        self.all_gather(24), self.all_gather(0.5 + rank())


class Indexes(Task):
    def train_dataloader(self):
        return DataLoader(X.chunk(self.trainer.world_size)[self.global_rank])


class OffsetsLabels(Task):
    def training_step(self, batch):
        z = self.net(batch[0])
        scores = z @ self.all_gather(z, sync_grads=True).flatten(0, -2).T
        return torch.nn.functional.cross_entropy(scores, torch.arange(len(z)) + self.global_rank * len(z))


class Waits(Task, IterableDataset):
    def train_dataloader(self):
        self.place, self.size = self.global_rank, self.trainer.world_size
        return DataLoader(self)

    def __iter__(self):
        return (index for index in count() if index % self.size == self.place)


class Schedules(Task):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.LinearLR(optimizer), "interval": "step"}]


class Sums(Task):
    def setup(self, stage):
        self.sampler = DistributedSampler(X, self.trainer.world_size, self.global_rank)

    def on_train_epoch_end(self):
        dist.all_reduce(torch.tensor(len(list(self.sampler))))


class CountsEarly(Task):
    def setup(self, stage):
        self.batch_size = 12 // self.trainer.world_size


def test_what_cannot_be_made_right_stops_with_the_remedy():
    def scenario(lab):
        early = DataLoader(TensorDataset(X, Y), 6, sampler=DistributedSampler(X, 2, rank()))
        for kind, loader, message in [
            (MixesRanks, lab.loader(), "given the number of replicas.*data_parallel_group"),
            *[
                (kind, lab.loader(), "given the number of replicas")
                for kind in (AsksForBoth, Gathers, Differentiates, Keeps)
            ],
            (AsksForBothInTurn, lab.loader(), "given the number of processes"),
            *[(kind, lab.loader(), "number of replicas") for kind in (SumsThenDivides, DividesThenSums, SplitsWork)],
            (SplitsByTorchsRank, lab.loader(), "may split its work"),
            (GathersOwnValues, lab.loader(), "data_parallel_rank"),
            *[
                (kind, lab.loader(), "number of processes")
                for kind in (DividesByProcesses, DividesBatch, CountsSamples)
            ],
            (CountsFirst, lab.loader(), "each process's own count"),
            (Indexes, None, "IndexError.*data_parallel_rank"),
            (OffsetsLabels, lab.loader(), "IndexError.*data_parallel_rank"),
            (Waits, None, "the rank of a process.*data_parallel_rank"),
            (Sums, lab.loader(), "sampler that is split by replica.*data_parallel_group"),
            (Schedules, early, "estimated_stepping_batches"),
        ]:
            with pytest.raises((ValueError, RankError), match=message):
                lab.trainer().fit(kind(mlp()), loader)
        with pytest.raises((ValueError, RankError), match="'auto' has chosen 1"):
            lab.trainer({"model_parallel_size": "auto"}).test(CountsEarly(mlp()), lab.loader())

    Lab(2).run(scenario)


def test_a_sum_over_all_processes_is_refused_only_while_the_script_has_a_divisor_that_counts_replicas():
    def scenario(lab):
        for kept in (lambda n: 12 * n, lambda n: 5 + n * 12, lambda n: 1 / n, int, float, lambda n: max(1, n)):
            with pytest.raises((ValueError, RankError), match="given the number of replicas"):
                lab.trainer().fit(Keeps(mlp(), kept), lab.loader())
        for as_in_spawned_ranks in (False, True):
            trainer = lab.trainer()
            module = Keeps(mlp(), size=trainer.world_size)
            if as_in_spawned_ranks:
                trainer, module.size = pickle.loads(pickle.dumps((trainer, module.size)))
            with pytest.raises((ValueError, RankError), match="given the number of replicas"):
                trainer.fit(module, lab.loader())
        for kept in (lambda n: 0.1 * n, lambda n: (45 + n - 1) // n, lambda n: 45 // (n * 4), str):
            trainer = lab.trainer(limit_train_batches=1)
            print(trainer.world_size)
            trainer.fit(Keeps(mlp(), kept), lab.loader())

    Lab(2).run(scenario)


def test_printing_guards_and_maxima_do_not_change_what_the_world_size_counts():
    class Chatty(Task):
        def setup(self, stage):
            self.global_batch, self.seen = 12 * self.trainer.world_size, 0

        def on_train_start(self):
            print(f"rank {self.global_rank} of {self.trainer.world_size}")
            if self.global_rank == 0:
                print("starting")
            self.trainer.optimizers[0].param_groups[0]["lr"] = 0.01 * self.trainer.world_size

        def training_step(self, batch):
            if dist.is_initialized():
                dist.all_reduce(torch.tensor(rank()), op=dist.ReduceOp.MAX)
            self.seen += len(batch[0]) * self.trainer.world_size
            return super().training_step(batch)

    matches_one_device(lambda lab: (lab.fit(module := Chatty(mlp())), module.seen))


def test_a_mean_over_all_processes_may_stand_beside_other_uses_of_the_world_size():
    def world_size():
        return dist.get_world_size() if dist.is_initialized() else 1

    class Reports(Task):
        def training_step(self, batch):
            self.seen = float(self.global_step * 12 * self.trainer.world_size)
            return super().training_step(batch)

        def on_train_start(self):
            own = self.global_rank
            size = self.trainer.world_size
            print(f"rank {own} of {size}")

        def on_train_epoch_end(self):
            self.mean = self.all_gather(X).mean() if world_size() > 1 else X.mean()

        def on_train_end(self):
            if dist.is_initialized():
                dist.all_reduce(self.mean)
            self.mean /= world_size()
            self.items = range(8)[
                self.global_rank  # a long expression
                :: self.trainer.world_size
            ]  # fmt: skip

    def scenario(lab):
        lab.fit(module := Reports(mlp()))
        assert module.items == range(rank(), 8, lab.world)
        return module.seen, module.mean

    matches_one_device(scenario)


def test_files_that_are_named_by_the_rank_are_not_counted_by_the_replicas():
    class Merges(Task):
        def on_test_epoch_end(self):
            torch.save({self.global_rank: X}, f"part {self.global_rank}")
            self.trainer.strategy.barrier()

        def on_test_end(self):
            if self.trainer.is_global_zero:
                return [torch.load(f"part {each}") for each in range(self.trainer.world_size)]

    def work():
        Lab(2, 2).trainer().test(Merges(mlp()), Lab(2, 2).loader(), verbose=False)
        Lab(2, 2).trainer().test(Task(mlp()), Lab(2, 2).loader(), verbose=False)

    assert all("name a file for each" in error for error in errors(4, work))


def test_functional_and_compiled_sums_are_followed_too():
    class Functional(Task):
        def training_step(self, batch):
            loss = super().training_step(batch)
            if dist.is_initialized():
                return loss * funcol.all_reduce(torch.ones(()), "sum", dist.group.WORLD) / self.trainer.world_size
            return loss

    class Compiled(Task):
        def training_step(self, batch):
            size = self.trainer.world_size
            return super().training_step(batch) * total(torch.ones(())) / size

    @torch.compile(backend="aot_eager")
    def total(x):
        if dist.is_initialized():
            dist.all_reduce(x)
        return x + 0

    matches_one_device(lambda lab: [lab.fit(kind(mlp())) for kind in (Functional, Compiled)])


def test_the_world_size_goes_into_configs_files_and_arrays_as_any_integer_does():
    def scenario(lab):
        config, size = OmegaConf.create(), lab.trainer().world_size
        config.size, config.batch = size, 12 * size
        torch.save({size: [12 * size]}, file := f"saved {rank()}")
        others = torch.load(file), statistics.mean([size, size]), (np.ones(1, "float32") / size).dtype
        return OmegaConf.to_yaml(config), yaml.safe_dump([size]), size > 1, 12 * size == 1, others

    matches_one_device(scenario)


class Evaluates(Task):
    def __init__(self, net):
        super().__init__(net)
        self.error, self.labels, self.found = torchmetrics.MeanSquaredError(), torchmetrics.CatMetric(), {}

    def validation_step(self, batch):
        self.labels.update(batch[1])
        self.log("unsynchronised", torch.ones((), device=self.device))

    def evaluate(self, name, batches):
        errors = []
        self.error.reset()
        for x, y in batches:
            self.error.update(outputs := self.net(x.to(self.device)), y := y.to(self.device))
            errors += (outputs - y).square().mean(1)
        errors = torch.stack(errors)
        self.log(f"{name} mean", errors.mean(), sync_dist=True, batch_size=len(errors))
        self.log(f"{name} count", float(len(errors)), reduce_fx="sum", sync_dist=True)
        self.log(f"{name} most", errors.max(), reduce_fx="max", sync_dist=True)
        self.found[name] = [self.error.compute(), self.all_gather(len(errors)).sum(), self.labels.compute().sum()]
        self.error.update(outputs[:0], y[:0])  # so that it is computed again after the run
        return errors

    def on_validation_epoch_end(self):
        mine = slice(self.global_rank, None, self.trainer.world_size)
        self.evaluate("slices", zip(X[mine].split(4), Y[mine].contiguous().split(4)))  # of different lengths

    @torch.no_grad()
    def on_train_epoch_end(self):
        self.log("before", 1 / self.replicas, reduce_fx="sum", sync_dist=True)
        data = TensorDataset(X[:44], Y[:44])
        loader = DataLoader(data, 4, sampler=DistributedSampler(data) if dist.is_initialized() else None)
        self.found["all"] = self.all_gather(self.evaluate("sampler", loader)).flatten().sort().values


def evaluation(lab):
    trainer, module = lab.trainer(), Evaluates(mlp())
    module.replicas = lab.replicas
    with warnings.catch_warnings(record=True, action="always") as caught:
        trainer.fit(module, lab.loader(), lab.loader())
    advice = [each for each in caught if "sync_dist" in str(each.message) or "world_size" in str(each.message)]
    assert len(advice) == (lab.replicas > 1 and rank() == 0)
    module.to(trainer.strategy.root_device)  # NCCL gathers nothing from the host
    return module.found, trainer.callback_metrics, module.error.compute(), module.labels.compute().sum()


@pytest.mark.parametrize("replicas", [2, pytest.param(1, marks=pytest.mark.cuda)])
def test_a_loop_of_the_users_counts_every_sample_once(replicas):
    matches_one_device(evaluation, 2, replicas)


def own_sums(module, *sampler_arguments):
    data, total, count = TensorDataset(X[:44], Y[:44]), 0, 0
    sampler = DistributedSampler(data, *sampler_arguments) if dist.is_initialized() else None
    for x, y in DataLoader(data, 11, sampler=sampler):
        total, count = total + (module.net(x) - y).square().sum().detach(), count + len(x)
    return total, count


def test_a_count_goes_over_the_same_ranks_as_its_sum():
    class Counts(Task):
        def __init__(self, net):
            super().__init__(net)
            self.seen, self.loss_sum, self.found = torchmetrics.SumMetric(), 0, {}

        def mean(self, total, count):
            return self.all_gather(total).sum() / self.all_gather(count).sum()

        def training_step(self, batch):
            self.seen.update(len(batch[0]))
            self.loss_sum += (loss := super().training_step(batch)).detach()
            return loss

        def on_train_epoch_end(self):
            self.sums, classes = own_sums(self, self.trainer.world_size, self.global_rank), torch.arange(12) // 4
            confusion = torchmetrics.ConfusionMatrix("multiclass", num_classes=3)
            for index in DistributedSampler(classes, shuffle=False) if dist.is_initialized() else range(12):
                confusion.update(classes[index, None], classes[index, None])
            self.found["metrics"] = self.seen.compute(), confusion.compute()
            self.found["of the steps"] = self.mean(self.loss_sum, self.global_step)
            self.found["of the loop"] = self.mean(*self.sums)

        def on_train_end(self):
            self.found["in a later hook"] = self.mean(*self.sums)

    def scenario(lab):
        lab.trainer(limit_val_batches=0).fit(module := Counts(mlp()), lab.loader())
        return module.found, module.mean(*own_sums(module))

    matches_one_device(scenario)


def test_the_world_size_counts_replicas_at_the_end_too_and_still_guards_what_all_processes_need():
    class Guards(Task):
        def setup(self, stage):
            cache, self.hparams["size"] = self.trainer.default_root_dir + ".cache", self.trainer.world_size
            if self.trainer.is_global_zero:
                time.sleep(0.2)
                torch.save(X, cache)
            if self.trainer.world_size > 1:
                dist.barrier()
            self.found = [torch.load(cache), 1.0 + rank()]
            if self.trainer.num_devices >= 2:
                self.found[1] = self.trainer.strategy.broadcast(self.found[1])

        def training_step(self, batch):
            outputs = self.net(batch[0])
            if self.trainer.world_size != 1:
                outputs = self.all_gather(outputs, sync_grads=True).flatten(0, 1)
            return (outputs @ batch[1].T).logsumexp(1).mean()

        def on_train_epoch_end(self):
            self.trainer.optimizers[0].param_groups[0]["lr"] = 0.01 * self.trainer.world_size
            self.found.append(self.all_gather(1.5).sum() / self.trainer.world_size)

        def on_save_checkpoint(self, checkpoint):
            checkpoint["size"] = self.trainer.world_size

    matches_one_device(lambda lab: (lab.fit(module := Guards(mlp()), max_epochs=2), module.found))


def test_one_replica_logs_with_no_collective_or_advice_and_one_rank_may_compute_a_metric():
    class Prints(Evaluates):
        def log_without_waiting(self, name):
            begun = []
            with Patches() as patches:
                patches.wrap(Group, "_begin", lambda begin: lambda *args: begun.append(args) or begin(*args))
                self.log(name, 1.0, reduce_fx="sum", sync_dist=True)
            assert not begun

        def training_step(self, batch):
            self.log_without_waiting("in a step")
            return super().training_step(batch)

        def on_train_batch_end(self, *_):
            self.log_without_waiting("after a step")

        def on_validation_epoch_end(self):
            self.found = self.trainer.is_global_zero and self.labels.compute()

        def on_train_epoch_end(self):
            self.log("once", 1.0, reduce_fx="sum", sync_dist=True)

    def scenario(lab):
        with warnings.catch_warnings(action="ignore"):
            warnings.filterwarnings("error", ".*sync_dist=True")
            logged = lab.fit(module := Prints(mlp()))["logged"]
        return lab.last.strategy.broadcast(module.found), logged

    matches_one_device(scenario)


def test_a_prediction_writer_may_wait_for_the_others():
    class Writer(BasePredictionWriter):
        def write_on_epoch_end(self, trainer, module, predictions, indices):
            name = trainer.strategy.broadcast(f"parts of {trainer.global_rank} {trainer.world_size}")
            torch.save(list(zip(chain(*indices[0]), torch.cat(predictions))), f"{name}.{trainer.global_rank}")
            trainer.strategy.barrier()
            if dist.is_initialized():
                dist.barrier()
            if trainer.is_global_zero:
                parts = [torch.load(f"{name}.{writer}") for writer in range(trainer.world_size)]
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
