"""Gradients of whole tensors that travel with that of a layer's input."""

import random

import pytest
import torch
import torch.nn.functional as F
from ranks import on_mesh

from lightning_mp.tensor.cut import even
from lightning_mp.tensor.placement import Shard
from lightning_mp.tensor.sharded import full_tensor, wrap


def gradients(group, how):
    """A scale that all features share, one for each, and one of another dtype. Also returns the collectives."""
    torch.manual_seed(0)
    x, weight, shared, each = (torch.randn(shape, requires_grad=True) for shape in ((4, 3), (7, 3), (4, 1), (7,)))
    narrow, seen = torch.full((), 2.0, dtype=torch.float32, requires_grad=True), []
    sharding = group and Shard(group, 0, even(7, group.size))
    cut = weight.detach() if group is None else wrap(sharding.take(weight.detach()), sharding)
    hidden, scale = x.sin(), shared.exp()
    y = F.linear(hidden, cut)
    late = scale * hidden.sum(1, keepdim=True)
    late.register_hook(seen.append)
    loss = (full_tensor((y * late + each).tanh() * (narrow if how == "mixed" else 1)) * torch.randn(4, 7)).sum()
    before, wanted = group and group.collectives, [shared, each] if how == "no anchor" else [x, shared, each, narrow]
    grads = torch.autograd.grad(loss, wanted, create_graph=how == "twice", retain_graph=True, materialize_grads=True)
    sent = group and group.collectives - before
    again = torch.autograd.grad(sum(g.square().sum() for g in grads) if how == "twice" else loss, [x, shared, each])
    return [t.detach() for t in (*grads, *again, seen[0])], sent


@pytest.mark.parametrize(("how", "collectives"), [("plain", 1), ("no anchor", 1), ("mixed", 2), ("twice", 3)])
def test_everybody_sees_the_whole_sums(how, collectives):
    def work(mesh):
        (got, sent), (want, _) = gradients(mesh.model, how), gradients(None, how)
        torch.testing.assert_close(got, want)
        assert sent == collectives

    on_mesh(3, work)


def test_a_node_that_one_rank_makes_does_not_change_their_order():
    def work(mesh):
        torch.manual_seed(0)
        sharding, scale = Shard(mesh.model, 0, even(4, 2)), torch.ones((), dtype=torch.float32, requires_grad=True)
        weight, x = wrap(sharding.take(torch.randn(4, 3)), sharding), torch.randn(5, 3, requires_grad=True)
        inputs = x.sin(), x.cos()
        first = F.linear(inputs[0], weight)
        if mesh.model.rank == 0:
            x.norm()
        full_tensor(first + F.linear(inputs[1], weight) * scale).sum().backward()
        return scale.grad.item()

    first, second = on_mesh(2, work)
    assert first == second


@pytest.mark.parametrize("terms", [2, 5, 11])
def test_terms_of_one_shape_keep_their_own_gradients_where_the_ranks_graphs_differ(terms):
    """As keys and values do. Each is computed from a weight of its own, and meets the slices by the same call."""

    def gradients_of(group, seed):
        torch.manual_seed(0)
        extra = random.Random(f"{seed} {group and group.rank}")
        x, weight = torch.randn(4, 3, requires_grad=True), torch.randn(7, 3)
        scales = [torch.randn(4, 1, requires_grad=True) for _ in range(terms)]
        sharding = group and Shard(group, 0, even(7, group.size))
        y = F.linear(x.sin(), weight if group is None else wrap(sharding.take(weight), sharding))
        for scale in scales:
            inner = F.linear(scale * x, weight if group is None else wrap(sharding.take(weight), sharding))
            y = y + inner if seed % 2 else y
        factors = [scale.exp() for scale in scales]
        for factor in factors:
            for _ in range(extra.randrange(3)):
                factor = factor.clone()
            y = (y * factor).tanh()
        return torch.autograd.grad((full_tensor(y) * torch.randn(4, 7)).sum(), [x, *scales])

    def work(mesh):
        for seed in range(20):
            torch.testing.assert_close(gradients_of(mesh.model, seed), gradients_of(None, seed))

    on_mesh(3, work)
