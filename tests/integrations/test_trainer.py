"""Callbacks, metrics, and the order of a Trainer's calls."""

import copy
import io
import pickle
import warnings
from pathlib import Path

import lightning as L
import pytest
import torch
import torchmetrics
from lab import Lab, Net, Task, each_matches_one_device, matches_one_device, mlp, vectors
from lightning.pytorch import callbacks
from lightning.pytorch.tuner import Tuner
from ranks import rank
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_mp import local_tensor
from lightning_mp.params import host_memory


def fit_with(callback, **flags):
    return lambda lab: lab.fit(Task(mlp()), callbacks=[callback(lab)], **{"max_epochs": 3, **flags})


class Finetuning(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[1])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net[1], optimizer)


def finetuning(lab):
    module = Task(mlp(), optimizer=lambda ps: torch.optim.SGD([p for p in ps if p.requires_grad], 0.05, momentum=0.9))
    return lab.fit(module, callbacks=[Finetuning()], max_epochs=3)


def lr_find(lab):
    module = Task(mlp())
    module.lr = 0.05
    found = Tuner(lab.trainer()).lr_find(module, lab.loader(vectors(steps=12)), num_training=12, update_attr=False)
    lab.last.fit(module, lab.loader())
    return found.results["lr"], len(found.results["loss"]), module.state_dict()


def any_order(lab):
    module, best = Task(mlp()), callbacks.ModelCheckpoint(lab.folder, monitor="val", save_top_k=2, save_last=True)
    trainer, loader = lab.trainer(max_epochs=3, callbacks=[best], enable_checkpointing=True), lab.loader()
    found = [trainer.validate(module, loader, verbose=False)]
    trainer.save_checkpoint(lab.folder / "before.ckpt")
    trainer.fit(module, loader, loader)
    found += [trainer.test(module, loader, ckpt_path="best", verbose=False), Path(best.best_model_path).name]
    trainer.save_checkpoint(lab.folder / "after.ckpt")
    found += [
        torch.load(lab.folder / "after.ckpt")["optimizer_states"],
        torch.load(lab.folder / "before.ckpt")["state_dict"],
    ]
    predictions = trainer.predict(module, DataLoader(vectors(), batch_size=None), ckpt_path=best.last_model_path)
    trainer.fit_loop.max_epochs = 4
    trainer.fit(module, loader, loader)
    return found, predictions, lab.fit(module)


def layers_built_late(lab):
    class Late(Task):
        def configure_model(self):
            self.net = self.net or mlp()

    return lab.fit(Late(None), num_sanity_val_steps=2)


def summarised(lab):
    module = Task(mlp())
    module.example_input_array, module.forward = torch.zeros(2, 10), module.net.forward
    seen = []
    look = callbacks.LambdaCallback(
        on_train_end=lambda *_: seen.append(str(L.pytorch.utilities.model_summary.summarize(module, -1).param_nums))
    )
    return lab.fit(module, enable_model_summary=True, enable_progress_bar=True, callbacks=[look]), seen


def state_dict_by_hand(lab):
    kept = []

    def snapshot(trainer, module):
        stored = io.BytesIO()
        torch.save(module.state_dict(), stored)
        kept.append((copy.deepcopy(module.state_dict()), torch.load(io.BytesIO(stored.getvalue()))))
        module.load_state_dict(kept[0][1 - len(kept) % 2])

    return lab.fit(Task(mlp()), max_epochs=3, callbacks=[callbacks.LambdaCallback(on_train_epoch_end=snapshot)]), kept


def layer_replaced(lab):
    def replace(trainer, module):
        module.net[3] = nn.Linear(23, 5)
        trainer.strategy.setup_optimizers(trainer)

    return lab.fit(Task(mlp()), max_epochs=2, callbacks=[callbacks.LambdaCallback(on_train_epoch_start=replace)])


SCENARIOS = {
    "SWA": fit_with(lambda lab: callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=2, annealing_epochs=1)),
    "weight averaging": fit_with(lambda lab: callbacks.WeightAveraging()),
    "EMA": fit_with(lambda lab: callbacks.EMAWeightAveraging(decay=0.9)),
    "pruning": fit_with(lambda lab: callbacks.ModelPruning("l1_unstructured", amount=0.2)),
    "early stopping": fit_with(lambda lab: callbacks.EarlyStopping("val", min_delta=0.05, patience=2), max_epochs=30),
    "accumulation schedule": fit_with(lambda lab: callbacks.GradientAccumulationScheduler({0: 2, 1: 3})),
    "timer": fit_with(lambda lab: callbacks.Timer("00:01:00:00"), val_check_interval=2),
    "finetuning": finetuning,
    "lr_find": lr_find,
    "any order": any_order,
    "layers built late": layers_built_late,
    "summary": summarised,
    "state dict by hand": state_dict_by_hand,
    "layer replaced": layer_replaced,
}


@pytest.mark.parametrize("mesh", [(2, 1, {}), (2, 2, {"shard_optimizer": True})], ids=["1x2", "2x2"])
def test_one_devices_result(mesh):
    each_matches_one_device(SCENARIOS, *mesh[:2], **mesh[2])


