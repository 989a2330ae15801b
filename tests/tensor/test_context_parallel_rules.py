"""Calls on a split sample against the same calls on whole tensors, with seeded shapes, cuts and arguments."""

import random
import weakref

import pytest
import test_rules
import torch
import torch.nn.functional as F
from ranks import on_mesh
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

from lightning_mp.tensor.containers import tensors_in
from lightning_mp.tensor.context import Census, context_of
from lightning_mp.tensor.context_parallel.rules import SAMPLE_RULES
from lightning_mp.tensor.cut import adjacent, even
from lightning_mp.tensor.fallback import name_of
from lightning_mp.tensor.placement import Replicate, Shard
from lightning_mp.tensor.redistribute import redistribute
from lightning_mp.tensor.saving import NotSaving
from lightning_mp.tensor.sharded import ShardedTensor, full_tensor, wrap


def splitting(mesh):
    context = context_of(mesh.model)
    context.sample_group, context.census = mesh.model, Census()
    return context


@pytest.mark.parametrize("table", [name for name in test_rules.TABLES if name != "elementwise"])
def test_the_usual_rules_match_whole_tensors_when_the_cut_may_move(table):
    def work(mesh):
        context = splitting(mesh)
        return test_rules.try_all(mesh.model, test_rules.TABLES[table], 8), context.sample_group.size

    assert len(on_mesh(2, work)[0][0]) == len(test_rules.TABLES[table])


class Dice(random.Random):
    """Draws a call's arguments. Its `weight`s are leaves, whose gradients are compared too."""

    def __init__(self, seed):
        super().__init__(seed)
        self.leaves, self._stream = [], torch.Generator().manual_seed(seed)

    def pick(self, *options):
        return self.choice(options)

    def each(self, count, *options):
        return [self.choice(options) for _ in range(count)]

    def weight(self, *shape):
        self.leaves.append(torch.randn(shape, generator=self._stream).requires_grad_())
        return self.leaves[-1]

    def indices(self, size, *shape):
        return torch.randint(size, shape, generator=self._stream)


# Each takes a tensor (batch, 6 channels, places ...) that is split along one of its places, and the dice.


