"""Under `layerwise` the layers of a feed-forward block pair up. DDP is the reference, since ranks may differ."""

import importlib
import math
from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from lab import Lab, Net, Task, assert_same, vectors
from lightning.pytorch.callbacks import LambdaCallback
from ranks import rank
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from lightning_mp.layerwise.feed_forward import find_blocks
from lightning_mp.layerwise.source import straight_line
from lightning_mp.plan.planner import make_plan
from lightning_mp.plan.tracer import Tracer

KEPT = []


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(10, 23, bias=False), nn.Linear(10, 23), nn.Linear(23, 5)
        self.act, self.drop, self.scale = nn.SiLU(), nn.Dropout(0.3), 1.5

    def forward(self, x):
        return self.down(self.drop(self.act(self.gate(x)) * self.up(x)))


class ByHand(Gated):
    def forward(self, x):
        h = self.up(x)
        h = 0.5 * h * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (h + 0.044715 * torch.pow(h, 3.0))))
        h *= self.scale
        return self.down(-h.sigmoid_())


class Aliased(Gated):
    def forward(self, x):
        h = self.up(x)
        same = F.dropout(h, 0.0, self.training)
        h.mul_(2)
        return self.down(same / (3 - F.dropout(self.gate(x), 1.0)))


class WithVector(Gated):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(23))

    def forward(self, x):
        return self.down(self.up(x).tanh() * self.scale)


class Keeping(Gated):
    def forward(self, x):
        self.kept = self.up(x).tanh()
        return self.down(self.kept)


class Appending(Gated):
    def forward(self, x):
        h = self.up(x)
        KEPT.append(h)
        return self.down(h)


class Branching(Gated):
    def forward(self, x):
        h = self.up(x)
        return self.down(h.tanh() if self.training else h)


class Owned(Gated):
    """Its activation refers to it."""

    class Activation(nn.Module):
        def forward(self, x):
            owner = self.owner  # noqa: F841
            return x.tanh()

    def __init__(self):
        super().__init__()
        self.act = self.Activation()
        vars(self.act)["owner"] = self


def between(*layers):
    return lambda: nn.Sequential(
        nn.LayerNorm(10), nn.Linear(10, 23), *deepcopy(layers), nn.Linear(23, 5), nn.LayerNorm(5)
    )


def around(function):
    return lambda: Net(function, block=Gated())


def hook_on_one_rank(net):
    if rank() == 1:
        net.act.register_forward_hook(lambda module, args, h: h - h.mean())


def patch_on_one_rank(net):
    if rank() == 0:
        net.act.forward = lambda h: h.softmax(-1)


def global_hook_on_one_rank(net):
    if rank() == 2:
        return nn.modules.module.register_module_forward_hook(lambda m, args, h: h.flip(-1) if m is net.act else None)


def hook_added_during_the_call(net):
    def read(module, args, h):
        handles.pop().remove()
        return h - h.mean()

    handles = []
    net[0].register_forward_hook(lambda *_: handles.append(net[2].register_forward_hook(read)))


def all_calls_wrapped(method):
    def wrap(net):
        def wrapper(module, *args, **kwargs):
            result = usual(module, *args, **kwargs)
            return result - result.mean() if module is net.act else result

        usual = getattr(nn.Module, method)
        setattr(nn.Module, method, wrapper)
        return SimpleNamespace(remove=lambda: setattr(nn.Module, method, usual))

    return wrap


