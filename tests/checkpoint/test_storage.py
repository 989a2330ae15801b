"""Failed calls to the file system, damaged folders, and the leftovers of saves that did not finish."""

import builtins
import copy
import errno
import itertools
import os
import shutil
import warnings
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import fsspec
import pytest
import torch
from lab import Lab, Task, assert_same, matches_one_device, mlp, vectors
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO
from ranks import alone, errors, free_port, rank
from test_checkpoints import formats  # the import also registers "bucket://"
from torch import nn
from torch.distributed.checkpoint import FileSystemReader

from lightning_mp.checkpoint import folder, index, lazy, removal, single, storage
from lightning_mp.comm import health

FIXTURES = Path(__file__).parents[1] / "data"
CALLS = ["stat", "lstat", "mkdir", "open", "fsync", "replace", "rename", "scandir", "remove", "unlink", "rmdir"]
CALLS += ["symlink", "readlink"]


class Fault:
    """Fails the call of a given number, before it takes effect or after."""

    def __init__(self, number, code, after):
        self.left, self.code, self.after, self.name = number, code, after, None

    def call(self, function, *args, **kwargs):
        self.left -= 1
        if self.left != -1:
            return function(*args, **kwargs)
        self.name = f"{function.__name__}{args if function.__name__ != 'write' else ''}"
        if self.after:
            function(*args, **kwargs)
        raise OSError(self.code, "injected")

    @contextmanager
    def armed(self):
        fault, real_open = self, open

        class File:
            def __init__(self, *args, **kwargs):
                self.file = fault.call(real_open, *args, **kwargs)

            def __getattr__(self, name):
                found = getattr(self.file, name)
                return partial(fault.call, found) if name in ("read", "write", "flush", "close") else found

            def __enter__(self):
                return self

            def __exit__(self, *_):
                self.close()

        with pytest.MonkeyPatch.context() as patch:
            for name in CALLS:
                patch.setattr(os, name, partial(self.call, getattr(os, name)))
            patch.setattr(builtins, "open", File)
            yield


def read(path):
    return folder.load(path, True, lazy=False) if os.path.isdir(path) else torch.load(path)


class Numbered(Task):
    """Its checkpoints say which save they are from."""

    number = 0

    def on_save_checkpoint(self, checkpoint):
        checkpoint["number"] = self.number


@formats
@pytest.mark.parametrize(
    ("scheme", "last"), [("", True), ("", "link"), ("bucket://", True)], ids=["local", "link", "fsspec"]
)
def test_a_whole_checkpoint_remains_whichever_call_fails(scheme, last, sharded):
    """Each trial writes 2.ckpt, removes 1.ckpt and overwrites last.ckpt, as ModelCheckpoint does."""

    def trials(trainer, module):
        def save(saver, number):
            module.number, metrics = number, {"number": torch.tensor(number)}
            trainer.callbacks = [saver]
            saver._save_topk_checkpoint(trainer, metrics)
            saver._save_last_checkpoint(trainer, metrics)

        def numbers():
            paths = [path for path in Path("kept").glob("*.ckpt") if path.is_file() or (path / index.NAME).exists()]
            found = {path.name: read(path) for path in paths}
            for saved in found.values():
                assert_same(saved["state_dict"], weights, 0)
            return {name: saved["number"] for name, saved in found.items()}

        os.fsync = lambda descriptor: None  # still a call that can fail, but a quick one
        os.fsync.__name__ = "fsync"
        options = {"auto_insert_metric_name": False, "enable_version_counter": False, "save_last": last}
        first = ModelCheckpoint(f"{scheme}{Path.cwd()}/kept", "{number}", **options)
        weights = {name: torch.tensor(value.tolist()) for name, value in module.state_dict().items()}
        save(first, 1)
        if rank() == 0:
            shutil.copytree("kept", "before", symlinks=True)
        # Errors that code is apt to take for "not there" or to pass over, and a call that took effect all the same.
        kinds = [(errno.ENOENT, False), (errno.EACCES, True)]
        for victim, (code, after) in itertools.product((0, 1), kinds):
            for number in itertools.count():
                fault, raised = Fault(number if rank() == victim else -1, code, after), False
                try:
                    with fault.armed(), warnings.catch_warnings(action="ignore"):
                        save(copy.copy(first), 2)
                except OSError:
                    raised = True
                name = trainer.strategy.broadcast(fault.name, victim)
                assert trainer.strategy.broadcast(raised) == raised, name
                if rank() == 0:
                    found = numbers()
                    assert found.get("last.ckpt") in ((1, 2) if raised else (2,)), (name, found)
                    assert found.get("2.ckpt") == 2 or (raised and found.get("1.ckpt") == 1), (name, found)
                    shutil.rmtree("kept")
                    shutil.copytree("before", "kept", symlinks=True)
                trainer.strategy.barrier()
                if name is None:
                    break
                outcomes.append((victim, raised))
        trainer.callbacks = []

    def scenario(lab):
        module = Numbered(nn.Linear(10, 5, bias=False), optimizer=partial(torch.optim.SGD, lr=0.1))
        lab.trainer(callbacks=[LambdaCallback(on_train_end=trials)]).fit(module, lab.loader())
        return outcomes

    outcomes = []
    found = Lab(2, sharded_checkpoint=sharded).run(scenario)[0]
    assert found.count((0, True)) > 20 and (0, False) in found and ((1, True) in found) == sharded


