"""Pins the private names that concern AccumulateGrad nodes."""

import torch
from torch.autograd.graph import get_gradient_edge, register_multi_grad_hook
from torch.distributed.optim import _apply_optimizer_in_backward

from lightning_mp._compat import accumulators, tensors
from lightning_mp._compat.patches import Patches


def test_accumulators():
    old, new, seen = torch.ones(2, requires_grad=True), torch.ones(3, requires_grad=True), []
    assert not accumulators.may_have_accumulator(old)
    edge = get_gradient_edge(old)
    assert accumulators.may_have_accumulator(old)

    before, after = accumulators.hook_tables(edge.node)
    edge.node.register_hook(print)
    assert (list(before.values()), list(after.values())) == ([], [print])

    register_multi_grad_hook([old], seen.extend)
    hooks = tensors.hooks_of(old)
    tensors.set_hooks(new, hooks)
    accumulators.redirect_multi_grad_hooks(hooks[0].values(), edge.node, get_gradient_edge(new).node)
    with Patches() as patches:
        accumulators.replace_gradient_edges(patches, lambda _: new)
        (2 * new).sum().backward(inputs=[edge])
    assert seen[0].tolist() == new.grad.tolist() == [2, 2, 2]

    _apply_optimizer_in_backward(torch.optim.SGD, [new], {"lr": 1})
    assert accumulators.is_updated_in_backward(new) and not accumulators.is_updated_in_backward(old)
