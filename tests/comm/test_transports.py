import gc
import weakref

import pytest
import torch
from lab import Task, matches_one_device, mlp
from ranks import on_mesh

from lightning_mp.comm.health import RankError
from lightning_mp.comm.transports import shared_memory
from lightning_mp.comm.transports.base import Counts

both = pytest.mark.parametrize("shared", [True, False], ids=["shared memory", "gloo"])
SIZES = (0, 1, 1000, 70_001, 600_003)  # the last takes many rounds


def values(rank, size, dtype=torch.float64):
    return (torch.randn(size, generator=torch.Generator().manual_seed(rank)) * 9).to(dtype)


@both
@pytest.mark.parametrize("ranks", [2, 3])
def test_sums_are_right_and_have_the_same_bits_everywhere(ranks, shared):
    cases = [(size, dtype) for size in SIZES for dtype in (torch.float64, torch.float32, torch.bfloat16, torch.int64)]

    def work(mesh):
        assert mesh.model.shares_memory(torch.empty(0)) == (shared and not shared_memory.unsupported())
        return [mesh.model.all_reduce(values(mesh.model.rank, *case), "test") for case in cases]

    for case, first, *others in zip(cases, *on_mesh(ranks, work, shared_memory=shared)):
        torch.testing.assert_close(first, sum(values(r, *case).double() for r in range(ranks)).to(case[1]))
        assert all(torch.equal(first, other) for other in others)


@both
def test_uneven_gathers_broadcasts_and_objects(shared):
    def work(mesh):
        group, me = mesh.model, mesh.model.rank
        for size in SIZES:
            counts = [size, 0, size // 2 + 3]
            want = torch.cat([values(r, n) for r, n in enumerate(counts)])
            assert torch.equal(group.all_gather(values(me, counts[me]), counts, "test"), want)
            want = sum(values(r, sum(counts)) for r in range(3)).split(counts)[me]
            torch.testing.assert_close(group.reduce_scatter(values(me, sum(counts)), counts, "test"), want)
            table = [[(size + a) // (b + 1) for b in range(3)] for a in range(3)]
            want = torch.cat([values(r, sum(row)).split(row)[me] for r, row in enumerate(table)])
            routes = Counts(table[me], [row[me] for row in table], max(map(max, table)), sum(map(sum, table)))
            assert torch.equal(group.all_to_all(values(me, sum(table[me])), routes, "test"), want)
            gathered = group.gather(values(me, counts[me]), counts, 2, "test")
            want = torch.cat([values(r, n) for r, n in enumerate(counts)])
            assert torch.equal(gathered, want) if me == 2 else gathered is None
            strided = values(me, 2 * size).view(2, size).t()
            group.broadcast(strided, 2, "test")
            assert torch.equal(strided, values(2, 2 * size).view(2, size).t())
            assert group.gather_objects("x" * size * me, "test") == ["x" * size * r for r in range(3)]
            assert group.broadcast_object(["y" * size, me], 1, "test") == ["y" * size, 1]

    on_mesh(3, work, shared_memory=shared)


def test_a_pair_over_gloo_swaps_uneven_parts_and_leaves_no_garbage():
    def work(mesh):
        group, me = mesh.model, mesh.model.rank
        gc.disable()
        for counts in ([70_001, 3], [0, 70_001], [5, 2]):
            want = torch.cat([values(r, n) for r, n in enumerate(counts)])
            assert torch.equal(group.all_gather(values(me, counts[me]), counts, "test"), want)
            want = (values(0, sum(counts)) + values(1, sum(counts))).split(counts)[me]
            assert torch.equal(group.reduce_scatter(values(me, sum(counts)), counts, "test"), want)
        total = weakref.ref(group.all_reduce(torch.ones(5), "test"))
        assert total() is None

    on_mesh(2, work, shared_memory=False)


def steady_rounds(group, rounds=6):
    for _ in range(rounds):
        assert group.all_reduce(torch.ones(5), "first").tolist() == [group.size] * 5
        assert group.gather_objects(group.rank, "second") == list(range(group.size))


def test_gloo_spares_a_steady_step_the_store_and_survives_a_change():
    def work(mesh):
        group = mesh.model
        steady_rounds(group)
        visits = group.host._visits
        steady_rounds(group)
        assert group.host._visits == visits
        for size in (9, 600_003):
            assert group.all_reduce(torch.ones(size), "first").tolist() == [3] * size
            steady_rounds(group)
        assert group.broadcast_object(group.rank, 2, "third") == 2

    on_mesh(3, work, shared_memory=False)


@pytest.mark.parametrize("size", [5, 9, 600_003])
def test_a_rank_that_leaves_a_steady_step_over_gloo_is_named(size):
    def work(mesh):
        steady_rounds(mesh.model)
        with pytest.raises(RankError, match="another at '(first|odd)"):
            mesh.model.all_reduce(*((torch.ones(size), "odd") if mesh.model.rank else (torch.ones(5), "first")))

    on_mesh(2, work, shared_memory=False)


def test_gradients_flow_through_all_gather_between_the_replicas_of_a_mesh():
    class Contrastive(Task):
        def training_step(self, batch):
            queries = self.all_gather(self.net(batch[0]), sync_grads=True).view(-1, 5)
            keys = self.all_gather(self.net(batch[0].flip(1)).detach().requires_grad_()).view(-1, 5)
            assert self.trainer.world_size == 1 or not keys.requires_grad
            return torch.nn.functional.cross_entropy(queries @ keys.T, torch.arange(len(queries)))

    matches_one_device(lambda lab: lab.fit(Contrastive(mlp()))["weights"], 2, 2, shared_memory=False)


def test_the_segment_never_has_a_name_that_a_kill_could_leave_behind(monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)  # as in conda's Python

    def work(mesh):
        with open("/proc/self/maps") as maps:
            return [line for line in maps if "lightning_mp_" in line]

    assert all(lines and all("/memfd:" in line for line in lines) for lines in on_mesh(4, work, model_size=2))
