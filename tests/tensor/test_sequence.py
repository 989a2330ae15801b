"""`sequence_parallel` against one device."""

import pytest
import torch
import torch.nn.functional as F
from blocks import Block
from families import FAMILIES, build
from lab import Lab, Net, Task, assert_same, matches_one_device, mlp, regression, tokens, vectors
from lightning.pytorch.callbacks import LambdaCallback
from ranks import alone
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_mp import local_tensor

# Some are shorter than the ranks are many, and then the samples are divided.
LENGTHS = [batch for length in (17, 1, 14, 2) for batch in vectors((length, 12), (length, 12), steps=1)]


class Residual(nn.Module):
    """`between` gets what lies between its row layer and the next block."""

    shares = set()

    def __init__(self, between=lambda block, x: x):
        super().__init__()
        self.norm, self.between, self.scale = nn.LayerNorm(12), between, nn.Parameter(torch.rand(12))
        self.gate, self.up, self.down = nn.Linear(12, 19), nn.Linear(12, 19), nn.Linear(19, 12)

    def forward(self, x):
        h = self.norm(x)
        x = x + F.dropout(self.down(self.gate(h).tanh() * self.up(h)), 0.2, self.training) * self.scale
        if x.requires_grad:
            Residual.shares.add(local_tensor(x).numel() / x.numel())
        return self.between(self, x)


def stack(between=lambda block, x: x, call=lambda block, x: block(x)):
    def function(net, x):
        for block in net.blocks:
            x = call(block, x)
        return x

    return Net(function, blocks=nn.ModuleList([Residual(between), Block(), Residual(between)]))


def trains(make, data=LENGTHS, mesh=(3,), options=(), **flags):
    def scenario(lab):
        result = lab.fit(make(), data, **flags)
        assert not lab.mp or lab.last.strategy.plan.by_tokens
        return result

    matches_one_device(scenario, *mesh, sequence_parallel=True, **dict(options))


def edits_between_readers(block, x):
    first = block.gate(x := x * 1)
    with torch.no_grad():
        x.data.mul_(1.5)
    return x + block.down(first.tanh() * block.up(x))


def becomes_another(block, x):
    """Between the layers that read it, in ways that count no version."""
    y = x * 1
    first = block.gate(y).detach()
    y.data = y.data * 2
    second = block.up(y).detach()
    y.detach_().requires_grad_(x.requires_grad)
    third, z = block.up(y), x * 1
    block.gate(z)
    return x + block.down((first * second + third).tanh() * block.up(z.transpose_(0, 1)).transpose(0, 1))


def hooks(block, x):
    if x.requires_grad:
        x.register_hook(lambda grad: grad / (1 + grad.norm()))
    return x


BETWEEN = {
    "nothing": lambda block, x: x,
    "in place": lambda block, x: x.mul_(0.5).add_(block.scale),
    "mixes tokens": lambda block, x: x + x.mean(1, keepdim=True) + x.cumsum(1) / 9 + x.roll(1, 1) / 3 + x[:, :1],
    "folds": lambda block, x: x.flatten(0, 1).tanh().view(x.shape).transpose(0, 1).contiguous().transpose(0, 1),
    "has no rule": lambda block, x: x + F.avg_pool1d(x.mT, 3, 1, 1).mT,
    "hooks": hooks,
    "edits between readers": edits_between_readers,
    "becomes another": becomes_another,
}


@pytest.mark.parametrize("name", BETWEEN)
def test_any_code_between_the_layers_at_any_length(name):
    trains(lambda: Task(stack(BETWEEN[name])), gradient_clip_val=0.5)


def test_torchs_encoder_folds_its_tokens_alike_on_ranks_with_one_head_and_with_two():
    layer = nn.TransformerEncoderLayer(12, 4, 19, batch_first=True)
    trains(lambda: Task(nn.TransformerEncoder(layer, 2)))


def penalised(net, batch):
    with torch.enable_grad():
        x = batch[0].clone().requires_grad_()
        y = net(x)
        (grad,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
        return F.mse_loss(y, batch[1]) + grad.square().mean() / 10


def twice(net, batch):
    loss = regression(net, batch)
    if loss.requires_grad:
        (grad,) = torch.autograd.grad(loss, net.blocks[2].up.weight, retain_graph=True)
        loss = loss * (1 + grad.norm())
    return loss


def partly_frozen():
    net = stack()
    net.blocks[2].gate.requires_grad_(False), net.blocks[0].down.requires_grad_(False)
    return Task(net)


def recomputed(reentrant):
    return lambda block, x: checkpoint(block, x.clone().requires_grad_(), use_reentrant=reentrant)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Task(stack(), penalised),
        lambda: Task(stack(), twice),
        partly_frozen,
        lambda: Task(stack(call=recomputed(False))),
        lambda: Task(stack(call=recomputed(True))),
    ],
    ids=["gradient penalty", "two backward passes", "frozen layers", "checkpoint", "reentrant checkpoint"],
)
def test_other_backward_passes(make):
    trains(make, mesh=(2,), limit_val_batches=0)


