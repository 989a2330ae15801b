"""The language model that a recipe describes, written as a user would write it for one device."""

import torch
import torch.nn.functional as F
from torch import nn


class LoRA(nn.Module):
    def __init__(self, base, rank, dropout):
        super().__init__()
        self.base, self.dropout = base, nn.Dropout(dropout)
        self.lora_a = nn.Linear(base.in_features, rank, bias=False)
        self.lora_b = nn.Linear(rank, base.out_features, bias=False)

    def forward(self, x):
        return self.base(x) + self.lora_b(self.lora_a(self.dropout(x))) * 0.5


def linear(spec, inputs, outputs):
    layer = nn.Linear(inputs, outputs, spec.bias)
    return LoRA(layer, spec.lora_rank, spec.dropout) if spec.lora_rank else layer


def norm(spec, size):
    return getattr(nn, spec.norm)(size, eps=1e-2)


def rotate(x):
    angles = torch.arange(x.shape[-2], device=x.device, dtype=x.dtype)[:, None]
    first, second = x.chunk(2, -1)
    return x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()


class Attention(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.spec, self.repeats = spec, spec.heads // spec.key_heads
        self.sizes = [heads * spec.head_size for heads in (spec.heads, spec.key_heads, spec.key_heads)]
        outputs = self.sizes if spec.qkv == "separate" else [sum(self.sizes)]
        self.qkv = nn.ModuleList(linear(spec, spec.width, size) for size in outputs)
        self.q_norm, self.k_norm = (norm(spec, spec.head_size) if spec.qk_norm else nn.Identity() for _ in "qk")
        self.out = linear(spec, self.sizes[0], spec.width)

    def project(self, x):
        spec, outputs = self.spec, [layer(x) for layer in self.qkv]
        if spec.qkv == "fused":
            outputs = outputs[0].split(self.sizes, -1)
        elif spec.qkv == "fused by group":
            groups = outputs[0].unflatten(-1, (spec.key_heads, self.repeats + 2, spec.head_size))
            outputs = groups.split([self.repeats, 1, 1], -2)
        return [each.reshape(*x.shape[:2], -1, spec.head_size).transpose(1, 2) for each in outputs]

    def forward(self, x):
        spec, (q, k, v) = self.spec, self.project(x)
        q, k = self.q_norm(q), self.k_norm(k)
        if spec.rotary:
            q, k = rotate(q), rotate(k)
        grouped, dropout = spec.attention == "sdpa with enable_gqa", spec.dropout if self.training else 0.0
        if not grouped:
            k = k.repeat_interleave(self.repeats, 1)
            v = v[:, :, None].expand(-1, -1, self.repeats, -1, -1).flatten(1, 2)
        if spec.attention == "softmax":
            future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1)
            y = F.dropout((q @ k.mT).masked_fill(future, -torch.inf).softmax(-1), dropout) @ v
        else:
            y = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True, enable_gqa=grouped)
        return self.out(y.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.is_fused = spec.mlp == "fused gate"
        self.gate = linear(spec, spec.width, spec.hidden) if spec.mlp == "gated" else None
        self.up = linear(spec, spec.width, spec.hidden * (2 if self.is_fused else 1))
        self.dropout, self.down = nn.Dropout(spec.dropout), linear(spec, spec.hidden, spec.width)

    def forward(self, x):
        if self.is_fused:
            gate, up = self.up(x).chunk(2, -1)
            return self.down(F.silu(gate) * up)
        if self.gate is not None:
            return self.down(F.silu(self.gate(x)) * self.up(x))
        return self.down(self.dropout(F.gelu(self.up(x))))


class Experts(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.spec, self.router = spec, nn.Linear(spec.width, spec.experts, bias=False)
        if spec.mlp == "experts":
            self.experts = nn.ModuleList(MLP(spec) for _ in range(spec.experts))
        else:
            self.up = nn.Parameter(torch.empty(spec.experts, 2 * spec.hidden, spec.width))
            self.down = nn.Parameter(torch.empty(spec.experts, spec.width, spec.hidden))
            nn.init.normal_(self.up, std=0.3)
            nn.init.normal_(self.down, std=0.3)

    def expert(self, number, x):
        if self.spec.mlp == "experts":
            return self.experts[number](x)
        gate, up = F.linear(x, self.up[number]).chunk(2, -1)
        return F.linear(F.silu(gate) * up, self.down[number])

    def forward(self, x):
        tokens = x.flatten(0, 1)
        scores = self.router(tokens).softmax(-1)
        weights, chosen = scores.topk(self.spec.experts_per_token)
        if self.spec.mlp == "stacked experts":
            gate, up = torch.einsum("td,ehd->eth", tokens, self.up).chunk(2, -1)
            outputs = torch.bmm(F.silu(gate) * up, self.down.mT)
            return (outputs * torch.zeros_like(scores).scatter(1, chosen, weights).T[..., None]).sum(0).view_as(x)
        y = torch.zeros_like(tokens)
        for number in range(self.spec.experts):
            rows, slots = torch.where(chosen == number)
            if len(rows) or not self.spec.skips_idle_experts:
                y.index_add_(0, rows, (self.expert(number, tokens[rows]) * weights[rows, slots, None]).to(y.dtype))
        return y.view_as(x)


class Convolutions(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.is_2d, hidden = spec.mlp == "conv2d", spec.hidden * spec.groups
        conv, transposed = (nn.Conv2d, nn.ConvTranspose2d) if self.is_2d else (nn.Conv1d, nn.Conv1d)
        self.layers = nn.Sequential(
            conv(spec.width, hidden, 3, padding=1, bias=spec.bias),
            nn.GroupNorm(spec.groups, hidden, eps=1e-2),
            nn.SiLU(),
            conv(hidden, hidden, 3, padding=1, groups=hidden if spec.depthwise else spec.groups),
            nn.Dropout(spec.dropout),
            transposed(hidden, spec.width, 1, bias=spec.bias),
        )

    def forward(self, x):
        return self.layers(x.mT[..., None])[..., 0].mT if self.is_2d else self.layers(x.mT).mT


class Block(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.wiring, self.attention = spec.wiring, Attention(spec)
        self.mlp = (Experts if "experts" in spec.mlp else Convolutions if "conv" in spec.mlp else MLP)(spec)
        self.norm1, self.norm2, self.dropout = norm(spec, spec.width), norm(spec, spec.width), nn.Dropout(spec.dropout)

    def forward(self, x):
        if self.wiring == "side by side":
            normed = self.norm1(x)
            return x + self.dropout(self.attention(normed) + self.mlp(normed))
        if self.wiring == "norm last":
            x = self.norm1(x + self.dropout(self.attention(x)))
            return self.norm2(x + self.mlp(x))
        x = x + self.dropout(self.attention(self.norm1(x)))
        return x + self.mlp(self.norm2(x))


class LanguageModel(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.embed = nn.Embedding(spec.vocabulary, spec.width, padding_idx=1)
        self.blocks = nn.Sequential(*(Block(spec) for _ in range(spec.blocks)))
        self.norm, self.head = norm(spec, spec.width), nn.Linear(spec.width, spec.vocabulary, spec.bias)
        if spec.tied:
            self.head.weight = self.embed.weight
        for name, parameter in self.named_parameters():
            parameter.requires_grad_("lora_" in name or not spec.lora_rank)

    def forward(self, tokens):
        return self.head(self.norm(self.blocks(self.embed(tokens))))
