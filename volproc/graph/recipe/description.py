"""Recipes: readable JSON for parameters, inputs and users' code, and the differences between two."""

from __future__ import annotations

import functools
import inspect
import json
import math
import os
import re
import weakref
from collections.abc import Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from volproc.graph.recipe import user_code
from volproc.graph.recipe.syntax import code_digest, digest
from volproc.graph.recipe.user_code import installed, is_users, is_users_module
from volproc.graph.result import Result

_READABLE = 2000  # characters; a longer part of a recipe is replaced by its digest
_PASSWORD = re.compile(r"(?<=://)([^/:@\s]*):[^\s]*@")


def describe(
    values: Mapping[str, Any], owner: object = None, pinned: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """JSON that is the same in every process for equal values, and differs for others.

    `owner` is the operation that they belong to. A value that holds code takes its description from
    `pinned`, if it has one there: a pickle changes the look of code, though not what it does.
    """
    described = {}
    for key, value in values.items():
        describer = _Describer(owner)
        found = describer.describe(value)
        described[key] = pinned.get(key, found) if pinned and describer.met_code else found
    return described


def describe_import(value: Any) -> Any:
    """Something of the user's that each worker imports, without the globals that its code fills in."""
    return _Describer(None, captured=True, lazy=False).describe(value)


def differences(old: Any, new: Any, where: str = "") -> list[str]:
    """One line for each place where two recipes differ."""
    if isinstance(old, dict) and isinstance(new, dict):
        made = [(each.get("id"), each.get("revision")) for each in (old, new) if "revision" in each]
        if len(made) == 2 and made[0] != made[1]:
            return [f"{where}: it is not the one used before, or has been made anew"]
        return [
            line
            for key in {**old, **new}
            for line in differences(old.get(key), new.get(key), f"{where}.{key}".lstrip("."))
        ]
    # 2 is not 2.0, for arithmetic on integer voxels.
    same = json.dumps(old, sort_keys=True) == json.dumps(new, sort_keys=True)
    return [] if same else [f"{where}: {_brief(old)} -> {_brief(new)}"]


def _brief(value: Any) -> str:
    text = "none" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 70 else f"{text[:67]}..."


def _name(thing: Any) -> str:
    """The package and name. Libraries move things between their private modules."""
    return f"{(getattr(thing, '__module__', None) or '').partition('.')[0]}.{thing.__name__}".lstrip(".")


class _Describer:
    def __init__(self, owner: object, *, captured: bool = False, lazy: bool = True) -> None:
        self._seen: dict[tuple[int, bool], tuple[Any, Any]] = {}  # holds the values, so ids stay unique
        self._owner, self._captured, self._lazy = owner, captured, lazy
        self.met_code = False

    def describe(self, value: Any) -> Any:
        if isinstance(value, np.generic):
            if self._captured:  # its type decides that of the voxels which it meets
                return f"{value.dtype} {value}"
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
            if self._owner is not None and value.operation is self._owner:
                return f"its output {os.path.basename(str(value.path))}"
            return _Describer(None).describe(value.identity())
        if isinstance(value, dict):
            described = self._each(value)
            ordered = self._captured and len(value) > 1  # code may go through it
            return described | ({"(order)": digest(json.dumps(list(described)))} if ordered else {})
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
        return self._code(value)

    def _code(self, value: Any) -> Any:
        self.met_code = True
        if isinstance(value, ModuleType):
            return self._module(value)
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, MethodType):
            return {"method": self.describe(value.__func__), "of": self.describe(value.__self__)}
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, property):
            return self.describe(value.fget)
        if isinstance(value, functools.cached_property):
            return self.describe(value.func)
        if isinstance(value, weakref.WeakKeyDictionary):
            return "a cache"
        has_state = isinstance(value, functools.partial | np.vectorize) or is_users(type(value).__module__)
        if callable(value) and hasattr(value, "__wrapped__") and not has_state:
            return self.describe(value.__wrapped__)  # a cached, compiled or static function
        return self._object(value)

    def _key(self, key: Any) -> str:
        return key if isinstance(key, str) else json.dumps(self.describe(key))

    def _each(self, values: Mapping[Any, Any]) -> dict[str, Any]:
        return {self._key(key): self.describe(item) for key, item in values.items()}

    def _hidden(self, values: Mapping[str, Any]) -> Any:
        before, self._captured = self._captured, True
        try:
            return self._each(values)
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
        if installed(code.co_filename):
            name = _name(function)
            if not is_users(function.__module__) and "<" not in function.__qualname__:
                inner = getattr(getattr(function, "__wrapped__", function), "__code__", code)
                ours = name.partition(".")[0] in user_code.OURS
                return name if ours else {"name": name, "code": code_digest(inner)}
            return {"made by": code.co_qualname, "uses": self._hidden(uses)}  # a library's wrapper or closure
        user_code.note(function.__module__, function.__qualname__)
        filled = () if self._lazy else user_code.operands(code, "STORE_GLOBAL")
        uses |= {name: value for name, value in user_code.globals_of(function).items() if name not in filled}
        for name, value in list(uses.items()):
            uses |= user_code.attributes(name, value, code)
        # Of a module that the code names, only what it takes counts.
        uses = {
            name: value.__name__ if isinstance(value, ModuleType) else value for name, value in uses.items()
        }
        positional = code.co_varnames[: code.co_argcount]
        uses |= zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False)
        uses |= function.__kwdefaults__ or {}
        described = {"code": code_digest(code), **user_code.imports(function)}
        return described | ({"uses": self._hidden(uses)} if uses else {})

    def _module(self, module: ModuleType) -> Any:
        if not is_users_module(module):
            return f"module {module.__name__}"
        public = {k: v for k, v in vars(module).items() if k[0] not in "_@" and not isinstance(v, ModuleType)}
        for name in public:
            user_code.note(module.__name__, name)
        return self._hidden(public)

    def _class(self, kind: type) -> Any:
        if not is_users(kind.__module__):
            return _name(kind)
        user_code.note(kind.__module__, kind.__qualname__)
        members = {name: member for name, member in vars(kind).items() if _is_written(name, member)}
        return {"bases": self.describe(kind.__bases__), "members": self._hidden(members)}

    def _object(self, value: Any) -> Any:
        if type(value).__module__.partition(".")[0] == "torch" and hasattr(value, "detach"):
            tensor = value.detach().cpu()  # its pickle holds a memory address
            return self.describe((tensor.float() if "bfloat" in str(tensor.dtype) else tensor).numpy())
        if type(value).__module__.startswith("torch.jit") and hasattr(value, "state_dict"):
            return self._each({"code": digest(getattr(value, "code", "")), **value.state_dict()})
        try:
            parts = value.__reduce_ex__(4)
        except Exception:  # locks, open files and the like; some may still hold plain attributes
            parts = (None, (), getattr(value, "__dict__", None))
        if isinstance(parts, str):
            return _name(value) if hasattr(value, "__name__") else parts
        maker, arguments, state, items, pairs = (*parts, None, None, None)[:5]
        made = {
            "maker": maker if isinstance(maker, FunctionType) and maker.__module__ != "copyreg" else None,
            "from": [part for part in arguments or () if part is not type(value)] or None,
            "items": [*(items or ()), *(pairs or ())] or None,
        }
        found = {name: self.describe(part) for name, part in made.items() if part is not None}
        if isinstance(state, dict):
            cached = (
                n for n in state if isinstance(getattr(type(value), str(n), 0), functools.cached_property)
            )
            found["state"] = self._each(
                {name: state[name] for name in sorted(state.keys() - cached, key=str)}
            )
        else:
            found["state"] = {} if state is None else self.describe(state)
        return {"type": self.describe(type(value)), **found}


def _is_written(name: str, member: Any) -> bool:
    """Whether a class's member is the author's, and not added by Python or a dataclass."""
    if not name.startswith("__"):
        return name != "_abc_impl" and type(member).__name__ not in ("member_descriptor", "_tuplegetter")
    code = getattr(inspect.unwrap(member), "__code__", None)
    return code is not None and not installed(code.co_filename) and "__create_fn__" not in code.co_qualname
