"""Hugging Face models from small configs. Run this file to print how far each is sharded."""

import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers
from lab import Lab, Task, assert_same, tokens, vectors
from lightning.pytorch.callbacks import LambdaCallback
from ranks import alone

transformers.AutoModel, transformers.PreTrainedModel  # noqa: B018  (imported once here, not in every forked rank)

SIZES = {"hidden_size": 32, "intermediate_size": 54, "num_attention_heads": 4, "max_position_embeddings": 16}
GROUPED = {**SIZES, "num_key_value_heads": 2, "head_dim": 8}
LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_nope_head_dim": 4, "qk_rope_head_dim": 2, "v_head_dim": 6}
ENDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def language(net, batch):
    return net(input_ids=batch[0], labels=batch[0]).loss


def padded(net, batch):
    return net(
        input_ids=batch[0], attention_mask=(torch.arange(6) < batch[0][:, :1] % 4 + 3).long(), labels=batch[0]
    ).loss


@dataclass
class Family:
    kind: str
    config: dict
    collectives: int = 4  # for one more block
    depths: tuple = ("num_hidden_layers",)
    loss: Callable = language
    data: Callable = tokens
    tolerance: float = 1e-5  # these models compute their losses and some norms in float32


def decoder(collectives=4, **config):
    return Family("CausalLM", config, collectives)


def encoder(collectives=4, **config):
    return Family("MaskedLM", config, collectives, loss=padded)


def vision(**config):
    def loss(net, batch):
        return net(pixel_values=batch[0], labels=batch[1].argmax(1)).loss

    config |= {"image_size": 8, "patch_size": 4, "num_labels": 5}
    return Family("ImageClassification", config, loss=loss, data=lambda: vectors((3, 8, 8)))


_BART = {
    f"{side}_{size}": n for side in ("encoder", "decoder") for size, n in (("attention_heads", 4), ("ffn_dim", 54))
}
FAMILIES = {
    "llama": decoder(hidden_size=36, intermediate_size=51, num_attention_heads=9, num_key_value_heads=3),
    "gpt2": decoder(n_embd=32, n_head=4, n_positions=8),
    "mistral": decoder(**GROUPED, sliding_window=3),
    "qwen3": decoder(**GROUPED),
    "gemma2": decoder(**GROUPED),
    "phi3": decoder(**SIZES, num_key_value_heads=2),
    "gpt_neox": decoder(**SIZES),
    "opt": decoder(**SIZES, ffn_dim=54, word_embed_proj_dim=32),
    "bloom": decoder(hidden_size=32, n_head=4),
    "gemma": decoder(**SIZES, num_key_value_heads=1, head_dim=8),
    "falcon": decoder(6, hidden_size=32, num_attention_heads=4),
    "gpt_bigcode": decoder(7, n_embd=32, n_head=4, n_positions=8),
    "mixtral": decoder(6, **GROUPED, num_local_experts=3, experts_implementation="batched_mm"),
    "deepseek_v3": decoder(8, **SIZES, **LATENT, num_key_value_heads=4, first_k_dense_replace=3),
    "bert": encoder(**SIZES),
    "distilbert": encoder(dim=32, hidden_dim=54, n_heads=4, max_position_embeddings=8),
    "modernbert": encoder(**SIZES, cls_token_id=1, sep_token_id=2),
    "t5": Family(
        "Seq2SeqLM",
        {"d_model": 32, "d_kv": 8, "d_ff": 54, "num_heads": 4, "decoder_start_token_id": 0},
        10,
        ("num_layers", "num_decoder_layers"),
    ),
    "bart": Family(
        "Seq2SeqLM", {"d_model": 32, "max_position_embeddings": 8, **_BART}, 10, ("encoder_layers", "decoder_layers")
    ),
    "vit": vision(hidden_size=32, intermediate_size=54, num_attention_heads=4),
    "dinov2": vision(hidden_size=32, num_attention_heads=4),
}


def build(name, blocks):
    family = FAMILIES[name]
    sizes = {"vocab_size": 53, **ENDS, **dict.fromkeys(family.depths, blocks), **family.config}
    model = getattr(transformers, f"AutoModelFor{family.kind}").from_config(
        transformers.AutoConfig.for_model(name, **sizes)
    )
    return Task(model.train(), family.loss)


def collectives_a_block(task, data, tolerance=None):
    """What one more block adds to a steady step on two ranks, and the share of the weights that is sharded.

    With a `tolerance`, the run with two blocks must also give one device's result.
    """

    def scenario(lab):
        marks = []
        mark = LambdaCallback(on_train_batch_end=lambda t, *_: marks.append(t.strategy._mesh.model.collectives))
        result = lab.fit(task(2), data, callbacks=[mark])
        with_two = marks[-1] - marks[-2]
        lab.trainer(callbacks=[mark]).fit(task(3), lab.loader(data))
        return result, marks[-1] - marks[-2] - with_two, lab.last.strategy.plan.sharded_share

    found = Lab(2).run(scenario)
    if tolerance is not None:
        want = alone(lambda: Lab().fit(task(2), data))
        assert_same([result for result, *_ in found], [want] * 2, tolerance)
    return found[0][1:]


if __name__ == "__main__":
    os.chdir(tempfile.mkdtemp())  # The runs save checkpoints.
    torch.set_default_dtype(torch.float64)
    for name, family in FAMILIES.items():
        collectives, share = collectives_a_block(lambda blocks, name=name: build(name, blocks), family.data())
        print(f"| {name} | {family.kind} | {share:.0%} | {collectives} |")
