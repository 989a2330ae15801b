"""What the comparison of a block's two runs finds, and what it lets pass."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_mp._compat.patches import Patches
from lightning_mp.run.loop import Loop
from lightning_mp.run.recomputation import checksums
from lightning_mp.run.recomputation.calls import Recomputation

REFUSED = r"activation_checkpointing cannot repeat 0 \(Block\)"


class Block(nn.Module):
    """`function(block, x, run)` learns the number of the run from a built-in method, whose state cannot be put back."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.runs, self.parts = function, itertools.count().__next__, nn.ModuleDict(parts)
        self.up, self.down, self.other = (nn.Linear(200, 200) for _ in range(3))

    def forward(self, x):
        return self.function(self, x, self.runs())


def train(function, dtype=torch.float32, autocast=False, rows=50, **parts):
    """Two backward passes through one call. Returns the number of runs."""
    torch.manual_seed(0)
    net = nn.Sequential(Block(function, **parts)).to(dtype)
    with Patches() as patches:
        Recomputation(patches, net, ["0"], Loop()).is_active = True
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = net(torch.randn(rows, 200, dtype=dtype, requires_grad=True)).sum()
        loss.backward(retain_graph=True)
        loss.backward()
    return net[0].runs()


def swapped(length, run):
    order = torch.arange(length)
    order[[7, 8]] = order[[7 + run % 2, 8 - run % 2]]
    return order


CHANGES = {
    "factor": lambda s, x, run: s.down(s.up(x) * (1 + run / 50)),
    "factor that a norm undoes": lambda s, x, run: s.down(F.layer_norm(s.up(x) * 2**run, [200], eps=0)),
    "factor on a weight": lambda s, x, run: F.linear(x, s.up.weight * (1 + run)),
    "sign": lambda s, x, run: s.down(s.up(x) * (-1) ** run),
    "two rows swapped": lambda s, x, run: s.down(s.up(x)[swapped(50, run)]),
    "two columns swapped last": lambda s, x, run: s.up(x)[:, swapped(200, run)],
    "transposed": lambda s, x, run: (x[:, :50].T if run else x[:, :50]).sin(),
    "mask": lambda s, x, run: s.up(x).masked_fill(torch.arange(200) == run, 0),
    "mask of infinities": lambda s, x, run: (x + torch.full((50, 200), -torch.inf).triu(run + 1)).softmax(-1),
    "another weight": lambda s, x, run: (s.other if run else s.up)(x),
    "shape": lambda s, x, run: s.up(x[run:]),
    "fewer operations": lambda s, x, run: x.sin() if run else x.sin().sin(),
}
PRECISIONS = [(torch.float64, False), (torch.float32, False), (torch.float32, True), (torch.float16, False)]


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_found_in_every_precision(change):
    for precision in PRECISIONS:
        assert train(lambda s, x, _: CHANGES[change](s, x, 0), *precision) == 3
        with pytest.raises(RuntimeError, match=REFUSED):
            train(CHANGES[change], *precision)


def test_a_change_of_one_element_is_found():
    for place in (0, 5000, 9999):
        with pytest.raises(RuntimeError, match=REFUSED):
            train(lambda s, x, run, place=place: (x.flatten() + (torch.arange(10_000) == place) * run / 20).sin())


def added_in_any_order(block, x, run):
    """As a GPU's atomic additions are, with 50 terms in each sum."""
    total, terms = 0, block.up(x).view(50, -1, 200)
    for place in torch.randperm(50, generator=torch.Generator().manual_seed(run)).tolist():
        total = total + terms[place]
    return block.down(F.layer_norm(total, [200]).masked_fill(total < 0, 0)).tanh()


def test_a_gpu_may_add_in_any_order(monkeypatch):
    on_a_gpu = {dtype: rounding * checksums._GPU_FACTOR for dtype, rounding in checksums._ROUNDING.items()}
    monkeypatch.setattr(checksums, "_ROUNDING", on_a_gpu)
    for precision in PRECISIONS:
        assert train(added_in_any_order, *precision, rows=500) == 3
        with pytest.raises(RuntimeError, match=REFUSED):
            train(CHANGES["factor"], *precision, rows=500)


def with_a_gradient_inside(block, x, _):
    (slope,) = torch.autograd.grad(block.up(x).tanh().sum(), x, create_graph=True)
    return block.down(slope)


