"""From a step's dry run and a machine's rates to time and memory."""

import math
from dataclasses import dataclass, field

from lightning_mp.advice.dry_run import DryRuns, MeshShape, Options, StepCost
from lightning_mp.advice.machine import Machine
from lightning_mp.advice.meter import Work
from lightning_mp.comm.group import Group
from lightning_mp.comm.transports.fake import FakeTransport
from lightning_mp.plan.plan import Plan

_LOOP_OPERATIONS = 300  # Lightning's own work in a step, as so many small operations
_SPARED_BY_FUSING = 2 / 3  # Adam then reads four tensors and writes three, in place of some twenty passes


@dataclass(frozen=True)
class Estimate:
    """One step of the first rank, which has the largest slices. Sizes are in bytes."""

    mode: str
    model_parallel_size: int
    data_parallel_size: int
    global_batch_size: int
    collectives: int
    elements_sent: int
    bytes_sent: int
    weights: int
    gradients: int
    optimizer_state: int
    activations: int
    memory: int  # the most at any moment
    fits: bool
    compute_seconds: float
    exchange_seconds: float
    seconds: float
    plan: Plan = field(repr=False, compare=False)
    options: Options = ()

    @property
    def layout(self) -> MeshShape:
        return MeshShape(self.model_parallel_size, self.data_parallel_size, self.mode == "layerwise")


def badness(mesh: Estimate) -> tuple[bool, float]:
    """Meshes that fit come first, by their time for a sample; then the others, by their memory."""
    return not mesh.fits, mesh.seconds / mesh.global_batch_size if mesh.fits else mesh.memory


def _transport(group: Group) -> FakeTransport:
    assert isinstance(group.host, FakeTransport)
    return group.host


def _seconds(group: Group, spans_nodes: bool, machine: Machine) -> float:
    """Rings for the volume, trees for the latency."""
    latency = machine.network_latency if spans_nodes else machine.latency
    bandwidth = machine.network_bandwidth if spans_nodes else machine.bandwidth
    others, sent = group.size - 1, _transport(group).sent
    scattered = 2 * sent["all_reduce"] + sent["all_to_all"] + sent["reduce_scatter"]
    volume = scattered * others / group.size + sent["all_gather"] * others
    return _transport(group).calls * latency * others.bit_length() + volume / bandwidth


def _kernel_seconds(passes: Work, machine: Machine, precision: str) -> float:
    """Of the forward and backward passes."""
    products = passes.flops / machine.flops + passes.convolution_flops / (machine.convolution_flops or machine.flops)
    if "16" in precision:
        products *= machine.flops / machine.half_flops
    elif "64" in precision:
        products *= 2
    seconds = products + passes.bytes / machine.memory_bandwidth
    seconds += passes.costly_elements / (machine.costly_rate or math.inf)
    return seconds + passes.fresh_bytes / (machine.fresh_bandwidth or math.inf)


def _update_seconds(update: Work, machine: Machine, precision: str) -> float:
    is_fused = machine.is_cpu and "16-true" not in precision
    spared = _SPARED_BY_FUSING * update.fusable_bytes if is_fused else 0
    return (update.bytes - spared) / machine.memory_bandwidth


def _peak(step: StepCost, machine: Machine, sharers: int) -> int:
    """Beside the weights and the optimizer's state. Lightning clears the gradients only after the forward pass."""
    in_update = step.update.temporaries + (0 if machine.is_cpu else step.update.listed // sharers)
    return step.batch + max(step.gradients + step.forward_peak, step.backward_peak, step.gradients + in_update)


def estimate(dry_runs: DryRuns, machine: Machine, layout: MeshShape, samples: int, options: Options = ()) -> Estimate:
    """`samples` are those of one part of the batch."""
    step = dry_runs.step(layout, samples, machine, options)
    update = step.update
    (ranks, replicas, layerwise), precision = layout, dry_runs.precision
    state_is_divided, weights_are_divided = (
        getattr(dry_runs.config, name) or name in options for name in ("shard_optimizer", "shard_weights")
    )
    model, data, world = step.mesh.model, step.mesh.data, step.mesh.world
    if world is model or world is data:  # it must not count twice
        world = Group.fake(1)
    sharers = replicas if state_is_divided and not weights_are_divided else 1

    kernels = _kernel_seconds(step.work, machine, precision)
    host = (step.work.operations + _LOOP_OPERATIONS) * machine.operation_seconds
    passes = kernels + host if machine.is_cpu else max(kernels, host)  # a GPU works while its host queues more
    compute = passes + _update_seconds(update.work, machine, precision) / sharers

    many_nodes = ranks * replicas > machine.node_size
    within = _seconds(model, ranks > machine.node_size, machine)
    if ranks > 1 and not layerwise:
        within += step.batch / machine.bandwidth
    averaging = _seconds(data, many_nodes, machine)
    if not machine.is_cpu:  # behind the backward pass, but for the last of the buckets
        averaging = max(averaging - 2 / 3 * kernels, averaging / max(_transport(data).calls, 1))
    exchange = within + averaging + _seconds(world, many_nodes, machine)
    if sharers > 1:
        exchange += step.gradients / (machine.network_bandwidth if many_nodes else machine.bandwidth)

    state = max([sum(update.state) // sharers, *update.state])  # one replica has all the state of a parameter
    memory = step.weights + state + _peak(step, machine, sharers)
    return Estimate(
        mode=layout.mode,
        model_parallel_size=ranks,
        data_parallel_size=replicas,
        global_batch_size=samples * layout.parts,
        collectives=model.collectives + data.collectives + world.collectives,
        elements_sent=model.elements + data.elements + world.elements,
        bytes_sent=model.bytes + data.bytes + world.bytes,
        weights=step.weights,
        gradients=step.gradients,
        optimizer_state=state,
        activations=step.activations,
        memory=memory,
        fits=memory <= machine.usable_memory,
        compute_seconds=compute,
        exchange_seconds=exchange,
        seconds=compute + exchange,
        plan=step.plan,
        options=options,
    )
