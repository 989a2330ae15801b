"""`shard_weights`: against one device, and rank by rank against the same mesh with whole replicas."""

import copy
import gc
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lab import Lab, Net, Task, assert_same, matches_one_device, mlp, pair, regression, sgd, vectors
from lightning.pytorch.callbacks import LambdaCallback
from ranks import errors, rank
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from lightning_mp import full_tensor, local_tensor
from lightning_mp.comm.group import Group

MESHES = pytest.mark.parametrize("mesh", [(1, 2), (2, 2)], ids=str)


def like_whole_replicas(scenario, mesh, tolerance=1e-9, **options):
    wanted = Lab(*mesh, **options).run(scenario)
    assert wanted[0] is not None
    assert_same(Lab(*mesh, shard_weights=True, **options).run(scenario), wanted, tolerance)


def assert_refused(scenario, words, mesh=(1, 2)):
    lab = Lab(*mesh, shard_weights=True, timeout=20)
    for error in errors(lab.world, lambda: scenario(lab)):
        assert words in error


def replica_of(module):
    return module.trainer.strategy.data_parallel_rank


def tower(function):
    return Net(function, first=nn.Linear(10, 10), layers=nn.ModuleList(mlp() for _ in range(3)))


def through_all(net, x):
    return sum(layer(net.first(x)) for layer in net.layers)


def views_and_other_functions(net, x):
    h = torch.tanh(x @ net.up.weight.t() + net.up.bias) + net.table[x[:, 0].gt(0).long()] * net.table[2]
    h = h + F.conv1d(h[:, None], net.kernel, padding=1).sum(1) + net.up.weight.flatten()[5:28]
    return torch.einsum("bi,oi->bo", h, net.down.weight) * net.down.weight.norm() + torch.linalg.inv(net.square)[0]


def unusual():
    shapes = {"table": (7, 23), "kernel": (4, 1, 3)}
    parts = {name: nn.Parameter(torch.randn(shape) / 4) for name, shape in shapes.items()}
    return pair(views_and_other_functions, square=nn.Parameter(torch.eye(5) + torch.rand(5, 5) / 9), **parts)


def tied_and_frozen():
    net = Net(lambda s, x: s.out(s.b(s.frozen(s.a(x).tanh())).tanh()), out=nn.Linear(10, 5), unused=nn.Linear(9, 9))
    net.a, net.frozen, net.b = (nn.Linear(10, 10) for _ in range(3))
    net.b.weight = net.a.weight
    net.frozen.requires_grad_(False)
    return net


def channels_last():
    layers = nn.Unflatten(1, (2, 5, 1)), nn.Conv2d(2, 7, 3, padding=1), nn.Flatten(), nn.Linear(35, 5)
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def recomputed(reentrant):
    return tower(lambda s, x: sum(checkpoint(layer, s.first(x), use_reentrant=reentrant) for layer in s.layers))


@pytest.mark.parametrize("mesh", [(1, 3), (2, 2)], ids=str)
def test_training_gives_what_one_device_gives(mesh):
    def scenario(lab):
        decaying = partial(torch.optim.SGD, lr=0.05, momentum=0.9, weight_decay=0.1)
        nets = unusual, tied_and_frozen, channels_last, partial(recomputed, True), partial(recomputed, False)
        found = [lab.fit(Task(make(), optimizer=decaying), vectors(steps=5)) for make in nets]
        found.append(lab.fit(Task(mlp()), vectors(steps=7), accumulate_grad_batches=3, gradient_clip_val=0.3))
        for optimizer in (partial(torch.optim.AdamW, fused=True), torch.optim.Adafactor):
            found.append(lab.fit(Task(mlp(), optimizer=optimizer)))
        return found

    matches_one_device(scenario, *mesh, 1e-7, shard_weights=True)


@pytest.mark.parametrize(
    "options",
    [{"process_group_backend": "cpu:gloo"}, {"layerwise": True}, {"min_shard_size": 100}],
    ids=str,
)
def test_on_other_transports_and_in_other_modes(options):
    def scenario(lab):
        return [lab.fit(Task(net), vectors(steps=5), gradient_clip_val=0.3) for net in (tower(through_all), unusual())]

    matches_one_device(scenario, 2, 2, shard_weights=True, **options)


