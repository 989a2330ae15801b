"""Gives a module that was built on the meta device its values, as slices, by repeating its layers' initialisation."""

import itertools
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from lightning_mp.comm.group import Group
from lightning_mp.layers.recut import replace
from lightning_mp.tensor import guards
from lightning_mp.tensor.collectives import Sharding
from lightning_mp.tensor.sharded import become, local_tensor, sharding_of, wrap

built_on_meta: weakref.WeakSet[nn.Module] = weakref.WeakSet()

_BIRTH, _BORROWED = "_lightning_mp_birth", "_lightning_mp_borrowed"
_serials, _first_owners = itertools.count(), WeakIdKeyDictionary()


class _Birth(NamedTuple):
    """A deep copy of a layer has the same one, and so gets the same weights, as it would have."""

    serial: int
    random_state: bytes


def _note_birth(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
    """The order of construction, and which side of a tie was there first, cannot be seen afterwards."""
    if type(parameter) is nn.Parameter and parameter.is_meta:
        if _BIRTH not in vars(module):
            vars(module)[_BIRTH] = tuple(_Birth(next(_serials), torch.get_rng_state().numpy().tobytes()))
        if _first_owners.setdefault(parameter, id(module)) != id(module):
            vars(module)[_BORROWED] = (*vars(module).get(_BORROWED, ()), name)


nn.modules.module.register_module_parameter_registration_hook(_note_birth)


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    everything = {**vars(module), **module._buffers, **module._parameters}
    return {
        name: value
        for name, value in everything.items()
        if isinstance(value, Tensor) and name != "_example_input_array"
    }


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
    empty = {id(t): (t, t._version) for m in root.modules() for t in _own_tensors(m).values() if t.is_meta}
    cuts = {id(parameter): shardings.get(name) for name, parameter in root.named_parameters()}
    for key, (tensor, _) in empty.items():
        sharding = cuts.get(key)
        blank = _blank(sharding.shape_of(tensor.shape, sharding.group.rank) if sharding else tensor.shape, tensor.dtype)
        if isinstance(tensor, nn.Parameter):
            replace(tensor, wrap(blank, sharding) if sharding else blank)
        else:
            become(tensor, blank)
    needed = empty.keys() - given
    _initialise(root, needed, empty.keys(), world)
    for target, source in sources:
        target.copy_(source)

    tensors = {
        f"{path}.{name}".lstrip("."): t for path, m in root.named_modules() for name, t in _own_tensors(m).items()
    }
    blanks = [name for name, t in tensors.items() if (id(t) in needed or t.is_meta) and _is_blank(t)]
    if blanks := sorted(
        {name for each in world.gather_objects(blanks, "checking the initialisation") for name in each}
    ):
        raise ValueError(
            f"Nothing initialises {', '.join(blanks[:5])}, which was built on the meta device. Give its module a "
            "`reset_parameters()` that fills it, build it with device='cpu', or load it from a checkpoint."
        )
    for name, tensor in tensors.items():
        if id(tensor) in needed and empty[id(tensor)][1] > max(tensor._version, 1) and isinstance(tensor, nn.Parameter):
            raise ValueError(
                f"{name} was edited on the meta device, and that edit is lost. Move it into a `reset_parameters()` of "
                "the module that makes it, and call that from `__init__`."
            )


def _initialise(root: nn.Module, needed: Collection[int], empty: Collection[int], world: Group) -> None:
    """Repeat `reset_parameters`, and `_init_weights` over a model's submodules, in the order of their construction."""
    births = {m: _Birth(*vars(m).pop(_BIRTH)) for m in root.modules() if _BIRTH in vars(m)}
    borrowed = {m: vars(m).pop(_BORROWED, ()) for m in root.modules()}
    serial = {
        m: max((births[each].serial for each in m.modules() if each in births), default=0) for m in root.modules()
    }
    order = sorted(dict.fromkeys(_children_first(root)), key=serial.__getitem__)
    needy = {m for m in order if any(id(t) in needed for t in _own_tensors(m).values())}
    now = torch.get_rng_state()
    first = min(births.values()).random_state if births else now.numpy().tobytes()
    start = torch.frombuffer(bytearray(world.broadcast_object(first, 0, "initialising")), dtype=torch.uint8)
    torch.set_rng_state(start)
    states: dict[tuple, Tensor] = {}
    visited: set[nn.Module] = set()
    for module in order:
        reset = getattr(type(module), "reset_parameters", None) or getattr(type(module), "_reset_parameters", None)
        if reset is not None and not needy.isdisjoint(module.modules()):
            twin = (births[module].serial, type(module)) if module in births else (module,)
            with torch.random.fork_rng(devices=[]) if twin in states else nullcontext():
                torch.set_rng_state(states.setdefault(twin, torch.get_rng_state()))
                with _sparing(module, empty, borrowed[module]):
                    reset(module)
        for child in _children_first(module) if hasattr(type(module), "_init_weights") else ():
            if child not in visited and not needy.isdisjoint(child.modules()):
                with _sparing(child, empty, ()):
                    module._init_weights(child)  # type: ignore[operator]
            visited.add(child)
    if not torch.equal(start, now):  # numbers were drawn since the construction, so the stream has moved on
        torch.set_rng_state(now)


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
