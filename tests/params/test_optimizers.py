"""Optimizers, gradients and precision."""

import copy
from functools import partial

import lightning as L
import pytest
import torch
from lab import Lab, Task, assert_same, each_matches_one_device, matches_one_device, mlp, pair, regression, sgd, vectors
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins import MixedPrecision
from ranks import alone
from torch import nn, optim

from lightning_mp import local_tensor
from lightning_mp.params.optimizer import updates


class Lars(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.02})

    @torch.no_grad()
    def step(self, closure):
        with torch.enable_grad():
            loss = closure()
        for p in self.param_groups[0]["params"]:
            state = self.state[p]
            if not state:
                state.update(momentum=torch.zeros(p.shape), like=torch.zeros_like(p), rows=torch.zeros(len(p)))
            state["momentum"].mul_(0.9).add_(p.grad)
            state["like"] = state["like"] * 0.5 + p.grad.sign()
            state["rows"] += p.grad.reshape(len(p), -1).square().mean(1)
            p.data = p.data - 0.02 * (p.norm() + 1) / state["momentum"].norm() * state["momentum"]
        return loss


def groups_and_a_schedule(parameters):
    parameters = list(parameters)
    groups = [{"params": [p for p in parameters if p.ndim == n], "weight_decay": 0.1 * n} for n in (1, 2)]
    optimizer = optim.SGD(groups, 0.1, momentum=0.9, nesterov=True)
    schedule = optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


OPTIMIZERS = {kind.__name__: kind for kind in (*updates.ELEMENTWISE, optim.Adafactor, Lars)} | {
    "foreach AdamW": partial(optim.AdamW, foreach=True, amsgrad=True),
    "Adam with options": partial(optim.Adam, amsgrad=True, maximize=True, weight_decay=0.1),
    "fused AdamW": partial(optim.AdamW, fused=True),
    "foreach SGD": partial(optim.SGD, lr=0.05, momentum=0.9, weight_decay=0.1, foreach=True),
    "fused SGD": partial(optim.SGD, lr=0.05, momentum=0.9, fused=True),
    "fused Adagrad": partial(optim.Adagrad, fused=True),
    "foreach Adafactor": partial(optim.Adafactor, foreach=True),
    "groups": groups_and_a_schedule,
}


@pytest.mark.parametrize("mesh", [(3, 1, False), (2, 2, True)], ids=["1x3", "2x2 divided"])
def test_any_optimizer(mesh):
    def scenario(name, lab):
        return lab.fit(Task(mlp(), optimizer=OPTIMIZERS[name]), gradient_clip_val=None if "fused" in name else 0.5)

    each_matches_one_device({name: partial(scenario, name) for name in OPTIMIZERS}, *mesh[:2], shard_optimizer=mesh[2])


def test_muon_and_lbfgs():
    def scenario(lab):
        muon = lab.fit(Task(mlp(), optimizer=lambda ps: optim.Muon([p for p in ps if p.ndim == 2], 0.05)))
        return muon, lab.fit(Task(mlp(), optimizer=lambda ps: optim.LBFGS(ps, 0.1, max_iter=3)))["weights"]

    matches_one_device(scenario)


def test_updating_in_pieces_changes_no_bit(monkeypatch):
    monkeypatch.setattr(updates, "PIECE", 64)

    def scenario(kind, lab):
        return lab.fit(Task(mlp(), optimizer=partial(kind, foreach=False)), options={"min_shard_size": 10**9})

    each_matches_one_device({kind.__name__: partial(scenario, kind) for kind in updates.ELEMENTWISE}, tolerance=0)


def test_replicas_divide_the_optimizers_state():
    def scenario(lab):
        held = []

        def look(trainer, module):
            states = trainer.optimizers[0].state.values()
            held.append(sum(local_tensor(state["exp_avg"]).numel() for state in states))

        net = nn.Sequential(nn.Linear(10, 20), nn.Linear(20, 20), nn.Linear(20, 20), nn.Linear(20, 5))
        lab.fit(Task(net, optimizer=optim.AdamW), callbacks=[LambdaCallback(on_train_end=look)])
        return held[0] / sum(p.numel() for p in net.parameters())

    assert all(0.2 < share < 0.3 for share in Lab(2, 2, shard_optimizer=True).run(scenario))


