"""Ranks that mix slices of different computations get an error, whenever that first happens. Others get none."""

import dataclasses
import os
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from lab import Lab, Net, Task, matches_one_device, pair, regression, vectors
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from ranks import rank
from torch import nn

from lightning_mp.comm.health import RankError
from lightning_mp.tensor.sketch import differ, distance, on_host, sketch

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def scaling_its_gradient(y, factor):
    y.register_hook(lambda grad: grad * factor)
    return y


def zeroing(h, column):
    h = h.clone()
    h[:, column].zero_()
    return h


def scaled_bias(layer, factor):
    return torch._foreach_mul([layer.bias.detach()], factor)[0]


# Each forward pass takes `n`, which is the rank in one late step and otherwise 0. And what the error says.
DIFFERENCES = {
    "an input": (lambda s, x, n: s.down(s.up(x * (1 + 1e-7 * n))), "gave net.up different inputs"),
    "the order of the samples": (lambda s, x, n: s.down(s.up(x.roll(n, 0))), "gave net.up different inputs"),
    "a second view": (lambda s, x, n: s.down(s.up(x) + s.up(x.flip(1) if n else x)), "gave net.up different inputs"),
    "a mask": (lambda s, x, n: s.down(s.up(x).masked_fill(torch.arange(23).to(x) == n, 0)), "different inputs"),
    "a float": (lambda s, x, n: s.down(s.up(x) * (1 + 1e-3 * n)), "different numbers"),
    "an index": (lambda s, x, n: s.down(s.up(x)[n : n + 1].expand(12, 23)), "different calls"),
    "a branch": (lambda s, x, n: s.down((F.relu if n else F.gelu)(s.up(x))), "different calls"),
    "an edit through a view": (lambda s, x, n: s.down(zeroing(s.up(x), n)), "different calls"),
    "a scalar for a list": (lambda s, x, n: s.down(s.up(x) * scaled_bias(s.up, 1.0 + n)), "different numbers"),
    "an integer for a list": (lambda s, x, n: s.down(s.up(x) * scaled_bias(s.up, [1 + n])), "different calls"),
    "only the loss": (lambda s, x, n: s.down(s.up(x)) + 1e-6 * n, "different values of the loss"),
}


def fit_with(lab, forward, late=(2,), compiled=False, dtype=torch.float64, **flags):
    """`forward` gets the rank in the `late` steps."""

    def loss(net, batch):
        net.n = rank() * (lab.last.global_step in late)
        return regression(net, batch)

    net = pair(lambda s, x: forward(s, x, s.n)).to(dtype)
    if compiled:
        torch.compiler.reset()
        net.compile(backend="aot_eager")
    data = [tuple(each.to(dtype) for each in batch) for batch in vectors(steps=max(late) + 1)]
    lab.trainer(**{"limit_val_batches": 0, **flags}).fit(Task(net, loss), lab.loader(data))


def error_of(function, *args, **kwargs):
    with pytest.raises(RankError) as caught:
        function(*args, **kwargs)
    return str(caught.value)


def all_say(by_rank, expected):
    for found in by_rank:
        assert found.keys() == expected.keys()
        for name, words in expected.items():
            assert words in found[name], f"{name}: {found[name]}"


@pytest.mark.parametrize("device", DEVICES)
def test_a_difference_in_the_last_step_alone_is_found(device):
    def scenario(lab):
        return {name: error_of(fit_with, lab, forward) for name, (forward, _) in DIFFERENCES.items()}

    all_say(Lab(2).run(scenario), {name: words for name, (_, words) in DIFFERENCES.items()})


def test_a_difference_in_the_backward_pass_alone_is_found_in_step_four():
    forward = lambda s, x, n: scaling_its_gradient(s.down(s.up(x)), 1 + n)  # noqa: E731
    assert all("different gradients" in each for each in Lab(2).run(lambda lab: error_of(fit_with, lab, forward, [3])))


