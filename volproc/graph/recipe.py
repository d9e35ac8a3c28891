"""Recipes: readable JSON for parameters, inputs and users' code, and the differences between two."""

from __future__ import annotations

import ast
import dis
import importlib.util
import json
import math
import os
import re
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from volproc.graph.result import Result
from volproc.graph.syntax import code_digest, digest, nested, tree_digest

_READABLE = 2000  # characters; a longer part of a recipe is replaced by its digest
_PASSWORD = re.compile(r"(?<=://)([^/:@\s]*):[^\s]*@")
_OURS = ("volproc", *sys.stdlib_module_names)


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


def _note(module: str | None, *names: str) -> None:
    if module is not None and (used := _USED.get()) is not None:
        used.names.setdefault(module, set()).update(names)


def describe(values: Mapping[str, Any], *, captured: bool = False) -> dict[str, Any]:
    """JSON that is the same in every process for equal values, and differs for others."""
    describer = _Describer(captured)
    return {key: describer.describe(value) for key, value in values.items()}


def differences(old: Any, new: Any, where: str = "") -> list[str]:
    """One line for each place where two recipes differ."""
    if isinstance(old, dict) and isinstance(new, dict):
        if (
            "id" in old
            and "id" in new
            and (old["id"], old.get("revision")) != (new["id"], new.get("revision"))
        ):
            return [f"{where}: it is not the one used before, or has been made anew"]
        return [
            line
            for key in {**old, **new}
            for line in differences(old.get(key), new.get(key), f"{where}.{key}".lstrip("."))
        ]
    return [] if old == new else [f"{where}: {_brief(old)} -> {_brief(new)}"]


def _brief(value: Any) -> str:
    text = "none" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 70 else f"{text[:67]}..."


def _installed(file: str) -> bool:
    """Whether a file is a library's, and not the user's own."""
    libraries = (sysconfig.get_path("stdlib"), "<frozen", str(Path(__file__).parents[1]) + os.sep)
    return file.startswith(libraries) or not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


def is_users(module_name: str | None) -> bool:
    """Whether a module is the user's. Notebooks and scripts may have no file."""
    module = sys.modules.get(module_name or "")
    file = getattr(module, "__file__", None)
    if module is None or module_name == "__main__":
        return True
    return file is not None and not _installed(file)


def _name(thing: Any) -> str:
    """The package and name. Libraries move things between their private modules."""
    return f"{(getattr(thing, '__module__', None) or '').partition('.')[0]}.{thing.__name__}".lstrip(".")


def _outermost(thing: Any) -> str:
    return thing.__qualname__.partition(".")[0]


