"""Shards the 4-bit Linear layers of bitsandbytes. Nothing here imports that package before the user has.

Each weight is quantised whole, since its scales depend on that. Its packed bytes are then an ordinary sharded
parameter, so checkpoints and every layout serve it as any other. The scales, a thirtieth of its size or an eighth,
stay replicated. A layer dequantises its shard for the product, and again in the backward pass.
"""

import math
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import handle_torch_function

from lightning_mp._compat.dispatch import in_function_mode, in_transform
from lightning_mp._compat.dynamo import breaks_the_graph
from lightning_mp._compat.patches import Patches
from lightning_mp._compat.tensors import is_alias
from lightning_mp.comm.group import Group
from lightning_mp.tensor import cut as cuts
from lightning_mp.tensor.cut import Cut
from lightning_mp.tensor.descriptions import Call, rule
from lightning_mp.tensor.placement import Shard
from lightning_mp.tensor.products import autocast_dtype, autocast_to
from lightning_mp.tensor.redistribute import tracked
from lightning_mp.tensor.sharded import Proxy, ShardedTensor, local_tensor, wrap
from lightning_mp.tensor.swap import become

SETTINGS = ".quant_state.bitsandbytes__"  # follows a weight's name in a state dict, for a tensor that holds JSON
_SOURCE = "_lightning_mp_source"  # an attribute of a meta weight: the function that reads its values


def _bnb() -> Any:
    return sys.modules.get("bitsandbytes")


def is_layer(module: nn.Module) -> bool:
    return _bnb() is not None and isinstance(module, _bnb().nn.Linear4bit) and is_weight(module.weight)


def is_weight(tensor: Any) -> bool:
    """Returns whether it is a 4-bit weight, whether or not it has been quantised or sharded yet."""
    return _bnb() is not None and isinstance(tensor, _bnb().nn.Params4bit)


def shape_of(parameter: Any) -> tuple[int, ...]:
    """Returns the shape of the matrix that a parameter stands for."""
    return tuple(parameter.quant_state.shape if is_weight(parameter) and parameter.bnb_quantized else parameter.shape)


def stored_shape(parameter: Any) -> tuple[int, ...]:
    """Returns a parameter's own shape, or that which it will have once it is quantised."""
    if not is_weight(parameter):
        return tuple(parameter.shape)
    return math.prod(shape_of(parameter)) // weights_per_element(parameter), 1


def weights_per_element(weight: Any) -> int:
    return 2 * weight.quant_storage.itemsize


