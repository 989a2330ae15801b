"""A callback for the command, which interrupts a run where the variable INTERRUPT says, as in "kill 7"."""

import os
import signal
from pathlib import Path

from lightning.pytorch import Callback


class Interrupt(Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.is_global_zero:
            with Path("steps").open("a") as steps:
                steps.write(f"{trainer.global_step} ")
        for kind, step in map(str.split, filter(None, os.environ.get("INTERRUPT", "").split(","))):
            if int(step) == trainer.global_step and kind == "requeue":
                os.kill(os.getpid(), signal.SIGUSR1)
            elif int(step) == trainer.global_step and kind == "kill":
                trainer.strategy.barrier()
                os._exit(9)
            elif int(step) == trainer.global_step and trainer.global_rank == 1 and not Path("failed").exists():
                Path("failed").touch()
                raise KeyError("the first attempt")

    def on_test_start(self, *_):
        if os.environ.get("INTERRUPT", "").startswith("test"):
            os._exit(9)
