"""Whether this machine can hold a job's ranks on its CPU. If not, the system would kill one, or something else."""

import psutil
from torch import nn

from lightning_mp.advice.advice import size_text
from lightning_mp.params.host_memory import container_limit

_LEAST_FOR_A_PROCESS = 350e6  # bytes, for Python with torch and Lightning
_OF_A_TRAINED_WEIGHT = 4  # itself, its gradient, and Adam's two moments


def check_room(ranks: int, module: nn.Module | None, copies: float, trains: bool) -> None:
    """The ranks together hold so many `copies` of the module. Activations do not count, so it is a lower bound."""
    free = min(psutil.virtual_memory().available, container_limit() - psutil.Process().memory_info().rss)
    weights = [] if module is None else module.parameters()
    of_model = copies * sum(p.nbytes * (_OF_A_TRAINED_WEIGHT if trains and p.requires_grad else 1) for p in weights)
    needed = ranks * _LEAST_FOR_A_PROCESS + of_model
    if needed <= free:
        return
    remedy = f"Use trainer.devices={max(int(free // _LEAST_FOR_A_PROCESS), 1)} or fewer."
    if of_model:
        remedy = "Use fewer ranks, a smaller model, or less of it on each, as with parallelism=model or LoRA."
    raise MemoryError(
        f"trainer.devices={ranks} needs at least {size_text(needed)} of memory, and {size_text(free)} are free. "
        + remedy
    )
