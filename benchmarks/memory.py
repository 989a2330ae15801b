"""Peak memory and time of training, saving and resuming a GPT that is built on the meta device.

Each run takes three AdamW steps and saves a sharded checkpoint, which 4 ranks resume from 2. The peak is the largest
rank's resident size, above that of the same program with a tiny model. The one process is plain Lightning.
"""

import argparse
import os
import resource
import tempfile
import time
from pathlib import Path
from typing import Any

import lightning as L
import torch
from torch.utils.data import DataLoader
from turns import QUIET, enter_rank, on_ranks
from workloads import Classifier

from lightning_mp import HybridParallelStrategy
from lightning_mp.app.networks import GPT


def build(width: int) -> Classifier:
    return Classifier(GPT(context=16, width=width, depth=8, heads=8))


def _rank(rank: int, ranks: int, port: int, width: int, resume: Path | None, save: Path | None, results: Any) -> None:
    enter_rank(rank, ranks, port)
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    start = time.perf_counter()
    strategy = HybridParallelStrategy(sharded_checkpoint=True) if ranks > 1 else "auto"
    trainer = L.Trainer(accelerator="cpu", devices=ranks, strategy=strategy, max_epochs=2 if resume else 1, **QUIET)
    with torch.device("meta" if ranks > 1 else "cpu"):
        module = build(width)
    batches = [tuple(torch.randint(256, (2, 1, 16))) for _ in range(3)]
    trainer.fit(module, DataLoader(batches, batch_size=None), ckpt_path=resume)  # type: ignore[arg-type]
    if save:
        trainer.save_checkpoint(save)
    results.put((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, time.perf_counter() - start))
    trainer.strategy.barrier()


def run(ranks: int, width: int, resume: Path | None = None, save: Path | None = None) -> tuple[int, float]:
    """The largest rank's peak resident bytes, and the seconds."""
    peaks, seconds = zip(*on_ranks(ranks, _rank, width, resume, save))
    return max(peaks), max(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--widths", nargs="+", type=int, default=[640, 2048])
    widths = parser.parse_args().widths
    idle = run(1, 8)[0]
    print("| parameters | run | peak MiB | ÷ one process | bytes a parameter | ns a parameter |\n" + "| --- " * 6 + "|")
    for width in widths:
        with torch.device("meta"):
            size = sum(p.numel() for p in build(width).parameters())
        with tempfile.TemporaryDirectory(dir=".") as folder:
            saved = Path(folder, "saved.ckpt")
            runs = {
                "one process trains": run(1, width),
                "2 ranks train and save": run(2, width, save=saved),
                "4 ranks resume, train and save": run(4, width, saved, saved),
                "4 ranks train and save": run(4, width, save=saved),
            }
        for name, (peak, seconds) in runs.items():
            held, alone = peak - idle, runs["one process trains"][0] - idle
            cells = f"{held / 2**20:.0f} | {held / alone:.3f} | {held / size:.1f} | {1e9 * seconds / size:.0f}"
            print(f"| {size / 1e6:.0f} M | {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
