"""The Markdown report. It imports no torch, so that it can also tell of a torch that cannot be imported."""

import os
import platform
import subprocess
import sys
import time
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
_VARIABLES = ("NCCL_", "GLOO_", "TORCH_NCCL_", "CUDA_VISIBLE_DEVICES", "PYTORCH_CUDA_", "PYTORCH_ALLOC_")


@dataclass
class Row:
    name: str
    grid: str
    verdict: str  # passed, skipped, FAILED, CRASHED, HUNG or NOT RUN
    seconds: float = 0.0
    result: str = ""
    details: str = ""

    @property
    def is_good(self) -> bool:
        return self.verdict in ("passed", "skipped")

    def __str__(self) -> str:
        result = " ".join(self.result.split()).replace("|", "\\|")[:240]
        return f"| {self.name} | {self.grid} | {self.verdict} | {self.seconds:.1f} | {result} |"


class Report:
    """The file is rewritten at each change, so that a run that is killed leaves one."""

    def __init__(self, path: Path) -> None:
        self._path, self._start = path, time.monotonic()
        self.facts = _facts()
        self.rows: list[Row] = []
        self.notes: list[str] = []
        self._running: str | None = "the start"
        path.parent.mkdir(parents=True, exist_ok=True)
        self._write()

    @property
    def passed(self) -> bool:
        return all(row.is_good for row in self.rows) and any(row.verdict == "passed" for row in self.rows)

    def begin(self, what: str) -> None:
        self._running = what
        self._write()

    def add(self, row: Row, note: str = "") -> None:
        self.rows.append(row)
        if note and note not in self.notes:
            self.notes.append(note)
        print(row, file=sys.stderr, flush=True)
        self._write()

    def finish(self) -> None:
        self._running = None
        self._write()

    def _write(self) -> None:
        self.text = self._markdown()
        self._path.write_text(self.text, encoding="utf-8")

    def _markdown(self) -> str:
        verdicts = [row.verdict for row in self.rows]
        counts = ", ".join(f"{verdicts.count(each)} {each.lower()}" for each in dict.fromkeys(verdicts)) or "no steps"
        state = f"Unfinished, at {self._running}" if self._running else "Passed" if self.passed else "Failed"
        lines = ["# lightning_mp: check of a machine", ""]
        lines += [f"**{state}**: {counts}, in {time.monotonic() - self._start:.0f} s.", ""]
        lines += [f"- {name}: {value}" for name, value in self.facts.items()]
        lines += ["", "| step | ranks a replica x replicas | verdict | seconds | result |", "| --- " * 5 + "|"]
        lines += [*map(str, self.rows), "", *(f"- {note}" for note in self.notes)]
        for row in self.rows:
            if row.details:
                lines += ["", f"## {row.name} {row.grid}".rstrip(), "", "````text", row.details.rstrip(), "````"]
        return "\n".join(lines) + "\n"


def _facts() -> dict[str, str]:
    cards = _output("nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader")
    packages = ("torch", "lightning", "torchmetrics", "transformers", "triton")
    variables = [f"`{name}={value}`" for name, value in sorted(os.environ.items()) if name.startswith(_VARIABLES)]
    commit = (CHECKOUT / ".git").exists() and _output("git", "describe", "--always", "--dirty")
    return {
        "commit": commit or "unknown",
        "system": f"{platform.platform()}, {os.cpu_count()} cores, Python {platform.python_version()}",
        "packages": ", ".join(f"{name} {_version(name)}" for name in packages),
        "cards (name, memory, driver)": "; ".join(cards.splitlines()) or "nvidia-smi shows none",
        "variables": ", ".join(variables) or "none",
    }


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "missing"


def _output(*command: str) -> str:
    try:
        done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.strip()
