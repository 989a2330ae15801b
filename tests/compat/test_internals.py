"""Pins what each private name of torch and Lightning does. The probes in test_releases.py pin more of them."""

import contextlib
import importlib
import io
import sys
import types
from functools import partial

import pytest
import torch
from lab import QUIET, Task, mlp
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

from lightning_mp._compat import (
    autograd,
    dispatch,
    distributed_checkpoint,
    foreign_memory,
    modules,
    operators,
    optimizers,
    recomputation,
    tensors,
    torch_patches,
)
from lightning_mp._compat.patches import Patches
from lightning_mp._compat.trainer import internals, namespaces, run_patches
from lightning_mp.tensor import custom_functions


def test_tensors():
    x = torch.zeros(4)
    users, reference, view = tensors.storage_users(x), StorageWeakRef(x.untyped_storage()), x[1:]
    view += 1
    assert tensors.is_alias(x, view) and tensors.base_of(view) is x and tensors.is_view(view)
    assert (tensors.version_of(x), tensors.storage_users(x)) == (1, users + 1)
    assert tensors.storage_id(view) == tensors.storage_id(x) and tensors.storage_at(reference).nbytes() == 32
    assert tensors.negative_view(view).tolist() == [-1] * 3 and not tensors.is_zero_tensor(x)
    assert all(hasattr(x, name) for name in (*tensors.VIEW_REPLAYS, *tensors.GRADIENT_ATTRIBUTES))
    del x, view
    assert tensors.storage_at(reference) is None


def test_memory_that_torch_has_allocated_is_not_borrowed_and_stays_where_it_is():
    torch.save(torch.ones(3), "weight.pt")
    loaded = torch.load("weight.pt")
    array, users = loaded.numpy(), tensors.storage_users(loaded)
    assert not foreign_memory.is_borrowed(loaded) and not torch._C._is_cow_tensor(loaded)
    loaded += 1
    assert array.tolist() == [2] * 3 and tensors.storage_users(loaded) == users
    assert not foreign_memory.is_borrowed(torch.ones(3).share_memory_())
    assert foreign_memory.is_borrowed(torch.from_numpy(array)) and foreign_memory.is_borrowed(torch.as_tensor(array))
    assert foreign_memory.is_borrowed(torch.from_file("weight.pt", shared=True, size=2))


def test_an_alias_of_a_functions_apply_is_redirected(monkeypatch):
    class Custom(torch.autograd.Function):
        pass

    original = autograd.direct(Custom)  # what `Custom.apply` is from torch 2.14
    monkeypatch.setattr(torch_patches, "owner_of_apply", lambda: torch.autograd.Function)
    monkeypatch.setitem(sys.modules, "kernels", library := types.ModuleType("kernels"))
    layer = type("Layer", (nn.Module,), {"of_class": original})()
    library.custom = layer.own = original
    with Patches() as patches:
        torch_patches.replace_function_apply(patches, lambda *args: args)
        custom_functions.guard_aliases(patches, nn.Sequential(layer))
        assert library.custom(7) == layer.own(7) == layer.of_class(7) == (Custom, 7)
    assert library.custom is layer.own is layer.of_class is original


def test_hooks_move_from_leaf_to_leaf():
    first, second = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(()))
    first.register_hook(lambda grad: 3 * grad)
    first.register_post_accumulate_grad_hook(lambda leaf: leaf.grad.add_(1) is None or None)
    tensors.set_hooks(second, tensors.hooks_of(first))
    second.backward()
    assert second.grad == 4


def test_autograd():
    seen, x = [], torch.ones(1, requires_grad=True)
    x.register_hook(lambda _: autograd.after_backward_pass(partial(seen.append, autograd.in_backward_pass())))
    (x * 2).backward()
    assert seen == [True] and not autograd.in_backward_pass()


def test_the_node_that_runs_first_is_found_without_a_backward_pass():
    x = torch.ones(2, requires_grad=True)
    early, late, unused = x.sin(), x.cos(), x.exp()
    numbers = {autograd.node_number(each.grad_fn) for each in (early, late, unused)}
    assert autograd.first_to_run((early + late.tanh().tanh()).grad_fn, numbers) is late.grad_fn
    assert autograd.first_to_run(x.sum().grad_fn, numbers) is autograd.first_to_run(None, numbers) is None


def test_dispatch():
    seen = []
    torch.vmap(lambda x: seen.extend([dispatch.in_transform(), dispatch.is_transformed(x)]) or x)(torch.ones(2))
    with torch.autograd.forward_ad.dual_level(), torch.device("meta"):
        seen += [dispatch.in_forward_ad(), type(dispatch.function_modes()[0]) is dispatch.DeviceContext]
    assert seen == [True] * 4 and not (dispatch.in_transform() or dispatch.in_forward_ad() or dispatch.in_fake_mode())
    assert torch.zeros in dispatch.device_constructors()


