"""From a step's dry run and a machine's rates to time and memory."""

import math
from dataclasses import dataclass, field

from lightning_mp.advice.dry_run import MeshShape, Step
from lightning_mp.advice.machine import Machine
from lightning_mp.advice.meter import Work
from lightning_mp.comm.group import Group
from lightning_mp.comm.transports.fake import FakeTransport
from lightning_mp.planning.plan import Plan

_LOOP_OPERATIONS = 300  # Lightning's own work in a step, as so many small operations
_SPARED_BY_FUSING = 2 / 3  # Adam then reads four tensors and writes three, in place of some twenty passes
_USABLE_MEMORY = 0.9  # the rest is for temporaries and fragmentation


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
    memory: int
    fits: bool
    compute_seconds: float
    exchange_seconds: float
    seconds: float
    plan: Plan = field(repr=False, compare=False)

    @property
    def layout(self) -> MeshShape:
        return MeshShape(self.model_parallel_size, self.data_parallel_size, self.mode == "layerwise")


def badness(mesh: Estimate) -> tuple[bool, float]:
    """Meshes that fit come first, by their time for a sample; then the others, by their memory."""
    return not mesh.fits, mesh.seconds / mesh.global_batch_size if mesh.fits else mesh.memory


def _transport(group: Group) -> FakeTransport:
    assert isinstance(group.host, FakeTransport)
    return group.host


def _seconds(group: Group, spans_nodes: bool, machine: Machine, narrowing: float = 1) -> float:
    """Rings for the volume, trees for the latency."""
    latency = machine.network_latency if spans_nodes else machine.latency
    bandwidth = machine.network_bandwidth if spans_nodes else machine.bandwidth
    others, sent = group.size - 1, _transport(group).sent
    scattered = 2 * sent["all_reduce"] + sent["all_to_all"] + sent["reduce_scatter"]
    volume = scattered * others / group.size + sent["all_gather"] * others
    return _transport(group).calls * latency * others.bit_length() + narrowing * volume / bandwidth


def _kernel_seconds(passes: Work, machine: Machine, precision: str) -> float:
    """Of the forward and backward passes."""
    products = passes.flops / machine.flops + passes.convolution_flops / (machine.convolution_flops or machine.flops)
    if "16" in precision:
        products *= machine.flops / machine.half_flops
    elif "64" in precision:
        products *= 2
    seconds = products + _narrowing(precision) * passes.bytes / machine.memory_bandwidth
    seconds += passes.costly_elements / (machine.costly_rate or math.inf)
    return seconds + passes.fresh_bytes / (machine.fresh_bandwidth or math.inf)


def _update_seconds(update: Work, machine: Machine, precision: str) -> float:
    is_fused = machine.is_cpu and "16-true" not in precision
    spared = _SPARED_BY_FUSING * update.fusable_bytes if is_fused else 0
    return (update.bytes - spared) / machine.memory_bandwidth


def _narrowing(precision: str) -> float:
    """The real size of an activation over its size in the dry run, since the meta device has no autocast."""
    return 0.5 if "mixed" in precision else 1


def _mode(layout: MeshShape) -> str:
    ranks, replicas, layerwise = layout
    if layerwise:
        return "layerwise"
    if ranks == 1:
        return "data"
    return "model" if replicas == 1 else "hybrid"


def estimate(step: Step, layout: MeshShape, samples: int, machine: Machine, precision: str, divided: bool) -> Estimate:
    """`divided` says that the replicas share the optimizer's state."""
    ranks, replicas, layerwise = layout
    model, data, world = step.mesh.model, step.mesh.data, step.mesh.world
    if world is model or world is data:  # it must not count twice
        world = Group.fake(1)
    narrowing, sharers = _narrowing(precision), replicas if divided else 1

    kernels = _kernel_seconds(step.passes, machine, precision)
    host = (step.passes.operations + _LOOP_OPERATIONS) * machine.operation_seconds
    passes = kernels + host if machine.is_cpu else max(kernels, host)  # a GPU works while its host queues more
    compute = passes + _update_seconds(step.update, machine, precision) / sharers

    many_nodes = ranks * replicas > machine.node_size
    within = _seconds(model, ranks > machine.node_size, machine, narrowing)
    if ranks > 1 and not layerwise:
        within += step.batch / machine.bandwidth
    averaging = _seconds(data, many_nodes, machine)
    if not machine.is_cpu:  # behind the backward pass, but for the last of the buckets
        averaging = max(averaging - 2 / 3 * kernels, averaging / max(_transport(data).calls, 1))
    exchange = within + averaging + _seconds(world, many_nodes, machine)
    if sharers > 1:
        exchange += step.gradients / (machine.network_bandwidth if many_nodes else machine.bandwidth)

    state = max([sum(step.optimizer) // sharers, *step.optimizer])  # one replica has all the state of a parameter
    activations = int(narrowing * step.activations)
    memory = step.weights + step.gradients + state + activations
    return Estimate(
        mode=_mode(layout),
        model_parallel_size=ranks,
        data_parallel_size=replicas,
        global_batch_size=samples * layout.parts,
        collectives=model.collectives + data.collectives + world.collectives,
        elements_sent=model.elements + data.elements + world.elements,
        bytes_sent=int(narrowing * model.bytes) + data.bytes + world.bytes,
        weights=step.weights,
        gradients=step.gradients,
        optimizer_state=state,
        activations=activations,
        memory=memory,
        fits=memory <= _USABLE_MEMORY * machine.memory,
        compute_seconds=compute,
        exchange_seconds=exchange,
        seconds=compute + exchange,
        plan=step.plan,
    )
