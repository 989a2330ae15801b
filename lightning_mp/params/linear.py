"""The classes that sharded Linear layers take on. They compute as `nn.Linear` does, since the weight is sharded."""

from typing import Any

from torch import nn

from lightning_mp._compat.modules import own_parameters
from lightning_mp.params.placement import cut_in_replica


class _ParallelLinear(nn.Linear):
    style: str
    is_swapped = False  # True if this was a plain nn.Linear, and False if the user built it from this class

    def extra_repr(self) -> str:
        sharding = cut_in_replica(self.weight)
        ranges = "" if sharding is None else f", shard={sharding.cut.ranges_of(sharding.group.rank)}"
        return super().extra_repr() + ranges

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Copies and pickles the layer as the class that the user built."""
        if not self.is_swapped:
            return super().__reduce_ex__(protocol)
        return object.__new__, (nn.Linear,), {k: v for k, v in self.__getstate__().items() if k != "is_swapped"}


class ColumnParallelLinear(_ParallelLinear):
    """Each rank holds some output features. Building one in a model requests that style."""

    style = "column"


class RowParallelLinear(_ParallelLinear):
    """Each rank holds some input features. Building one in a model requests that style."""

    style = "row"


def requested_style(module: nn.Module) -> str | None:
    return module.style if isinstance(module, _ParallelLinear) and not module.is_swapped else None


def show_cuts(root: nn.Module, shown: bool = True) -> None:
    """Gives each plain Linear layer the class that describes its weight's sharding. `shown=False` undoes that."""
    for module in root.modules():
        swapped = type(module) in (ColumnParallelLinear, RowParallelLinear) and module.is_swapped
        if type(module) is nn.Linear or swapped:
            sharding = cut_in_replica(own_parameters(module).get("weight")) if shown else None
            module.__class__ = (ColumnParallelLinear, RowParallelLinear)[sharding.axis] if sharding else nn.Linear
            vars(module).pop("is_swapped", None)
            if sharding:
                vars(module)["is_swapped"] = True
