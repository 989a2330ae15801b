"""What a rank answers at a roll call when it is about to use sharded tensors."""

import zlib
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from lightning_mp._compat.modules import count_hooks
from lightning_mp._compat.operators import works_on_lists
from lightning_mp.comm.roll_call import Answer, Turn
from lightning_mp.tensor.fingerprints import fingerprint, sharded_in


@dataclass
class ModuleCall:
    module: nn.Module
    inputs: tuple
    is_decided: bool = False
    ending: ExitStack = field(default_factory=ExitStack)


def for_call(start: Answer, operands: Any, with_values: bool, trusts_order: bool) -> Answer:
    """`start` has the name of the call in `what`. With `trusts_order`, the ranks may read weights in any order."""
    name, (checksum, sketches) = start.what, fingerprint(operands, with_values)
    tensors = [fingerprint(each)[0] for each in sharded_in(operands)]
    call: tuple[int, ...] = (zlib.crc32(name.encode()), start.place)
    if start.turn != Turn.EDIT_OF_WEIGHTS and not trusts_order:  # only a list may be in another order
        call += tuple(sorted(tensors) if works_on_lists(name) else tensors)
    return start._replace(
        what=zlib.crc32(f"{name} {torch.is_grad_enabled()}".encode(), checksum),
        place=0 if start.turn >= Turn.EDIT else start.place,  # it is the same edit, wherever it stands
        sketches=sketches,
        in_any_order=(hash(call), hash(tuple(tensors))),
    )


def for_module(start: Answer, call: ModuleCall, operands: Any, with_values: bool) -> Answer:
    """`operands` are those of its first use of a sharded tensor. A hook of one rank may read what passes through it."""
    module, (checksum, sketches) = call.module, fingerprint((call.inputs, operands), with_values)
    setting = f"{start.what} {module.training} {torch.is_grad_enabled()} {with_values and count_hooks(module)}"
    return start._replace(what=zlib.crc32(setting.encode(), checksum), sketches=sketches)
