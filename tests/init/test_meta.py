"""Modules that are built without memory."""

import copy
import os
from pathlib import Path
from unittest import mock

import lightning as L
import peft
import pytest
import torch
import transformers
from blocks import SEQUENCES, Block
from families import FAMILIES, GROUPED, build, language
from lab import Lab, Net, Task, assert_same, matches_one_device, mlp, tokens, vectors
from lightning.pytorch.callbacks import LambdaCallback
from ranks import alone, errors, free_port, rank
from safetensors.torch import save_file
from torch import nn

from lightning_mp import load_weights, local_tensor
from lightning_mp.tensor.containers import tensors_in
from lightning_mp.tensor.sharded import LazyTensor


def built(lab, make):
    with torch.device("meta" if lab.mp else "cpu"):
        return make()


def stored(result):
    """A module that stayed sharded has no ordinary state dict."""
    return {key: value for key, value in result.items() if key != "module"}


def varied():
    layer = nn.TransformerEncoderLayer(12, 2, 20, batch_first=True)
    head = nn.Linear(12, 53, bias=False)
    net = nn.Sequential(nn.Embedding(53, 12, 4), nn.BatchNorm1d(6), nn.TransformerEncoder(layer, 2), Block(), head)
    head.weight = net[0].weight
    return Task(net, lambda net, batch: net(batch[0]).square().mean() / 100)


def test_the_weights_are_those_of_an_ordinary_build():
    def scenario(lab):
        module = built(lab, varied)
        result = lab.fit(module, tokens())
        assert module.net[0].weight is module.net[-1].weight
        assert not lab.mp or len(local_tensor(module.net[0].weight)) <= 18
        return stored(result)

    matches_one_device(scenario, 3)


def test_init_module_builds_without_memory():
    def scenario(lab):
        with lab.trainer().init_module(empty_init=bool(lab.mp)):
            module = Task(Block())
        assert module.net.mix.weight.is_meta == bool(lab.mp)
        return lab.fit(module, SEQUENCES, options={"keep_sharded": False})

    matches_one_device(scenario, 2, 2)


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert"])
def test_hugging_face_initialisation(name):
    def scenario(lab):
        return stored(lab.fit(built(lab, lambda: build(name, 2)), tokens()))

    matches_one_device(scenario, tolerance=FAMILIES[name].tolerance)


def test_a_tensor_that_nothing_initialises_is_named():
    def make():
        return Task(Net(lambda self, x: self.core(x) * self.gain, core=mlp(), gain=nn.Parameter(torch.ones(5))))

    assert all("net.gain" in error for error in errors(2, lambda: Lab(2).fit(built(Lab(2), make))))


def test_an_initialisation_of_ones_own_is_repeated():
    def make():
        net = mlp(nn.Linear(23, 23), nn.Linear(23, 23))
        nn.init.trunc_normal_(net[1].weight, std=0.2)
        net[2].weight.data.normal_(0, 0.1).mul_(2)
        nn.init.orthogonal_(net[3].weight[3:20])
        with torch.no_grad():
            net[4].weight[:, 10:13] = 0
            net[4].bias += 1
        nn.init.xavier_uniform_((extra := nn.Linear(5, 5)).weight)
        return Task(nn.Sequential(net, extra, copy.deepcopy(extra)).float())

    matches_one_device(lambda lab: stored(lab.fit(built(lab, make))), tolerance=1e-6)


@pytest.mark.parametrize(
    "edit",
    [
        lambda layer: layer.weight.data.copy_(torch.randn(5, 23)),
        lambda layer: setattr(layer.weight, "data", torch.randn(5, 23)),
        lambda layer: setattr(layer, "weight", nn.Parameter(torch.randn(5, 23))),
    ],
)
def test_an_initialisation_that_the_meta_device_lost_is_named(edit):
    def make():
        net = mlp()
        edit(net[3])
        return Task(net)

    assert all("net.3.weight" in error for error in errors(2, lambda: Lab(2).fit(built(Lab(2), make))))


def large():
    """With tensors that are too large to be read at once."""
    return Task(nn.Sequential(nn.Linear(10, 1100), nn.Tanh(), nn.Linear(1100, 9), nn.Linear(9, 5)))


@pytest.mark.parametrize("sharded", [False, True], ids=["file", "folder"])
def test_resuming_streams_into_slices(sharded):
    def first(lab):
        lab.trainer().fit(built(lab, large), lab.loader())
        lab.last.save_checkpoint("saved.ckpt")

    def second(lab):
        loaded = []
        keep = LambdaCallback(on_load_checkpoint=lambda trainer, module, checkpoint: loaded.append(checkpoint))
        result = lab.fit(built(lab, large), ckpt_path="saved.ckpt", max_epochs=2, callbacks=[keep])
        tensors = tensors_in([dict(loaded[0]["state_dict"]), loaded[0]["optimizer_states"]])
        assert [type(t) for t in tensors if t.numel() > 9000] == [LazyTensor] * 4  # none has stayed in memory
        return stored(result)

    want = stored(alone(lambda: Lab().fit(large(), max_epochs=2)))
    Lab(2, 2, sharded_checkpoint=sharded).run(first)
    assert_same(Lab(3).run(second), [want] * 3)


@pytest.mark.parametrize("kind", ["safetensors", "checkpoint"])
def test_load_weights(kind):
    source = large()
    if kind == "safetensors":
        save_file(source.net.state_dict(), "weights.safetensors")
    else:
        torch.save({"state_dict": source.state_dict()}, "weights.checkpoint")

    def scenario(lab):
        module = built(lab, large)
        load_weights(module, f"weights.{kind}")
        return stored(lab.fit(module))

    assert_same(matches_one_device(scenario), stored(alone(lambda: Lab().fit(source))))


