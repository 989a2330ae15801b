"""What keeps a GPU's fast kernels in use, as far as a CPU can show it."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from families import ENDS, GROUPED, language
from lab import Net, Task, assert_same, matches_one_device, mlp, pair, tokens, vectors
from lightning.pytorch.callbacks import LambdaCallback
from ranks import alone, on_mesh
from torch import nn
from torch.nn.attention import flex_attention as flex_module
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from transformers import AutoConfig, AutoModelForCausalLM

from lightning_mp import linear_traffic
from lightning_mp._compat.flex import called_under_inductor
from lightning_mp.plan.planner import make_plan
from lightning_mp.plan.trace import guess
from lightning_mp.plan.tracer import Tracer
from lightning_mp.tensor import fused_dropout
from lightning_mp.tensor.context import TORCH_PATCHES
from lightning_mp.tensor.cut import Cut, aligned, even
from lightning_mp.tensor.placement import Replicate, Shard
from lightning_mp.tensor.redistribute import redistribute
from lightning_mp.tensor.rules import flex
from lightning_mp.tensor.sharded import full_tensor, wrap

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


def sharded(tensor, group, axis, cut=None):
    """Differentiably. Without a group it stays whole."""
    if group is None:
        return tensor * 1
    sharding = Shard(group, axis, cut or even(tensor.shape[axis], group.size))
    return wrap(redistribute(tensor, Replicate(sharding.group), sharding, "test").clone(), sharding)


def tags_of(group):
    """From now on, the tag of each collective."""
    purposes, begin = [], group._begin
    group._begin = lambda tag, *args, **kwargs: purposes.append(tag) or begin(tag, *args, **kwargs)
    return purposes


def matches_whole(work, ranks=2, tolerance=1e-9):
    """`work(group)` on each rank, against `work(None)` in plain torch."""

    def on_rank(mesh):
        with torch.compiler.set_stance("force_eager"):
            return work(mesh.model)

    want = alone(lambda: work(None))
    for got in on_mesh(ranks, on_rank):
        assert_same(got, want, tolerance)


# flex_attention


@pytest.fixture(scope="module")
def compiler_loaded():
    """Once here, and not in every forked rank."""
    q = torch.zeros(1, 1, 2, 4)
    torch.compile(flex_attention, backend="aot_eager")(q, q, q)
    torch.compiler.reset()


@pytest.fixture
def flex_backward(monkeypatch, compiler_loaded):
    """torch refuses gradients and row statistics on a CPU, though its unfused implementation has them."""
    options, card = flex_module._apply_kernel_options, SimpleNamespace(device=torch.device("cuda"))
    monkeypatch.setattr(flex_module, "_validate_device", lambda *_: None)
    monkeypatch.setattr(flex_module, "_apply_kernel_options", lambda q, k, v, *rest: options(card, card, card, *rest))


def window_by_head(b, h, q, k):
    return (q >= k) & (q - k <= h + 1)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_flex_attention_on_scattered_heads_with_captured_tensors(flex_backward, monkeypatch, backend):
    """The second backend takes the way of a fused kernel, all but the making of it."""
    monkeypatch.setattr(flex, "_backend", lambda *_: backend)

    def work(group):
        shapes = (2, 6, 5, 4), (2, 3, 5, 4), (2, 3, 5, 4), (6, 9), (2, 6, 5)
        q, k, v, bias, gate = leaves = [torch.randn(shape, requires_grad=True) for shape in shapes]
        q, gate = sharded(q, group, 1, Cut([0, 1, 0], 2, 2)), sharded(gate, group, 1)
        k, v = (sharded(t, group, 1, Cut([0, 1, 0], 2)) for t in (k, v))

        def score_mod(score, b, h, i, j):
            return score * gate[b, h, j].sigmoid() + bias[h, i - j + 4] - (1 - h) ** 2 * j / 8

        mask = create_block_mask(window_by_head, None, 6, 5, 5, "cpu", BLOCK_SIZE=2)
        purposes = tags_of(group) if group else []
        out, aux = flex_attention(q, k, v, score_mod, mask, enable_gqa=True, return_aux=AuxRequest(True, True))
        assert sum("gather" in what for what in purposes) == bool(group)  # for the gate
        results = [full_tensor(t) for t in (out, *aux)]
        grads = torch.autograd.grad(results[0].square().sum() + results[1].sin().sum(), leaves)
        return [t.detach() for t in (*results, *grads)]

    matches_whole(work)


def test_flex_attention_gets_this_ranks_blocks(monkeypatch, compiler_loaded):
    """Only a fused kernel reads them."""

    def work(mesh):
        mask, seen, kernel = create_block_mask(window_by_head, None, 3, 8, 8, "cpu", BLOCK_SIZE=2), [], flex._kernel
        monkeypatch.setattr(flex, "_kernel", lambda *args: seen.extend(args[5]) or kernel(*args))
        q = sharded(torch.randn(1, 3, 8, 4), mesh.model, 1)
        with torch.compiler.set_stance("force_eager"):
            flex_attention(q, q, q, block_mask=mask)
        want = [q.sharding.take(t) if isinstance(t, torch.Tensor) else t for t in mask.as_tuple()[:-1]]
        assert_same(seen, want, 0)

    on_mesh(2, work)


class Flexible(nn.Module):
    def __init__(self, key_heads):
        super().__init__()
        self.norm, self.slopes = nn.LayerNorm(10), nn.Parameter(torch.randn(6))
        self.q, self.out = nn.Linear(10, 12), nn.Linear(12, 5)
        self.k, self.v = nn.Linear(10, 2 * key_heads), nn.Linear(10, 2 * key_heads)

    def forward(self, x):
        x = self.norm(x)
        q, k, v = (layer(x).unflatten(-1, (-1, 2)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        out = flex_attention(q, k, v, lambda s, b, h, i, j: s + self.slopes[h] * (i - j), enable_gqa=True)
        return self.out(out.transpose(1, 2).flatten(2))


@pytest.mark.parametrize("key_heads", [1, 3])
def test_the_planner_follows_flex_attention(flex_backward, key_heads):
    def scenario(lab):
        result = lab.fit(Task(Flexible(key_heads)), vectors((4, 10), (4, 5), steps=2), limit_val_batches=0)
        if lab.mp:
            plan = lab.last.strategy.plan
            keys = "column" if key_heads > 1 else "replicate"
            assert dict(plan) == {"net.q": "column", "net.out": "row", "net.k": keys, "net.v": keys}
            assert all(choice.paired for choice in plan.choices if choice.cut) and "gathers" not in str(plan)
        return result

    matches_one_device(scenario)


class Steep(torch.autograd.Function):
    """Its backward is not its forward's derivative."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x, *others):
        return x.tanh()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.others = len(inputs) - 1

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad, *[None] * ctx.others


