"""Implements `model_parallel_size="auto"`, which chooses the mesh once the module and its loader exist."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from lightning.pytorch.utilities.seed import isolate_rng
from torch.utils.data import DataLoader, IterableDataset

from lightning_mp._compat.trainer.internals import training_loader
from lightning_mp.advice.advise import compare
from lightning_mp.advice.dry_run import DryRuns
from lightning_mp.advice.measure import measure
from lightning_mp.advice.mesh_shape import MeshShape, meshes_for
from lightning_mp.comm.mesh import Mesh
from lightning_mp.params.reshard import is_sharded
from lightning_mp.run.config import Config

KEY, _FORMAT_VERSION = "lightning_mp_grid", 1


class AutoMesh:
    """Holds the chosen size of the tensor-parallel group across Trainer calls and checkpoints."""

    def __init__(self) -> None:
        self.size: int | None = None  # The size for the current Trainer call.
        self.context_parallel = False  # Whether the choice includes it.
        self.global_batch: int | None = None  # This is set if the loader splits a fixed batch among the replicas.
        self._for_training: int | None = None  # The size that `fit` chose, which later calls keep.
        self._replicas: int | None = None  # The number of replicas in the checkpoint that is being resumed.
        self._had_context = False  # Whether that checkpoint's run chose context parallelism.

    def stored(self, world: int) -> dict[str, Any]:
        """Returns the entries that record the choice in a checkpoint."""
        if self._for_training is None:
            return {}
        chosen = {"replicas": world // self._for_training, "context_parallel": self.context_parallel}
        return {KEY: {"format_version": _FORMAT_VERSION, **chosen}}

    def applied_to(self, config: Config) -> Config:
        return replace(config, context_parallel=True) if self.context_parallel else config

    def begin_call(self, trainer: Trainer) -> None:
        """Forgets the size that an evaluation before `fit` used, unless the module is still sharded that way."""
        self._replicas = None
        if not is_sharded(trainer.lightning_module):
            self.size = self._for_training

    def resume(self, checkpoint: Mapping[str, Any]) -> None:
        self._replicas = checkpoint.get(KEY, {}).get("replicas")
        self._had_context = checkpoint.get(KEY, {}).get("context_parallel", False)

    def make(self, trainer: Trainer, nodes: Mesh, config: Config) -> None:
        """Sets `size`. All ranks must call it. In the mesh `nodes`, each host is one replica."""
        world, fitting = nodes.world.size, trainer.state.fn == TrainerFn.FITTING
        if config.data_parallel_size is not None or world == 1:
            self.size = config.model_size(nodes.model.size, nodes.data.size)
        elif self._replicas and world % self._replicas == 0:
            self.size = world // self._replicas
            self.context_parallel = self._had_context and any(
                each.context_parallel for each in meshes_for(config, world)
            )
            rank_zero_info(
                f"lightning_mp: keeping the checkpoint's {self._replicas} replicas, and so its global batch."
            )
        elif not fitting:
            self.size = self.size or config.model_size(nodes.model.size, nodes.data.size)
        elif self.size is None and not config.dry_run:
            self.size = config.model_size(nodes.model.size, nodes.data.size)
            rank_zero_warn(
                f"model_parallel_size='auto' compares the meshes by dry runs. With dry_run=False it takes the default, "
                f"model_parallel_size={self.size}."
            )
        elif self.size is None:
            self.size = world  # The loader that `_best` inspects is then built for a single replica.
            try:
                best = nodes.world.broadcast_object(self._best(trainer, nodes, config), 0, "choosing the mesh")
                self.size, self.context_parallel = best.model_size, best.context_parallel
            except BaseException:
                self.size = None
                raise
        elif self._for_training is None:
            rank_zero_warn(
                f"model_parallel_size='auto' keeps the size {self.size}, since an earlier call has left the module "
                "sharded that way. Call `fit` first to have the mesh chosen."
            )
        if fitting:
            self._for_training = self.size

    def _best(self, trainer: Trainer, nodes: Mesh, config: Config) -> MeshShape:
        """Compares the meshes as `advise` does, and returns the best."""
        module, world = trainer.lightning_module, nodes.world.size
        with isolate_rng(include_cuda=False):
            batch = _sample_batch(trainer, self.global_batch is not None)
        dry_runs = DryRuns(module, batch, config, trainer.precision)
        machine = partial(measure, nodes.world, nodes.model, trainer.strategy.root_device)
        try:
            advice = compare(dry_runs, meshes_for(config, world), machine, self.global_batch is not None)
        except ValueError as error:
            raise ValueError(f"model_parallel_size='auto': {error} Or give model_parallel_size as a number.") from error
        if advice.best.options and advice.best.fits:
            asked = _listed(advice.arguments)
            rank_zero_warn(f"No mesh is predicted to fit as the strategy is set. One does with {asked}.")
        advice = replace(advice, grids=[mesh for mesh in advice.grids if not mesh.options])
        best = advice.best
        changed = (
            f" The checkpoint had {self._replicas} replicas, which these devices cannot form." if self._replicas else ""
        )
        rank_zero_info(
            f"lightning_mp: chose {_listed(best.layout.arguments)}. {advice.why} "
            f"The global batch is {best.global_batch_size} samples.{changed}"
        )
        return best.layout


def _listed(arguments: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in arguments.items())


def _sample_batch(trainer: Trainer, may_iterate: bool) -> Any:
    """Returns a batch like the first, without consuming it. Only the command's own loaders may be iterated."""
    loader = training_loader(trainer)
    if may_iterate:
        return next(iter(loader))
    if isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset):
        if loader.batch_sampler is None:
            return loader.collate_fn(loader.dataset[0])
        size = loader.batch_size or len(next(iter(loader.batch_sampler)))
        return loader.collate_fn([loader.dataset[i] for i in islice(range(len(loader.dataset)), size)])  # type: ignore[arg-type]
    if isinstance(loader, (list, tuple)) and loader and not isinstance(loader[0], DataLoader):
        return loader[0]
    if trainer.lightning_module.example_input_array is None:
        raise ValueError(
            "model_parallel_size='auto' cannot look at a batch of this loader without using it up. Set the module's "
            "`example_input_array` to a batch of the real size, or give model_parallel_size as a number."
        )
    return trainer.lightning_module.example_input_array
