"""The private parts of autograd that concern AccumulateGrad, the node which adds a gradient to a leaf's `.grad`."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from lightning_mp._compat.patches import Patches


def may_have_accumulator(leaf: Tensor) -> bool:
    """A leaf has such a node only while a graph or the user holds it, and the node then holds the leaf."""
    return leaf.requires_grad and leaf._use_count() > 1  # type: ignore[attr-defined]


def hook_tables(node: Any) -> tuple[dict, dict]:
    """The dicts of a node's pre-hooks and of its hooks. They also show the hooks that are added or removed later."""
    with node.register_prehook(lambda *_: None) as before, node.register_hook(lambda *_: None) as after:
        return before.hooks_dict_ref(), after.hooks_dict_ref()


def redirect_multi_grad_hooks(hooks: Iterable[Callable], old: Any, new: Any) -> None:
    """The tensor hooks of `register_multi_grad_hook` count the gradients to wait for by a list of nodes."""
    for hook in hooks:
        code = getattr(hook, "__code__", None)
        if code is not None and hook.__module__ == "torch.autograd.graph" and "grad_fns" in code.co_freevars:
            nodes = hook.__closure__[code.co_freevars.index("grad_fns")].cell_contents  # type: ignore[index]
            nodes[:] = [new if node is old else node for node in nodes]


def replace_gradient_edges(patches: Patches, tensor_of: Callable[[Any], Tensor | None]) -> None:
    """A backward pass that is asked about a `GradientEdge` is asked about `tensor_of(its node)`, if there is one."""

    def wrap(run: Callable) -> Callable:
        def wrapped(outputs: Any, grads: Any, retain: bool, create: bool, inputs: Any, *args: Any, **named: Any) -> Any:
            found = [tensor_of(each.node) if isinstance(each, GradientEdge) else None for each in inputs]
            if all(tensor is None for tensor in found):
                return run(outputs, grads, retain, create, inputs, *args, **named)
            inputs = [each if tensor is None else tensor for each, tensor in zip(inputs, found)]
            if named["accumulate_grad"]:
                return torch.autograd.backward(outputs, grads, retain, create, inputs=inputs)
            return torch.autograd.grad(outputs, inputs, grads, retain, create, allow_unused=args[0])

        return wrapped

    patches.wrap(torch.autograd, "_engine_run_backward", wrap)


def is_updated_in_backward(parameter: Tensor) -> bool:
    """Whether torch's `_apply_optimizer_in_backward` has given it an optimizer."""
    return "_in_backward_optimizers" in vars(parameter)
