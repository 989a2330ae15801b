"""Replaces the tensors of a checkpoint, wherever in it they are."""

import contextlib
import copy
import io
import pickle
from collections.abc import Callable
from typing import Any

from torch import Tensor

from lightning_mp.tensor.sharded import Proxy

Path = tuple[Any, ...]  # the keys and indices that lead from the checkpoint to a value


def replaced(value: Any, function: Callable[[Any, Path], Any], path: Path = (), kind: type = Tensor) -> Any:
    """Returns `value` with `function(leaf, path)` in place of each leaf of type `kind` in its dicts, lists and tuples.

    Unlike torch's `tree_map`, it visits keys in sorted order, since `function` may be a collective and the order of a
    dict may differ between ranks. It also keeps a container's class and attributes, such as a state dict's versions.
    """
    if isinstance(value, kind):
        return function(value, path)
    if isinstance(value, dict):
        items = {key: replaced(value[key], function, (*path, key), kind) for key in sorted(value, key=_sort_key)}
        changed = {key: item for key, item in items.items() if item is not value[key]}
        value = copy.copy(value) if changed else value
        for key, item in changed.items():
            value[key] = item
    elif isinstance(value, (list, tuple)):
        listed = [replaced(item, function, (*path, index), kind) for index, item in enumerate(value)]
        if any(new is not old for new, old in zip(listed, value)):
            return getattr(value, "_make", type(value))(listed)
    return value


def _sort_key(key: Any) -> str:
    return str(key) if isinstance(key, (str, int)) else ""


def gathered_inside_objects(checkpoint: Any, gather: Callable[[Tensor], Tensor | None]) -> Any:
    """Gathers the sharded tensors that `replaced` cannot reach, such as those of a layer among the hyperparameters.

    Returns a copy of the checkpoint if there are any. `gather` returns None on a rank that does not write the tensor.
    """
    finder = _ProxyFinder()
    with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):  # `torch.save` reports these later.
        finder.dump(replaced(checkpoint, lambda *_: None))
    if not finder.found:
        return checkpoint
    memo: dict[int, Any] = {}  # `deepcopy` uses these in place of copies, so it copies no tensor of the containers.
    replaced(checkpoint, lambda tensor, _: memo.setdefault(id(tensor), tensor))
    for key, tensor in finder.found.items():
        full = gather(tensor)
        memo[key] = tensor if full is None else full
    return copy.deepcopy(checkpoint, memo)


class _ProxyFinder(pickle.Pickler):
    """Visits every object that `torch.save` would, and records the sharded and lazy tensors without pickling them."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.found: dict[int, Tensor] = {}

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, Proxy):
            self.found[id(value)] = value
        return 0 if isinstance(value, Tensor) else None
