"""`context_parallel=True` through the Trainer: one device's results, with nothing gathered that a rule covers."""

import pickle
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from lab import (
    Lab,
    Net,
    Task,
    assert_same,
    each_matches_one_device,
    matches_one_device,
    mlp,
    regression,
    tokens,
    vectors,
)
from ranks import alone, rank
from samples import Genome, Graph, Pairs, Volume
from torch import nn
from torch.autograd import Function
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from lightning_mp import HybridParallelStrategy, advise, local_tensor, register_rule
from lightning_mp.advice.machine import Machine
from lightning_mp.integrations.trainer import auto
from lightning_mp.plan import plan_file
from lightning_mp.tensor.logits import heads
from lightning_mp.tensor.sharded import Pending, ShardedTensor

CONTEXT = {"context_parallel": True}


def samples(inputs, outputs):
    """Batches of two samples, so that their long axis is split and not the batch."""
    return [tuple(each[:2] for each in batch) for batch in vectors(inputs, outputs, steps=2)]


def texts(*lengths):
    return [(tokens(length=length, steps=1)[0][0][:2],) for length in lengths]


def language_model(kind="llama", heads=4, key_heads=2, **config):
    sizes = {"hidden_size": 4 * heads, "intermediate_size": 24, "vocab_size": 53, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": key_heads, "pad_token_id": 0, "use_cache": False}
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes, **config))


def next_tokens(net, batch, **arguments):
    logits = net(batch[0], **arguments).logits[:, :-1]
    return F.cross_entropy(logits.flatten(0, 1), batch[0][:, 1:].flatten())


def packed(net, batch):
    positions = torch.arange(batch[0].shape[1], device=batch[0].device) % 9
    return next_tokens(net, batch, position_ids=positions.expand(len(batch[0]), -1))


def training(build, data, loss=regression, gathers=(), **flags):
    def scenario(lab):
        result = lab.fit(Task(build(), loss, partial(torch.optim.SGD, lr=0.01)), data, **flags)
        if lab.mp:
            splits = lab.last.strategy.plan.context
            assert splits.layers and {name for name, _ in splits.gathers} == set(gathers), lab.last.strategy.plan
        return result

    return scenario