def test_a_buffer_that_is_made_of_hidden_states_is_sent_as_under_ddp_and_they_can_be_broadcast():
    class Averaging(Task):
        def training_step(self, batch):
            hidden = self.net.blocks[0](batch[0])
            self.mean = 0.5 * self.mean + hidden.detach().mean(0)
            first = self.trainer.strategy.broadcast(hidden.detach())
            return F.mse_loss(self.net.blocks[1](hidden + self.mean), first)

    def scenario(lab):
        task = Averaging(Net(None, blocks=nn.ModuleList([Block(), Block()])))
        task.register_buffer("mean", torch.zeros(14, 12))
        return lab.fit(task, vectors((14, 12), (14, 12)), limit_val_batches=0)["weights"]

    assert_same(Lab(2, 2, sequence_parallel=True).run(scenario)[0], Lab(1, 2).run(scenario)[0])


def test_with_the_other_options():
    options = {"shard_weights": True, "activation_checkpointing": ["net.*"]}
    trains(
        lambda: Task(nn.Sequential(Block(), Block("heads"))), mesh=(2, 2), options=options, accumulate_grad_batches=2
    )


@pytest.mark.parametrize("name", ["llama", "gpt2", "t5"])
def test_transformers_models_are_divided_and_gather_no_more_than_needed(name):
    def scenario(lab, depth):
        marks = []
        mark = LambdaCallback(on_train_batch_end=lambda t, *_: marks.append(lab.mp and t.strategy._mesh.model.elements))
        result = lab.fit(build(name, depth), tokens(length=7, steps=3), callbacks=[mark])
        return result, lab.mp and marks[-1] - marks[-2]

    want = alone(lambda: scenario(Lab(), 2))[0]
    got, divided = Lab(2, sequence_parallel=True).run(lambda lab: scenario(lab, 2))[0]
    assert_same(got, want, FAMILIES[name].tolerance)
    whole = Lab(2, sequence_parallel=False).run(lambda lab: scenario(lab, 2))[0][1]
    assert whole < divided < 1.9 * whole  # a sum becomes a sum and a gather of a half, and inputs are gathered twice


def test_only_outputs_that_lead_to_a_column_layer_are_divided_also_under_a_saved_plan():
    def scenario(lab, plan):
        Residual.shares.clear()
        lab.fit(Task(nn.Sequential(Residual(), Residual())), LENGTHS[2:3], options={"plan": plan})
        lab.last.strategy.plan.save(f"plan{torch.distributed.get_rank()}.json")
        found = lab.last.strategy.plan
        lab.fit(Task(mlp()))
        return (
            found.by_tokens,
            set(Residual.shares),
            "sequence parallel" in str(found),
            lab.last.strategy.plan.by_tokens,
        )

    for plan in (None, "plan0.json"):
        found = Lab(2, sequence_parallel=True).run(lambda lab, plan=plan: scenario(lab, plan))
        assert found == [({"net.0.down"}, {0.5}, True, set())] * 2


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="this torch has no F.linear_cross_entropy")
@pytest.mark.parametrize("rows", [None, 25], ids=["at once", "in chunks"])
def test_linear_cross_entropy_does_not_gather_the_head(rows):
    options = rows and nn.LinearCrossEntropyOptions(batch_chunk_size=rows, chunking_method=None)
    weights = torch.rand(53)

    def loss(net, batch):
        x, classes = net(batch[0]).flatten(0, 1), batch[0].flatten()
        flags = {"linear_bias": net.head.bias, "options": options, "ignore_index": int(classes[0])}
        each = F.linear_cross_entropy(x, net.head.weight, classes, reduction="none", **flags)
        return F.linear_cross_entropy(x, net.head.weight, classes, weight=weights, **flags) + each.square().mean() / 9

    def scenario(lab):
        parts = {"words": nn.Embedding(53, 12), "block": Residual(), "head": nn.Linear(12, 53)}
        result = lab.fit(Task(Net(lambda s, x: s.block(s.words(x)), **parts), loss), tokens(steps=3))
        if lab.mp:
            head = next(each for each in lab.last.strategy.plan.choices if each.layer.name == "net.head")
            assert (head.style, head.why, lab.last.strategy.plan.gathers) == ("column", "feeds the loss", [])
        return result

    matches_one_device(scenario, 3, sequence_parallel=True)


def test_tokens_are_divided_only_during_the_run():
    def scenario(lab):
        lab.fit(task := Task(stack()), LENGTHS[2:3])
        return type(task.net(LENGTHS[2][0])) is torch.Tensor

    assert Lab(2, sequence_parallel=True, keep_sharded=True).run(scenario) == [True] * 2
