"""The plan as text."""

import fnmatch
import re
from dataclasses import replace

import peft
import pytest
import torch
from families import build
from lab import Net
from test_planner import planned
from torch import nn


def rows_of(plan):
    """The name, the share and the whole text of each."""
    entries = re.findall(r"^  (\S+).*? <?([\d.]+)%(.*(?:\n {6}.*)*)", str(plan), re.MULTILINE)
    return [(name, float(share), " ".join(rest.split())) for name, share, rest in entries]


def test_lora_fits_a_terminal_and_shows_the_large_layers_first():
    net = peft.get_peft_model(build("llama", 3).net, peft.LoraConfig(r=2, target_modules="all-linear"))
    plan = planned(Net(lambda net, x: net.language_model(x), language_model=net), torch.ones(2, 5).long(), least=300)
    rows, lines = rows_of(plan), str(plan).splitlines()
    assert max(map(len, lines)) <= 100 and len(lines) <= 40
    assert sum(share for _, share, _ in rows) == pytest.approx(100, abs=1)
    assert [row[1] for row in rows[:12]] == sorted((row[1] for row in rows[:12]), reverse=True)
    assert "base_layer" in rows[0][0] and all(fnmatch.filter(plan, name) for name, *_ in rows[:5])


def test_every_weight_that_stays_whole_has_its_reason():
    def forward(net, x):
        return net.head(net.normed(net.memory(x + net.places)[0])) + net.limited(x.long()).sum()

    parts = {
        "places": nn.Parameter(torch.zeros(1, 6, 8)),
        "spare": nn.Parameter(torch.zeros(5, 9)),
        "memory": nn.GRU(8, 8),
        "normed": nn.utils.parametrizations.orthogonal(nn.Linear(8, 8)),
        "limited": nn.Embedding(9, 8, max_norm=1),
        "head": nn.Linear(8, 30),
    }
    rows = rows_of(planned(Net(forward, **parts), torch.zeros(2, 6, 8)))
    reasons = {name: text for name, _, text in rows}
    assert sum(share for _, share, _ in rows) == pytest.approx(100, abs=0.5)
    assert "read by add" in reasons["places"] and "not used" in reasons["spare"] and "max_norm" in reasons["limited"]
    assert "read by gru" in reasons["memory.weight_ih_l0"]
    assert "computed from it" in reasons["normed.parametrizations.weight.original"]


def test_a_plan_from_an_earlier_release_shows_what_it_leaves_out():
    plan = planned(Net(lambda net, x: net.out(x), out=nn.Linear(4, 4)), torch.zeros(2, 4))
    assert rows_of(replace(plan, parameters=200))[0][:2] == ("unlisted", 90)
