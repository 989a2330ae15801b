"""The result of comparing meshes: as text, as JSON and as a picture."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from lightning_mp.advice.dry_run import DryRuns
from lightning_mp.advice.estimate import Estimate, estimate, sort_key
from lightning_mp.advice.isolated import isolated
from lightning_mp.advice.machine import Machine
from lightning_mp.advice.picture import draw
from lightning_mp.plan.plan import Plan, write_json
from lightning_mp.plan.printing import size_text, table

_FORMAT_VERSION = 1


def _mesh_name(mesh: Estimate) -> str:
    return f"{mesh.mode} ({mesh.data_parallel_size}×{mesh.model_parallel_size})"


def _options_text(mesh: Estimate) -> str:
    return f" with {' and '.join(mesh.options)}" if mesh.options else ""


def _mesh_text(mesh: Estimate) -> str:
    return _mesh_name(mesh) + _options_text(mesh)


@dataclass(frozen=True, repr=False)
class Advice:
    """The result of `advise`. `grids` has an estimate for each mesh; `best` is the fastest that fits, or the smallest.

    If no mesh fits as it is, further estimates follow, each with the `options` that its mesh would need.
    """

    grids: Sequence[Estimate]
    _machine: Machine
    _notes: Sequence[str]
    _dry_runs: DryRuns
    _given: Mapping[str, Any] = field(default_factory=dict)  # The arguments of `advise` that are not at their default.

    @property
    def best(self) -> Estimate:
        return min(self.grids, key=sort_key)

    @property
    def why(self) -> str:
        best, *others = sorted(self.grids, key=sort_key)
        usable, total = self._machine.usable_memory, self._machine.memory
        reserve = f"a reserve of {size_text(total - usable)} for workspaces and fragmentation"
        room = f"{size_text(usable)} a rank ({size_text(total)} less {reserve})"
        if not best.fits:
            return (
                f"No mesh fits into {room}; {_mesh_text(best)} needs least, {size_text(best.memory)}. Use more "
                "devices, or a smaller batch with accumulate_grad_batches."
            )
        if not others:
            return f"{_mesh_text(best)} is the only mesh for these devices and this batch, and fits into {room}."
        if not others[0].fits:
            return f"{_mesh_text(best)} is the only mesh that fits into {room}."
        gain = sort_key(others[0])[1] / sort_key(best)[1]
        return (
            f"{_mesh_text(best)} is predicted to be the fastest mesh that fits: {gain:.2f} times as fast as "
            f"{_mesh_text(others[0])}, and it sends {size_text(best.bytes_sent)} a step against "
            f"{size_text(others[0].bytes_sent)}."
        )

    @property
    def arguments(self) -> dict[str, Any]:
        """The arguments of `HybridParallelStrategy` that select `best`, in addition to those given to `advise`."""
        return self.best.layout.arguments | dict.fromkeys(self.best.options, True)

    @property
    def overrides(self) -> list[str]:
        """The overrides of the `lightning-mp` command that select `best`."""
        best, (devices, nodes) = self.best, self._devices_and_nodes()
        words = [f"parallelism={best.mode}", f"parallelism.model_parallel_size={best.model_parallel_size}"]
        words += [f"parallelism.{name}=true" for name in best.options]
        words.append(f"trainer.devices={devices}")
        if nodes > 1:
            words.append(f"trainer.num_nodes={nodes}")
        return words

    def _devices_and_nodes(self) -> tuple[int, int]:
        ranks = self.best.model_parallel_size * self.best.data_parallel_size
        nodes = next(n for n in range(1, ranks + 1) if ranks % n == 0 and ranks / n <= max(self._machine.node_size, 1))
        return ranks // nodes, nodes

    def _trainer_text(self) -> str:
        """Returns a Trainer call with every argument that the prediction depends on."""
        (devices, nodes), given = self._devices_and_nodes(), dict(self._given)
        flags = {"devices": devices, "num_nodes": nodes, "precision": given.pop("precision", "32-true")}
        shown = ", ".join(
            f"{name}={value!r}" for name, value in flags.items() if value not in (1, "32-true") or name == "devices"
        )
        arguments = ", ".join(f"{name}={value!r}" for name, value in (given | self.arguments).items())
        return f"Trainer({shown}, strategy=HybridParallelStrategy({arguments}))"

    def _shown_plan(self) -> Plan:
        """Returns the plan of the best mesh that uses tensor parallelism."""
        return min(self.grids, key=lambda mesh: (mesh.mode in ("data", "context"), sort_key(mesh))).plan

    def write_json(self, path: str | os.PathLike) -> None:
        def plain(mesh: Estimate) -> dict[str, Any]:
            return {each.name: getattr(mesh, each.name) for each in fields(mesh) if each.name != "plan"}

        layers = [choice.summary() for choice in self._shown_plan().choices]
        best = plain(self.best) | {"why": self.why, "arguments": self.arguments, "overrides": self.overrides}
        content = {"format_version": _FORMAT_VERSION, "recommendation": best, "grids": list(map(plain, self.grids))}
        content |= {"layers": layers, "machine": asdict(self._machine), "notes": self._notes}
        write_json(content, path)

    def plot(self, path: str | os.PathLike) -> None:
        """Plots step time against the global batch for the best mesh of each mode. It needs matplotlib."""
        bests = {mesh.mode: mesh for mesh in sorted(self.grids, key=sort_key, reverse=True)}

        def at_two_sizes(mesh: Estimate, machine: Machine) -> list[Estimate]:
            samples = mesh.global_batch_size // mesh.layout.parts
            return [estimate(self._dry_runs, machine, mesh.layout, n, mesh.options) for n in (samples, 4 * samples)]

        def pairs(machine: Machine) -> dict[str, list[Estimate]]:
            return {_mesh_text(mesh): at_two_sizes(mesh, machine) for mesh in bests.values()}

        draw(isolated(pairs, lambda: self._machine), path)

    def _mesh_table(self) -> list[str]:
        held = ("weights", "gradients", "optimizer", "activations", "peak")
        rows = [["replicas×shards", "batch", "collectives", "sent", *held, "ms a step", ""]]
        for mesh in self.grids:
            sizes = (mesh.bytes_sent, mesh.weights, mesh.gradients, mesh.optimizer_state, mesh.activations, mesh.memory)
            counts = (str(mesh.global_batch_size), str(mesh.collectives))
            verdict = "does not fit" if not mesh.fits else "<- best" if mesh is self.best else ""
            remark = (verdict + _options_text(mesh)).strip()
            rows.append([_mesh_name(mesh), *counts, *map(size_text, sizes), f"{1000 * mesh.seconds:,.1f}", remark])
        return table(rows)

    def __repr__(self) -> str:
        source = "this machine's measured rates" if self._machine.is_measured else "the link's figures"
        lines = [
            str(self._shown_plan()),
            "",
            f"Meshes, for one rank and one step (predictions from {source}):",
            *self._mesh_table(),
            "",
            *self._notes,
            self.why,
            f"  {self._trainer_text()}",
        ]
        return "\n".join(lines)
