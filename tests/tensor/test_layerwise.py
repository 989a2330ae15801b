"""Sharded layers while each rank has its own samples. DDP is the reference, since ranks may go their own ways."""

import torch
import torch.nn.functional as F
from lab import Lab, Net, Task, assert_same, vectors
from ranks import errors, rank
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader


def gated(net, x):
    return net.down(F.silu(net.up(x)) * net.gate(x))


def fused_gate(net, x):
    value, gate = net.both(x).chunk(2, -1)
    return net.down(value * gate.sigmoid())


def tokens(net, x):
    h = net.up(torch.stack([x, -x], 1)).view(-1, 23)
    return net.down(0.5 * h * (1 + torch.tanh(h.pow(3)))).view(len(x), 2, 5).sum(1)


def recomputed(net, x):
    return checkpoint(gated, net, x, use_reentrant=False)


def in_place(net, x):
    return net.down(F.relu(net.up(x).mul_(2), inplace=True))


def dropped(net, x):
    return net.down(F.dropout(net.up(x).relu(), 0.3, net.training) + F.dropout(net.gate(x), 1.0))


def is_later(net):
    """The first step makes the plan, so it must look harmless."""
    return len(net.seen) > 1


def read_before(net, x):
    h = net.up(x).tanh()
    net.seen.append(h.detach().norm() if is_later(net) and rank() == 1 else 0.0)
    return net.down(h)


def read_after(net, x):
    y = net.down(h := net.up(x).relu_())
    net.seen.append(h.detach().norm() if is_later(net) and rank() == 0 else 0.0)
    return y


def penalised_after(net, x):
    y = net.down(h := net.up(x).tanh())
    net.seen.append(0.0)
    return y + h.square().mean() if is_later(net) else y


def edited_after_use(net, x):
    h = net.up(x)
    doubled = 2 * h
    net.seen.append(0.0)
    if is_later(net):
        h[:, 3:9] = 1
    return net.down(doubled + h)


def own_number(net, x):
    return net.down(net.up(x) * float(x.detach().abs().mean()))


def own_branch(net, x):
    h = net.up(x)
    return net.down(h.tanh() if rank() else h.sigmoid())


def kept(net, x):
    net.seen.append(h := net.up(x).tanh())
    return net.down(h)


def into_a_checkpoint(net, x):
    return checkpoint(lambda h: net.down(h.tanh()), net.up(x).sin(), use_reentrant=False)


def out_of_a_checkpoint(net, x):
    return net.down(checkpoint(lambda x: net.up(x).tanh(), x, use_reentrant=False).sin())


def without_gradient(net, x):
    h = net.up(x)
    with torch.no_grad():
        scale = h.abs()
    return net.down(h * scale)


def saliency(net, x):
    y = net.down(h := net.up(x).tanh())
    if h.requires_grad:
        net.seen.append(torch.autograd.grad(y.sum(), h, retain_graph=True)[0])
    return y


PLAN = {"net.*": "column", "net.down": "row"}


def train(lab, forward, **flags):
    torch.manual_seed(0)
    layers = {"up": nn.Linear(10, 23), "gate": nn.Linear(10, 23), "both": nn.Linear(10, 46), "down": nn.Linear(23, 5)}
    net = Net(lambda net, x: forward(net, net.norm(x)), norm=nn.LayerNorm(10), seen=[], **layers)
    uneven = tuple(t[: 1 + 3 * rank()] for t in vectors()[0])
    loader = DataLoader([uneven, *lab.loader()], batch_size=None)
    torch.manual_seed(1 + rank())
    result = lab.fit(Task(net), loader, **flags)
    return result, [torch.as_tensor(each).detach() for each in net.seen]


def under_ddp(ranks, forwards):
    def scenario(lab):
        lab.strategy = lambda options: "ddp_find_unused_parameters_true"
        return [train(lab, forward) for forward in forwards]

    return Lab(1, ranks).run(scenario)


def late_hook(net, x):
    y = net.down(h := net.up(x).tanh())
    net.seen.append(0.0)
    if is_later(net) and h.requires_grad:
        h.register_hook(lambda grad: 2 * grad)
    return y


def penalised_on_one_rank(net, x):
    y = net.down(h := net.up(x).tanh())
    return y + h.square().mean() if rank() == 1 else y


def read_before_a_collective(net, x):
    y = read_after(net, x)
    torch.distributed.all_reduce(torch.ones(1))
    return y


FORWARDS = [gated, fused_gate, tokens, recomputed, in_place, dropped, read_before, read_after]
FORWARDS += [penalised_after, edited_after_use, own_number, own_branch, kept, into_a_checkpoint, out_of_a_checkpoint]
FORWARDS += [without_gradient, saliency, late_hook, penalised_on_one_rank, read_before_a_collective]


def test_any_use_of_what_lies_between_two_layers_gives_ddps_result():
    def scenario(lab):
        return [train(lab, forward, options={"plan": PLAN}) for forward in FORWARDS]

    for got, want in zip(Lab(3, layerwise=True).run(scenario), under_ddp(3, FORWARDS)):
        for forward, *results in zip(FORWARDS, got, want):
            assert_same(*results, where=forward.__name__)


def test_ranks_that_run_different_layers_get_an_error():
    def parting(net, x):
        return net.down((net.gate if rank() else net.up)(x))

    assert all("net.gate" in e and "net.up" in e for e in errors(2, lambda: train(Lab(2, layerwise=True), parting)))
