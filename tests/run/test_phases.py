"""Resuming, averaging and saving hold no more than the steps do, and `advise` knows how much that is."""

from itertools import accumulate

import pytest
import torch
from families import build, language
from lab import Lab, Task, assert_same, matches_one_device, mlp, tokens, vectors
from lightning.pytorch.callbacks import EMAWeightAveraging, LambdaCallback, StochasticWeightAveraging
from ranks import alone
from torch import nn

from lightning_mp import advise, local_tensor
from lightning_mp.advice.machine import Machine
from lightning_mp.checkpoint import parts

WIDE = vectors((192,), (192,), steps=2)


def deep():
    layers = [each for _ in range(12) for each in (nn.Linear(192, 192), nn.Tanh())]
    return Task(nn.Sequential(*layers), optimizer=lambda parameters: torch.optim.AdamW(parameters, fused=True))


def mark(name):
    with torch.profiler.record_function(f"phase {name}"):
        pass


def peaks_of(function):
    """The most bytes that torch's allocator has handed out, from each `mark` to the next."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        function()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    peaks, phase = {}, "start"
    for event, held in zip(events, accumulate(e.nbytes() if e.name() == "[memory]" else 0 for e in events)):
        phase = event.name().removeprefix("phase ") if event.name().startswith("phase ") else phase
        peaks[phase] = max(peaks.get(phase, 0), held)
    return peaks


STEPS = LambdaCallback(on_train_batch_start=lambda *_: mark("steps"), on_train_end=lambda *_: mark("end"))


@pytest.mark.parametrize(("mesh", "options"), [((4,), {}), ((1, 4), {"shard_weights": True})], ids=["model", "fsdp"])
def test_one_file_is_written_and_read_a_tensor_at_a_time(mesh, options):
    def scenario(lab):
        def run():
            with torch.device("meta"):
                task = deep()
            lab.trainer(callbacks=[STEPS], max_epochs=epochs).fit(task, lab.loader(WIDE), ckpt_path=path)
            mark("save")
            lab.last.save_checkpoint("saved.ckpt")

        return peaks_of(run)

    for epochs, path in ((1, None), (2, "saved.ckpt")):  # noqa: B007
        for peaks in Lab(*mesh, **options).run(scenario):
            assert max(peaks.values()) <= peaks["steps"] + 2 * 192 * 192 * 8, peaks
    want = alone(lambda: Lab().fit(deep(), WIDE, max_epochs=2))
    assert_same(torch.load("saved.ckpt")["state_dict"], want["weights"], 1e-7)


@pytest.mark.parametrize("on_meta", [False, True])
def test_a_rank_reads_only_its_own_chunks(on_meta):
    def first(lab):
        lab.trainer().fit(deep(), lab.loader(WIDE))
        lab.last.save_checkpoint("saved.ckpt")

    def second(lab):
        files, load = set(), parts.Reader.load

        def noting(reader, entry, *args):
            value = load(reader, entry, *args)
            if entry.key.endswith(("exp_avg", "weight")[: 1 + on_meta]) and value.ndim == 2:
                files.add(entry.file[-10:])
            return value

        parts.Reader.load = noting
        with torch.device("meta" if on_meta else "cpu"):
            task = deep()
        return files, lab.fit(task, WIDE, ckpt_path="saved.ckpt", max_epochs=2, options={"sharded_checkpoint": False})

    lab = Lab(1, 2, shard_weights=True, sharded_checkpoint=True, keep_sharded=True)
    lab.run(first)
    want = alone(lambda: Lab().fit(deep(), WIDE, max_epochs=2))
    for rank, (files, got) in enumerate(lab.run(second)):
        assert files == {f"{rank}_0.distcp"}
        assert_same([got["weights"], got["optimizer"]], [want["weights"], want["optimizer"]], 1e-7)
    for _, got in Lab(3, keep_sharded=True).run(second):
        assert_same([got["weights"], got["optimizer"]], [want["weights"], want["optimizer"]], 1e-7)


@pytest.mark.parametrize("on_meta", [False, True])
@pytest.mark.parametrize("kind", ["EMA", "SWA"])
def test_averaged_weights_are_sharded_and_resume(kind, on_meta):
    def scenario(lab):
        def check(trainer, task):
            sizes = [[local_tensor(p).numel() for p in each.parameters()] for each in (task, averaging._average_model)]
            assert sizes[0] == sizes[1] and (not lab.mp or sum(sizes[0]) < 200)
            trainer.save_checkpoint(lab.folder / "averaged.ckpt")

        results = []
        for epochs, path in ((2, None), (3, lab.folder / "averaged.ckpt")):
            averaging = EMAWeightAveraging(decay=0.8) if kind == "EMA" else StochasticWeightAveraging(0.01, 1, 1)
            with torch.device("meta" if on_meta and lab.mp else "cpu"):
                task = Task(mlp())
            callbacks = [averaging, LambdaCallback(on_train_epoch_end=check)]
            results.append(lab.fit(task, ckpt_path=path, callbacks=callbacks, max_epochs=epochs)["weights"])
        return results

    matches_one_device(scenario, 2, 2, shard_weights=True)


def test_what_a_module_keeps_of_a_checkpoint_is_as_on_one_device():
    class Keeping(Task):
        def on_save_checkpoint(self, checkpoint):
            tied, viewed = torch.ones(200, 200), torch.ones(200, 200)
            learned = [torch.ones(n, requires_grad=True) for n in (3, 9999)]
            checkpoint["kept"] = [tied, tied.detach(), viewed, viewed[0], *learned, torch.ones(9999), torch.ones(9999)]

        def on_load_checkpoint(self, checkpoint):
            self.kept = kept = checkpoint["kept"]
            kept[0].add_(1), kept[2].add_(2), kept[6].requires_grad_()
            kept[7].requires_grad = True
            sum(each.square().sum() for each in kept[4:]).backward()

    def scenario(lab):
        lab.fit(Keeping(mlp()))
        lab.fit(task := Keeping(mlp()), ckpt_path=lab.folder / "end.ckpt", max_epochs=2)
        return [each.detach() for each in task.kept], [each.grad for each in task.kept[4:]]

    matches_one_device(scenario)


def llama(**sizes):
    task = build("llama", 3)
    config = task.net.config.__class__(vocab_size=53, num_hidden_layers=3, num_attention_heads=4, **sizes)
    config.use_cache = False
    return Task(type(task.net)(config), language, lambda parameters: torch.optim.AdamW(parameters, fused=True))


LONG, HEAVY = ({"hidden_size": 32, "intermediate_size": 96}, 48), ({"hidden_size": 192, "intermediate_size": 384}, 2)


@pytest.mark.parametrize(
    ("model", "size", "precision", "options"),
    [
        (LONG, 2, "bf16-mixed", {}),
        (({**LONG[0], "attention_dropout": 0.1}, 48), 2, "32-true", {}),
        (LONG, 2, "32-true", {"sequence_parallel": True, "activation_checkpointing": True}),
        (HEAVY, 1, "bf16-mixed", {"shard_weights": True}),
    ],
    ids=["mixed precision", "dropout", "divided and recomputed", "divided weights"],
)
def test_advice_is_right_about_memory(model, size, precision, options):
    data = tokens(length=model[1], steps=3)

    def scenario(lab):
        torch.set_default_dtype(torch.float32)
        trainer = lab.trainer(callbacks=[STEPS], precision=precision)
        real = peaks_of(lambda: trainer.fit(llama(**model[0]), lab.loader(data)))["steps"]
        link = Machine(**vars(Machine.of("pcie")) | {"is_cpu": True, "shares_memory": True})
        advice = advise(llama(**model[0]), data[0], 2, link=link, precision=precision, min_shard_size=0, **options)
        return advice.grids[size - 1].memory / real

    assert Lab(size, 2 // size, **options).run(scenario)[0] == pytest.approx(1, abs=0.15)
