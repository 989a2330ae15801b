"""A wide head's logits are never built for a loss, and whatever else is done with them gives one device's result."""

import copy
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from lab import Lab, Net, Task, assert_same, each_matches_one_device, needs_jit, tokens
from ranks import alone, rank
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from lightning_mp.tensor.logits import heads, pending
from lightning_mp.tensor.sharded import Pending

CLASSES = 53
DATA = tokens(CLASSES, length=13, steps=2)  # 156 tokens, which make several chunks


@pytest.fixture(autouse=True)
def small_heads(monkeypatch):
    monkeypatch.setattr(heads, "LEAST_CLASSES", 50)
    monkeypatch.setattr(heads, "LEAST_LOGITS", 0)


def model(tied=False):
    parts = {"table": nn.Embedding(CLASSES, 8), "up": nn.Linear(8, 11), "down": nn.Linear(11, 8)}
    net = Net(lambda s, x: s.head(s.down(s.up(s.table(x)).tanh())), **parts, head=nn.Linear(8, CLASSES, bias=not tied))
    if tied:
        net.head.weight = net.table.weight
    return net


def labels(x):
    """Every third is ignored, so that all replicas have equally many."""
    return x.roll(1, 1).masked_fill(torch.arange(x.shape[1], device=x.device) % 3 == 0, -100)


def flat(logits, y, **options):
    return F.cross_entropy(logits.flatten(0, 1), y.flatten(), **options)


def picked(logits, x):
    return logits.log_softmax(-1).gather(-1, x[..., None]).squeeze(-1)


def weighted(losses, x):
    return (losses * x.to(losses.dtype).sin()).mean()


def penalised(n, z, x):
    loss = flat(z.tanh(), labels(x), label_smoothing=0.1)
    if not loss.requires_grad:
        return loss
    return loss + torch.autograd.grad(loss, n.table.weight, create_graph=True)[0].square().sum()


def twice_differentiated(n, z, x):
    loss = flat(z, labels(x))
    return loss * torch.autograd.grad(loss, n.up.bias, retain_graph=True)[0].norm() if loss.requires_grad else loss


def after_an_edit(loss):
    """The head's first row changes between its call and the loss."""

    def run(n, z, x):
        n.head.weight.data[0] *= 0.5
        return loss(z, x)

    return run


def edited_before_the_backward_pass(n, z, x):
    loss = flat(z, labels(x))
    n.head.weight.data.mul_(0.9)
    return loss


def with_an_edited_parent(n, z, x):
    view, scaled = z[:, 1:], z * 2
    z.mul_(0.5)
    return flat(view, labels(x)[:, 1:]) + scaled.square().mean()


def with_an_edited_index(n, z, x):
    order = torch.arange(len(x), device=x.device)
    chosen = z.detach()[order]
    order.zero_()
    return (chosen * z).mean()


def with_a_hook(n, z, x):
    if z.requires_grad:
        z.register_hook(lambda grad: 3 * grad)
    return flat(z, labels(x))


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, grad: grad * 2)


def class_weights(x):
    return torch.linspace(0.5, 2, CLASSES, device=x.device)


