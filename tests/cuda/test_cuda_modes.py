"""Every mode and option on the stand-in CUDA device, against one card: in float64, with SGD and uneven sizes.

The steps of benchmarks/gpu.py, which tests/test_gpu_check.py runs there too, add the lower precisions, the gradient
scaler, the fused optimizers, failing ranks and compiling.
"""

import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from fake_cuda import cards, log
from lab import Lab, Net, Task, assert_same, matches_one_device, mlp, tokens, vectors
from lightning.pytorch.callbacks import LambdaCallback
from ranks import alone, errors, rank
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_mp import load_weights, local_tensor
from lightning_mp.advice import measure

pytestmark = pytest.mark.cuda

# Ranks in a replica, replicas, and the strategy's options.
MODES = {
    "model": (2, 1, {}),
    "data": (1, 2, {}),
    "hybrid": (2, 2, {}),
    "layerwise": (2, 1, {"layerwise": True}),
    "shard_optimizer": (1, 2, {"shard_optimizer": True}),
    "shard_weights": (1, 2, {"shard_weights": True}),
    "hybrid-shard_weights": (2, 2, {"shard_weights": True}),
    "sequence_parallel": (2, 1, {"sequence_parallel": True}),
    "context_parallel": (2, 1, {"context_parallel": True, "shard_weights": True}),
    "activation_checkpointing": (2, 1, {"activation_checkpointing": ["net.1"]}),
}
TEXT = tokens(length=7)


def block(net, x):
    q, k, v = (layer(net.norm(x)).unflatten(-1, (3, 8)).transpose(1, 2) for layer in (net.q, net.k, net.v))
    x = x + net.drop(net.mix(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)))
    return x + net.down(net.drop(net.up(x).tanh()))


def next_token_loss(net, batch):
    return F.cross_entropy(net(batch[0]).flatten(0, 1), batch[0].roll(-1, 1).flatten())


def language_model(dropout=0.0, **options):
    parts = {name: nn.Linear(10, 24, bias=False) for name in "qkv"} | {"mix": nn.Linear(24, 10)}
    parts |= {"norm": nn.LayerNorm(10), "up": nn.Linear(10, 23), "down": nn.Linear(23, 10), "drop": nn.Dropout(dropout)}
    return Task(nn.Sequential(nn.Embedding(53, 10), Net(block, **parts), nn.Linear(10, 53)), next_token_loss, **options)


@pytest.mark.parametrize("mode", MODES)
def test_training_evaluation_and_code_on_one_rank(mode):
    mp, dp, options = MODES[mode]
    dropout = 0.2 if Lab(mp, dp, **options).replicas == 1 else 0  # Replicas draw other masks than one card does.

    def scenario(lab):
        module, seen = language_model(dropout), []

        def look(trainer, module):
            parts = [local_tensor(p) for p in module.parameters()]
            assert {part.device for part in parts} == {torch.device("cuda", rank())}
            is_sharded = sum(map(torch.numel, parts)) < 0.8 * sum(p.numel() for p in module.parameters())
            assert is_sharded == (bool(lab.mp) and (mp > 1 or "shard_weights" in options))
            if trainer.is_global_zero:
                seen.append(module.net[1].up.weight.norm().item())

        flags = {"gradient_clip_val": 0.1, "accumulate_grad_batches": 2}
        result = lab.fit(module, TEXT, callbacks=[LambdaCallback(on_train_epoch_end=look)], **flags)
        tested = lab.last.test(module, lab.loader(TEXT[:2]), verbose=False)
        predicted = lab.last.predict(module, DataLoader(TEXT[:1], batch_size=None))
        return result, tested, predicted, lab.last.strategy.broadcast(seen)

    matches_one_device(scenario, mp, dp, **options)


@pytest.mark.parametrize("sharded_checkpoint", [False, True], ids=["file", "folder"])
def test_a_run_resumes_on_another_mesh(sharded_checkpoint):
    def first(lab):
        lab.trainer({"sharded_checkpoint": sharded_checkpoint}).fit(Task(mlp()), lab.loader())
        lab.last.save_checkpoint(lab.folder / "first.ckpt")

    def second(lab):
        return lab.fit(Task(mlp()), ckpt_path=lab.folder / "first.ckpt", max_epochs=2)

    want = alone(lambda: first(Lab()) or second(Lab()))
    Lab(2).run(first)
    assert (Lab(2).folder / "first.ckpt").is_dir() == sharded_checkpoint
    assert_same(Lab(1, 2, shard_weights=True).run(second), [want] * 2)


