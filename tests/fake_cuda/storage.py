"""Making and resizing an `UntypedStorage` on a card, which a CPU build refuses. `torch.load` and `deepcopy` need it."""

from contextlib import contextmanager

import torch
from torch import _C, UntypedStorage


@contextmanager
def _unobserved():
    """The real methods call no operators, so no mode of Python may see these."""
    with _C._DisableTorchDispatch(), _C.DisableTorchFunction():
        yield


def _new(cls, *args, **kwargs):
    device = kwargs.get("device")
    if device is None or torch.device(device).type != "cuda":
        return _C.StorageBase.__new__(cls, *args, **kwargs)
    (content,) = args or (0,)
    with _unobserved():
        make = torch.empty if isinstance(content, int) else torch.tensor
        return make(content, dtype=torch.uint8, device=device).untyped_storage()


def _resize(storage, size):
    if storage.device.type != "cuda":
        return _C.StorageBase.resize_(storage, size)
    with _unobserved():
        torch.ops.fake_cuda.resize_storage(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage), size)
    return storage


def install() -> None:
    UntypedStorage.__new__ = staticmethod(_new)
    UntypedStorage.resize_ = _resize
