"""The private parts of `torch.compile`: of Dynamo, which records a graph, and of the backends that compile it."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import CodeType, FunctionType, ModuleType
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, fx, nn
from torch._dynamo import config as dynamo_config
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
# And those of attributes, which would skip a property or a rule. The transposes are from torch 2.16.
ATTRIBUTES = {torch._C._autograd._get_data_attr: "data"}  # type: ignore[attr-defined]
ATTRIBUTES |= {torch.ops.aten.numpy_T: "T", torch.ops.aten.mT: "mT"}
# From torch 2.16, the node of an assignment to `.data`.
SET_DATA = [getattr(torch.ops.aten, name) for name in ["shallow_copy_data_"] if hasattr(torch.ops.aten, name)]
REGION = invoke_subgraph  # of a `nested_compile_region`
PLAIN_TYPES = (Tensor, FakeTensor, FunctionalTensor)  # the last two stand for the first while a backend traces
SAME_OBJECT, EQUAL, SAME_TYPE = GuardBuilder.ID_MATCH, GuardBuilder.EQUALS_MATCH, GuardBuilder.TYPE_MATCH

_frames: Any = torch._C._dynamo.eval_frame
_PART = "lightning_mp_part"


class Encounter:
    """Dynamo has met `value` while it records a graph."""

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
        """The graph is used again only while these attributes of the value pass the check."""
        install_guard(*(self._source(path).make_guard(check) for path in paths))

    def part(self, name: str) -> Tensor:
        """Guard the ordinary tensor in this attribute, and return its fake. A backend may take it as the input."""
        real, source = getattr(self.value, name), self._source(name)
        node = VariableBuilder(self._tx, source)(real).as_proxy().node
        self._part = source, {"tensor_dict": node.meta.get("tensor_dict", {}), "example_value": example_of(node)}
        return example_of(node)

    def as_input(self, fake: Any) -> Any:
        """Make the value an input of the graph, which Dynamo takes for an ordinary tensor such as `fake`."""
        tx, source = self._tx, self._builder.source
        proxy = tx.output.root_tracer.create_graph_input("sharded", type(fake), fake, source=source)
        variable = wrap_fx_proxy(tx, proxy, fake, source=source)
        proxy.node.meta.update(grapharg=GraphArg(source, self.value, False, fake), tensor_dict={})
        proxy.node.meta[_PART] = self._part
        return variable

    def wrap_backend(self, wrapper: type) -> None:
        """This graph is handed to `wrapper(the user's backend)`."""
        output = self._tx.output
        if not isinstance(output.compiler_fn, wrapper):
            output.compiler_fn = wrapper(output.compiler_fn)


def on_encounter(patches: Patches, classes: Iterable[type], handler: Callable[[Encounter], Any]) -> None:
    """`handler` returns the result of `Encounter.as_input`."""
    for with_numpy in (False, True):
        table = VariableBuilder._type_dispatch_impl(with_numpy)
        for cls in classes:
            table[cls] = lambda builder, value: handler(Encounter(builder, value))
            patches.on_undo(table.pop, cls, None)
    patches.set(optimizer, "GradSource", AttrSource)  # the former's guards read `.grad` in C++, past a property


def take_part_as_input(placeholder: fx.Node) -> None:
    """For an input that `Encounter.as_input` has made, in a graph that is about to be handed to a backend."""
    placeholder._dynamo_source, meta = placeholder.meta[_PART]  # type: ignore[attr-defined]
    placeholder.meta.update(meta)
    placeholder.type = None


def copy_of(module: fx.GraphModule) -> fx.GraphModule:
    """With all that a backend reads, and copies of the subgraphs. Nothing that the nodes refer to is copied."""
    graph, nodes = fx.Graph(), dict[fx.Node, fx.Node]()
    graph.output(graph.graph_copy(module.graph, nodes))
    for old, new in nodes.items():
        if hasattr(old, "_dynamo_source"):
            new._dynamo_source = old._dynamo_source  # type: ignore[attr-defined]
    twin = fx.GraphModule(module, graph)
    twin.meta.update(module.meta)
    for name in ("_param_name_to_source", "_source_to_user_stacks", "compile_subgraph_reason"):
        if hasattr(module, name):
            setattr(twin, name, getattr(module, name))
    for name, child in list(twin.named_children()):
        if isinstance(child, fx.GraphModule):
            setattr(twin, name, copy_of(child))
    return twin


def pointwise_primitives() -> list[Callable]:
    """Dynamo writes some of torch's functions in terms of these, which exist only once it has needed them."""
    return [torch.ops.prims.fma.default] if hasattr(torch.ops.prims, "fma") else []


def enters_a_transform(target: Any) -> bool:
    """Whether a node's function hands a tensor to `torch.func`, which does not ask its `__torch_function__`."""
    return getattr(target, "__name__", None) in ("_add_batch_dim", "_wrap_for_grad")


