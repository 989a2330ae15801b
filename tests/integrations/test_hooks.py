"""The interceptor of a Trainer's hooks."""

import gc
import importlib
import weakref
from contextlib import contextmanager

import pytest
from lab import QUIET, Lab

from lightning_mp._compat.patches import Patches
from lightning_mp._compat.trainer import hooks
from lightning_mp._compat.trainer.namespaces import LIGHTNING, PYTORCH_LIGHTNING, namespace


@pytest.mark.parametrize("name", [LIGHTNING, PYTORCH_LIGHTNING])
def test_listeners_share_one_patch_and_end_in_any_order(name):
    lightning, calls, seen = importlib.import_module(name), namespace(name).calls, []
    trainer = lightning.Trainer(accelerator="cpu", **QUIET)
    trainer.strategy.connect(lightning.LightningModule())

    def listen(label):
        @contextmanager
        def around_each(action, inner):
            seen.append((label, action))
            with inner:
                yield

        @contextmanager
        def around_call(owner, hook):
            seen.append((label, owner))
            yield

        patches = Patches()
        hooks.around_each_hook(patches, trainer, around_each)
        hooks.around_hook_calls(patches, trainer, ["on_fit_start"], around_call)
        return patches

    def call_hook():
        seen.clear()
        calls._call_lightning_module_hook(trainer, "on_fit_start")
        return seen

    def patched():
        return calls._call_lightning_module_hook, vars(trainer.profiler).get("profile")

    action, before = "[LightningModule]LightningModule.on_fit_start", patched()
    first, with_one, second = listen(1), patched(), listen(2)
    assert patched() == with_one
    assert call_hook() == [(2, "module"), (1, "module"), (2, action), (1, action)]
    first.undo()
    assert call_hook() == [(2, "module"), (2, action)]
    second.undo()
    assert patched() == before


def test_a_world_size_that_the_script_keeps_does_not_keep_the_strategy():
    def scenario(lab):
        size, strategy = lab.trainer().world_size, weakref.ref(lab.last.strategy)
        del lab.last
        gc.collect()
        return size.real, strategy() is None

    assert Lab(2).run(scenario) == [(1, True)] * 2
