"""What a strategy's pickle holds, and the migration of what earlier releases have pickled.

objects_1.pt was written by ea6a29a, and the files objects_2* by 6a2de20. The script that wrote those had the classes
`Model`, `Own` and `Size` below in its `__main__`. The two checkpoints have a strategy among their hyperparameters.
"""

import copy
import enum
import json
import pickle
import pickletools
import re
import subprocess
import sys
import zipfile
from datetime import timedelta
from pathlib import Path

import lightning as L
import pytest
import pytorch_lightning as pl
import torch
from lab import QUIET, Lab, Task, mlp
from torch import nn

from lightning_mp import ColumnParallelLinear, HybridParallelStrategy, Plan, RowParallelLinear
from lightning_mp.integrations import convert
from lightning_mp.plan import plan_file

DATA = Path(__file__).parents[1] / "data"


class Size(enum.Enum):
    SMALL = 1


class Own(HybridParallelStrategy):
    pass


class Model(L.LightningModule):
    def __init__(self, strategy=None):
        super().__init__()
        self.net = nn.Sequential(ColumnParallelLinear(3, 5), nn.ReLU(), RowParallelLinear(5, 2), nn.LayerNorm(2))

    def training_step(self, batch):
        return self.net(batch).pow(3).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)


def attached(strategy, namespace=L, devices=4):
    return namespace.Trainer(accelerator="cpu", devices=devices, strategy=strategy, **QUIET).strategy


def our_names(pickled):
    """Returns the globals of this package in a pickle of protocol 2, which is the one that `torch.save` uses."""
    names = {argument for code, argument, _ in pickletools.genops(pickled) if code.name == "GLOBAL"}
    return {name for name in names if name.startswith("lightning_mp")}


def migrated(name):
    convert.main([str(DATA / name), "new.ckpt", "--trust"])
    with zipfile.ZipFile("new.ckpt") as archive:
        pickled = archive.read(next(each for each in archive.namelist() if each.endswith("data.pkl")))
    of_a_new_plan = our_names(pickle.dumps(plan_file.read(DATA / "objects_2_plan.json"), 2))
    assert all(name.startswith("lightning_mp ") for name in our_names(pickled) - of_a_new_plan)
    with pytest.MonkeyPatch.context() as patch:
        for cls in (Model, Own, Size):
            patch.setattr(sys.modules["__main__"], cls.__name__, cls, raising=False)
        return torch.load("new.ckpt", weights_only=False)


@pytest.mark.parametrize("namespace", [L, pl])
@pytest.mark.parametrize("start_method", ["popen", "spawn"])
def test_a_strategy_and_its_class_pickle_as_the_public_name(namespace, start_method):
    strategy = attached(HybridParallelStrategy(model_parallel_size=2, start_method=start_method), namespace)
    for value in (strategy, type(strategy)):
        assert our_names(pickle.dumps(value, 2)) == {"lightning_mp HybridParallelStrategy"}
    assert pickle.loads(pickle.dumps(type(strategy))) is HybridParallelStrategy
    for each in (pickle.loads(pickle.dumps(strategy)), copy.deepcopy(strategy)):
        assert type(each) is type(strategy) and each.data_parallel_size == 2
        assert vars(each).keys() == vars(strategy).keys()
        assert vars(each.launcher).keys() == vars(strategy.launcher).keys()


def test_a_copy_needs_no_plan_file():
    Path("plan.json").write_bytes((DATA / "objects_2_plan.json").read_bytes())
    pickled = pickle.dumps(HybridParallelStrategy(plan="plan.json"))
    Path("plan.json").unlink()
    assert pickle.loads(pickled)._config.plan == {"net.0": "column", "net.2": "row"}


class Saves(Task):
    def on_train_end(self):
        self.trainer.save_checkpoint("saved.ckpt")

    def on_save_checkpoint(self, checkpoint):
        checkpoint["strategy"] = self.trainer.strategy


def test_a_checkpoint_may_hold_the_running_strategy():
    def scenario(lab):
        lab.trainer().fit(Saves(mlp()), lab.loader())
        return list(torch.load("saved.ckpt", weights_only=False)["strategy"].plan.values())

    assert Lab(2).run(scenario) == [["column", "row"]] * 2


def test_the_objects_of_the_first_release_migrate():
    saved = migrated("objects_1.pt")
    assert [type(layer) for layer in saved["layers"]] == [ColumnParallelLinear, RowParallelLinear]
    assert dict(saved["plan"]) == {"0": "column", "1": "row"} and "feeds 1" in str(saved["plan"])
    assert type(saved["strategy"]) is HybridParallelStrategy and attached(saved["strategy"]).data_parallel_size == 2


