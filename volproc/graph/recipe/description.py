"""Describing parameters, inputs and the user's code as readable JSON.

Equal values get the same description in every process, and other values get another. Descriptions are
stored in outputs, so the keys and texts in this module must not change. What release 0.1.0 overlooked is
therefore described apart, as *details*, which are compared only if the stored recipe has them.
"""

from __future__ import annotations

import dataclasses
import functools
import gc
import inspect
import json
import math
import os
import re
import weakref
from collections import defaultdict
from collections.abc import ItemsView, Iterator, KeysView, Mapping, ValuesView
from contextlib import contextmanager
from types import FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np

from volproc.graph import run_state
from volproc.graph.recipe import built_state, user_code
from volproc.graph.recipe.comparison import ANNOTATIONS, DETAILS
from volproc.graph.recipe.syntax import code_digest, digest
from volproc.graph.recipe.user_code import is_library_file, is_user_module, is_user_module_name
from volproc.graph.result import Result
from volproc.storage.readers.objects import stores_of_array

_LONGEST_DESCRIPTION = 2000  # characters; a longer part of a recipe is replaced by its digest
_PASSWORD_IN_URL = re.compile(r"(?<=://)([^/:@\s]*):[^\s]*@")


def describe(
    values: Mapping[str, Any],
    owner: object = None,
    saved: Mapping[str, Any] | None = None,
    results_read: dict[str, Result] | None = None,
) -> dict[str, Any]:
    """Return the description of each of `values`, which belong to the operation `owner`.

    Pickling changes how code looks, though not what it does. So for an operation from a saved plan, a
    value that holds code keeps the description that it has in `saved`.

    The inputs that the values hold are put into `results_read`, each under the key of its value and, from
    the second on, its number there.
    """
    described = {}
    details = {}
    for key, value in values.items():
        describer = _Describer(owner)
        with_details = describer.describe_with_details(value)
        if describer.found_code and saved and key in saved:
            with_details = saved[key], saved[DETAILS].get(key)
        elif describer.found_code:
            with_details = built_state.without_built_state(with_details)
        described[key], details[key] = with_details
        if results_read is not None:
            for number, result in enumerate(describer.results_met):
                results_read[f"{key} #{number + 1}" if number else key] = result
    return described | {DETAILS: {key: each for key, each in details.items() if each}}


@contextmanager
def ignoring_built_state(values: Mapping[str, Any], owner: object) -> Iterator[None]:
    """Have the code among `values` keep its description, whatever it builds during the `with` block."""
    before = {}
    for key, value in values.items():
        describer = _Describer(owner)
        with_details = describer.describe_with_details(value)
        if describer.found_code:
            before[key] = built_state.without_built_state(with_details)
    try:
        yield
    finally:
        for key in before:
            built_state.remember(before[key], _Describer(owner).describe_with_details(values[key]))


def describe_imported(value: Any) -> Any:
    """Describe something in a user's module that each worker imports for itself.

    Globals that its code assigns are left out, since they are not yet filled in a new process.
    """
    return _Describer(None, captured=True, skip_assigned_globals=True).describe(value)


