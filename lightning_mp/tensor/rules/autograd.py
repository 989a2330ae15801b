"""Questions about a tensor, and autograd's own interface: hooks, `backward` and `grad` see whole tensors."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_mp.tensor.collectives import Shard
from lightning_mp.tensor.containers import map_tensors
from lightning_mp.tensor.sharded import Proxy, ShardedParameter, ShardedTensor, WholeView, full_tensor, part, wrap
from lightning_mp.tensor.steps import functions, handles


@handles(
    torch.result_type,
    *functions("""
        __len__ numel nelement ndimension nbytes itemsize element_size layout get_device is_cpu is_cuda is_meta is_mps
        is_xpu is_sparse is_sparse_csr is_mkldnn is_nested is_quantized is_floating_point is_complex is_signed is_conj
        is_neg names __dir__
    """),
)
def _ask_the_proxy(func: Callable, *args: Any, **kwargs: Any) -> Any:
    with torch._C.DisableTorchFunctionSubclass():
        return func(*args, **kwargs)


@handles(
    *functions("""
        new_empty new_zeros new_ones new_full new_tensor is_pinned is_shared is_inference retain_grad retains_grad
        _version record_stream is_leaf grad_fn output_nr __dlpack_device__
    """)
)
def _ask_the_slice(func: Callable, x: Proxy, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(x, Proxy) or (isinstance(x, WholeView) and func is Tensor.retain_grad):
        return NotImplemented
    like = x.local if x.dtype == x.local.dtype else x.local.new_empty(0, dtype=x.dtype)
    return func(like, *map_tensors(full_tensor, args), **kwargs)


@handles(*functions("is_same_size"))
def _is_same_size(func: Callable, input: Tensor, other: Tensor) -> bool:
    return input.shape == other.shape


@handles(torch._has_compatible_shallow_copy_type)
def _can_take_data(func: Callable, tensor: Tensor, other: Tensor) -> bool:
    """So that `Module.to` keeps its Parameter objects."""
    return isinstance(tensor, ShardedTensor) and tensor.is_meta == other.is_meta


@handles(Tensor.requires_grad_, Tensor.share_memory_)
def _set_on_the_slice(func: Callable, x: Proxy, *args: Any, **kwargs: Any) -> Any:
    unchanged = func is Tensor.requires_grad_ and [*args, *kwargs.values(), True][0] == x.requires_grad
    if not unchanged:
        func(x.local if func is Tensor.share_memory_ else _graph_tensor(x), *args, **kwargs)
    return x


def _graph_tensor(tensor: Tensor) -> Tensor:
    if isinstance(tensor, WholeView):
        raise RuntimeError(
            f"Cannot follow the gradient of this view of {tensor.label}, which is sharded. Use its `.clone()`."
        )
    return tensor.local if isinstance(tensor, ShardedTensor) else tensor


def on_slices(hook: Callable, sharding: Shard, label: Callable[[], str]) -> Callable[[Tensor | None], Tensor | None]:
    """A gradient hook for a slice, from one for the whole."""

    def relay(grad: Tensor | None) -> Tensor | None:
        result = hook(None if grad is None else wrap(grad, sharding, label=f"the gradient of {label()}"))
        return None if result is None else part(result, sharding, "the result of a hook")

    return torch.utils.hooks.unserializable_hook(relay)


def adopt_hooks(parameter: ShardedParameter, before: dict | None, after: dict | None) -> None:
    """Run a parameter's hooks from its slice. They stay in their dicts, so their handles outlive any cut."""
    local, owner = parameter.local, weakref.ref(parameter)

    def on_gradient(grad: Tensor | None) -> Tensor | None:
        for hook in list((before or {}).values()):
            result = hook(grad)
            grad = grad if result is None else result
        return grad

    def on_accumulated(_: Tensor) -> None:
        for hook in list((after or {}).values()):
            hook(owner())

    def label() -> str:
        return getattr(owner(), "label", ShardedTensor.label)

    wanted = local.requires_grad
    if before is not None and parameter.hooks[0] is None:
        local.requires_grad_().register_hook(on_slices(on_gradient, parameter.sharding, label))
    if after is not None and parameter.hooks[1] is None:
        local.requires_grad_().register_post_accumulate_grad_hook(on_accumulated)
    local.requires_grad_(wanted)
    parameter.hooks = (before, after)


