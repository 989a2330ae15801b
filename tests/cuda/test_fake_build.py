"""Building the stand-in, and running a program on it."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from fake_cuda import build


@pytest.fixture
def source(monkeypatch, tmp_path):
    """A tiny source file in place of the real ones, and a cache of its own."""
    (tmp_path / "csrc").mkdir()
    (path := tmp_path / "csrc" / "library.cpp").write_text("int first;")
    monkeypatch.setattr(build, "HERE", tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    try:
        build.library()
    except build.Unavailable as error:
        pytest.skip(str(error))
    return path


def test_each_source_is_compiled_once_however_many_ask(source, monkeypatch):
    first, compiled, compile_it = build.library(), [], build._compile
    monkeypatch.setattr(build, "_compile", lambda *args: compiled.append(args) or compile_it(*args))
    source.write_text("int second;")
    with ThreadPoolExecutor() as pool:
        (second,) = set(pool.map(lambda _: build.library(), range(3)))
    assert len(compiled) == 1 and second != first and second.exists()


@pytest.mark.parametrize(("pinned", "failure"), [("2.", RuntimeError), ("0.", build.Unavailable)])
def test_a_compile_error_is_a_failure_only_on_the_pinned_torch(source, monkeypatch, pinned, failure):
    monkeypatch.setattr(build, "PINNED_TORCH", pinned)
    source.write_text("mistake")
    with pytest.raises(failure, match="(?s)does not compile.*mistake"):
        build.library()


def test_the_pinned_torch_is_the_makefiles():
    assert f"TORCH ?= torch=={build.PINNED_TORCH}" in (build.HERE.parents[1] / "Makefile").read_text()


def test_without_a_compiler_the_command_says_so(tmp_path):
    command = [sys.executable, build.HERE / "run.py", "true"]
    done = subprocess.run(command, env={"PATH": str(tmp_path)}, capture_output=True, text=True)
    assert done.returncode == 1 and "The stand-in CUDA device needs" in done.stderr


@pytest.mark.cuda  # so that it is skipped where there is no stand-in
def test_the_command_gives_child_processes_the_device():
    Path("child.py").write_text("import torch; print(torch.ones(1).cuda(1), torch.cuda.mem_get_info())")
    command = [sys.executable, build.HERE / "run.py", "sh", "-c", f"echo $LAB_ACCELERATOR; {sys.executable} child.py"]
    kept = {name: os.environ[name] for name in ("PATH", "HOME", "XDG_CACHE_HOME") if name in os.environ}
    output = subprocess.check_output(command, env=kept | {"FAKE_CUDA_MEMORY": "1e3"}, text=True)
    assert output == "cuda\ntensor([1.], device='cuda:1') (1000, 1000)\n"
