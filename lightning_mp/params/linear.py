"""The classes that sharded Linear layers take on. They compute as `nn.Linear` does: the weight knows its cut."""

from typing import Any

from torch import nn

from lightning_mp._compat.modules import own_parameters
from lightning_mp.params.fsdp.shards import cut_in_replica


class _ParallelLinear(nn.Linear):
    style: str
    stands_in = False  # for a user's nn.Linear, as opposed to a layer that the user built from this class

    def extra_repr(self) -> str:
        sharding = cut_in_replica(self.weight)
        part = "" if sharding is None else f", slice={sharding.cut.ranges_of(sharding.group.rank)}"
        return super().extra_repr() + part

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Copies and pickles are of the user's own class."""
        if not self.stands_in:
            return super().__reduce_ex__(protocol)
        return object.__new__, (nn.Linear,), {k: v for k, v in self.__getstate__().items() if k != "stands_in"}


class ColumnParallelLinear(_ParallelLinear):
    """Each rank holds some output features. Building one in a model asks for that cut."""

    style = "column"


class RowParallelLinear(_ParallelLinear):
    """Each rank holds some input features. Building one in a model asks for that cut."""

    style = "row"


def requested_style(module: nn.Module) -> str | None:
    return module.style if isinstance(module, _ParallelLinear) and not module.stands_in else None


def show_cuts(root: nn.Module, shown: bool = True) -> None:
    """Give each plain Linear layer the class that describes its weight, or without `shown` its own again."""
    for module in root.modules():
        swapped = type(module) in (ColumnParallelLinear, RowParallelLinear) and module.stands_in
        if type(module) is nn.Linear or swapped:
            sharding = cut_in_replica(own_parameters(module).get("weight")) if shown else None
            module.__class__ = (ColumnParallelLinear, RowParallelLinear)[sharding.axis] if sharding else nn.Linear
            vars(module).pop("stands_in", None)
            if sharding:
                vars(module)["stands_in"] = True
