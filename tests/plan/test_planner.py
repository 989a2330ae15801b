"""The planner, on traces of whole modules. It needs no second process."""

import tracemalloc

import pytest
import torch
import torch.nn.functional as F
from blocks import Block
from lab import Net, mlp
from torch import nn

from lightning_mp.plan.planner import make_plan
from lightning_mp.plan.trace import guess
from lightning_mp.plan.tracer import Tracer


def summed(self, x):
    """All its layers belong to one region, in which each has every layer of the other side for a partner."""
    hidden = sum(layer(x) for layer in self.ups).tanh()
    return sum(layer(hidden) for layer in self.downs)


def bytes_to_plan(pairs):
    net = Net(summed, **{name: nn.ModuleList(nn.Linear(4, 4) for _ in range(pairs)) for name in ("ups", "downs")})
    tracer = Tracer(net)
    with tracer.tracing():
        net(torch.zeros(2, 4))
    tracemalloc.start()
    try:
        plan = make_plan(tracer.trace, 2, {}, 0)
        assert (plan["ups.0"], plan["downs.0"]) == ("column", "row")
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_planning_keeps_nothing_for_each_pair_of_layers():
    assert bytes_to_plan(400) < 5 * bytes_to_plan(100)


def planned(net, x, ranks=2, overrides=(), least=0):
    tracer = Tracer(net)
    with tracer.tracing():
        net(x)
    return make_plan(tracer.trace, ranks, dict(overrides), least)


def choice_of(plan, name):
    return next(choice for choice in plan.choices if choice.layer.name == name)


@pytest.mark.parametrize(
    ("packing", "owners"),
    [
        ("blocks", ([0] * 8 + [1] * 4) * 3),
        ("permuted", ([0] * 8 + [1] * 4) * 3),
        ("heads", [0] * 24 + [1] * 12),
        ("interleaved", [0] * 24 + [1] * 12),
    ],
)
def test_a_head_stays_on_one_rank_however_it_is_packed(packing, owners):
    plan = planned(Block(packing), torch.zeros(2, 6, 12))
    assert dict(plan) == {"qkv": "column", "mix": "row", "gates": "column", "down": "row"} and not plan.gathers
    assert choice_of(plan, "qkv").cut.owners.tolist() == owners
    assert choice_of(plan, "gates").cut.owners.tolist() == choice_of(plan, "down").cut.owners.tolist() * 2


def test_with_fewer_heads_than_ranks_the_plan_says_so():
    plan = planned(Block(), torch.zeros(2, 6, 12), ranks=4, overrides={"qkv": "column"})
    assert "fewer heads" in choice_of(plan, "qkv").why and choice_of(plan, "gates").paired


def test_a_function_of_all_features_parts_the_pair():
    plan = planned(mlp(nn.Softmax(-1)), torch.zeros(4, 10), overrides={"1": "column"})
    assert not choice_of(plan, "1").paired and "softmax" in choice_of(plan, "1").why


def test_a_head_that_feeds_cross_entropy_keeps_its_logits_sharded():
    net = Net(lambda net, x: F.cross_entropy(net.head(x), torch.zeros(4, dtype=torch.long)), head=nn.Linear(10, 5000))
    assert choice_of(planned(net, torch.zeros(4, 10)), "head").why == "feeds the loss"


def test_a_small_layer_is_sharded_only_with_its_partner():
    net = nn.Sequential(nn.Linear(100, 40), nn.Tanh(), nn.Linear(40, 3), nn.Softmax(-1), nn.Linear(3, 3))
    assert list(planned(net, torch.zeros(4, 100), least=4000).values()) == ["column", "row", "replicate"]
    assert list(make_plan(guess(nn.Sequential(*net[:3])), 2, {}, 4000).values()) == ["column", "row"]


def test_small_keys_and_values_do_not_keep_attention_from_being_split():
    def attend(net, x):
        q, k, v = (layer(x).unflatten(2, (-1, 4)).transpose(1, 2) for layer in (net.q, net.k, net.v))
        return net.mix(F.scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(1, 2).flatten(2))

    net = Net(attend, q=nn.Linear(32, 32), k=nn.Linear(32, 8), v=nn.Linear(32, 8), mix=nn.Linear(32, 32))
    assert all(
        choice.paired for choice in planned(net, torch.zeros(4, 256, 32, requires_grad=True), least=1024).choices
    )


def test_an_override_may_name_a_matrix_that_only_a_step_shows_to_be_a_layer():
    net = Net(lambda net, x: x @ net.matrix, matrix=nn.Parameter(torch.ones(10, 6)))
    assert not make_plan(guess(net), 2, {"matrix": "row"}, 0)
    assert dict(planned(net, torch.zeros(4, 10), overrides={"matrix": "row"})) == {"matrix": "row"}
    with pytest.raises(ValueError, match="'other' matches no shardable layer"):
        make_plan(guess(net), 2, {"other": "row"}, 0)


def test_heads_that_only_the_values_show():
    def attend(net, x):
        q, v = (layer(x).unflatten(2, (-1, 4)).transpose(1, 2) for layer in (net.q, net.v))
        y = F.scaled_dot_product_attention(torch.fft.fft(q).real, v, v, enable_gqa=True)
        return net.mix(y.transpose(1, 2).flatten(2).clone().unsqueeze_(0)[0] + y.transpose(1, 2).flatten(2))

    net = Net(attend, q=nn.Linear(8, 16), v=nn.Linear(8, 8), mix=nn.Linear(16, 8))
    assert choice_of(planned(net, torch.zeros(2, 5, 8)), "v").partners == ("mix",)


def test_a_small_learned_query_keeps_no_layer_whole():
    parts = {"query": nn.Parameter(torch.ones(3, 10)), "out": nn.Linear(10, 50)}
    net = Net(lambda net, x: net.out((net.query @ x.mT).softmax(-1) @ x), **parts)
    assert planned(net, torch.zeros(2, 6, 10), least=100)["out"] != "replicate"


def test_a_table_that_only_feeds_a_layer_is_cut_by_vocabulary():
    net = nn.Sequential(nn.Embedding(30, 6), nn.Flatten(), nn.Linear(24, 50))
    assert choice_of(planned(net, torch.zeros(2, 4, dtype=torch.long)), "0").why == "by vocabulary"
