"""The interface through which higher packages change how calls on sharded tensors run.

Without any mode, all ranks of a group make the same calls in lockstep, which is plain tensor parallelism. A mode
changes one assumption of that, and its `Level` says which. A mesh's `Context` holds at most one mode for each level.

The tensor package asks the active modes in the order of their levels. Every method has a default that changes nothing,
so a mode overrides only what it needs.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from enum import IntEnum
from typing import TYPE_CHECKING, Any

from torch import Tensor, fx
from torch.optim import Optimizer

from lightning_mp._compat.dynamo import Backend
from lightning_mp.comm.group import Group
from lightning_mp.tensor.placement import Shard

if TYPE_CHECKING:
    from lightning_mp.tensor.sharded import ReplicatedView, ShardedTensor

Order = tuple[int, ...] | None  # a tensor's axes from the outermost in memory to the innermost; None if contiguous


class Level(IntEnum):
    RANKS = 0  # which ranks make a call
    WEIGHTS = 1  # how the weights are stored between calls
    SAMPLES = 2  # which samples an ordinary tensor holds


class Turn(IntEnum):
    """What a rank is about to do. If ranks differ, the lowest goes first, so that reads come before edits."""

    REQUEST = 0
    READ = 1
    GRADIENT = 2  # changes gradients
    EDIT = 3  # edits a tensor that training does not use
    EDIT_OF_WEIGHTS = 4  # raises unless all ranks make it
    WAIT = 5  # a collective or a barrier


class Mode:
    splits_samples = False  # whether each rank of a tensor-parallel group has its own samples, and so its own loss

    def intercepts(self, func: Callable, args: tuple, tensors: list[Tensor]) -> bool:
        """Returns whether a torch function is to go through `run_call`. `tensors` are those among its arguments."""
        return False

    def run_call(
        self, func: Callable, args: tuple, kwargs: dict, tensors: list[Tensor], proceed: Callable[[], Any]
    ) -> Any:
        """Runs an intercepted call. `proceed()` passes it to the later modes, and then to its rule."""
        return proceed()

    def before_collective(self, group: Group, tag: str) -> None:
        """Runs before each collective of the mesh, so that this rank can first serve ranks that are elsewhere."""

    def compile(self, graph: fx.GraphModule, inputs: list[Any], backend: Backend) -> Callable | None:
        """Compiles a graph that has sharded inputs, or returns None to have it compiled on the local shards."""
        return None

    def owns(self, tensor: Tensor) -> bool:
        """Returns whether the tensor is stored in a layout of this mode, which the rules do not know."""
        return False

    def all_gather(self, tensor: ShardedTensor, tag: str, order: Order) -> Tensor | None:
        """Returns the full tensor, differentiably, or None to leave that to an all-gather over the tensor's group."""
        return None

    def memory_order(self, tensor: ShardedTensor, local_order: Order) -> Order:
        """Returns the full tensor's memory order, or NotImplemented if the ranks can agree on it by a collective."""
        return NotImplemented

    def deepcopy(self, tensor: ShardedTensor) -> Tensor | None:
        """Returns a deep copy, or None to have the local shard copied."""
        return None

    def gradient(self, tensor: ShardedTensor) -> Tensor | None:
        """Returns the `.grad` of a tensor whose shard has one, or None to have that wrapped as usual."""
        return None

    def memory(self, tensor: ShardedTensor | ReplicatedView, wants_address: bool) -> Tensor | None:
        """Returns an ordinary tensor whose raw memory the caller may use, or None to have all ranks open a mirror."""
        return None

    def make_edit_check(self, tensor: ShardedTensor, full: Tensor, compares_values: bool) -> Callable[[], None] | None:
        """Returns a function that raises if `full` has been edited, or None if edits are to reach the shards.

        `full` is the gathered tensor. `compares_values` says that an edit may leave its version counter unchanged.
        """
        return None

    def try_assign(self, tensor: Tensor, field: str, value: Tensor | None) -> bool:
        """Sets the tensor's "data" or "grad" and returns True, or returns False to have it set as usual."""
        return False

    def before_assigning(self, tensor: ShardedTensor, field: str, value: Tensor | None) -> None:
        """Runs before the local shard's "data" or "grad" is set."""

    def autograd_leaf(self, tensor: ShardedTensor, exposed: bool) -> tuple[Tensor, Shard | None] | None:
        """Returns the leaf that collects the gradient of a tensor or of its base, and how that leaf is sharded.

        None means the local shard. `exposed` says that the user may put hooks on the leaf's AccumulateGrad node.
        """
        return None


class Undecided(Mode):
    """A mode for code that some ranks may run and others not. Each use of a sharded tensor first calls `decide`."""

    in_module_call = False  # whether the next decision will cover the rest of a module's call

    @abstractmethod
    def decide(self, function: Callable[[], Any], name: str, operands: Any, turn: Turn = Turn.READ) -> Any:
        """Returns `function()`. It runs in lockstep if the other ranks make the same call, and else on this rank alone.

        Inside it, `Context.in_lockstep` says which.
        """

    @abstractmethod
    def in_replica(self, tag: str) -> AbstractContextManager:
        """Collective within the replica. Its ranks run the body in lockstep."""

    @abstractmethod
    def list_state(self, optimizer: Optimizer) -> bool:
        """Has all ranks list the state of a ZeRO-1 optimizer. Returns False if the run does not know the optimizer."""
