"""The plan in a work folder: the operations that workers, `resume` and `audit` load.

It is a pickle, so it is trusted as far as the user's own scripts are. Recipes, not the plan,
decide which blocks stay valid.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import hashlib
import importlib
import importlib.machinery
import io
import os
import pickle
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np
from numpy.typing import NDArray

from volproc.engine.workfolder.folder import WorkFolder
from volproc.engine.workfolder.locate import locate
from volproc.errors import InputError
from volproc.graph.operation import Operation
from volproc.graph.recipe import syntax
from volproc.graph.recipe.description import describe_import, differences
from volproc.graph.recipe.user_code import Used, is_users
from volproc.storage.fs.atomic import replacing, write_bytes
from volproc.version import VERSION

_SPILLED = 2**20  # bytes from which an array gets a file of its own, which workers map and share

# The arguments of the volproc command that is running. They outlast a release, as a pickle may not.
_COMMAND: ContextVar[list[str] | None] = ContextVar("command", default=None)


@contextlib.contextmanager
def made_by(command: list[str] | None) -> Iterator[None]:
    token = _COMMAND.set(command)
    try:
        yield
    finally:
        _COMMAND.reset(token)


@dataclass(frozen=True)
class Operations:
    named: Sequence[Operation]
    all: Sequence[Operation]  # in the driver's order, by which the board numbers them


@dataclass
class Saved:
    pickled: bytes
    about: dict[str, Any]
    arrays: dict[str, NDArray[Any]] = field(default_factory=dict)

    def store(self, folder: WorkFolder, beside: WorkFolder | None) -> None:
        """`beside` is a folder that holds this plan already."""
        home = folder.path / "arrays"
        for file in home.glob("*"):
            if file.name not in self.arrays:
                file.unlink()
        for name, array in self.arrays.items():
            home.mkdir(exist_ok=True)
            if beside is not None:
                with contextlib.suppress(OSError):
                    os.link(beside.path / "arrays" / name, home / name)
            if not (home / name).exists():
                with replacing(home / name) as stream:
                    np.save(stream, array)
        write_bytes(folder.path / "plan.pickle", self.pickled)
        folder.write("plan", **self.about)


def dumps(plan: Operations, used: Used, settings: Any, *, required: bool) -> Saved:
    """Pickle operations. Unless it is `required`, what cannot be pickled only rules out `resume`."""
    imported = {module for module in used.names if is_users(module) and _importable(module)}
    about = {
        "volproc": fingerprint(),
        "python": list(sys.version_info[:2]),
        "path": [os.path.abspath(entry) for entry in sys.path],
        "cwd": os.getcwd(),
        "command": _COMMAND.get(),
        "settings": settings,
        "outputs": [path for operation in plan.all for path in operation.destination.paths],
        "names": {module: _described(module, used.names[module]) for module in sorted(imported)},
        "files": used.files,
        "syntax": syntax.KNOWN,
    }
    stream = io.BytesIO()
    pickler = _Pickler(stream)
    try:
        with pickler.registered:
            pickler.dump(plan)
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
        if required:
            raise InputError(
                f"the operations cannot be sent to workers ({problem}); "
                "have your function open files and connections itself, or use workers=0"
            ) from error
        return Saved(b"", about | {"problem": problem})
    return Saved(stream.getvalue(), about, pickler.arrays)


def load(folder: WorkFolder) -> Operations:
    about = folder.read("plan")
    if about is None or "problem" in about:
        why = f"could not be saved ({about['problem']})" if about else "is gone"
        raise InputError(f"the plan in {folder.path} {why}; run the script or command again")
    if about["python"] != list(sys.version_info[:2]):
        python = ".".join(map(str, about["python"]))
        raise InputError(f"the plan in {folder.path} needs Python {python}, as the run that made it had")
    # Ahead of ours, so that the user's modules are those of the driver.
    sys.path[:0] = [entry for entry in about["path"] if entry not in sys.path and not _library(entry)]
    sys.path += [entry for entry in about["path"] if entry not in sys.path]
    syntax.KNOWN.update(about["syntax"])
    with open(folder.path / "plan.pickle", "rb") as stream:
        plan = _Unpickler(stream, folder.path / "arrays").load()
    for operation in plan.all:
        operation.record = None
    return plan


def load_for_user(folder: WorkFolder) -> Operations:
    """The plan, for a run or an audit of its own."""
    try:
        plan = load(folder)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"the plan in {folder.path} does not load ({type(error).__name__}: {error}); "
            "run the script again, which keeps its finished blocks"
        ) from error
    with contextlib.suppress(InputError):  # if the user's modules have changed, the recipes will show how
        require_same_code(folder)
        for operation in plan.all:
            operation.pinned = operation.drawn
    return plan


def load_operation(out: str | os.PathLike[str], workdir: str | None = None) -> Operation:
    """The operation that made `out`."""
    place = locate(out, workdir)[0]
    for operation in load_for_user(place.folder).all:
        if place.path in operation.destination.paths and operation.name == place.record.operation:
            return operation
    raise InputError(f"{place.path} has been moved since it was made; its plan names another place")


def require_same_code(folder: WorkFolder) -> None:
    """Raise unless this process has the user's code that the driver has. Call `load` first."""
    about = folder.read("plan") or {}
    for module, names in about["names"].items():
        if changes := differences(names, _described(module, names), module):
            raise InputError(
                f"this worker's code differs from the driver's: {changes[0]}. "
                "Workers import your modules afresh; if the difference is harmless, give version="
            )
    for file, digest in about["files"].items():
        if not os.path.exists(file) or syntax.tree_digest(ast.parse(Path(file).read_bytes())) != digest:
            raise InputError(f"this worker's code differs from the driver's: {file} has changed")


