"""Peak memory with each way to save it, in the bytes that torch's allocator hands out.

Each share is the largest of 4 ranks' peaks over one process's in float32, at the same global batch, with
`AdamW(fused=True)` and `min_shard_size=0`. The first step has no optimizer state yet. "Saving" is `save_checkpoint` to
one file after `fit` with `keep_sharded=True`, and `advise` is the predicted peak of a step. The plan prints
a coarser prediction, for a rank and for one device. With "longer", the ranks get a sequence so many times as long.
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import accumulate
from tempfile import TemporaryDirectory
from typing import Any

import lightning as L
import torch
from samples import Genome, Graph, Pairs, Volume
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModelForCausalLM
from turns import QUIET, enter_rank, on_ranks

from lightning_mp import HybridParallelStrategy, advise
from lightning_mp.advice.machine import Machine
from lightning_mp.advice.mesh_shape import MESH_ARGUMENTS

RUNS: list[tuple[str, dict[str, Any]]] = [
    ("words", {}),
    ("words", {"devices": 1}),
    ("logprobs", {}),
    ("logprobs", {"devices": 1}),
    ("long", {}),
    ("long", {"sequence_parallel": True}),
    ("long", {"activation_checkpointing": True}),
    ("long", {"sequence_parallel": True, "activation_checkpointing": True}),
    ("long", {"precision": "bf16-mixed"}),
    ("long", {"precision": "bf16-mixed", "sequence_parallel": True}),
    ("heavy", {}),
    ("heavy", {"model_parallel_size": 1, "shard_optimizer": True}),
    ("heavy", {"model_parallel_size": 1, "shard_weights": True}),
    ("heavy", {"model_parallel_size": 2, "shard_weights": True}),
    ("heavy", {"precision": "bf16-mixed", "model_parallel_size": 2, "shard_weights": True}),
    ("experts", {}),
    ("convs", {}),
    ("mamba", {}),
    *((name, {"context_parallel": True}) for name in ("genome", "volume", "pairs", "graph", "narrow", "words")),
    ("narrow", {"context_parallel": True, "longer": 3.4}),
    ("heavy", {"context_parallel": True, "shard_weights": True}),
]
_STEPS, _MARK = 4, "a phase begins"


class _Marked(L.LightningModule):
    def on_train_batch_start(self, batch: Tensor, index: int) -> None:
        with torch.profiler.record_function(_MARK):
            pass

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), fused=True)


class LanguageModel(_Marked):
    def __init__(
        self, kind: str, blocks: int, width: int, hidden: int, vocabulary: int, heads: tuple[int, int] = (4, 4)
    ) -> None:
        super().__init__()
        sizes: dict[str, Any] = {"hidden_size": width, "intermediate_size": hidden, "vocab_size": vocabulary}
        config = AutoConfig.for_model(
            kind, **sizes, num_hidden_layers=blocks, num_attention_heads=heads[0], num_key_value_heads=heads[1]
        )
        self.net = AutoModelForCausalLM.from_config(config)

    def samples(self, *shape: int) -> Tensor:
        return torch.randint(self.net.config.vocab_size, shape)

    def training_step(self, tokens: Tensor) -> Tensor:
        return self.net(tokens, labels=tokens, use_cache=False).loss


class LogProbabilities(LanguageModel):
    def training_step(self, tokens: Tensor) -> Tensor:
        logits = self.net(tokens, use_cache=False).logits[:, :-1]
        return -logits.log_softmax(-1).gather(-1, tokens[:, 1:, None]).mean()


class Convolutions(_Marked):
    def __init__(self) -> None:
        super().__init__()
        stages = ((nn.Conv2d(256, 256, 3, padding=1), nn.GroupNorm(8, 256), nn.SiLU()) for _ in range(8))
        self.net = nn.Sequential(*(layer for stage in stages for layer in stage))

    def samples(self, *shape: int) -> Tensor:
        return torch.randn(shape)

    def training_step(self, images: Tensor) -> Tensor:
        return self.net(images).square().mean()


class Scans(Convolutions):
    def __init__(self) -> None:
        from mambapy.mamba import Mamba, MambaConfig

        _Marked.__init__(self)
        self.net = Mamba(MambaConfig(d_model=128, n_layers=4))


class Samples(Convolutions):
    def __init__(self, net: Callable[[], nn.Module]) -> None:
        _Marked.__init__(self)
        self.net = net()


# Each with the shape of its global batch.
MODELS: dict[str, tuple[Callable[[], Any], tuple[int, ...]]] = {
    "long": (partial(LanguageModel, "llama", 4, 128, 384, 256), (2, 1024)),
    "words": (partial(LanguageModel, "llama", 2, 64, 192, 32_000), (2, 256)),
    "logprobs": (partial(LogProbabilities, "llama", 2, 64, 192, 32_000), (2, 256)),
    "mamba": (Scans, (2, 256, 128)),
    "heavy": (partial(LanguageModel, "llama", 8, 512, 1536, 256), (4, 8)),
    "experts": (partial(LanguageModel, "mixtral", 2, 256, 768, 256), (4, 8)),
    "convs": (Convolutions, (4, 256, 4, 4)),
    "genome": (partial(Samples, Genome), (1, 4, 16384)),
    "volume": (partial(Samples, Volume), (1, 1, 48, 48, 48)),
    "pairs": (partial(Samples, Pairs), (1, 96, 8)),
    "graph": (partial(Samples, partial(Graph, 2048)), (1, 2048, 5)),
    "narrow": (partial(LanguageModel, "llama", 4, 64, 192, 256, (2, 1)), (1, 4096)),
}


def _rank(rank: int, ranks: int, port: int, name: str, options: dict, results: Any) -> None:
    enter_rank(rank, ranks, port)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    build, (samples, *shape) = MODELS[name]
    ours = {key: value for key, value in options.items() if key not in ("precision", "devices", "longer")}
    shape[0] = int(shape[0] * options.get("longer", 1))
    strategy = HybridParallelStrategy(min_shard_size=0, keep_sharded=True, **ours) if ranks > 1 or options else "auto"
    samples //= ranks // options.get("model_parallel_size", ranks)
    flags = {"max_epochs": 1, "use_distributed_sampler": False, "precision": options.get("precision"), **QUIET}
    trainer = L.Trainer(accelerator="cpu", devices=ranks, strategy=strategy, **flags)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        module = build()
        batches: Any = [module.samples(samples, *shape) for _ in range(_STEPS)]
        trainer.fit(module, DataLoader(batches, batch_size=None))
        with torch.profiler.record_function(_MARK), TemporaryDirectory() as folder:
            trainer.save_checkpoint(f"{folder}/last.ckpt")
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    held = list(accumulate(event.nbytes() if event.name() == "[memory]" else 0 for event in events))
    first, second, *_, end = (place for place, event in enumerate(events) if event.name() == _MARK)
    peak = getattr(trainer.strategy, "plan", None) and trainer.strategy.plan.peak  # type: ignore[attr-defined]
    results.put(
        (
            max(held[first:second]),
            max(held[second:end]),
            max(held[end:]),
            peak.of_rank if peak else 0,
            peak.of_one_device if peak else 0,
        )
    )
    trainer.strategy.barrier()


def peaks(name: str, ranks: int, options: dict) -> list[int]:
    """The largest rank's, in the first step, in the others, and while the one file is saved; and the plan's two."""
    return [max(each) for each in zip(*on_ranks(ranks, _rank, name, options))]


def _predict(rank: int, _: int, __: int, ranks: int, name: str, options: dict, results: Any) -> None:
    module, shape = MODELS[name][0](), MODELS[name][1]
    given = {key: value for key, value in options.items() if key not in (*MESH_ARGUMENTS, "devices", "longer")}
    shape = (shape[0], int(shape[1] * options.get("longer", 1)), *shape[2:])
    cpus: Any = replace(Machine.of("pcie"), is_cpu=True, shares_memory=True)  # the rates do not matter here
    grids = advise(module, module.samples(*shape), ranks, link=cpus, min_shard_size=0, **given).grids
    grids = [each for each in grids if (each.mode == "context") == ("context_parallel" in options)]
    results.put(
        next((g.memory for g in grids if g.model_parallel_size == options.get("model_parallel_size", ranks)), 0)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    args = parser.parse_args()
    alone = {name: max(peaks(name, 1, {})) for name in args.models}
    columns = "model | settings | one process, MiB | first step | later steps | saving | printed | for one | `advise`"
    print(f"| {columns} |")
    print("| --- " * 9 + "|")
    for name, options in RUNS:
        if name in alone:
            ranks = options.get("devices", args.ranks)
            found = [*peaks(name, ranks, options), *on_ranks(1, _predict, ranks, name, options)]
            shares = " | ".join(f"{peak / alone[name]:.3f}" for peak in found)
            settings = ", ".join(f"`{key}={value}`" for key, value in options.items())
            print(f"| {name} | {settings} | {alone[name] / 2**20:.1f} | {shares} |", flush=True)


if __name__ == "__main__":
    main()
