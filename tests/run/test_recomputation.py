"""`activation_checkpointing` against one device that keeps all its activations."""

import argparse
import dataclasses
import itertools
import random
import threading
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from lab import Lab, Net, Task, matches_one_device, mlp, regression, sgd, tokens, vectors
from lightning.fabric.utilities.data import AttributeDict
from ranks import errors, rank
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from lightning_mp import HybridParallelStrategy
from lightning_mp.run.recomputation.blocks import named_blocks, repeated_blocks

EXTRA_LOSSES = []
count_run = itertools.count().__next__  # a built-in method's state cannot be put back, so this counts second runs too
SETTINGS = ModuleType("settings")


def small_model(family="llama", kind="CausalLM", **sizes):
    usual = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(family, vocab_size=53, **usual | {"num_hidden_layers": 2} | sizes)
    return getattr(transformers, f"AutoModelFor{kind}").from_config(config).train()


def names(root, blocks):
    return [name for name, module in root.named_modules() if module in blocks]


class Block(nn.Module):
    def __init__(self, width=10):
        super().__init__()
        self.up, self.down = nn.Linear(width, 23), nn.Linear(23, width)

    def forward(self, x):
        count_run()
        return x + F.dropout(self.down(F.dropout(self.up(x).tanh(), 0.3, self.training)), 0.3, self.training)


class Stateful(Block):
    def __init__(self):
        super().__init__()
        self.norm, self.mix = (
            nn.BatchNorm1d(10, momentum=None),
            nn.utils.parametrizations.spectral_norm(nn.Linear(10, 10)),
        )
        self.register_buffer("large", torch.zeros(20_000))
        self.calls, self.history, self.noise = 0, [], torch.Generator().manual_seed(5)

    def forward(self, x):
        x = self.mix(self.norm(x.relu_()))
        self.calls += 1
        self.up.weight.data.mul_(0.99)
        if x.requires_grad:
            x.register_hook(lambda grad: grad * 0.9)
        self.large.data.add_(0.01)
        self.history.append(self.calls)
        scale = self.calls / 9 + self.large[7] + len(self.history) / 7 + random.random() + np.random.rand()
        x = super().forward(x * scale + torch.rand(10, generator=self.noise))
        EXTRA_LOSSES.append(x.square().mean())
        return x / scale


def stack(block=Block, function=lambda s, x: s.head(s.blocks(s.first(x)))):
    return Net(function, first=nn.Linear(10, 10), blocks=nn.Sequential(block(), block()), head=nn.Linear(10, 5))


def test_the_repeated_blocks_are_found():
    llama, t5 = small_model(), small_model("t5", "Seq2SeqLM", d_ff=8, num_decoder_layers=2)
    assert names(llama, repeated_blocks(llama)) == ["model.layers.0", "model.layers.1"]
    assert names(t5, repeated_blocks(t5)) == [f"{part}.block.{i}" for part in ("encoder", "decoder") for i in (0, 1)]
    stages = nn.Sequential(nn.Sequential(Block(4), Block(4)), nn.Sequential(Block(8), Block(8)), nn.Linear(8, 8))
    assert names(stages, repeated_blocks(stages)) == ["0.0", "0.1", "1.0", "1.1"]
    widening = nn.Sequential(Block(4), Block(8))
    assert names(widening, repeated_blocks(widening)) == ["0", "1"]
    assert repeated_blocks(mlp()) == []
    assert names(llama, named_blocks(llama, ["*.layers.*"])) == ["model.layers.0", "model.layers.1"]
    assert names(llama, named_blocks(llama, ["*.1.mlp", "*.0"])) == ["model.layers.0", "model.layers.1.mlp"]


