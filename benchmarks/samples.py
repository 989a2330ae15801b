"""Networks with small weights and one large sample, for context parallelism."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Genome(nn.Module):
    """Dilated convolutions along a sequence. It takes (batch, 4, length)."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.stem, self.head = nn.Conv1d(4, width, 7, padding=3), nn.Conv1d(width, 2, 1)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.GroupNorm(1, width),
                nn.GELU(),
                nn.Conv1d(width, width, 5, padding=2 * gap, dilation=gap),
                nn.GELU(),
                nn.Conv1d(width, width, 1),
            )
            for gap in (1, 2, 4, 8, 16, 32)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        for block in self.blocks:
            x = x + block(x)
        return self.head(F.avg_pool1d(x, 4))


class Volume(nn.Module):
    """A U-Net. It takes (batch, 1, side, side, side)."""

    def __init__(self, width: int = 6) -> None:
        super().__init__()
        self.first, self.second, self.third, self.fourth, self.fifth = (
            nn.Sequential(nn.Conv3d(inputs, width, 3, padding=1), nn.InstanceNorm3d(width, affine=True), nn.LeakyReLU())
            for inputs in (1, width, width, 2 * width, 2 * width)
        )
        self.down, self.up = nn.Conv3d(width, width, 2, 2), nn.ConvTranspose3d(width, width, 2, 2)
        self.head = nn.Conv3d(width, 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        fine = self.first(x)
        middle = self.second(F.max_pool3d(fine, 2))
        middle = self.fourth(torch.cat([middle, self.up(self.third(self.down(middle)))], 1))
        return self.head(self.fifth(torch.cat([fine, F.interpolate(middle, scale_factor=2, mode="trilinear")], 1)))


class _Triangles(nn.Module):
    """Updates each pair (i, j) from all pairs (i, k) and (j, k), and then attends along rows and along columns."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(4))
        self.left, self.right, self.out = (nn.Linear(width, width) for _ in range(3))
        self.qkv = nn.ModuleList(nn.Linear(width, 3 * width) for _ in range(2))

    def forward(self, z: Tensor) -> Tensor:
        h = self.norms[0](z)
        z = z + self.out(self.norms[1](torch.einsum("bikc,bjkc->bijc", self.left(h), self.right(h).sigmoid())))
        for norm, qkv in zip(self.norms[2:], self.qkv):
            z = (z + F.scaled_dot_product_attention(*qkv(norm(z)).chunk(3, -1))).transpose(1, 2)
        return z


class Pairs(nn.Module):
    """A tensor of all pairs of positions, as protein models have. It takes (batch, length, 8)."""

    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.rows, self.columns, self.head = nn.Linear(8, width), nn.Linear(8, width), nn.Linear(width, 3)
        self.blocks = nn.Sequential(*(_Triangles(width) for _ in range(3)))

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.blocks(self.rows(x)[:, :, None] + self.columns(x)[:, None]).mean(2))


class Graph(nn.Module):
    """Messages along eight edges a node, as mesh-based weather models pass them. It takes (batch, nodes, 5)."""

    sources: Tensor
    targets: Tensor

    def __init__(self, nodes: int, width: int = 32) -> None:
        super().__init__()
        self.encode, self.decode = nn.Linear(5, width), nn.Linear(width, 5)
        self.messages, self.updates = (
            nn.ModuleList(
                nn.Sequential(nn.Linear(inputs, width), nn.SiLU(), nn.Linear(width, width), nn.LayerNorm(width))
                for _ in range(4)
            )
            for inputs in (2 * width, width)
        )
        self.register_buffer("targets", torch.arange(nodes).repeat_interleave(8))
        self.register_buffer("sources", torch.randint(nodes, (8 * nodes,)))

    def forward(self, x: Tensor) -> Tensor:
        x = self.encode(x)
        for message, update in zip(self.messages, self.updates):
            sent = message(torch.cat([x[:, self.sources], x[:, self.targets]], -1))
            x = x + update(torch.zeros_like(x).index_add(1, self.targets, sent))
        return self.decode(x)
