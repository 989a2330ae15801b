"""Runs the chosen blocks under torch's checkpoint. Each second run starts from a snapshot, and is verified."""

import contextvars
import operator
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lightning_mp._compat.autograd import in_backward_pass
from lightning_mp._compat.dispatch import in_transform, unobserved
from lightning_mp._compat.dynamo import let_checkpoints_have_side_effects
from lightning_mp._compat.modules import around_module_calls, has_saved_buffers
from lightning_mp._compat.notices import rank_zero_warn
from lightning_mp._compat.patches import Patches
from lightning_mp._compat.recomputation import (
    StopRecomputation,
    break_graph_after_edits,
    is_recomputed,
    run_recorded_checkpoints_with,
    save_what_cannot_be_recomputed,
    watching_saved_tensors,
)
from lightning_mp.run.loop import Loop
from lightning_mp.run.recomputation.blocks import named_blocks, repeated_blocks
from lightning_mp.run.recomputation.checksums import Checker, SavedTensors, raise_cannot_repeat
from lightning_mp.run.recomputation.snapshot import Snapshot
from lightning_mp.run.recomputation.values import History, Values, local_of
from lightning_mp.tensor import nested_checkpoints  # noqa: F401  (it adds its patch)
from lightning_mp.tensor.compiled import graphs
from lightning_mp.tensor.containers import tensors_in


class _Call:
    """One call of a block. torch's checkpoint runs this object in the forward pass, and again in the backward pass."""

    def __init__(self, owner: "Recomputation", call: Callable, block: nn.Module, args: tuple, kwargs: dict) -> None:
        self._owner, self._call, self._block, self._name = owner, call, block, owner.name_of(block)
        self._arguments: tuple[tuple, dict] | None = args, kwargs
        self._first: tuple[Snapshot, SavedTensors] | None = None

    def __call__(self, on_device: Tensor) -> Any:
        if self._arguments is None:
            raise RuntimeError(
                f"This backward pass goes through a call of {self._name} from several optimizer steps ago, "
                "which activation_checkpointing cannot repeat. Detach what is kept from one step to the next."
            )
        if self._first is None:
            return self._run_first(*self._arguments, on_device.device)
        return self._run_again(*self._first, on_device.is_meta)

    def _run_first(self, args: tuple, kwargs: dict, device: torch.device) -> Any:
        passed = [each for each in args if isinstance(each, nn.Parameter)]  # a Dynamo graph's weights are arguments
        owner, weights = self._owner, [local_of(each) for each in (*self._block.parameters(), *passed)]
        device = torch.device("cpu") if device.type == "meta" else device
        self._weights, self._variables = set(map(id, weights)), contextvars.copy_context()
        with unobserved(), torch.no_grad():
            values = Values(owner.history_of(self._block), owner.updates, (*args, *kwargs.values()), weights)
            snapshot = Snapshot(self._block, args, kwargs, values, device)
        saved = SavedTensors(owner.checker, self._name, self._weights)
        self._first = snapshot, saved  # a block that takes a gradient inside runs again before it has returned
        with snapshot.recording() as (args, kwargs), watching_saved_tensors(saved.note):
            result = self._call(self._block, *args, **kwargs)
        with unobserved():
            snapshot.after_call()
        return result

    def _run_again(self, snapshot: Snapshot, first: SavedTensors, is_on_meta: bool) -> None:
        if (weight := snapshot.values.lost_weight()) is not None:
            raise_cannot_repeat(
                self._name, f"a weight of shape {tuple(weight.shape)} was modified by an inplace operation"
            )
        if is_on_meta and snapshot.values.has_lost_input():  # in `advise`, where no checksum can show if that matters
            raise_cannot_repeat(self._name, "an input was modified by an inplace operation")
        second = SavedTensors(self._owner.checker, self._name, self._weights, first)
        with (
            snapshot.rewound() as (args, kwargs),
            self._owner.loop.without_logging(),
            watching_saved_tensors(second.note),
            suppress(StopRecomputation),
        ):
            self._variables.copy().run(self._call, self._block, *args, **kwargs)
        self._owner.checker.compare(first, second)

    def release(self) -> None:
        self._arguments = self._first = None


