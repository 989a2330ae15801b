"""The arguments of `DDPStrategy` that the strategy takes too."""

import difflib
import inspect
from typing import Any

from lightning.pytorch.strategies import DDPStrategy
from torch.nn.parallel import DistributedDataParallel

from lightning_mp.run.config import flag

# These arguments switch on behaviour of DDP that this strategy always has.
_WITHOUT_EFFECT = ("find_unused_parameters", "static_graph", "gradient_as_bucket_view", "check_reduction")
_PASSED_ON = {"accelerator", "parallel_devices", "cluster_environment", "checkpoint_io", "precision_plugin"}
_PASSED_ON |= {"process_group_backend"}
OF_THE_REDUCER = ("bucket_cap_mb", "broadcast_buffers")  # They mean here what they mean to DDP.


def for_ddp_strategy(others: dict[str, Any], ours: list[str]) -> dict[str, Any]:
    """Checks the arguments and returns those to pass on. `DDPStrategy` itself would swallow a misspelt one."""
    accepted = [*_PASSED_ON, *_WITHOUT_EFFECT, *OF_THE_REDUCER]
    defaults = {
        n: p.default for c in (DDPStrategy, DistributedDataParallel) for n, p in inspect.signature(c).parameters.items()
    }
    for name, value in others.items():
        if name in _WITHOUT_EFFECT:
            flag(name, value)
        elif name not in accepted and name not in defaults:
            close = difflib.get_close_matches(name, [*ours, *accepted], 1)
            hint = f"Did you mean {close[0]!r}?" if close else f"Its own are {', '.join(ours)}."
            raise TypeError(f"HybridParallelStrategy has no argument {name!r}. {hint}")
        elif name not in accepted and value is not defaults[name]:
            raise ValueError(
                f"HybridParallelStrategy averages gradients itself and does not support {name}. Remove it."
            )
    return {name: value for name, value in others.items() if name in _PASSED_ON}
