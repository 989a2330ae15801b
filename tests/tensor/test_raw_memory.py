"""Code that needs more of a sharded tensor than its values: its memory, its identity or its class."""

import copy
import ctypes
import functools
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
from families import build
from lab import Lab, Net, Task, each_matches_one_device, matches_one_device, mlp, needs_jit, pair, tokens, vectors
from lightning.pytorch.callbacks import LambdaCallback
from ranks import errors, rank
from safetensors.torch import load_file, save_file, save_model
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from lightning_mp.tensor.context import find_context


def as_array(address, count):
    return np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(ctypes.c_double)), (count,))


def after_each_step(edit, net=mlp):
    def scenario(lab):
        found = []
        look = LambdaCallback(on_train_batch_end=lambda _, module, *__: found.append(edit(module.net)))
        return lab.fit(Task(net()), callbacks=[look]), found

    return scenario


def stepping_with(update):
    class Kernel(torch.optim.SGD):
        def step(self, closure):
            closure()
            with torch.no_grad():
                for p in self.param_groups[0]["params"]:
                    update(p, self.state[p])

    return lambda lab: lab.fit(Task(mlp(), optimizer=Kernel))


def through_pointers(p, state):
    momentum = state.setdefault("momentum", torch.zeros_like(p))
    weights, grads, momenta = (as_array(t.data_ptr(), p.numel()) for t in (p.data, p.grad.contiguous(), momentum))
    momenta += grads - 0.1 * momenta
    weights -= 0.05 * momenta


library = torch.library.Library("raw_memory_tests", "DEF")
library.define("descend(Tensor p, Tensor g) -> ()")  # it does not even say that it writes
library.impl("descend", lambda p, g: (p.data.sub_(g, alpha=0.05), None)[1], "CPU")


def swap_by_bits(p, state):
    other = p - 0.05 * p.grad
    for a, b in ((p, other), (other, p), (p, other)):
        a.view(torch.uint8).bitwise_xor_(b.view(torch.uint8))


def kept_memory(lab):
    kept, seen = {}, []

    def keep(trainer, module):
        first, last = module.net[1].weight, module.net[3].weight
        kept.update(array=first.detach().numpy()[2:, 1], address=last.data_ptr())
        kept.update(packed=torch.from_dlpack(module.net[1].bias.detach()))

    def use(trainer, module, *_):
        seen.append([kept["array"].sum(), as_array(kept["address"], 115).sum(), kept["packed"].clone()])
        assert kept["address"] == module.net[3].weight.data_ptr()
        kept["array"] *= 0.9
        as_array(kept["address"], 115)[::7] = 0.1
        kept["packed"].add_(0.01)

    result = lab.fit(Task(mlp()), callbacks=[LambdaCallback(on_train_start=keep, on_train_batch_end=use)])
    return result, seen


def addresses(net):
    w = net[1].weight
    views = (w.t(), w[3:], w[:, 2], w.view(-1)[-1], w.data.chunk(2, 1)[1], w[::2].t(), w[None].expand(2, -1, -1))
    geometry = [(v.data_ptr() - w.data_ptr(), v.stride(), v.storage_offset(), v.is_contiguous()) for v in views]
    return geometry, w.untyped_storage().nbytes(), w.data_ptr() == w.clone().data_ptr(), w.is_set_to(w.data)


def reshaped_in_place(net):
    net[1].weight.data.t_().unsqueeze_(0)[0, 2:5].mul_(0.5)
    net[3].weight.data[:, 1:].reshape(-1).zero_()  # a copy
    net[3].weight.data[:, 1:].contiguous().zero_()
    torch.vmap(lambda row: row.mul_(row.norm().clamp(max=0.9)))(net[3].weight.data)
    torch.empty(0).set_(net[1].weight.untyped_storage())[::11] = 0.1
    copy.copy(net[1].bias).data.add_(0.01)


def flat_vector(net):
    flat = nn.utils.parameters_to_vector(net.parameters()).detach() + torch.zeros(1)
    nn.utils.vector_to_parameters(flat, net.parameters())
    flat.mul_(0.9)


def views_of_views(net):
    weight = net[1].weight
    for _ in range(9):
        weight.data = weight.data.view(-1).clamp_(-0.2, 0.2).view_as(weight)
    assert not hasattr(weight, "lineage") or len(weight.lineage.calls) < 10
    return weight[1:].t().stride(), weight[1:].storage_offset()


class KnowsItsWeight(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight, layer):
        layer.weight.data.clamp_(-0.2, 0.2)
        weight.uses = getattr(weight, "uses", 0) + 1
        return weight * {layer.weight: 0.5}[weight] / layer.weight.uses

    @staticmethod
    def backward(ctx, grad):
        return grad, None


