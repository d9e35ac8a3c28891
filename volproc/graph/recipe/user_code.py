"""What the user's code refers to: its globals, the attributes of modules, and what it imports."""

from __future__ import annotations

import ast
import dis
import importlib.machinery
import importlib.util
import os
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from volproc.errors import InputError
from volproc.graph.recipe.syntax import nested, outdated, tree_digest

OURS = ("volproc", *sys.stdlib_module_names)


@dataclass
class Used:
    """The user's code that recipes have looked into, so that workers can check that they have the same."""

    names: dict[str, set[str]] = field(default_factory=dict)  # by module
    files: dict[str, str] = field(default_factory=dict)  # digests of what functions import when they run


_USED: ContextVar[Used | None] = ContextVar("used", default=None)


@contextmanager
def watching() -> Iterator[Used]:
    token = _USED.set(used := Used())
    try:
        yield used
    finally:
        _USED.reset(token)


def note(module: str | None, name: str) -> None:
    """`name` may be qualified. A local one cannot be imported, so it travels whole."""
    if module is not None and "<" not in name and (used := _USED.get()) is not None:
        used.names.setdefault(module, set()).add(name.partition(".")[0])


def installed(file: str) -> bool:
    """Whether a file is a library's, and not the user's own."""
    libraries = (sysconfig.get_path("stdlib"), "<frozen", str(Path(__file__).parents[1]) + os.sep)
    return file.startswith(libraries) or not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


def is_users(module_name: str | None) -> bool:
    """Whether a module is the user's. Notebooks and scripts may have no file."""
    module = sys.modules.get(module_name or "")
    file = getattr(module, "__file__", None)
    if module is None or module_name == "__main__":
        return True
    return file is not None and not installed(file)


def is_users_module(value: Any) -> bool:
    if not isinstance(value, ModuleType) or value.__name__.partition(".")[0] in OURS:
        return False
    return not (file := getattr(value, "__file__", None)) or not installed(file)


def operands(code: CodeType, *operations: str) -> list[str]:
    steps = (step for part in nested(code) for step in dis.get_instructions(part))
    return [step.argval for step in steps if step.opname in operations]


def globals_of(function: FunctionType) -> dict[str, Any]:
    names = operands(function.__code__, "LOAD_GLOBAL", "LOAD_NAME")
    # Names that start with @ are pytest's, in rewritten assertions.
    return {n: function.__globals__[n] for n in names if n in function.__globals__ and n[0] != "@"}


def attributes(name: str, owner: Any, code: CodeType) -> dict[str, Any]:
    """What `code` may take from one of the user's modules, or from the attributes of a function."""
    if name.count(".") > 4 or not (isinstance(owner, FunctionType) or is_users_module(owner)):
        return {}
    taken = set(operands(code, "LOAD_ATTR", "LOAD_METHOD")) & vars(owner).keys()
    found: dict[str, Any] = {}
    for attribute in sorted(taken - set(operands(code, "STORE_ATTR"))):
        if isinstance(owner, ModuleType):
            note(owner.__name__, attribute)
        path, value = f"{name}.{attribute}", vars(owner)[attribute]
        found |= {path: value} | attributes(path, value, code)
    return found


def imports(function: FunctionType) -> dict[str, str]:
    """Digests of the user's modules that a function imports when it runs, and of all that they import."""
    pending, found = [], {}
    for part in nested(function.__code__):
        steps = [step for step in dis.get_instructions(part) if step.opname != "EXTENDED_ARG"]
        for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                package = function.__globals__.get("__package__")
                pending += _named(step.argval, members.argval or (), level.argval, package)
    while pending:
        if (name := pending.pop()) in found or (path := _source(name)) is None:
            continue
        _require_current(name, path)
        tree, package = (
            ast.parse(path.read_bytes()),
            name if path.stem == "__init__" else name.rpartition(".")[0],
        )
        found[name] = tree_digest(tree)
        if (used := _USED.get()) is not None:
            used.files[str(path)] = found[name]
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                pending += [each for alias in node.names for each in _named(alias.name, (), 0, package)]
            elif isinstance(node, ast.ImportFrom):
                pending += _named(
                    node.module or "", [alias.name for alias in node.names], node.level, package
                )
    return {f"import {name}": found[name] for name in sorted(found)}


def _named(module: str, members: Sequence[str], level: int, package: str | None) -> list[str]:
    """All that an import statement may load."""
    try:
        parts = importlib.util.resolve_name("." * level + module, package).split(".")
    except ImportError:
        return []
    return [".".join(parts[: n + 1]) for n in range(len(parts))] + [".".join([*parts, m]) for m in members]


def _source(name: str) -> Path | None:
    top, *inner = name.split(".")
    try:
        spec = None if top in OURS else importlib.util.find_spec(top)  # for a top-level name, imports nothing
    except (ImportError, ValueError):
        return None
    if spec is None:
        return None
    homes = [Path(home, *inner) for home in spec.submodule_search_locations or ()]
    files = [file for home in homes for file in (home / "__init__.py", home.with_suffix(".py"))]
    files = files if inner else [Path(spec.origin or "")]
    return next((f for f in files if f.suffix == ".py" and f.is_file() and not installed(str(f))), None)


def _require_current(name: str, path: Path) -> None:
    """The file stands in the recipe, so it has to be what runs."""
    module = sys.modules.get(name)
    if module is None or type(module.__loader__) is not importlib.machinery.SourceFileLoader:
        return
    codes = [value.__code__ for value in vars(module).values() if isinstance(value, FunctionType)]
    if any(code.co_filename == str(path) and outdated(code) for code in codes):
        raise InputError(f"{path} has been edited since it was imported; reload it, or restart Python")
