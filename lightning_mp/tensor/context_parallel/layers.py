"""Has a module's layers split their inputs. That is where a sample first becomes sharded, and again after a gather.

A tensor is split only as it enters a product with a weight, since that neither edits it nor returns it. torch's own
linear layers, tables and convolutions do nothing else. In any other layer, a function mode looks for such a product.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FunctionType
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_mp._compat.autograd import forward_grad_enabled, saved_tensor_hooks
from lightning_mp._compat.dispatch import in_fake_mode, in_forward_ad, in_transform, is_tracing
from lightning_mp._compat.patches import Patches
from lightning_mp._compat.recomputation import is_recomputed
from lightning_mp.comm.group import Group
from lightning_mp.tensor.consistency import Arguments
from lightning_mp.tensor.containers import map_tensors
from lightning_mp.tensor.context import Context, context_of
from lightning_mp.tensor.context_parallel.moving import evenly, is_long, long_axis
from lightning_mp.tensor.descriptions import Composite, describe
from lightning_mp.tensor.placement import Replicate
from lightning_mp.tensor.redistribute import redistribute
from lightning_mp.tensor.rules.convolution import Convolution
from lightning_mp.tensor.rules.dense import Dense
from lightning_mp.tensor.rules.tables import Lookup
from lightning_mp.tensor.sharded import ReplicatedView, full_tensor, is_split, wrap

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_LAYERS = (nn.Linear, nn.Embedding, *_CONVOLUTIONS)
_NAME = "_lightning_mp_name"  # an attribute of the layers that split their inputs


class Splitter:
    """A run has one. Inside `patched`, a layer splits an input for which it would make at least `least` elements."""

    active: ClassVar["Splitter | None"] = None

    def __init__(self, patches: Patches, root: nn.Module, group: Group, least: int, before_compiling: Callable) -> None:
        self.group, self.least, self.context = group, least, context_of(group)
        self._forwards = {cls: _splitting(cls.forward, before_compiling) for cls in _LAYERS}
        for name, layer in root.named_modules():
            if isinstance(layer, _LAYERS) or _is_custom_layer(layer):
                patches.set(layer, _NAME, name)
            if _is_custom_layer(layer):
                self._forwards[type(layer)] = _watching(type(layer).forward)
        # The rules that were cached under the other setting are right too, but may gather more.
        patches.set(self.context, "call_cache", {})
        patches.set(self.context, "sample_group", group)

    @contextmanager
    def patched(self) -> Iterator[None]:
        """Wraps a step or a backward pass. Elsewhere, as in a loader or a hook, the layers compute on whole tensors."""
        with Patches() as patches:
            patches.set(Splitter, "active", self)
            for cls, forward in self._forwards.items():
                patches.set(cls, "forward", forward)
            yield

    def axis_for(self, x: Tensor, features: int | None, width: int) -> int | None:
        """Returns the axis along which to split an input, if it is large enough. See `split` for the arguments."""
        axes = [axis for axis in range(x.ndim) if axis - x.ndim != features]
        places = torch.Size(x.shape[axis] for axis in axes).numel()
        is_large = x.numel() > 0 and max(places * width, x.numel()) >= self.least
        axis = long_axis(x.shape, axes, self.group) if is_large else None
        # On a CPU, torch judges a volume by its first four sizes, and unfolds a small one into 27 times its memory. So
        # the last axis is the one to split there, if it is about as long.
        if axis in (2, 3) and x.is_cpu and (x.ndim, features) == (5, -4) and 4 * x.shape[4] >= x.shape[axis]:
            return 4 if is_long(x.shape[4], self.group) else axis
        return axis


def _splitting(usual: Callable, before_compiling: Callable) -> Callable:
    def forward(self: Any, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if hasattr(self, _NAME) and isinstance(input, Tensor):
            before_compiling()
            # Compiled blocks must not differ by their names.
            name = "a compiled layer" if torch.compiler.is_compiling() else getattr(self, _NAME)
            if isinstance(self, nn.Linear):
                input = split(input, -1, self.out_features, name)
            elif isinstance(self, _CONVOLUTIONS):
                input = split(input, -1 - len(self.kernel_size), self.out_channels, name)
            elif self.max_norm is None and not self.sparse and not self.scale_grad_by_freq:
                input = split(input, None, self.embedding_dim, name)
        return usual(self, input, *args, **kwargs)

    forward.__wrapped__ = usual  # type: ignore[attr-defined]  # TorchScript reads that source instead.
    return forward


def _is_custom_layer(module: nn.Module) -> bool:
    """Returns whether it has a matrix and its own `forward`, as a library's Linear has, and is not a whole block."""
    forward, weights = type(module).forward, module.parameters(recurse=False)
    is_custom = isinstance(forward, FunctionType) and all(forward is not cls.forward for cls in _LAYERS)
    has_matrix = any(nn.parameter.is_lazy(each) or each.ndim > 1 for each in weights)
    return is_custom and has_matrix and all(isinstance(each, _LAYERS) for each in module.children())


