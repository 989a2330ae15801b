"""Wraps the private names behind `torch.utils.checkpoint`, in eager and in compiled code."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.comptime import comptime
from torch._functorch import config as functorch_config
from torch._higher_order_ops import wrap as recorded
from torch.utils import checkpoint
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode_temporarily

from lightning_mp._compat.dispatch import in_fake_mode
from lightning_mp._compat.dynamo import CHECKPOINT_CONTEXT, SET_DATA, break_graph
from lightning_mp._compat.patches import Patches

# In torch 2.11 a custom Function, which computes nothing, holds the inputs for the recomputation. Later there is none.
INPUT_SAVER: type | None = getattr(checkpoint, "_NoopSaveInputs", None)
StopRecomputation = checkpoint._StopRecomputationError  # torch raises it when the second run saves its last tensor
_COPYING_NODES = ("TBackward0", "ToCopyBackward0", "_GatheredBackward")  # the last all-gathers a weight


def is_recorded() -> bool:
    """Returns whether selective checkpointing is active, which caches some operators' results for the second run."""
    if not torch._C._len_torch_dispatch_stack() or in_fake_mode():  # a compiler decides by itself what to recompute
        return False
    return type(_get_current_dispatch_mode()).__module__ == "torch.utils.checkpoint"


def is_recomputed() -> bool:
    """Returns whether a checkpoint runs the current code twice, and so expects the same saved tensors each time."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and getattr(hooks[0], "__module__", None) == checkpoint.__name__


def watching_saved_tensors(see: Callable[[Tensor], None]) -> AbstractContextManager:
    """Returns a context in which `see` gets each tensor that autograd saves. Use it inside a checkpoint's run."""
    pack, unpack = torch._C._autograd._top_saved_tensors_default_hooks(True)

    def watch(tensor: Tensor) -> object:
        see(tensor)
        return pack(tensor)

    watch.__module__ = pack.__module__  # `is_recomputed` recognises a checkpoint by this
    return torch.autograd.graph.saved_tensors_hooks(watch, unpack)


def before_checkpoints(patches: Patches, change: Callable[[Callable, tuple], tuple[Callable, tuple]]) -> None:
    """Passes each non-reentrant checkpoint's function and arguments through `change`. Only its second run uses them."""

    def wrap(start: Callable) -> Callable:
        def changed(function: Callable, /, *args: Any, **kwargs: Any) -> Any:
            function, args = change(function, args)
            return start(function, *args, **kwargs)

        return changed

    def wrap_since_2_14(start: Callable) -> Callable:  # It takes the arguments as a tuple.
        return lambda function, args, *rest, **settings: start(*change(function, args), *rest, **settings)

    if hasattr(checkpoint, name := "_checkpoint_without_reentrant_generator_impl"):
        patches.wrap(checkpoint, name, wrap_since_2_14)
    else:
        patches.wrap(checkpoint, "_checkpoint_without_reentrant_generator", wrap)


def is_result_of_running_kernel(tensor: Tensor) -> bool:
    """Returns whether a tensor that autograd is saving is the output of the built-in operator that saves it."""
    node: Any = tensor.grad_fn
    is_builtin = node is not None and not isinstance(node, torch.autograd.function.BackwardCFunction)
    return is_builtin and node._sequence_nr() == torch._C._autograd._get_sequence_nr() - 1


def has_own_values(tensor: Tensor) -> bool:
    """Returns whether the tensor is a dense array in memory, unlike a meta tensor or a subclass that wraps others."""
    is_wrapper = torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python) or not torch._C._has_storage(tensor)
    is_special = tensor.is_meta or tensor.is_nested or tensor.is_quantized or tensor._is_zerotensor()
    return tensor.layout == torch.strided and not is_wrapper and not is_special


def source_of(tensor: Tensor, weights: Collection[int]) -> tuple[Tensor, tuple] | None:
    """Returns the weight of which the tensor is a view, a cast or an all-gather, and the view's offset and strides.

    `weights` are the ids of the weights to look for. The result is None for any other tensor.
    """
    base = tensor if tensor._base is None else tensor._base
    view = tensor.storage_offset() - base.storage_offset(), tensor.stride()
    node, is_gathered = base.grad_fn, False
    while node is not None and node.name() in _COPYING_NODES:
        is_gathered |= node.name() == _COPYING_NODES[-1]
        node = node.next_functions[0][0]
    leaf = getattr(node, "variable", base)
    return (leaf, view) if is_gathered or id(leaf) in weights else None


