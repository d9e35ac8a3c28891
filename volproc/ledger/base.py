"""The interface of a ledger, which knows the finished blocks of one output and their records."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from volproc.errors import InputError
from volproc.ledger.records import BlockRecord, decode

T = TypeVar("T")

FORMAT = 1  # the version of the tables or collections

# The states of a block, by the outcome of its last attempt. The numbers are stored.
OPEN = 0  # the attempt is under way, or its worker was lost
DONE = 1
FAILED = 2

# Rows are read in pages and written in batches, so that memory does not grow with the number of blocks.
PAGE_ROWS = 2000
PAGE_BYTES = 2**24  # a page ends early once its records are this large
_BATCH_ROWS = 200


class LedgerUnavailable(InputError):
    """The ledger cannot be reached or written."""


@dataclass(frozen=True)
class Row:
    """What the ledger knows about one block. The names and the order of the fields are stored."""

    block: int  # the block's index in its stage's grid
    state: int = OPEN
    attempts: int = 0  # how often the block was begun
    errors: int = 0  # how many attempts ended in an error; the other unfinished ones lost their worker
    host: str = ""  # of the worker that began the block last
    log: str = ""  # the log file of that worker
    time: float = 0.0  # of the row's last change, in seconds since 1970
    seconds: float = 0.0  # how long the last attempt took
    memory: int = 0  # the worker's peak memory so far, in bytes
    error: str = ""  # what went wrong in the last attempt that failed
    files: str = ""  # the chunk files that a finished block wrote, as JSON; release 0.1.0 left it empty

    def as_dict(self) -> dict[str, Any]:
        """Return the fields by name, with numpy's numbers turned into Python's."""
        return {
            name: value.item() if isinstance(value, np.generic) else value
            for name, value in vars(self).items()
        }


class Ledger(ABC):
    """The rows of one output, by stage and block index.

    Threads may share a ledger, and several processes may have it open at once. A method raises
    `LedgerUnavailable` if the database fails. Use a ledger in a `with` statement, or call `close`.
    """

    @abstractmethod
    def marker(self) -> str | None:
        """Return the token that ties these rows to one work folder, or None if none was set.

        The work folder holds the same token. If the two differ, the rows are not about the files in it.
        """

    @abstractmethod
    def set_marker(self, token: str) -> None:
        """Store the token that `marker` returns. A new ledger needs one before any row is stored."""

    @abstractmethod
    def put(self, stage: str, rows: Iterable[tuple[Row, bytes | None]]) -> None:
        """Store rows, each paired with its encoded record or with None.

        A row replaces the earlier row of its block, unless that is DONE: a finished block never changes.
        """

    @abstractmethod
    def row(self, stage: str, block: int) -> Row | None:
        """Return the row of one block, or None if it has none."""

    @abstractmethod
    def rows(self, stage: str, state: int) -> Iterator[Row]:
        """Yield the rows that are in one state, in block order."""

    @abstractmethod
    def done(self, stage: str) -> NDArray[np.int64]:
        """Return the indices of the finished blocks, in any order."""

    @abstractmethod
    def count(self, stage: str, state: int, among: Sequence[int] | None = None) -> int:
        """Return the number of blocks in one state. If `among` is given, only those blocks are counted."""

    @abstractmethod
    def counts(self, stages: Sequence[str]) -> dict[str, tuple[int, int]]:
        """Return the numbers of finished and of failed blocks, for each of `stages` that has any rows."""

    @abstractmethod
    def recent(self, stage: str, since: float) -> int:
        """Return the number of blocks that were finished after `since`, in seconds since 1970."""

    @abstractmethod
    def encoded(self, stage: str, block: int | None = None) -> Iterator[tuple[int, bytes]]:
        """Yield the index and the encoded record of each block that has a record, in block order.

        If `block` is given, all other blocks are left out.
        """

    @abstractmethod
    def forget_unfinished(self, stage: str) -> None:
        """Delete the rows that are not DONE, and with them their counts of attempts and errors."""

    @abstractmethod
    def forget(self, stage: str, blocks: Iterable[int]) -> None:
        """Delete the rows of these blocks, even if they are DONE, so that they are computed again."""

    @abstractmethod
    def forget_stages(self, stages: Sequence[str]) -> None:
        """Delete all rows of the given stages."""

    @abstractmethod
    def keep_only(self, stages: Sequence[str]) -> None:
        """Delete the rows of all stages but the given ones."""

    @abstractmethod
    def drop(self) -> None:
        """Delete the marker, and then all rows."""

    @abstractmethod
    def close(self) -> None:
        """Close the connection to the database."""

    def retry_on_disconnect(self) -> None:
        """From now on, wait for a server that stops answering instead of failing at once."""
        return None

    def records(self, stage: str) -> Iterator[tuple[int, BlockRecord]]:
        """Yield the index and the record of each block that has a record, in block order."""
        return ((block, decode(data)) for block, data in self.encoded(stage))

    def record(self, stage: str, block: int) -> BlockRecord | None:
        """Return the record of one block, or None if it has none."""
        found = next(self.encoded(stage, block), None)
        if found is None:
            return None
        _, data = found
        return decode(data)

    def copy_to(self, other: Ledger, stage: str) -> None:
        """Copy the finished blocks of a stage, with their records, to another ledger."""
        other.put(stage, self._finished_rows_with_records(stage))

    def _finished_rows_with_records(self, stage: str) -> Iterator[tuple[Row, bytes | None]]:
        # Rows and records both come in block order, but not every row has a record.
        records = self.encoded(stage)
        next_block, next_record = next(records, (None, None))
        for row in self.rows(stage, DONE):
            if row.block == next_block:
                yield row, next_record
                next_block, next_record = next(records, (None, None))
            else:
                yield row, None

    def __enter__(self) -> Ledger:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()


def in_batches(rows: Iterable[T]) -> Iterator[list[T]]:
    """Yield the rows in lists that are small enough to be written at once."""
    remaining = iter(rows)
    while batch := list(itertools.islice(remaining, _BATCH_ROWS)):
        yield batch


def done_and_failed(counts: Iterable[tuple[str, int, int]]) -> dict[str, tuple[int, int]]:
    """Return the result of `Ledger.counts`, given the number of rows of each stage and state."""
    by_stage: dict[str, dict[int, int]] = {}
    for stage, state, count in counts:
        by_stage.setdefault(stage, {})[state] = count
    return {stage: (states.get(DONE, 0), states.get(FAILED, 0)) for stage, states in by_stage.items()}


def check_format(found: int, database: object) -> None:
    """Raise `LedgerUnavailable` if a database was written in a format that this version cannot read."""
    if found != FORMAT:
        raise LedgerUnavailable(f"{database} has format {found}, but this volproc reads {FORMAT}: upgrade")
