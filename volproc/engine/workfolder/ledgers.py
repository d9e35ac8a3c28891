"""Which ledger holds an output's progress, and moving it to another database.

The work folder and the ledger share a marker that each run replaces. So a copy of the folder
cannot take for its own the blocks that the original went on to finish.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from volproc.engine.workfolder.folder import WorkFolder
from volproc.errors import InputError
from volproc.ledger import Database, Ledger, LedgerUnavailable
from volproc.ledger.database import SQLITE, SQLITE_FILE
from volproc.storage.manifest import new_token

log = logging.getLogger("volproc")


def database(db: str | None, default: str = SQLITE) -> Database:
    return Database(db or os.environ.get("VOLPROC_DB") or default)


@contextmanager
def stored_ledger(folder: WorkFolder, output: str, given: Database) -> Iterator[Ledger | None]:
    """The ledger that holds the progress of the output with this id, or None if there is none.

    The folder names its database without a password, so `given` is tried too.
    """
    state = folder.read("state")
    if state is None or state["id"] != output:
        yield None
        return
    named = Database(state["db"])
    if not named.shared:
        candidates = [named] if (folder.path / SQLITE_FILE).exists() else []
    else:
        candidates = [given] if str(given) == str(named) else [db for db in (given, named) if db.shared]
    for candidate in candidates:
        with candidate.open(output, folder.path) as ledger:
            if ledger.marker() in state["markers"]:
                yield ledger
                return
    yield None


def claim(folder: WorkFolder, output: str, path: str, db: Database, keys: Sequence[str]) -> Ledger:
    """Open the output's ledger in `db`, holding the finished blocks of the stages `keys`."""
    with ExitStack() as stack:
        ledger = stack.enter_context(db.open(output, folder.path))
        state = folder.read("state")
        known = state is not None and state["id"] == output
        markers = state["markers"] if state and known else []
        if state and not known:  # the rows of an output that has been deleted or replaced
            with suppress(LedgerUnavailable), stored_ledger(folder, state["id"], db) as void:
                if void is not None:
                    void.drop()
        if ledger.marker() is None or ledger.marker() not in markers:
            if state and known and keys and None not in markers:
                _move(folder, output, path, db, ledger, keys, state["db"])
            else:
                ledger.drop()
        old, new = ledger.marker(), new_token()
        folder.write("state", id=output, db=str(db), markers=[old, new])
        ledger.set_marker(new)
        folder.write("state", id=output, db=str(db), markers=[new])
        ledger.retry_on_disconnect()
        stack.pop_all()
    return ledger


def _move(
    folder: WorkFolder, output: str, path: str, db: Database, to: Ledger, keys: Sequence[str], named: str
) -> None:
    remedy = "name the database that holds it, or start over with overwrite=True (--overwrite)"
    try:
        with stored_ledger(folder, output, db) as old:
            if old is None and named != SQLITE:
                raise InputError(
                    f"the progress of {path} is no longer in the database {named}, "
                    f"or a copy of the output has gone on with it; {remedy}"
                )
            to.drop()
            if old is None:
                log.warning("the ledger of %s has been deleted, so all its blocks are computed again", path)
                return
            log.warning("the progress of %s is in the database %s; moving it to %s", path, named, db)
            for key in keys:
                old.copy_to(to, key)
            to.set_marker(str(old.marker()))
    except LedgerUnavailable as error:
        raise InputError(
            f"the progress of {path} is in the database {named}, but {error}; {remedy}"
        ) from None
