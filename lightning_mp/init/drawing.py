"""Initialises a large model so that each rank draws and edits only the elements that it stores.

Under `DrawingInParts`, `uniform_`, `normal_` and `trunc_normal_` take a key from the generator, and compute each
element from that key and its index (`counters.py`). They do so for every tensor, sharded or not. So the values never
depend on the mesh, nor on whether some other call has made a tensor whole.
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
from lightning_mp.init.parts import part_of, views_without_gathering
from lightning_mp.tensor.containers import tensors_in
from lightning_mp.tensor.fallback import name_of
from lightning_mp.tensor.sharded import Proxy, ShardedTensor, WholeView

# A model with more weights to initialise than this is drawn in parts. With AdamW this many fill a GPU of 80 GB.
MOST_DRAWN_WHOLE = 4_000_000_000

_WRAPPERS = (init.uniform_, init.normal_, init.constant_, init.kaiming_uniform_)  # a mode sees these, not their bodies
_VIEWS = {"__getitem__", "as_strided", "select", "narrow", "chunk", "split", "unbind", "T", "mT", "t", "transpose"}
# Each of these either sets an element or keeps a NaN, which marks an element that has no value yet.
_ELEMENTWISE = {
    *("fill_", "zero_", "add_", "sub_", "mul_", "div_", "__iadd__", "__isub__", "__imul__", "__itruediv__"),
    *("neg_", "abs_", "clamp_", "clip_", "erfinv_", "exp_", "log_", "sqrt_"),
}
_IN_PARTS = {*_ELEMENTWISE, *(each.__name__ for each in _WRAPPERS), TRUNCATED_NORMAL, "__setitem__"}
_READ_NO_VALUES = {
    *("data", "detach", "shape", "size", "dim", "ndim", "numel", "stride", "storage_offset"),
    *("dtype", "device", "is_meta", "requires_grad", "is_floating_point", "as_strided"),
}


def works_in_parts(edit: Edit) -> bool:
    """Whether the edit's result for an element depends on no other element, and on no other tensor."""
    operands = [leaf for leaf in tree_leaves((edit.args, edit.kwargs)) if isinstance(leaf, (View, Lazy, Tensor))]
    is_unary = len(operands) == 1 and isinstance(operands[0], View)
    return is_unary and edit.dtype.is_floating_point and getattr(edit.func, "__name__", "") in _IN_PARTS


@contextmanager
def drawing_in_parts() -> Iterator[None]:
    mode = DrawingInParts()
    with Patches() as patches, mode:
        patches.wrap(init, TRUNCATED_NORMAL, mode.truncating)  # no mode sees that function
        yield
    for storage, draw in list(mode.delayed.items()):
        draw(storage)


class DrawingInParts(TorchFunctionMode):
    """A draw that fills a whole storage is delayed until that is used, since a later draw often replaces it."""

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
        if len(tensors) == 1 and args and isinstance(args[0], (ShardedTensor, WholeView)):
            if name in _VIEWS and (views := views_without_gathering(func, *args, **kwargs)) is not None:
                return views
            if name in _ELEMENTWISE and _edit_part(func, *args, **kwargs):
                return args[0]
            if name == "__setitem__" and isinstance(args[2], (int, float)):
                view = views_without_gathering(Tensor.__getitem__, *args[:2])
                if view is not None and _edit_part(Tensor.fill_, view, args[2]):
                    return None
        return func(*args, **kwargs)

    def truncating(self, original: Callable) -> Callable:
        def draw(tensor: Tensor, mean: float, std: float, a: float, b: float, generator: Any = None) -> Tensor:
            with unobserved():
                if _is_drawable(tensor) and (found := counters.truncated_normal(*map(float, (mean, std, a, b)))):
                    return self._draw(tensor, found, generator)
            return original(tensor, mean, std, a, b, generator)

        return draw

    def _draw(self, tensor: Tensor, distribution: counters.Distribution, generator: torch.Generator | None) -> Tensor:
        if (part := part_of(tensor)) is None:
            whole = self._draw(torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu"), distribution, generator)
            self._finish_draw(whole)
            self._finish_draw(tensor)
            return tensor.copy_(whole)
        storage, place, dtype = part.local.untyped_storage(), View.of(part.local), tensor.dtype
        offsets, key = part.offsets, counters.new_key(generator)

        def draw(memory: UntypedStorage) -> None:
            """It holds no tensor, so a temporary that is never read is freed and never drawn."""
            counters.fill(place.on(torch.empty(0, dtype=dtype, device="cpu").set_(memory)), offsets, key, distribution)

        # A storage that numpy shares is not resizable, and may be read without any call that this mode sees.
        if part.local.nbytes == storage.nbytes() and storage.resizable():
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


def _edit_part(func: Callable, tensor: Tensor, *args: Any, **kwargs: Any) -> bool:
    """Returns whether it could."""
    if (part := part_of(tensor)) is not None:
        func(part.local, *args, **kwargs)
    return part is not None