@pytest.mark.parametrize("loads", [False, True], ids=["drawn", "loaded"])
def test_a_module_on_the_meta_device(loads):
    with torch.random.fork_rng([]):
        torch.manual_seed(1)
        torch.save(Task(mlp()).state_dict(), "weights.pt")

    def scenario(lab):
        torch.manual_seed(0)
        with torch.device("meta" if lab.mp else "cpu"):
            module = Task(mlp())
        if loads and lab.mp:
            load_weights(module, "weights.pt")
        elif loads:
            module.load_state_dict(torch.load("weights.pt"))
        return lab.fit(module)

    matches_one_device(scenario)


def test_auto_measures_the_cards_and_trains_as_one_does(monkeypatch):
    probes = measure._probes  # Those of a GPU's size would take the stand-in minutes.
    monkeypatch.setattr(measure, "_probes", lambda device, _: probes(device, 1))
    monkeypatch.setattr(measure, "_SECONDS", 0)

    class OnItsDevice(Task):
        def training_step(self, batch):
            return super().training_step(batch) * torch.ones((), device=self.device)

    def scenario(lab):
        warnings.filterwarnings("error", ".*cannot be isolated")
        module = OnItsDevice(mlp())
        trainer = lab.trainer({"model_parallel_size": "auto"}, use_distributed_sampler=True, max_epochs=3)
        trainer.fit(module, DataLoader(TensorDataset(*vectors()[0]), batch_size=12))  # one batch on any mesh
        return module.state_dict()

    matches_one_device(scenario)


def test_sync_batchnorm():
    matches_one_device(lambda lab: lab.fit(Task(mlp(nn.BatchNorm1d(23))), sync_batchnorm=bool(lab.mp)), 2, 2)


def test_a_model_that_is_too_large_for_one_card_trains_on_two():
    def scenario(lab):
        module = Task(nn.Sequential(*(layer for _ in range(8) for layer in (nn.Linear(10, 999), nn.Linear(999, 10)))))
        # Weights, gradients and momentum take three times the weights' bytes.
        cards.set_capacity(int(2.5 * sum(p.nbytes for p in module.parameters())))
        lab.trainer(limit_val_batches=0).fit(module, lab.loader(vectors(outputs=(10,))))
        return lab.last.global_step

    assert errors(1, lambda: scenario(Lab()))[0].startswith("OutOfMemoryError")
    assert Lab(2).run(scenario) == [4, 4]


def assert_steady_steps_never_synchronise(lab, build, waits=0, **flags):
    """From the start of the third update to that of the fifth, so fetching a batch counts too.

    The only exceptions are that many `waits` for the checksums of recomputed blocks.
    """

    def scenario(lab):
        torch.set_default_dtype(torch.float32)
        counts = {}

        def note(trainer, *_):
            counts.setdefault(trainer.global_step, (len(log.synchronisations), len(log.collectives)))

        trainer = lab.trainer(callbacks=[LambdaCallback(on_train_batch_start=note)], limit_val_batches=0, **flags)
        trainer.fit(build(), lab.loader(tokens(length=7, steps=5 * trainer.accumulate_grad_batches)))
        synchronisations, collectives = map(slice, counts[2], counts[4])
        assert any(each.device == "cuda" for each in log.collectives[collectives])
        return log.synchronisations[synchronisations]

    for found in lab.run(scenario):
        assert [each.place.partition(":")[0] for each in found] == ["recomputation/checksums.py"] * waits


@pytest.mark.parametrize("mode", MODES)
def test_a_steady_step_never_synchronises_the_device(mode):
    mp, dp, options = MODES[mode]
    build = partial(language_model, dropout=0.2, optimizer=torch.optim.AdamW)
    flags = {"precision": "bf16-mixed", "gradient_clip_val": 0.1, "accumulate_grad_batches": 2}
    waits = 4 if mode == "activation_checkpointing" else 0  # for one event at the end of each backward pass
    assert_steady_steps_never_synchronise(Lab(mp, dp, **options), build, waits, **flags)


@pytest.mark.parametrize("mode", ["hybrid", "shard_optimizer", "shard_weights"])
def test_nor_does_one_with_a_gradient_scaler_and_a_fused_optimizer(mode):
    """With any other optimizer, torch's scaler itself reads whether the gradients have overflowed."""
    mp, dp, options = MODES[mode]
    build = partial(language_model, optimizer=partial(torch.optim.AdamW, fused=True))
    assert_steady_steps_never_synchronise(Lab(mp, dp, **options), build, precision="16-mixed")