ACTIVATIONS = [nn.ReLU(True), nn.GELU("tanh"), nn.ELU(), nn.Mish(), nn.Softplus(), nn.Hardtanh(), nn.LeakyReLU()]
# A module, and what is done to it after the first step, which makes the plan.
PAIRED = {
    "a Sequential": (between(nn.Tanh()), None),
    "activations": (between(*ACTIVATIONS, nn.Identity(), nn.Sequential(nn.Sigmoid(), nn.Softsign())), None),
    "dropout in place": (between(nn.Dropout(0.4, inplace=True), nn.Tanh()), None),
    "gated": (Gated, None),
    "by hand": (ByHand, None),
    "aliased": (Aliased, None),
    "tokens": (around(lambda net, x: net.block(torch.stack([x, -x, 2 * x], 1).transpose(0, 1)).sum(0)), None),
    "no samples": (around(lambda net, x: net.block(x[: rank()]).sum(0).expand(len(x), 5)), None),
}
UNPAIRED = {
    "a hook on one rank": (Gated, hook_on_one_rank),
    "a patch on one rank": (Gated, patch_on_one_rank),
    "a global hook on one rank": (Gated, global_hook_on_one_rank),
    "a hook added during the call": (between(nn.Tanh()), hook_added_during_the_call),
    "__call__ wrapped": (Gated, all_calls_wrapped("__call__")),
    "a reference to the owner": (Owned, None),
    "numbers that differ": (ByHand, lambda net: setattr(net, "scale", 1.0 + rank())),
    "dropout on some ranks": (Gated, lambda net: setattr(net.drop, "p", 0.2 * rank())),
    "a vector": (WithVector, None),
    "a norm": (between(nn.LayerNorm(23)), None),
    "kept": (Keeping, None),
    "recomputed": (around(lambda net, x: checkpoint(net.block, x, use_reentrant=False)), None),
}
CASES = PAIRED | UNPAIRED


def train(lab, build, change):
    """The result, and for the last step the collectives on activations and gradients."""
    torch.manual_seed(0)
    net, counts, handles = build(), [], []

    def after_a_step(trainer, *_):
        counts.append(trainer.strategy._mesh.model.collectives if lab.mp > 1 else 0)
        if change and len(counts) == 1:
            handles.append(change(net))

    loader = DataLoader([*lab.loader(), tuple(t[: 1 + 3 * rank()] for t in vectors()[0])], batch_size=None)
    torch.manual_seed(1 + rank())
    result = lab.fit(Task(net), loader, callbacks=LambdaCallback(on_train_batch_end=after_a_step))
    for handle in filter(None, handles):
        handle.remove()
    return result | {"random": torch.rand(1)}, counts[-1] - counts[-2]


def test_blocks_give_ddps_result_with_fewer_collectives():
    def under_ddp(lab):
        lab.strategy = lambda options: "ddp_find_unused_parameters_true"
        return {name: train(lab, *case)[0] for name, case in CASES.items()}

    def layerwise(lab):
        def watch(net):
            for module in net.modules():
                module.register_forward_hook(lambda *_: None)

        unpaired = {name: train(lab, build, watch)[1] for name, (build, _) in PAIRED.items()}
        return {name: train(lab, *case) for name, case in CASES.items()}, unpaired

    for (got, unpaired), want in zip(Lab(3, layerwise=True).run(layerwise), Lab(1, 3).run(under_ddp)):
        assert_same({name: result for name, (result, _) in got.items()}, want)
        assert not [name for name, collectives in unpaired.items() if got[name][1] > collectives - 4]


def test_dropout_between_paired_layers_rounds_as_torchs_does():
    def scenario(lab):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(10, 23), nn.Dropout(0.3), nn.Linear(23, 23, bias=False))
        nn.init.eye_(net[2].weight)  # so that no sum is rounded
        outputs = []

        def look(*_):
            torch.manual_seed(rank())
            outputs.append(net(torch.eye(10, dtype=torch.bfloat16)).detach())

        task = Task(Net(lambda outer, x: outer.block(x)[:, :5], block=net))
        callback = LambdaCallback(on_train_batch_start=look)
        lab.trainer(precision="bf16-true", max_steps=1, callbacks=callback).fit(task, lab.loader())
        return outputs

    def under_ddp(lab):
        lab.strategy = lambda options: "ddp"
        return scenario(lab)

    assert_same(Lab(2, layerwise=True).run(scenario), Lab(1, 2).run(under_ddp), 0)


