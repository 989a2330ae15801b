"""Makes the ranks start from rank 0's module."""

import random
from collections import defaultdict
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_mp.comm.group import Group

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def _is_plain(value: Any) -> bool:
    plain = type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided
    return plain and not (value.is_meta or value.is_nested or value.is_quantized)


def _broadcast(tensor: Tensor, group: Group, what: str) -> None:
    with torch.inference_mode(tensor.is_inference()):
        dense = tensor.data.contiguous()
        group.broadcast_(dense, 0, what)
        if dense.data_ptr() != tensor.data_ptr() and not torch.equal(dense, tensor):  # an expanded one takes no copy
            tensor.data.copy_(dense)


def broadcast_weights(module: nn.Module, group: Group) -> None:
    tensors = {name: t for name, t in chain(module.named_parameters(), module.named_buffers()) if _is_plain(t)}
    mine = {name: (tuple(t.shape), t.dtype) for name, t in tensors.items()}
    for rank, theirs in enumerate(everyones := group.gather_objects(mine, "comparing the modules")):
        if theirs != everyones[0]:
            name = min(name for name, _ in theirs.items() ^ everyones[0].items())
            raise ValueError(
                f"Every rank must build the same module, but {name} is {everyones[0].get(name, 'missing')} on rank 0 "
                f"and {theirs.get(name, 'missing')} on rank {rank}."
            )
    for name in everyones[0]:
        _broadcast(tensors[name], group, f"sending rank 0's {name}")


def broadcast_attributes(root: nn.Module, group: Group) -> None:
    """Tensors and random generators that are no buffers. They take part in a replica's results all the same."""
    found = {
        f"{path}.{name}": value
        for path, module in root.named_modules()
        for name, value in ({} if isinstance(module, Metric) else vars(module)).items()
        if (_is_plain(value) and value.grad_fn is None) or type(value) in _GENERATORS
    }
    mine = {name: (tuple(v.shape), v.dtype, v.is_cpu) if isinstance(v, Tensor) else None for name, v in found.items()}
    everyones = group.gather_objects(mine, "comparing the modules")
    for name in everyones[0]:
        if all(name in theirs and theirs[name] == everyones[0][name] for theirs in everyones):
            share = _broadcast if isinstance(found[name], Tensor) else _broadcast_generator
            share(found[name], group, f"sending rank 0's {name}")


def _broadcast_generator(generator: Any, group: Group, what: str) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = group.broadcast_object(generator.bit_generator.state, 0, what)
    elif isinstance(generator, random.Random):
        generator.setstate(group.broadcast_object(generator.getstate(), 0, what))
    else:
        generator.set_state(group.broadcast_object(generator.get_state(), 0, what))


def broadcast_buffers(module: nn.Module, group: Group) -> None:
    """The first replica's running statistics, as DDP sends them before a step."""
    kinds = defaultdict(list)
    for buffer in filter(_is_plain, module.buffers()):
        kinds[buffer.dtype, buffer.device].append(buffer.data)
    for buffers in kinds.values():
        flat = torch.cat([buffer.reshape(-1) for buffer in buffers])
        group.broadcast_(flat, 0, "sending the first replica's buffers")
        for buffer, value in zip(buffers, flat.split([b.numel() for b in buffers])) if group.rank else ():
            if all(stride or size < 2 for stride, size in zip(buffer.stride(), buffer.shape)):
                buffer.copy_(value.view(buffer.shape))
