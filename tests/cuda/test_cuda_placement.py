"""What only several cards show: modules that begin on another rank's card, and kernels that a GPU chooses."""

import os

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lab import Lab, Net, Task, matches_one_device, mlp, vectors
from lightning.pytorch.callbacks import LambdaCallback
from ranks import rank
from torch import nn

from lightning_mp import local_tensor
from lightning_mp.checkpoint import folder

pytestmark = pytest.mark.cuda

MESHES = [((2, 1), {}), ((1, 2), {"shard_weights": True})]


@pytest.mark.parametrize(("mesh", "options"), MESHES, ids=str)
@pytest.mark.parametrize("begins_on", [("cuda:0", "cuda:0"), ("cuda:0", "cpu"), ("cpu", "cpu")], ids=str)
def test_a_module_may_begin_anywhere_and_one_rank_reads_its_gradients(mesh, options, begins_on):
    def scenario(lab):
        norms = []

        def read(trainer, module, _):
            assert {local_tensor(p).device for p in module.parameters()} == {torch.device("cuda", rank())}
            module.to(f"cuda:{rank()}")
            if trainer.is_global_zero:
                norms.append([p.grad.norm().item() for p in module.parameters()])

        callback = LambdaCallback(on_before_optimizer_step=read)
        result = lab.fit(Task(mlp()).to(begins_on[rank()]), callbacks=[callback])
        return result, lab.last.strategy.broadcast(norms)

    matches_one_device(scenario, *mesh, **options)


@pytest.mark.parametrize("is_sharded_first", [False, True])
def test_a_buffer_that_a_callback_loads_reaches_the_card(is_sharded_first, monkeypatch):
    monkeypatch.setattr(folder, "FEW_CHUNKS", 1 if is_sharded_first else 16)

    def scenario(lab):
        def build():
            net = Net(lambda net, x: net.layers(x * net.scale), layers=mlp())
            net.register_buffer("scale", torch.ones(10), persistent=False)
            return Task(net)

        callback = LambdaCallback(
            on_load_checkpoint=lambda _, module, __: setattr(module.net, "scale", torch.ones(10) * 2)
        )
        lab.trainer().fit(build(), lab.loader())
        lab.last.save_checkpoint(lab.folder / "first.ckpt")
        trainer, module = lab.trainer(callbacks=[callback], max_epochs=2), build()
        trainer.fit(module, lab.loader(), ckpt_path=lab.folder / "first.ckpt")
        return module.state_dict()

    matches_one_device(scenario, 1, 2, shard_weights=True, sharded_checkpoint=True)


@pytest.mark.parametrize(("precision", "tolerance"), [("64-true", 1e-9), ("bf16-mixed", 3e-2)])
def test_attention_without_a_fused_kernel_has_one_cards_dropout(precision, tolerance):
    def attend(net, x):
        q, k, v = (layer(x).unflatten(-1, (-1, 4)).transpose(1, 2) for layer in (net.q, net.k, net.v))
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            y = F.scaled_dot_product_attention(q, k, v, dropout_p=0.4, is_causal=True, enable_gqa=True)
        return net.out(y.transpose(1, 2).flatten(2))

    def scenario(lab):
        torch.set_default_dtype(torch.float64 if precision == "64-true" else torch.float32)
        layers = {"q": nn.Linear(10, 24), "k": nn.Linear(10, 12), "v": nn.Linear(10, 12), "out": nn.Linear(24, 5)}
        module = Task(Net(attend, **layers))
        before = module.net.out.weight.detach().clone()
        result = lab.fit(module, vectors((7, 10), (7, 5)), precision=precision, limit_val_batches=0)
        assert not lab.mp or lab.last.strategy.plan["net.q"] == "column"
        return result["weights"]["net.out.weight"].cpu() - before, torch.rand(3, device=f"cuda:{rank()}")

    matches_one_device(scenario, 3, tolerance=tolerance)


def test_nccl_is_split_once_for_each_axis_and_gets_high_priority_streams():
    def scenario(lab):
        splits, split_group = [], dist.split_group

        def noting(split_ranks, **options):
            splits.append((split_ranks, os.environ.get("TORCH_NCCL_HIGH_PRIORITY")))
            return split_group(split_ranks=split_ranks, **options)

        dist.split_group = noting
        lab.trainer().fit(Task(mlp()), lab.loader())
        assert "TORCH_NCCL_HIGH_PRIORITY" not in os.environ
        return splits

    axes = [[[0, 1], [2, 3]], [[0, 2], [1, 3]], [[0, 1, 2, 3]]]
    assert Lab(2, 2).run(scenario) == [[(axis, "1") for axis in axes]] * 4
