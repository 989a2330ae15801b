"""A small transformer block, and batches for it."""

import torch
import torch.nn.functional as F
from lab import vectors
from torch import nn

SEQUENCES = vectors((6, 12), (6, 12))


class Block(nn.Module):
    """Three heads, a fused QKV packed by `packing`, stored sizes, a bias for each head, and a fused gate."""

    def __init__(self, packing="blocks"):
        super().__init__()
        self.packing, self.norm = packing, nn.LayerNorm(12)
        self.qkv, self.mix = nn.Linear(12, 36), nn.Linear(12, 12)
        self.gates, self.down = nn.Linear(12, 50), nn.Linear(25, 12)

    def forward(self, x):
        n, t, _ = x.shape
        fused = self.qkv(self.norm(x))
        if self.packing == "blocks":
            q, k, v = (part.view(n, t, 3, 4) for part in fused.split(12, dim=2))
        elif self.packing == "heads":
            q, k, v = fused.view(n, t, 3, 12).chunk(3, -1)
        elif self.packing == "permuted":
            q, k, v = fused.reshape(n, t, 3, 3, 4).permute(2, 0, 1, 3, 4)
        else:
            q, k, v = fused.view(n, t, 3, 4, 3).unbind(-1)
        scores = torch.einsum("nihd,njhd->nhij", q, k) + torch.arange(3.0).view(3, 1, 1) * torch.arange(t)
        weights = scores.masked_fill(torch.ones(t, t).tril() == 0, -1e9).softmax(-1)
        x = x + self.mix((weights @ v.transpose(1, 2)).transpose(1, 2).contiguous().view(n, t, 12))
        gate, value = self.gates(x).chunk(2, dim=-1)
        return x + self.down(F.silu(gate) * value)
