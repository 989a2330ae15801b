"""Plots step time against batch size, and marks where another mode becomes the fastest."""

import os
from collections.abc import Mapping, Sequence

import numpy as np

from lightning_mp.advice.estimate import Estimate


def lines(pairs: Mapping[str, Sequence[Estimate]], batches: np.ndarray) -> np.ndarray:
    """Returns each mesh's step time at `batches`. The time is linear in the batch, so two estimates suffice."""
    slopes = [(b.seconds - a.seconds) / (b.global_batch_size - a.global_batch_size) for a, b in pairs.values()]
    return np.array([a.seconds + s * (batches - a.global_batch_size) for (a, _), s in zip(pairs.values(), slopes)])


def draw(pairs: Mapping[str, Sequence[Estimate]], path: str | os.PathLike) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ImportError("The picture needs matplotlib: pip install matplotlib") from None
    given = next(iter(pairs.values()))[0].global_batch_size
    batches = np.geomspace(max(given / 32, 1), given * 256, 2000)
    milliseconds, names = 1000 * lines(pairs, batches), list(pairs)
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    for name, line in zip(names, milliseconds):
        axes.loglog(batches, line, label=name)
    fastest = milliseconds.argmin(0)
    for turn, index in enumerate(np.flatnonzero(np.diff(fastest)) + 1):
        point = batches[index], milliseconds[fastest[index], index]
        axes.plot(*point, "ko")
        text = f"from {point[0]:,.0f}: {names[fastest[index]]}"
        axes.annotate(text, point, (8, -14 - 12 * turn), textcoords="offset points", fontsize=9)
    axes.axvline(given, color="grey", linestyle=":", label="your batch")
    axes.set(xlabel="global batch", ylabel="predicted ms a step")
    axes.legend(title="replicas×shards")
    figure.savefig(path)
