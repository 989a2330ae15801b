"""What shares a weight's memory, or hangs on its AccumulateGrad node, must follow the weight through a run."""

import gc
import os
import warnings

import numpy as np
import pytest
import safetensors.torch
import torch
from lab import Lab, Task, assert_same, matches_one_device, mlp, pair, regression, vectors
from lightning.pytorch.callbacks import LambdaCallback
from ranks import alone, rank
from torch import nn
from torch.autograd.graph import get_gradient_edge, register_multi_grad_hook
from torch.distributed.optim import _apply_optimizer_in_backward

from lightning_mp import local_tensor

# Both replicas get the same samples, so that a replica's own gradient is that of one device.
HALVES_ALIKE = [tuple(torch.cat([t[:6]] * 2) for t in batch) for batch in vectors()]
FSDP = {"shard_weights": True}


def train(lab, module, data=None, validation=None, options=(), **hooks):
    """Returns the module's weights. Its last layer must have been sharded."""

    def check(_, module):
        weight = list(module.parameters())[-2]
        assert not lab.mp or local_tensor(weight).numel() < weight.numel()

    callbacks = [LambdaCallback(**hooks), LambdaCallback(on_train_end=check)]
    lab.trainer(options, callbacks=callbacks).fit(module, lab.loader(data), validation)
    return {name: p.detach().clone() for name, p in module.named_parameters()}


def crossed():
    """A network whose cuts change once a step has been traced."""
    return pair(lambda net, x: net.down(net.up(x).tanh()))


def with_tensors_from_before_the_run(lab):
    def loss(net, batch):
        bias.mul_(0.9)  # in the middle of a step
        hidden = net.up(batch[0]).tanh()
        row.add_(0.01)
        return regression(net.down, (hidden, batch[1]))

    module = Task(crossed(), loss)
    flat = nn.utils.parameters_to_vector(module.net.up.parameters()).detach()
    nn.utils.vector_to_parameters(flat, module.net.up.parameters())
    bias, row = module.net.down.bias.data, module.net.down.weight.detach()[3]
    state = module.state_dict() if rank() == 0 else {}
    array, seen = module.net.down.weight.detach().cpu().numpy(), []

    def after_batch(*_):
        flat.clamp_(-0.2, 0.2)
        module.net.down.weight.data.mul_(1.01)
        seen.append([torch.tensor(array), flat.clone()])

    uneven = lab.loader(vectors(steps=1 + lab.replica))
    module.validation_step = lambda batch: module.net(batch[0])
    with warnings.catch_warnings(record=True, action="always") as caught:
        weights = train(lab, module, validation=uneven, on_train_batch_end=after_batch)
    assert any("share their memory" in str(each.message) for each in caught) == (bool(lab.mp) and rank() == 0)
    with torch.no_grad():
        module.net.down.weight.neg_()
    assert all(torch.equal(tensor, module.get_parameter(name)) for name, tensor in state.items())
    return [weights, seen, flat, torch.tensor(array)]


@pytest.mark.parametrize(("mp", "dp", "options"), [(2, 1, {}), (1, 2, FSDP | {"shared_memory": False})])
def test_tensors_from_before_the_run_go_on_sharing_memory(mp, dp, options):
    matches_one_device(with_tensors_from_before_the_run, mp, dp, **options)


def test_only_memory_that_is_held_elsewhere_is_mirrored():
    def count_mirrors(lab, module, **options):
        counts = []

        def count(*_):
            counts.append(len(module.net[3].weight.context.mirrors))
            if len(counts) == 2:
                held.clear()

        train(lab, module, on_train_batch_end=count, options=options)
        return counts

    def scenario(lab):
        module = Task(mlp())
        flat = nn.utils.parameters_to_vector(module.parameters()).detach()
        nn.utils.vector_to_parameters(flat, module.parameters())
        del flat
        in_one_buffer = count_mirrors(lab, module)
        held.append(module.net(torch.ones(1, 10)))
        return in_one_buffer, count_mirrors(lab, module)

    held = []
    for in_one_buffer, with_a_graph in Lab(2).run(scenario):
        assert in_one_buffer == [0] * 4
        assert with_a_graph[0] > 0 and with_a_graph[2:] == [0, 0]


def initial():
    return np.linspace(-0.2, 0.2, 115)


