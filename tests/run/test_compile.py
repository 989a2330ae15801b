"""`torch.compile` through a Trainer, against eager code on one device. A run's first step is always eager."""

import itertools
import os
import warnings

import pytest
import torch
import torch.nn.functional as F
from lab import Lab, Net, Task, assert_same, matches_one_device, mlp, pair, regression, sgd, tokens, vectors
from lightning.pytorch.callbacks import LambdaCallback
from ranks import alone, errors, rank, results
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

from lightning_mp import full_tensor, local_tensor

BACKEND = os.environ.get("BACKEND", "aot_eager")
WIDTH = 12


class Counting:
    """A backend that counts its graphs and their runs."""

    def __init__(self, backend=BACKEND):
        self.backend, self.graphs, self.runs = backend, 0, 0

    def __call__(self, graph, inputs):
        compiled = torch._dynamo.lookup_backend(self.backend)(graph, inputs)
        self.graphs += 1

        def run(*args):
            self.runs += 1
            return compiled(*args)

        return run


class Block(nn.Module):
    """Three heads, so that two ranks get uneven shares."""

    def __init__(self, p=0.0, between=lambda block, h: h):
        super().__init__()
        self.p, self.between = p, between
        self.norm, self.qkv, self.mix = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.gate, self.up, self.down = nn.Linear(WIDTH, 19), nn.Linear(WIDTH, 19), nn.Linear(19, WIDTH)

    def forward(self, x):
        p = self.p * self.training
        q, k, v = (y.unflatten(2, (3, -1)).transpose(1, 2) for y in self.qkv(self.norm(x)).split(WIDTH, 2))
        x = x + self.mix(F.scaled_dot_product_attention(q, k, v, None, p, True).transpose(1, 2).flatten(2))
        h = self.between(self, F.gelu(self.gate(x)) * self.up(x))
        return x + F.dropout(self.down(F.dropout(h, p)), p)


class GPT(nn.Module):
    def __init__(self, depth=1, call=lambda block, x: block(x), **options):
        super().__init__()
        self.words, self.head = nn.Embedding(53, WIDTH), nn.Linear(WIDTH, 53, bias=False)
        self.blocks, self.call = nn.ModuleList(Block(**options) for _ in range(depth)), call
        self.head.weight = self.words.weight
        self.words.weight.data /= 4

    def forward(self, ids):
        x = self.words(ids)
        for block in self.blocks:
            x = self.call(block, x)
        return self.head(x)


def next_word(net, batch):
    return F.cross_entropy(net(batch[0])[:, :-1].flatten(0, 1), batch[0][:, 1:].flatten())


def gpt(**options):
    return lambda: Task(GPT(**options), next_word)


def layers():
    """torch compiles no `nn.Sequential` in place."""
    return Task(Net(lambda s, x: s.inner(x), inner=mlp()))


def recomputed(block, x):
    return checkpoint(block, x, use_reentrant=False)


def net(task, **options):
    task.net.compile(**options)


def blocks(task, **options):
    for block in task.net.blocks:
        block.compile(**options)


def check(build, compile=net, data=None, mesh=(2,), options=(), flags=(), backend=BACKEND, tolerance=1e-9, **settings):
    """Returns rank 0's graphs, the collectives of its last step, and its warnings of uncompiled code."""

    def scenario(lab):
        task, counting, marks = build(), Counting(backend), []
        compiled = compile(task, backend=counting, **{"fullgraph": True, **settings}) if lab.mp else None
        mark = LambdaCallback(
            on_train_batch_end=lambda t, *_: lab.mp and marks.append(t.strategy._mesh.model.collectives)
        )
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            result = lab.fit(
                task if compiled is None else compiled,
                data or tokens(steps=3),
                callbacks=[mark],
                **{"limit_val_batches": 0, **dict(flags)},
            )
        result["module"] = task.state_dict()
        left_out = [str(each.message) for each in caught if "uncompiled" in str(each.message)]
        return result, counting.runs, counting.graphs, marks and marks[-1] - marks[-2], left_out

    want, by_rank = alone(lambda: scenario(Lab()))[0], Lab(*mesh, **dict(options)).run(scenario)
    for got, runs, *_ in by_rank:
        assert_same(got, want, tolerance)
        assert_same(got["module"], by_rank[0][0]["module"], 0)
        assert runs or compile is eager
    return by_rank[0][2:]


