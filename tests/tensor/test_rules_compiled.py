"""The calls of test_rules.py under `torch.compile`, with symbolic sizes. SEED chooses other shapes and cuts."""

import gc
import os
import random
import warnings

import pytest
import torch
from ranks import on_mesh
from test_rules import TABLES, outcome, some_sharding

from lightning_mp.tensor.cut import even
from lightning_mp.tensor.placement import Shard

SEED = int(os.environ.get("SEED", "0"))


def compiled_outcome(call, values, shardings, axis):
    torch.compiler.reset()
    compiled = torch.compile(lambda x, y: call(x, y, axis), backend="aot_eager", dynamic=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        got = outcome(lambda x, y, _: compiled(x, y), values, shardings, axis)
    return got, [str(each.message) for each in caught if "uncompiled" in str(each.message)]


def compare(group, call, values, shardings, axis):
    counts = [group.collectives]
    want = outcome(call, values, shardings, axis)
    counts.append(group.collectives)
    got, left_out = compiled_outcome(call, values, shardings, axis)
    torch.testing.assert_close(got, want, equal_nan=True)
    assert group.collectives - counts[1] <= counts[1] - counts[0]
    assert all("mutation on a view" in why for why in left_out), left_out  # one that no cut describes


def try_all(group, calls):
    # Both only cost time in this fork: each graph is traced once, with symbols of its own, and leaves many objects.
    torch._dynamo.config.fake_tensor_cache_enabled = False
    gc.set_threshold(100_000)
    chance = random.Random(SEED)
    for call in calls:
        while True:
            shape, axis = chance.sample([4, 6, 8, 12], 3), chance.randrange(-3, 3)
            values, first = [torch.rand(shape) * 0.8 + 0.1 for _ in range(2)], some_sharding(chance, group, shape)
            if outcome(call, values, (None, None), axis) is not None:
                break
        if min(first.cut.counts) < 2:
            first = Shard(group, first.axis, even(first.cut.size, group.size))
        shardings = first, chance.choice([None, first, first])
        try:
            compare(group, call, values, shardings, axis)
        except Exception as error:
            raise AssertionError(f"line {call.__code__.co_firstlineno}: {shape} {axis} {shardings}") from error


def some_elementwise(x, y, d):
    """They all have one rule."""
    return [function(x * 1, y) for function in (torch.add, torch.Tensor.mul_, torch.Tensor.__rsub__, torch.atan2)]


CALLS = {name: table for name, table in TABLES.items() if name != "elementwise"}
CALLS["others"] = [*CALLS["others"][:-1], some_elementwise]  # the last has a second derivative, which no graph has


@pytest.mark.parametrize("table", CALLS)
def test_compiled_rules_match_eager_ones_and_send_no_more(table, monkeypatch):
    monkeypatch.setattr("lightning_mp.tensor.joint_sums._is_plain", lambda: False)  # a graph sums each gradient apart
    on_mesh(2, lambda mesh: try_all(mesh.model, CALLS[table]))
