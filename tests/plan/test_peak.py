"""The printed plan opens with the predicted peak, and a warning names the causes if sharding saves little."""

import warnings

import pytest
import torch
from lab import Lab, Net, Task, vectors
from torch import nn
from torch.autograd import Function

from lightning_mp.plan import plan_file

TOKENS, HIDDEN = 12 * 64, 512
ACTIVATION = TOKENS * HIDDEN * 8  # bytes


class Opaque(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(result := torch.from_numpy(x.detach().numpy().clip(-1, 1)).clone())
        return result

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (ctx.saved_tensors[0].abs() < 1)


def planned(activation, mp=4):
    """Returns rank 0's plan, as saved, and its warnings about memory."""

    def scenario(lab):
        net = Net(lambda s, x: s.down(activation(s.up(x))), up=nn.Linear(10, HIDDEN), down=nn.Linear(HIDDEN, 5))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            lab.trainer().fit(Task(net), lab.loader(vectors((64, 10), (64, 5), steps=2)))
        lab.last.strategy.plan.save("plan.json")
        return [str(each.message) for each in caught if "over twice its share" in str(each.message)]

    said = Lab(mp).run(scenario)[0]
    return plan_file.read("plan.json"), said


def test_a_paired_model_needs_its_share_and_gets_no_warning():
    def tanh(x):
        torch.empty(10**9, device="meta")  # It takes no memory.
        return x.tanh()

    plan, said = planned(tanh)
    assert plan.peak.of_one_device == pytest.approx(2 * ACTIVATION, rel=0.1)  # the input and the result of `tanh`
    assert plan.peak.of_rank == pytest.approx(2 * ACTIVATION / 4, rel=0.1)
    assert str(plan).startswith("predicted peak: 1.62 MB on a rank, 6.")
    assert not said


def test_the_warning_names_a_kernel_that_gathers_and_the_remedy():
    plan, (said,) = planned(lambda x: Opaque.apply(x))
    assert plan.peak.of_rank > plan.peak.of_one_device / 2
    assert "Opaque" in said.splitlines()[1] and "register_rule" in said.splitlines()[1]