class ClipsByHand(Task):
    def on_before_optimizer_step(self, optimizer):
        self.log_dict(L.pytorch.utilities.grad_norm(self, 2), on_step=False, on_epoch=True, batch_size=1)
        nn.utils.clip_grad_norm_(self.parameters(), 0.05)
        nn.utils.clip_grad_norm_(self.parameters(), 0.01, norm_type="inf", error_if_nonfinite=True)
        nn.utils.clip_grad_value_(self.parameters(), 0.005)


class Alternates(Task):
    def __init__(self, net):
        super().__init__(net)
        self.automatic_optimization = False

    def training_step(self, batch):
        for number, optimizer in enumerate(self.optimizers()):
            with self.toggled_optimizer(optimizer):
                optimizer.zero_grad(set_to_none=bool(number))
                self.manual_backward(regression(self.net, batch))
                regression(self.net, batch).backward()
                self.clip_gradients(optimizer, 0.3, "norm")
                optimizer.step()

    def configure_optimizers(self):
        return [optim.SGD(part.parameters(), 0.05, momentum=0.9) for part in (self.net[:2], self.net[2:])]


def unfreezing(lab):
    net = mlp().requires_grad_(False)
    net[3].requires_grad_()
    release = LambdaCallback(on_train_epoch_end=lambda trainer, module: module.requires_grad_(True))
    return lab.fit(Task(net), max_epochs=2, callbacks=[release])


def edited_weights(lab):
    def constrain(trainer, module, *_):
        module.net[1].weight.data.renorm_(2, 1, 0.4)
        module.net[3].weight.data[:, 10:13] = 0
        with torch.no_grad():
            nn.init.orthogonal_(module.net[3].weight[:2], generator=torch.Generator().manual_seed(0))
            flat = nn.utils.parameters_to_vector(module.parameters())
            nn.utils.vector_to_parameters(flat * 0.99, module.parameters())

    return lab.fit(Task(mlp()), callbacks=[LambdaCallback(on_train_batch_end=constrain)])


class Flat(optim.Optimizer):
    """Keeps all weights and gradients in one tensor each, and updates those."""

    def __init__(self, parameters):
        super().__init__(parameters := list(parameters), {})
        self.weights = torch.cat([p.detach().flatten() for p in parameters]) + torch.zeros(1)
        self.grads = torch.zeros(self.weights.shape)
        for p, *views in zip(
            parameters, *(t.split([p.numel() for p in parameters]) for t in (self.weights, self.grads))
        ):
            p.data, p.grad = (view.view(p.shape) for view in views)

    def zero_grad(self):
        self.grads.zero_()

    def step(self, closure):
        closure()
        self.weights.sub_(self.grads, alpha=0.05)


def kept_views(lab):
    views = []
    keep = LambdaCallback(
        on_train_start=lambda _, module: views.extend(p.data for p in module.parameters()),
        on_train_batch_end=lambda *_: [view.mul_(0.9) for view in views],
    )
    return lab.fit(Task(pair(lambda self, x: self.down(self.up(x).tanh()))), callbacks=[keep])


def penalty(net, batch):
    gram = net[1].weight @ net[1].weight.T
    return regression(net, batch) + 0.1 * sum(p.norm() + p.abs().sum() for p in net.parameters()) + gram.square().mean()


def teacher(lab):
    teachers = []

    def follow(trainer, module, *_):
        for mine, theirs in zip(teachers[0].parameters(), module.net.parameters()):
            mine.data.lerp_(theirs.data, 0.1)

    def loss(net, batch):
        return regression(net, batch) + (net(batch[0]) - teachers[0](batch[0]).detach()).square().mean()

    start = LambdaCallback(on_train_start=lambda _, m: teachers.append(copy.deepcopy(m.net)), on_train_batch_end=follow)
    return lab.fit(Task(mlp(), loss), callbacks=[start]), teachers[0].state_dict()


