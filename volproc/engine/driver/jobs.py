"""The jobs of one pool of workers: started when there is work, and replaced while that is of use."""

from __future__ import annotations

import itertools
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from volproc.engine.errors import (
    DISK_FULL_STATUS,
    MEMORY_ADVICE,
    TIMED_OUT_STATUS,
    RunStopped,
    disk_full_error,
)
from volproc.errors import InputError
from volproc.launch.base import Ended, Launcher

_LOG_LINES = 25  # of a worker's log, in a message
_LOG_BYTES = 20_000  # that are read to find those lines
_LONGEST_REFUSAL = 600  # seconds for which a scheduler that took jobs before may refuse new ones
log = logging.getLogger("volproc")


# Two values by which the supervisor tells whether its workers get anywhere. The first changes whenever a
# block is begun, and the second whenever one is finished or fails.
Activity = tuple[object, object]


@dataclass
class _Job:
    handle: Any  # what the launcher returned
    log: Path
    queued: bool = True


class JobSupervisor:
    """Keeps as many jobs of one launcher running as there is work for.

    Each job runs `command` with the variables `env`, and writes a log in the folder `logs` whose name
    begins with `name`.
    """

    def __init__(
        self, launcher: Launcher, command: Sequence[str], env: Mapping[str, str], logs: Path, name: str
    ) -> None:
        self._launcher = launcher
        self._command = command
        self._env = env
        self._log_paths = (logs / f"{name}-{number}.log" for number in itertools.count())
        self._jobs: dict[int, _Job] = {}  # by slot, which is the worker's number within the pool
        self._wanted_jobs = 0
        self._most_jobs = 0  # that were ever wanted at once
        self._next_poll = 0.0
        self._has_started_a_job = False
        self._refused_since: float | None = None
        self._last_begun: object = None
        self._last_ended: object = None
        self._crashes = 0  # jobs that ended by themselves since a block was last begun
        self._deaths = 0  # jobs that ended in any way since a block last ended
        self.ended_logs: set[str] = set()  # the logs of the jobs that have ended

    def resize(self, blocks: int) -> None:
        """Ask for one worker for each of `blocks`, up to the size of the pool."""
        wanted = min(self._launcher.n, blocks)
        if wanted > self._wanted_jobs:
            self._next_poll = 0.0
        self._wanted_jobs = wanted
        self._most_jobs = max(self._most_jobs, wanted)

    def poll(self, activity: Callable[[], Activity]) -> None:
        """Look for jobs that have ended, and start the missing ones. This may be called at any rate."""
        if time.monotonic() < self._next_poll:
            return
        self._next_poll = time.monotonic() + self._launcher.poll_seconds
        for job, ending in self._collect_ended():
            self._handle_ending(job, ending, activity())
        while len(self._jobs) < self._wanted_jobs:
            free_slot = next(slot for slot in itertools.count() if slot not in self._jobs)
            if not self._start(free_slot):
                break

    def stop_all(self, grace_seconds: float = 0.0) -> None:
        """End all jobs. Those that are running get `grace_seconds` to end by themselves."""
        self._wanted_jobs = 0
        deadline = time.monotonic() + grace_seconds
        try:
            while self._jobs and time.monotonic() < deadline:
                self._collect_ended()
                self._stop([slot for slot, job in self._jobs.items() if job.queued])
                if self._jobs:
                    time.sleep(min(self._launcher.poll_seconds / 10, 0.5))
        finally:
            self._stop(list(self._jobs))

    def _start(self, slot: int) -> bool:
        """Start a job. Return False if the scheduler refuses it for now."""
        log_path = next(self._log_paths)
        command = [*self._command, f"--name={log_path.stem}"]
        try:
            handle = self._launcher.start(slot, command, log_path, self._env)
        except InputError as error:
            if not self._has_started_a_job:
                raise
            # A full queue, or a controller that restarts, is no reason to end a long run.
            if self._refused_since is None:
                self._refused_since = time.monotonic()
                log.warning("%s; trying again", error)
            if not self._jobs and time.monotonic() - self._refused_since > _LONGEST_REFUSAL:
                raise RunStopped(str(error)) from None
            return False
        self._jobs[slot] = _Job(handle, log_path)
        self._has_started_a_job = True
        self._refused_since = None
        return True

    def _collect_ended(self) -> list[tuple[_Job, Ended]]:
        """Ask the launcher about all jobs. Remove those that have ended, and return how they did."""
        if not self._jobs:
            return []
        jobs = dict(self._jobs)
        states = self._launcher.poll([job.handle for job in jobs.values()])
        ended = []
        for (slot, job), state in zip(jobs.items(), states, strict=True):
            job.queued = state == "queued"
            if isinstance(state, Ended):
                del self._jobs[slot]
                self.ended_logs.add(str(job.log))
                ended.append((job, state))
        return ended

    def _stop(self, slots: list[int]) -> None:
        if slots:
            self._launcher.stop([self._jobs[slot].handle for slot in slots])
        for slot in slots:
            del self._jobs[slot]

    def _handle_ending(self, job: _Job, ending: Ended, activity: Activity) -> None:
        """Warn that a job has ended, or raise an error if replacing it would be of no use."""
        if ending.status == DISK_FULL_STATUS:
            raise disk_full_error(f"under {job.log.parents[1]}")
        if self._wanted_jobs == 0:
            return
        begun, ended = activity
        if begun != self._last_begun:
            self._last_begun = begun
            self._crashes = 0
        if ended != self._last_ended:
            self._last_ended = ended
            self._deaths = 0
        self._deaths += 1
        if not ending.killed:
            self._crashes += 1

        if self._crashes >= self._most_jobs + 3:
            raise RunStopped(f"workers end before they begin a block ({ending.cause}).{_log_tail(job.log)}")
        if self._deaths >= 4 * self._most_jobs + 16:
            raise RunStopped(
                f"{self._deaths} workers ended with no block finished ({ending.cause}). If they ran "
                f"out of memory or of time, {MEMORY_ADVICE}.{_log_tail(job.log)}"
            )
        if ending.status == TIMED_OUT_STATUS:
            log.warning("a block timed out, and its worker is replaced. Log: %s", job.log)
        elif self._crashes == 0 or self._deaths == 1:  # a series of crashes gets only one warning
            advice = f"; if it ran out of memory, {MEMORY_ADVICE}" if ending.short_of_memory else ""
            log.warning("a worker ended (%s), and is replaced%s. Log: %s", ending.cause, advice, job.log)


def _log_tail(path: Path) -> str:
    """Return the end of a worker's log, to be appended to a message."""
    try:
        with open(path, "rb") as file:
            file.seek(max(path.stat().st_size - _LOG_BYTES, 0))
            text = file.read().decode(errors="replace")
    except OSError:
        return f" Its log, {path}, is missing: can the workers reach that folder?"
    lines = text.rstrip().splitlines()[-_LOG_LINES:]
    return "\n".join([f" The end of {path}:", *lines])
