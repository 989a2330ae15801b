"""The values inside a feed-forward block, where a column layer's output stays sharded by features until a row layer.

No rank can read such a value without the others. So it is only given to code that is known to pass it to nothing but
`FUNCTIONS`, `METHODS` and arithmetic operators, in the same way on all ranks. `feed_forward.py` finds that code.
"""

from collections.abc import Callable
from functools import partial, partialmethod
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from lightning_mp.layerwise import layers
from lightning_mp.layerwise.layers import Samples
from lightning_mp.params.placement import is_data_sharded
from lightning_mp.params.weight_store import store_of
from lightning_mp.tensor import fused_dropout
from lightning_mp.tensor.descriptions import describe, functions, probe
from lightning_mp.tensor.placement import Shard
from lightning_mp.tensor.rules import pointwise
from lightning_mp.tensor.rules.dense import Dense
from lightning_mp.tensor.sharded import ShardedTensor

ARITHMETIC = ("add", "sub", "mul", "truediv", "pow")
_OPERATORS = [f"__{side}{name}__" for name in ARITHMETIC for side in ("", "r", "i")] + ["__neg__"]
# `clone` is left out, since its memory format refers to the axes of the original tensor.
_NAMES = [name + suffix for name in pointwise.NAMES if name != "clone" for suffix in ("", "_")]
METHODS = frozenset(name for name in _NAMES if hasattr(Tensor, name))
_POINTWISE = frozenset(functions(" ".join(_NAMES + _OPERATORS)))
FUNCTIONS = _POINTWISE | {F.linear, F.dropout}


class Hidden:
    """A placeholder for a tensor with this rank's samples. `block` is the checksum of the block that it is in.

    Without `features`, `local` is that tensor. With them, it is a matrix of all `samples` and this rank's features.
    """

    def __init__(
        self, local: Tensor, block: int, features: Shard | None = None, samples: Samples | None = None
    ) -> None:
        self.local, self.block, self.features, self.samples = local, block, features, samples

    def own_samples(self) -> Tensor:
        """Returns this rank's samples. A value that is sharded by features is first redistributed, collectively."""
        if self.features is not None and self.samples is not None:
            self.local = self.samples.collect(self.local, self.features, "a value in a feed-forward block")
            self.features = self.samples = None
        return self.local

    def like(self, local: Tensor) -> "Hidden":
        return Hidden(local, self.block, self.features, self.samples)

    @classmethod
    def __torch_function__(cls, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> "Hidden":
        special = _SPECIAL.get(func)
        result = None if special is None else special(*args, **kwargs or {})
        return _call(func, args, kwargs or {}) if result is None else result

    def __getattr__(self, name: str) -> Callable:
        if name not in METHODS:
            raise AttributeError(
                f"A value between paired layers has no {name!r}, since no rank has all of it. "
                "To read it, put a forward hook on one of the layers: then they do not pair."
            )
        return partial(_method, self, name)


def _method(x: Hidden, name: str, *args: Any, **kwargs: Any) -> Hidden:
    return _call(getattr(Tensor, name), (x, *args), kwargs)


for _name in _OPERATORS:
    setattr(Hidden, _name, partialmethod(_method, _name))


def _call(func: Callable, args: tuple, kwargs: dict) -> Hidden:
    """Runs a pointwise call on the local features if its operands are sharded alike, and any other on own samples."""
    operands = [each for each in (*args, *kwargs.values()) if isinstance(each, (Hidden, Tensor))]
    hidden = [each for each in operands if isinstance(each, Hidden)]
    are_sharded_alike = len(hidden) == len(operands) and len({(each.features, each.samples) for each in hidden}) == 1
    if not (are_sharded_alike and func in _POINTWISE):
        for each in hidden:
            each.own_samples()

    def local(value: Any) -> Any:
        return value.local if isinstance(value, Hidden) else value

    result = func(*map(local, args), **{name: local(value) for name, value in kwargs.items()})
    edited = [each for each in hidden if each.local is result]
    return edited[0] if edited else hidden[0].like(result)


def _linear(input: Any, weight: Any, bias: Any = None) -> Hidden | None:
    """Runs a column or a row layer as half of a pair. Returns None if the layer cannot pair."""
    if not isinstance(input, Hidden) or not isinstance(weight, ShardedTensor) or isinstance(bias, Hidden):
        return None
    if weight.context.undecided is not None:
        return weight.context.undecided.decide(partial(_linear, input, weight, bias), "linear", weight)
    if not weight.context.in_lockstep:
        return None
    if is_data_sharded(weight) or is_data_sharded(bias):

        def on_gathered(weight: Any, bias: Any) -> Hidden | None:
            return None if is_data_sharded(bias) else _linear(input, weight, bias)

        return store_of(weight.context).with_weights(on_gathered, weight, bias)
    if weight.sharding.axis == 0:
        dense = describe(F.linear, (input.own_samples(), weight, bias), {})
        return _column(dense, weight, input.block) if isinstance(dense, Dense) else None
    if input.samples is None or input.features != layers.features_of(weight):
        return None
    dense = describe(F.linear, (probe(weight.shape[1:]), weight, bias), {})
    if not isinstance(dense, Dense):
        return None
    return Hidden(layers.row_product(dense, weight, input.samples, input.local), input.block)


def _column(dense: Dense, weight: ShardedTensor, block: int) -> Hidden:
    """Runs a column layer. It pairs only if all ranks are in the same block, which a hook on one rank prevents."""
    samples = Samples.of(dense.x, weight, block)
    has_partner = not weight.gathers_output and (dense.bias is None or layers.has_sharded_bias(dense, weight))
    if has_partner and set(samples.blocks) == {block}:
        return Hidden(layers.column_product(dense, weight, samples), block, layers.features_of(weight), samples)
    return Hidden(layers.column(dense, weight, samples), block)


def _dropout(x: Hidden, p: Any, training: Any, inplace: Any) -> Hidden | None:
    """Each rank draws the mask for its own samples, as under DDP, and the masks are redistributed by features."""
    if x.features is None or x.samples is None or not isinstance(p, (int, float)) or not isinstance(training, bool):
        return None
    if not (training and 0 < p < 1):  # No random numbers are drawn.
        result = F.dropout(x.local, p, training, inplace)
    else:
        ones = x.local.new_ones(*x.samples.own_shape, x.features.cut.size)
        keep = x.samples.distribute(F.dropout(ones, p, True, inplace).bool(), x.features, "the mask of a dropout")
        if fused_dropout.serves(x.local) and not inplace:  # Only the fused kernel scales without rounding first.
            result = (x.local * keep).mul_(1 / (1 - p))
        else:
            factors = keep.to(x.local.dtype).div_(1 - p)
            result = x.local.mul_(factors) if inplace else x.local * factors
    return x if result is x.local else x.like(result)


# Where one of these returns None, the call runs as any other does.
_SPECIAL: dict[Callable, Callable[..., Hidden | None]] = {F.linear: _linear, F.dropout: _dropout}