def test_a_weight_goes_on_sharing_the_memory_that_it_has_borrowed():
    def scenario(lab):
        path = f"{lab.folder}{rank()}.bin"
        initial().tofile(path)
        kept = [initial(), np.tile(initial(), 2), bytearray(initial()), initial(), *map(torch.tensor, [initial()] * 2)]
        makers = [
            lambda: torch.from_numpy(kept[0]),
            lambda: torch.from_numpy(kept[1][115:]),
            lambda: torch.frombuffer(kept[2], dtype=torch.float64),
            lambda: torch.from_dlpack(kept[3]),
            lambda: torch.from_numpy(kept[4].numpy()),
            lambda: kept[5][:],
            lambda: torch.from_numpy(np.memmap(path, np.float64, "r+")),
        ]
        module, seen = Task(mlp(*(nn.Linear(23, 5) if i % 2 == 0 else nn.Linear(5, 23) for i in range(8)))), []
        for layer, make in zip(module.net[2:], makers):
            layer.weight = nn.Parameter(make().view(layer.weight.shape))

        def after_batch(*_):
            assert not lab.mp or all(local_tensor(layer.weight).numel() < 115 for layer in module.net[2:])
            for each in kept:
                array = np.frombuffer(each) if isinstance(each, bytearray) else each
                array *= 1.1
                seen.append(torch.tensor(array.tolist()))
            seen.append(torch.tensor(np.fromfile(path)))

        return [train(lab, module, on_train_batch_end=after_batch), seen]

    matches_one_device(scenario)


def test_loaded_weights_get_no_mirror_and_arrays_get_one():
    def count_mirrors(lab, loaded):
        module, counts = Task(mlp(*(nn.Linear(23, 5) if i % 2 == 0 else nn.Linear(5, 23) for i in range(8)))), []
        for layer in module.net[2 : 2 + len(loaded)]:
            layer.weight = nn.Parameter(loaded.pop().view(layer.weight.shape))
        train(lab, module, on_train_batch_end=lambda *_: counts.append(len(module.net[-1].weight.context.mirrors)))
        return counts

    def scenario(lab):
        path, weights = f"weights{rank()}", {"w": torch.tensor(initial())}
        torch.save(weights, f"{path}.pt")
        for name in (f"{path}.safetensors", f"{path}.deleted"):
            safetensors.torch.save_file(weights, name)
        np.save(f"{path}.npy", initial())
        loaded = [
            torch.load(f"{path}.pt")["w"],
            torch.load(f"{path}.pt", mmap=True)["w"],
            safetensors.torch.load_file(f"{path}.safetensors")["w"],
            safetensors.torch.load_file(f"{path}.deleted")["w"],
            torch.tensor(initial()).share_memory_(),
        ]
        os.remove(f"{path}.deleted")
        arrays = [  # nothing shows that these have been dropped
            safetensors.torch.load(safetensors.torch.save(weights))["w"],
            torch.from_numpy(np.load(f"{path}.npy", mmap_mode="c")),
            torch.from_numpy(initial()),
        ]
        return count_mirrors(lab, loaded), count_mirrors(lab, arrays)

    assert Lab(2).run(scenario) == [([0] * 4, [3] * 4)] * 2


def test_ranks_may_not_train_a_weight_in_one_mapped_file():
    def scenario(lab):
        module = Task(mlp())
        module.net[0].weight = nn.Parameter(torch.from_numpy(np.memmap("common.bin", np.float64, "r+", shape=10)))
        with pytest.raises(ValueError, match="2 ranks have a trainable weight in the memory-mapped file"):
            train(lab, module)

    initial().tofile("common.bin")
    Lab(2).run(scenario)


def test_a_write_to_kept_memory_on_one_rank_is_refused():
    def scenario(lab):
        module = Task(mlp())
        kept = module.net[1].weight.data
        with pytest.raises(RuntimeError, match="memory of net.1"):
            train(lab, module, on_train_batch_end=lambda *_: rank() == 0 and kept[-1].zero_())

    Lab(2).run(scenario)


@pytest.mark.filterwarnings("ignore:.*is deprecated")
@pytest.mark.parametrize(("mp", "dp", "options"), [(2, 1, {}), (2, 2, FSDP)])
def test_what_is_taken_during_a_run_follows_the_training(mp, dp, options):
    def scenario(lab):
        module, kept, seen, x = Task(crossed()), {}, [], torch.ones(2, 10)

        def take(*_):
            kept["everywhere"] = torch.export.export(module.net.up, (x,)).module() if dp == 1 else None
            if rank() == 0:
                kept["array"] = module.net.up.weight.detach().numpy()
                if hasattr(torch.jit, "trace"):
                    kept["traced"] = torch.jit.trace(module.net, x, check_trace=False)

        def read(*_):
            if rank() == 0:
                seen.append([torch.tensor(kept["array"]), kept.get("traced", module.net)(x).detach()])
            if dp == 1:
                seen.append(kept["everywhere"](x).detach())

        def take_views(*_):
            kept["views"] = [module.net.down.weight.data, module.net.up.weight.detach()[::2]]

        train(lab, module, on_train_start=take, on_train_batch_end=read, on_train_end=take_views)
        with torch.no_grad():
            for parameter in module.parameters():
                parameter.mul_(2)
        read()
        return [seen, kept["views"]]

    want, (first, *others) = alone(lambda: scenario(Lab())), Lab(mp, dp, **options).run(scenario)
    assert_same(first, want)
    for got in others:
        assert_same(got[1], want[1])


