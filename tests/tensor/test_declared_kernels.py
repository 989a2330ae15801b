"""Custom kernels run on shards: by the user's declaration, by ours, or because they are written in plain torch."""

import os
import sys
from dataclasses import replace
from functools import partial
from types import ModuleType

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lab import Lab, Net, Task, each_matches_one_device, matches_one_device, pair, regression, tokens, vectors
from ranks import on_mesh
from torch import nn
from torch.autograd import Function

from lightning_mp import full_tensor, register_rule
from lightning_mp.comm.health import RankError
from lightning_mp.tensor.cut import even
from lightning_mp.tensor.placement import Shard
from lightning_mp.tensor.sharded import wrap

THIRD_PARTY = pytest.mark.skipif("TRITON_INTERPRET" not in os.environ, reason="`make kernels` runs it")
SEEN = []  # the first operand's shape in each call of a kernel


def raw(name, reference, parameters, module=__name__):
    """Returns a Function that needs real, ordinary tensors, as a fused kernel does, and computes `reference`."""

    def forward(ctx, *args):
        tensors = [each for each in args if torch.is_tensor(each)]
        assert all(type(each) in (torch.Tensor, nn.Parameter) for each in tensors) and tensors[0].data_ptr()
        SEEN.append(tensors[0].shape)
        with torch.enable_grad():
            ctx.leaves = [a.detach().requires_grad_(a.is_floating_point()) if torch.is_tensor(a) else a for a in args]
            ctx.results = reference(*ctx.leaves)
        return tuple(y.detach() for y in ctx.results) if isinstance(ctx.results, tuple) else ctx.results.detach()

    def backward(ctx, *grads):
        torch.autograd.backward(ctx.results, grads)
        return tuple(getattr(each, "grad", None) for each in ctx.leaves)

    scope = {"inner": forward}
    exec(f"def forward(ctx, {parameters}): return inner(ctx, {parameters.replace('=None', '')})", scope)
    passes = {"forward": staticmethod(scope["forward"]), "backward": staticmethod(backward)}
    return type(Function)(name, (Function,), {**passes, "__module__": module})


def fit_on_shards(build, axis, whole, data=None, loss=regression, **options):
    """Returns a scenario that also checks that the kernel's last call got a part of `axis`."""

    def scenario(lab):
        result = lab.fit(Task(build(), loss), data, options=options, limit_val_batches=0)
        assert (SEEN[-1][axis] < whole) == (lab.peers > 1), lab.mp and str(lab.last.strategy.plan)
        return result

    return scenario


def gated(kernel):
    return pair(lambda s, x: s.down(kernel(s.gate(x), s.up(x))), gate=nn.Linear(10, 23))


def softened(x, sharpness):
    SEEN.append(x.shape)
    scale = torch.from_numpy(np.tanh(x.detach().cpu().numpy())).to(x.device)
    return x * scale * sharpness


