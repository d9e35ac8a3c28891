"""The files of the inputs of an operation: recording their state, and noticing an edit.

A recipe knows an output of volproc only by its id, and a large input only by samples. So the manifest also
holds a `FileState` for each of them. It is recorded once that input is finished, and its contents follow
when the files have been read.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from volproc.graph import run_state
from volproc.graph.result import Result
from volproc.storage.fs.file_state import (
    FileState,
    Listing,
    content_digest,
    current_state,
    key_without,
    pieces,
    why_changed,
)
from volproc.storage.manifest import InputFiles

Entry = dict[str, Any]  # a `FileState` as a manifest holds it

# The driver reads this much itself in one run, since that is quicker than handing it to workers.
_DRIVER_BYTES = 2**26
_DRIVER_FILES = 4000


@dataclass(frozen=True)
class FileCheck:
    """The files of an operation's inputs, compared with those that its manifest has recorded."""

    changes: dict[str, list[str]]  # by the name of each stage whose input was edited: what to tell the user
    unchanged: InputFiles  # the other inputs, with the times that their files have now


def check(operation: object, recorded: InputFiles) -> FileCheck:
    """Compare the finished inputs that are `recorded`. The operation's recipe must have been described."""
    changes = defaultdict(list)
    unchanged: InputFiles = defaultdict(dict)
    for stage_name, key, result in _inputs(operation):
        stored = recorded.get(stage_name, {}).get(key)
        now = _state(result) if stored is not None and _is_finished(result) else None
        if stored is None or now is None:
            continue
        before = FileState(**stored)
        only_mended = (
            before.mendable and key_without(_listing(result), before.mendable) == before.key_of_others
        )
        why = None if only_mended else _why_changed(result, before, now)
        if why is None:
            unchanged[stage_name][key] = _with_known_contents(now).to_json()
        else:
            changes[stage_name].append(f"{result}: {why}")
    return FileCheck(dict(changes), dict(unchanged))


def completed(operation: object, recorded: InputFiles) -> InputFiles:
    """Return `recorded` with the inputs that have been finished since, and the contents that are known."""
    input_files: InputFiles = defaultdict(dict)
    for stage_name, key, result in _inputs(operation):
        stored = recorded.get(stage_name, {}).get(key)
        state = None if stored is None else FileState(**stored)
        if state is None and _is_finished(result):
            state = _state(result)
        if state is not None:
            _read_if_small(_with_known_contents(state), result)
            input_files[stage_name][key] = _with_known_contents(state).to_json()
    return dict(input_files)


def are_settled(operation: object, recorded: InputFiles) -> bool:
    """Return whether each input is recorded with its contents, so that `completed` has nothing to add."""
    return all(
        "contents" in recorded.get(stage_name, {}).get(key, ()) for stage_name, key, _ in _inputs(operation)
    )


def unread(operation: object, recorded: InputFiles) -> Iterator[tuple[FileState, Listing]]:
    """Yield the recorded inputs whose contents are not known yet."""
    for state, result in _recorded_inputs(operation, recorded):
        if state.contents is None and _with_known_contents(state).lacks_contents:
            yield state, _listing(result)


def edited_during_run(operation: object, recorded: InputFiles) -> Result | None:
    """List the recorded inputs afresh, and return one that has been edited, if there is any."""
    distinct = {result: state for state, result in _recorded_inputs(operation, recorded)}
    for result, state in distinct.items():
        if _why_changed(result, state, current_state(_listing(result))):
            return result
    return None


def with_mendable(entry: Entry, result: Result, names: set[str]) -> Entry:
    """Return an input's `entry`, with leave to change the files of these names before the next run."""
    state = FileState(**entry)
    listing = _listing(result)
    if not names or current_state(listing).key != state.key:
        return entry
    return replace(state, mendable=sorted(names), key_of_others=key_without(listing, names)).to_json()


def remember_contents(state: FileState) -> None:
    """Note the contents of some files, so that this run does not read them again."""
    if state.contents is not None:
        run_state.current().file_contents[state.key] = state.contents


def _read_if_small(state: FileState, result: Result) -> None:
    run = run_state.current()
    size = run.bytes_digested + state.size
    count = run.files_digested + state.count
    if not state.lacks_contents or (state.count > 0 and (size > _DRIVER_BYTES or count > _DRIVER_FILES)):
        return
    run.bytes_digested = size
    run.files_digested = count
    remember_contents(state.with_contents([content_digest(piece) for piece in pieces(_listing(result))]))


def _is_finished(result: Result) -> bool:
    if result.operation is None:
        return True
    manifest = run_state.current().manifests.get(result.operation)
    return result.operation.is_finished() if manifest is None else manifest.complete


def _inputs(operation: object) -> Iterator[tuple[str, str, Result]]:
    """Yield the stage, the key and the result of each input in the recipe of `operation`."""
    for stage_name, results in run_state.current().results_read.get(operation, {}).items():
        for key, result in results.items():
            yield stage_name, key, result


def _recorded_inputs(operation: object, recorded: InputFiles) -> Iterator[tuple[FileState, Result]]:
    for stage_name, key, result in _inputs(operation):
        if key in recorded.get(stage_name, {}):
            yield FileState(**recorded[stage_name][key]), result


def _listing(result: Result) -> Listing:
    return result.file_listing() or list


def _state(result: Result) -> FileState | None:
    """Return the state of a result's files. They are listed only once in a run."""
    states = run_state.current().file_states
    if result not in states:
        listing = result.file_listing()
        is_remote = "://" in str(result.path)
        states[result] = None if listing is None or is_remote else current_state(listing)
    return states[result]


def _why_changed(result: Result, before: FileState, now: FileState) -> str | None:
    if before.contents is not None and _with_known_contents(now) == replace(before, times=now.times):
        return None
    why = why_changed(before, now, _listing(result))
    if why is None:
        remember_contents(replace(now, contents=before.contents))
    return why


def _with_known_contents(state: FileState) -> FileState:
    if state.contents is not None:
        return state
    return replace(state, contents=run_state.current().file_contents.get(state.key))
