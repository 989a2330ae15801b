"""Controls when and where a Trainer saves on SLURM's requeue signal."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning import Trainer

from lightning_mp._compat.patches import Patches
from lightning_mp._compat.trainer.run_patches import replace_checkpoint_search, save_before_requeue_in


@contextmanager
def saving_in(folder: Path, trainer: Trainer) -> Iterator[None]:
    """Makes the signal save into the run's `folder`, and stops Lightning from resuming by itself.

    Under SLURM, a Trainer call without `ckpt_path` loads any `hpc_ckpt_*` in its `default_root_dir`, even a test. Jobs
    may share that directory, so only `restart.begin` chooses a checkpoint.
    """

    def resolve(original: Callable, state: Any, path: str | None, **options: bool) -> Any:
        return path and original(state, path, **options)

    with Patches() as patches:
        replace_checkpoint_search(patches, trainer, lambda: None, resolve)
        save_before_requeue_in(patches, trainer, str(folder))
        yield


def deferring_hooks() -> dict[str, Callable]:
    """Returns callback hooks that defer the signal to the end of a batch. With several ranks the strategy does that.

    Lightning would save at once, when the loader has counted a batch that the weights have not been updated with. It
    sets its handler before the training starts, and removes this one along with its own.
    """
    handlers, received = dict[int, Any](), set[int]()

    def defer(trainer: Any, _: Any) -> None:
        number = getattr(trainer.strategy.cluster_environment, "requeue_signal", None)
        if number and callable(signal.getsignal(number)):
            handlers[number] = signal.signal(number, lambda number, _: received.add(number))

    def handle(*_: Any, **__: Any) -> None:
        while received:
            number = received.pop()
            handlers[number](number, None)

    ends = ("on_train_batch_end", "on_validation_batch_end", "on_train_end")
    return {"on_train_start": defer, **dict.fromkeys(ends, handle)}
