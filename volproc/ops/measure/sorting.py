"""Sorting more rows than fit in memory. Batches are sorted one by one, and wait in a temporary file."""

from __future__ import annotations

import bisect
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.measuring import Tally, concatenate, rows_of

Key = tuple[int, int]  # the values of the two columns that the rows are sorted by

_BATCH_ROWS = 2**18  # about so many rows are in memory at a time
_BATCH_TABLES = 2**12  # even a table of one row takes some memory
_SAMPLES_PER_BATCH = 64


class SortedRows:
    """Takes tables with the same columns, and gives their rows back by ranges of (`first_key`, label).

    The temporary file is in `folder`. It has no name, so not even a kill leaves it behind.
    """

    def __init__(self, folder: Path, first_key: str = "t") -> None:
        self._folder = folder
        self._first_key = first_key
        self._waiting: list[Tally] = []
        self._waiting_rows = 0
        self._file: IO[bytes] | None = None
        self._batches: list[tuple[int, int, np.dtype[Any]]] = []  # the offset, length and type of each
        self._samples: list[Key] = []  # evenly spaced keys of all batches

    def __enter__(self) -> SortedRows:
        return self

    def __exit__(self, *_: object) -> None:
        if self._file is not None:
            self._file.close()

    def add(self, table: Tally) -> None:
        self._waiting.append(table)
        self._waiting_rows += len(table["label"])
        if len(self._waiting) > _BATCH_TABLES:
            self._waiting = [concatenate(self._waiting)]
        if self._waiting_rows > _BATCH_ROWS:
            self._store_waiting()

    def ranges(self) -> Iterator[tuple[Key | None, Key | None]]:
        """Yield ranges of keys in order, each with about a batch of rows. None is an open end."""
        bounds = sorted(set(sorted(self._samples)[_SAMPLES_PER_BATCH::_SAMPLES_PER_BATCH]))
        return itertools.pairwise([None, *bounds, None])

    def between(self, low: Key | None, high: Key | None) -> Tally:
        """Return the rows from the key `low` to just before `high`, in any order. Add a table first."""
        if not self._batches and low is None and high is None:
            return concatenate(self._waiting)
        if self._waiting:
            self._store_waiting()
        assert self._file is not None
        tables = []
        for offset, length, dtype in self._batches:
            # Each batch is mapped only for a moment, since mapped pages count as memory.
            rows = np.memmap(self._file, dtype, "r", offset, (length,)) if length else np.zeros(0, dtype)
            start = 0 if low is None else bisect.bisect_left(rows, low, key=self._key)
            stop = length if high is None else bisect.bisect_left(rows, high, key=self._key)
            tables.append({name: np.array(rows[name][start:stop]) for name in dtype.names or ()})
        return concatenate(tables)

    def in_order(self, table: Tally) -> Tally:
        return rows_of(table, np.lexsort((table["label"], table[self._first_key])))

    def _key(self, row: Any) -> Key:
        return int(row[self._first_key]), int(row["label"])

    def _store_waiting(self) -> None:
        rows = as_records(self.in_order(concatenate(self._waiting)))
        self._waiting = []
        self._waiting_rows = 0
        if self._file is None:
            self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        self._batches.append((self._file.seek(0, 2), len(rows), rows.dtype))
        self._file.write(rows.view(np.uint8).data)
        self._file.flush()
        self._samples += map(self._key, rows[:: max(_BATCH_ROWS // _SAMPLES_PER_BATCH, 1)])


def as_records(table: Tally) -> NDArray[Any]:
    """Return a table as one structured array."""
    fields = [(name, column.dtype, column.shape[1:]) for name, column in table.items()]
    rows = np.empty(len(table["label"]), fields)
    for name, column in table.items():
        rows[name] = column
    return rows
