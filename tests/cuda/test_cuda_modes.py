"""Every mode and option on the stand-in CUDA device, against one card."""

import pytest
from lab import Task, matches_one_device, mlp

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize(("mp", "dp"), [(2, 1), (1, 2)])
def test_training(mp, dp):
    def scenario(lab):
        result = lab.fit(Task(mlp()))
        assert lab.last.strategy.root_device.type == "cuda"
        return result

    matches_one_device(scenario, mp, dp)