class Binarise(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        return weight.data.clamp_(-0.2, 0.2).sign() * weight.scale

    @staticmethod
    def backward(ctx, grad):
        return grad


class UpdatesInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.x, ctx.weight = x, weight.data
        return x @ weight.t()

    @staticmethod
    def backward(ctx, grad):
        dx = grad @ ctx.weight
        ctx.weight.sub_(grad.t() @ ctx.x, alpha=0.05)
        return dx, None


class Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx, function, x, *parameters):
        ctx.function = function
        ctx.save_for_backward(x, *parameters)
        return function(x)

    @staticmethod
    def backward(ctx, grad):
        x, *parameters = ctx.saved_tensors
        with torch.enable_grad():
            y = ctx.function(x := x.detach().requires_grad_())
        return None, *torch.autograd.grad(y, (x, *parameters), grad, allow_unused=True)


def binarised():
    net = pair(lambda s, x: s.down((s.up(x) + F.linear(x, Binarise.apply(s.up.weight))).tanh()))
    net.up.weight.scale = 0.1
    return net


def selective(policy):
    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    body = nn.Sequential(nn.Linear(10, 24, bias=False), nn.GLU(), nn.Linear(12, 5, bias=False), nn.GELU())
    return Net(lambda s, x: checkpoint(s.body, x, use_reentrant=False, context_fn=contexts), body=body)


def running_mean():
    def forward(s, x):
        h = s.up(x).relu()
        s.centre.data = 0.9 * s.centre + 0.1 * h.detach().mean(0)
        return s.down(h - s.centre)

    net = pair(forward)
    net.register_buffer("centre", torch.zeros(23))
    return net


def sharded_gradient(s, x):
    h = s.up(x).tanh()
    y = s.down(h)
    if y.requires_grad:
        mixed = h.softmax(-1)
        mixed.register_hook(lambda grad: grad * h.detach())
        y = y + mixed[:, :5]
    return y


def with_new_parameters(change):
    def scenario(lab):
        def start(trainer, module):
            change(module.net)
            trainer.strategy.setup_optimizers(trainer)

        return lab.fit(Task(mlp()), callbacks=[LambdaCallback(on_train_epoch_start=start)], max_epochs=2)

    return scenario


def rewrap(net):
    net[1].weight, net[3].weight = nn.Parameter(net[1].weight), nn.Parameter(net[3].weight.data * 0.9)


def tied_by_data(lab):
    def tie(trainer, module):
        module.net.back.weight.data = module.net.up.weight.data.t()
        module.net.shadow.data = module.net.up.weight.data

    net = pair(lambda s, x: s.down(s.up(s.back(s.up(x).tanh())) + x @ s.shadow.t()), back=nn.Linear(23, 10))
    net.register_buffer("shadow", torch.zeros(23, 10))
    return lab.fit(Task(net), callbacks=[LambdaCallback(on_train_epoch_end=tie)], max_epochs=2)


def exact_classes(lab):
    class Decays(Task):
        def configure_optimizers(self):
            return torch.optim.SGD([m.weight for m in self.modules() if type(m) is nn.Linear], 0.05)

    return lab.fit(Decays(mlp()))


def gated():
    """Its plan differs from the one that its structure suggests, so it is cut anew after the first step."""
    return Net(lambda s, x: s.down(F.glu(s.up(x))), up=nn.Linear(10, 24), down=nn.Linear(12, 5))


def views_of_a_copy(lab):
    twins, views = [], {}

    def start(trainer, module):
        twins.append(copy.deepcopy(module.net))
        views.update(twins[0].state_dict())

    def follow(trainer, module, *_):
        for name, value in module.net.state_dict().items():
            views[name].lerp_(value, 0.3)

    lab.fit(Task(gated()), callbacks=[LambdaCallback(on_train_start=start, on_train_batch_end=follow)])
    return twins[0].state_dict()


def wider_layers(lab):
    def widen(trainer, module):
        module.net.up, module.net.down = nn.Linear(10, 30), nn.Linear(15, 5)
        trainer.strategy.setup_optimizers(trainer)

    return lab.fit(Task(gated()), callbacks=[LambdaCallback(on_train_start=widen)], num_sanity_val_steps=1)


def training(net):
    return lambda lab: lab.fit(Task(net()))


SCENARIOS = {
    "a kernel that takes pointers": stepping_with(through_pointers),
    "a custom op": stepping_with(lambda p, _: torch.ops.raw_memory_tests.descend(p, p.grad)),
    "another dtype": stepping_with(swap_by_bits),
    "memory that is kept": kept_memory,
    "addresses and strides": after_each_step(addresses),
    "views and copies": after_each_step(reshaped_in_place),
    "to meta": after_each_step(lambda net: [(p.is_meta, p.shape) for p in copy.deepcopy(net).to("meta").parameters()]),
    "a flat vector": after_each_step(flat_vector),
    "views of views": after_each_step(views_of_views),
    "a function that knows its weight": training(
        lambda: pair(lambda s, x: s.down(F.linear(x, KnowsItsWeight.apply(s.up.weight, s.up)) + s.up(x)))
    ),
    "a function that edits": training(binarised),
    "a function that updates": training(
        lambda: pair(lambda s, x: s.down(UpdatesInBackward.apply(x, s.up.weight) + s.up(x).detach()))
    ),
    "a function that recomputes": training(
        lambda: Net(lambda s, x: Recompute.apply(s.core, x, *s.core.parameters()), core=mlp())
    ),
    "kept products": training(lambda: selective([torch.ops.aten.mm.default])),
    "all kept": training(lambda: selective(lambda *_, **__: CheckpointPolicy.MUST_SAVE)),
    "a buffer's data": training(running_mean),
    "a hook that returns a sharded tensor": training(lambda: pair(sharded_gradient)),
    "a sparse lookup": training(
        lambda: pair(lambda s, x: s.down(s.up(x + F.embedding(x.argmax(1), s.up.weight, sparse=True))))
    ),
    "new parameters": with_new_parameters(rewrap),
    "weight_norm": with_new_parameters(lambda net: normalise(net[1])),
    "a tie by data": tied_by_data,
    "exact classes": exact_classes,
    "views of a copy": views_of_a_copy,
    "wider layers": wider_layers,
}


