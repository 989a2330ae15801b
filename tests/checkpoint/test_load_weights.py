"""`load_weights` opens what `from_pretrained` opens, before or after PEFT, and says what does not fit."""

import copy
import itertools
import json
import pickle
import warnings
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import peft
import pytest
import torch
import transformers
from deferring import assert_as_ordinary, filled, on_meta, values
from families import GROUPED, SIZES
from lab import Net, Task, assert_same
from safetensors.torch import load_file, save_file
from torch import nn

from lightning_mp import load_weights

TEXT = {"vocab_size": 53, "num_hidden_layers": 2, **GROUPED}
IMAGES = {**SIZES, "num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
MODELS = {
    "llama": ("CausalLM", TEXT),
    "mixtral": ("CausalLM", {**TEXT, "num_local_experts": 11}),  # expert 10 must not come before expert 2
    "qwen3_moe": ("CausalLM", {**TEXT, "num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8}),
    "gpt_neox": ("CausalLM", TEXT),
    "bert": ("MaskedLM", TEXT),
    "vit": ("ImageClassification", IMAGES),
    "dinov2": ("ImageClassification", {**IMAGES, "use_swiglu_ffn": True}),
    "llava": ("ImageTextToText", {"text_config": TEXT, "vision_config": IMAGES}),
}


def model(name="llama", head=None, **changes):
    kind, sizes = MODELS[name]
    config = transformers.AutoConfig.for_model(name, **copy.deepcopy({**sizes, **changes}))
    return getattr(transformers, head or f"AutoModelFor{kind}").from_config(config)


def saved(name="llama", folder="saved", options=None, **changes):
    net = model(name, **changes)
    for parameter in net.parameters():  # so that no value is one that an initialiser gives
        parameter.data += torch.rand_like(parameter)
    net.save_pretrained(folder, **options or {})
    return net


def assert_loads(net, want, path="saved"):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        load_weights(net, path)
    assert_same(values(filled(net)), values(want), 0)


@pytest.mark.parametrize("name", MODELS)
def test_a_folder_loads_as_with_from_pretrained(name):
    want = type(saved(name, options={"max_shard_size": "40KB"})).from_pretrained("saved")
    assert_loads(on_meta(lambda: model(name)), want)
    load_weights(in_memory := model(name), "saved")
    assert_same(values(in_memory), values(want), 0)


def test_converted_weights_wait_in_their_files_and_survive_pickling():
    want, net = saved("mixtral"), on_meta(lambda: model("mixtral"))
    load_weights(Task(net), "saved")
    assert len(pickled := ForkingPickler.dumps(net)) < Path("saved/model.safetensors").stat().st_size / 3
    assert_same(values(filled(pickle.loads(pickled))), values(want), 0)


def test_the_base_models_prefix_is_added_and_removed():
    want = saved("mixtral", tie_word_embeddings=True)
    assert_loads(on_meta(lambda: model("mixtral", "AutoModel")), want.model)
    want.model.save_pretrained("base")
    assert_loads(on_meta(lambda: model("mixtral", tie_word_embeddings=True)), want, "base")


def test_init_weights_spares_what_was_loaded_as_after_from_pretrained():
    want, net = saved(), on_meta(model)
    load_weights(net, "saved")
    net.init_weights()
    assert_same(values(filled(net)), values(want), 0)


def test_tied_weights_that_differ_in_the_file_are_named():
    saved()
    with pytest.raises(ValueError, match="embed_tokens.weight and lm_head.weight are tied"):
        load_weights(on_meta(lambda: model(tie_word_embeddings=True)), "saved")


@pytest.mark.parametrize("size", ["40KB", "1GB"])
def test_a_variant_is_found_if_it_is_the_only_one(size):
    assert_loads(on_meta(model), saved(options={"variant": "fp16", "max_shard_size": size}))
    other = saved(options={"variant": "ema"})
    with pytest.raises(ValueError, match="Pass the one that you mean"):
        load_weights(on_meta(model), "saved")
    assert_loads(on_meta(model), other, "saved/model.ema.safetensors")


def test_pytorch_model_bin():
    want = saved("gpt_neox")
    state = load_file("saved/model.safetensors")
    state["gpt_neox.layers.0.attention.rotary_emb.inv_freq"] = torch.zeros(1)  # as old versions saved it
    torch.save(state, "saved/pytorch_model.bin")
    Path("saved/model.safetensors").unlink()
    assert_loads(on_meta(lambda: model("gpt_neox")), want)
    Path("saved/pytorch_model.bin").rename("saved/part.bin")
    Path("saved/pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": dict.fromkeys(state, "part.bin")}))
    assert_loads(on_meta(lambda: model("gpt_neox")), want)


def test_a_stale_index_is_passed_over_and_a_missing_part_is_named():
    saved(options={"max_shard_size": "40KB"})
    want = saved(folder="newer")
    Path("newer/model.safetensors").rename("saved/model.safetensors")
    assert_loads(on_meta(model), want)
    Path("saved/model.safetensors").unlink()
    next(Path("saved").glob("model-00002*")).unlink()
    with pytest.raises(FileNotFoundError, match="lists model-00002"):
        load_weights(on_meta(model), "saved")


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8])
@pytest.mark.parametrize("strict", [True, False])
def test_quantised_weights_are_refused(dtype, strict):
    saved()
    state, name = load_file("saved/model.safetensors"), "model.layers.0.mlp.up_proj.weight"
    save_file({**state, name: state[name].to(dtype), f"{name}_scale_inv": torch.ones(1, 1)}, "quantised.safetensors")
    with pytest.raises(ValueError, match=f"quantised weights .{name} is {dtype}"):
        load_weights(on_meta(model), "quantised.safetensors", strict)
    Path("saved/config.json").write_text(json.dumps({"quantization_config": {"quant_method": "gptq"}}))
    with pytest.raises(ValueError, match="quantised weights .*gptq"):
        load_weights(on_meta(model), "saved", strict)


