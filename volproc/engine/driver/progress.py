"""Progress on standard error: a bar for each stage on a terminal, and plain lines elsewhere.

The same stage of all images of a collection has one line. So has that of many separate outputs.
"""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from volproc.engine.driver.outputs.stage_run import StageRun
from volproc.engine.planning.resume import Decision
from volproc.engine.workfolder.digest_stage import DigestStage
from volproc.graph.operation import Operation
from volproc.graph.stage import Stage
from volproc.text import counted, duration

_SECONDS_BETWEEN_LINES = 30
MOST_SEPARATE_OUTPUTS = 10  # that get lines of their own


@dataclass(eq=False)
class _Line:
    """The stages that are shown as one. The counts are of blocks."""

    title: str
    # By operation and name: each stage's account, or until it has one, its number of blocks.
    stages: dict[tuple[Operation, str], StageRun | int] = field(default_factory=dict)
    due: float = 0.0  # the time at which the next plain line is printed
    bar_id: Any = None

    def begun(self) -> list[StageRun]:
        return [each for each in self.stages.values() if isinstance(each, StageRun)]

    def total(self) -> int:
        return sum(each if isinstance(each, int) else each.expected for each in self.stages.values())


class Progress:
    """Shows how far the stages of `decisions` are. With `shown=False` it shows nothing."""

    def __init__(self, decisions: Sequence[Decision] = (), *, shown: bool, bars: bool) -> None:
        self._shown = shown
        self._bars = _start_bars() if shown and bars and sys.stderr.isatty() else None
        unfinished = [decision for decision in decisions if not decision.manifest.complete]
        self._has_many_outputs = len({decision.folder for decision in unfinished}) > MOST_SEPARATE_OUTPUTS
        self._lines: dict[str, _Line] = {}
        self._line_of: dict[StageRun, _Line] = {}
        for decision in unfinished if shown else ():
            for stage in decision.stages if decision.manifest.recipe is not None else ():
                self._line(decision.operation, stage).stages[decision.operation, stage.name] = (
                    stage.grid.count
                )

    def track(self, stage_runs: Iterable[StageRun]) -> None:
        """Count these stages in their lines from now on."""
        for stage_run in stage_runs if self._shown else ():
            if stage_run not in self._line_of:
                operation = stage_run.output_run.operation
                line = self._line_of[stage_run] = self._line(operation, stage_run.stage)
                line.stages[operation, stage_run.stage.name] = stage_run

    def update(self, stage_runs: Iterable[StageRun]) -> None:
        """Show the lines of these stages, which must be tracked."""
        if not self._shown:
            return
        for line in dict.fromkeys(map(self._line_of.__getitem__, stage_runs)):
            if self._bars is None:
                self._print_if_due(line)
            else:
                self._update_bar(self._bars, line)

    def say(self, line: str) -> None:
        if self._shown:
            print(line, file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._bars is not None:
            self._bars.stop()

    def _line(self, operation: Operation, stage: Stage) -> _Line:
        owner = (
            operation.name if self._has_many_outputs else Path((operation.collection or operation).path).name
        )
        title = "input files" if isinstance(stage, DigestStage) else f"{owner} {stage.title}"
        if not self._has_many_outputs and operation.collection is None:
            key = f"{operation.path} {operation.name} {title}"  # outputs in two folders may have one name
        else:
            key = title
        return self._lines.setdefault(key, _Line(title))

    def _print_if_due(self, line: _Line) -> None:
        """Print a line when its stage starts, when it finishes, and now and then in between."""
        now = time.monotonic()
        done = sum(stage_run.done for stage_run in line.begun())
        total = line.total()
        just_finished = done >= total and line.due != math.inf
        if now < line.due and not just_finished:
            return
        line.due = math.inf if done >= total else now + _SECONDS_BETWEEN_LINES
        count = f"{done:,}/{counted(total, 'block')}"
        self.say(f"{line.title}: {', '.join([count, *_pace(line.begun(), total - done)])}")

    def _update_bar(self, bars: Any, line: _Line) -> None:
        done = sum(stage_run.done for stage_run in line.begun())
        total = line.total()
        if line.bar_id is None:
            line.bar_id = bars.add_task(line.title, total=total, pace="")
        bars.update(
            line.bar_id, completed=done, total=total, pace=", ".join(_pace(line.begun(), total - done))
        )


def _start_bars() -> Any:
    from rich import progress
    from rich.console import Console

    bars = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.fields[pace]}", markup=False),
        console=Console(stderr=True),
        refresh_per_second=4,
        redirect_stdout=False,
    )
    bars.start()
    return bars


def _pace(stage_runs: list[StageRun], remaining: int) -> list[str]:
    """Return remarks on the failures, the speed and the time of some stages, as far as they are known."""
    remarks = []
    if failing := sum(stage_run.failing for stage_run in stage_runs):
        remarks.append(f"{failing:,} failed")
    rate, seconds = stage_runs[0].rate, stage_runs[0].seconds
    if len(stage_runs) > 1:
        began = min((each.began for each in stage_runs if each.began is not None), default=-math.inf)
        ended = time.monotonic() if remaining else max(each.ended or began for each in stage_runs)
        seconds = ended - began
        computed = sum(each.done - each.done_before for each in stage_runs)
        rate = computed / seconds if computed and seconds > 0 else None
    if rate is None:
        return remarks
    remarks.append(f"{rate:,.1f} a second" if rate >= 1 else f"one in {duration(1 / rate)}")
    remarks.append(f"{duration(remaining / rate)} left" if remaining else f"took {duration(seconds)}")
    return remarks
