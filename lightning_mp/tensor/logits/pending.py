"""A pending tensor stands for a head's logits, or for what casts, views and scaling have made of them."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_mp._compat.autograd import saved_tensor_hooks
from lightning_mp._compat.dispatch import in_forward_ad, in_transform, outside_transforms, unobserved, without_autocast
from lightning_mp._compat.recomputation import unrecorded
from lightning_mp._compat.tensors import is_unchanged_since, snapshot
from lightning_mp.tensor import imitation
from lightning_mp.tensor.containers import map_tensors, tensors_in
from lightning_mp.tensor.descriptions import HANDLERS, Aligned, Indexed, Reshaped, Split, describe, functions
from lightning_mp.tensor.logits.chunks import CASTS, Step
from lightning_mp.tensor.products import autocast_dtype
from lightning_mp.tensor.redistribute import tracked
from lightning_mp.tensor.rules import shapes
from lightning_mp.tensor.rules.autograd import ask_the_proxy
from lightning_mp.tensor.sharded import Pending, Proxy, local_tensor, proxy
from lightning_mp.tensor.swap import become

_ELEMENTWISE = CASTS | frozenset(functions("mul div true_divide __mul__ __rmul__ __truediv__ tanh sigmoid"))
_COPIES = frozenset(functions("contiguous clone detach"))
_LOG_SOFTMAX = frozenset(functions("log_softmax"))
_UNBIND = frozenset(functions("unbind"))
_MOVES = shapes.MAY_VIEW - frozenset(functions("expand broadcast_to")) - _COPIES
RECORDED = _ELEMENTWISE | _COPIES | _LOG_SOFTMAX | _UNBIND | _MOVES
_ABOUT_LAYOUT = frozenset(functions("stride is_contiguous storage_offset"))
_MAKE_OTHERS = frozenset(functions("new_zeros new_ones new_full new_empty new_tensor"))
LOSSES: dict[Callable, Callable[..., Any]] = {}  # `losses.py` fills it; an entry returns None to have the logits built


class Modes(NamedTuple):
    """The modes under which a call was made, and under which it is made again to build its result."""

    is_inference: bool
    has_grad: bool
    autocast: torch.dtype | None

    @classmethod
    def now(cls, like: Tensor) -> "Modes":
        return cls(torch.is_inference_mode_enabled(), torch.is_grad_enabled(), autocast_dtype(like))

    @contextmanager
    def restored(self, device: torch.device) -> Iterator[None]:
        autocast: Any
        if device.type == "meta":
            autocast = imitation.imitating(imitation.is_cpu, self.autocast)
        else:
            autocast = without_autocast() if self.autocast is None else torch.autocast(device.type, self.autocast)
        with torch.inference_mode(self.is_inference), torch.set_grad_enabled(self.has_grad), autocast:
            yield


class Head:
    """One call of a head, with the pending tensors that derive from it.

    Nobody else may have `x`, nor the weight and the bias unless they are listed as `editable`.
    """

    def __init__(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, editable: list[Tensor], is_first: bool, bypassed: list
    ) -> None:
        self.x, self.weight, self.bias, self.autocast = x, weight, bias, autocast_dtype(x)
        self.is_first = is_first  # No other loss of this step holds a gradient of the weight yet.
        self.members: list[weakref.ref] = []  # in the order of their creation
        self.bypassed = bypassed  # weak references to logits that a loss depends on, though its graph has none
        with unobserved():
            self._values = [(each, snapshot(local_tensor(each))) for each in editable]

    def logits(self) -> "PendingLogits":
        x, classes = self.x, len(self.weight)
        with unobserved():
            dtype = x.dtype if self.autocast is None or x.dtype == torch.float64 else self.autocast
            blank = torch.empty((*x.shape[:-1], classes), dtype=dtype, device="meta")
            rows = torch.arange(blank.numel() // classes, device=x.device).view(*x.shape[:-1], 1)
        is_tracked = any(tracked(each) for each in (x, self.weight, self.bias) if each is not None)
        return self.add(Form(rows, x.ndim - 1, (), False), blank, is_tracked, None)

    def add(self, form: "Form", blank: Tensor, requires_grad: bool, origin: "Origin | None") -> "PendingLogits":
        local = form.rows.new_empty(0, dtype=blank.dtype)
        tensor = proxy(PendingLogits, local, blank.shape, None)
        tensor.head, tensor.form, tensor.blank, tensor.is_tracked = self, form, blank, requires_grad
        tensor.origin, tensor.modes = origin, Modes.now(local)
        self.members.append(weakref.ref(tensor))
        return tensor

    @contextmanager
    def weights_as_they_were(self) -> Iterator[None]:
        """Undoes any edit since the head was called, for as long as the body runs."""
        with ExitStack() as stack:
            for tensor, values in self._values:
                if not is_unchanged_since(local := local_tensor(tensor), values):
                    stack.callback(setattr, local, "data", local.data)
                    local.data = values
            yield

    def build(self) -> None:
        """Turns all pending tensors into real ones at once, since an edit of one may have to reach the others."""
        members, self.members = [each for ref in self.members if (each := ref()) is not None], []
        # A checkpoint that is running now would not see these calls in its second run.
        hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
        with hooks if saved_tensor_hooks() else nullcontext(), outside_transforms(), unrecorded():
            while members:
                member = members.pop(0)
                with member.modes.restored(member.device):
                    become(member, self._compute(member.origin))

    def _compute(self, origin: "Origin | None") -> Tensor:
        if origin is None:
            for tensor, before in self._values:
                if tensor is self.weight and not is_unchanged_since(local_tensor(tensor), before):
                    reject_edit_at_backward(self.x, tensor, before)
            with self.weights_as_they_were():
                return F.linear(self.x, self.weight, self.bias)
        value = origin.func(origin.parent, *origin.args, **origin.kwargs)
        value = value if origin.piece is None else value[origin.piece]
        return value[...] if value is origin.parent else value


def reject_edit_at_backward(x: Tensor, weight: Tensor, before: Tensor) -> None:
    """Raises when `x` gets its gradient, if the weight is no longer `before`, from which that has come.

    One device would use the new values, except under autocast, whose graph has a copy too.
    """
    kept = [before]

    def check(_: Tensor) -> None:
        local, values = local_tensor(weight), kept.pop() if kept else None
        if values is not None and not is_unchanged_since(local, values) and not torch.equal(local, values):
            raise RuntimeError(
                "A head's weight was edited between its forward and its backward pass, while its logits were pending. "
                "Edit it before the forward pass, or after the backward pass."
            )

    if x.requires_grad and autocast_dtype(x) is None:
        x.register_hook(check)


class Form(NamedTuple):
    """How a pending tensor's values follow from the head's product."""

    rows: Tensor  # Each position's token. It has the tensor's shape, but length 1 along `axis`.
    axis: int  # the axis of the classes
    steps: tuple[Step, ...]
    is_log_softmax: bool


class Origin(NamedTuple):
    parent: Tensor
    func: Callable
    args: tuple
    kwargs: dict
    piece: int | None


class PendingLogits(Pending):
    head: Head
    form: Form
    blank: Tensor  # a meta tensor with its shape, strides and dtype
    is_tracked: bool
    origin: Origin | None  # None for the head's own result
    modes: Modes

    requires_grad = property(  # type: ignore[assignment]
        lambda self: self.is_tracked, lambda self, flag: self.requires_grad_(flag)
    )

    def build(self) -> None:
        self.head.build()

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        """One rank alone may print, and must then take the same path through the loss as the others."""
        if sharded := [each for each in (self.head.weight, self.head.x) if isinstance(each, Proxy)]:
            return f"pending logits from {sharded[0].label}, of shape {tuple(self.shape)}"
        self.build()
        return self.__repr__(**options)

    def note_loss(self) -> None:
        """Notes that a loss's gradient will pass by this tensor and by those that it was made from."""
        member: Any = self
        while member is not None:
            self.head.bypassed.append(weakref.ref(member))
            member = member.origin and member.origin.parent

    @classmethod
    def __torch_function__(cls, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if HANDLERS.get(func) is ask_the_proxy:
            return ask_the_proxy(func, *args, **kwargs)
        x, others = args[0] if args else None, tensors_in((args[1:], kwargs))
        if isinstance(x, cls) and not any(isinstance(each, Proxy) for each in others) and "out" not in kwargs:
            if func in _ABOUT_LAYOUT or func in _MAKE_OTHERS:
                return func(x.blank if func in _ABOUT_LAYOUT else x.local, *args[1:], **kwargs)
            run = _record if func in RECORDED else LOSSES.get(func)
            is_usual = not (saved_tensor_hooks() or in_transform() or in_forward_ad())
            if run is not None and is_usual and (result := run(func, x, args[1:], kwargs)) is not None:
                return result
        for each in tensors_in((args, kwargs)):
            if isinstance(each, cls):
                each.build()
        return func(*args, **kwargs)


def _record(func: Callable, x: PendingLogits, args: tuple, kwargs: dict) -> Any:
    """Returns the call's pending results, or None if it needs the values."""
    with unobserved():
        args, kwargs = map_tensors(Tensor.clone, (args, kwargs))  # An index may be edited before it is used.
        found = _moved(func, x, args, kwargs) if func in _MOVES or func in _UNBIND else _mapped(func, x, args, kwargs)
        if found is None or found is x:
            return found
        needs_grad = tracked(x) and func not in shapes.DETACHES
        if not isinstance(found, list):
            return x.head.add(found[0], found[1], needs_grad, Origin(x, func, args, kwargs, None))
        origins = (Origin(x, func, args, kwargs, piece) for piece in range(len(found)))
        return tuple(x.head.add(form, blank, needs_grad, origin) for (form, blank), origin in zip(found, origins))


def _mapped(func: Callable, x: PendingLogits, args: tuple, kwargs: dict) -> Any:
    """Returns the form and the blank after a call that keeps the shape, or `x` if the call returns its operand."""
    if func in _COPIES:
        blank = func(x.blank, *args, **kwargs)
        return x if blank is x.blank else (x.form, blank)
    if tensors_in((args, kwargs)) or {"rounding_mode", "memory_format"}.intersection(kwargs):
        return None
    sample = x.local.new_zeros([1] * x.ndim)
    result = func(sample, *args, **kwargs)  # It shows the dtype, also under autocast.
    if result is sample:
        return x
    if not isinstance(result, Tensor) or result.device != x.device or not result.is_floating_point():
        return None
    if x.form.is_log_softmax:
        return None
    if func not in _LOG_SOFTMAX:
        return x.form._replace(steps=(*x.form.steps, (func, args, kwargs))), torch.empty_like(
            x.blank, dtype=result.dtype
        )
    dim = args[0] if args else kwargs.get("dim")
    if dim not in (x.form.axis, x.form.axis - x.ndim) or result.itemsize < x.dtype.itemsize:
        return None
    widened: Any = (*x.form.steps, (Tensor.to, (result.dtype,), {}))
    return x.form._replace(steps=widened, is_log_softmax=True), x.blank.new_empty(x.shape, dtype=result.dtype)


def _moved(func: Callable, x: PendingLogits, args: tuple, kwargs: dict) -> Any:
    """Returns the form and the blank after a call that moves or selects tokens, or a list of those for each piece."""
    (rows, axis, *_), classes = x.form, x.shape[x.form.axis]
    is_last = axis == x.ndim - 1
    if func in _UNBIND:
        dim = range(x.ndim)[args[0] if args else kwargs.get("dim", 0)]
        pieces = zip(rows.unbind(dim), x.blank.unbind(dim))
        return None if dim == axis else [(x.form._replace(rows=r, axis=axis - (dim < axis)), b) for r, b in pieces]
    match describe(func, (x.blank, *args), kwargs):
        case Reshaped(shape=shape) if is_last and shape[-1:] == (classes,):
            rows, axis = rows.reshape(*shape[:-1], 1), len(shape) - 1
        case Indexed(index=index):
            place = [place for place, item in enumerate(index) if item is not None][axis]
            if index[place] != slice(0, classes, 1):
                return None
            rows, axis = rows[tuple(index)], sum(not isinstance(item, int) for item in index[:place])
        case Split(axis=dim, sizes=sizes) if dim != axis:
            return [(x.form._replace(rows=r), b) for r, b in zip(rows.split(sizes, dim), x.blank.split(sizes, dim))]
        case Aligned(axes=[[*_, -1], *_]) if func is Tensor.__getitem__ and is_last and not rows.is_meta:
            rows = rows[args[0]]  # The index has tensors, as in `logits[mask]`.
            return x.form._replace(rows=rows, axis=rows.ndim - 1), x.blank.new_empty((*rows.shape[:-1], classes))
        case Aligned(axes=[moved]) if func in shapes.VIEWS:
            rows, axis = func(rows, *args, **kwargs), x.ndim + moved[axis]  # type: ignore[operator]
        case _:
            return None
    blank = func(x.blank, *args, **kwargs)
    return x if blank is x.blank else (x.form._replace(rows=rows, axis=axis), blank)