def test_a_module_that_stays_sharded_goes_through_further_calls():
    def scenario(lab):
        found = any_order(lab)
        module = lab.last.lightning_module
        assert not lab.mp or local_tensor(module.net[1].weight).shape == (12 - rank() % 2, 10)
        found[2]["module"] = {name: tensor + torch.zeros(1) for name, tensor in module.state_dict().items()}
        return torch.load(io.BytesIO(pickled(found)), weights_only=False)

    def pickled(value):
        torch.save(value, stored := io.BytesIO())
        return stored.getvalue()

    matches_one_device(scenario, 2, 2, keep_sharded=True)


class Counts(Task):
    def __init__(self, net):
        super().__init__(net)
        self.total, self.seen = torchmetrics.SumMetric(), torchmetrics.CatMetric()
        self.scores = torchmetrics.MetricCollection([torchmetrics.ConfusionMatrix("multiclass", num_classes=5)])

    def validation_step(self, batch):
        logits = self.net(batch[0])
        (
            self.total.update(logits.sum()),
            self.seen.update(batch[1][:, 0]),
            self.scores.update(logits, batch[1].argmax(1)),
        )
        self.log("total", self.total, batch_size=1)
        self.log("samples", float(len(logits)), reduce_fx="sum", sync_dist=True, batch_size=1)
        self.log("most", logits.max(), reduce_fx="max", sync_dist=True, batch_size=1)
        self.gathered = self.all_gather(logits).flatten().sort().values

    def on_validation_epoch_end(self):
        late = torchmetrics.SumMetric()
        late.update(self.seen.value[0])
        self.found = self.seen.clone().compute().sort().values, late.compute()


@pytest.mark.parametrize("options", [{}, {"layerwise": True}], ids=str)
def test_every_sample_counts_once(options):
    def scenario(lab):
        module, loader = Counts(mlp()), DataLoader(TensorDataset(*vectors()[0]), batch_size=12 // lab.replicas)
        result = lab.fit(module, loader, use_distributed_sampler=True)
        for twin in (copy.deepcopy(module.seen), pickle.loads(pickle.dumps(module.seen))):
            assert "sync" not in vars(twin)
        return result, module.gathered, module.found, module.scores.compute()

    matches_one_device(scenario, 2, 2, **options)


def test_predictions_are_ordinary_and_written_once():
    class Writer(callbacks.BasePredictionWriter):
        def write_on_epoch_end(self, trainer, module, predictions, indices):
            torch.save(predictions, f"written{trainer.global_rank}")

    def scenario(lab):
        net = Net(
            lambda self, x: {"hidden": (h := self.up(x)), "y": self.down(h)}, up=nn.Linear(10, 8), down=nn.Linear(8, 2)
        )
        return lab.trainer(callbacks=[Writer("epoch")] if lab.mp else []).predict(Task(net), lab.loader())

    matches_one_device(scenario)
    assert [path.name for path in Path().glob("written*")] == ["written0"]


def test_replicas_give_what_ddp_gives_with_batch_norm_dropout_and_uneven_last_batches():
    def scenario(lab, strategy=None):
        L.seed_everything(1, verbose=False)
        net = nn.Sequential(nn.BatchNorm1d(10), nn.Dropout(0.2), mlp(nn.Dropout(0.3)))
        batches = [*lab.loader(), tuple(t[: 2 + 3 * lab.replica] for t in vectors()[0])]
        if strategy:
            lab.strategy = lambda options: strategy
        return lab.fit(Task(net), DataLoader(batches, batch_size=None), max_epochs=2)["weights"]

    want = Lab(1, 2).run(lambda lab: scenario(lab, "ddp"))[0]
    for lab in (Lab(1, 2), Lab(2, 2), Lab(2, layerwise=True)):
        torch.testing.assert_close(lab.run(scenario)[0], want)


def test_a_long_run_keeps_copies_identical_and_memory_flat():
    def scenario(lab):
        import psutil

        def private_bytes():
            """Pages of libraries come in when their code first runs, and are no leak."""
            info = psutil.Process().memory_info()
            return info.rss - info.shared

        memory = []
        watch = callbacks.LambdaCallback(
            on_train_batch_end=lambda trainer, *_: trainer.global_step % 250 or memory.append(private_bytes())
        )
        torch.manual_seed(rank())
        net = nn.Sequential(nn.Dropout(0.1), mlp(nn.PReLU(), nn.Dropout(0.3)), nn.LayerNorm(5))
        lab.trainer(callbacks=[watch]).fit(Task(net, optimizer=torch.optim.AdamW), lab.loader(vectors(steps=4) * 250))
        return net.state_dict(), memory

    found = Lab(2, 2).run(scenario)
    for weights, memory in found:
        assert all(torch.equal(weights[name], found[0][0][name]) for name in weights)
        assert len(memory) == 4 and memory[-1] - memory[0] < 1 << 19


@pytest.mark.parametrize("asked", [None, False])
def test_a_module_that_a_host_cannot_hold_for_all_its_ranks_stays_sharded(asked):
    def scenario(lab):
        if rank() == 1:
            host_memory.container_limit = lambda: 0
        task = Task(mlp())
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            found = lab.fit(task, options={"keep_sharded": asked})
        stays = bool(lab.mp) and asked is None
        assert (type(task.net[1].weight) is not torch.nn.Parameter) == stays
        assert any("stays sharded" in str(each.message) for each in caught) == (stays and rank() == 0)
        return found["weights"], found["optimizer"], lab.last.test(task, lab.loader(), verbose=False)

    matches_one_device(scenario, 2, 2, shard_weights=True)
