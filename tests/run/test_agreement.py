"""Ranks agree by name and by content: whatever their order, their random numbers, or what joins the module later."""

import random
import tracemalloc

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lab import Lab, Net, Task, assert_same, matches_one_device, mlp, pair, regression, tokens, vectors
from lightning.pytorch.callbacks import LambdaCallback
from ranks import alone, errors, on_mesh, rank
from torch import nn, optim

from lightning_mp.run.batch import BatchBroadcast, fingerprint


def squares():
    return nn.Sequential(*(m for _ in range(3) for m in (nn.Linear(10, 10), nn.Tanh())), nn.Linear(10, 5))


def shuffled(items):
    """As from a set, whose order follows the process."""
    return random.Random(rank()).sample(items := list(items), len(items))


def one_group_each(parameters):
    numbered = shuffled(enumerate(parameters))
    optimizer = optim.AdamW([{"params": [p], "lr": 0.01 * (n + 1)} for n, p in numbered])
    schedule = optim.lr_scheduler.LambdaLR(optimizer, [lambda step, n=n: 1 / (1 + n * step) for n, _ in numbered])
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def added_later(lab):
    def add(trainer, module):
        if trainer.current_epoch == 0:
            trainer.optimizers[0].add_param_group({"params": shuffled(module.net[:5].parameters())})

    module = Task(squares(), optimizer=lambda ps: optim.AdamW(list(ps)[-2:], 0.01))
    return lab.fit(module, callbacks=[LambdaCallback(on_train_epoch_end=add)], max_epochs=2)


def clipped_in_any_order(lab):
    clip = LambdaCallback(
        on_before_optimizer_step=lambda _, m, __: nn.utils.clip_grad_norm_(shuffled(m.parameters()), 0.1)
    )
    return lab.fit(Task(squares()), callbacks=[clip])


def resumed(lab):
    make = lambda ps: optim.AdamW(shuffled(ps), 0.01)  # noqa: E731
    lab.fit(Task(squares(), optimizer=make))
    return lab.fit(Task(squares(), optimizer=make), ckpt_path=lab.folder / "end.ckpt", max_epochs=2)


def with_state(use):
    def scenario(lab):
        found = []
        look = LambdaCallback(on_train_batch_end=lambda t, module, *_: found.append(use(t.optimizers[0], module)))
        return lab.fit(Task(mlp(), optimizer=optim.AdamW), callbacks=[look]), found

    return scenario


def read_and_edit(optimizer, module):
    for state in optimizer.state.values():
        state["exp_avg"].mul_(0.5)
        state["exp_avg_sq"] = state["exp_avg_sq"].cpu() + 1e-3
        state["step"] += 1
    if module.global_step == 2:
        del optimizer.state[module.net[1].weight]
    return [(optimizer.state[p]["exp_avg"] * p).norm().item() for p in module.parameters() if p in optimizer.state]


def keep_and_edit(optimizer, module):
    kept = vars(module).setdefault("kept", []) if module.global_step > 1 else []
    kept += [] if kept else [optimizer.state[p] for p in module.parameters()]
    for state in kept:
        state["exp_avg_sq"] = state["exp_avg_sq"] * 0.5
    return [state["exp_avg"].mul_(0.5).sum().item() + state["step"].item() for state in kept]


class Normalised(optim.Optimizer):
    """It runs a collective for each parameter."""

    def __init__(self, parameters):
        super().__init__(shuffled(parameters), {})

    def step(self, closure):
        closure()
        for p in self.param_groups[0]["params"]:
            p.data.sub_(0.05 * p.grad / p.grad.norm())


class Lookahead(optim.SGD):
    """It keeps a list that lines up with its parameters."""

    def __init__(self, parameters):
        super().__init__(shuffled(parameters), 0.05)
        self.slow = [p.detach().clone() for p in self.param_groups[0]["params"]]

    def step(self, closure):
        super().step(closure)
        for p, slow in zip(self.param_groups[0]["params"], self.slow):
            p.data.copy_(slow.lerp_(p.data, 0.5))


def groups_by_position(lab):
    numbers = shuffled(range(8))

    def set_rates(trainer, module, optimizer):
        for number, group in zip(numbers, optimizer.param_groups):
            group["lr"] = 0.01 * number

    make = lambda ps: optim.SGD([{"params": [p]} for p in map(list(ps).__getitem__, numbers)], momentum=0.9)  # noqa: E731
    return lab.fit(Task(squares(), optimizer=make), callbacks=[LambdaCallback(on_before_optimizer_step=set_rates)])


def layers_from_a_set(lab):
    layers = dict(shuffled((name, nn.Linear(10, 10)) for name in "abc"))
    forward = lambda s, x: s.layers["c"](s.layers["b"](s.layers["a"](x).tanh()))[:, :5]  # noqa: E731
    return lab.fit(Task(Net(forward, layers=nn.ModuleDict(layers))))


