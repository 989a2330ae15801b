"""Gives a tensor object another value in place, so that ties, optimizers and hooks keep pointing at it."""

from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor, nn
from torch.autograd.graph import increment_version

from lightning_mp._compat.tensors import hooks_of, set_hooks, swap_contents
from lightning_mp.tensor.accumulators import accumulator_of, succeed
from lightning_mp.tensor.geometry import replicated_view
from lightning_mp.tensor.mirrors import Mirror
from lightning_mp.tensor.rules.autograd import adopt_hooks
from lightning_mp.tensor.rules.memory import mirrored
from lightning_mp.tensor.sharded import (
    Proxy,
    ReplicatedView,
    ShardedParameter,
    ShardedTensor,
    distrust_version,
    full_tensor,
    local_tensor,
    note_assignment,
    note_edit,
    own_part,
    reject_tracing,
    renew,
    sharding_of,
    wrap,
)
from lightning_mp.tensor.swap import become


def replace(parameter: nn.Parameter, value: Tensor) -> None:
    """Gives the Parameter object another value, with any sharding and on any device."""
    old: Any = parameter
    was_sharded, sharding = isinstance(old, ShardedParameter), sharding_of(value)
    is_foreign = old.__class__ not in (nn.Parameter, ShardedParameter) and not old.__class__.__module__.startswith(
        "lightning_mp."
    )
    own_class = old.__class__ if is_foreign else None
    hooks = old.hooks if was_sharded else hooks_of(old)
    accumulator = None if value.is_meta else accumulator_of(old)
    if sharding is None:
        new: Any = nn.Parameter(value, old.requires_grad)
    else:
        local = local_tensor(value).requires_grad_(old.requires_grad)
        new = wrap(local, sharding, ShardedParameter, value.label)  # type: ignore[attr-defined]
    become(old, new)
    if sharding is None and own_class is not None:
        old.__class__ = own_class
    elif own_class is not None:
        old.own_class = own_class
    leaf = local_tensor(new)
    if leaf.requires_grad:
        leaf.register_hook(reject_old_graph)
    if sharding is not None:
        adopt_hooks(old, *hooks)
    else:
        set_hooks(old, hooks)
    if accumulator is not None and succeed(accumulator, old, hooks[0]) and not was_sharded:
        # The user's hooks keep the old node alive, which would keep the full weight. Free it, and make any graph that
        # has saved it fail.
        leaf.grad, leaf.data = None, leaf.new_zeros(()).expand(leaf.shape)
        increment_version(leaf)


def reject_old_graph(_: Tensor) -> NoReturn:
    raise RuntimeError(
        "This backward pass goes through a graph, or a view of a weight's memory, from before the weights were "
        "resharded, so its gradient is lost. Detach tensors that are kept from one optimizer step or Trainer call to "
        "the next, and take views of weights inside the step."
    )


def _data_of(tensor: Any) -> Tensor:
    if isinstance(tensor, ReplicatedView):
        return replicated_view(tensor.base.data, tensor.order, tensor.kind, tensor.geometry, tensor.on_one_device)  # type: ignore[arg-type]
    data = wrap(tensor.local.data, tensor.sharding, label=tensor.label)
    data.make_view(tensor.as_lineage())
    if tensor.local.grad_fn is not None:
        distrust_version(tensor.local)
    return data


def assign_data(target: Any, value: Tensor) -> None:
    """Implements `target.data = value` where either is sharded.

    To share a weight's memory, `target` takes its sharding.
    """
    context = (target if isinstance(target, Proxy) and target.context else value).context  # type: ignore[attr-defined]
    if target is value:  # as when a module is moved to the device that it is on
        return
    reject_tracing("it assigns to `.data`")
    if context is not None and any(mode.try_assign(target, "data", value) for mode in context.modes):
        return
    if isinstance(value, ReplicatedView) and value.base.is_of_parameter():
        raise sharing_error(value)
    if isinstance(value, ShardedTensor) and value.is_of_parameter() and sharding_of(target) != value.sharding:
        if isinstance(target, nn.Parameter):
            grad = target.grad
            replace(target, value.data)
            target.grad = grad if grad is not None and grad.shape == value.shape else None
        else:
            become(target, value.data.requires_grad_(target.requires_grad))
    elif not isinstance(target, Proxy):
        target.data = full_tensor(value.detach(), "`.data`")
    elif isinstance(target, ShardedTensor) and value.shape == target.shape:
        _assign_shard(target, value)
    elif isinstance(target, nn.Parameter):
        grad = None if target.grad is None else full_tensor(target.grad, "`.data`")
        replace(target, target.new_zeros(()).expand(target.shape))
        target.grad, target.data = grad, full_tensor(value.detach(), "`.data`")
    else:
        become(target, full_tensor(value.detach(), "`.data`").requires_grad_(target.requires_grad))


def _assign_shard(target: ShardedTensor, value: Any) -> None:
    for mode in target.context.modes:
        mode.before_assigning(target, "data", value)
    part = own_part(value.detach(), target.sharding)
    changed = (part.dtype, part.device) != (target.dtype, target.device)
    target.local.data = part
    target.lineage = value.as_lineage() if sharding_of(value) == target.sharding else None
    renew(target)
    note_edit(target)
    note_assignment(target, "data", value)
    if not isinstance(value, Proxy) and not value.is_meta and value.untyped_storage().nbytes() > value.nbytes:
        # The value is part of a flat buffer, which may be edited before the next step makes the two share memory again.
        Mirror(target.local, target.sharding, target.label, value).open("assigned")
    if changed:
        swap_contents(target, wrap(part, target.sharding))


ShardedTensor.data = ReplicatedView.data = property(_data_of, assign_data)  # type: ignore[assignment]


def sharing_error(view: ReplicatedView) -> RuntimeError:
    return RuntimeError(
        f"Another tensor cannot share the memory of this view of {view.label}, which is sharded. "
        "Use a `.clone()` of the view in its place."
    )


def new_parameter(cls: type, data: Tensor, requires_grad: bool, ordinary: Callable) -> Tensor:
    """Implements `nn.Parameter(data)` for sharded data. A third-party Parameter class gets the full value."""
    if isinstance(data, ReplicatedView) and data.base.is_of_parameter():
        raise sharing_error(data)
    if isinstance(data, ShardedTensor) and cls in (nn.Parameter, ShardedParameter):
        parameter = wrap(data.detach().local, data.sharding, ShardedParameter, data.label)  # type: ignore[attr-defined]
        parameter.lineage = data.lineage if data.is_of_parameter() else None
        return parameter.requires_grad_(requires_grad)
    return ordinary(cls, mirrored(data, f"making a {cls.__name__}"), requires_grad)
