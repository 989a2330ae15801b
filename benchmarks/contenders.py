"""The ways to train a workload on two cores. Each returns a module and a strategy."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from typing import Any

import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from workloads import Classifier, Workload

from lightning_mp import HybridParallelStrategy
from lightning_mp.app.networks import Block

RANKS = 2


@dataclass(frozen=True)
class Contender:
    prepare: Callable[[Workload], tuple[Classifier, Any]]
    splits_batch: bool = False
    processes: int = RANKS
    connected: bool = True


def _planned(work: Workload, net: nn.Module) -> dict[str, bool]:
    """Whether each layer of the hand-written plan is cut by columns."""
    globs = dict.fromkeys(work.columns, True) | dict.fromkeys(work.rows, False)
    return {name: cut for name, _ in net.named_modules() for glob, cut in globs.items() if fnmatch(name, glob)}


def adamw_for_dtensors(module: Classifier) -> torch.optim.Optimizer:
    """A fused step fails on a group that mixes DTensors and plain ones."""
    kinds = [[p for p in module.parameters() if isinstance(p, DTensor) == cut] for cut in (True, False)]
    return torch.optim.AdamW([{"params": each} for each in kinds if each], fused=module.fused)


def _tensor_parallel(work: Workload) -> tuple[Classifier, Any]:
    class Planned(Classifier):
        def configure_model(self) -> None:
            plan = {n: ColwiseParallel() if cut else RowwiseParallel() for n, cut in _planned(work, self.net).items()}
            parallelize_module(self.net, self.device_mesh["tensor_parallel"], plan)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return adamw_for_dtensors(self)

    return Planned(work.build()), ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=RANKS)


def _fsdp(work: Workload) -> tuple[Classifier, Any]:
    class Sharded(Classifier):
        def configure_model(self) -> None:
            blocks = [m for m in self.net.modules() if isinstance(m, Block) or hasattr(m, "self_attn")]
            for part in [*(blocks or [m for m in self.net.modules() if isinstance(m, nn.Linear)]), self.net]:
                fully_shard(part, mesh=self.device_mesh["data_parallel"])

    return Sharded(work.build()), ModelParallelStrategy(data_parallel_size=RANKS, tensor_parallel_size=1)


def _bound(work: Workload) -> tuple[Classifier, Any]:
    """A rank's share of the hand-written plan, with no exchange. It learns nothing of use."""
    net = work.build()
    for name, by_columns in _planned(work, net).items():
        outputs, inputs = net.get_submodule(name).weight.shape
        sizes = (inputs, outputs // RANKS) if by_columns else (inputs // RANKS, outputs)
        net.set_submodule(name, nn.Linear(*sizes))
    return Classifier(net), "auto"


def ours(**options: Any) -> Contender:
    def prepare(work: Workload) -> tuple[Any, Any]:
        return Classifier(work.build()), HybridParallelStrategy(**{"min_shard_size": work.min_shard_size, **options})

    return Contender(prepare, splits_batch=options.get("layerwise") or options.get("model_parallel_size") == 1)


def compiled(contender: Contender) -> Contender:
    def prepare(work: Workload) -> tuple[Any, Any]:
        module, strategy = contender.prepare(work)
        module.net.compile()  # it compiles at its first call, and so after `configure_model`
        return module, strategy

    return replace(contender, prepare=prepare)


CONTENDERS = {
    "one process": Contender(lambda work: (Classifier(work.build()), "auto"), processes=1, connected=False),
    "DDP": Contender(lambda work: (Classifier(work.build()), "ddp"), splits_batch=True),
    "FSDP2": Contender(_fsdp, splits_batch=True),
    "ModelParallelStrategy": Contender(_tensor_parallel),
    "bound": Contender(_bound, connected=False),
    "model": ours(),
    "data": ours(model_parallel_size=1),
    "fsdp": ours(model_parallel_size=1, shard_weights=True),
    "layerwise": ours(layerwise=True),
    "context": ours(context_parallel=True),
    "context, gloo": ours(context_parallel=True, shared_memory=False),
    "model, gloo": ours(shared_memory=False),
    "data, gloo": ours(model_parallel_size=1, shared_memory=False),
    "fsdp, gloo": ours(model_parallel_size=1, shard_weights=True, shared_memory=False),
    "layerwise, gloo": ours(layerwise=True, shared_memory=False),
}
COMPILED = {
    f"{name}, compiled": compiled(CONTENDERS[name]) for name in ("one process", "ModelParallelStrategy", "model")
}
