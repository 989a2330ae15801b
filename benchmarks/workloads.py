"""The workloads, each with the plan that an expert would write for `ModelParallelStrategy`."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
from samples import Genome
from torch import Tensor, nn

from lightning_mp.app.networks import GPT


@dataclass(frozen=True)
class Workload:
    build: Callable[[], nn.Module]
    inputs: tuple[int, ...]  # the shape of the global batch
    classes: int
    columns: tuple[str, ...]  # globs of layer names; none if its styles do not cover the model
    rows: tuple[str, ...]
    steps: int  # in one turn
    is_language: bool = False  # a transformer, whose inputs are tokens
    min_shard_size: int | None = None
    prompt: int = 0  # how many of a sample's first labels are ignored
    targets: tuple[int, ...] = ()  # their shape, for a regression

    def batch(self) -> tuple[Tensor, Tensor]:
        stream = torch.Generator().manual_seed(1)
        if self.is_language:
            text = torch.randint(self.classes, (2, *self.inputs), generator=stream)
            text[1, :, : self.prompt] = -100
            return text[0], text[1]
        if self.targets:
            return torch.randn(self.inputs, generator=stream), torch.randn(self.targets, generator=stream)
        labels = torch.randint(self.classes, self.inputs[:1], generator=stream)
        return torch.randn(self.inputs, generator=stream), labels


class Classifier(L.LightningModule):
    fused: bool | None = None

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        if batch[1].is_floating_point():
            return F.mse_loss(self.net(batch[0]), batch[1])
        return F.cross_entropy(self.net(batch[0]).flatten(0, -2), batch[1].flatten())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), fused=self.fused)


def mlp(*widths: int) -> nn.Sequential:
    return nn.Sequential(*[layer for sizes in pairwise(widths) for layer in (nn.Linear(*sizes), nn.GELU())][:-1])


def _gpt() -> nn.Module:
    return GPT(context=64, width=512, depth=4, heads=8)


class Llama(nn.Module):
    def __init__(self, blocks: int, width: int, hidden: int, heads: int, vocabulary: int = 256) -> None:
        from transformers import LlamaConfig, LlamaForCausalLM

        super().__init__()
        sizes: dict[str, Any] = {"hidden_size": width, "intermediate_size": hidden, "num_attention_heads": heads}
        self.lm = LlamaForCausalLM(
            LlamaConfig(**sizes, num_hidden_layers=blocks, num_key_value_heads=2, vocab_size=vocabulary)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        return self.lm(tokens, use_cache=False).logits


class Mixtral(nn.Module):
    def __init__(self) -> None:
        from transformers import MixtralConfig, MixtralForCausalLM

        super().__init__()
        sizes: dict[str, Any] = {
            "hidden_size": 512,
            "intermediate_size": 1536,
            "num_local_experts": 8,
            "vocab_size": 256,
        }
        config = MixtralConfig(**sizes, num_hidden_layers=2, num_attention_heads=8, num_key_value_heads=2)
        self.lm = MixtralForCausalLM(config)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.lm(tokens, use_cache=False).logits


def _chat() -> nn.Module:
    return Llama(2, 256, 768, 4, vocabulary=32_000)


def _conv() -> nn.Module:
    stages = [nn.Sequential(nn.Conv2d(a, b, 3, padding=1), nn.GELU(), nn.MaxPool2d(2)) for a, b in pairwise(_CHANNELS)]
    return nn.Sequential(nn.Sequential(*stages, nn.Flatten()), *mlp(4096, 4096, 1024, 10))


_CHANNELS = (3, 64, 128, 256)
_PAIRS = ("0", "4"), ("2", "6")
_BLOCKS = ("blocks.*.query", "blocks.*.key", "blocks.*.value", "blocks.*.up"), ("blocks.*.mix", "blocks.*.down")
_PROJECTIONS = ("*.[qkv]_proj", "*.gate_proj", "*.up_proj"), ("*.o_proj", "*.down_proj")
WORKLOADS = {
    "small": Workload(lambda: mlp(1000, 500, 1000, 500, 10), (128, 1000), 10, *_PAIRS, steps=25),
    "wide": Workload(lambda: mlp(1000, 4096, 4096, 4096, 500), (128, 1000), 500, *_PAIRS, steps=2),
    "gpt": Workload(_gpt, (4, 64), 256, *_BLOCKS, steps=3, is_language=True),
    "llama": Workload(lambda: Llama(4, 512, 1536, 8), (2, 256), 256, *_PROJECTIONS, steps=2, is_language=True),
    "long": Workload(lambda: Llama(2, 512, 1536, 8), (1, 2048), 256, *_PROJECTIONS, steps=1, is_language=True),
    "genome": Workload(lambda: Genome(64), (1, 4, 32768), 0, (), (), steps=2, targets=(1, 2, 8192)),
    "chat": Workload(_chat, (2, 256), 32_000, (), (), steps=2, is_language=True, prompt=192),
    "words": Workload(_chat, (2, 256), 32_000, (), (), steps=2, is_language=True),
    "moe": Workload(Mixtral, (2, 256), 256, (), (), steps=2, is_language=True),
    "tall": Workload(lambda: mlp(256, 256, 256, 256, 10), (8192, 256), 10, *_PAIRS, steps=5),
    "conv": Workload(_conv, (64, 3, 32, 32), 10, ("1",), ("3",), steps=2),
    "thin": Workload(lambda: Llama(24, 32, 96, 4), (2, 4), 256, *_PROJECTIONS, 5, is_language=True, min_shard_size=0),
}
