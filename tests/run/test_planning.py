"""The plan is there before the first step, and the user sees nothing of how it was made."""

import os
import random
import warnings
from collections import UserDict
from dataclasses import replace
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
import torch.distributed as dist
import torchmetrics
from blocks import SEQUENCES, Block
from families import build
from lab import Lab, Net, Task, assert_same, matches_one_device, regression, tokens
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import CSVLogger
from ranks import rank
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from lightning_mp import local_tensor
from lightning_mp.plan import plan_file
from lightning_mp.run import planning


def cuts_in_each_step(lab, module, data, call="fit", **flags):
    """For each step, the slices that it ran on."""
    seen = []

    def look(*_):
        seen.append(
            [getattr(p, "sharding", (None,))[1:] + (getattr(p, "gathers_output", 0),) for p in module.parameters()]
        )

    hooks = {"on_before_optimizer_step": look} if call == "fit" else {f"on_{call}_batch_end": look}
    getattr(lab.trainer(callbacks=[LambdaCallback(**hooks)], **flags), call)(module, lab.loader(data))
    return seen


class Manual(Task):
    def training_step(self, batch):
        self.manual_backward(self.loss(self.net, batch))
        self.optimizers().step()
        self.optimizers().zero_grad()


def manual():
    module = Manual(Block())
    module.automatic_optimization = False
    return module


def reading_values(net, batch):
    x = batch[0].to(net.qkv.weight.device)
    y = net(x / x.abs().max().item())
    if y.isnan().any() or y[0, 0].tolist() == []:
        raise ValueError("diverged")
    return (y - batch[1])[batch[1] > 0].square().mean()


def with_own_collective(net, batch):
    loss = regression(net, batch)
    dist.all_reduce(torch.ones(1))
    return loss


MODULES = {
    "llama": lambda: (build("llama", 2), tokens()),
    "gpt2": lambda: (build("gpt2", 1), tokens()),
    "manual": lambda: (manual(), SEQUENCES),
    "reading values": lambda: (Task(Block(), reading_values), SEQUENCES),
    "own collective": lambda: (Task(Block(), with_own_collective), SEQUENCES),
    "recomputed": lambda: (
        Task(Net(lambda n, x: checkpoint(n.block, x, use_reentrant=False), block=Block())),
        SEQUENCES,
    ),
}


@pytest.mark.parametrize("name", MODULES)
def test_the_first_step_runs_on_the_final_plan(name):
    for first, *later in Lab(2).run(lambda lab: cuts_in_each_step(lab, *MODULES[name]())):
        assert len(later) == 3 and all(each == first for each in later)


@pytest.mark.parametrize(
    ("call", "flags"),
    [("test", {}), ("predict", {}), ("fit", {"precision": "bf16-mixed"})],
    ids=["test", "predict", "bf16"],
)
def test_so_it_does_in_other_calls_and_precisions(call, flags):
    def scenario(lab):
        module = Task(Block()).float()
        data = [tuple(t.float() for t in batch) for batch in SEQUENCES]
        torch.set_default_dtype(torch.float32)
        return cuts_in_each_step(lab, module, data, call, **{"precision": "32-true", **flags})

    for first, *later in Lab(2).run(scenario):
        assert len(later) == 3 and all(each == first for each in later)


def test_the_dry_run_leaves_no_trace(capfd):
    calls = []

    class Busy(Task):
        def __init__(self):
            super().__init__(nn.Sequential(nn.BatchNorm1d(6), nn.Dropout(0.2), Block()))
            self.mean, self.stream, self.count = torchmetrics.MeanMetric(), iter(range(99)), 0
            self.net[2].qkv.register_forward_hook(lambda *_: calls.append("hook"))

        def training_step(self, batch):
            self.count += 1
            calls.append((next(self.stream), random.random(), float(np.random.rand())))
            self.logger.log_metrics({"by hand": 1.0}, self.count)
            print("a step")
            loss = super().training_step([batch[0].mul_(1.5), batch[1]])
            self.mean(loss.detach())
            self.log("loss", loss, on_epoch=True, sync_dist=True, batch_size=12)
            with open(f"steps {len(self.trainer.device_ids)} {rank()}", "a") as file:
                file.write("x")
            return loss

    def scenario(lab):
        L.seed_everything(1, verbose=False)
        module, logger = Busy(), CSVLogger(lab.folder, version=0)
        data = [tuple(tensor.clone() for tensor in batch) for batch in SEQUENCES]
        result = lab.fit(module, data, logger=logger)
        logged = Path(logger.log_dir, "metrics.csv").read_text().count("\n")
        written = Path(f"steps {lab.world} {rank()}").read_text()
        return result, calls, module.count, module.mean.compute(), logged, written, torch.rand(1)

    matches_one_device(scenario)
    assert capfd.readouterr().out.count("a step") == 3 * len(SEQUENCES)


class Noisy(UserDict):
    def __getitem__(self, key):
        return self.data[key] + torch.randn(self.data[key].shape)


