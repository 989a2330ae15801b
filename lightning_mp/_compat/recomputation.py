"""The private parts of activation checkpointing."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.comptime import comptime
from torch._functorch import config as functorch_config
from torch.utils import checkpoint
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode_temporarily

from lightning_mp._compat.dispatch import in_fake_mode
from lightning_mp._compat.dynamo import refuse_to_record
from lightning_mp._compat.patches import Patches

# In torch 2.11 a custom Function, which computes nothing, holds the inputs for the recomputation. Later there is none.
INPUT_SAVER: type | None = getattr(checkpoint, "_NoopSaveInputs", None)
StopRecomputation = checkpoint._StopRecomputationError  # raised in the second run, by saving the last tensor
_COPYING_NODES = ("TBackward0", "ToCopyBackward0", "_GatheredBackward")  # the last is FSDP's all-gather


def is_recorded() -> bool:
    """Selective checkpointing records each operation of the forward pass, and later hands some results out again."""
    if not torch._C._len_torch_dispatch_stack() or in_fake_mode():  # a compiler decides by itself what to recompute
        return False
    return type(_get_current_dispatch_mode()).__module__ == "torch.utils.checkpoint"


def is_recomputed() -> bool:
    """Whether a checkpoint runs the current code twice, and so expects it to save the same tensors each time."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and getattr(hooks[0], "__module__", None) == checkpoint.__name__


def watching_saved_tensors(see: Callable[[Tensor], None]) -> AbstractContextManager:
    """Inside either run of a checkpoint: `see` gets each tensor that autograd saves, before the checkpoint does."""
    pack, unpack = torch._C._autograd._top_saved_tensors_default_hooks(True)

    def watch(tensor: Tensor) -> object:
        see(tensor)
        return pack(tensor)

    watch.__module__ = pack.__module__  # for `is_recomputed`
    return torch.autograd.graph.saved_tensors_hooks(watch, unpack)


def before_checkpoints(patches: Patches, change: Callable[[Callable, tuple], tuple[Callable, tuple]]) -> None:
    """`change` gives the function for a non-reentrant checkpoint's second run, and the arguments to save for that."""

    def wrap(start: Callable) -> Callable:
        def changed(function: Callable, /, *args: Any, **kwargs: Any) -> Any:
            function, args = change(function, args)
            return start(function, *args, **kwargs)

        return changed

    patches.wrap(checkpoint, "_checkpoint_without_reentrant_generator", wrap)


def is_result_of_running_kernel(tensor: Tensor) -> bool:
    """For a tensor that is being saved: whether the operator of torch's that saves it has just computed it."""
    node: Any = tensor.grad_fn
    is_builtin = node is not None and not isinstance(node, torch.autograd.function.BackwardCFunction)
    return is_builtin and node._sequence_nr() == torch._C._autograd._get_sequence_nr() - 1


def has_own_values(tensor: Tensor) -> bool:
    """Whether it is a dense array in memory, unlike a meta tensor or a subclass that wraps others."""
    is_wrapper = torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python) or not torch._C._has_storage(tensor)
    is_special = tensor.is_meta or tensor.is_nested or tensor.is_quantized or tensor._is_zerotensor()
    return tensor.layout == torch.strided and not is_wrapper and not is_special


def source_of(tensor: Tensor, weights: Collection[int]) -> tuple[Tensor, tuple] | None:
    """The weight that it is a view, a cast or an all-gather of, if any, and which view. `weights` are their ids."""
    base = tensor if tensor._base is None else tensor._base
    view = tensor.storage_offset() - base.storage_offset(), tensor.stride()
    node, is_gathered = base.grad_fn, False
    while node is not None and node.name() in _COPYING_NODES:
        is_gathered |= node.name() == _COPYING_NODES[-1]
        node = node.next_functions[0][0]
    leaf = getattr(node, "variable", base)
    return (leaf, view) if is_gathered or id(leaf) in weights else None


def multiplies_coarsely(device: torch.device) -> bool:
    """Whether float32 products are rounded to fewer digits there, as with TF32."""
    backend: Any = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return backend.matmul.fp32_precision in ("tf32", "bf16")


def recompute_nothing_from_edited_inputs(patches: Patches) -> None:
    """A graph edits its inputs when its forward pass ends. What a checkpoint has computed from them is saved."""
    users_pass = functorch_config.joint_custom_pass

    def save_readers(joint: fx.GraphModule, inputs: Any) -> fx.GraphModule:
        edits = joint.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
        readers = [reader for edit in edits for reader in edit.args[0].users if reader is not edit]
        for node in readers:
            if getattr(node.target, "is_view", False) or isinstance(node.meta.get("val"), (tuple, list)):
                readers += node.users
            elif "recompute" in node.meta:
                node.meta["recompute"] = checkpoint.CheckpointPolicy.MUST_SAVE
        return joint if users_pass is None else users_pass(joint, inputs)

    patches.enter(functorch_config.patch(joint_custom_pass=save_readers))


def break_graph_after_edits() -> None:
    """At the end of a checkpoint that Dynamo records. A backend would recompute it from the edited tensors."""
    comptime(_break_graph_after_edits)


def _break_graph_after_edits(context: Any) -> None:
    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output.current_tracer
    if tracer.has_input_mutation().has_mutation:
        refuse_to_record("A recomputed block that edits a tensor from outside it")


def unrecorded() -> AbstractContextManager:
    """For work that the recomputation would not repeat call by call, or that overwrites its own results."""
    return _pop_mode_temporarily() if is_recorded() else nullcontext()
