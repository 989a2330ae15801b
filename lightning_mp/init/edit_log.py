"""The edits that a meta tensor has had, kept so that they can be replayed with values (deferred initialisation)."""

import itertools
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from lightning_mp._compat.dispatch import tree_leaves, tree_map_only
from lightning_mp._compat.modules import TRUNCATED_NORMAL
from lightning_mp._compat.tensors import base_of
from lightning_mp.init.streams import Draw, note_draw
from lightning_mp.tensor.placement import Shard
from lightning_mp.tensor.sharded import own_part

_LOG = "_lightning_mp_edit_log"
_OVERWRITING = {  # their result does not depend on what the tensor held
    *("copy_", "fill_", "zero_", "constant_", "eye", "dirac_", "orthogonal_", "sparse_", "kaiming_uniform_"),
    *("normal_", "uniform_", "trunc_normal_", TRUNCATED_NORMAL, "bernoulli_", "exponential_", "random_"),
}
_WRITING = {  # these set some elements, whatever those held
    *("__setitem__", "index_put_", "index_fill_", "index_copy_", "masked_fill_", "masked_scatter_", "scatter_"),
    *("fill_diagonal_", "tril_", "triu_", "put_", "cauchy_", "geometric_", "log_normal_"),
}
_RANDOM = re.compile("normal|uniform|rand|bernoulli|exponential|cauchy|geometric|orthogonal|sparse|dropout")

# A *serial* is a logical timestamp. The count starts at the clock's time, so a spawned process follows its parent.
serials = itertools.count(time.time_ns())


@dataclass(frozen=True)
class View:
    """A tensor's position in its storage. Among an edit's arguments it stands for that view of the edited storage."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def on(self, base: Tensor) -> Tensor:
        return base.as_strided(self.shape, self.stride, self.offset)

    def covers(self, layout: "View") -> bool:
        """Returns whether this view reaches every element of a storage that has this layout."""
        repeats = any(size > 1 and not stride for size, stride in zip(self.shape, self.stride))
        return not repeats and torch.Size(self.shape).numel() == torch.Size(layout.shape).numel()


class Lazy:
    """An edit's argument that is read, usually from a file, only when the edit is replayed."""

    def read(self) -> Tensor:
        """Returns the full value, in a tensor that the caller may edit."""
        raise NotImplementedError

    def read_part(self, part: Shard) -> Tensor:
        """Returns the local shard of the value. A subclass may be able to read it without the rest."""
        return own_part(self.read(), part)


class Edit(NamedTuple):
    """A call that changed a storage."""

    serial: int
    layout: View  # the entire storage's layout at that time
    dtype: torch.dtype
    func: Callable | None
    args: tuple
    kwargs: dict
    overwrites: bool  # it sets every element
    initialiser: int | None  # the identity of the module whose `reset_parameters` or `_init_weights` made it
    casts: tuple[torch.dtype, ...] = ()  # the dtypes to which the tensor was cast after it
    draw: Draw | None = None  # set if it takes random numbers, or stands for an initialiser that may
    is_partial: bool = False  # it goes through an index, or through a view of some elements

    @property
    def is_lost(self) -> bool:
        """Whether it cannot be replayed. The tensor then has no values until a later edit overwrites it."""
        return self.func is None

    @property
    def writes(self) -> bool:
        """Whether it can give values to elements that had none."""
        name = getattr(self.func, "__name__", "")
        return name in _OVERWRITING or name in _WRITING or "out" in self.kwargs

    @property
    def is_snapshot(self) -> bool:
        """Whether it copies from an ordinary tensor, whose values it keeps in memory."""
        return self.func is Tensor.copy_ and any(isinstance(each, Tensor) for each in self.args)

    @property
    def is_load(self) -> bool:
        """Whether it overwrites the tensor with a value from a file."""
        return self.overwrites and self.func is Tensor.copy_ and isinstance(self.args[-1], Lazy)


