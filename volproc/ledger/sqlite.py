"""The ledger in an SQLite file, for workers on one host."""

from __future__ import annotations

import errno
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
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
    in_batches,
)

_BUSY_SECONDS = 120  # how long to wait while another process writes

_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS outputs (output TEXT PRIMARY KEY, marker TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS blocks (
    output TEXT, stage TEXT, block INTEGER, state INTEGER, attempts INTEGER, errors INTEGER,
    host TEXT, log TEXT, time REAL, seconds REAL, memory INTEGER, error TEXT, record BLOB,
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
_SELECT_ROWS = f"SELECT {', '.join(_ROW_COLUMNS)} {_FROM_STAGE}"
_NEXT_PAGE = f"AND block > ? ORDER BY block LIMIT {PAGE_ROWS}"
_PUT_UNLESS_DONE = f"""
INSERT INTO blocks (output, stage, {", ".join(_STORED_COLUMNS)})
VALUES (?, ?, {_placeholders(len(_STORED_COLUMNS))})
ON CONFLICT DO UPDATE SET {", ".join(f"{name} = excluded.{name}" for name in _STORED_COLUMNS)}
WHERE state != {DONE}
"""


class SQLiteLedger(Ledger):
    """The ledger of the output with the id `output`, in the file at `path`, which is created if need be."""

    def __init__(self, path: Path, output: str) -> None:
        self._path = path
        self._output = output
        self._lock = threading.Lock()
        with self._access():
            self._db = sqlite3.connect(
                path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False
            )
            # A power cut may lose the last rows, which only means that their blocks are computed again.
            self._db.execute("PRAGMA synchronous = NORMAL")
            (stored_format,) = self._db.execute("PRAGMA user_version").fetchone()
            if stored_format == 0:  # a new file
                self._db.execute("PRAGMA journal_mode = WAL")
                self._db.executescript(_SCHEMA)
            else:
                check_format(stored_format, path)

    def marker(self) -> str | None:
        found = self._execute("SELECT marker FROM outputs WHERE output = ?")
        return found[0][0] if found else None

    def set_marker(self, token: str) -> None:
        self._execute("INSERT OR REPLACE INTO outputs VALUES (?, ?)", token)
        # Unlike a row, the marker has to survive a power cut.
        with self._access():
            self._db.execute("PRAGMA wal_checkpoint(FULL)")

    def put(self, stage: str, rows: Iterable[tuple[Row, bytes | None]]) -> None:
        # `as_dict` converts numpy's integers, which sqlite3 would store as blobs.
        values = ((self._output, stage, *row.as_dict().values(), record) for row, record in rows)
        for batch in in_batches(values):
            with self._access(), self._db:  # the connection commits on leaving, or rolls back
                self._db.execute("BEGIN IMMEDIATE")
                self._db.executemany(_PUT_UNLESS_DONE, batch)

    def row(self, stage: str, block: int) -> Row | None:
        found = self._execute(f"{_SELECT_ROWS} AND block = ?", stage, int(block))
        return Row(*found[0]) if found else None

    def rows(self, stage: str, state: int) -> Iterator[Row]:
        last_block = -1
        while page := self._execute(f"{_SELECT_ROWS} AND state = ? {_NEXT_PAGE}", stage, state, last_block):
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
        blocks = [int(block) for block in among]
        return self._count(stage, f"state = ? AND block IN ({_placeholders(len(blocks))})", state, *blocks)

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

    def keep_only(self, stages: Sequence[str]) -> None:
        query = f"DELETE FROM blocks WHERE output = ? AND stage NOT IN ({_placeholders(len(stages))})"
        self._execute(query, *stages)

    def drop(self) -> None:
        self._execute("DELETE FROM outputs WHERE output = ?")
        self.keep_only([])

    def close(self) -> None:
        with self._lock:
            self._db.close()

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
                raise LedgerUnavailable(f"cannot use the ledger {self._path}: {error}") from None