def with_hooks_on_accumulators(lab):
    module, seen, nodes = Task(crossed(), optimizer=lambda _: torch.optim.SGD(net.down.parameters(), 0.05)), [], []
    net = module.net
    _apply_optimizer_in_backward(torch.optim.SGD, net.up.parameters(), {"lr": 0.05})
    early = get_gradient_edge(net.down.weight)
    early.node.register_prehook(lambda grads: (grads[0] / grads[0].norm(),))
    early.node.register_hook(lambda _, grads: seen.append(float(grads[0].sum())))

    def watch(*_):
        register_multi_grad_hook(
            list(net.down.parameters()), lambda grads: seen.append([float(g.sum()) for g in grads])
        )
        nodes.append(net.down.weight.expand_as(net.down.weight).grad_fn.next_functions[0][0])
        nodes[-1].register_hook(lambda *_: seen.append("accumulated"))

    def ask_by_edges(*_):
        edges = [get_gradient_edge(net.up.weight)]
        seen.append([g.sum(0).tolist() for g in torch.autograd.grad(net(torch.ones(2, 10)).sum(), [*edges, before])])

    before = get_gradient_edge(net.up.bias)
    watch()
    weights = train(lab, module, HALVES_ALIKE, on_fit_start=watch, on_train_epoch_end=ask_by_edges)
    net(torch.ones(2, 10)).sum().backward()
    counts = [sum(type(each) is kind for each in seen) for kind in (str, list, float)]
    return [weights, counts, [each for each in seen if each != "accumulated"], net.up.weight.detach()]


@pytest.mark.filterwarnings("ignore:A gradient is read while it accumulates")
@pytest.mark.parametrize(("mp", "dp", "options"), [(2, 1, {}), (1, 2, FSDP | {"shared_memory": False}), (2, 2, FSDP)])
def test_hooks_on_accumulate_grad_nodes_outlive_each_cut(mp, dp, options):
    matches_one_device(with_hooks_on_accumulators, mp, dp, **options)


def test_replicas_update_in_the_backward_pass_differentiate_alone_and_keep_an_edited_module():
    def scenario(lab):
        net, norms = mlp(), []
        _apply_optimizer_in_backward(torch.optim.SGD, net[1].parameters(), {"lr": 0.05})
        lab.trainer().fit(Task(net, optimizer=lambda _: torch.optim.SGD(net[3].parameters(), 0.05)), lab.loader())

        def probe(trainer, module, *_):
            if trainer.is_global_zero:
                gradients = torch.autograd.grad(module.net(torch.ones(2, 10)).square().sum(), list(module.parameters()))
                norms.append([float(each.norm()) for each in gradients])

        first = Task(mlp())
        train(lab, first, options=FSDP | {"keep_sharded": True}, on_train_batch_end=probe)
        norms = lab.last.strategy.broadcast(norms)
        with torch.no_grad():
            first.net[1].weight.mul_(0.5)
        first, lab.last = first if rank() == 0 else None, None
        gc.collect()
        return [net.state_dict(), norms, train(lab, Task(mlp()), options=FSDP)]

    matches_one_device(scenario, 1, 2)


def test_compiled_code_stays_compiled_and_sees_writes_to_kept_memory():
    def backend(graph, _):
        return lambda *args: runs.append(1) or graph(*args)

    def scenario(lab):
        module = Task(crossed())
        kept = module.net.up.weight.data
        module.net.compile(backend=backend)
        module.loss = lambda net, batch: regression(net, (kept.mul_(0.9), batch)[1])
        return [train(lab, module, on_train_batch_start=lambda *_: runs.clear()), len(runs)]

    runs = []
    assert matches_one_device(scenario)[-1] == 1


@pytest.mark.cuda
def test_on_a_gpu_only_memory_on_the_card_stays_shared():
    def scenario(lab):
        module, seen = Task(mlp()), []
        module.net[3].to(f"cuda:{rank()}")
        left, on_card = module.net[1].weight.data, module.net[3].weight.data

        def after_batch(*_):
            left.mul_(0.5)
            seen.append(on_card.clamp_(-0.1, 0.1).cpu())

        return [train(lab, module, on_train_batch_end=after_batch), left, seen]

    matches_one_device(scenario)
