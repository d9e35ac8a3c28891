"""Finding what the user's code refers to: closures, globals, defaults, and the modules that it imports."""

from __future__ import annotations

import ast
import dis
import importlib.machinery
import importlib.util
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import volproc
from volproc.errors import InputError
from volproc.graph import run_state
from volproc.graph.recipe.syntax import is_outdated, nested_code, tree_digest

KNOWN_BY_NAME = ("volproc", *sys.stdlib_module_names)  # packages whose code is never part of a recipe
_VOLPROC_FOLDER = str(Path(volproc.__file__).parent) + os.sep
_DEEPEST_ATTRIBUTE = 4  # dots in a name such as package.module.function.limit
_LOOKUPS_BY_TEXT = {"globals", "eval", "exec", "__import__", "import_module", "modules"}


def track(module_name: str | None, qualified_name: str) -> None:
    """Note that a member of a module is in use, so that workers can check that they have the same."""
    is_local = "<" in qualified_name  # it cannot be imported, so it is pickled whole and needs no check
    if module_name is not None and not is_local:
        names = run_state.current().user_names.setdefault(module_name, set())
        names.add(qualified_name.partition(".")[0])


# Telling the user's code from that of libraries.


def is_library_file(file: str) -> bool:
    """Return whether a file belongs to Python, to volproc or to an installed library."""
    if file.startswith((sysconfig.get_path("stdlib"), "<frozen", _VOLPROC_FOLDER)):
        return True
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


def is_user_module_name(module_name: str | None) -> bool:
    """Return whether the module of this name is the user's. Notebooks and scripts may have no file."""
    module = sys.modules.get(module_name or "")
    if module is None or module_name == "__main__":
        return True
    file = getattr(module, "__file__", None)
    return file is not None and not is_library_file(file)


def is_user_module(value: Any) -> bool:
    """Return whether `value` is a module of the user's. A folder without `__init__.py` has no file."""
    if not isinstance(value, ModuleType) or value.__name__.partition(".")[0] in KNOWN_BY_NAME:
        return False
    file = getattr(value, "__file__", None)
    return not file or not is_library_file(file)


# The values that a function uses.


def closure_of(function: FunctionType) -> dict[str, Any]:
    """Return the variables that a function takes from the functions around it."""
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable has not been assigned yet
            values[name] = cell.cell_contents
    return values


def values_used_by(function: FunctionType, *, skip_assigned_globals: bool) -> dict[str, Any]:
    """Return by name the closure, globals and defaults of a function, and what it takes from modules."""
    code = function.__code__
    values = closure_of(function)
    skipped = _operands(code, "STORE_GLOBAL") if skip_assigned_globals else []
    for name in _operands(code, "LOAD_GLOBAL", "LOAD_NAME"):
        # Names that start with @ are pytest's, in rewritten assertions.
        if name in function.__globals__ and name not in skipped and not name.startswith("@"):
            values[name] = function.__globals__[name]
    for name, value in list(values.items()):
        values |= _attributes_used(name, value, code)
    for name, value in values.items():
        if isinstance(value, ModuleType):
            values[name] = value.__name__  # of a module, only the attributes that the code uses count

    # Defaults belong to the last of the positional parameters.
    positional = code.co_varnames[: code.co_argcount]
    values |= zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False)
    values |= function.__kwdefaults__ or {}
    return values


def modules_handed_on(function: FunctionType) -> list[ModuleType]:
    """Return the user's modules that a function uses whole, as in `getattr(config, name)` or `f(config)`."""
    variables = function.__globals__ | closure_of(function)
    modules = []
    for code in nested_code(function.__code__):
        loaded: Any = None  # what the instructions so far have left on top of the stack, if that is known
        for instruction in _instructions(code):
            if is_user_module(loaded) and instruction.opname != "STORE_ATTR":
                takes_attribute = instruction.opname in ("LOAD_ATTR", "LOAD_METHOD")
                if takes_attribute and instruction.argval != "__dict__":
                    loaded = vars(loaded).get(instruction.argval)
                    continue
                modules.append(loaded)
            loads_variable = instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
            loaded = variables.get(instruction.argval) if loads_variable else None
    return modules


def named_in_text(function: FunctionType, used_values: Iterable[Any]) -> dict[str, Any]:
    """Return what a function may look up by name, as with `globals()`, `eval` or `importlib`.

    Any word counts that is in one of its strings, or in a string among `used_values`.
    """
    codes = list(nested_code(function.__code__))
    if _LOOKUPS_BY_TEXT.isdisjoint(name for code in codes for name in code.co_names):
        return {}
    constants = [each for code in codes for each in code.co_consts if each is not function.__doc__]
    text = " ".join(each for each in (*constants, *used_values) if isinstance(each, str))
    names = sorted(set(re.findall(r"\w+", text)) & function.__globals__.keys())
    dotted_names = re.findall(r"\w+(?:\.\w+)*", text)
    modules = [module for name in dotted_names for module in _modules_named(name, (), 0, None)]
    return {name: function.__globals__[name] for name in names} | _module_digests(modules)


