"""The command with a LightningModule, and with config files, of the user's."""

import json
import shutil
import sys
import warnings
import weakref
from pathlib import Path

import hydra
import lightning as L
import pytest
import torch
from ranks import alone, script
from test_command import MAIN, OWN, SHORT, metrics

from examples.own_module import Classifier

RINGS = [f"data._target_={OWN}.Rings", SHORT[1]]


class Manual(Classifier):
    """It returns no loss and logs none."""

    def __init__(self, rate=1e-3):
        super().__init__(256, rate)
        self.automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(super().training_step(batch))
        self.optimizers().step()
        self.log("best_loss", torch.inf)

    def test_step(self, batch):
        self.log("of_one_replica", batch[0].mean())


class Late(Classifier):
    def __init__(self):
        L.LightningModule.__init__(self)

    def setup(self, stage):
        self.net = torch.nn.Linear(2, self.trainer.datamodule.batch_size)


class Guarded(Late):
    """`configure_model` runs once, and reads a value halfway."""

    def setup(self, stage):
        self.net = None

    def configure_model(self):
        if self.net is None:
            self.net = torch.nn.Sequential(torch.nn.Linear(2, 8))
            self.net.extend([torch.nn.Dropout(torch.zeros(()).item()), torch.nn.Linear(8, 7)])


class Reading(Classifier):
    """`setup` reads a value, and the Trainer's arguments."""

    def __init__(self):
        super().__init__(8)
        self.width = torch.tensor(4)

    def setup(self, stage):
        width = int(self.width) * self.trainer.estimated_stepping_batches // len(self.trainer.train_dataloader)
        self.net = torch.nn.Sequential(torch.nn.Linear(2, width), torch.nn.Linear(width, 7))


class Large(Reading):
    """Only its small parts need values."""

    def configure_model(self):
        assert torch.empty(()).is_meta


class Counting(Classifier):
    def setup(self, stage):
        self.net = torch.nn.Linear(2, self.trainer.estimated_stepping_batches)


class Choosing(Classifier):
    """Its loader reads a tensor of the constructor's."""

    def __init__(self, path=None):
        super().__init__(8)
        self.rows, self.path = torch.arange(6), path

    def train_dataloader(self):
        if self.path:
            assert self.rows.is_meta
            Path(self.path).read_text()
        return torch.utils.data.DataLoader([(torch.ones(2), row % 2) for row in self.rows.tolist()], batch_size=6)


class Greedy(Classifier):
    """Its constructor and `configure_model` both read values."""

    alive = weakref.WeakSet()

    def __init__(self):
        assert not self.alive
        super().__init__(int(torch.tensor(8)))
        self.alive.add(self)

    def configure_model(self):
        torch.ones(()).item()


class Poisoned(Classifier):
    def __init__(self):
        super().__init__(8)
        self.norm = torch.nn.BatchNorm1d(2)

    def on_train_batch_start(self, *_):
        self.norm(torch.full((2, 2), torch.nan if self.global_step > 5 else 0.0))


class Unsound(Classifier):
    def __init__(self, validation=0.0, test=0.0):
        super().__init__(8)
        self.last, self.tested = validation, test

    def on_train_epoch_end(self):
        self.log("val_loss", self.last if self.global_rank else 0.0)

    def test_step(self, batch):
        self.log("test_loss", self.tested if self.global_rank else 0.0)


class Insisting(Manual):
    def on_train_start(self):
        self.trainer.optimizers[0].param_groups[0]["lr"] = 0.125


def test_a_module_and_data_of_ones_own_fit_test_and_plan():
    own = [f"model._target_={OWN}.Classifier", *RINGS, "+model.width=256"]
    script(2, MAIN, *own, "+trainer.max_epochs=3", "data.batch_size=32", "hydra.run.dir=fit")
    script(
        2, MAIN, *own, "action=test", "parallelism=data", "ckpt_path=fit/checkpoints/last.ckpt", "hydra.run.dir=test"
    )
    assert metrics("test") == pytest.approx(metrics("fit")) and metrics("fit")["test_accuracy"] > 0.9
    shown = script(1, MAIN, *own, "action=plan", "link=pcie", "parallelism.min_shard_size=0", "hydra.run.dir=plan")
    assert f"lightning-mp {' '.join(own)} " in shown and "HybridParallelStrategy(min_shard_size=0, " in shown


def planned_batch(*words):
    script(1, MAIN, *words, "action=plan", "link=pcie", "hydra.run.dir=run")
    return json.loads(Path("run/plan.json").read_text())["recommendation"]["global_batch_size"]


@pytest.mark.parametrize(
    ("words", "size"),
    [
        ("+experiment=mine", 128),
        ("--config-name=includes", 128),
        ("--config-name=overridden", 64),
        ("hydra.searchpath=[file://elsewhere] +trial=mine", 128),
        (f"model._target_={__name__}.Late ++data={{_target_:{OWN}.Rings,batch_size:128}}", 128),
        (f"model._target_={OWN}.Classifier {RINGS[0]}", 64),
        (f"model._target_={OWN}.Classifier {RINGS[0]} +model.rate=${{learning_rate}} learning_rate=0.1", 64),
    ],
)
def test_what_the_user_has_set_counts_even_where_it_repeats_a_default(words, size):
    Path("conf/experiment").mkdir(parents=True)
    content = {"model": {"_target_": f"{OWN}.Classifier"}, "data": {"_target_": f"{OWN}.Rings", "batch_size": 128}}
    Path("conf/experiment/mine.yaml").write_text(f"# @package _global_\n{json.dumps(content)}")
    Path("conf/includes.yaml").write_text("defaults: [config, experiment/mine, _self_]")
    shutil.copytree("conf/experiment", "elsewhere/trial")
    own = {"model": content["model"], "data": {"_target_": f"{OWN}.Rings"}}
    Path("conf/experiment/own.yaml").write_text(f"# @package _global_\n{json.dumps(own)}")
    Path("conf/overridden.yaml").write_text("{defaults: [_self_, config, experiment/own], data: {batch_size: 7}}")
    Path("conf/config.yaml").write_text("learning_rate: 0.5")  # Hydra finds the command's own first
    assert planned_batch("--config-dir=conf", *words.split()) == size


