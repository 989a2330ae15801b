from datetime import timedelta

import lightning as L
import pytest
from lab import QUIET, Lab, Task, mlp
from ranks import errors

from lightning_mp import HybridParallelStrategy


def trainer(devices=4, **options):
    return L.Trainer(accelerator="cpu", devices=devices, strategy=HybridParallelStrategy(**options), **QUIET)


@pytest.mark.parametrize(
    ("options", "mesh"),
    [
        ({}, (4, 1)),
        ({"model_parallel_size": 2}, (2, 2)),
        ({"data_parallel_size": 4}, (1, 4)),
        ({"layerwise": True}, (4, 4)),
    ],
)
def test_what_is_left_out_fills_the_devices(options, mesh):
    strategy = trainer(**options).strategy
    assert (strategy.model_parallel_size, strategy.data_parallel_size) == mesh


def test_it_is_registered():
    assert isinstance(
        L.Trainer(accelerator="cpu", devices=2, strategy="lightning_mp", **QUIET).strategy, HybridParallelStrategy
    )


def test_settings_as_people_write_them():
    plain = HybridParallelStrategy(
        model_parallel_size=2,
        min_shard_size=10_000,
        shared_memory=False,
        plan={"net.0": "row"},
        timeout=timedelta(minutes=1),
    )
    written = HybridParallelStrategy(
        model_parallel_size="\ufeff2\r",
        data_parallel_size="None",
        min_shard_size="1e4",
        shared_memory="False",
        plan={"net": {0: " RowWise"}},
        timeout="60",
    )
    assert (written._config, written._timeout) == (plain._config, plain._timeout)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"model_parallel_size": 3}, "does not fit 4 devices"),
        ({"model_parallel_size": 2, "data_parallel_size": 4}, "does not fit 4 devices"),
        ({"data_parallel_size": 8}, "does not fit 4 devices"),
        ({"model_parallel_size": 0}, "model_parallel_size must be a whole number"),
        ({"model_parallel_size": True}, "model_parallel_size must be a whole number"),
        ({"data_parallel_size": 1.5}, "data_parallel_size must be a whole number"),
        ({"plan": {"net.0": "diagonal"}}, "unknown style 'diagonal'"),
        ({"plan": "row"}, "plan must map"),
        ({"layerwise": "maybe"}, "layerwise must be true or false"),
        ({"timeout": "soon"}, "timeout must be"),
        ({"start_method": "thread"}, "start_method must be"),
        ({"model_paralel_size": 2}, "Did you mean 'model_parallel_size'"),
        ({"ddp_comm_hook": print}, "does not support ddp_comm_hook"),
    ],
)
def test_bad_settings_are_rejected_at_once(options, said):
    with pytest.raises((ValueError, TypeError), match=said):
        trainer(**options)


def test_a_glob_that_matches_nothing_is_rejected_with_the_names():
    for error in errors(2, lambda: Lab(2, plan={"net.up*": "row"}).fit(Task(mlp()))):
        assert "'net.up*' matches no shardable layer" in error and "net.1" in error
