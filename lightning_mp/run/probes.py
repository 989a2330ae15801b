"""Checks the internals of torch that sharding depends on, if the release is newer than any that was tested.

Each probe uses a tiny weight once unsharded and once sharded, and the two outcomes must agree. The probes do not
communicate, and leave the random state unchanged.
"""

import functools
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function
from torch.utils import checkpoint, dlpack

from lightning_mp._compat import releases
from lightning_mp._compat.dispatch import without_subclasses
from lightning_mp._compat.foreign_memory import is_borrowed
from lightning_mp._compat.notices import rank_zero_warn
from lightning_mp._compat.patches import Patches
from lightning_mp._compat.recomputation import is_recorded
from lightning_mp.comm.group import Group
from lightning_mp.params.aliases import holders
from lightning_mp.params.reshard import has_views, reshard
from lightning_mp.tensor.context import TORCH_PATCHES
from lightning_mp.tensor.cut import even
from lightning_mp.tensor.placement import Shard
from lightning_mp.tensor.sharded import full_tensor, local_tensor

Use = Callable[[Any], Any]


def _values() -> Tensor:
    """Returns small integers, whose sums do not depend on the order of the terms. Both ranks' shards are equal."""
    return torch.arange(1, 7, dtype=torch.float64, device="cpu").view(2, 3).repeat(2, 1)


def _outcome(use: Use, sharding: Shard | None) -> dict[str, Any]:
    """Returns the result of `use`, and the first rank's shards of the weight and of its gradient."""
    weight = nn.Parameter(_values())
    try:
        reshard(weight, sharding)
        result = use(weight)
        if isinstance(result, Tensor) and result.requires_grad:
            result.sum().backward()
        return {
            "result": full_tensor(result).tolist() if isinstance(result, Tensor) else result,
            "weight": local_tensor(weight)[:2].tolist(),
            "gradient": None if weight.grad is None else local_tensor(weight.grad)[:2].tolist(),
        }
    finally:
        reshard(weight, None)


@torch.inference_mode(False)
@torch.enable_grad()
def _compare(use: Use) -> None:
    group = Group.fake(2)  # the other rank is taken to hold the same values
    got, want = _outcome(use, Shard(group, 0, even(4, 2))), _outcome(use, None)
    for name in want:
        _expect(got[name] == want[name], f"the {name} is {got[name]}, and on one device {want[name]}")


def _expect(holds: bool, otherwise: str) -> None:
    if not holds:
        raise AssertionError(otherwise)


def _unknown_function(weight: Tensor) -> Tensor:
    """Behaves like a function that a later torch may add, and for which there is no rule."""
    if has_torch_function((weight,)):
        return handle_torch_function(_unknown_function, (weight,), weight)
    weight.data[1] += weight.data.sum(0)
    return weight.square().sum()


class _Custom(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        return weight.sum(0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad * _values()


def _edit_data(weight: Tensor) -> Tensor:
    weight.data.t().mul_(2)
    weight.data = weight.data + 1
    other = _values()
    other.data = weight.detach() * 3
    return other


def _edit_memory(weight: Tensor) -> None:
    weight.detach().numpy()[:, 0] = 7
    dlpack.from_dlpack(dlpack.to_dlpack(weight.detach()))[:, 1] = 8


def _below_python(weight: Tensor) -> Tensor:
    data = weight.detach()
    with without_subclasses():
        return torch.sum(data, 0)


def _gets_no_null_pointer(weight: Tensor) -> bool:
    with without_subclasses():
        try:
            return Tensor.data_ptr(weight) != 0
        except RuntimeError:
            return True


def _swap(weight: Tensor) -> Tensor:
    weight.detach().add_(1)
    weight.register_hook(lambda grad: grad * 2)
    reshard(weight, None)
    _expect(type(weight) is nn.Parameter, "a parameter keeps its class")
    return weight.square()


def _count_holders(weight: Tensor) -> None:
    before = holders(weight)
    _expect(not has_views(weight), "a storage has more users than expected")
    view = weight.detach()
    _expect(has_views(view) and holders(weight) == before + 1, "a view does not count as a user of its storage")


def _borrow_memory() -> None:
    loaned = torch.ones(2, device="cpu")
    loaned.numpy()  # its storage is then no longer resizable, like a borrowed one
    _expect(not is_borrowed(loaned), "torch's own memory counts as borrowed")
    _expect(is_borrowed(torch.from_numpy(np.ones(2))) or sys.platform != "linux", "borrowed memory goes unnoticed")


def _recompute(weight: Tensor) -> Tensor:
    def block(x: Tensor) -> Tensor:
        _expect(is_recorded(), "its recording goes unnoticed")
        return F.linear(x, weight).square().sum()

    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    with checkpoint.set_checkpoint_debug_enabled(False):
        return checkpoint.checkpoint(
            block, _values(), use_reentrant=False, context_fn=contexts, preserve_rng_state=False
        )


def _drop(weight: Tensor) -> list:
    """Checks that the dropout rules, which draw the masks themselves, draw them as torch does."""
    x = torch.cat([weight.detach()] * 8, 1)
    heads = x.view(4, 6, 4) / 8
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        results = F.dropout(x, 0.25), F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.25)
        return [local_tensor(each)[:2].round(decimals=6).tolist() for each in results]


def _script(weight: Tensor) -> Tensor | None:
    unit = getattr(torch.jit, "CompilationUnit", None)  # later releases may drop TorchScript
    return unit and unit("def f(w):\n  return w.sum(0)\n").f(weight)


_USES: dict[str, Use] = {
    "swapping a tensor's contents": _swap,
    "a rule and its gradient": lambda w: F.linear(_values(), w).square().sum(),
    "a function without a rule": _unknown_function,
    "a function that torch writes in Python": lambda w: nn.init.constant_(w, 3).detach(),
    "`.data`": _edit_data,
    "making a Parameter": lambda w: nn.Parameter(w.detach(), requires_grad=False).mul_(2),
    "raw memory": _edit_memory,
    "a call from C++": _below_python,
    "the error from `data_ptr`": _gets_no_null_pointer,
    "a storage's count of users": _count_holders,
    "the patch of autograd.Function": lambda w: _Custom.apply(w),
    "the patch of torch.func": lambda w: torch.vmap(torch.dot)(w, _values()),
    "the patch of TorchScript": _script,
    "dropout": _drop,
    "selective checkpointing": _recompute,
}


def run_probes() -> None:
    held: list[Patches] = []
    releases.require({"patching torch": lambda: held.append(TORCH_PATCHES.hold()), "borrowed memory": _borrow_memory})
    releases.require({name: functools.partial(_compare, use) for name, use in _USES.items()})


@functools.cache
def check_torch() -> None:
    """Runs the probes on an untested release. Once they have passed, further calls do nothing."""
    if releases.is_untested():
        with ThreadPoolExecutor(1) as thread:  # a new thread has none of the user's modes and hooks
            thread.submit(run_probes).result()
        rank_zero_warn(releases.untested_notice())
