"""Frees a rank whose device is stuck in a collective that the other ranks will never join.

NCCL only queues a collective. The host blocks later, in some read from the device, where none of our code runs. So a
thread watches for failures and aborts the communicators. The read then returns, and the next collective raises.
"""

import threading
from collections.abc import Sequence
from contextlib import suppress

import torch
import torch.distributed as dist

from lightning_mp.comm.group import Group
from lightning_mp.comm.health import Health, RankError

LOOK_SECONDS = 1.0
_ABORT_SECONDS = 30.0  # after this the error is raised even if the abort has not returned
# A stall is usually harmless, and all ranks share the store. So headers are compared at these polls, then every tenth.
_POLLS_BEFORE_COMPARING = (2, 3, 5)


def abort(process_groups: Sequence[dist.ProcessGroup], device: torch.device) -> None:
    """Aborts the process groups concurrently, since aborting one communicator may wait for a kernel of another."""

    def abort_one(process_group: dist.ProcessGroup) -> None:
        if device.type != "cpu":
            torch.accelerator.set_device_index(device)  # a new thread starts on device 0
        process_group.abort()

    threads = [threading.Thread(target=abort_one, args=(each,), daemon=True) for each in process_groups]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(_ABORT_SECONDS)


class Watchdog:
    """The thread that watches this rank's `groups`, whose keys are names that all of a group's members use."""

    def __init__(self, health: Health, groups: dict[str, Group], device: torch.device) -> None:
        self._health, self._groups, self._device = health, groups, device
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="lightning_mp watchdog", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()

    def _watch(self) -> None:
        with suppress(RankError):
            before, stalled_polls = None, 0
            while not self._stopping.wait(LOOK_SECONDS):
                if self._health.aborted():
                    self._health.fail_on_abort(b"a collective on the device")
                now = [group.position for group in self._groups.values()]
                before, stalled_polls = now, stalled_polls + 1 if now == before else 1
                if stalled_polls in _POLLS_BEFORE_COMPARING or stalled_polls % 10 == 0:
                    self._compare_last_collectives()
        if self._health.broken:
            self._health.await_aborting()
            abort([each.process_group for each in self._groups.values() if each.process_group], self._device)

    def _compare_last_collectives(self) -> None:
        """Compares headers with the neighbours after a stall. Of two ranks, the one that is ahead sees a mismatch."""
        for name, group in self._groups.items():
            recent = dict(list(group.recent))
            if not recent:
                continue
            last = max(recent)
            self._health.store.set(f"stalled/{name}/{group.rank}", b"%d %s" % (last, recent[last]))
            # If any two ranks differ, so do two neighbours, and each rank asks the store only twice.
            for peer in {(group.rank + offset) % group.size for offset in (-1, 1)}:
                if report := self._health.store.get(f"stalled/{name}/{peer}"):
                    position, _, theirs = report.partition(b" ")
                    if (mine := recent.get(int(position), theirs)) != theirs:
                        self._health.fail_on_mismatch(mine, theirs)
