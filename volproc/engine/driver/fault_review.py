"""Deciding whether a worker that keeps failing is broken, or has only met bad blocks.

A suspect takes no blocks while it waits for the answer. It is retired if other workers finish the blocks
that come after its own, and cleared if they fail too.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from volproc.engine.driver.outputs.stage_run import StageRun
from volproc.engine.reports import RetiredWorker
from volproc.engine.workfolder.faults import FAILURES_IN_A_ROW, Fault, FaultFolder
from volproc.ledger import FAILED, OPEN, Row

log = logging.getLogger("volproc")

_POLL_SECONDS = 0.2
_SETTLING_SECONDS = 1.5  # in which other broken workers can report too
# The seconds that a run waits in all for other workers to start: its own jobs, or those of the user.
_PATIENCE = 120
_PATIENCE_WITH_EXTERNAL_WORKERS = 10


@dataclass(frozen=True)
class Workers:
    """What the driver knows of the workers of one class, by their logs."""

    running: set[str] | None  # None if the user starts them
    queued: set[str]
    ended: set[str]


@dataclass(frozen=True)
class _Case:
    opened: float
    # The count of finished blocks beyond which some were begun after the suspect had failed.
    done_by_older_attempts: int


class FaultReview:
    """Answers the suspects of one run, and keeps the list of retired workers.

    `workers_of` returns the workers that compute a stage.
    """

    def __init__(self, faults: FaultFolder, workers_of: Callable[[StageRun], Workers], retries: int) -> None:
        self._faults = faults
        self._workers_of = workers_of
        self._retries = retries
        self._cases: dict[str, _Case] = {}  # by the suspect's log
        self._handed_back: set[str] = set()
        self._waiting_since: float | None = None
        self._next_poll = 0.0
        self.retired: dict[str, Fault] = {}  # by log

    def poll(self, running: Iterable[StageRun]) -> None:
        """Read the faults, and answer those that can be judged by now. This may be called at any rate."""
        if time.monotonic() < self._next_poll:
            return
        faults = self._faults.read_all(except_logs=self.retired)
        suspects = [fault for fault in faults if fault.state == "suspect"]
        for fault in faults:
            if fault.state == "suspect":
                stage_runs = [each for each in running if each.stage.title == fault.stage]
                self._answer(fault, self._is_broken(fault, stage_runs, suspects))
            elif fault.state == "retired":
                self._note_retirement(fault)
        self._next_poll = time.monotonic() + _POLL_SECONDS

    def retirement(self, worker_log: str) -> Fault | None:
        """Return the fault for which a worker was retired, if it was."""
        fault = self._faults.read(worker_log)
        if fault is None or fault.state != "retired":
            return None
        self._note_retirement(fault)
        return fault

    def _answer(self, fault: Fault, is_broken: bool | None) -> None:
        if is_broken is None:
            return
        self._cases.pop(fault.log, None)
        self._faults.write(replace(fault, state="retired" if is_broken else "cleared"))
        if is_broken:
            self._handed_back.update(fault.blocks)
            self.retirement(fault.log)

    def _note_retirement(self, fault: Fault) -> None:
        if fault.log not in self.retired:
            self.retired[fault.log] = fault
            log.warning("%s. Log: %s", RetiredWorker.of(fault), fault.log)

    def _is_broken(self, fault: Fault, stage_runs: list[StageRun], suspects: list[Fault]) -> bool | None:
        """Return whether the suspect is to blame for its failures, or None if it is too early to say."""
        has_few_failures = len(fault.blocks) < FAILURES_IN_A_ROW and not self.retired
        blocks_failed_elsewhere = fault.finished > 0 and self._handed_back.issuperset(fault.blocks)
        if not stage_runs or has_few_failures or blocks_failed_elsewhere:
            return False
        workers = self._workers_of(stage_runs[0])
        ignored = {suspect.log for suspect in suspects} | workers.ended | set(self.retired)
        if not _has_witness(workers, ignored, suspects):
            return False

        done = sum(stage_run.done for stage_run in stage_runs)
        under_way = [row for row in _rows(stage_runs, OPEN) if row.log not in ignored]
        case = self._cases.setdefault(fault.log, _Case(time.monotonic(), done + len(under_way)))
        if time.monotonic() - case.opened < _SETTLING_SECONDS:
            return None
        failures = list(_rows(stage_runs, FAILED))
        failures_of_others = [
            row for row in failures if row.log not in ignored and row.errors > self._retries
        ]
        if any(row.time >= fault.since for row in failures_of_others):
            return False
        if done > case.done_by_older_attempts:
            return True
        if under_way:
            return None
        has_untried_blocks = sum(stage_run.remaining for stage_run in stage_runs) > len(failures)
        if has_untried_blocks and self._may_wait(workers):
            return None
        done_in_this_run = sum(stage_run.done - stage_run.done_before for stage_run in stage_runs)
        return done_in_this_run > fault.finished and not failures_of_others

    def _may_wait(self, workers: Workers) -> bool:
        """Return whether there is still time to wait for another worker to begin a block."""
        self._waiting_since = self._waiting_since or time.monotonic()
        patience = _PATIENCE_WITH_EXTERNAL_WORKERS if workers.running is None else _PATIENCE
        return time.monotonic() - self._waiting_since < patience


def _has_witness(workers: Workers, ignored: set[str], suspects: list[Fault]) -> bool:
    """Return whether there may be a worker that can show if the blocks are good."""
    if workers.running is None or workers.running - ignored:
        return True
    # If all fail on several hosts, the queued jobs would too.
    return bool(workers.queued - ignored) and len({suspect.host for suspect in suspects}) == 1


def _rows(stage_runs: list[StageRun], state: int) -> Iterator[Row]:
    for stage in (stage_run.stage for stage_run in stage_runs if not stage_run.finished):
        yield from stage.ledger.rows(stage.key, state)
