"""The ledger in an SQLite file, for workers on one host."""

from __future__ import annotations

import errno
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.ledger.base import (
    DONE,
    FORMAT,
    PAGE_BYTES,
    PAGE_ROWS,
    Ledger,
    LedgerUnavailable,
    Row,
    check_format,
    done_and_failed,
    in_batches,
)

_OLDEST_SQLITE = (3, 24)  # the first with ON CONFLICT
_BUSY_SECONDS = 120  # how long to wait while another process writes
_FILE_SUFFIXES = ("", "-wal", "-shm")  # SQLite keeps two more files beside an open database
_DAMAGED = ("SQLITE_NOTADB", "SQLITE_CORRUPT")  # how the names of the errors begin

_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS outputs (output TEXT PRIMARY KEY, marker TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS blocks (
    output TEXT, stage TEXT, block INTEGER, state INTEGER, attempts INTEGER, errors INTEGER,
    host TEXT, log TEXT, time REAL, seconds REAL, memory INTEGER, error TEXT, record BLOB,
    files TEXT DEFAULT '',
    PRIMARY KEY (output, stage, block)
);
CREATE INDEX IF NOT EXISTS by_state ON blocks (output, stage, state, block, time);
PRAGMA user_version = {FORMAT};
COMMIT;
"""


def _placeholders(count: int) -> str:
    return ", ".join(["?"] * count)


_ROW_COLUMNS = [field.name for field in fields(Row)]
_STORED_COLUMNS = [*_ROW_COLUMNS, "record"]
_FROM_STAGE = "FROM blocks WHERE output = ? AND stage = ?"
_NEXT_PAGE = f"AND block > ? ORDER BY block LIMIT {PAGE_ROWS}"
# SQLite before 3.35, as on RHEL 8 and 9, needs the columns of the conflict.
_PUT_UNLESS_DONE = f"""
INSERT INTO blocks (output, stage, {", ".join(_STORED_COLUMNS)})
VALUES (?, ?, {_placeholders(len(_STORED_COLUMNS))})
ON CONFLICT (output, stage, block)
DO UPDATE SET {", ".join(f"{name} = excluded.{name}" for name in _STORED_COLUMNS)}
WHERE state != {DONE}
"""


class SQLiteLedger(Ledger):
    """The ledger of the output with the id `output`, in the file at `path`, which is created if need be.

    With `from_afar`, none of its files is changed, since a run on another host may have them open.
    """

    def __init__(self, path: Path, output: str, *, from_afar: bool = False) -> None:
        if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
            raise LedgerUnavailable(
                f"this Python has SQLite {sqlite3.sqlite_version}, but volproc needs 3.24 or later; "
                "use a Python from conda-forge, or MongoDB (--db)"
            )
        self._path = path
        self._from_afar = from_afar
        self._output = output
        self._lock = threading.Lock()
        self._marked_inodes: list[int | None] | None = None  # of the files that `set_marker` wrote to
        with self._access():
            address = _read_only_uri(path) if from_afar else path
            self._db = sqlite3.connect(
                address, uri=from_afar, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False
            )
            # A power cut may lose the last rows, which only means that their blocks are computed again.
            self._db.execute("PRAGMA synchronous = NORMAL")
            (stored_format,) = self._db.execute("PRAGMA user_version").fetchone()
            if stored_format == 0:  # a new file
                self._db.execute("PRAGMA journal_mode = WAL")
                self._db.executescript(_SCHEMA)
            else:
                check_format(stored_format, path)
            self._columns = [name for _, name, *_ in self._db.execute("PRAGMA table_info(blocks)")]

    def marker(self) -> str | None:
        # The connection goes on reading a file that was deleted or replaced, which no other process sees.
        if self._marked_inodes not in (None, _inodes(self._path)):
            return None
        found = self._execute("SELECT marker FROM outputs WHERE output = ?")
        return found[0][0] if found else None

    def set_marker(self, token: str) -> None:
        self._add_files_column()
        self._execute("INSERT OR REPLACE INTO outputs VALUES (?, ?)", token)
        # Unlike a row, the marker has to survive a power cut.
        with self._access():
            self._db.execute("PRAGMA wal_checkpoint(FULL)")
        self._marked_inodes = _inodes(self._path)

    def put(self, stage: str, rows: Iterable[tuple[Row, bytes | None]]) -> None:
        self._add_files_column()
        # `as_dict` converts numpy's integers, which sqlite3 would store as blobs.
        values = ((self._output, stage, *row.as_dict().values(), record) for row, record in rows)
        for batch in in_batches(values):
            with self._access(), self._db:  # the connection commits on leaving, or rolls back
                self._db.execute("BEGIN IMMEDIATE")
                self._db.executemany(_PUT_UNLESS_DONE, batch)

    def row(self, stage: str, block: int) -> Row | None:
        found = self._execute(f"{self._select_rows()} AND block = ?", stage, int(block))
        return Row(*found[0]) if found else None

    def rows(self, stage: str, state: int) -> Iterator[Row]:
        query = f"{self._select_rows()} AND state = ? {_NEXT_PAGE}"
        last_block = -1
        while page := self._execute(query, stage, state, last_block):
            rows = [Row(*columns) for columns in page]
            yield from rows
            last_block = rows[-1].block

    def done(self, stage: str) -> NDArray[np.int64]:
        query = f"SELECT block {_FROM_STAGE} AND state = ?"
        with self._access():
            cursor = self._db.execute(query, (self._output, stage, DONE))
            return np.fromiter((block for (block,) in cursor), np.int64)

    def count(self, stage: str, state: int, among: Sequence[int] | None = None) -> int:
        if among is None:
            return self._count(stage, "state = ?", state)
        count = 0
        for batch in in_batches(map(int, among)):  # before 3.32, a query takes at most 999 values
            count += self._count(
                stage, f"state = ? AND block IN ({_placeholders(len(batch))})", state, *batch
            )
        return count

    def counts(self, stages: Sequence[str]) -> dict[str, tuple[int, int]]:
        found = []
        for batch in in_batches(stages):
            condition = f"output = ? AND stage IN ({_placeholders(len(batch))})"
            query = f"SELECT stage, state, count(*) FROM blocks WHERE {condition} GROUP BY stage, state"
            found += self._execute(query, *batch)
        return done_and_failed(found)

    def recent(self, stage: str, since: float) -> int:
        return self._count(stage, "state = ? AND time > ?", DONE, since)

    def encoded(self, stage: str, block: int | None = None) -> Iterator[tuple[int, bytes]]:
        query = f"SELECT block, record {_FROM_STAGE} AND record IS NOT NULL"
        if block is not None:
            yield from self._execute(f"{query} AND block = ?", stage, int(block))
            return
        last_block = -1
        while page := self._page_of_records(f"{query} {_NEXT_PAGE}", stage, last_block):
            yield from page
            last_block, _ = page[-1]

    def forget_unfinished(self, stage: str) -> None:
        self._execute(f"DELETE {_FROM_STAGE} AND state != ?", stage, DONE)

    def forget(self, stage: str, blocks: Iterable[int]) -> None:
        for batch in in_batches(map(int, blocks)):
            self._execute(f"DELETE {_FROM_STAGE} AND block IN ({_placeholders(len(batch))})", stage, *batch)

    def forget_stages(self, stages: Sequence[str]) -> None:
        for batch in in_batches(stages):
            self._execute(
                f"DELETE FROM blocks WHERE output = ? AND stage IN ({_placeholders(len(batch))})", *batch
            )

    def keep_only(self, stages: Sequence[str]) -> None:
        stored = self._execute("SELECT DISTINCT stage FROM blocks WHERE output = ?")
        self.forget_stages(list({stage for (stage,) in stored}.difference(stages)))

    def drop(self) -> None:
        self._execute("DELETE FROM outputs WHERE output = ?")
        self.keep_only([])

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def _select_rows(self) -> str:
        """Return the start of a query for a stage's rows. A ledger of release 0.1.0 lacks the last column."""
        columns = [name for name in _ROW_COLUMNS if name in self._columns]
        return f"SELECT {', '.join(columns)} {_FROM_STAGE}"

    def _add_files_column(self) -> None:
        """Bring a ledger of release 0.1.0 up to date. Only a run does so, since `status` must not write."""
        if "files" not in self._columns:
            with self._access():
                self._db.execute("ALTER TABLE blocks ADD COLUMN files TEXT DEFAULT ''")
            self._columns.append("files")

    def _execute(self, query: str, *values: Any) -> list[Any]:
        """Run a query and return its results. Its first `?` is the output's id, and the rest are `values`."""
        with self._access():
            return self._db.execute(query, (self._output, *values)).fetchall()

    def _count(self, stage: str, condition: str, *values: Any) -> int:
        """Return the number of a stage's rows that meet an SQL condition."""
        [(count,)] = self._execute(f"SELECT count(*) {_FROM_STAGE} AND {condition}", stage, *values)
        return count

    def _page_of_records(self, query: str, *values: Any) -> list[tuple[int, bytes]]:
        """Run a query for blocks and records as `_execute` does, but stop after about `PAGE_BYTES`."""
        page = []
        size = 0
        with self._access():
            cursor = self._db.execute(query, (self._output, *values))
            for block, record in cursor:
                page.append((block, record))
                size += len(record)
                if size >= PAGE_BYTES:
                    break
            cursor.close()
        return page

    @contextmanager
    def _access(self) -> Iterator[None]:
        """Keep other threads off the connection, and translate SQLite's errors."""
        with self._lock:
            try:
                yield
            except sqlite3.Error as error:
                name = getattr(error, "sqlite_errorname", "")
                if name in ("SQLITE_FULL", "SQLITE_IOERR_SHMSIZE"):
                    raise OSError(errno.ENOSPC, "No space left on device", str(self._path)) from None
                if self._from_afar:  # a file that changes while it is read can look damaged
                    raise LedgerUnavailable(
                        f"cannot read the ledger {self._path} from this host ({error}); "
                        "try again, or look on the host of its run"
                    ) from None
                if name.startswith(_DAMAGED):
                    raise LedgerUnavailable(
                        f"the ledger {self._path} is damaged ({error}), so its finished blocks are lost; "
                        "start over with overwrite=True (--overwrite), or delete that file"
                    ) from None
                raise LedgerUnavailable(f"cannot use the ledger {self._path}: {error}") from None


def _read_only_uri(path: Path) -> str:
    """Return the address by which SQLite reads a ledger and changes none of its files.

    Where locks do not reach other hosts, an ordinary connection takes itself for the only one. It then
    rebuilds the index in the file -shm, and deletes the file -wal when it closes.
    """
    read_only = f"{path.absolute().as_uri()}?mode=ro"
    if not Path(f"{path}-wal").exists():
        return f"{read_only}&immutable=1"  # or SQLite would create the two files
    if Path(f"{path}-shm").exists():
        return f"{read_only}&readonly_shm=1"
    return read_only  # without an index, no process has the ledger open


def is_damaged(path: Path) -> bool:
    """Return whether there is a ledger at `path` that SQLite cannot make sense of. This reads all of it."""
    if not path.exists():
        return False
    try:
        with closing(sqlite3.connect(path, timeout=_BUSY_SECONDS)) as db:
            return db.execute("PRAGMA quick_check").fetchall() != [("ok",)]
    except sqlite3.Error as error:
        return getattr(error, "sqlite_errorname", "").startswith(_DAMAGED)


def delete(path: Path) -> None:
    """Delete the ledger at `path` without opening it, which works even if it is damaged or the disk full."""
    for suffix in _FILE_SUFFIXES:
        Path(f"{path}{suffix}").unlink(missing_ok=True)


def _inodes(path: Path) -> list[int | None]:
    """Return the inode of each of a ledger's files, or None for one that is missing."""
    inodes: list[int | None] = []
    for suffix in _FILE_SUFFIXES:
        try:
            inodes.append(Path(f"{path}{suffix}").stat().st_ino)
        except FileNotFoundError:
            inodes.append(None)
    return inodes
