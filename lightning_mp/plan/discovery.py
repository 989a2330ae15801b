"""Finds the linear layers, convolutions and embedding tables of a module from its structure, without running it."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, nn

from lightning_mp._compat.modules import COMPILED_PREFIX, own_parameters
from lightning_mp.init.tensor import Deferred
from lightning_mp.params import four_bit
from lightning_mp.params.linear import requested_style
from lightning_mp.tensor.cut import Cut, aligned, even, tiled, widened
from lightning_mp.tensor.sharded import ShardedParameter, local_tensor

# Saved plans hold this text and printing compares it, so it must not change.
COMPUTED = "its weight is computed (a parametrization or pruning)"
TABLES = (nn.Embedding, nn.EmbeddingBag)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


@dataclass(frozen=True)
class Layer:
    """A weight that may be sharded, with its bias.

    `weight` and `bias` are names from `named_parameters()`, so tied layers have the same ones. A weight with more than
    two axes belongs to a convolution, or is a stack of matrices, such as those of all experts.
    """

    name: str
    weight: str
    bias: str | None
    shape: tuple[int, ...]
    in_axis: int
    out_axis: int
    is_table: bool = False  # For an embedding table, `in_axis` is the vocabulary.
    aliases: tuple[str, ...] = ()  # The names that a glob of the user's `plan` may match.
    requested: str | None = None  # The style of a layer that was built as a column or row parallel layer.
    obstacle: str | None = None  # Why the layer cannot be sharded.
    groups: int | None = None  # Only a convolution has groups.
    by_features: bool = False  # The layer is a table that cannot be sharded by vocabulary.
    stacked: int = 1  # The number of matrices that are concatenated along the first axis.
    packing: int = 1  # How many weights along the inputs share one stored element, and so one rank.

    @property
    def is_plain(self) -> bool:
        """Whether the weight is a matrix that can be sharded along either axis."""
        return len(self.shape) == 2 and not self.by_features

    def axis(self, style: str) -> int | None:
        return {"column": self.out_axis, "row": self.in_axis}.get(style)

    def takes(self, style: str) -> bool:
        return style == "replicate" or not (self.obstacle or (self.by_features and style == "row"))

    def is_cut_by_groups(self, ranks: int) -> bool:
        return self.groups is not None and self.groups >= max(ranks, 2)

    def cut(self, axis: int, ranks: int) -> Cut:
        """Returns the cut of `axis` for a layer that has no partner."""
        if axis == 0 and self.groups is not None and self.is_cut_by_groups(ranks):
            return widened(even(self.groups, ranks), self.shape[0] // self.groups)
        if axis == self.in_axis and self.packing > 1:
            return widened(aligned(self.shape[axis] // self.packing, ranks), self.packing)
        times = self.stacked if axis == 0 else 1
        return tiled(aligned(self.shape[axis] // times, ranks), times)


class _Weight(NamedTuple):
    attribute: str
    bias: Tensor | None
    in_axis: int
    out_axis: int


def can_shard(tensor: Any) -> TypeGuard[nn.Parameter]:
    is_known = type(tensor) in (nn.Parameter, ShardedParameter, Deferred) or four_bit.is_weight(tensor)
    return is_known and tensor.layout == torch.strided


def layer_name(parameter: str) -> str:
    return parameter.removesuffix("weight").rstrip("._") or parameter


def find_layers(root: nn.Module, unshardable: dict[int, str]) -> list[Layer]:
    """Returns the layers of `root`. `unshardable` is the result of `unshardable_tensors(root)`."""
    names = {id(p): name for name, p in root.named_parameters()}
    paths: dict[nn.Module, list[str]] = {}
    for path, module in root.named_modules(remove_duplicate=False):
        paths.setdefault(module, []).append(path)
    layers = []
    for module, known_as in paths.items():
        for attribute, bias, in_axis, out_axis in _weights(module):
            own = [layer_name(f"{path}.{attribute}".lstrip(".")) for path in known_as]
            weight = dict(own_parameters(module).items()).get(attribute)
            shape: tuple[int, ...]
            if weight is None or nn.parameter.is_lazy(weight):
                key, shape = own[0], (getattr(module, "out_features", 0), getattr(module, "in_features", 0))
            else:
                key, shape = names[id(weight)], four_bit.shape_of(weight)
            shards_bias = can_shard(bias) and id(bias) not in unshardable and bias.shape == (shape[out_axis],)
            layer = Layer(
                own[0],
                key,
                names[id(bias)] if shards_bias else None,
                shape,
                in_axis,
                out_axis,
                is_table=isinstance(module, TABLES),
                aliases=tuple({*own, *known_as, *(name.replace(COMPILED_PREFIX, "") for name in own)}),
                requested=requested_style(module),
                obstacle=_obstacle(module, weight, unshardable),
                groups=module.groups if isinstance(module, _CONVOLUTIONS) else None,
                by_features=_is_by_features(module),
                packing=four_bit.weights_per_element(weight) if four_bit.is_weight(weight) else 1,
            )
            layers.append(layer)
    return layers


def _weights(module: nn.Module) -> Iterator[_Weight]:
    own = dict(own_parameters(module).items())  # A scripted module's parameters are not in a real dict.
    weight, bias = own.get("weight"), own.get("bias")
    if isinstance(module, nn.Linear):
        yield _Weight("weight", bias, 1, 0)
    elif isinstance(module, TABLES):
        yield _Weight("weight", None, 0, 1)
    elif isinstance(module, _CONVOLUTIONS):
        yield _Weight("weight", bias, int(not module.transposed), int(module.transposed))
    elif isinstance(module, nn.MultiheadAttention):
        for attribute in ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight"):
            if own.get(attribute) is not None:
                yield _Weight(attribute, own.get("in_proj_bias"), 1, 0)
    elif can_shard(weight) and can_shard(bias) and (weight.ndim, bias.ndim) == (2, 1) and len(bias) in weight.shape:
        out_axis = int(len(bias) == weight.shape[1])
        yield _Weight("weight", bias, 1 - out_axis, out_axis)  # This is a custom linear layer, such as GPT-2's.
    else:  # These may be stacks of matrices. A traced step shows whether they are, and which axis is the input.
        stacks = (name for name, p in own.items() if can_shard(p) and p.ndim == 3 and min(p.shape) > 1)
        yield from (_Weight(name, None, 2, 1) for name in stacks)


def _is_by_features(module: nn.Module) -> bool:
    is_special = isinstance(module, nn.Embedding) and (module.sparse or module.scale_grad_by_freq)
    return is_special or isinstance(module, nn.EmbeddingBag)


def _obstacle(module: nn.Module, weight: Tensor | None, unshardable: dict[int, str]) -> str | None:
    if weight is None:
        return COMPUTED
    if not can_shard(weight):
        return f"its weight is a {type(weight).__name__}"
    if id(weight) in unshardable:
        return unshardable[id(weight)]
    if isinstance(module, TABLES) and module.max_norm is not None:
        return "max_norm rescales entire rows of it in each lookup"
    return None


def unshardable_tensors(root: nn.Module) -> dict[int, str]:
    """Returns why a tensor must stay replicated, by the id of each such tensor."""
    scripted = (module for module in root.modules() if isinstance(module, torch.jit.ScriptModule))
    reasons = dict.fromkeys(_overlapping(root), "its weight shares memory with another tensor")
    packed = {id(m.weight) for m in root.modules() if four_bit.is_layer(m) and _packs_whole_rows(m.weight)}
    reasons |= {
        id(p): "its 4-bit layout is not known"
        for p in root.parameters()
        if four_bit.is_weight(p) and id(p) not in packed
    }
    return reasons | {id(p): "it runs as TorchScript" for module in scripted for p in module.parameters(recurse=False)}


def _packs_whole_rows(weight: Any) -> bool:
    return four_bit.shape_of(weight)[1] % four_bit.weights_per_element(weight) == 0


def _overlapping(root: nn.Module) -> set[int]:
    """Returns the ids of distinct tensors that share memory. Sharding one of them would end the sharing."""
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
