"""The cost model, and the mesh that it chooses."""

import json
import os
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from blocks import SEQUENCES, Block
from families import build
from lab import Lab, Net, Task, assert_same, mlp, tokens, vectors
from lightning.pytorch.callbacks import LambdaCallback
from ranks import errors, rank, results
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_mp import advise, linear_traffic
from lightning_mp.advice import picture
from lightning_mp.advice.dry_run import DryRuns
from lightning_mp.advice.estimate import estimate
from lightning_mp.advice.machine import Machine
from lightning_mp.advice.mesh_shape import MeshShape
from lightning_mp.integrations.trainer import auto
from lightning_mp.run.config import Config

SLOW_LINK = dict(vars(Machine.of("pcie")), bandwidth=1e8, latency=1e-7, operation_seconds=1e-9)
SLOW_LINK = {name: value for name, value in SLOW_LINK.items() if isinstance(value, float)}


def test_linear_traffic():
    found = [linear_traffic(style, 128, 1000, 500, 2) for style in ("row", "column", "data")]
    assert found == [128_000, 160_000, 500_000]
    with pytest.raises(ValueError, match="style"):
        linear_traffic("diagonal", 1, 1, 1, 2)


@pytest.mark.parametrize("style", ["row", "column"])
def test_a_layer_sends_what_linear_traffic_says(style):
    task = Task(nn.Sequential(nn.LayerNorm(1000), nn.Linear(1000, 500)))
    advice = advise(task, (torch.zeros(128, 1000), torch.zeros(128, 500)), 2, link="pcie", plan={"net.1": style})
    assert [mesh.elements_sent for mesh in advice.grids[:2]] == [
        500_000 + 2500,
        linear_traffic(style, 128, 1000, 500, 2),
    ]


def convolutional():
    return Task(nn.Sequential(nn.Conv2d(1, 3, 3), nn.Flatten(), nn.Linear(48, 21), nn.ReLU(), nn.Linear(21, 5)))


MODELS = {
    "convolutional": (convolutional, vectors((1, 6, 6))),
    "block": (lambda: Task(nn.Sequential(Block(), Block("heads"))), SEQUENCES),
    "llama": (lambda: build("llama", 1), tokens()),
}


@pytest.mark.parametrize(("name", "divided"), [*((name, False) for name in MODELS), ("block", True)])
def test_predicted_traffic_is_what_the_ranks_send_in_every_mode(name, divided):
    make, data = MODELS[name]

    def scenario(lab):
        marks = []

        def mark(trainer, *_):
            groups = {getattr(trainer.strategy._mesh, name) for name in ("model", "data", "world")}
            marks.append(np.sum([(group.collectives, group.elements, group.bytes) for group in groups], 0))

        lab.trainer(callbacks=[LambdaCallback(on_train_batch_end=mark)]).fit(make(), lab.loader(data))
        return tuple(marks[-1] - marks[-2])

    grids = advise(make(), data[0], 4, link="pcie", min_shard_size=0, precision="64-true", shard_weights=divided).grids
    assert [mesh.mode for mesh in grids][:5] == ["data", "hybrid", "model", "layerwise", "layerwise"]
    options = {"shared_memory": False, "shard_weights": divided}
    labs = [
        Lab(mesh.model_parallel_size, mesh.data_parallel_size, **mesh.layout.arguments, **options) for mesh in grids
    ]
    for mesh, sent in zip(grids, results(4, lambda: list(map(scenario, labs)))[0], strict=True):
        assert sent == (mesh.collectives, mesh.elements_sent, mesh.bytes_sent), mesh


def wide():
    with torch.device("meta"):
        return nn.Sequential(nn.Linear(1000, 4096), nn.GELU(), nn.Linear(4096, 500))


