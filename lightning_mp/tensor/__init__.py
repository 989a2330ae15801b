"""A tensor that stores a slice and behaves as the whole."""

from lightning_mp.tensor import bypasses, dispatch  # noqa: F401  (gives the classes their behaviour)
from lightning_mp.tensor.compiled import recording  # noqa: F401
