"""Walks all that `torch.Tensor` offers, and every function that torch lets a subclass override.

Each is called with whichever arguments an ordinary tensor accepts. On a sharded tensor it must give the same result,
make the same edits and share the same memory, or else raise an error that names the tensor.
"""

import contextlib
import itertools
import warnings

import numpy as np
import pytest
import torch
from ranks import on_mesh
from torch import Tensor, nn

from lightning_mp.params.reshard import reshard_with_copies
from lightning_mp.tensor import mirrors
from lightning_mp.tensor.context import context_of
from lightning_mp.tensor.cut import Cut
from lightning_mp.tensor.placement import Shard
from lightning_mp.tensor.sharded import full_tensor, wrap

LABEL = "the.weight"
# Each is 4×4, and is taken from a square weight of the given size.
OPERANDS = {
    "parameter": (4, lambda w: w),
    "transposed data": (4, lambda w: w.data.t()),
    "view with gaps": (5, lambda w: w.detach()[1:, 1:]),
    "view that no cut describes": (7, lambda w: w.detach()[::2, ::2]),
    "activation": (4, lambda w: w * 1),
}
CUTS = [lambda n: [0] * 2 + [1] * (n - 2), lambda n: [0, 1, 1, 0, 1, 0, 0][:n], lambda n: [0] * (n - 1) + [1]]
# Their answer is the object's or the process's own, on one device too.
OWN = """
    __class__ __dict__ __doc__ __module__ __annotations__ __weakref__ __hash__ __dir__ __sizeof__ __repr__ __str__
    __format__ __getstate__ __setstate__ __reduce__ __reduce_ex__ _reduce_ex_internal _cdata _use_count _python_dispatch
    __torch_dispatch__ __torch_function__ __init__ __new__ __subclasshook__ _fix_weakref _version
    __firstlineno__ __static_attributes__
""".split()  # noqa: SIM905
# These would give a parameter another shape, or ask for the graph of a view that has none of its own.
REFUSED = """
    as_strided_ resize_ resize_as_ set_ squeeze_ swapaxes_ swapdims_ t_ transpose_ unsqueeze_ requires_grad_
    _view_func _view_func_unsafe _rev_view_func_unsafe
""".split()  # noqa: SIM905
# Their values are arbitrary, or are addresses. Those are tried in test_raw_memory.py.
ARBITRARY = ("empty", "data_ptr", "resize")


def forms(n=4):
    """The arguments that follow the tensor."""
    other = torch.linspace(0.2, 0.9, n * n).view(n, n) + torch.eye(n)
    index, mask = torch.arange(n).flip(0), other > 0.6
    return [
        *[(), (other,), (1,), (0, 1), (0.5,), (other, other), (other, 0.5), (mask,), (mask, 2.0), (mask, other)],
        *[(0, index), (0, index, other), (0, index, 2.0), (0, index.expand(n, n)), (0, index.expand(n, n), other)],
        *[(index,), (index, other[0]), ((index,), other), (0, 1, 2), ([1, 0],), ([1, -1],), ([2, 2], [1, 2]), (2, 0)],
        *[(torch.int64,), (torch.uint8,), ("cpu",), (other[0],), (other[0], other[1]), (other[0], other[1], other)],
        *[(0, [1, -1]), ([n],), (2, 0, 0.5), (0.2, 0.7), (other[None], other[None]), (other[0], 0, 1), (abs,), (2,)],
        *[(other, max), (0, index, other, "prod"), (Tensor,), ({},), (index[:, None].expand(n, n), other)],
    ]


def described(value):
    """What can be compared of a result."""
    if isinstance(value, Tensor):
        if value.is_meta or value.is_nested or value.is_quantized or value.is_mkldnn:
            return value.dtype
        return (
            value.requires_grad and torch.is_grad_enabled(),
            value.is_conj(),
            full_tensor(value).detach().to_dense().resolve_conj().clone(),
        )
    if isinstance(value, (list, tuple)):
        return [described(item) for item in value]
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value.copy())
    if isinstance(value, (torch.UntypedStorage, torch.TypedStorage)):
        return value.tolist()
    if hasattr(value, "__next__"):
        return described(list(value))
    known = (bool, int, float, complex, str, torch.dtype, torch.device, torch.layout, type(None))
    return value if isinstance(value, known) else "an object"


def same(got, want):
    if isinstance(want, (list, tuple)):
        return isinstance(got, (list, tuple)) and len(got) == len(want) and all(map(same, got, want))
    if isinstance(want, (Tensor, float)) and isinstance(got, (Tensor, float)):
        got, want = torch.as_tensor(got), torch.as_tensor(want)
        alike = (got.shape, got.dtype) == (want.shape, want.dtype)
        return alike and torch.allclose(got, want, rtol=1e-9, atol=1e-12, equal_nan=True)
    return type(got) is type(want) and got == want