class _Describer:
    """Describes one value, with all that it refers to.

    A value is *captured* if it is reached through the user's code, as a closure, global or default, and
    was not given as an argument. Such values are described more strictly, and never in plain text.
    """

    def __init__(self, owner: object, *, captured: bool = False, skip_assigned_globals: bool = False) -> None:
        self._owner = owner
        self._captured = captured
        self._skip_assigned_globals = skip_assigned_globals
        # By id: the value, so that no other gets its id, and its description.
        self._seen: dict[tuple[int, bool], tuple[Any, Any]] = {}
        self._details: list[tuple[str, Any]] = []  # values that are still to be described, with a label
        self._noted_ids: set[int] = set()
        self.results_met: list[Result] = []
        self.found_code = False

    def describe_with_details(self, value: Any) -> tuple[Any, dict[str, Any]]:
        described = self.describe(value)
        # The details come last, since the order in which values are met can change their descriptions.
        details: dict[str, Any] = {}
        self._captured = True
        while self._details:
            label, detail = self._details.pop(0)
            details[f"{len(details) + 1} {label}"] = self.describe(detail)
        return described, _shortened(details)

    def describe(self, value: Any) -> Any:
        if isinstance(value, np.generic):
            if self._captured:  # its type decides the type of the voxels that it is combined with
                return f"{value.dtype} {value}"
            value = value.item()
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if isinstance(value, str):
            self._note_subclass(value)
            # Recipes travel with outputs, and text that code captures may be a secret.
            return f"text {digest(value)}" if self._captured else _PASSWORD_IN_URL.sub(r"\1@", value)
        if value is None or type(value) in (bool, int):
            return value
        if type(value) is float:
            return value if math.isfinite(value) else repr(value)

        key = (id(value), self._captured)
        if key not in self._seen:
            self._seen[key] = (value, "itself")  # what a value that refers back to this one gets
            self._seen[key] = (value, _shortened(self._describe_data(value)))
        return self._seen[key][1]

    def _describe_data(self, value: Any) -> Any:
        if isinstance(value, Result):
            if self._owner is not None and value.operation is self._owner:
                return f"its output {os.path.basename(str(value.path))}"
            if value.operation is None:
                run_state.current().paths_in_recipes.update(value.stores())
            if value.output_position():  # the outputs of one operation have the same id
                self._details.append((f"output of input {len(self.results_met)}", value.output_position()))
            self.results_met.append(value)
            return _Describer(None).describe(value.identity())
        if isinstance(value, dict | list | tuple | set | frozenset | np.ndarray):
            self._note_subclass(value)
        if isinstance(value, dict):
            described = self._describe_each(value)
            if self._captured and len(value) > 1:  # code may loop over it, so its order counts
                described["(order)"] = digest(json.dumps(list(described)))
            return described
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
            content = np.ascontiguousarray(value).ravel().view(np.uint8)
            return f"{value.dtype} {value.shape} {digest(content)}"
        return self._describe_code(value)

    def _describe_code(self, value: Any) -> Any:
        self.found_code = True
        if isinstance(value, ModuleType):
            return self._describe_module(value)
        if isinstance(value, FunctionType):
            return self._describe_function(value)
        if isinstance(value, MethodType):
            return {"method": self.describe(value.__func__), "of": self.describe(value.__self__)}
        if isinstance(value, type):
            return self._describe_class(value)
        if isinstance(value, classmethod):
            self._note("class method", value.__func__)
        if isinstance(value, property):
            if value.fset is not None:
                self._note("setter", value.fset)
            return self.describe(value.fget)
        if isinstance(value, functools.cached_property):
            return self.describe(value.func)
        if isinstance(value, weakref.WeakKeyDictionary):
            return "a cache"
        if _only_wraps_a_function(value):
            return self.describe(value.__wrapped__)
        return self._describe_object(value)

    def _note(self, label: str, detail: Any) -> None:
        """Have a value described among the details, once."""
        if id(detail) not in self._noted_ids:
            self._noted_ids.add(id(detail))
            self._details.append((label, detail))

    def _note_subclass(self, value: Any) -> None:
        """Note what a string or container has besides its content, as a NamedTuple has methods."""
        if isinstance(value, defaultdict):
            self._note("default", value.default_factory)
        if is_user_module_name(type(value).__module__):
            self._note(f"class {type(value).__name__}", type(value))
            is_mutable = type(value).__hash__ is None
            if is_mutable and getattr(value, "__dict__", None):
                self._note("attributes", vars(value))

    def _describe_each(self, values: Mapping[Any, Any]) -> dict[str, Any]:
        described = {}
        for key, value in values.items():
            text_key = key if isinstance(key, str) else json.dumps(self.describe(key))
            described[text_key] = self.describe(value)
        return described

    def _describe_captured(self, values: Mapping[str, Any]) -> dict[str, Any]:
        was_captured = self._captured
        self._captured = True
        try:
            return self._describe_each(values)
        finally:
            self._captured = was_captured

    def _describe_function(self, function: FunctionType) -> Any:
        code = function.__code__
        if is_library_file(code.co_filename):
            return self._describe_library_function(function)
        user_code.track(function.__module__, function.__qualname__)
        uses = user_code.values_used_by(function, skip_assigned_globals=self._skip_assigned_globals)
        described: dict[str, Any] = {"code": code_digest(code), **user_code.imported_modules(function)}
        for module in user_code.modules_handed_on(function):
            self._note(f"module {module.__name__}", module)
        for name, value in user_code.named_in_text(function, uses.values()).items():
            if name not in uses:
                self._details.append((f"{function.__qualname__} may look up {name}", value))
        if uses:
            described["uses"] = self._describe_captured(uses)
        return described

    def _describe_library_function(self, function: FunctionType) -> Any:
        code = function.__code__
        made_at_run_time = is_user_module_name(function.__module__) or "<" in function.__qualname__
        if made_at_run_time:  # a wrapper or closure, which may hold a function of the user's
            return {
                "made by": code.co_qualname,
                "uses": self._describe_captured(user_code.closure_of(function)),
            }
        name = _public_name(function)
        if name.partition(".")[0] in user_code.KNOWN_BY_NAME:
            return name
        # A library may have two functions of one name in different modules, so their code tells them apart.
        unwrapped = getattr(function, "__wrapped__", function)
        return {"name": name, "code": code_digest(getattr(unwrapped, "__code__", code))}

    def _describe_module(self, module: ModuleType) -> Any:
        if not is_user_module(module):
            return f"module {module.__name__}"
        members = {}
        for name, member in vars(module).items():
            # Names that start with @ are pytest's, in rewritten assertions.
            if not name.startswith(("_", "@")) and not isinstance(member, ModuleType):
                members[name] = member
                user_code.track(module.__name__, name)
            elif isinstance(member, ModuleType) and member.__name__.startswith(f"{module.__name__}."):
                self._note(f"module {member.__name__}", member)
        return self._describe_captured(members)

    def _describe_class(self, cls: type) -> Any:
        if not is_user_module_name(cls.__module__):
            return _public_name(cls)
        user_code.track(cls.__module__, cls.__qualname__)
        if is_user_module_name(type(cls).__module__):
            self._note("metaclass", type(cls))
        if dataclasses.is_dataclass(cls):
            self._details.append((f"defaults of {cls.__name__}", _field_defaults(cls)))
        constants = {name: member for name, member in vars(cls).items() if _is_dunder_constant(name, member)}
        if constants:
            self._details.append((f"constants of {cls.__name__}", constants))
        members = {name: member for name, member in vars(cls).items() if _is_written_by_hand(name, member)}
        return {"bases": self.describe(cls.__bases__), "members": self._describe_captured(members)}

    def _describe_object(self, value: Any) -> Any:
        """Describe an object by its type and by what pickling it would store."""
        run_state.current().paths_in_recipes.update(stores_of_array(value))
        content = _content_that_pickling_hides(value)
        if content is not None:
            self._details.append((f"content of a {type(value).__name__}", content))
        module_name = type(value).__module__
        package = module_name.partition(".")[0]
        if package == "torch" and hasattr(value, "detach"):
            return self.describe(_tensor_as_array(value))  # its pickle holds a memory address
        if module_name.startswith("torch.jit") and hasattr(value, "state_dict"):
            return self._describe_each({"code": digest(getattr(value, "code", "")), **value.state_dict()})
        try:
            reduced = value.__reduce_ex__(4)
        except Exception:  # locks, open files and the like; some may still hold plain attributes
            reduced = (None, (), getattr(value, "__dict__", None))
        if isinstance(reduced, str):  # it is pickled by name
            return _public_name(value) if hasattr(value, "__name__") else reduced
        maker, arguments, state, list_items, dict_items = (*reduced, None, None, None)[:5]
        # With this method, a class of volproc's keeps the description that it had in earlier releases,
        # however its attributes have changed since.
        if hasattr(type(value), "captured_state") and _is_defined_by_volproc(type(value).captured_state):
            state = value.captured_state()

        described = {}
        if isinstance(maker, FunctionType) and maker.__module__ != "copyreg":
            described["maker"] = self.describe(maker)
        arguments = [argument for argument in arguments or () if argument is not type(value)]
        if arguments:
            described["from"] = self.describe(arguments)
        items = [*(list_items or ()), *(dict_items or ())]
        if items:
            described["items"] = self.describe(items)
        described["state"] = self._describe_state(type(value), state)
        return {"type": self.describe(type(value)), **described}

    def _describe_state(self, cls: type, state: Any) -> Any:
        if state is None:
            return {}
        if not isinstance(state, dict):
            return self.describe(state)
        # Whether a cached property has been computed yet makes no difference to the result.
        names = [
            name for name in state if not isinstance(getattr(cls, str(name), None), functools.cached_property)
        ]
        return self._describe_each({name: state[name] for name in sorted(names, key=str)})