def test_score_mods_that_cannot_be_rewritten_are_refused(flex_backward):
    def work():
        patches = TORCH_PATCHES.hold()  # noqa: F841
        q, bias = torch.randn(1, 2, 3, 4, requires_grad=True), torch.randn(2, requires_grad=True)
        with torch.compiler.set_stance("force_eager"):
            with pytest.raises(RuntimeError, match=r"custom autograd\.Function"):
                flex_attention(q, q, q, lambda s, b, h, i, j: Steep.apply(s) + bias[h])
            with pytest.raises(RuntimeError, match=r"torch\.where"):
                flex_attention(q, q, q, lambda s, b, h, i, j: s if h else -s)

    alone(work)


def test_a_score_mod_loses_no_work_that_is_hard_to_see(compiler_loaded):
    """The last is called with the compiler on, as after a run that leaves the module sharded."""
    periods = torch.tensor([3, 4])

    @getattr(torch.jit, "script", lambda function: function)
    def capped(s):
        return 2 * torch.tanh(s / 2)

    def assigning(s, b, h, i, j):
        both = torch.stack([s, s])
        both[0] = i - j
        return both.sum()

    def with_numbers(s, b, h, i, j):
        return s / np.sqrt(3) + (i - j) % (periods[h] - 1)

    def work(group):
        q = sharded(torch.randn(1, 2, 5, 4), group, 1)
        mods = [lambda s, b, h, i, j: capped(s) + (i - j) / 4, assigning, with_numbers]
        found = [full_tensor(flex_attention(q, q, q, mod)) for mod in mods]
        with torch.compiler.set_stance("default"):
            return found, full_tensor(flex_attention(q, q, q, with_numbers))

    matches_whole(work)


def test_flex_attention_on_whole_tensors_gives_a_captured_tensor_its_gradient(flex_backward):
    def gradient():
        q = torch.linspace(-1, 1, 24).view(1, 2, 3, 4).requires_grad_()
        bias = torch.linspace(-1, 1, 3).requires_grad_()
        out = flex_attention(q, q, q, lambda s, b, h, i, j: s + bias[j])
        return torch.autograd.grad(out.square().sum(), (q, bias))

    def work():
        want = gradient()
        patches = TORCH_PATCHES.hold()  # noqa: F841
        for stance in ("default", "force_eager"):
            with torch.compiler.set_stance(stance):
                assert_same(gradient(), want)

    alone(work)