@handles(Tensor.register_hook, Tensor.register_post_accumulate_grad_hook)
def _register_hook(func: Callable, x: Any, hook: Callable) -> Any:
    after = func is not Tensor.register_hook
    if not isinstance(x, ShardedParameter) or not x.requires_grad:
        local = _graph_tensor(x)
        label = x.label
        return func(local, (lambda _: hook(x)) if after else on_slices(hook, x.sharding, lambda: label))
    hooks: list[Any] = list(x.hooks)
    hooks[after] = OrderedDict() if hooks[after] is None else hooks[after]
    adopt_hooks(x, *hooks)
    handle = torch.utils.hooks.RemovableHandle(hooks[after])
    hooks[after][handle.id] = hook
    return handle


def _seeds(outputs: Any, grads: Any) -> tuple[list[Any], list[Any]]:
    """The graph's own tensors, and the gradients to start them with."""
    outputs = list(outputs) if isinstance(outputs, Sequence) else [outputs]
    grads = list(grads) if isinstance(grads, Sequence) else [grads] * len(outputs)
    for i, (out, grad) in enumerate(zip(outputs, grads, strict=True)):
        if isinstance(out, ShardedTensor) and grad is not None:
            outputs[i], grads[i] = out.local, part(grad, out.sharding, "a gradient")
        else:
            outputs[i], grads[i] = full_tensor(out), None if grad is None else full_tensor(grad)
    return outputs, grads


@handles(Tensor.backward)
def _tensor_backward(func: Callable, x: Tensor, gradient: Tensor | None = None, **kwargs: Any) -> None:
    _backward(torch.autograd.backward, x, gradient, **kwargs)


@handles(torch.autograd.backward)
def _backward(func: Callable, tensors: Any, grad_tensors: Any = None, inputs: Any = None, **kwargs: Any) -> None:
    func(*_seeds(tensors, grad_tensors), inputs=map_tensors(_graph_tensor, inputs) or None, **kwargs)


@handles(torch.autograd.grad)
def _grad(func: Callable, outputs: Any, inputs: Any, grad_outputs: Any = None, **kwargs: Any) -> Any:
    outputs, grad_outputs = _seeds(outputs, grad_outputs)
    if any(isinstance(x, ShardedTensor) and x.sharding.group.own_samples for x in inputs):
        return _grad_of_own_loss(outputs, inputs, grad_outputs, kwargs)
    return _wrapped(func(outputs, map_tensors(_graph_tensor, inputs), grad_outputs, **kwargs), inputs)


def _wrapped(grads: Sequence[Any], inputs: Sequence[Any]) -> tuple:
    found = list(grads)
    for place, (grad, x) in enumerate(zip(grads, inputs)):
        if grad is not None and isinstance(x, ShardedTensor):
            sharding = x.sharding._replace(axis=x.sharding.axis + grad.ndim - x.ndim)  # batched gradients have one more
            found[place] = wrap(grad, sharding, label=f"the gradient of {x.label}")
    return tuple(found)


def _grad_of_own_loss(outputs: list[Tensor], inputs: Any, seeds: list[Any], kwargs: dict) -> tuple:
    """Under `layerwise` a backward pass gives a slice the mean over the ranks' losses, but DDP gives each rank the
    gradient of its own. So there is one pass for each rank, in which the others' losses count for nothing."""
    weight = next(x for x in inputs if isinstance(x, ShardedTensor))
    if kwargs.get("create_graph"):
        raise RuntimeError(
            f"Under layerwise=True the gradient of {weight.label} cannot be differentiated again. Use layerwise=False, "
            "or keep the layer whole with `plan={'<its name>': 'replicate'}`."
        )
    group, own = weight.sharding.group, tuple[Any, ...]()
    seeds = [torch.ones_like(out) if seed is None else seed for out, seed in zip(outputs, seeds)]
    for rank in range(group.size):
        options: dict[str, Any] = kwargs | {"retain_graph": rank < group.size - 1 or kwargs.get("retain_graph")}
        scaled = [seed * (rank == group.rank) for seed in seeds]
        grads = _wrapped(torch.autograd.grad(outputs, map_tensors(_graph_tensor, inputs), scaled, **options), inputs)
        grads = tuple(full_tensor(g, "autograd.grad") * group.size if isinstance(g, Proxy) else g for g in grads)
        own = grads if rank == group.rank else own
    return own
