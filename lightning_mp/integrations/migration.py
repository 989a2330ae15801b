"""Reads the objects that earlier releases have pickled under internal module paths, for `convert.py`.

Strategies, plans and parallel linear layers become today's objects, which pickle under their public names. The
internal objects inside them are read as stubs, so none of this depends on today's internal classes.
"""

import copyreg
import json
import pickle
import sys
from collections.abc import Callable
from functools import partial
from itertools import groupby
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
import torch

from lightning_mp._compat.dispatch import tree_leaves
from lightning_mp._compat.patches import Patches
from lightning_mp._compat.trainer.launchers import MultiProcessingLauncher, plain_copy
from lightning_mp.integrations.trainer.strategy import HybridParallelStrategy
from lightning_mp.params.linear import ColumnParallelLinear, RowParallelLinear
from lightning_mp.plan import plan_file
from lightning_mp.plan.plan import Plan

# The attributes that earlier strategies had in addition to Lightning's.
_OLD_ATTRIBUTES = """
    _settings _choice _grid _run _sharded_optimizers _config _auto _mesh _engine _call _checkpoints _early_requeue
    _first_pid _habits _asked_start_method _plan
""".split()  # noqa: SIM905


def reading_old_pickles() -> Patches:
    """Makes `torch.load(weights_only=False)` migrate old objects. They must be saved before the patches end."""
    patches = Patches()

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if module == "__main__":
                return _class_of_the_script(patches, name)
            if module.startswith("lightning_mp.") and not module.startswith("lightning_mp.app."):
                return _SUCCESSORS.get(name) or _stub_class(module, name)
            found = super().find_class(module, name)
            return _attribute if found is getattr else found

    def load(torch_states: Callable, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("weights_only") is False:
            kwargs["pickle_module"] = SimpleNamespace(__name__="pickle", Unpickler=Unpickler, load=pickle.load)
        return torch_states(*args, **kwargs)

    patches.wrap(torch, "load", lambda torch_states: partial(load, torch_states))
    # A patch serves the user's subclasses of the strategy too, which the pickle names instead of our class.
    patches.wrap(HybridParallelStrategy, "__setstate__", lambda usual: lambda self, old: usual(self, _migrated(old)))
    return patches


class _Stub:
    """Records how the pickle has built an object, and pickles again in the same way."""

    args: tuple = ()
    state: Any = None
    made_by: Callable | None = None  # It is None if the pickle has only called `__new__`.

    def __new__(cls, *args: Any) -> Self:
        # A sharded checkpoint stores meta tensors as placeholders, and its reader cannot fill them in inside a stub.
        if any(isinstance(each, torch.Tensor) and each.is_meta for each in tree_leaves(args)):
            raise AttributeError(f"the class {cls.__module__}.{cls.__name__} is needed to read the tensors in it")
        stub = super().__new__(cls)
        stub.args = args
        return stub

    def __init__(self, *args: Any) -> None:
        self.made_by = type(self)

    def __setstate__(self, state: Any) -> None:
        self.state = _migrated(state)  # The stub may be of a script's subclass of the strategy.

    def __reduce__(self) -> tuple:
        if self.made_by is not None:
            return self.made_by, self.args, self.state
        return copyreg.__newobj__, (type(self), *self.args), self.state  # type: ignore[attr-defined]


def _attribute(owner: Any, name: str) -> Any:
    """Replaces `getattr`, by which a pickle refers to a bound method or to a member of an enum."""
    if not issubclass(owner if isinstance(owner, type) else type(owner), _Stub):
        return getattr(owner, name)
    stub = _Stub(owner, name)
    stub.made_by = getattr
    return stub


def _stub_class(module: str, name: str) -> type:
    return type(name, (_Stub,), {"__module__": module})


def _class_of_the_script(patches: Patches, name: str) -> type:
    """Returns a stub for a class of the script that wrote the file, and puts it where the pickler will look for it."""
    main = sys.modules["__main__"]
    if getattr(vars(main).get(name), "__base__", None) is not _Stub:
        patches.set(main, name, _stub_class("__main__", name))
    return getattr(main, name)


def _migrated(state: Any) -> Any:
    """Returns an old strategy's state in the form of `HybridParallelStrategy.__getstate__`, and any other as it is."""
    old = {name[1:]: state[name] for name in _OLD_ATTRIBUTES if isinstance(state, dict) and name in state}
    if "asked_start_method" not in old:
        return state
    arguments = dict((old.get("config") or old["settings"]).state)
    if arguments.pop("is_auto" if "is_auto" in arguments else "automatic_grid"):
        arguments["model_parallel_size"] = "auto"
    arguments["plan"] = arguments.pop("given_plan", None) or arguments["plan"]
    arguments["bucket_cap_mb"] = arguments.pop("bucket_bytes") / 2**20
    arguments |= {"timeout": state["_timeout"], "start_method": old["asked_start_method"]}
    ours = {"arguments": arguments, "plan": old["plan"], "auto": (old.get("auto") or old["choice"]).state}
    lightnings = {name: value for name, value in state.items() if name not in _OLD_ATTRIBUTES}
    return lightnings | {"_launcher": state["_launcher"] and plain_copy(state["_launcher"]), "lightning_mp": ours}


class _OldPlan(Plan):
    """Turns into a `Plan` when it gets its state. The unpickler has handed out references to it by then."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        by_tokens = state.get("by_tokens")
        content = {
            "format_version": 1,
            "ranks": state["ranks"],
            "layerwise": state.get("layerwise", False),
            "parameters": state["parameters"],
            "layers": [_layer_entry(**choice.state) for choice in state["choices"]],
            "gathers": state["gathers"],
            "given_whole": [each.args for each in state.get("given_whole", ())],
            "others": [each.args for each in state.get("others", ())],
            "sequence_parallel": None if by_tokens is None else sorted(by_tokens),
        }
        vars(self).update(vars(plan_file.from_data(json.loads(json.dumps(content)))))
        object.__setattr__(self, "__class__", Plan)


def _layer_entry(layer: _Stub, axis: int | None, cut: _Stub | None, traffic: int, **others: Any) -> dict[str, Any]:
    """Returns the entry of plan.json for the fields of an old `Choice`."""
    style = "replicate" if axis is None else "column" if axis == layer.state["out_axis"] else "row"
    return layer.state | others | {"cut": style, "ranges": cut and _ranges(*cut.args), "elements_sent": traffic}


def _ranges(pattern: np.ndarray, ranks: int, block: int = 1, tiles: int = 1) -> list[list[tuple[int, int]]]:
    """Returns each rank's index ranges, from the arguments of an old `Cut`."""
    ranges: list[list[tuple[int, int]]] = [[] for _ in range(ranks)]
    start = 0
    for rank, run in groupby(pattern.tolist() * tiles):
        stop = start + block * len(list(run))
        ranges[rank].append((start, stop))
        start = stop
    return ranges


# What takes the place of an old global, by its name without the module.
_SUCCESSORS: dict[str, Any] = dict(  # noqa: C408
    ColumnParallelLinear=ColumnParallelLinear,
    RowParallelLinear=RowParallelLinear,
    HybridParallelStrategy=HybridParallelStrategy,
    Plan=_OldPlan,
    Spawner=MultiProcessingLauncher,
    _blank_twin=object.__new__,
)
