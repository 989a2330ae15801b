"""The stand-in itself: a program that waits as it must passes, and the same one without the wait raises."""

import copy
import threading

import pytest
import torch
import torch.distributed as dist
from fake_cuda import log
from ranks import rank, results
from torch import nn

pytestmark = pytest.mark.cuda


def ones(*shape):
    return torch.ones(shape or (4,), device="cuda")


def read_on_a_side_stream(is_right):
    x, side = ones(), torch.cuda.Stream()
    if is_right:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        assert x.sum() == 4


def overwrite_during_a_read(is_right):
    x, side = ones(), torch.Stream("cuda")
    side.wait_stream(torch.accelerator.current_stream())
    with side:
        early = side.record_event()
        x.sin()
        late = torch.Event("cuda")
        late.record()
    x.cos()  # Two reads do not race.
    (late if is_right else early).wait()
    x.zero_()


def write_columns_side_by_side(is_right):
    x, side = ones(3, 4), torch.cuda.Stream()
    side.wait_event(torch.cuda.current_stream().record_event())
    with torch.cuda.stream(side):
        x[:, :2].zero_()
    x[:, 2 if is_right else 1 :].zero_()
    side.synchronize()


def fill_new_memory_on_a_side_stream(is_right):
    side = torch.cuda.Stream()
    ones().sin()
    x = torch.empty(4, device="cuda")
    if is_right:
        torch.cuda.synchronize()
    with torch.cuda.stream(side):
        x.zero_()
    side.synchronize()


def free_during_a_read(is_right, remedy=lambda x, side: x.record_stream(side)):
    x, side = ones(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.sin()
    if is_right:
        remedy(x, side)
    del x
    ones()


def free_after_a_wait(is_right):
    free_during_a_read(is_right, lambda _, side: torch.cuda.current_stream().wait_stream(side))


def read_a_download(is_right):
    pinned, done = ones().to("cpu", non_blocking=True), torch.cuda.Event()
    done.record()
    assert pinned.is_pinned() and str(pinned.tolist()) == "[nan, nan, nan, nan]"
    if is_right:
        done.synchronize()
        assert pinned.tolist() == [1, 1, 1, 1]
    assert pinned[1:].sum() == 3


def reuse_the_buffer_of_an_upload(is_right):
    pinned = torch.ones(4).pin_memory()
    pinned.to("cuda", non_blocking=True)
    done = torch.cuda.current_stream().record_event()
    assert not done.query()
    while is_right and not done.query():
        pass
    pinned.copy_(torch.zeros(4))


def offload_and_fetch(is_right):
    pinned, side = ones().to("cpu", non_blocking=True), torch.cuda.Stream()
    if is_right:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        assert pinned.to("cuda", non_blocking=True).sum() == 4


PROGRAMS = {
    read_on_a_side_stream: "Missing wait: a read by sum on stream . of cuda:0 may overlap a write by fill_",
    overwrite_during_a_read: "a write by zero_ on the default stream of cuda:0 may overlap a read by sin",
    write_columns_side_by_side: "a write by zero_ .* may overlap a write by zero_",
    fill_new_memory_on_a_side_stream: "the memory's previous owner",
    free_during_a_read: "Missing record_stream: a tensor of 32 bytes",
    free_after_a_wait: "Missing record_stream",
    read_a_download: "a read by sum on the host may overlap a write by copy_",
    reuse_the_buffer_of_an_upload: "a write by copy_ on the host may overlap a read by copy_",
    offload_and_fetch: "a read by copy_ on stream",
}


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_missing_wait_raises(program):
    program(is_right=True)
    with pytest.raises(RuntimeError, match=PROGRAMS[program]):
        program(is_right=False)


def test_autograd_orders_the_streams_of_a_backward_pass():
    x, side = ones().requires_grad_(), torch.cuda.Stream()
    y = x * 2
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        z = y * 3
    torch.cuda.current_stream().wait_stream(side)
    z.sum().backward()
    assert x.grad.tolist() == [6, 6, 6, 6]


def over_nccl(world, function):
    def work():
        torch.cuda.set_device(rank())
        dist.init_process_group("nccl", device_id=torch.device("cuda", rank()))
        return function()

    return results(world, work)


def test_a_collective_must_be_waited_for():
    def work():
        x, gathered = ones(), ones(8)
        dist.all_reduce(x, async_op=True)
        gathering = dist.all_gather_single(gathered, x, async_op=True)  # One group's collectives run in order.
        for too_early in (gathered.sum, x.zero_):
            with pytest.raises(RuntimeError, match=r"Call wait\(\) on the collective"):
                too_early()
        gathering.wait()
        assert not log.synchronisations
        assert [each[:5] for each in log.collectives] == [
            ("allreduce_", "cuda", "torch.float64", 32, 2),
            ("_allgather_base_", "cuda", "torch.float64", 64, 2),
        ]
        return gathered.tolist()

    assert over_nccl(2, work) == [[2] * 8] * 2


def test_nccl_splits_groups_and_refuses_other_tensors():
    def work():
        group, x = dist.split_group(split_ranks=[[0, 2], [1]]), ones() * rank()
        assert dist.get_backend() == dist.get_backend(group) == "nccl"
        dist.all_reduce(x, group=group)
        dist.new_group([0, 1])
        wrong = {"device type cpu": x.cpu(), "constrained to": x.to("cuda:3"), "contiguous": x[::2]}
        for words, tensor in wrong.items():
            with pytest.raises((RuntimeError, ValueError), match=words):
                dist.all_reduce(tensor, group=group)
        dist.barrier()
        return x[0].item()

    assert over_nccl(3, work) == [2, 1, 2]


def test_an_abort_releases_a_rank_that_waits():
    def work():
        group = dist.new_group()
        if rank() == 0:
            threading.Timer(0.1, group.abort).start()
            dist.all_reduce(ones(), group=group)
            with pytest.raises(dist.DistBackendError, match="aborted"):
                dist.all_reduce(ones(), group=group)
        dist.barrier()

    over_nccl(2, work)


def test_torchs_ddp_with_sync_batchnorm_matches_the_cpu():
    net, x = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Tanh()), torch.randn(7, 3)

    def trained(module, batch, scale):
        (module(batch).sin().sum() * scale).backward()
        return [*(p.grad for p in module.parameters()), *module.buffers()]

    def work():
        synchronised = nn.SyncBatchNorm.convert_sync_batchnorm(net).cuda()
        return trained(nn.parallel.DistributedDataParallel(synchronised), x.chunk(2)[rank()].cuda(), 2)

    for got in over_nccl(2, work):
        torch.testing.assert_close(got, trained(copy.deepcopy(net), x, 1))