SCENARIOS = {
    "clipping by hand": lambda lab: lab.fit(ClipsByHand(mlp())),
    "clipping by value": lambda lab: lab.fit(Task(mlp()), gradient_clip_val=0.01, gradient_clip_algorithm="value"),
    "accumulation": lambda lab: lab.fit(Task(mlp()), vectors(steps=7), accumulate_grad_batches=3),
    "manual": lambda lab: lab.fit(Alternates(mlp())),
    "unfreezing": unfreezing,
    "edited weights": edited_weights,
    "flat buffers": lambda lab: lab.fit(Task(mlp(), optimizer=Flat)),
    "kept views": kept_views,
    "penalty": lambda lab: lab.fit(Task(mlp(), penalty)),
    "teacher": teacher,
}


@pytest.mark.parametrize("options", [{}, {"layerwise": True}, {"shard_optimizer": True}], ids=str)
def test_gradients(options):
    each_matches_one_device(SCENARIOS, 2, 2, **options)


def test_a_step_may_be_skipped():
    class Skips(Task):
        def training_step(self, batch, index):
            return None if index % 2 == 0 else super().training_step(batch)

    matches_one_device(lambda lab: lab.fit(Skips(mlp())))


@pytest.mark.parametrize(
    ("precision", "tolerance"),
    [("32-true", 1e-5), ("bf16-mixed", 5e-2), ("16-mixed", 5e-2), ("bf16-true", 5e-2), ("16-true", 1e-2)],
)
def test_every_precision(precision, tolerance):
    torch.set_default_dtype(torch.float32)
    matches_one_device(lambda lab: lab.fit(Task(mlp()), precision=precision), 2, 2, tolerance)


@pytest.mark.parametrize("fused", [False, True])
def test_all_ranks_skip_the_step_in_which_one_slice_overflows(fused):
    torch.set_default_dtype(torch.float32)

    def scenario(lab):
        def spoil(trainer, module):
            if trainer.global_step == 1:
                module.net[1].weight.grad[-1, -1] = torch.inf

        plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64))
        module = Task(mlp(), optimizer=partial(optim.AdamW, fused=fused))
        result = lab.fit(module, precision=None, plugins=[plugin], callbacks=[LambdaCallback(on_after_backward=spoil)])
        return plugin.scaler.get_scale(), [int(state["step"]) for state in result["optimizer"][0].values()]

    want = alone(lambda: scenario(Lab()))
    assert want == (32, [3] * 6)
    assert_same(Lab(2, 2, shard_optimizer=True).run(scenario), [want] * 4)


def eight_bit_adam(lab):
    import bitsandbytes

    make = partial(bitsandbytes.optim.AdamW8bit, lr=0.01, min_8bit_size=64)
    return lab.fit(Task(mlp(), optimizer=make), precision="32-true")["weights"]


def schedule_free(lab):
    import schedulefree

    def make(parameters):
        optimizer = schedulefree.ScheduleFreeWrapper(sgd(parameters), weight_decay_at_y=0.1)
        optimizer.train()
        return optimizer

    class Steps(Task):
        """The wrapper is no Optimizer, so Lightning cannot drive it."""

        def training_step(self, batch):
            self.wrapper.zero_grad()
            self.manual_backward(regression(self.net, batch))
            self.wrapper.step()

        def configure_optimizers(self):
            self.wrapper = make(self.parameters())
            return self.wrapper.base

    module = Steps(mlp())
    module.automatic_optimization = False
    return lab.fit(module)


@pytest.mark.parametrize("mesh", [(3, 1, False), (2, 2, True)], ids=["1x3", "2x2 divided"])
def test_schedulefree(mesh):
    pytest.importorskip("schedulefree")
    matches_one_device(schedule_free, *mesh[:2], shard_optimizer=mesh[2])


def test_bitsandbytes():
    pytest.importorskip("bitsandbytes")
    torch.set_default_dtype(torch.float32)  # it has no kernel for float64
    matches_one_device(eight_bit_adam, tolerance=1e-5)