@pytest.mark.parametrize("name", ["Guarded", "Reading", "Large"])
def test_a_module_whose_hooks_read_values_is_planned_whole(name, monkeypatch):
    def advise(module, batch, **_):
        sys.exit(f"{sum(each.numel() for each in module.parameters())} weights")

    monkeypatch.setattr("lightning_mp.app.report.advise", advise)
    with pytest.raises(AssertionError, match=f"{3 * 8 + 9 * 7} weights"):
        planned_batch(f"model._target_={__name__}.{name}", *RINGS, "+trainer.max_epochs=2", "trainer.max_steps=null")


@pytest.mark.parametrize(
    ("words", "steps"),
    [("", 2000), ("trainer.max_steps=50", 50), ("+trainer.max_epochs=3 +trainer.limit_train_batches=2", 6)],
)
def test_a_plan_counts_the_steps_as_fit_would(words, steps, monkeypatch):
    monkeypatch.setattr("lightning_mp.app.report.advise", lambda module, *_, **__: sys.exit(str(module.net)))
    with pytest.raises(AssertionError, match=f"out_features={steps},"):
        planned_batch(f"model._target_={__name__}.Counting", *RINGS, *words.split())


def test_a_plan_takes_memory_for_a_loader_that_reads_values_but_not_for_a_missing_file():
    assert planned_batch(f"model._target_={__name__}.Choosing") == 6
    with pytest.raises(AssertionError, match="No such file or directory: 'typo'"):
        planned_batch(f"model._target_={__name__}.Choosing", "+model.path=typo")


def test_a_plan_holds_one_module_at_a_time():
    assert planned_batch(f"model._target_={__name__}.Greedy", *RINGS) == 64


def test_a_last_loss_that_is_not_finite_fails_the_run_and_loses_no_checkpoint():
    words = [f"model._target_={__name__}.Unsound", *RINGS, "parallelism=data", "hydra.run.dir=run"]
    with pytest.raises(AssertionError, match="test.loss is (inf|not finite)"):
        script(2, MAIN, *words, "trainer.max_steps=2", "+model.test=inf")
    assert not Path("run/metrics.json").exists()
    with pytest.raises(AssertionError, match=r"is nan\. The run's last state is in .*diverged\.ckpt"):
        script(2, MAIN, *words, "trainer.max_steps=3", "+model.validation=nan")
    steps = {str(path): torch.load(path)["global_step"] for path in Path("run").rglob("*.ckpt")}
    assert steps == {"run/earlier/1/checkpoints/last.ckpt": 2, "run/checkpoints/diverged.ckpt": 3}


def test_statistics_that_become_nan_do_not_reach_the_checkpoint(monkeypatch):
    monkeypatch.setattr("lightning_mp.app.divergence.SAVE_EVERY", 5)
    with pytest.raises(AssertionError, match="running_mean has become NaN by step 10"):
        script(2, MAIN, f"model._target_={__name__}.Poisoned", *RINGS, "trainer.max_steps=10", "hydra.run.dir=run")
    assert torch.load("run/checkpoints/last.ckpt")["global_step"] == 5


def test_it_warns_of_a_rate_that_a_checkpoint_replaces_and_passes_on_lightnings_warnings():
    words = [f"model._target_={__name__}.Manual", *RINGS, "parallelism=data"]
    script(2, MAIN, *words, "trainer.max_steps=2", "hydra.run.dir=first")
    assert metrics("first")["best_loss"] is None
    shown = warnings_of(*words, "trainer.max_steps=4", "+model.rate=0.25", "ckpt_path=first/checkpoints/last.ckpt")
    assert "learning rate, 0.001, and not with the module's, 0.25" in shown and "sync_dist=True" in shown
    words[0] = f"model._target_={__name__}.Insisting"
    shown = warnings_of(*words, "trainer.max_steps=4", "+model.rate=0.25", "ckpt_path=first/checkpoints/last.ckpt")
    assert "learning rate" not in shown


def warnings_of(*words):
    def show():
        warnings.showwarning = lambda message, *_: print(message)

    return script(2, MAIN, *words, before=show)


@pytest.mark.parametrize(("mode", "steps"), [("model", 4), ("fsdp", 400)])
def test_weights_that_become_nan_end_the_run(mode, steps, monkeypatch):
    monkeypatch.setattr("lightning_mp.app.divergence.SAVE_EVERY", 5)
    words = [f"model._target_={__name__}.Manual", *RINGS, "+model.rate=1e30", f"parallelism={mode}"]
    with pytest.raises(AssertionError, match=f"has become NaN by step {min(steps, 5)}\\."):
        script(2, MAIN, *words, f"trainer.max_steps={steps}", "hydra.run.dir=run")
    assert not Path("run/checkpoints").exists()


def test_an_app_of_ones_own_composes_the_built_in_config():
    Path("own.yaml").write_text("{defaults: [model: mlp], hydra: {searchpath: [pkg://lightning_mp.configs]}}")

    def composed():
        with hydra.initialize_config_dir(str(Path.cwd()), version_base="1.3"):
            return hydra.compose("own").model.hidden

    assert alone(composed) == 500
