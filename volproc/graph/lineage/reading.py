"""Warning the user who reads a result whose inputs have been redone.

A loop may read a volume a million times, so the answer is remembered. It is looked up again after a run in
this process, and from time to time in case another process has redone an input.
"""

from __future__ import annotations

import json
import logging
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from volproc.errors import InputError
from volproc.graph import run_state
from volproc.graph.lineage.sources import REDONE, StoredResult, sources_of, stored_at
from volproc.graph.lineage.versions import version_used
from volproc.graph.lineage.walk import lineage_of, out_of_date_message, redone_inputs
from volproc.graph.recipe.comparison import differences
from volproc.graph.result import Result
from volproc.storage.manifest import Manifest, Recipe

log = logging.getLogger("volproc")

_SHORTEST_PAUSE = 0.2  # seconds between two checks of one result
_PAUSE_PER_CHECK_TIME = 30  # so that even a slow check takes only about 3% of the time


@dataclass(frozen=True)
class _Check:
    out_of_date: bool
    runs_ended: int
    valid_until: float


# This is kept apart from the results, so that it never gets into a plan or a recipe.
_last_checks: WeakKeyDictionary[object, _Check] = WeakKeyDictionary()


def warn_if_out_of_date(result: Result, owner: object, level: int | None = None) -> bool:
    """Return whether inputs of a finished result have been redone, and warn when that is first found.

    Results with the same `owner`, such as the views of a volume, share one warning.
    """
    last = _last_checks.get(owner)
    began = time.monotonic()
    runs_ended = run_state.runs_ended()
    if last is not None and last.runs_ended == runs_ended and began < last.valid_until:
        return last.out_of_date

    redone = _redone_inputs_of(result, level)
    if redone and not (last is not None and last.out_of_date):
        log.warning("%s", out_of_date_message(str(result), redone))
    now = time.monotonic()
    pause = max(_SHORTEST_PAUSE, _PAUSE_PER_CHECK_TIME * (now - began))
    _last_checks[owner] = _Check(bool(redone), runs_ended, now + pause)
    return bool(redone)


def only_inputs_were_redone(
    path: str, stored: Manifest, recipe: Recipe, inputs: Mapping[str, Result]
) -> bool:
    """Return whether the output at `path` would have `recipe`, had its own `inputs` not been redone.

    Such an output can still be read, with a warning. One that was made from other inputs cannot.
    """
    updated = json.dumps(stored.recipe)
    for source in sources_of(StoredResult(path, stored.id, stored), stored.workdir, only_compared=True):
        result = inputs.get(source.name)
        if source.state != REDONE or source.stored is None or result is None or result.path is None:
            continue
        if os.path.realpath(result.path) != os.path.realpath(source.path):
            continue
        used = version_used(stored, source.name) or {}
        for key, value in source.stored.manifest.identity().items():
            if key in used:
                updated = updated.replace(used[key], value)
    return not differences(json.loads(updated), recipe)


def _redone_inputs_of(result: Result, level: int | None) -> list[str]:
    if result.path is None:
        return []
    workdir = None if result.operation is None else result.operation.workdir
    try:
        stored = stored_at(result.path, workdir, level)
    except (InputError, OSError) as error:  # as for a layout whose work folder belongs to someone else
        log.info("the inputs of %s cannot be checked: %s", result, error)
        return []
    return redone_inputs(lineage_of(stored, workdir, only_compared=True), stored)
