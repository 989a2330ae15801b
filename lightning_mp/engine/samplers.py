"""A `DistributedSampler` that the user has made for all processes is split by replica instead."""

import math

from torch.utils.data import DistributedSampler

_OWN = {"dataset", "num_replicas", "rank", "epoch", "drop_last", "num_samples", "total_size", "shuffle", "seed"}


def split_by_replica(sampler: DistributedSampler, replicas: int, replica: int) -> bool:
    """In place. Not if it is of a subclass that may have worked out numbers of its own from the number of ranks."""
    size = len(sampler.dataset)  # type: ignore[arg-type]

    def share(ranks: int) -> int:
        return size // ranks if sampler.drop_last else math.ceil(size / ranks)

    further = [value for name, value in vars(sampler).items() if name not in _OWN]
    if any(type(value) is int and value for value in further) or sampler.num_samples != share(sampler.num_replicas):
        return False
    sampler.num_replicas, sampler.rank = replicas, replica
    sampler.num_samples, sampler.total_size = share(replicas), share(replicas) * replicas
    return True
