"""The one interceptor of a Trainer's hooks. Listeners put context managers around them, the latest one outermost.

It works at two levels. `around_each_hook` sees each callback's, module's or strategy's own method. `around_hook_calls`
sees the loop that calls a hook of all callbacks, which every rank runs even if the ranks have different callbacks.
"""

from collections.abc import Callable, Container
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

from lightning.pytorch import Trainer

from lightning_mp._compat.patches import Patches
from lightning_mp._compat.trainer.namespaces import namespace_of

EachListener = Callable[[str, AbstractContextManager], AbstractContextManager]
CallListener = Callable[..., AbstractContextManager]

# The patches and the listeners of each level and Trainer. An entry lasts for as long as it has a listener.
_levels: dict[tuple[Callable, Trainer], tuple[Patches, list]] = {}


def around_each_hook(patches: Patches, trainer: Trainer, listener: EachListener) -> None:
    """Runs each hook and step inside `listener(action, inner)`, which must enter the context manager `inner`.

    The action is the name that Lightning gives its profiler, such as "[Callback]Timer.on_fit_start".
    """
    _listen(patches, trainer, _patch_profiler, listener)


def around_hook_calls(patches: Patches, trainer: Trainer, names: Container[str], listener: CallListener) -> None:
    """Runs the hooks with these names inside `listener(owner, name, *args)`.

    The owner is "module", "datamodule", or "callbacks" for all callbacks at once.
    """
    _listen(patches, trainer, _patch_hook_calls, (names, listener))


def _listen(patches: Patches, trainer: Trainer, install: Callable, listener: Any) -> None:
    """Adds a listener until `patches` end. Listeners may end in any order, as they do after an exception."""
    key = install, trainer
    shared, listeners = _levels.setdefault(key, (Patches(), []))

    def remove() -> None:
        listeners.remove(listener)
        if not listeners:
            del _levels[key]
            shared.undo()

    listeners.append(listener)
    patches.on_undo(remove)
    if len(listeners) == 1:
        install(shared, trainer, listeners)


def _patch_profiler(patches: Patches, trainer: Any, listeners: list[EachListener]) -> None:
    def profile(lightnings: Callable, action: str) -> AbstractContextManager:
        context = lightnings(action)
        if action.startswith("["):
            for listener in listeners:
                context = listener(action, context)
        return context

    patches.wrap(trainer.profiler, "profile", lambda lightnings: partial(profile, lightnings))


def _patch_hook_calls(patches: Patches, trainer: Trainer, listeners: list[tuple[Container[str], CallListener]]) -> None:
    def intercept(owner: str, call: Callable) -> Callable:
        def call_hook(caller: Trainer, name: str, /, *args: Any, **kwargs: Any) -> Any:
            interested = [listener for names, listener in listeners if name in names]
            if not interested or caller is not trainer:
                return call(caller, name, *args, **kwargs)
            with ExitStack() as stack:
                for listener in reversed(interested):
                    stack.enter_context(listener(owner, name, *args))
                return call(caller, name, *args, **kwargs)

        return call_hook

    def intercept_loading(call: Callable) -> Callable:
        """Lightning has a separate function for this hook of the callbacks, which is not given the hook's name."""
        named = intercept("callbacks", lambda caller, _, checkpoint: call(caller, checkpoint))
        return lambda caller, checkpoint: named(caller, "on_load_checkpoint", checkpoint)

    calls = namespace_of(trainer).calls
    patches.wrap(calls, "_call_callbacks_on_load_checkpoint", intercept_loading)
    patches.wrap(calls, "_call_callback_hooks", partial(intercept, "callbacks"))
    patches.wrap(calls, "_call_lightning_module_hook", partial(intercept, "module"))
    patches.wrap(calls, "_call_lightning_datamodule_hook", partial(intercept, "datamodule"))
