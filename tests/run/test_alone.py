"""Code that only some ranks run gets one device's result, and ranks that truly disagree get an error."""

import copy
import inspect
import io
import os
import pickle
import random
import signal
import time
import weakref
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from families import build
from lab import Lab, Task, assert_same, matches_one_device, mlp, needs_jit, pair, tokens, vectors
from lightning.pytorch.callbacks import Callback, LambdaCallback, ModelCheckpoint
from ranks import alone, errors, outcomes, rank
from safetensors.torch import load, save
from torch import nn

from lightning_mp import full_tensor, local_tensor
from lightning_mp.run.solo.gate import Gate

X = vectors()[0][0][:5]
MESHES = {
    "2": {"mp": 2},
    "3 over gloo": {"mp": 3, "shared_memory": False},
    "2x2 with ZeRO": {"mp": 2, "dp": 2, "shard_optimizer": True},
    "2x2 as on GPUs": {"mp": 2, "dp": 2, "process_group_backend": "cpu:gloo"},
    "layerwise": {"mp": 2, "layerwise": True},
}


def gated():
    return nn.Sequential(pair(lambda self, x: self.down(self.up(x).tanh() * self.gate(x)), gate=nn.Linear(10, 23)))


def weight(module):
    return module.net[0].up.weight


def rank_zeros(lab, value):
    return lab.last.strategy.broadcast(value)


def saliency(module):
    with torch.inference_mode(False), torch.enable_grad():
        x = X.clone().requires_grad_()
        (first,) = torch.autograd.grad(module.net(x).square().sum(), x, create_graph=True)
        return first.detach(), torch.autograd.grad(first.square().sum(), x)


def gradients_of_weights(module):
    with torch.inference_mode(False), torch.enable_grad():
        return [g.clone() for g in torch.autograd.grad(module.net(X.clone()).sum(), list(module.parameters()))]


