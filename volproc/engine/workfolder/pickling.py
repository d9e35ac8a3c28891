"""Pickling operations, with the user's functions and arrays in them, for other processes."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.machinery
import io
import pickle
import sys
from pathlib import Path
from types import FunctionType, ModuleType
from typing import IO, Any

import cloudpickle
import numpy as np
from numpy.typing import NDArray

from volproc.errors import InputError
from volproc.graph.recipe.user_code import is_user_module_name

_LARGE_ARRAY_BYTES = 2**20  # from this size on, an array gets a file of its own, which workers map and share


def dumps(value: Any) -> tuple[bytes, dict[str, NDArray[Any]]]:
    """Return the pickle of `value`, and by file name the large arrays that were left out of it."""
    stream = io.BytesIO()
    pickler = _Pickler(stream)
    with pickler.registrations:
        pickler.dump(value)
    return stream.getvalue(), pickler.arrays


def load(file: Path, arrays: Path) -> Any:
    """Load a pickle from `dumps`, whose large arrays were saved in the folder `arrays`."""
    with open(file, "rb") as stream:
        return _Unpickler(stream, arrays).load()


def is_importable(module_name: str) -> bool:
    """Return whether a worker that imports the module gets the same file that is loaded here."""
    spec = getattr(sys.modules.get(module_name), "__spec__", None)
    if module_name == "__main__" or spec is None:
        return False
    if type(spec.loader) is not importlib.machinery.SourceFileLoader:
        return False
    package = module_name.partition(".")[0]
    for finder in sys.meta_path:
        found = finder.find_spec(package, None) if hasattr(finder, "find_spec") else None
        if found is not None:
            places = [found.origin, *(found.submodule_search_locations or ())]
            return any(str(spec.origin).startswith(place) for place in places if place)
    return False


class _Pickler(cloudpickle.Pickler):
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.arrays: dict[str, NDArray[Any]] = {}
        self.registrations = contextlib.ExitStack()  # undoes what is registered with cloudpickle
        self._seen_modules = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
        # By the id of each array: its file name, and the array itself so that no other gets its id.
        self._file_names: dict[int, tuple[str, object]] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType):
            self._send_whole_unless_importable(value.__name__)
        elif isinstance(value, FunctionType | type):
            self._send_whole_unless_importable(value.__module__)
        elif isinstance(value, functools._lru_cache_wrapper):
            # cloudpickle would store only the name of a cached function, and workers cannot import a script.
            if is_user_module_name(value.__module__) and not is_importable(value.__module__):
                return _cached_function, (value.__wrapped__, value.cache_parameters())
        elif isinstance(value, functools.cached_property):
            # It holds a lock, which cannot be pickled.
            return type(value), (value.func,), {"attrname": value.attrname}
        return super().reducer_override(value)

    def persistent_id(self, value: Any) -> str | None:
        """Return the file name that stands for a large array in the pickle, and None for all else."""
        if type(value) not in (np.ndarray, np.memmap):
            return None
        if value.nbytes < _LARGE_ARRAY_BYTES or value.dtype.hasobject:
            return None
        if id(value) not in self._file_names:
            self._file_names[id(value)] = (_file_name(value), value)
        name, _ = self._file_names[id(value)]
        self.arrays[name] = value
        return name

    def _send_whole_unless_importable(self, module_name: str) -> None:
        """Have the code of a user's module pickled, instead of its name, if workers cannot import it."""
        module = sys.modules.get(module_name)
        if module_name in self._seen_modules or not getattr(module, "__file__", None):
            return
        self._seen_modules.add(module_name)
        if is_user_module_name(module_name) and not is_importable(module_name):
            cloudpickle.register_pickle_by_value(module)
            self.registrations.callback(cloudpickle.unregister_pickle_by_value, module)


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: IO[bytes], arrays: Path) -> None:
        super().__init__(stream)
        self._arrays = arrays

    def persistent_load(self, name: str) -> NDArray[Any]:
        if not (self._arrays / name).exists():
            raise InputError(f"the plan's arrays in {self._arrays} have been cleaned away")
        return np.load(self._arrays / name, mmap_mode="c").view(np.ndarray)


def _cached_function(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _file_name(array: NDArray[Any]) -> str:
    """Return a name from the array's content, so that a resumed run need not save it again."""
    digest = hashlib.sha256(f"{array.dtype} {array.shape}".encode())
    # Plane by plane, an array that is not contiguous is never copied whole.
    has_few_planes = array.ndim > 1 and len(array) < 10_000
    for part in array if has_few_planes else [array]:
        digest.update(np.ascontiguousarray(part).view(np.uint8).data)
    return f"{digest.hexdigest()[:24]}.npy"