def test_small_batches_get_model_and_large_ones_data_parallelism():
    link = {**SLOW_LINK, "latency": 1e-3}
    few, many = (advise(wide(), torch.empty(size, 1000), 2, link=link) for size in (16, 65536))
    assert (few.best.mode, many.best.mode) == ("model", "data")
    assert few.overrides == ["parallelism=model", "parallelism.model_parallel_size=2", "trainer.devices=2"]
    assert "Trainer(devices=2, strategy=HybridParallelStrategy(model_parallel_size=2" in str(few)
    assert few.best.optimizer_state == pytest.approx(2 * few.best.weights, rel=1e-3)
    assert few.best.weights == pytest.approx(8 * 4096 * 1500 / 2, rel=1e-2)
    predict = partial(estimate, few._dry_runs, few._machine)
    pairs = {mesh.mode: [predict(mesh.layout, n) for n in (8, 32)] for mesh in few.grids[:2]}
    assert picture.lines(pairs, np.array([16, 65536])).argmin(0).tolist() == [1, 0]


def test_without_latency_paired_layerwise_beats_broadcasting_the_batch():
    by_mode = {mesh.mode: mesh for mesh in advise(wide(), torch.empty(16, 1000), 2, link=SLOW_LINK).grids}
    assert by_mode["layerwise"].collectives > by_mode["model"].collectives
    assert by_mode["layerwise"].seconds < by_mode["model"].seconds


def test_a_mesh_that_does_not_fit_is_not_recommended():
    advice = advise(wide(), torch.empty(64, 1000), 4, link={**SLOW_LINK, "bandwidth": 1e13, "memory": 80e6})
    assert advice.best.model_parallel_size == 4 and not advice.grids[0].fits


def test_advice_leaves_the_module_alone_and_writes_its_files():
    task = Task(nn.Sequential(nn.BatchNorm1d(10), nn.Dropout(), mlp()))
    before = {name: tensor.clone() for name, tensor in task.state_dict().items()}, torch.get_rng_state()
    advice = advise(task, vectors()[0], 2, link="NVLink")
    advice.write_json("plan.json"), advice.plot("plan.png")
    assert_same((task.state_dict(), torch.get_rng_state()), before, 0)
    assert json.loads(Path("plan.json").read_text())["recommendation"]["arguments"] == advice.arguments
    assert Path("plan.png").read_bytes().startswith(b"\x89PNG")


def test_seventy_billion_parameters_on_512_gpus():
    with torch.device("meta"):
        pairs = [layer for _ in range(10) for layer in (nn.Linear(43008, 81920), nn.GELU(), nn.Linear(81920, 43008))]
    advice = advise(
        nn.Sequential(*pairs), torch.empty(4096, 43008, device="meta"), 512, link="infiniband", precision="bf16-true"
    )
    assert advice.best.fits and not advice.grids[0].fits and advice.grids[0].weights > 2 * 70e9
    assert "trainer.num_nodes=64" in advice.overrides


def test_auto_measures_chooses_and_keeps_the_mesh_on_resume():
    def first(lab):
        lab.trainer({"model_parallel_size": "auto"}).fit(Task(mlp()), DataLoader(TensorDataset(*vectors()[0]), 3))
        lab.last.save_checkpoint("saved.ckpt")
        return lab.last.strategy.model_parallel_size

    def second(lab):
        auto.AutoMesh._best = lambda *_: 3 - sizes[0]
        trainer = lab.trainer({"model_parallel_size": "auto"}, max_epochs=2)
        trainer.fit(Task(mlp()), lab.loader(), ckpt_path="saved.ckpt")
        return trainer.strategy.model_parallel_size

    sizes = Lab(2).run(first)
    assert sizes[0] == sizes[1] and Lab(2).run(second) == sizes


@pytest.mark.parametrize(("samples", "size"), [(2, 2), (20_000, 1)])
def test_auto_gives_the_chosen_grids_result(samples, size, monkeypatch):
    monkeypatch.setattr(auto, "measure", lambda *_: Machine.of(SLOW_LINK))
    data = TensorDataset(torch.randn(2 * samples, 10), torch.randn(2 * samples, 5))

    def scenario(lab, asked):
        module = Task(nn.Sequential(nn.Linear(10, 200), nn.Dropout(), nn.Linear(200, 5)))
        with warnings.catch_warnings(action="ignore"):
            trainer = lab.trainer({"model_parallel_size": asked}, use_distributed_sampler=True)
            trainer.fit(module, DataLoader(data, samples, shuffle=True))
        return trainer.strategy.model_parallel_size, module.state_dict()

    assert_same(*(Lab(2).run(lambda lab, asked=asked: scenario(lab, asked)) for asked in ("auto", size)))


