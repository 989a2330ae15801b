"""The strategy. Each of Lightning's hooks passes its work on to the engine, or to a module beside this one."""

import inspect
import os
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.utilities.seed import reset_seed
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor
from torch.optim import Optimizer

from lightning_mp._compat.notices import rank_zero_warn
from lightning_mp._compat.patches import Patches
from lightning_mp._compat.trainer import internals, launchers, run_patches
from lightning_mp._compat.trainer.namespaces import namespace_of
from lightning_mp.checkpoint.walk import replaced
from lightning_mp.comm import call_sites
from lightning_mp.comm.group import Group
from lightning_mp.comm.health import RankError
from lightning_mp.comm.process_mesh import ProcessMesh
from lightning_mp.init import materialise
from lightning_mp.integrations.trainer import around_call, averaging, collectives, launch, namespaces, users_hooks
from lightning_mp.integrations.trainer.arguments import OF_THE_REDUCER, for_ddp_strategy
from lightning_mp.integrations.trainer.auto import AutoMesh
from lightning_mp.integrations.trainer.call import TrainerCall, TrainerLoop, goal_of
from lightning_mp.integrations.trainer.checkpoints import Checkpoints
from lightning_mp.integrations.trainer.counting import Counting
from lightning_mp.integrations.trainer.habits import Habits
from lightning_mp.integrations.trainer.old_files import suggesting_migration
from lightning_mp.integrations.trainer.signals import EarlyRequeue
from lightning_mp.integrations.trainer.world_size import TrackedInt
from lightning_mp.params import batch_norm
from lightning_mp.plan.plan import Plan
from lightning_mp.run import probes
from lightning_mp.run.config import Config, duration, one_of
from lightning_mp.run.engine import Engine
from lightning_mp.run.loaders import share_random_state
from lightning_mp.run.outputs import with_full_tensors
from lightning_mp.run.random_state import RandomState

_HANDLED = "_lightning_mp_handled"  # This attribute marks an exception that the other ranks have been told of.
_START_METHODS = ("popen", "spawn", "fork", "forkserver")
_OWN_ATTRIBUTES = {"_config", "_arguments", "_auto", "_habits", "_checkpoints", "_early_requeue"}
_OWN_ATTRIBUTES |= {"_mesh", "_engine", "_call", "_cleanup", "_plan", "_first_pid"}