def test_a_difference_in_a_later_gradient_is_found_in_an_epochs_first_step_and_before_a_checkpoint():
    def late_in(lab, step, **flags):
        def forward(s, x):
            factor = 1 + rank() * (lab.last.global_step == step)
            return s.last(scaling_its_gradient(s.down(s.up(x)), factor) * s.gain)

        last = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 5))
        task = Task(pair(forward, last=last, gain=nn.Parameter(torch.ones(5))))
        task.net.gain.register_hook(lambda grad: grad * (1 + rank() * (lab.last.global_step == step == 4)))
        return error_of(lab.trainer(max_epochs=2, limit_val_batches=0, **flags).fit, task, lab.loader(vectors(steps=6)))

    def scenario(lab):
        saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=1, save_top_k=-1)
        saving = late_in(lab, 4, callbacks=[saver], enable_checkpointing=True)
        return {"epoch": late_in(lab, 6), "checkpoint": f"{saving} {max(os.listdir('saved'))}"}

    found = Lab(2).run(scenario)
    all_say(found, {"epoch": "different gradients", "checkpoint": "values of net.gain at a checkpoint"})
    assert found[0]["checkpoint"].endswith("step=4.ckpt")


@pytest.mark.parametrize("still_runs", [False, True], ids=["skipped", "unused"])
def test_the_first_gradient_is_compared_in_the_step_in_which_the_last_block_leaves_the_loss(still_runs):
    def scenario(lab):
        def forward(s, x):
            hidden, is_late = s.down(s.up(x)), lab.last.global_step == 5
            last = s.last(hidden) if still_runs or not is_late else None
            return scaling_its_gradient(hidden, 1 + rank()) if is_late else last

        last = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 5))
        trainer = lab.trainer(limit_val_batches=0)
        return error_of(trainer.fit, Task(pair(forward, last=last)), lab.loader(vectors(steps=7)))

    assert all("different gradients" in each for each in Lab(2).run(scenario))


@pytest.mark.parametrize("device", DEVICES)
def test_the_tolerance_follows_the_precision_and_no_wrong_weights_are_saved(device):
    steps = {"32-true": 1e-3, "bf16-mixed": 1e-3 if device == "cpu" else 1.6e-2}

    def scenario(lab):
        torch.set_default_dtype(torch.float32)
        found = {}
        for precision, step in steps.items():
            saver = ModelCheckpoint(precision, "{step}", every_n_train_steps=1, save_top_k=-1)
            forward = lambda s, x, n, step=step: s.down(s.up(x * (1 + step * n)))  # noqa: E731
            flags = {"precision": precision, "callbacks": [saver], "enable_checkpointing": True}
            error = error_of(fit_with, lab, forward, dtype=torch.float32, **flags)
            found[precision] = f"{error} Saved: {max(os.listdir(precision))}"
        return found

    for found in Lab(2).run(scenario):
        assert all("different inputs" in each and "Saved: step=2" in each for each in found.values()), found


def test_a_checkpoint_leaves_each_ranks_own_frozen_weight_alone_under_layerwise():
    def forward(s, x):
        s.seen.data += x.sum()
        return s.down(s.up(x))

    def scenario(lab):
        saver = ModelCheckpoint("saved", every_n_train_steps=1)
        task = Task(pair(forward, seen=nn.Parameter(torch.zeros(()), requires_grad=False)))
        lab.trainer(callbacks=[saver], enable_checkpointing=True, limit_val_batches=0).fit(task, lab.loader())
        return task.net.seen.item(), sum(x.sum().item() for x, _ in lab.loader())

    assert all(seen == pytest.approx(own) for seen, own in Lab(2, layerwise=True).run(scenario))


def test_compiled_code_is_checked_too():
    cases = {
        "an input": (lambda s, x, n: s.down(s.up(x * (1 + 1e-3 * n))), "different"),
        "a constant": (lambda s, x, n: s.down(s.up(x) * (1.5 if n else 1.25)), "different arguments"),
        "a branch": (lambda s, x, n: s.down(s.up(x.flip(0) if n else x)), "different calls"),
    }

    def scenario(lab):
        return {name: error_of(fit_with, lab, forward, compiled=True) for name, (forward, _) in cases.items()}

    all_say(Lab(2).run(scenario), {name: words for name, (_, words) in cases.items()})


@dataclasses.dataclass
class Request:
    x: torch.Tensor
    scale: float


