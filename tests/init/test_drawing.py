"""Each rank draws only its own part of a large model that was built on the meta device, the same for any mesh."""

import copy
import math

import numpy as np
import pytest
import torch
from deferring import assert_as_ordinary, filled, on_meta, values
from families import build
from lab import Lab, assert_same, tokens
from lightning.pytorch.callbacks import LambdaCallback
from ranks import alone, on_mesh, rank
from torch import nn

from lightning_mp import full_tensor, load_weights, local_tensor
from lightning_mp._compat.dispatch import TorchDispatchMode
from lightning_mp.comm.group import Group
from lightning_mp.comm.mesh import Mesh
from lightning_mp.init import counters, drawing, materialise
from lightning_mp.tensor.containers import tensors_in
from lightning_mp.tensor.context import context_of
from lightning_mp.tensor.cut import Cut, even, tiled
from lightning_mp.tensor.placement import Shard


@pytest.fixture(autouse=True)
def every_model_is_large(monkeypatch):
    monkeypatch.setattr(drawing, "MOST_DRAWN_IN_FULL", 0)
    monkeypatch.setattr(counters, "_CHUNK", 1000)


class Weight(nn.Module):
    """Its edits are logged. If it `asks` for the device, its initialiser runs again on the shards instead."""

    def __init__(self, edit, asks=False, shape=(12, 30, 7), dtype=None):
        super().__init__()
        self.edit, self.asks, self.weight = edit, asks, nn.Parameter(torch.empty(shape, dtype=dtype))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self):
        if not (self.asks and self.weight.is_meta):
            self.edit(self.weight)


IN_PARTS = {
    "uniform": lambda w: w.uniform_(-1, to=3),
    "kaiming": nn.init.kaiming_uniform_,
    "xavier, scaled": lambda w: nn.init.xavier_normal_(w).data.div_(3).add_(1),
    "truncated": lambda w: nn.init.trunc_normal_(w, 1, 2, 0, 4),
    "truncated by hand": lambda w: w.uniform_(-0.9, 0.9).erfinv_().mul_(2).clamp_(-2, 2),
    "drawn three times": lambda w: nn.init.normal_(nn.init.kaiming_normal_(nn.init.uniform_(w)), std=0.1),
    "a padding row": lambda w: nn.init.zeros_(nn.init.normal_(w)[4]),
    "assigned": lambda w: w.normal_().data.__setitem__((slice(2, 5), 3), 7.0),
    "fused": lambda w: [nn.init.xavier_uniform_(each) for each in w.chunk(3, 1)],
    "experts": lambda w: [nn.init.trunc_normal_(w[i]) for i in range(len(w))],
    "a transposed corner": lambda w: w.zero_().mT[3:, 1:4][:, :, 5:].normal_(),
    "a generator": lambda w: w.normal_(generator=torch.Generator().manual_seed(3)),
}
WHOLE = {
    "orthogonal": nn.init.orthogonal_,
    "a far tail": lambda w: nn.init.trunc_normal_(w, 0, 1, 8, 9),
    "a step": lambda w: w.normal_()[::2, 1::3].uniform_(),
    "flattened": lambda w: w.view(-1).normal_(),
    "from itself": lambda w: w.normal_()[0].add_(w[11]),
    "a list of rows": lambda w: w.normal_().__setitem__([1, 7], 0),
    "another distribution": lambda w: w.exponential_().mul_(2),
}
CUTS = {
    "rows": lambda ranks: (0, even(12, ranks)),
    "fused": lambda ranks: (1, tiled(even(10, ranks), 3)),
    "uneven columns": lambda ranks: (2, even(7, ranks)),
    "some ranks": lambda ranks: (0, Cut([1, 1, 0, 1] * 3, ranks)),
}


def everything():
    net = nn.ModuleDict()
    for asks in (False, True):
        net.update({f"{name} {asks}": Weight(edit, asks) for name, edit in (IN_PARTS | WHOLE).items()})
        net[f"half {asks}"] = Weight(IN_PARTS["xavier, scaled"], asks, dtype=torch.bfloat16)
        net[f"cast {asks}"] = Weight(IN_PARTS["a padding row"], asks).half()
        net[f"copy {asks}"] = copy.deepcopy(net[f"kaiming {asks}"])
    net["tied"] = Weight(nn.init.normal_)
    net["tied"].weight = net["uniform False"].weight
    return net


def initialised(make, group, cut):
    net = on_meta(make)
    shardings = {name: Shard(group, *CUTS[cut](group.size)) for name, _ in net.named_parameters()}
    materialise.give_values(net, shardings, [], (), group)
    return net


@pytest.mark.filterwarnings("ignore:mean is more than")
def test_the_values_and_the_generator_are_the_same_for_any_cut():
    def work(mesh):
        for cut in CUTS:
            torch.manual_seed(5)
            net = initialised(everything, mesh.model, cut)
            assert torch.equal(torch.get_rng_state()[32:], state[32:])  # the first words hold the mark of a meta draw
            assert_same({name: full_tensor(each) for name, each in values(net).items()}, want, 0)

    torch.manual_seed(5)
    want, state = values(filled(on_meta(everything))), torch.get_rng_state()
    for asks in (False, True):
        assert torch.equal(want[f"copy {asks}.weight"], want[f"kaiming {asks}.weight"])
        matrix = want[f"orthogonal {asks}.weight"].flatten(1)
        assert_same(matrix @ matrix.T, torch.eye(12))
    on_mesh(3, work)


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        plain = [each for each in tensors_in(result) if type(each) is torch.Tensor and each.is_floating_point()]
        self.elements = max([self.elements, *(each.numel() for each in plain if not each.is_meta)])
        return result


