"""Cross-entropy on logits that are split by class: its memory, and the backward passes that must survive saving it."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from fake_cuda import log
from ranks import on_mesh
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from lightning_mp.comm.mesh import Mesh
from lightning_mp.tensor.context import context_of
from lightning_mp.tensor.cut import even
from lightning_mp.tensor.placement import Replicate, Shard
from lightning_mp.tensor.redistribute import redistribute
from lightning_mp.tensor.sharded import wrap


def options(classes, dtype, device="cpu"):
    weighted = {"weight": torch.linspace(0.5, 2, classes, dtype=dtype, device=device)}
    return [{}, {"label_smoothing": 0.1, "ignore_index": 2}, {"label_smoothing": 0.2, **weighted}]


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_peak_is_one_float32_copy_beside_the_logits_and_their_16_bit_gradient(dtype):
    group = Mesh.fake(2, 1).model
    context = context_of(group)  # noqa: F841  (as an engine holds it)
    for flags in options(4000, dtype, "cuda"):
        local = torch.randn(16, 2000, dtype=dtype, device="cuda", requires_grad=True)
        target = torch.arange(16, device="cuda")
        logits, before = wrap(local, Shard(group, 1, even(4000, 2))), local.detach().clone()
        F.cross_entropy(logits, target, **flags)  # the cut keeps a table from its first use
        log.synchronisations.clear()
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        with torch.autograd.set_multithreading_enabled(False):  # as under the engine
            F.cross_entropy(logits, target, **flags).backward()
        assert not log.synchronisations
        gradient = local.nbytes if dtype == torch.bfloat16 else 0
        assert 1 <= (torch.cuda.max_memory_allocated() - held - gradient) / (4 * local.numel()) < 1.05
        assert torch.equal(local, before)


def twice(loss_of, x):
    loss = loss_of(x).sum()
    return torch.autograd.grad(loss, x, retain_graph=True), torch.autograd.grad(3 * loss, x)


def third_order(loss_of, x):
    loss = loss_of(x).square().sum()
    (first,) = torch.autograd.grad(loss, x, create_graph=True)
    (second,) = torch.autograd.grad(first.square().sum(), x, create_graph=True)
    return first, second, torch.autograd.grad(loss + second.square().sum(), x)


def batched(loss_of, x):
    return torch.autograd.grad(loss_of(x), x, torch.eye(5), is_grads_batched=True)


def recomputed(loss_of, x):
    return twice(partial(checkpoint, loss_of, use_reentrant=False), x)


def selectively_recomputed(loss_of, x):
    def policy(_, operator, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if "sum" in str(operator) else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = partial(create_selective_checkpoint_contexts, policy)
    return torch.autograd.grad(checkpoint(loss_of, x, use_reentrant=False, context_fn=contexts).sum(), x)


def test_every_kind_of_backward_pass_gives_one_devices_gradient():
    x, target = torch.randn(5, 7, requires_grad=True), torch.tensor([0, 2, 6, 3, 3])

    def loss_of(sharding, flags, whole):
        logits = whole * 1
        if not flags:  # one rank has no finite logit
            logits[1, 4:] = -torch.inf
        if sharding:
            logits = wrap(redistribute(logits, Replicate(sharding.group), sharding, "test").clone(), sharding)
        losses = F.cross_entropy(logits, target, reduction="none", **flags)
        logits.detach().zero_()  # one device does not need them any more either
        return losses

    def work(mesh):
        sharding = Shard(mesh.model, 1, even(7, 2))
        for flags in options(7, torch.float64):
            for differentiate in (twice, third_order, batched, recomputed, selectively_recomputed):
                got, want = (differentiate(partial(loss_of, each, flags), x) for each in (sharding, None))
                torch.testing.assert_close(got, want, rtol=1e-10, atol=1e-12)

    on_mesh(2, work)
