"""The three global generators as one state."""

import io
import random

import numpy as np
import pytest
import torch
from ranks import alone

from lightning_mp._compat import generators
from lightning_mp.run.random_state import RandomState

# Normal numbers are made in pairs, so every second draw changes nothing but a spare one.
DRAWS = [lambda: torch.rand(1), random.random, np.random.rand, *[random.gauss] * 2, *[np.random.randn] * 2]


@pytest.mark.parametrize("kind", ["MT19937", "PCG64", "Philox", "SFC64"])
def test_the_digest_follows_every_draw_and_comes_back_with_the_state(kind):
    def work():
        np.random.set_bit_generator(getattr(np.random, kind)(0))
        state, dumps = RandomState(torch.device("cpu")), {}
        for draw in DRAWS:
            draw()
            dumps[state.digest()] = state.dump()
        assert len(dumps) == len(DRAWS)
        for digest, dump in dumps.items():
            state.restore(io.BytesIO(dump))
            assert state.digest() == digest

    alone(work)


@pytest.mark.parametrize("seed", [None, 7, [1, 2]], ids=str)
def test_only_an_unused_numpy_generator_is_recognised_by_its_words(seed):
    def work():
        np.random.seed(seed)
        state = RandomState(torch.device("cpu"))
        assert generators.is_unused(np.random.get_state(legacy=False))
        digests = {state.digest()}
        for _ in range(400):  # past the end of the words, where the position is that of a fresh seed again
            np.random.rand()
            assert not generators.is_unused(np.random.get_state(legacy=False))
            digests.add(state.digest())
        assert len(digests) == 401
        np.random.randn()
        with_spare, digest = np.random.get_state(), state.digest()
        np.random.randn()
        assert state.digest() != digest
        np.random.set_state(with_spare)
        assert state.digest() == digest

    alone(work)
