"""The private parts of Python's and numpy's global random generators."""

import _random
import ctypes
import random

import numpy as np

_TWISTER_BYTES = 625 * 4  # its words, and the position among them


def raw_state() -> tuple | None:
    """Their memory, which is far quicker to read than their states. It means nothing in another process.

    While it is unchanged, so are they. None if numpy has been given another kind of generator.
    """
    python, bits = vars(random)["_inst"], np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(bits) is not np.random.MT19937:
        return None
    twister = ctypes.string_at(bits.ctypes.state_address, _TWISTER_BYTES)
    with_spare_normal = _fields(np.random.mtrand._rand, np.random.RandomState)
    return _fields(python, _random.Random), python.gauss_next, twister, with_spare_normal


def _fields(instance: object, cls: type) -> bytes:
    """The C struct of a class that is written in C, without the count of references."""
    return ctypes.string_at(id(instance) + object.__basicsize__, cls.__basicsize__ - object.__basicsize__)
