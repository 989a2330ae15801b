"""The private parts of autograd that concern AccumulateGrad, the node which adds a gradient to a leaf's `.grad`."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from lightning_mp._compat.autograd import BACKWARD_PASSES
from lightning_mp._compat.patches import Patches


def may_have_accumulator(leaf: Tensor) -> bool:
    """Returns False if the leaf has no AccumulateGrad node. A node, while it exists, holds a reference to its leaf."""
    return leaf.requires_grad and leaf._use_count() > 1  # type: ignore[attr-defined]


def hook_tables(node: Any) -> tuple[dict, dict]:
    """Returns the node's live dicts of pre-hooks and of hooks, which also show later additions and removals."""
    with node.register_prehook(lambda *_: None) as before, node.register_hook(lambda *_: None) as after:
        return before.hooks_dict_ref(), after.hooks_dict_ref()


def redirect_multi_grad_hooks(hooks: Iterable[Callable], old: Any, new: Any) -> None:
    """Replaces `old` by `new` in the list of nodes that each hook of `register_multi_grad_hook` waits for."""
    for hook in hooks:
        code = getattr(hook, "__code__", None)
        if code is not None and hook.__module__ == "torch.autograd.graph" and "grad_fns" in code.co_freevars:
            nodes = hook.__closure__[code.co_freevars.index("grad_fns")].cell_contents  # type: ignore[index]
            nodes[:] = [new if node is old else node for node in nodes]


def replace_gradient_edges(patches: Patches, tensor_of: Callable[[Any], Tensor | None]) -> None:
    """Replaces each `GradientEdge` among a backward pass's `inputs` by `tensor_of(edge.node)`, unless that is None."""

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

    BACKWARD_PASSES.listen(patches, wrap)


def is_updated_in_backward(parameter: Tensor) -> bool:
    """Returns whether torch's `_apply_optimizer_in_backward` has given the parameter an optimizer."""
    return "_in_backward_optimizers" in vars(parameter)