def eager(task, **_):
    pass


def test_like_blocks_share_a_graph_and_send_what_eager_ones_do():
    build = gpt(depth=3, p=0.2)
    assert check(build, blocks, options={"shared_memory": False}) == (1, check(build, eager)[1], [])


def test_inductor_keeps_the_collectives_and_the_masks():
    """It takes long, so the model is tiny. `BACKEND=inductor` gives it the other tests too."""

    def build():
        return Task(
            pair(
                lambda s, x: F.dropout(s.down(F.dropout(s.up(x * s.scale), 0.2)), 0.2),
                scale=nn.Parameter(torch.ones(10)),
            )
        )

    # Each rank would otherwise compile and run a probe for each vector instruction set.
    with torch._inductor.config.patch({"cpp.vec_isa_ok": False}):
        assert check(build, data=vectors(), backend="inductor") == (1, 2, [])


def test_a_module_with_its_loss_takes_any_length_and_validates():
    data = [batch for length in (6, 6, 9, 11, 5) for batch in tokens(length=length, steps=1)]
    graphs, collectives, left_out = check(gpt(), torch.compile, data, flags={"limit_val_batches": 2}, fullgraph=False)
    assert (graphs, collectives, left_out) == (5, 7, [])  # for training and evaluation, one length and any; `self.log`


def test_replicas_accumulate_and_clip():
    flags = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5}
    check(gpt(), blocks, tokens(steps=4), mesh=(2, 2), flags=flags, options={"process_group_backend": "cpu:gloo"})


def test_autocast():
    torch.set_default_dtype(torch.float32)
    assert not check(gpt(), flags={"precision": "bf16-mixed"}, tolerance=5e-2)[2]


@pytest.mark.parametrize(("compile", "backend"), [(net, BACKEND), (blocks, BACKEND), (net, "eager")])
def test_checkpoints_inside_and_around_a_graph(compile, backend):
    build = gpt(depth=2, p=0.2 * (backend != "eager"), call=recomputed)  # torch's eager backend draws anew
    collectives = check(build, compile, backend=backend)[1]
    assert backend == "eager" or collectives <= check(build, eager)[1]


def test_the_ranks_may_break_their_graphs_elsewhere_or_not_compile_at_all():
    def build():
        def between(block, h):
            if block.is_loud:
                torch._dynamo.graph_break()
            return h

        task = gpt(p=0.2, between=between)()
        task.net.blocks[0].is_loud = rank() == 0
        return task

    def scenario(lab):
        task = build()
        if lab.mp and rank() < 2:
            blocks(task, backend=BACKEND)
        return lab.fit(task, tokens(steps=3), limit_val_batches=0)

    matches_one_device(scenario, 3)


def test_ranks_that_run_other_blocks_of_one_graph_get_an_error():
    def work():
        task = gpt(depth=2)()
        blocks(task, backend=BACKEND)

        def swap(trainer, *_):
            if rank() == 1:
                first, second = task.net.blocks
                task.net.call = lambda block, x: (second if block is first else first)(x)

        lab = Lab(2)
        lab.trainer(callbacks=[LambdaCallback(on_train_batch_end=swap)]).fit(task, lab.loader(tokens()))

    assert any("net.blocks.0.mix" in error and "net.blocks.1.mix" in error for error in errors(2, work))


