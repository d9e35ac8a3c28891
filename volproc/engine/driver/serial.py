"""Phases run in the calling process, one block after another, for `workers=0`."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from volproc.engine.driver.output_run import Task
from volproc.engine.driver.phases import Phase
from volproc.engine.worker.attempt import Attempt, Setting, Station, set_up


class Serial:
    def __init__(self, setting: Setting) -> None:
        self._setting = setting

    def run(self, phase: Phase, watch: Callable[[], bool]) -> bool:
        """Try each block. `watch` is called often, and ends the phase early by returning True."""
        return all(self._run(task, links, watch) for task, links in phase.items())

    def _run(self, task: Task, links: list[Task], watch: Callable[[], bool]) -> bool:
        linked = [(before.stage, before.wanted) for before in links]
        station = Station(task.stage, task.target.folder, self._setting, linked)
        with set_up(task.stage) as function:
            for index in np.flatnonzero(~task.skipped()):
                while (attempt := Attempt(station, int(index))).begin():
                    if attempt.compute(function):
                        attempt.commit()
                    if not attempt.again:
                        break
                if watch():
                    return False
        return True
