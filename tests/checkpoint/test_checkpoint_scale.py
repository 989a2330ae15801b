"""What a rank does and reads to save and to resume. It must not grow with the number of ranks."""

import gc
import itertools
import pickle
import shutil
import sys
from collections import Counter
from pathlib import Path

import fsspec
import pytest
import scale_checkpoints
import torch
from lab import Lab, Task, assert_same, mlp
from ranks import alone, errors, on_mesh, rank
from test_checkpoints import Bucket
from torch.distributed.checkpoint import FileSystemReader, load, metadata

from lightning_mp import load_weights, local_tensor
from lightning_mp.checkpoint import folder, index, lazy, parts, torch_index
from lightning_mp.comm.group import Group
from lightning_mp.tensor.cut import Cut, even
from lightning_mp.tensor.placement import Shard
from lightning_mp.tensor.redistribute import gather
from lightning_mp.tensor.sharded import own_part, wrap


def count_calls():
    """Returns a function that says how many calls, of Python's and C's functions, this thread has made since."""
    calls = 0

    def note(*_):
        nonlocal calls
        calls += 1

    sys.setprofile(note)
    return lambda: calls / 2


@pytest.mark.parametrize("kind", ["folder", "file"])
@pytest.mark.parametrize("mode", scale_checkpoints.MODES)
def test_a_rank_makes_no_more_calls_among_more_ranks(mode, kind, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    monkeypatch.setattr(scale_checkpoints, "WEIGHTS", 2)

    def work():
        gc.disable()  # a collection would run callbacks in whichever rank it interrupts
        return [list(scale_checkpoints.costs(mode, kind, ranks, count_calls)) for ranks in (8, 16, 64)][1:]

    for (action, number, few), (_, _, many) in zip(*alone(work)):
        assert many - few < 48, (action, number, few, many)  # which is less than one call for each further rank


class Counting(Bucket):
    """Like an object store, it serves ranges without opening the file. It counts how often each byte is fetched."""

    protocol, fetched = "counting", Counter()

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("counting://"))

    def _open(self, path, mode="rb", **options):
        assert "r" not in mode, f"{path} is opened"
        return super()._open(path, mode, **options)

    def cat_file(self, path, start=None, end=None):
        content = Path(path).read_bytes()
        self.fetched.update((Path(path).name, position) for position in range(len(content))[start:end])
        return content[start:end]


fsspec.register_implementation("counting", Counting)


def test_at_a_url_a_rank_fetches_each_byte_once_and_only_its_own_shards():
    url = f"counting://{Path.cwd()}/saved.ckpt"

    def fetched_by(action):
        Counting.fetched.clear()
        with torch.device("meta"):
            module = Task(mlp())
        action(module)
        return Counter(Counting.fetched), {name: tensor.clone() for name, tensor in module.state_dict().items()}

    def scenario(lab):
        def with_weights(module):
            load_weights(module, url)
            lab.trainer().validate(module, lab.loader(), verbose=False)

        lazy.MIN_BYTES, module = 0, Task(mlp())
        lab.trainer().fit(module, lab.loader())
        lab.last.save_checkpoint(url)
        want = {name: tensor.clone() for name, tensor in module.state_dict().items()}
        resumed = fetched_by(lambda module: lab.trainer().fit(module, lab.loader(), ckpt_path=url))
        return want, resumed, fetched_by(with_weights)

    found = Lab(2, sharded_checkpoint=True, keep_sharded=True).run(scenario)
    places = FileSystemReader("saved.ckpt").read_metadata().storage_data
    shards = [place for key, place in places.items() if key.fqn.endswith("net.1.weight")]
    for number, (want, *loads) in enumerate(found):
        for fetched, got in loads:
            assert_same(got, want, 0)
            assert set(fetched.values()) == {1}
            files = [(Path(place.relative_path).name, place.offset) for place in shards]
            assert [name for name, offset in files if (name, offset) in fetched] == [f"__{number}_0.distcp"]
    checked = set().union(*(resumed[0] for _, resumed, _ in found))
    assert len(checked) == sum(path.stat().st_size for path in Path("saved.ckpt").rglob("*") if path.is_file())


class Assigning(Task):
    def load_state_dict(self, state, strict=True):
        return super().load_state_dict(state, strict, assign=True)


@pytest.mark.parametrize("kind", [Task, Assigning])
def test_among_many_fsdp_ranks_a_module_in_memory_reads_only_its_shards_unless_it_loads_in_its_own_way(kind):
    def scenario(lab):
        lazy.MIN_BYTES, folder.FEW_CHUNKS, files, load = 0, 2, set(), parts.Reader.load
        lab.trainer().fit(first := kind(mlp()), lab.loader())
        lab.last.save_checkpoint("saved.ckpt")

        def noting(reader, entry, *args):
            files.update([Path(entry.file).name] if entry.key == "state_dict.net.1.weight" else [])
            return load(reader, entry, *args)

        parts.Reader.load = noting
        lab.trainer().fit(second := kind(mlp()), lab.loader(), ckpt_path="saved.ckpt")
        assert_same(*({name: p.clone() for name, p in each.state_dict().items()} for each in (second, first)), 0)
        assert local_tensor(second.net[1].weight).numel() < second.net[1].weight.numel() / 2
        return sorted(files)

    names = [f"__{number}_0.distcp" for number in range(3)]
    found = Lab(1, 3, shard_weights=True, sharded_checkpoint=True, keep_sharded=True).run(scenario)
    assert found == ([[name] for name in names] if kind is Task else [names] * 3)