def test_auto_still_chooses_after_a_validation():
    def scenario(lab):
        auto.AutoMesh._best = lambda *_: MeshShape(1, 2)
        trainer, module = lab.trainer({"model_parallel_size": "auto"}), Task(mlp())
        trainer.validate(module, lab.loader(), verbose=False)
        sizes = [trainer.strategy.model_parallel_size]
        trainer.fit(module, lab.loader())
        trainer.validate(module, lab.loader(), verbose=False)
        return [*sizes, trainer.strategy.model_parallel_size]

    assert Lab(2).run(scenario) == [[2, 1]] * 2


def test_auto_refuses_to_give_its_rank_before_it_has_chosen():
    early = LambdaCallback(setup=lambda trainer, *_, **__: trainer.strategy.data_parallel_rank)
    found = errors(2, lambda: Lab(2, model_parallel_size="auto").fit(Task(mlp()), callbacks=[early]))
    assert all("train_dataloader" in error for error in found)


def test_auto_works_with_the_settings_that_save_memory(monkeypatch):
    monkeypatch.setattr(auto, "measure", lambda *_: Machine.of(SLOW_LINK))

    def scenario(lab, size):
        net = nn.Sequential(*(nn.Sequential(nn.Linear(10, 23), nn.Linear(23, 10)) for _ in range(2)), mlp())
        trainer = lab.trainer({"model_parallel_size": size}, limit_val_batches=0)
        trainer.fit(Task(net), DataLoader(TensorDataset(*vectors()[0]), 6))
        return trainer.strategy.model_parallel_size, net.state_dict()

    chosen = Lab(2, shard_weights=True, activation_checkpointing=True).run(lambda lab: scenario(lab, "auto"))
    assert_same(chosen, Lab(2).run(lambda lab: scenario(lab, chosen[0][0])))


def test_if_no_mesh_fits_the_advice_names_the_cheapest_options_that_do():
    def advice(memory):
        with torch.device("meta"):
            net = nn.Sequential(*(nn.Sequential(nn.LayerNorm(256), *mlp_of(256)) for _ in range(6)))
        return advise(net, torch.empty(2, 2048, 256), 2, link={**SLOW_LINK, "memory": memory})

    def mlp_of(width):
        return nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)

    roomy = advice(1e12)
    assert not any(mesh.options for mesh in roomy.grids)
    least = min(mesh.memory for mesh in roomy.grids)
    tight, tighter, hopeless = advice(0.97 * least / 0.9), advice(0.6 * least / 0.9), advice(1e6)
    assert tight.best.fits and tight.best.options and "activation_checkpointing" not in tight.best.options
    assert tighter.best.fits and tighter.arguments["activation_checkpointing"]
    assert "with activation_checkpointing" in tighter.why or "and activation_checkpointing" in tighter.why
    assert "parallelism.activation_checkpointing=true" in tighter.overrides
    assert not hopeless.best.fits and "less a reserve of" in hopeless.why


def test_auto_names_the_options_that_would_fit(monkeypatch):
    def scenario(lab):
        net = nn.Sequential(
            nn.Linear(10, 5), *(nn.Sequential(nn.Linear(5, 99), nn.Tanh(), nn.Linear(99, 5)) for _ in "abcd")
        )
        data = TensorDataset(torch.randn(2000, 10), torch.randn(2000, 5))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            lab.trainer({"model_parallel_size": "auto"}).fit(Task(net), DataLoader(data, 2000))
        return [str(each.message) for each in caught if "No mesh" in str(each.message)]

    monkeypatch.setattr(auto, "measure", lambda *_: Machine.of({**SLOW_LINK, "memory": 5e6}))
    (warning,) = Lab(2).run(scenario)[0]
    assert "activation_checkpointing=True" in warning


