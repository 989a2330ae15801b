"""Broadcasts rank 0's weights, buffers and modes, at the start of a run and when they are added or changed later."""

import weakref
import zlib
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from lightning_mp._compat.modules import all_modules, named_buffers, own_buffers, own_parameters
from lightning_mp._compat.tensors import version_or_zero
from lightning_mp.comm.group import Group
from lightning_mp.params.placement import is_data_sharded, is_tensor_parallel_only
from lightning_mp.run.random_state import GENERATORS
from lightning_mp.tensor.sharded import ShardedTensor, base_of, full_tensor, local_tensor

_PACKED_BYTES = 1 << 20
_SENDING_BUFFERS = "sending the first rank's buffers"


def is_plain(value: Any) -> bool:
    plain = type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided
    return plain and not (value.is_meta or value.is_nested or value.is_quantized)


def _broadcast(tensor: Tensor, group: Group, tag: str) -> None:
    with torch.inference_mode(tensor.is_inference()):
        dense = tensor.data.contiguous()
        group.broadcast(dense, 0, tag, via_device=True)
        # An expanded tensor cannot be written to.
        if dense.data_ptr() != tensor.data_ptr() and not torch.equal(dense, tensor):
            tensor.data.copy_(dense)


def broadcast_weights(module: nn.Module, group: Group) -> None:
    tensors = {name: t for name, t in chain(module.named_parameters(), module.named_buffers()) if is_plain(t)}
    mine = {name: (tuple(t.shape), t.dtype) for name, t in tensors.items()}
    for rank, theirs in (by_rank := group.distinct(mine, "comparing the modules")).items():
        if theirs != by_rank[0]:
            name = min(name for name, _ in theirs.items() ^ by_rank[0].items())
            raise ValueError(
                f"Every rank must build the same module, but {name} is {by_rank[0].get(name, 'missing')} on rank 0 "
                f"and {theirs.get(name, 'missing')} on rank {rank}."
            )
    for name in by_rank[0]:
        _broadcast(tensors[name], group, f"sending rank 0's {name}")


def broadcast_attributes(root: nn.Module, group: Group, spared: tuple[type, ...]) -> None:
    """Broadcasts the tensors and generators that modules hold as plain attributes, since those affect results too."""
    found = {
        f"{path}.{name}": value
        for path, module in root.named_modules()
        for name, value in ({} if isinstance(module, spared) else vars(module)).items()
        if (is_plain(value) and value.grad_fn is None) or type(value) in GENERATORS
    }
    _broadcast_alike(found, group)


def broadcast_common(module: nn.Module, group: Group, with_gradients: bool = False, skip: Container = ()) -> None:
    """Broadcasts the replicated parameters and buffers that all ranks have, except for the parameters in `skip`."""
    found: dict[str, Any] = {name: p for name, p in module.named_parameters() if p not in skip}
    if with_gradients:
        found |= {f"{name}.grad": parameter.grad for name, parameter in found.items()}
    found |= dict(module.named_buffers())
    _broadcast_alike({name: tensor for name, tensor in found.items() if is_plain(tensor)}, group)


def broadcast_modes(root: nn.Module, group: Group) -> None:
    """Broadcasts each module's `training` flag and each parameter's `requires_grad`."""
    modules, parameters = dict(root.named_modules()), dict(root.named_parameters())
    mine = {name: each.training for name, each in modules.items()}, {n: p.requires_grad for n, p in parameters.items()}
    training, trained = group.broadcast_object(mine, 0, "sending rank 0's modes")
    for name, module in modules.items():
        module.training = training.get(name, module.training)
    for name, parameter in parameters.items():
        if parameter.requires_grad != trained.get(name, parameter.requires_grad):
            with torch.inference_mode(False):
                parameter.requires_grad_(trained[name])