def test_a_resume_from_a_url_needs_no_room_for_temporary_files(monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", "missing")
    folder.save({"state_dict": {"weight": torch.arange(3.0)}}, url := f"bucket://{Path.cwd()}/saved.ckpt", None)
    assert folder.load(url, True, True, Group.fake(1))["state_dict"]["weight"].tolist() == [0, 1, 2]


WHOLE = torch.arange(2.0 * 42 * 5).view(2, 42, 5)
CUTS = [even(42, 3), Cut([2, 0, 0, 1, 2, 1, 0], 3, 2, 3), Cut([2, 0], 3, 21), Cut([0, 1, 2], 3, 1, 14)]


def test_any_cut_is_gathered_and_is_read_as_any_other():
    """Among them are interleaved cuts, one that leaves a rank nothing, and one along another axis."""

    def work(mesh):
        lazy.MIN_BYTES = 0
        shards = [*(Shard(mesh.model, 1, cut) for cut in CUTS), Shard(mesh.model, 2, even(5, 3))]
        tensors = {str(n): wrap(own_part(WHOLE, shard), shard) for n, shard in enumerate(shards)}
        folder.save({"state_dict": tensors}, "saved.ckpt", mesh)
        saved = folder.load("saved.ckpt", True, True, mesh.world)["state_dict"]
        index.offset_of_contents = lambda end: None  # as in a folder of the last release
        earlier = folder.load("saved.ckpt", True, True, mesh.world)["state_dict"]
        for name, tensor in tensors.items():
            for shard, source in itertools.product(shards, (saved, earlier)):
                assert torch.equal(own_part(source[name], shard), shard.take(WHOLE))
            whole = gather(tensor.local, tensor.sharding, "test", 1)
            assert torch.equal(whole, WHOLE) and whole.is_contiguous() if rank() == 1 else whole is None

    def read_with_torch():
        found = {f"state_dict.{n}": torch.empty_like(WHOLE) for n in range(5)}
        load(found, storage_reader=FileSystemReader("saved.ckpt"), no_dist=True)
        return list(found.values())

    on_mesh(3, work)
    assert_same(alone(read_with_torch), [WHOLE] * 5, 0)
    assert_same(list(folder.load("saved.ckpt", True, False)["state_dict"].values()), [WHOLE] * 5, 0)
    opened = folder.load("saved.ckpt", True, True)["state_dict"]  # all are small, but one has many chunks
    assert [name for name, tensor in opened.items() if type(tensor) is not torch.Tensor] == ["1", "3"]

    # With torch's index alone it is a folder as the first release wrote them.
    shutil.copytree("saved.ckpt", "earlier.ckpt")
    described = torch_index.decode(Path("saved.ckpt", index.NAME).read_bytes())
    del described.checksums
    Path("earlier.ckpt", index.NAME).write_bytes(pickle.dumps(described))
    assert_same(list(folder.load("earlier.ckpt", True, False)["state_dict"].values()), [WHOLE] * 5, 0)


def test_all_ranks_name_damage_in_the_index_that_none_decodes(monkeypatch):
    monkeypatch.setattr(index, "_BLOCK_BYTES", 100)
    folder.save({"state_dict": {"weight": WHOLE}}, "saved.ckpt", None)
    path = Path("saved.ckpt", index.NAME)
    content = path.read_bytes()

    def work(mesh):
        for position in range(0, len(content), 50):
            if rank() == 0:
                path.write_bytes(content[:position] + bytes([content[position] ^ 1]) + content[position + 1 :])
            mesh.world.barrier("test")
            with pytest.raises(RuntimeError, match="saved.ckpt is truncated or damaged in .metadata"):
                folder.load("saved.ckpt", True, True, mesh.world)

    on_mesh(3, work)


def test_a_tensor_of_all_replicas_that_only_one_lists_is_refused():
    class Forgets(Task):
        def on_save_checkpoint(self, checkpoint):
            if rank() == 0:
                checkpoint["extra"] = checkpoint["state_dict"]["net.1.weight"]

    def work():
        lab = Lab(1, 2, shard_weights=True, sharded_checkpoint=True, keep_sharded=True)
        lab.trainer().fit(Forgets(mlp()), lab.loader())
        lab.last.save_checkpoint("saved.ckpt")

    assert all("different tensors at extra" in error for error in errors(2, work))


def test_two_tensors_with_one_path_are_refused():
    with pytest.raises(ValueError, match="have the path state_dict.a.b"):
        folder.save({"state_dict": {"a.b": torch.ones(1), "a": {"b": torch.zeros(1)}}}, "saved.ckpt", None)


def test_a_folder_that_the_ranks_do_not_share_is_refused():
    def work(mesh):
        shard = Shard(mesh.model, 1, even(42, 2))
        with pytest.raises(OSError, match="cannot see the other ranks' files"):
            folder.save({"weight": wrap(own_part(WHOLE, shard), shard)}, f"{rank()}.ckpt", mesh)

    on_mesh(2, work)


def test_an_index_of_another_tool_is_not_called_damaged():
    Path("theirs").mkdir()
    Path("theirs", index.NAME).write_bytes(pickle.dumps(metadata.Metadata({}, storage_data={})))
    with pytest.raises(ValueError, match="theirs was not written by lightning_mp"):
        folder.load("theirs", True, True, Group.fake(1))


def test_an_index_may_use_getattr_for_an_enum_as_python_3_11_2_does_and_for_nothing_else():
    class Attribute:
        def __init__(self, *arguments):
            self.arguments = arguments

        def __reduce__(self):
            return getattr, self.arguments

    def decoded(*arguments):
        return torch_index.decode(pickle.dumps(metadata.Metadata({}, Attribute(*arguments)))).planner_data

    member = next(iter(metadata._MEM_FORMAT_ENCODING))
    assert decoded(type(member), member.name) is member
    with pytest.raises(pickle.UnpicklingError, match="builtins.getattr"):
        decoded(torch.Size, "count")
