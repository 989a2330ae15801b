"""Stacks of matrices, however a model runs them."""

import pytest
import torch
import torch.nn.functional as F
from families import collectives_a_block
from lab import Lab, Net, Task, matches_one_device, vectors
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from lightning_mp import advise, local_tensor
from lightning_mp.params import reshard

DATA = vectors((8,), (8,))


class Experts(nn.Module):
    """Two of three experts work on each sample. The two halves of the gate lie side by side, or interleaved."""

    def __init__(self, how, hidden=20, transposed=False):
        super().__init__()
        self.how, self.transposed, self.router = how, transposed, nn.Linear(8, 3)
        shapes = [(3, 8, 2 * hidden), (3, hidden, 8)] if transposed else [(3, 2 * hidden, 8), (3, 8, hidden)]
        self.up, self.down = (nn.Parameter(torch.empty(shape).normal_(std=0.3)) for shape in shapes)
        self.bias = nn.Parameter(torch.empty(3, 2 * hidden).normal_())

    def forward(self, x):
        shares, chosen = self.router(x).softmax(-1).topk(2)
        ids, order = chosen.flatten().sort()
        both = self.product(x[order // 2], self.up, ids) + self.bias[ids]
        gate, value = (both[:, ::2], both[:, 1::2]) if self.transposed and self.how != "grouped" else both.chunk(2, 1)
        rows = self.product(F.silu(gate) * value, self.down, ids)
        return x + (rows[order.argsort()].view(len(x), 2, -1) * shares[..., None]).sum(1)

    def product(self, x, stack, ids):
        stack = stack if self.transposed else stack.mT
        if self.how == "grouped":
            return F.grouped_mm(x, stack, offs=F.one_hot(ids, 3).sum(0).cumsum(0).int())
        if self.how == "bmm":
            return torch.bmm(stack[ids].mT, x[..., None]).squeeze(-1)
        if self.how == "einsum":
            return torch.einsum("ni,nio->no", x, stack[ids])
        return torch.cat([F.linear(x[ids == e], stack[e].T) for e in torch.arange(3)])


def fit(lab, *args, options=(), **kwargs):
    """It also checks that the experts are sharded from the start, and in every step."""
    is_grouped = args[0] == "grouped"
    torch.set_default_dtype(torch.float32 if is_grouped else torch.float64)
    task, data = Task(Experts(*args, **kwargs)), [tuple(t.to(torch.get_default_dtype()) for t in each) for each in DATA]

    def check(*_):
        assert not lab.mp or all(local_tensor(w).numel() < w.numel() for w in (task.net.up, task.net.down))

    flags = {
        "precision": "32-true" if is_grouped else "64-true",
        "callbacks": LambdaCallback(on_train_start=check, on_after_backward=check),
    }
    return lab.fit(task, data, options=options, **flags)


@pytest.mark.parametrize(
    ("how", "transposed", "mp", "dp"),
    [
        ("grouped", False, 3, 1),
        ("grouped", True, 2, 2),
        ("bmm", False, 3, 1),
        ("einsum", False, 2, 1),
        ("loop", False, 2, 2),
    ],
)
def test_hidden_units_are_cut_inside_every_expert(how, transposed, mp, dp):
    def scenario(lab):
        result = fit(lab, how, transposed=transposed)
        assert not lab.mp or (lab.last.strategy.plan["net.up"], lab.last.strategy.plan["net.down"]) == ("column", "row")
        return result

    matches_one_device(scenario, mp, dp, 1e-5 if how == "grouped" else 1e-9)


def test_interleaved_gates_with_divided_weights_and_recomputation():
    options = {"shard_weights": True, "activation_checkpointing": ["net"]}
    matches_one_device(lambda lab: fit(lab, "bmm", transposed=True), 2, 2, **options)


def test_a_grouped_product_takes_slices_of_any_width():
    matches_one_device(lambda lab: fit(lab, "grouped", 4), 3, tolerance=1e-5)


@pytest.mark.parametrize("how", ["bmm", "einsum"])
def test_a_block_takes_one_sum_in_each_pass(how):
    def task(blocks):
        net = nn.Sequential(*(Experts(how) for _ in range(blocks)))
        for block in net:
            block.router = Net(lambda _, x: x[:, :3])
        return Task(nn.Sequential(nn.Linear(8, 8), net))

    assert collectives_a_block(task, DATA)[0] == 2


def test_experts_on_the_meta_device_are_never_whole(monkeypatch):
    monkeypatch.setattr(reshard, "_LARGE_BYTES", 0)

    def scenario(lab):
        with torch.device("meta" if lab.mp else "cpu"):
            task = Task(Experts("bmm"))
        gathered, own_part = [], reshard.own_part
        reshard.own_part = lambda tensor, sharding: gathered.append(tensor.shape) or own_part(tensor, sharding)
        result = lab.fit(task, DATA)
        assert not lab.mp or ((1, 40, 8) in gathered and (3, 40, 8) not in gathered)
        return result

    matches_one_device(scenario)


def test_layerwise_keeps_them_whole_and_says_so():
    def scenario(lab):
        lab.fit(Task(Experts("loop")), DATA)
        return str(lab.last.strategy.plan)

    assert "layerwise=True shards only unquantised matrices" in Lab(2, layerwise=True).run(scenario)[0]


def test_the_advice_divides_their_memory():
    task = Task(nn.Sequential(*(Experts("grouped", 8192) for _ in range(2)))).float()
    grids = {g.mode: g for g in advise(task, tuple(t.float() for t in DATA[0]), 4, link="pcie").grids}
    assert grids["model"].memory < 0.5 * grids["data"].memory


def test_experts_that_are_stored_as_the_rows_of_one_matrix():
    def forward(net, x):
        up, down = (weight.view(3, 7, 8) for weight in (net.up, net.down))
        return sum((x @ up[e].T).relu() @ down[e] for e in range(3)) + (x @ net.stack[[0, 1, 1]]).sum(0)

    def scenario(lab):
        up, down, stack = (nn.Parameter(torch.randn(shape) / 3) for shape in ((21, 8), (21, 8), (2, 8, 8)))
        result = lab.fit(Task(Net(forward, up=up, down=down, stack=stack)), DATA)
        if lab.mp:
            plan = lab.last.strategy.plan
            assert plan.sharded_share == 1 and plan.cuts()["net.down"][1].owners.tolist() == [0, 0, 0, 0, 1, 1, 1] * 3
        return result

    matches_one_device(scenario)
