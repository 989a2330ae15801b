"""The shape of the package, read from its source."""

import ast
import re
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
ORDER = ["_compat", "comm", "tensor", "params", "init", "layerwise", "checkpoint", "plan", "run"]
ORDER += ["advice", "integrations", "app"]
FILES = sorted((ROOT / "lightning_mp").glob("*/**/*.py"))
TREES = {".".join(file.relative_to(ROOT).with_suffix("").parts): ast.parse(file.read_text()) for file in FILES}
LIGHTNING = {"lightning", "lightning_fabric", "pytorch_lightning", "torchmetrics"}


def imports_of(module):
    """Anywhere in it. `from a import b` gives `a.b`, be that a module or not."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def loaded_by(module):
    """The package's files that importing it runs, and the other packages that those import."""
    ours, others = [module], set()
    for each in ours:
        for name in (each, *imports_of(each)):
            parts = name.split(".")
            others.add(parts[0])
            prefixes = [".".join(parts[:end]) for end in range(2, len(parts) + 1)]
            ours += [f for p in prefixes for f in (p, f"{p}.__init__") if f in TREES and f not in ours]
    return ours, others


def test_a_package_imports_only_those_before_it():
    assert {module.split(".")[1] for module in TREES} == set(ORDER)
    for module in TREES:
        allowed = ORDER[: ORDER.index(module.split(".")[1]) + 1]
        for name in imports_of(module):
            top, package, *_ = f"{name}.".split(".")
            assert top != "lightning_mp" or package in allowed, f"{module} imports {name}"


def test_the_engine_imports_no_lightning():
    for module in [module for module in TREES if module.startswith("lightning_mp.run.")]:
        assert not loaded_by(module)[1] & LIGHTNING, module
    assert "lightning_mp.tensor.rules.dense" in loaded_by("lightning_mp.run.engine")[0]
    assert "lightning" in loaded_by("lightning_mp.advice.advise")[1]


MODES = {"layerwise": "layerwise", "params.fsdp": "fsdp|shard_weights", "run.solo": r"solo|\.gate\b|the gate"}


@pytest.mark.parametrize("folder", MODES)
def test_few_files_name_a_mode(folder):
    outside = [file for file, module in zip(FILES, TREES) if not module.startswith(f"lightning_mp.{folder}.")]
    naming = [file.name for file in outside if re.search(MODES[folder], file.read_text().lower())]
    assert 0 < len(naming) <= 10, naming


def test_tensors_and_groups_name_no_mode():
    lower = [file for file in FILES if {"tensor", "comm"} & set(file.relative_to(ROOT).parts[:-1])]
    assert lower and not [file.name for file in lower if re.search("layerwise|fsdp|solo", file.read_text().lower())]


PYTHONS = {"_replace", "_make", "_fields", "_getframe", "_exit"}
OTHER_LIBRARIES = {"_init_weights", "_is_hf_initialized", "_adjust_missing_and_unexpected_keys", "_move_adapter"}
NO_NAMES = {"_target_", "_args_", "_gpu", "_compat", "_Function"}  # of configs, of a package, and of a TypeVar


def private_names(tree):
    """Those that it reads of other objects than `self`, imports, or spells out."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and not re.fullmatch(r"self|cls|super\(\)", ast.unparse(node.value)):
            yield node.attr
        elif isinstance(node, ast.ImportFrom) and not node.module.startswith("lightning_mp"):
            yield from (*node.module.split("."), *(alias.name for alias in node.names))
        elif isinstance(node, ast.Import):
            yield from (part for alias in node.names for part in alias.name.split("."))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


def test_private_names_of_torch_and_lightning_stay_in_compat():
    nodes = [node for module, tree in TREES.items() if "._compat." not in module for node in ast.walk(tree)]
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {n.attr for n in nodes if isinstance(n, ast.Attribute) and ast.unparse(n.value) == "self"}
    allowed = own | PYTHONS | OTHER_LIBRARIES | NO_NAMES
    found = {
        (module, name)
        for module, tree in TREES.items()
        for name in private_names(tree)
        if "._compat." not in module and re.fullmatch(r"_(?!lightning_mp)[A-Za-z]\w*", name) and name not in allowed
    }
    assert not found


@pytest.mark.parametrize("package", sorted({module.rpartition(".")[0] for module in TREES}))
def test_every_package_is_installed(package):
    assert package in tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
