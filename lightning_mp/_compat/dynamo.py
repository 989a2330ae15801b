"""The private parts of `torch.compile`: of Dynamo, which records a graph, and of the backends that compile it."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import CodeType, FunctionType, ModuleType
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, fx, nn
from torch._dynamo import config as dynamo_config
from torch._dynamo.comptime import comptime
from torch._dynamo.exc import unimplemented
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.variables import optimizer
from torch._dynamo.variables.builder import GraphArg, VariableBuilder, wrap_fx_proxy
from torch._functorch import config as functorch_config
from torch._guards import TracingContext
from torch._higher_order_ops.invoke_subgraph import invoke_subgraph
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch._inductor import config as inductor_config
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from lightning_mp._compat.patches import Patches
from lightning_mp._compat.tensors import version_or_zero

_Function = TypeVar("_Function", bound=Callable)
Backend = Callable[[fx.GraphModule, list[Any]], Callable]

CHECKPOINT = tag_activation_checkpoint  # the node that Dynamo makes of `torch.utils.checkpoint`
CHECKPOINT_CONTEXT = "_checkpoint_context_fn"  # in the `meta` of its subgraph
# The nodes that Dynamo makes of attributes, which would bypass a property or a rule. `T` and `mT` are new in 2.16.
ATTRIBUTES = {torch._C._autograd._get_data_attr: "data"}  # type: ignore[attr-defined]
ATTRIBUTES |= {torch.ops.aten.numpy_T: "T", torch.ops.aten.mT: "mT"}
# From torch 2.16, the node of an assignment to `.data`.
SET_DATA = [getattr(torch.ops.aten, name) for name in ["shallow_copy_data_"] if hasattr(torch.ops.aten, name)]
REGION = invoke_subgraph  # the node of a `nested_compile_region`
PLAIN_TYPES = (Tensor, FakeTensor, FunctionalTensor)  # backends trace plain tensors as the last two
SAME_OBJECT, EQUAL, SAME_TYPE = GuardBuilder.ID_MATCH, GuardBuilder.EQUALS_MATCH, GuardBuilder.TYPE_MATCH

at_compile_time = comptime  # Dynamo calls the function that it is given, and eager code ignores it.

_frames: Any = torch._C._dynamo.eval_frame
_PART = "lightning_mp_part"


class Encounter:
    """Gives a handler access to Dynamo, which has come across the tensor `value` while recording a graph."""

    def __init__(self, builder: VariableBuilder, value: Tensor) -> None:
        self._builder, self._tx, self.value = builder, builder.tx, value
        self.fake_mode: Any = self._tx.fake_mode
        self._part: tuple | None = None

    def _source(self, path: str) -> Any:
        source = self._builder.source
        for name in filter(None, path.split(".")):
            source = AttrSource(source, name)
        return source

    def guard(self, check: Callable, *paths: str) -> None:
        """Makes Dynamo reuse the graph only while the value's attributes at `paths` pass `check`."""
        install_guard(*(self._source(path).make_guard(check) for path in paths))

    def part(self, name: str) -> Tensor:
        """Guards the plain tensor in the attribute `name`, and returns its fake tensor.

        `take_part_as_input` can later make that tensor the graph's input in place of the value.
        """
        real, source = getattr(self.value, name), self._source(name)
        node = VariableBuilder(self._tx, source)(real).as_proxy().node
        self._part = source, {"tensor_dict": node.meta.get("tensor_dict", {}), "example_value": example_of(node)}
        return example_of(node)

    def as_input(self, fake: Any) -> Any:
        """Makes the value an input of the graph. Dynamo treats it as a plain tensor that looks like `fake`."""
        tx, source = self._tx, self._builder.source
        proxy = tx.output.root_tracer.create_graph_input("sharded", type(fake), fake, source=source)
        variable = wrap_fx_proxy(tx, proxy, fake, source=source)
        proxy.node.meta.update(grapharg=GraphArg(source, self.value, False, fake), tensor_dict={})
        proxy.node.meta[_PART] = self._part
        return variable

    def wrap_backend(self, wrapper: type) -> None:
        """Makes Dynamo hand this graph to `wrapper(backend)` in place of the user's backend."""
        _wrap_backend(self._tx.output, wrapper)


