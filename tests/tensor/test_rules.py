"""Every rule of the sharded tensor against the same call on whole tensors, with seeded shapes and cuts."""

import gc
import operator
import random
import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from ranks import on_mesh

from lightning_mp._compat.dispatch import OPERATOR_TYPES
from lightning_mp.tensor import dispatch, sharded
from lightning_mp.tensor.containers import tensors_in
from lightning_mp.tensor.context import context_of
from lightning_mp.tensor.cut import Cut, even
from lightning_mp.tensor.descriptions import RULES, functions
from lightning_mp.tensor.fallback import name_of
from lightning_mp.tensor.placement import Replicate, Shard
from lightning_mp.tensor.redistribute import redistribute
from lightning_mp.tensor.rules import filling, pointwise
from lightning_mp.tensor.sharded import full_tensor, wrap

TRIALS = 14
aten = torch.ops.aten


def edited(edit):
    def call(x, y, d):
        x = x * 1
        edit(x, y, d)
        return x

    return call


def index(x, d):
    return torch.tensor([0, x.shape[d] - 1, 0])


def classes(x):
    return torch.arange(x.shape[0] * x.shape[2]).view(x.shape[0], -1) % x.shape[1]


def matrix(y):
    return y[0]


def attention(x, y, d, heads=1, **options):
    q = x[None].repeat_interleave(heads, 1)
    return F.scaled_dot_product_attention(q, y[None], y[None] * 2, enable_gqa=heads > 1, **options)


def multi_head(x, y, d):
    width, weight = x.shape[2], y[0, :1].repeat(3 * x.shape[2], 1)
    options = (None, None, None, False, 0.0, weight[:width], None)
    return F.multi_head_attention_forward(x, x, x, width, 1, weight, *options)


