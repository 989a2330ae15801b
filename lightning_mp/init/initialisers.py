"""Calls a module's own initialisers again, where the meta device made them skip their work or lose its result."""

import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_mp._compat.modules import EXAMPLE_INPUT, RESETS, own_buffers, own_parameters
from lightning_mp.init.building import SKIPPED_INIT
from lightning_mp.init.callers import RAN_INIT_WEIGHTS, identity_of
from lightning_mp.init.replay import Event, Target
from lightning_mp.params.reshard import replace
from lightning_mp.tensor.sharded import local_tensor, sharding_of, wrap


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Returns the module's parameters, buffers and plain tensor attributes, without those of its children."""
    everything = {**vars(module), **own_buffers(module), **own_parameters(module)}
    return {name: value for name, value in everything.items() if isinstance(value, Tensor) and name != EXAMPLE_INPUT}


class Initialisers:
    """Schedules the calls of `reset_parameters` and `_init_weights` as `events`.

    The edits that those calls replace are removed from the `targets`, which are keyed by their tensors' ids.
    """

    def __init__(self, root: nn.Module, targets: Mapping[int, Target]) -> None:
        self._targets = targets
        self.events: dict[tuple, Event] = {}  # a module and its deep copies share an event
        self.uncalled: list[Target] = []  # lost tensors that rely on a `reset_parameters` that was never called
        modules = list(dict.fromkeys(_children_first(root)))
        models: dict[int, Any] = {identity_of(module): module for module in modules if _has_init_weights(module)}
        done: set[nn.Module] = set()  # modules whose `_init_weights` call has been dealt with
        for module in modules:
            self._schedule_reset(module)
            if SKIPPED_INIT in vars(module):
                serial, model = vars(module)[SKIPPED_INIT]
                if model in models:
                    existing = [target for target in self._within(module) if target.log.born < serial]
                    self._replace_edits(models[model]._init_weights, module, [serial], existing)
                done.add(module)
            elif _has_init_weights(module) and not vars(module).get(RAN_INIT_WEIGHTS):
                checked_for_meta = RAN_INIT_WEIGHTS in vars(module)
                if unknown := [target for target in self._within(module) if checked_for_meta or target.log.moved]:
                    self._schedule_init_weights(module, unknown, done)

    def _within(self, module: nn.Module) -> list[Target]:
        """Returns the targets of a module and its submodules. A tied tensor belongs to the layer that had it first."""
        found = []
        for each in module.modules():
            for name, tensor in own_tensors(each).items():
                target = self._targets.get(id(tensor))
                if target is not None and _is_owner(each, name, target):
                    found.append(target)
        return found

    def _schedule_reset(self, module: nn.Module) -> None:
        """Schedules `reset_parameters` if it lost a result, or if it did not run and tensors have no values."""
        function = next(filter(None, (getattr(type(module), name, None) for name in RESETS)), None)
        if function is None:
            return
        within, identity = self._within(module), identity_of(module)
        skipped = vars(module).get(SKIPPED_INIT, (None,))[0]
        edits = [edit for target in within for edit in target.log.edits]
        own_edits = [edit for edit in edits if edit.initialiser == identity and edit.serial != skipped]
        has_unlogged_tensor = any(target.log.owner is None and not target.log.edits for target in within)
        if own_edits and (has_unlogged_tensor or any(edit.is_lost for edit in own_edits)):
            # It may have run several times. Each unbroken series of its edits stands for one call.
            own_serials = {edit.serial for edit in own_edits}
            for is_call, serials in itertools.groupby(sorted({e.serial for e in edits}), own_serials.__contains__):
                if is_call:
                    self._replace_edits(function, module, list(serials), within)
        elif not own_edits:
            # torch's own layers have called it if they meant to, which `nn.Embedding.from_pretrained` does not.
            is_users = not function.__module__.startswith("torch.nn.")
            empty = [target for target in within if (target.log.moved or is_users) and _was_never_filled(target)]
            if empty:
                self._schedule(function, module, max(target.log.born for target in empty), empty)
            self.uncalled += [t for t in empty if not t.log.moved and not any(e.initialiser for e in t.log.edits)]

    def _schedule_init_weights(self, model: Any, within: list[Target], done: set[nn.Module]) -> None:
        """Schedules `_init_weights` for all of a model's modules, when the time of the original call is unknown.

        It runs after the layers' `reset_parameters`, and spares the tensors that other code has filled.
        """
        left = {t for t in within if not any(edit.overwrites and not edit.initialiser for edit in t.log.edits)}
        layers = {edit.initialiser for target in left for edit in target.log.edits} - {None}
        resets = [edit.serial for target in within for edit in target.log.edits if edit.initialiser in layers]
        serial = max([*resets, *(target.log.born for target in left)], default=0)
        for module in _children_first(model):
            if module not in done:
                done.add(module)
                self._schedule(model._init_weights, module, serial, [t for t in self._within(module) if t in left])

    def _replace_edits(self, function: Callable, module: nn.Module, serials: list[int], targets: list[Target]) -> None:
        """Schedules `function(module)` in place of those edits of the `targets` that have the `serials`."""
        first, last = serials[0], serials[-1]
        self._schedule(function, module, first, [target for target in targets if target.log.born < first], serials)
        for target in targets:
            target.edits = [edit for edit in target.edits if not first <= edit.serial <= last]

    def _schedule(
        self, function: Callable, module: nn.Module, serial: int, writable: list[Target], replaced: Sequence[int] = ()
    ) -> None:
        """Schedules `function(module)` at the time `serial`, unless files later overwrite all that it would fill."""
        # A tied tensor counts too, since an ordinary build drew random numbers here for the tensor that it replaced.
        own = [self._targets[id(tensor)] for tensor in own_tensors(module).values() if id(tensor) in self._targets]
        if any(target.loaded_at < serial and target.log.born <= serial for target in (*writable, *own)):
            is_init_weights = inspect.ismethod(function)  # a module's two initialisers may have the same serial
            event = self.events.setdefault((serial, identity_of(module), is_init_weights), Event(serial, [], replaced))
            event.calls.append(partial(self._call, function, module, serial, set(writable)))

    def _call(self, function: Callable, module: nn.Module, serial: int, writable: set[Target]) -> None:
        def may_write(each: nn.Module, name: str, tensor: Tensor) -> bool:
            target = self._targets.get(id(tensor))
            if target is None:
                return False
            return target.loaded_at > serial or (target in writable and _is_owner(each, name, target))

        with _scratch_copies(module, may_write):
            function(module)