@torch.library.custom_op("tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    SEEN.append(x.shape)
    return x * 2


doubled.register_autograd(lambda ctx, grad: grad * 2)


def users_kernels():
    gate = raw("Gate", lambda a, b: a.tanh() * b, "a, b")
    scan = raw("Scan", lambda x, gain, shift: x.cumsum(1) * gain + shift[:, None], "x, gain, shift")
    both = raw("Both", lambda x: (x.sin(), x.square().sum(1)), "x")
    register_rule(gate.apply, "... f, ... f -> ... f", split="... f")
    register_rule(scan, "b s h d, d, h -> b s h d", split="b h")
    register_rule(both, "b s f -> b s f, b f", split="f")
    register_rule(softened, "... f -> ... f", split="f")

    register_rule(doubled, "... -> ...", split="...")

    def by_heads():
        parts = {"gain": nn.Parameter(torch.rand(4)), "shift": nn.Parameter(torch.rand(7))}
        forward = lambda s, x: s.down(scan.apply(s.up(x).unflatten(-1, (7, 4)), s.gain, s.shift).flatten(2))  # noqa: E731
        return Net(forward, up=nn.Linear(10, 28), down=nn.Linear(28, 5), **parts)

    def two_results(s, x):
        each, total = both.apply(s.up(x))
        return s.down(each + total[:, None])

    def blocks():
        return nn.Sequential(
            *(nn.Sequential(gated(lambda *x: gate.apply(*x)), nn.Linear(5, 10)) for _ in range(2)), nn.Linear(10, 5)
        )

    sequences = vectors((3, 10), (3, 5))
    return {
        "a Function": fit_on_shards(partial(gated, lambda *x: gate.apply(*x)), -1, 23),
        "shared weights": fit_on_shards(by_heads, 2, 7, sequences),
        "two results": fit_on_shards(partial(pair, two_results), -1, 23, sequences),
        "a function": fit_on_shards(partial(pair, lambda s, x: s.down(softened(sharpness=2.0, x=s.up(x)))), -1, 23),
        "an operator": fit_on_shards(partial(pair, lambda s, x: s.down(doubled(s.up(x)).tanh())), -1, 23),
        "recomputed": fit_on_shards(blocks, -1, 23, activation_checkpointing=True),
    }


@pytest.mark.parametrize(
    "mp, dp, options",
    [(3, 1, {}), (2, 2, {"shard_weights": True}), pytest.param(2, 1, {}, marks=pytest.mark.cuda)],
    ids=str,
)
def test_declared_kernels_run_on_shards(mp, dp, options):
    each_matches_one_device(users_kernels(), mp, dp, **options)


def test_a_kernel_that_draws_or_edits_a_replicated_operand_gets_gathered_tensors():
    def counting(x, counts):
        counts.detach().add_(x.detach().sum(0))
        return x * 2

    noisy, counts = raw("Noisy", lambda x: F.dropout(x, 0.3), "x"), raw("Counts", counting, "x, counts")
    register_rule(noisy, "b f -> b f", split="f")
    register_rule(counts, "b f, f -> b f", split="f")

    def scenario(lab):
        net = pair(lambda s, x: s.down(counts.apply(noisy.apply(s.up(x)), s.counts)))
        net.register_buffer("counts", torch.zeros(23))
        return lab.fit(Task(net))

    matches_one_device(scenario)


def test_a_function_that_uses_a_weight_of_its_own_gets_gathered_tensors():
    def scenario(lab):
        activation = nn.PReLU()
        declared = register_rule(activation.forward, "... f -> ... f", "... f")
        return lab.fit(Task(pair(lambda s, x: s.down(declared(s.up(x))), activation=activation)))

    matches_one_device(scenario)


def test_a_declaration_is_checked_for_each_axis_that_an_argument_names():
    def scenario(lab):
        softmax = register_rule(lambda x, dim: x.softmax(dim), "b f -> b f", "f")
        with pytest.raises(RankError, match="is false"):
            lab.fit(Task(pair(lambda s, x: s.down(softmax(softmax(s.up(x), 0), 1)))))

    Lab(2).run(scenario)


FALSE = {
    "result 1 is off": lambda x: x * x.square().mean(-1, keepdim=True).rsqrt(),
    "gradient of tensor 1 is off": lambda x: x + (x.sum(-1, keepdim=True) - x.detach().sum(-1, keepdim=True)),
    "it raises": lambda x: x.view(len(x), 8, 512).tanh().flatten(1),
    "other shapes": lambda x: x[:, :1].expand(-1, 4096) * 1,
}


@pytest.mark.parametrize("precision", ["64-true", "bf16-mixed"])
def test_a_false_declaration_is_an_error_that_names_it(precision):
    """The axis is long, so that a shard's norm is within rounding of the full one."""

    def scenario(lab):
        torch.set_default_dtype(torch.float32)
        for problem, reference in FALSE.items():
            kernel = register_rule(raw("Wrong", reference, "x"), "b f -> b f", split="f")
            parts = {"up": nn.Linear(10, 4096), "down": nn.Linear(4096, 5)}
            net = Net(lambda s, x, kernel=kernel: s.down(kernel.apply(s.up(x.to(s.up.weight.dtype)))).double(), **parts)
            with pytest.raises(RankError, match=f"for Wrong is false: on shards.*{problem}"):
                lab.fit(Task(net), precision=precision)

    Lab(2).run(scenario)


def test_a_false_declaration_is_found_once_its_operands_are_no_longer_zeros():
    def scenario(lab):
        kernel = register_rule(raw("Late", lambda x: x + x.square().sum(-1, keepdim=True), "x"), "b f -> b f", "f")
        net = pair(lambda s, x: s.down(kernel.apply(s.up(x))))
        nn.init.zeros_(net.up.weight), nn.init.zeros_(net.up.bias)
        with pytest.raises(RankError, match="for Late is false"):
            lab.fit(Task(net))

    Lab(2).run(scenario)


@pytest.mark.parametrize(
    "signature, split, problem",
    [
        ("b f", "f", 'one "->"'),
        ("b f -> b g", "b", 'no operand has the axis "g"'),
        ("b f -> b", "f", "which a result lacks"),
        ("b f -> b f", "", "at least one axis"),
        ("b (h d) -> b", "b", "different names"),
    ],
)
def test_a_signature_that_cannot_be_used_says_why(signature, split, problem):
    with pytest.raises(ValueError, match=problem):
        register_rule(lambda x: x, signature, split)


def test_a_signature_that_does_not_fit_the_call_is_an_error():
    def scenario(lab):
        kernel = register_rule(raw("Short", torch.tanh, "x"), "b s f -> b s f", "f")
        with pytest.raises(Exception, match=r"Short.*does not fit tensors of the shapes \[\(12, 23\)\]"):
            lab.fit(Task(pair(lambda s, x: s.down(kernel.apply(s.up(x))))))

    Lab(2).run(scenario)


# The kernels of other packages, by stand-ins with their names and parameters


def attend(q, k, v, dropout_p, alibi_slopes):
    q, k, v = (each.transpose(-2, -3) for each in (q, k, v))
    bias = alibi_slopes[:, None, None] * torch.arange(k.shape[-2]).to(q)
    return F.scaled_dot_product_attention(q, k, v, bias, dropout_p, enable_gqa=True).transpose(-2, -3)


def rotate(q, k, cos, sin):
    return tuple(each * cos + each.flip(-1) * sin for each in (q, k))


def attention_net(key_heads, p=0.0, packed=False):
    flash = raw("FlashAttnFunc", attend, "q, k, v, dropout_p, alibi_slopes")
    varlen = raw(
        "FlashAttnVarlenQKVPackedFunc",
        lambda qkv, lengths, slopes: attend(
            *qkv.view(len(lengths) - 1, -1, *qkv.shape[1:]).unbind(2), 0.0, slopes
        ).flatten(0, 1),
        "qkv, cu_seqlens, alibi_slopes",
    )
    rope = raw("LigerRopeFunction", rotate, "q, k, cos, sin")

    def forward(s, x):
        q, k, v = (layer(x).unflatten(-1, (-1, 4)) for layer in (s.q, s.k, s.v))
        angles, slopes = torch.arange(12.0).view(1, 3, 4), torch.linspace(0, 1, 6)
        q, k = (
            each.transpose(1, 2)
            for each in rope.apply(q.transpose(1, 2), k.transpose(1, 2), angles.cos(), angles.sin())
        )
        if packed:
            y = varlen.apply(torch.stack([q, k, v], 2).flatten(0, 1), torch.arange(len(x) + 1) * 3, slopes)
            return s.out(y.view(len(x), 3, 24))
        return s.out(flash.apply(q, k, v, p, slopes).flatten(2))

    keys = {name: nn.Linear(10, 4 * key_heads) for name in "kv"}
    return Net(forward, q=nn.Linear(10, 24), **keys, out=nn.Linear(24, 5))


def scan(u, delta, A, B, C, D, z, delta_bias, delta_softplus):
    delta, state, outputs = F.softplus(delta + delta_bias[:, None]), 0, []
    for t in range(u.shape[-1]):
        state = (delta[..., t, None] * A).exp() * state + (delta * u)[..., t, None] * B[:, None, :, t]
        outputs.append((state * C[:, None, :, t]).sum(-1))
    return (torch.stack(outputs, -1) + u * D[:, None]) * F.silu(z)


def mamba_net():
    def block(xz, w, b, of_x, of_delta, of_out, bias, A, D, delta_bias):
        x, z = xz.chunk(2, 1)
        x = F.silu(F.conv1d(x, w, b, padding=2, groups=len(w))[..., :3])
        low, B, C = (of_x @ x).split([2, 3, 3], 1)
        return F.linear(scan(x, of_delta @ low, A, B, C, D, z, delta_bias, True).mT, of_out, bias)

    package = sys.modules["mamba_ssm.stand_in"] = ModuleType("mamba_ssm.stand_in")
    package.SelectiveScanFn = raw("SelectiveScanFn", scan, "u, delta, A, B, C, D, z, delta_bias, delta_softplus")
    names = "xz, conv1d_weight, conv1d_bias, x_proj_weight, delta_proj_weight, out_proj_weight, out_proj_bias, A, D"
    fused = raw("MambaInnerFn", block, f"{names}, delta_bias", package.__name__)

    def forward(s, x):
        xz = (s.up.weight @ x.flatten(0, 1).t()).unflatten(1, x.shape[:2]).transpose(0, 1)
        weights = s.conv.weight, s.conv.bias, s.of_x.weight, s.of_delta.weight, s.out.weight, s.out.bias
        return fused.apply(xz, *weights, -s.A.exp(), s.D, s.of_delta.bias)

    layers = {"up": nn.Linear(10, 28, False), "of_x": nn.Linear(14, 8, False), "of_delta": nn.Linear(2, 14)}
    others = {"A": nn.Parameter(torch.rand(14, 3)), "D": nn.Parameter(torch.rand(14))}
    return Net(forward, **layers, conv=nn.Conv1d(14, 14, 3, groups=14), out=nn.Linear(14, 5), **others)


@pytest.mark.parametrize("mp", [2, 3])
def test_attention_and_scans_of_other_packages_need_no_declaration(mp):
    data = vectors((3, 10), (3, 5))
    scenarios = {f"{n} key heads": fit_on_shards(partial(attention_net, n), 2, 6, data) for n in (6, 3, 2, 1)}
    scenarios["packed"] = fit_on_shards(partial(attention_net, 6, packed=True), 2, 6, data)
    scenarios["mamba"] = fit_on_shards(mamba_net, 1, 14, data)
    each_matches_one_device(scenarios, mp)


def test_attention_with_its_own_dropout_stays_on_shards():
    assert len(Lab(2).run(fit_on_shards(partial(attention_net, 6, p=0.2), 2, 6, vectors((3, 10), (3, 5))))) == 2


def test_a_known_name_on_another_kernel_gets_gathered_tensors():
    kernel = raw("LigerSiLUMulFunction", lambda a, b: a.softmax(-1) * b, "a, b")
    matches_one_device(lambda lab: lab.fit(Task(gated(lambda *x: kernel.apply(*x)))))


@THIRD_PARTY
@pytest.mark.parametrize("z_scale, reduction", [(0.0, "mean"), (0.1, "mean"), (0.0, "none")])
def test_ligers_own_kernels_in_tritons_interpreter(z_scale, reduction):
    swiglu = pytest.importorskip("liger_kernel.ops.swiglu").LigerSiLUMulFunction
    from liger_kernel.ops.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyFunction as Loss

    def loss(s, batch):
        x, y = s.table(batch[0]).flatten(0, 1), batch[0].roll(1).flatten()
        hidden = s.down(swiglu.apply(s.gate(x), s.up(x)))
        y, weights = y.masked_fill(y % 3 == 0, -100), torch.linspace(0.5, 2, 53) if z_scale else None
        return Loss.apply(hidden, s.head.weight, y, None, weights, -100, z_scale, 0.1, reduction)[0].mean()

    def scenario(lab):
        torch.set_default_dtype(torch.float32)
        layers = {name: nn.Linear(8, 24) for name in ("gate", "up")} | {"down": nn.Linear(24, 8)}
        net = Net(None, table=nn.Embedding(53, 8), **layers, head=nn.Linear(8, 53, bias=False))
        result = lab.fit(Task(net, loss), tokens(length=2, steps=2), precision="32-true")
        assert not lab.mp or reduction == "none" or all(each.paired for each in lab.last.strategy.plan.choices[1:])
        return result

    matches_one_device(scenario, tolerance=1e-5)


# Functions in plain torch


class Reversed(Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, grad: -grad)


class Clipped(Function):
    """Its backward pass mixes the features."""

    @staticmethod
    def forward(x, limit):
        return x.tanh(), x > 0

    @staticmethod
    def setup_context(ctx, inputs, outputs):
        ctx.save_for_backward(outputs[0])
        ctx.mark_non_differentiable(outputs[1])
        ctx.limit = inputs[1]

    @staticmethod
    def backward(ctx, grad, _):
        grad = grad * (1 - ctx.saved_tensors[0].square())
        return grad * (ctx.limit / grad.norm(dim=-1, keepdim=True)).clamp(max=1), None


class Rounded(Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ (weight * 8).round().t() / 8

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight, grad.t() @ x


def with_a_penalty(net, batch):
    x = batch[0].clone().requires_grad_()
    return torch.autograd.grad(net(x).square().sum(), x, create_graph=True)[0].square().mean()


@pytest.mark.parametrize("mp", [3, pytest.param(2, marks=pytest.mark.cuda)])
def test_a_function_in_plain_torch_needs_no_declaration(mp):
    def paired(forward, loss=regression):
        def scenario(lab):
            result = lab.fit(Task(pair(forward), loss), limit_val_batches=float(loss is regression))
            plan = lab.mp and lab.last.strategy.plan
            assert not lab.mp or (all(each.paired for each in plan.choices) and not plan.custom_gathers), plan
            return result

        return scenario

    scenarios = {
        "an operand returned": paired(lambda s, x: s.down(Reversed.apply(s.up(x)).tanh())),
        "two results": paired(lambda s, x: s.down(torch.mul(*Clipped.apply(s.up(x), 0.01)))),
        "layers": paired(lambda s, x: Rounded.apply(Rounded.apply(x, s.up.weight).tanh(), s.down.weight)),
        "twice differentiated": paired(lambda s, x: s.down(Rounded.apply(x, s.up.weight).tanh()), with_a_penalty),
    }
    each_matches_one_device(scenarios, mp)


def test_a_float8_product_runs_on_shards_of_16():
    def work(mesh):
        a, b = (torch.randn(shape).to(torch.float8_e4m3fn) for shape in ((16, 64), (32, 64)))
        options = {
            "scale_a": torch.tensor(0.5).float(),
            "scale_b": torch.tensor(3.0).float(),
            "out_dtype": torch.float32,
        }
        want, group = torch._scaled_mm(a, b.t(), **options), mesh.model
        for axis, collectives in ((0, 0), (1, 1)):
            sharding, before = Shard(group, axis, even(b.shape[axis], 2)), group.collectives
            got = torch._scaled_mm(a, wrap(sharding.take(b).clone(), sharding).t(), **options)
            assert group.collectives == before + collectives
            torch.testing.assert_close(full_tensor(got), want)

    on_mesh(2, work)


def test_mambapys_scan_runs_on_shards():
    from mambapy.mamba import Mamba, MambaConfig

    def scenario(lab):
        net = Mamba(MambaConfig(d_model=10, n_layers=1, d_state=4, dt_rank=2))
        result = lab.fit(Task(net), vectors((5, 10), (5, 10), steps=2))
        assert not lab.mp or not lab.last.strategy.plan.custom_gathers, lab.last.strategy.plan
        assert not lab.mp or all(each.paired for each in lab.last.strategy.plan.choices), lab.last.strategy.plan
        return result

    matches_one_device(scenario, tolerance=1e-6)  # It keeps two weights in float32.


@THIRD_PARTY
@pytest.mark.parametrize("recipe, emulate", [("tensorwise", True), ("rowwise", True), ("tensorwise", False)])
def test_torchaos_float8_layers_are_sharded_and_scale_as_one_device_does(recipe, emulate):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    def scenario(lab):
        torch.set_default_dtype(torch.float32)
        net = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 16))
        convert_to_float8_training(net, config=replace(Float8LinearConfig.from_recipe_name(recipe), emulate=emulate))
        data = [tuple(each.float() for each in batch) for batch in vectors((4, 16), (4, 16), steps=2)]
        result = lab.fit(Task(net), data, precision="32-true")
        plan = lab.mp and lab.last.strategy.plan
        assert not lab.mp or all(each.paired for each in plan.choices), plan
        return result

    matches_one_device(scenario, tolerance=1e-5)
