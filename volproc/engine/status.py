"""How far outputs are: the report of a run, and the same figures read back from a work folder."""

from __future__ import annotations

import itertools
import logging
import os
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

from volproc.engine.workfolder import ledgers
from volproc.engine.workfolder.faults import Fault, FaultFolder
from volproc.engine.workfolder.folder import WorkFolder
from volproc.engine.workfolder.locate import Location, locate
from volproc.errors import VolprocError
from volproc.graph.grid import Grid
from volproc.graph.lineage.walk import Lineage, lineage_of, redone_inputs
from volproc.ledger import DONE, FAILED, Ledger, Row

log = logging.getLogger("volproc")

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

    @classmethod
    def of(cls, row: Row, grid: Grid) -> Failure:
        roi = grid.roi(row.block)
        return cls(
            block=row.block,
            time=grid.cell(row.block)[0],
            roi=list(zip(roi.begin, roi.end, strict=True)),
            host=row.host,
            error=row.error,
            log=row.log,
        )

    def __str__(self) -> str:
        region = ", ".join(f"{start}:{stop}" for start, stop in self.roi)
        when = f" at time {self.time}" if self.time else ""
        return f"block {self.block} [{region}]{when} on {self.host}"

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


@dataclass(frozen=True)
class Status:
    """What `volproc status` shows of one output."""

    path: str
    complete: bool
    running: bool
    stages: list[StageReport]
    findings: list[str]
    operation: str
    inputs: list[dict[str, str]]  # the `name`, `path` and `state` of each
    out_of_date: bool
    redone: list[str]  # the paths of the inputs, near or far, that have been redone since
    upstream: list[Status] = field(default_factory=list)  # the outputs that lead to this one, nearest first
    host: str | None = None  # of the driver, while it runs
    retired: list[RetiredWorker] = field(default_factory=list)  # in the last run


def status(out: str | os.PathLike[str], db: str | None = None, workdir: str | None = None) -> Status:
    """Read how far the output at `out` is, and those that lead to it, during a run or after it."""
    locations = locate(out, workdir)
    lineage = lineage_of([location.stored for location in locations], workdir)
    upstream = []
    for earlier in locate_upstream(locations, lineage, workdir):
        try:
            upstream.append(_status_of(earlier, lineage, db))
        except VolprocError as error:
            log.warning("the progress of %s cannot be read: %s", earlier[0].path, error)
    return replace(_status_of(locations, lineage, db), upstream=upstream)


def locate_upstream(locations: list[Location], lineage: Lineage, workdir: str | None) -> list[list[Location]]:
    """Return what `locate` finds at each path of `lineage`, other than the path of `locations`."""
    workdirs = {stored.path: workdir or stored.manifest.workdir for stored in lineage}
    del workdirs[locations[0].path]
    upstream = []
    for path, its_workdir in workdirs.items():
        try:
            upstream.append(locate(path, its_workdir))
        except VolprocError as error:
            log.warning("%s is left out: %s", path, error)
    return upstream


def _status_of(locations: list[Location], lineage: Lineage, db: str | None) -> Status:
    path = locations[0].path
    results = [stored for stored in lineage if stored.path == path]
    # Levels that were added in place have their own image as an input, which goes without saying.
    sources = [source for stored in results for source in lineage[stored] if source.path != path]
    redone = redone_inputs(lineage, results)
    finished = [location for location in locations if location.manifest.complete]
    unfinished = [location for location in locations if not location.manifest.complete]
    running = [location.folder for location in unfinished if location.folder.is_locked()]
    holder = running[0].last_holder() if running else None
    return Status(
        path=path,
        complete=not unfinished,
        running=bool(running),
        stages=[report for location in locations for report in stage_reports(location, db)],
        findings=[finding for location in finished for finding in location.manifest.findings],
        operation=locations[0].manifest.operation,
        inputs=[{"name": source.name, "path": source.path, "state": source.state} for source in sources],
        out_of_date=bool(redone),
        redone=redone,
        host=holder.host if holder else None,
        retired=retired_workers((unfinished or finished)[0].folder),
    )


def retired_workers(folder: WorkFolder) -> list[RetiredWorker]:
    """Return the workers that were retired in the last run that used this work folder."""
    last_run = folder.read("run")
    if last_run is None or not last_run["lead"]:  # a run with workers=0 has no board
        return []
    faults = FaultFolder(WorkFolder(Path(last_run["lead"])), last_run["run"]).read_all()
    return [RetiredWorker.of(fault) for fault in faults if fault.state == "retired"]


def stage_summaries(location: Location) -> list[StageSummary]:
    """Return the stages that the work folder lists for this output."""
    summary = location.folder.read("summary")
    if summary is None or summary["id"] != location.manifest.id:
        return []
    return [StageSummary(**stage) for stage in summary["stages"]]


def stage_reports(location: Location, db: str | None) -> list[StageReport]:
    """Return how far each stage of an output is. A finished output needs no ledger for that."""
    summaries = stage_summaries(location)
    if location.manifest.complete:
        return [_report_without_ledger(location.path, summary, finished=True) for summary in summaries]
    folder = location.folder
    current_run = folder.read("run") if folder.is_locked() else None
    running_since = current_run["since"] if current_run else None
    with ledgers.stored_ledger(folder, location.manifest.id, ledgers.database(db)) as ledger:
        if ledger is None:
            return [_report_without_ledger(location.path, summary, finished=False) for summary in summaries]
        return [stage_report(location.path, summary, ledger, running_since) for summary in summaries]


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
        failures = [Failure.of(row, stage.grid) for row in rows]
    return StageReport(output, stage.name, stage.total, done, failed, remaining, rate, time_left, failures)


def _report_without_ledger(output: str, stage: StageSummary, *, finished: bool) -> StageReport:
    """Return the report of a stage whose blocks are either all done, or none."""
    done = stage.total if finished else 0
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
