"""Steps in which the last rank goes wrong. Every rank must raise soon, and mostly before the optimizer steps."""

import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from gpu_check.comparisons import FLOAT32
from gpu_check.lab import Lab, Results, Task, assert_sharded
from gpu_check.llama import Llama, Shape
from gpu_check.steps import PAIR, step

_TROUBLED_STEP = 2  # by then the plan is made, and no host waits for another in a step
_SOON = 20  # seconds. The strategy's `timeout` is 30 minutes.


class _Troubled(Task):
    def __init__(self, trouble: Callable[[Llama], None]) -> None:
        super().__init__(Llama(Shape(depth=2)))
        self.trouble, self.since = trouble, time.monotonic()

    def training_step(self, batch: Any) -> Tensor:
        if self.global_step == _TROUBLED_STEP:
            assert_sharded(self)
            self.since = time.monotonic()
            if self.global_rank == dist.get_world_size() - 1:
                self.trouble(self.net)
        loss = super().training_step(batch)
        loss.item()  # on a GPU, this is where the host blocks if a collective cannot end
        return loss


def _must_raise(lab: Lab, trouble: Callable[[Llama], None], words: str, updates: int = _TROUBLED_STEP) -> str:
    module, trainer = _Troubled(trouble), lab.trainer()
    try:
        trainer.fit(module, lab.loader(trainer))
    except Exception as error:
        if words not in str(error):
            raise
    else:
        raise AssertionError("The run ended without an error.")
    seconds = time.monotonic() - module.since
    assert trainer.global_step == updates, f"The error came after {trainer.global_step} updates."
    assert seconds < _SOON, f"The error came only after {seconds:.0f} s."
    return f"All ranks raised, rank 0 after {seconds:.1f} s."


@step("a failing rank")
def failing_rank(lab: Lab) -> str:
    def fail(net: Llama) -> None:
        time.sleep(0.5)  # until the others are blocked
        raise ValueError("This rank fails on purpose.")

    return _must_raise(lab, fail, "fails on purpose")


@step("training again after a failing rank", FLOAT32)
def training_again(lab: Lab) -> Results:
    """The processes are those of the last step, so they must replace the communicators that were aborted."""
    return lab.fit(Task(Llama()))


@step("ranks that disagree")
def disagreeing_ranks(lab: Lab) -> str:
    def reverse(net: Llama) -> None:
        """The collectives keep their sizes, so NCCL notices nothing."""
        net.blocks = nn.ModuleList(reversed(net.blocks))

    return _must_raise(lab, reverse, "must take the same training steps")


@step("ranks whose values differ by a thousandth", grids=[PAIR])
def differing_values(lab: Lab) -> str:
    def scale(net: Llama) -> None:
        net.norm.register_forward_hook(lambda module, inputs, output: output * 1.001)

    return _must_raise(lab, scale, "different inputs", updates=_TROUBLED_STEP + 1)