@pytest.mark.parametrize("build", [Keeping, Appending, Branching, between(nn.Softmax(-1))])
def test_layers_are_not_planned_as_a_pair_where_code_may_hold_their_values(build):
    blocks = find_blocks(net := build())
    assert len(set(blocks.values())) == len(blocks) // 2  # in the Sequential, each layer is a block of its own
    assert not any(choice.partners for choice in planned(net).choices)


def test_the_layers_of_a_block_are_planned_as_a_pair():
    assert dict(planned(Gated())) == {"gate": "column", "up": "column", "down": "row"}
    assert all(choice.partners for choice in planned(Gated()).choices)


def test_the_source_of_a_method_says_what_it_reads():
    found = straight_line(nn.Linear.forward.__code__)
    assert (found.attributes, found.globals, found.methods) == ([("weight",), ("bias",)], [("F", "linear")], [])


def is_block(folder, body, body_in_file=None):
    """Defines a `forward` with this body, and returns whether all its layers are found to be one block."""
    source, path = "import torch.nn.functional as F\ndef forward(self, x, **extra):\n    {}\n", folder / "block.py"
    path.write_text(source.format(body_in_file or body))
    straight_line.cache_clear()
    exec(compile(source.format(body), path, "exec"), names := {"KEPT": KEPT})
    blocks = find_blocks(type("Block", (Gated,), {"forward": names["forward"]})())
    return len(set(blocks.values())) == 1


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("'A docstring.'; h: object = self.up(x); return self.down(F.gelu(h, approximate='tanh'))", True),
        ("act = self.act; return self.down(act(self.up(x)) ** 2)", True),
        ("return self.down(h := self.up(x)), h", False),
        ("h = self.up(x); return self.down(h), h", False),
        ("h = self.up(x); KEPT[0] = h; return self.down(h)", False),
        ("global h; h = self.up(x); return self.down(h)", False),
        ("h = self.up(x); self.scale += h; return self.down(h)", False),
        ("h = self.up(x); self.kept: object = h; return self.down(h)", False),
        ("h = self.up(x); print(h); return self.down(h)", False),
        ("h = self.up(x); return self.down(h - h.mean())", False),
        ("h = self.up(x); return self.down(h @ h)", False),
        ("h = self.up(x); return lambda: self.down(h)", False),
        ("self.down(self.up(x)); return extra", False),
        ("me = self; return me.down(me.up(x))", False),
        ("self = self.act; return self.down(self.up(x))", False),
        ("yield self.down(self.up(x))", False),
    ],
)
def test_only_straight_line_code_is_a_block(tmp_path, body, expected):
    assert is_block(tmp_path, body) == expected


@pytest.mark.parametrize("edited", ["h = self.up(x); return self.down(h)", "return (", "\n"])
def test_source_that_was_edited_after_the_import_is_not_trusted(tmp_path, edited):
    assert not is_block(tmp_path, "h = self.up(x); return self.down(h), h", edited)


def test_a_method_without_source_is_no_block():
    exec("def forward(self, x): return x.tanh().neg()", names := {})
    assert straight_line(names["forward"].__code__) is None


@pytest.mark.parametrize("family", ["Llama", "Qwen2", "GPTNeoX", "Phi", "CLIP"])
def test_the_mlps_of_transformers_are_blocks(family):
    transformers = pytest.importorskip("transformers")
    config = getattr(transformers, f"{family.replace('CLIP', 'CLIPText')}Config")(hidden_size=64, intermediate_size=8)
    mlp = getattr(importlib.import_module(getattr(transformers, f"{family}Model").__module__), f"{family}MLP")(config)
    assert set(find_blocks(mlp).values()) == {0}


def planned(net):
    tracer = Tracer(net)
    with tracer.tracing():
        net(torch.ones(4, 10))
    return make_plan(tracer.trace, 2, {}, 0, layerwise=True)
