"""The saved plan: the operations of a run, which workers and the commands load from the work folder.

plan.pickle holds the operations. It names volproc's modules, so only the very same volproc may load it,
and it must be trusted like a script. plan.json says which volproc that is, and holds the command and the
options of the run, which every later release can read.

No block depends on the plan: the recipes decide which blocks stay valid. So a run may always replace it.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import hashlib
import importlib
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import volproc
from volproc.engine.workfolder import pickling, settings
from volproc.engine.workfolder.folder import WorkFolder
from volproc.engine.workfolder.locate import Location
from volproc.errors import InputError
from volproc.graph import run_state
from volproc.graph.operation import Operation
from volproc.graph.recipe import syntax
from volproc.graph.recipe.comparison import differences
from volproc.graph.recipe.description import describe_imported
from volproc.graph.recipe.user_code import is_user_module_name
from volproc.storage.fs.atomic import replacing, write_bytes
from volproc.storage.manifest import Recipe, new_token
from volproc.version import VERSION

PICKLE_FILE = "plan.pickle"
ARRAYS_FOLDER = "arrays"
_PLAN_FILES = (PICKLE_FILE, "plan.json")
_RUN_AGAIN = "run the script again, which keeps its finished blocks and renews the plan"

_command: ContextVar[list[str] | None] = ContextVar("command", default=None)


@dataclass(frozen=True)
class SavedPlan:
    """The content of plan.pickle."""

    named: Sequence[Operation]  # the operations of the results that the user named
    operations: Sequence[Operation]  # all, in the driver's order, by which the board numbers them
    recipes: dict[Operation, Recipe] = field(default_factory=dict)  # as they were before pickling

    def activate(self) -> contextlib.AbstractContextManager[run_state.RunState]:
        """Return a context in which the operations have the recipes that they had before pickling."""
        return run_state.activate(run_state.RunState(saved_recipes=self.recipes))

    def operation_at(self, location: Location) -> Operation:
        """Return the operation that makes the output at `location`."""
        for operation in self.operations:
            writes_it = any(output.path == location.path for output in operation.outputs)
            if writes_it and operation.name == location.manifest.operation:
                return operation
        raise InputError(f"{location.path} has been moved since it was made; run its script or command again")


@dataclass(frozen=True)
class PickledPlan:
    """The files of a saved plan, ready to be stored in each work folder of a run."""

    pickled: bytes
    about: dict[str, Any]  # the content of plan.json
    arrays: dict[str, NDArray[Any]] = field(default_factory=dict)  # by file name

    def store(self, folder: WorkFolder, beside: WorkFolder | None) -> None:
        """Store the plan in `folder`. If `beside` holds it already, its files are linked from there."""
        arrays_folder = folder.path / ARRAYS_FOLDER
        for file in arrays_folder.glob("*"):
            if file.name not in self.arrays:
                file.unlink()
        for name, array in self.arrays.items():
            arrays_folder.mkdir(exist_ok=True)
            file = arrays_folder / name
            if beside is not None:
                with contextlib.suppress(OSError):  # the two may be on different file systems
                    os.link(beside.path / ARRAYS_FOLDER / name, file)
            if not file.exists():
                with replacing(file) as stream:
                    np.save(stream, array)
        if beside is None or not all(_link(beside.path / name, folder.path / name) for name in _PLAN_FILES):
            self.store_without_arrays(folder)

    def store_without_arrays(self, folder: WorkFolder) -> None:
        """Store the plan of a finished output. Its arrays are there already, unless the user removed them."""
        write_bytes(folder.path / PICKLE_FILE, self.pickled)
        folder.write("plan", **self.about)


def _link(source: Path, target: Path) -> bool:
    """Replace `target` by a hard link, and return whether that worked. A plan grows with its outputs."""
    temporary = target.with_name(f".{target.name}.{new_token()[:8]}")
    try:
        os.link(source, temporary)
        temporary.replace(target)
    except OSError:  # the two may be on different file systems
        return False
    finally:
        temporary.unlink(missing_ok=True)
    return True


@contextlib.contextmanager
def made_by(command: list[str] | None) -> Iterator[None]:
    """Have the plans of the runs in this `with` block store the arguments of a volproc command."""
    token = _command.set(command)
    try:
        yield
    finally:
        _command.reset(token)


def pickle_plan(plan: SavedPlan, options: dict[str, Any], *, required: bool) -> PickledPlan:
    """Pickle the plan of a run with these `options`.

    The pickle is `required` if the run has workers. If it is not, a failure only rules out `resume` and
    `audit`.
    """
    state = run_state.current()
    imported_names = {
        module_name: set(names)
        for module_name, names in sorted(state.user_names.items())
        if is_user_module_name(module_name) and pickling.is_importable(module_name)
    }
    imported_files = dict(state.user_files)
    about = {
        "volproc": fingerprint(),
        "python": _python_version(),
        "path": [os.path.abspath(entry) for entry in sys.path],
        "cwd": os.getcwd(),
        "command": _command.get(),
        "settings": settings.to_json(options),
        "outputs": [output.path for operation in plan.operations for output in operation.outputs],
        # By these three, a process that loads the plan checks that it has the same code of the user's.
        "names": {module: _describe_module(module, names) for module, names in imported_names.items()},
        "files": imported_files,
        "syntax": syntax.SOURCE_DIGESTS,
    }
    try:
        pickled, arrays = pickling.dumps(plan)
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
        if required:
            raise InputError(
                f"the operations cannot be sent to workers ({problem}); "
                "have your function open files and connections itself, or use workers=0"
            ) from error
        return PickledPlan(b"", about | {"problem": problem})
    return PickledPlan(pickled, about, arrays)


def is_loadable(folder: WorkFolder, output: str | None = None) -> bool:
    """Return whether this process may load the folder's plan, and whether that makes the path `output`."""
    try:
        about = folder.read("plan")
    except (InputError, OSError):
        return False
    if about is None or _why_outdated(about) is not None:
        return False
    return output is None or output in about["outputs"]


