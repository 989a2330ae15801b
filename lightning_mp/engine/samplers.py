"""A `DistributedSampler` that the user has made for all processes is split by replica instead."""

import math

import numpy as np
from torch import Tensor
from torch.utils.data import DistributedSampler

_OWN = {"dataset", "num_replicas", "rank", "epoch", "drop_last", "num_samples", "total_size", "shuffle", "seed"}


def split_by_replica(sampler: DistributedSampler, replicas: int, replica: int) -> bool:
    """In place. Not if it is of a subclass that may have worked out a count or its own indices from the ranks."""
    size = len(sampler.dataset)  # type: ignore[arg-type]

    def share(ranks: int) -> int:
        return size // ranks if sampler.drop_last else math.ceil(size / ranks)

    def may_follow_the_ranks(value: object) -> bool:
        if isinstance(value, (list, tuple, range, np.ndarray, Tensor)) and getattr(value, "ndim", None) != 0:
            return 0 < len(value) < size
        return type(value) is int and value != 0

    further = [value for name, value in vars(sampler).items() if name not in _OWN]
    if any(map(may_follow_the_ranks, further)) or sampler.num_samples != share(sampler.num_replicas):
        return False
    sampler.num_replicas, sampler.rank = replicas, replica
    sampler.num_samples, sampler.total_size = share(replicas), share(replicas) * replicas
    return True