def test_load_weights_from_a_hugging_face_folder():
    source = build("llama", 2)
    source.net.save_pretrained("pretrained", max_shard_size="50KB")
    assert len(list(Path("pretrained").glob("*.safetensors"))) > 1

    def scenario(lab):
        module = built(lab, lambda: build("llama", 2))
        load_weights(module.net, "pretrained")
        return stored(lab.fit(module, tokens()))

    assert_same(Lab(2).run(scenario)[0], stored(alone(lambda: Lab().fit(source, tokens()))), 1e-5)


def test_load_weights_refuses_what_does_not_fit():
    save_file({"0.weight": torch.zeros(3, 3)}, "other.safetensors")
    with pytest.raises(ValueError, match=r"0.weight is \(3, 3\) there"):
        load_weights(large().net, "other.safetensors")
    with pytest.raises(ValueError, match="lacks"):
        load_weights(nn.Sequential(nn.Linear(3, 3)), "other.safetensors")
    with pytest.raises(FileNotFoundError, match="missing"):
        load_weights(large(), "missing")


def test_values_arrive_from_every_hook_and_rank_0s_count():
    known = mlp(nn.Linear(23, 23)).state_dict()

    class Loads(Task):
        def setup(self, stage):
            self.net.load_state_dict({name: value + rank() for name, value in known.items()})
            self.net[1].weight.data[3:9].mul_(2)

        def configure_model(self):
            self.net[2].reset_parameters()
            self.net[0].load_state_dict({"bias": torch.arange(10.0)}, strict=False, assign=True)

    matches_one_device(lambda lab: stored(lab.fit(built(lab, lambda: Loads(mlp(nn.Linear(23, 23)))))), 2, 2)


def test_loading_on_one_rank_only_is_named():
    def scenario():
        module = built(Lab(2), lambda: Task(mlp()))
        if rank() == 0:
            module.net[1].load_state_dict(nn.Linear(10, 23).state_dict())
        Lab(2).fit(module)

    assert all("edited net.1.bias, net.1.weight differently" in error for error in errors(2, scenario))


def test_lora_on_loaded_experts_trains_as_on_one_device():
    config = {"vocab_size": 53, "num_hidden_layers": 1, "num_local_experts": 3, "experts_implementation": "eager"}
    config = transformers.MixtralConfig(**config, **GROUPED)
    transformers.MixtralForCausalLM(config).save_pretrained("pretrained")

    def scenario(lab):
        if lab.mp:
            net = built(lab, lambda: transformers.MixtralForCausalLM(config))
            load_weights(net, "pretrained")
        else:
            net = transformers.MixtralForCausalLM.from_pretrained("pretrained", experts_implementation="eager")
        torch.manual_seed(3)
        lora = peft.LoraConfig(r=2, target_modules=["q_proj", "o_proj"], modules_to_save=["lm_head"])
        result = lab.fit(Task(peft.get_peft_model(net.train(), lora), language), tokens())
        assert not lab.mp or len(local_tensor(net.model.layers[0].self_attn.q_proj.weight)) == 16
        return stored(result)

    matches_one_device(scenario, tolerance=1e-5)  # the loss and the norms are computed in float32


@pytest.mark.parametrize("checkpointing", [False, True])
def test_forked_ranks_send_back_the_weights_that_no_checkpoint_has(checkpointing):
    def scenario(lab):
        with torch.device("meta" if lab.mp else "cpu"):
            module = Task(mlp())
        trainer = lab.trainer({"start_method": "fork"}, enable_checkpointing=checkpointing)
        trainer.fit(module, lab.loader())
        path = trainer.checkpoint_callback.best_model_path if checkpointing else None
        return lab.trainer({"start_method": "fork"}).validate(module, lab.loader(), ckpt_path=path, verbose=False)

    def in_a_notebook():
        os.environ["MASTER_PORT"] = str(free_port())
        with mock.patch("torch.cuda._is_in_bad_fork", return_value=False):  # the tests' process has asked about CUDA
            return scenario(Lab(2))

    assert_same(alone(in_a_notebook), alone(lambda: scenario(Lab())), 1e-6)


def test_the_memory_format_and_the_dtype_of_an_average_are_those_of_an_ordinary_build():
    def scenario(lab):
        torch.set_default_dtype(torch.float32)
        with torch.device("meta" if lab.mp else "cpu"):
            net = nn.Sequential(nn.Conv2d(3, 9, 3, padding=1), nn.SiLU(), nn.Conv2d(9, 8, 1), nn.Conv2d(8, 4, 1))
        module, seen = Task(net.to(memory_format=torch.channels_last)), []
        average = L.pytorch.callbacks.WeightAveraging(avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.999))

        def look(*_):
            x = [torch.ones(2, each.in_channels, 6, 6, dtype=torch.bfloat16) for each in (net[0], net[3])]
            seen.append([net[0](x[0]).stride(), net[3](x[1]).stride(), [p.clone() for p in net.parameters()]])

        callbacks = [average, L.pytorch.callbacks.LambdaCallback(on_train_start=look)]
        options = {"plan": {"net.0": "column", "net.2": "row", "net.3": "replicate"}, "keep_sharded": False}
        trainer = lab.trainer(options, callbacks=callbacks, precision="bf16-true")
        trainer.fit(module, lab.loader(vectors((3, 6, 6), (4, 6, 6), steps=2)))
        return [seen, [p.dtype for p in (*average._average_model.parameters(), *module.parameters())]]

    matches_one_device(scenario)
