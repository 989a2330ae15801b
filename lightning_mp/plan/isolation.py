"""Runs a function in a fork of this process that can change nothing outside itself.

What the function does to objects, counters and random states ends with the fork. Against the rest, the fork's open
files and sockets lead nowhere, as does a file that it opens to write, and memory that it shares is read-only. This
keeps ordinary code from leaving traces. It is no defence against code that means to.
"""

import builtins
import ctypes
import faulthandler
import gc
import io
import mmap
import os
import signal
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import psutil

from lightning_mp.comm.places import explain

if sys.platform == "linux":
    import resource

Reply = Callable[[Any], NoReturn]
_LOOK_SECONDS = 0.25
_IDLE_SECONDS = 10.0  # after which the fork is taken to wait for a thread or a process that it does not have
_REPLY_SECONDS = 5.0  # for a fork that has been told to stop
_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE, _PR_SET_NO_NEW_PRIVS = 1, 4, 38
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


class Unfinished(Exception):
    """The function has not replied. The message says why."""


def run_isolated(function: Callable[..., None], seconds: float, meanwhile: Callable[[], Any] | None = None) -> Any:
    """What `function` passes to its first argument, which ends it. Raises `Unfinished` if it does not within `seconds`.

    `meanwhile` runs in this process after the fork, and its result is the function's second argument.
    """
    if sys.platform != "linux":
        raise Unfinished("it needs Linux")
    (ours, theirs), parent = Pipe(), os.getpid()
    with ours, theirs:
        with warnings.catch_warnings(action="ignore"):  # of threads, whose locks may stall the fork; that is handled
            try:
                pid = os.fork()
            except OSError as error:
                raise Unfinished(f"the process cannot fork ({error})") from None
            if pid == 0:
                _work(function, theirs, parent)
        try:
            theirs.close()
            return _await_reply(ours, psutil.Process(pid), seconds, () if meanwhile is None else (meanwhile(),))
        finally:
            with suppress(ProcessLookupError, ChildProcessError):  # the program ignores SIGCHLD
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)


def _work(function: Callable[..., None], pipe: Connection, parent: int) -> NoReturn:
    def reply(value: Any) -> NoReturn:
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        pipe.send(value)
        os._exit(0)

    def out_of_time(*_: object) -> NoReturn:
        raise OutOfTime(pipe.recv())

    try:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        if os.getppid() == parent:  # or else it was killed before the line above
            _confine(pipe.fileno())
            args = pipe.recv()
            signal.signal(signal.SIGALRM, out_of_time)
            function(reply, *args)
    except BaseException as error:
        reply(Unfinished(explain(error)))
    finally:
        os._exit(0)


def _await_reply(pipe: Connection, fork: psutil.Process, seconds: float, args: tuple) -> Any:
    limit = None
    try:
        with suppress(ConnectionError):  # it has ended already
            pipe.send(args)
            if limit := _limit_reached(pipe.poll, fork, seconds):
                pipe.send(limit)
                fork.send_signal(signal.SIGALRM)
        reply = pipe.recv() if pipe.poll(min(_REPLY_SECONDS, max(seconds, 1))) else Unfinished(limit)
    except (EOFError, ConnectionError, psutil.Error):
        reply = Unfinished(limit or _cause_of_death(fork.pid))
    if isinstance(reply, Unfinished):
        raise reply
    return reply


def _limit_reached(is_done: Callable[[float], bool], fork: psutil.Process, seconds: float) -> str | None:
    """Waits for the fork. One that only waits for a core or a disk, as on a busy machine, is not idle."""
    start = last_busy = time.monotonic()
    used = 0.0
    while not is_done(_LOOK_SECONDS):
        before, used, now = used, sum(fork.cpu_times()[:2]), time.monotonic()
        if used - before > _LOOK_SECONDS / 10 or fork.status() != psutil.STATUS_SLEEPING:
            last_busy = now
        if now - start > seconds:
            return f"it took more than {seconds:g} seconds"
        if now - last_busy > _IDLE_SECONDS:
            return f"it was idle for {_IDLE_SECONDS:g} seconds, perhaps waiting for a thread that a fork does not have"
    return None


def _cause_of_death(pid: int) -> str:
    with suppress(ChildProcessError):
        end = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        if end is not None and end.si_code != os.CLD_EXITED:
            hint = ", as it is for a write to shared memory" if end.si_status == signal.SIGSEGV else ""
            return f"its process was ended by signal {end.si_status} ({signal.strsignal(end.si_status)}){hint}"
    return "its process exited"


def _confine(kept_descriptor: int) -> None:
    gc.freeze()  # the garbage so far is the parent's, and its finalizers may remove files
    faulthandler.disable()
    sys.dont_write_bytecode = True
    sys.settrace(None)  # a debugger
    sys.setprofile(None)
    sys.breakpointhook = lambda *args, **kwargs: None
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    _protect_shared_memory()
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor not in (kept_descriptor, nowhere):
            os.dup2(nowhere, descriptor)
    ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)  # a crash leaves no core dump
    _freeze_the_file_system()
    _discard_writes(nowhere)
    _open_only_to_read(nowhere)


def _discard_writes(nowhere: int) -> None:
    """So that a step which keeps a log, say, runs to its end. Other changes to files raise."""
    real_open = io.open

    def open_file(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if isinstance(file, int) or set(mode).isdisjoint("wax"):
            return real_open(file, mode, *args, **kwargs)
        return real_open(nowhere, mode, closefd=False)

    builtins.open = io.open = open_file  # type: ignore[assignment]
    os.mkdir = lambda *args, **kwargs: None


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


def _open_only_to_read(nowhere: int) -> None:
    """The kernel's limit on open files stops C++ too. It is lifted for a moment when Python opens one to read it."""
    usual = resource.getrlimit(resource.RLIMIT_NOFILE)

    def close_again(*_: object) -> None:
        sys.setprofile(None)
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, usual[1]))

    def audit(event: str, args: tuple) -> None:
        if event in _REFUSED or (event == "open" and args[0] != nowhere and not _only_reads(*args)):
            raise PermissionError(f"a dry run may change nothing outside itself ({event})")
        if event in ("open", "import", "os.listdir", "os.scandir", "ctypes.dlopen"):
            resource.setrlimit(resource.RLIMIT_NOFILE, usual)
            sys.setprofile(close_again)  # it runs at the next call or return, and so right after the opening

    close_again()
    sys.addaudithook(audit)


def _only_reads(path: Any, mode: Any, flags: int) -> bool:
    """Reading a pipe or a terminal would take the data from the real step."""
    writes = flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC) or set(mode or "") & set("wax+")
    return not writes and (os.path.isfile(path) or os.path.isdir(path) or not os.path.exists(path))
