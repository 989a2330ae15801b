"""The strategy: Lightning's hooks, each handing on to the part that does the work."""

import inspect
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.utilities.distributed import _init_dist_connection
from lightning.fabric.utilities.optimizer import _optimizers_to_device
from lightning.fabric.utilities.seed import reset_seed
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.optim import Optimizer

from lightning_mp.comm.mesh import Mesh
from lightning_mp.engine import probes
from lightning_mp.engine.batch import BatchBroadcast
from lightning_mp.engine.config import Config, duration, for_ddp_strategy, one_of
from lightning_mp.engine.engine import Run
from lightning_mp.integrations.trainer import launch, requeue, resuming
from lightning_mp.integrations.trainer.auto import AutoMesh
from lightning_mp.integrations.trainer.checkpoints import CheckpointHooks
from lightning_mp.integrations.trainer.namespace import explain_other_namespace
from lightning_mp.integrations.trainer.signals import EarlyRequeue
from lightning_mp.parallel import batch_norm
from lightning_mp.parallel.deferred import materialise
from lightning_mp.parallel.optimizer.sharded import ShardedOptimizer
from lightning_mp.planning.plan import Plan


class HybridParallelStrategy(CheckpointHooks):
    """Trains an unmodified module on a mesh of replicas × model-parallel ranks, with one device's results.

    Args:
        model_parallel_size: Adjacent ranks that share one replica. 1 is plain data parallelism. By default what
            `data_parallel_size` leaves, or else the devices of one node. "auto" picks the fastest mesh that fits.
        data_parallel_size: Replicas. By default what is left.
        plan: Overrides of the automatic plan: a glob of layer names -> "column", "row" or "replicate".
        min_shard_size: A layer with fewer weights stays whole, unless its partner is sharded.
        layerwise: Every rank gets its own samples, and only the sharded layers work on the whole group's.
        shared_memory: CPU ranks of one host exchange through shared memory.
        shard_optimizer: Replicas divide the optimizer's state among them.
        sharded_checkpoint: Each rank writes its own part of a checkpoint, into a folder.
        keep_sharded: Whether the module stays sharded after a Trainer call. By default only one built on the meta
            device does.
        timeout: How long a rank waits for the others, in seconds or as a timedelta. By default 30 minutes.
        start_method: "popen", "spawn", "fork" or "forkserver". By default "popen", but "fork" in a notebook and
            "spawn" in a Hydra sweep.
        kwargs: The other arguments of `DDPStrategy`.
    """

    strategy_name = "lightning_mp"

    def __init__(
        self,
        *,
        model_parallel_size: int | str | None = None,
        data_parallel_size: int | None = None,
        plan: Mapping[str, Any] | None = None,
        min_shard_size: int | None = None,
        layerwise: bool = False,
        shared_memory: bool = True,
        shard_optimizer: bool = False,
        sharded_checkpoint: bool = False,
        keep_sharded: bool | None = None,
        timeout: float | timedelta | None = None,
        start_method: str | None = None,
        **kwargs: Any,
    ) -> None:
        ours = {name: value for name, value in locals().items() if name in _ARGUMENTS}
        super().__init__(timeout=duration(timeout), **for_ddp_strategy(kwargs, list(ours)))
        self._config = Config.read(ours | kwargs)
        self._choice = AutoMesh()
        self._asked_start_method = one_of("start_method", start_method, ("popen", "spawn", "fork", "forkserver"))
        self._mesh: Mesh | None = None
        self._run: Run | None = None
        self._plan: Plan | None = None
        self._early_requeue = EarlyRequeue()
        self._first_pid: int | None = None  # of rank 0, on its own node
        self._sharded_optimizers: list[ShardedOptimizer] = []
        explain_other_namespace()

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        strategy_registry.register(cls.strategy_name, cls, description="Model and data parallelism", override=True)

    def __getstate__(self) -> dict:
        return {**super().__getstate__(), "_mesh": None, "_run": None, "_sharded_optimizers": []}

    # The mesh

    @property
    def plan(self) -> Plan | None:
        """The style of each layer, by name, once a run has begun. Print it for the reasons."""
        return self._plan if self._run is None else self._run.sharder.plan

    @property
    def model_parallel_size(self) -> int:
        if not self._config.automatic_mesh:
            return self._config.model_size(self.num_processes, self.num_nodes)
        if self._choice.size is None:
            raise RuntimeError(
                "With model_parallel_size='auto' the mesh is chosen after the `setup` hooks. Read its sizes and ranks "
                "later, as in `train_dataloader`, or give model_parallel_size as a number."
            )
        return self._choice.size

    @property
    def model_parallel_rank(self) -> int:
        return self.global_rank % self.model_parallel_size

    @property
    def data_parallel_size(self) -> int:
        """Into how many parts the data is split. Under `layerwise` every rank has its own."""
        return self.num_processes * self.num_nodes // (1 if self._config.layerwise else self.model_parallel_size)

    @property
    def data_parallel_rank(self) -> int:
        return self.global_rank // (1 if self._config.layerwise else self.model_parallel_size)

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.data_parallel_size, "rank": self.data_parallel_rank}

    @property
    def keeps_sharded(self) -> bool:
        on_meta, asked = self.lightning_module in materialise.built_on_meta, self._config.keep_sharded
        return on_meta if asked is None else asked and (on_meta or self._start_method == "popen")

    # The life of a run

    def _configure_launcher(self) -> None:
        assert self.cluster_environment is not None
        self._config.model_size(self.num_processes, self.num_nodes)  # a mesh that does not fit starts no process
        external = self.cluster_environment.creates_processes_externally
        method: Any = self._asked_start_method or launch.default_start_method(external)
        self._start_method = method
        if method == "popen":
            super()._configure_launcher()
        else:
            self._launcher = launch.Spawner(self, start_method=method)

    def setup_distributed(self) -> None:
        assert self.cluster_environment is not None and self._timeout is not None
        self.set_world_ranks()
        if self.world_size > 1:
            self._early_requeue.hold(self.cluster_environment)
        probes.check_torch()  # not before the launch: a process that has run a backward pass may be unable to fork
        if self.lightning_module is not None:
            self._choice.begin_call(self.lightning_module.trainer)
        size = self._config.model_size(self.num_processes, self.num_nodes)  # for "auto", a first mesh to meet in
        if size < self.world_size or self._config.layerwise:  # as DDP does, and one device does not
            reset_seed()
        backend = self._process_group_backend = self._get_process_group_backend()
        device = self.root_device if "nccl" in backend else None  # with one, gloo fails to make subgroups
        # Ranks take their time to start, however short a timeout the steps have.
        patience = max(self._timeout, timedelta(minutes=5))
        store = launch.store_of_this_attempt(self.cluster_environment, patience)
        _init_dist_connection(self.cluster_environment, backend, timeout=patience, device_id=device, store=store)
        if dist.get_world_size() != self.num_processes * self.num_nodes:
            raise ValueError(
                f"This program runs as {dist.get_world_size()} processes, but the Trainer asks for "
                f"{self.num_processes * self.num_nodes}. Set `devices` and `num_nodes` to match."
            )
        mesh = self._join_mesh(size, final=not self._config.automatic_mesh)
        pid = mesh.world.broadcast_object(os.getpid(), 0, "the start of a Trainer call")
        self._first_pid = pid if self.node_rank == 0 else None

    def _join_mesh(self, size: int, final: bool = True) -> Mesh:
        assert self._timeout is not None
        self._mesh = Mesh.shared(size, self.node_rank, self._timeout, self._config.shared_memory, self.root_device)
        self._mesh.watch()
        if self._mesh.notice and self.root_device.type == "cpu":
            rank_zero_warn(f"Shared memory cannot be used ({self._mesh.notice}). Falling back on torch.distributed.")
        if final and not self._config.layerwise:
            BatchBroadcast(self._mesh.model, self.root_device).randomness()
        return self._mesh

    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """Modules are built on the host or without memory, and reach their devices as slices."""
        with torch.device("meta") if empty_init else nullcontext(), self.precision_plugin.tensor_init_context():
            yield

    def _begin(self, loaded_later: Collection[str] = ()) -> Run:
        module = self.lightning_module
        assert module is not None and self._mesh is not None
        if self._run is None:
            if self._config.automatic_mesh:
                self._choice.make(module.trainer, self._mesh, self._config)
                self._join_mesh(self.model_parallel_size)
            if module.trainer.state.fn == TrainerFn.FITTING and self._layer_sync and self.data_parallel_size > 1:
                self.model = self._layer_sync.apply(module)
                batch_norm.synchronise_over(self._replicas(), module)
            self.precision_plugin.convert_module(module)
            self._run = Run(module.trainer, self._mesh, self._config, loaded_later)
        return self._run

    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None and self._mesh is not None and self._timeout is not None
        self.accelerator.setup(trainer)
        run = self._begin()
        if self.world_size > 1:
            replica = None if self._config.layerwise else self._mesh.model
            run.signals.install(self._early_requeue, replica, self._timeout.total_seconds())
        self.model_to_device()
        if trainer.state.fn == TrainerFn.FITTING:
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()
        if trainer.state.fn == TrainerFn.FITTING:
            _optimizers_to_device(self.optimizers, self.root_device)
            self._sharded_optimizers = []
            for optimizer in self.optimizers:
                self._beside(optimizer)

    def setup_optimizers(self, trainer: Trainer) -> None:
        with nullcontext() if self._run is None else self._run.configuring_optimizers():
            super().setup_optimizers(trainer)

    def on_exception(self, exception: BaseException) -> None:
        super().on_exception(exception)
        if self._mesh is not None and self._mesh.health.store_frozen and self._first_pid is not None:
            launch.end_with_this_process(self._first_pid)

    def teardown(self) -> None:
        if self._run is not None:
            self._run.signals.act_at_the_end()  # if it raises, Lightning handles that and tears down again
        self._end_run()
        if self._mesh is not None:
            self._mesh.stop_watching()

    def _end_run(self) -> None:
        self._early_requeue.release()
        run, self._run = self._run, None
        if run is not None and self._mesh is not None:
            self._plan = run.sharder.plan
            run.close()
            if self.keeps_sharded:
                run.sharder.keep()
                for each in () if self._mesh.health.broken else self._sharded_optimizers:
                    each.leave_device()
            elif not self._mesh.health.broken:
                for each in self._sharded_optimizers:
                    each.release()
                self._sharded_optimizers = []
                run.sharder.unshard(self.optimizers)
            if not self._mesh.health.broken:  # rank 0 holds the store, so it must not end before the others are done
                self._mesh.drain("the end of a Trainer call")
        if self.lightning_module is not None and materialise.has_meta(self.lightning_module):
            return  # the run failed before the module had values, and moving it would hide the cause
        sync = self._layer_sync
        if run is None or run.replicas.size == 1:
            self._layer_sync = None  # it was not applied, so the user's own synchronised layers must stay
        super().teardown()
        self._layer_sync = sync

    # A step

    def process_dataloader(self, dataloader: object) -> object:
        if self._run is not None and self._run.loaders is not None:
            self._run.loaders.inspect(dataloader)
        return dataloader

    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        module, loaders = self.lightning_module, self._run and self._run.loaders
        if loaders and module is not None and module._current_fx_name == "batch_to_device":  # a loop asks, not a user
            holders = (module, getattr(module.trainer, "datamodule", None))
            is_moved = not any(is_overridden("transfer_batch_to_device", holder) for holder in holders)
            batch = loaders.share(batch, (module.trainer.state.stage, dataloader_idx), is_moved)
        return super().batch_to_device(batch, device, dataloader_idx)

    def _step(self, step: Callable, args: tuple, kwargs: dict, training: bool = False) -> Any:
        return step(*args, **kwargs) if self._run is None else self._run.step(step, training, args, kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step(super().training_step, args, kwargs, training=True)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step(super().validation_step, args, kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step(super().test_step, args, kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step(super().predict_step, args, kwargs)

    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        module, run, precision = self.lightning_module, self._run, self.precision_plugin
        assert module is not None and run is not None
        closure_loss = precision.pre_backward(closure_loss, module)
        with run.backward_pass():
            precision.backward(closure_loss, module, optimizer, *args, **kwargs)
        return precision.post_backward(closure_loss, module)

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with self._run.accumulating() if self._run is not None else nullcontext():
            yield


_ARGUMENTS = [name for name in inspect.signature(HybridParallelStrategy).parameters if name != "kwargs"]

requeue.install()
resuming.install()