def test_a_skipped_compilation_is_noticed():
    with torch.compiler.set_stance("force_eager"):
        assert torch.compile(lambda: called_under_inductor())()
        assert not torch.compile(lambda: called_under_inductor(), backend="eager")()
    assert not called_under_inductor()


def test_hugging_face_with_flex_attention(flex_backward, monkeypatch):
    monkeypatch.setattr(flex, "_backend", lambda *_: None)

    def scenario(lab):
        config = AutoConfig.for_model("llama", vocab_size=53, num_hidden_layers=1, **GROUPED, **ENDS)
        model = AutoModelForCausalLM.from_config(config, attn_implementation="flex_attention" if lab.mp else "sdpa")
        with torch.compiler.set_stance(
            "force_eager"
        ):  # transformers asks Inductor, which has no backward pass on a CPU
            result = lab.fit(Task(model.train(), language), tokens(steps=2), limit_val_batches=0)
        assert not lab.mp or all(c.paired for c in lab.last.strategy.plan.choices if "_proj" in c.layer.name)
        return result

    matches_one_device(scenario, tolerance=1e-6)  # its norms and its loss are in float32


# Custom Functions


def test_the_plan_says_what_custom_functions_gather():
    net = pair(lambda s, x: s.down(Steep.apply(s.up(x), s.down.weight.double())))
    tracer = Tracer(net)
    with tracer.tracing():
        net(torch.zeros(2, 10))
    text = str(make_plan(tracer.trace, 2, {"up": "column"}, 0))
    assert "Steep gathers the weight of down\n" in text and "Steep gathers the output of up\n" in text
    assert "'replicate'" in text
    assert "Steep" not in str(make_plan(tracer.trace, 2, {"*": "replicate"}, 0))


# Optimizers

OPTIMIZERS = [
    *[(name, {}) for name in ("Adadelta", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "Rprop", "AdamW", "SGD")],
    ("Adam", {"amsgrad": True, "weight_decay": 0.1}),
    ("RMSprop", {"centered": True, "momentum": 0.5}),
    ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1, "maximize": True}),
    ("SGD", {"momentum": 0.9, "dampening": 0.1, "weight_decay": 0.1, "fused": True}),
    ("Adafactor", {"foreach": True, "weight_decay": 0.1}),
]


def test_optimizers_take_their_foreach_kernels_and_gather_nothing(monkeypatch):
    optimizer_module = sys.modules["torch.optim.optimizer"]
    monkeypatch.setattr(optimizer_module, "_get_foreach_kernels_supported_devices", lambda: ["cpu"])

    def scenario(lab):
        found = []
        for name, options in OPTIMIZERS:
            module, purposes = sys.modules[f"torch.optim.{'_' * (name == 'Adafactor')}{name.lower()}"], []
            if hasattr(module, f"_single_tensor_{name.lower()}"):
                monkeypatch.delattr(module, f"_single_tensor_{name.lower()}")

            def listen(trainer, *_, purposes=purposes):
                if lab.mp and trainer.global_step == 2:
                    purposes.append(tags_of(trainer.strategy._mesh.model))

            def check(trainer, *_, purposes=purposes, name=name):
                gathers = [what for each in purposes for what in each if "gather" in what]
                assert not gathers or name == "Adafactor", name  # on either path, it builds its update whole

            task = Task(mlp(), optimizer=lambda p, n=name, o=options: getattr(torch.optim, n)(p, lr=0.01, **o))
            hooks = LambdaCallback(on_before_optimizer_step=listen, on_train_batch_end=check)
            lab.trainer(callbacks=[hooks], limit_val_batches=0).fit(task, lab.loader(vectors(steps=3)))
            found.append(task.state_dict())
        return found

    matches_one_device(scenario)


def saving(saved):
    return torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)


def test_dropout_saves_booleans_and_has_one_devices_bits():
    def work(group):
        found = []
        for dtype in (torch.float64, torch.float32, torch.bfloat16, torch.float16):
            for p, inplace, turned in [(0.1, False, False), (0.3, True, False), (0.7, False, True), (1, False, False)]:
                leaf, saved = torch.randn(3, 7, 40, dtype=dtype, requires_grad=True), []
                x = sharded(leaf, group, 1)
                with saving(saved):
                    y = F.dropout(x.mT if turned else x, p, inplace=inplace)
                assert (
                    group is None or p == 1 or [(t.dtype, t.numel()) for t in saved] == [(torch.bool, x.local.numel())]
                )
                (grad,) = torch.autograd.grad(full_tensor(y).square().sum(), leaf, create_graph=True)
                (second,) = torch.autograd.grad(grad.square().sum(), leaf)
                found.append([full_tensor(y).detach(), y.stride(), grad.detach(), second, torch.rand(1)])
        return found

    matches_whole(work, 3, tolerance=0)


