"""The collectives as operators. A fake transport stands for the second rank."""

import functools

import pytest
import torch
from ranks import alone
from torch.fx.experimental.proxy_tensor import make_fx

from lightning_mp.comm.group import Group
from lightning_mp.tensor.cut import even
from lightning_mp.tensor.placement import Copied, Partial, Shard
from lightning_mp.tensor.redistribute import redistribute

ARGUMENTS = {
    "all_reduce": (),
    "all_reduce_": (),
    "all_gather": ([6, 6],),
    "reduce_scatter": ([4, 2],),
    "all_to_all": ([4, 2], [4, 3], 4, 10),
}


def forked(test):
    """In a CUDA build, fake tensors make autograd start threads, after which later tests' forks could not use it."""
    return functools.wraps(test)(lambda **parameters: alone(lambda: test(**parameters)))


@pytest.mark.parametrize("name", ARGUMENTS)
@forked
def test_an_operator_declares_what_it_writes_and_the_shape_of_its_result(name):
    group = Group.fake(2)
    arguments = (torch.randn(6), *ARGUMENTS[name], group.handle, "test")
    checks = torch.library.opcheck(
        getattr(torch.ops.lightning_mp, name).default, arguments, test_utils=("test_schema", "test_faketensor")
    )
    assert set(checks.values()) == {"SUCCESS"}


@forked
def test_tracing_sees_the_collectives_of_both_passes_and_sends_nothing():
    group = Group.fake(2)
    rows = Shard(group, 0, even(4, 2))

    def passes(x):
        y = redistribute(redistribute(x, rows, Copied(group), "test").sin(), Partial(group), rows, "test")
        return torch.autograd.grad(y.sum(), x)

    graph = make_fx(passes, tracing_mode="fake")(torch.randn(2, 3, requires_grad=True))
    names = [
        node.target.__name__ for node in graph.graph.nodes if getattr(node.target, "namespace", "") == "lightning_mp"
    ]
    assert names == ["all_gather.default", "reduce_scatter.default"] * 2
    assert group.collectives == 0


@forked
def test_the_compiler_neither_drops_nor_merges_a_collective():
    group = Group.fake(2)
    handle, all_reduce = group.handle, torch.ops.lightning_mp.all_reduce

    @torch.compile(backend="aot_eager", fullgraph=True)
    def function(x):
        all_reduce(x, handle, "unused")
        return all_reduce(x, handle, "test") + all_reduce(x, handle, "test")

    x = torch.randn(3)
    torch.testing.assert_close(function(x), 4 * x)
    assert group.collectives == 3
