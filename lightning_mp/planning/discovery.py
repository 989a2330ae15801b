"""The dense layers and tables of a module, as far as its structure shows them."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from lightning_mp._compat.modules import COMPILED_PREFIX, own_parameters
from lightning_mp.parallel.deferred.tensor import Deferred
from lightning_mp.parallel.linear import requested_style
from lightning_mp.tensor.sharded import ShardedParameter, local_tensor


@dataclass(frozen=True)
class Layer:
    """`weight` and `bias` are names from `named_parameters()`, so tied layers have the same ones."""

    name: str
    weight: str
    bias: str | None
    shape: tuple[int, ...]
    in_axis: int
    out_axis: int
    is_table: bool = False  # its inputs are its vocabulary
    aliases: tuple[str, ...] = ()  # the names that a glob may match
    requested: str | None = None
    obstacle: str | None = None  # why it cannot be sharded

    def axis(self, style: str) -> int | None:
        return {"column": self.out_axis, "row": self.in_axis}.get(style)


def can_shard(tensor: Any) -> TypeGuard[nn.Parameter]:
    return type(tensor) in (nn.Parameter, ShardedParameter, Deferred) and tensor.layout == torch.strided


def layer_name(parameter: str) -> str:
    return parameter.removesuffix("weight").rstrip("._") or parameter


def find_layers(root: nn.Module, pinned: dict[int, str]) -> list[Layer]:
    """`pinned` is `must_stay_whole(root)`."""
    names = {id(p): name for name, p in root.named_parameters()}
    paths: dict[nn.Module, list[str]] = {}
    for path, module in root.named_modules(remove_duplicate=False):
        paths.setdefault(module, []).append(path)
    layers = []
    for module, known_as in paths.items():
        for attribute, bias, out_axis in _matrices(module):
            own = [layer_name(f"{path}.{attribute}".lstrip(".")) for path in known_as]
            aliases = tuple({*own, *known_as, *(name.replace(COMPILED_PREFIX, "") for name in own)})
            weight, is_table = dict(own_parameters(module).items()).get(attribute), isinstance(module, nn.Embedding)
            obstacle = _obstacle(module, weight, pinned)
            shape: tuple[int, ...]
            if weight is None or nn.parameter.is_lazy(weight):
                key, shape = own[0], (getattr(module, "out_features", 0), getattr(module, "in_features", 0))
            else:
                key, shape = names[id(weight)], tuple(weight.shape)
            shards_bias = can_shard(bias) and id(bias) not in pinned and bias.shape == (shape[out_axis],)
            bias_name = names[id(bias)] if shards_bias else None
            axes, style = (1 - out_axis, out_axis), requested_style(module)
            layers.append(Layer(own[0], key, bias_name, shape, *axes, is_table, aliases, style, obstacle))
    return layers


def _matrices(module: nn.Module) -> Iterator[tuple[str, Tensor | None, int]]:
    """The attribute of each matrix, its bias, and its axis of output features."""
    own = dict(own_parameters(module).items())  # a scripted module's table is no dict
    weight, bias = own.get("weight"), own.get("bias")
    if isinstance(module, nn.Linear):
        yield "weight", bias, 0
    elif isinstance(module, nn.Embedding):
        yield "weight", None, 1
    elif isinstance(module, nn.MultiheadAttention):
        for attribute in ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight"):
            if own.get(attribute) is not None:
                yield attribute, own.get("in_proj_bias"), 0
    elif can_shard(weight) and can_shard(bias) and (weight.ndim, bias.ndim) == (2, 1) and len(bias) in weight.shape:
        yield "weight", bias, int(len(bias) == weight.shape[1])  # a dense layer of one's own


def _obstacle(module: nn.Module, weight: Tensor | None, pinned: dict[int, str]) -> str | None:
    if weight is None:
        return "its weight is computed (a parametrization or pruning)"
    if not can_shard(weight):
        return f"its weight is a {type(weight).__name__}"
    if id(weight) in pinned:
        return pinned[id(weight)]
    if isinstance(module, nn.Embedding) and (module.sparse or module.max_norm or module.scale_grad_by_freq):
        return "it uses sparse, max_norm or scale_grad_by_freq"
    return None


def must_stay_whole(root: nn.Module) -> dict[int, str]:
    """Why, by the id of each such tensor."""
    scripted = (module for module in root.modules() if isinstance(module, torch.jit.ScriptModule))
    reasons = dict.fromkeys(_overlapping(root), "its weight shares memory with another tensor")
    return reasons | {id(p): "it runs as TorchScript" for module in scripted for p in module.parameters(recurse=False)}


def divisible(root: nn.Module) -> dict[str, nn.Parameter]:
    """The parameters that the replicas can divide, by name."""
    pinned = set(must_stay_whole(root))
    for module in root.modules():
        is_table = isinstance(module, (nn.Embedding, nn.EmbeddingBag))
        # cuDNN keeps a recurrent layer's weights in one buffer, and `max_norm` edits the rows of a replica's samples.
        if isinstance(module, nn.RNNBase) or (is_table and (module.sparse or module.max_norm)):
            pinned.update(map(id, module.parameters()))
    named = ((name, p) for name, p in root.named_parameters() if can_shard(p) and id(p) not in pinned)
    return {name: p for name, p in named if p.is_floating_point() or p.is_complex()}


def _overlapping(root: nn.Module) -> set[int]:
    """Ids of distinct tensors that share memory. Slicing one of them would part them."""
    attributes = (value for module in root.modules() for value in vars(module).values())
    tensors = {id(t): t for t in chain(root.parameters(), root.buffers(), attributes)}
    spans = []
    for key, tensor in tensors.items():
        if (can_shard(tensor) or type(tensor) is Tensor) and tensor.layout == torch.strided and not tensor.is_nested:
            local = local_tensor(tensor)
            if local.numel() and not local.is_meta and local.grad_fn is None:
                reach = sum((size - 1) * stride for size, stride in zip(local.shape, local.stride())) + 1
                spans.append((local.data_ptr(), local.data_ptr() + reach * local.element_size(), key))
    found, end, last = set(), 0, 0
    for start, stop, key in sorted(spans):
        if start < end:
            found |= {key, last}
        if stop > end:
            end, last = stop, key
    return found
