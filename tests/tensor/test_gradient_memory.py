"""A weight's gradient goes into the memory of the last one, or is added in place, only where nobody can tell."""

import pytest
import torch
from lab import Lab, Net, Task, matches_one_device, mlp, vectors
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from lightning_mp import local_tensor
from lightning_mp.tensor import gradient_memory


@pytest.fixture(autouse=True)
def for_weights_of_any_size(monkeypatch):
    monkeypatch.setattr(gradient_memory, "LEAST_BYTES", 0)


@pytest.mark.parametrize("layerwise", [False, True])
def test_the_memory_is_reused_and_gradients_are_added_in_place(layerwise):
    def scenario(lab):
        fresh, product = [], gradient_memory.GradientMemory.product

        def watched(memory, left, right, weight, node):
            spare = memory._spares.get(id(weight))
            address, spare = spare is not None and spare.data_ptr(), None
            result = product(memory, left, right, weight, node)
            fresh.append(result is not None and result.data_ptr() != address)
            return result

        gradient_memory.GradientMemory.product = watched
        lab.trainer(accumulate_grad_batches=2 - layerwise).fit(Task(mlp()), lab.loader(vectors(steps=6)))
        return fresh

    for fresh in Lab(2, layerwise=layerwise).run(scenario):
        assert len(fresh) == 12 and fresh[0] and not any(fresh[4:])


HOLDERS = {
    "the tensor": lambda grad: grad,
    "a view": lambda grad: grad.detach().t(),
    "an array": lambda grad: grad.numpy(),
    "the slice": local_tensor,
    "the slice's array": lambda grad: local_tensor(grad).numpy(),
    "the slice's storage": lambda grad: local_tensor(grad).untyped_storage(),
}


def test_a_gradient_that_is_kept_stays_as_it_was():
    def read(held):
        is_storage = isinstance(held, torch.UntypedStorage)
        return bytes(held.tolist()) if is_storage else held.tolist()

    def scenario(lab):
        for name, hold in HOLDERS.items():
            task, kept = Task(mlp()), []

            def keep(*_, hold=hold, task=task, kept=kept):
                held = hold(task.net[1].weight.grad)
                kept.append((held, read(held)))

            def check(*_, kept=kept, name=name):
                assert len(kept) == 4 and all(read(held) == value for held, value in kept), name

            watch = LambdaCallback(on_train_batch_end=keep, on_train_end=check)
            lab.trainer(callbacks=[watch]).fit(task, lab.loader())

    Lab(2).run(scenario)


@pytest.mark.parametrize("mesh", [(2, 1), (2, 2)], ids=str)
def test_hooks_ties_and_inner_passes_see_what_one_device_shows(mesh):
    class Probing(torch.autograd.Function):
        """It asks for a weight's gradient in the middle of the pass, which must not add to `.grad`."""

        @staticmethod
        def forward(ctx, x, net):
            ctx.net = net
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            with torch.enable_grad():
                (inner,) = torch.autograd.grad(ctx.net.down(torch.ones(2, 23)).sum(), ctx.net.down.weight)
            return grad * inner.mean(), None

    def forward(s, x):
        x = s.down(s.up(Probing.apply(s.norm(x), s)).tanh())
        return s.head(s.down(s.up(x).tanh()))

    def scenario(lab):
        layers = {"up": nn.Linear(10, 23), "down": nn.Linear(23, 10), "head": nn.Linear(10, 5)}
        net = Net(forward, norm=nn.LayerNorm(10), **layers)
        net.up.weight.register_hook(lambda grad: grad * 0.5)
        nodes = []

        def hook_the_node(*_):
            nodes[:] = [torch.autograd.graph.get_gradient_edge(local_tensor(net.head.weight)).node]
            nodes.append(nodes[0].register_prehook(lambda grads: (grads[0] * 2,)))

        task = Task(net)
        task.on_before_backward, task.on_after_backward = hook_the_node, lambda: nodes.pop().remove()
        return lab.fit(task, vectors(steps=6), accumulate_grad_batches=3)

    matches_one_device(scenario, *mesh)