def traced_function() -> str:
    """While a backend runs: the function of its graph. What follows a graph break is a function of its own."""
    code = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().f_code
    return f"{code.co_name} {code.co_firstlineno}"


def example_of(node: fx.Node) -> Any:
    """The fake value that Dynamo has found for it, if any."""
    return node.meta.get("example_value")


def is_recording() -> bool:
    """For code that Dynamo calls itself, and does not follow."""
    return TracingContext.try_get() is not None


def refuse_to_record(what: str) -> NoReturn:
    """For code that Dynamo calls while it records: it breaks the graph there."""
    unimplemented(gb_type="lightning_mp", context=what, explanation=f"{what} stays out of the graph.", hints=[])


def breaks_the_graph(function: _Function) -> _Function:
    """As `torch.compiler.disable`, without a wrapper that every call would pay for."""
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


@functools.cache
def start_no_graph_in(module: ModuleType, nor_beneath: bool) -> None:
    """After a graph break Dynamo compiles each function that is called. It still follows a graph's calls into these."""
    action = _frames._FrameAction
    strategy = _frames._FrameExecStrategy(action.SKIP, action.SKIP if nor_beneath else action.DEFAULT)
    waiting = list(vars(module).values())
    for each in waiting:
        if isinstance(each, CodeType) and each.co_filename == module.__file__:
            _frames.set_code_exec_strategy(each, strategy)
            waiting += each.co_consts
        elif isinstance(each, type) and each.__module__ == module.__name__:
            waiting += [member for member in vars(each).values() if not isinstance(member, type)]
        elif isinstance(each, property):
            waiting += [each.fget, each.fset]
        elif isinstance(each, (FunctionType, classmethod, staticmethod)):
            waiting += [getattr(each, name, None) for name in ("__code__", "__wrapped__")]


def call_nested(compiled: Callable, *args: Any) -> Any:
    """Call a compiled function from a compiled graph. Beneath one with `fullgraph=True`, Dynamo would stay off."""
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
    """Nothing is compiled inside, also where a caller is, as a compiled optimizer's step is of its closure."""
    callback = _frames.set_eval_frame(None)
    try:
        with torch.compiler.set_stance("force_eager"):
            yield
    finally:
        _frames.set_eval_frame(callback)


@contextmanager
def ignoring_compile() -> Iterator[None]:
    """Compiled functions that are called inside run eagerly. Unlike `eagerly`, it may begin in one and end outside."""

    def unseen(function: Callable, *args: Any) -> Any:
        callback = _frames.set_eval_frame(None)
        try:
            return function(*args)
        finally:
            _frames.set_eval_frame(callback)

    stance = unseen(torch.compiler.set_stance, "force_eager")
    try:
        yield
    finally:
        unseen(stance.__exit__, None, None, None)


def in_compiled_function() -> bool:
    """Whether a caller was given to `torch.compile`, so that Dynamo looks at each function that is called."""
    return bool(_frames.get_eval_frame_callback())


def recheck_parameters(root: nn.Module) -> None:
    """A graph's guards skip the tensors of a dict that has not changed, though one may have got another class."""
    for module in root.modules():
        if isinstance(table := module._parameters, dict):  # TorchScript has its own kind
            entries = dict(table)
            table.clear()
            table.update(entries)


def count_edits(tensor: Tensor) -> int:
    """It rises with each edit. While a backend traces, that includes those through `.data`."""
    if isinstance(tensor, FunctionalTensor):
        return torch._functionalize_mutation_counter(tensor.elem)  # type: ignore[attr-defined]
    return version_or_zero(tensor)


@contextmanager
def tracing_collectives() -> Iterator[None]:
    """Around a backend. Its cache is off, since what a graph returns is learnt by tracing it."""
    users_pass = functorch_config.joint_custom_pass

    def never_recompute(joint: fx.GraphModule, inputs: Any) -> fx.GraphModule:
        """A collective depends on the one before it, so recomputing one would recompute all earlier checkpoints."""
        for node in joint.graph.find_nodes(op="call_function", target=torch.ops.higher_order.with_effects):
            node.meta.pop("recompute", None)
        return joint if users_pass is None else users_pass(joint, inputs)

    with functorch_config.patch(joint_custom_pass=never_recompute, enable_autograd_cache=False):
        yield


def let_checkpoints_have_side_effects(patches: Patches) -> None:
    """Those of the Python code in one, such as filling a KV cache, then happen once, in the forward pass."""
    patches.enter(dynamo_config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True))


def draw_as_eager_code(patches: Patches) -> None:
    """Inductor then uses torch's own random kernels. Its own would depend on where each rank breaks its graphs."""
    patches.enter(inductor_config.patch(fallback_random=True))