def grouped(x, weights):
    """Its kernel wants half precision, so the values are whole numbers. test_experts.py has the gradients."""
    ends = (torch.arange(1, len(weights) + 1) * len(x) // len(weights)).int()
    x, weights = (t.detach().round().bfloat16().repeat_interleave(8, -1) for t in (x, weights))
    return F.grouped_mm(x, weights.repeat_interleave(8, 1), offs=ends)


def twice(x, d=1):
    return x.repeat_interleave(2, d)


def image(x):
    """With its channels last."""
    return torch.stack([x, x.sin()], 3).contiguous(memory_format=torch.channels_last)


def transposed_3d(x, weight):
    return F.conv_transpose3d(x, weight.transpose(0, 1), stride=2, output_padding=1)


def normed(norm, x, y, **options):
    mean, variance = torch.linspace(0, 1, x.shape[1]), torch.linspace(1, 2, x.shape[1])
    return norm(x, mean, variance, y[0, :, 0], y[0, :, -1], **options), mean, variance


def pooled(x, n):
    names = [f"{kind}_pool{n}d" for kind in ("max", "avg", "adaptive_avg", "adaptive_max")]
    indexed = getattr(F, f"max_pool{n}d")(x, 1, 2, return_indices=True)
    return *(getattr(F, name)(x, 1) for name in names), getattr(F, f"lp_pool{n}d")(x, 2, 1), *indexed


def filled(x, y, d):
    z, zeros = x.new_empty(*x.shape[:2], x.shape[2] + 1), torch.zeros_like(x)
    z[..., 1:].copy_(x)
    z[:, :, :1] = y[:1, :, :1]
    zeros[:, 1:] = y[:, 1:]
    return z, zeros, x.new_empty(size=(2, 3)).zero_()


# Each takes two tensors of one shape with three axes, and an axis.
SHAPES = [
    lambda x, y, d: (x.view(-1), x.reshape(x.shape[0], -1), x.flatten(0, 1), x.reshape(x.shape[::-1])),
    lambda x, y, d: (x.unflatten(d, (2, -1)), x.unflatten(d, (-1, 2))),
    lambda x, y, d: (x.unsqueeze(d).squeeze(d), x.squeeze(), x.flatten().view_as(y), x.mT.reshape_as(y)),
    lambda x, y, d: (x.transpose(0, d), x.swapaxes(d, 1), x.swapdims(d, 2), x.permute(2, 0, 1), x[0].t(), x[0].T),
    lambda x, y, d: (x.movedim(d, 0), x.moveaxis(0, d), torch.permute(x, dims=(1, 0, 2))),
    lambda x, y, d: (x.expand(2, -1, -1, -1), x[:, :1].expand_as(y), x[:1].broadcast_to(y.shape)),
    lambda x, y, d: (x.repeat(1, 2, 1), x.repeat(2, 1, 1, 1), x.tile((2,)), x.repeat_interleave(2, d)),
    lambda x, y, d: (x[1:], x[:, -1], x[..., ::2], x[None, :, None, 1:3], x[:, 5:2], x[-1, ..., None], x[:, :, :1]),
    lambda x, y, d: (x[index(x, 0)], x[:, index(x, 1)], x[y[:, :, 0] > 0.5], x[index(x, 0), index(x, 1)], x[[0]]),
    lambda x, y, d: (x[index(x, 0), :, index(x, 2)], x[..., index(x, 2)], x[y > 0.5], x[0, index(x, 1)], x[True]),
    lambda x, y, d: (x.narrow(d, -1, 1), x.select(d, -1), x.index_select(d, index(x, d))),
    lambda x, y, d: (*x.split(2, d), *x.chunk(3, d), *x.tensor_split(2, d), *x.unbind(d)),
    lambda x, y, d: (*x.split_with_sizes([1, x.shape[d] - 1], d), *torch.split(x, [0, x.shape[d]], dim=d)),
    lambda x, y, d: (torch.cat([x, y], d), torch.concat((y, x, x), d), torch.concatenate([x, y], axis=d)),
    lambda x, y, d: (torch.stack([x, y], d), torch.cat([torch.empty(0), x], d), torch.stack([y, x], -1)),
    lambda x, y, d: F.glu(x, d),
    lambda x, y, d: (aten.view.default(x, [-1]), aten.t.default(x[0]), aten.transpose.int(x, 0, d)),
]
AXES = [
    lambda x, y, d: (x.softmax(d), F.log_softmax(x, dim=d), F.softmin(x, d), x.softmax(d, dtype=torch.float64)),
    lambda x, y, d: (torch.special.softmax(x, d), torch.special.log_softmax(x, d), torch.special.logsumexp(x, d)),
    lambda x, y, d: (x.cumsum(d), x.cumprod(d), x.logcumsumexp(d), x.flip(d), x.flip([0, 2]), x.roll(1, d), x.roll(1)),
    lambda x, y, d: (*x.sort(d), x.argsort(d, descending=True), *x.topk(1, d), x.tril(), x.triu(1)),
    lambda x, y, d: (F.pad(x, (1, 2)), F.pad(x, (0, 0, 1, 0), value=2.0), F.pad(x, (1, 1), "replicate")),
    lambda x, y, d: (
        F.normalize(x, dim=d),
        F.layer_norm(x, x.shape[2:], y[0, 0], y[0, -1]),
        F.rms_norm(x, x.shape[1:]),
    ),
    lambda x, y, d: (x.sum(), x.sum(d), x.mean(), x.mean(d, True), x.sum((0, 2)), x.mean(dim=(0, 1), keepdim=True)),
    lambda x, y, d: (x.amax(d), x.amin(), x.max(), *x.max(d), *x.min(d, True), torch.max(x, y), x.min(y)),
    lambda x, y, d: (x.detach().amax(d), x.detach().max(), x.detach().min(), x.detach().norm(torch.inf)),
    lambda x, y, d: ((x > 0.3).all(), (x > 0.5).any(d), (x > 0.5).sum(), x.argmax(d), x.argmin(), x.argmax(d, True)),
    lambda x, y, d: (x.logsumexp(d), x.prod(d), x.prod(), x.var(d, correction=0), x.std(d, unbiased=False), x.var()),
    lambda x, y, d: (x.norm(), x.norm(1, d), x.norm(dim=(0, 1)), torch.linalg.vector_norm(x, 3, d, True), x.norm(0)),
    lambda x, y, d: (torch.linalg.norm(x[0], 2), x[0].norm("nuc"), torch.linalg.norm(x, dim=d), x.norm(-1)),
    lambda x, y, d: (x.gather(d, y.argsort(d)), torch.gather(x, d, y.argmin(d, True)), x.gather(d, y.argsort(d)[:1])),
    lambda x, y, d: (
        x.scatter(d, y.argsort(d), y),
        x.scatter_add(d, y.argsort(d) // 2, y),
        x.scatter(d, y.argsort(d), 2),
    ),
    lambda x, y, d: (x.scatter_reduce(d, y.argsort(d) // 2, y, "mean"), *torch.broadcast_tensors(x, y[:, :1], y[0, 0])),
    edited(lambda x, y, d: x.scatter_(d, y.argsort(d), y).scatter_add_(d, y.argsort(d), y)),
    edited(lambda x, y, d: x.scatter_reduce_(d, y.argsort(d) // 2, y, "sum", include_self=False)),
    lambda x, y, d: (torch._weight_norm(x, y[:, :1, :1], 0), torch._weight_norm(x, y[:1, :1], 2)),
    lambda x, y, d: (F.nll_loss(x, classes(x)), F.nll_loss(x, classes(x), y[0, :, 0].detach(), ignore_index=0)),
    lambda x, y, d: (
        F.nll_loss(x.log_softmax(1), classes(x), reduction="none"),
        F.rms_norm(x, x.shape[2:], y[0, 0], 1.0),
    ),
]
PRODUCTS = [
    lambda x, y, d: (
        F.linear(x, matrix(y)),
        F.linear(y, matrix(x), y[0, :, 0]),
        F.linear(x[0, 0], matrix(y), x[0, :, 0]),
    ),
    lambda x, y, d: (torch.addmm(y[0, :, 0], x[0], matrix(y).t()), torch.addmm(x[0, :, 0], y[0], matrix(x).T, alpha=2)),
    lambda x, y, d: (x @ y.mT, x @ matrix(y).T, x[0].mm(y[0].T), torch.bmm(y.mT, x), torch.linalg.matmul(x, y[0, 0])),
    lambda x, y, d: (x[:, None] @ y.mT, x[0] @ y.mT, torch.baddbmm(y[:, :, :1], x, y.mT, beta=0.5, alpha=2)),
    lambda x, y, d: (torch.einsum("abc,adc->abd", x, y), torch.einsum("...c,...c->...", x, y), torch.einsum("abc", x)),
    lambda x, y, d: (torch.einsum("abc,dbe->cdea", x, y), torch.einsum("a...,a->...a", x, y[:, 0, 0])),
    lambda x, y, d: (F.embedding(index(x, 1), matrix(x)), F.embedding(index(x, 1)[None], matrix(x), padding_idx=-1)),
    lambda x, y, d: (attention(x, y, d), attention(x, y, d, 2, is_causal=True), attention(y, x, d, 3, scale=0.3)),
    lambda x, y, d: (attention(x, y, d, attn_mask=x[0] @ y[0].T), attention(x, y, d, attn_mask=y @ y.mT)),
    lambda x, y, d: (attention(x, y, d, dropout_p=0.3), attention(x, y, d, 2, dropout_p=0.3, is_causal=True)),
    multi_head,
    lambda x, y, d: (F.cross_entropy(x, classes(x)), F.cross_entropy(x[..., 0], classes(x)[:, 0], reduction="sum")),
    lambda x, y, d: F.cross_entropy(x, classes(x), y[0, :, 0].detach(), label_smoothing=0.2),
    lambda x, y, d: F.cross_entropy(x, classes(x), ignore_index=0, reduction="none", label_smoothing=0.1),
    lambda x, y, d: F.cross_entropy(x, y.softmax(1)),
    lambda x, y, d: (torch.einsum("abc,abd->dc", x, y), torch.einsum("bc,adc->bad", x[0], y)),
    lambda x, y, d: (grouped(x[0], y.mT), grouped(y[0], x.mT)),
    lambda x, y, d: (
        F.embedding_bag(index(x, 1)[None], matrix(x), mode="max"),
        F.embedding_bag(index(x, 1), matrix(x), torch.tensor([0, 1]), mode="sum", per_sample_weights=y[0, 0, [0] * 3]),
        F.embedding(index(x, 1), matrix(x), scale_grad_by_freq=True),
    ),
    lambda x, y, d: x[0].detach().sparse_mask(full_tensor(y)[0].detach().to_sparse(1)).to_dense(),
]
CHANNELS = [
    lambda x, y, d: (F.conv1d(x, y, y[:, 0, 0], padding=1), F.conv1d(y[0], x, padding="same", dilation=2)),
    lambda x, y, d: (F.conv_transpose1d(x, y.transpose(0, 1), y[:, 0, 0], 2), F.conv_transpose1d(y.transpose(0, 1), x)),
    lambda x, y, d: (
        F.conv1d(x, y[0, :, None], y[0, :, 0], groups=x.shape[1]),
        F.conv1d(twice(y), twice(x, 0), groups=2),
    ),
    lambda x, y, d: (F.conv1d(twice(y), x, groups=2), F.conv_transpose1d(y.transpose(0, 1), x, groups=2)),
    lambda x, y, d: (F.conv2d(image(x), image(y), padding=1), F.conv_transpose2d(image(y).transpose(0, 1), image(x))),
    lambda x, y, d: [f(x[..., None, None], y[:, :, :1, None, None]) for f in (F.conv3d, transposed_3d)],
    lambda x, y, d: (
        F.group_norm(x, 2, y[0, :, 0], y[0, :, -1]),
        F.group_norm(image(x), 1),
        F.group_norm(x, x.shape[1]),
    ),
    lambda x, y, d: (*normed(F.batch_norm, x, y, training=True), *normed(F.batch_norm, x, y), F.instance_norm(x)),
    lambda x, y, d: (*normed(F.instance_norm, x, y), F.batch_norm(x, None, None, training=True)),
    lambda x, y, d: (F.pixel_shuffle(twice(image(x)), 2), F.pixel_unshuffle(twice(image(x), 2), 2)),
    lambda x, y, d: (F.interpolate(x, scale_factor=2), F.interpolate(image(x), (3, 5), mode="bicubic")),
    lambda x, y, d: (F.dropout1d(x, 0.4), F.dropout2d(image(x) * 1, 0.4, inplace=True), F.dropout3d(image(x), 0.4)),
    lambda x, y, d: (
        F.dropout1d(x[0], 0.4),
        F.dropout2d(image(x), 0.4, False),
        F.dropout(F.conv2d(image(x), image(y))),
    ),
    lambda x, y, d: [pooled(x[..., None, None][(..., *[0] * (3 - n))], n) for n in (1, 2, 3)],
]
if hasattr(F, "linear_cross_entropy"):
    CHUNKS = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=3, chunking_method=None)
    PRODUCTS += [
        lambda x, y, d: F.linear_cross_entropy(x[0], matrix(y), torch.arange(len(x[0])), label_smoothing=0.1),
        lambda x, y, d: F.linear_cross_entropy(y[0], matrix(x), torch.arange(len(x[0])), options=CHUNKS),
    ]
OTHERS = [
    lambda x, y, d: (x + y[0], y[:, :1] * x, x - y[0, 0, 0], torch.add(x, y, alpha=3), y.div(x, rounding_mode="floor")),
    lambda x, y, d: (torch.where(x > 0.5, y, 0.0), x.where(y > 0.5, y), F.prelu(x - 0.5, y[0, :, 0])),
    lambda x, y, d: (F.prelu(x - 0.5, y[0, :1, 0]), x.masked_fill(y[0] > 0.5, 3), y.masked_fill(x > 0.5, y[0, 0, 0])),
    lambda x, y, d: (x.float(), x.to(y), x.type_as(y.float()), x.type(torch.float32), x.to("cpu", torch.float16)),
    lambda x, y, d: (x.bfloat16(), x.bool(), x.cpu(), x.double(), x.half(), x.int(), x.long(), x.mT.contiguous()),
    lambda x, y, d: (torch.zeros_like(x), torch.ones_like(x), torch.empty_like(x).zero_(), torch.full_like(x, 2)),
    lambda x, y, d: (F.dropout(x, 0.4), F.dropout(x.mT, 0.4), F.dropout(x * 1, 0.5, inplace=True), torch.rand(3)),
    lambda x, y, d: (torch.dropout(x, 0.3, True), F.dropout(x, 0.3, False), torch.rand_like(x), torch.randn_like(x.mT)),
    lambda x, y, d: [getattr(x.detach().clone(), n)() for n in ("normal_", "uniform_", "bernoulli_", "exponential_")],
    lambda x, y, d: [f(x.detach().clone()) for f in (torch.nn.init.kaiming_uniform_, torch.nn.init.normal_)],
    lambda x, y, d: (torch.nn.init.constant_(x.detach().clone(), 2), (x * 1).detach_(), (x * 1).fill_(2)),
    filled,
    edited(lambda x, y, d: x.copy_(y[0])),
    edited(lambda x, y, d: x.select(d, 0).mul_(y.select(d, 0))),
    edited(lambda x, y, d: x.__setitem__((slice(None), slice(1)), y[:, :1])),
    edited(lambda x, y, d: x.__setitem__(y > 0.5, 0)),
    edited(lambda x, y, d: x[..., ::2].mul_(3)),
    edited(lambda x, y, d: x.view(-1)[1:].add_(1)),
    edited(lambda x, y, d: x.diagonal().zero_()),
    edited(lambda x, y, d: x.transpose_(0, d)),
    edited(lambda x, y, d: x.index_add_(d, index(x, d), y.index_select(d, index(x, d)))),
    lambda x, y, d: torch.add(y.detach(), 1, out=x.detach().clone()),
    lambda x, y, d: torch._foreach_addcmul([x.detach(), y.detach()], [y.detach()] * 2, [x.detach()] * 2, 0.5),
    lambda x, y, d: (*torch._foreach_norm([x.detach(), y.detach()]), *torch._foreach_norm([x.detach()], torch.inf)),
    lambda x, y, d: torch.vmap(lambda a, b: a.softmax(-1) * b)(x, y),
    lambda x, y, d: torch.func.grad(lambda a: (a * y).square().sum())(x),
    lambda x, y, d: torch.autograd.grad((x * y).softmax(d).square().sum(), [x, y], create_graph=True),
]


def elementwise(function):
    """With whichever arguments torch accepts."""

    def forms(x, y):
        yield from [(x,), (x, y), (x, y, y * y), (x, 0.4, 0.7), (x, y > 0.5, 2.0), (x > 0.5,), (x > 0.5, y > 0.5)]

    def accepts(args):
        try:
            return isinstance(function(*args), torch.Tensor)
        except (TypeError, RuntimeError):
            return False

    def call(x, y, d):
        place = list(map(accepts, forms(torch.rand(2), torch.rand(2)))).index(True)
        return function(*list(forms(x * 1, y))[place])

    call.__qualname__ = name_of(function)
    return call


_NAMED = " ".join(f"{name} {name}_" for name in pointwise.NAMES)
_OPERATORS = [f for f in RULES if name_of(f).startswith("__") and not re.search("item|matmul", name_of(f))]
ELEMENTWISE = [elementwise(f) for f in (*functions(_NAMED), *_OPERATORS)]
ELEMENTWISE += [elementwise(f) for f in (operator.pow, operator.ipow, operator.abs, operator.neg, operator.pos)]
TABLES = {
    "shapes": SHAPES,
    "axes": AXES,
    "products": PRODUCTS,
    "channels": CHANNELS,
    "others": OTHERS,
    "elementwise": ELEMENTWISE,
}


def some_sharding(chance, group, shape):
    axis = chance.randrange(3)
    owners = [chance.randrange(group.size) for _ in range(shape[axis])]
    pairs = [(i // 2) % group.size for i in range(shape[axis])]
    cut = chance.choice(
        [even(shape[axis], group.size)] * 3 + [Cut(o, group.size) for o in (owners, sorted(owners), pairs)]
    )
    return Shard(group, axis, cut)


def outcome(call, values, shardings, axis):
    """The results and both gradients, or None if torch refuses."""
    leaves = [value.clone().requires_grad_() for value in values]
    operands = [
        t * 1 if s is None else wrap(redistribute(t, Replicate(s.group), s, "test").clone(), s)
        for t, s in zip(leaves, shardings)
    ]
    torch.default_generator.manual_seed(1)  # `torch.manual_seed` formats a traceback for each kind of device
    try:
        results = [full_tensor(t) for t in tensors_in(call(*operands, axis))]
        terms = [(t.double() * torch.randn(t.shape)).sum() for t in results if t.requires_grad]
        grads = torch.autograd.grad(sum(terms), leaves, materialize_grads=True) if terms else ()
    except (RuntimeError, IndexError, ValueError):
        if any(shardings):
            raise
        return None
    for sharding in filter(None, shardings):
        context_of(sharding.group).clear_step_caches()
    return [t.detach() for t in (*results, *grads)]


def try_all(group, calls, trials):
    chance, compared = random.Random(0), set()
    for number, call in enumerate(calls):
        for trial in range(trials):
            shape, axis = [chance.choice([1, 2, 3, 4, 6, 7, 12]) for _ in range(3)], chance.randrange(-3, 3)
            values, first = [torch.rand(shape) * 0.8 + 0.1 for _ in range(2)], some_sharding(chance, group, shape)
            shardings = first, chance.choice([None, first, first, some_sharding(chance, group, shape)])
            want = outcome(call, values, (None, None), axis)
            if want is not None:
                compared.add(number)
                case = f"{call.__qualname__}, line {call.__code__.co_firstlineno}: {shape} {axis} {shardings}"
                try:
                    if trial % 2:  # the call that counts then hits the cache entries that this one adds
                        outcome(call, values[::-1], shardings, axis)
                    got = outcome(call, values, shardings, axis)
                    torch.testing.assert_close(got, want, equal_nan=True)
                except Exception as error:
                    raise AssertionError(f"{case}\n{error}") from error
    return compared


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("table", TABLES)
def test_rules_match_whole_tensors(table, ranks):
    trials = 2 if table == "elementwise" else TRIALS
    compared = on_mesh(ranks, lambda mesh: try_all(mesh.model, TABLES[table], trials))[0]
    assert len(compared) >= len(TABLES[table]) - 12 * (table == "elementwise")  # a few have no derivative


def test_a_cached_call_does_not_outlive_the_values_of_a_tensor():
    def call(x, n):
        size, edges = torch.tensor(n), torch.tensor([1, n])
        moved = x.narrow(1, size, 1), x.select(0, size), x[:, :size], x.reshape(size * 2, -1), x[x[:, 0] < 6 * n]
        return *moved, *x.tensor_split(edges, 1), F.pad(x, (0, size - 1)), x.softmax(size - 1)

    def work(mesh):
        whole, sharding = torch.arange(24.0).view(4, 6), Shard(mesh.model, 1, even(6, 2))
        for n in (1, 2):
            got = call(wrap(sharding.take(whole).clone(), sharding), n)
            torch.testing.assert_close(list(map(full_tensor, got)), list(call(whole, n)))

    on_mesh(2, work)


def test_a_cached_call_holds_none_of_its_tensors():
    def work(mesh):
        sharding, context = Shard(mesh.model, 1, even(4, 2)), context_of(mesh.model)
        for call in (call for name, table in TABLES.items() if name != "elementwise" for call in table):
            values = [torch.rand(4, 4, 4) for _ in range(2)]
            if outcome(call, values, (None, None), 0) is not None:
                outcome(call, values, (sharding, sharding), 0)
        gc.collect()
        assert len(context.call_cache) > 100 and not list(context.live)

    on_mesh(2, work)


def test_a_cached_call_sends_what_a_first_call_does(monkeypatch):
    """Ranks may differ in what they have cached, and the tags must name the call's own tensors."""

    def work(mesh):
        group, context, tags = mesh.model, context_of(mesh.model), []
        context.before_collective = lambda _, tag: tags.append(tag)

        def sent(call, shardings, label):
            monkeypatch.setattr(f"{__name__}.wrap", partial(sharded.wrap, label=label))
            tags.clear()
            outcome(call, values, shardings, 0)
            return tags.copy()

        values, by_axis = [torch.ones(4, 4, 4)] * 2, [Shard(group, axis, even(4, 2)) for axis in (1, 2)]
        calls = [call for name, table in TABLES.items() if name != "elementwise" for call in table]
        for call in [call for call in calls if outcome(call, values, (None, None), 0) is not None]:
            for shardings in [(by_axis[0], None), (None, by_axis[1])]:
                context.call_cache.clear()
                first = sent(call, shardings, "later")
                context.call_cache.clear()
                sent(call, shardings, "earlier")
                assert sent(call, shardings, "later") == first, call.__code__.co_firstlineno

    on_mesh(2, work)


def test_every_rule_is_tried():
    def work(mesh):
        seen, describe = set(), dispatch.describe
        dispatch.describe = lambda func, *args: seen.add(name_of(func)) or describe(func, *args)
        filling.describe = dispatch.describe
        for table in TABLES.values():
            for call in table:
                sharding = Shard(mesh.model, 1, even(4, 2))
                values = [torch.rand(4, 4, 4) for _ in range(2)]
                if outcome(call, values, (None, None), 0) is not None:
                    outcome(call, values, (sharding, sharding), 0)
                else:
                    seen.add(call.__qualname__)
        return seen

    spelt_otherwise = {name_of(f) for f in _OPERATORS} | {"__matmul__", "cuda"}  # torch passes them on as `add`, say
    declared = {f for f in RULES if hasattr(f, "is_opaque") or isinstance(f, OPERATOR_TYPES)}  # by earlier tests
    tested_elsewhere = {"flex_attention", "head", "_snapshot", "reduce_logits", "dequantised", "_scaled_mm"}
    assert {name_of(f) for f in RULES.keys() - declared} - on_mesh(2, work)[0] - spelt_otherwise == tested_elsewhere
