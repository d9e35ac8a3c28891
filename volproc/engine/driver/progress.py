"""Progress on standard error: a bar for each stage on a terminal, and plain lines elsewhere."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Iterable
from typing import Any

from volproc.engine.driver.output_run import StageRun
from volproc.text import counted, duration

_SECONDS_BETWEEN_LINES = 30


class Progress:
    """Shows how far the stages are. With `shown=False` it shows nothing."""

    def __init__(self, *, shown: bool, bars: bool) -> None:
        self._shown = shown
        self._bars = _start_bars() if shown and bars and sys.stderr.isatty() else None
        self._bar_ids: dict[StageRun, Any] = {}
        self._next_line: dict[StageRun, float] = {}  # the time at which each stage's next line is due

    def update(self, stage_runs: Iterable[StageRun]) -> None:
        if not self._shown:
            return
        for stage_run in stage_runs:
            if self._bars is None:
                self._print_line_if_due(stage_run)
            else:
                self._update_bar(self._bars, stage_run)

    def say(self, line: str) -> None:
        if self._shown:
            print(line, file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._bars is not None:
            self._bars.stop()

    def _print_line_if_due(self, stage_run: StageRun) -> None:
        """Print a line when a stage starts, when it finishes, and now and then in between."""
        now = time.monotonic()
        due = self._next_line.get(stage_run, now)
        just_finished = stage_run.finished and due != math.inf
        if now < due and not just_finished:
            return
        self._next_line[stage_run] = math.inf if stage_run.finished else now + _SECONDS_BETWEEN_LINES
        count = f"{stage_run.done:,}/{counted(stage_run.total, 'block')}"
        self.say(f"{stage_run.title}: {', '.join([count, *_pace(stage_run)])}")

    def _update_bar(self, bars: Any, stage_run: StageRun) -> None:
        if stage_run not in self._bar_ids:
            self._bar_ids[stage_run] = bars.add_task(stage_run.title, total=stage_run.total, pace="")
        bars.update(self._bar_ids[stage_run], completed=stage_run.done, pace=", ".join(_pace(stage_run)))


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


def _pace(stage_run: StageRun) -> list[str]:
    """Return remarks on a stage's failures, its speed and its time, as far as they are known."""
    remarks = []
    if stage_run.failing:
        remarks.append(f"{stage_run.failing:,} failed")
    rate = stage_run.rate
    if rate is None:
        return remarks
    remarks.append(f"{rate:,.1f} a second" if rate >= 1 else f"one in {duration(1 / rate)}")
    if stage_run.finished:
        remarks.append(f"took {duration(stage_run.seconds)}")
    else:
        remarks.append(f"{duration(stage_run.remaining / rate)} left")
    return remarks
