"""The private parts of autograd."""

import heapq
from collections.abc import Callable, Container, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch.autograd import Function

from lightning_mp._compat.patches import Interceptor, Patches

forward_grad_enabled = torch._C._is_fwd_grad_enabled  # false inside a custom Function, and in inference mode
keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph  # whether the running pass has `retain_graph`
next_node_number = torch._C._autograd._get_sequence_nr
_CHEAP_NODE = torch._C._functions.UndefinedGrad

BACKWARD_PASSES = Interceptor(torch.autograd, "_engine_run_backward")  # behind both `backward` and `grad`


def direct(function: type[Function]) -> Callable[..., Any]:
    """Returns `function.apply` without its Python wrapper, which costs as much as a small collective."""
    return torch._C._FunctionBase.__dict__["apply"].__get__(None, function)


def with_forward_grad() -> AbstractContextManager:
    """Returns a context in which `forward_grad_enabled()` is true."""
    return torch.autograd.forward_ad._set_fwd_grad_enabled(True)


def node_class(function: type[Function]) -> type:
    """Returns the class of the `grad_fn` that the function's results have."""
    return function._backward_cls


def reserve_node_numbers(count: int) -> list[int]:
    """Returns sequence numbers that autograd will give to no node. They are lower than the next node's."""
    first = next_node_number()
    for _ in range(count):
        _CHEAP_NODE()
    return list(range(first, next_node_number()))


def renumber(node: Any, number: int) -> None:
    """Sets a node's sequence number. Of the nodes that are ready, autograd runs the highest number first."""
    node._set_sequence_nr(number)


def node_number(node: Any) -> int:
    return node._sequence_nr()


def first_to_run(root: Any, numbers: Container[int]) -> Any:
    """Returns the node with one of the sequence `numbers` that a backward pass from `root` runs first, or None."""
    seen, queue = {root}, [] if root is None else [(-node_number(root), 0, root)]
    while queue:
        node = heapq.heappop(queue)[2]
        if node_number(node) in numbers:
            return node
        for each, _ in node.next_functions:
            if each is not None and each not in seen:
                seen.add(each)
                heapq.heappush(queue, (-node_number(each), len(seen), each))
    return None


def compiled_node(tensors: Sequence[Any], since: int) -> Any:
    """Returns the node that runs the backward pass of the compiled graph which produced `tensors`, or None.

    `since` is the value of `next_node_number()` before the graph ran.
    """
    nodes = [tensor.grad_fn for tensor in tensors if isinstance(tensor, torch.Tensor)]
    for node in nodes:
        if node is not None and node.next_functions and node._sequence_nr() >= since:
            if type(node).__name__ == "CompiledFunctionBackward":
                return node
            nodes += [each for each, _ in node.next_functions]
    return None


def accumulating_leaf(node: Any, index: int) -> Any:
    """Returns the node's input at `index` if the running pass adds its gradient directly to `.grad`, or else None."""
    accumulator = node.next_functions[index][0]
    try:
        is_reached = hasattr(accumulator, "variable") and torch._C._will_engine_execute_node(accumulator)
    except RuntimeError:  # torch raises this for a leaf under `torch.autograd.grad`
        return None
    return accumulator.variable if is_reached else None


def has_node_hooks(node: Any) -> bool:
    """Returns whether Python code has registered hooks on the node. A node's hooks of one kind share a dict."""
    for register in (node.register_prehook, node.register_hook):
        with register(lambda *_: None) as handle:
            if len(handle.hooks_dict_ref()) > 1:
                return True
    return False


def saved_tensor_hooks() -> tuple[Callable, Callable] | None:
    """Returns the active pack and unpack hooks, if any. A checkpoint has such hooks in both of its runs."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_backward_pass(callback: Callable[[], None]) -> None:
    """Calls `callback` when the running backward pass ends. It must be called from within that pass."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def around_backward_passes(patches: Patches, wrapper: Callable[[Callable[[], Any], Any], Any]) -> None:
    """Runs each backward pass that accumulates into `.grad` as `wrapper(run_the_pass, root_tensors)`."""

    def wrap(run: Callable) -> Callable:
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            run_the_pass = partial(run, *args, **kwargs)
            return wrapper(run_the_pass, args[0]) if kwargs.get("accumulate_grad") else run_the_pass()

        return wrapped

    BACKWARD_PASSES.listen(patches, wrap)


def watch_gradient_requests(patches: Patches, see: Callable[[Sequence[Any]], None]) -> None:
    """Calls `see` before each backward pass, with the tensors whose gradients the pass is asked for by name."""

    def wrap(run: Callable) -> Callable:
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            see(args[4] if len(args) > 4 else kwargs.get("inputs", ()))
            return run(*args, **kwargs)

        return wrapped

    BACKWARD_PASSES.listen(patches, wrap)