def convolved(x, d):
    n, groups = x.ndim - 2, d.pick(1, 2)
    weight, bias = d.weight(4, 6 // groups, *d.each(n, 1, 2, 3, 4)), d.weight(4) if d.random() < 0.5 else None
    stride, padding = d.pick((1, "same"), (2, "valid"), (d.each(n, 1, 2), d.each(n, 0, 1, 5)))
    return getattr(F, f"conv{n}d")(x, weight, bias, stride, padding, d.each(n, 1, 2), groups)


def transposed(x, d):
    n, strides = x.ndim - 2, d.each(x.ndim - 2, 1, 2, 3)
    options = {"padding": d.each(n, 0, 1, 2), "output_padding": [d.randrange(each) for each in strides]}
    weight = d.weight(6, 2, *d.each(n, 1, 2, 3))
    return getattr(F, f"conv_transpose{n}d")(
        x, weight, d.weight(4), strides, **options, groups=2, dilation=d.pick(1, 2)
    )


def pooled(x, d):
    n, kernel = x.ndim - 2, d.each(x.ndim - 2, 1, 2, 3, 5)
    options = {
        "stride": d.each(n, 1, 2),
        "padding": [d.randint(0, k // 2) for k in kernel],
        "ceil_mode": d.pick(False, True),
    }
    largest = getattr(F, f"max_pool{n}d")(x, kernel, dilation=d.pick(1, 2), **options)
    means = getattr(F, f"avg_pool{n}d")(x, kernel, count_include_pad=d.pick(False, True), **options)
    return largest, means, getattr(F, f"max_pool{n}d")(x, 2), getattr(F, f"adaptive_avg_pool{n}d")(x, 1)


def resized(x, d):
    mode = d.pick("nearest", "nearest-exact", {3: "linear", 4: d.pick("bilinear", "bicubic"), 5: "trilinear"}[x.ndim])
    factors = d.each(x.ndim - 2, 1, 2, 4)
    sizes = [factor * size for factor, size in zip(factors, x.shape[2:])]
    return F.interpolate(x, scale_factor=factors, mode=mode), F.interpolate(x, sizes, mode=mode)


def shuffled(x, d):
    large = F.pixel_shuffle((x if x.ndim > 3 else x[..., None])[:, :4].movedim(1, -3), 2)
    return large, F.pixel_unshuffle(large, 2)


def padded(x, d):
    amounts = d.each(2 * x.ndim - 4, 0, 1)
    others = [F.pad(x, amounts, mode) for mode in ("reflect", "replicate", "circular")]
    return *others, F.pad(x, d.each(2 * x.ndim - 4, 0, 2, 9), value=3.0)


def shifted(x, d):
    axes = list(range(2, x.ndim))
    return x.roll(d.each(len(axes), -20, -1, 0, 3), axes) + x, x[:, :, 1:] - x[:, :, :-1]


def normed(x, d):
    statistics, weights = [[torch.zeros(6), torch.ones(6)] for _ in range(2)], (d.weight(6), d.weight(6))
    trained = F.batch_norm(x, *statistics[0], *weights, True), F.instance_norm(x, *statistics[1], weights[0])
    frozen = F.batch_norm(x, *(each.clone() for each in statistics[0]), *weights)
    return F.group_norm(x + 50, d.pick(1, 2, 6), *weights), F.group_norm(x, 3), *trained, frozen, statistics


def dropped(x, d):
    by_channel = getattr(F, f"dropout{x.ndim - 2}d")
    moved = F.dropout(x.cumsum(2), 0.3), F.dropout(convolved(x, d), 0.3), F.dropout(normed(x, d)[0], 0.3)
    if x.ndim == 3:  # Kernels choose their result's format by the strides of axes with one element too.
        for image in (
            x[..., None],
            x[:, :, None],
            x[0, ..., None].expand(-1, -1, 2).movedim(0, -1).clone().movedim(-1, 0)[None],
        ):
            moved += F.dropout(F.conv2d(image, d.weight(4, 6, 3, 3), padding=1)), F.dropout(F.group_norm(image, 2))
    return by_channel(x, 0.4), by_channel(x * 1, 0.4, inplace=True), by_channel(x, 0.4, False), *moved


def thinned(x, d):
    x = x[(..., *[slice(None, None, 2)] * (x.ndim - 2))]
    frozen = F.batch_norm(x, torch.zeros(6), torch.ones(6))
    return (
        frozen,
        F.group_norm(x, 2),
        getattr(F, f"conv{x.ndim - 2}d")(x, d.weight(4, 6, *[d.pick(1, 2)] * (x.ndim - 2))),
    )


def transformed(x, d):
    one = [getattr(torch.fft, f"{kind}fft")(x, dim=2) for kind in ("", "i", "r", "ir", "h", "ih")]
    two = [getattr(torch.fft, f"{kind}fft2")(x[:, :, None]) for kind in ("", "i", "r", "ir", "h", "ih")]
    all_places = [getattr(torch.fft, f"{k}fftn")(x, x.shape[2:]) for k in ("", "i", "r", "ir", "h", "ih")]
    polar = torch.polar(x.abs(), x) + torch.complex(x, x * 2)
    results = *one, *two, *all_places, torch.fft.fftshift(x, 2), torch.fft.ifftshift(x, -1), polar, polar.angle()
    return [(each + 1).abs() for each in results]


def losses(x, d):
    options, p, target = {"reduction": d.pick("none", "sum", "mean")}, x.sigmoid(), d.weight(*x.shape).sigmoid()
    plain = (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.poisson_nll_loss, F.binary_cross_entropy)
    classes, weight = d.indices(6, len(x), *x.shape[2:]), d.pick(None, torch.linspace(1, 2, 6))
    return (
        *(loss(p, target, **options) for loss in plain),
        F.binary_cross_entropy_with_logits(x, p.detach(), pos_weight=torch.linspace(1, 2, x.shape[-1]), **options),
        F.kl_div(x, target, reduction="batchmean"),
        F.cross_entropy(x, classes, weight, ignore_index=2, label_smoothing=d.pick(0, 0.1), **options),
        F.cross_entropy(x, target, weight, **options),
        F.nll_loss(x.contiguous(), classes, weight, **options),
    )


# These take a tensor (batch, tokens, 12 features) that is split by tokens.


def attended(x, d):
    heads, key_heads = d.pick((1, 1), (2, 1), (2, 2), (3, 1), (6, 2), (6, 3), (6, 6))
    q, k, v = (
        F.linear(x, d.weight(4 * n, 12)).unflatten(-1, (n, 4)).transpose(1, 2) for n in (heads, key_heads, key_heads)
    )
    length, options = x.shape[1], {"enable_gqa": True, "dropout_p": d.pick(0.0, 0.0, 0.2)}
    window = (torch.arange(length)[:, None] - torch.arange(length)).abs() < 3
    masks = window, d.weight(heads, length, length), d.indices(9, len(x), 1, 1, length) > 0
    others = [F.scaled_dot_product_attention(q, k, v, mask, **options) for mask in masks]
    fewer_keys = F.scaled_dot_product_attention(q, k[:, :, :-2], v[:, :, :-2], is_causal=True, **options)
    causal = F.scaled_dot_product_attention(q, k, v, is_causal=True, **options)
    by_hand = (q @ k[:, :1].mT).softmax(-1) @ v[:, :1]
    broadcast = F.scaled_dot_product_attention(q, k[:, :1], v[:, :1], is_causal=True)
    return F.dropout(causal, 0.2), broadcast, *others, fewer_keys, by_hand, k.mT @ v


def on_edges(x, d):
    nodes, edges = x.shape[1], d.randint(20, 40)
    sources, targets = d.indices(nodes, edges), d.indices(nodes, edges)
    sent, spread = x[:, sources] * x.index_select(1, targets), targets[:, None].expand(len(x), -1, 12)
    sums = torch.zeros_like(x).index_add(1, targets, sent, alpha=2), x.new_ones(x.shape).index_add_(1, targets, sent)
    scattered = x.scatter_add(1, spread, sent), x.new_zeros(x.shape).scatter_add_(1, spread, sent)
    return *sums, *scattered, x[..., d.indices(nodes, 3, edges), :], F.embedding(x.argmax(-1), d.weight(12, 3))


def of_pairs(x, d):
    z = x[:, :, None] * x[:, None].cos()
    cross = torch.linalg.cross(x[..., :3], x[..., 3:6], dim=-1).cross(x[..., 6:9], dim=2)
    return torch.einsum("bikc,bjkc->bijc", z, z.sin()) + z.transpose(1, 2), z.mean(1), torch.cdist(x, x * 2), cross


def along_the_tokens(x, d):
    grid = (x[..., :2] / 3)[:, :, None]
    sampled = F.grid_sample(x[:, None], grid, align_corners=False)
    return x.softmax(1), x.flip(1), x[:, d.randint(0, 3) :: 2] * 2, torch.cat([d.weight(len(x), 1, 12), x], 1), sampled


def outcome(call, shape, sharding, seed, twice=False):
    """Returns the results and the gradients. With `twice`, those of the gradients' squares."""
    dice = Dice(seed)
    x = dice.weight(*shape)
    axes = list(range(x.ndim))
    order = dice.pick(axes, [0, *axes[2:], 1], dice.sample(axes, len(axes)))  # in memory
    x = x.permute(order).clone(memory_format=torch.contiguous_format).movedim(axes, order)
    if sharding is not None:
        x = wrap(redistribute(x, Replicate(sharding.group), sharding, "test").clone(), sharding)
    torch.default_generator.manual_seed(1)
    results = [full_tensor(F.dropout(each)) for each in tensors_in(call(x, dice))]  # Its mask shows the memory order.
    loss = sum((each * torch.randn(each.shape)).sum() for each in results if each.requires_grad)
    if twice:
        grads = torch.autograd.grad(loss, dice.leaves, create_graph=True, materialize_grads=True)
        loss = sum((each + dice.leaves[0].sum()).square().sum() for each in grads)
    return [each.detach() for each in (*results, *torch.autograd.grad(loss, dice.leaves, materialize_grads=True))]


ON_GRIDS = [
    convolved,
    transposed,
    pooled,
    resized,
    shuffled,
    padded,
    shifted,
    normed,
    dropped,
    thinned,
    transformed,
    losses,
]
ON_TOKENS = [attended, on_edges, of_pairs, along_the_tokens]


def cases(group, trials):
    chance = random.Random(0)
    for call in (*ON_GRIDS, *ON_TOKENS):
        for seed in range(trials):
            shape, axis = [chance.choice([1, 2]), chance.randint(24, 31), 12], 1
            if call in ON_GRIDS:
                shape = [shape[0], 6, *chance.choices([9, 10], k=chance.randint(1, 3))]
                shape[axis := chance.randrange(2, len(shape))] = chance.randint(24, 31)
            uneven = adjacent(*[4] * (group.size - 1), shape[axis] - 4 * (group.size - 1))
            yield call, shape, Shard(group, axis, chance.choice([even(shape[axis], group.size), uneven])), seed


@pytest.mark.parametrize("ranks", [2, 3])
def test_calls_along_the_split_axis_match_whole_tensors_and_gather_nothing(ranks):
    def work(mesh):
        context, tried = splitting(mesh), set()
        for func, rule in SAMPLE_RULES.items():
            SAMPLE_RULES[func] = lambda call, *a, rule=rule, **k: tried.add(name_of(call.func)) or rule(call, *a, **k)
        for call, shape, sharding, seed in cases(mesh.model, 12):
            case = f"{call.__name__} {shape} {sharding} {seed}"
            got, want = (outcome(call, shape, each, seed) for each in (sharding, None))
            torch.testing.assert_close(got, want, msg=lambda text, case=case: f"{case}\n{text}")
            assert (
                set(context.census.gathers) <= {"__getitem__"}
                if call in (thinned, along_the_tokens)
                else not context.census.gathers
            ), case
            context.census.gathers.clear()
            context.clear_step_caches()
        return set(map(name_of, SAMPLE_RULES)) - tried

    assert on_mesh(ranks, work)[0] == {"reduce_logits", "select"}  # Other tests have these.


def test_gradients_of_gradients():
    def work(mesh):
        context = splitting(mesh)
        for call, shape, sharding, seed in cases(mesh.model, 2):
            if call in (convolved, transposed, shifted, normed, attended, on_edges):
                with sdpa_kernel(SDPBackend.MATH):
                    got, want = (outcome(call, shape, each, seed, twice=True) for each in (sharding, None))
                torch.testing.assert_close(got, want, rtol=1e-6, atol=1e-5)
                context.clear_step_caches()

    on_mesh(2, work)


def test_a_mask_that_is_no_ordinary_tensor_reaches_torch_as_it_is():
    def work(mesh):
        context, whole, tokens = splitting(mesh), torch.randn(1, 2, 9, 4), Shard(mesh.model, 2, even(9, 2))
        got, want = (
            F.scaled_dot_product_attention(x[:, :, 2:], x, x, causal_lower_right(7, 9))
            for x in (wrap(tokens.take(whole), tokens), whole)
        )
        torch.testing.assert_close(got, want)
        assert list(context.census.gathers) == ["scaled_dot_product_attention"]

    on_mesh(2, work)


def test_one_index_of_the_split_axis_is_a_view_and_only_it_is_gathered():
    def work(mesh):
        context, whole, tokens = splitting(mesh), torch.randn(2, 9, 4), Shard(mesh.model, 1, even(9, 2))
        x = wrap(tokens.take(whole).clone(), tokens)
        for each in (x, whole):
            each[:, 0].mul_(2), each.select(1, -1).zero_(), each[:, 1::3].neg_(), each[:, torch.tensor(2)].add_(1)
        assert context.census.gathers["squeeze"] == 2 * whole[:, 0].nbytes
        torch.testing.assert_close(full_tensor(x), whole)

    on_mesh(2, work)


def test_the_backward_pass_keeps_neither_a_halo_nor_gathered_keys():
    def work(mesh):
        context, used, tokens = splitting(mesh), [], Shard(mesh.model, 2, even(16, 2))
        x = wrap(torch.randn(1, 1, 8, 4, requires_grad=True), tokens)

        add = NotSaving.add
        NotSaving.add = lambda self, value, restore: (
            used.append(weakref.ref(value.untyped_storage())) or add(self, value, restore)
        )
        y = F.conv2d(
            F.scaled_dot_product_attention(x, x * 2, x * 3, is_causal=True),
            torch.randn(1, 1, 3, 3).requires_grad_(),
            padding=1,
        )
        context.clear_step_caches()
        assert isinstance(y, ShardedTensor) and len(used) == 3 and not any(each() is not None for each in used)
        y.sum().backward()

    on_mesh(2, work)