def test_the_objects_of_the_second_release_migrate():
    saved = migrated("objects_2.pt")
    assert type(saved["plan"]) is Plan
    assert saved["plan"].__getstate__() == plan_file.read(DATA / "objects_2_plan.json").__getstate__()
    assert json.loads(json.dumps(saved["plan"].__getstate__()))["layers"][0]["ranges"] == [[[0, 3]], [[3, 5]]]

    module = saved["module"]
    assert (type(module), module.size) == (Model, Size.SMALL)
    assert (type(module.net[0]), type(module.net[2])) == (ColumnParallelLinear, RowParallelLinear)
    Path("new.ckpt").unlink()
    torch.testing.assert_close(module.state_dict(), migrated("objects_2.ckpt")["state_dict"], rtol=0, atol=0)

    arguments = {"model_parallel_size": "auto", "timeout": timedelta(seconds=60), "plan": saved["plan"]}
    arguments |= {"bucket_cap_mb": 3, "broadcast_buffers": False, "activation_checkpointing": ["net.*"]}
    assert saved["unused"]._config == HybridParallelStrategy(**arguments, shard_weights=True)._config
    assert isinstance(saved["own"], Own) and (saved["own"].note, saved["own"].data_parallel_size) == ("kept", 2)
    for name, namespace, replicas in [("lightning", L.pytorch, 2), ("pytorch_lightning", pl, 4)]:
        assert isinstance(saved[name], namespace.strategies.DDPStrategy)
        assert (saved[name].data_parallel_size, saved[name].launcher._start_method) == (replicas, "spawn")


@pytest.mark.parametrize("name", ["objects_2.ckpt", "objects_2_folder.ckpt"])
def test_an_old_checkpoint_names_the_command_and_resumes_after_it(name):
    def resume(path, weights_only=False):
        strategy, loader = HybridParallelStrategy(), torch.utils.data.DataLoader(torch.randn(8, 3), 4)
        trainer = L.Trainer(accelerator="cpu", devices=1, strategy=strategy, max_epochs=2, **QUIET)
        trainer.fit(Model(), loader, ckpt_path=path, weights_only=weights_only)
        return trainer.global_step

    def scenario(lab):
        command = re.escape(f"python -m lightning_mp.checkpoint.convert {DATA / name} NEW_FILE --trust")
        for weights_only in (True, False):
            for load in (resume, Model.load_from_checkpoint):
                with pytest.raises(pickle.UnpicklingError, match=command):
                    load(DATA / name, weights_only=weights_only)
        return resume("new.ckpt")

    saved = migrated(name)
    assert saved["hyper_parameters"]["strategy"].data_parallel_size == 2
    assert saved["optimizer_states"][0]["state"][0]["momentum_buffer"].abs().sum() > 0
    assert Lab(1).run(scenario) == [4]


def test_the_command_overwrites_nothing_and_runs_no_code_unless_it_is_trusted(capsys):
    Path("taken").write_text("precious")
    torch.save(b"", "cut.pt")
    Path("cut.pt").write_bytes(Path("cut.pt").read_bytes()[:100])
    for arguments, message in [
        ([DATA / "objects_2.pt", "taken", "--trust"], "no file yet"),
        ([DATA / "objects_2.pt", "new"], "add --trust"),
        ([DATA / "objects_2_folder.ckpt", "new"], "add --trust"),
        (["missing", "new", "--trust"], "missing"),
        (["cut.pt", "new", "--trust"], "truncated"),
    ]:
        with pytest.raises(SystemExit, match="1"):
            convert.main(list(map(str, arguments)))
        assert message in capsys.readouterr().err
    assert Path("taken").read_text() == "precious" and sorted(map(str, Path().iterdir())) == ["cut.pt", "taken"]


def test_an_internal_object_outside_a_strategy_or_a_plan_is_reported(capsys):
    with zipfile.ZipFile(DATA / "objects_1.pt") as old, zipfile.ZipFile("old.pt", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"\nPlan\n", b"\nPart\n"))
    with pytest.raises(SystemExit, match="1"):
        convert.main(["old.pt", "new.pt", "--trust"])
    assert "cannot be migrated" in capsys.readouterr().err and list(Path().iterdir()) == [Path("old.pt")]


def test_the_command_migrates_the_classes_of_a_script_that_it_cannot_import():
    command = [sys.executable, "-m", "lightning_mp.checkpoint.convert", DATA / "objects_2.pt", "new.pt", "--trust"]
    subprocess.run(command, check=True)
    assert b"__main__\nModel" in Path("new.pt").read_bytes()