class NewParameters:
    """Finds parameters that are added during a run, and broadcasts them, since each rank initialised its own."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        # The parameters that are known to agree.
        self._in_replica = WeakIdKeyDictionary(dict.fromkeys(module.parameters()))
        self._everywhere = WeakIdKeyDictionary(self._in_replica)
        self._refs, self._buffers = list[weakref.ref](), list[weakref.ref]()
        self._by_name: list[tuple[str, weakref.ref]] = []
        self._waiting: list[str] = []  # names of parameters that the replicas have not exchanged yet
        self.look()

    def look(self) -> bool:
        """Returns whether the parameters or the number of buffers have changed since the last look."""
        modules = all_modules(self._module)
        parameters = [p for module in modules for p in own_parameters(module).values() if p is not None]
        buffers = [each for module in modules for each in own_buffers(module).values() if each is not None]
        same_count = (len(parameters), len(buffers)) == (len(self._refs), len(self._buffers))
        if same_count and all(ref() is p for ref, p in zip(self._refs, parameters)):
            return False
        self._refs, self._buffers = list(map(weakref.ref, parameters)), list(map(weakref.ref, buffers))
        self._waiting = [name for name, p in self._module.named_parameters() if p not in self._everywhere]
        self._by_name = sorted((name, weakref.ref(p)) for name, p in self._module.named_parameters())
        return True

    def replicated_and_trained(self) -> dict[str, Tensor]:
        """Returns the replicated, trainable parameters of the last look, in the same order on every rank."""
        named: Any = ((name, ref()) for name, ref in self._by_name)
        return {name: p for name, p in named if type(p) is nn.Parameter and p.requires_grad and is_plain(p)}

    def in_order(self) -> Iterator[Any]:
        """Yields the parameters of the last look in the same order on every rank, with None for a freed one."""
        return (ref() for _, ref in self._by_name)

    def is_known(self, parameter: nn.Parameter) -> bool:
        """Returns whether the parameter has been broadcast within the replica."""
        return parameter in self._in_replica

    def versions(self) -> int:
        """Returns a sum that rises with each in-place edit of a replicated parameter or buffer of the last look."""
        tensors: list[Any] = [ref() for ref in (*self._refs, *self._buffers)]
        return sum(version_or_zero(each) for each in tensors if type(each) in (nn.Parameter, Tensor))

    def share_in_replica(self, group: Group) -> None:
        """Collective. Broadcasts the new parameters within the replica."""
        broadcast_common(self._module, group, skip=self._in_replica)
        self._in_replica.update(dict.fromkeys(self._module.parameters()))

    def share_among_replicas(self, replicas: Group, same_shard: Group) -> None:
        """Broadcasts new parameters across replicas once they are trainable.

        From then on, every replica must have them.
        """
        for name in sorted(self._waiting):
            parameter = self._module.get_parameter(name)
            if parameter.requires_grad and not nn.parameter.is_lazy(parameter):
                group = same_shard if isinstance(parameter, ShardedTensor) else replicas
                if not is_data_sharded(parameter):
                    _broadcast(local_tensor(parameter), group, f"sending the first replica's {name}")
                self._everywhere[parameter] = None
                self._waiting.remove(name)


def _broadcast_alike(found: dict[str, Any], group: Group) -> None:
    """Broadcasts the tensors and generators that every rank has under the same name and with the same shape."""
    mine = {name: (tuple(v.shape), v.dtype, v.is_cpu) if isinstance(v, Tensor) else None for name, v in found.items()}
    by_rank = group.distinct(mine, "comparing the modules")
    for name in by_rank[0]:
        if all(name in theirs and theirs[name] == by_rank[0][name] for theirs in by_rank.values()):
            share = _broadcast if isinstance(found[name], Tensor) else _broadcast_generator
            share(found[name], group, f"sending rank 0's {name}")


def _broadcast_generator(generator: Any, group: Group, tag: str) -> None:
    get, put = GENERATORS[type(generator)]
    put(generator, group.broadcast_object(get(generator), 0, tag))


def _replicated_buffers(module: nn.Module) -> dict[str, Tensor]:
    return {name: each for name, each in sorted(named_buffers(module), key=lambda pair: pair[0]) if is_plain(each)}


def broadcast_buffers(module: nn.Module, group: Group) -> None:
    """Broadcasts the first replica's buffers, as DDP does before a step. All ranks must have the same ones."""
    named = sorted(named_buffers(module), key=lambda pair: pair[0])
    buffers = [each for _, each in named if is_plain(each) or _is_of_one_replica(each)]
    small = [each for each in buffers if each.nbytes <= _PACKED_BYTES]
    for together in (*([each] for each in buffers if each.nbytes > _PACKED_BYTES), small):
        fulls = [each if is_plain(each) else full_tensor(each.data, _SENDING_BUFFERS) for each in together]
        broadcast_packed(fulls, group, _SENDING_BUFFERS)
        for buffer, full in zip(together, fulls):
            if buffer is not full and group.rank:
                with torch.inference_mode():  # the buffer may have been created in inference mode
                    buffer.data.copy_(full)