def _shortened(described: Any) -> Any:
    text = json.dumps(described, sort_keys=True)
    return described if len(text) <= _LONGEST_DESCRIPTION else f"digest {digest(text)}"


def _public_name(thing: Any) -> str:
    """Return the package and the name, without the modules between: libraries move things among those."""
    module_name = getattr(thing, "__module__", None) or ""
    package = module_name.partition(".")[0]
    return f"{package}.{thing.__name__}" if package else thing.__name__


def _is_defined_by_volproc(method: Any) -> bool:
    return getattr(method, "__module__", "").startswith("volproc.")


def _only_wraps_a_function(value: Any) -> bool:
    """Return True for a cached, compiled or static function, which adds nothing to the one inside."""
    if not callable(value) or not hasattr(value, "__wrapped__"):
        return False
    has_state = isinstance(value, functools.partial | np.vectorize) or is_user_module_name(
        type(value).__module__
    )
    return not has_state


def _content_that_pickling_hides(value: Any) -> Any:
    """Return what tells an object from others of its type, if its `__reduce_ex__` does not. Else None."""
    if isinstance(value, np.ufunc):
        # Only the garbage collector can reach the function that `np.frompyfunc` was given.
        wrapped = [held for held in gc.get_referents(value) if callable(held)]
        return [value.__name__, *wrapped]
    if isinstance(value, re.Pattern):
        return [value.pattern, value.flags]
    if isinstance(value, MappingProxyType):
        return dict(value)
    if isinstance(value, KeysView | ValuesView | ItemsView):
        return list(value)
    if isinstance(value, memoryview):
        return value.tobytes()
    return None