def multiplies_coarsely(device: torch.device) -> bool:
    """Returns whether float32 products are rounded to fewer digits on this device, as with TF32."""
    backend: Any = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return backend.matmul.fp32_precision in ("tf32", "bf16")


def _is_custom_operator(node: fx.Node) -> bool:
    """Returns whether the node calls a custom operator, directly or through functionalisation's wrapper."""
    operators = [each for each in (node.target, *node.args[:1]) if isinstance(each, torch._ops.OpOverload)]
    return any(each.namespace not in ("aten", "prims", "lightning_mp") for each in operators)


def save_what_cannot_be_recomputed(patches: Patches) -> None:
    """Makes the compiler save those results in a checkpoint that a second run might not reproduce.

    The compiler recomputes a functionalised graph: Python code has run once, edits are applied once when the forward
    pass ends, and torch's random operators replay their state. So the two runs are equal without a checksum, with two
    exceptions. An input that the graph edits has changed by the second run, and a custom operator may keep state or
    draw random numbers unseen.
    """
    users_pass = functorch_config.joint_custom_pass

    def mark_saved(joint: fx.GraphModule, inputs: Any) -> fx.GraphModule:
        edits = joint.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
        saved = [reader for edit in edits for reader in edit.args[0].users if reader is not edit]
        saved += filter(_is_custom_operator, joint.graph.nodes)
        for node in saved:
            if getattr(node.target, "is_view", False) or isinstance(node.meta.get("val"), (tuple, list)):
                saved += node.users
            elif "recompute" in node.meta:
                node.meta["recompute"] = checkpoint.CheckpointPolicy.MUST_SAVE
        return joint if users_pass is None else users_pass(joint, inputs)

    patches.enter(functorch_config.patch(joint_custom_pass=mark_saved))


def run_recorded_checkpoints_with(patches: Patches, run: Callable[[fx.GraphModule, tuple], Any], user: Any) -> None:
    """`run(body, args)` replaces a checkpoint in a Dynamo graph that runs uncompiled, as under `backend="eager"`.

    torch would recompute such a checkpoint with other random numbers, and repeat its edits. `user` is a Python module
    that runs such bodies with its own import of `checkpoint`.
    """

    def wrap(original: Callable) -> Callable:
        def changed(body: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
            is_left_to_torch = in_fake_mode() or CHECKPOINT_CONTEXT in body.meta
            return original(body, *args, **kwargs) if is_left_to_torch else run(body, args)

        return changed

    patches.wrap(recorded, "tag_activation_checkpoint_impl", wrap)
    patches.wrap(user, "checkpoint", wrap)


def break_graph_after_edits() -> None:
    """Breaks the graph if the checkpoint that Dynamo is recording has edited a tensor from outside it.

    Call this at the checkpoint's end. A backend would otherwise recompute the block from the edited tensors.
    """
    comptime(_break_graph_after_edits)


def _edits_through_data(node: fx.Node) -> bool:
    """Returns whether the node assigns `.data` or is a weight's `.data` that gets edited. Neither raises a version."""
    if node.target is torch._C._autograd._get_data_attr:  # type: ignore[attr-defined]
        weight: Any = node.args[0]
        return isinstance(weight.meta["example_value"], torch.nn.Parameter) and node.meta["example_value"]._version > 0
    return node.target in (Tensor.set_, *SET_DATA)


def _break_graph_after_edits(context: Any) -> None:
    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output.current_tracer
    if any(map(_edits_through_data, tracer.graph.nodes)) or tracer.has_input_mutation().has_mutation:
        break_graph("A recomputed block that edits a tensor from outside it")


def unrecorded() -> AbstractContextManager:
    """Hides work from selective checkpointing, if a second run would not repeat it or it overwrites its results."""
    return _pop_mode_temporarily() if is_recorded() else nullcontext()
