"""The size from which sharding a pair of layers pays, which sets the default of `min_shard_size`."""

from functools import partial

from contenders import ours
from speed import ratio
from turns import race
from workloads import Workload, mlp

if __name__ == "__main__":
    print("| weights a layer | step time, sharded ÷ whole |\n| --- | --- |")
    for width in (128, 256, 362, 512):
        work = Workload(partial(mlp, *[width] * 5), (128, width), width, (), (), steps=20)
        results = race(work, {"sharded": ours(min_shard_size=0), "whole": ours(min_shard_size=10**9)}, turns=9)
        print(f"| {width**2:,} | {ratio(results['sharded'], results['whole'])} |")
