"""Runs a module's own initialisers again, where the meta device made them skip their work or lose its result."""

import inspect
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_mp._compat.modules import EXAMPLE_INPUT, RESETS, own_buffers, own_parameters
from lightning_mp.init.building import SKIPPED_INIT
from lightning_mp.init.callers import BUILT_ON_META, IDENTITY, RAN_INIT_WEIGHTS, identity_of
from lightning_mp.init.replay import Event, Target
from lightning_mp.params.reshard import replace
from lightning_mp.tensor.sharded import local_tensor, sharding_of, wrap


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    everything = {**vars(module), **own_buffers(module), **own_parameters(module)}
    return {name: value for name, value in everything.items() if isinstance(value, Tensor) and name != EXAMPLE_INPUT}


def forget(root: nn.Module) -> None:
    for module in root.modules():
        for note in (IDENTITY, BUILT_ON_META, RAN_INIT_WEIGHTS, SKIPPED_INIT):
            vars(module).pop(note, None)


class Initialisers:
    """Finds the calls to make, and takes the edits that they stand for out of the `targets`, which are keyed by id."""

    def __init__(self, root: nn.Module, targets: Mapping[int, Target]) -> None:
        self._targets = targets
        self._calls: dict[tuple[int, int, int], list[Callable[[], None]]] = defaultdict(list)
        self._serials: dict[int, list[int]] = {}  # of the edits that the calls at a time stand for
        self.uncalled: list[Target] = []  # lost tensors that rely on a `reset_parameters` that was never called
        modules = list(dict.fromkeys(_children_first(root)))
        models = {identity_of(module): module for module in modules if _has_init_weights(module)}
        done: set[nn.Module] = set()
        for module in modules:
            self._reset(module)
            if SKIPPED_INIT in vars(module):
                serial, model = vars(module)[SKIPPED_INIT]
                if model in models:
                    self._init_weights(models[model], module, serial)
                done.add(module)
            elif _has_init_weights(module) and not vars(module).get(RAN_INIT_WEIGHTS):
                asked = RAN_INIT_WEIGHTS in vars(module)
                if unknown := [target for target in self._within(module) if asked or target.log.moved]:
                    self._init_weights_of_all(module, unknown, done)

    def events(self) -> list[Event]:
        return [
            Event(serial, calls, () if step else self._serials.get(serial, ()))
            for (serial, step, _), calls in self._calls.items()
        ]

    def _within(self, module: nn.Module) -> list[Target]:
        """Those that were made for it and its submodules. A tied tensor belongs to the layer that had it first."""
        found = []
        for each in module.modules():
            for name, tensor in own_tensors(each).items():
                target = self._targets.get(id(tensor))
                if target is not None and _is_owner(each, name, target):
                    found.append(target)
        return found

    def _add(self, function: Callable, module: nn.Module, serial: int, writable: list[Target], step: int = 0) -> None:
        """Deep copies share an event. `step` tells apart two initialisers of one module at one time."""
        # A tied tensor counts too: the one whose place it took drew random numbers here.
        own = [self._targets[id(tensor)] for tensor in own_tensors(module).values() if id(tensor) in self._targets]
        if any(target.loaded_at < serial and target.log.born <= serial for target in (*writable, *own)):
            call = partial(self._call, function, module, serial, writable)
            self._calls[serial, step, identity_of(module)].append(call)

    def _call(self, function: Callable, module: nn.Module, serial: int, writable: list[Target]) -> None:
        allowed = set(writable)

        def may_write(each: nn.Module, name: str, tensor: Tensor) -> bool:
            target = self._targets.get(id(tensor))
            if target is None:
                return False
            return target.loaded_at > serial or (target in allowed and _is_owner(each, name, target))

        with _sparing(module, may_write):
            function(module)

    def _reset(self, module: nn.Module) -> None:
        function = next(filter(None, (getattr(type(module), name, None) for name in RESETS)), None)
        if function is None:
            return
        within, identity = self._within(module), identity_of(module)
        skipped = vars(module).get(SKIPPED_INIT, (None,))[0]
        made = [
            edit
            for target in within
            for edit in target.log.edits
            if edit.initialiser == identity and edit.serial != skipped
        ]
        unseen = [target for target in within if target.log.owner is None and not target.log.edits]
        if any(edit.func is None for edit in made) or (made and unseen):
            self._reset_again(function, module, {edit.serial for edit in made}, within)
        elif not made:
            # torch's own layers have called it if they meant to, which `nn.Embedding.from_pretrained` does not.
            optional = not function.__module__.startswith("torch.nn.")
            empty = [t for t in within if (t.log.moved or optional) and _was_never_filled(t)]
            if empty:
                self._add(function, module, max(target.log.born for target in empty), empty)
            self.uncalled += [t for t in empty if not t.log.moved and not _has_initialiser(t)]

    def _reset_again(self, function: Callable, module: nn.Module, serials: set[int], within: list[Target]) -> None:
        """It ran with values that were lost. Each call, if there were several, runs again in place of its edits."""
        everything = sorted({edit.serial for target in within for edit in target.log.edits})
        for is_call, group in itertools.groupby(everything, serials.__contains__):
            if is_call:
                first, *others = group
                self._serials[first] = [first, *others]
                self._add(function, module, first, [target for target in within if target.log.born < first])
        for target in within:
            target.edits = [edit for edit in target.edits if edit.serial not in serials]

    def _init_weights(self, model: Any, module: nn.Module, serial: int) -> None:
        writable = [target for target in self._within(module) if target.log.born < serial]
        self._add(model._init_weights, module, serial, writable)
        self._serials[serial] = [serial]
        for target in writable:
            target.edits = [edit for edit in target.edits if edit.serial != serial]

    def _init_weights_of_all(self, model: Any, within: list[Target], done: set[nn.Module]) -> None:
        """Its `_init_weights` was skipped or is unknown. It comes last, and leaves what other code has filled."""
        left = {t for t in within if not any(edit.overwrites and not edit.initialiser for edit in t.log.edits)}
        layers = {edit.initialiser for target in left for edit in target.log.edits} - {None}
        resets = [edit.serial for target in within for edit in target.log.edits if edit.initialiser in layers]
        serial = max([*resets, *(target.log.born for target in left)], default=0)
        for module in _children_first(model):
            if module not in done:
                done.add(module)
                writable = [target for target in self._within(module) if target in left]
                self._add(model._init_weights, module, serial, writable, step=1)


def _has_init_weights(module: nn.Module) -> bool:
    method = getattr(type(module), "_init_weights", None)
    return callable(method) and len(inspect.signature(method).parameters) > 1


def _was_never_filled(target: Target) -> bool:
    return not any(edit.overwrites or (edit.func is None and not edit.initialiser) for edit in target.log.edits)


def _has_initialiser(target: Target) -> bool:
    return any(edit.initialiser for edit in target.log.edits)


def _children_first(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _children_first(child)
    yield module


def _is_owner(module: nn.Module, name: str, target: Target) -> bool:
    return target.log.owner in (None, (identity_of(module), name))


@contextmanager
def _sparing(module: nn.Module, may_write: Callable[[nn.Module, str, Tensor], bool]) -> Iterator[None]:
    """Lets an initialiser write into scratch copies of the tensors that are not its to fill."""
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
