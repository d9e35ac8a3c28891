"""Tasks: the stages of a phase as daisy is given them.

A linked stage is a task of its own. The others share one, in which their blocks follow each other. So a
thousand images cost a worker no more connections than one, and it sets up only one stage at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from volproc.engine import daisy_adapter
from volproc.engine.driver.outputs.stage_run import StageRun
from volproc.engine.driver.phases import Phase
from volproc.graph.grid import MAX_BLOCKS, Grid


@dataclass(eq=False)
class Task:
    """Stages that one daisy task computes. They need the same workers, and have the same time limit."""

    id: str
    stage_runs: list[StageRun] = field(default_factory=list)
    links: list[Task] = field(default_factory=list)
    blocks: int = 0  # with those that are done, or have no work

    @property
    def finished(self) -> bool:
        return all(stage_run.finished for stage_run in reversed(self.stage_runs))

    @property
    def remaining(self) -> int:
        return sum(stage_run.remaining for stage_run in self.stage_runs)

    def for_daisy(self, time_limit: float | None) -> dict[str, Any]:
        stage = self.stage_runs[0].stage
        grid, halo = (
            (stage.grid, stage.halo) if len(self.stage_runs) == 1 else (Grid.items(self.blocks), (0,))
        )
        skipped = np.concatenate([stage_run.skipped() for stage_run in self.stage_runs])
        links = [task.id for task in self.links]
        return daisy_adapter.describe_task(
            self.id, grid, halo, skipped=skipped, links=links, time_limit=time_limit
        )


def tasks_of(phase: Phase, name: str, kind_of: Callable[[StageRun], Hashable]) -> list[Task]:
    """Return the tasks of a phase, whose ids end in `name`. Only stages of one kind may share a task."""
    linked = {each for stage_run, links in phase.items() if links for each in (stage_run, *links)}
    task_of: dict[StageRun, Task] = {}
    latest: dict[Hashable, Task] = {}  # by kind
    for stage_run, links in phase.items():
        kind = stage_run if stage_run in linked else kind_of(stage_run)
        count = stage_run.stage.grid.count
        if kind not in latest or latest[kind].blocks + count > MAX_BLOCKS:
            latest[kind] = Task(f"{stage_run.stage.key}-{name}", links=[task_of[before] for before in links])
        task = task_of[stage_run] = latest[kind]
        task.stage_runs.append(stage_run)
        task.blocks += count
    return list(dict.fromkeys(task_of.values()))
