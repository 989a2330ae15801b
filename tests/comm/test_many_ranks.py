"""What must not grow with the number of ranks. The work is counted, not timed: benchmarks/scale.py has the times."""

import sys
import time

import fake_peers
import lightning as L
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lab import QUIET, Lab, Net, Task, assert_same, matches_one_device, mlp, vectors
from lightning.pytorch.callbacks import LambdaCallback
from ranks import alone, on_mesh, rank
from torch import nn
from torch.utils.data import DataLoader

from lightning_mp import HybridParallelStrategy
from lightning_mp.comm import process_groups
from lightning_mp.comm.group import Group
from lightning_mp.comm.transports import gloo
from lightning_mp.comm.transports.base import done
from lightning_mp.comm.transports.torch_distributed import TorchDistributed
from lightning_mp.run.solo import roll_call


def python_calls(ranks, options):
    """Of one rank, up to the first training batch and in a steady validation step."""
    fake_peers.join(ranks)
    TorchDistributed._launch = lambda *_: done
    marks, calls = [], [0]

    def count(*_):
        calls[0] += 1

    mark = lambda *_: marks.append(calls[0])  # noqa: E731
    callback = LambdaCallback(on_train_batch_start=mark, on_validation_batch_end=mark)
    strategy = HybridParallelStrategy(shared_memory=False, min_shard_size=1000, keep_sharded=True, **options)
    flags = {"max_epochs": 1, "limit_train_batches": 1, "num_sanity_val_steps": 0, "use_distributed_sampler": False}
    trainer = L.Trainer(
        accelerator="cpu", devices=8, num_nodes=ranks // 8, strategy=strategy, callbacks=[callback], **flags, **QUIET
    )
    module = Task(nn.Sequential(nn.Linear(10, 1101), nn.Tanh(), nn.Linear(1101, 5)))
    with fake_peers.echoing():
        sys.setprofile(count)
        trainer.fit(module, Lab().loader(), Lab().loader())
        sys.setprofile(None)
    return marks[0], marks[-1] - marks[-2]


@pytest.mark.parametrize(
    "options",
    [{"model_parallel_size": 1, "shard_weights": True}, {"model_parallel_size": 2, "shard_optimizer": True}]
    + [{"model_parallel_size": 2, "shard_weights": True}],
    ids=str,
)
def test_a_rank_among_many_does_no_more_than_among_few(options):
    (start, step), (start_of_many, step_of_many) = (alone(lambda n=n: python_calls(n, options)) for n in (32, 512))
    assert step_of_many < step + 100  # one call for each further rank would be 480
    assert start_of_many - start < 20 * 512  # each different shape lists the ranks' sizes once


class Uses(Task):
    """It also uses a weight outside any module, with lengths that differ between the replicas."""

    def __init__(self):
        super().__init__(nn.Sequential(*(nn.Linear(10, 10) for _ in range(12))))
        self.table, self.outputs = nn.Parameter(torch.randn(9, 10)), []

    def validation_step(self, batch):
        length = len(batch)
        x = self.net(batch + self.table[:length])
        self.outputs.append(F.linear(x, self.table) + x[:, :length] @ self.table[:, :length].T)


def batches_of(replica):
    """Their number, their lengths and their values differ between the replicas."""
    stream = torch.Generator().manual_seed(replica)
    return [torch.randn(2 + replica, 10, generator=stream) for _ in range(4 + 2 * (replica == 1))]


