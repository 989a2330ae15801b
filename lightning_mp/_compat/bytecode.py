"""Reads a method's bytecode, which differs between releases of Python. What it does not know, it declines."""

import dis
import functools
from types import CodeType
from typing import NamedTuple

Path = tuple[str, ...]  # `F.relu` is ("F", "relu")

_CALLING = ("RESUME", "NOP", "PUSH_NULL", "KW_NAMES", "PRECALL", "CALL", "POP_TOP", "RETURN_VALUE")
_COMPUTING = ("LOAD_CONST", "LOAD_FAST", "STORE_FAST", "UNARY_NEGATIVE", "BINARY_OP")
_ARITHMETIC = ("+", "-", "*", "/", "**")


class StraightLine(NamedTuple):
    """A method `(self, x)` with no branch, loop or container, which assigns to nothing but its own variables."""

    of_self: list[Path]  # the attributes that it reads
    of_globals: list[Path]
    of_values: list[Path]  # of its variables and of the results of its calls
    text: str  # equal for equal code


@functools.lru_cache(maxsize=1024)
def straight_line(code: CodeType) -> StraightLine | None:
    if code.co_argcount != 2 or code.co_kwonlyargcount:
        return None
    instructions, self_name = list(dis.get_instructions(code)), code.co_varnames[0]
    found = StraightLine([], [], [], repr([(each.opname, each.argrepr) for each in instructions]))
    reading: list[Path] | None = None  # the list whose last path a further attribute would continue
    for each in instructions:
        if each.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            if reading is None:
                reading = found.of_values
                reading.append(())
            reading[-1] += (each.argval,)
        elif each.opname == "LOAD_GLOBAL":
            reading = found.of_globals
            reading.append((each.argval,))
        elif (each.opname, each.argval) == ("LOAD_FAST", self_name):
            reading = found.of_self
            reading.append(())
        elif _is_plain(each, self_name):
            reading = None
        else:
            return None
    return found


def _is_plain(instruction: dis.Instruction, self_name: str) -> bool:
    if instruction.opname == "BINARY_OP":
        return instruction.argrepr.removesuffix("=") in _ARITHMETIC
    if instruction.opname == "STORE_FAST":
        return instruction.argval != self_name
    return instruction.opname in (*_CALLING, *_COMPUTING)
