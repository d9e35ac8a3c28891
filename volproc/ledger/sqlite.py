"""The ledger in an SQLite file, for workers on one host."""

from __future__ import annotations

import errno
import itertools
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.ledger.base import DONE, FORMAT, Ledger, LedgerUnavailable, Row

_COLUMNS = [field.name for field in fields(Row)]
_SELECT = f"SELECT {', '.join(_COLUMNS)} FROM blocks WHERE output = ? AND stage = ?"
_PUT = (
    f"INSERT INTO blocks (output, stage, {', '.join(_COLUMNS)}, record) "
    f"VALUES ({', '.join('?' * (len(_COLUMNS) + 3))}) ON CONFLICT DO UPDATE SET "
    f"{', '.join(f'{name} = excluded.{name}' for name in [*_COLUMNS, 'record'])} WHERE state != {DONE}"
)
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
_PAGE, _PAGE_BYTES = 2000, 2**24


class SQLiteLedger(Ledger):
    def __init__(self, path: Path, output: str) -> None:
        self._path, self._output, self._lock = path, output, threading.Lock()
        with self._explained():
            self._db = sqlite3.connect(path, timeout=120, isolation_level=None, check_same_thread=False)
            # A power cut may lose the last rows, which only means that their blocks are computed again.
            self._db.execute("PRAGMA synchronous = NORMAL")
            found = self._db.execute("PRAGMA user_version").fetchone()[0]
            if found == 0:
                self._db.execute("PRAGMA journal_mode = WAL")
                self._db.executescript(_SCHEMA)
            elif found != FORMAT:
                raise LedgerUnavailable(
                    f"{path} has format {found}, but this volproc reads {FORMAT}: upgrade"
                )

    def marker(self) -> str | None:
        found = self._all("SELECT marker FROM outputs WHERE output = ?")
        return found[0][0] if found else None

    def set_marker(self, token: str) -> None:
        self._all("INSERT OR REPLACE INTO outputs VALUES (?, ?)", token)
        with self._explained():
            self._db.execute("PRAGMA wal_checkpoint(FULL)")

    def put(self, stage: str, rows: Iterable[tuple[Row, bytes | None]]) -> None:
        # sqlite3 would store a numpy integer as a blob.
        values = ((self._output, stage, *row.plain().values(), record) for row, record in rows)
        while page := list(itertools.islice(values, 200)):
            with self._explained(), self._db:
                self._db.execute("BEGIN IMMEDIATE")
                self._db.executemany(_PUT, page)

    def row(self, stage: str, block: int) -> Row | None:
        found = self._all(f"{_SELECT} AND block = ?", stage, int(block))
        return Row(*found[0]) if found else None

    def rows(self, stage: str, state: int) -> Iterator[Row]:
        last = -1
        query = f"{_SELECT} AND state = ? AND block > ? ORDER BY block LIMIT {_PAGE}"
        while page := self._all(query, stage, state, last):
            yield from itertools.starmap(Row, page)
            last = page[-1][0]

    def done(self, stage: str) -> NDArray[np.int64]:
        query = "SELECT block FROM blocks WHERE output = ? AND stage = ? AND state = ?"
        with self._explained():
            found = self._db.execute(query, (self._output, stage, DONE))
            return np.fromiter((block for (block,) in found), np.int64)

    def count(self, stage: str, state: int, among: Sequence[int] | None = None) -> int:
        query = "SELECT count(*) FROM blocks WHERE output = ? AND stage = ? AND state = ?"
        if among is not None:
            query += f" AND block IN ({', '.join('?' * len(among))})"
        return self._all(query, stage, state, *map(int, () if among is None else among))[0][0]

    def recent(self, stage: str, since: float) -> int:
        query = "SELECT count(*) FROM blocks WHERE output = ? AND stage = ? AND state = ? AND time > ?"
        return self._all(query, stage, DONE, since)[0][0]

    def encoded(self, stage: str, block: int | None = None) -> Iterator[tuple[int, bytes]]:
        query = "SELECT block, record FROM blocks WHERE output = ? AND stage = ? AND record IS NOT NULL"
        if block is not None:
            yield from self._all(f"{query} AND block = ?", stage, int(block))
            return
        last = -1
        while page := self._page(f"{query} AND block > ? ORDER BY block LIMIT {_PAGE}", stage, last):
            yield from page
            last = page[-1][0]

    def forget_unfinished(self, stage: str) -> None:
        self._all("DELETE FROM blocks WHERE output = ? AND stage = ? AND state != ?", stage, DONE)

    def keep_only(self, stages: Sequence[str]) -> None:
        self._all(
            f"DELETE FROM blocks WHERE output = ? AND stage NOT IN ({', '.join('?' * len(stages))})", *stages
        )

    def drop(self) -> None:
        self._all("DELETE FROM outputs WHERE output = ?")
        self.keep_only([])

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def _all(self, query: str, *values: Any) -> list[Any]:
        with self._explained():
            return self._db.execute(query, (self._output, *values)).fetchall()

    def _page(self, query: str, *values: Any) -> list[tuple[int, bytes]]:
        page, size = [], 0
        with self._explained():
            cursor = self._db.execute(query, (self._output, *values))
            while size < _PAGE_BYTES and (found := cursor.fetchone()):
                page.append(found)
                size += len(found[1])
            cursor.close()
        return page

    @contextmanager
    def _explained(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except sqlite3.Error as error:
                name = getattr(error, "sqlite_errorname", "")
                if name in ("SQLITE_FULL", "SQLITE_IOERR_SHMSIZE"):
                    raise OSError(errno.ENOSPC, "No space left on device", str(self._path)) from None
                raise LedgerUnavailable(f"cannot use the ledger {self._path}: {error}") from None
