"""`save_weights` writes what `load_weights` and `from_pretrained` open."""

import shutil
import time
import weakref
from pathlib import Path

import pytest
import torch
import transformers
from families import build
from lab import Lab, Task, assert_same, matches_one_device, mlp, tokens
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins.io import TorchCheckpointIO
from ranks import alone, outcomes, rank
from safetensors.torch import load_file
from torch import nn

from lightning_mp import full_tensor, load_weights, save_weights
from lightning_mp.checkpoint import export, stream
from lightning_mp.comm import once
from lightning_mp.comm.process_mesh import current_health
from lightning_mp.tensor.sharded import ReplicatedView


@pytest.mark.parametrize(("family", "mesh"), [("gpt2", (3, 1)), ("llama", (2, 2))], ids=str)
def test_from_pretrained_opens_it_whoever_has_called(family, mesh):
    def scenario(lab):
        def save(trainer, module):
            save_weights(module.net, lab.folder / "all")
            if trainer.is_global_zero:
                save_weights(module, lab.folder / "one")

        module = build(family, 1)
        callbacks = [LambdaCallback(on_train_end=save)]
        lab.trainer({"keep_sharded": True}, callbacks=callbacks).fit(module, lab.loader(tokens(steps=2)))
        save_weights(module, lab.folder / "after")
        trained = {name: full_tensor(tensor) for name, tensor in module.net.state_dict().items()}
        for name in ("all", "one", "after"):
            loaded = transformers.AutoModelForCausalLM.from_pretrained(lab.folder / name)
            assert_same(loaded.state_dict(), trained, 0)
            load_weights(fresh := build(family, 1), lab.folder / name)
            assert_same(fresh.net.state_dict(), trained, 0)
        return trained

    matches_one_device(scenario, *mesh, tolerance=1e-5)  # transformers computes its loss in float32


def test_names_that_transformers_converts_and_all_dtypes_come_back():
    def work():
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
        config = transformers.MixtralConfig(vocab_size=11, num_hidden_layers=1, num_local_experts=2, **sizes)
        save_weights(model := transformers.MixtralForCausalLM(config).bfloat16(), "experts")
        assert_same(transformers.AutoModelForCausalLM.from_pretrained("experts").state_dict(), model.state_dict(), 0)

        net = mlp(nn.BatchNorm1d(23))
        net.mask, net.empty = nn.Buffer(torch.rand(3) > 0.5), nn.Buffer(torch.empty(0, 2))
        net.turned = nn.Buffer(torch.randn(3, 5).half().t())
        save_weights(net, "plain")
        assert_same(load_file("plain/model.safetensors"), net.state_dict(), 0)
        with pytest.raises(ValueError, match="meta device"):
            save_weights(net.to("meta"), "plain")

    alone(work)


def test_it_holds_one_tensor_and_a_failure_loses_nothing():
    def scenario(lab):
        def counting(*args):
            value = send(*args)
            whole.extend([] if value is None else [weakref.ref(value.untyped_storage())])
            assert sum(each() is not None for each in whole) <= 1
            return value

        whole, send, stream.gather = [], stream.gather, counting
        lab.trainer({"keep_sharded": True}).fit(module := Task(mlp()), lab.loader())
        save_weights(module, "model")
        before = Path("model/model.safetensors").read_bytes()

        def full_disk():
            raise OSError("No space left on device")

        export.heap.release = full_disk
        with pytest.raises(OSError, match="No space left"):
            save_weights(module, "model")
        assert [path.read_bytes() for path in Path("model").iterdir()] == [before]
        return len(whole) > 0, rank(), full_tensor(module.net[1].weight).shape

    assert Lab(2).run(scenario) == [(True, 0, (23, 10)), (False, 1, (23, 10))]