def load(folder: WorkFolder) -> SavedPlan:
    """Load the plan, with the user's modules on `sys.path` as the driver had them."""
    about = folder.read("plan")
    if about is None:
        raise InputError(f"the plan in {folder.path} is gone; run the script or command again")
    if "problem" in about:
        raise InputError(
            f"the plan in {folder.path} could not be saved ({about['problem']}); "
            "run the script or command again"
        )
    why_outdated = _why_outdated(about)
    if why_outdated is not None:
        raise InputError(f"the plan in {folder.path} {why_outdated}; {_RUN_AGAIN}")
    # The user's folders go first, so that their modules are the driver's. Our own libraries still win.
    missing = [entry for entry in about["path"] if entry not in sys.path]
    sys.path[:0] = [entry for entry in missing if not _holds_libraries(entry)]
    sys.path += [entry for entry in missing if _holds_libraries(entry)]
    syntax.SOURCE_DIGESTS.update(about["syntax"])
    plan: SavedPlan = pickling.load(folder.path / PICKLE_FILE, folder.path / ARRAYS_FOLDER)
    for operation in plan.operations:
        operation.forget_finished()
    return plan


def load_for_command(folder: WorkFolder) -> SavedPlan:
    """Load the plan for `resume`, `audit` or `report`, where the user's code may have changed since."""
    try:
        plan = load(folder)
    except InputError:
        raise
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
        raise InputError(f"the plan in {folder.path} does not load ({problem}); {_RUN_AGAIN}") from error
    try:
        require_same_code(folder)
    except InputError:
        return replace(plan, recipes={})  # the recipes are made anew, and will show what has changed
    return plan


def require_same_code(folder: WorkFolder) -> None:
    """Raise an error unless this process has the same code of the user's as the driver. Call `load` first."""
    about = folder.read("plan") or {}
    for module_name, described in about["names"].items():
        changes = differences(described, _describe_module(module_name, described), module_name)
        if changes:
            raise InputError(
                f"this worker's code differs from the driver's: {changes[0]}. "
                "Workers import your modules afresh; if the difference is harmless, give version="
            )
    for file, digest in about["files"].items():
        if not os.path.exists(file) or syntax.tree_digest(ast.parse(Path(file).read_bytes())) != digest:
            raise InputError(f"this worker's code differs from the driver's: {file} has changed")


@functools.cache
def fingerprint() -> str:
    """Return the version of volproc with a digest of its source, since two checkouts may share a version."""
    digest = hashlib.sha256()
    for file in sorted(Path(volproc.__file__).parent.rglob("*.py")):
        digest.update(file.read_bytes())
    return f"{VERSION} ({digest.hexdigest()[:12]})"


def _why_outdated(about: dict[str, Any]) -> str | None:
    if about["volproc"] != fingerprint():
        return f"was saved by volproc {about['volproc']}, and this is {fingerprint()}"
    if about["python"] != _python_version():
        return f"needs Python {'.'.join(map(str, about['python']))}, as the run that made it had"
    return None


def _python_version() -> list[int]:
    return list(sys.version_info[:2])


def _describe_module(module_name: str, names: Iterable[str]) -> dict[str, Any]:
    members = vars(importlib.import_module(module_name))
    return {name: describe_imported(members.get(name)) for name in sorted(names)}


def _holds_libraries(path_entry: str) -> bool:
    """Return whether an entry of `sys.path` is like lib/python3.11 or lib/python3.11/site-packages."""
    return any(part.startswith("python3") for part in Path(path_entry).parts[-2:])
