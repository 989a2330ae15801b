"""The private parts of tensors and their storages."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch._prims_common import suggest_memory_format
from torch.multiprocessing.reductions import StorageWeakRef

Hooks = tuple[dict | None, dict | None]  # a leaf's gradient hooks, and its post-accumulate hooks

PARAMETER_FLAG = "_is_param"  # the attribute that makes a tensor of any class count as an `nn.Parameter`
GRADIENT_ATTRIBUTES = ("grad", "_grad")
VIEW_REPLAYS = ("_view_func", "_view_func_unsafe", "_rev_view_func_unsafe")  # methods that replay a view
_HOOK_ATTRIBUTES = ("_backward_hooks", "_post_accumulate_grad_hooks")
_BATCH_LEVELS = 64
_make_wrapper: Any = Tensor._make_wrapper_subclass

is_alias: Callable[[Tensor, Tensor], bool] = torch._C._is_alias_of  # type: ignore[attr-defined]
has_storage = torch._C._has_storage
is_view = Tensor._is_view
is_zero_tensor = Tensor._is_zerotensor
unsafe_view = torch.ops.aten._unsafe_view.default  # autograd does not treat the result as a view
is_batched = torch._C._functorch.is_legacy_batchedtensor  # a gradient under `is_grads_batched`
negative_view = Tensor._neg_view
can_take_data = torch._has_compatible_shallow_copy_type  # `Module.to` asks it before it assigns to `.data`
version_of: Callable[[Tensor], int] = attrgetter("_version")  # it rises with each edit in place
base_of: Callable[[Tensor], Tensor | None] = attrgetter("_base")


def version_or_zero(tensor: Tensor) -> int:
    """Returns the tensor's version, or 0 for an inference tensor, which has none."""
    return 0 if tensor.is_inference() else tensor._version


def looks_channels_last(tensor: Tensor) -> bool:
    """Returns whether kernels take it for an image in channels-last format. They go by all its strides."""
    return suggest_memory_format(tensor) != torch.contiguous_format


def snapshot(tensor: Tensor) -> Tensor:
    """Returns a detached copy. It shares the memory until either is written, if torch allocated that memory itself."""
    if not tensor.is_meta and tensor.untyped_storage().resizable() and not (tensor.is_cpu and tensor.is_shared()):
        with suppress(RuntimeError):  # Some allocators do not support it.
            return torch._lazy_clone(tensor.detach())
    return tensor.detach() if tensor.is_meta else tensor.detach().clone()


def is_unchanged_since(tensor: Tensor, copy: Tensor) -> bool:
    """Returns True if the tensor still shares the memory of its `snapshot`, which proves that it was not written."""
    if tensor.is_meta:
        return True
    addresses = {torch._C._data_address(each) for each in (tensor, copy)}  # type: ignore[attr-defined]
    return len(addresses) == 1 and (tensor.storage_offset(), tensor.stride()) == (copy.storage_offset(), copy.stride())


def wrapped_tensors(tensor: Any) -> list[Tensor]:
    """Returns the tensors inside a subclass that wraps others, as a quantised tensor does."""
    names = tensor.__tensor_flatten__()[0] if hasattr(type(tensor), "__tensor_flatten__") else ()
    return [each for name in names if isinstance(each := getattr(tensor, name), Tensor)]


def without_batch(tensor: Tensor) -> tuple[Tensor, int]:
    """Returns a tensor that `is_batched` with the batch as its first axis, and the level for `with_batch`."""
    unwrapped = ((torch._remove_batch_dim(tensor, level, 0, 0), level) for level in reversed(range(_BATCH_LEVELS)))
    return next(pair for pair in unwrapped if len(pair[0]))  # a level that the tensor lacks gives an empty axis


def with_batch(tensor: Tensor, level: int) -> Tensor:
    return torch._add_batch_dim(tensor, 0, level)


def without_storage(cls: type, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
    """Returns a tensor of class `cls` with no memory. C++ code that asks for it gets an error, not a null pointer."""
    tensor: Any = _make_wrapper(cls, shape, dtype=dtype, device=device)
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def swap_contents(first: Tensor, second: Tensor) -> None:
    """Swaps the C++ tensors behind two Python objects."""
    torch._C._swap_tensor_impl(first, second)


def hooks_of(leaf: Tensor) -> Hooks:
    before, after = (getattr(leaf, name) for name in _HOOK_ATTRIBUTES)
    return before, after


def set_hooks(leaf: Tensor, hooks: Hooks) -> None:
    for name, found in zip(_HOOK_ATTRIBUTES, hooks):
        if found is not None:
            setattr(leaf, name, found)


def storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def storage_users(tensor: Tensor) -> int:
    """Counts the tensors that share this one's storage, including itself, plus one for the storage's Python object."""
    return torch._C._storage_Use_Count(storage_id(tensor))


def storage_at(reference: StorageWeakRef) -> UntypedStorage | None:
    return UntypedStorage._new_with_weak_ptr(reference.cdata)


def entries_of(sparse: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the indices and values of a sparse tensor without coalescing it, so an index may occur several times."""
    return sparse._indices(), sparse._values()
