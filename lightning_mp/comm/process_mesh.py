"""Connects a mesh of real processes, and reconnects it after a failure."""

import secrets
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from lightning_mp._compat.distributed import abort_and_forget, default_store
from lightning_mp.comm import process_groups
from lightning_mp.comm.group import Group
from lightning_mp.comm.health import Health, RankError
from lightning_mp.comm.mesh import Mesh
from lightning_mp.comm.store import limit_waiting
from lightning_mp.comm.transports import shared_memory
from lightning_mp.comm.transports.base import Transport
from lightning_mp.comm.transports.gloo import Gloo
from lightning_mp.comm.transports.torch_distributed import TorchDistributed
from lightning_mp.comm.watchdog import Watchdog


class _Job:
    """The meshes on one default process group. They outlive a run, since tensors may stay sharded over them."""

    def __init__(self) -> None:
        name = [secrets.token_hex(8)]  # the store may hold the keys of an attempt that has failed
        dist.broadcast_object_list(name)
        self._name, self._connections = name[0], 0
        self.meshes: dict[tuple, ProcessMesh] = {}
        self.start_afresh()

    def start_afresh(self) -> None:
        """Switches to unused keys in the store, and to a `Health` that knows of no failure."""
        self._connections += 1
        self.prefix = f"lightning_mp/{self._name}/{self._connections}"
        self.health = Health(dist.PrefixStore(self.prefix, default_store()), dist.get_rank(), dist.get_world_size())


_jobs: weakref.WeakKeyDictionary[dist.ProcessGroup, _Job] = weakref.WeakKeyDictionary()


def current_health() -> Health:
    """Returns the `Health` of the default process group's meshes, or a new one if it has no mesh yet."""
    assert dist.group.WORLD is not None
    job = _jobs.get(dist.group.WORLD)
    return Health(default_store(), dist.get_rank(), dist.get_world_size()) if job is None else job.health