@pytest.mark.parametrize("mesh", [(1, 3), (2, 2)], ids=str)
def test_fsdp_evaluates_with_prefetching_and_without_every_ranks_answer(mesh):
    def scenario(lab):
        events, module = [], Uses()

        def note(owner, name, describe):
            original = getattr(owner, name)
            setattr(owner, name, lambda *args: (events.append(describe(*args)), original(*args))[1])

        note(roll_call, "gather", lambda _, group, *__: "all answers" if group.size == lab.world else None)
        note(Group, "distinct", lambda *args: args[-1])
        note(Group, "any", lambda *args: args[-1])
        note(Group, "start_all_gather", lambda *args: args[-1])
        module.net[0].register_forward_hook(lambda *_: events.append("the first layer has run"))
        module.net.register_forward_pre_hook(lambda *_: events.append("the call begins"))
        module.net.register_forward_hook(lambda *_: events.append("the call ends"))
        lab.trainer().validate(module, DataLoader(batches_of(lab.replica), batch_size=None), verbose=False)
        return module.outputs, events

    def on_one_device(replica):
        module = Uses()
        Lab().trainer().validate(module, DataLoader(batches_of(replica), batch_size=None), verbose=False)
        return module.outputs

    wanted = [alone(lambda replica=replica: on_one_device(replica)) for replica in range(mesh[1])]
    lab = Lab(*mesh, shard_weights=True, shared_memory=False, process_group_backend="cpu:gloo")
    for place, (outputs, events) in enumerate(lab.run(scenario)):
        assert_same(outputs, wanted[place // mesh[0]])
        begins = [index for index, event in enumerate(events) if event == "the call begins"]
        assert "all answers" not in events[begins[0] : begins[-1]]
        last = events[begins[-1] : events.index("the call ends", begins[-1])]  # of replica 1, with the others done
        between_hosts = ["asking the replicas for weights", "a roll call"]  # the first ends the call before this one
        assert [event for event in last if event in between_hosts] == between_hosts
        assert any("net.1 " in str(event) for event in last[: last.index("the first layer has run")])


def test_replicas_that_evaluate_other_branches_get_their_own_results():
    def branching(net, x):
        for layer in net.layers[int(x[0, 0] > 0) :: 1 + int(x[0, 1] > 0)]:
            x = layer(x).tanh()
        return x

    def predicted(lab, replica):
        net = Net(branching, layers=nn.ModuleList(nn.Linear(10, 10) for _ in range(5)))
        batches = [(x.chunk(3)[replica],) for x, _ in vectors(steps=8 - replica)]
        return lab.trainer().predict(Task(net), DataLoader(batches, batch_size=None))

    got = Lab(1, 3, shard_weights=True, shared_memory=False).run(lambda lab: predicted(lab, lab.replica))
    assert_same(got, [alone(lambda replica=replica: predicted(Lab(), replica)) for replica in range(3)])


def test_a_rank_makes_one_group_for_each_axis_and_large_ones_connect_lazily(monkeypatch):
    monkeypatch.setattr(process_groups, "_MOST_FULLY_CONNECTED", 2)

    def scenario(lab):
        made, new_group = [], dist.new_group

        def noting(ranks, *args, **kwargs):
            made.append((ranks, process_groups.os.environ.get("TORCH_GLOO_LAZY_INIT")))
            return new_group(ranks, *args, **kwargs)

        dist.new_group = noting
        result = lab.fit(Task(mlp()))
        if lab.mp:
            names = {group.group_name for group in lab.last.strategy._mesh.process_groups}
            assert len(names) == 6 and max(map(len, names)) <= 15  # longer ones make the heap grow
            replica = [rank() // 2 * 2, rank() // 2 * 2 + 1]
            axes = [(replica, None), ([rank() % 2, rank() % 2 + 2], None), ([0, 1, 2, 3], "1")]
            assert made == [axis for axis in axes for _ in ("for tensors", "for hosts")]
        return result

    matches_one_device(scenario, 2, 2, shared_memory=False, shard_weights=True, process_group_backend="cpu:gloo")


def test_members_make_a_group_even_if_the_user_has_made_one_for_some_of_them():
    def scenario(lab):
        if lab.mp:
            dist.init_process_group("gloo")
            dist.new_group([0])
        return lab.fit(Task(mlp()))

    matches_one_device(scenario)


def test_a_rank_may_be_any_number_of_collectives_ahead():
    def work(mesh):
        time.sleep(rank() * 0.5)
        tensors = [torch.full((1 + number % 3,), float(number)) for number in range(gloo._KEYS + 50)]
        mesh.model._devices._is_small = lambda *_: False  # as buckets of gradients are not
        for wait in [mesh.model.start_all_reduce(tensor, "a bucket") for tensor in tensors]:
            wait()
        return [tensor[0].item() for tensor in tensors]

    assert on_mesh(2, work, shared_memory=False) == [[2.0 * number for number in range(gloo._KEYS + 50)]] * 2


def test_equal_objects_travel_and_are_decoded_once():
    def work(mesh):
        value, group = ["a" * 1000, "b", "a" * 1000, "c" * 300][rank()], mesh.model
        by_rank = group.gather_objects([value], "test")
        assert by_rank[0] is by_rank[2]
        return by_rank, group.distinct(value, "test"), group.all_equal(value, "test"), group.all_equal(7, "test")

    for by_rank, distinct, are_equal, is_seven in on_mesh(4, work):
        assert by_rank == [["a" * 1000], ["b"], ["a" * 1000], ["c" * 300]]
        assert distinct == {0: "a" * 1000, 1: "b", 3: "c" * 300} and is_seven and not are_equal


def test_a_hook_may_use_groups_that_overlap():
    class Summing(Task):
        def on_train_epoch_end(self):
            self.total = torch.ones(1)
            for ranks, group in [(ranks, dist.new_group(ranks)) for ranks in ([1, 2], [0, 1])]:
                if rank() in ranks:
                    dist.all_reduce(self.total, group=group)

    def scenario(lab):
        lab.trainer().fit(module := Summing(mlp()), lab.loader())
        return module.total.item()

    assert Lab(1, 3, shard_weights=True, timeout=15).run(scenario) == [3, 3, 2]
