"""The meshes that `advise` and `"auto"` compare, and the strategy's arguments that select each."""

from dataclasses import replace
from typing import Any, NamedTuple, Self

from lightning_mp.run.config import Config

Options = tuple[str, ...]  # The strategy's flags that are switched on in addition to the user's.
MESH_ARGUMENTS = ("model_parallel_size", "data_parallel_size", "layerwise")


class MeshShape(NamedTuple):
    model_size: int
    data_size: int
    layerwise: bool = False

    @classmethod
    def of_mode(cls, mode: str, model_size: int, data_size: int) -> Self:
        return cls(model_size, data_size, mode == "layerwise")

    @property
    def mode(self) -> str:
        """The name of its file in `configs/parallelism`."""
        if self.layerwise:
            return "layerwise"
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
        return {"model_parallel_size": self.model_size} | ({"layerwise": True} if self.layerwise else {})

    def configure(self, config: Config, options: Options) -> Config:
        on: dict[str, Any] = dict.fromkeys(options, True)
        return replace(config, layerwise=self.layerwise, **on)

    def is_wider_than(self, other: Self) -> bool:
        """Returns whether it splits samples as `other` does, and has a larger tensor-parallel group."""
        return self.layerwise == other.layerwise and self.model_size > other.model_size


def all_meshes(devices: int) -> list[MeshShape]:
    plain = [MeshShape(size, devices // size) for size in range(1, devices + 1) if devices % size == 0]
    return plain + [mesh._replace(layerwise=True) for mesh in plain[1:]]


def meshes_for(config: Config, devices: int) -> list[MeshShape]:
    """Returns the meshes that differ from `config` only in their sizes."""
    return [mesh for mesh in all_meshes(devices) if mesh.model_size == 1 or mesh.layerwise == config.layerwise]
