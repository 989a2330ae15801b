"""What it costs to generate text in a callback: on all ranks, on rank 0 alone, and there from a whole copy."""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from typing import Any

import lightning as L
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_mp import HybridParallelStrategy

TOKENS, TURNS = 16, 5


class LanguageModel(L.LightningModule):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def validation_step(self, tokens: torch.Tensor) -> None:
        self.model(tokens, labels=tokens)


class Generates(L.Callback):
    def __init__(self, prompt: torch.Tensor, expected: torch.Tensor) -> None:
        self._prompt, self._expected = prompt, expected

    def on_validation_end(self, trainer: L.Trainer, module: Any) -> None:
        def timed(model: Callable[[], Any], on_all: bool) -> float:
            trainer.strategy.barrier()
            start = time.perf_counter()
            if on_all or trainer.is_global_zero:
                assert torch.equal(generate(model(), self._prompt), self._expected)
            return time.perf_counter() - start

        ways = {
            "on all ranks": (lambda: module.model, True),
            "on rank 0 alone": (lambda: module.model, False),
            "on rank 0, from a `copy.deepcopy`": (lambda: copy.deepcopy(module.model), False),
        }
        turns = [[timed(*way) for way in ways.values()] for _ in range(TURNS + 1)][1:]
        for number, name in enumerate(ways):
            seconds = statistics.median(turn[number] for turn in turns)
            ratio = statistics.median(turn[number] / turn[0] for turn in turns)
            module.print(f"| {name} | {1000 * seconds / TOKENS:.0f} ms a token | {ratio:.1f} |")


def generate(model: Any, prompt: torch.Tensor) -> torch.Tensor:
    return model.generate(prompt, min_new_tokens=TOKENS, max_new_tokens=TOKENS, do_sample=False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--gloo", action="store_true", help="without shared memory")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    module = LanguageModel(arguments.model)
    prompt = AutoTokenizer.from_pretrained(arguments.model)("The capital of France is", return_tensors="pt").input_ids
    callback = Generates(prompt, generate(module.model, prompt))
    strategy = HybridParallelStrategy(shared_memory=not arguments.gloo)
    quiet: dict[str, Any] = {"logger": False, "enable_progress_bar": False}
    trainer = L.Trainer(accelerator="cpu", devices=2, strategy=strategy, callbacks=[callback], **quiet)
    trainer.validate(module, DataLoader(prompt), verbose=False)
