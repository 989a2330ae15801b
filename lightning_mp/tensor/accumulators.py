"""Keeps hooks on a parameter's AccumulateGrad node working when the parameter is resharded.

A node accepts gradients of one shape only, so each resharding creates a new node. The new node runs the hooks of the
former ones.
"""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from lightning_mp._compat.accumulators import hook_tables, may_have_accumulator, redirect_multi_grad_hooks
from lightning_mp.tensor.context import Context
from lightning_mp.tensor.placement import Shard
from lightning_mp.tensor.rules.autograd import graph_tensor, on_shards
from lightning_mp.tensor.sharded import ShardedParameter, ShardedTensor, autograd_leaf, sharding_of

# Keys in a node's `metadata`: its own `_Former` record, and weak references to the records whose hooks it runs.
_FORMER, _RELAYED = "lightning_mp.former", "lightning_mp.relayed"


@dataclass(eq=False)
class _Former:
    """The hooks of a node from before a resharding. This record lives as long as that node, and holds the new one."""

    prehooks: dict
    hooks: dict
    current: Any = None


def _leaf_and_sharding(parameter: Tensor, exposed: bool = False) -> tuple[Tensor, Shard | None]:
    """Returns the ordinary leaf at which a backward pass delivers the parameter's gradient, and how it is sharded."""
    found = autograd_leaf(parameter, exposed) if isinstance(parameter, ShardedTensor) else None
    return found or (graph_tensor(parameter), sharding_of(parameter))


@torch.inference_mode(False)
def accumulator_of(parameter: Tensor) -> Any:
    """Returns the parameter's AccumulateGrad node, or None if no such node exists that the user could hold."""
    leaf = _leaf_and_sharding(parameter)[0] if parameter.requires_grad else None
    return get_gradient_edge(leaf).node if leaf is not None and may_have_accumulator(leaf) else None


@torch.inference_mode(False)
def succeed(old: Any, parameter: Tensor, tensor_hooks: dict | None) -> bool:
    """Makes the parameter's new node run the hooks of the `old` node. Returns whether there are any hooks."""
    leaf, cut = _leaf_and_sharding(parameter, exposed=True)
    new: Any = get_gradient_edge(leaf).node
    own = _Former(*hook_tables(old))
    old.metadata[_FORMER], inherited = own, old.metadata.get(_RELAYED, [])
    relayed = new.metadata[_RELAYED] = [*inherited, weakref.ref(own)]
    inherited.clear()  # the old node's hooks include its relays, which must not run these a second time
    for former in _living(relayed):
        former.current = new
    redirect_multi_grad_hooks((tensor_hooks or {}).values(), old, new)

    def run_prehooks(grad: Tensor | None) -> Tensor | None:
        changed = None
        for hook in [hook for former in _living(relayed) for hook in former.prehooks.values()]:
            changed = hook(changed or (grad,)) or changed
        return changed[0] if changed else None

    def run_hooks(grad: Tensor | None) -> None:
        for hook in [hook for former in _living(relayed) for hook in former.hooks.values()]:
            hook((), (grad,))

    label = getattr(parameter, "label", "")
    before, after = (each if cut is None else on_shards(each, cut, lambda: label) for each in (run_prehooks, run_hooks))
    new.register_prehook(lambda grads: None if (grad := before(grads[0])) is None else (grad,))
    new.register_hook(lambda _, grads: after(grads[0]))
    return bool(tensor_hooks or own.prehooks or own.hooks)


def _living(references: Iterable[weakref.ref]) -> list[_Former]:
    return [former for reference in references if (former := reference()) is not None]


def parameter_of(context: Context, node: Any) -> Tensor | None:
    """Returns the parameter behind an AccumulateGrad node, if it is sharded or has been resharded. Otherwise None."""
    former = node.metadata.get(_FORMER)
    leaf = getattr(node if former is None else former.current, "variable", None)
    sharded = (each for each in context.live if type(each) is ShardedParameter and each.requires_grad)
    found = None if leaf is None else next((each for each in sharded if _leaf_and_sharding(each)[0] is leaf), None)
    return leaf if found is None and former is not None else found
