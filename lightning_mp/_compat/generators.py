"""A quick test of whether NumPy's global generator is unused, since reading its state takes 60 microseconds."""

import ctypes
import functools
from typing import Any

import numpy as np

_TWISTER_BYTES = 625 * 4  # the Mersenne Twister's 624 words, and its position among them


def twister_bytes() -> bytes | None:
    """Returns the generator's words through NumPy's `BitGenerator.ctypes`, or None if it is no Mersenne Twister."""
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    return ctypes.string_at(bits.ctypes.state_address, _TWISTER_BYTES) if type(bits) is np.random.MT19937 else None


def is_unused(state: dict[str, Any]) -> bool:
    """Returns whether nothing has been drawn from this state of NumPy's since it was seeded.

    Only then do `twister_bytes` identify the state. NumPy draws normal numbers in pairs, and keeps the spare one apart
    from the words.
    """
    if state["bit_generator"] != "MT19937" or state["has_gauss"] or state["state"]["pos"] < 623:
        return False
    key = state["state"]["key"]  # the first word is an integer seed itself, and 2**31 after any other seeding
    return key[0] == 2**31 or np.array_equal(key, _key_of_seed(int(key[0])))


@functools.lru_cache(maxsize=1)
def _key_of_seed(seed: int) -> np.ndarray:
    return np.random.RandomState(seed).get_state(legacy=False)["state"]["key"]
