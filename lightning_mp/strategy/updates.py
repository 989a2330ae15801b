"""Prepares the lists of parameters, gradients and state on which torch's elementwise optimizers work."""

from collections.abc import Sequence

import torch
from torch import Tensor, optim

from lightning_mp.tensor.sharded import Proxy, local_tensor, sharding_of

# Their `step` asks `_init_group` for lists of parameters, gradients and state, and treats each parameter on its own.
ELEMENTWISE = (
    *(optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.RMSprop, optim.Adagrad, optim.Adadelta, optim.ASGD, optim.Rprop),
)

# An update passes over its tensors some ten times. Pieces of this many elements stay in a CPU's cache meanwhile, and
# need no temporaries of a weight's size. The result has the same bits.
PIECE = 1 << 17


def prepare(lists: Sequence[list[Tensor]], in_pieces: bool) -> None:
    """Replace sharded tensors by their slices. The first list has the parameters, and the others line up with it."""
    full = [each for each in lists if each]
    rows: list[tuple[Tensor, ...]] = []
    for items in zip(*full, strict=True):
        sharding = sharding_of(items[0])
        if sharding and all(sharding_of(item) == sharding or item.ndim == 0 for item in items):
            items = tuple(map(local_tensor, items))
        rows += _pieces(items) if in_pieces else [items]
    for each, column in zip(full, zip(*rows)):
        each[:] = column


def _pieces(items: tuple[Tensor, ...]) -> list[tuple[Tensor, ...]]:
    size = PIECE * torch.get_num_threads()
    if items[0].numel() < 2 * size or not all(map(_is_flat, items)):
        return [items]
    count = -(-items[0].numel() // size)
    # Each piece advances a counter such as `step`, so only the first gets the real one.
    columns = [t.view(-1).split(size) if t.ndim else [t, *(t.clone() for _ in range(count - 1))] for t in items]
    return list(zip(*columns, strict=True))


def _is_flat(tensor: Tensor) -> bool:
    plain = not isinstance(tensor, Proxy) and type(tensor) in (Tensor, torch.nn.Parameter)
    return plain and tensor.is_cpu and tensor.layout == torch.strided and tensor.is_contiguous()
