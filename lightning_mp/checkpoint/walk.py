"""Replaces the tensors of a checkpoint, wherever in it they are."""

import contextlib
import copy
import io
import pickle
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from lightning_mp.tensor.sharded import Proxy, ordinary

Path = tuple[Any, ...]


def _sort_key(key: Any) -> str:
    return str(key) if isinstance(key, (str, int)) else ""


def replaced(value: Any, function: Callable[[Any, Path], Any], path: Path = (), kind: type = Tensor) -> Any:
    """A copy of the containers, with `function(tensor, its path)` in place of each tensor, or each of a `kind`."""
    if isinstance(value, kind):
        return function(value, path)
    if isinstance(value, dict):
        # `function` may be collective, and the order of a dict may differ from rank to rank.
        items = {key: replaced(value[key], function, (*path, key), kind) for key in sorted(value, key=_sort_key)}
        changed = {key: item for key, item in items.items() if item is not value[key]}
        value = copy.copy(value) if changed else value  # a state dict has attributes
        for key, item in changed.items():
            value[key] = item
    elif isinstance(value, (list, tuple)):
        listed = [replaced(item, function, (*path, index), kind) for index, item in enumerate(value)]
        if any(new is not old for new, old in zip(listed, value)):
            return getattr(value, "_make", type(value))(listed)
    return value


class _Finder(pickle.Pickler):
    """Visits all that `torch.save` would, and notes the sharded tensors. It pickles no tensor's values."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.found: dict[int, Tensor] = {}

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, Proxy):
            self.found[id(value)] = value
        return 0 if isinstance(value, Tensor) else None


def with_whole_objects(checkpoint: Any, make_whole: Callable[[Tensor], Tensor | None]) -> Any:
    """Serves sharded tensors that are inside objects, such as a layer among the hyperparameters."""
    finder = _Finder()
    with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):  # the writer will say so
        finder.dump(replaced(checkpoint, lambda *_: None))
    if not finder.found:
        return checkpoint
    memo: dict[int, Any] = {}  # what `deepcopy` takes for the copy of a tensor: by default the tensor itself
    replaced(checkpoint, lambda tensor, _: memo.setdefault(id(tensor), tensor))
    for key, tensor in finder.found.items():
        value = make_whole(tensor)
        if value is None:  # this rank writes nothing
            memo[key] = tensor
        else:
            memo[key] = ordinary(tensor, value) if isinstance(tensor, nn.Parameter) else value
    return copy.deepcopy(checkpoint, memo)
