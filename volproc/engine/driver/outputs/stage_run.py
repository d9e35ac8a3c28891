"""The driver's account of one stage: how many of its blocks are done, and how fast they come."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from volproc.engine.driver.outputs.folder_run import PREPARED_FILE
from volproc.engine.errors import is_fault_of_image
from volproc.engine.reports import StageSummary
from volproc.engine.workfolder.folder import WorkFolder
from volproc.errors import VolprocError
from volproc.graph.operation import Operation
from volproc.graph.stage import Stage
from volproc.ledger import DONE, Ledger


class StageOwner(Protocol):
    """The members of `OutputRun` that a stage's account uses."""

    operation: Operation
    folder: WorkFolder

    def require_intact(self) -> None: ...


@dataclass(eq=False)
class StageRun:
    """How far one stage is in this run. The counts are of blocks."""

    output_run: StageOwner
    stage: Stage
    prepared: bool = False
    wanted: NDArray[np.bool_] | None = None  # for each block, whether it has work; None means all
    total: int = 0
    done: int = 0
    done_before: int = 0  # by earlier runs
    failing: int = 0  # blocks whose last attempt failed
    failed_before: int = 0  # in the run before this one
    given_up: bool = False  # true if the stage cannot finish in this run
    why_given_up: str | None = None  # unless the failed blocks say it all
    idle_rounds: int = 0  # the phases in a row in which it finished no block
    began: float | None = None
    ended: float | None = None
    first_progress: tuple[float, int] | None = None  # the time and `done` when that was first seen to rise

    @property
    def finished(self) -> bool:
        return self.prepared and self.done >= self.total

    @property
    def remaining(self) -> int:
        return self.total - self.done

    @property
    def expected(self) -> int:
        """The blocks that have work. Until the stage is prepared, all may have."""
        return self.total if self.prepared else self.stage.grid.count

    @property
    def image(self) -> str | None:
        """The image of a collection that the stage works on."""
        return self.stage.image or self.output_run.operation.image

    @property
    def seconds(self) -> float:
        """The time that the stage has taken in this run."""
        if self.began is None:
            return 0.0
        return (self.ended or time.monotonic()) - self.began

    @property
    def rate(self) -> float | None:
        """Blocks a second. While the stage runs, the time that its jobs spent in the queue is left out."""
        if self.first_progress is None:
            return None
        since, done_then = self.first_progress
        if self.finished or self.done == done_then:
            return (self.done - self.done_before) / (self.seconds or 1)
        return (self.done - done_then) / (time.monotonic() - since)

    def prepare(self, *, inputs_are_finished: bool) -> None:
        """Have the stage create its outputs, unless this run or an earlier one has done so."""
        if self.prepared:
            return
        self.stage.folder.mkdir(parents=True, exist_ok=True)
        try:
            self.stage.prepare()
            if inputs_are_finished:
                self.stage.survey_source()
        except VolprocError as error:
            if self.image is None or not is_fault_of_image(error):
                raise
            self.give_up(str(error))
            return
        (self.stage.folder / PREPARED_FILE).touch()  # if a power cut takes it back, the stage starts over
        self.start_counting()

    def was_prepared_before(self) -> bool:
        return (self.stage.folder / PREPARED_FILE).exists()

    def start_counting(self) -> None:
        """Find out which blocks of the prepared stage have work, and how many are done."""
        self.prepared = True
        self.wanted = self.stage.wanted()
        self.total = self.stage.grid.count if self.wanted is None else int(self.wanted.sum())
        self.done = self.stage.ledger.count(self.stage.key, DONE)
        self.done_before = self.done

    def note_counts(self, done: int, failing: int) -> None:
        self.done = done
        self.failing = failing
        if self.first_progress is None and self.done > self.done_before:
            self.first_progress = (time.monotonic(), self.done)
        if self.finished and self.began is not None and self.ended is None:
            self.ended = time.monotonic()

    def give_up(self, why: str | None = None) -> None:
        self.given_up = True
        self.why_given_up = why

    def skipped(self) -> NDArray[np.bool_]:
        """Return for each block whether it has no work, or is done."""
        skipped = np.zeros(self.stage.grid.count, bool) if self.wanted is None else ~self.wanted
        if self.done > 0:
            skipped[self.stage.ledger.done(self.stage.key)] = True
        return skipped

    def summary(self) -> StageSummary:
        stage = self.stage
        grid = stage.grid
        total = self.expected
        return StageSummary(
            stage.title, stage.key, grid.shape, grid.block, grid.times, total, self.rate, self.image
        )


def recount(stage_runs: Iterable[StageRun]) -> None:
    """Read from the ledgers how many blocks of each unfinished stage are done, and how many have failed."""
    by_ledger: dict[Ledger, list[StageRun]] = defaultdict(list)
    for stage_run in stage_runs:
        if not stage_run.finished:
            by_ledger[stage_run.stage.ledger].append(stage_run)
    for ledger, its_stage_runs in by_ledger.items():
        counts = ledger.counts([stage_run.stage.key for stage_run in its_stage_runs])
        for stage_run in its_stage_runs:
            stage_run.note_counts(*counts.get(stage_run.stage.key, (0, 0)))