def outcome(name, call, operand, form, sharding):
    torch.default_generator.manual_seed(0)
    size, take = OPERANDS[operand]
    weight = nn.Parameter(torch.rand(size, size) * 0.8 + 0.1)
    weight.grad = torch.rand(size, size)
    if sharding is not None:
        reshard_with_copies(weight, sharding, LABEL, False)
    x = take(weight)
    with torch.set_grad_enabled(operand != "parameter" or name.startswith("register")):
        result = call(x, *forms()[form])
        found = {"result": described(result), "operand": described(x), "weight": described([weight, weight.grad])}
    if any(word in name for word in ARBITRARY):
        return getattr(result, "shape", None), found["weight"] if "resize" not in name else None
    first = result[0] if isinstance(result, (list, tuple)) and result else result
    if (
        isinstance(first, Tensor)
        and first.layout == torch.strided
        and first.requires_grad
        and first.is_floating_point()
    ):
        with contextlib.suppress(NotImplementedError), torch.enable_grad():
            if operand == "activation":
                found["gradient"] = described(torch.autograd.grad(first.square().sum(), weight, materialize_grads=True))
    if isinstance(first, Tensor) and first.layout == torch.strided and not first.is_nested and not first.is_quantized:
        found["layout"] = [s for s, n in zip(first.stride(), first.shape) if n > 1] if is_view(first, weight) else None
        if 0 not in first.stride() and first.dim():
            first.data[:1].zero_()
    elif isinstance(first, np.ndarray):
        first[:1] = 0
    found["after an edit of the result"] = described([x, weight.grad if "grad" in name else weight])
    return list(found.items())


def is_view(tensor, weight):
    return tensor.numel() and torch._C._is_alias_of(*(getattr(t, "local", t) for t in (tensor, weight)))


def members():
    for name in dir(Tensor):
        if name not in OWN and callable(getattr(Tensor, name)):
            yield name, lambda x, *args, name=name: getattr(x, name)(*args)
        elif name not in OWN:
            yield name, lambda x, name=name: getattr(x, name)


def functions():
    for space, listed in torch.overrides.get_overridable_functions().items():
        for function in listed if space is not Tensor else ():
            if callable(function) and getattr(function, "__name__", "") != "__get__":
                yield function.__name__, function
                yield function.__name__, lambda x, *args, function=function: function([x, x], *args)


def accepted(listed, most):
    """Each call with the first forms that an ordinary tensor takes. A hook needs a tensor that has a gradient."""
    shared = forms()
    for name, call in listed:
        found = 0
        for form, args in enumerate(shared):
            try:
                call(torch.rand(4, 4, requires_grad=name.startswith(("register", "retain", "backward"))), *args)
            except Exception:
                continue
            yield name, call, form
            found, shared = found + 1, forms()
            if found == most:
                break


def walk(group, cases):
    """Returns the faults, the names that were refused, and how many were compared."""
    warnings.simplefilter("ignore")
    cuts = itertools.cycle([*itertools.product((0, 1), CUTS), (0, CUTS[0])])
    faults, refused, compared = [], set(), set()
    for (name, call, form), operand in cases:
        try:
            want = outcome(name, call, operand, form, None)
        except Exception:
            continue
        axis, owners = next(cuts)
        sharding = Shard(group, axis, Cut(owners(OPERANDS[operand][0]), 2))
        case = f"{name}, form {form}, of a {operand}, {sharding[1:]}"
        try:
            got = outcome(name, call, operand, form, sharding)
            if not same(got, want):
                faults.append(f"{case}: {next((a, b) for a, b in zip(got, want) if not same(a, b))}"[:500])
            compared.add(name)
        except Exception as error:
            refused.add(name) if LABEL in str(error) else faults.append(f"{case}: {error!r}"[:300])
        mirrors.settle(context_of(group))
    return faults, refused, len(compared)


@pytest.mark.parametrize("operand", OPERANDS)
def test_every_attribute_and_method(operand):
    def work(mesh):
        return walk(mesh.model, itertools.product(accepted(members(), 2), [operand]))

    for faults, refused, compared in on_mesh(2, work):
        assert not faults, "\n".join(faults)
        assert refused <= set(REFUSED) and compared > 550, (sorted(refused), compared)


def test_every_function_that_torch_lets_a_subclass_override():
    def work(mesh):
        return walk(mesh.model, zip(accepted(functions(), 1), itertools.cycle(["transposed data", "activation"])))

    for faults, refused, compared in on_mesh(2, work):
        assert not faults, "\n".join(faults)
        assert not refused and compared > 450, (refused, compared)


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_slice_of_one_head_is_copied_where_the_whole_is(ranks):
    layouts = [
        lambda x: x,
        lambda x: x.transpose(1, 2),
        lambda x: x.transpose(1, 2) * 2,
        lambda x: (x.transpose(1, 2) * 2).transpose(1, 2),
        lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
        lambda x: x.permute(2, 0, 1, 3).sum(-1, keepdim=True) * x.permute(2, 0, 1, 3),
        lambda x: x[..., :2],
    ]
    calls = [Tensor.contiguous, Tensor.ravel, *(lambda x, a=a: x.flatten(*a) for a in [(0, 1), (1, 2), (2,)])]

    def edited(x, layout, call):
        source = layout(x)
        result = call(source).add_(1)
        source.mul_(2)
        return described([source, result])

    def work(mesh):
        faults = []
        for heads, layout, call in itertools.product((2, 3, 5), layouts, calls):
            whole = torch.arange(24.0 * heads).view(2, 3, heads, 4)
            sharding = Shard(mesh.model, 2, Cut([head * ranks // heads for head in range(heads)], ranks))
            if not same(
                edited(wrap(sharding.take(whole).clone(), sharding), layout, call), edited(whole, layout, call)
            ):
                faults.append((heads, layouts.index(layout), calls.index(call)))
        return faults

    assert on_mesh(ranks, work) == [[]] * ranks
