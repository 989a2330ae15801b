"""The private parts of `torch.optim`. A wrapper around an optimizer need not have them."""

from collections.abc import Callable
from typing import Any

from lightning_mp._compat.patches import Patches


def takes_step_hooks(optimizer: Any) -> bool:
    return "_optimizer_step_pre_hooks" in vars(optimizer)


def takes_state_dict_hooks(optimizer: Any) -> bool:
    return "_optimizer_state_dict_pre_hooks" in vars(optimizer)


def first_after_step(patches: Patches, optimizer: Any, hook: Callable) -> None:
    """Runs `hook` after each optimizer step, before the user's hooks."""
    if hasattr(optimizer, "_optimizer_step_post_hooks"):
        handle = optimizer.register_step_post_hook(hook)
        optimizer._optimizer_step_post_hooks.move_to_end(handle.id, last=False)
        patches.on_undo(handle.remove)


def list_group(optimizer: Any, group: dict, *lists: Any, **named: Any) -> Any:
    """Calls `_init_group`, in which torch's optimizers fill `lists` with parameters, gradients and state."""
    return type(optimizer)._init_group(optimizer, group, *lists, **named)


def replace_list_group(patches: Patches, optimizer: Any, replacement: Callable) -> None:
    patches.set(optimizer, "_init_group", replacement)
