"""Tells the `ConsistencyCheck` what a call on sharded tensors has combined."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from lightning_mp.tensor.calls import edited_by
from lightning_mp.tensor.consistency import Arguments, ConsistencyCheck, digest_of
from lightning_mp.tensor.containers import tensors_in
from lightning_mp.tensor.descriptions import functions
from lightning_mp.tensor.fallback import name_of
from lightning_mp.tensor.rules import pointwise, shapes
from lightning_mp.tensor.rules.dense import Dense
from lightning_mp.tensor.sharded import Proxy, ShardedTensor

# The result of these has its first operand's digest, since only one rank may make the copy, or each names its device.
_COPIES = shapes.DETACHES | frozenset(functions("type type_as")) | pointwise.CASTS.difference(functions("full_like"))
_TAKE_A_SHAPE = frozenset(functions("view_as reshape_as expand_as"))  # They do not read their second operand's values.


class CallKind(NamedTuple):
    """What the check needs to know about all calls with one signature. The indices are into the call's tensors."""

    arguments: Arguments | None  # None for a copy
    sharded: list[int]
    replicated: list[int]  # those whose values are combined with shards
    is_edit: bool
    is_layer: bool
    is_plain: bool  # whether it has only sharded tensors and no floats, and is neither an edit nor a layer

    @classmethod
    def of(cls, func: Callable, args: tuple, kwargs: dict, tensors: list[Any], description: Any) -> "CallKind":
        """`description` is None after the fallback, where an operand can reach a shard only by an edit."""
        name, is_edit = name_of(func), bool(edited_by(func, args, kwargs))
        sharded = [index for index, each in enumerate(tensors) if isinstance(each, Proxy)]
        is_read = is_edit or (description is not None and func not in _TAKE_A_SHAPE)
        first = int(kwargs.get("beta") == 0)  # The first operand may then be uninitialised.
        replicated = [index for index in range(first, len(tensors)) if is_read and index not in sharded]
        arguments = None if func in _COPIES else Arguments.of(name, args, kwargs)
        is_layer = isinstance(description, Dense)
        is_plain = not (replicated or is_edit or is_layer or arguments is None or arguments.floats)
        return cls(arguments, sharded, replicated, is_edit, is_layer, is_plain and len(sharded) == len(tensors))

    def record(self, check: ConsistencyCheck, tensors: list[Any], result: Any, has_communicated: bool) -> None:
        sharded = [tensors[index] for index in self.sharded]
        if self.arguments is None:
            key = digest_of(sharded[0])
        else:
            replicated = [tensors[index] for index in self.replicated]
            key = check.note_call(self.arguments, sharded, replicated, self.is_layer)
        if has_communicated or self.is_edit:
            check.note_mixing(key, sharded[0].label, result)
        if type(result) is not Tensor:
            for each in (result,) if type(result) is ShardedTensor else tensors_in(result):
                if isinstance(each, Proxy) and each is not sharded[0]:
                    each.call_digest = key
