"""The course of a run: phase after phase, until nothing more can be done."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from typing import Protocol

from volproc.engine.driver.output_run import Target, Task
from volproc.engine.driver.phases import Phase, next_phase
from volproc.engine.driver.progress import Silent
from volproc.engine.worker.attempt import DISK_FULL, DiskFull
from volproc.graph.operation import Operation
from volproc.ledger import FAILED

_EARLY_FAILURES, _MANY_FAILURES = 20, 1000  # blocks that stop a stage: with none finished, and in any case
_IDLE_ROUNDS = 3


class Executor(Protocol):
    def run(self, phase: Phase, watch: Callable[[], bool]) -> bool:
        """Whether every block was tried."""


def drive(targets: Mapping[Operation, Target], executor: Executor, progress: Silent, retries: int) -> None:
    while phase := next_phase(targets):
        before = {task: task.done for task in phase}
        for task in phase:
            task.began = task.began or time.monotonic()
        watch = _Watch(phase, progress, retries)
        watch.count()
        tried_all = executor.run(phase, watch)
        watch.count()
        interrupted = any(task.given_up for task in phase)
        for task, links in phase.items():
            if task.finished or task.given_up:
                continue
            held_up = tried_all and any(other.given_up for other in links)
            if held_up or task.done + _failed(task, retries) == task.total:
                task.given_up = "unfinished"
            elif not interrupted:
                # daisy may have been told of blocks that the ledger does not hold, or may have died.
                task.idle_rounds = 0 if task.done > before[task] else task.idle_rounds + 1
                if task.idle_rounds >= _IDLE_ROUNDS:
                    task.given_up = f"no worker finished a block in {_IDLE_ROUNDS} rounds"


class _Watch:
    """Counts blocks in the ledger, and says when a stage has failed too often to go on."""

    def __init__(self, phase: Phase, progress: Silent, retries: int) -> None:
        self._phase, self._progress, self._retries, self._due = phase, progress, retries, 0.0
        self._checked: dict[Task, int] = {}

    def __call__(self) -> bool:
        if (start := time.monotonic()) < self._due:
            return False
        self.count()
        # Counting a million rows takes a while, and should not slow the workers.
        self._due = start + max(0.02, 30 * (time.monotonic() - start))
        for task in self._phase:
            limit = _MANY_FAILURES if task.done > task.resumed else _EARLY_FAILURES
            limit += task.failed_before
            if limit <= task.failing < task.total - task.done and _failed(task, self._retries) >= limit:
                task.given_up = f"stopped early, since {task.failing:,} blocks failed"
        return any(task.given_up for task in self._phase)

    def count(self) -> None:
        for task in self._phase:
            if task.finished:
                continue
            task.recount()
            if task.failing > self._checked.get(task, 0):
                self._checked[task] = task.failing
                for row in task.target.ledger.rows(task.key, FAILED):
                    if row.error.startswith(DISK_FULL):
                        raise DiskFull(row.error.partition("\n")[0].removeprefix(f"{DISK_FULL}: "))
        self._progress.update(self._phase)


def _failed(task: Task, retries: int) -> int:
    """The blocks that have no attempt left."""
    return sum(row.errors > retries for row in task.target.ledger.rows(task.key, FAILED))
