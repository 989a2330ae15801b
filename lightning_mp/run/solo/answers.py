"""Builds a rank's answer for a roll call, when it is about to use sharded tensors."""

import zlib
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from lightning_mp._compat.modules import count_hooks
from lightning_mp._compat.operators import works_on_lists
from lightning_mp.run.solo.roll_call import Answer
from lightning_mp.tensor.fingerprints import fingerprint, sharded_in
from lightning_mp.tensor.mode import Turn


@dataclass
class ModuleCall:
    module: nn.Module
    inputs: tuple
    is_decided: bool = False
    ending: ExitStack = field(default_factory=ExitStack)


def for_call(start: Answer, operands: Any, with_values: bool, trusts_order: bool) -> Answer:
    """Completes the answer for a torch call, whose name is in `start.what`.

    With `trusts_order`, the ranks may read the weights in any order.
    """
    name, (checksum, sketches) = start.what, fingerprint(operands, with_values)
    tensors = [fingerprint(each)[0] for each in sharded_in(operands)]
    call: tuple[int, ...] = (zlib.crc32(name.encode()), start.place)
    if start.turn != Turn.EDIT_OF_WEIGHTS and not trusts_order:  # only a foreach call's list may have another order
        call += tuple(sorted(tensors) if works_on_lists(name) else tensors)
    return start._replace(
        what=zlib.crc32(f"{name} {torch.is_grad_enabled()}".encode(), checksum),
        place=0 if start.turn >= Turn.EDIT else start.place,  # equal edits count as one, from whichever call site
        sketches=sketches,
        in_any_order=(hash(call), hash(tuple(tensors))),
    )


def for_module(start: Answer, call: ModuleCall, operands: Any, with_values: bool) -> Answer:
    """Completes the answer for a module's call. `operands` are those of its first use of a sharded tensor.

    The number of hooks is part of it, since a hook on one rank may read the module's activations.
    """
    module, (checksum, sketches) = call.module, fingerprint((call.inputs, operands), with_values)
    setting = f"{start.what} {module.training} {torch.is_grad_enabled()} {with_values and count_hooks(module)}"
    return start._replace(what=zlib.crc32(setting.encode(), checksum), sketches=sketches)