class HybridParallelStrategy(DDPStrategy):
    """Trains an unmodified module on a mesh of replicas × model-parallel ranks, with one device's results.

    Args:
        model_parallel_size: The size of the tensor-parallel group of adjacent ranks that holds one replica. 1 is plain
            data parallelism, and "auto" picks the fastest mesh that fits. By default it follows from
            `data_parallel_size`, or else is the number of devices on one node.
        data_parallel_size: The number of replicas. By default it follows from `model_parallel_size`.
        plan: Overrides of the automatic plan: a glob of layer names -> "column", "row" or "replicate". Or an
            earlier run's `strategy.plan`, or the file that its `save` wrote.
        dry_run: Whether the plan comes from a dry run in a fork. False plans from the first real step.
        min_shard_size: A layer with fewer weights stays replicated, unless its partner is sharded.
        layerwise: Every rank gets its own samples, and only the sharded layers work on those of all ranks.
        context_parallel: The ranks of a replica split each sample along its long axis, in place of the layers.
        shared_memory: CPU ranks of one host communicate through shared memory.
        shard_optimizer: Shards the optimizer's state across the replicas (ZeRO-1).
        shard_weights: Shards the weights, their gradients and the optimizer's state across the replicas (FSDP).
        sequence_parallel: Shards the activations between a row layer and the next column layer by tokens.
        activation_checkpointing: True recomputes the repeated blocks in the backward pass. Or globs of module names.
        sharded_checkpoint: Each rank writes its own shards of a checkpoint, into a folder.
        keep_sharded: Whether the module stays sharded after a Trainer call. By default only one built on the meta
            device does, or one that is too large for its host.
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
        plan: Mapping[str, Any] | str | os.PathLike | None = None,
        dry_run: bool = True,
        min_shard_size: int | None = None,
        layerwise: bool = False,
        context_parallel: bool = False,
        shared_memory: bool = True,
        shard_optimizer: bool = False,
        shard_weights: bool = False,
        sequence_parallel: bool = False,
        activation_checkpointing: bool | str | Sequence[str] = False,
        sharded_checkpoint: bool = False,
        keep_sharded: bool | None = None,
        timeout: float | timedelta | None = None,
        start_method: str | None = None,
        **kwargs: Any,
    ) -> None:
        ours = {name: value for name, value in locals().items() if name in _ARGUMENTS}
        super().__init__(timeout=duration(timeout), **for_ddp_strategy(kwargs, list(ours)))
        self._initialize(ours | {name: kwargs[name] for name in OF_THE_REDUCER if name in kwargs})

    def _initialize(self, arguments: dict[str, Any]) -> None:
        """Sets all attributes that this class adds to Lightning's. `__getstate__` leaves exactly these out."""
        self._config = config = Config.read(arguments)
        one_of("start_method", arguments["start_method"], _START_METHODS)
        # A copy must not depend on the plan's file, or on an iterator that has been used up.
        read = {"plan": config.given_plan or config.plan, "activation_checkpointing": config.activation_checkpointing}
        self._arguments = arguments | read
        self._auto = AutoMesh()
        self._habits = Habits(self)
        self._checkpoints = Checkpoints(self, config.sharded_checkpoint)
        self._early_requeue = EarlyRequeue()
        self._mesh: ProcessMesh | None = None  # It is None before the launch, and in the parent of spawned ranks.
        self._engine: Engine | None = None  # The engine of the current Trainer call, or else of the last one.
        self._call: TrainerCall | None = None
        self._cleanup: Patches | None = None  # It undoes what the current Trainer call has begun, however far it got.
        self._plan: Plan | None = None  # A copy of the strategy has no engine, and keeps the plan here.
        self._first_pid: int | None = None  # The process id of rank 0, known on its own node.

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        strategy_registry.register(cls.strategy_name, cls, description="Model and data parallelism", override=True)

    def __getstate__(self) -> dict:
        """Returns Lightning's state, with the arguments and other plain data in place of this package's objects."""
        state = {name: value for name, value in super().__getstate__().items() if name not in _OWN_ATTRIBUTES}
        state["_launcher"] = self._launcher and launchers.plain_copy(self._launcher)
        ours = {"arguments": self._arguments, "plan": self.plan, "auto": vars(self._auto)}
        return state | {"lightning_mp": ours | {"habits": self._habits.summary()}}

    def __setstate__(self, state: dict) -> None:
        vars(self).update(state)
        ours = vars(self).pop("lightning_mp")
        self._initialize(ours["arguments"])
        self._plan, self._habits = ours["plan"], Habits(self, **ours.get("habits", {}))
        vars(self._auto).update(ours["auto"])
        self.accelerator = self._accelerator
        if self._launcher is not None:
            self._customize_launcher()

    @DDPStrategy.accelerator.setter  # type: ignore[attr-defined, misc]
    def accelerator(self, accelerator: Any) -> None:
        """Also adapts the class to the Trainer's namespace, since the accelerator is the first thing that it sets."""
        if accelerator is not None:
            self.__class__ = namespaces.class_for(type(self), namespace_of(accelerator).name)
        self._accelerator = accelerator

    # The mesh

    @property
    def plan(self) -> Plan | None:
        """The style of each layer, by name, once a run has begun. Print it for the reasons, or `save` it."""
        return self._plan if self._engine is None else self._engine.plan

    @property
    def model_parallel_size(self) -> int:
        if not self._config.is_auto:
            return self._config.model_size(self.num_processes, self.num_nodes)
        if self._auto.size is None:
            raise RuntimeError(
                "With model_parallel_size='auto' the mesh is chosen after the `setup` hooks. Read its sizes and ranks "
                "later, as in `train_dataloader`, or give model_parallel_size as a number."
            )
        return self._auto.size

    @property
    def model_parallel_rank(self) -> int:
        return self.global_rank % self.model_parallel_size

    @property
    def data_parallel_size(self) -> int:
        """The number of ranks with different samples. Under `layerwise` every rank has its own."""
        return self._process_count // self._ranks_per_batch

    @property
    def data_parallel_rank(self) -> int:
        return self.global_rank // self._ranks_per_batch

    @property
    def model_parallel_group(self) -> dist.ProcessGroup:
        """The tensor-parallel group, whose ranks hold the shards of this replica, for collectives of your own."""
        return self._process_group("model")

    @property
    def data_parallel_group(self) -> dist.ProcessGroup:
        """This rank and one of each other replica, so that each sample counts once. Under `layerwise`, all ranks."""
        return self._process_group("world" if self._config.layerwise else "data")

    @property
    def _process_count(self) -> int:
        return self.num_processes * self.num_nodes

    @property
    def _ranks_per_batch(self) -> int:
        return 1 if self._config.layerwise else self.model_parallel_size

    @property
    def _replica_count(self) -> int | None:
        """It is `data_parallel_size`, but None while "auto" has not chosen the mesh."""
        if self._config.is_auto and not self._config.layerwise and self._auto.size is None:
            return self._config.data_parallel_size
        return self.data_parallel_size

    def _process_group(self, name: str) -> dist.ProcessGroup:
        if self._mesh is None or self._mesh.model.size != self.model_parallel_size:
            raise RuntimeError("The process groups are made when a Trainer call begins. Read them in a hook or a step.")
        return self._mesh.users_groups[name]

    @property
    def world_size(self) -> int:
        processes = 1 if self.cluster_environment is None else self.cluster_environment.world_size()
        return self._habits.world_size(processes, sys._getframe(1))

    @property
    def global_rank(self) -> int:
        rank = 0 if self.cluster_environment is None else self.cluster_environment.global_rank()
        return self._habits.rank(rank, sys._getframe(1))

    @property
    def local_rank(self) -> int:
        return self._habits.rank(super().local_rank, sys._getframe(1))

    @property
    def _counting(self) -> Counting:
        assert self._mesh is not None
        return Counting(self._habits, self._mesh, self._replicas())

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.data_parallel_size, "rank": self.data_parallel_rank}

    @property
    def keeps_sharded(self) -> bool:
        """Whether the module stays sharded after a Trainer call, however much memory the host has."""
        on_meta, asked = self.lightning_module in materialise.built_on_meta, self._config.keep_sharded
        return on_meta if asked is None else asked and (on_meta or self._start_method == "popen")

    # The start and the end of a Trainer call

    def _configure_launcher(self) -> None:
        assert self.cluster_environment is not None
        self._config.model_size(self.num_processes, self.num_nodes)  # It raises early if the mesh does not fit.
        external = self.cluster_environment.creates_processes_externally
        asked = one_of("start_method", self._arguments["start_method"], _START_METHODS)
        method: Any = asked or launch.default_start_method(external)
        self._start_method = method
        super()._configure_launcher()
        self._customize_launcher()

    def _customize_launcher(self) -> None:
        launchers.customize(self._launcher, around_call.run, launch.leave_large_module_behind)

    def setup_distributed(self) -> None:
        assert self.cluster_environment is not None
        self.set_world_ranks()
        self._cleanup = cleanup = self._cleanup or Patches()
        cleanup.on_undo(self._early_requeue.release)
        if self.world_size > 1:
            self._early_requeue.hold(self)
        probes.check_torch()  # It must follow the launch, since a process may not fork after a backward pass.
        if self.lightning_module is not None:
            run_patches.always_tear_down(cleanup, self.lightning_module.trainer)
            self._auto.begin_call(self.lightning_module.trainer)
        # Under "auto" this is the size of a temporary mesh, in which the ranks choose the final one.
        size = self._config.model_size(self.num_processes, self.num_nodes)
        if size < self.world_size or self._config.layerwise:  # DDP resets the seed, and one device does not.
            reset_seed()
        backend = self._process_group_backend = self._get_process_group_backend()
        ranks = self._process_count
        launch.start_process_group(self.cluster_environment, backend, self.root_device, ranks, self._config.timeout)
        mesh = self._join_mesh(size, final=not self._config.is_auto)
        pid = mesh.world.broadcast_object(os.getpid(), 0, "the start of a Trainer call")
        self._first_pid = pid if self.node_rank == 0 else None

    def _join_mesh(self, size: int, final: bool = True) -> ProcessMesh:
        self._mesh = ProcessMesh.shared(
            size, self.node_rank, self._config.timeout, self._config.shared_memory, self.root_device
        )
        assert self._cleanup is not None
        self._cleanup.on_undo(self._mesh.stop_watching)
        self._mesh.watch()
        if self._mesh.notice and self.root_device.type == "cpu":
            rank_zero_warn(f"Shared memory cannot be used ({self._mesh.notice}). Falling back on torch.distributed.")
        if final and not self._config.layerwise:
            self._habits.check_choice()
            share_random_state(self._mesh.model, self.root_device)
        return self._mesh

    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """Builds modules on the host or on the meta device. Only their shards go to the accelerator, later."""
        with torch.device("meta") if empty_init else nullcontext(), self.precision_plugin.tensor_init_context():
            yield

    def _begin(self, loaded_later: Collection[str] = ()) -> TrainerCall:
        """Starts the engine, which shards the module, unless this Trainer call already has."""
        module = self.lightning_module
        assert module is not None and self._mesh is not None and self._cleanup is not None
        if self._call is not None:
            return self._call
        trainer = module.trainer
        if self._config.is_auto:
            self._auto.make(trainer, self._mesh, self._config)
            self._join_mesh(self.model_parallel_size)
        if trainer.state.fn == TrainerFn.FITTING and self._layer_sync and self.data_parallel_size > 1:
            self.model = self._layer_sync.apply(module)
            self._cleanup.on_undo(self._layer_sync.revert, module)
            batch_norm.synchronise_over(self._replicas(), module)
        self.precision_plugin.convert_module(module)
        loop, goal = TrainerLoop(trainer), goal_of(trainer)
        config = self._auto.applied_to(self._config) if self._config.is_auto else self._config
        engine = Engine(module, self._mesh, config, loop, goal, self.root_device, previous=self._engine)
        self._engine = engine
        self._cleanup.on_undo(self._close, engine)
        engine.start(loaded_later)
        self._call = TrainerCall(self._cleanup, trainer, self, engine)
        averaging.shard_copies(trainer, engine)
        users_hooks.watch_in_run(self._cleanup, trainer, engine)
        return self._call

    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None and self._mesh is not None
        self.accelerator.setup(trainer)
        has_begun, call = self._call is not None, self._begin()
        if has_begun:  # The module was sharded before a checkpoint was loaded, which may have added tensors.
            self.model_to_device()
        if self.world_size > 1:
            replica = None if self._config.layerwise else self._mesh.model
            call.signals.install(self._early_requeue, replica, self._config.timeout.total_seconds())
        if trainer.state.fn == TrainerFn.FITTING:
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()
        if trainer.state.fn == TrainerFn.FITTING:
            for optimizer in self.optimizers:
                internals.optimizer_to_device(optimizer, self.root_device)
            call.engine.adopt_optimizers()

    def setup_optimizers(self, trainer: Trainer) -> None:
        with nullcontext() if self._call is None else self._call.engine.making_optimizers():
            super().setup_optimizers(trainer)

    def _close(self, engine: Engine) -> None:
        # By default the hosts' memory decides, except in spawned ranks, which must return the module to their parent.
        memory_decides = self._config.keep_sharded is None and self._start_method == "popen"
        # After a failure, the first exception is the one to show.
        with suppress(RankError) if engine.module.trainer.interrupted else nullcontext():  # type: ignore[union-attr]
            engine.close(self.keeps_sharded or (None if memory_decides else False))

    def teardown(self) -> None:
        if self._call is not None:
            self._call.signals.act_at_the_end()  # If this raises, Lightning handles that and tears down again.
        cleanup, self._cleanup, self._call = self._cleanup, None, None
        if cleanup is not None:
            cleanup.undo()
        # A module that is still on the meta device has failed to start, and moving it would hide the cause.
        if self.lightning_module is None or not materialise.has_meta(self.lightning_module):
            with Patches() as temporary:
                temporary.set(self, "_layer_sync", None)  # It would revert the user's own SyncBatchNorm layers too.
                super().teardown()

    # A step

    def process_dataloader(self, dataloader: object) -> object:
        if self._call is not None:
            self._call.inspect_loader(dataloader)
        return dataloader

    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        if self._call is not None:
            batch = self._call.broadcast_batch(batch, dataloader_idx)
        return super().batch_to_device(batch, device, dataloader_idx)

    def _step(self, step: Callable, args: tuple, kwargs: dict, training: bool = False) -> Any:
        return step(*args, **kwargs) if self._call is None else self._call.step(step, args, kwargs, training)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step(super().training_step, args, kwargs, training=True)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step(super().validation_step, args, kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step(super().test_step, args, kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step(super().predict_step, args, kwargs)

    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        module, precision = self.lightning_module, self.precision_plugin
        assert module is not None and self._call is not None
        closure_loss = precision.pre_backward(closure_loss, module)
        with self._call.engine.backward():
            precision.backward(closure_loss, module, optimizer, *args, **kwargs)
        return precision.post_backward(closure_loss, module)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        with nullcontext() if self._call is None else self._call.engine.updating():
            return super().optimizer_step(*args, **kwargs)

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with nullcontext() if self._call is None else self._call.engine.no_sync():
            yield

    # Failures

    def on_exception(self, exception: BaseException) -> None:
        if self._mesh is None or hasattr(exception, _HANDLED):
            return
        setattr(exception, _HANDLED, True)
        self._mesh.recover(f"{type(exception).__name__}: {exception}")
        if self._mesh.health.store.is_frozen and self._first_pid is not None:
            launch.end_with_this_process(self._first_pid)

    def _is_failing(self) -> bool:
        """Returns whether an exception has ended the ranks' lockstep, so that no collective may run.

        Callbacks hear of an exception before the strategy does, and may save a checkpoint then.
        """
        exception, trainer = sys.exception(), internals.trainer_of(self.lightning_module)
        if exception is None or self._mesh is None or trainer is None or not trainer.interrupted:
            return False
        self.on_exception(exception)
        return self._mesh.health.broken

    def _usable_mesh(self) -> ProcessMesh | None:
        return None if self._is_failing() else self._mesh

    # Collectives: values are combined over the replicas, and decisions are taken by all ranks

    def _replicas(self) -> Group:
        """Returns the group of ranks that get different batches."""
        assert self._mesh is not None
        return self._config.replicas(self._mesh)

    def barrier(self, name: str | None = None, *args: Any, **kwargs: Any) -> None:
        if self._mesh is None:
            super().barrier()
        elif not self._is_failing():  # The name is not compared, since ranks may come from different call sites.
            self._mesh.world.barrier("a barrier")
            if name == "pre_setup" and not (self._config.layerwise or self._config.is_auto):
                # `prepare_data` has run on one rank, and may have drawn random numbers.
                RandomState(self.root_device).share(self._mesh.model, "sharing the random state")

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        if self._mesh is None:
            return super().broadcast(obj, src)
        if self._is_failing():
            return obj
        return self._mesh.world.broadcast_object(with_full_tensors(obj), src, "strategy.broadcast")

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        if self._mesh is None or self._is_failing():
            return decision
        any_agrees, any_objects = self._mesh.world.any([bool(decision), not decision], "a decision")
        return not any_objects if all else any_agrees

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if not isinstance(tensor, Tensor) or self._mesh is None or group not in (None, dist.group.WORLD):
            return super().reduce(tensor, group, reduce_op)
        return collectives.reduce(
            tensor, self._counting, reduce_op, super().reduce, call_sites.is_users(sys._getframe(1))
        )

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if self._mesh is None or group not in (None, dist.group.WORLD):
            return super().all_gather(tensor, group, sync_grads)
        return collectives.all_gather(tensor, self._counting, sync_grads)

    # Checkpoints

    def _unwrapped(self, optimizer: Any) -> Optimizer:
        return optimizer.optimizer if isinstance(optimizer, namespace_of(self).LightningOptimizer) else optimizer

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        sharded = None if self._engine is None else self._engine.optimizers.find(self._unwrapped(optimizer))
        if sharded is not None and sharded.uses_zero1 and not self._is_failing():
            return sharded.state_dict()
        return super().optimizer_state(optimizer)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        with nullcontext() if self._call is None or self._is_failing() else self._call.engine.lockstep("a checkpoint"):
            if self._call is not None and not self._is_failing():
                self._call.engine.check_before_saving()
            # Loading with `weights_only=True` would reject a subclass of int.
            checkpoint = replaced(checkpoint, lambda size, _: size.real, kind=TrackedInt)
            self._checkpoints.save({**checkpoint, **self._auto.stored(self.world_size)}, filepath, storage_options)

    def remove_checkpoint(self, filepath: Any) -> None:
        self._checkpoints.remove(filepath)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        with suggesting_migration(checkpoint_path):
            return self._checkpoints.load(checkpoint_path, weights_only, super().load_checkpoint)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        module = self.lightning_module
        assert module is not None
        self._auto.resume(checkpoint)
        if materialise.has_meta(module) or self._checkpoints.is_read_in_shards(module):
            # The module is sharded first, so that each rank loads only its own shards.
            self._begin(loaded_later=checkpoint["state_dict"].keys())
        try:
            super().load_model_state_dict(checkpoint, strict)
        except RuntimeError as error:
            if "loading state_dict" not in str(error):
                raise
            raise RuntimeError(self._checkpoints.explain(error)) from None
        if self._call is not None:
            self._call.engine.check_loaded(checkpoint["state_dict"])

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        move_to_device = partial(internals.optimizer_to_device, device=self.root_device)
        for optimizer, saved in zip(self.optimizers, checkpoint["optimizer_states"]):
            assert self._engine is not None
            try:
                with self._engine.lockstep("restoring an optimizer"):
                    self._engine.sharded_optimizer(self._unwrapped(optimizer)).load_state_dict(saved, move_to_device)
            except ValueError as error:
                raise ValueError(f"{self._checkpoints.last_loaded} does not match this optimizer: {error}") from None


_ARGUMENTS = [name for name in inspect.signature(HybridParallelStrategy).parameters if name != "kwargs"]
