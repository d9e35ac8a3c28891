"""How far outputs are: the report of a run, and the same read back from a work folder."""

from __future__ import annotations

import itertools
import time
from dataclasses import dataclass, field

from volproc.graph.grid import Grid
from volproc.ledger import DONE, FAILED, Ledger, Row

MOST_FAILURES = 100  # listed for each stage
_WINDOWS = (30, 600, 6 * 3600)  # seconds; the rate is taken over the first that holds enough blocks


@dataclass(frozen=True)
class Entry:
    """A stage, as its work folder describes it."""

    name: str
    key: str
    shape: tuple[int, ...]
    block: tuple[int, ...]
    times: int
    total: int  # blocks with work
    rate: float | None  # blocks a second, in the last run that computed any

    @property
    def grid(self) -> Grid:
        return Grid(tuple(self.shape), tuple(self.block), self.times)


@dataclass(frozen=True)
class Failure:
    """A block whose last attempt failed. `roi` is a start and a stop for each spatial axis."""

    block: int
    time: int
    roi: list[tuple[int, int]]
    host: str
    error: str
    log: str

    @classmethod
    def of(cls, row: Row, grid: Grid) -> Failure:
        roi = grid.roi(row.block)
        spans = list(zip(roi.begin, roi.end, strict=True))
        return cls(row.block, grid.cell(row.block)[0], spans, row.host, row.error, row.log)

    def __str__(self) -> str:
        spans = ", ".join(f"{start}:{stop}" for start, stop in self.roi)
        return f"block {self.block} [{spans}]{f' at time {self.time}' if self.time else ''} on {self.host}"

    @property
    def cause(self) -> str:
        """The error without its traceback."""
        return self.error.partition("\n")[0]


@dataclass(frozen=True)
class StageReport:
    output: str
    name: str
    total: int
    done: int
    failed: int
    remaining: int  # neither done nor failed
    rate: float | None  # blocks a second
    time_left: float | None  # seconds
    failures: list[Failure]


@dataclass(frozen=True)
class Report:
    """What a run did. `findings` holds, for each finished output, remarks such as its number of objects."""

    complete: bool
    stages: list[StageReport] = field(default_factory=list)
    findings: dict[str, list[str]] = field(default_factory=dict)
    computed: int = 0  # blocks, in this run
    seconds: float = 0.0


def stage_report(output: str, entry: Entry, ledger: Ledger | None, since: float | None = None) -> StageReport:
    """With no ledger, no block is done. `since` is the time at which a run that still goes on began."""
    if ledger is None:
        return StageReport(output, entry.name, entry.total, 0, 0, entry.total, None, None, [])
    done, failed = ledger.count(entry.key, DONE), ledger.count(entry.key, FAILED)
    rows = itertools.islice(ledger.rows(entry.key, FAILED), MOST_FAILURES if failed else 0)
    remaining = max(entry.total - done - failed, 0)
    rate = _rate(ledger, entry.key, since) if since is not None and remaining else entry.rate
    left = 0.0 if not remaining else remaining / rate if rate else None
    failures = [Failure.of(row, entry.grid) for row in rows]
    return StageReport(output, entry.name, entry.total, done, failed, remaining, rate, left, failures)


def _rate(ledger: Ledger, key: str, since: float) -> float | None:
    now = time.time()
    for window in _WINDOWS:
        start = max(now - window, since)
        if (count := ledger.recent(key, start)) >= 20:
            break
    return count / (now - start) if count and now > start else None
