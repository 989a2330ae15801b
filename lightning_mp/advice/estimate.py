"""Turns the cost of a dry run and a machine's rates into a step's time and peak memory."""

import math
from dataclasses import dataclass, field

from lightning_mp.advice.dry_run import DryRuns, StepCost
from lightning_mp.advice.machine import Machine
from lightning_mp.advice.mesh_shape import MeshShape, Options
from lightning_mp.advice.meter import Work
from lightning_mp.comm.group import Group
from lightning_mp.comm.transports.fake import FakeTransport
from lightning_mp.plan.plan import Plan

_LOOP_OPERATIONS = 300  # Lightning's own work in a step takes as long as so many small operations.
_SPARED_BY_FUSING = 2 / 3  # Fused Adam reads four tensors and writes three, in place of some twenty passes.


@dataclass(frozen=True)
class Estimate:
    """The prediction for one step of the first rank, which has the largest shards. Sizes are in bytes."""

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
    memory: int  # The peak during the step.
    fits: bool
    compute_seconds: float
    exchange_seconds: float
    seconds: float
    plan: Plan = field(repr=False, compare=False)
    options: Options = ()

    @property
    def layout(self) -> MeshShape:
        return MeshShape.of_mode(self.mode, self.model_parallel_size, self.data_parallel_size)


def sort_key(mesh: Estimate) -> tuple[bool, float]:
    """Sorts the meshes that fit first, by their time per sample, and then the others by their memory."""
    return not mesh.fits, mesh.seconds / mesh.global_batch_size if mesh.fits else mesh.memory


def _transport(group: Group) -> FakeTransport:
    assert isinstance(group.host, FakeTransport)
    return group.host


def _collective_seconds(group: Group, spans_nodes: bool, machine: Machine) -> float:
    """Returns the time of a group's collectives, assuming the bandwidth of a ring and the latency of a tree."""
    latency = machine.network_latency if spans_nodes else machine.latency
    bandwidth = machine.network_bandwidth if spans_nodes else machine.bandwidth
    others, sent = group.size - 1, _transport(group).sent
    scattered = 2 * sent["all_reduce"] + sent["all_to_all"] + sent["reduce_scatter"]
    volume = scattered * others / group.size + sent["all_gather"] * others
    return _transport(group).calls * latency * others.bit_length() + volume / bandwidth


def _kernel_seconds(passes: Work, machine: Machine, precision: str) -> float:
    """Returns the time that the kernels of the forward and backward passes take."""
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


def _peak(step: StepCost, machine: Machine, zero_ranks: int) -> int:
    """Returns the peak without weights and optimizer state. Lightning clears gradients only after the forward pass."""
    in_update = step.update.temporaries + (0 if machine.is_cpu else step.update.foreach_bytes // zero_ranks)
    return step.batch + max(step.gradients + step.forward_peak, step.backward_peak, step.gradients + in_update)


def estimate(dry_runs: DryRuns, machine: Machine, layout: MeshShape, samples: int, options: Options = ()) -> Estimate:
    """Predicts a step on the mesh. `samples` is the batch size of one replica."""
    step = dry_runs.step(layout, samples, machine, options)
    update = step.update
    ranks, replicas, precision = layout.model_size, layout.data_size, dry_runs.precision
    model, data, world = step.mesh.model, step.mesh.data, step.mesh.world
    if world is model or world is data:  # Its traffic must not count twice.
        world = Group.fake(1)
    zero_ranks = replicas if layout.configure(dry_runs.config, options).uses_zero1(replicas) else 1

    kernels = _kernel_seconds(step.work, machine, precision)
    host = (step.work.operations + _LOOP_OPERATIONS) * machine.operation_seconds
    passes = kernels + host if machine.is_cpu else max(kernels, host)  # A GPU runs kernels while its host queues more.
    compute = passes + _update_seconds(update.work, machine, precision) / zero_ranks

    many_nodes = ranks * replicas > machine.node_size
    within = _collective_seconds(model, ranks > machine.node_size, machine)
    if layout.ranks_per_batch > 1:
        within += step.batch / machine.bandwidth
    averaging = _collective_seconds(data, many_nodes, machine)
    if not machine.is_cpu:  # The all-reduces overlap the backward pass, except for the last bucket.
        averaging = max(averaging - 2 / 3 * kernels, averaging / max(_transport(data).calls, 1))
    exchange = within + averaging + _collective_seconds(world, many_nodes, machine)
    if zero_ranks > 1:
        exchange += step.gradients / (machine.network_bandwidth if many_nodes else machine.bandwidth)

    # ZeRO-1 keeps all the state of a parameter on one replica.
    state = max([sum(update.state) // zero_ranks, *update.state])
    memory = step.weights + state + _peak(step, machine, zero_ranks)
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