def test_a_rank_that_draws_alone_before_a_compiled_dropout_gets_an_error():
    def work():
        task, lab = gpt(p=0.2)(), Lab(2)
        blocks(task, backend=BACKEND)

        def loss(net, batch):
            if rank() == 0 and task.global_step == 1:
                torch.rand(1)
            value = next_word(net, batch)
            if rank() == 1 and task.global_step == 1:  # so that the step ends in equal states
                torch.rand(1)
            return value

        task.loss = loss
        lab.trainer().fit(task, lab.loader(tokens()))

    assert all("drew random numbers" in error for error in errors(2, work))


def test_whole_weights_do_not_drift_when_the_ranks_kernels_round_otherwise():
    def compile(task, **options):
        task.net.inner[0].weight.register_hook(lambda grad: grad * (1 + 1e-13 * rank() * task.global_step))
        net(task, **options)

    check(layers, compile, vectors())


@pytest.mark.parametrize("is_automatic", [True, False])
def test_ranks_with_different_losses_get_an_error(is_automatic):
    def by_hand(task, batch):
        task.loss(task.net, batch).backward()
        task.optimizers().step()
        task.optimizers().zero_grad()

    def work():
        task, lab = layers(), Lab(2)
        if not is_automatic:
            task.automatic_optimization, type(task).training_step = False, by_hand
        net(task, backend=BACKEND)
        task.loss = lambda net, batch: regression(net, batch) * (1 + 1e-3 * rank() * task.global_step)
        lab.trainer().fit(task, lab.loader(vectors(steps=6)))

    assert all("mixed shards" in error for error in errors(2, work))


def fit_in_single_precision(task, steps, **flags):
    torch.set_default_dtype(torch.float32)
    lab, data = Lab(2), [tuple(each.float() for each in batch) for batch in vectors(steps=steps)]
    net(task.float(), backend=BACKEND)
    lab.trainer(**{"precision": "32-true", "limit_val_batches": 0, **flags}).fit(task, lab.loader(data))


def test_another_mask_on_a_whole_tensor_gets_an_error_in_half_precision():
    def loss(net, batch):
        if rank() == 0 and next(steps) == 2:
            torch.rand(1)
        return F.mse_loss(F.dropout(net(batch[0]), 0.1), batch[1])

    def work():
        task = layers()
        task.loss = loss
        fit_in_single_precision(task, 5, precision="bf16-mixed")

    steps = itertools.count()
    assert all("mixed shards" in error for error in errors(2, work))


def test_a_compiled_step_of_the_optimizer_runs_the_closure():
    def compile(task, **options):
        def optimizer(parameters):
            made = sgd(parameters)
            made.step = torch.compile(made.step, **options)
            return made

        task.make_optimizer = optimizer

    check(layers, compile, vectors(), fullgraph=False)


@pytest.mark.parametrize(
    ("kind", "foreach"),
    [("Adam", True), ("NAdam", True), ("Adagrad", True), pytest.param("AdamW", None, marks=pytest.mark.cuda)],
)
def test_a_compiled_foreach_optimizer(kind, foreach):
    def scenario(lab):
        def optimizer(parameters):
            made = getattr(torch.optim, kind)(parameters, 0.01, foreach=foreach)
            made.step = torch.compile(made.step, backend="eager") if lab.mp else made.step
            return made

        weights = lab.fit(Task(mlp(), optimizer=optimizer), vectors(steps=3), limit_val_batches=0)["weights"]
        assert lab.last.optimizers[0].param_groups[0]["foreach"] is foreach
        return weights

    matches_one_device(scenario, tolerance=1e-6)  # A compiled step computes its bias corrections in float32.


