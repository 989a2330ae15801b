"""Reads the source of a `forward` method, to prove that it keeps no intermediate value and lets none escape.

Tracing could not prove that: it would run the method's side effects, and see only one of its branches.
"""

import ast
import functools
import linecache
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType

Path = tuple[str, ...]  # `F.relu` is ("F", "relu")

# A method with any other syntax, such as a branch, a loop, a container or a subscript, is not straight-line code.
_STATEMENTS = (ast.Assign, ast.AugAssign, ast.Expr, ast.Pass, ast.Return)
_EXPRESSIONS = (ast.BinOp, ast.Call, ast.Constant, ast.UnaryOp, ast.keyword)
_OPERATORS = (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.Pow, ast.USub)


@dataclass
class StraightLine:
    """What a method `(self, x)` reads, if it only does arithmetic, makes calls and assigns to its own variables."""

    text: str  # equal for equal code
    attributes: list[Path] = field(default_factory=list)  # those of `self`
    globals: list[Path] = field(default_factory=list)
    methods: list[Path] = field(default_factory=list)  # attributes of its variables and of the results of its calls


@functools.lru_cache(maxsize=1024)
def straight_line(code: CodeType) -> StraightLine | None:
    """Returns what the method reads, or None if it is not straight-line code or its source is not available."""
    if code.co_argcount != 2 or code.co_kwonlyargcount or code.co_freevars:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):  # Python has already warned when it imported the file.
            file = ast.parse("".join(linecache.getlines(code.co_filename)))
            method = next((node for node in ast.walk(file) if _starts_at(node, code.co_firstlineno)), None)
            if not isinstance(method, ast.FunctionDef) or _reads_extra_arguments(method):
                return None
            found = StraightLine("; ".join(map(ast.unparse, method.body)))
            is_straight = all(_collect(statement, code.co_varnames, found) for statement in method.body)
            return found if is_straight and _compiles_to(code, method, file) else None
    except (SyntaxError, ValueError):  # The file has been edited since it was imported.
        return None


def _starts_at(node: ast.AST, line: int) -> bool:
    return isinstance(node, ast.FunctionDef) and min([node.lineno, *(d.lineno for d in node.decorator_list)]) == line


def _reads_extra_arguments(method: ast.FunctionDef) -> bool:
    """Returns whether it uses its `*args` or `**kwargs`. Those are containers, in which a value could escape."""
    names = {each.arg for each in (method.args.vararg, method.args.kwarg) if each is not None}
    return any(isinstance(node, ast.Name) and node.id in names for node in ast.walk(method))


def _collect(node: ast.AST, variables: tuple[str, ...], found: StraightLine) -> bool:
    """Adds what the node reads to `found`. Returns False if it is not straight-line code. `variables[0]` is `self`."""
    if isinstance(node, ast.AnnAssign):  # A variable's annotation is never evaluated.
        return all(_collect(child, variables, found) for child in (node.target, node.value) if child is not None)
    if isinstance(node, (ast.Name, ast.Attribute)) and not isinstance(node.ctx, ast.Load):
        return isinstance(node, ast.Name) and node.id != variables[0]
    path: Path = ()
    while isinstance(node, ast.Attribute):
        path = (node.attr, *path)
        node = node.value
    if isinstance(node, ast.Name) and node.id == variables[0]:
        found.attributes.append(path)
    elif isinstance(node, ast.Name) and node.id not in variables:
        found.globals.append((node.id, *path))
    elif path:
        found.methods.append(path)
    if isinstance(node, ast.Name):
        return True
    is_allowed = isinstance(node, (*_STATEMENTS, *_EXPRESSIONS, *_OPERATORS))
    return is_allowed and all(_collect(child, variables, found) for child in ast.iter_child_nodes(node))


def _compiles_to(code: CodeType, method: ast.FunctionDef, file: ast.Module) -> bool:
    """Returns whether the source is that of the running code. A user may edit a file while a job is starting."""

    def contents(each: CodeType) -> tuple:
        return each.co_firstlineno, each.co_code, each.co_names, each.co_varnames, each.co_consts

    # The imports of a file affect how its methods are compiled, but a notebook compiles each statement separately.
    units = (compile(unit, "", "exec", dont_inherit=True) for unit in (ast.Module([method], []), file))
    return any(contents(each) == contents(code) for unit in units for each in _functions_in(unit))


def _functions_in(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _functions_in(constant)