# Each takes the network, its logits and the tokens.
NEVER_BUILT = {
    "mean": lambda n, z, x: flat(z, labels(x)),
    "shifted": lambda n, z, x: F.cross_entropy(z[..., :-1, :].contiguous().view(-1, CLASSES), x[:, 1:].reshape(-1)),
    "classes first": lambda n, z, x: weighted(F.cross_entropy(z.transpose(1, 2), labels(x), reduction="none"), x),
    "options": lambda n, z, x: (
        flat(z, x, weight=class_weights(x), label_smoothing=0.2, ignore_index=5, reduction="sum") / x.numel()
    ),
    "capped": lambda n, z, x: flat(torch.tanh(z.to(x.device) / 0.7) * 3, labels(x)),
    "masked": lambda n, z, x: F.cross_entropy(z[labels(x) > 0], x[labels(x) > 0]),
    "log-probabilities": lambda n, z, x: weighted(picked(z / 0.8, x) * (labels(x) > 0), x),
    "masked in place": lambda n, z, x: picked(z, x).masked_fill_(labels(x) < 0, 0).mean(),
    "nll": lambda n, z, x: F.nll_loss(F.log_softmax(z, dim=2).view(-1, CLASSES), labels(x).flatten()),
    "logsumexp": lambda n, z, x: weighted(z.gather(2, x[..., None])[..., 0] - torch.logsumexp(z, -1).square(), x),
    "row by row": lambda n, z, x: torch.stack([F.cross_entropy(row, y) for row, y in zip(z, x)]).mean(),
    "in pieces": lambda n, z, x: sum(flat(a, b) for a, b in zip(z.chunk(2, 1), x.chunk(2, 1))),
    "accuracy": lambda n, z, x: flat(z, x) * (1 + (z.detach().argmax(-1) % 2).to(z.dtype).mean()),
    "all ignored": lambda n, z, x: flat(z, x * 0 - 100).nan_to_num() + n.up.bias.square().sum(),
    "a second backward pass": twice_differentiated,
    "an edit before the loss": after_an_edit(lambda z, x: flat(z, labels(x))),
    "an edit before the backward pass": edited_before_the_backward_pass,
    "a penalty on the gradient": penalised,
}
BUILT = {
    "entropy": lambda n, z, x: flat(z, x) - (z.softmax(-1) * z.log_softmax(-1)).sum(-1).mean(),
    "some classes": lambda n, z, x: flat(z[..., :40], x % 40),
    "an edit before the use": lambda n, z, x: (
        after_an_edit(lambda z, x: z.detach().square().mean())(n, z, x) * n.up.bias.sum()
    ),
    "an edited parent": with_an_edited_parent,
    "an edited index": with_an_edited_index,
    "a hook": with_a_hook,
    "a custom Function": lambda n, z, x: flat(Doubled.apply(z), x),
    "a checkpoint": lambda n, z, x: checkpoint(lambda: flat(z * 2, x), use_reentrant=False),
    "an argument of a checkpoint": lambda n, z, x: checkpoint(flat, z[:, 1:], x[:, 1:], use_reentrant=False),
    "a transform": lambda n, z, x: torch.vmap(lambda row: row.square().mean())(z).mean(),
    "a copy": lambda n, z, x: flat(z, x) * copy.deepcopy(z.detach()).abs().mean().gt(0),
}
OF_ONE_REPLICA = ("accuracy", "a second backward pass", "a penalty on the gradient")  # They are no means over samples.


def counting_builds(lab):
    built, compute = [], pending.Head._compute

    def counted(head, origin):
        built.append(origin)
        return compute(head, origin)

    lab.restore = partial(setattr, pending.Head, "_compute", compute)
    pending.Head._compute = counted
    return built


def training(loss, stays_pending, tied=False, compile=lambda net: None, **flags):
    def scenario(lab):
        built, kinds = counting_builds(lab), []

        def of_batch(net, batch):
            logits = net(batch[0])
            kinds.append(isinstance(logits, Pending))
            return loss(net, logits, batch[0])

        net = model(tied)
        if lab.mp:
            compile(net)
        result = lab.fit(Task(net, of_batch), DATA, **flags)
        lab.restore()
        assert not (lab.mp and stays_pending) or (all(kinds) and not built), (kinds, len(built))
        return result

    return scenario


@pytest.mark.parametrize(
    "mp, dp, options",
    [
        (1, 1, {}),
        (3, 1, {"sequence_parallel": True}),
        (2, 2, {"shard_weights": True}),
        (2, 1, {"layerwise": True}),
        pytest.param(2, 1, {}, marks=pytest.mark.cuda),
    ],
    ids=str,
)
def test_any_use_of_the_logits_gives_one_devices_result(mp, dp, options):
    scenarios = {name: training(loss, name in NEVER_BUILT) for name, loss in (NEVER_BUILT | BUILT).items()}
    if dp > 1 or "layerwise" in options:
        scenarios = {name: each for name, each in scenarios.items() if name not in OF_ONE_REPLICA}
    if options.keys() & {"layerwise", "shard_weights"}:  # They have a copy of the weight, and stop: see below.
        del scenarios["an edit before the loss"], scenarios["an edit before the backward pass"]
    scenarios["tied"] = training(NEVER_BUILT["mean"], True, tied=True, accumulate_grad_batches=2)
    each_matches_one_device(scenarios, mp, dp, **options)


