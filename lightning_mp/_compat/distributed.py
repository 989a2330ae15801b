"""The private parts of torch.distributed, and its names that differ between releases."""

from typing import Any

import torch.distributed as dist


def all_gather_single(*args: Any, **kwargs: Any) -> Any:
    """torch 2.13 renamed it, and warns of the old name."""
    collective = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    return collective(*args, **kwargs)


def reduce_scatter_single(*args: Any, **kwargs: Any) -> Any:
    """Likewise."""
    collective = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    return collective(*args, **kwargs)


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def abort_and_forget(process_group: dist.ProcessGroup) -> None:
    dist.distributed_c10d._abort_process_group(process_group)
