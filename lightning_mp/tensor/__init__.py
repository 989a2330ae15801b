"""A tensor that stores a slice and behaves as the whole."""

from lightning_mp.tensor import bypasses, dispatch  # noqa: F401  (gives the classes their behaviour)