@pytest.fixture
def drawn(monkeypatch):
    counts, hashed = [], counters._hashed
    monkeypatch.setattr(counters, "_hashed", lambda x, salt: counts.append(x.size) or hashed(x, salt))
    return counts


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("asks", [False, True])
def test_a_rank_draws_and_holds_only_its_part(asks, cut, drawn):
    mesh = Mesh.fake(3, 1)
    context = context_of(mesh.model)  # noqa: F841  (as an engine holds it)
    for name, edit in IN_PARTS.items():
        drawn.clear()
        with Largest() as largest:
            own = local_tensor(initialised(lambda: Weight(edit, asks), mesh.model, cut).weight).numel()  # noqa: B023
        assert sum(drawn) <= own and largest.elements == own and not mesh.model.collectives, name


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", IN_PARTS)
def test_the_distribution_is_that_of_an_ordinary_build(name, dtype):
    """By the Kolmogorov-Smirnov statistic, whose bound a true pair of samples exceeds once in a million times."""

    def sample(net):
        return net.weight.detach().to(dtype).double().flatten().sort().values

    shape = (12, 30, 60)
    got = sample(filled(on_meta(lambda: Weight(IN_PARTS[name], False, shape, dtype))))
    want = sample(Weight(IN_PARTS[name], False, shape))
    distance = (torch.searchsorted(got, want, right=True) - torch.searchsorted(want, want, right=True)).abs().max()
    assert distance / len(want) < 2.7 * math.sqrt(2 / len(want))
    assert name != "uniform" or (got[0] >= -1 and got[-1] < 3)


def test_rows_columns_and_tensors_are_independent():
    net = filled(on_meta(lambda: nn.ModuleList(Weight(nn.init.normal_, shape=(128, 128)) for _ in range(4))))
    weights = torch.stack([each.weight.detach() for each in net])
    for vectors in (weights.flatten(0, 1), weights.mT.flatten(0, 1), weights.flatten(1)):
        scores = torch.corrcoef(vectors).fill_diagonal_(0) * math.sqrt(vectors.shape[1])
        assert scores.abs().max() < 5.5
    assert len(weights.unique()) == weights.numel()


def test_indices_beyond_32_bits_have_numbers_of_their_own():
    part = torch.empty(3, 100)
    counters.fill(part, [np.arange(3) << 32, np.arange(100)], counters.new_key(None), counters.normal())
    assert len(part.unique()) == 300


def test_a_tensor_that_is_drawn_only_in_part_is_named():
    with pytest.raises(ValueError, match="Nothing can initialise weight"):
        filled(on_meta(lambda: Weight(lambda w: (w[:5].normal_(), w.mul_(2).clamp_(-1, 1)))))


def test_the_size_counts_the_whole_model_but_not_what_is_loaded(monkeypatch, drawn):
    def make():
        return nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 10))

    monkeypatch.setattr(drawing, "MOST_DRAWN_IN_FULL", 100)
    assert_as_ordinary(make)
    monkeypatch.setattr(drawing, "MOST_DRAWN_IN_FULL", 99)
    torch.save(make()[0].state_dict(), "first.pt")
    load_weights((net := on_meta(make))[0], "first.pt")
    filled(net)
    assert not drawn
    filled(on_meta(make))
    assert sum(drawn) == 100


def test_the_ranks_compare_their_edits_without_a_list_of_all_ranks(monkeypatch):
    monkeypatch.setattr(Group, "gather_objects", None)
    net, world = on_meta(lambda: nn.Linear(4, 6)), Mesh.fake(1, 1024).world
    awaited = materialise.give_values(net, {}, [], ["bias"], world)
    with pytest.raises(ValueError, match="The checkpoint has bias"):
        materialise.check_loaded(net, awaited, {"bias": torch.ones(6)}, world)


@pytest.mark.parametrize(
    "name, mp, dp, options",
    [
        ("gpt2", 3, 1, {}),
        ("llama", 2, 2, {"shard_weights": True}),
        ("bert", 1, 2, {"shard_weights": True}),
        pytest.param("llama", 2, 1, {}, marks=pytest.mark.cuda),
    ],
)
def test_a_transformers_model_starts_from_rank_0s_seed_on_any_mesh(name, mp, dp, options, drawn):
    def scenario(lab, **flags):
        found = {}

        def look(trainer, module):
            own = sum(local_tensor(each).numel() for each in module.parameters())
            assert 0 < sum(drawn) <= 1.2 * own  # an embedding is drawn again if its padding row was zeroed in between
            found.update({key: full_tensor(each).clone() for key, each in values(module).items()})

        torch.manual_seed(rank())
        module = on_meta(lambda: build(name, 2))
        trainer = lab.trainer(callbacks=[LambdaCallback(on_fit_start=look)], max_steps=1, **flags)
        trainer.fit(module, lab.loader(tokens()))
        return found

    want = alone(lambda: scenario(Lab(1), accelerator="cpu"))
    for got in Lab(mp, dp, **options).run(scenario):
        assert_same(got, want, 0)
