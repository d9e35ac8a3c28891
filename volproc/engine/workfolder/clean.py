"""Removing from a work folder what a finished output no longer needs."""

from __future__ import annotations

import contextlib
import os
import shutil
from pathlib import Path

from volproc.engine.workfolder import ledgers, saved_plan
from volproc.engine.workfolder.board import BOARD_FILE
from volproc.engine.workfolder.folder import SECRET_FILE
from volproc.engine.workfolder.locate import Location, locate_whole
from volproc.errors import InputError
from volproc.ledger import sqlite
from volproc.ledger.database import SQLITE, SQLITE_FILE

# Without the fence, no worker can write. Without the state, no run trusts what a kill leaves of the rest.
_FILES_OF_RUNS = ("fence", "state.json", BOARD_FILE, "run.json", SECRET_FILE)
# These take a few kilobytes, and `status`, `audit` and `report` need them.
_USUALLY_KEPT = ("summary.json", "audit.json", "lock", "plan.json", saved_plan.PICKLE_FILE)


def clean(
    out: str | os.PathLike[str], db: str | None = None, workdir: str | None = None, *, whole: bool = False
) -> None:
    """Remove an output's intermediates, logs and ledger rows. With `whole`, remove its work folder too."""
    by_folder = {location.folder: location for location in locate_whole(out, workdir)}
    locations = [location for location in by_folder.values() if location.folder.path.is_dir()]
    with contextlib.ExitStack() as locks:
        for location in locations:
            locks.enter_context(location.folder.locked(location.place))
        # The manifests are read again, since a run may have changed them before the locks were taken.
        if not all(location.manifest.complete for location in locate_whole(out, workdir)):
            path = locations[0].place if locations else out
            raise InputError(
                f"{path} is unfinished, and cleaning would lose its blocks; "
                "finish it with `volproc resume`, or delete it together with its work folder"
            )
        for location in reversed(locations):  # the folder of added levels lies inside that of their image
            _clean_folder(location, db, whole)


def _clean_folder(location: Location, db: str | None, whole: bool) -> None:
    """Remove files by name only, since the folder may also hold the work folders of other outputs.

    Nothing is written and no SQLite ledger is opened, so this works on a full disk.
    """
    folder = location.folder
    state = folder.read("state")
    if state is not None and state["db"] != SQLITE:
        with ledgers.stored_ledger(folder, location.manifest.ledger_id, ledgers.database(db)) as ledger:
            (folder.path / "state.json").unlink()
            if ledger is not None:
                ledger.drop()
    for name in _FILES_OF_RUNS:
        (folder.path / name).unlink(missing_ok=True)
    sqlite.delete(folder.path / SQLITE_FILE)
    for inner_folder in (folder.stages, folder.logs):
        if inner_folder.exists():
            shutil.rmtree(inner_folder)
    shutil.rmtree(folder.path / saved_plan.ARRAYS_FOLDER, ignore_errors=True)
    if whole:
        for name in _USUALLY_KEPT:
            (folder.path / name).unlink(missing_ok=True)
        _remove_while_empty(folder.path)


def _remove_while_empty(path: Path) -> None:
    """Remove an empty work folder, and those above it up to that of the output's container."""
    with contextlib.suppress(OSError):
        for folder in (path, *path.parents):
            folder.rmdir()
            if folder.suffix == ".volproc":
                break