@pytest.mark.parametrize("mp", [1, 2])
def test_blocks_run_twice_and_change_their_state_once(mp):
    def scenario(lab):
        random.seed(0), np.random.seed(0)
        seen = []

        def loss(net, batch):
            total = regression(net, batch) + regression(net, (batch[0] * 2, batch[1]))
            total = total + sum(EXTRA_LOSSES) / 50 + sum(each.abs().mean() for each in seen) / 50
            EXTRA_LOSSES.clear(), seen.clear()
            return total

        net = stack(Stateful)
        net.blocks[0].down.register_forward_hook(lambda _, __, y: seen.append(y))
        task = Task(net, loss)
        net.blocks[1].up.register_forward_hook(lambda *_: task.log("calls", 1.0, on_epoch=True, reduce_fx="sum"))
        found = lab.fit(task)
        assert count_run() == (48 if lab.mp else 32)
        return found, [(block.calls, block.history) for block in net.blocks], random.random(), torch.rand(())

    matches_one_device(scenario, mp, activation_checkpointing=True)


@pytest.mark.parametrize("options", [{"mp": 2}, {"mp": 2, "dp": 2, "shard_weights": True}], ids=str)
def test_a_kv_cache_is_filled_once(options):
    def in_two_halves(net, batch):
        first = net(batch[0][:, :3], use_cache=True, output_hidden_states=True)
        second = net(batch[0][:, 3:], labels=batch[0][:, 3:], past_key_values=first.past_key_values)
        assert second.past_key_values.get_seq_length() == 6 and len(first.hidden_states) == 3
        return second.loss + first.hidden_states[1].square().mean()

    def scenario(lab):
        return lab.fit(Task(small_model(), in_two_halves), tokens())

    matches_one_device(scenario, tolerance=1e-6, activation_checkpointing=True, **options)


def test_a_cache_that_holds_caches_is_filled_once():
    def scenario(lab):
        model = small_model("t5", "Seq2SeqLM", d_ff=8, d_kv=4, num_decoder_layers=2, decoder_start_token_id=0)
        return lab.fit(Task(model, lambda net, batch: net(batch[0], labels=batch[0]).loss), tokens(steps=1))

    matches_one_device(scenario, 1, activation_checkpointing=True)


def test_the_second_run_sees_the_settings_of_the_first():
    settings = SimpleNamespace(scale=1.0)

    class Attending(Block):
        def forward(self, x):
            x.register_hook(lambda grad: grad * 0.9) if x.requires_grad else None
            heads = self.up(x).view(1, 1, 12, 23)
            return self.down(F.scaled_dot_product_attention(heads, heads, heads)[0, 0]) * settings.scale

    def loss(net, batch):
        settings.scale = 0.5
        net.blocks.requires_grad_(False)
        with sdpa_kernel(SDPBackend.MATH):
            first = regression(net, batch)
        settings.scale = 1.0
        net.blocks.requires_grad_(True)
        return first + regression(net, batch)

    matches_one_device(lambda lab: lab.fit(Task(stack(Attending), loss)), 1, activation_checkpointing=True)


def with_settings_and_counters():
    """Each place holds a setting that lasts for the forward pass, and a counter."""
    places, usage, total = [threading.local(), argparse.Namespace(), AttributeDict()], np.zeros(3), torch.zeros(())

    class Counting(Block):
        scale, activity = 1.0, None

        def forward(self, x):
            nonlocal total
            SETTINGS.count += 1
            Counting.count = getattr(Counting, "count", 0) + 1
            usage[1] += 1
            total = total + 1
            hidden = self.up(x) * self.scale * SETTINGS.scale
            for place in places:
                place.count += 1
                hidden = hidden * place.scale
            if self.activity is None:
                self.activity = hidden.detach().abs().sum(0)  # a sharded tensor
            self.activity += hidden.detach().abs().sum(0)
            return x + self.down((hidden + self.activity / 500).tanh())

    def loss(net, batch):
        for place in (*places, Counting, SETTINGS):
            place.scale = 1.1
        value = regression(net, batch)
        for place in (*places, Counting, SETTINGS):
            place.scale = 1.0
        return value

    for place in (*places, SETTINGS):
        place.count = 0
    task = Task(stack(Counting), loss)
    return task, lambda: [[each.count for each in (*places, Counting, SETTINGS)], usage.tolist(), total]


