"""A Llama that knows nothing of sharding, and needs no package but torch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

causal_attention = partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)


@dataclass(frozen=True)
class Shape:
    depth: int = 1
    width: int = 64
    hidden: int = 176
    heads: int = 4
    key_heads: int = 2
    head_width: int = 16
    vocabulary: int = 128


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


class Block(nn.Module):
    def __init__(self, shape: Shape, dropout: float, attend: Callable) -> None:
        super().__init__()
        linear, width = partial(nn.Linear, bias=False), shape.width
        self.head_width, self.attend, self.dropout = shape.head_width, attend, nn.Dropout(dropout)
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)
        self.query = linear(width, shape.heads * shape.head_width)
        self.key, self.value = (linear(width, shape.key_heads * shape.head_width) for _ in range(2))
        self.mix = linear(shape.heads * shape.head_width, width)
        self.gate, self.up = linear(width, shape.hidden), linear(width, shape.hidden)
        self.down = linear(shape.hidden, width)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        normed, heads = self.attention_norm(x), (*x.shape[:2], -1, self.head_width)
        q, k, v = (layer(normed).view(heads).transpose(1, 2) for layer in (self.query, self.key, self.value))
        attended = self.attend(_rotated(q, cos, sin), _rotated(k, cos, sin), v)
        x = x + self.dropout(self.mix(attended.transpose(1, 2).flatten(2)))
        normed = self.mlp_norm(x)
        return x + self.down(self.dropout(F.silu(self.gate(normed)) * self.up(normed)))


class Llama(nn.Module):
    def __init__(self, shape: Shape | None = None, dropout: float = 0.0, attend: Callable = causal_attention) -> None:
        super().__init__()
        self.shape = shape = shape or Shape()
        self.embed = nn.Embedding(shape.vocabulary, shape.width)
        self.blocks = nn.ModuleList(Block(shape, dropout, attend) for _ in range(shape.depth))
        self.norm, self.head = nn.RMSNorm(shape.width, 1e-5), nn.Linear(shape.width, shape.vocabulary, bias=False)

    def forward(self, text: Tensor) -> Tensor:
        speeds = 10_000 ** -torch.linspace(0, 1, self.shape.head_width // 2, device=text.device)
        angles = torch.arange(text.shape[1], device=text.device)[:, None] * speeds
        x, cos, sin = self.embed(text), angles.cos(), angles.sin()
        for block in self.blocks:
            x = block(x, cos, sin)
        return self.head(self.norm(x)).float()
