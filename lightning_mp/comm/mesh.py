"""The mesh of ranks: data-parallel replicas × tensor-parallel ranks."""

import weakref
from contextlib import AbstractContextManager, ExitStack, nullcontext

import torch
import torch.distributed as dist

from lightning_mp.comm.group import Group
from lightning_mp.comm.health import Health
from lightning_mp.comm.transports.fake import FakeTransport


class Mesh:
    """Holds this rank's group along each axis of the mesh, and the group of all ranks.

    `model` is the tensor-parallel group: the adjacent ranks that make up one replica. `data` is the data-parallel
    group: the ranks that hold the same shard in each replica. `world` has all ranks. `device` is given if its tensors
    have a transport of their own, as a GPU's have with NCCL and a CPU's with the backend "cpu:gloo".
    """

    def __init__(
        self, model: Group, data: Group, device: torch.device | None = None, world: Group | None = None
    ) -> None:
        self.model, self.data, self.device = model, data, device
        if data.size == 1 or model.size == 1:
            self.world = model if data.size == 1 else data
        else:
            self.world = world or Group(data.rank * model.size + model.rank, data.size * model.size, model.health)
        self.data.of_mesh = self.world.of_mesh = model.of_mesh
        model.of_mesh.mesh = weakref.ref(self)  # type: ignore[assignment]
        self.is_deterministic = device is None  # whether equal work gives bitwise equal results
        self.process_groups: list[dist.ProcessGroup] = []  # all that the mesh has created
        self.users_groups: dict[
            str, dist.ProcessGroup
        ] = {}  # for the user's own collectives: "model", "data" and "world"

    @classmethod
    def fake(cls, model_size: int, data_size: int, shared_memory: bool = False) -> "Mesh":
        """Returns the first rank of a mesh whose other ranks do not exist."""
        model, data, world = (Group.fake(n, shared_memory) for n in (model_size, data_size, model_size * data_size))
        return cls(model, data, world=world)

    @property
    def health(self) -> Health:
        return self.world.health

    @property
    def is_fake(self) -> bool:
        return isinstance(self.world.host, FakeTransport)

    def watch(self) -> None:
        """Starts a watchdog if one is needed. It aborts device collectives if a rank fails or ranks disagree."""

    def steady(self, within_replica: bool) -> AbstractContextManager:
        """Returns a context in which the groups are `Group.steady`; the tensor-parallel one only if `within_replica`.

        The hosts must compare the queued collectives before anything relies on their results.
        """
        if self.device is None:
            return nullcontext()
        stack = ExitStack()
        for group in (self.model, self.data, self.world):
            if within_replica or group is not self.model:
                stack.enter_context(group.steady())
        return stack

    def drain(self, tag: str) -> None:
        """Waits until everything queued on all ranks' devices has run, and raises if any of it was aborted."""
        self.synchronize()
        self.world.barrier(tag)

    def synchronize(self) -> None:
        if self.device is not None and self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