def _watching(usual: Callable) -> Callable:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not hasattr(self, _NAME) or any(map(is_split, args)):
            return usual(self, *args, **kwargs)
        with _SplitsProducts(getattr(self, _NAME)):
            return usual(self, *args, **kwargs)

    forward.__wrapped__ = usual  # type: ignore[attr-defined]
    return forward


class _SplitsProducts(TorchFunctionMode):
    def __init__(self, name: str) -> None:
        super().__init__()
        self._name, self._hooks = name, saved_tensor_hooks()

    def __torch_function__(self, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:
        in_function = not forward_grad_enabled() and not torch.is_inference_mode_enabled()  # a custom one
        in_checkpoint = is_recomputed() and saved_tensor_hooks() != self._hooks  # Its second run lacks this mode.
        match None if in_function or in_checkpoint else describe(func, args, kwargs or {}):
            case Composite(verbatim=True) as body:
                with self:
                    return body.run()
            case Dense(x=x, weight=weight, out_axis=axis) if not isinstance(x, nn.Parameter):
                part = split(x, -1, weight.shape[axis], self._name)
            case Convolution(x=x) as convolution:
                part = split(x, convolution.axis - x.ndim, convolution.channels(convolution.out_axis), self._name)
            case Lookup(indices=x, table=table):
                part = split(x, None, table.shape[1], self._name)
            case _:
                return func(*args, **kwargs or {})
        args, named = map_tensors(lambda each: part if each is x else each, (args, kwargs or {}))
        return func(*args, **named)


def split(x: Tensor, features: int | None, width: int, name: str) -> Tensor:
    """Returns a layer's input, split if it is not yet. The layer turns the axis `features` into `width`."""
    splitter = Splitter.active
    if splitter is None or not _is_whole(x) or in_fake_mode() or in_transform() or in_forward_ad() or is_tracing():
        return x
    if (axis := splitter.axis_for(x, features, width)) is None:
        return x
    context: Context = splitter.context
    if context.undecided is not None:
        return context.undecided.decide(partial(split, x, features, width, name), f"splitting the input of {name}", x)
    if not context.in_lockstep:
        return x
    full, target = full_tensor(x, name), evenly(splitter.group, axis, x.shape[axis])
    local = redistribute(full, Replicate(splitter.group), target, f"the input of {name}")
    result = wrap(local.clone(), target, label=f"the sample from {name}")  # A view would keep the full tensor alive.
    if (check := context.check) is not None and check.is_recording():
        result.call_digest = check.note_call(Arguments.of("split", (), {}), [result], [full], is_input=True)
    if context.census is not None:
        context.census.splits.setdefault(name, (axis, tuple(x.shape)))
    return result


def _is_whole(x: Any) -> bool:
    """Returns whether it is an ordinary dense tensor, or a view or a slice of a sharded one that some ranks lack."""
    if is_split(x):
        return not x.sharding.cut.complete
    return type(x) is ReplicatedView or (type(x) is Tensor and x.layout == torch.strided and not x.is_nested)


torch.compiler.allow_in_graph(split)
