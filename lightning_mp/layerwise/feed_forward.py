"""Finds feed-forward blocks, and under `layerwise` runs them on `Hidden` values so that their layers pair up.

Code that was written for DDP may read an activation on one rank, at any later time, and must get that rank's samples.
So layers pair up only where no code can get hold of the activation between them. A *block* is a module without hooks
whose `forward` is a straight line of linear layers, pointwise functions, dropout and further blocks. Adjacent blocks in
an `nn.Sequential` form one block.

A block's *description* is a string with everything that decides what it computes. The ranks compare its checksum.
"""

import math
import zlib
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from lightning_mp._compat.dispatch import DeviceContext, function_modes, in_forward_ad, in_transform
from lightning_mp._compat.modules import CALL, is_called_as_usual, is_only_wrapper, own_children
from lightning_mp._compat.patches import Patches
from lightning_mp._compat.recomputation import is_recomputed
from lightning_mp.init.tensor import Deferred
from lightning_mp.layerwise.hidden import FUNCTIONS, METHODS, Hidden
from lightning_mp.layerwise.source import Path, straight_line
from lightning_mp.params.placement import cut_in_replica
from lightning_mp.tensor.sharded import ShardedParameter

CALLS_USER_CODE = True  # See `tensor/compiled/recording.py`.
_SEQUENTIAL = nn.Sequential.forward, nn.Sequential.__iter__
_PAIRED = "a weight with a partner"  # A block runs on `Hidden` values only if its description contains this.
_UNKNOWN = object()


def find_blocks(root: nn.Module) -> dict[str, int]:
    """Maps the name of each parameter that is in a block to the number of the outermost such block."""
    found = (modules for each in root.modules() for modules, description in _segments(each) if description is not None)
    blocks: dict[int, int] = {}
    for number, modules in enumerate(found):
        for parameter in (parameter for module in modules for parameter in module.parameters()):
            blocks.setdefault(id(parameter), number)
    return {name: blocks[id(parameter)] for name, parameter in root.named_parameters() if id(parameter) in blocks}


def pair_layers(patches: Patches) -> None:
    """Patches module calls to pair layers. Each call checks its module anew, since hooks and attributes may change."""

    def pairing(call: Callable) -> Callable:
        def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():  # `compiled.py` pairs the layers in the graph.
                return call(module, *args, **kwargs)
            segments = list(_segments(module)) if len(args) == 1 and not kwargs and _is_plain(args[0]) else []
            if not any(_PAIRED in (description or "") for _, description in segments) or is_observed():
                return call(module, *args, **kwargs)
            if len(segments) == 1:
                return _call_segment(*segments[0], args[0])
            value = args[0]
            # The segments are listed again, lazily, since a child that is not a block may put hooks on later ones.
            for modules, description in _segments(module):
                may_pair = _is_plain(value) and not is_observed()
                value = _call_segment(modules, description if may_pair else None, value)
            return value

        def is_observed() -> bool:
            return _is_observed() or not is_only_wrapper(call_module, call)

        return call_module

    patches.replace(nn.Module, CALL, pairing)


def _call_segment(modules: list[nn.Module], description: str | None, value: Any) -> Any:
    """Calls the modules in turn. They get `Hidden` values if they have a description, and so are a block."""
    if description is not None:
        value = Hidden(value, zlib.crc32(description.encode()))
    for module in modules:
        value = module(value)
    return value.own_samples() if isinstance(value, Hidden) else value


def _is_plain(value: Any) -> bool:
    return type(value) is Tensor and not value.is_nested


def _is_observed() -> bool:
    """Returns whether something sees every torch call, or will recompute this pass when the hooks may differ."""
    has_modes = any(type(mode) is not DeviceContext for mode in function_modes())
    return has_modes or in_transform() or in_forward_ad() or torch.jit.is_tracing() or is_recomputed()


def _segments(module: nn.Module) -> Iterator[tuple[list[nn.Module], str | None]]:
    """Splits a call of `module` into lists of modules to call in turn, each with its description if it is a block.

    A child that is not a block is yielded before the children after it are examined.
    """
    if not own_children(module):
        return
    if not _is_sequential(module):
        yield [module], _describe(module)
        return
    block: list[nn.Module] = []
    description = ""
    for index, child in enumerate(own_children(module).values()):
        text = _describe(child)
        if text is not None:
            block.append(child)
            description += f"{index}: {text} "
            continue
        if block:
            yield block, description
        block, description = [], ""
        yield [child], None
    if block:
        yield block, description


def _is_sequential(module: nn.Module) -> bool:
    cls: Any = type(module)
    return (
        isinstance(module, nn.Sequential) and (cls.forward, cls.__iter__) == _SEQUENTIAL and is_called_as_usual(module)
    )


def _describe(module: nn.Module | None, callers: tuple[int, ...] = ()) -> str | None:
    """Returns the module's description, or None if it is not a block. `callers` has the ids of enclosing modules."""
    if module is None or id(module) in callers:  # A module may refer to its parent.
        return None
    callers = (*callers, id(module))
    if _is_sequential(module):
        return _joined("Sequential", (_describe(child, callers) for child in own_children(module).values()))
    forward: Any = getattr(type(module), "forward", None)
    code = straight_line(forward.__code__) if type(forward) is FunctionType else None
    if code is None or not is_called_as_usual(module) or not all(map(_is_method, code.methods)):
        return None
    if any(hasattr(each, name) for (name,) in code.methods for each in module.modules() if each is not module):
        return None  # What looks like a tensor's method may be an attribute of a child that a variable holds.
    values = [_follow(module, path) if path else _UNKNOWN for path in code.attributes]
    values += [_follow(forward.__globals__.get(name, _UNKNOWN), tuple(rest)) for name, *rest in code.globals]
    return _joined(code.text, (_describe_value(value, callers) for value in values))


def _is_method(path: Path) -> bool:
    return len(path) == 1 and path[0] in METHODS


def _follow(value: Any, path: Path) -> Any:
    """Looks up a chain of attributes. Returns `_UNKNOWN` if that could run the user's code, as a property does."""
    for name in path:
        if isinstance(value, ModuleType):
            value = vars(value).get(name, _UNKNOWN)
        elif isinstance(value, nn.Module) and is_called_as_usual(value) and not hasattr(type(value), name):
            value = getattr(value, name, _UNKNOWN)
        else:
            return _UNKNOWN
    return value


def _describe_value(value: Any, callers: tuple[int, ...]) -> str | None:
    """Describes a value that a `forward` reads. Returns None if a block may not use it."""
    if isinstance(value, nn.Module):
        return _describe(value, callers)
    if type(value) is ShardedParameter and cut_in_replica(value) is None:
        return "a tensor"
    if type(value) is ShardedParameter:
        return value.label if value.gathers_output else f"{value.label}, {_PAIRED}"
    if type(value) in (Tensor, nn.Parameter, Deferred):
        return "a tensor"
    if type(value) in (FunctionType, BuiltinFunctionType):
        return value.__name__ if value in FUNCTIONS or value is math.sqrt else None
    return repr(value) if value is None or type(value) in (bool, int, float, str) else None


def _joined(title: str, parts: Iterator[str | None]) -> str | None:
    """Joins descriptions. Returns None as soon as one of them is None."""
    known = []
    for part in parts:
        if part is None:
            return None
        known.append(part)
    return f"{title}({', '.join(known)})"
