"""Initialises a large model so that each rank draws and edits only the elements that it stores.

Under `sharded_draws`, `uniform_`, `normal_` and `trunc_normal_` take a key from the generator, and compute each
element from that key and its index (`counters.py`). They do so for every tensor, sharded or not. So the values never
depend on the mesh, nor on whether some other call has gathered a tensor.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.nn import init
from torch.overrides import TorchFunctionMode

from lightning_mp._compat.dispatch import run_body, tree_leaves, unobserved
from lightning_mp._compat.modules import TRUNCATED_NORMAL
from lightning_mp._compat.patches import Patches
from lightning_mp._compat.tensors import has_storage
from lightning_mp.init import counters
from lightning_mp.init.edit_log import Edit, Lazy, View
from lightning_mp.init.shards import local_elements, views_without_gathering
from lightning_mp.tensor.containers import tensors_in
from lightning_mp.tensor.fallback import name_of
from lightning_mp.tensor.sharded import Proxy, ReplicatedView, ShardedTensor

# A model with more weights to initialise than this uses `sharded_draws`. With AdamW this many fill a GPU of 80 GB.
MOST_DRAWN_IN_FULL = 4_000_000_000

_WRAPPERS = (init.uniform_, init.normal_, init.constant_, init.kaiming_uniform_)  # a mode sees these, not their bodies
_VIEWS = {"__getitem__", "as_strided", "select", "narrow", "chunk", "split", "unbind", "T", "mT", "t", "transpose"}
# Each of these either sets an element or keeps a NaN, which marks an element that has no value yet.
_ELEMENTWISE = {
    *("fill_", "zero_", "add_", "sub_", "mul_", "div_", "__iadd__", "__isub__", "__imul__", "__itruediv__"),
    *("neg_", "abs_", "clamp_", "clip_", "erfinv_", "exp_", "log_", "sqrt_"),
}
_ON_SHARDS = {*_ELEMENTWISE, *(each.__name__ for each in _WRAPPERS), TRUNCATED_NORMAL, "__setitem__"}
_READ_NO_VALUES = {
    *("data", "detach", "shape", "size", "dim", "ndim", "numel", "stride", "storage_offset"),
    *("dtype", "device", "is_meta", "requires_grad", "is_floating_point", "as_strided"),
}


def works_on_shards(edit: Edit) -> bool:
    """Returns whether the edit's result for an element depends on no other element, and on no other tensor."""
    operands = [leaf for leaf in tree_leaves((edit.args, edit.kwargs)) if isinstance(leaf, (View, Lazy, Tensor))]
    is_unary = len(operands) == 1 and isinstance(operands[0], View)
    return is_unary and edit.dtype.is_floating_point and getattr(edit.func, "__name__", "") in _ON_SHARDS


@contextmanager
def sharded_draws() -> Iterator[None]:
    mode = ShardedDraws()
    with Patches() as patches, mode:
        patches.wrap(init, TRUNCATED_NORMAL, mode.wrap_truncated_normal)  # no mode sees that function
        yield
    for storage, draw in list(mode.delayed.items()):
        draw(storage)


class ShardedDraws(TorchFunctionMode):
    """Runs draws, views and elementwise edits on local shards, without communication.

    A draw that fills an entire storage is delayed until that is used, since a later draw often replaces it.
    """

    def __init__(self) -> None:
        super().__init__()
        self.delayed = WeakKeyDictionary[UntypedStorage, Callable[[UntypedStorage], None]]()

    def __torch_function__(self, func: Any, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        if func in _WRAPPERS:
            with self:
                return run_body(func, args, kwargs)
        if func in (Tensor.uniform_, Tensor.normal_) and _is_drawable(args[0]):
            func(torch.empty(0, dtype=args[0].dtype, device="cpu"), *args[1:], **kwargs)  # torch checks the arguments
            return self._draw(args[0], _distribution(func, *args, **kwargs), kwargs.get("generator"))
        tensors = tensors_in((args, kwargs))
        if name not in _READ_NO_VALUES:
            for tensor in tensors:
                self._finish_draw(tensor)
        if len(tensors) == 1 and args and isinstance(args[0], (ShardedTensor, ReplicatedView)):
            if name in _VIEWS and (views := views_without_gathering(func, *args, **kwargs)) is not None:
                return views
            if name in _ELEMENTWISE and _edit_locally(func, *args, **kwargs):
                return args[0]
            if name == "__setitem__" and isinstance(args[2], (int, float)):
                view = views_without_gathering(Tensor.__getitem__, *args[:2])
                if view is not None and _edit_locally(Tensor.fill_, view, args[2]):
                    return None
        return func(*args, **kwargs)

    def wrap_truncated_normal(self, original: Callable) -> Callable:
        def draw(tensor: Tensor, mean: float, std: float, a: float, b: float, generator: Any = None) -> Tensor:
            with unobserved():
                if _is_drawable(tensor) and (found := counters.truncated_normal(*map(float, (mean, std, a, b)))):
                    return self._draw(tensor, found, generator)
            return original(tensor, mean, std, a, b, generator)

        return draw

    def _draw(self, tensor: Tensor, distribution: counters.Distribution, generator: torch.Generator | None) -> Tensor:
        if (elements := local_elements(tensor)) is None:
            full = self._draw(torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu"), distribution, generator)
            self._finish_draw(full)
            self._finish_draw(tensor)
            return tensor.copy_(full)
        local, offsets = elements
        storage, view, dtype, key = local.untyped_storage(), View.of(local), tensor.dtype, counters.new_key(generator)

        def draw(memory: UntypedStorage) -> None:
            # This closure holds no tensor, so a temporary that is never read is freed and never drawn.
            counters.fill(view.on(torch.empty(0, dtype=dtype, device="cpu").set_(memory)), offsets, key, distribution)

        # A storage that numpy shares is not resizable, and may be read without any call that this mode sees.
        if local.nbytes == storage.nbytes() and storage.resizable():
            self.delayed[storage] = draw
        else:
            self._finish_draw(tensor)
            draw(storage)
        return tensor

    def _finish_draw(self, tensor: Tensor) -> None:
        local = tensor.local if isinstance(tensor, Proxy) else tensor
        if self.delayed and has_storage(local) and (draw := self.delayed.pop(local.untyped_storage(), None)):
            draw(local.untyped_storage())


def _is_drawable(tensor: Tensor) -> bool:
    return tensor.dtype.is_floating_point and tensor.dtype.itemsize > 1 and tensor.device.type == "cpu"


def _distribution(func: Callable, tensor: Tensor, *args: Any, **kwargs: Any) -> counters.Distribution:
    names = ("from", "to") if func is Tensor.uniform_ else ("mean", "std")
    given = {**dict(zip(names, args)), **kwargs}
    first, second = float(given.get(names[0], 0)), float(given.get(names[1], 1))
    return counters.uniform(tensor.dtype, first, second) if func is Tensor.uniform_ else counters.normal(first, second)


def _edit_locally(func: Callable, tensor: Tensor, *args: Any, **kwargs: Any) -> bool:
    """Applies an elementwise edit to the tensor's local elements. Returns False if those cannot be found."""
    if (elements := local_elements(tensor)) is not None:
        func(elements.local, *args, **kwargs)
    return elements is not None
