"""The rates from which a step's time is predicted."""

import difflib
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields
from typing import Any

import yaml

from lightning_mp._compat.checkout import CONFIGS
from lightning_mp.run.config import number, one_of

LINKS = ("pcie", "nvlink", "infiniband", "ethernet")
_RESERVE = 0.1  # This fraction of a rank's memory is left for kernels' workspaces and for fragmentation.


@dataclass(frozen=True)
class Machine:
    """The rates of one rank, in seconds, bytes and operations. Those with a default are known only by measuring."""

    flops: float
    half_flops: float
    memory_bandwidth: float
    operation_seconds: float
    memory: float
    node_size: float
    latency: float
    bandwidth: float
    network_latency: float
    network_bandwidth: float
    convolution_flops: float | None = None
    costly_rate: float | None = None  # Elements per second of a function such as GELU.
    fresh_bandwidth: float | None = None  # The bandwidth of memory that is written for the first time.
    is_cpu: bool = False  # A CPU's cores also run the collectives, so none overlaps the backward pass.
    shares_memory: bool = False
    is_measured: bool = False

    @property
    def usable_memory(self) -> float:
        return (1 - _RESERVE) * self.memory

    @classmethod
    def of(cls, link: "str | Mapping[str, Any] | Machine") -> "Machine":
        """Returns the machine for the name of a file in the `link` config group, or for a mapping of its figures."""
        if isinstance(link, Machine):
            return link
        if isinstance(link, str):
            files = [(CONFIGS / "link" / f"{name}.yaml").read_text() for name in ("_gpu", one_of("link", link, LINKS))]
            link = {k: float(v) for text in files for k, v in yaml.safe_load(text).items() if k != "defaults"}
        names = [field.name for field in fields(cls) if field.default is MISSING]
        for name in link:
            if name not in names:
                raise ValueError(
                    f"link has no figure {name!r}. Did you mean {difflib.get_close_matches(name, names, 1, 0)}?"
                )
        if missing := [name for name in names if name not in link]:
            raise ValueError(f"link lacks {', '.join(missing)}. Start from a named link: {', '.join(LINKS)}.")
        figures: dict[str, Any] = {name: number(f"link.{name}", link[name]) for name in names}
        return cls(**figures)
