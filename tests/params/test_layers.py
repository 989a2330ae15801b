"""Models and the code between their layers."""

import copy
import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from lab import Lab, Net, Task, each_matches_one_device, matches_one_device, mlp, needs_jit, pair, regression, vectors
from lightning.pytorch.callbacks import LambdaCallback
from ranks import errors
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

from lightning_mp import ColumnParallelLinear, RowParallelLinear, local_tensor


class Centre(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        return h - h.mean(-1, keepdim=True)

    @staticmethod
    def backward(ctx, grad):
        return grad - grad.mean(-1, keepdim=True)


centre = Centre.apply


def by_another_name():
    return pair(lambda self, x: self.down(self.own(centre(self.up(x)).tanh())), own=Centre.apply)


class Quantised(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        return (weight / weight.abs().max() * 8).round() / 8

    @staticmethod
    def backward(ctx, grad):
        return grad


def edits(self, x):
    h = self.up(x)
    h[:, 9:14] = 0.5
    h[:, 2:20].mul_(2)
    return self.down(F.relu(h, inplace=True)).add_(x[:, :5])


def gradient_hook(self, x):
    h = self.up(x)
    if h.requires_grad:
        h.register_hook(lambda grad: grad - grad.mean(-1, keepdim=True))
    return self.down(h.tanh())


def scripted():
    function = torch.jit.CompilationUnit("def f(h):\n    return h.softmax(-1) * h.size(-1)\n").f
    return pair(lambda self, x: self.down(function(self.up(x))))


def hooked():
    net = mlp()
    net[1].register_forward_hook(lambda layer, inputs, output: output.roll(1, -1))
    net[3].register_forward_pre_hook(lambda layer, inputs: inputs[0].flip(-1))
    net[3].register_full_backward_hook(lambda layer, inputs, outputs: (inputs[0].cumsum(-1),))
    net[1].weight.register_hook(lambda grad: grad - grad.mean())
    net[3].weight.register_post_accumulate_grad_hook(lambda p: p.grad.div_(p.grad.norm()) is None or None)
    return net


def reparametrised():
    net = nn.Sequential(mlp(), nn.Linear(5, 9), nn.Linear(9, 7), nn.Linear(7, 5))
    parametrizations.spectral_norm(net[1]), parametrizations.weight_norm(net[2])
    prune.l1_unstructured(net[3], "weight", 0.3)
    return net


def experts(self, x):
    choice, y = self.gate(x).softmax(-1), torch.zeros(len(x), 5)
    for number, expert in enumerate(self.experts):
        rows = (choice.argmax(-1) == number).nonzero()[:, 0]
        y = y.index_add(0, rows, expert(x[rows]) * choice[rows, number, None])
    return y


def autoencoder():
    net = Net(lambda self, x: F.linear(self.down(x).tanh(), self.down.weight.t())[:, :5], down=nn.Linear(10, 7))
    return net


def tied():
    net = nn.Sequential(nn.Linear(10, 10), nn.Tanh(), nn.Linear(10, 10), nn.Linear(10, 5))
    net[2].weight = net[0].weight
    return net


def recomputed(reentrant):
    def forward(self, x):
        h = self.first(x)
        for _ in range(2):
            h = checkpoint(self.block, h, use_reentrant=reentrant) if h.requires_grad else self.block(h)
        return self.last(h)

    block = nn.Sequential(nn.Linear(9, 14), nn.Tanh(), nn.Linear(14, 9))
    return Net(forward, first=nn.Linear(10, 9), block=block, last=nn.Linear(9, 5))


NETS = {
    "widths of one": lambda: nn.Sequential(nn.Linear(10, 1), nn.Tanh(), nn.Linear(1, 2), nn.Linear(2, 5, bias=False)),
    "edits in place": lambda: pair(edits),
    "whole width": lambda: mlp(nn.LayerNorm(23), nn.Softmax(-1)),
    "whole weight on a slice": lambda: mlp(nn.PReLU(), nn.PReLU(23)),
    "custom function": lambda: pair(lambda self, x: self.down(Centre.apply(self.up(x)).tanh())),
    "custom function of a weight": lambda: pair(
        lambda s, x: s.down(F.linear(x, Quantised.apply(s.up.weight), s.up.bias))
    ),
    "gradient hook": lambda: pair(gradient_hook),
    "TorchScript": scripted,
    "module hooks": hooked,
    "computed weights": reparametrised,
    "experts": lambda: Net(experts, gate=nn.Linear(10, 4), experts=nn.ModuleList(mlp() for _ in range(4))),
    "transposed weight": autoencoder,
    "tie": tied,
    "recomputed": lambda: recomputed(False),
    "recomputed, reentrant": lambda: recomputed(True),
    "unused layer": lambda: pair(lambda self, x: self.down(self.up(x)), spare=nn.Linear(4, 4)),
    "recurrent": lambda: pair(lambda self, x: self.down(self.cell(self.up(x))[0]), cell=nn.LSTMCell(23, 23)),
    "numpy": lambda: pair(lambda s, x: s.down((h := s.up(x)) * float(abs(h.detach().numpy()).max() > 0))),
    "distribution": lambda: pair(lambda s, x: s.down(torch.distributions.Normal(s.up(x), 1.0).log_prob(x[:, :1]))),
}
GRIDS = {"1x3": (3, 1, {}), "2x2": (2, 2, {}), "layerwise": (2, 1, {"layerwise": True})}


@pytest.mark.parametrize("mesh", GRIDS)
def test_unusual_code_gives_one_devices_result(mesh):
    mp, dp, options = GRIDS[mesh]
    scenarios = {name: lambda lab, make=make: lab.fit(Task(make())) for name, make in NETS.items()}
    if mesh != "1x3":
        del scenarios["module hooks"]  # A hook that normalises sees one replica's gradient, under DDP too.
    each_matches_one_device(scenarios, mp, dp, **options)


@pytest.mark.parametrize("mesh", GRIDS)
def test_a_custom_function_by_another_name(mesh):
    mp, dp, options = GRIDS[mesh]
    matches_one_device(lambda lab: lab.fit(Task(by_another_name())), mp, dp, **options)


def random_network(seed):
    """Layers that read any earlier values, with functions of one or two values in between."""
    chance, widths, steps, layers = random.Random(seed), [10], [], nn.ModuleList()
    functions = [
        lambda a, b: a.tanh(),
        lambda a, b: F.silu(a) * b,
        lambda a, b: a + b,
        lambda a, b: a.softmax(-1) + b.mean(-1, keepdim=True),
        lambda a, b: F.layer_norm(a, a.shape[-1:]),
        lambda a, b: F.dropout(a, 0.2),
        lambda a, b: torch.cat(a.chunk(2, -1)[::-1], -1) - b,
        lambda a, b: (a.unflatten(-1, (-1, 2)).softmax(-1) * b.unflatten(-1, (-1, 2))).flatten(1),
        lambda a, b: torch.stack([a, b], -1).amax(-1),
    ]
    for _ in range(chance.randint(6, 14)):
        source = chance.choice([len(widths) - 1, chance.randrange(len(widths))])
        if chance.random() < 0.5:
            layers.append(nn.Linear(widths[source], chance.choice([2, 6, 10, 14]), bias=chance.random() < 0.7))
            steps.append((lambda a, b, layer=layers[-1]: layer(a), source, source))
            widths.append(layers[-1].out_features)
        else:
            other = chance.choice([place for place, width in enumerate(widths) if width == widths[source]])
            steps.append((chance.choice(functions), source, other))
            widths.append(widths[source])

    def forward(self, x):
        values = [x]
        for function, a, b in steps:
            values.append(function(values[a], values[b]))
        return self.last(torch.cat(values[-2:], -1))

    plan = {f"net.layers.{i}": chance.choice(["row", "column", "replicate"]) for i in range(len(layers))}
    return Net(forward, layers=layers, last=nn.Linear(sum(widths[-2:]), 5)), plan if seed % 2 else None


@pytest.fixture(params=[0, 115 * 8, 1 << 17], ids=["own nodes", "both", "torch's nodes"])
def with_either_kind_of_product(request, monkeypatch):
    """Which nodes a product gets depends on the size of its slice, and so may differ between the ranks."""
    monkeypatch.setattr("lightning_mp.tensor.gradient_memory.LEAST_BYTES", request.param)


@pytest.mark.parametrize("ranks", [2, 3])
def test_randomly_composed_networks(ranks, monkeypatch):
    monkeypatch.setattr("lightning_mp.tensor.gradient_memory.LEAST_BYTES", 20 * 8)  # so that some products use it

    def scenario(lab):
        found = []
        for seed in range(20):
            net, plan = random_network(100 * ranks + seed)
            found.append(
                lab.fit(Task(net, lambda net, batch: (net(batch[0]) * batch[1]).mean()), options={"plan": plan})
            )
        return found

    matches_one_device(scenario, ranks)


@pytest.mark.parametrize("style", ["row", "COLWISE"])
def test_a_plan_overrides_every_layer(style):
    def scenario(lab):
        result = lab.fit(Task(mlp()), options={"plan": {"net.*": style}})
        assert not lab.mp or set(lab.last.strategy.plan.values()) == {"row" if style == "row" else "column"}
        return result

    matches_one_device(scenario, 3)


def test_layers_are_replaced_during_the_run_and_ordinary_afterwards():
    def scenario(lab):
        net, seen = tied(), {}
        net[3].requires_grad_(False)
        before = list(net.parameters())

        def look(trainer, module):
            seen.update(
                classes=[type(net[i]) for i in (0, 3)], held=[local_tensor(p).numel() for p in net.parameters()]
            )
            seen.update(copied=type(copy.deepcopy(net)[0]), keys=list(module.state_dict()), shape=net[0].weight.shape)

        plan = {"net.0": "column", "net.3": "row"}
        lab.fit(Task(net), options={"plan": plan}, callbacks=[LambdaCallback(on_train_end=look)])
        assert seen["classes"] == [ColumnParallelLinear, RowParallelLinear] and seen["copied"] is nn.Linear
        assert seen["held"] == [50, 5, 5, 25, 5] and seen["shape"] == (10, 10)
        assert seen["keys"] == [f"net.{key}" for key in net.state_dict()]
        assert all(a is b and type(a) is nn.Parameter for a, b in zip(before, net.parameters(), strict=True))
        assert type(net[0]) is nn.Linear and net[0].weight is net[2].weight and not net[3].weight.requires_grad

    Lab(2).run(scenario)


def test_second_derivatives(with_either_kind_of_product):
    def loss(net, batch):
        with torch.enable_grad():
            x = batch[0][None].clone().requires_grad_()
            (slope,) = torch.autograd.grad(net(x).sin().sum(), x, create_graph=True)
        return regression(net, batch) + slope.square().mean()

    for options in ({}, {"layerwise": True}):
        matches_one_device(lambda lab: lab.fit(Task(mlp(), loss), inference_mode=False), 2, 2, **options)


def test_gradients_in_a_batch_and_tangents():
    def loss(net, batch):
        with torch.enable_grad():
            y = net(batch[0])
            (slopes,) = torch.autograd.grad(y.sum(0), net[0].weight, torch.eye(5), True, True, is_grads_batched=True)
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(net(forward_ad.make_dual(batch[0], batch[0].cos()))).tangent
        return (y * batch[1]).mean() + slopes.square().mean() + tangent.square().mean()

    matches_one_device(lambda lab: lab.fit(Task(mlp(), loss), limit_val_batches=0), 2)


@pytest.mark.parametrize("copied", [torch.Tensor.contiguous, lambda q: q.flatten(1, 2)], ids=["contiguous", "flatten"])
def test_all_ranks_copy_or_none_where_only_some_have_a_single_head(copied):
    def forward(s, x):
        q = s.q(x).view(2, -1, 3, 4).transpose(1, 2) * 2
        copied(q).mul_(3)
        y = F.scaled_dot_product_attention(*[torch.cat([q[..., 2:], q[..., :2]], -1)] * 3).transpose(1, 2) * 2
        copied(y).mul_(3)
        return s.head(s.mix((y + q.transpose(1, 2)).reshape(-1, 12)))

    def scenario(lab):
        net = Net(forward, q=nn.Linear(10, 12), mix=nn.Linear(12, 12), head=nn.Linear(12, 53))
        return lab.fit(Task(net, lambda net, batch: F.cross_entropy(net(batch[0])[1:], batch[1][1:].argmax(1))))

    matches_one_device(scenario, 2)


def test_batch_norm_lazy_layers_and_dropout():
    def scenario(lab):
        stem = [nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.Dropout2d(0.2), nn.Flatten(), nn.LazyLinear(21)]
        net = nn.Sequential(*stem, nn.Linear(21, 13), nn.BatchNorm1d(13), nn.AlphaDropout(0.2), nn.Linear(13, 5))
        return lab.fit(Task(net), vectors((1, 6, 6)))

    matches_one_device(scenario)


def test_a_custom_function_in_a_closure_is_right_or_refused():
    hidden = Centre.apply

    def scenario(lab):
        return lab.fit(Task(pair(lambda self, x: self.down(hidden(self.up(x)).tanh()))))

    if isinstance(vars(torch.autograd.Function)["apply"], classmethod):
        matches_one_device(scenario)
    else:
        assert all("TheFunction.apply" in error for error in errors(2, lambda: scenario(Lab(2))))


def test_a_branch_that_the_plan_never_saw():
    def forward(self, x):
        h = self.up(x)
        return self.down(h.sort(-1).values.tanh() if x.min() > 5 else h.tanh())

    data = vectors()
    matches_one_device(lambda lab: lab.fit(Task(pair(forward)), [*data, (data[0][0] + 9, data[0][1])]))


@needs_jit("script")
def test_a_scripted_layer_stays_whole_between_sharded_ones():
    def scenario(lab):
        result = lab.fit(Task(mlp(torch.jit.script(nn.Sequential(nn.Linear(23, 23), nn.Tanh())))))
        if lab.mp:
            plan = lab.last.strategy.plan
            assert "TorchScript" in str(plan) and plan["net.2.0"] == "replicate" != plan["net.1"]
        return result

    matches_one_device(scenario)


def test_inputs_that_depend_on_the_rank_are_refused():
    lab = Lab(2)

    def work():
        module = Task(mlp(), lambda net, batch: net(batch[0] + module.global_rank * torch.arange(10)).sum())
        lab.fit(module)

    assert all("data_parallel_rank" in error for error in errors(2, work))


def test_a_warning_says_why_nothing_was_sharded():
    def scenario(lab):
        with warnings.catch_warnings(record=True, action="always") as caught:
            lab.fit(Task(mlp()), options={"min_shard_size": None})
        return " ".join(str(warning.message) for warning in caught)

    said = Lab(2).run(scenario)[0]
    assert said.count("Nothing was sharded") == 1 and "fewer weights than min_shard_size" in said


def test_batched_and_dual_gradients_can_be_part_of_the_loss():
    def loss(net, batch):
        x = batch[0][:2]
        if not torch.is_grad_enabled():
            return regression(net, batch)
        jacobians = [torch.autograd.functional.jacobian(net, x, create_graph=True, vectorize=True)]
        jacobians.append(torch.autograd.functional.jacobian(net, x, vectorize=True, strategy="forward-mode").detach())
        y = net(x := x.clone().requires_grad_())
        jacobians.append(torch.vmap(lambda v: torch.autograd.grad(y, x, v, retain_graph=True)[0])(torch.randn(3, 2, 5)))
        with forward_ad.dual_level():
            (grad,) = torch.autograd.grad(y, x, forward_ad.make_dual(torch.ones(2, 5), batch[1][:2]))
            jacobians.append(forward_ad.unpack_dual(grad).tangent)
        return regression(net, batch) * sum(each.square().sum() for each in jacobians)

    def scenario(lab):
        return lab.fit(Task(nn.Sequential(nn.Linear(10, 13), nn.Softmax(1), nn.Linear(13, 10), mlp()), loss))

    matches_one_device(scenario)