def test_dropout_with_unusual_probabilities():
    def work(group):
        x = sharded(torch.randn(3, 7, 4), group, 0)
        attended = F.scaled_dot_product_attention(x, x, x, dropout_p=torch.tensor(0.3))
        return full_tensor(attended), full_tensor(F.dropout(x.half(), 0.99999))

    matches_whole(work)


def test_dropout_under_selective_checkpointing():
    def policy(context, operation, *args, **kwargs):
        saved = operation in (torch.ops.aten.mul.Tensor, torch.ops.aten.native_dropout_backward.default)
        return CheckpointPolicy.MUST_SAVE if saved else CheckpointPolicy.PREFER_RECOMPUTE

    def work(group):
        leaf = torch.randn(4, 7, requires_grad=True)
        contexts = lambda: create_selective_checkpoint_contexts(policy)  # noqa: E731
        y = checkpoint(
            lambda x: F.dropout(x, 0.37).sin(), sharded(leaf, group, 1), use_reentrant=False, context_fn=contexts
        )
        return torch.autograd.grad(full_tensor(y).sum(), leaf)

    matches_whole(work)


@pytest.mark.parametrize("divisible", [True, False])
def test_dropout_as_a_gpu_draws_it(monkeypatch, divisible):
    """The kernel's stand-in draws in memory order, and otherwise where it could not read whole vectors."""
    sizes = []

    def kernel(x, p, train):
        sizes.append(x.numel())
        like = torch.empty_like(x)
        in_vectors = like.stride() == x.stride() and x.storage_offset() % 8 == x.numel() % 8 == 0
        draws = torch.rand(x.numel(), dtype=torch.float64)
        keep = (draws if in_vectors and divisible else draws.flip(0)).as_strided(x.shape, like.stride()) > p
        return (x.float() * keep * (1 / (1 - p))).to(x.dtype), keep

    monkeypatch.setattr(torch, "native_dropout", kernel)
    monkeypatch.setattr(fused_dropout, "serves", lambda _: True)
    monkeypatch.setattr(fused_dropout, "_piece_size", lambda _: 32)

    def work(group):
        x = sharded(torch.randn(5, 7, 8).bfloat16(), group, 1)
        odd = sharded(torch.randn(9, 7, 4).bfloat16(), group, 1)
        found = []
        for view in (x, x.mT, x[..., :4], x[1:], odd, odd[1:], x):
            sizes.clear()
            found.append(full_tensor(F.dropout(view, 0.1) if group else kernel(view, 0.1, True)[0]))
        assert max(sizes) == (56 if group and divisible else 280)
        return found, torch.rand(1)

    matches_whole(work, tolerance=0)


# Cuts


def test_long_axes_are_cut_into_multiples_of_8():
    assert aligned(50_264, 8).counts == (6288,) * 3 + (6280,) * 5
    assert aligned(50_257, 8).counts == (6288,) * 2 + (6281,) + (6280,) * 5
    assert aligned(1000, 2) is even(1000, 2) and aligned(32_000, 4) is even(32_000, 4)
    assert linear_traffic("column", 1, 3, 50_264, 8) == 3 + 6288
    net = nn.Sequential(nn.Embedding(1034, 4), nn.Linear(4, 1030), nn.ReLU(), nn.Linear(1030, 4))
    counts = [choice.cut.counts for choice in make_plan(guess(net), 2, {}, 0).choices]
    assert counts == [(520, 514), (518, 512), (518, 512)]


def test_training_on_aligned_cuts():
    def gated(self, x):
        gate, value = self.gates(self.table(x)).chunk(2, -1)
        return self.head(self.down(gate.tanh() * value))

    def scenario(lab):
        layers = {"gates": nn.Linear(4, 2080), "down": nn.Linear(1040, 4), "head": nn.Linear(4, 1035)}
        net = Net(gated, table=nn.Embedding(1035, 4), **layers)
        task = Task(net, lambda net, batch: F.cross_entropy(net(batch[0]).flatten(0, 1), batch[0].flatten()))
        result = lab.fit(task, tokens(1035, steps=2), limit_val_batches=0)
        if lab.mp:
            counts = [choice.cut.counts for choice in lab.last.strategy.plan.choices]
            assert counts == [(520, 515), (1040, 1040), (520, 520), (520, 515)]
        return result

    matches_one_device(scenario)