def _wrap_backend(output: Any, wrapper: type) -> None:
    if not isinstance(output.compiler_fn, wrapper):
        output.compiler_fn = wrapper(output.compiler_fn)


def wrap_backend_at_compile_time(context: Any, wrapper: type) -> None:
    """Works as `Encounter.wrap_backend`, in a function that traced code has given to `at_compile_time`."""
    _wrap_backend(context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output, wrapper)


def on_encounter(patches: Patches, classes: Iterable[type], handler: Callable[[Encounter], Any]) -> None:
    """Lets `handler` deal with the tensors of `classes` that Dynamo meets. It must return `Encounter.as_input(...)`."""
    for with_numpy in (False, True):
        table = VariableBuilder._type_dispatch_impl(with_numpy)
        for cls in classes:
            table[cls] = lambda builder, value: handler(Encounter(builder, value))
            patches.on_undo(table.pop, cls, None)
    patches.set(optimizer, "GradSource", AttrSource)  # GradSource reads `.grad` in C++, bypassing a property


def take_part_as_input(placeholder: fx.Node) -> None:
    """Turns an input from `Encounter.as_input` into the tensor from `Encounter.part`, before a backend gets it."""
    placeholder._dynamo_source, meta = placeholder.meta[_PART]  # type: ignore[attr-defined]
    placeholder.meta.update(meta)
    placeholder.type = None


def copy_of(module: fx.GraphModule) -> fx.GraphModule:
    """Copies a graph with its subgraphs and the metadata that backends read. What the nodes refer to is not copied."""
    graph, nodes = fx.Graph(), dict[fx.Node, fx.Node]()
    graph.output(graph.graph_copy(module.graph, nodes))
    for old, new in nodes.items():
        if hasattr(old, "_dynamo_source"):
            new._dynamo_source = old._dynamo_source  # type: ignore[attr-defined]
    copy = fx.GraphModule(module, graph)
    copy.meta.update(module.meta)
    for name in ("_param_name_to_source", "_source_to_user_stacks", "compile_subgraph_reason"):
        if hasattr(module, name):
            setattr(copy, name, getattr(module, name))
    for name, child in list(copy.named_children()):
        if isinstance(child, fx.GraphModule):
            setattr(copy, name, copy_of(child))
    return copy


def pointwise_primitives() -> list[Callable]:
    """Returns the primitives into which Dynamo decomposes some functions. They exist only once it has needed them."""
    return [torch.ops.prims.fma.default] if hasattr(torch.ops.prims, "fma") else []


def enters_a_transform(target: Any) -> bool:
    """Returns whether a node's target hands a tensor to `torch.func`, which bypasses `__torch_function__`."""
    return getattr(target, "__name__", None) in ("_add_batch_dim", "_wrap_for_grad")


def traced_function() -> str:
    """Names the function whose graph a backend is compiling. Code after a graph break is a function of its own."""
    code = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().f_code
    return f"{code.co_name} {code.co_firstlineno}"


def example_of(node: fx.Node) -> Any:
    """Returns the fake value that Dynamo has computed for the node, if any."""
    return node.meta.get("example_value")


def is_recording() -> bool:
    """Returns whether Dynamo is recording. It is meant for code that Dynamo executes rather than traces."""
    return TracingContext.try_get() is not None


def break_graph(what: str) -> NoReturn:
    """Breaks the graph, from code that Dynamo executes while it records."""
    unimplemented(gb_type="lightning_mp", context=what, explanation=f"{what} stays out of the graph.", hints=[])


def breaks_the_graph(function: _Function) -> _Function:
    """Marks a function as `torch.compiler.disable` does, but without a wrapper that slows every call."""
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


