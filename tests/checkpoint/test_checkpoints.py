import itertools
import os
import pickle
import resource
import signal
import subprocess
import sys
from pathlib import Path

import fsspec
import pytest
import torch
from blocks import Block
from fsspec.implementations.local import LocalFileSystem
from lab import Lab, Task, assert_same, mlp, vectors
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from ranks import alone, errors, outcomes, rank
from torch import nn
from torch.distributed.checkpoint import FileSystemReader, load

from lightning_mp.checkpoint import folder, single
from lightning_mp.tensor import redistribute

formats = pytest.mark.parametrize("sharded", [False, True], ids=["file", "folder"])
DATA = vectors((6, 12), (6, 12))


def scheduled(parameters):
    optimizer = torch.optim.AdamW(parameters, 0.01)
    return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


def block():
    return Task(Block(), optimizer=scheduled)


def save(lab, path="saved.ckpt", epochs=1, module=None, **flags):
    lab.trainer(max_epochs=epochs, **flags).fit(module or block(), lab.loader(DATA))
    lab.last.save_checkpoint(path)


def resume(lab, path="saved.ckpt", **flags):
    return lab.fit(block(), DATA, ckpt_path=path, max_epochs=3, options={"sharded_checkpoint": False}, **flags)


GRIDS = [(1, 1), (1, 2), (2, 1), (2, 2), (3, 1)]


@formats
@pytest.mark.parametrize("grids", list(itertools.pairwise(GRIDS + GRIDS[:1])), ids=str)
def test_a_run_resumes_on_another_mesh(grids, sharded):
    def saving(lab):
        saver = ModelCheckpoint(".", "saved", enable_version_counter=False)
        lab.trainer(callbacks=[saver], enable_checkpointing=True).fit(block(), lab.loader(DATA))

    want = alone(lambda: Lab().fit(block(), DATA, max_epochs=3))
    Lab(*grids[0], sharded_checkpoint=sharded, shard_optimizer=True).run(saving)
    assert Path("saved.ckpt").is_dir() == sharded
    for got in Lab(*grids[1], shard_optimizer=True).run(resume):
        assert_same(got, want, 1e-7)


def test_the_file_is_one_devices_and_opens_without_the_package():
    def save_twice(lab):
        save(lab)
        single._MIN_STREAMED_BYTES = 0
        redistribute._PIECE_BYTES = 1
        torch.manual_seed(0)
        lab.options = {**lab.options, "keep_sharded": True}
        save(lab, "streamed.ckpt")

    alone(lambda: save(Lab(), "alone.ckpt"))
    Lab(2, 2).run(save_twice)
    for name in ("saved.ckpt", "streamed.ckpt"):
        assert_same(torch.load(name), torch.load("alone.ckpt"), 1e-7)
    assert b"lightning_mp" not in Path("saved.ckpt").read_bytes()


def test_a_folder_converts_to_the_ordinary_file_and_torch_reads_it():
    alone(lambda: save(Lab(), "alone.ckpt"))
    Lab(2, 2, sharded_checkpoint=True, keep_sharded=True).run(save)
    command = [sys.executable, "-m", "lightning_mp.checkpoint.convert", "saved.ckpt", "plain.ckpt"]
    subprocess.run(command, check=True)
    want = torch.load("alone.ckpt")
    assert_same(torch.load("plain.ckpt"), want, 1e-7)
    assert len(list(Path("saved.ckpt").glob("*/*.distcp"))) == 2

    def read_with_torch():
        found = {"state_dict.net.qkv.weight": torch.empty(36, 12)}
        load(found, storage_reader=FileSystemReader("saved.ckpt"), no_dist=True)
        return found["state_dict.net.qkv.weight"]

    assert_same(alone(read_with_torch), want["state_dict"]["net.qkv.weight"], 1e-7)


def test_a_folder_of_format_1_still_opens():
    saved = folder.load(Path(__file__).parents[1] / "data" / "format_1.ckpt", weights_only=True, lazy=False)
    assert torch.equal(saved["state_dict"]["net.weight"], torch.arange(50.0).view(5, 10))
    assert saved["optimizer_states"][0]["state"][0]["momentum_buffer"].shape == (5, 10) and saved["global_step"] == 4


class Bucket(LocalFileSystem):
    protocol, local_file = "bucket", False

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("bucket://"))


