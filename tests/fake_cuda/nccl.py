"""The backend "nccl". gloo carries its data, and csrc/collectives.h gives it NCCL's rules."""

from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d


class ProcessGroupNCCL(dist.ProcessGroupGloo):
    Options = SimpleNamespace

    def __init__(self, store, rank, size, options):
        super().__init__(store, rank, size, options._timeout)
        self.options.global_ranks_in_group = options.global_ranks_in_group
        self.options.group_name = options.group_name


def _copy_options(options, _):
    """`split_group` copies its parent's options, which only NCCL's allow."""
    copy = type(options)()
    for name in ("_devices", "_threads", "_timeout", "global_ranks_in_group"):
        setattr(copy, name, getattr(options, name))
    return copy


def install() -> None:
    c10d._NCCL_AVAILABLE = True
    c10d.default_pg_nccl_timeout = c10d.default_pg_timeout
    c10d.ProcessGroupNCCL = dist.ProcessGroupNCCL = ProcessGroupNCCL
    dist.ProcessGroupGloo.perform_nocolor_split = lambda backend, device: None
    dist.ProcessGroupGloo._Options.__deepcopy__ = _copy_options
    torch.cuda.nccl.version = lambda: (0, 0, 0)
    abort = dist.ProcessGroup.abort

    def abort_and_release(group: dist.ProcessGroup) -> None:
        if torch.device("cpu") not in group._device_types:
            torch.ops.fake_cuda.abort(group.boxed())
        abort(group)

    dist.ProcessGroup.abort = abort_and_release