@functools.cache
def start_no_graph_in(module: ModuleType, nor_beneath: bool) -> None:
    """Keeps Dynamo from starting a graph in the module's functions, and with `nor_beneath` in those they call.

    After a graph break, Dynamo would compile every function that is called. A graph that has begun elsewhere still
    traces through these functions.
    """
    action = _frames._FrameAction
    strategy = _frames._FrameExecStrategy(action.SKIP, action.SKIP if nor_beneath else action.DEFAULT)
    owners = module.__name__, "lightning_mp", "torch"  # Public classes and tensor classes give the last two.
    waiting = list(vars(module).values())
    for each in waiting:
        if isinstance(each, CodeType) and each.co_filename == module.__file__:
            _frames.set_code_exec_strategy(each, strategy)
            waiting += each.co_consts
        elif isinstance(each, type) and each.__module__ in owners and each is not torch.Tensor:
            waiting += [member for member in vars(each).values() if not isinstance(member, type)]
        elif isinstance(each, property):
            waiting += [each.fget, each.fset]
        elif isinstance(each, (FunctionType, classmethod, staticmethod)):
            waiting += [getattr(each, name, None) for name in ("__code__", "__wrapped__")]


def call_nested(compiled: Callable, *args: Any) -> Any:
    """Calls a compiled function from a compiled graph. Under `fullgraph=True`, Dynamo would otherwise stay off."""
    if hasattr(_frames, "set_eval_frame_override"):  # torch 2.11
        switch, on = _frames.set_eval_frame_override, _frames._EvalFrameOverride.NONE
    else:
        switch, on = _frames.set_fullgraph_compiled_frame_count, -1
    before = switch(on)
    try:
        return compiled(*args)
    finally:
        switch(before)


@contextmanager
def eagerly() -> Iterator[None]:
    """Disables compilation, even under a compiled caller such as a compiled optimizer step that runs its closure."""
    callback = _frames.set_eval_frame(None)
    try:
        with torch.compiler.set_stance("force_eager"):
            yield
    finally:
        _frames.set_eval_frame(callback)


@contextmanager
def ignoring_compile() -> Iterator[None]:
    """Runs compiled functions eagerly. Unlike `eagerly`, it may be entered inside one and left outside it."""

    def without_dynamo(function: Callable, *args: Any) -> Any:
        """Calls the function with Dynamo switched off."""
        callback = _frames.set_eval_frame(None)
        try:
            return function(*args)
        finally:
            _frames.set_eval_frame(callback)

    stance = without_dynamo(torch.compiler.set_stance, "force_eager")
    try:
        yield
    finally:
        without_dynamo(stance.__exit__, None, None, None)


def in_compiled_function() -> bool:
    """Returns whether a caller is under `torch.compile`, so that Dynamo inspects each function that is called."""
    return bool(_frames.get_eval_frame_callback())


def recheck_parameters(root: nn.Module) -> None:
    """Makes guards check the parameters again. They skip an unchanged dict, although a tensor's class may change."""
    for module in root.modules():
        if isinstance(table := module._parameters, dict):  # TorchScript has its own kind
            entries = dict(table)
            table.clear()
            table.update(entries)


def count_edits(tensor: Tensor) -> int:
    """Returns a count of the tensor's in-place edits. While a backend traces, it includes those through `.data`."""
    if isinstance(tensor, FunctionalTensor):
        return torch._functionalize_mutation_counter(tensor.elem)  # type: ignore[attr-defined]
    return version_or_zero(tensor)


@contextmanager
def tracing_collectives() -> Iterator[None]:
    """Configures a backend for graphs with collectives.

    Its cache is disabled, since the placements of a graph's outputs are found only by tracing the graph.
    """
    users_pass = functorch_config.joint_custom_pass

    def never_recompute(joint: fx.GraphModule, inputs: Any) -> fx.GraphModule:
        """Saves all collectives. Each depends on the previous one, so recomputing one would repeat all before it."""
        for node in joint.graph.find_nodes(op="call_function", target=torch.ops.higher_order.with_effects):
            node.meta.pop("recompute", None)
        return joint if users_pass is None else users_pass(joint, inputs)

    with functorch_config.patch(joint_custom_pass=never_recompute, enable_autograd_cache=False):
        yield


def let_checkpoints_have_side_effects(patches: Patches) -> None:
    """Lets a compiled checkpoint have side effects, such as filling a KV cache, in the forward pass only."""
    patches.enter(dynamo_config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True))


def draw_as_eager_code(patches: Patches) -> None:
    """Makes Inductor use torch's random kernels. Its own would depend on where each rank's graphs break."""
    patches.enter(inductor_config.patch(fallback_random=True))
