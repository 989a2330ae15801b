"""The private parts of autograd."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.autograd import Function

from lightning_mp._compat.patches import Patches

forward_grad_enabled = torch._C._is_fwd_grad_enabled  # false inside a custom Function, and in inference mode
keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph  # whether the running pass has `retain_graph`
next_node_number = torch._C._autograd._get_sequence_nr
_CHEAP_NODE = torch._C._functions.UndefinedGrad


def direct(function: type[Function]) -> Callable[..., Any]:
    """`function.apply` without its layer of Python, which costs as much as a small collective."""
    return torch._C._FunctionBase.__dict__["apply"].__get__(None, function)


def node_class(function: type[Function]) -> type:
    """That of the `grad_fn` of the function's results."""
    return function._backward_cls


def reserve_node_numbers(count: int) -> list[int]:
    """Sequence numbers that no node of a graph will get by itself. They are lower than the next node's."""
    first = next_node_number()
    for _ in range(count):
        _CHEAP_NODE()
    return list(range(first, next_node_number()))


def renumber(node: Any, number: int) -> None:
    """Of the nodes that are ready, autograd runs the one with the highest number first."""
    node._set_sequence_nr(number)


def compiled_node(tensors: Sequence[Any], since: int) -> Any:
    """The node that runs the backward pass of a compiled graph, or None. `since` is `next_node_number()` before it."""
    nodes = [tensor.grad_fn for tensor in tensors if isinstance(tensor, torch.Tensor)]
    for node in nodes:
        if node is not None and node.next_functions and node._sequence_nr() >= since:
            if type(node).__name__ == "CompiledFunctionBackward":
                return node
            nodes += [each for each, _ in node.next_functions]
    return None


def accumulating_leaf(node: Any, place: int) -> Any:
    """The node's input at `place`, if the running pass adds its gradient straight to its `.grad`. Otherwise None."""
    accumulator = node.next_functions[place][0]
    try:
        is_reached = hasattr(accumulator, "variable") and torch._C._will_engine_execute_node(accumulator)
    except RuntimeError:  # its answer under `torch.autograd.grad`
        return None
    return accumulator.variable if is_reached else None


def has_node_hooks(node: Any) -> bool:
    """Whether Python code has put any on the node itself. A node's hooks of one kind share a dict."""
    for register in (node.register_prehook, node.register_hook):
        with register(lambda *_: None) as handle:
            if len(handle.hooks_dict_ref()) > 1:
                return True
    return False


def saved_tensor_hooks() -> tuple[Callable, Callable] | None:
    """Those that pack and unpack what autograd saves now, if any. A checkpoint has some in both its runs."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_backward_pass(callback: Callable[[], None]) -> None:
    """From a hook: call this when the running pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def around_backward_passes(patches: Patches, wrapper: Callable[[Callable[[], Any], Any], Any]) -> None:
    """A pass that adds to `.grad` runs as `wrapper(a function that makes it, the tensors that it starts from)`."""

    def wrap(run: Callable) -> Callable:
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            make = partial(run, *args, **kwargs)
            return wrapper(make, args[0]) if kwargs.get("accumulate_grad") else make()

        return wrapped

    patches.wrap(torch.autograd, "_engine_run_backward", wrap)
