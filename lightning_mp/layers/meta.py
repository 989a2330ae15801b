"""Gives a module that was built on the meta device its values, as slices, by repeating its layers' initialisation."""

import inspect
import itertools
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_mp.comm.group import Group
from lightning_mp.layers import journal
from lightning_mp.layers.journal import Edit
from lightning_mp.layers.recut import replace
from lightning_mp.tensor import guards
from lightning_mp.tensor.collectives import Sharding
from lightning_mp.tensor.sharded import become, local_tensor, sharding_of, wrap

built_on_meta: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    everything = {**vars(module), **module._buffers, **module._parameters}
    return {
        name: value
        for name, value in everything.items()
        if isinstance(value, Tensor) and name != "_example_input_array"
    }


def _named_tensors(root: nn.Module) -> dict[str, Tensor]:
    return {f"{path}.{name}".lstrip("."): t for path, m in root.named_modules() for name, t in _own_tensors(m).items()}


def has_meta(module: nn.Module) -> bool:
    return any(tensor.is_meta for tensor in itertools.chain(module.parameters(), module.buffers()))


def _blank(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Filled with a mark: NaN, or an integer that nobody chooses."""
    blank = torch.empty(shape, dtype=dtype, device="cpu")
    blank.view(-1).view(torch.uint8).fill_(0xFF if dtype.is_floating_point or dtype.is_complex else 0x7B)
    return blank


def _is_blank(tensor: Tensor) -> bool:
    local = local_tensor(tensor).detach()
    if local.is_meta or not local.numel():
        return local.is_meta
    if local.is_floating_point() or local.is_complex():
        return bool(local.sum().isnan() and local.isnan().any())
    return bool((local.reshape(-1).view(torch.uint8) == 0x7B).all())


@torch.no_grad()
def materialise(
    root: nn.Module,
    shardings: Mapping[str, Sharding],
    sources: Sequence[tuple[Tensor, Tensor]],
    loaded_later: Collection[str],
    world: Group,
) -> None:
    """`sources` pairs tensors with their values. Those named in `loaded_later` are left for the caller to fill."""
    guards.install()
    built_on_meta.add(root)
    named = root.state_dict(keep_vars=True)
    given = {id(target) for target, _ in sources} | {id(named[name]) for name in loaded_later if name in named}
    empty = {id(t): t for t in _named_tensors(root).values() if t.is_meta}
    edits = {key: journal.take_edits(tensor) for key, tensor in empty.items()}
    # What a buffer began with is lost, so its edits are of no use.
    needed = {key: each * isinstance(empty[key], nn.Parameter) for key, each in edits.items() if key not in given}
    cuts = {id(parameter): shardings.get(name) for name, parameter in root.named_parameters()}
    for key, tensor in empty.items():
        sharding = cuts.get(key)
        blank = _blank(sharding.shape_of(tensor.shape, sharding.group.rank) if sharding else tensor.shape, tensor.dtype)
        if isinstance(tensor, nn.Parameter):
            replace(tensor, wrap(blank, sharding) if sharding else blank)
        else:
            become(tensor, blank)
    _initialise(root, needed, empty.keys(), world)
    for target, source in sources:
        target.copy_(source)

    blanks = [name for name, t in _named_tensors(root).items() if (id(t) in needed or t.is_meta) and _is_blank(t)]
    if blanks := sorted(
        {name for each in world.gather_objects(blanks, "checking the initialisation") for name in each}
    ):
        raise ValueError(
            f"Nothing can initialise {', '.join(blanks[:5])}: its values were lost on the meta device. "
            "Give its module a `reset_parameters()` that fills it, build it with device='cpu', or load it from a "
            "checkpoint."
        )


def _initialise(root: nn.Module, needed: Mapping[int, list[Edit]], empty: Collection[int], world: Group) -> None:
    """Repeat each `reset_parameters` and each edit, in the order of the construction."""
    notes = {module: journal.take_notes(module) for module in root.modules()}
    births = {module: birth for module, (birth, *_) in notes.items() if birth}
    needy = {m for m in notes if any(id(t) in needed for t in _own_tensors(m).values())}
    tensors = {id(t): t for m in needy for t in _own_tensors(m).values()}
    visited: set[nn.Module] = set()

    def reset(module: nn.Module) -> None:
        function = next(filter(None, (getattr(type(module), name, None) for name in journal.RESETS)), None)
        if function is not None and not needy.isdisjoint(module.modules()):
            with _sparing(module, empty, notes[module].borrowed):
                function(module)

    def init_weights(model: Any) -> None:
        """Some models skip their `_init_weights(submodule)` on the meta device."""
        for child in _children_first(model):
            if child not in visited and not needy.isdisjoint(child.modules()):
                with _sparing(child, empty, notes[child].borrowed):
                    model._init_weights(child)
            visited.add(child)

    events: list[tuple[int, object, Callable[[], None]]] = []  # when, what its copies have in common, and what
    for module in dict.fromkeys(_children_first(root)):
        serial = max((births[each].serial for each in module.modules() if each in births), default=0)
        twin = (births[module].serial, type(module)) if module in births else module
        events.append((serial, twin, partial(reset, module)))
        method: Any = getattr(type(module), "_init_weights", None)
        if callable(method) and len(inspect.signature(method).parameters) > 1 and not notes[module].ran_init_weights:
            last = max([serial, *(e.serial for p in module.parameters() for e in needed.get(id(p), [])[:1])])
            events.append((last, object(), partial(init_weights, module)))
    events[:0] = [(e.serial, e.serial, partial(_repeat, e, tensors[key])) for key, each in needed.items() for e in each]

    now = torch.get_rng_state()
    first = min(births.values()).random_state if births else now.numpy().tobytes()
    start = torch.frombuffer(bytearray(world.broadcast_object(first, 0, "initialising")), dtype=torch.uint8)
    torch.set_rng_state(start)
    states: dict[object, Tensor] = {}
    for _, common, event in sorted(events, key=lambda event: event[0]):
        with torch.random.fork_rng(devices=[]) if common in states else nullcontext():
            torch.set_rng_state(states.setdefault(common, torch.get_rng_state()))
            event()
    if not torch.equal(start, now):  # numbers were drawn since the construction, so the stream has moved on
        torch.set_rng_state(now)


def _repeat(edit: Edit, tensor: Tensor) -> None:
    if edit.name is None:  # a later initialiser may still fill it
        local_tensor(tensor).copy_(_blank((1,), tensor.dtype)[0])
    else:
        target = tensor if edit.geometry[:2] == (tensor.shape, tensor.stride()) else tensor.as_strided(*edit.geometry)
        getattr(nn.init if edit.of_init else Tensor, edit.name)(target, *edit.args, **edit.kwargs)


def _children_first(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _children_first(child)
    yield module


@contextmanager
def _sparing(module: nn.Module, empty: Collection[int], borrowed: Collection[str]) -> Iterator[None]:
    """Lets an initialiser write into scratch copies of parameters that have values already, or another owner."""
    spared: list[tuple[Any, str, Any]] = [
        (each, name, parameter)
        for each in module.modules()
        for name, parameter in each._parameters.items()
        if parameter is not None and (id(parameter) not in empty or (each is module and name in borrowed))
    ]
    for each, name, parameter in spared:
        sharding, scratch = sharding_of(parameter), nn.Parameter(torch.empty(0), parameter.requires_grad)
        local = local_tensor(parameter).detach().clone()
        replace(scratch, wrap(local, sharding) if sharding else local)
        each._parameters[name] = scratch
    try:
        yield
    finally:
        for each, name, parameter in spared:
            each._parameters[name] = parameter