@MESHES
def test_a_rank_holds_its_share_of_weights_gradients_and_state_and_no_graph_holds_a_whole_weight(mesh):
    def scenario(lab):
        shares, saved = [], []

        def measure(trainer, module, optimizer):
            for p in module.net[0].weight, module.net[2].weight:
                shares.extend(local_tensor(t).numel() / t.numel() for t in (p, p.grad, *optimizer.state[p].values()))

        def loss(net, batch):
            with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
                return regression(net, batch)

        net = nn.Sequential(nn.Linear(10, 240), nn.Tanh(), nn.Linear(240, 240), nn.Tanh(), nn.Linear(240, 5))
        lab.fit(Task(net, loss), callbacks=[LambdaCallback(on_before_optimizer_step=measure)])
        return shares, max(saved)

    for shares, largest in Lab(*mesh, shard_weights=True).run(scenario):
        assert set(shares) == {1 / (mesh[0] * mesh[1])} and len(shares) > 16
        assert largest <= 12 * 240


def test_a_steady_step_asks_for_nothing_and_starts_gathers_ahead():
    def scenario(lab):
        events, start, distinct = [], Group.start_all_gather, Group.distinct

        def noting(method, is_noted):
            def noted(group, *args):
                events.extend(args[-1:] if is_noted(args[-1]) else ())
                return method(group, *args)

            return noted

        Group.start_all_gather = noting(start, lambda tag: "replicas" in tag)
        Group.distinct = noting(distinct, lambda tag: "asking" in tag)
        net = nn.Sequential(*(nn.Linear(10, 10, bias=False) for _ in range(8)), nn.Linear(10, 5, bias=False))
        net[0].register_forward_hook(lambda *_: events.append("the first layer has run"))
        clearing = LambdaCallback(on_train_batch_start=lambda *_: events.clear())
        lab.trainer(callbacks=[clearing], limit_val_batches=0, max_steps=3).fit(Task(net), lab.loader())
        return events[: events.index("asking the replicas for weights")]

    for events in Lab(1, 2, shard_weights=True, shared_memory=False).run(scenario):
        assert "net.1" in events[events.index("the first layer has run") - 1] and len(events) == 10


@pytest.mark.parametrize(("mesh", "shared_memory"), [((1, 3), True), ((2, 2), True), ((1, 2), False)], ids=str)
def test_replicas_may_take_different_branches(mesh, shared_memory):
    class Branching(Task):
        def training_step(self, batch, index):
            replica, layers = replica_of(self), self.net.layers
            chosen = {
                3: layers[replica:],  # some skip a part of what has been the same so far
                4: layers[:2],  # all do, and that layer gets no gradient
                6: layers[::-1] if replica else layers,
                7: [] if replica else [*layers, *layers],
            }.get(index, layers)
            h = self.net.first(batch[0])
            if index == 8 and replica == 1:
                self.seen = layers[1][1].weight.abs().sum().item()
            dist.all_reduce(torch.ones(1))
            return F.mse_loss(sum((layer(h) for layer in chosen), h[:, :5]), batch[1])

    def scenario(lab):
        task = Branching(tower(through_all), optimizer=partial(torch.optim.SGD, lr=0.02, weight_decay=0.5))
        return lab.fit(task, vectors(steps=11)), getattr(task, "seen", None)

    like_whole_replicas(scenario, mesh, shared_memory=shared_memory)


@MESHES
def test_in_a_step_gradients_hooks_and_copies_are_the_replicas_own(mesh):
    def scenario(lab):
        seen = []

        def loss(net, batch):
            inner = regression(net, batch)
            if not net.training:
                return inner
            grads = torch.autograd.grad(inner, list(net.parameters()), create_graph=True)
            seen.append(full_tensor(grads[2]).detach())
            twin = copy.deepcopy(net)
            for _ in range(2):
                regression(twin, batch).backward()
                sgd(twin.parameters()).step()
            seen.append(full_tensor(twin[1].weight).detach())
            stepped = {name: p - 0.1 * g for (name, p), g in zip(net.named_parameters(), grads)}
            return F.mse_loss(torch.func.functional_call(net, stepped, batch[0]), batch[1])

        net = mlp()
        net[1].weight.register_hook(lambda grad: grad.clamp(-0.02, 0.02))
        return lab.fit(Task(net, loss)), seen

    like_whole_replicas(scenario, mesh)