def with_containers_and_caches():
    @dataclasses.dataclass(frozen=True, slots=True)
    class Memory:
        rows: torch.Tensor
        penalty: torch.Tensor

    class Passing(Block):
        def forward(self, x, shared, history, caches, memory, number):
            shared["hidden"] = hidden = self.up(x) + shared["hidden"]
            history.append(x)
            x = (x + sum(history) / 4 + shared["sum"] + caches[0][:10] + caches[1][:10] + memory.rows[:10]).tanh()
            caches[number][:10] += x.detach().mean(0)
            memory.penalty.add_(x.square().mean())
            if number:
                shared["sum"] += x
            return x + self.down(hidden.tanh())

    def forward(s, x):
        x, caches = s.first(x), [torch.zeros(9000), torch.zeros(9000)]
        shared, history, memory = {"hidden": 0, "sum": x * 2}, [], Memory(torch.zeros(9000), torch.zeros(()))
        for number, block in [*enumerate(s.blocks)] * 2:
            x = block(x, shared, history, caches, memory=memory, number=number)
            memory.rows[:10] += 0.1
        penalties.append(memory.penalty)
        return s.head(x) + memory.penalty / 10

    penalties = []
    return Task(stack(Passing, forward)), lambda: [each.item() for each in penalties]


def with_iterators():
    """Iterators are attributes, arguments and variables of a closure. One draws random numbers, and one runs out."""

    def noise():
        while True:
            yield torch.rand(10) * random.random()

    shared, ticks = noise(), itertools.count()

    class Iterating(Block):
        def __init__(self):
            super().__init__()
            self.shifts, self.few = itertools.cycle([0.1, 0.2, 0.3]), iter([0.5, 0.25])
            self.batches = iter(torch.utils.data.DataLoader(range(99)))

        def forward(self, x, skips):
            x = super().forward(x + next(shared) + next(self.shifts) + next(self.few, 0) + next(ticks) / 10)
            return x * next(skips) + next(self.batches) / len(self.batches)

    def forward(s, x):
        x = s.first(x)
        skips = iter([x.sin(), x.cos()])
        return s.head(s.blocks[1](s.blocks[0](x, skips), skips=skips))

    random.seed(0)
    task = Task(stack(Iterating, forward))
    return task, lambda: [next(ticks), next(shared), [(next(b.shifts), type(b.shifts)) for b in task.net.blocks]]


def with_checkpoints_of_its_own():
    class Checkpointing(Block):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return checkpoint(super().forward, x.tanh(), use_reentrant=False).tanh()

    def forward(s, x):
        x = s.first(x)
        for block in s.blocks:
            x = block(checkpoint(block, checkpoint(block, x, use_reentrant=True), use_reentrant=False))
        return s.head(x)

    task = Task(stack(Checkpointing, forward))
    return task, lambda: [block.calls for block in task.net.blocks]


def with_the_checkpoints_of_transformers():
    (model := small_model()).gradient_checkpointing_enable()
    return Task(model, lambda net, batch: net(ids := batch[0].abs().mul(9).long(), labels=ids).loss), list


def test_common_kinds_of_state_are_as_on_one_device():
    def scenario(lab):
        found = []
        for build in (
            with_settings_and_counters,
            with_containers_and_caches,
            with_iterators,
            with_checkpoints_of_its_own,
            with_the_checkpoints_of_transformers,
        ):
            task, state = build()
            lab.trainer(limit_val_batches=0).fit(task, lab.loader(vectors(steps=3)))
            found.append((task.state_dict(), state()))
        return found

    matches_one_device(scenario, tolerance=1e-7, activation_checkpointing=True, sequence_parallel=True)


