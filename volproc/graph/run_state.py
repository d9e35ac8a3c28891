"""What one run knows about the operations that it computes.

Properties such as `Volume.shape` depend on the run: a fused volume has no final shape while the run is
replacing its layout. So the state is made current for the length of a run, and the graph looks it up.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from volproc.storage.fs.file_state import FileState
from volproc.storage.manifest import Manifest, Recipe


@dataclass
class RunState:
    """The first four mappings are by operation."""

    # The manifest that each output has in this run. It may be decided and not yet stored.
    manifests: dict[Any, Manifest] = field(default_factory=dict)
    # Where each work folder is. None means beside the output.
    workdirs: dict[Any, str | None] = field(default_factory=dict)
    # For operations from a saved plan: their recipes before they were pickled. See `describe`.
    saved_recipes: dict[Any, Recipe] = field(default_factory=dict)
    # The results that a recipe refers to, by the name of their stage and by their key in its recipe.
    results_read: dict[Any, dict[str, dict[str, Any]]] = field(default_factory=dict)
    # By operation: the stored recipe that this run goes on from. None if the output is new or replaced.
    earlier_recipes: dict[Any, Recipe | None] = field(default_factory=dict)
    # By result: its files, as this run first saw them. None for a result whose files need no check.
    file_states: dict[Any, FileState | None] = field(default_factory=dict)
    # By `FileState.key`: the digests of the files that this run or an earlier one has read.
    file_contents: dict[str, list[str]] = field(default_factory=dict)
    # How much of those files the driver has read itself.
    bytes_digested: int = 0
    files_digested: int = 0
    # By origin and level. Taking an identity reads voxels, so a run takes each only once.
    input_identities: dict[tuple[Any, int], dict[str, Any]] = field(default_factory=dict)
    # The user's code that recipes have looked into: names by module, and the digests of imported files.
    user_names: dict[str, set[str]] = field(default_factory=dict)
    user_files: dict[str, str] = field(default_factory=dict)
    # The stores that recipes refer to, which include those that only the user's code reads.
    paths_in_recipes: set[str] = field(default_factory=set)
    # Whether the run has several operations of one kind, and the last thing that `loaded_once` gave them.
    has_alike_operations: bool = False
    loaded: dict[Hashable, Any] = field(default_factory=dict)


_current: ContextVar[RunState | None] = ContextVar("run_state", default=None)
_of_this_worker: RunState | None = None
_runs_ended = 0


def current() -> RunState:
    """Return the state of the run that is going on. Outside a run, return an empty one."""
    return _current.get() or _of_this_worker or RunState()


@contextmanager
def activate(state: RunState) -> Iterator[RunState]:
    """Make `state` current in this thread, until the `with` block ends."""
    global _runs_ended
    token = _current.set(state)
    try:
        yield state
    finally:
        _current.reset(token)
        _runs_ended += 1


def note_operations(operations: Sequence[Any]) -> None:
    """Tell the current run which operations it has."""
    current().has_alike_operations = len({each.name for each in operations}) < len(operations)


def loaded_once(key: Hashable, load: Callable[[], Any]) -> Any:
    """Return the result of `load`, such as a network. A run of many images keeps it until `key` changes."""
    state = current()
    if not state.has_alike_operations:
        return load()  # so that it is freed with its stage
    if key not in state.loaded:
        state.loaded.clear()
        state.loaded[key] = load()
    return state.loaded[key]


def runs_ended() -> int:
    """Return a number that grows whenever a run ends in this process, and so may have changed outputs."""
    return _runs_ended


def activate_for_process(state: RunState) -> None:
    """Make `state` current in all threads for good. This is for a worker, which serves only one run."""
    global _of_this_worker
    _of_this_worker = state


def for_new_run() -> RunState:
    """Return the state that a run starts with. It keeps the recipes of a plan that is being resumed."""
    return RunState(saved_recipes=current().saved_recipes)
