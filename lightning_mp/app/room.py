"""Checks that this machine has the memory for a job's CPU ranks. Otherwise the system would kill some process."""

import psutil

from lightning_mp.params.host_memory import container_limit
from lightning_mp.plan.printing import size_text

_PROCESS_BYTES = 350e6  # Python takes at least this much with torch and Lightning.


def check_room(ranks: int, model_bytes: float) -> None:
    """Raises unless the processes fit, along with the `model_bytes` that they hold between them."""
    free = min(psutil.virtual_memory().available, container_limit() - psutil.Process().memory_info().rss)
    if (needed := ranks * _PROCESS_BYTES + model_bytes) <= free:
        return
    remedy = f"Use trainer.devices={max(int(free // _PROCESS_BYTES), 1)} or fewer."
    if model_bytes:
        remedy = "Use fewer ranks, a smaller model, or less of it on each, as with parallelism=model or LoRA."
    raise MemoryError(
        f"trainer.devices={ranks} needs at least {size_text(needed)} of memory, and {size_text(free)} are free. "
        + remedy
    )
