"""Runs the first rank's training step on a fake mesh. It uses the real engine, so the traffic is exact."""

import copy
import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn

from lightning_mp._compat.operators import fuse_attention_on_meta
from lightning_mp._compat.patches import Patches
from lightning_mp._compat.trainer.internals import optimizers_in, report_meta_for_accelerators
from lightning_mp.advice.autocast import autocast_on_meta
from lightning_mp.advice.machine import Machine
from lightning_mp.advice.mesh_shape import MeshShape, Options
from lightning_mp.advice.meter import Footprint, Meter, Work
from lightning_mp.advice.update import Update, measure_update
from lightning_mp.comm.call_sites import explain
from lightning_mp.comm.mesh import Mesh
from lightning_mp.params.sparse_mean import sparse_layers
from lightning_mp.params.weight_store import store_of
from lightning_mp.plan.plan import Plan
from lightning_mp.plan.trace import Trace
from lightning_mp.plan.tracer import Tracer
from lightning_mp.run.config import Config
from lightning_mp.run.engine import Engine
from lightning_mp.run.loop import Loop
from lightning_mp.tensor.containers import tensors_in
from lightning_mp.tensor.context import Census, context_of, find_context
from lightning_mp.tensor.imitation import imitating
from lightning_mp.tensor.sharded import full_tensor, local_tensor

