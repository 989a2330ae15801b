"""SIGTERM and SLURM's requeue signal, in every phase. `scontrol` is a mock."""

import os
import signal
from pathlib import Path

import pytest
import torch
from lab import Lab, Task, assert_same, mlp, sgd, vectors
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning.pytorch.trainer.connectors import signal_connector
from lightning.pytorch.utilities.exceptions import SIGTERMException
from ranks import alone, rank
from torch.utils.data import DataLoader

# The Trainer call, the hook that sends the signal and on which of its calls, and the batches that have run when the
# signal acts. A fit has 2 batches of sanity check, then twice 4 of training and 4 of validation.
PHASES = [
    ("fit", "on_validation_batch_end", 1, 1),  # the sanity check
    ("fit", "on_train_batch_end", 4, 6),
    ("fit", "on_validation_batch_end", 4, 8),
    ("fit", "on_validation_batch_end", 6, 10),
    ("fit", "on_train_epoch_end", 1, 10),
    ("fit", "on_validation_batch_end", 7, 15),
    ("fit", "on_validation_batch_end", 10, 18),
    ("fit", "on_train_end", 1, 18),
    ("validate", "on_validation_batch_end", 1, 1),
    ("test", "on_test_batch_end", 2, 2),
    ("test", "on_test_end", 1, 4),
    ("predict", "on_predict_batch_end", 1, 1),
    ("predict", "on_predict_end", 1, 4),
]


class Sender(Callback):
    """Signals the last rank, and counts the batches."""

    def __init__(self, number=None, hook=None, call=0):
        self.batches, self.losses, self.left = 0, {}, call
        self.number, self.hook = number, hook
        for name in {"setup", "on_train_batch_end", *(phase[1] for phase in PHASES)}:
            setattr(self, name, lambda trainer, *_, name=name, **__: self.called(trainer, name))

    def called(self, trainer, name):
        self.batches += name.endswith("batch_end")
        self.left -= name == self.hook
        if name == self.hook and self.left == 0 and rank() == trainer.world_size - 1:
            os.kill(os.getpid(), self.number)

    def on_validation_end(self, trainer, module):
        if not trainer.sanity_checking:
            self.losses[trainer.global_step] = trainer.callback_metrics["val"]


def call(lab, name, *callbacks, ckpt_path=None, optimizer=sgd, **flags):
    torch.manual_seed(0)
    module, loader = Task(mlp(), optimizer=optimizer), lab.loader()
    trainer = lab.trainer(callbacks=list(callbacks), max_epochs=2, num_sanity_val_steps=2, **flags)
    if name == "fit":
        trainer.fit(module, loader, loader, ckpt_path=ckpt_path)
    else:
        getattr(trainer, name)(module, loader)
    return module.state_dict()


def uninterrupted(**flags):
    sender = Sender()
    return call(Lab(), "fit", sender, **flags), sender.losses


def assert_resumes(lab, want, first, **flags):
    """The weights are one device's, and so is each validation's loss, from before the signal or after."""
    second = Sender()
    assert_same(call(lab, "fit", second, **flags), want[0])
    assert not first.keys() & second.losses.keys()
    assert_same(first | second.losses, want[1])


def test_sigterm_stops_all_ranks_in_any_phase_and_its_checkpoint_resumes():
    def scenario(lab):
        for number, (name, hook, count, batches) in enumerate(PHASES):
            sender, saver = Sender(signal.SIGTERM, hook, count), OnExceptionCheckpoint(".", str(number))
            with pytest.raises(SIGTERMException):
                call(lab, name, sender, saver, enable_checkpointing=True)
            assert sender.batches == batches, (name, hook, count)
            assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
            if name == "fit":
                assert_resumes(lab, want, sender.losses, ckpt_path=saver.ckpt_path)

    want = alone(uninterrupted)
    Lab(2).run(scenario)


@pytest.mark.parametrize(("grid", "sharded"), [((2, 1), True), ((1, 2), False)], ids=str)
def test_the_requeue_signal_saves_in_any_phase_and_the_job_resumes(grid, sharded):
    def scenario(lab):
        os.environ.update(SLURM_NTASKS="2", SLURM_NTASKS_PER_NODE="2", SLURM_JOB_NAME="job", SLURM_JOB_ID="7")
        os.environ.update(SLURM_NODELIST="127.0.0.1", SLURM_NODEID="0")
        os.environ.update(SLURM_PROCID=str(rank()), SLURM_LOCALID=str(rank()))
        for number, (name, hook, count, batches) in enumerate([("fit", "setup", 1, 0), *PHASES]):
            lab.folder, sender, requeued = Path(str(number)), Sender(signal.SIGUSR1, hook, count), []

            def scontrol(command, sender=sender, requeued=requeued):
                requeued.append((command, sender.batches, dict(sender.losses)))
                return 0

            signal_connector.call = scontrol
            weights = call(lab, name, sender)
            ((command, seen, losses),) = lab.last.strategy.broadcast(requeued)
            assert (command, seen) == (["scontrol", "requeue", "7"], batches), (name, hook, count)
            assert os.listdir(lab.folder) == ["hpc_ckpt_1.ckpt"]
            if name == "fit":
                assert_same((weights, sender.losses), want)  # the job goes on until SLURM ends it
                assert_resumes(lab, want, losses)

    want = alone(uninterrupted)
    Lab(*grid, sharded_checkpoint=sharded).run(scenario)


def test_an_interrupted_validation_still_steps_the_plateau_scheduler():
    def halved_each_epoch(parameters):
        optimizer = sgd(parameters)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        scheduler.best = 0.0
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val"}}

    def scenario(lab):
        sender, saver = Sender(signal.SIGTERM, "on_validation_batch_end", 8), OnExceptionCheckpoint(".")
        with pytest.raises(SIGTERMException):  # in the second validation of the first epoch
            call(lab, "fit", sender, saver, enable_checkpointing=True, **flags)
        assert_resumes(lab, want, sender.losses, ckpt_path=saver.ckpt_path, **flags)

    flags = {"optimizer": halved_each_epoch, "val_check_interval": 2}
    want = alone(lambda: uninterrupted(**flags))
    Lab(2).run(scenario)


def test_replicas_with_unequal_numbers_of_batches_evaluate_and_stop_together():
    def scenario(lab):
        loaders = [DataLoader(vectors(steps=steps + 2 * lab.replica), batch_size=None) for steps in (1, 2)]

        class TwoLoaders(Task):
            def validation_step(self, batch, batch_idx, dataloader_idx):
                super().validation_step(batch)

        assert len(lab.trainer().validate(TwoLoaders(mlp()), loaders, verbose=False)) == 2
        assert len(lab.trainer().predict(Task(mlp()), loaders[0])) == 1 + 2 * lab.replica
        sender = Sender(signal.SIGTERM, "on_predict_batch_end", 2)
        with pytest.raises(SIGTERMException):
            lab.trainer(callbacks=[sender]).predict(Task(mlp()), loaders[0])
        return sender.batches

    assert Lab(2, 2).run(scenario) == [1, 1, 2, 2]