def packed_cut(weight: Any, axis: int, cut: Cut) -> Cut | None:
    """Returns the cut of the packed column for a cut of the matrix, or None if that would split an element."""
    (rows, columns), unit = shape_of(weight), weights_per_element(weight)
    elements = cut if axis == 0 else cuts.coarsened(cut, unit)
    if elements is None or columns % unit:
        return None
    return cuts.widened(elements, columns // unit) if axis == 0 else cuts.tiled(elements, rows)


# Quantising


def load(weight: Any, read: Callable[[], Tensor]) -> None:
    """Gives a weight unquantised values. One on the meta device reads them when a run starts."""
    if weight.is_meta:
        vars(weight)[_SOURCE] = read
    elif weight.bnb_quantized:
        device, weight.bnb_quantized = weight.device, False
        weight.data = read().to(weight.quant_state.dtype)
        weight.to(device)
    else:
        weight.data.copy_(read())


def load_settings(weight: Any, text: Tensor) -> None:
    """Takes the offset of quantised scales, which is the one setting that depends on a weight's values."""
    if (offset := _bnb().utils.unpack_tensor_to_dict(text).get("nested_offset")) is not None:
        weight.quant_state.offset.fill_(offset)


def quantise(layer: Any, name: str, device: torch.device, group: Group) -> None:
    """Collective. Gives all ranks the first one's quantised weight, with only its scales on `device`."""
    weight = layer.weight
    if isinstance(weight, Proxy):
        return
    if weight.is_meta:
        if _SOURCE not in vars(weight):
            raise ValueError(f"{name} is a 4-bit layer on the meta device. Give it its values with `load_weights`.")
        become(weight, Tensor.as_subclass(vars(weight).pop(_SOURCE)().to(weight.dtype), type(weight)))
    layer.state_dict()  # It undoes the layout that bitsandbytes gives a weight for inference on some CPUs.
    packed, state = weight.to(device).data, weight.quant_state
    scales = [state.absmax, *([state.state2.absmax, state.offset] if state.nested else [])]
    for each in (packed.view(torch.uint8), *scales):
        group.broadcast(each, 0, f"sending rank 0's {name}")
    weight.data = packed.cpu()


# The product


def dequantised(packed: Tensor, state: Any, dtype: torch.dtype) -> Tensor:
    """Returns the matrix, sharded as the packed weight is. It is a torch function."""
    if isinstance(packed, Proxy) or in_function_mode():
        return handle_torch_function(dequantised, [packed] if isinstance(packed, Proxy) else [], packed, state, dtype)
    if packed.is_meta:
        return torch.empty(state.shape, dtype=dtype, device="meta")
    return _bnb().functional.dequantize_4bit(packed.data, state).to(dtype)


@dataclass(slots=True)
class Dequantised:
    packed: Any
    state: Any
    dtype: torch.dtype

    def run(self) -> Any:
        packed, (rows, columns), unit = self.packed, self.state.shape, 2 * self.packed.itemsize
        if not isinstance(packed, ShardedTensor) or columns % unit or not packed.sharding.cut.complete:
            return NotImplemented
        found = cuts.reshaped(packed.sharding.cut, 0, tuple(packed.shape), (rows, columns // unit))
        if found is None:
            return NotImplemented
        shard = Shard(packed.sharding.group, found[0], cuts.widened(found[1], unit) if found[0] else found[1])
        matrix = wrap(self._of_shard(packed.local, shard), shard, label=packed.label)
        matrix.gathers_output = packed.gathers_output
        return matrix

    def _of_shard(self, local: Tensor, shard: Shard) -> Tensor:
        state, functional = self.state, _bnb().functional
        shape = shard.shape_of(state.shape, shard.group.rank)
        if local.is_meta:
            return torch.empty(shape, dtype=self.dtype, device="meta")
        scales = state.absmax
        if state.nested:
            scales = (functional.dequantize_blockwise(scales, state.state2) + state.offset).float()
        # A run is as many adjacent weights as are sure to have one scale and one owner.
        run = math.gcd(state.blocksize, state.shape[1], shard.cut.block if shard.axis else 0)
        scales = scales.repeat_interleave(state.blocksize // run)[: state.shape.numel() // run].view(state.shape[0], -1)
        scales = (shard._replace(cut=cuts.coarsened(shard.cut, run)) if shard.axis else shard).take(scales)  # type: ignore[arg-type]

        def unpack(absmax: Tensor, dtype: torch.dtype) -> Tensor:
            options = {"blocksize": state.blocksize, "quant_type": state.quant_type, "code": state.code}
            own = functional.QuantState(absmax.contiguous(), torch.Size(shape), dtype=dtype, **options)
            return functional.dequantize_4bit(local.contiguous(), own)  # The kernel ignores strides.

        if run == state.blocksize:
            return unpack(scales.flatten(), state.dtype).to(self.dtype)
        codes = unpack(scales.new_ones(-(-math.prod(shape) // state.blocksize)), torch.float32)
        return codes.view(*scales.shape, run).mul_(scales[..., None]).view(shape).to(state.dtype).to(self.dtype)


@rule(dequantised)
def _dequantised(call: Call, *args: Any) -> Dequantised:
    return Dequantised(*args)


def _saving_no_matrix(matrix: Tensor, again: Callable[[], Tensor]) -> AbstractContextManager:
    """Has autograd call `again` in the backward pass, in place of keeping the matrix."""
    held = [local_tensor(matrix)]

    def pack(saved: Tensor) -> Callable[[], Tensor]:
        if not is_alias(saved, held[0]):
            return saved.detach().detach
        geometry = saved.shape, saved.stride(), saved.storage_offset()
        return lambda: local_tensor(again()).as_strided(*geometry)

    scope = Patches()
    scope.on_undo(held.clear)  # The graph keeps the hooks.
    scope.enter(torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed()))
    return scope


@breaks_the_graph
def _product(layer: Any, x: Tensor) -> Tensor:
    """Does what `Linear4bit.forward` does, through the rule for `F.linear`."""
    if not layer.compute_type_is_set:
        layer.set_compute_type(x)
        layer.compute_type_is_set = True
    given, x, bias, weight = x.dtype, x.to(layer.compute_dtype or x.dtype), layer.bias, layer.weight
    if bias is not None and bias.dtype != x.dtype:
        bias.data = bias.data.to(x.dtype)
    state, dtype = weight.quant_state, autocast_to(x.new_zeros(0), autocast_dtype(x)).dtype
    matrix = dequantised(weight, state, dtype)
    keeps_nothing = not tracked(x) or in_transform()
    with nullcontext() if keeps_nothing else _saving_no_matrix(matrix, lambda: dequantised(weight, state, dtype)):
        return F.linear(x, matrix, bias).to(given)


def run_on_shards(patches: Patches, layers: list[Any]) -> None:
    """Until `patches` end, leads the layers' products through the rules wherever a tensor is sharded or traced."""

    def wrapper(usual: Callable) -> Callable:
        def forward(self: Any, x: Tensor) -> Tensor:
            is_ours = isinstance(self.weight, Proxy) or (self in known and (isinstance(x, Proxy) or in_function_mode()))
            return _product(self, x) if is_ours else usual(self, x)

        return forward

    known = set(layers)
    patches.replace(_bnb().nn.Linear4bit, "forward", wrapper)
    for layer in layers:  # Otherwise evaluation would give a replicated weight a layout that cannot be sharded.
        patches.set(layer, "support_avx512bf16_for_cpu", False)
