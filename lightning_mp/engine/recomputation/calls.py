"""Runs the chosen blocks under torch's checkpoint, such that running them again changes nothing."""

import contextvars
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lightning_mp._compat.dispatch import in_transform, unobserved
from lightning_mp._compat.dynamo import let_checkpoints_have_side_effects
from lightning_mp._compat.modules import around_module_calls, has_saved_buffers
from lightning_mp._compat.notices import rank_zero_warn
from lightning_mp._compat.patches import Patches
from lightning_mp._compat.tensors import version_or_zero
from lightning_mp.engine.loop import Loop
from lightning_mp.engine.recomputation.blocks import named_blocks, repeated_blocks
from lightning_mp.engine.recomputation.snapshot import Snapshot
from lightning_mp.tensor.containers import map_tensors, tensors_in

_PLAIN = (Tensor, nn.Parameter)


def _version(tensor: Any) -> int:
    return version_or_zero(getattr(tensor, "local", tensor))


class _Call:
    """One call of a block. torch's checkpoint makes it, and then makes it again."""

    def __init__(
        self, call: Callable, block: nn.Module, args: tuple, kwargs: dict, edits: dict[int, bool], loop: Loop
    ) -> None:
        """`edits` says of each weight that has been through a call, by its id, whether that edits it."""
        self._call, self._block, self._edits, self._loop = call, block, edits, loop
        self._arguments: tuple[tuple, dict] | None = args, kwargs
        self._snapshot: Snapshot | None = None

    def __call__(self, _: Tensor) -> Any:
        if self._arguments is None:
            raise RuntimeError(
                f"This backward pass goes through a call of {type(self._block).__name__} from several updates ago, "
                "which activation_checkpointing cannot repeat. Detach what is kept from one step to the next."
            )
        if self._snapshot is None:
            return self._first(*self._arguments)
        for tensor, version in self._versions:
            if _version(tensor) != version:
                raise RuntimeError(
                    f"An input or a weight of {type(self._block).__name__}, of shape {tuple(tensor.shape)}, was "
                    "modified by an inplace operation since its forward pass began, so activation_checkpointing cannot "
                    "repeat that. Make the edit out of place, or leave the block out by giving globs of the others."
                )
        inputs = {id(each): self._as_it_was(each) for each in tensors_in(self._arguments)}
        args, kwargs = map_tensors(lambda each: inputs[id(each)], self._arguments)
        with self._snapshot.rewound(), self._loop.without_logging():
            return self._variables.copy().run(self._call, self._block, *args, **kwargs)

    def _first(self, args: tuple, kwargs: dict) -> Any:
        inputs = tensors_in((args, kwargs))
        weights = {id(each): getattr(each, "local", each) for each in self._block.parameters()}
        watched = {key: each for key, each in weights.items() if self._edits.get(key, True) and type(each) in _PLAIN}
        before = [(tensor, _version(tensor)) for tensor in (*inputs, *weights.values())]
        with unobserved(), torch.no_grad():
            snapshot, self._variables = (
                Snapshot(self._block, (args, kwargs), [*watched.values()]),
                contextvars.copy_context(),
            )
            copies = [(tensor, _version(tensor), tensor.clone(), tensor.requires_grad) for tensor in inputs]
        result = self._call(self._block, *args, **kwargs)
        with unobserved():
            snapshot.after_call()
        counted = {id(tensor) for tensor, version in before if _version(tensor) != version}
        for key, weight in watched.items():
            self._edits[key] = self._edits.get(key, False) or id(weight) in counted or snapshot.has_edited(weight)
        # A weight that is edited for the first time, and so was not watched, fails the check of its version.
        restored = {*map(id, inputs), *map(id, watched.values())}
        self._versions = [(t, version) for t, version in before if id(t) not in counted & restored]
        self._snapshot = snapshot
        self._edited = {id(each): (copy, needs) for each, version, copy, needs in copies if _version(each) != version}
        return result

    def _as_it_was(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._edited:  # a view, so that hooks which the block puts on it are not doubled
            is_activation = tensor.requires_grad and tensor.layout == torch.strided and not tensor.is_nested
            return tensor[...] if is_activation and not isinstance(tensor, nn.Parameter) else tensor
        copy, requires_grad = self._edited[id(tensor)]
        return copy.detach().requires_grad_(requires_grad).clone()

    def let_go(self) -> None:
        self._arguments, self._snapshot, self._edited = None, None, {}


class Recomputation:
    """`chosen` is True for the repeated blocks, or globs of their names. It is in force until `patches` end."""

    def __init__(self, patches: Patches, module: nn.Module, chosen: bool | Sequence[str], loop: Loop) -> None:
        self._module, self._chosen, self._loop = module, chosen, loop
        self.is_active = False  # in a training step
        self._calls: weakref.WeakKeyDictionary[_Call, int] = weakref.WeakKeyDictionary()
        self._updates = self._era = 0
        self._edits: dict[int, bool] = {}
        self._find_blocks()
        if not self._blocks:
            rank_zero_warn(
                "activation_checkpointing=True found no repeated blocks, so nothing is recomputed. Give it globs of "
                "the names of the modules to recompute."
            )
        around_module_calls(patches, self._wrap)
        let_checkpoints_have_side_effects(patches)
        patches.on_undo(self._let_go, float("inf"))

    def _find_blocks(self) -> None:
        module, chosen = self._module, self._chosen
        blocks = repeated_blocks(module) if isinstance(chosen, bool) else named_blocks(module, chosen)
        self._blocks, self._classes = {id(block): block for block in blocks}, tuple({type(block) for block in blocks})
        # A compiler's own checkpoint would leave it to the backend whether a buffer is updated twice.
        self._stateful = tuple(id(block) for block in blocks if any(map(has_saved_buffers, block.modules())))

    def before_step(self, has_changed: bool) -> None:
        """It lets go of old calls: a KV cache and the graph hold each other, which only a backward pass would end."""
        if has_changed:
            self._find_blocks()
        self._era += self._loop.updates != self._updates
        self._updates = self._loop.updates
        self._let_go(self._era - 1)

    def _let_go(self, before_era: float) -> None:
        for call in [call for call, era in self._calls.items() if era < before_era]:
            del self._calls[call]
            call.let_go()

    def _wrap(self, call: Callable) -> Callable:
        def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if type(module) not in self._classes or not self.is_active or id(module) not in self._blocks:
                return call(module, *args, **kwargs)
            if not torch.is_grad_enabled():
                return call(module, *args, **kwargs)
            if torch.compiler.is_compiling() and id(module) not in self._stateful:

                def run() -> Any:
                    if torch.compiler.is_compiling():
                        return call(module, *args, **kwargs)
                    return self._after_graph_break(again, call, module, args, kwargs)

                again: list[_Call] = []
                return checkpoint(run, use_reentrant=False)
            return self._checkpointed(call, module, args, kwargs)

        return call_module

    def _after_graph_break(self, made: list[_Call], call: Callable, block: nn.Module, args: tuple, kwargs: dict) -> Any:
        """Dynamo then leaves all of the checkpoint to eager code."""
        if not made:
            made.append(self._new_call(call, block, args, kwargs))
        return made[0](_on_device_of(block, args, kwargs))

    @torch.compiler.disable
    def _checkpointed(self, call: Callable, block: nn.Module, args: tuple, kwargs: dict) -> Any:
        if in_transform():  # it allows no hooks on saved tensors
            return call(block, *args, **kwargs)
        on_device = _on_device_of(block, args, kwargs)
        return checkpoint(self._new_call(call, block, args, kwargs), on_device, use_reentrant=False)

    def _new_call(self, call: Callable, block: nn.Module, args: tuple, kwargs: dict) -> _Call:
        self._calls[made := _Call(call, block, args, kwargs, self._edits, self._loop)] = self._era
        return made


def _on_device_of(block: nn.Module, args: tuple, kwargs: dict) -> Tensor:
    """The checkpoint learns from its arguments whose random state and autocast to restore."""
    first = next(block.parameters(), None)
    devices = [each.device for each in (*tensors_in((args, kwargs)), *([] if first is None else [first]))]
    return torch.empty(0, device=next((each for each in devices if each.type != "cpu"), "cpu"))