def remove(folder: WorkFolder, *, whole: bool) -> None:
    shutil.rmtree(folder.path / "arrays", ignore_errors=True)
    for name in ("plan.json", "plan.pickle") if whole else ():
        (folder.path / name).unlink(missing_ok=True)


@functools.cache
def fingerprint() -> str:
    """The version of volproc, with a digest of its source: two checkouts may share a version."""
    home, digest = Path(__file__).parents[1], hashlib.sha256()
    for file in sorted(home.rglob("*.py")):
        digest.update(file.read_bytes())
    return f"{VERSION} ({digest.hexdigest()[:12]})"


def _described(module: str, names: Any) -> dict[str, Any]:
    found = vars(importlib.import_module(module))
    return {name: describe_import(found.get(name)) for name in sorted(names)}


def _library(entry: str) -> bool:
    return any(part.startswith("python3") for part in Path(entry).parts[-2:])


def _importable(name: str) -> bool:
    """Whether a worker that imports the module gets the code that is loaded here."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if name == "__main__" or spec is None or type(spec.loader) is not importlib.machinery.SourceFileLoader:
        return False
    top = name.partition(".")[0]
    finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
    found = next(filter(None, (finder.find_spec(top, None) for finder in finders)), None)
    places = found and [found.origin, *(found.submodule_search_locations or ())]
    return any(place and str(spec.origin).startswith(place) for place in places or ())


class _Pickler(cloudpickle.Pickler):
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.arrays: dict[str, NDArray[Any]] = {}
        self.registered = contextlib.ExitStack()
        self._modules = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
        self._names: dict[int, tuple[str, object]] = {}  # holds the arrays, so ids stay unique

    def reducer_override(self, value: Any) -> Any:
        """Send whole the code of a module that workers could not import."""
        if isinstance(value, FunctionType | type | ModuleType):
            name = value.__name__ if isinstance(value, ModuleType) else value.__module__
            if name not in self._modules and getattr(module := sys.modules.get(name), "__file__", None):
                self._modules.add(name)
                if is_users(name) and not _importable(name):
                    cloudpickle.register_pickle_by_value(module)
                    self.registered.callback(cloudpickle.unregister_pickle_by_value, module)
        # cloudpickle would look for a script's cached function by name, and trip over a property's lock.
        if isinstance(value, functools._lru_cache_wrapper) and is_users(value.__module__):
            if not _importable(value.__module__):
                return _cached, (value.__wrapped__, value.cache_parameters())
        elif isinstance(value, functools.cached_property):
            return type(value), (value.func,), {"attrname": value.attrname}
        return super().reducer_override(value)

    def persistent_id(self, value: Any) -> str | None:
        if type(value) not in (np.ndarray, np.memmap) or value.nbytes < _SPILLED or value.dtype.hasobject:
            return None
        if id(value) not in self._names:
            digest = hashlib.sha256(f"{value.dtype} {value.shape}".encode())
            for part in value if value.ndim > 1 and len(value) < 10_000 else [value]:
                digest.update(np.ascontiguousarray(part).view(np.uint8).data)
            self._names[id(value)] = f"{digest.hexdigest()[:24]}.npy", value
        name = self._names[id(value)][0]
        self.arrays[name] = value
        return name


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: Any, arrays: Path) -> None:
        super().__init__(stream)
        self._arrays = arrays

    def persistent_load(self, name: str) -> NDArray[Any]:
        if not (self._arrays / name).exists():
            raise InputError(f"the plan's arrays in {self._arrays} have been cleaned away")
        return np.load(self._arrays / name, mmap_mode="c").view(np.ndarray)