def test_optimizers_in_any_order_and_their_divided_state():
    def scenario(lab):
        return {
            "groups": lab.fit(Task(squares(), optimizer=one_group_each)),
            "own classes": [lab.fit(Task(squares(), optimizer=kind)) for kind in (Normalised, Lookahead)],
            "by position": groups_by_position(lab),
            "layers": layers_from_a_set(lab),
            "added": added_later(lab),
            "clipped": clipped_in_any_order(lab),
            "decayed": in_a_hook(lambda _, m, *__: [p.data.mul_(0.9) for p in shuffled(m.parameters())])(lab),
            "resumed": resumed(lab),
            "edited": with_state(read_and_edit)(lab),
            "kept": with_state(keep_and_edit)(lab),
            "reloaded": with_state(lambda optimizer, _: optimizer.load_state_dict(optimizer.state_dict()))(lab),
        }

    matches_one_device(scenario, 2, 2, shard_optimizer=True)


def draw_alone(trainer, *_):
    if trainer.is_global_zero:
        torch.rand(3), random.random(), np.random.rand()


def perturb(trainer, module, *_):
    for p in module.parameters():
        p.data.add_(torch.randn_like(p), alpha=0.05).mul_(1 - random.random() * np.random.rand() / 10)


def perturb_by_shape(trainer, module, *_):
    for p in module.parameters():
        p.data.add_(torch.randn(p.shape), alpha=0.05)


def evaluate(trainer, module, *_):
    """A loader draws a seed, which no weight gets to see."""
    return [module.net(x) for x, _ in torch.utils.data.DataLoader(vectors(), batch_size=None)]


class Langevin(optim.SGD):
    def step(self, closure):
        super().step(closure)
        for p in self.param_groups[0]["params"]:
            p.data.add_(torch.randn(p.shape), alpha=0.01)


def test_random_numbers_in_hooks_and_optimizers_are_rank_zeros():
    def scenario(lab):
        random.seed(0), np.random.seed(0)
        alone_first = [LambdaCallback(on_train_batch_end=draw_alone)] if rank() == 0 else []
        own = [type("OnRankZero", (LambdaCallback,), {})(on_train_batch_end=draw_alone) for _ in alone_first]
        drawing = Task(mlp(), lambda net, batch: (regression(net, batch), draw_alone(lab.last))[0], Langevin)
        hooks = [
            [LambdaCallback(on_train_batch_end=draw_alone), LambdaCallback(on_train_batch_end=perturb_by_shape)],
            [LambdaCallback(on_train_batch_end=lambda *args: (draw_alone(*args), evaluate(*args)))],
            [*own, LambdaCallback(on_train_batch_end=perturb_by_shape)],
            [LambdaCallback(on_after_backward=lambda *args: (draw_alone(*args), perturb(*args)))],
        ]
        return [lab.fit(Task(mlp()), callbacks=each) for each in hooks], lab.fit(drawing)

    matches_one_device(scenario, 3)


@pytest.mark.parametrize("mesh", [(2, 2, {}), (2, 1, {"layerwise": True})], ids=str)
def test_parameters_that_are_added_later_are_rank_zeros(mesh):
    def grow(trainer, module):
        if trainer.current_epoch == 0:
            values = torch.randn(5, 5, generator=torch.Generator().manual_seed(rank()))
            module.net.append(nn.Linear(5, 5, bias=False))
            module.net[-1].weight = nn.Parameter(values)
            trainer.optimizers[0].add_param_group({"params": module.net[-1].parameters()})

    def scenario(lab):
        return lab.fit(Task(mlp()), callbacks=[LambdaCallback(on_train_epoch_end=grow)], max_epochs=2)

    matches_one_device(scenario, *mesh[:2], **mesh[2])


def in_a_hook(function):
    return lambda lab: lab.fit(Task(squares()), callbacks=[LambdaCallback(on_train_batch_end=function)])


def by_rank(items):
    return list(items)[:: -1 if rank() else 1]


def zero(lab):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    lab.fit(Task(mlp(), optimizer=lambda ps: ZeroRedundancyOptimizer(list(ps), optim.SGD, lr=0.1)))


def lookups(lab):
    net = Net(lambda s, x: s.table(x.roll(rank(), 1)), table=nn.Embedding(53, 4))
    lab.fit(Task(net, lambda net, batch: net(batch[0]).square().mean()), tokens())


def masked(s, x):
    return s.down(s.up(x).masked_fill(torch.arange(23) == rank(), 0))


def late_draw(lab):
    def forward(s, x):
        if lab.last.global_step == 2:
            draw_alone(lab.last)
        return s.down(F.dropout(s.up(x), 0.5))

    lab.fit(Task(pair(forward)))


