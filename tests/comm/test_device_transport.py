"""The branches that NCCL takes. The backend "cpu:gloo" takes them on a CPU: Lightning then evaluates in inference mode,
and tensors get a transport of their own, which compares no headers."""

import copy
import os
import pickle
import socket
import threading
from collections import defaultdict
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.distributed as dist
from blocks import SEQUENCES, Block
from lab import Lab, Net, Task, matches_one_device, mlp, regression, vectors
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch.callbacks import BasePredictionWriter, LambdaCallback, ModelCheckpoint
from ranks import errors, on_mesh, rank
from torch import nn

from lightning_mp import HybridParallelStrategy, local_tensor
from lightning_mp._compat.trainer import internals
from lightning_mp.comm import health, process_groups, watchdog
from lightning_mp.comm.group import Group
from lightning_mp.comm.headers import describe
from lightning_mp.comm.transports.base import Counts
from lightning_mp.comm.transports.torch_distributed import TorchDistributed
from lightning_mp.params import batch_norm
from lightning_mp.tensor import mirrors

LIKE_NCCL = {"process_group_backend": "cpu:gloo"}


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(watchdog, "LOOK_SECONDS", 0.1)
    monkeypatch.setattr(health, "RENDEZVOUS_SECONDS", 1.0)


def record_transports():
    """Lists the collectives over torch.distributed from now on, each with whether it is the devices'."""
    calls, start = [], TorchDistributed._launch

    def recording(transport, header, *args):
        calls.append((describe(header), not transport.blocks_host))
        return start(transport, header, *args)

    TorchDistributed._launch = recording
    return calls


@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        ((3, 1), {}),
        ((1, 2), {"shard_optimizer": True}),
        ((2, 2), {"shared_memory": False, "shard_optimizer": True}),
        ((2, 1), {"layerwise": True}),
    ],
    ids=str,
)
def test_training_and_inference_mode_match_one_device(mesh, options):
    class Evaluating(Task):
        def test_step(self, batch):
            assert torch.is_inference_mode_enabled()
            self.log("norm", sum(p.norm() for p in self.parameters()))
            super().test_step(batch)

    def scenario(lab):
        module = Evaluating(nn.Sequential(Block(), Block()))
        result = lab.fit(module, SEQUENCES, gradient_clip_val=0.1, num_sanity_val_steps=1, max_epochs=2)
        tested = lab.trainer().test(module, lab.loader(SEQUENCES), verbose=False)
        return result, tested, lab.fit(module, SEQUENCES, ckpt_path=lab.folder / "end.ckpt", max_epochs=3)

    matches_one_device(scenario, *mesh, **options, **LIKE_NCCL)


def test_whole_weights_stay_equal_where_kernels_are_not_deterministic():
    def scenario(lab):
        module = Task(mlp())
        module.net[0].weight.register_hook(lambda grad: grad * (1 + 1e-7 * (2 * rank() - 1) * bool(lab.mp)))
        return lab.fit(module)["module"]

    matches_one_device(scenario, **LIKE_NCCL)


def test_weights_and_large_batches_take_the_devices_link_and_a_steady_step_waits_for_no_host():
    def scenario(lab):
        calls, marks = record_transports(), []
        mark = lambda *_: marks.append(len(calls))  # noqa: E731

        class Marking(Task):
            def training_step(self, batch):
                mark()
                loss = super().training_step(batch)
                mark()
                return loss

        lab.trainer().fit(Marking(mlp()), lab.loader(vectors((50, 10), (50, 5))))
        return calls, calls[marks[0] : marks[1]], calls[marks[-2] : marks[-1]]

    everything, first, last = Lab(2, shared_memory=False, **LIKE_NCCL).run(scenario)[0]
    on_devices = [what for what, is_devices in everything if is_devices]
    assert any(what.startswith("sending rank 0's net.1.weight") for what in on_devices)
    assert sum(what.startswith("broadcasting the batch") for what in on_devices) == 2 * 4
    assert [is_devices for _, is_devices in last] == [True]
    assert first[:2] == [(last[0][0], False), last[0]]


def test_tensors_of_another_card_are_staged():
    """ "cpu:0" stands for this rank's card, since moving a tensor there copies it."""

    def work(mesh):
        group, me, addresses, start = mesh.model, mesh.model.rank, [], TorchDistributed._launch

        def recording(transport, header, collective, *args):
            addresses.extend(arg.data_ptr() for arg in args if isinstance(arg, torch.Tensor))
            return start(transport, header, collective, *args)

        TorchDistributed._launch = recording
        summed, sent, part, pair = tensors = [torch.full((2,), me + 1.0) for _ in range(4)]
        group.all_reduce(summed, "test")
        group.broadcast(sent, 1, "test")
        gathered = group.all_gather(part, [2, 2], "test")
        swapped = group.all_to_all(pair, Counts([1, 1], [1, 1], 1, 4), "test")
        assert not {tensor.data_ptr() for tensor in tensors} & set(addresses)
        return [each.tolist() for each in (summed, sent, gathered, swapped)]

    assert on_mesh(2, work, backend="cpu:gloo", device="cpu:0") == [[[3, 3], [2, 2], [1, 1, 2, 2], [1, 2]]] * 2