def _has_init_weights(module: nn.Module) -> bool:
    method = getattr(type(module), "_init_weights", None)
    return callable(method) and len(inspect.signature(method).parameters) > 1


def _was_never_filled(target: Target) -> bool:
    return not any(edit.overwrites or (edit.is_lost and not edit.initialiser) for edit in target.log.edits)


def _children_first(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _children_first(child)
    yield module


def _is_owner(module: nn.Module, name: str, target: Target) -> bool:
    return target.log.owner in (None, (identity_of(module), name))


@contextmanager
def _scratch_copies(module: nn.Module, may_write: Callable[[nn.Module, str, Tensor], bool]) -> Iterator[None]:
    """Swaps in scratch copies for the tensors that an initialiser must not change."""
    spared: list[tuple[Any, str, Tensor]] = [
        (table, name, tensor)
        for each in module.modules()
        for table in (own_parameters(each), own_buffers(each))
        for name, tensor in table.items()
        if tensor is not None and not may_write(each, name, tensor)
    ]
    for table, name, tensor in spared:
        sharding, table[name] = sharding_of(tensor), local_tensor(tensor).detach().clone()
        if isinstance(tensor, nn.Parameter):
            local, table[name] = table[name], nn.Parameter(torch.empty(0), tensor.requires_grad)
            replace(table[name], wrap(local, sharding) if sharding else local)
    try:
        yield
    finally:
        for table, name, tensor in spared:
            table[name] = tensor
