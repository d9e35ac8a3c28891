"""Progress on standard error: a bar for each stage on a terminal, plain lines elsewhere."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable
from typing import Any

from volproc.engine.driver.output_run import Task
from volproc.text import counted, duration

_LINE_SECONDS = 30


class Silent:
    def update(self, tasks: Iterable[Task]) -> None:
        return None

    def say(self, line: str) -> None:
        return None

    def close(self) -> None:
        return None


class Lines(Silent):
    def __init__(self) -> None:
        self._said: dict[Task, float] = {}

    def update(self, tasks: Iterable[Task]) -> None:
        now = time.monotonic()
        for task in tasks:
            last = self._said.get(task)
            if last is None or now - last > _LINE_SECONDS or (task.finished and last != float("inf")):
                self._said[task] = float("inf") if task.finished else now
                self.say(f"{task.title}: {task.done:,}/{counted(task.total, 'block')}{_pace(task)}")

    def say(self, line: str) -> None:
        print(line, file=sys.stderr, flush=True)


class Bars(Lines):
    def __init__(self) -> None:
        from rich import progress
        from rich.console import Console

        self._bars = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.fields[pace]}", markup=False),
            console=Console(stderr=True),
            refresh_per_second=4,
            redirect_stdout=False,
        )
        self._ids: dict[Task, Any] = {}
        self._bars.start()

    def update(self, tasks: Iterable[Task]) -> None:
        for task in tasks:
            if task not in self._ids:
                self._ids[task] = self._bars.add_task(task.title, total=task.total, pace="")
            self._bars.update(self._ids[task], completed=task.done, pace=_pace(task).removeprefix(", "))

    def close(self) -> None:
        self._bars.stop()


def display(shown: bool, *, bars: bool) -> Silent:
    return Silent() if not shown else Bars() if bars and sys.stderr.isatty() else Lines()


def _pace(task: Task) -> str:
    failed = f", {task.failing:,} failed" if task.failing else ""
    if (rate := task.rate) is None:
        return failed
    speed = f"{rate:,.1f} a second" if rate >= 1 else f"one in {duration(1 / rate)}"
    left = (
        f"took {duration(task.seconds)}"
        if task.finished
        else f"{duration((task.total - task.done) / rate)} left"
    )
    return f"{failed}, {speed}, {left}"