HARMLESS = {
    "overflow": lambda s, x, _: s.down((s.up(x) * 1e38).square() - x.exp().exp().exp()).sin(),
    "dropout": lambda s, x, _: s.down(F.dropout(s.up(x))),
    "empty": lambda s, x, _: s.down(s.up(x[:0]).tanh()),
    "complex": lambda s, x, _: (torch.fft.rfft(s.up(x)).conj() * torch.fft.rfft(x)).abs(),
    "broadcast": lambda s, x, _: s.up(x)[:, None, ::3].expand(-1, 4, -1).sin() * x.sum(),
    "sparse": lambda s, x, _: torch.sparse.mm(torch.eye(50).to(x).to_sparse(), s.up(x)),
    "gradient": with_a_gradient_inside,
    "lstm": lambda s, x, _: s.parts.lstm(x[:, None])[0],
    "bags": lambda s, x, _: s.parts.bags(torch.arange(9), torch.tensor([0, 2, 2, 5])).sin(),
    "ctc": lambda s, x, _: F.ctc_loss(x.view(50, 2, 100), torch.arange(1, 11).view(2, 5), [50, 20], [5, 2]),
    "norm": lambda s, x, _: s.parts.norm.eval()(x),
}


@pytest.mark.parametrize("case", HARMLESS)
def test_no_false_alarm(case):
    """In deterministic mode torch fills new memory, so the runs differ wherever a kernel leaves that as it is."""

    def function(block, x, run):
        torch.use_deterministic_algorithms(run == 1)
        return HARMLESS[case](block, x, run)

    try:
        assert train(function, lstm=nn.LSTM(200, 9), bags=nn.EmbeddingBag(9, 4), norm=nn.BatchNorm1d(200)) >= 3
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_base_class_of_two_submodules_counts_each_call_once():
    class Counting(nn.Module):
        calls = 0

        def forward(self, x):
            Counting.calls += 1
            return (x * Counting.calls).sin()

    class First(Counting):
        pass

    class Second(Counting):
        pass

    train(lambda s, x, _: s.parts.second(s.parts.first(x)), first=First(), second=Second())
    assert Counting.calls == 2


CALLS = []


@torch.library.custom_op("recomputation_test::counted_noise", mutates_args=())
def counted_noise(x: torch.Tensor) -> torch.Tensor:
    CALLS.append(None)
    return torch.rand_like(x) * len(CALLS)


counted_noise.register_fake(torch.empty_like)


class Changing(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.up, self.down = function, nn.Linear(4, 4), nn.Linear(4, 4)
        self.calls, self.history, self.mean = 0, [], torch.zeros(4)
        self.register_buffer("variance", torch.ones(4), persistent=False)

    def forward(self, x):
        return x + self.down(self.function(self, self.up(x)).tanh())


def with_state_in_the_graph(block, x):
    block.calls += 1
    block.history.append(None)
    return F.dropout(F.batch_norm(x, block.mean, block.variance, training=True)) * block.calls * len(block.history)


def assigning_data(block, x):
    block.mean.data = block.mean + 1
    return x * (block.mean + 1)


def editing_a_weight(block, x):
    block.down.weight.data.mul_(0.9)
    return x


@pytest.mark.parametrize(
    "function, backend",
    [
        (with_state_in_the_graph, "aot_eager"),
        (with_state_in_the_graph, "eager"),
        (lambda _, x: x * counted_noise(x.detach()), "aot_eager"),
        (assigning_data, "aot_eager"),
        (editing_a_weight, "aot_eager"),
    ],
)
def test_blocks_in_one_compiled_graph_are_as_without_recomputation(function, backend):
    def step(is_recomputed):
        torch.manual_seed(0), CALLS.clear(), torch.compiler.reset()
        net = nn.Sequential(Changing(function), Changing(function))
        with Patches() as patches:
            Recomputation(patches, net, True, Loop()).is_active = is_recomputed
            forward = torch.compile(lambda x: net(x), backend=backend, disable=not is_recomputed)
            forward(torch.randn(5, 4)).square().sum().backward()
        states = [[block.mean, block.variance, block.calls, len(block.history)] for block in net]
        return [p.grad for p in net.parameters()], states, len(CALLS)

    torch.testing.assert_close(step(True), step(False))
