"""Finds the options with which a mesh fits into its ranks' memory."""

from collections.abc import Callable
from itertools import product

from lightning_mp.advice.dry_run import MeshShape, Options
from lightning_mp.advice.estimate import Estimate
from lightning_mp.run.config import Config


def _ways(layout: MeshShape, config: Config) -> list[tuple[Options, Options]]:
    """Pairs of options that are still off, for what is stored and for the activations. The cheaper come first."""
    stored: list[Options] = [()]
    divided, recomputed = stored.copy(), stored.copy()
    if layout.data_size > 1 and not config.shard_weights:
        stored += [("shard_weights",)] if config.shard_optimizer else [("shard_optimizer",), ("shard_weights",)]
    if layout.model_size > 1 and not layout.layerwise and not config.sequence_parallel:
        divided.append(("sequence_parallel",))
    if not config.activation_checkpointing:
        recomputed.append(("activation_checkpointing",))
    return [(weights, tokens + again) for again, weights, tokens in product(recomputed, stored, divided)]


def remedy(plain: Estimate, config: Config, room: float, predict: Callable[[Options], Estimate]) -> Estimate:
    """For a mesh that does not fit: its estimate with the cheapest options that do, or else with all of them."""
    ways = _ways(plain.layout, config)
    stored: dict[Options, int] = {}
    activations: dict[Options, int] = {}

    def attempt(way: tuple[Options, Options]) -> Estimate | None:
        try:
            found = predict(way[0] + way[1])
        except RuntimeError:  # not every model can be recomputed, say
            return None
        stored[way[0]], activations[way[1]] = found.weights + found.gradients + found.optimizer_state, found.activations
        return found

    smallest = next(filter(None, map(attempt, reversed(ways))), plain)
    if not smallest.fits:
        return smallest
    for way in ways:
        may_fit = stored.get(way[0], 0) + activations.get(way[1], 0) <= room  # which spares most dry runs
        if may_fit and (found := attempt(way)) is not None and found.fits:
            return found
    return smallest