def test_a_compiled_step_that_fails_leaves_the_optimizers_settings_as_they_were():
    def failing(graph, _):
        def run(*args):
            if any("lerp" in str(node.target) for node in graph.graph.nodes):
                raise KeyboardInterrupt
            return graph(*args)

        return run

    def optimizer(parameters):
        made = torch.optim.Adam(parameters, foreach=True)
        made.step = torch.compile(made.step, backend=failing)
        return made

    def work():
        saved = []
        save = LambdaCallback(on_exception=lambda trainer, *_: saved.append(trainer.optimizers[0].state_dict()))
        with pytest.raises(SystemExit):
            Lab(2).fit(Task(mlp(), optimizer=optimizer), vectors(steps=3), limit_val_batches=0, callbacks=[save])
        return saved[0]["param_groups"][0]["foreach"]

    assert results(2, work) == [True, True]


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 2 * ctx.saved_tensors[0] ** 2 * grad


class Decaying(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        ctx.weight = weight.detach()
        return weight.sum()

    @staticmethod
    def backward(ctx, grad):
        ctx.weight.data.mul_(0.9)
        return grad.expand(ctx.weight.shape)


def without_rules(s, h):
    return torch.sinc(h) + h.cummax(-1).values + 0.1 * Cube.apply(h)


def edits_of_views(s, h):
    h = h * 1
    h[..., ::2].mul_(0.5)
    h[:, 0] = 0
    return h


def view_across_a_break(s, h):
    h, row, columns = h * 1, s.up.weight.data[1], s.down.weight.data.t()
    view = h[..., ::2]
    torch._dynamo.graph_break()
    view.mul_(0.5), row.mul_(0.9), columns.mul_(0.9)
    return h


def data_and_grad(s, h):
    s.down.weight.data.mul_(0.9)
    return h if s.down.weight.grad is None else h * (1 + s.down.weight.grad.sum(0))


def assignments(s, h):
    s.down.weight.data = s.down.weight.data * 0.9
    if s.down.weight.grad is not None:
        s.down.weight.grad = s.down.weight.grad * 0.5
    return h


def edits_without_a_rule(s, h):
    with torch.no_grad():
        s.down.weight.renorm_(2, 0, 0.3)
    s.down.weight.data[1, 2:20] = 0.1
    return h


def hooks_and_values(s, h):
    h.register_hook(lambda grad: grad.flip(-1))
    return h * 0.5 if h.abs().mean().item() > 0 else h


def slices_and_wholes(s, h):
    is_part = local_tensor(s.up.weight).shape != s.up.weight.shape
    assert is_part == hasattr(s.up, "style")
    return h * full_tensor(s.up.weight).sum(1)


def branches(s, h):
    return torch.cond(h.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (h,))


def edits_in_backward(s, h):
    return h * Decaying.apply(s.up.weight)


DOORS = [without_rules, edits_of_views, view_across_a_break, data_and_grad, assignments, edits_without_a_rule]
DOORS += [hooks_and_values, slices_and_wholes, branches, edits_in_backward]


@pytest.mark.parametrize("door", DOORS)
def test_no_write_and_no_gradient_is_lost(door):
    """The first step does without it, so the plan leaves the tensors sharded."""

    def build():
        def forward(s, x):
            h = s.up(x)
            return s.down(door(s, h) if s.is_late else h)

        task = Task(pair(forward, is_late=False))
        task.on_train_batch_end = lambda *_: setattr(task.net, "is_late", True)
        return task

    check(build, data=vectors(steps=6), flags={"accumulate_grad_batches": 2}, fullgraph=False)


class Signs(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self, closure=None):
        for p in self.param_groups[0]["params"]:
            if p.grad is not None:
                if not self.state[p]:
                    self.state[p]["mean"] = torch.zeros_like(p)
                p.sub_(self.state[p]["mean"].lerp_(p.grad, 0.3).tanh(), alpha=0.01)


class OwnAdam(torch.optim.Adam):
    pass


@pytest.mark.parametrize(
    ("optimizer", "mesh"),
    [(torch.optim.AdamW, (2,)), (torch.optim.AdamW, (1, 2)), (OwnAdam, (2,)), (sgd, (2,)), (Signs, (2,))],
)
def test_a_compiled_optimizer(optimizer, mesh):
    class Manual(Task):
        def training_step(self, batch):
            self.optimizers().zero_grad()
            self.manual_backward(regression(self.net, batch))
            self.update()

    def build():
        task = Manual(mlp(), optimizer=optimizer)
        task.automatic_optimization, task.update = False, lambda: task.optimizers().optimizer.step()
        return task

    def compile(task, **options):
        step = torch.compile(lambda optimizer: optimizer.step(), **options)
        task.update = lambda: step(task.optimizers().optimizer)

    options = {"shard_optimizer": len(mesh) > 1}
    assert check(build, compile, vectors(), mesh, options, tolerance=1e-6, fullgraph=False)[1:] == (
        2 * (mesh[0] > 1),
        [],
    )


@pytest.mark.parametrize("call", [lambda block, x: block(x), recomputed], ids=["plain", "recomputed"])
def test_the_layerwise_hybrid_compiles_what_lies_between_its_layers(call):
    build = gpt(call=call)
    options = {"layerwise": True}
    assert check(build, options=options)[1] <= check(build, eager, options=options)[1]


def test_layerwise_layers_pair_up_in_a_graph():
    build, options = layers, {"layerwise": True}
    assert check(build, net, vectors(), options=options)[1] == check(build, eager, vectors(), options=options)[1]


def test_one_rank_runs_compiled_code_alone():
    def scenario(lab):
        task, seen = layers(), []
        task.net.compile(backend=BACKEND, fullgraph=True)

        def sample(trainer, module, *_):
            seen.append(module.net(torch.ones(3, 10)).detach() if rank() == 0 else None)

        result = lab.fit(task, callbacks=[LambdaCallback(on_train_batch_end=sample)])
        return result, lab.last.strategy.broadcast(seen)

    matches_one_device(scenario)


def test_code_that_was_compiled_before_a_run_is_compiled_anew_in_it_and_after_it():
    def scenario(lab):
        table = Net(lambda s, x: s.words(x).square().sum(-1), words=nn.Embedding(53, 8))
        task, batch = Task(table, lambda net, batch: net(batch[0]).mean()), tokens()[0][0]
        table.compile(backend=BACKEND, fullgraph=True)
        return table(batch).detach(), lab.fit(task, tokens(), limit_val_batches=0), table(batch).detach()

    matches_one_device(scenario)


@pytest.mark.parametrize("backend", [BACKEND, None])
def test_flex_attention_in_a_graph(backend):
    """torch has no backward pass of it on a CPU."""
    mask = create_block_mask(lambda b, h, q, k: (q >= k) & (q - k <= h + 1), None, 3, 4, 4, "cpu")

    def forward(s, x):
        q, k, v = (y.unflatten(2, (3, -1)).transpose(1, 2) for y in s.qkv(x).chunk(3, 2))
        out = flex_attention(q, k, v, lambda score, b, h, i, j: score + s.slopes[h] * (i - j), mask)
        return s.mix(out.transpose(1, 2).flatten(2))

    def scenario(lab):
        task = Task(Net(forward, qkv=nn.Linear(10, 144), mix=nn.Linear(48, 5), slopes=torch.rand(3)))
        if backend and lab.mp:
            task.net.compile(backend=backend, fullgraph=True)
        return lab.trainer(precision="32-true").predict(task, lab.loader(vectors((4, 10), (4, 5), steps=3)))

    torch.set_default_dtype(torch.float32)
    matches_one_device(scenario, tolerance=1e-5)


def test_sequence_parallelism_at_several_lengths(monkeypatch):
    monkeypatch.setattr("lightning_mp.tensor.joint_sums._is_plain", lambda: False)  # a graph sums each gradient apart
    data = [batch for length in (17, 17, 14, 14) for batch in tokens(length=length, steps=1)]
    settings = {"data": data, "options": {"sequence_parallel": True}}
    _, collectives, left_out = check(gpt(depth=2, p=0.1), blocks, **settings)
    assert not left_out and collectives <= check(gpt(depth=2, p=0.1), eager, **settings)[1]
