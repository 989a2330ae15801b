"""Tells the `ConsistencyCheck` what a call on sharded tensors has combined."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from lightning_mp.tensor.calls import edited_by
from lightning_mp.tensor.consistency import Arguments, ConsistencyCheck, digest_of
from lightning_mp.tensor.containers import tensors_in
from lightning_mp.tensor.fallback import name_of
from lightning_mp.tensor.rules import pointwise, shapes
from lightning_mp.tensor.rules.dense import Dense
from lightning_mp.tensor.sharded import Proxy, ShardedTensor
from lightning_mp.tensor.steps import functions

# Their result stands for their first operand. One rank may make such a copy alone, and each names its own device.
_COPIES = shapes.DETACHES | frozenset(functions("type type_as")) | pointwise.CASTS.difference(functions("full_like"))
_TAKE_A_SHAPE = frozenset(functions("view_as reshape_as expand_as"))  # and not the values of their other operand


class CallKind(NamedTuple):
    """It holds for all calls with one signature. The places are among the call's tensors."""

    arguments: Arguments | None  # None for a copy
    sharded: list[int]
    whole: list[int]  # those that meet the slices
    is_edit: bool
    is_layer: bool
    is_plain: bool  # it has only sharded tensors and exact arguments, and neither edits nor is a layer

    @classmethod
    def of(cls, func: Callable, args: tuple, kwargs: dict, tensors: list[Any], step: Any) -> "CallKind":
        """`step` is None if the call has run on gathered tensors. Its operands then meet slices only by an edit."""
        name, is_edit = name_of(func), bool(edited_by(func, args, kwargs))
        sharded = [place for place, each in enumerate(tensors) if isinstance(each, Proxy)]
        is_read = is_edit or (step is not None and func not in _TAKE_A_SHAPE)
        first = int(kwargs.get("beta") == 0)  # it may then be `torch.empty`
        whole = [place for place in range(first, len(tensors)) if is_read and place not in sharded]
        arguments = None if func in _COPIES else Arguments.of(name, args, kwargs)
        is_plain = not (whole or is_edit or isinstance(step, Dense) or arguments is None or arguments.floats)
        return cls(
            arguments, sharded, whole, is_edit, isinstance(step, Dense), is_plain and len(sharded) == len(tensors)
        )

    def record(self, check: ConsistencyCheck, tensors: list[Any], result: Any, has_communicated: bool) -> None:
        sharded = [tensors[place] for place in self.sharded]
        if self.arguments is None:
            key = digest_of(sharded[0])
        else:
            whole = [tensors[place] for place in self.whole]
            key = check.note_call(self.arguments, sharded, whole, self.is_layer)
        if has_communicated or self.is_edit:
            check.note_mixing(key, sharded[0].label, result)
        if type(result) is not Tensor:
            for each in (result,) if type(result) is ShardedTensor else tensors_in(result):
                if isinstance(each, Proxy) and each is not sharded[0]:
                    each.call_digest = key
