"""`pytorch_lightning`'s Trainer and module, with the same strategy."""

import logging
import os
import pickle
import subprocess
import sys
from pathlib import Path

import lightning as L
import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from hydra import compose, initialize_config_module
from hydra.utils import instantiate
from lab import QUIET, Lab, Task, assert_same, matches_one_device, mlp, regression, sgd
from ranks import alone

from lightning_mp import HybridParallelStrategy

logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)


class OldTask(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.loss = mlp(torch.nn.Dropout(0.2)), regression

    training_step, validation_step, predict_step = Task.training_step, Task.validation_step, Task.predict_step

    def configure_optimizers(self):
        return sgd(self.parameters())


class Own(HybridParallelStrategy):
    def barrier(self, name=None):
        self.barriers = getattr(self, "barriers", 0) + 1
        super().barrier(name)


def trainer_for(lab, strategy=None, **flags):
    usual = {"max_epochs": 1, "num_sanity_val_steps": 0, "precision": "64-true", "use_distributed_sampler": False}
    strategy = strategy or lab.strategy({})
    return pl.Trainer(accelerator="cpu", devices=lab.world, strategy=strategy, **{**QUIET, **usual, **flags})


@pytest.mark.parametrize("sharded_checkpoint", [False, True])
def test_training_resuming_and_predicting(sharded_checkpoint):
    class Writer(pl.callbacks.BasePredictionWriter):
        def write_on_epoch_end(self, trainer, *_):
            Path(f"written {dist.is_initialized()} {trainer.world_size} {trainer.global_rank}").touch()

    def scenario(lab):
        for epochs in (1, 3):
            saver = pl.callbacks.ModelCheckpoint(lab.folder, monitor="val", save_last="link")
            flags = {"callbacks": [saver, Writer("epoch")], "enable_checkpointing": True, "max_epochs": epochs}
            trainer, module = trainer_for(lab, **flags), OldTask()
            trainer.fit(module, lab.loader(), lab.loader(), ckpt_path="last" if epochs > 1 else None)
        loaded = OldTask.load_from_checkpoint(saver.best_model_path)
        return module.state_dict(), loaded.state_dict(), trainer.predict(module, lab.loader()), trainer.global_step

    assert matches_one_device(scenario, sharded_checkpoint=sharded_checkpoint)[-1] == 12
    assert sorted(path.name for path in Path().glob("written True*")) == ["written True 1 0"]


def test_the_registered_name_the_hydra_group_and_a_subclass_serve_both():
    with initialize_config_module("lightning_mp.configs", version_base=None):
        group = compose("config", ["parallelism=hybrid"]).parallelism
    for namespace in (pl, L.pytorch):
        for given in ("lightning_mp", instantiate(group), Own()):
            strategy = namespace.Trainer(accelerator="cpu", devices=4, strategy=given, **QUIET).strategy
            assert given in (strategy, "lightning_mp")
            for each in (strategy, pickle.loads(pickle.dumps(strategy))):
                assert isinstance(each, HybridParallelStrategy) and isinstance(each, Own) == isinstance(given, Own)
                assert isinstance(each.precision_plugin, namespace.plugins.Precision)
                assert type(each.checkpoint_io) is namespace.plugins.TorchCheckpointIO


def test_a_library_that_looks_for_ddp_finds_in_the_object_what_it_finds_for_the_name():
    for namespace in (pl, L.pytorch):
        for given in (HybridParallelStrategy(), Own(), pickle.loads(pickle.dumps(Own()))):
            assert not isinstance(given, namespace.strategies.DDPStrategy)
            namespace.Trainer(accelerator="cpu", devices=2, strategy=given, **QUIET)
            named = namespace.Trainer(accelerator="cpu", devices=2, strategy="lightning_mp", **QUIET).strategy
            for each in (given, named, pickle.loads(pickle.dumps(given))):
                assert isinstance(each, namespace.strategies.DDPStrategy)


def test_a_subclass_may_mix_in_one_of_ddp_strategy():
    class Mine(L.pytorch.strategies.DDPStrategy):
        pass

    class Both(Mine, HybridParallelStrategy):
        pass

    assert isinstance(Mine(), L.pytorch.strategies.DDPStrategy) and isinstance(both := Both(), Mine)
    assert both.broadcast(1) == 1


def test_a_subclass_keeps_its_methods():
    def scenario(lab):
        trainer = trainer_for(lab, Own(min_shard_size=0))
        trainer.fit(OldTask(), lab.loader())
        return trainer.strategy.barriers > 0, list(trainer.strategy.plan.values())

    assert Lab(2).run(scenario) == [(True, ["column", "row"])] * 2


def test_a_script_that_imports_it_last_and_spawns():
    lines = [
        "import sys, torch, lightning_mp",
        "assert 'pytorch_lightning' not in sys.modules or __name__ != '__main__'",
        "import pytorch_lightning as pl",
        "assert 'lightning_mp' in pl.strategies.StrategyRegistry",
        "from test_namespaces import Lab, OldTask, trainer_for",
        "torch.set_default_dtype(torch.float64)",
        "class Seeded(OldTask):",
        "    def on_train_start(self): torch.manual_seed(1)",
        "if __name__ == '__main__':",
        "    torch.manual_seed(0)",
        "    lab, module = Lab(2, start_method='spawn'), Seeded()",
        "    trainer_for(lab).fit(module, lab.loader())",
        "    torch.save(module.state_dict(), 'weights')",
    ]
    Path("script.py").write_text("\n".join(lines))
    path = os.pathsep.join([os.environ["PYTHONPATH"], *map(str, Path(__file__).parents[:2])])
    subprocess.run([sys.executable, "script.py"], check=True, env={**os.environ, "PYTHONPATH": path})

    def on_one_device():
        module = OldTask()
        module.on_train_start = lambda: torch.manual_seed(1)
        trainer_for(Lab()).fit(module, Lab().loader())
        return module.state_dict()

    assert_same(torch.load("weights"), alone(on_one_device))
