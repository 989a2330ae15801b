"""Rewrites a `score_mod` or `mask_mod`, so that the tensors it captures become arguments.

The function runs once on single numbers, and its calls are recorded in a graph. Captured tensors can then be
all-gathered, and have their gradients all-reduced, like the operands of any other call.
"""

import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from lightning_mp._compat.dispatch import (
    TorchDispatchMode,
    tree_leaves,
    tree_map_only,
    without_dispatch_modes,
    without_torch_function,
)
from lightning_mp.tensor.fallback import name_of
from lightning_mp.tensor.redistribute import tracked
from lightning_mp.tensor.sharded import Proxy

_READS = ("__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy")
_DIVISIONS = ("div", "mod", "remainder")  # parts of names
_MANY_FUNCTIONS, _MOST_FUNCTIONS = 32, 256
_functions: dict[str, Callable] = {}  # by their text; compiled code is reused only for the same object


class Lifted(NamedTuple):
    function: Callable  # It takes the original's arguments, and then `captured`.
    captured: list[Tensor]
    is_plain: bool  # whether the original uses no tensor that is sharded or needs a gradient
    is_faithful: bool  # False if the original does something that `function` lacks, such as a custom backward


def lift(function: Callable, examples: Sequence[Tensor]) -> Lifted:
    recorder = _Recorder(examples)
    with recorder, _Bypasses(recorder):
        result = function(*examples)
    if not recorder.is_faithful:
        return Lifted(function, [], recorder.is_plain, False)
    recorder.graph.output(tree_map_only(Tensor, recorder.node_of, result))
    text = str(recorder.graph)
    if text not in _functions:
        if len(_functions) >= _MANY_FUNCTIONS and not recorder.is_plain:
            warnings.warn(
                "flex_attention is compiled anew whenever a number in its score_mod or mask_mod changes, since that "
                "captures a sharded or learned tensor. Keep such a number in a tensor.",
                stacklevel=2,
            )
        if len(_functions) >= _MOST_FUNCTIONS:
            _functions.clear()
        _functions[text] = fx.GraphModule({}, recorder.graph)
    return Lifted(_functions[text], recorder.captured, recorder.is_plain, recorder.is_faithful)


class _Recorder(TorchFunctionMode):
    """Calls that depend on the arguments go into the graph. The others just run, and their results are captured."""

    def __init__(self, examples: Sequence[Tensor]) -> None:
        super().__init__()
        self.graph, self.captured = fx.Graph(), list[Tensor]()
        self.is_plain, self.is_faithful, self._grad_enabled = True, True, torch.is_grad_enabled()
        self._varying = {id(t): t for t in examples}  # it keeps them alive, so that their ids stay theirs
        self._nodes = {id(t): self.graph.placeholder(f"argument_{i}") for i, t in enumerate(examples)}
        self._last_argument = self._nodes[id(examples[-1])]

    def node_of(self, tensor: Tensor) -> fx.Node:
        if id(tensor) not in self._nodes:
            with self.graph.inserting_after(self._last_argument):
                self._nodes[id(tensor)] = self._last_argument = self.graph.placeholder(f"captured_{len(self.captured)}")
            self.captured.append(tensor)
            self._note(tensor)
        return self._nodes[id(tensor)]

    def _note(self, tensor: Tensor) -> None:
        self.is_plain = self.is_plain and not isinstance(tensor, Proxy) and not tracked(tensor)

    def note_operands(self, operands: Any) -> bool:
        """Notes a call's operands, and returns whether any of them depends on the function's arguments."""
        tensors = [leaf for leaf in tree_leaves(operands) if isinstance(leaf, Tensor)]
        for tensor in tensors:
            self._note(tensor)
        return any(id(tensor) in self._varying for tensor in tensors)

    def __torch_function__(self, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        if not self.note_operands((args, kwargs)):
            return func(*args, **kwargs)
        args, kwargs = tree_map_only(np.generic, lambda number: number.item(), (args, kwargs))
        if name in _READS:
            raise RuntimeError(
                f"A score_mod or mask_mod asked for the value of a score or an index ({name}), but it runs on all of "
                "them at once. Use `torch.where` in place of `if`, and index tensors in place of lists."
            )
        in_custom_function = torch.is_grad_enabled() != self._grad_enabled
        takes_functions = any(map(callable, tree_leaves((args, kwargs))))  # as `torch.cond` does
        if in_custom_function or takes_functions or name == "__setitem__" or kwargs.get("out") is not None:
            self.is_faithful = False
        if takes_functions:  # they may capture anything
            self.is_plain = False
        with without_torch_function(), without_dispatch_modes(), torch.no_grad():
            result = _example(func, *tree_map_only(Proxy, _zeros, (args, kwargs)))
            result = tree_map_only(Tensor, Tensor.detach, result)  # a new object, though a cast may return its operand
        if any(isinstance(leaf, Tensor) for leaf in tree_leaves(result)):
            self._remember(result, self._call(func, *tree_map_only(Tensor, self.node_of, (args, kwargs))))
        return result

    def _call(self, func: Callable, args: tuple, kwargs: dict) -> fx.Node:
        name = name_of(func)
        if name == "__getitem__":
            return self.graph.call_function(operator.getitem, args)
        if name != getattr(func, "__name__", name):  # a property
            return self.graph.call_function(getattr, (args[0], name))
        if getattr(Tensor, name, None) is func or func is Tensor.__pow__:  # which goes by the name `pow`
            return self.graph.call_method(name, args, kwargs)
        return self.graph.call_function(func, args, kwargs)

    def _remember(self, result: Any, node: fx.Node) -> None:
        if isinstance(result, Tensor):
            self._varying[id(result)], self._nodes[id(result)] = result, node
        elif isinstance(result, (tuple, list)):
            for index, item in enumerate(result):
                self._remember(item, self.graph.call_function(operator.getitem, (node, index)))


class _Bypasses(TorchDispatchMode):
    """Notices work on the arguments that the recorder does not see, such as TorchScript's."""

    supports_higher_order_operators = True

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        with without_torch_function():
            if self._recorder.note_operands((args, kwargs)):
                self._recorder.is_faithful = False
            return func(*args, **(kwargs or {}))


def _zeros(tensor: Proxy) -> Tensor:
    return torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)


def _example(func: Callable, args: tuple, kwargs: dict) -> Any:
    """Returns a result of the right shape and dtype. It avoids indexing by a tensor, which would wait for the GPU."""
    if any(word in name_of(func) for word in _DIVISIONS):  # the examples' values mean nothing, and may be zero
        args, kwargs = tree_map_only(Tensor, torch.ones_like, (args, kwargs))
    if name_of(func) != "__getitem__":
        return func(*args, **kwargs)
    tensor, index = args
    items = index if isinstance(index, tuple) else (index,)
    if all(isinstance(item, int) or (isinstance(item, Tensor) and item.ndim == 0) for item in items):
        return tensor.new_ones(()).expand(tensor.shape[len(items) :])
    return tensor[index]
