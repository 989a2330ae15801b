"""The strategy's collectives. Values are combined over the replicas, and decisions are taken by all ranks."""

import sys
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor

from lightning_mp.comm.group import Group
from lightning_mp.comm.mesh import Mesh
from lightning_mp.engine.config import Config
from lightning_mp.tensor.sharded import full_tensor

_HANDLED = "_lightning_mp_handled"


class _AllReduce(torch.autograd.Function):
    """Sums over the group, both forward and backward."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return group.all_reduce(tensor.clone(memory_format=torch.contiguous_format), "the gradient of all_gather")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _AllReduce.apply(grad, ctx.group), None


class _AllGather(torch.autograd.Function):
    """Stacks the ranks' tensors forward, and sums their gradients backward. torch's own fails on a gloo subgroup."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group) -> Tensor:
        ctx.group = group
        gathered = tensor.new_empty(group.size, *tensor.shape)
        dist.all_gather(list(gathered), tensor.contiguous(), group.process_group)
        return gathered

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _AllReduce.apply(grad, ctx.group)[ctx.group.rank], None


class CollectiveHooks(DDPStrategy):
    _mesh: Mesh | None  # None before the processes start, and in the parent of spawned ones
    _config: Config

    def _replicas(self) -> Group:
        assert self._mesh is not None
        return self._mesh.world if self._config.layerwise else self._mesh.data

    def on_exception(self, exception: BaseException) -> None:
        if self._mesh is not None and not hasattr(exception, _HANDLED):
            setattr(exception, _HANDLED, True)
            self._mesh.recover(f"{type(exception).__name__}: {exception}")

    def _is_failing(self) -> bool:
        """Whether an exception has parted the ranks. Callbacks hear of it before the strategy does, and may save."""
        exception, trainer = sys.exception(), getattr(self.lightning_module, "_trainer", None)
        if exception is None or self._mesh is None or trainer is None or not trainer.interrupted:
            return False
        self.on_exception(exception)
        return self._mesh.health.broken

    def barrier(self, name: str | None = None, *args: Any, **kwargs: Any) -> None:
        if self._mesh is None:
            super().barrier()
        elif not self._is_failing():  # the name is left out of the check, as ranks may meet from different places
            self._mesh.world.barrier("a barrier")

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        if self._mesh is None:
            return super().broadcast(obj, src)
        if self._is_failing():
            return obj
        return self._mesh.world.broadcast_object(obj, src, "strategy.broadcast")

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        if self._mesh is None or self._is_failing():
            return decision
        decisions = self._mesh.world.gather_objects(bool(decision), "a decision")
        return False not in decisions if all else True in decisions

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if not isinstance(tensor, Tensor) or self._mesh is None or group not in (None, dist.group.WORLD):
            return super().reduce(tensor, group, reduce_op)
        tensor, replicas = full_tensor(tensor, "strategy.reduce"), self._replicas()
        if replicas.size == 1:
            return tensor
        is_real = tensor.is_floating_point() or tensor.dtype in (torch.int32, torch.int64)
        if reduce_op in ("mean", "avg", "sum") and is_real and tensor.is_contiguous():
            total = replicas.all_reduce(tensor.detach(), "a value logged with sync_dist=True")
            if reduce_op != "sum":  # the mean of integers is an integer, as under DDP
                total.div_(replicas.size, rounding_mode=None if total.is_floating_point() else "trunc")
            return tensor
        replicas.meet("a value logged with sync_dist=True")
        return super().reduce(tensor, replicas.process_group, reduce_op)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        """With one replica the tensor is returned as it is, as on one device."""
        if self._mesh is None or group not in (None, dist.group.WORLD):
            return super().all_gather(tensor, group, sync_grads)
        tensor, replicas = full_tensor(tensor, "all_gather"), self._replicas()
        if replicas.size == 1:
            return tensor
        replicas.meet(f"all_gather of {tuple(tensor.shape)}")
        return _AllGather.apply(tensor if sync_grads else tensor.detach(), replicas)
