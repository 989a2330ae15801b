"""`activation_checkpointing` against one device that keeps all its activations."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from lab import Lab, Net, Task, matches_one_device, mlp, regression, tokens
from ranks import errors
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from lightning_mp import HybridParallelStrategy
from lightning_mp.engine.recomputation.blocks import named_blocks, repeated_blocks

EXTRA_LOSSES = []


def small_model(family="llama", kind="CausalLM", **sizes):
    usual = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(family, vocab_size=53, **usual | {"num_hidden_layers": 2} | sizes)
    return getattr(transformers, f"AutoModelFor{kind}").from_config(config).train()


def names(root, blocks):
    return [name for name, module in root.named_modules() if module in blocks]


class Block(nn.Module):
    runs = 0  # on the class, where no snapshot looks

    def __init__(self, width=10):
        super().__init__()
        self.up, self.down = nn.Linear(width, 23), nn.Linear(23, width)

    def forward(self, x):
        Block.runs += 1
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
        assert Block.runs == (48 if lab.mp else 32)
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


@pytest.mark.parametrize("what", ["whole", "blocks", "broken", "stateful"])
def test_compiled(what):
    class Varied(Block):
        def __init__(self):
            super().__init__()
            self.norm, self.calls = nn.BatchNorm1d(10) if what == "stateful" else nn.LayerNorm(10), []

        def forward(self, x):
            if what == "broken":
                self.calls.append(x.sum().item())
                torch._dynamo.graph_break()
            return x + F.dropout(self.down(self.up(self.norm(x)).tanh()), 0.3, self.training)

    def scenario(lab):
        net, tagged = stack(Varied), []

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
