"""The 4-bit layers of bitsandbytes are sharded, and train their adapters as on one device."""

import copy
from itertools import product

import pytest
import torch
from families import ENDS, language
from lab import Lab, Task, each_matches_one_device, matches_one_device, tokens, vectors
from lightning.pytorch.callbacks import LambdaCallback
from ranks import on_mesh
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

from lightning_mp import full_tensor, load_weights, local_tensor
from lightning_mp.params import four_bit
from lightning_mp.tensor.cut import even
from lightning_mp.tensor.placement import Shard
from lightning_mp.tensor.sharded import wrap

bnb, peft = pytest.importorskip("bitsandbytes"), pytest.importorskip("peft")
VECTORS = [tuple(each.float() for each in batch) for batch in vectors((128,), (5,), steps=2)]


@pytest.fixture(autouse=True)
def float32(float64_in_a_fresh_folder):
    torch.set_default_dtype(torch.float32)  # bitsandbytes has no float64.


def layer(inputs, outputs, bias=True, **options):
    found = bnb.nn.Linear4bit(inputs, outputs, bias, **{"quant_type": "nf4", **options})
    found.support_avx512bf16_for_cpu = False  # That kernel is for inference only, and rounds to bfloat16.
    return found


def mlp(hidden=384, **options):
    return nn.Sequential(nn.LayerNorm(128), layer(128, hidden, **options), nn.Tanh(), layer(hidden, 5, **options))


def qlora(**options):
    sizes = {"hidden_size": 64, "intermediate_size": 176, "num_attention_heads": 4, "vocab_size": 53}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1, initializer_range=0.1, **ENDS))
    for name, old in list(model.model.layers.named_modules()):
        if isinstance(old, nn.Linear):
            model.model.layers.set_submodule(name, layer(old.in_features, old.out_features, False).to("cpu"))
    model.is_loaded_in_4bit = True
    targets = ["q_proj", "v_proj", "down_proj"]
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False, **options))


def fit(lab, task, data=VECTORS, largest_share=1.0, **flags):
    """Also checks how much of the packed weights a rank holds in the last step."""
    shares = []

    def look(_, module, *__):
        packed = [each for each in module.parameters() if isinstance(each, bnb.nn.Params4bit)]
        shares.append(sum(local_tensor(each).numel() for each in packed) / sum(each.numel() for each in packed))

    result = lab.fit(task, data, precision="32-true", callbacks=[LambdaCallback(on_train_batch_end=look)], **flags)
    assert not lab.mp or shares[-1] <= largest_share, lab.last.strategy.plan
    for part in ("weights", "module"):  # The packed bytes must be equal, and as floats they could be NaN.
        result[part] |= {name: t.view(torch.uint8).tolist() for name, t in result[part].items() if t.shape[1:] == (1,)}
    return result


@pytest.mark.parametrize("mp, dp", [(4, 1), (2, 2), (1, 4)])
def test_qlora_matches_one_device_with_a_quarter_of_the_packed_weights(mp, dp):
    def scenario(lab):
        task = Task(qlora(), language)
        result = fit(lab, task, tokens(steps=2), 0.26)
        assert {type(each) for each in task.parameters()} == {nn.Parameter, bnb.nn.Params4bit}
        assert not lab.mp or mp == 1 or lab.last.strategy.plan.sharded_share > 0.9
        return result

    matches_one_device(scenario, mp, dp, 1e-4, shard_weights=dp > 1)


