"""Queries of a tensor's metadata, and autograd's interface. Hooks, `backward` and `grad` see the full shapes."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_mp._compat.dispatch import without_subclasses
from lightning_mp._compat.tensors import can_take_data
from lightning_mp.tensor import sparse
from lightning_mp.tensor.containers import map_tensors
from lightning_mp.tensor.descriptions import handles
from lightning_mp.tensor.placement import Shard
from lightning_mp.tensor.sharded import (
    LazyTensor,
    Proxy,
    ReplicatedView,
    ShardedParameter,
    ShardedTensor,
    full_tensor,
    to_local,
    wrap,
)
from lightning_mp.tensor.swap import become


@handles("""
    result_type __len__ numel nelement ndimension nbytes itemsize element_size layout get_device is_cpu is_cuda is_meta
    is_mps is_xpu is_sparse_csr is_mkldnn is_nested is_quantized is_floating_point is_complex is_signed is_conj is_neg
    names __dir__
""")
def ask_the_proxy(func: Callable, *args: Any, **kwargs: Any) -> Any:
    with without_subclasses():
        return func(*args, **kwargs)


@handles("""
    new_zeros new_ones new_full new_tensor is_pinned is_shared is_inference retain_grad retains_grad _version
    record_stream is_leaf grad_fn output_nr __dlpack_device__
""")
def ask_the_shard(func: Callable, x: Proxy, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(x, Proxy) or (isinstance(x, ReplicatedView) and func is Tensor.retain_grad):
        return NotImplemented
    like = x.local if x.dtype == x.local.dtype else x.local.new_empty(0, dtype=x.dtype)
    return func(like, *map_tensors(full_tensor, args), **kwargs)


@handles("is_same_size")
def _is_same_size(func: Callable, input: Tensor, other: Tensor) -> bool:
    return input.shape == other.shape


@handles(can_take_data)
def _can_take_data(func: Callable, tensor: Tensor, other: Tensor) -> bool:
    """Tells `Module.to` that it can set `.data`, so that it keeps its Parameter objects."""
    return isinstance(tensor, ShardedTensor) and tensor.is_meta == other.is_meta


@handles(Tensor.requires_grad_)
def _requires_grad(func: Callable, x: Proxy, requires_grad: bool = True) -> Any:
    if requires_grad != x.requires_grad:
        func(graph_tensor(x), requires_grad)
    return x


@handles(Tensor.share_memory_)
def _share_memory(func: Callable, x: Proxy) -> Any:
    func(x.local)
    return x


def graph_tensor(tensor: Tensor) -> Tensor:
    """Returns the tensor that represents this one in autograd's graph: for a sharded tensor, its local shard."""
    if isinstance(tensor, LazyTensor):
        become(tensor, tensor.read())
    if isinstance(tensor, ReplicatedView):
        raise RuntimeError(
            f"Cannot follow the gradient of this view of {tensor.label}, which is sharded. Use its `.clone()`."
        )
    return tensor.local if isinstance(tensor, ShardedTensor) else tensor


def _wrap_gradient(grad: Tensor, sharding: Shard, label: str) -> Tensor:
    """Returns the gradient of a sharded tensor, given that of its local shard."""
    label = f"the gradient of {label}"
    return sparse.gathered(grad, sharding, label) if grad.is_sparse else wrap(grad, sharding, label=label)


def on_shards(hook: Callable, sharding: Shard, label: Callable[[], str]) -> Callable[[Tensor | None], Tensor | None]:
    """Turns a gradient hook for a sharded tensor into one for its local shard."""

    def relay(grad: Tensor | None) -> Tensor | None:
        result = hook(None if grad is None else _wrap_gradient(grad, sharding, label()))
        return None if result is None else to_local(result, sharding, "the result of a hook")

    return torch.utils.hooks.unserializable_hook(relay)


def run_hooks(hooks: dict | None, grad: Tensor | None) -> Tensor | None:
    """Runs the hooks that the user has registered on a parameter's gradient, and returns the final gradient."""
    for hook in list((hooks or {}).values()):
        result = hook(grad)
        grad = grad if result is None else result
    return grad


