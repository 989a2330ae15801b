"""A save or a removal touches only what is ours and replaced, also while another job saves to the same path."""

import multiprocessing
import os
import shutil
from pathlib import Path

import fsspec
import pytest
import torch
from lab import Lab, Task, mlp
from lightning.pytorch.callbacks import ModelCheckpoint
from ranks import alone, errors, rank, results
from test_checkpoints import formats  # the import also registers "bucket://"
from test_storage import FIXTURES, read

from lightning_mp import save_weights
from lightning_mp.checkpoint import drafts, folder, lazy, parts, removal, single, storage
from lightning_mp.checkpoint.errors import reading_file
from lightning_mp.comm.group import Group
from lightning_mp.comm.health import RankError

USERS = ["data-20240115/samples.csv", "data-20240116/__0_0.distcp", "data-20240116/.metadata", "data-20240117", "notes"]


def files(root):
    return {str(path.relative_to(root)) for path in Path(root).rglob("*") if path.is_file()}


def write(root, *names):
    for name in names:
        Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        Path(root, name).write_text(name)


def save(path, sharded, **checkpoint):
    folder.save(checkpoint, path, None) if sharded else single.save(checkpoint, path)


@pytest.mark.parametrize("scheme", ["", "bucket://"], ids=["local", "fsspec"])
@pytest.mark.parametrize("fixture", ["format_1.ckpt", "format_1_with_checksums.ckpt", "format_1_with_contents.ckpt"])
def test_folders_of_every_release_are_replaced_and_removed_and_the_users_files_stay(fixture, scheme):
    for name in ("plain", "replaced", "removed"):
        shutil.copytree(FIXTURES / fixture, name)
    removal.remove(f"{scheme}{Path.cwd()}/plain")
    assert not Path("plain").exists()
    write("elsewhere", "__0_0.distcp")
    for name in ("replaced", "removed"):
        write(name, *USERS)
        Path(name, "data-20240118").symlink_to("../elsewhere")
    save(f"{scheme}{Path.cwd()}/replaced", True, epoch=2)
    assert read("replaced") == {"epoch": 2} and len(files("replaced") - set(USERS)) == 2
    for name in ("replaced", "removed"):
        with pytest.raises(OSError, match="data-20240115 is no part of the checkpoint"):
            removal.remove(f"{scheme}{Path.cwd()}/{name}")
        assert files(name) == set(USERS)
    assert files("elsewhere") == {"__0_0.distcp"}


def test_another_tools_checkpoint_is_neither_replaced_nor_removed():
    write("theirs", ".metadata", "__0_0.distcp")
    with pytest.raises(OSError, match="was not written by lightning_mp"):
        save("theirs", True, epoch=1)
    with pytest.raises(OSError, match="no part of the checkpoint"):
        removal.remove("theirs")
    assert files("theirs") == {".metadata", "__0_0.distcp"} and Path("theirs/.metadata").read_text() == ".metadata"


def test_the_link_to_the_last_replaces_a_checkpoint_but_not_the_users_files():
    def fit(root):
        saver = ModelCheckpoint(root, save_last="link", enable_version_counter=False)
        lab.trainer(callbacks=[saver], enable_checkpointing=True).fit(Task(mlp()), lab.loader())

    lab = Lab(1, sharded_checkpoint=True)
    save("ours/last.ckpt", True, epoch=1)
    write("theirs/last.ckpt", "notes")
    assert "no part of a checkpoint" in errors(1, lambda: [fit("ours"), fit("theirs")])[0]
    assert Path("ours/last.ckpt").is_symlink() and files("theirs/last.ckpt") == {"notes"}


@formats
@pytest.mark.parametrize("is_killed", [False, True], ids=["finishing", "killed"])
def test_another_jobs_draft_stays_until_that_job_has_ended(sharded, is_killed):
    def slow_job():
        def pause(descriptor):
            if os.path.isfile(f"/dev/fd/{descriptor}") and os.fstat(descriptor).st_size and not paused.is_set():
                paused.set(), os.read(gate, 1)

        os.fsync = pause
        save("out/last.ckpt", sharded, epoch=1)

    fork, (gate, opener) = multiprocessing.get_context("fork"), os.pipe()
    paused, job = fork.Event(), fork.Process(target=slow_job, daemon=True)
    job.start()
    assert paused.wait(60)
    draft = files("out")
    for epoch in (2, 3):
        save("out/last.ckpt", sharded, epoch=epoch)
    assert read("out/last.ckpt") == {"epoch": 3} and draft < files("out")
    job.kill() if is_killed else os.write(opener, b".")
    job.join()
    if is_killed:
        save("out/last.ckpt", sharded, epoch=4)
    assert read("out/last.ckpt") == {"epoch": 4 if is_killed else 1} and len(files("out")) == 1 + sharded


def test_jobs_that_keep_saving_to_one_path_leave_one_whole_checkpoint():
    def job():
        os.fsync = lambda descriptor: None
        for step in range(60):
            for sharded in (False, True):
                save(f"out/{sharded}", sharded, step=step, state_dict={"weight": torch.full((999,), rank())})

    results(3, job)
    for sharded in (False, True):
        assert (saved := read(f"out/{sharded}"))["step"] == 59 and len(saved["state_dict"]["weight"].unique()) == 1
    assert len(files("out")) == 3


def test_a_draft_from_another_host_is_removed_only_when_it_is_old():
    fresh, old = (drafts.beside("last.ckpt", f"00000000-1-0000000{number}") for number in (0, 1))
    write(".", fresh, old, ".unfinished-notes")
    os.utime(old, (0, 0))
    storage.discard_abandoned_drafts(fsspec.filesystem("file"), os.path.abspath("last.ckpt"))
    assert files(".") == {fresh, ".unfinished-notes"}


def out_of_memory(*_, **__):
    raise torch.OutOfMemoryError("CUDA out of memory")


@pytest.mark.parametrize(
    "export", [False, True, pytest.param(False, marks=pytest.mark.cuda)], ids=["file", "weights", "cuda"]
)
def test_running_out_of_memory_in_a_save_is_named_on_all_ranks(export):
    def work():
        single._MIN_STREAMED_BYTES = 0
        lab.trainer().fit(module := Task(mlp()), lab.loader())
        if rank() == 0:
            Group.gather = out_of_memory
        with pytest.raises(RankError if rank() else torch.OutOfMemoryError, match="CUDA out of memory") as raised:
            save_weights(module, "out") if export else lab.last.save_checkpoint("out/last.ckpt")
        assert "out of step" not in str(raised.value)

    lab = Lab(2, keep_sharded=True)
    results(2, work)
    assert not files("out")


def test_running_out_of_memory_in_a_load_does_not_blame_the_checkpoint(monkeypatch):
    def resume():
        lazy.MIN_BYTES, lazy._Source.__call__ = 0, out_of_memory
        lab.trainer().validate(Task(mlp()), lab.loader(), "file")

    lab = Lab(2)
    alone(lambda: [(one := Lab()).trainer().fit(Task(mlp()), one.loader()), one.last.save_checkpoint("file")])
    assert all("Memory ran out while loading file" in error for error in errors(2, resume))
    with pytest.raises(RuntimeError, match="^(?!.*damaged).*can't allocate memory"), reading_file("file"):
        torch.empty(1 << 58)
    save("folder", True, epoch=1)
    monkeypatch.setattr(parts, "_is_intact", lambda *_: bytes(1 << 60))
    with pytest.raises(MemoryError):
        read("folder")