def saved(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def edited_copy(module):
    twin = copy.deepcopy(module.net)
    nn.init.constant_(twin[0].up.weight[:3], 0.5)
    return twin(X).detach()


READS = {
    "norms": lambda m: [p.norm().item() for p in m.parameters()],
    "arrays": lambda m: [torch.tensor(p.detach().cpu().numpy()) for p in m.parameters()],
    "clones": lambda m: {name: t.clone() for name, t in m.state_dict().items()},
    "views": lambda m: (weight(m).t()[2:, ::2].sum(0).detach(), weight(m).data.flatten()[5:50].tolist()),
    "whole": lambda m: full_tensor(weight(m)).detach().clone(),
    "moved": lambda m: m.net.to("cpu").double()(X).detach(),
    "gradients": lambda m: [p.grad.abs().sum(-1) for p in m.parameters() if p.grad is not None],
    "total norm": lambda m: nn.utils.get_total_norm([p.detach() for p in m.parameters()]),
    "state": lambda m: saved(m.trainer.optimizers[0].state_dict())["state"],
    "pickle": lambda m: saved(m.net.state_dict()),
    "safetensors": lambda m: {name: t.clone() for name, t in load(save(m.net.state_dict())).items()},
    "forward": lambda m: m.net(X).detach(),
    "hidden": lambda m: m.net[0].up(X).softmax(-1).detach(),
    "saliency": saliency,
    "of weights": gradients_of_weights,
    "copy": edited_copy,
    "kept": lambda m: torch.cat(m.kept).std(0),
    "barrier, then": lambda m: weight(m).detach().max(1).values,
}
CALLBACK_HOOKS = [name for name in vars(Callback) if name.startswith("on_") and "predict" not in name]
CALLBACK_HOOKS = [name for name in CALLBACK_HOOKS if not any(word in name for word in ("test", "exception", "load"))]


def read_at_random(lab, seed, world):
    """At each hook some rank, or all, may read something. Returns what this rank has read, and how training ends."""
    found, calls = {}, Counter()

    def read(hook, module):
        calls[hook] += 1
        stream = random.Random(f"{seed} {hook} {calls[hook]}")
        for turn in range(stream.choice([0, 1, 1, 3])):
            name, reader = stream.choice(sorted(READS)), stream.choice([0, 0, stream.randrange(world), None])
            if (name == "kept" and not module.kept) or (name == "state" and hook == "on_fit_end"):
                continue
            if name == "barrier, then" and lab.mp:
                dist.barrier()
            if reader in (None, rank()) or not lab.mp:
                found[hook, calls[hook], turn, name, reader] = saved(READS[name](module))

    class Reads(Task):
        def on_validation_epoch_start(self):
            self.kept = [self.net[0].up(X).detach(), self.net[0].gate(X * 2).relu().detach()]

        def on_train_batch_start(self, *_):
            read("the start of a batch", self)

        def on_after_batch_transfer(self, batch, _):
            read("a batch's transfer", self)
            return batch

        def validation_step(self, batch):
            read("before the forward pass", self)
            super().validation_step(batch)
            read("after the forward pass", self)

        def optimizer_step(self, *args):
            super().optimizer_step(*args)
            read("after the update", self)

    module = Reads(gated())
    module.kept = []
    hooks = {hook: lambda _, module, *__, hook=hook: read(hook, module) for hook in CALLBACK_HOOKS}
    end = lab.fit(module, callbacks=[LambdaCallback(**hooks)], num_sanity_val_steps=1, gradient_clip_val=1)
    return found, end


@pytest.mark.parametrize(("seed", "mesh"), list(enumerate(MESHES)))
def test_random_ranks_read_random_things_in_random_hooks(seed, mesh):
    lab = Lab(**MESHES[mesh])
    seed = int(os.environ.get("SEED", seed))
    want, end = alone(lambda: read_at_random(Lab(), seed, lab.world))
    assert len({key[3] for key in want}) > 0.7 * len(READS)
    for number, (got, its_end) in enumerate(lab.run(lambda lab: read_at_random(lab, seed, lab.world))):
        assert_same(got, {key: value for key, value in want.items() if key[-1] in (None, number)}, 1e-8)
        assert_same(its_end, end, 1e-8)


def on_rank_zero(lab, hook, function, module=None, data=None, **flags):
    """The callback exists on rank 0 only."""
    found = []
    callback = LambdaCallback(**{hook: lambda _, module, *__: found.append(function(module))})
    end = lab.fit(module or Task(gated()), data, callbacks=[callback] if rank() == 0 else [], **flags)
    return rank_zeros(lab, found), end


def test_what_one_rank_keeps_stays_readable_after_the_others_drop_it():
    class Keeps(Task):
        def on_fit_start(self):
            self.kept, self.mine, self.read = [], [], []

        def training_step(self, batch):
            self.kept.append(self.net[0].up(batch[0]).detach())
            return super().training_step(batch)

        def on_before_optimizer_step(self, _):
            if self.trainer.is_global_zero:
                self.mine.append(weight(self).grad.detach().cpu())

        def validation_step(self, batch):
            hidden = self.net[0].up(batch[0])
            if self.trainer.is_global_zero:
                self.mine.append(hidden.detach())
                self.kept[0].mul_(2)
                self.read.append(self.net(batch[0] + 1))
            self.log("val", self.net[0].down(hidden).sum(), batch_size=12)

        def on_train_epoch_end(self):
            if self.trainer.is_global_zero:
                self.read += [torch.cat(self.kept), self.mine[0] * 1]
            self.kept.clear()

    def scenario(lab):
        end = lab.fit(module := Keeps(gated()), max_epochs=2, gradient_clip_val=0.1, inference_mode=False)
        return rank_zeros(lab, (module.read, module.mine)), end

    matches_one_device(scenario)


@pytest.mark.parametrize("reader", [0, 1])
def test_a_step_on_devices_may_end_with_code_on_one_rank(reader):
    class Reads(Task):
        def validation_step(self, batch):
            super().validation_step(batch)
            self.trainer.strategy.barrier()  # after which nothing is queued, until the reader fetches
            if rank() == reader:
                self.net(X)

        def predict_step(self, batch):
            predicted = super().predict_step(batch)
            if rank() == reader:
                weight(self).norm()
            return predicted

    def scenario(lab):
        return lab.fit(module := Reads(gated())), lab.trainer().predict(module, lab.loader())

    matches_one_device(scenario, process_group_backend="cpu:gloo")


def test_slices_that_no_rank_has_any_more_are_freed():
    class Watches(Task):
        def validation_step(self, batch):
            hidden = self.net[0].up(batch[0])
            slices.append(weakref.ref(local_tensor(hidden).untyped_storage()))
            if self.trainer.is_global_zero:
                hidden.sum()

        def on_before_optimizer_step(self, _):
            slices.append(weakref.ref(local_tensor(weight(self)).grad.untyped_storage()))
            if self.trainer.is_global_zero:
                weight(self).grad.norm()

        def on_before_backward(self, _):
            alive.append(sum(each() is not None for each in slices))

    slices, alive = [], []
    for found in Lab(2).run(lambda lab: lab.fit(Watches(gated()), max_epochs=2) and (alive, len(slices))):
        assert found == ([0] * 8, 16)


def test_a_lone_rank_holds_one_whole_weight_at_a_time():
    def scenario(lab):
        fetched, most, fetch = [], [0], Gate.fetch

        def counting(gate, *args):
            value = fetch(gate, *args)
            if value.ndim == 2:
                fetched.append(weakref.ref(value.untyped_storage()))
                most[0] = max(most[0], sum(each() is not None for each in fetched))
            return value

        def read(module):
            x = X.float().requires_grad_()
            with torch.autocast("cpu"):
                torch.autograd.grad(module.net(x).sum(), x)
            return [p.detach().numpy().sum() for p in module.parameters()], READS["total norm"](module)

        Gate.fetch = counting
        data = [tuple(t.float() for t in batch) for batch in vectors()]
        on_rank_zero(lab, "on_train_epoch_end", read, Task(gated().float()), data, precision="32-true")
        return len(fetched), most[0]

    assert Lab(2).run(scenario) == [(12, 1), (0, 0)]


@pytest.mark.parametrize("mesh", ["2", "2x2 with ZeRO"])
def test_a_lone_backward_pass_gives_that_rank_whole_gradients(mesh):
    def fisher(module):
        x = X.clone().requires_grad_()
        module.net(x).square().sum().backward()  # on top of the last step's
        found = [x.grad, *(p.grad.clone() for p in module.parameters())]
        module.zero_grad()
        module.net(x).sum().backward(inputs=[weight(module)])
        return found, weight(module).grad.clone()

    matches_one_device(lambda lab: on_rank_zero(lab, "on_train_batch_end", fisher), **MESHES[mesh])


def test_a_copy_that_all_made_can_be_averaged_on_one_rank():
    class Averages(Callback):
        def on_train_start(self, _, module):
            self.average = torch.optim.swa_utils.AveragedModel(module.net)

        def on_train_batch_end(self, trainer, module, *_):
            if trainer.is_global_zero:
                layers = self.average.module[0]
                layers.up.weight.data.view(-1)[:7].mul_(2)
                layers.gate.weight.data = layers.gate.weight.data * 0.9
                self.average.update_parameters(module.net)

        def on_train_epoch_end(self, trainer, module):
            before = [p.detach().clone() for p in module.parameters()]
            with torch.no_grad():
                weight(module).mul_(0.5)
                if trainer.is_global_zero:
                    self.found = module.net(X), self.average(X)
                for p, value in zip(module.parameters(), before):
                    p.copy_(value)

    def scenario(lab):
        end = lab.fit(Task(gated()), callbacks=[averages := Averages()], max_epochs=2)
        return rank_zeros(lab, getattr(averages, "found", None)), end

    matches_one_device(scenario)


def test_each_rank_may_generate_from_a_prompt_of_its_own():
    prompts = torch.tensor([[5, 9, 7], [11, 9, 7]])

    def scenario(lab):
        def generate(module, prompt):
            found = module.net.generate(
                prompt[None], max_new_tokens=3, output_scores=True, return_dict_in_generate=True
            )
            return torch.stack(found.scores).nan_to_num(0, 0, 0)

        def each_its_own(_, module):
            module.net.generation_config.suppress_tokens = list(range(4, 53))  # then both go on with the same token
            found.extend(generate(module, prompts[r]) for r in ([rank()] if lab.mp else [0, 1]))

        found, module = [], build("llama", 1)
        lab.fit(module, tokens(steps=2), callbacks=[LambdaCallback(on_validation_end=each_its_own)])
        return [lab.last.strategy.broadcast(found[0], r) for r in range(2)] if lab.mp else found

    matches_one_device(scenario, tolerance=1e-5)


def test_a_rank_keeps_its_own_seed_through_a_forward_pass_of_all():
    def scenario(lab):
        def sample(module, seed):
            with torch.random.fork_rng():
                torch.manual_seed(seed)
                return module.net(X).detach() + torch.randn(5)

        found = []
        each_its_own = lambda _, m: found.extend(sample(m, r) for r in ([rank()] if lab.mp else [0, 1]))  # noqa: E731
        lab.fit(Task(gated()), callbacks=[LambdaCallback(on_validation_end=each_its_own)])
        return [lab.last.strategy.broadcast(found[0], r) for r in range(2)] if lab.mp else found

    matches_one_device(scenario)


def test_modes_and_buffers_follow_the_first_rank():
    def sample(_, module, *__):
        if rank() == 0 and module.global_step == 1:
            module.freeze()
            module.net(X)
            module.unfreeze()
        elif rank() == 0:
            module.net[0](X)  # it has nothing sharded

    def scenario(lab):
        net = nn.Sequential(nn.BatchNorm1d(10), nn.Dropout(0.3).eval(), mlp())
        net[2][1].requires_grad_(False)
        return lab.fit(Task(net), callbacks=[LambdaCallback(on_train_batch_end=sample)])

    matches_one_device(scenario)


@pytest.mark.parametrize("mesh", ["2", "3 over gloo"])
def test_what_a_batch_hook_changes_on_rank_zero_reaches_the_next_step(mesh):
    def change(_, module, *__):
        net, step = module.net, module.global_step
        if rank() == 0:
            net[0].train(step % 3 > 0)
            net[2].requires_grad_(step != 2)
            if step % 2:
                net[1].scale = net[1].scale * 0.9
            net[1].shift.data.add_(0.1)
            with torch.no_grad():
                net[3].weight.mul_(1.1)

    def scenario(lab):
        scaled = pair(lambda self, x: self.down(self.up(x * self.scale + self.shift).tanh()))
        scaled.register_buffer("scale", torch.ones(10)), scaled.register_buffer("shift", torch.zeros(()))
        net = nn.Sequential(nn.Dropout(0.3), scaled, nn.LayerNorm(5), nn.LayerNorm(5).requires_grad_(False))
        to_eval = LambdaCallback(on_train_epoch_end=lambda _, module: rank() or module.net[0].eval())
        return lab.fit(Task(net), callbacks=[LambdaCallback(on_train_batch_start=change), to_eval], max_epochs=2)

    matches_one_device(scenario, **MESHES[mesh])


def test_frozen_weights_of_any_kind_pass_the_comparison():
    def scenario(lab):
        net = mlp()
        kinds = [torch.eye(3).to_sparse(), torch.ones(3, dtype=torch.int8), torch.ones(3).to(torch.float8_e4m3fn)]
        net[0].further = nn.ParameterList(nn.Parameter(each, requires_grad=False) for each in kinds)
        lab.trainer(precision="32-true").fit(Task(net), lab.loader())
        return net[1].weight.detach()

    matches_one_device(scenario)


def test_learning_rates_may_differ_between_two_updates():
    def take_first(trainer, *_):
        group = trainer.optimizers[0].param_groups[0]
        group["lr"] = trainer.strategy.broadcast(group["lr"])

    hooks = {"on_train_batch_end": lambda _, m, *__: rank() or change_rate(m), "on_before_optimizer_step": take_first}
    matches_one_device(lambda lab: lab.fit(Task(mlp()), callbacks=[LambdaCallback(**hooks)]))


@pytest.mark.parametrize(
    ("name", "value", "mesh"), [("lr", torch.tensor(0.01), "2"), ("weight_decay", 0.3, "2"), ("lr", 0.01, "layerwise")]
)
def test_an_update_with_other_hyperparameters_on_one_rank_is_refused(name, value, mesh):
    class Changes(Task):
        def optimizer_step(self, epoch, index, optimizer, closure):
            if rank() == 0:
                optimizer.param_groups[0][name] = value
            optimizer.step(closure)

    found = errors(2, lambda: Lab(**MESHES[mesh]).fit(Changes(mlp())))
    assert all("different learning rates, weight decays" in error for error in found), found


def test_a_lone_graph_has_the_hooks_and_leaves_common_graphs_alone():
    def scenario(lab):
        def differentiate(_, module):
            weight(module).register_hook(lambda grad: grad * 0.5)
            if lab.mp:
                if rank() == 0:
                    weight(module).sum()
                dist.new_group()
            if rank() == 0:
                module.kept = module.net(X)
                found.append(gradients_of_weights(module))
            found.append(gradients_of_weights(module))

        found = []
        lab.fit(Task(gated()), callbacks=[LambdaCallback(on_train_end=differentiate)])
        return rank_zeros(lab, found)

    matches_one_device(scenario)


def test_hooks_and_running_statistics_on_one_rank():
    def scenario(lab):
        def watch(module):
            module.net(X)  # in training mode
            module.net[1].register_forward_hook(
                lambda layer, _, out: None if layer.training else seen.append(out.std())
            )

        seen = []
        _, end = on_rank_zero(lab, "on_validation_start", watch, Task(mlp(nn.BatchNorm1d(23))))
        _, other_end = on_rank_zero(
            lab, "on_train_batch_end", lambda m: m.net(X).detach(), Task(mlp(nn.BatchNorm1d(23)))
        )
        return rank_zeros(lab, seen), end, other_end

    matches_one_device(scenario)


@pytest.mark.filterwarnings("ignore:.*is deprecated")
@needs_jit("trace")
@needs_jit("script")
def test_one_rank_traces_scripts_and_exports_the_module():
    def export(module):
        net = module.net
        graphs = [torch.jit.trace(net, X), torch.jit.script(net), torch.export.export(net, (X,)).module()]
        return [graph(X * 2).detach() for graph in graphs]

    matches_one_device(lambda lab: on_rank_zero(lab, "on_train_epoch_end", export, Task(mlp())))


@pytest.mark.filterwarnings("ignore:.*is deprecated")
@needs_jit("script")
def test_training_a_module_that_was_scripted_during_the_run_is_refused():
    def scenario(lab):
        script = LambdaCallback(on_train_start=lambda _, m: setattr(m, "net", torch.jit.script(m.net)))
        with pytest.raises(RuntimeError, match="training it would not change the weight"):
            lab.fit(Task(mlp()), callbacks=[script])

    Lab(2).run(scenario)


def test_a_module_that_stays_sharded_is_served_in_every_hook_of_a_call():
    class Saves(ModelCheckpoint):
        def _save_checkpoint(self, trainer, path):
            super()._save_checkpoint(trainer, path)
            read(trainer, trainer.lightning_module)

    def read(trainer, module, *_, **__):
        if trainer.is_global_zero:
            found.append(pickle.loads(pickle.dumps(module.net.state_dict())))

    def scenario(lab):
        hooks = dict.fromkeys(["setup", "on_load_checkpoint", "on_fit_end", "teardown", "on_test_start"], read)
        hooks["on_exception"] = read
        module, callbacks = Task(mlp()), [LambdaCallback(**hooks), Saves(every_n_train_steps=2)]
        trainer = lab.trainer({"keep_sharded": True}, callbacks=callbacks, enable_checkpointing=True)
        trainer.fit(module, lab.loader())
        trainer.test(module, lab.loader(), "best", verbose=False)
        module.loss = None
        with pytest.raises(TypeError):
            trainer.test(module, lab.loader(), verbose=False)
        return rank_zeros(lab, found)

    found = []
    assert len(matches_one_device(scenario)) == 12


def edit(module):
    weight(module).data.mul_(0.5)


def edit_memory(module):
    weight(module).detach().numpy()[0] = 1


def leave_gradients(module):
    module.net(X).sum().backward()


def step_alone(module):
    module.trainer.optimizers[0].step()


def wait_alone(module):
    dist.barrier()


def forward(module):
    module.net(X)


def change_rate(module):
    module.trainer.optimizers[0].param_groups[0]["lr"] /= 2


def edit_whole_weight(module):
    nn.init.zeros_(module.net[0].down.bias)


@pytest.mark.parametrize(
    ("fault", "hook", "mesh", "said"),
    [
        (edit, "on_train_batch_end", "2", "This rank edited net.0.up"),
        (edit, "training_step", "2", "edited net.0.up [3, 2] times"),
        (edit_memory, "on_train_epoch_end", "3 over gloo", "edited the memory of net.0.up"),
        (edit_whole_weight, "on_train_batch_end", "2", "net.0.down.bias"),
        (change_rate, "on_train_batch_end", "2", "different learning rates"),
        (leave_gradients, "on_after_backward", "2", "different gradients"),
        (step_alone, "on_train_batch_end", "2", "This rank edited"),
        (wait_alone, "on_validation_end", "2", "rank 0 is at 'torch.distributed's barrier'"),
        (forward, "training_step", "3 over gloo", "move such code to a hook"),
    ],
)
def test_a_disagreement_is_an_error_at_the_users_line(fault, hook, mesh, said):
    def scenario(lab):
        def call(_, module, *__):
            if rank() == 0 and module.global_step > 1:
                fault(module)

        class Faulty(Task):
            def training_step(self, batch):
                if hook == "training_step":
                    call(None, self)
                return super().training_step(batch)

        lab.fit(Faulty(gated()), callbacks=[] if hook == "training_step" else [LambdaCallback(**{hook: call})])

    lab = Lab(**MESHES[mesh])
    found = outcomes(lab.world, lambda: scenario(lab))
    assert all(each.error and said in each.error for each in found), found
    is_found_after_the_hook = fault in (edit_whole_weight, change_rate)
    line = "" if is_found_after_the_hook else inspect.getsourcelines(fault)[1] + 1
    assert f"{__file__}:{line}" in found[0].error
    assert all(each.trace.count("lightning_mp/") <= 3 for each in found), found[0].trace


@pytest.mark.parametrize(("victim", "shared_memory"), [(0, True), (1, True), (1, False)])
def test_a_rank_that_dies_while_one_is_served_ends_the_job(victim, shared_memory):
    def read_for_ever(module):
        for turn in range(10**9):
            module.net(X)
            if turn == 3:
                os.kill(pids[victim], signal.SIGKILL)

    def scenario(lab):
        def note(trainer, _):
            pids.extend(trainer.strategy.broadcast(os.getpid(), r) for r in range(3))

        reads = LambdaCallback(
            on_train_epoch_end=lambda trainer, module: trainer.is_global_zero and read_for_ever(module)
        )
        lab.fit(Task(gated()), callbacks=[LambdaCallback(on_fit_start=note), reads], options={"timeout": 600})

    pids, start = [], time.monotonic()
    found = outcomes(3, lambda: scenario(Lab(3, shared_memory=shared_memory)))
    assert time.monotonic() - start < 30
    assert all("was killed" in each.error for number, each in enumerate(found) if number != victim), found


def test_a_steady_training_step_makes_no_roll_call():
    def scenario(lab):
        calls, roll_call = [], Gate._roll_call
        Gate._roll_call = lambda *args: calls.append(None) or roll_call(*args)
        counts = []
        for steps in (3, 6):
            lab.trainer(gradient_clip_val=1).fit(Task(gated()), lab.loader(vectors(steps=steps)))
            counts.append(len(calls))
            calls.clear()
        return counts

    for few, many in Lab(2).run(scenario):
        assert few == many > 0


@pytest.mark.parametrize(("mesh", "options"), [((2, 1), {}), ((1, 2), {"shard_weights": True})], ids=str)
def test_one_rank_reads_the_gradients_of_weights_whose_data_a_hook_has_replaced(mesh, options):
    def scenario(lab):
        norms = []

        def replace(_, module):
            for parameter in module.parameters():
                parameter.data = parameter.data * 0.9

        def read(trainer, module, _):
            if trainer.is_global_zero:
                norms.append([p.grad.norm().item() for p in module.parameters()])

        result = lab.fit(Task(mlp()), callbacks=[LambdaCallback(on_train_start=replace, on_before_optimizer_step=read)])
        return result, lab.last.strategy.broadcast(norms)

    matches_one_device(scenario, *mesh, **options)
