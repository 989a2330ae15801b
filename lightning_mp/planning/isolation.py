"""Runs a function in a fork of this process that can change nothing outside itself.

What the function does to objects, counters and random states ends with the fork. Against the rest, the fork's open
files and sockets lead nowhere, it can open nothing but to read it, and memory that it shares is read-only. This keeps
ordinary code from leaving traces. It is no defence against code that means to.
"""

import ctypes
import faulthandler
import gc
import mmap
import os
import signal
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any, NoReturn

import psutil

if sys.platform == "linux":
    import resource

Reply = Callable[[Any], NoReturn]
_LOOK_SECONDS = 1.0
_LEAST_BUSY = 0.02  # of the time. Below it the fork waits, perhaps for a thread or a process that it does not have.
_PR_SET_DUMPABLE, _PR_SET_NO_NEW_PRIVS = 4, 38
_LANDLOCK_CREATE_RULESET, _LANDLOCK_RESTRICT_SELF = 444, 446  # system calls, with these numbers on x86-64 and ARM
_LANDLOCK_CHANGES = 0x1FF2  # the rights to write a file, and to make or remove one of any kind
# Python's audit events for what changes the world and needs no new file descriptor.
_REFUSED = (
    *("os.remove", "os.rename", "os.rmdir", "os.mkdir", "os.link", "os.symlink", "os.truncate"),
    *("os.chmod", "os.chown", "os.utime", "os.setxattr", "os.removexattr"),
    *("os.kill", "os.killpg", "os.system", "os.exec", "os.fork", "os.forkpty", "os.posix_spawn", "subprocess.Popen"),
)


class OutOfTime(BaseException):
    """Raised in the function, so that it can still reply with what it has."""


def run_isolated(function: Callable[[Reply], None], seconds: float) -> Any:
    """What `function` passes to its argument, which ends it. None if it does not, or if this system cannot do it."""
    if sys.platform != "linux":
        return None
    reader, writer = Pipe(duplex=False)

    def reply(value: Any) -> NoReturn:
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        writer.send(value)
        os._exit(0)

    # There may be no memory for a fork, and it may end without a reply.
    with reader, writer, suppress(OSError, EOFError, psutil.Error):
        with warnings.catch_warnings(action="ignore"):  # of threads, whose locks may stall the fork; that is handled
            pid = os.fork()
            if pid == 0:
                try:
                    _confine(writer.fileno())
                    function(reply)
                finally:
                    os._exit(0)
        try:
            writer.close()
            if not _works_until(reader.poll, psutil.Process(pid), seconds):
                os.kill(pid, signal.SIGALRM)
            return reader.recv() if reader.poll(_LOOK_SECONDS) else None
        finally:
            os.kill(pid, signal.SIGKILL)
            with suppress(ChildProcessError):  # the program ignores SIGCHLD
                os.waitpid(pid, 0)
    return None


def _works_until(is_done: Callable[[float], bool], fork: psutil.Process, seconds: float) -> bool:
    deadline, used = time.monotonic() + seconds, 0.0
    while not is_done(_LOOK_SECONDS):
        before, used = used, sum(fork.cpu_times()[:2])
        if used - before < _LEAST_BUSY * _LOOK_SECONDS or time.monotonic() > deadline:
            return False
    return True


def _confine(kept_descriptor: int) -> None:
    gc.disable()  # the garbage is the parent's, and its finalizers may remove files
    faulthandler.disable()
    sys.dont_write_bytecode = True
    sys.settrace(None)  # a debugger
    sys.setprofile(None)
    sys.breakpointhook = lambda *args, **kwargs: None
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGALRM, _out_of_time)
    _protect_shared_memory()
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor not in (kept_descriptor, nowhere):
            os.dup2(nowhere, descriptor)
    ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)  # a crash leaves no core dump
    _freeze_the_file_system()
    _open_only_to_read()


def _out_of_time(*_: object) -> NoReturn:
    raise OutOfTime


def _protect_shared_memory() -> None:
    """A write to it then ends the fork."""
    libc = ctypes.CDLL(None)
    with open("/proc/self/maps", "rb") as maps:
        regions = [line.split()[:2] for line in maps]
    for addresses, permissions in regions:
        if permissions == b"rw-s":
            start, stop = (int(each, 16) for each in addresses.split(b"-"))
            libc.mprotect(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.PROT_READ)


def _freeze_the_file_system() -> None:
    """C code can remove a file with no descriptor and no audit event. Landlock stops that, where the kernel has it."""
    libc, rights = ctypes.CDLL(None), ctypes.c_uint64(_LANDLOCK_CHANGES)
    ruleset = libc.syscall(_LANDLOCK_CREATE_RULESET, ctypes.byref(rights), ctypes.c_size_t(ctypes.sizeof(rights)), 0)
    if ruleset >= 0:  # with no rule in it, it allows these rights nowhere
        libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        libc.syscall(_LANDLOCK_RESTRICT_SELF, ruleset, 0)


def _open_only_to_read() -> None:
    """The kernel's limit on open files stops C++ too. It is lifted for a moment when Python opens one to read it."""
    usual = resource.getrlimit(resource.RLIMIT_NOFILE)

    def close_again(*_: object) -> None:
        sys.setprofile(None)
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, usual[1]))

    def audit(event: str, args: tuple) -> None:
        if event in _REFUSED or (event == "open" and not _only_reads(*args)):
            raise PermissionError(f"{event} in a dry run")
        if event in ("open", "import", "os.listdir", "os.scandir", "ctypes.dlopen"):
            resource.setrlimit(resource.RLIMIT_NOFILE, usual)
            sys.setprofile(close_again)  # it runs at the next call or return, and so right after the opening

    close_again()
    sys.addaudithook(audit)


def _only_reads(path: Any, mode: Any, flags: int) -> bool:
    """Reading a pipe or a terminal would take the data from the real step."""
    writes = flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC) or set(mode or "") & set("wax+")
    return not writes and (os.path.isfile(path) or os.path.isdir(path) or not os.path.exists(path))
