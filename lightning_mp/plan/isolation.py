"""Runs a function in a fork of this process that can change nothing outside itself.

Whatever the function does to objects, counters and random states ends with the fork. The fork's open files and sockets
are redirected to /dev/null, as is any file that it opens for writing, and shared memory is read-only. This keeps
ordinary code from having side effects. It is no defence against malicious code.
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

from lightning_mp.comm.call_sites import explain

if sys.platform == "linux":
    import resource

Reply = Callable[[Any], NoReturn]
_POLL_SECONDS = 0.25
_IDLE_SECONDS = 10.0  # A fork that is idle for so long is taken to wait for a thread that it did not inherit.
_REPLY_SECONDS = 5.0  # How long a fork has to reply once it is told to stop.
_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE, _PR_SET_NO_NEW_PRIVS = 1, 4, 38
_LANDLOCK_CREATE_RULESET, _LANDLOCK_RESTRICT_SELF = 444, 446  # The system calls' numbers on x86-64 and ARM.
_LANDLOCK_CHANGES = 0x1FF2  # The rights to write a file, and to create or remove one of any kind.
# Python's audit events for side effects that need no new file descriptor.
_REJECTED_EVENTS = (
    *("os.remove", "os.rename", "os.rmdir", "os.mkdir", "os.link", "os.symlink", "os.truncate"),
    *("os.chmod", "os.chown", "os.utime", "os.setxattr", "os.removexattr"),
    *("os.kill", "os.killpg", "os.system", "os.exec", "os.fork", "os.forkpty", "os.posix_spawn", "subprocess.Popen"),
)


class OutOfTime(BaseException):
    """Raised inside the function when its time is up, so that it can still reply with a partial result."""


class Unfinished(Exception):
    """The function has not replied. The message says why."""


def run_isolated(function: Callable[..., None], seconds: float, temporary: Callable[[], Any] | None = None) -> Any:
    """Calls `function(reply)` in a fork, and returns the value that it passes to `reply`, which ends the fork.

    Raises `Unfinished` if there is no reply within `seconds`. `temporary` runs in this process after the fork has
    started, and its result becomes the function's second argument.
    """
    if sys.platform != "linux":
        raise Unfinished("it needs Linux")
    (ours, theirs), parent = Pipe(), os.getpid()
    with ours, theirs:
        # Python warns that a thread's lock may stall the fork. We detect that.
        with warnings.catch_warnings(action="ignore"):
            try:
                pid = os.fork()
            except OSError as error:
                raise Unfinished(f"the process cannot fork ({error})") from None
            if pid == 0:
                _run_fork(function, theirs, parent)
        try:
            theirs.close()
            return _await_reply(ours, psutil.Process(pid), seconds, () if temporary is None else (temporary(),))
        finally:
            with suppress(ProcessLookupError, ChildProcessError):  # The fork is gone if the program ignores SIGCHLD.
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)


def _run_fork(function: Callable[..., None], pipe: Connection, parent: int) -> NoReturn:
    def reply(value: Any) -> NoReturn:
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        pipe.send(value)
        os._exit(0)

    def out_of_time(*_: object) -> NoReturn:
        raise OutOfTime(pipe.recv())

    try:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        if os.getppid() == parent:  # Otherwise the parent died before the line above took effect.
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
        with suppress(ConnectionError):  # The fork may have ended already.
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
    """Waits for the fork, and returns the limit that it hit, if any. Waiting for a core or a disk is not idling."""
    start = last_busy = time.monotonic()
    used = 0.0
    while not is_done(_POLL_SECONDS):
        before, used, now = used, sum(fork.cpu_times()[:2]), time.monotonic()
        if used - before > _POLL_SECONDS / 10 or fork.status() != psutil.STATUS_SLEEPING:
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
    """Cuts this process off from everything outside it, except for the pipe `kept_descriptor`."""
    gc.freeze()  # The garbage so far is the parent's, and its finalizers may remove files.
    faulthandler.disable()
    sys.dont_write_bytecode = True
    sys.settrace(None)  # This detaches a debugger.
    sys.setprofile(None)
    sys.breakpointhook = lambda *args, **kwargs: None
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    _protect_shared_memory()
    devnull = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor not in (kept_descriptor, devnull):
            os.dup2(devnull, descriptor)
    ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)  # A crash then leaves no core dump.
    _freeze_the_file_system()
    _discard_writes(devnull)
    _open_only_to_read(devnull)


def _discard_writes(devnull: int) -> None:
    """Sends writes to /dev/null, so that a step that keeps a log runs to its end. Other changes to files raise."""
    real_open = io.open

    def open_file(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if isinstance(file, int) or set(mode).isdisjoint("wax"):
            return real_open(file, mode, *args, **kwargs)
        return real_open(devnull, mode, closefd=False)

    builtins.open = io.open = open_file  # type: ignore[assignment]
    os.mkdir = lambda *args, **kwargs: None


def _protect_shared_memory() -> None:
    """Makes shared memory read-only, so that a write to it ends the fork."""
    libc = ctypes.CDLL(None)
    with open("/proc/self/maps", "rb") as maps:
        regions = [line.split()[:2] for line in maps]
    for addresses, permissions in regions:
        if permissions == b"rw-s":
            start, stop = (int(each, 16) for each in addresses.split(b"-"))
            libc.mprotect(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.PROT_READ)


def _freeze_the_file_system() -> None:
    """Stops C code from removing files, which raises no audit event. It needs a kernel with Landlock."""
    libc, rights = ctypes.CDLL(None), ctypes.c_uint64(_LANDLOCK_CHANGES)
    ruleset = libc.syscall(_LANDLOCK_CREATE_RULESET, ctypes.byref(rights), ctypes.c_size_t(ctypes.sizeof(rights)), 0)
    if ruleset >= 0:  # An empty ruleset grants these rights nowhere.
        libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        libc.syscall(_LANDLOCK_RESTRICT_SELF, ruleset, 0)


def _open_only_to_read(devnull: int) -> None:
    """Sets the limit on open files to 0, which stops C++ too, and lifts it only while Python opens a file to read."""
    usual = resource.getrlimit(resource.RLIMIT_NOFILE)

    def close_again(*_: object) -> None:
        sys.setprofile(None)
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, usual[1]))

    def audit(event: str, args: tuple) -> None:
        if event in _REJECTED_EVENTS or (event == "open" and args[0] != devnull and not _only_reads(*args)):
            raise PermissionError(f"a dry run may change nothing outside itself ({event})")
        if event in ("open", "import", "os.listdir", "os.scandir", "ctypes.dlopen"):
            resource.setrlimit(resource.RLIMIT_NOFILE, usual)
            sys.setprofile(close_again)  # It runs at the next call or return, right after the file is opened.

    close_again()
    sys.addaudithook(audit)


def _only_reads(path: Any, mode: Any, flags: int) -> bool:
    """Returns whether opening `path` has no effect. Reading a pipe or a terminal would take the real step's data."""
    writes = flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC) or set(mode or "") & set("wax+")
    return not writes and (os.path.isfile(path) or os.path.isdir(path) or not os.path.exists(path))