@pytest.mark.parametrize("mp", [1, 2])
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_in_16_bits_the_gradients_are_as_close_to_float64s_as_one_devices(mp, precision):
    def changes(lab, precision):
        found = {}
        for name in ("mean", "capped", "log-probabilities", "logsumexp"):
            torch.manual_seed(0)
            task = Task(model().bfloat16().float(), lambda net, b, name=name: NEVER_BUILT[name](net, net(b[0]), b[0]))
            task.on_after_backward = lambda name=name, task=task: found.update(
                {name: task.net.head.weight.grad.tolist()}
            )
            lab.trainer(precision=precision, max_steps=1, limit_val_batches=0).fit(task, lab.loader(DATA))
        return {name: torch.tensor(each, dtype=torch.float64) for name, each in found.items()}

    exact, plain = (alone(lambda each=each: changes(Lab(), each)) for each in ("64-true", precision))
    for name, got in Lab(mp).run(lambda lab: changes(lab, precision))[0].items():
        assert (got - exact[name]).norm() <= 1.5 * (plain[name] - exact[name]).norm(), name


@pytest.mark.parametrize("mp", [1, 2])
def test_they_stay_pending_in_compiled_code_and_between_its_graphs(mp):
    def whole(lab):
        def loss(net, batch):
            return NEVER_BUILT["shifted"](net, net(batch[0]) / 2, batch[0])

        built, compiled = counting_builds(lab), torch.compile(loss, backend="aot_eager", fullgraph=True)
        result = lab.fit(Task(model(), compiled if lab.mp else loss), DATA + tokens(CLASSES, 17, steps=2))
        lab.restore()
        assert not built
        return result

    def compile(net):
        torch.compiler.reset()
        net.compile(backend="aot_eager", fullgraph=True)

    compiled_loss = torch.compile(NEVER_BUILT["log-probabilities"], backend="aot_eager", fullgraph=True)
    scenarios = {
        "the loss too": whole,
        "the model": training(NEVER_BUILT["mean"], True, compile=compile),
        "the loss apart": training(compiled_loss, True, compile=compile),
        "a loss that builds": training(torch.compile(BUILT["entropy"], backend="aot_eager"), False, compile=compile),
    }
    each_matches_one_device(scenarios, mp)


def test_logits_that_outlive_their_step_keep_its_values_and_one_rank_may_read_them_in_validation():
    class Keeps(Task):
        def training_step(self, batch):
            logits = self.net(batch[0])
            self.kept.append(logits[:, :2].detach())
            return flat(logits, batch[0])

        def validation_step(self, batch):
            logits = self.net(batch[0])
            self.log("val", flat(logits, batch[0]))
            if self.trainer.is_global_zero:
                self.seen = logits.topk(2).values.tolist()

    def scenario(lab):
        task = Keeps(model())
        task.kept = []
        result = lab.fit(task, DATA)
        return result, task.kept, lab.last.strategy.broadcast(task.seen if rank() == 0 else None)

    want = alone(lambda: scenario(Lab()))
    for mp in (1, 2):
        assert_same(Lab(mp).run(scenario), [want] * mp)


@pytest.mark.parametrize("mp, dp, options", [(2, 1, {}), (2, 2, {"shard_weights": True})], ids=str)
def test_in_evaluation_any_rank_may_use_them_alone_also_after_an_edit_of_the_weight(mp, dp, options):
    def evaluating(use):
        class Evaluates(Task):
            def validation_step(self, batch):
                logits = self.net(batch[0])
                assert isinstance(logits, Pending) == (self.trainer.world_size > 1)
                self.net.head.weight.mul_(0.5)
                if self.trainer.is_global_zero:
                    self.seen.append(use(logits[:6], batch[0][:6]))
                loss = nn.CrossEntropyLoss()(logits.transpose(1, 2), batch[0])
                self.log("val", loss, sync_dist=True, batch_size=len(logits))

        def scenario(lab):
            task = Evaluates(model(), lambda net, batch: flat(net(batch[0]), batch[0]))
            task.seen = []
            result = lab.fit(task, DATA)
            return result, lab.last.strategy.broadcast(task.seen)

        return scenario

    uses = {"a loss": flat, "argmax": lambda z, x: z.argmax(-1), "topk": lambda z, x: z.topk(2).values}
    uses["kept"] = lambda z, x: z
    each_matches_one_device({name: evaluating(use) for name, use in uses.items()}, mp, dp, **options)