def _tensor_as_array(tensor: Any) -> Any:
    tensor = tensor.detach().cpu()
    if "bfloat" in str(tensor.dtype):  # numpy has no such type
        tensor = tensor.float()
    return tensor.numpy()


def _field_defaults(cls: Any) -> dict[str, Any]:
    """Return by name the default of each field of a dataclass, or the function that makes it."""
    defaults = {}
    for field in dataclasses.fields(cls):
        for default in (field.default, field.default_factory):
            if default is not dataclasses.MISSING:
                defaults[field.name] = default
    return defaults


def _is_dunder_constant(name: str, member: Any) -> bool:
    """Return whether a member of a class is a number or a text with a name such as `__version__`."""
    is_added_by_python = name in ("__module__", "__qualname__", "__doc__", "__firstlineno__")
    return name.startswith("__") and not is_added_by_python and isinstance(member, int | float | str)


def _is_written_by_hand(name: str, member: Any) -> bool:
    """Return whether a member of a class is its author's, and was not added by Python or a dataclass."""
    if not name.startswith("__"):
        is_field_accessor = type(member).__name__ in ("member_descriptor", "_tuplegetter")
        return name != "_abc_impl" and not is_field_accessor
    code = getattr(inspect.unwrap(member), "__code__", None)
    if code is None or name == ANNOTATIONS:
        return False
    return not is_library_file(code.co_filename) and "__create_fn__" not in code.co_qualname