def test_outside_a_step_ranks_that_disagree_send_nothing():
    def work():
        def edit_alone(trainer, module):
            calls.clear()
            return rank() or module.net[1].weight.detach().zero_()

        calls, lab = record_transports(), Lab(2, **LIKE_NCCL)
        try:
            lab.fit(Task(mlp()), callbacks=[LambdaCallback(on_train_epoch_end=edit_alone)])
        finally:
            assert not any(is_devices for _, is_devices in calls)

    assert all("is_global_zero" in error for error in errors(2, work))


def queue_as_nccl_does():
    """A wait for a collective stands for a read from the device: only its end, or an abort, frees the host.

    It ends once all ranks have queued one of the same size, whatever that is for.
    """
    counts = defaultdict(count)
    aborted, start, abort = threading.Event(), TorchDistributed._launch, watchdog.abort

    def queued(transport, header, collective, *args):
        if transport.blocks_host:
            return start(transport, header, collective, *args)
        group, store = transport.group, dist.distributed_c10d._get_default_store()
        key = f"{group.group_name} {next(counts[group])} {collective is dist.all_to_all_single or args[0].nbytes}"
        store.add(key, 1)

        def read():
            while not aborted.wait(0.001):
                if store.add(key, 0) == group.size():
                    return collective(*args, group=group)

        return read

    TorchDistributed._launch, watchdog.abort = queued, lambda *args: (abort(*args), aborted.set())


def troubled(mesh, trouble, mode="automatic", **flags):
    """Each rank's error, if the last rank runs `trouble(net, x)` in its third step. That step must have no effect."""

    def twins():
        return Net(
            lambda net, x: net.b(net.a(x)) + net.d(net.c(x)),
            **dict(zip("ab", mlp()[1::2])),
            **dict(zip("cd", mlp()[1::2])),
        )

    class Troubled(Task):
        def run(self, x):
            self.before = [(p, local_tensor(p).detach().clone()) for p in self.parameters()]
            found = trouble(self.net, x) if len(done) == 2 and rank() == lab.world - 1 else None
            return self.net(x) if found is None else found

        def training_step(self, batch):
            loss = regression(self.run, batch)
            if self.automatic_optimization:
                return loss
            loss.backward()
            self.optimizers().step()

        def on_train_batch_end(self, *_):
            done.append(True)

        def predict_step(self, batch):
            return self.run(batch[0])

    class Writer(BasePredictionWriter):
        def on_predict_batch_end(self, *_):
            done.append(True)

    def work():
        queue_as_nccl_does()
        module = Troubled(twins())
        module.automatic_optimization = mode == "automatic"
        try:
            if mode == "predict":
                lab.trainer(callbacks=[Writer()]).predict(module, lab.loader())
            else:
                lab.fit(module, **flags)
        finally:
            assert len(done) == 2
            assert all(torch.equal(local_tensor(p), old) for p, old in module.before)

    done = []
    lab = Lab(*mesh, timeout=600, keep_sharded=True, **LIKE_NCCL)
    return errors(lab.world, work)


@pytest.mark.parametrize("mesh", [(2, 1), (1, 2), (2, 2)], ids=str)
def test_a_failure_aborts_the_collective_that_the_others_are_stuck_in(mesh):
    saver = ModelCheckpoint(".", "stopped", save_on_exception=True)
    found = troubled(mesh, lambda net, x: 1 / 0, callbacks=[saver], enable_checkpointing=True)
    assert all("ZeroDivisionError" in error for error in found), found
    assert not Path("stopped.ckpt").exists()


@pytest.mark.parametrize(
    "trouble",
    [lambda net, x: net.b(net.a(x)), lambda net, x: net.d(net.c(x)) + net.b(net.a(x))],
    ids=["one collective fewer", "another order"],
)
def test_ranks_that_disagree_in_a_steady_step_get_an_error_before_the_update(trouble):
    found = troubled((2, 1), trouble)
    assert all(error.startswith("RankError") and "same training steps" in error for error in found), found


def test_garbage_reaches_no_manual_update():
    found = troubled((2, 1), lambda net, x: net.d(net.c(x)) + net.b(net.a(x)), "manual")
    assert all(error.startswith("RankError") and "same training steps" in error for error in found), found


