"""SIGTERM and SLURM's requeue signal, in every phase. `scontrol` is a mock."""

import itertools
import os
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
from lab import Lab, Task, assert_same, mlp, sgd, vectors
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import LambdaCallback, OnExceptionCheckpoint
from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO
from lightning.pytorch.trainer.connectors import signal_connector
from lightning.pytorch.utilities.exceptions import SIGTERMException
from ranks import alone, free_port, on_mesh, rank
from torch.utils.data import DataLoader

from lightning_mp.comm import meeting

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
    """Signals the last rank of each replica, and counts the batches."""

    def __init__(self, number=None, hook=None, call=0):
        self.batches, self.losses, self.left = 0, {}, call
        self.number, self.hook = number, hook
        for name in {"setup", "on_train_batch_end", *(phase[1] for phase in PHASES)}:
            setattr(self, name, lambda trainer, *_, name=name, **__: self.called(trainer, name))

    def called(self, trainer, name):
        self.batches += name.endswith("batch_end")
        self.left -= name == self.hook
        if name == self.hook and self.left == 0:
            trainer.strategy.barrier()  # or a replica that is behind would stop at an earlier batch
            if trainer.strategy.model_parallel_rank == trainer.strategy.model_parallel_size - 1:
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


def enter_slurm(ranks=2):
    os.environ.update(SLURM_NTASKS=str(ranks), SLURM_NTASKS_PER_NODE=str(ranks), SLURM_JOB_NAME="job", SLURM_JOB_ID="7")
    os.environ.update(SLURM_NODELIST="127.0.0.1", SLURM_NODEID="0")
    os.environ.update(SLURM_PROCID=str(rank()), SLURM_LOCALID=str(rank()))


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


@pytest.mark.parametrize(("mesh", "sharded"), [((2, 1), True), ((1, 2), False)], ids=str)
def test_the_requeue_signal_saves_in_any_phase_and_the_job_resumes(mesh, sharded):
    def scenario(lab):
        enter_slurm()
        meeting.PATIENCE_SECONDS = 30  # the batches are counted, so a slow rank must not put the signal off
        for number, (name, hook, count, batches) in enumerate([("fit", "setup", 1, 0), *PHASES]):
            lab.folder, sender, requeued = Path(str(number)), Sender(signal.SIGUSR1, hook, count), []

            def scontrol(command, sender=sender, requeued=requeued):
                requeued.append((command, sender.batches, dict(sender.losses)))
                return 0

            signal_connector.call = scontrol
            weights = call(lab, name, sender)
            ((command, seen, losses),) = lab.last.strategy.broadcast(requeued)
            assert (command, seen) == (["scontrol", "requeue", "7"], batches), (name, hook, count)
            saved = [path.name for path in lab.folder.glob("*")]
            assert saved == (["hpc_ckpt_1.ckpt"] if name == "fit" else [])  # no other call has progress to save
            if name == "fit":
                assert_same((weights, sender.losses), want)  # the job goes on until SLURM ends it
                assert_resumes(lab, want, losses)

    want = alone(uninterrupted)
    Lab(*mesh, sharded_checkpoint=sharded).run(scenario)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_job_is_requeued_once_its_progress_is_written(ranks):
    class Slow(TorchCheckpointIO):
        def save_checkpoint(self, *args, **kwargs):
            time.sleep(0.2)
            super().save_checkpoint(*args, **kwargs)

    def scenario(lab):
        enter_slurm(ranks)
        os.environ.setdefault("MASTER_PORT", str(free_port()))
        steps, module = [], Task(mlp())

        def scontrol(command):
            steps.append([torch.load(path)["global_step"] for path in lab.folder.glob("hpc_ckpt_*")])
            return 0

        signal_connector.call = scontrol
        senders = [Sender(signal.SIGUSR1, hook, 1) for hook in ("on_validation_batch_end", "on_test_batch_end")]
        trainer = lab.trainer(callbacks=senders, plugins=[AsyncCheckpointIO(Slow())])
        trainer.validate(module, lab.loader(), verbose=False)
        trainer.fit(module, lab.loader())
        trainer.test(module, lab.loader(), verbose=False)
        return steps

    assert Lab(ranks).run(scenario)[0] == [[], [4]]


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


def batches(count):
    return DataLoader(vectors(steps=1) * count, batch_size=None)


class Uneven(Task):
    """Each replica joins one `all_gather`, in its own last batch of a validation."""

    def __init__(self, gathers=True):
        super().__init__(mlp())
        self.allow_zero_length_dataloader_with_multiple_devices, self.gathers = True, gathers

    def validation_step(self, batch, batch_idx):
        self.net(batch[0])
        if self.gathers and batch_idx + 1 == self.trainer.num_val_batches[0]:
            self.gathered = self.all_gather(torch.tensor(batch_idx)).tolist()


def test_replicas_evaluate_at_their_own_pace():
    def scenario(lab):
        module = Uneven()
        lab.trainer().validate(module, batches(1 + lab.replica), verbose=False)
        assert module.gathered == [0, 1]
        for empty in (0, 1):
            loader = batches(2 * (lab.replica != empty))
            assert len(lab.trainer().predict(Uneven(), loader) or []) == len(loader)
            lab.trainer(max_epochs=2).fit(Uneven(gathers=False), lab.loader(), loader)

    Lab(1, 2).run(scenario)


def test_a_signal_to_one_rank_stops_replicas_wherever_they_are():
    def endless():
        return itertools.cycle(vectors(steps=1))

    def send(trainer, module, output, batch, index, *_):
        if index == 1 and rank() == 3:
            os.kill(os.getpid(), signal.SIGTERM)

    terminate = LambdaCallback(on_predict_batch_end=send, on_validation_batch_end=send)

    def scenario(lab):
        meeting.PATIENCE_SECONDS = 0.05
        in_step = LambdaCallback(on_predict_batch_start=lambda trainer, *_: trainer.strategy.barrier())
        for others in ([], [in_step]):
            with pytest.raises(SIGTERMException):
                lab.trainer(callbacks=[terminate, *others]).predict(Uneven(), endless())

        # The signal reaches a replica that is through, and waits at the end of the Trainer call.
        late = threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGTERM))
        start = LambdaCallback(on_predict_end=lambda *_: rank() == 3 and late.start())
        with pytest.raises(SIGTERMException):
            lab.trainer(callbacks=[start]).predict(Uneven(), iter(vectors()) if lab.replica else endless())

        # The other replica waits in a collective for this one's last batch.
        with pytest.raises(SIGTERMException):
            lab.trainer(callbacks=[terminate]).validate(Uneven(), batches(1 + 5 * lab.replica), verbose=False)

    Lab(2, 2).run(scenario)


def test_a_replica_that_is_through_is_visited_before_its_timeout():
    def work(mesh):
        overdue, recent = (meeting.Meeting(mesh.health, "name", 2, timeout) for timeout in (0, 3600))
        assert not overdue.is_wanted()
        mesh.world.barrier("looked")
        if rank() == 0:
            overdue.stay()
        mesh.world.barrier("staying")
        time.sleep(meeting.LOOK_SECONDS)
        assert overdue.is_wanted() and not recent.is_wanted()

    on_mesh(2, work)