def test_every_kind_of_packing_and_of_cut():
    def with_a_copy(lab):
        task, copies = Task(mlp()), []
        task.on_train_end = lambda: copies.append(copy.deepcopy(task.net))
        return fit(lab, task), copies[0](VECTORS[0][0]).detach()

    scenarios = {
        "whole blocks": lambda lab: fit(lab, Task(mlp(384)), largest_share=0.34),
        "parts of blocks": lambda lab: fit(lab, Task(mlp(100, quant_type="fp4")), largest_share=0.35),
        "plain scales": lambda lab: fit(lab, Task(mlp(compress_statistics=False)), largest_share=0.34),
        "stored as floats": lambda lab: fit(lab, Task(mlp(quant_storage=torch.float32)), largest_share=0.34),
        "recomputed": lambda lab: fit(
            lab, Task(qlora(), language), tokens(steps=2), options={"activation_checkpointing": ["*mlp"]}
        ),
        "DoRA, which reads the weights": lambda lab: fit(lab, Task(qlora(use_dora=True), language), tokens(steps=2)),
        "a copy": with_a_copy,
    }
    each_matches_one_device(scenarios, 3, tolerance=1e-4)


def test_the_backward_pass_keeps_no_dequantised_matrix():
    def scenario(lab):
        def loss(net, batch):
            with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
                return net(batch[0]).square().mean()

        sizes = []
        fit(lab, Task(mlp(), loss))
        return max(sizes)

    assert Lab(2).run(scenario) == [12 * 192] * 2


@pytest.mark.parametrize("where", ["meta", "cpu", "quantised"])
def test_load_weights_fills_them_from_an_ordinary_checkpoint(where):
    ordinary = nn.Sequential(nn.LayerNorm(128), nn.Linear(128, 384), nn.Tanh(), nn.Linear(384, 5))
    torch.save({"state_dict": ordinary.state_dict()}, "ordinary.ckpt")

    def scenario(lab):
        with torch.device("meta" if lab.mp and where == "meta" else "cpu"):
            net = mlp()
        if lab.mp:
            load_weights(net.to("cpu") if where == "quantised" else net, "ordinary.ckpt")
        else:
            net.load_state_dict(ordinary.state_dict())
        return fit(lab, Task(net), largest_share=0.5, options={"keep_sharded": False})

    matches_one_device(scenario, tolerance=1e-4)


@pytest.mark.parametrize("mp", [2, 3])
def test_every_shard_dequantises_to_its_part_of_the_matrix(mp):
    """A rank's part of a row is a fraction of a block, one block or several."""

    def work(mesh):
        for columns, axis, is_nested in product((48 * mp, 64 * mp, 128 * mp, 2 * mp), (0, 1), (False, True)):
            weight = layer(columns, 6 * mp, compress_statistics=is_nested).to("cpu").weight
            state = weight.quant_state
            shard = Shard(mesh.model, 0, four_bit.packed_cut(weight, axis, even(state.shape[axis], mp)))
            got = four_bit.dequantised(wrap(shard.take(weight.data).clone(), shard), state, torch.float32)
            assert got.sharding.axis == axis
            torch.testing.assert_close(full_tensor(got), bnb.functional.dequantize_4bit(weight.data, state))

    on_mesh(mp, work)


@pytest.mark.parametrize("options", [{"quant_type": "fp4"}, {"compress_statistics": False}, None], ids=str)
def test_load_weights_rejects_a_file_that_is_quantised_otherwise(options):
    nets = mlp().to("cpu"), mlp() if options is None else mlp(**options).to("cpu")
    for saved, net in (nets, nets[::-1])[: 1 if options is None else 2]:
        torch.save(saved.state_dict(), "quantised.pt")
        before = net[0].weight.data.fill_(2).clone()
        with pytest.raises(ValueError, match="the file's `quant_type`"):
            load_weights(net, "quantised.pt")
        assert torch.equal(net[0].weight, before)


def test_load_weights_reads_a_quantised_checkpoint_with_its_offsets():
    saved, net = mlp(), mlp().to("cpu")
    saved[1].weight.data.mul_(30)
    torch.save(saved.to("cpu").state_dict(), "quantised.pt")
    load_weights(net, "quantised.pt")
    assert torch.equal(net(VECTORS[0][0]), saved(VECTORS[0][0]))
