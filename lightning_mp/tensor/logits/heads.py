"""Finds a module's wide heads, and has them return pending logits during a step."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import handle_torch_function

from lightning_mp._compat.autograd import forward_grad_enabled, saved_tensor_hooks, watch_gradient_requests
from lightning_mp._compat.dispatch import in_dispatch_mode, in_forward_ad, in_function_mode, in_transform, is_tracing
from lightning_mp._compat.patches import Patches
from lightning_mp._compat.tensors import hooks_of, snapshot
from lightning_mp.tensor.containers import map_tensors
from lightning_mp.tensor.context import TORCH_PATCHES
from lightning_mp.tensor.descriptions import RULES
from lightning_mp.tensor.logits import losses  # noqa: F401  (importing it registers the losses)
from lightning_mp.tensor.logits.chunks import chunk_length
from lightning_mp.tensor.logits.pending import Head, reject_edit_at_backward
from lightning_mp.tensor.products import autocast_dtype
from lightning_mp.tensor.sharded import (
    SHARDED_TYPES,
    Pending,
    Proxy,
    ShardedTensor,
    full_tensor,
    is_split,
    local_tensor,
)

LEAST_CLASSES, LEAST_LOGITS = 1024, 1 << 19
_ORDINARY = (Tensor, nn.Parameter)


def head_shapes(root: nn.Module) -> frozenset[tuple[int, int]]:
    """Returns (classes, width) of each Linear layer that looks like a head. A wrong guess costs only a little time."""
    layers = [(m.out_features, m.in_features) for m in root.modules() if isinstance(m, nn.Linear)]
    vocabularies = {m.num_embeddings for m in root.modules() if isinstance(m, nn.Embedding)}
    hidden = {width * parts for _, width in layers for parts in (1, 2)}  # A gated layer's output has two halves.
    return frozenset(
        (classes, width)
        for classes, width in layers
        if classes >= max(LEAST_CLASSES, 2 * width)
        and (classes in vocabularies or (classes > 4 * width and classes not in hidden))
    )


class Heads:
    """A run has one, if its module has a head. Logits are pending only inside `step`."""

    active: ClassVar["Heads | None"] = None

    def __init__(self, patches: Patches, shapes: frozenset[tuple[int, int]], before_compiling: Callable) -> None:
        self._torch_patches = TORCH_PATCHES.hold()  # Custom Functions and the like must build pending operands.
        patches.on_undo(delattr, self, "_torch_patches")
        watch_gradient_requests(patches, self._check_requests)
        self._calls: list[weakref.ref] = []  # A call holds its input, so it must go with its logits.
        self._bypassed: list[weakref.ref] = []
        self._used: set[int] = set()  # the ids of the weights whose heads this step has called
        self._is_training = False
        usual = nn.Linear.forward

        def forward(self: nn.Linear, input: Tensor) -> Tensor:
            if (self.out_features, self.in_features) not in shapes:
                return usual(self, input)
            before_compiling()
            return head(input, self.weight, self.bias)

        forward.__wrapped__ = usual  # type: ignore[attr-defined]  # TorchScript reads that source instead.
        self._forward = forward

    @contextmanager
    def patched(self) -> Iterator[None]:
        """Wraps a forward or a backward pass. Elsewhere `nn.Linear` is left as it is."""
        with Patches() as patches:
            patches.set(nn.Linear, "forward", self._forward)
            yield

    @contextmanager
    def step(self, training: bool) -> Iterator[None]:
        """Wraps the user's step. Logits that are still held when it ends are built."""
        self._calls, self._bypassed, self._used, self._is_training = [], [], set(), training
        outer, Heads.active = Heads.active, self
        try:
            with self.patched():
                yield
        finally:
            Heads.active = outer
        for ref in self._calls:
            if (call := ref()) is not None:
                call.build()

    def defer(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        """Returns pending logits, or None if the product is to be computed now."""
        is_first = id(weight) not in self._used
        if not self._pays(x, weight):
            return None
        self._used.add(id(weight))
        x, copy = (x if is_split(x) else full_tensor(x, "a head")).clone(), self._way_to_copy(weight, bias)
        kept = (weight, bias) if copy is None else map_tensors(copy, (weight, bias))
        if kept[0] is not weight and x.requires_grad:
            reject_edit_at_backward(x, weight, snapshot(local_tensor(weight)))
        if isinstance(weight, ShardedTensor) and isinstance(kept[0], ShardedTensor):
            kept[0].gathers_output = weight.gathers_output
        not_copied = [each for each, given in zip(kept, (weight, bias)) if each is given and each is not None]
        call = Head(x, kept[0], kept[1], not_copied, is_first, self._bypassed)
        self._calls.append(weakref.ref(call))
        return call.logits()

    def _way_to_copy(self, weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor] | None:
        """Returns how to copy the weight and the bias, or None if pending logits are to hold the layer's own."""
        if _splits_samples(weight):
            return partial(full_tensor, tag="a head")
        if _is_of_a_mode(weight) or _is_of_a_mode(bias):  # A copy is what the replica would hold without that mode.
            return torch.clone
        # In evaluation one rank may use the logits alone, after the weight has been edited. It can then fetch the old
        # values, since the other ranks keep their shards of a copy for as long as any rank holds that.
        return _snapshot if isinstance(weight, ShardedTensor) and self._is_evaluating() else None

    def _is_evaluating(self) -> bool:
        return not self._is_training and not torch.is_grad_enabled()

    def _pays(self, x: Tensor, weight: Any) -> bool:
        tokens, width = x.shape[:-1].numel(), x.shape[-1]
        is_large = tokens > chunk_length(tokens, width) and tokens * len(weight) >= LEAST_LOGITS
        if is_split(x):
            return is_large and (self._is_training or self._is_evaluating())
        if not isinstance(weight, ShardedTensor):
            return is_large and type(x) in _ORDINARY
        if _splits_samples(weight):  # Each rank has its own loss. It gathers the weight, if that sends less.
            if not weight.context.in_lockstep:
                return False
            ranks = weight.sharding.group.of_mesh.mesh().model
            return not ranks.any([not is_large or tokens < width], f"the logits of {weight.label}")[0]
        # With a gradient, one rank alone cannot build logits. It may want to if they are gathered, or outside training.
        needs_all_ranks = not self._is_evaluating() and (weight.gathers_output or not self._is_training)
        is_column = weight.sharding.axis == 0 or _is_of_a_mode(weight)
        return is_large and is_column and not (_has_peers(weight) and needs_all_ranks)

    def _check_requests(self, inputs: Any) -> None:
        """Raises if a backward pass is to show the gradient of logits that an earlier loss has passed by."""
        for ref in self._bypassed:
            if (logits := ref()) is None or isinstance(logits, Pending) or not logits.requires_grad:
                continue
            local = local_tensor(logits)
            if local.retains_grad or hooks_of(local)[0] or any(local is each for each in inputs):
                raise RuntimeError(
                    "The gradient of a head's logits is asked for after their loss was computed. That loss ran in "
                    "chunks, without building them. Call `logits.retain_grad()` before the loss, which builds them."
                )


def _snapshot(tensor: Tensor) -> Tensor:
    """Works as `snapshot`, on a sharded tensor too."""
    return handle_torch_function(_snapshot, (tensor,), tensor) if isinstance(tensor, Proxy) else snapshot(tensor)


RULES[_snapshot] = RULES[torch.clone]


def _splits_samples(weight: Tensor) -> bool:
    return isinstance(weight, ShardedTensor) and weight.context.splits_samples


def _has_peers(weight: ShardedTensor) -> bool:
    return weight.sharding.group.of_mesh.mesh().model.size > 1


def _is_of_a_mode(tensor: Tensor | None) -> bool:
    return isinstance(tensor, ShardedTensor) and any(mode.owns(tensor) for mode in tensor.context.modes)


def head(x: Any, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Works as `F.linear`, but may return pending logits. Function modes such as the planner's see it as one call."""
    heads, kinds = Heads.active, (*_ORDINARY, *SHARDED_TYPES)
    if heads is None or any(type(each) not in kinds for each in (x, weight, bias) if each is not None):
        return F.linear(x, weight, bias)
    if in_function_mode():
        return handle_torch_function(head, (), x, weight, bias)
    logits = heads.defer(x, weight, bias) if _is_usual(x, weight, bias) else None
    return F.linear(x, weight, bias) if logits is None else logits


RULES[head] = RULES[F.linear]
torch.compiler.allow_in_graph(head)


def _is_usual(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Returns whether the product is a valid one of dense floats, and nothing is watching for it to happen now."""
    is_watched = saved_tensor_hooks() or in_transform() or in_forward_ad() or is_tracing()
    in_function = not forward_grad_enabled() and not torch.is_inference_mode_enabled()
    if is_watched or in_function or (in_dispatch_mode() and not x.is_meta) or x.layout != torch.strided or x.is_nested:
        return False
    operands = [each for each in (x, weight, bias) if each is not None]
    dtypes = {each.dtype for each in operands}
    are_alike = len(dtypes) == 1 or (autocast_dtype(x) is not None and torch.float64 not in dtypes)
    fits = weight.ndim == 2 and x.ndim >= 2 and x.shape[-1] == weight.shape[1]
    fits = fits and (bias is None or bias.shape == weight.shape[:1])
    return fits and are_alike and all(each.is_floating_point() and each.device == x.device for each in operands)