DISAGREEMENTS = {
    "other parameters": (lambda lab: lab.fit(Task(mlp(), optimizer=lambda ps: optim.SGD(list(ps)[rank() :]))), "net.0"),
    "ZeRO": (zero, "shard_optimizer=True"),
    "an edit": (
        in_a_hook(lambda t, m, *_: t.is_global_zero and m.net[0].weight.data.zero_()),
        "This rank edited net.0",
    ),
    "edits and reads in turn": (
        in_a_hook(lambda t, m, *_: [layer.weight.data.mul_(2).sum() for layer in by_rank(m.net[:5:4])]),
        "in the same order",
    ),
    "noise": (in_a_hook(lambda *args: (draw_alone(*args), perturb_by_shape(*args))), "with other values"),
    "a random number": (
        in_a_hook(lambda t, m, *_: (draw_alone(t), m.net[0].weight.data.mul_(torch.rand(()).item()))),
        "This rank edited net.0",
    ),
    "dropout": (late_draw, "In the last step"),
    "raw memory": (
        in_a_hook(lambda t, m, *_: m.net[0].weight.detach().numpy().__imul__(1 + rank())),
        "into the memory of net.0",
    ),
    "samples": (lambda lab: lab.fit(Task(pair(lambda s, x: s.down(s.up(x.roll(rank(), 0)))))), "different inputs"),
    "signs": (lambda lab: lab.fit(Task(pair(lambda s, x: s.down(s.up(x * (-1) ** rank()))))), "different inputs"),
    "a mask": (lambda lab: lab.fit(Task(pair(masked))), "different inputs"),
    "lookups": (lookups, "net.table different inputs"),
    "targets": (lambda lab: lab.fit(Task(mlp(), lambda n, b: F.mse_loss(n(b[0]), b[1] + rank()))), "the loss"),
}


def test_ranks_that_disagree_are_told_where():
    def work():
        found = {}
        for name, (scenario, _) in DISAGREEMENTS.items():
            with pytest.raises((RuntimeError, ValueError)) as caught:
                scenario(Lab(2))
            found[name] = str(caught.value)
        return found

    for found in Lab(2).run(lambda _: work()):
        for name, (_, said) in DISAGREEMENTS.items():
            assert said in found[name], name


def test_under_layerwise_autograd_grad_gives_each_rank_its_own_gradient():
    def gradients(net, batch):
        return [g.clone() for g in torch.autograd.grad(regression(net, batch), list(net.parameters()))]

    def scenario(lab):
        found = []
        look = LambdaCallback(
            on_train_batch_start=lambda _, module, batch, __: found.append(gradients(module.net, batch))
        )
        lab.fit(Task(mlp()), callbacks=[look])
        return found[0]

    halves = list(zip(*(t.chunk(2) for t in vectors()[0])))
    want = [alone(lambda half=half: gradients(mlp(), half)) for half in halves]
    assert_same(Lab(2, layerwise=True).run(scenario), want)


def test_large_arrays_are_handed_over_without_copies():
    def work(mesh):
        stream = np.random.default_rng(rank())
        large = stream.random((1000, 1000))
        odd = [
            np.asfortranarray(large[:40]),
            large[:90:3, ::2],
            large[0].astype("datetime64[s]"),
            stream.bytes(2 << 20),
        ]
        batch = {"large": large, "again": large, "odd": odd}
        tracemalloc.start()
        fingerprint(large), BatchBroadcast(mesh.model, torch.device("cpu")).batch(large)
        peak = tracemalloc.get_traced_memory()[1]
        got = BatchBroadcast(mesh.model, torch.device("cpu")).batch(batch)
        assert got["again"] is got["large"] and got["odd"][0].flags.f_contiguous
        return peak / large.nbytes, [got["large"], *got["odd"]]

    (first, want), (second, got) = on_mesh(2, work)
    assert first < 0.1 and second < 1.1 and all(map(np.array_equal, got, want))


def test_replicas_may_have_sanity_checks_of_unequal_length():
    def scenario(lab):
        module, evaluation = Task(mlp()), lab.loader(vectors(steps=1 + 2 * lab.replica))
        module.validation_step = lambda batch: module.net(batch[0])
        lab.trainer(num_sanity_val_steps=2).fit(module, lab.loader(), evaluation)
        return module.state_dict()

    matches_one_device(scenario, 2, 2)


@pytest.mark.parametrize("sharded", [False, True], ids=["file", "folder"])
def test_a_checkpoint_does_not_join_slices_of_different_weights(sharded):
    def extend(trainer, module, checkpoint):
        checkpoint["extra"] = [layer.weight.detach() for layer in by_rank(module.net[:5:4])]

    hooks = LambdaCallback(on_save_checkpoint=extend, on_train_end=lambda trainer, _: trainer.save_checkpoint("saved"))
    found = errors(2, lambda: Lab(2, sharded_checkpoint=sharded).fit(Task(squares()), callbacks=[hooks]))
    assert all(("extra.0" if sharded else "saving net.4") in error for error in found), found