@dataclass(eq=False)
class EditLog:
    """One storage's history. Views share it, and a copy starts with the same edits, so it gets the same values."""

    layout: View
    dtype: torch.dtype
    edits: list[Edit] = field(default_factory=list)
    origin: int = field(default_factory=lambda: next(serials))  # identifies the tensor and its copies
    born: int = 0  # the serial at which a module first registered the tensor
    owner: tuple[int, str] | None = None  # that module's identity, and the tensor's name there
    built_on_meta: bool = False  # that module was seen being built on the meta device
    computed_from: str | None = None  # for a temporary, the label of the loaded tensor from which it was computed
    working_dtype: torch.dtype | None = None  # the dtype in which to compute edits, for an adapter that was cast early
    is_copy: bool = False  # no module has registered this copy yet, so `born` and `owner` are its original's
    moved: bool = False  # the tensor came to the meta device from another one, so its earlier edits are unknown
    displaced: tuple["EditLog", ...] = ()  # the tensors that it replaced, whose random draws must be replayed too

    @property
    def label(self) -> str | None:
        """The name in error messages: that of a module's tensor, or of the loaded one from which this was computed."""
        return f"`{self.owner[1]}` of shape {self.layout.shape}" if self.owner else self.computed_from

    @property
    def is_loaded(self) -> bool:
        """Whether the values come from `load_weights`."""
        return self.computed_from is not None or any(edit.is_load for edit in self.edits)

    @property
    def was_overwritten(self) -> bool:
        return any(edit.overwrites for edit in self.edits)

    def note(self, func: Callable, args: tuple, kwargs: dict, initialiser: int | None = None) -> None:
        """Appends an edit that can be replayed. In its arguments, a `View` stands for the edited tensor."""
        views = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, View)]
        overwrites = func.__name__ in _OVERWRITING and len(views) == 1 and views[0].covers(self.layout)
        dtype, casts = (self.working_dtype, (self.dtype,)) if self.working_dtype else (self.dtype, ())
        draw = note_draw(kwargs.get("generator")) if _RANDOM.search(func.__name__) else None
        is_partial = self.is_partial(func, views[0]) if views else False
        if overwrites:  # so that loading again and again keeps only one copy
            self.edits = [edit for edit in self.edits if not edit.is_snapshot]
        call = func, args, kwargs
        self.edits.append(
            Edit(next(serials), self.layout, dtype, *call, overwrites, initialiser, casts, draw, is_partial)
        )

    def note_loss(self, initialiser: int | None = None, **details: Any) -> None:
        """Appends an edit that cannot be replayed. `details` are further fields of the `Edit`."""
        if initialiser is not None and "draw" not in details:
            details["draw"] = note_draw()
        edit = Edit(next(serials), self.layout, self.dtype, None, (), {}, False, initialiser)
        self.edits.append(edit._replace(**details))

    def is_partial(self, func: Callable, view: View) -> bool:
        return func.__name__ in _WRITING or not view.covers(self.layout)

    def displace(self, old: "EditLog") -> None:
        """Notes that this tensor has replaced `old`, of which only the random draws matter from now on."""
        if any(edit.is_snapshot for edit in old.edits):
            old = replace(old, edits=[edit for edit in old.edits if not edit.is_snapshot])
        self.displaced = (*self.displaced, old)

    def copied(self, layout: View, dtype: torch.dtype) -> "EditLog":
        """Returns the log for a copy of the tensor that has this layout and dtype."""
        edits = list(self.edits)
        if edits and dtype != self.dtype:
            edits[-1] = edits[-1]._replace(casts=(*edits[-1].casts, dtype))
        return replace(self, layout=layout, dtype=dtype, edits=edits, working_dtype=None, is_copy=True)

    def from_file(self, view: View) -> Lazy | None:
        """Returns a view's value if the last edit has loaded the tensor from a file, and otherwise None."""
        return _Loaded(self.edits[-1], self.layout, view) if self.edits and self.edits[-1].is_load else None


@dataclass(frozen=True)
class _Loaded(Lazy):
    """A view of a tensor, right after the edit `load`."""

    load: Edit
    layout: View
    view: View

    def read(self) -> Tensor:
        return self.view.on(laid_out(evaluate([self.load], None), self.layout))

    def read_part(self, part: Shard) -> Tensor:
        target, value = self.load.args
        if not target == self.load.layout == self.layout == self.view:  # the tensor is not the one that was loaded
            return super().read_part(part)
        return reduce(Tensor.to, (self.load.dtype, *self.load.casts), value.read_part(part))


def log_of(tensor: Tensor) -> EditLog:
    """Returns the log that is kept on the tensor's storage. For a `Deferred`, `__torch_function__` must be off."""
    kept = vars(tensor.untyped_storage())
    if _LOG not in kept:
        base = tensor if (viewed := base_of(tensor)) is None else viewed
        flat = View((tensor.untyped_storage().nbytes() // base.element_size(),), (1,), 0)
        kept[_LOG] = EditLog(View.of(base) if View.of(base).covers(flat) else flat, base.dtype)
    return kept[_LOG]


def set_log(tensor: Tensor, log: EditLog) -> None:
    vars(tensor.untyped_storage())[_LOG] = log


def laid_out(value: Tensor, layout: View) -> Tensor:
    """Returns the value with this layout's strides, as a copy if it has others."""
    if View.of(value) == layout:
        return value
    return torch.empty_strided(layout.shape, layout.stride, dtype=value.dtype, device="cpu").copy_(value)


def evaluate(edits: Sequence[Edit], value: Tensor | None, real: Callable[[Tensor], Tensor] = Tensor.detach) -> Tensor:
    """Returns a storage's content after `edits`, none of which is lost. `value` is its content before, if that matters.

    `real` gives what to use for each ordinary tensor among the arguments.
    """
    for edit in edits:
        layout = edit.layout
        if edit.is_load and edit.args[0] == layout:  # this saves allocating a second full tensor
            value = laid_out(edit.args[1].read().to(edit.dtype).expand(layout.shape), layout)
        else:
            if value is None:
                value = torch.empty_strided(layout.shape, layout.stride, dtype=edit.dtype, device="cpu")
            value = laid_out(value if value.dtype == edit.dtype else value.to(edit.dtype), layout)
            _call(edit, value, real)
        for dtype in edit.casts:
            value = value.to(dtype)
    assert value is not None
    return value


def _call(edit: Edit, base: Tensor, real: Callable[[Tensor], Tensor]) -> None:
    def given(argument: Any) -> Tensor:
        if isinstance(argument, View):
            return argument.on(base)
        return argument.read() if isinstance(argument, Lazy) else real(argument)

    assert edit.func is not None
    args, kwargs = tree_map_only((View, Lazy, Tensor), given, (edit.args, edit.kwargs))
    # `drawing.py` may have replaced that function since the edit was logged.
    func = getattr(torch.nn.init, TRUNCATED_NORMAL) if edit.func.__name__ == TRUNCATED_NORMAL else edit.func
    func(*args, **kwargs)