def test_the_stream_serves_views_and_a_plugin_gets_full_tensors():
    class Plugin(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            assert {type(tensor) for tensor in checkpoint["state_dict"].values()} == {torch.Tensor}
            super().save_checkpoint(checkpoint, path)

    def add_view(module, state, *_):
        state["view"] = module.net[1].weight.as_strided((4, 4), (7, 2))
        assert type(state["view"]) is ReplicatedView

    def scenario(lab):
        lab.trainer({"keep_sharded": True}, plugins=[Plugin()]).fit(module := Task(mlp()), lab.loader())
        want = {name: full_tensor(tensor) for name, tensor in module.state_dict().items()}
        lab.last.save_checkpoint("saved.ckpt")
        assert_same(dict(torch.load("saved.ckpt")["state_dict"]), want, 0)
        module.register_state_dict_post_hook(add_view)
        save_weights(module, "model")
        want["view"] = want["net.1.weight"].as_strided((4, 4), (7, 2))
        assert_same(load_file("model/model.safetensors"), want, 0)

    Lab(2, 2).run(scenario)


def test_a_whole_module_is_saved_by_all_ranks_together_or_by_any_alone():
    def scenario(lab):
        def slowly():
            writes.append(time.sleep(0.02))

        def full_disk():
            raise OSError("No space left on device")

        lab.trainer().fit(module := Task(mlp()), lab.loader())
        writes, export.heap.release, once.PATIENCE_SECONDS = [], slowly, 60
        for value in (1, 2):  # the second export replaces the first
            module.net[1].weight.data.fill_(value)
            save_weights(module, "all")
            assert load_file("all/model.safetensors")["net.1.weight"].unique().tolist() == [value]
            lab.last.strategy.barrier()
        assert bool(writes) == (rank() == 0)
        export.heap.release = full_disk if rank() == 0 else slowly
        with pytest.raises(OSError, match="Could not write all .*No space left"):
            save_weights(module, "all")
        export.heap.release, once.PATIENCE_SECONDS = slowly, 0.05
        module.net[1].weight.data.fill_(rank())
        time.sleep(0.3 * rank())
        save_weights(module, "staggered")
        lab.last.strategy.barrier()
        assert not load_file("staggered/model.safetensors")["net.1.weight"].any()
        for callers in (1, 3):  # from one line, first rank 0 alone and then all
            module.net[1].weight.data.fill_(callers)
            if rank() < callers:
                save_weights(module, "again")
                assert load_file("again/model.safetensors")["net.1.weight"].unique().tolist() == [callers]
            lab.last.strategy.barrier()
        for caller in range(3):
            if rank() == caller:
                save_weights(module, "one")
                assert_same(load_file("one/model.safetensors"), module.state_dict(), 0)
                shutil.rmtree("one")
            lab.last.strategy.barrier()
        if rank() == 2:  # once rank 0 has ended, and the store with it
            while current_health().store.call("check", ["anything"]) is not None:
                time.sleep(0.02)
            save_weights(module, "late")

    found = outcomes(3, lambda: scenario(Lab(3)), linger=False)
    assert not any(each.error for each in found), found
    assert Path("late/model.safetensors").exists()


def test_the_other_files_of_the_folder_stay():
    net = build("llama", 1).net
    net.save_pretrained("old", max_shard_size="10KB")
    shards = {path: path.read_bytes() for path in Path("old").glob("model*")}
    net.config.transformers_weights = "model.safetensors.index.json"
    net.lm_head.weight.data.add_(1)
    with pytest.warns(match="also holds model.safetensors.index.json of another export"):
        save_weights(net, "old")
    assert all(path.read_bytes() == content for path, content in shards.items()) and len(shards) > 2
    load_weights(loaded := build("llama", 1).net, "old")
    assert_same(loaded.state_dict(), net.state_dict(), 0)

    Path("config.json").write_text('{"learning_rate": 0.1}')
    with pytest.raises(OSError, match="config.json is not that of a transformers model"):
        save_weights(net, ".")
    assert not Path("model.safetensors").exists()
    save_weights(mlp(), ".")
    assert Path("config.json").read_text() == '{"learning_rate": 0.1}'
