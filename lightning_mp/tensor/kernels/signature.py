"""A signature names the axes of a kernel's tensors, as in "b s h d, d -> b s h d"."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

_ANY = "..."
Names = tuple[str, ...]  # one for each axis of a tensor


class Axes(NamedTuple):
    """A signature as it applies to one call. Each axis that "..." stands for has a name of its own."""

    operands: list[Names]
    results: list[Names]
    shapes: list[tuple[int, ...]]  # of the results
    split: frozenset[str]


class Signature(NamedTuple):
    operands: tuple[Names, ...]
    results: tuple[Names, ...]
    split: frozenset[str]  # the axes along which the kernel is independent

    def axes(self, shapes: Sequence[Sequence[int]]) -> Axes | None:
        """Returns the axes for operands of these shapes, or None if they do not fit. The last may be left out."""
        return _bind(self, tuple(map(tuple, shapes)))


@lru_cache(maxsize=256)
def parse(text: str, split: str) -> Signature:
    sides = [tuple(tuple(term.split()) for term in side.split(",")) for side in text.split("->")]
    if len(sides) != 2:
        raise ValueError('it needs one "->" between the operands and the results, as in "b f, f -> b f"')
    signature = Signature(sides[0], sides[1], frozenset(split.replace(",", " ").split()))
    for names in (*signature.operands, *signature.results):
        if len(set(names)) < len(names) or not all(name == _ANY or re.fullmatch(r"\w+", name) for name in names):
            raise ValueError(f'the axes "{" ".join(names)}" must have different names, with spaces between them')
    known = {name for names in signature.operands for name in names}
    for names in signature.results:
        if unknown := [name for name in names if name not in known and not name.isdigit()]:
            raise ValueError(f'no operand has the axis "{unknown[0]}" of a result; write its size as a number')
        if missing := signature.split.difference(names):
            raise ValueError(f'`split` has the axis "{min(missing)}", which a result lacks')
    if not signature.split:
        raise ValueError("`split` must name at least one axis")
    return signature


def fits(names: Sequence[str], ndim: int) -> bool:
    return len(names) - 1 <= ndim if _ANY in names else len(names) == ndim


def _spelled_out(names: Names, count: int) -> Names:
    """Replaces "..." by `count` names. They are numbered from the end, as in broadcasting."""
    return tuple(
        each for name in names for each in ([f"{_ANY}{n}" for n in range(-count, 0)] if name == _ANY else [name])
    )


@lru_cache(maxsize=1024)
def _bind(signature: Signature, shapes: tuple[tuple[int, ...], ...]) -> Axes | None:
    if len(shapes) > len(signature.operands) or not all(map(fits, signature.operands, map(len, shapes))):
        return None
    operands = [_spelled_out(names, len(shape) - len(names) + 1) for names, shape in zip(signature.operands, shapes)]
    own = [dict(zip(names, shape)) for names, shape in zip(operands, shapes)]
    largest = {name: max(each.get(name, 0) for each in own) for sizes in own for name in sizes}
    unnamed = [name for name in largest if name.startswith(_ANY)]
    results = [_spelled_out(names, len(unnamed)) for names in signature.results]
    if not all(name in largest or name.isdigit() for names in results for name in names):
        return None
    result_shapes = []
    for place, names in enumerate(results):
        # Queries and keys may have different numbers of heads. If both are results, each keeps its own number.
        is_like_operand = len(results) > 1 and operands[place : place + 1] == [names]
        sizes = largest | own[place] if is_like_operand else largest
        result_shapes.append(tuple(int(name) if name.isdigit() else sizes[name] for name in names))
    return Axes(operands, results, result_shapes, signature.split.union(unnamed if _ANY in signature.split else ()))