class _Describer:
    def __init__(self, captured: bool = False) -> None:
        self._seen: dict[tuple[int, bool], tuple[Any, Any]] = {}  # holds the values, so ids stay unique
        self._captured = captured

    def describe(self, value: Any) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if isinstance(value, str):
            # Recipes travel with outputs, and text that code captures may be a secret.
            return f"text {digest(value)}" if self._captured else _PASSWORD.sub(r"\1@", value)
        if value is None or type(value) in (bool, int):
            return value
        if type(value) is float:
            return value if math.isfinite(value) else repr(value)
        key = id(value), self._captured
        if key not in self._seen:
            self._seen[key] = value, "itself"
            described = self._compound(value)
            text = json.dumps(described, sort_keys=True)
            self._seen[key] = value, described if len(text) <= _READABLE else f"digest {digest(text)}"
        return self._seen[key][1]

    def _compound(self, value: Any) -> Any:
        if isinstance(value, Result):
            return _Describer().describe(value.identity())
        if isinstance(value, dict):
            return {self._key(key): self.describe(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.describe(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted((self.describe(item) for item in value), key=json.dumps)
        if isinstance(value, bytes | bytearray):
            return f"bytes {digest(value)}"
        if isinstance(value, np.dtype):
            return str(value)
        if isinstance(value, np.ndarray) and type(value) is not np.ma.MaskedArray:
            if value.dtype.hasobject:
                return self.describe(value.tolist())
            return f"{value.dtype} {value.shape} {digest(np.ascontiguousarray(value).ravel().view(np.uint8))}"
        if isinstance(value, ModuleType):
            return f"module {value.__name__}"
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, MethodType):
            return {"method": self.describe(value.__func__), "of": self.describe(value.__self__)}
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, property):
            return self.describe(value.fget)
        if callable(value) and hasattr(value, "__wrapped__"):  # cached, compiled and static functions
            return self.describe(value.__wrapped__)
        return self._object(value)

    def _key(self, key: Any) -> str:
        return key if isinstance(key, str) else json.dumps(self.describe(key))

    def _hidden(self, values: Any) -> Any:
        before, self._captured = self._captured, True
        try:
            return self.describe(values)
        finally:
            self._captured = before

    def _function(self, function: FunctionType) -> Any:
        code = function.__code__
        uses: dict[str, Any] = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                uses[name] = cell.cell_contents
            except ValueError:  # not yet assigned
                continue
        if _installed(code.co_filename):
            name = _name(function)
            if not is_users(function.__module__) and "<" not in function.__qualname__:
                inner = getattr(getattr(function, "__wrapped__", function), "__code__", code)
                return name if name.partition(".")[0] in _OURS else {"name": name, "code": code_digest(inner)}
            return {"made by": code.co_qualname, "uses": self._hidden(uses)}  # a library's wrapper or closure
        _note(function.__module__, *([] if "<" in function.__qualname__ else [_outermost(function)]))
        uses |= _globals(function)
        for name, value in list(uses.items()):
            uses |= _attributes(name, value, code)
        positional = code.co_varnames[: code.co_argcount]
        uses |= zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False)
        uses |= function.__kwdefaults__ or {}
        described = {"code": code_digest(code), **dict(_imports(code))}
        return described | ({"uses": self._hidden(uses)} if uses else {})

    def _class(self, kind: type) -> Any:
        if not is_users(kind.__module__):
            return _name(kind)
        _note(kind.__module__, *([] if "<" in kind.__qualname__ else [_outermost(kind)]))
        members = {name: member for name, member in vars(kind).items() if _is_written(name, member)}
        return {"bases": self.describe(kind.__bases__), "members": self._hidden(members)}

    def _object(self, value: Any) -> Any:
        if type(value).__module__.partition(".")[0] == "torch" and hasattr(value, "detach"):
            tensor = value.detach().cpu()  # its pickle holds a memory address
            return self.describe((tensor.float() if "bfloat" in str(tensor.dtype) else tensor).numpy())
        try:
            parts = value.__reduce_ex__(4)
        except Exception:  # locks, open files and the like; some may still hold plain attributes
            parts = (None, (), getattr(value, "__dict__", None))
        if isinstance(parts, str):
            return _name(value) if hasattr(value, "__name__") else parts
        maker, arguments, state, items, pairs = (*parts, None, None, None)[:5]
        made = {
            "maker": maker if isinstance(maker, FunctionType) and maker.__module__ != "copyreg" else None,
            "from": [part for part in arguments if part is not type(value)] or None,
            "state": state or None,
            "items": [*(items or ()), *(pairs or ())] or None,
        }
        found = {name: self.describe(part) for name, part in made.items() if part is not None}
        return {"type": self.describe(type(value)), **found}


def _is_written(name: str, member: Any) -> bool:
    """Whether a class's member is the author's, and not added by Python or a dataclass."""
    if not name.startswith("__"):
        return name != "_abc_impl" and type(member).__name__ not in ("member_descriptor", "_tuplegetter")
    code = getattr(member, "__code__", None)
    return code is not None and not _installed(code.co_filename) and "__create_fn__" not in code.co_qualname


def _instructions(code: CodeType, *names: str) -> Iterator[str]:
    return (
        step.argval for part in nested(code) for step in dis.get_instructions(part) if step.opname in names
    )


def _globals(function: FunctionType) -> dict[str, Any]:
    names = _instructions(function.__code__, "LOAD_GLOBAL", "LOAD_NAME")
    # Names that start with @ are pytest's, in rewritten assertions.
    return {n: function.__globals__[n] for n in names if n in function.__globals__ and n[0] != "@"}


def _attributes(name: str, module: Any, code: CodeType) -> dict[str, Any]:
    """What `code` may take from one of the user's modules."""
    if not isinstance(module, ModuleType) or name.count(".") > 4:
        return {}
    if getattr(module, "__file__", None) and not is_users(module.__name__):
        return {}
    if module.__name__.partition(".")[0] in _OURS:
        return {}
    found = {}
    for attribute in set(_instructions(code, "LOAD_ATTR", "LOAD_METHOD")) & vars(module).keys():
        _note(module.__name__, attribute)
        path, value = f"{name}.{attribute}", vars(module)[attribute]
        found |= {path: value} | _attributes(path, value, code)
    return dict(sorted(found.items()))


def _imports(code: CodeType) -> Iterator[tuple[str, str]]:
    """Digests of the user's modules that `code` imports when it runs."""
    for name in _instructions(code, "IMPORT_NAME"):
        top, *inner = name.split(".")
        try:
            spec = importlib.util.find_spec(top)  # which, for a top-level name, imports nothing
        except (ImportError, ValueError):
            continue
        if spec is None or not (spec.origin or "").endswith(".py") or _installed(str(spec.origin)):
            continue
        path = Path(str(spec.origin))
        if inner:
            place = path.parent.joinpath(*inner)
            path = place / "__init__.py" if place.is_dir() else place.with_suffix(".py")
        if path.is_file():
            found = file_syntax(path)
            if (used := _USED.get()) is not None:
                used.files[str(path)] = found
            yield f"import {name}", found


def file_syntax(path: Path) -> str:
    return tree_digest(ast.parse(path.read_bytes()))
