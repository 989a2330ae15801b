"""Finds the options with which a mesh fits into its ranks' memory."""

from collections.abc import Callable
from itertools import product

from lightning_mp.advice.estimate import Estimate
from lightning_mp.advice.mesh_shape import MeshShape, Options
from lightning_mp.run.config import Config


def _combinations(layout: MeshShape, config: Config) -> list[tuple[Options, Options]]:
    """Returns pairs of (options for weights and state, options for activations) that are still off, cheapest first."""
    stored: list[Options] = [()]
    by_tokens, recomputed = stored.copy(), stored.copy()
    if layout.data_size > 1 and not config.shard_weights:
        stored += [("shard_weights",)] if config.shard_optimizer else [("shard_optimizer",), ("shard_weights",)]
    elif layout.context_parallel and not config.shard_weights:
        stored.append(("shard_weights",))
    if layout.ranks_per_batch > 1 and not layout.context_parallel and not config.sequence_parallel:
        by_tokens.append(("sequence_parallel",))
    if not config.activation_checkpointing:
        recomputed.append(("activation_checkpointing",))
    return [(weights, tokens + again) for again, weights, tokens in product(recomputed, stored, by_tokens)]


def with_options_that_fit(
    plain: Estimate, config: Config, room: float, predict: Callable[[Options], Estimate]
) -> Estimate:
    """Returns the estimate of `plain`'s mesh with the cheapest options that make it fit, or else with all of them."""
    combinations = _combinations(plain.layout, config)
    stored: dict[Options, int] = {}
    activations: dict[Options, int] = {}

    def attempt(combination: tuple[Options, Options]) -> Estimate | None:
        try:
            found = predict(combination[0] + combination[1])
        except RuntimeError:  # Some models cannot be recomputed, for example.
            return None
        stored[combination[0]], activations[combination[1]] = (
            found.weights + found.gradients + found.optimizer_state,
            found.activations,
        )
        return found

    smallest = next(filter(None, map(attempt, reversed(combinations))), plain)
    if not smallest.fits:
        return smallest
    for combination in combinations:
        # This lower bound avoids most dry runs.
        may_fit = stored.get(combination[0], 0) + activations.get(combination[1], 0) <= room
        if may_fit and (found := attempt(combination)) is not None and found.fits:
            return found
    return smallest
