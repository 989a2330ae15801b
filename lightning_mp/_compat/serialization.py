"""The private parts of `torch.save`.

It asks for a `LateTensor`'s values only when it writes them, as it does for a tensor on a device.
"""

import pickle
from collections import OrderedDict
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from lightning_mp._compat.patches import Patches

LATE_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class _LateStorage(torch.UntypedStorage):
    get: Callable[[], Tensor]
    is_missing = False  # The pickle refers to this storage, but its values have not been asked for.

    def cpu(self) -> torch.UntypedStorage:
        self.is_missing = False
        return self.get().untyped_storage()


class LateTensor:
    """Is saved as the tensor that `get` returns, which must be on the CPU and fill its storage contiguously."""

    def __init__(self, shape: torch.Size, dtype: torch.dtype, get: Callable[[], Tensor]) -> None:
        self._blank = torch.empty(shape, dtype=dtype, device="meta")
        self._storage = _LateStorage(self._blank.nbytes, device="meta")
        self._storage.get = get

    @property
    def is_missing(self) -> bool:
        return self._storage.is_missing

    def __reduce_ex__(self, protocol: Any) -> Any:
        blank, self._storage.is_missing = self._blank, True
        typed: Any = torch.storage.TypedStorage(wrap_storage=self._storage, dtype=blank.dtype, _internal=True)
        typed._fake_device = torch.device("cpu")
        return torch._utils._rebuild_tensor_v2, (typed, 0, tuple(blank.shape), blank.stride(), False, OrderedDict())


def save_with_python_pickler(patches: Patches) -> None:
    """Makes `torch.save` use the pickler that is written in Python, which looks each value's type up in a table."""
    module = SimpleNamespace(Pickler=pickle._Pickler)

    def wrap(save: Callable) -> Callable:
        return lambda obj, file, used, *rest: save(obj, file, module if used is pickle else used, *rest)

    patches.wrap(torch.serialization, "_save", wrap)