class OwnLinear(nn.Module):
    """Libraries such as PyTorch Geometric have their own."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(5, 10))

    def forward(self, x):
        y = F.linear(x.mul_(1), self.weight)
        assert type(y).__module__ == "torch"  # opt_einsum would otherwise hand it to NumPy.
        return y + checkpoint(lambda: F.linear(x, self.weight).sin(), use_reentrant=False)


FIELDS = {
    "a library's layer": training(lambda: Net(lambda s, x: s.own(x * 2), own=OwnLinear()), samples((9, 10), (9, 5))),
    "torch's attention": training(
        lambda: Net(lambda s, x: s.attention(x, x, x)[0], attention=nn.MultiheadAttention(12, 6, batch_first=True)),
        samples((23, 12), (23, 12)),
    ),
    "genome": training(partial(Genome, 4), samples((4, 52), (2, 13))),
    "volume": training(partial(Volume, 2), samples((1, 4, 4, 24), (2, 4, 4, 24))),
    "pairs": training(partial(Pairs, 8), samples((11, 8), (11, 3))),
    "graph": training(partial(Graph, 23, 6), samples((23, 5), (23, 5))),
}
# transformers takes norms and rotations in float32, whose rounding depends on the shapes.
TEXTS = {
    "lengths that change": training(language_model, texts(23, 9, 3, 30), next_tokens),
    "one key head": training(partial(language_model, heads=2, key_heads=1), texts(23, 24), next_tokens),
    "a sliding window": training(partial(language_model, "mistral", sliding_window=5), texts(23), next_tokens),
    "packed": training(language_model, texts(23), packed),
}


@pytest.mark.parametrize(
    "mp, dp, options",
    [
        (3, 1, {}),
        (2, 1, {"shard_weights": True, "activation_checkpointing": True}),
        (2, 2, {"shard_weights": True}),
        pytest.param(2, 1, {}, marks=pytest.mark.cuda),
    ],
    ids=str,
)
def test_models_of_several_fields(mp, dp, options):
    each_matches_one_device(FIELDS | TEXTS, mp, dp, tolerance=1e-6, **CONTEXT, **options)


def test_dropout_batch_norm_prediction_and_code_on_one_rank():
    class Looks(Task):
        def validation_step(self, batch):
            output = self.net(batch[0])
            assert isinstance(output, ShardedTensor) == (self.trainer.world_size > 1)
            if self.trainer.is_global_zero:
                self.seen = output.tolist(), self.net(batch[0][:1] * 2).tolist()
            self.log("val", F.mse_loss(output, batch[1]))

    def scenario(lab):
        layers = nn.Conv1d(4, 6, 3, padding=1), nn.BatchNorm1d(6), nn.ReLU(True), nn.Dropout(0.2), nn.Dropout1d(0.2)
        task, data = Looks(nn.Sequential(*layers, nn.Conv1d(6, 2, 5, padding="same"))), samples((4, 21), (2, 21))
        result = lab.fit(task, data)
        predicted = lab.trainer().predict(task, DataLoader(data, batch_size=None))
        assert not any("lightning_mp" in name for layer in task.modules() for name in vars(layer))
        return result, predicted, lab.last.strategy.broadcast(task.seen if rank() == 0 else None)

    matches_one_device(scenario, **CONTEXT)


def test_a_run_resumes_on_other_meshes_and_holds_a_share_of_the_weights():
    def epoch(number, lab):
        task, before = Task(Genome(4)), "first.ckpt" if number else None
        task.on_train_end = lambda: held.append(local_tensor(task.net.stem.weight).numel())
        trainer = lab.trainer(max_epochs=number + 1, limit_val_batches=0)
        trainer.fit(task, lab.loader(samples((4, 52), (2, 13))), ckpt_path=before)
        trainer.save_checkpoint("second.ckpt" if number else "first.ckpt")
        return task.state_dict(), held

    held = []
    want = alone(lambda: epoch(0, Lab()) and epoch(1, Lab()))[0]
    assert Lab(2, 2, shard_weights=True, **CONTEXT).run(partial(epoch, 0))[0][1] == [4 * 4 * 7 // 4]
    for lab in (Lab(3, **CONTEXT), Lab(2)):
        assert_same(lab.run(partial(epoch, 1))[0][0], want)


def test_large_gradients_are_summed_in_the_background():
    def scenario(lab):
        net = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.Tanh()) for _ in range(10)))
        net[3][0].weight = net[1][0].weight
        return lab.fit(Task(net), samples((9, 256), (9, 256)), accumulate_grad_batches=2)

    matches_one_device(scenario, shared_memory=False, **CONTEXT)


@pytest.mark.parametrize("options", [{}, {"shard_weights": True}], ids=str)
def test_logits_stay_pending(options, monkeypatch):
    monkeypatch.setattr(heads, "LEAST_CLASSES", 50)
    monkeypatch.setattr(heads, "LEAST_LOGITS", 0)

    def with_loss(reduce):
        def loss(net, batch):
            logits = net(batch[0])
            assert isinstance(logits, Pending) == torch.distributed.is_initialized()
            return reduce(logits, batch[0])

        return training(lambda: nn.Sequential(nn.Embedding(53, 8), nn.Linear(8, 53)), texts(61, 40), loss)

    losses = {
        "ignored": lambda z, x: F.cross_entropy(z.flatten(0, 1), x.masked_fill(x % 4 > 0, -100).flatten()),
        "shifted": lambda z, x: F.cross_entropy(z[:, :-1].transpose(1, 2), x[:, 1:], label_smoothing=0.1),
        "picked": lambda z, x: (z.log_softmax(-1).gather(-1, x[..., None]) + z.gather(-1, x[..., None])).mean(),
        "argmax": lambda z, x: (z.logsumexp(-1) * (z.argmax(-1) % 3)).mean(),
        "built": lambda z, x: z.softmax(-1).square().mean(),
    }
    each_matches_one_device({name: with_loss(each) for name, each in losses.items()}, **CONTEXT, **options)


def test_flex_attention_and_4_bit_layers():
    bnb = pytest.importorskip("bitsandbytes")

    def attention(s, x):
        q, k, v = s.qkv(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        # A CPU has no backward pass for it.
        mixed = flex_attention(
            q.detach(), k.detach(), v.detach(), lambda score, b, h, i, j: score - (h + 1) * (i - j).abs()
        )
        return s.down((mixed + v).transpose(1, 2).flatten(2))

    def quantised():
        layer = bnb.nn.Linear4bit(64, 64)
        layer.support_avx512bf16_for_cpu = False  # That kernel is for inference only.
        return nn.Sequential(nn.Linear(10, 64), layer, nn.Tanh(), nn.Linear(64, 5))

    torch.set_default_dtype(torch.float32)
    data, flags = samples((17, 10), (17, 5)), {"precision": "32-true"}
    scenarios = {
        "flex": training(lambda: Net(attention, qkv=nn.Linear(10, 96), down=nn.Linear(32, 5)), data, **flags),
        "4-bit": training(quantised, data, **flags),
        "4-bit and sharded": training(quantised, data, options={"shard_weights": True}, **flags),
    }
    each_matches_one_device(scenarios, tolerance=1e-4, **CONTEXT)


class Scan(Function):
    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(x.detach().numpy().cumsum(1))

    @staticmethod
    def backward(ctx, grad):
        return grad.flip(1).cumsum(1).flip(1)


def test_a_declared_kernel_moves_the_cut_and_the_plan_names_one_that_gathers():
    def scanning(kernel):
        net = partial(Net, lambda s, x: s.down(kernel.apply(s.up(x))))
        return lambda: net(up=nn.Linear(10, 23), down=nn.Linear(23, 5))

    declared, data = type(Scan)("Declared", (Scan,), {}), samples((17, 10), (17, 5))
    register_rule(declared, "b s f -> b s f", split="b f")

    def printed(lab):
        result = training(scanning(Scan), data, gathers=["Scan"])(lab)
        if lab.mp:
            (plan := lab.last.strategy.plan).save("plan.json")
            assert str(plan) == str(plan_file.read("plan.json")) == str(pickle.loads(pickle.dumps(plan)))
            assert str(plan).splitlines()[1:] == [
                "2 ranks split each sample (context parallelism)",
                "  net.up splits its input of 2×17×10 along axis 1",
                "  net.down splits its input of 2×17×23 along axis 1",
                "  Scan gathers 6.26 kB of split tensors",
            ]
        return result

    each_matches_one_device({"declared": training(scanning(declared), data), "undeclared": printed}, **CONTEXT)


@pytest.mark.parametrize("options", [{}, {"shard_weights": True}], ids=str)
def test_compiled_code_runs_on_the_split_sample(options):
    def compiled(build, data, parts, loss=regression):
        def scenario(lab):
            shapes = []

            def backend(graph, inputs):
                function = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
                return lambda *args: shapes.extend(getattr(each, "shape", ()) for each in args) or function(*args)

            def build_compiled():
                net = build()
                for part in parts(net) if lab.mp else ():
                    part.compile(backend=backend, fullgraph=True)
                return net

            torch.compiler.reset()
            warnings.filterwarnings("error", ".*leaves a use of sharded tensors uncompiled")
            result = training(build_compiled, data, loss, limit_val_batches=0)(lab)
            assert not lab.mp or any(12 in shape for shape in shapes), "No graph got half of the 24 places."
            return result

        return scenario

    def small_genome():
        layers = nn.Sequential(nn.Conv1d(4, 6, 3, padding=1), nn.GroupNorm(2, 6), nn.GELU(), nn.Conv1d(6, 2, 2, 2))
        return Net(lambda s, x: s.layers(x), layers=layers)

    narrow = partial(language_model, heads=1, key_heads=1, head_dim=4)
    scenarios = {
        "a whole network": compiled(small_genome, samples((4, 24), (2, 12)), lambda net: [net]),
        "blocks": compiled(narrow, texts(24, 24), lambda net: net.model.layers, next_tokens),
    }
    each_matches_one_device(scenarios, tolerance=1e-6, **CONTEXT, **options)


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_in_16_bits_the_gradients_are_as_close_to_float64s_as_one_devices(precision):
    def gradients(lab, precision):
        found = []
        narrow = partial(language_model, heads=1, key_heads=1, head_dim=8)
        for build, data, loss in [
            (partial(Genome, 8), samples((4, 64), (2, 16)), regression),
            (narrow, texts(32), next_tokens),
        ]:
            torch.manual_seed(0)
            task = Task(build().bfloat16().float(), loss)
            task.on_after_backward = lambda t=task: found.append(torch.cat([p.grad.flatten() for p in t.parameters()]))
            data = [tuple(t.bfloat16().float() if t.is_floating_point() else t for t in batch) for batch in data]
            lab.trainer(precision=precision, max_steps=1, limit_val_batches=0).fit(task, lab.loader(data))
        return [each.double() for each in found]

    exact, plain = (alone(partial(gradients, Lab(), each)) for each in ("64-true", precision))
    for got, want, usual in zip(
        Lab(2, **CONTEXT).run(lambda lab: gradients(lab, precision))[0], exact, plain, strict=True
    ):
        assert (got - want).norm() <= 1.5 * (usual - want).norm()


def test_ranks_that_split_different_samples_are_an_error():
    def scenario(lab):
        task = Task(mlp(), lambda net, batch: net[1:](batch[0] + rank()).square().mean())
        with pytest.raises(RuntimeError, match="different inputs"):
            lab.fit(task, samples((17, 10), (17, 5)))

    Lab(2, **CONTEXT).run(scenario)


def test_it_says_so_if_nothing_is_split_or_layerwise_is_set():
    def scenario(lab):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            lab.fit(Task(mlp()), options={"min_shard_size": None})
        return [each for each in map(str, caught) if "No sample was split" in each]

    assert len(Lab(2, **CONTEXT).run(scenario)[0]) == 1
    with pytest.raises(ValueError, match="Choose one"):
        HybridParallelStrategy(context_parallel=True, layerwise=True)


def test_advice_chooses_it_for_one_large_sample_and_never_to_split_a_batch():
    advice = advise(Task(Genome(64)), (torch.empty(1, 4, 1 << 20), torch.empty(1, 2, 1 << 18)), 4, link="nvlink")
    model, context = advice.grids
    assert advice.best is context and context.activations < 0.27 * model.activations
    assert advice.arguments == {"model_parallel_size": 4, "context_parallel": True}
    meshes = advise(Task(mlp()), vectors()[0], 2, link="pcie", min_shard_size=0).grids
    assert "context" not in [each.mode for each in meshes]


def test_auto_chooses_it_where_nothing_else_fits_and_keeps_it_on_resuming(monkeypatch):
    link = {name: value for name, value in vars(Machine.of("nvlink")).items() if isinstance(value, float)}
    monkeypatch.setattr(auto, "measure", lambda *_: Machine.of(link | {"memory": 1e6}))
    data = [(torch.randn(1, 4, 4096), torch.randn(1, 2, 1024))]

    def scenario(lab):
        chosen = []
        for ckpt_path, epochs in ((None, 1), ("first.ckpt", 2)):
            trainer = lab.trainer({"model_parallel_size": "auto", "min_shard_size": None}, max_epochs=epochs)
            trainer.fit(Task(Genome(32)), DataLoader(data, batch_size=None), ckpt_path=ckpt_path)
            trainer.save_checkpoint("first.ckpt")
            chosen.append((trainer.strategy.model_parallel_size, len(trainer.strategy.plan.context.layers)))
        return chosen

    assert Lab(2).run(scenario) == [[(2, 1)] * 2] * 2