def test_large_weights_are_recognised_after_casts_and_gathers():
    """They get no checksum, so the second run must be seen to use the same ones, also in a branch that is dropped."""

    class Wide(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down, self.unused = nn.Linear(10, 8000), nn.Linear(8000, 10), nn.Linear(10, 8000)

        def forward(self, x):
            self.unused(x)
            return x + self.down(self.up(x).tanh())

    def scenario(lab):
        net = stack(Wide).float()
        batches = [tuple(each.float() for each in batch) for batch in vectors(steps=3)]
        task = Task(net, optimizer=lambda parameters: torch.optim.SGD(parameters, 1e-3))
        before = net.first.weight.detach().clone()
        lab.trainer(precision="bf16-mixed", limit_val_batches=0).fit(task, lab.loader(batches))
        return (net.first.weight.detach() - before) * 1e3

    matches_one_device(scenario, 1, 2, tolerance=1e-2, shard_weights=True, activation_checkpointing=True)


class Manual(Task):
    def __init__(self, net):
        super().__init__(net)
        self.automatic_optimization = False

    def training_step(self, batch):
        regression(self.net, batch).backward()
        self.optimizers().step()
        self.optimizers().zero_grad()


@pytest.mark.parametrize(
    "kind, options",
    [
        (Task, {"mp": 2, "layerwise": True}),
        (Manual, {"mp": 1, "dp": 2, "shard_weights": True}),
        pytest.param(Manual, {"mp": 1, "dp": 2}, marks=pytest.mark.cuda),
    ],
)
def test_no_rank_updates_after_a_second_run_has_differed_on_one(kind, options):
    class Drifting(Block):
        def forward(self, x):
            drift = count_run() if len(updates) == 2 and rank() == 1 and self is net.blocks[0] else 0
            return x + self.down((self.up(x) * (1 + self.up.bias.new_ones(()) * drift / 100)).tanh())

    net, updates = stack(Drifting), []

    def optimizer(parameters):
        (made := sgd(parameters)).register_step_post_hook(lambda *_: updates.append(None))
        return made

    def scenario(lab):
        task = kind(net.double())
        task.make_optimizer = optimizer
        with pytest.raises(RuntimeError, match=r"activation_checkpointing cannot repeat net.blocks.0 \(Drifting\)"):
            lab.fit(task)
        return len(updates)

    assert Lab(activation_checkpointing=True, **options).run(scenario) == [2, 2]


def test_only_the_inputs_of_blocks_are_kept():
    def scenario(lab):
        saved = []

        def loss(net, batch):
            with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape) or t, lambda t: t):
                return regression(net, batch)

        lab.fit(Task(stack(), loss))
        return any(23 in shape for shape in saved)

    assert Lab(1).run(scenario) == [True]
    assert Lab(1, activation_checkpointing="net.blocks.*").run(scenario) == [False]


@pytest.mark.parametrize("what", ["whole", "blocks", "broken", "stateful", "unsaved"])
def test_compiled(what):
    class Varied(Block):
        def __init__(self):
            super().__init__()
            self.norm, self.calls = nn.BatchNorm1d(10) if what == "stateful" else nn.LayerNorm(10), []
            self.register_buffer("shift", torch.zeros(10), persistent=False)

        def forward(self, x):
            if what == "broken":
                self.calls.append(x.sum().item())
                torch._dynamo.graph_break()
            y = x + F.dropout(self.down(self.up(self.norm(x) - self.shift).tanh()), 0.3, self.training)
            if what == "unsaved":
                self.shift.add_(y.detach().mean(0))
            return y

    def forward(s, x):
        x = s.blocks(s.first(x))
        if what == "whole":
            s.blocks[0].shift.add_(x.detach().mean(0))
        return s.head(x)

    def scenario(lab):
        net, tagged = stack(Varied, forward), []

        def backend(graph, inputs):
            tagged.extend(node for node in graph.graph.nodes if "checkpoint" in str(node.target))
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        for each in () if not lab.mp else net.blocks if what == "blocks" else [net]:
            each.compile(backend=backend, fullgraph=what in ("whole", "blocks"))
        found = lab.fit(Task(net))
        assert bool(tagged) == bool(lab.mp and what == "whole")
        return found, len(net.blocks[0].calls)

    matches_one_device(scenario, activation_checkpointing=True)


def test_bad_choices_and_later_edits_are_named():
    with pytest.raises(ValueError, match="true, false or globs"):
        HybridParallelStrategy(activation_checkpointing=3)
    (error,) = errors(1, lambda: Lab(1, activation_checkpointing=["layers.*"]).fit(Task(stack())))
    assert "'layers.*' matches no module" in error and "'net.blocks.0'" in error

    def editing(net, x):
        x = net.first(x)
        x += net.blocks[0](x)
        return net.head(x)

    (error,) = errors(1, lambda: Lab(1, activation_checkpointing=True).fit(Task(stack(function=editing))))
    assert "activation_checkpointing cannot repeat" in error
