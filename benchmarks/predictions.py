"""The cost model's step times beside measured ones, for the three modes on two ranks."""

import argparse
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor

import torch
from contenders import CONTENDERS, RANKS
from turns import race
from workloads import WORKLOADS, Classifier

from lightning_mp import advise


def predict(name: str) -> dict[str, float]:
    with torch.device("meta"):
        module = Classifier(WORKLOADS[name].build())
    return {grid.mode: 1000 * grid.seconds for grid in advise(module, WORKLOADS[name].batch(), RANKS).grids}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=7)
    turns = parser.parse_args().turns
    print("| workload | model | data | layerwise | recommended | its time ÷ fastest |\n" + "| --- " * 6 + "|")
    for name in ("small", "wide", "gpt", "tall", "conv"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:  # this process must start no threads
            predicted = pool.submit(predict, name).result()
        results = race(WORKLOADS[name], {mode: CONTENDERS[mode] for mode in ("model", "data", "layerwise")}, turns)
        measured = {mode: statistics.median(result.milliseconds) for mode, result in results.items()}
        cells = [f"{predicted[m]:.0f} / {ms:.0f} ({predicted[m] / ms - 1:+.0%})" for m, ms in measured.items()]
        best = min(predicted, key=predicted.__getitem__)
        print(f"| {name} | {' | '.join(cells)} | {best} | {measured[best] / min(measured.values()):.2f} |", flush=True)


if __name__ == "__main__":
    main()