def adopt_hooks(parameter: ShardedParameter, before: dict | None, after: dict | None) -> None:
    """Makes a parameter's local shard run its hooks. They stay in their dicts, so their handles survive resharding."""
    local, owner = parameter.local, weakref.ref(parameter)

    def on_accumulated(_: Tensor) -> None:
        for hook in list((after or {}).values()):
            hook(owner())

    def label() -> str:
        return getattr(owner(), "label", ShardedTensor.label)

    wanted = local.requires_grad
    if before is not None and parameter.hooks[0] is None:
        local.requires_grad_().register_hook(on_shards(partial(run_hooks, before), parameter.sharding, label))
    if after is not None and parameter.hooks[1] is None:
        local.requires_grad_().register_post_accumulate_grad_hook(on_accumulated)
    local.requires_grad_(wanted)
    parameter.hooks = (before, after)


@handles(Tensor.register_hook, Tensor.register_post_accumulate_grad_hook)
def _register_hook(func: Callable, x: Any, hook: Callable) -> Any:
    runs_before = func is Tensor.register_hook  # before the gradient is accumulated
    if not isinstance(x, ShardedParameter) or not x.requires_grad:
        local = graph_tensor(x)
        label = x.label
        return func(local, on_shards(hook, x.sharding, lambda: label) if runs_before else lambda _: hook(x))
    before, after = x.hooks
    if runs_before:
        hooks = before = OrderedDict() if before is None else before
    else:
        hooks = after = OrderedDict() if after is None else after
    adopt_hooks(x, before, after)
    handle = torch.utils.hooks.RemovableHandle(hooks)
    hooks[handle.id] = hook
    return handle


def seeds_of(outputs: Any, grads: Any) -> tuple[list[Any], list[Any]]:
    """Returns the tensors of autograd's graph at which a backward pass starts, and their initial gradients."""
    outputs = list(outputs) if isinstance(outputs, Sequence) else [outputs]
    grads = list(grads) if isinstance(grads, Sequence) else [grads] * len(outputs)
    for i, (out, grad) in enumerate(zip(outputs, grads, strict=True)):
        if isinstance(out, ShardedTensor) and grad is not None:
            outputs[i], grads[i] = out.local, to_local(grad, out.sharding, "a gradient")
        else:
            outputs[i], grads[i] = full_tensor(out), None if grad is None else full_tensor(grad)
    return outputs, grads


@handles(Tensor.backward)
def _tensor_backward(func: Callable, x: Tensor, gradient: Tensor | None = None, **kwargs: Any) -> None:
    _backward(torch.autograd.backward, x, gradient, **kwargs)


@handles(torch.autograd.backward)
def _backward(func: Callable, tensors: Any, grad_tensors: Any = None, inputs: Any = None, **kwargs: Any) -> None:
    func(*seeds_of(tensors, grad_tensors), inputs=map_tensors(graph_tensor, inputs) or None, **kwargs)


@handles(torch.autograd.grad)
def _grad(func: Callable, outputs: Any, inputs: Any, grad_outputs: Any = None, **kwargs: Any) -> Any:
    outputs, grad_outputs = seeds_of(outputs, grad_outputs)
    return as_sharded(func(outputs, map_tensors(graph_tensor, inputs), grad_outputs, **kwargs), inputs)


def as_sharded(grads: Sequence[Any], inputs: Sequence[Any]) -> tuple:
    """Returns the gradients of the sharded `inputs`, given those of their local shards."""
    found = list(grads)
    for index, (grad, x) in enumerate(zip(grads, inputs)):
        if grad is not None and isinstance(x, ShardedTensor):
            sharding = x.sharding._replace(axis=x.sharding.axis + grad.ndim - x.ndim)  # batched gradients have one more
            found[index] = _wrap_gradient(grad, sharding, x.label)
    return tuple(found)