def test_unused_tensors_are_told_apart():
    saved(attention_bias=True)
    with pytest.warns(match=r"All parameters were loaded.*lm_head\.weight"):
        load_weights(on_meta(lambda: model(head="AutoModel", attention_bias=True)), "saved")
    with pytest.warns(match=r"no place for model\.layers\.1.*something else"):
        load_weights(on_meta(lambda: model(num_hidden_layers=1, attention_bias=True)), "saved")
    with pytest.raises(ValueError, match=r"no place for .*k_proj\.bias"):
        load_weights(on_meta(model), "saved")


def test_missing_tensors_are_named_and_no_way_round_is_advised():
    saved()
    net = on_meta(lambda: model(head="AutoModelForSequenceClassification"))
    with pytest.raises(ValueError, match=r"lacks 1 .*score\.weight.*instead: lm_head\.weight") as caught:
        load_weights(net, "saved")
    assert "strict" not in str(caught.value)
    with pytest.warns(match=r"score\.weight will start from random values"):
        load_weights(net, "saved", strict=False)
    assert 0.01 < filled(net).score.weight.std() < 0.03
    with pytest.raises(ValueError, match=r"lacks 2 .*head\.weight"):
        load_weights(on_meta(lambda: Net(None, body=model(), head=nn.Linear(2, 2))), "saved")
    with pytest.raises(ValueError, match="fits under both"):
        load_weights(on_meta(lambda: Net(None, policy=model(), reference=model())), "saved")
    save_file({"weight": torch.ones(3), "bias": torch.ones(3)}, "norm.safetensors")
    with pytest.warns(match="lacks the buffers running_mean, running_var"):
        load_weights(nn.BatchNorm1d(3), "norm.safetensors")


ADAPTERS = {
    "lora": lambda: peft.LoraConfig(r=2, target_modules="all-linear"),
    "with copies": lambda: peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["lm_head", "norm"]),
    "on a table": lambda: peft.LoraConfig(r=2, target_modules=["embed_tokens"], init_lora_weights="gaussian"),
    "ia3": lambda: peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]),
    "vera": lambda: peft.VeraConfig(r=2, target_modules=["q_proj"]),
    "ln": lambda: peft.LNTuningConfig(target_modules=["input_layernorm"]),
    "loha": lambda: peft.LoHaConfig(r=2, target_modules=["q_proj"]),
}


