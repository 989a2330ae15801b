"""Step time and peak memory of one rank of eight, whose peers are torch's fake process group."""

import resource
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import fake_peers
import torch
from contenders import adamw_for_dtensors
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, loss_parallel, parallelize_module
from workloads import Classifier

from gpu_check.lab import Lab, are_gpus, text
from gpu_check.llama import Llama, Shape
from gpu_check.steps import ALONE, step
from lightning_mp import HybridParallelStrategy, local_tensor

RANKS = 8
_WARM_UP, _TIMED = 4, 8  # steps
_NOTE = (
    "One rank of eight trains a Llama in bf16-mixed with AdamW(fused=True). Its peers are torch's fake process group, "
    "so the figures leave out all communication, NCCL's buffers, and lightning_mp's messages between the hosts. The "
    "bound is a plain Trainer with an eighth of each layer but the norms. `ModelParallelStrategy` has a hand-written "
    f"plan and `loss_parallel`. The time is the mean of {_TIMED} steps after {_WARM_UP}. Memory is the peak of torch's "
    "allocator, or on a CPU the growth of the resident memory, which cannot be told apart by step."
)


def _measurement(name: str) -> Callable:
    return step(f"one rank of eight: {name}", grids=[ALONE], own_process=True, seconds=90, reserved=60, note=_NOTE)


def _size(lab: Lab) -> tuple[Shape, int]:
    """The model, and the length of each of the batch's two samples. A block takes about 1 GiB on a rank."""
    if not are_gpus(lab.cards):
        return Shape(depth=2, width=128, hidden=384, heads=16, key_heads=8, head_width=8, vocabulary=256), 16
    gibibytes = torch.cuda.get_device_properties(lab.device).total_memory / 2**30
    depth = max(1, min(32, int(gibibytes / 2.4)))
    return Shape(depth, width=4096, hidden=14336, heads=32, key_heads=8, head_width=128, vocabulary=32000), 2048


def _blank_llama(shape: Shape) -> Llama:
    """On the meta device, and with zeros: lightning_mp would draw all ranks' random weights on the CPU."""

    def zeros(layer: Any) -> None:
        nn.init.zeros_(layer.weight)

    with (
        patch.object(nn.Linear, "reset_parameters", zeros),
        patch.object(nn.Embedding, "reset_parameters", zeros),
        torch.device("meta"),
    ):
        return Llama(shape)


def _local(parameter: Tensor) -> Tensor:
    return parameter.to_local() if isinstance(parameter, DTensor) else local_tensor(parameter)


class _Measured(Classifier):
    fused = True

    @torch.no_grad()
    def _fill(self) -> None:
        """A GPU multiplies zeros and NaNs faster than real weights. Cutting anew among fake peers leaves either."""
        for parameter in self.parameters():
            _local(parameter).normal_(1.0 if parameter.ndim == 1 else 0.0, 0.02)
            for state in self.trainer.optimizers[0].state[parameter].values():
                _local(state).zero_()

    def on_train_batch_end(self, *_: Any) -> None:
        if self.global_step == 2:
            self._fill()
        elif self.global_step == _WARM_UP:
            self.first_peak, self.start = _peak_bytes(self.device), _now(self.device)
        elif self.global_step == _WARM_UP + _TIMED:
            self.seconds, self.peak = (_now(self.device) - self.start) / _TIMED, _peak_bytes(self.device)
            self.held = sum(_local(p).numel() for p in self.parameters())
            self.is_finite = all(_local(p).isfinite().all() for p in self.parameters())


def _now(device: torch.device) -> float:
    torch.get_device_module(device).synchronize(device)
    return time.perf_counter()


def _peak_bytes(device: torch.device) -> int:
    """On a GPU, since the last call."""
    if device.type == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak = torch.cuda.max_memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    return peak


def _measure(lab: Lab, module: _Measured, strategy: Any = "auto") -> str:
    shape, length = _size(lab)
    total = sum(p.numel() for p in _blank_llama(shape).parameters())
    # The tokens lie in the first rank's part of the vocabulary, which is all that the bound has.
    batches = text(length, samples=2, vocabulary=shape.vocabulary // RANKS, steps=_WARM_UP + _TIMED)
    trainer = lab.trainer(strategy=strategy, precision="bf16-mixed")
    idle = 0 if lab.cards else _peak_bytes(lab.device)
    trainer.fit(module, lab.loader(trainer, batches))
    assert module.held < 1.1 * total / RANKS, f"The rank holds {module.held:,} of {total:,} weights."
    first, later = ((peak - idle) / 2**20 for peak in (module.first_peak, module.peak))
    return (
        f"{1000 * module.seconds:.1f} ms a step; {later:,.0f} MiB, and {first:,.0f} MiB in the first steps; "
        f"{total / 1e6:,.1f} M weights, 2 x {length} tokens{'' if module.is_finite else '; the weights became NaN'}"
    )


def _among_fake_peers(lab: Lab, strategy: Any) -> Any:
    fake_peers.join(RANKS)
    strategy.parallel_devices = [lab.device] * RANKS
    return strategy


@_measurement("lightning_mp")
def ours(lab: Lab) -> str:
    strategy = HybridParallelStrategy(process_group_backend="fake", shared_memory=False, min_shard_size=0)
    module = _Measured(_blank_llama(_size(lab)[0]))
    with fake_peers.echoing():
        return _measure(lab, module, _among_fake_peers(lab, strategy))


class _Planned(_Measured):
    def configure_model(self) -> None:
        plan = {f"blocks.*.{name}": ColwiseParallel() for name in ("query", "key", "value", "gate", "up")}
        plan |= {f"blocks.*.{name}": RowwiseParallel() for name in ("mix", "down")}
        plan["embed"] = RowwiseParallel(input_layouts=Replicate())
        plan["head"] = ColwiseParallel(output_layouts=Shard(-1), use_local_output=False)
        parallelize_module(self.net, self.device_mesh["tensor_parallel"], plan)
        self.net.to_empty(device=self.trainer.strategy.root_device)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return adamw_for_dtensors(self)


@_measurement("ModelParallelStrategy")
def model_parallel_strategy(lab: Lab) -> str:
    strategy = ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=RANKS, process_group_backend="fake")
    with loss_parallel():
        return _measure(lab, _Planned(_blank_llama(_size(lab)[0])), _among_fake_peers(lab, strategy))


@_measurement("the bound")
def bound(lab: Lab) -> str:
    shape = _size(lab)[0]
    eighths = {name: getattr(shape, name) // RANKS for name in ("hidden", "heads", "key_heads", "vocabulary")}
    return _measure(lab, _Measured(_blank_llama(replace(shape, **eighths)).to_empty(device=lab.device)))