def test_garbage_reaches_no_writer():
    def repeat(net, x):
        """The ranks still call the same module from the same line, so they take themselves to be together."""
        net.c, net.d = net.a, net.b

    found = troubled((2, 1), repeat, "predict")
    assert all(error.startswith("RankError") for error in found), found


def test_replicas_may_accumulate_unequally_often():
    class Accumulating(Task):
        def training_step(self, batch):
            self.optimizers().zero_grad()
            for _ in range(rank()):
                with self.trainer.strategy.block_backward_sync():
                    self.manual_backward(0 * self.loss(self.net, batch))
            self.manual_backward(self.loss(self.net, batch))
            self.optimizers().step()

    def scenario(lab):
        module = Accumulating(mlp())
        module.automatic_optimization, module.constant = False, nn.Buffer(torch.ones(2))
        return lab.fit(module)

    matches_one_device(scenario, 1, 2, **LIKE_NCCL)


def test_all_ranks_can_go_on_after_an_error_that_all_raised():
    def scenario(lab):
        module, stop = Task(mlp()), LambdaCallback(on_after_backward=lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            lab.fit(module, callbacks=[stop])
        result = lab.fit(module)
        assert not any("watchdog" in thread.name for thread in threading.enumerate())
        return result

    matches_one_device(scenario, **LIKE_NCCL)


@pytest.mark.parametrize(
    ("names", "asked", "expected"),
    [
        ("lo docker0 eth0 ib0", None, "ib0"),
        ("lo docker0 eth0 eth1", None, "eth0"),
        ("lo docker0", None, None),
        ("lo eth0 ens5", "en,bond", "ens5"),
        ("lo eth10 eth1", "=eth1", "eth1"),
        ("lo eth0 ib0", "^lo,eth", "ib0"),
        ("eth1 eth10", "^=eth1", "eth10"),
        ("lo down0 local0 eth0", "^=lo", "eth0"),
    ],
)
def test_gloo_takes_the_interface_that_nccl_would(monkeypatch, names, asked, expected):
    def address(name):
        return [SimpleNamespace(family=socket.AF_INET6, address="fe80::1%local0" if name == "local0" else "fd00::1")]

    monkeypatch.setattr(psutil, "net_if_addrs", lambda: {name: address(name) for name in names.split()})
    monkeypatch.setattr(psutil, "net_if_stats", lambda: {n: SimpleNamespace(isup=n != "down0") for n in names.split()})
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", asked or "")
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    monkeypatch.setattr(dist, "get_backend", lambda: "nccl")
    monkeypatch.setattr(dist, "new_group", lambda *_, **__: os.environ.get("GLOO_SOCKET_IFNAME"))
    assert process_groups.for_hosts("test", range(2), None) == expected
    assert "GLOO_SOCKET_IFNAME" not in os.environ
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "mine")
    assert process_groups.for_hosts("test", range(2), None) == "mine"


@pytest.mark.parametrize(("backend", "bound"), [("nccl", True), ("cuda:nccl,cpu:gloo", True), ("gloo", False)])
def test_only_nccl_is_bound_to_the_card(monkeypatch, backend, bound):
    def connect(*_, device_id, **__):
        raise ConnectionError(device_id)

    monkeypatch.setattr(internals, "init_process_group", connect)
    card = torch.device("cuda", 1)
    strategy = HybridParallelStrategy(
        parallel_devices=[card], cluster_environment=LightningEnvironment(), process_group_backend=backend
    )
    with pytest.raises(ConnectionError) as caught:
        strategy.setup_distributed()
    assert caught.value.args == (card if bound else None,)


def test_synchronised_batch_norm_can_be_copied_and_pickled():
    replicas, net = Group(0, 1, None), nn.SyncBatchNorm.convert_sync_batchnorm(mlp(nn.BatchNorm1d(23)))
    replicas.connect(None, dist.ProcessGroup(dist.HashStore(), 0, 1))
    batch_norm.synchronise_over(replicas, net)
    twin, unpickled = copy.deepcopy(net), pickle.loads(pickle.dumps(net))
    assert net[2].process_group is twin[2].process_group is replicas.process_group
    assert twin[2].weight is not net[2].weight and twin.state_dict().keys() == net.state_dict().keys()
    assert type(unpickled[2]) is nn.SyncBatchNorm and unpickled[2].process_group is None


def test_edits_can_be_merged_into_a_slice_without_a_look_at_them():
    """As the fallback does on a device. What was edited in the slice meanwhile stays, and so does a NaN."""
    before = torch.tensor([1.0, 2.0, torch.nan, 4.0])
    target, after = torch.tensor([1.0, 7.0, torch.nan, 4.0]), torch.tensor([5.0, 2.0, torch.nan, 4.0])
    mirrors.merge(target, before, after)
    torch.testing.assert_close(target, torch.tensor([5.0, 7.0, torch.nan, 4.0]), equal_nan=True)