def _is_of_one_replica(buffer: Any) -> bool:
    """Returns whether a buffer is sharded and may differ between replicas, as an assigned activation does."""
    return (
        is_tensor_parallel_only(buffer) and not base_of(buffer).is_of_parameter() and not buffer.context.splits_samples
    )


def broadcast_packed(tensors: Iterable[Tensor], group: Group, tag: str) -> None:
    """Broadcasts tensors, packing small ones into one buffer.

    All ranks must pass matching tensors in the same order.
    """
    kinds = defaultdict(list)
    for tensor in tensors:
        if tensor.nbytes > _PACKED_BYTES:
            _broadcast(tensor, group, tag)
        else:
            kinds[tensor.dtype, tensor.device].append(tensor.data)
    for alike in kinds.values():
        flat = torch.cat([tensor.reshape(-1) for tensor in alike])
        group.broadcast(flat, 0, tag)
        if group.rank == 0:
            continue
        with torch.inference_mode():  # a buffer may have been created in inference mode
            for tensor, value in zip(alike, flat.split([each.numel() for each in alike])):
                is_expanded = any(size > 1 and not stride for stride, size in zip(tensor.stride(), tensor.shape))
                if not is_expanded:
                    tensor.copy_(value.view(tensor.shape))


class Look(NamedTuple):
    modes_have_changed: bool  # since the last look
    buffers: int  # a checksum of their names and kinds, or 0 if there are none


class ModuleState:
    """Tracks buffers, `training` and `requires_grad`.

    If a hook changes them on some ranks, the first rank's values win.
    """

    def __init__(self, module: nn.Module, replica: Group) -> None:
        self._module, self._replica = module, replica
        self._modes: list[bool] = []

    def look(self) -> Look:
        kinds = [
            (name, each.shape, each.dtype, each.is_cpu) for name, each in _replicated_buffers(self._module).items()
        ]
        before, self._modes = self._modes, self._present_modes()
        return Look(before != self._modes, zlib.crc32(repr(kinds).encode()) if kinds else 0)

    def share(self, by_rank: Sequence[Look | None] = (None,)) -> None:
        """Collective.

        Broadcasts what may have changed. Buffers are always sent, since an edit through `.data` leaves no trace.
        """
        buffers = {each and each.buffers for each in by_rank}
        if None in buffers or len(buffers) > 1:
            broadcast_common(self._module, self._replica, skip=set(self._module.parameters()))
        elif buffers != {0}:
            with self._replica.steady():
                broadcast_packed(_replicated_buffers(self._module).values(), self._replica, _SENDING_BUFFERS)
        if any(each is None or each.modes_have_changed for each in by_rank):
            broadcast_modes(self._module, self._replica)
            self._modes = self._present_modes()

    def _present_modes(self) -> list[bool]:
        modules = all_modules(self._module)
        parameters = (p for module in modules for p in own_parameters(module).values() if p is not None)
        return [module.training for module in modules] + [p.requires_grad for p in parameters]