def test_modules_and_operators():
    net = nn.Sequential(nn.BatchNorm1d(2))
    assert list(modules.own_children(net)) == ["0"] and list(modules.own_parameters(net[0])) == ["weight", "bias"]
    assert "running_mean" in modules.own_buffers(net[0]) and hasattr(nn.init, modules.TRUNCATED_NORMAL)
    assert dict(modules.named_buffers(net)) == dict(net.named_buffers())
    compiled = torch.compile(net)
    assert next(iter(compiled.state_dict())).startswith(modules.COMPILED_PREFIX)
    assert modules.EXAMPLE_INPUT in vars(Task(net))
    assert operators.edits_operands(torch.ops.aten.add_.Tensor) and len(operators.on_lists(["add"])) == 6
    assert operators.safe_softmax(torch.full((2,), -torch.inf), 0).tolist() == [0, 0]


def test_what_changes_the_call_of_a_module():
    layer = nn.Linear(2, 2)
    for register in (layer.register_full_backward_pre_hook, nn.modules.module.register_module_forward_hook):
        with register(print):
            assert not modules.is_called_as_usual(layer)
    assert modules.is_called_as_usual(layer) and getattr(layer, modules.CALL)(torch.ones(2)).shape == (2,)
    seen = [recomputation.is_recomputed()]
    checkpoint(lambda x: seen.append(recomputation.is_recomputed()) or x, torch.ones(1), use_reentrant=False)
    assert seen == [False, True]


def test_recomputation():
    weight, seen, given = nn.Parameter(torch.ones(2, 2)), [], []

    def see(tensor):
        source = recomputation.source_of(tensor, {id(weight)})
        seen.append((source is not None and source[0] is weight, recomputation.is_result_of_running_kernel(tensor)))

    def run(x):
        with recomputation.watching_saved_tensors(see), contextlib.suppress(recomputation.StopRecomputation):
            assert recomputation.is_recomputed()
            return weight.half().t().sin().exp()

    with Patches() as patches:
        recomputation.before_checkpoints(patches, lambda function, args: given.append(args[-1]) or (function, args))
        checkpoint(run, 7, use_reentrant=False).sum().backward()
    assert seen == [(True, False), (False, True)] * 2 and given == [7]
    assert recomputation.has_own_values(weight) and not recomputation.has_own_values(weight.to("meta"))
    assert not recomputation.multiplies_coarsely(weight.device)


def test_optimizers():
    weight, seen = nn.Parameter(torch.ones(1)), []
    weight.grad, optimizer = torch.ones(1), torch.optim.Adam([weight])
    optimizer.register_step_post_hook(lambda *_: seen.append("the user's"))
    with Patches() as patches:
        optimizers.first_after_step(patches, optimizer, lambda *_: seen.append("ours"))
        optimizers.replace_list_group(
            patches, optimizer, lambda *args: seen.append(optimizers.list_group(optimizer, *args))
        )
        optimizer.step()
    optimizer.step()
    assert seen == [False, "ours", "the user's", "the user's"] and optimizer.state[weight]["step"] == 2
    assert optimizers.takes_step_hooks(optimizer) and optimizers.takes_state_dict_hooks(optimizer)


def test_distributed_checkpoint():
    place = distributed_checkpoint.StorageInfo("file", 2, 3)
    assert distributed_checkpoint.entry_in(io.BytesIO(b"0123456"), place).read() == b"234"


@pytest.mark.parametrize("name", [namespaces.LIGHTNING, namespaces.PYTORCH_LIGHTNING])
def test_the_trainer_has_what_is_patched(name):
    class OnlyReplacing(Patches):
        def set(self, owner, name, value):
            assert hasattr(owner, name), name
            super().set(owner, name, value)

    names = namespaces.namespace(name)
    trainer = importlib.import_module(name).Trainer(accelerator="cpu", **QUIET)
    assert namespaces.namespace_of(trainer) is names and internals.signal_connector(trainer).trainer is trainer
    with OnlyReplacing() as patches:
        run_patches.act_as_one_device(patches, trainer)
        for patch in ("before_training_batches", "around_signal_handlers", "around_requeue_save", "replace_linking"):
            getattr(run_patches, patch)(patches, trainer, print)
        run_patches.around_evaluations(patches, trainer, print, print)
        run_patches.replace_checkpoint_search(patches, trainer, print, print)
    assert internals.precision_name(64) == "64-true" and internals.trainer_of(Task(mlp())) is None
