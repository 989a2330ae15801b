"""Compiles the stand-in's library on demand, and gives the environment in which a process loads it."""

import fcntl
import hashlib
import importlib.util
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
# With this release of torch the library must compile. With another, a failure only means that there is no stand-in.
PINNED_TORCH = "2.13."
FLAGS = ["-std=c++20", "-O1", "-fvisibility=hidden", "-w", "-shared", "-fPIC", "-DUSE_DISTRIBUTED", "-DUSE_C10D_GLOO"]


class Unavailable(Exception):
    """This machine cannot have the stand-in. The message says why."""


def library() -> Path:
    """The compiled library. It is cached by its sources and by the torch that it links to, which is not imported."""
    torch = Path(importlib.util.find_spec("torch").origin).parent
    release = runpy.run_path(str(torch / "version.py"))
    if any(release.get(accelerator) for accelerator in ("cuda", "hip", "xpu")):
        raise Unavailable(f"The stand-in CUDA device needs a CPU build of torch, and this is {release['__version__']}.")
    compiler = shutil.which("g++")
    if sys.platform != "linux" or compiler is None:
        raise Unavailable("The stand-in CUDA device needs Linux and g++.")

    sources = sorted((HERE / "csrc").iterdir())
    inputs = [str(torch), release["__version__"], release["git_version"], *FLAGS, *map(Path.read_text, sources)]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lightning_mp" / "fake_cuda"
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]}.so"
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # A second process waits here for the first one's result.
        errors = None if path.exists() else _compile(compiler, torch, path)
    if errors is None:
        return path
    failure = RuntimeError if release["__version__"].startswith(PINNED_TORCH) else Unavailable
    raise failure(f"The stand-in CUDA device does not compile against torch {release['__version__']}:\n{errors}")


def _compile(compiler: str, torch: Path, path: Path) -> str | None:
    """Returns the compiler's errors. The library gets its name only when it is complete."""
    partial = path.with_suffix(".partial")
    command = [compiler, *FLAGS, f"-I{torch}/include", HERE / "csrc" / "library.cpp", "-o", partial]
    command += [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-ltorch_cpu", "-lc10"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        return done.stderr[:4000]
    partial.replace(path)
    return None


def environment() -> dict[str, str]:
    """With these variables every Python process has the stand-in, since tests/startup/sitecustomize.py installs it."""
    path = [str(HERE.parent / "startup"), os.environ.get("PYTHONPATH")]
    return {
        "FAKE_CUDA_CARDS": "4",
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        **os.environ,
        "FAKE_CUDA_LIBRARY": str(library()),
        "LAB_ACCELERATOR": "cuda",
        "PYTHONPATH": os.pathsep.join(filter(None, path)),
    }
