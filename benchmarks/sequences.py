"""What `sequence_parallel` does to a step's time, and so why it is off by default."""

from dataclasses import replace
from functools import partial

from contenders import ours
from speed import ratio
from turns import race
from workloads import WORKLOADS, Llama

LONG = replace(WORKLOADS["llama"], build=partial(Llama, 4, 128, 384, 4), inputs=(2, 1024), min_shard_size=0)
MANY = replace(LONG, inputs=(64, 128), steps=1)

if __name__ == "__main__":
    print("| workload | step time, divided ÷ whole | over gloo |\n| --- | --- | --- |")
    for name, work in (
        {key: WORKLOADS[key] for key in ("thin", "gpt", "llama")} | {"long": LONG, "many": MANY}
    ).items():
        cells = []
        for shared in (True, False):
            contenders = {str(flag): ours(sequence_parallel=flag, shared_memory=shared) for flag in (True, False)}
            cells.append(ratio(*race(work, contenders, turns=9).values()))
        print(f"| {name} | {cells[0]} | {cells[1]} |", flush=True)
