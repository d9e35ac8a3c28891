"""The jobs of one pool: started when there is work, and replaced for as long as that is of use."""

from __future__ import annotations

import itertools
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from volproc.engine.worker.attempt import OUT_OF_MEMORY, DiskFull
from volproc.errors import InputError
from volproc.launch.base import Ended, Launcher

DISK_FULL_STATUS, TIMED_OUT_STATUS = 28, 75  # of a worker
_TAIL = 25  # lines of a log in a message
_REFUSED_FOR = 600  # seconds for which a scheduler that took jobs before may refuse new ones
log = logging.getLogger("volproc")


class WorkersFailed(Exception):
    """Workers end, and new ones would too."""


@dataclass
class _Job:
    handle: Any
    log: Path
    queued: bool = True


@dataclass(frozen=True)
class Activity:
    """Numbers that change whenever any block is begun, and whenever one ends for good."""

    begun: object
    ended: object


class Crew:
    def __init__(
        self, launcher: Launcher, command: Sequence[str], env: Mapping[str, str], logs: Path, name: str
    ) -> None:
        self._launcher, self._command, self._env = launcher, command, env
        self._logs = (logs / f"{name}-{number}.log" for number in itertools.count())
        self._jobs: dict[int, _Job] = {}
        self._size, self._most, self._due = 0, 0, 0.0
        self._started = False
        self._refused: float | None = None  # since when
        self._seen = Activity(None, None)
        self._crashes = self._deaths = 0  # since a block was begun, and since one ended
        self.lost: set[str] = set()  # the logs of jobs that have ended

    def need(self, blocks: int) -> None:
        """Have a worker for each of `blocks`, as far as the pool goes."""
        size = min(self._launcher.n, blocks)
        self._most = max(self._most, size)
        self._size, self._due = size, 0.0 if size > self._size else self._due

    def tend(self, activity: Callable[[], Activity]) -> None:
        if time.monotonic() < self._due:
            return
        self._due = time.monotonic() + self._launcher.poll_seconds
        for job, ending in self._poll():
            self._judge(job, ending, activity())
        free = (slot for slot in itertools.count() if slot not in self._jobs)
        for slot in list(itertools.islice(free, max(self._size - len(self._jobs), 0))):
            if not self._start(slot):
                break

    def dismiss(self, patience: float = 0.0) -> None:
        """End all jobs. Those that run get `patience` seconds to end by themselves."""
        self._size, deadline = 0, time.monotonic() + patience
        try:
            while self._jobs and time.monotonic() < deadline:
                self._poll()
                self._stop([slot for slot, job in self._jobs.items() if job.queued])
                time.sleep(min(self._launcher.poll_seconds / 10, 0.5) if self._jobs else 0)
        finally:
            self._stop(list(self._jobs))

    def _start(self, slot: int) -> bool:
        path = next(self._logs)
        command = [*self._command, f"--name={path.stem}"]
        try:
            self._jobs[slot] = _Job(self._launcher.start(slot, command, path, self._env), path)
        except InputError as error:
            if not self._started:
                raise
            # A full queue, or a controller that restarts, is no reason to end a long run.
            if self._refused is None:
                self._refused = time.monotonic()
                log.warning("%s; trying again", error)
            if not self._jobs and time.monotonic() - self._refused > _REFUSED_FOR:
                raise WorkersFailed(str(error)) from None
            return False
        self._started, self._refused = True, None
        return True

    def _poll(self) -> list[tuple[_Job, Ended]]:
        states = self._launcher.poll([job.handle for job in self._jobs.values()]) if self._jobs else []
        ended = []
        for (slot, job), state in zip(list(self._jobs.items()), states, strict=True):
            job.queued = state == "queued"
            if isinstance(state, Ended):
                ended.append((self._jobs.pop(slot), state))
                self.lost.add(str(job.log))
        return ended

    def _stop(self, slots: list[int]) -> None:
        if slots:
            self._launcher.stop([self._jobs[slot].handle for slot in slots])
        for slot in slots:
            del self._jobs[slot]

    def _judge(self, job: _Job, ending: Ended, now: Activity) -> None:
        if ending.status == DISK_FULL_STATUS:
            raise DiskFull(f"under {job.log.parents[1]}")
        if not self._size:  # the pool has no work
            return
        self._crashes = (self._crashes if now.begun == self._seen.begun else 0) + (not ending.killed)
        self._deaths = (self._deaths if now.ended == self._seen.ended else 0) + 1
        self._seen = now
        if self._crashes >= self._most + 3:
            raise WorkersFailed(f"workers end before they begin a block ({ending.cause}).{_tail(job.log)}")
        if self._deaths >= 4 * self._most + 16:
            raise WorkersFailed(
                f"{self._deaths} workers ended with no block finished ({ending.cause}). If they ran "
                f"out of memory or of time, {OUT_OF_MEMORY}.{_tail(job.log)}"
            )
        if ending.status == TIMED_OUT_STATUS:
            log.warning("a block timed out, and its worker is replaced. Log: %s", job.log)
        elif self._crashes == 0 or self._deaths == 1:
            memory = f"; if it ran out of memory, {OUT_OF_MEMORY}" if ending.short_of_memory else ""
            log.warning("a worker ended (%s), and is replaced%s. Log: %s", ending.cause, memory, job.log)


def _tail(path: Path) -> str:
    try:
        with open(path, "rb") as file:
            file.seek(max(path.stat().st_size - 20_000, 0))
            lines = file.read().decode(errors="replace").rstrip().splitlines()[-_TAIL:]
    except OSError:
        return f" Its log, {path}, is missing: can the workers reach that folder?"
    return "\n".join([f" The end of {path}:", *lines])