@MESHES
def test_manual_optimization_with_edits_in_the_step(mesh):
    class Manual(Task):
        def training_step(self, batch, index):
            optimizer, student, teacher = self.optimizers(), self.net["student"], self.net["teacher"]

            def closure():
                optimizer.zero_grad()
                loss = regression(student, batch) + F.mse_loss(student(batch[0]), teacher(batch[0]))
                loss.backward() if index % 2 else self.manual_backward(loss)
                if replica_of(self) == 0:
                    self.norms.append(student[1].weight.grad.norm().item())
                nn.utils.clip_grad_norm_(student.parameters(), 0.2)

            optimizer.step(closure=closure) if index < 2 else (closure(), optimizer.step())
            with torch.no_grad():
                student[1].weight[0].zero_()
                for number, (t, s) in enumerate(zip(teacher.parameters(), student.parameters())):
                    if number % 2:
                        t.data = 0.9 * t.data + 0.1 * s.data
                    else:
                        t.lerp_(s, 0.1)
            self.shares.extend(local_tensor(t).numel() / t.numel() for t in optimizer.state[student[1].weight].values())

        def validation_step(self, batch):
            self.log("val", regression(self.net["teacher"], batch), sync_dist=True, batch_size=1)

    def scenario(lab):
        task = Manual(nn.ModuleDict({"student": mlp(), "teacher": mlp().requires_grad_(False)}))
        task.automatic_optimization, task.norms, task.shares = False, [], []
        found = lab.fit(task, vectors(steps=5), callbacks=[LambdaCallback(on_before_optimizer_step=lambda *_: None)])
        assert not lab.options.get("shard_weights") or max(task.shares) < 1.2 / lab.world
        return found, task.norms

    like_whole_replicas(scenario, mesh)


@MESHES
def test_evaluation_of_any_length_and_code_on_one_rank(mesh):
    def scenario(lab):
        seen, data = [], lab.loader()

        def after_a_batch(trainer, module, *_):
            module.average = getattr(module, "average", None) or [copy.deepcopy(module.net)]
            for mean, p in zip(module.average[0].parameters(), module.net.parameters()):
                mean.data.lerp_(p.data, 0.5)
            x = torch.full((2, 10), lab.replica + 1.0, requires_grad=True)
            seen.append(module.average[0](x).detach())
            seen.extend(torch.autograd.grad(module.net(x).sum(), x))
            if rank() == lab.world - 1:
                seen.extend((module.net(x).detach(), module.net[1].weight.grad.norm(), module.net[3].weight.sum()))

        task, uneven = Task(mlp()), DataLoader(list(data)[: 2 * lab.replica + 1], batch_size=None)
        task.validation_step = lambda batch: seen.append(task.net(batch[0]) @ task.net[3].weight)
        trainer = lab.trainer(callbacks=[LambdaCallback(on_train_batch_end=after_a_batch)], num_sanity_val_steps=1)
        trainer.fit(task, data, uneven)
        return seen, trainer.predict(task, uneven), task.average[0].state_dict()

    like_whole_replicas(scenario, mesh)


@pytest.mark.parametrize("folder", [False, True])
def test_a_module_from_the_meta_device_resumes_on_another_mesh(folder):
    def scenario(lab):
        def build():
            with torch.device("meta" if lab.mp else "cpu"):
                return Task(mlp(), optimizer=torch.optim.Adam)

        first = lab.trainer({"sharded_checkpoint": folder})
        first.fit(build(), lab.loader())
        first.save_checkpoint(lab.folder / "first.ckpt")
        lab.mp, lab.peers, lab.replicas = (1, 1, 4) if lab.mp else (None, 1, 1)
        return lab.fit(build(), ckpt_path=lab.folder / "first.ckpt", max_epochs=2)

    matches_one_device(scenario, 2, 2, 1e-7, shard_weights=True)