@pytest.mark.parametrize("device", DEVICES)
def test_a_module_call_outside_the_training_steps_returns_no_mixed_result(device):
    def forward(s, given):
        request = given if isinstance(given, Request) else Request(given, 1.0)
        return s.down(s.up(request.x).tanh() * request.scale * s.gain)

    def by_argument(results, module):
        results.append(module.net(Request(vectors()[0][0].to(module.device), 1.0 + rank())))

    def by_attribute(results, module):
        module.net.gain = 1.0 + rank()
        results.append(module.net(vectors()[0][0].to(module.device)))

    def run(lab, place, ask):
        results, task = [], Task(pair(forward, gain=1.0))
        ask = partial(ask, results)
        hooks = {} if place == "validation_step" else {place: lambda _, module, *__: ask(module)}
        task.validation_step = lambda batch: None if hooks else ask(task)
        trainer = lab.trainer({"keep_sharded": True}, callbacks=[LambdaCallback(**hooks)], limit_train_batches=1)
        return error_of(trainer.fit, task, lab.loader(), lab.loader()) + f" {len(results)} results"

    def scenario(lab):
        places = ("on_train_batch_end", "validation_step", "on_fit_end")
        return [run(lab, place, ask) for place, ask in zip(places, (by_argument, by_attribute, by_argument))]

    for found in Lab(2).run(scenario):
        assert all("different numbers" in each and each.endswith(" 0 results") for each in found), found


def test_one_rank_may_compute_on_slices_what_it_never_mixes_with_the_others():
    def forward(s, x):
        hidden = s.up(x)
        if rank() == 0:
            s.kept = hidden.detach()[1:], (hidden.detach() * x[:, :1] * 0.5).relu()
            hidden = hidden.contiguous().to(x.device)
        return s.down(hidden * x[:, :1] * 0.25)

    matches_one_device(lambda lab: lab.fit(Task(pair(forward)), limit_val_batches=0), 3)


@pytest.mark.cuda
def test_rounding_may_tip_a_relu_but_a_lasting_difference_is_no_rounding():
    """The first layer's input stands for the result of a kernel that is not deterministic."""

    def forward(s, x, n):
        is_rounded_apart = rank() and not n
        return s.down(s.up(x * (1 + 1e-13 * is_rounded_apart + 1e-3 * n)) * (1 + 0.02 * is_rounded_apart * x[:, :1]))

    def scenario(lab):
        fit_with(lab, forward, late=(2, 4))
        return error_of(fit_with, lab, forward, late=(2, 3, 4))

    assert all("gave net.up different inputs" in each for each in Lab(2).run(scenario))


class OneKeyHead(nn.Module):
    """Of two ranks, one has a single query head, and so another graph."""

    def __init__(self):
        super().__init__()
        self.norm, self.norm_of_queries = nn.RMSNorm(12, 1e-5), nn.RMSNorm(4, 1e-5)
        self.q, self.k, self.v, self.o = (nn.Linear(12, n, False) for n in (12, 4, 4, 12))
        self.up, self.down = nn.Linear(12, 7, False), nn.Linear(7, 12, False)

    def forward(self, x):
        q, k, v = (each(self.norm(x)).unflatten(2, (-1, 4)).transpose(1, 2) for each in (self.q, self.k, self.v))
        k, v = (each.repeat_interleave(3, 1) for each in (k, v))
        mixed = (self.norm_of_queries(q) @ k.transpose(-1, -2)).softmax(-1) @ v
        x = x + self.o(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm(x))))


def test_keys_and_values_keep_their_own_gradients():
    def scenario(lab):
        net = Net(lambda s, x: s.blocks(s.first(x)), first=nn.Linear(10, 12), blocks=nn.Sequential())
        net.blocks.extend(OneKeyHead() for _ in range(3))
        return lab.fit(Task(net), vectors((5, 10), (5, 12), steps=3), limit_val_batches=0)

    matches_one_device(scenario, 2, sequence_parallel=True)


@pytest.mark.parametrize("size", [1, 7, 256, 257, 70_001, (1 << 22) + 3])
def test_a_sketch_shows_any_element_and_keeps_distances(size):
    x = torch.randn(size)
    for place in {0, size // 2, size - 1}:
        assert not torch.equal(sketch(x), sketch(x.index_add(0, torch.tensor(place), torch.ones(1))))
    other = x + 1e-6 * torch.randn(size)
    gap = distance(sketch(x).tolist(), sketch(other).tolist())
    assert 0.2 < gap / ((x - other).norm() / x.norm()) < 5


def test_the_infinities_of_a_mask_hide_no_difference():
    masks = [torch.full((6, 6), -torch.inf).triu(n).expand(2, 3, 6, 6) for n in (1, 1, 2)]
    assert not differ(on_host(masks[0]), on_host(masks[1])) and differ(on_host(masks[0]), on_host(masks[2]))
