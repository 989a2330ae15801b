"""Lets SLURM's requeue signal wait for the end of a batch on a single rank, as the strategy does on several.

Lightning would save at once, when the loader has counted a batch that the weights have seen in part or not at all.
"""

import signal
from typing import Any


def waiting() -> dict[str, Any]:
    """Hooks of a callback. Lightning sets its handler before the training starts, and removes ours with it."""
    handlers, received = dict[int, Any](), set[int]()

    def hold(trainer: Any, _: Any) -> None:
        number = getattr(trainer.strategy.cluster_environment, "requeue_signal", None)
        if number and callable(signal.getsignal(number)):
            handlers[number] = signal.signal(number, lambda number, _: received.add(number))

    def act(*_: Any, **__: Any) -> None:
        while received:
            number = received.pop()
            handlers[number](number, None)

    return {"on_train_start": hold} | dict.fromkeys(
        ("on_train_batch_end", "on_validation_batch_end", "on_train_end"), act
    )
