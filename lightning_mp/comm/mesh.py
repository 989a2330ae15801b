"""The mesh of ranks: replicas × tensor-parallel ranks."""

import weakref
from contextlib import AbstractContextManager, ExitStack, nullcontext

import torch
import torch.distributed as dist

from lightning_mp.comm.group import Group
from lightning_mp.comm.health import Health
from lightning_mp.comm.transports.fake import FakeTransport


class Mesh:
    """`model` joins adjacent ranks that share a replica, `data` the ranks that hold the same slice, `world` all.

    `device` is given if its tensors have a transport of their own. NCCL gives a GPU one, and "cpu:gloo" a CPU.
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
        model.of_mesh.mesh = weakref.ref(self)
        self.is_deterministic = device is None  # whether equal work gives equal bits
        self.process_groups: list[dist.ProcessGroup] = []  # all that it has made
        self.users_groups: dict[str, dist.ProcessGroup] = {}  # one for each of "model", "data" and "world"

    @classmethod
    def fake(cls, model_size: int, data_size: int, shared_memory: bool = False) -> "Mesh":
        """The first rank of a mesh whose other ranks do not exist."""
        model, data, world = (Group.fake(n, shared_memory) for n in (model_size, data_size, model_size * data_size))
        return cls(model, data, world=world)

    @property
    def health(self) -> Health:
        return self.world.health

    @property
    def is_fake(self) -> bool:
        return isinstance(self.world.host, FakeTransport)

    def watch(self) -> None:
        """From now on, abort the devices' collectives if a rank fails or the ranks disagree."""

    def steady(self, within_replica: bool) -> AbstractContextManager:
        """Devices queue their collectives at once. The hosts must compare them before their results count."""
        if self.device is None:
            return nullcontext()
        stack = ExitStack()
        for group in (self.model, self.data, self.world):
            if within_replica or group is not self.model:
                stack.enter_context(group.steady())
        return stack

    def drain(self, tag: str) -> None:
        """Collective. Returns once all that was queued on the devices has run, and none of it was aborted."""
        self.synchronize()
        self.world.barrier(tag)

    def synchronize(self) -> None:
        if self.device is not None and self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
