"""The meshes that `advise` and `"auto"` compare, and the strategy's arguments that select each."""

from dataclasses import replace
from typing import Any, NamedTuple, Self

from lightning_mp.run.config import Config

Options = tuple[str, ...]  # The strategy's flags that are switched on in addition to the user's.
MESH_ARGUMENTS = ("model_parallel_size", "data_parallel_size", "layerwise", "context_parallel")


class MeshShape(NamedTuple):
    model_size: int
    data_size: int
    layerwise: bool = False
    context_parallel: bool = False

    @classmethod
    def of_mode(cls, mode: str, model_size: int, data_size: int) -> Self:
        return cls(model_size, data_size, mode == "layerwise", mode == "context")

    @property
    def mode(self) -> str:
        """The name of its file in `configs/parallelism`."""
        if self.layerwise or self.context_parallel:
            return "layerwise" if self.layerwise else "context"
        return "data" if self.model_size == 1 else "model" if self.data_size == 1 else "hybrid"

    @property
    def ranks_per_batch(self) -> int:
        """The number of ranks that work on the same samples."""
        return 1 if self.layerwise else self.model_size

    @property
    def parts(self) -> int:
        """The number of parts into which the global batch is split."""
        return self.data_size * self.model_size // self.ranks_per_batch

    @property
    def arguments(self) -> dict[str, Any]:
        """The strategy's arguments that select it, given the number of devices."""
        flags = [name for name in ("layerwise", "context_parallel") if getattr(self, name)]
        return {"model_parallel_size": self.model_size} | dict.fromkeys(flags, True)

    def configure(self, config: Config, options: Options) -> Config:
        on: dict[str, Any] = dict.fromkeys(options, True)
        return replace(config, layerwise=self.layerwise, context_parallel=self.context_parallel, **on)

    def is_wider_than(self, other: Self) -> bool:
        """Returns whether it splits samples as `other` does, and has a larger tensor-parallel group."""
        is_same_kind = (self.layerwise, self.context_parallel) == (other.layerwise, other.context_parallel)
        return is_same_kind and self.model_size > other.model_size


def all_meshes(devices: int) -> list[MeshShape]:
    plain = [MeshShape(size, devices // size) for size in range(1, devices + 1) if devices % size == 0]
    layerwise = [mesh._replace(layerwise=True) for mesh in plain[1:]]
    return plain + layerwise + [mesh._replace(context_parallel=True) for mesh in plain[1:]]


def meshes_for(config: Config, devices: int) -> list[MeshShape]:
    """Returns the meshes that "auto" may choose. It may turn on context parallelism, which changes no batch."""
    meshes = [mesh for mesh in all_meshes(devices) if mesh.model_size == 1 or mesh.layerwise == config.layerwise]
    return [mesh for mesh in meshes if mesh.model_size == 1 or mesh.context_parallel >= config.context_parallel]
