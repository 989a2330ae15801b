"""Keeps the values that tensors had before a call of a block. The second run reads those, and its edits are discarded.

Copying every large tensor for every call would cost the memory that recomputation is meant to save. So a block copies
all tensors only until its first optimizer step, learns which kinds of them get edited, and from then on copies those.
"""

import weakref
from collections.abc import Hashable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lightning_mp._compat.tensors import version_or_zero
from lightning_mp.tensor.containers import tensors_in
from lightning_mp.tensor.sharded import Proxy, ReplicatedView, ShardedTensor, wrap

SMALL_BYTES = 64 << 10
_MOST_BYTES = 256 << 20  # a larger tensor outside the block and its arguments is assumed to be a dataset


def local_of(tensor: Tensor) -> Tensor:
    """Returns the local shard of a sharded tensor, and any other tensor as it is."""
    return tensor.local if isinstance(tensor, Proxy) and tensor.context is not None else tensor


def _is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return type(tensor) in (Tensor, nn.Parameter) and is_dense and not tensor.is_inference()


def _differ(tensor: Tensor, before: Tensor) -> bool:
    """Compares values, since an edit by a kernel or through `.data` does not raise a tensor's version.

    This synchronises the device, so only a block's calls before its first optimizer step use it.
    """
    return not tensor.is_meta and not torch.equal(tensor, before)


@dataclass
class History:
    """Which tensors a block's earlier calls have edited."""

    first_update: int  # the number of optimizer steps before the block's first call
    shared: weakref.WeakValueDictionary  # copies by their tensor's id and version, which all blocks share
    edited: set[Hashable] = field(default_factory=set)  # kinds of tensors that change between a call's two runs
    edited_unseen: set[Hashable] = field(default_factory=set)  # kinds that a call edits without raising their version
    edits_weight: dict[int, bool] = field(default_factory=dict)  # by the weight's id


@dataclass(slots=True)
class _Value:
    tensor: Any
    version: int
    requires_grad: bool
    kind: Hashable  # tensors of one kind are expected to be edited alike. Small state has None, and is always copied.
    is_buffer: bool
    copy: Tensor | None
    is_edited: bool = False  # whether the call itself has edited it

    def has_new_version(self) -> bool:
        return version_or_zero(local_of(self.tensor)) != self.version


