"""The ledger's interface: which blocks of one output are done, and what they found."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.errors import InputError
from volproc.ledger.records import BlockRecord, decode

FORMAT = 1
OPEN, DONE, FAILED = 0, 1, 2  # how a block's last attempt ended; an open one has not


class LedgerUnavailable(InputError):
    """The ledger cannot be reached or written."""


@dataclass(frozen=True)
class Row:
    """What the ledger knows about one block."""

    block: int
    state: int = OPEN
    attempts: int = 0  # times begun
    errors: int = 0  # attempts that ended in an error; the others lost their worker
    host: str = ""
    log: str = ""  # the log file of the worker that began it last
    time: float = 0.0  # of the last change, in seconds since 1970
    seconds: float = 0.0
    memory: int = 0  # the worker's peak so far, in bytes
    error: str = ""

    def plain(self) -> dict[str, Any]:
        """The fields, with no numpy numbers among them."""
        return {
            key: value.item() if isinstance(value, np.generic) else value for key, value in vars(self).items()
        }


class Ledger(ABC):
    """The rows of one output, by stage and block index. Threads and processes may share it."""

    @abstractmethod
    def marker(self) -> str | None:
        """The token that ties these rows to one work folder."""

    @abstractmethod
    def set_marker(self, token: str) -> None: ...

    @abstractmethod
    def put(self, stage: str, rows: Iterable[tuple[Row, bytes | None]]) -> None:
        """Store rows, each with its encoded record. A block that is done stays as it is."""

    @abstractmethod
    def row(self, stage: str, block: int) -> Row | None: ...

    @abstractmethod
    def rows(self, stage: str, state: int) -> Iterator[Row]:
        """The rows in one state, in block order."""

    @abstractmethod
    def done(self, stage: str) -> NDArray[np.int64]:
        """The indices of the finished blocks."""

    @abstractmethod
    def count(self, stage: str, state: int, among: Sequence[int] | None = None) -> int: ...

    @abstractmethod
    def recent(self, stage: str, since: float) -> int:
        """The number of blocks finished after the time `since`."""

    @abstractmethod
    def encoded(self, stage: str, block: int | None = None) -> Iterator[tuple[int, bytes]]:
        """The encoded records of all finished blocks, in order, or that of one."""

    @abstractmethod
    def forget_unfinished(self, stage: str) -> None: ...

    @abstractmethod
    def keep_only(self, stages: Sequence[str]) -> None:
        """Delete the rows of every other stage."""

    @abstractmethod
    def drop(self) -> None:
        """Delete all rows, and the marker."""

    @abstractmethod
    def close(self) -> None: ...

    def retry_on_disconnect(self) -> None:
        """From now on, wait for a server that stops answering."""
        return None

    def records(self, stage: str) -> Iterator[tuple[int, BlockRecord]]:
        return ((block, decode(data)) for block, data in self.encoded(stage))

    def record(self, stage: str, block: int) -> BlockRecord | None:
        return next((decode(data) for _, data in self.encoded(stage, block)), None)

    def copy_to(self, other: Ledger, stage: str) -> None:
        """Copy the finished blocks of a stage, with their records."""

        def paired() -> Iterator[tuple[Row, bytes | None]]:
            records = self.encoded(stage)
            pending = next(records, None)
            for row in self.rows(stage, DONE):
                if pending is not None and pending[0] == row.block:
                    yield row, pending[1]
                    pending = next(records, None)
                else:
                    yield row, None

        other.put(stage, paired())

    def __enter__(self) -> Ledger:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()
