"""A tensor that stores one shard on each rank and behaves as the full tensor."""

from lightning_mp.tensor import bypasses, dispatch  # noqa: F401  (gives the classes their behaviour)
from lightning_mp.tensor.compiled import recording  # noqa: F401