class ProcessMesh(Mesh):
    """A mesh of the processes of torch.distributed's default group."""

    def __init__(
        self, job: _Job, model_size: int, node: int, timeout: timedelta, use_shared_memory: bool, device: torch.device
    ) -> None:
        rank, size = dist.get_rank(), dist.get_world_size()
        model = Group(rank % model_size, model_size, job.health)
        data = Group(rank // model_size, size // model_size, job.health)
        backend = dist.get_backend()
        is_all_gloo = backend == "gloo" or (backend == "fake" and device.type == "cpu")
        super().__init__(model, data, None if is_all_gloo else device)
        self.is_deterministic &= device.type == "cpu"
        self._job, self._timeout, self._node, self._use_shared_memory = job, timeout, node, use_shared_memory
        self.notice: str | None = None  # why ranks of one host do not use shared memory
        self._segments: list[shared_memory.SharedMemory] = []
        self._named: dict[str, Group] = {}  # the groups with more than one rank, by their key in the store
        self._watchdog: Watchdog | None = None

    @property
    def health(self) -> Health:
        return self._job.health

    @classmethod
    def shared(
        cls, model_size: int, node: int, timeout: timedelta, use_shared_memory: bool, device: torch.device
    ) -> "ProcessMesh":
        """Returns the mesh that an earlier Trainer of this process built with these settings, or builds one.

        After a failure all meshes get new connections. Their `Group`s stay, so tensors that are still sharded keep
        working.
        """
        assert dist.group.WORLD is not None
        limit_waiting(default_store(), timeout)
        job = _jobs.get(dist.group.WORLD)
        if job is None:
            job = _jobs[dist.group.WORLD] = _Job()
        for mesh in job.meshes.values():
            mesh.stop_watching()
            mesh._set_timeout(timeout)
        if job.meshes and (job.health.broken or job.health.aborted()):
            if job.health.store.error is not None:
                raise RankError(f"Rank 0 is gone, so the job must be started again ({job.health.why_store_is_lost()})")
            for mesh in job.meshes.values():
                mesh._disconnect()
            job.start_afresh()
            for mesh in job.meshes.values():
                mesh._connect()
        key = (model_size, node, use_shared_memory, device.type)
        if key not in job.meshes:
            for mesh in job.meshes.values():  # in a hook of another run, a rank may still need the others' shards
                mesh.world.barrier("making another mesh")
            job.meshes[key] = cls(job, model_size, node, timeout, use_shared_memory, device)
            job.meshes[key]._connect()
        return job.meshes[key]

    def watch(self) -> None:
        if self.device is not None and self._named and self._watchdog is None:
            self._watchdog = Watchdog(self.health, self._named, self.device)

    def stop_watching(self) -> None:
        watchdog, self._watchdog = self._watchdog, None
        if watchdog is not None:
            watchdog.stop()

    def recover(self, cause: str) -> None:
        """Handles an exception. The mesh stays usable if all ranks have raised and have queued the same collectives."""
        if self.health.recover(cause) and self.device is not None:
            with suppress(RankError):
                self.world.barrier("stopping after an exception")

    def _set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout
        for process_group in self.process_groups:
            process_group.set_timeout(timeout)
        for segment in self._segments:
            segment.timeout = timeout.total_seconds()

    def _connect(self) -> None:
        size, width = self.world.size, self.model.size
        self.notice = None
        try:
            self._join(self.model, "model", [range(r, r + width) for r in range(0, size, width)])
            self._join(self.data, "data", [range(r, size, width) for r in range(width)])
            if self.world not in (self.model, self.data):
                self._join(self.world, "world", [range(size)], within=(self.model, self.data))
        except BaseException:
            self.health.broken = True
            raise

    def _disconnect(self) -> None:
        for group in (self.model, self.data, self.world):
            group.disconnect()
        self.users_groups.clear()
        while self._segments:
            self._segments.pop().close()
        while self.process_groups:
            last_reference = [self.process_groups.pop()]
            abort_and_forget(last_reference[0])
            # gloo's destructor waits for an unfinished collective until the other ranks have closed their ends.
            threading.Thread(target=last_reference.clear, daemon=True).start()

    def _join(self, group: Group, name: str, partition: Sequence[range], within: Sequence[Group] = ()) -> None:
        """Creates the process groups and transports of `group`, which is this rank's part of `partition`."""
        members = next(ranks for ranks in partition if self.world.rank in ranks)
        path = f"{list(self._job.meshes.values()).index(self)}/{name}/{members[0]}"
        title = f"{self._job.prefix}/{path}"
        process_group = self.users_groups[name] = process_groups.for_tensors(title, partition, members, self._timeout)
        self.process_groups.append(process_group)
        if group is self.world:
            self.users_groups["world"] = process_group
        if len(members) == 1:
            group.connect(self.health)
            return
        self._named[path] = group
        devices: Transport
        if self.device is None:
            host = devices = Gloo(process_group, self.health, path)
        else:  # the hosts compare headers over a gloo group of their own
            self.process_groups.append(process_groups.for_hosts(f"{title}/hosts", members, self._timeout))
            host = Gloo(self.process_groups[-1], self.health, path)
            devices = TorchDistributed(process_group, self.health)
        group.connect(self.health, process_group, host)
        faster = self._attach(group, members) if self._use_shared_memory else None
        group.connect(self.health, process_group, faster or host, devices, self.device, within)

    def _attach(self, group: Group, members: range) -> Transport | None:
        """Returns a shared-memory transport for the group, or None unless all of its ranks can use one."""
        tag = "setting up shared memory"
        if not group.all_equal(self._node, tag):
            return None
        segment, transport, problem = None, None, shared_memory.unsupported()
        if group.rank == 0 and not problem:
            try:
                segment = shared_memory.create_segment(group.size)
            except OSError as error:
                problem = str(error)
        address = group.broadcast_object(segment and shared_memory.address_of(segment), 0, tag)
        if address and not problem:
            try:
                segment, seconds = segment or shared_memory.open_segment(*address), self._timeout.total_seconds()
                transport = shared_memory.SharedMemory(segment, group.rank, members, self.health, seconds)
                self._segments.append(transport)
            except OSError as error:
                problem = str(error)
        problem = next(filter(None, group.gather_objects(problem, tag)), None)
        self.notice = self.notice or problem
        return None if problem else transport