@pytest.mark.filterwarnings("ignore:.*(tie|tied)")
@pytest.mark.parametrize(
    ("adapter", "order"),
    [*itertools.product(ADAPTERS, ["before", "after", "through the task"]), ("with copies", "in the context")],
)
def test_peft_before_or_after_loading(adapter, order):
    torch.set_default_dtype(torch.float32)  # PEFT casts its adapters to the base's dtype and back
    base = saved(tie_word_embeddings=True).bfloat16()
    torch.manual_seed(1)
    want = peft.get_peft_model(base, ADAPTERS[adapter]())

    net = on_meta(lambda: model(tie_word_embeddings=True)).bfloat16()
    if order in ("before", "in the context"):
        load_weights(net, "saved")
    torch.manual_seed(1)
    with torch.device("meta" if order == "in the context" else "cpu"):
        wrapped = peft.get_peft_model(net, ADAPTERS[adapter]())
    if order in ("after", "through the task"):
        load_weights(wrapped if order == "after" else Task(wrapped), "saved")
    both = filled(Net(None, policy=wrapped, reference=copy.deepcopy(wrapped)))
    assert_same([values(both.policy), values(both.reference)], [values(want)] * 2, 0)
    assert [p.requires_grad for p in wrapped.parameters()] == [p.requires_grad for p in want.parameters()]


def test_copies_of_a_layer_are_loaded_in_memory_too():
    want, net = peft.get_peft_model(saved(), ADAPTERS["ln"]()), peft.get_peft_model(model(), ADAPTERS["ln"]())
    load_weights(net, "saved")
    assert_same(values(net), values(want), 0)


def test_replicated_layers_load_as_the_error_advises():
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], layer_replication=[[1, 2], [0, 1]])
    want = saved().model.layers[1].mlp
    with pytest.raises(ValueError, match="layer_replication.*before `get_peft_model`"):
        load_weights(peft.get_peft_model(on_meta(model), config), "saved")
    load_weights(net := on_meta(model), "saved")
    filled(peft.get_peft_model(net, config))
    assert_same(values(net.model.layers[0].mlp), values(want), 0)


def test_adapters_with_low_cpu_mem_usage_get_their_initial_values():
    saved()
    load_weights(net := on_meta(model), "saved")
    filled(peft.get_peft_model(net, ADAPTERS["lora"](), low_cpu_mem_usage=True))
    layer = net.model.layers[0].mlp.up_proj
    assert layer.lora_A.default.weight.std() > 0 and not layer.lora_B.default.weight.any()


@pytest.mark.parametrize("state", [{"scale": 5}, torch.arange(3)])
def test_extra_state_is_loaded(state):
    class Scaled(nn.Linear):
        state = None

        def get_extra_state(self):
            return self.state

        def set_extra_state(self, state):
            self.state = state

    (source := Scaled(2, 2)).state = state
    torch.save(Task(source).state_dict(), "saved.pt")
    load_weights(net := on_meta(lambda: Scaled(2, 2)), "saved.pt")
    assert_same(net.state, state, 0)


def test_lora_on_a_model_that_is_not_loaded():
    assert_as_ordinary(model, lambda net: peft.get_peft_model(net, ADAPTERS["with copies"]()))


@pytest.mark.parametrize(
    "setting", [{"use_dora": True}, *({"init_lora_weights": name} for name in ("pissa", "olora", "mica"))]
)
def test_adapters_that_read_the_base_weight_are_named(setting):
    saved()
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], **setting)
    load_weights(net := on_meta(model).float(), "saved")
    with pytest.raises(ValueError, match=r"Nothing can initialise \S+q_proj.*built in memory"):
        filled(peft.get_peft_model(net, config))
    with pytest.raises(ValueError, match="before `get_peft_model`"):
        load_weights(peft.get_peft_model(model().float(), config), "saved")


@pytest.mark.filterwarnings("ignore:.*copying from a non-meta")
def test_an_adapters_folder_loads_as_the_error_advises():
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["norm"], init_lora_weights=False)
    (want := peft.get_peft_model(saved(), config)).save_pretrained("adapter")
    with pytest.raises(ValueError, match="holds a PEFT adapter.*PeftModel.from_pretrained"):
        load_weights(net := on_meta(model), "adapter")
    load_weights(net, "saved")
    assert_same(values(filled(peft.PeftModel.from_pretrained(net, "adapter", is_trainable=True))), values(want), 0)
