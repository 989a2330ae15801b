"""The collectives of a forward or backward pass, as `torch.library` operators, so that modes and compilers see them.

They have no gradients; `tensor/redistribute.py` pairs each with its backward collective. A group is passed as its
`handle`, and tensors are sent flat. The operators that return a new tensor can be compiled, and keep their order in a
graph. Those whose names end in an underscore work in place, which saves a copy.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_mp._compat.dispatch import in_dispatch_mode, in_fake_mode, in_function_mode, in_transform
from lightning_mp._compat.operators import keep_in_order
from lightning_mp._compat.tensors import is_batched, is_zero_tensor, storage_id
from lightning_mp.comm.group import Group
from lightning_mp.comm.transports.base import Counts

LIBRARY = torch.library.Library("lightning_mp", "DEF")


def _operator(signature: str, result_shape: Callable[..., Sequence[int]] | None = None) -> Callable:
    """Returns a decorator that makes a function the kernel of a new operator, and replaces it by a call of that.

    `torch.library.custom_op` would do the same, but with several more layers of Python in each call.
    """

    def define(kernel: Callable) -> Callable:
        name = kernel.__name__

        def fake_kernel(tensor: Tensor, *args: object) -> Tensor | None:
            if not in_fake_mode():  # a meta tensor of a dry run, whose fake transport counts the traffic
                return kernel(tensor, *args)
            return None if result_shape is None else tensor.new_empty(result_shape(tensor, *args))

        LIBRARY.define(name + signature, tags=torch.Tag.cudagraph_unsafe)  # a replay would skip the header check
        LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
        torch.library.register_fake(f"lightning_mp::{name}", fake_kernel, lib=LIBRARY)
        if result_shape is not None:
            keep_in_order(LIBRARY, name)
        operator = getattr(torch.ops.lightning_mp, name).default

        def call(tensor: Tensor, *args: object) -> Any:
            """Skips the dispatcher, which costs more than a small collective, unless something observes the call."""
            is_unobserved = type(tensor) is Tensor and not (in_dispatch_mode() or in_function_mode() or in_transform())
            is_plain = is_unobserved and not (tensor.is_conj() or tensor.is_neg() or is_zero_tensor(tensor))
            return kernel(tensor, *args) if is_plain and not is_batched(tensor) else operator(tensor, *args)

        return call

    return define


@_operator("(Tensor tensor, int group, str tag) -> Tensor", lambda tensor, *_: tensor.shape)
def all_reduce(tensor: Tensor, group: int, tag: str) -> Tensor:
    return Group.with_handle(group).all_reduce(tensor.clone(memory_format=torch.contiguous_format), tag)


@_operator("(Tensor(a!) tensor, int group, str tag) -> ()")
def all_reduce_(tensor: Tensor, group: int, tag: str) -> None:
    """Sums a contiguous tensor in place."""
    Group.with_handle(group).all_reduce(tensor, tag)


@_operator("(Tensor(a!) tensor, int group, str tag) -> ()")
def start_all_reduce_(tensor: Tensor, group: int, tag: str) -> None:
    """Starts `all_reduce_` in the background. The tensor must not be used before `wait_`."""
    ranks = Group.with_handle(group)
    ranks.in_flight[storage_id(tensor)] = ranks.start_all_reduce(tensor, tag)


@_operator("(Tensor(a!) tensor, int group) -> ()")
def wait_(tensor: Tensor, group: int) -> None:
    Group.with_handle(group).in_flight.pop(storage_id(tensor))()


@_operator("(Tensor tensor, int group, str tag) -> Tensor", lambda *_: [1])
def start_all_reduce(tensor: Tensor, group: int, tag: str) -> Tensor:
    """Starts `all_reduce` in the background. Returns a ticket for `wait`, which is blank since sums end in order."""
    ranks, total = Group.with_handle(group), tensor.clone(memory_format=torch.contiguous_format)
    ranks.tickets.append((ranks.start_all_reduce(total, tag), total))
    return tensor.new_empty(1)


@_operator("(Tensor ticket, SymInt[] shape, Tensor[] after, int group) -> Tensor", lambda _, shape, *__: shape)
def wait(ticket: Tensor, shape: Sequence[int], after: Sequence[Tensor], group: int) -> Tensor:
    """Returns the sum. A compiler must compute the tensors in `after` first, so they overlap the all-reduce."""
    finish, total = Group.with_handle(group).tickets.popleft()
    finish()
    return total


@_operator("(Tensor tensor, SymInt[] counts, int group, str tag) -> Tensor", lambda _, counts, *__: [sum(counts)])
def all_gather(tensor: Tensor, counts: Sequence[int], group: int, tag: str) -> Tensor:
    return Group.with_handle(group).all_gather(tensor, counts, tag)


def _shard_shape(_: Tensor, counts: Sequence[int], group: int, tag: str) -> list[int]:
    return [counts[Group.with_handle(group).rank]]


@_operator("(Tensor tensor, SymInt[] counts, int group, str tag) -> Tensor", _shard_shape)
def reduce_scatter(tensor: Tensor, counts: Sequence[int], group: int, tag: str) -> Tensor:
    return Group.with_handle(group).reduce_scatter(tensor, counts, tag)


@_operator(
    "(Tensor tensor, SymInt[] sent, SymInt[] received, SymInt largest, SymInt total, int group, str tag) -> Tensor",
    lambda _, sent, received, *__: [sum(received)],
)
def all_to_all(
    tensor: Tensor, sent: Sequence[int], received: Sequence[int], largest: int, total: int, group: int, tag: str
) -> Tensor:
    """Runs `Group.all_to_all`. The sizes are the fields of `Counts`."""
    return Group.with_handle(group).all_to_all(tensor, Counts(sent, received, largest, total), tag)
