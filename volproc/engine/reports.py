"""How far stages are: the report of a run, and counting it from a ledger."""

from __future__ import annotations

import itertools
import time
from dataclasses import dataclass, field
from pathlib import Path

from volproc.engine.workfolder.faults import Fault, FaultFolder
from volproc.engine.workfolder.folder import WorkFolder
from volproc.graph.grid import Grid
from volproc.ledger import DONE, FAILED, Ledger, Row

MOST_FAILURES = 100  # that are listed for each stage
# The rate is taken over the shortest of these periods, in seconds, that holds enough finished blocks.
_RATE_PERIODS = (30, 600, 6 * 3600)
_ENOUGH_BLOCKS = 20


@dataclass(frozen=True)
class StageSummary:
    """A stage as summary.json describes it, so that `status` need not load the plan."""

    name: str
    key: str  # names its rows in the ledger
    shape: tuple[int, ...]
    block: tuple[int, ...]
    times: int
    total: int  # the blocks that have work
    rate: float | None  # blocks a second, in the last run that computed any
    image: str | None = None  # the image that it reads, if its output is made from many

    @property
    def grid(self) -> Grid:
        return Grid(tuple(self.shape), tuple(self.block), self.times)


@dataclass(frozen=True)
class Failure:
    """A block whose last attempt failed."""

    block: int
    time: int
    roi: list[tuple[int, int]]  # a start and a stop for each spatial axis
    host: str
    error: str  # the cause on its first line, and then the traceback
    log: str  # the path of the worker's log
    image: str | None = None  # its name, in a collection

    @classmethod
    def of(cls, row: Row, grid: Grid, image: str | None) -> Failure:
        roi = grid.roi(row.block)
        return cls(
            block=row.block,
            time=grid.cell(row.block)[0],
            roi=list(zip(roi.begin, roi.end, strict=True)),
            host=row.host,
            error=row.error,
            log=row.log,
            image=image,
        )

    def __str__(self) -> str:
        region = ", ".join(f"{start}:{stop}" for start, stop in self.roi)
        when = f" at time {self.time}" if self.time else ""
        of_image = f" of {self.image}" if self.image else ""
        return f"block {self.block} [{region}]{when}{of_image} on {self.host}"

    @property
    def cause(self) -> str:
        """The error without its traceback."""
        return self.error.partition("\n")[0]


@dataclass(frozen=True)
class StageReport:
    """How far one stage is. The counts are of blocks."""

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
class RetiredWorker:
    """A worker that was found broken. Its blocks went to the others."""

    host: str
    device: str  # the id of its GPU; empty if it had none
    cause: str
    log: str

    def __str__(self) -> str:
        place = f"{self.host}, GPU {self.device}" if self.device else self.host
        return f"the worker on {place} was retired: {self.cause}"

    @classmethod
    def of(cls, fault: Fault) -> RetiredWorker:
        return cls(fault.host, fault.device, fault.cause, fault.log)


@dataclass(frozen=True)
class Report:
    """What a run did."""

    complete: bool
    stages: list[StageReport] = field(default_factory=list)
    # By the path of each finished output: remarks such as its number of objects.
    findings: dict[str, list[str]] = field(default_factory=dict)
    computed: int = 0  # the blocks that this run finished
    seconds: float = 0.0
    retired: list[RetiredWorker] = field(default_factory=list)


def retired_workers(folder: WorkFolder) -> list[RetiredWorker]:
    """Return the workers that were retired in the last run that used this work folder."""
    last_run = folder.read("run")
    if last_run is None or not last_run["lead"]:  # a run with workers=0 has no board
        return []
    faults = FaultFolder(WorkFolder(Path(last_run["lead"])), last_run["run"]).read_all()
    return [RetiredWorker.of(fault) for fault in faults if fault.state == "retired"]


def stage_report(
    output: str, stage: StageSummary, ledger: Ledger, running_since: float | None = None
) -> StageReport:
    """Count a stage's blocks. `running_since` is the time at which a run that still goes on began."""
    done = ledger.count(stage.key, DONE)
    failed = ledger.count(stage.key, FAILED)
    remaining = max(stage.total - done - failed, 0)
    rate = stage.rate
    time_left: float | None = 0.0
    if remaining:
        if running_since is not None:
            rate = _recent_rate(ledger, stage.key, running_since)
        time_left = remaining / rate if rate else None
    failures = []
    if failed:
        rows = itertools.islice(ledger.rows(stage.key, FAILED), MOST_FAILURES)
        failures = [Failure.of(row, stage.grid, stage.image) for row in rows]
    return StageReport(output, stage.name, stage.total, done, failed, remaining, rate, time_left, failures)


def report_without_ledger(output: str, stage: StageSummary, done: int) -> StageReport:
    """Return the report of a stage that has no failed block, and is not running."""
    finished = done >= stage.total
    return StageReport(
        output=output,
        name=stage.name,
        total=stage.total,
        done=done,
        failed=0,
        remaining=stage.total - done,
        rate=stage.rate if finished else None,
        time_left=0.0 if finished else None,
        failures=[],
    )


def _recent_rate(ledger: Ledger, key: str, running_since: float) -> float | None:
    now = time.time()
    for period in _RATE_PERIODS:
        start = max(now - period, running_since)
        count = ledger.recent(key, start)
        if count >= _ENOUGH_BLOCKS:
            break
    if count == 0 or now <= start:
        return None
    return count / (now - start)