@pytest.mark.parametrize("target", ["best.ckpt", "file.ckpt", "gone.ckpt"])
def test_a_folder_replaces_a_link_and_spares_its_target_whichever_call_fails(target, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    folder.save({"epoch": 1}, "best.ckpt", None)
    single.save({"epoch": 1}, "file.ckpt")
    for after in (False, True):
        for number in itertools.count():
            if os.path.lexists("last.ckpt"):
                removal.remove("last.ckpt")
            storage.relink("./last.ckpt", target)
            fault, raised = Fault(number, errno.EACCES, after), True
            with suppress(OSError), fault.armed():
                folder.save({"epoch": 2}, "last.ckpt", None)
                raised = False
            assert read("best.ckpt") == read("file.ckpt") == {"epoch": 1}, fault.name
            if os.path.islink("last.ckpt"):
                assert raised and os.readlink("last.ckpt") == target, fault.name
            else:
                assert read("last.ckpt") == {"epoch": 2}, fault.name
            if fault.name is None:
                break
    assert sorted(os.listdir()) == ["best.ckpt", "file.ckpt", "last.ckpt"] and len(os.listdir("last.ckpt")) == 2


@pytest.mark.parametrize("last", [True, "link"])
def test_a_tensor_that_was_kept_outlives_its_checkpoint(last):
    def scenario(lab):
        lazy.MIN_BYTES, kept, module = 0, [], Task(mlp())
        keep = LambdaCallback(on_load_checkpoint=lambda _, __, saved: kept.append(saved["state_dict"]["net.1.weight"]))
        for epochs, start in ((1, None), (3, "last")):
            want = torch.tensor(module.net[1].weight.tolist())
            saver = ModelCheckpoint("kept", save_last=last)
            trainer = lab.trainer(callbacks=[keep, saver], enable_checkpointing=True, max_epochs=epochs)
            trainer.fit(module, lab.loader(), ckpt_path=start)
        assert torch.equal(kept[0], want)

    Lab(2, sharded_checkpoint=True, keep_sharded=True).run(scenario)


def test_a_cache_does_not_serve_the_checkpoint_that_was_overwritten():
    root = f"simplecache::bucket://{Path.cwd()}"
    for epoch in (1, 2):
        folder.save({"epoch": epoch}, f"{root}/folder.ckpt", None)
        single.save({"epoch": epoch}, f"{root}/file.ckpt")
        with fsspec.open(f"{root}/file.ckpt") as file:
            assert torch.load(file) == folder.load(f"{root}/folder.ckpt", True, lazy=False) == {"epoch": epoch}


def test_a_failed_asynchronous_save_keeps_the_earlier_checkpoint():
    class FailsLater(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            if checkpoint["epoch"] == 2:
                raise OSError("the disk is full")
            super().save_checkpoint(checkpoint, path)

    flags = {"callbacks": [ModelCheckpoint("kept", "{epoch}")], "enable_checkpointing": True, "max_epochs": 3}
    lab = Lab(1)
    found = errors(
        1, lambda: lab.trainer(plugins=[AsyncCheckpointIO(FailsLater())], **flags).fit(Task(mlp()), lab.loader())
    )
    assert "the disk is full" in found[0] and os.listdir("kept") == ["epoch=1.ckpt"]


@pytest.mark.parametrize("save_last", [True, "link"])
def test_a_save_that_is_skipped_after_a_failure_removes_nothing(save_last, monkeypatch):
    def fail(trainer, *_):
        if trainer.global_step == 6 and rank() == 1:
            raise KeyError

    monkeypatch.setattr(health, "RENDEZVOUS_SECONDS", 0.2)
    saver = ModelCheckpoint("kept", save_last=save_last, save_on_exception=True)
    saver.CHECKPOINT_NAME_LAST = "last" if save_last == "link" else "last-{epoch}"
    callbacks = [saver, LambdaCallback(on_train_batch_end=fail)]
    errors(2, lambda: Lab(2).fit(Task(mlp()), callbacks=callbacks, enable_checkpointing=True, max_epochs=2))
    assert [torch.load(path)["global_step"] for path in Path("kept").glob("last*")] == [4]


def flip(path, position):
    with open(path, "r+b") as file:
        file.seek(position)
        byte = file.read(1)[0]
        file.seek(position)
        file.write(bytes([byte ^ 1]))


def test_any_flipped_byte_is_an_error_that_names_the_file():
    folder.save({"state_dict": {"weight": torch.arange(3.0)}, "epoch": 1}, "saved.ckpt", None)
    files = [path for path in Path("saved.ckpt").rglob("*") if path.is_file()]
    assert len(files) == 2
    for path in files:
        for position in range(path.stat().st_size):
            flip(path, position)
            with pytest.raises(RuntimeError, match=f"saved.ckpt .* damaged in {path.relative_to('saved.ckpt')}"):
                read("saved.ckpt")
            flip(path, position)
    assert read("saved.ckpt")["epoch"] == 1


@pytest.mark.parametrize("fixture", ["format_1.ckpt", "format_1_with_checksums.ckpt", "format_1_with_contents.ckpt"])
def test_earlier_folders_open_and_show_damage(fixture):
    shutil.copytree(FIXTURES / fixture, "old.ckpt")
    assert torch.equal(read("old.ckpt")["state_dict"]["net.weight"], torch.arange(50.0).view(5, 10))
    path = next(Path("old.ckpt").glob("*/__0_0.distcp"))
    dtype = read("old.ckpt")["state_dict"]["net.weight"].dtype
    flip(path, path.read_bytes().index(torch.tensor([1, 2], dtype=dtype).numpy().tobytes()))
    with pytest.raises(RuntimeError, match="old.ckpt .* damaged in .*__0_0.distcp"):
        read("old.ckpt")


def test_all_ranks_name_damage_in_a_tensor_that_none_would_read():
    def scenario(lab):
        lazy.MIN_BYTES = 0
        module = Task(mlp())
        lab.trainer().fit(module, lab.loader())
        lab.last.save_checkpoint("saved.ckpt")
        places = FileSystemReader("saved.ckpt").read_metadata().storage_data
        place = [place for key, place in places.items() if key.fqn.startswith("optimizer_states")][-1]
        if rank() == 0:
            flip(f"saved.ckpt/{place.relative_path}", place.offset + place.length // 2)
        lab.last.strategy.barrier()
        with pytest.raises(RuntimeError, match=f"saved.ckpt .* damaged in {place.relative_path}"):
            lab.trainer().validate(module, lab.loader(), "saved.ckpt")

    Lab(2, sharded_checkpoint=True, keep_sharded=True).run(scenario)


def test_a_folder_resumes_beside_a_plugin_and_opens_with_load_from_checkpoint():
    def scenario(lab):
        for epochs, start in ((1, None), (2, lab.folder / "kept.ckpt")):
            saver, module = ModelCheckpoint(lab.folder, "kept", enable_version_counter=False), Task(mlp())
            flags = {"callbacks": [saver], "enable_checkpointing": True, "plugins": [AsyncCheckpointIO()]}
            with warnings.catch_warnings(record=True, action="always") as caught:
                lab.trainer(max_epochs=epochs, **flags).fit(module, lab.loader(), ckpt_path=start)
        assert not lab.mp or rank() or any("AsyncCheckpointIO is not used" in str(each.message) for each in caught)
        return module.state_dict()

    want = matches_one_device(scenario, sharded_checkpoint=True)
    assert_same(Task.load_from_checkpoint("mesh/kept.ckpt", net=mlp()).state_dict(), want)
    with torch.device("meta"):
        assert Task.load_from_checkpoint("mesh/kept.ckpt", "meta", net=mlp()).device.type == "meta"


@formats
@pytest.mark.parametrize("scheme", ["", "bucket://"], ids=["local", "fsspec"])
def test_leftovers_are_never_resumed_from(scheme, sharded):
    def resumed_at(ckpt_path, *more):
        steps, lab = [], Lab(1, sharded_checkpoint=sharded)
        lab.folder = root
        note = LambdaCallback(on_train_start=lambda trainer, _: steps.append(trainer.global_step))
        callbacks = [note, ModelCheckpoint(root, save_top_k=0), *more]
        trainer = lab.trainer(callbacks=callbacks, enable_checkpointing=True, max_epochs=2)
        trainer.fit(Task(mlp()), lab.loader(vectors(steps=1)), ckpt_path=ckpt_path)
        return steps[0]

    def leave_leftovers():
        for name in ("hpc_ckpt_2.ckpt", "last-v1.ckpt", "on_exception.ckpt"):
            Path("run", name, "data-0123abcd").mkdir(parents=True, exist_ok=True)
            Path("run", name, "data-0123abcd", "__0_0.distcp").write_text("half")
        Path("run/.hpc_ckpt_3.ckpt.part").write_text("half")

    def work():
        os.environ.update(SLURM_NTASKS="1", SLURM_JOB_NAME="job", SLURM_JOB_ID="7", SLURM_NODELIST="127.0.0.1")
        os.environ.update(SLURM_PROCID="0", SLURM_NODEID="0", SLURM_LOCALID="0", MASTER_PORT=str(free_port()))
        leave_leftovers()
        assert resumed_at(None) == resumed_at("last") == resumed_at(None, OnExceptionCheckpoint(root)) == 0
        lab = Lab(1, sharded_checkpoint=sharded)
        lab.trainer().fit(Task(mlp()), lab.loader(vectors(steps=1)))
        lab.last.save_checkpoint("run/last.ckpt")
        leave_leftovers()
        assert resumed_at("last") == 1
        lab.last.save_checkpoint("run/hpc_ckpt_1.ckpt")
        assert resumed_at(None) == resumed_at("hpc") == 1

    root = f"{scheme}{Path.cwd()}/run"
    alone(work)