def test_mixed_precision_halves_a_convolutions_activations_and_any_model_gets_advice():
    torch.set_default_dtype(torch.float32)
    net = nn.Sequential(nn.Conv1d(4, 32, 3), nn.ReLU(), nn.Conv1d(32, 32, 3), nn.PReLU())
    full, mixed = (advise(net, torch.empty(8, 4, 999), 1, link="pcie", precision=each) for each in (32, "bf16-mixed"))
    assert mixed.best.activations == pytest.approx(full.best.activations / 2, rel=0.1)
    recurrent = nn.Sequential(nn.Linear(4, 8), nn.GRU(8, 8))
    assert "cannot be imitated" in str(advise(recurrent, torch.empty(3, 2, 4), 1, link="pcie", precision="bf16-mixed"))


def test_an_option_that_the_model_does_not_allow_is_not_advised():
    def in_place(net, x):
        x = net.first(x)
        for block in net.blocks:
            x += block(x)
        return x

    blocks = nn.ModuleList(nn.Sequential(nn.Tanh(), nn.Linear(8, 8)) for _ in range(3))
    net = Net(in_place, first=nn.Linear(8, 8), blocks=blocks)
    advice = advise(net, torch.empty(2, 8), 2, link={**SLOW_LINK, "memory": 100}, min_shard_size=0)
    assert {name for mesh in advice.grids for name in mesh.options} == {"shard_weights"}


class Writing(Task):
    def training_step(self, batch):
        os.makedirs("logs", exist_ok=True)
        with open(f"logs/{rank()}", "a") as file:
            file.write("x")
        return super().training_step(batch)


def test_advice_runs_the_step_in_isolation_or_says_that_it_cannot(monkeypatch):
    def no_fork():
        raise OSError("no memory")

    advice = advise(Writing(mlp()), vectors()[0], 2, link="pcie")
    assert not os.listdir() and "`forward`" not in str(advice)
    monkeypatch.setattr(os, "fork", no_fork)
    with pytest.warns(UserWarning, match="cannot be isolated: .*no memory"):
        assert advise(Writing(mlp()), vectors()[0], 2, link="pcie").grids == advice.grids


def test_auto_runs_the_step_in_isolation_and_never_without_dry_runs(monkeypatch):
    monkeypatch.setattr(auto, "measure", lambda *_: Machine.of(SLOW_LINK))

    def scenario(lab):
        loader = DataLoader(TensorDataset(*vectors()[0]), 12)
        lab.trainer({"model_parallel_size": "auto"}).fit(Writing(mlp()), loader)
        os.fork = None
        with warnings.catch_warnings(action="ignore"):
            lab.trainer({"model_parallel_size": "auto", "dry_run": False}).fit(Writing(mlp()), loader)
        return Path(f"logs/{rank()}").read_text(), lab.last.strategy.model_parallel_size

    assert Lab(2).run(scenario) == [("xx", 2)] * 2


@pytest.mark.parametrize(("width", "is_cpu"), [(4, False), (12, False), (4, True)])
def test_values_may_have_another_width_than_queries(width, is_cpu):
    def attention(net, x):
        q, k, v = (layer(x).unflatten(-1, (2, -1)).transpose(1, 2) for layer in (net.q, net.k, net.v))
        return net.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))

    layers = {
        "q": nn.Linear(8, 16),
        "k": nn.Linear(8, 16),
        "v": nn.Linear(8, 2 * width),
        "out": nn.Linear(2 * width, 8),
    }
    dry_runs = DryRuns(Net(attention, **layers), torch.empty(1, 512, 8), Config.read({"min_shard_size": 0}), "64-true")
    found = estimate(dry_runs, replace(Machine.of("pcie"), is_cpu=is_cpu), MeshShape(2, 1), 1)
    assert found.plan["v"] == "column" and (found.activations > 512 * 512 * 8) == is_cpu  # a CPU keeps the scores