_DTYPES = {"16-true": torch.float16, "bf16-true": torch.bfloat16, "64-true": torch.float64}
_MIXED = {"16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}


@dataclass
class StepCost:
    """What the first rank computes, sends and stores in one training step. Sizes are in bytes."""

    plan: Plan
    work: Work  # The work of the forward and backward passes.
    mesh: Mesh  # Its groups have counted their traffic.
    weights: int
    gradients: int
    activations: int  # What the forward pass saves for the backward pass.
    forward_peak: int  # This excludes the weights.
    backward_peak: int  # This excludes the weights, and includes the new gradients.
    batch: int
    update: Update
    splits: list[tuple[int, tuple[int, ...]]]  # The axes and the shapes of the inputs that context parallelism splits.


def _leaves(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    apply_to_collection(value, Tensor, lambda t: found.append(t) or t, allow_frozen=True)  # type: ignore[func-returns-value]
    return found


def batch_size_of(batch: Any) -> int:
    sizes = [len(tensor) for tensor in _leaves(batch) if tensor.ndim]
    if not sizes or not sizes[0]:
        raise ValueError(
            "The batch holds no samples. Pass one as the loader gives it, with samples along the first axis."
        )
    return sizes[0]


class DryRuns:
    """Runs steps on meta copies of `module`, and caches their costs. Call `step` inside `isolated`."""

    def __init__(self, module: nn.Module, batch: Any, config: Config, precision: str) -> None:
        self._module, self._batch, self.config, self.precision = module, batch, config, precision
        self._meter, self._traces = Meter(), dict[int, Trace]()
        self._steps: dict[tuple, StepCost] = {}
        self._loss: Callable[[nn.Module, Any], Any] | None = None
        self.batch_size = batch_size_of(batch)
        self.notes: dict[str, str] = {}

    def step(self, layout: MeshShape, samples: int, machine: Machine, options: Options) -> StepCost:
        """Returns the cost of a step on the mesh. `samples` is the batch size of one replica."""
        # ZeRO-1 does not change the forward or backward pass, so it needs no run of its own.
        on = tuple(name for name in options if name != "shard_optimizer")
        key = (layout, samples, machine, *on)
        if key not in self._steps:
            self._steps[key] = self._run_in_precision(layout, samples, machine, layout.configure(self.config, on))
        return self._steps[key]

    def splits_a_sample(self, layout: MeshShape, samples: int, machine: Machine) -> bool:
        """Returns whether context parallelism would split more than the batch, which replicas do with less traffic."""
        return any(axis or shape[0] != samples for axis, shape in self.step(layout, samples, machine, ()).splits)

    def _run_in_precision(self, layout: MeshShape, samples: int, machine: Machine, config: Config) -> StepCost:
        run = partial(self._run, self._trace(samples), layout, samples, machine, config)
        dtype = _MIXED.get(self.precision)
        if dtype is None or "autocast" in self.notes:
            return run(None)
        with suppress(RuntimeError, ValueError):  # An operator that we do not cast for may meet two dtypes.
            return run(dtype)
        result = run(None)
        self.notes["autocast"] = "Autocast cannot be imitated for this model, so activations count as float32."
        return result

    def _blank(self, tensor: Tensor, samples: int | None = None) -> Tensor:
        shape = (samples, *tensor.shape[1:]) if samples and tensor.shape[:1] == (self.batch_size,) else tensor.shape
        dtype = _DTYPES.get(self.precision, tensor.dtype) if tensor.is_floating_point() else tensor.dtype
        blank = torch.empty(shape, dtype=dtype, device="meta")
        return nn.Parameter(blank, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else blank

    def _copies(self, samples: int) -> tuple[nn.Module, Any]:
        attributes = tensors_in([vars(each) for each in self._module.modules()])
        # A fork cannot copy a GPU's tensors.
        on_devices = [each for each in attributes if not (each.is_cpu or each.is_meta)]
        memo = {id(t): self._blank(t) for t in chain(self._module.parameters(), self._module.buffers(), on_devices)}
        batch = apply_to_collection(self._batch, Tensor, self._blank, samples, allow_frozen=True)
        module = copy.deepcopy(self._module, memo)
        report_meta_for_accelerators(module)
        for table in sparse_layers(module):  # The meta device has no sparse kernels.
            # The planner shards a table with `scale_grad_by_freq` as it does a sparse one.
            table.sparse, table.scale_grad_by_freq = False, isinstance(table, nn.Embedding)
            self.notes["sparse"] = "Sparse gradients count as dense ones."
        return module, batch

    def _trace(self, samples: int) -> Trace:
        """Traces a step. The first call finds out whether `training_step` or `forward` accepts the batch."""
        if samples in self._traces:
            return self._traces[samples]
        problems = []
        for loss in [self._loss] if self._loss else (_training_step, _forward, _forward_of_inputs):
            module, batch = self._copies(samples)
            tracer = Tracer(module)
            try:
                with self._meter, tracer.tracing():
                    loss(module, batch)
                break
            except Exception as error:
                problems.append(error)
        else:
            cause = problems[0 if hasattr(self._module, "training_step") else -1]
            raise ValueError(
                f"Cannot run {type(self._module).__name__} on this batch without a Trainer and without values "
                f"({explain(cause)}). Its `training_step`, or else its `forward`, must accept the batch."
            ) from cause
        self._traces[samples], self._loss = tracer.trace, loss
        if self._loss is not _training_step:
            self.notes["loss"] = "A step is taken to be `forward` and the backward pass from its output."
        return self._traces[samples]

    def _run(
        self,
        trace: Trace,
        layout: MeshShape,
        samples: int,
        machine: Machine,
        config: Config,
        autocast: torch.dtype | None,
    ) -> StepCost:
        meter = self._meter
        plan = config.make_plan(trace, layout.model_size)
        mesh = Mesh.fake(layout.model_size, layout.data_size, machine.shares_memory)
        module, batch = self._copies(samples)
        engine = Engine(module, mesh, replace(config, given_plan=plan), Loop())
        engine.start()
        assert self._loss is not None
        with Patches() as patches:
            patches.on_undo(engine.close, True)
            patches.set(context_of(mesh.model), "census", census := Census())
            patches.enter(imitating(machine.is_cpu, autocast))
            if autocast is not None:
                autocast_on_meta(patches, autocast, machine.is_cpu)
            fuse_attention_on_meta(patches, machine.is_cpu)
            # Weights that the replicas shard are prefetched only from the second step on, so that one is measured.
            for _ in range(2 if store_of(find_context(mesh.model)).spans_replicas else 1):
                module.zero_grad()
                for group in (mesh.model, mesh.data, mesh.world):  # This resets the traffic counters.
                    group.become_fake(machine.shares_memory)
                work, footprint = meter.work, meter.footprint = Work(), Footprint()
                with meter:
                    loss = engine.step(self._loss, (module, batch), training=True)
                    activations, forward_peak = footprint.held, footprint.take_peak()
                    with engine.backward():
                        loss.backward()
        weights = [local_tensor(p) for p in module.parameters()]
        return StepCost(
            plan=engine.plan,
            work=work,
            mesh=mesh,
            weights=sum(t.nbytes for t in chain(weights, module.buffers())),
            gradients=sum(t.nbytes for t in weights if t.grad is not None),
            activations=activations,
            forward_peak=forward_peak,
            backward_peak=footprint.take_peak(),
            batch=sum(t.nbytes for t in _leaves(batch)),
            update=self._update(module),
            splits=list(census.splits.values()),
        )

    def _update(self, module: Any) -> Update:
        try:
            return measure_update(optimizers_in(module.configure_optimizers()), self._meter)
        except Exception:
            self.notes["optimizer"] = "The optimizer is taken to be AdamW."
            return measure_update([torch.optim.AdamW(module.parameters())], self._meter)


def _training_step(module: Any, batch: Any) -> Tensor:
    output = module.training_step(*(batch, 0)[: len(inspect.signature(module.training_step).parameters)])
    return _total(output["loss"] if isinstance(output, Mapping) else output)


def _forward(module: nn.Module, batch: Any) -> Tensor:
    if isinstance(batch, Mapping):
        output = module(**batch)
        return _total(output["loss"] if isinstance(output, Mapping) and "loss" in output else output)
    return _total(module(*batch) if isinstance(batch, (tuple, list)) else module(batch))


def _forward_of_inputs(module: nn.Module, batch: Any) -> Tensor:
    return _forward(module, batch[0] if isinstance(batch, (tuple, list)) else batch)


def _total(output: Any) -> Tensor:
    """Returns a scalar that depends on every output with a gradient."""
    outputs = list(output.values()) if isinstance(output, Mapping) else output
    return torch.stack([full_tensor(t).float().sum() for t in _leaves(outputs) if t.requires_grad]).sum()
