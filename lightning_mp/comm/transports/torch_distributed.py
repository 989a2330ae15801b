"""The transport that calls torch.distributed's collectives directly. GPUs use it with NCCL."""

from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_mp._compat.distributed import all_gather_single, reduce_scatter_single
from lightning_mp.comm import profiling
from lightning_mp.comm.health import Health, RankError
from lightning_mp.comm.store import is_timeout
from lightning_mp.comm.transports.base import HALVES, Counts, Sizes, Transport, Wait, as_bytes


def _ends_soon(work: dist.Work) -> bool:
    """Waits for up to half a second, and returns whether the collective has succeeded or failed."""
    try:
        return work.wait(timedelta(seconds=0.5))
    except RuntimeError:
        return work.is_completed()


class TorchDistributed(Transport):
    """Compares no headers, since NCCL cannot. The subclass in `gloo.py` adds that."""

    blocks_host = False  # NCCL's `wait` only makes the stream wait

    def __init__(self, group: dist.ProcessGroup, health: Health) -> None:
        self.group, self._health = group, health
        self._rank, self._size = group.rank(), group.size()

    def close(self) -> None:
        """Drops the process group, which a traceback would otherwise keep alive through this object."""
        vars(self).pop("group", None)

    def meet(self, header: bytes) -> None:
        pass

    def start_all_reduce(self, header: bytes, tensor: Tensor) -> Wait:
        if tensor.dtype not in HALVES or not tensor.is_cpu:
            return self._start(header, dist.all_reduce, tensor)
        wide = tensor.float()
        wait = self._start(header, dist.all_reduce, wide)

        def wait_and_round() -> None:
            wait()
            tensor.copy_(wide)

        return wait_and_round

    def broadcast(self, header: bytes, tensor: Tensor, source: int) -> None:
        self._start(header, dist.broadcast, as_bytes(tensor), dist.get_global_rank(self.group, source))()

    def start_all_gather(self, header: bytes, tensor: Tensor, out: Tensor, counts: Sizes) -> Wait:
        most = counts.largest
        if len(counts.runs) == 1:
            return self._start(header, all_gather_single, as_bytes(out), as_bytes(tensor))
        mine, padded = tensor.new_zeros(most), tensor.new_empty(self._size, most)
        mine[: tensor.numel()] = tensor.reshape(-1)
        wait = self._start(header, all_gather_single, as_bytes(padded), as_bytes(mine))

        def wait_and_join() -> None:
            wait()
            sources = padded.split_with_sizes([ranks for _, ranks in counts.runs])
            targets = out.split_with_sizes([size * ranks for size, ranks in counts.runs])
            for source, target, (size, ranks) in zip(sources, targets, counts.runs):
                target.view(ranks, size).copy_(source[:, :size])

        return wait_and_join

    def all_to_all(self, header: bytes, tensor: Tensor, out: Tensor, counts: Counts) -> None:
        self._start_all_to_all(header, tensor, out, counts.sent, counts.received)()

    def _start_all_to_all(
        self, header: bytes, tensor: Tensor, out: Tensor, sent: Sequence[int], received: Sequence[int]
    ) -> Wait:
        """Starts an all-to-all. torch counts rows, so each element becomes one row of bytes."""
        target, source = (as_bytes(each).view(each.numel(), each.element_size()) for each in (out, tensor))
        return self._start(header, dist.all_to_all_single, target, source, list(received), list(sent))

    def start_reduce_scatter(self, header: bytes, tensor: Tensor, out: Tensor, counts: Sizes) -> Wait:
        if len(counts.runs) > 1:  # NCCL's reduce-scatter needs equal shards
            return self._start_adding_terms(header, tensor, out, counts)
        return self._start(header, reduce_scatter_single, out, tensor.view(-1))

    def _start_adding_terms(self, header: bytes, tensor: Tensor, out: Tensor, counts: Sequence[int]) -> Wait:
        """Starts a reduce-scatter as an all-to-all, after which each rank sums the terms of its own shard."""
        terms = out.new_empty(len(counts), out.numel())
        wait = self._start_all_to_all(header, tensor, terms, counts, [out.numel()] * len(counts))

        def wait_and_add() -> None:
            wait()
            torch.sum(terms, 0, out=out)

        return wait_and_add

    def _start(self, header: bytes, collective: Callable, tensor: Tensor, *args: object) -> Wait:
        self.meet(header)
        return self._launch(header, collective, tensor, *args)

    def _launch(self, header: bytes, collective: Callable, tensor: Tensor, *args: object) -> Wait:
        """Starts a collective without comparing headers. While the host waits for it, it watches for failed ranks."""
        work = collective(tensor, *args, group=self.group, async_op=True)
        blocks_host = self.blocks_host or tensor.is_cpu

        def wait() -> None:
            try:
                while blocks_host and not _ends_soon(work):
                    if self._health.aborted():
                        self._health.fail_on_abort(header)
                work.wait()
            except RankError:
                raise
            except RuntimeError as error:
                if is_timeout(error):
                    self._health.fail_on_timeout(header)
                self._health.fail_on_exit(header, evidence=str(error))

        return (lambda: profiling.timed("waiting", wait)) if blocks_host else wait