def normalise(layer):
    if not nn.utils.parametrize.is_parametrized(layer):
        nn.utils.parametrizations.weight_norm(layer)


def test_it_gives_one_devices_result():
    def scenario(name, lab):
        result = SCENARIOS[name](lab)
        context = lab.mp and find_context(lab.last.strategy._mesh.model)
        assert not (context and context.mirrors) or name == "memory that is kept"
        return result

    each_matches_one_device({name: functools.partial(scenario, name) for name in SCENARIOS}, 3)


@pytest.mark.parametrize("layerwise", [False, True])
def test_it_does_with_replicas_too(layerwise):
    names = "a kernel that takes pointers", "a function that recomputes", "weight_norm"
    each_matches_one_device({name: SCENARIOS[name] for name in names}, 2, 2, layerwise=layerwise)


def read(path):
    return {name: tensor.clone() for name, tensor in load_file(path).items()}


def test_safetensors_transformers_and_peft_save_whole_weights():
    def scenario(lab):
        folder = lab.folder / str(rank())

        def save_all(trainer, module):
            module.net.save_pretrained(folder / "full")
            save_model(module, folder / "tied.safetensors")
            save_file({k: v.float() for k, v in module.state_dict().items()}, folder / "cast.safetensors")

        def save_adapters(trainer, module):
            module.net.save_pretrained(folder / "lora")

        folder.mkdir(parents=True)
        module = build("gpt2", 1)
        lab.fit(module, tokens(), callbacks=[LambdaCallback(on_train_epoch_end=save_all)])
        module.net = peft.get_peft_model(module.net, peft.LoraConfig(r=2, target_modules="all-linear"))
        lab.fit(module, tokens(), callbacks=[LambdaCallback(on_train_epoch_end=save_adapters)])
        first = lab.folder / "0"
        files = [first / "full/model", folder / "tied", folder / "cast", folder / "lora/adapter_model"]
        return [read(f"{file}.safetensors") for file in files]

    matches_one_device(scenario, tolerance=1e-6)  # transformers computes its loss in float32


def in_two_threads(net):
    with ThreadPoolExecutor(2) as pool, torch.no_grad():
        list(pool.map(net, torch.randn(40, 3, 10)))


@pytest.mark.parametrize(
    ("said", "call"),
    [
        ("swap_tensors would change", lambda net: torch.utils.swap_tensors(net[1].bias, torch.zeros(23))),
        ("this view of net.1", lambda net: nn.Parameter(net[1].weight.data[::2])),
        ("memory of net.1", lambda net: torch._C.TensorBase.set_(torch.zeros(23), net[1].bias.data)),
        ("Cannot access data pointer", lambda net: torch._C._to_dlpack(net[1].bias.data)),
        ("storage of net.1 was shrunk", lambda net: (net[1].weight.untyped_storage().resize_(0), net[1].weight * 1)),
        ("several threads", in_two_threads),
    ],
)
def test_what_cannot_be_right_is_refused(said, call):
    found = errors(2, lambda: after_each_step(call)(Lab(2)))
    assert all(said in error for error in found), found


@needs_jit("script")
def test_one_other_thread_and_a_whole_copy_serve():
    def call(net):
        with ThreadPoolExecutor(1) as pool:
            threaded = pool.submit(net, torch.ones(2, 10)).result()
        return threaded.detach(), torch.jit.script(pickle.loads(pickle.dumps(net)))(torch.ones(2, 10)).detach()

    matches_one_device(after_each_step(call))


@needs_jit("script")
def test_torch_is_unpatched_once_nothing_is_sharded():
    def scenario(lab):
        gc.collect()  # the sharded tensors of earlier tests in this process
        before = nn.TransformerEncoder.forward, nn.Parameter.__new__, torch.Tensor.__setattr__
        net = nn.TransformerEncoder(nn.TransformerEncoderLayer(12, 4, 26, dropout=0.0, batch_first=True), 1)
        other = copy.deepcopy(net)
        script = LambdaCallback(on_train_end=lambda *_: torch.jit.script(other))
        lab.fit(Task(net), vectors((6, 12), (6, 12)), callbacks=[script])
        assert before == (nn.TransformerEncoder.forward, nn.Parameter.__new__, torch.Tensor.__setattr__)
        return torch.jit.script(net)(torch.ones(1, 6, 12)).detach()

    matches_one_device(scenario)
