"""The command's networks: ordinary modules that know nothing of sharding. They give logits for the next byte."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

BYTES = 256


class MLP(nn.Module):
    """Predicts the one byte that follows its context."""

    def __init__(self, context: int, embedding: int, hidden: int) -> None:
        super().__init__()
        self.context = context
        self.embed = nn.Embedding(BYTES, embedding)
        self.hidden = nn.Linear(context * embedding, hidden)
        self.output = nn.Linear(hidden, BYTES)

    def forward(self, text: Tensor) -> Tensor:
        return self.output(F.gelu(self.hidden(self.embed(text).flatten(1)))).unsqueeze(1)


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        if width % heads:
            raise ValueError(f"heads={heads} must divide width={width}.")
        self.head_width = width // heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.key, self.value, self.mix = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        normed, heads = self.attention_norm(x), (*x.shape[:2], -1, self.head_width)
        q, k, v = (layer(normed).view(heads).transpose(1, 2) for layer in (self.query, self.key, self.value))
        x = x + self.mix(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class GPT(nn.Module):
    """Predicts the next byte at every position."""

    def __init__(self, context: int, width: int, depth: int, heads: int) -> None:
        super().__init__()
        self.context = context
        self.embed, self.position = nn.Embedding(BYTES, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(depth)))
        self.norm, self.output = nn.LayerNorm(width), nn.Linear(width, BYTES)

    def forward(self, text: Tensor) -> Tensor:
        x = self.embed(text) + self.position(torch.arange(text.shape[1], device=text.device))
        return self.output(self.norm(self.blocks(x)))