def test_mixed_precision_sends_narrow_weights():
    def scenario(lab):
        torch.set_default_dtype(torch.float32)
        sent, start = set(), Group.start_all_gather
        Group.start_all_gather = lambda group, t, counts, tag: sent.add((tag, t.dtype)) or start(group, t, counts, tag)
        found = lab.fit(Task(mlp()), precision="bf16-mixed")
        assert not lab.options.get("shard_weights") or ("gathering net.1 from the replicas", torch.bfloat16) in sent
        return found

    like_whole_replicas(scenario, (2, 2), 1e-5)


def test_compiled_in_pieces_that_each_gather_a_few_weights(monkeypatch):
    monkeypatch.setattr("lightning_mp.params.fsdp.compiled._LEAST_BYTES", 0)

    def scenario(lab):
        runs = []

        def backend(graph, inputs):
            compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
            return lambda *args: runs.append(1) or compiled(*args)

        def editing(net, x):
            net.layers[0][1].weight.data.clamp_(-0.2, 0.2)
            return through_all(net, x) + x @ net.first.weight.t()[:, :5]

        task = Task(tower(editing))
        if lab.mp:
            task.net.compile(backend=backend, fullgraph=True)
        found = lab.fit(task)
        assert len(runs) >= 21 or not lab.mp
        return found

    matches_one_device(scenario, 2, 2, shard_weights=True)


def test_an_edit_that_differs_between_the_replicas_is_refused():
    def editing(net, x):
        net.up.bias.data.add_(x.mean())
        return net.down(net.up(x))

    assert_refused(lambda lab: lab.fit(Task(pair(editing))), "edited net.up.bias with different values")


def test_an_optimizer_that_divides_its_work_by_rank_is_refused():
    class ByRank(torch.optim.SGD):
        def step(self, closure):
            closure()
            for p in self.param_groups[0]["params"][rank() :: 2]:
                p.data.sub_(p.grad)

    assert_refused(lambda lab: lab.fit(Task(mlp(), optimizer=ByRank), max_steps=1), "The replicas edited net.0")


def test_what_needs_a_replicas_own_accumulated_gradient_is_refused():
    clamping = LambdaCallback(on_after_backward=lambda _, module: module.net[1].weight.grad.clamp_(-0.1, 0.1))
    assert_refused(lambda lab: lab.fit(Task(mlp()), accumulate_grad_batches=2, callbacks=[clamping]), "accumulates")

    class Dropping(Task):
        automatic_optimization = False

        def training_step(self, batch):
            with self.trainer.strategy.block_backward_sync():
                self.manual_backward(regression(self.net, batch))
            if rank() == 1:
                self.zero_grad()

    assert_refused(lambda lab: lab.fit(Dropping(mlp())), "The replicas edited the gradient of")


def test_a_collective_of_some_replicas_is_refused():
    def reducing(net, x):
        if rank() == 0:
            dist.all_reduce(torch.ones(1))
        return net.down(net.up(x))

    assert_refused(lambda lab: lab.fit(Task(pair(reducing))), "replica 0 is at 'torch.distributed's allreduce'")


def test_gradients_that_a_hook_leaves_on_each_replica_are_refused():
    def scenario(lab):
        def add_own(trainer, module):
            module.net(torch.full((1, 10), float(rank()))).sum().backward()

        lab.fit(Task(mlp()), callbacks=[LambdaCallback(on_after_backward=add_own)])

    assert_refused(scenario, "have different gradients")


def test_a_weight_that_changes_before_the_backward_pass_is_refused_as_on_one_device():
    def editing(net, x):
        y = net.down(net.up(x))
        with torch.no_grad():
            net.down.weight.mul_(2)
        return y

    assert_refused(lambda lab: lab.fit(Task(pair(editing))), "modified by an inplace operation")


def test_a_run_leaves_no_edits_to_the_next_though_one_replica_keeps_its_context():
    def scenario(lab):
        kept = []

        def keep(trainer, task):
            if lab.mp and lab.replica == 1:
                kept.append(task.net.up.weight.context)

        lab.fit(Task(pair(lambda s, x: s.down(s.up(x)))), callbacks=[LambdaCallback(on_train_start=keep)])
        gc.collect()
        return lab.fit(Task(mlp()))

    matches_one_device(scenario, 1, 2, shard_weights=True)
