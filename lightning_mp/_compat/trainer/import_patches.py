"""The patches that must be there before any strategy is. They stay, and change nothing for other strategies."""

import functools
from collections.abc import Callable
from typing import Any

from lightning_mp._compat.notices import rank_zero_warn
from lightning_mp._compat.trainer.namespaces import Namespace


def prefer_cpu_to_mps(names: Namespace, strategy_name: str) -> None:
    """Makes `accelerator="auto"` pick the CPU and not Apple's GPU, where Lightning rejects several processes."""
    original = names.AcceleratorConnector.__init__

    @functools.wraps(original)
    def choose(self: Any, *args: Any, **kwargs: Any) -> None:
        strategy = kwargs.get("strategy")
        is_ours = strategy_name in (strategy, getattr(strategy, "strategy_name", None))
        if is_ours and kwargs.get("accelerator") == "auto" and names.MPSAccelerator.is_available():
            rank_zero_warn(
                "Several processes cannot share Apple's GPU, so lightning_mp runs on the CPU. Pass "
                "`accelerator='cpu'` to say so yourself."
            )
            kwargs["accelerator"] = "cpu"
        original(self, *args, **kwargs)

    names.AcceleratorConnector.__init__ = choose


def around_loading(names: Namespace, wrapper: Callable) -> None:
    """Makes `load_from_checkpoint` read through `wrapper(Lightning's reader, path, ...)`."""
    names.saving.pl_load = functools.partial(wrapper, names.saving.pl_load)


def hide_from_isinstance(base: Any, is_hidden: Callable[[type], bool]) -> None:
    """Makes `isinstance` and `issubclass` deny that the hidden subclasses derive from the abstract class `base`."""

    def subclass_hook(cls: type, subclass: type) -> Any:
        return False if cls is base and is_hidden(subclass) else NotImplemented

    base.__subclasshook__ = classmethod(subclass_hook)