fsspec.register_implementation("bucket", Bucket)


@pytest.mark.parametrize("scheme", ["", "bucket://"], ids=["local", "fsspec"])
def test_model_checkpoint_keeps_the_best_folders_and_the_last(scheme):
    root = f"{scheme}{Path.cwd()}/kept"

    def scenario(lab):
        saver, loader = ModelCheckpoint(root, monitor="val", save_top_k=2, save_last=True), lab.loader(DATA)
        lab.trainer(max_epochs=4, callbacks=[saver], enable_checkpointing=True).fit(block(), loader, loader)
        again = lab.last.validate(block(), loader, ckpt_path="best", verbose=False)
        assert again[0]["val"] == pytest.approx(saver.best_model_score.item())

    Lab(2, sharded_checkpoint=True).run(scenario)
    assert sorted(os.listdir("kept")) == ["epoch=2-step=12.ckpt", "epoch=3-step=16.ckpt", "last.ckpt"]
    assert len(os.listdir("kept/last.ckpt")) == 2


def saving_with(trouble, sharded):
    """Overwrites a good checkpoint, after `trouble` has been prepared."""
    Lab(2, sharded_checkpoint=sharded).run(save)
    before = Lab(2).run(resume)[0]

    def overwrite(trainer, module):
        trouble()
        trainer.save_checkpoint("saved.ckpt")

    lab, callback = Lab(2, sharded_checkpoint=sharded), LambdaCallback(on_train_end=overwrite)
    found = outcomes(2, lambda: lab.trainer(max_epochs=2, callbacks=[callback]).fit(block(), lab.loader(DATA)))
    assert_same(Lab(2).run(resume)[0], before, 0)
    return [each.error for each in found]


@formats
def test_a_full_disk_leaves_the_earlier_checkpoint_whole(sharded):
    found = saving_with(lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000)), sharded)
    assert all("Could not write saved.ckpt" in error for error in found), found


@formats
def test_a_kill_during_a_save_leaves_the_earlier_checkpoint_whole(sharded):
    def die_after_3000_bytes():
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if rank() == 0:
            resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))

    first, second = saving_with(die_after_3000_bytes, sharded)
    assert "without a word" in first and "Rank 0 ended or was killed" in second


@formats
def test_a_truncated_or_mismatched_checkpoint_is_refused_by_name(sharded):
    Lab(2, sharded_checkpoint=sharded).run(save)
    for error in errors(2, lambda: Lab(2).fit(Task(mlp()), ckpt_path="saved.ckpt")):
        assert "saved.ckpt does not match this module" in error
    victim = next(Path("saved.ckpt").glob("*/*.distcp")) if sharded else Path("saved.ckpt")
    os.truncate(victim, victim.stat().st_size // 2)
    assert all("saved.ckpt is truncated" in error for error in errors(2, lambda: resume(Lab(2))))


class Foreign:
    pass


@formats
def test_loading_honours_weights_only(sharded):
    extra = LambdaCallback(on_save_checkpoint=lambda trainer, module, checkpoint: checkpoint.update(extra=Foreign()))
    Lab(2, sharded_checkpoint=sharded).run(lambda lab: save(lab, callbacks=[extra]))

    def scenario(lab):
        with pytest.raises(pickle.UnpicklingError, match="saved.ckpt"):
            lab.trainer().validate(block(), lab.loader(DATA), ckpt_path="saved.ckpt", weights_only=True)
        return lab.trainer().validate(block(), lab.loader(DATA), "saved.ckpt", False, weights_only=False)

    assert "val" in Lab(2).run(scenario)[0][0]


def test_a_layer_among_the_hyperparameters_is_saved_whole():
    class Remembers(Task):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["hyper_parameters"] = {"net": self.net}

    def scenario(lab):
        saver = ModelCheckpoint(".", "saved")
        lab.trainer(callbacks=[saver], enable_checkpointing=True).fit(Remembers(mlp()), lab.loader())

    Lab(2).run(scenario)
    saved = torch.load("saved.ckpt", weights_only=False)
    layer = saved["hyper_parameters"]["net"][1]
    assert type(layer) is nn.Linear and torch.equal(layer.weight, saved["state_dict"]["net.1.weight"])
    assert b"lightning_mp" not in Path("saved.ckpt").read_bytes()