def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]


def _operands(code: CodeType, *instruction_names: str) -> list[str]:
    """Return the names on which `code`, or code within it, uses these bytecode instructions."""
    instructions = (each for part in nested_code(code) for each in dis.get_instructions(part))
    return [each.argval for each in instructions if each.opname in instruction_names]


def _attributes_used(name: str, owner: Any, code: CodeType) -> dict[str, Any]:
    """Return by dotted name what `code` may take from a user's module, or from a function's attributes."""
    if name.count(".") > _DEEPEST_ATTRIBUTE:
        return {}
    if not isinstance(owner, FunctionType) and not is_user_module(owner):
        return {}
    loaded = set(_operands(code, "LOAD_ATTR", "LOAD_METHOD"))
    assigned = set(_operands(code, "STORE_ATTR"))
    values: dict[str, Any] = {}
    for attribute in sorted((loaded - assigned) & vars(owner).keys()):
        if isinstance(owner, ModuleType):
            track(owner.__name__, attribute)
        dotted_name = f"{name}.{attribute}"
        values[dotted_name] = vars(owner)[attribute]
        values |= _attributes_used(dotted_name, values[dotted_name], code)
    return values


# The modules that a function imports when it runs.


def imported_modules(function: FunctionType) -> dict[str, str]:
    """Return digests of the user's modules that a function imports, and of those that they import."""
    return _module_digests(_imports_in_bytecode(function))


def _module_digests(pending: list[str]) -> dict[str, str]:
    digests = {}
    while pending:
        name = pending.pop()
        file = None if name in digests else _user_source_file(name)
        if file is None:
            continue
        _require_unedited(name, file)
        tree = ast.parse(file.read_bytes())
        digests[name] = tree_digest(tree)
        run_state.current().user_files[str(file)] = digests[name]
        package = name if file.stem == "__init__" else name.rpartition(".")[0]
        pending += _imports_in_tree(tree, package)
    return {f"import {name}": digests[name] for name in sorted(digests)}


def _imports_in_bytecode(function: FunctionType) -> list[str]:
    package = function.__globals__.get("__package__")
    names = []
    for code in nested_code(function.__code__):
        instructions = _instructions(code)
        for position, instruction in enumerate(instructions):
            if instruction.opname == "IMPORT_NAME":
                # The two instructions before it load the number of leading dots, and the members.
                level, members = instructions[position - 2 : position]
                names += _modules_named(instruction.argval, members.argval or (), level.argval, package)
    return names


def _imports_in_tree(tree: ast.AST, package: str) -> list[str]:
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                names += _modules_named(alias.name, (), 0, package)
        elif isinstance(node, ast.ImportFrom):
            members = [alias.name for alias in node.names]
            names += _modules_named(node.module or "", members, node.level, package)
    return names


def _modules_named(module: str, members: Sequence[str], level: int, package: str | None) -> list[str]:
    """Return all that an import statement may load: the module, its parents, and members as submodules."""
    try:
        absolute_name = importlib.util.resolve_name("." * level + module, package)
    except ImportError:
        return []
    parts = absolute_name.split(".")
    with_parents = [".".join(parts[:count]) for count in range(1, len(parts) + 1)]
    return with_parents + [f"{absolute_name}.{member}" for member in members]


def _user_source_file(module_name: str) -> Path | None:
    """Return the source file of a user's module without importing it, or None for any other name."""
    package, *inner = module_name.split(".")
    if package in KNOWN_BY_NAME:
        return None
    try:
        spec = importlib.util.find_spec(package)  # for a top-level name, this imports nothing
    except (ImportError, ValueError):
        return None
    if spec is None:
        return None
    if inner:
        places = [Path(folder, *inner) for folder in spec.submodule_search_locations or ()]
        candidates = [file for place in places for file in (place / "__init__.py", place.with_suffix(".py"))]
    else:
        candidates = [Path(spec.origin or "")]
    for file in candidates:
        if file.suffix == ".py" and file.is_file() and not is_library_file(str(file)):
            return file
    return None


def _require_unedited(module_name: str, file: Path) -> None:
    """The file's digest goes into the recipe, so the file must hold the code that will run."""
    module = sys.modules.get(module_name)
    if module is None or type(module.__loader__) is not importlib.machinery.SourceFileLoader:
        return
    codes = [value.__code__ for value in vars(module).values() if isinstance(value, FunctionType)]
    if any(code.co_filename == str(file) and is_outdated(code) for code in codes):
        raise InputError(f"{file} has been edited since it was imported; reload it, or restart Python")
