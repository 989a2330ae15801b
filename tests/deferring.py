"""Gives a meta-built module its values in this process, and compares it with an ordinary one."""

import torch
from lab import assert_same

from lightning_mp.checkpoint.weights import pending_weights
from lightning_mp.comm.group import Group
from lightning_mp.init import materialise


def on_meta(make):
    with torch.device("meta"):
        return make()


def filled(module):
    materialise.give_values(module, {}, pending_weights(module), (), Group(0, 1, None))
    return module


def values(module):
    named = (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
    return {name: tensor.detach() for name, tensor in named}


def assert_as_ordinary(make, then=lambda module: None):
    """`make()` runs in the device's context, and `then(module)` after it. That may return another module."""
    results = []
    for device in ("cpu", "meta"):
        torch.manual_seed(0)
        with torch.device(device):
            module = make()
        results.append(then(module) or module)
    assert materialise.has_meta(results[1])
    assert_same(values(filled(results[1])), values(results[0]), 0)
