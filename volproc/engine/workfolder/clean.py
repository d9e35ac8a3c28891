"""Removing what a finished output no longer needs."""

from __future__ import annotations

import contextlib
import os
import shutil

from volproc.engine.workfolder import ledgers, saved_plan
from volproc.engine.workfolder.folder import SECRET
from volproc.engine.workfolder.locate import Place, locate
from volproc.errors import InputError
from volproc.ledger.database import SQLITE_FILE

_FILES = ("state.json", "board.json", "run.json", "fence", SECRET)
_KEPT = ("summary.json", "audit.json", "lock")  # with the plan, a few kilobytes for `status` and `report`


def clean(
    out: str | os.PathLike[str], db: str | None = None, workdir: str | None = None, *, whole: bool = False
) -> None:
    """Remove intermediates, logs and ledger rows; with `whole`, the work folder too."""
    places = [place for place in locate(out, workdir) if place.folder.path.is_dir()]
    with contextlib.ExitStack() as stack:
        for place in places:
            stack.enter_context(place.folder.locked(place.path))
        if not all(place.record.complete for place in locate(out, workdir)):
            raise InputError(
                f"{places[0].path if places else out} is unfinished, and cleaning would lose its blocks; "
                "finish it with `volproc resume`, or delete it together with its work folder"
            )
        for place in reversed(places):
            _clean(place, db, whole)


def _clean(place: Place, db: str | None, whole: bool) -> None:
    """Only names that volproc wrote: the folder may hold those of other outputs."""
    folder = place.folder
    folder.fence("")
    with ledgers.stored_ledger(folder, place.record.id, ledgers.database(db)) as ledger:
        (folder.path / "state.json").unlink(missing_ok=True)
        if ledger is not None:
            ledger.drop()
    for name in (*_FILES, *(SQLITE_FILE + end for end in ("", "-wal", "-shm")), *(_KEPT if whole else ())):
        (folder.path / name).unlink(missing_ok=True)
    for inner in (folder.stages, folder.logs):
        if inner.exists():
            shutil.rmtree(inner)
    saved_plan.remove(folder, whole=whole)
    if whole:
        with contextlib.suppress(OSError):
            for empty in (folder.path, *folder.path.parents):  # up to that of the output's container
                empty.rmdir()
                if empty.suffix == ".volproc":
                    break
