"""Frees a rank whose device is stuck in a collective that the other ranks will never join.

NCCL only queues a collective. The host blocks later, in some read from the device, where no code of ours runs. So a
thread looks out for trouble and aborts the communicators. The read then returns, and the next collective raises.
"""

import threading
from collections.abc import Sequence
from contextlib import suppress

import torch
import torch.distributed as dist

from lightning_mp.comm.group import Group
from lightning_mp.comm.health import Health, RankError

LOOK_SECONDS = 1.0
_ABORT_SECONDS = 30.0  # after which the error is shown all the same
_LOOKS_BEFORE_COMPARING = (2, 3, 5)  # and then every tenth: a stall is usually harmless, and all ranks share the store


def abort(process_groups: Sequence[dist.ProcessGroup], device: torch.device) -> None:
    """All at once, since aborting one communicator may wait for a kernel of another."""

    def abort_one(process_group: dist.ProcessGroup) -> None:
        if device.type != "cpu":
            torch.accelerator.set_device_index(device)  # a new thread starts on the first card
        process_group.abort()

    threads = [threading.Thread(target=abort_one, args=(each,), daemon=True) for each in process_groups]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(_ABORT_SECONDS)


class Watchdog:
    """`groups` are this rank's, under names that their members share."""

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
            before, looks = None, 0
            while not self._stopping.wait(LOOK_SECONDS):
                if self._health.aborted():
                    self._health.fail(self._health.why_aborted("a collective on the device"))
                now = [group.position for group in self._groups.values()]
                before, looks = now, looks + 1 if now == before else 1
                if looks in _LOOKS_BEFORE_COMPARING or looks % 10 == 0:
                    self._compare_last_collectives()
        if self._health.broken:
            self._health.await_aborting()
            abort([each.process_group for each in self._groups.values() if each.process_group], self._device)

    def _compare_last_collectives(self) -> None:
        """The rank has stalled, as all do after a mismatch. Of two ranks, the one that is ahead can tell."""
        for name, group in self._groups.items():
            recent = dict(list(group.recent))
            if not recent:
                continue
            last = max(recent)
            self._health.ask("set", f"stalled/{name}/{group.rank}", b"%d %s" % (last, recent[last]))
            # If any two ranks differ, so do two neighbours, and each rank asks the store only twice.
            for peer in {(group.rank + step) % group.size for step in (-1, 1)}:
                key = f"stalled/{name}/{peer}"
                if self._health.ask("check", [key]) and (report := self._health.ask("get", key)):
                    position, _, theirs = report.partition(b" ")
                    if (mine := recent.get(int(position), theirs)) != theirs:
                        self._health.out_of_step(mine, theirs)