@pytest.mark.parametrize("mp, dp, options", [(2, 1, {}), (2, 2, {"shard_weights": True})], ids=str)
def test_they_stay_pending_in_a_run_that_only_predicts_classes(mp, dp, options):
    class Predicts(Task):
        def predict_step(self, batch):
            logits = self.net(batch[0])
            assert isinstance(logits, Pending) == (self.trainer.world_size > 1)
            return logits.argmax(-1)

    def scenario(lab):
        built = counting_builds(lab)
        classes = lab.trainer().predict(Predicts(model()), DataLoader(DATA, batch_size=None))
        lab.restore()
        assert not built
        return classes

    each_matches_one_device({"argmax": scenario}, mp, dp, **options)


@pytest.mark.parametrize("ask", [lambda loss, z: z.retain_grad(), torch.autograd.grad], ids=["retain_grad", "grad"])
def test_asking_for_their_gradient_after_the_loss_is_an_error_with_the_remedy(ask):
    class Asks(Task):
        def training_step(self, batch):
            self.logits = self.net(batch[0])
            loss = flat(self.logits, batch[0]) + self.logits.square().mean()
            ask(loss, self.logits)
            return loss

    def scenario(lab):
        with pytest.raises(RuntimeError, match=r"retain_grad\(\)` before the loss"):
            lab.trainer(limit_val_batches=0).fit(Asks(model()), lab.loader(DATA))
        return nn.Linear.forward.__module__

    assert Lab(1).run(scenario) == ["torch.nn.modules.linear"]


@pytest.mark.parametrize("mp, dp, options", [(1, 1, {}), (1, 2, {"shard_weights": True})], ids=str)
def test_an_edit_that_the_inputs_gradient_would_miss_is_an_error_with_the_remedy(mp, dp, options):
    def scenario(lab):
        loss = after_an_edit(lambda z, x: z.square().mean())
        with pytest.raises(RuntimeError, match="Edit it before the forward pass"):
            lab.fit(Task(model(), lambda net, batch: loss(net, net(batch[0]), batch[0])), DATA)

    Lab(mp, dp, **options).run(scenario)


def test_a_label_out_of_range_is_an_error():
    def scenario(lab):
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            lab.fit(Task(model(), lambda net, batch: flat(net(batch[0]), batch[0] + 40)), DATA)

    Lab(1).run(scenario)


def test_layers_that_feed_other_layers_are_not_taken_for_heads():
    layers = [
        nn.Linear(8, 64),
        nn.Linear(64, 8),
        nn.Linear(8, 120),
        nn.Linear(60, 8),
        nn.Linear(20, 60),
        nn.Linear(8, 99),
    ]
    assert heads.head_shapes(nn.Sequential(*layers)) == {(99, 8)}


def test_a_dropped_result_keeps_nothing_until_the_steps_end():
    def generating(net, batch):
        earlier = weakref.ref(net(batch[0]).head)
        assert earlier() is None
        return flat(net(batch[0]), batch[0])

    alone(lambda: Lab(1).fit(Task(model(), generating), DATA, limit_val_batches=0))


def test_hooks_printing_and_one_ranks_own_evaluation_leave_the_result_alone():
    def hooked(lab):
        net = model()
        for layer in (net.up, net.head):
            layer.register_full_backward_pre_hook(lambda _, grads: (grads[0] * 2,))
        return lab.fit(Task(net, lambda n, batch: flat(n(batch[0]), batch[0])), DATA)

    def on_rank_0_first(n, z, x):
        if rank() == 0:
            repr(z) if z.requires_grad else z.argmax(-1)
        return flat(z, x)

    each_matches_one_device({"hooks": hooked, "rank 0": training(on_rank_0_first, True)}, 2)


@needs_jit("script")
def test_a_linear_layer_can_be_scripted_in_a_step():
    def scripted(n, z, x):
        return flat(z, x) * torch.jit.script(nn.Linear(3, 1))(torch.ones(3)).detach().sum()

    each_matches_one_device({"scripted": training(scripted, True)}, 1)
