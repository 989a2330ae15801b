import tracemalloc

import torch
from lab import Net
from torch import nn

from lightning_mp.planning.planner import make_plan
from lightning_mp.planning.trace import Tracer


def summed(self, x):
    """All its layers belong to one region, in which each has every layer of the other side for a partner."""
    hidden = sum(layer(x) for layer in self.ups).tanh()
    return sum(layer(hidden) for layer in self.downs)


def bytes_to_plan(pairs):
    net = Net(summed, **{name: nn.ModuleList(nn.Linear(4, 4) for _ in range(pairs)) for name in ("ups", "downs")})
    tracer = Tracer(net)
    with tracer.tracing():
        net(torch.zeros(2, 4))
    tracemalloc.start()
    try:
        plan = make_plan(tracer.trace, 2, {}, 0)
        assert (plan["ups.0"], plan["downs.0"]) == ("column", "row")
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_planning_keeps_nothing_for_each_pair_of_layers():
    assert bytes_to_plan(400) < 5 * bytes_to_plan(100)
