"""Finding the ledger that holds an output's progress, and moving it to another database.

The work folder and the ledger share a marker, which each run replaces. So a copy of the folder cannot
take for its own the blocks that the original went on to finish.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from volproc.engine.workfolder.folder import WorkFolder
from volproc.errors import InputError
from volproc.ledger import Database, Ledger, LedgerUnavailable, sqlite
from volproc.ledger.database import SQLITE, SQLITE_FILE
from volproc.storage.manifest import new_token

log = logging.getLogger("volproc")


def database(db: str | None) -> Database:
    """Return the database that the user named, or else the default."""
    return Database(db or os.environ.get("VOLPROC_DB") or SQLITE)


@contextmanager
def stored_ledger(folder: WorkFolder, output_id: str | None, given: Database) -> Iterator[Ledger | None]:
    """Open the ledger that holds the progress of an output. Give None if there is none.

    `output_id` is its `Manifest.ledger_id`. `given` is the database that the user named this time.
    Only the holder of the folder's lock may write.
    """
    state = folder.read("state")
    if state is not None and output_id in (None, state["id"]):
        holder = folder.last_holder()
        from_afar = holder is not None and holder.is_on_another_host
        for candidate in _candidates(folder, Database(state["db"]), given):
            with candidate.open(state["id"], folder.path, from_afar=from_afar) as ledger:
                if ledger.marker() in state["markers"]:
                    yield ledger
                    return
    yield None


def _candidates(folder: WorkFolder, stored: Database, given: Database) -> list[Database]:
    """Return the databases to look in. The folder names its own without a password, so `given` is first."""
    if not stored.shared:
        return [stored] if (folder.path / SQLITE_FILE).exists() else []
    if str(given) == str(stored):
        return [given]
    return [given, stored] if given.shared else [stored]


def claim(
    folder: WorkFolder,
    output_id: str,
    path: str,
    db: Database,
    kept_keys: Sequence[str],
    overwrite: bool = False,
) -> Ledger:
    """Open the ledger of the output at `path` in `db`, for a new run.

    It will hold the finished blocks of the stages `kept_keys`, even if they were in another database.
    If they are lost, `overwrite` lets the output start over where the run would else be refused.
    """
    state = folder.read("state")
    file = folder.path / SQLITE_FILE
    is_disowned = state is not None and not state["markers"]  # by `require_marker`
    if not kept_keys or is_disowned or (overwrite and sqlite.is_damaged(file)):
        sqlite.delete(file)
    with ExitStack() as on_error:
        ledger = on_error.enter_context(db.open(output_id, folder.path))
        if state is not None and state["id"] != output_id:
            _drop_rows_of_replaced_output(folder, state["id"], db)
            state = None
        markers = state["markers"] if state else []
        belongs_to_folder = ledger.marker() is not None and ledger.marker() in markers
        if not belongs_to_folder:
            # None among the markers means that the last run was killed while it claimed an empty ledger.
            if state and kept_keys and None not in markers:
                _move_progress(folder, output_id, path, state["db"], db, ledger, kept_keys, overwrite)
            else:
                ledger.drop()
        # The folder accepts both markers while the ledger's changes, so a kill cannot part the two.
        new_marker = new_token()
        folder.write("state", id=output_id, db=str(db), markers=[ledger.marker(), new_marker])
        ledger.set_marker(new_marker)
        folder.write("state", id=output_id, db=str(db), markers=[new_marker])
        ledger.retry_on_disconnect()
        on_error.pop_all()
    return ledger


def require_marker(folder: WorkFolder, ledger: Ledger, marker: str | None, path: str) -> None:
    """Raise `LedgerUnavailable` if the ledger of the output at `path` has lost the marker of this run."""
    if ledger.marker() == marker:
        return
    state = folder.read("state")
    if state is not None and state["markers"] == [marker] and state["db"] == SQLITE:
        # SQLite would mix what is left of the old files with the new ones, so the folder disowns them all.
        folder.write("state", id=state["id"], db=SQLITE, markers=[])
    raise LedgerUnavailable(
        f"the ledger of {path} was deleted or replaced during the run, so its finished blocks are unknown"
    )


def _drop_rows_of_replaced_output(folder: WorkFolder, output_id: str, db: Database) -> None:
    with suppress(LedgerUnavailable), stored_ledger(folder, output_id, db) as ledger:
        if ledger is not None:
            ledger.drop()


def _move_progress(
    folder: WorkFolder,
    output_id: str,
    path: str,
    old_db: str,
    new_db: Database,
    new_ledger: Ledger,
    kept_keys: Sequence[str],
    overwrite: bool,
) -> None:
    """Copy the finished blocks of the stages `kept_keys` from the database that the folder names."""
    remedy = "name the database that holds it, or start over with overwrite=True (--overwrite)"
    try:
        with stored_ledger(folder, output_id, new_db) as old_ledger:
            if old_ledger is None and old_db != SQLITE and not overwrite:
                raise InputError(
                    f"the progress of {path} is no longer in the database {old_db}, "
                    f"or a copy of the output has gone on with it; {remedy}"
                )
            new_ledger.drop()
            if old_ledger is None:
                log.warning("the ledger of %s has been lost, so all its blocks are computed again", path)
                return
            log.warning("the progress of %s is in the database %s; moving it to %s", path, old_db, new_db)
            for key in kept_keys:
                old_ledger.copy_to(new_ledger, key)
            new_ledger.set_marker(str(old_ledger.marker()))
    except LedgerUnavailable as error:
        raise InputError(
            f"the progress of {path} is in the database {old_db}, but {error}; {remedy}"
        ) from None