class Recomputation:
    """Recomputes blocks of `module` until `patches` end. `chosen` is True for the repeated blocks, or name globs."""

    def __init__(self, patches: Patches, module: nn.Module, chosen: bool | Sequence[str], loop: Loop) -> None:
        self._module, self._chosen, self.loop, self.checker = module, chosen, loop, Checker()
        self.is_active = False  # True during a training step
        self._calls: weakref.WeakKeyDictionary[_Call, int] = weakref.WeakKeyDictionary()
        self.updates = 0  # how many training steps have ended with an optimizer step
        self._loop_updates = 0
        self._histories: dict[int, History] = {}
        self._copies: weakref.WeakValueDictionary = weakref.WeakValueDictionary()
        self._find_blocks()
        if not self._blocks:
            rank_zero_warn(
                "activation_checkpointing=True found no repeated blocks, so nothing is recomputed. Give it globs of "
                "the names of the modules to recompute."
            )
        around_module_calls(patches, self._wrap)
        let_checkpoints_have_side_effects(patches)
        save_what_cannot_be_recomputed(patches)
        run_recorded_checkpoints_with(patches, partial(self._checkpointed, operator.call, kwargs={}), graphs)
        patches.enter(torch.autograd.set_multithreading_enabled(False))  # both runs see the same thread-local values
        patches.on_undo(self._release_calls, float("inf"))

    def _find_blocks(self) -> None:
        module, chosen = self._module, self._chosen
        blocks = repeated_blocks(module) if isinstance(chosen, bool) else named_blocks(module, chosen)
        self._blocks, self._classes = {id(block): block for block in blocks}, tuple({type(block) for block in blocks})
        self._names = {id(each): name for name, each in module.named_modules() if id(each) in self._blocks}
        # Blocks with buffers stay out of compiled checkpoints, where the backend decides whether a buffer is updated
        # twice. Dynamo does not see an update that a kernel makes, as batch norm's kernel does.
        self._stateful = tuple(id(block) for block in blocks if any(map(has_saved_buffers, block.modules())))

    def name_of(self, block: nn.Module) -> str:
        name = self._names.get(id(block))
        return "a block in a graph of torch.compile" if name is None else f"{name} ({type(block).__name__})"

    def history_of(self, block: nn.Module) -> History:
        return self._histories.setdefault(id(block), History(self.updates, self._copies))

    def before_step(self, has_changed: bool) -> None:
        """Finds the blocks again if the module has changed, and releases the calls of earlier updates.

        A KV cache and the autograd graph refer to each other, so a call without a backward pass would never be freed.
        """
        if has_changed:
            self._find_blocks()
        self.updates += self.loop.updates != self._loop_updates
        self._loop_updates = self.loop.updates
        self._release_calls(self.updates - 1)

    def _release_calls(self, before_update: float) -> None:
        for call in [call for call, updates in self._calls.items() if updates < before_update]:
            del self._calls[call]
            call.release()

    def _wrap(self, call: Callable) -> Callable:
        def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if type(module) not in self._classes or not self.is_active or id(module) not in self._blocks:
                return call(module, *args, **kwargs)
            if not torch.is_grad_enabled():
                return call(module, *args, **kwargs)
            if torch.compiler.is_compiling() and id(module) not in self._stateful:

                def run() -> Any:
                    if torch.compiler.is_compiling():
                        result = call(module, *args, **kwargs)
                        break_graph_after_edits()
                        return result
                    return self._after_graph_break(again, call, module, args, kwargs)

                again: list[_Call] = []
                return checkpoint(run, use_reentrant=False)
            return self._checkpointed(call, module, args, kwargs)

        return call_module

    def _after_graph_break(self, made: list[_Call], call: Callable, block: nn.Module, args: tuple, kwargs: dict) -> Any:
        """Runs a block whose checkpoint Dynamo has left to eager code, because the block breaks the graph."""
        if not made:
            made.append(self._new_call(call, block, args, kwargs))
        return made[0](_on_device_of(block, args, kwargs))

    @torch.compiler.disable
    def _checkpointed(self, call: Callable, block: nn.Module, args: tuple, kwargs: dict) -> Any:
        # A `torch.func` transform allows no hooks on saved tensors. If the model has its own checkpoint around the
        # block, that already recomputes it, and calls it during the backward pass.
        if in_transform() or is_recomputed() or in_backward_pass():
            return call(block, *args, **kwargs)
        on_device = _on_device_of(block, args, kwargs)
        return checkpoint(self._new_call(call, block, args, kwargs), on_device, use_reentrant=False)

    def _new_call(self, call: Callable, block: nn.Module, args: tuple, kwargs: dict) -> _Call:
        self._calls[made := _Call(self, call, block, args, kwargs)] = self.updates
        return made


def _on_device_of(block: nn.Module, args: tuple, kwargs: dict) -> Tensor:
    """Returns an empty tensor on the block's device. It tells torch which random state and autocast to preserve."""
    first = next(block.parameters(), None)
    devices = [each.device for each in (*tensors_in((args, kwargs)), *([] if first is None else [first]))]
    return torch.empty(0, device=next((each for each in devices if each.type != "cpu"), "cpu"))
