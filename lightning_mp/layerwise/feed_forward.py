"""Finds feed-forward blocks, and under `layerwise` runs them on `Hidden` values so that their layers pair up.

Code may read what lies between two layers on one rank, at any later time, and must get that rank's samples. So layers
pair up only where no code can get hold of it. A block is a module without hooks whose `forward` is a straight line of
linear layers, pointwise functions, dropout and further blocks. Adjacent blocks in an `nn.Sequential` make one.
"""

import math
import zlib
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from lightning_mp._compat.bytecode import Path, straight_line
from lightning_mp._compat.dispatch import DeviceContext, function_modes, in_forward_ad, in_transform
from lightning_mp._compat.modules import CALL, is_called_as_usual, is_only_wrapper, own_children
from lightning_mp._compat.patches import Patches
from lightning_mp._compat.recomputation import is_recomputed
from lightning_mp.init.tensor import Deferred
from lightning_mp.layerwise.hidden import FUNCTIONS, METHODS, Hidden
from lightning_mp.params.fsdp.shards import cut_in_replica
from lightning_mp.tensor.sharded import ShardedParameter

_SEQUENTIAL = nn.Sequential.forward, nn.Sequential.__iter__
_PAIRED = "a weight with a partner"
_UNKNOWN = object()


def find_blocks(root: nn.Module) -> dict[str, int]:
    """For the name of each parameter in a block, the number of the outermost one."""
    runs = (run for module in root.modules() for run, text in _runs(module) if text is not None)
    blocks: dict[int, int] = {}
    for number, run in enumerate(runs):
        for parameter in (parameter for module in run for parameter in module.parameters()):
            blocks.setdefault(id(parameter), number)
    return {name: blocks[id(parameter)] for name, parameter in root.named_parameters() if id(parameter) in blocks}


def pair_layers(patches: Patches) -> None:
    """Until `patches` end. Modules are looked at in each call, since hooks and attributes may change at any time."""

    def pairing(call: Callable) -> Callable:
        def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():  # the layers pair up in the graph
                return call(module, *args, **kwargs)
            runs = list(_runs(module)) if len(args) == 1 and not kwargs and _is_plain(args[0]) else []
            if not any(text is not None and _PAIRED in text for _, text in runs) or is_watched():
                return call(module, *args, **kwargs)
            if len(runs) == 1:
                return _call_block(*runs[0], args[0])
            value = args[0]
            for run, text in _runs(module):  # anew, since a child that is no block may change those after it
                may_pair = _is_plain(value) and not is_watched()
                value = _call_block(run, text if may_pair else None, value)
            return value

        def is_watched() -> bool:
            return _is_watched() or not is_only_wrapper(call_module, call)

        return call_module

    patches.replace(nn.Module, CALL, pairing)


def _call_block(run: list[nn.Module], text: str | None, value: Any) -> Any:
    """Without a description, the modules are called as ever."""
    if text is not None:
        value = Hidden(value, zlib.crc32(text.encode()))
    for module in run:
        value = module(value)
    return value.own_samples() if isinstance(value, Hidden) else value


def _is_plain(value: Any) -> bool:
    return type(value) is Tensor and not value.is_nested


def _is_watched() -> bool:
    """Whether something sees every call, or will compare this pass with a later one, in which the hooks may differ."""
    has_modes = any(type(mode) is not DeviceContext for mode in function_modes())
    return has_modes or in_transform() or in_forward_ad() or torch.jit.is_tracing() or is_recomputed()


def _runs(module: nn.Module) -> Iterator[tuple[list[nn.Module], str | None]]:
    """Lists of modules that together are a call of `module`, each with its description if it is a block.

    What follows a module that is no block is looked at only after that module has been handed out.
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
    """All that decides what a block does, for the ranks to compare. None if the module is no block."""
    if module is None or id(module) in callers:  # a module may refer to its owner
        return None
    callers = (*callers, id(module))
    if _is_sequential(module):
        return _joined("Sequential", (_describe(child, callers) for child in own_children(module).values()))
    forward: Any = getattr(type(module), "forward", None)
    code = straight_line(forward.__code__) if type(forward) is FunctionType else None
    if code is None or not is_called_as_usual(module) or not all(map(_is_method, code.of_values)):
        return None
    if any(hasattr(each, name) for (name,) in code.of_values for each in module.modules() if each is not module):
        return None  # a variable may hold that module, and not a tensor
    values = [_follow(module, path) if path else _UNKNOWN for path in code.of_self]
    values += [_follow(forward.__globals__.get(name, _UNKNOWN), tuple(rest)) for name, *rest in code.of_globals]
    return _joined(code.text, (_describe_value(value, callers) for value in values))


def _is_method(path: Path) -> bool:
    return len(path) == 1 and path[0] in METHODS


def _follow(value: Any, path: Path) -> Any:
    """The attribute of an attribute and so on, where finding it runs nobody's code, as a property would."""
    for name in path:
        if isinstance(value, ModuleType):
            value = vars(value).get(name, _UNKNOWN)
        elif isinstance(value, nn.Module) and is_called_as_usual(value) and not hasattr(type(value), name):
            value = getattr(value, name, _UNKNOWN)
        else:
            return _UNKNOWN
    return value


def _describe_value(value: Any, callers: tuple[int, ...]) -> str | None:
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
    known = []
    for part in parts:
        if part is None:
            return None
        known.append(part)
    return f"{title}({', '.join(known)})"