class Values:
    """Copies of the tensors that one call of a block can reach, as they were before the call.

    *State* here means a dense tensor that needs no gradient, or the shard of such a tensor.
    """

    def __init__(self, history: History, updates: int, arguments: Sequence[Any], weights: Sequence[Tensor]) -> None:
        self._history, self._is_learning = history, updates == history.first_update
        self._inputs = {id(each): each for each in tensors_in(arguments)}
        self._in_containers = {id(each) for each in tensors_in([a for a in arguments if isinstance(a, (list, dict))])}
        self._values: list[_Value] = []
        self._versions = [(weight, version_or_zero(weight)) for weight in weights]
        watched = [weight for weight in weights if history.edits_weight.get(id(weight), True) and _is_plain(weight)]
        self._weights = {id(weight): (weight, weight.detach().clone()) for weight in watched}

    def note(self, tensor: Tensor, is_own: bool, is_buffer: bool) -> None:
        """Records a tensor, and copies it if it may change. `is_own` says that the block or its arguments hold it."""
        is_input = id(tensor) in self._inputs
        tensor = tensor.base if isinstance(tensor, ReplicatedView) and not is_input else tensor
        local = local_of(tensor)
        is_state = _is_plain(local) and not tensor.requires_grad
        is_small = is_state and local.nbytes <= SMALL_BYTES
        is_weight = isinstance(tensor, nn.Parameter) and not (is_small and local is tensor)
        if is_weight or not (is_input or _is_plain(local)):
            return
        kind = None if is_small else id(tensor) if is_buffer else (tensor.ndim, tensor.dtype, is_state, is_own)
        is_wanted = (self._is_learning or kind in self._history.edited) and (is_own or local.nbytes <= _MOST_BYTES)
        copy = None
        if is_input and not is_state:
            copy = tensor.clone()
        elif is_small or is_buffer or is_wanted:
            copy = local.clone()
        self._values.append(_Value(tensor, version_or_zero(local), tensor.requires_grad, kind, is_buffer, copy))

    def after_call(self) -> None:
        """Learns which tensors the call has edited, and frees the copies that the second run should not need."""
        history = self._history
        for each in self._values:
            if each.kind is None:
                continue
            local = local_of(each.tensor)
            is_state, each.is_edited = _is_plain(local) and not each.requires_grad, each.has_new_version()
            if self._is_learning and is_state and not each.is_edited and each.copy is not None:
                history.edited_unseen.update([each.kind] if _differ(local, each.copy) else [])
            each.is_edited |= each.kind in history.edited_unseen
            if each.is_edited:
                history.edited.add(each.kind)
            elif each.copy is not None:  # later code may edit a cache that this call has only read
                is_cache = (is_state and not each.is_buffer) or id(each.tensor) in self._in_containers
                is_kept = each.kind in history.edited or self._is_learning
                version = id(each.tensor), each.version
                each.copy = history.shared.setdefault(version, each.copy) if is_cache and is_kept else None
        counted = {id(weight) for weight, version in self._versions if version_or_zero(weight) != version}
        for key, (weight, before) in self._weights.items():  # a weight is only watched again if it was edited before
            history.edits_weight[key] = key in history.edits_weight or key in counted or _differ(weight, before)
        self._weights = {key: pair for key, pair in self._weights.items() if history.edits_weight[key]}

    def lost_weight(self) -> Tensor | None:
        """Returns a weight that has been edited since the call began and of which there is no copy, or None."""
        edited = (weight for weight, version in self._versions if version_or_zero(weight) != version)
        return next((weight for weight in edited if id(weight) not in self._weights), None)

    def has_lost_input(self) -> bool:
        """Returns whether an input has been edited since the call, and there is no copy of it."""
        return any(
            id(each.tensor) in self._inputs and each.copy is None and each.has_new_version() for each in self._values
        )

    def rewind(self, undo: ExitStack) -> dict[int, Tensor]:
        """Gives the tensors their old values until `undo` closes.

        A tensor in an autograd graph cannot be rewound in place. Substitutes for those are returned, by their ids.
        """
        substitutes = {}
        for each in self._values:
            tensor, local = each.tensor, local_of(each.tensor)
            if has_changed := each.is_edited or each.has_new_version():
                self._history.edited.add(each.kind)
            if each.copy is not None and (has_changed or each.kind is None):
                before = each.copy
            elif each.is_edited or (each.is_buffer and not tensor.requires_grad):
                before = local  # an edit then still happens only once. The checksums show if the old value mattered.
            else:
                continue
            if _is_plain(local) and not tensor.requires_grad:
                undo.callback(setattr, local, "data", local.data)
                local.data = before.detach().clone()
                continue
            value = before.detach().requires_grad_(each.requires_grad).clone()
            is_shard = isinstance(tensor, ShardedTensor) and not isinstance(value, Proxy)
            substitutes[id(tensor)] = wrap(value, tensor.sharding, label=tensor.label) if is_shard else value
        for key, tensor in self._inputs.items():
            is_activation = tensor.requires_grad and not isinstance(tensor, nn.Parameter)
            if is_activation and key not in substitutes and tensor.layout == torch.strided and not tensor.is_nested:
                substitutes[key] = tensor[...]  # a view, so that hooks which the block puts on it are not doubled
        for weight, before in self._weights.values():  # autograd later sees the present values, as on one device
            undo.callback(weight.data.copy_, weight.detach().clone())
            weight.data.copy_(before)
        return substitutes
