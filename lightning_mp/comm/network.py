"""Finds NCCL's network interface for gloo, which would otherwise use the host's name and often get the loopback."""

import os
import socket
from ipaddress import ip_address

import psutil

_NCCL_DEFAULTS = ("ib", "^docker,lo,virbr")  # NCCL uses the first of these patterns that matches


def _interfaces() -> list[str]:
    """Returns the interfaces that are up and have an address that another host could reach."""
    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    return [
        name
        for name, addresses in psutil.net_if_addrs().items()
        if name in up
        and any(
            a.family in (socket.AF_INET, socket.AF_INET6) and not ip_address(a.address).is_link_local for a in addresses
        )
    ]


def _matching(pattern: str, names: list[str]) -> list[str]:
    """Filters `names` by a pattern in NCCL's notation: prefixes, or exact names after "=", or exclusions after "^"."""
    words = [word.partition(":")[0] for word in pattern.lstrip("^=").split(",") if word]
    is_exact = pattern.lstrip("^").startswith("=")
    listed = [name for name in names if (name in words if is_exact else name.startswith(tuple(words)))]
    return [name for name in names if name not in listed] if pattern.startswith("^") else listed


def nccl_interface() -> str | None:
    asked, names = os.environ.get("NCCL_SOCKET_IFNAME"), _interfaces()
    return next(
        (name for pattern in ([asked] if asked else _NCCL_DEFAULTS) for name in _matching(pattern, names)), None
    )