def test_a_batch_that_computes_when_it_is_read_is_read_only_by_the_real_step():
    def scenario(lab):
        batches = DataLoader([Noisy(enumerate(batch)) for batch in SEQUENCES], batch_size=None, collate_fn=lambda b: b)
        module = Task(Block())
        module.transfer_batch_to_device = lambda batch, *_: batch
        lab.trainer().fit(module, batches)
        return module.state_dict()

    matches_one_device(scenario)


def needing_values(net, batch):
    assert not net.qkv.weight.is_meta
    return regression(net, batch)


def test_a_model_that_needs_its_values_is_planned_from_its_first_step():
    first, second, *_ = Lab(2).run(lambda lab: cuts_in_each_step(lab, Task(Block(), needing_values), SEQUENCES))[0]
    assert first != second
    matches_one_device(lambda lab: lab.fit(Task(Block(), needing_values), SEQUENCES, accumulate_grad_batches=2))


@pytest.mark.parametrize(
    "keep", [lambda p: p.grad, lambda p: p.grad[1:], lambda p: p.detach()], ids=["grad", "view", "data"]
)
def test_what_is_kept_from_the_first_step_stays_true_when_the_plan_changes(keep):
    class Keeping(Task):
        kept, seen = None, []

        def optimizer_zero_grad(self, epoch, index, optimizer):
            optimizer.zero_grad(set_to_none=False)

        def on_after_backward(self):
            self.kept = self.kept or [keep(parameter) for parameter in self.parameters()]
            self.seen.append([each.norm() for each in self.kept])

    def scenario(lab):
        with warnings.catch_warnings(action="ignore"):
            return lab.fit(Keeping(Block(), needing_values), SEQUENCES), Keeping.seen

    matches_one_device(scenario)


@pytest.mark.parametrize("given", ["file", "object"])
def test_a_plan_that_is_given_back_is_followed_from_the_start(given):
    def scenario(lab):
        first = Task(Block())
        lab.fit(first, SEQUENCES)
        plan = lab.last.strategy.plan if lab.mp else None
        if lab.mp and given == "file":
            plan.save(plan := f"plan{rank()}.json")
        planning.trace_ahead = planning.make_plan = None
        seen = []
        look = LambdaCallback(on_fit_start=lambda _, m: seen.append(len(local_tensor(m.net.qkv.weight))))
        result = lab.fit(Task(Block(), needing_values), SEQUENCES, options={"plan": plan}, callbacks=[look])
        assert not lab.mp or seen == [24 - 12 * (rank() % 2)]  # two heads and one
        return result

    matches_one_device(scenario, 2, 2)


def test_a_module_that_stays_sharded_starts_its_next_run_on_the_same_plan():
    def scenario(lab):
        module, plans = Task(Block()), []
        look = LambdaCallback(on_fit_start=lambda trainer, _: plans.append(str(trainer.strategy.plan)))
        for _ in range(2):
            lab.trainer({"keep_sharded": True}, callbacks=[look]).fit(module, lab.loader(SEQUENCES[:1]))
        return *plans, str(replace(lab.last.strategy.plan, peak=None))  # A peak is known only after a step.

    guessed, second, final = Lab(2).run(scenario)[0]
    assert guessed != second == final


def test_a_plan_for_other_ranks_gives_its_styles():
    def save(lab):
        lab.fit(Task(Block()), SEQUENCES, options={"plan": {"net.down": "replicate"}})
        return rank() or lab.last.strategy.plan.save("plan.json") or dict(lab.last.strategy.plan)

    def use(lab):
        result = lab.fit(Task(Block()), SEQUENCES, options={"plan": "plan.json"})
        if lab.mp:
            assert_same(dict(lab.last.strategy.plan), styles)
        return result

    styles = Lab(2).run(save)[0]
    matches_one_device(use, 3)


def test_a_dry_run_that_stops_says_why_once_and_can_be_left_out():
    def scenario(lab):
        def fit(**options):
            torch.manual_seed(0)
            with warnings.catch_warnings(record=True, action="always") as caught:
                result = lab.fit(Task(Block(), needing_values), SEQUENCES[:2], options=options, num_sanity_val_steps=1)
            return result, [str(each.message) for each in caught if "dry run" in str(each.message)]

        first, told = fit(sequence_parallel=True)
        if not lab.mp:
            return [first] * 4
        line = f"{__file__}:{needing_values.__code__.co_firstlineno + 1}"
        assert [f"AssertionError at {line}" in each for each in told] == [True] * (rank() == 0), told
        plan, path, older = lab.last.strategy.plan, Path(f"plan{rank()}.json"), Path(f"older{rank()}.json")
        plan.save(path)
        assert plan.by_tokens and plan_file.read(path).by_tokens == plan.by_tokens
        replace(plan, by_tokens=None).save(older)
        os.fork = None
        later = [fit(dry_run=False), *(fit(plan=each, sequence_parallel=True) for each in (path, older))]
        assert not any(told for _, told in later) and lab.last.strategy.plan.by_tokens == plan.by_tokens
        return [first, *(result for result, _ in later)]

    matches_one_device(scenario)
