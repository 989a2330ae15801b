"""Step time and peak memory of whole Lightning steps, for every contender on every workload.

All contenders have the same model, seed and global batch, stay alive and take turns, and their first losses must agree.
A ratio is the row's speed over the column's, as the median of the turns' ratios. Memory is the largest rank's peak
resident size, of which some 370 MiB is the idle process. "gloo" means `shared_memory=False`.

Two yardsticks train no model. The *bound* is two plain Trainers, each with half of the hand-written plan's layers and
no collective. The *peak* is the step's products at the rate of a large square product on both cores.

With `--default-adamw` this package gains more, since it gives its shards to torch's fused kernel and the peers do not.

To limit the link to 1 Gbit/s each way, run this as root, with iproute2:

    unshare -n sh -c 'ip link set lo up && tc qdisc add dev lo root tbf rate 2gbit burst 256kb latency 500ms &&
      GLOO_SOCKET_IFNAME=lo python benchmarks/speed.py --workloads llama --turns 9 \\
      --contenders DDP ModelParallelStrategy "model, gloo" "data, gloo"'
"""

import argparse
import json
import math
import statistics
from dataclasses import asdict
from pathlib import Path

from contenders import COMPILED, CONTENDERS
from turns import PEAK, Result, race
from workloads import WORKLOADS, Classifier, Workload

_EVERYONE = {"peak": PEAK, **CONTENDERS, **COMPILED}
_YARDSTICKS = ("peak", "bound")  # they train no model
_COLUMNS = (*_YARDSTICKS, "one process", "DDP", "ModelParallelStrategy")


def takes_part(contender: str, work: Workload) -> bool:
    is_one_sample = work.inputs[0] == 1
    if _EVERYONE[contender].splits_batch if is_one_sample else "context" in contender:
        return False
    if not work.columns:  # stacked experts: torch has no style and no count of flops for them; layerwise leaves them
        return contender not in (*COMPILED, *_YARDSTICKS, "ModelParallelStrategy") and "layerwise" not in contender
    return work.is_language or contender not in COMPILED


def check_losses(workload: str, results: dict[str, Result]) -> None:
    (first, want), *others = ((name, result.losses) for name, result in results.items() if name not in _YARDSTICKS)
    for name, got in others:
        if not all(math.isclose(a, b, rel_tol=2e-3) for a, b in zip(got, want, strict=True)):
            raise SystemExit(f"On {workload}, {name} has the losses {got}, and {first} has {want}.")


def ratio(a: Result | None, b: Result | None) -> str:
    """The median over the turns, each of which the two ran at nearly the same time."""
    return f"{statistics.median(x / y for x, y in zip(a.milliseconds, b.milliseconds)):.2f}" if a and b else ""


def table(workload: str, results: dict[str, Result]) -> str:
    """A ratio is the row's speed over the column's."""
    columns = [name for name in (*_COLUMNS, "ModelParallelStrategy, compiled", "model") if name in results]
    head = [workload, "ms a step", "quartiles", *columns, "peak MiB"]
    rows = [head, ["---"] * len(head)]
    for name, result in results.items():
        low, median, high = statistics.quantiles(result.milliseconds)
        ratios = [ratio(results[column], result) for column in columns]
        rows.append([name, f"{median:.1f}", f"{low:.1f}–{high:.1f}", *ratios, f"{result.megabytes or 0:.0f}"])
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows) + "\n"


def chart(everything: dict[str, dict[str, Result]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(2.4 * len(everything) + 1.5, 6.4), layout="constrained")
    grid = figure.subplots(2, len(everything), sharey=True, squeeze=False)
    for (workload, results), (speed, memory) in zip(everything.items(), grid.T):
        results = {name: result for name, result in results.items() if "compiled" not in name}
        ours = [name.split(",")[0] in ("model", "data", "layerwise", "context") for name in results]
        colours = ["#9aa0a6" if not mine else "#a6c8ea" if "gloo" in n else "#1f6fbf" for n, mine in zip(results, ours)]
        quartiles = [statistics.quantiles(result.milliseconds) for result in results.values()]
        spread = [[q[1] - q[0] for q in quartiles], [q[2] - q[1] for q in quartiles]]
        speed.barh(list(results), [q[1] for q in quartiles], xerr=spread, color=colours)
        memory.barh(list(results), [result.megabytes for result in results.values()], color=colours)
        speed.set(title=workload, xlabel="ms a step")
        memory.set(xlabel="peak MiB a rank")
    grid[0, 0].invert_yaxis()
    figure.suptitle("Two CPU cores. Blue: lightning_mp. Shorter is better.")
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--contenders", nargs="+", choices=_EVERYONE, default=list(_EVERYONE))
    parser.add_argument("--turns", type=int, default=15)
    parser.add_argument("--out", type=Path, default=Path("outputs/benchmarks"))
    parser.add_argument("--default-adamw", action="store_true", help="in place of AdamW(fused=True), for all")
    args = parser.parse_args()
    Classifier.fused = None if args.default_adamw else True
    everything = {}
    for workload in args.workloads:
        names = [name for name in args.contenders if takes_part(name, WORKLOADS[workload])]
        everything[workload] = race(WORKLOADS[workload], {name: _EVERYONE[name] for name in names}, args.turns)
        check_losses(workload, everything[workload])
        print(table(workload, everything[workload]), flush=True)
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "speed.json").write_text(json.dumps(everything, default=asdict))
    chart(everything, args.out / "speed.png")


if __name__ == "__main__":
    main()
