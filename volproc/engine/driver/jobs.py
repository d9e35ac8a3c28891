"""The jobs of one pool of workers: started when there is work, and replaced while that is of use."""

from __future__ import annotations

import itertools
import logging
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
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
from volproc.engine.workfolder.faults import Fault
from volproc.errors import InputError
from volproc.launch.base import Ended, JobState, Launcher, Waiting
from volproc.text import counted

_LOG_LINES = 25  # of a worker's log, in a message
_LOG_BYTES = 20_000  # that are read to find those lines
_LONGEST_REFUSAL = 600  # seconds for which a scheduler that took jobs before may refuse new ones
_PATIENT_POLLS = 6  # for which a job may stay suspended
_POLLS_TO_APPEAR = 3  # that a scheduler may take to list a new job
_STRIKES = 2  # broken workers in a row after which a slot gets no more
log = logging.getLogger("volproc")


# Two values by which the supervisor tells whether its workers get anywhere. The first changes whenever a
# block is begun, and the second whenever one is finished or fails.
Activity = tuple[object, object]


@dataclass
class _Job:
    handle: Any  # what the launcher returned
    log: Path
    queued: bool = True
    was_listed: bool = False  # whether the launcher has ever known it
    bad_polls: int = 0  # in a row, at which it was suspended or unknown


class JobSupervisor:
    """Keeps as many jobs of one launcher running as there is work for.

    Each job runs `command` with the variables `env`, and writes a log in the folder `logs` whose name
    begins with `name`. `retirement` takes such a log, and returns the fault for which its worker was retired.
    """

    def __init__(
        self,
        launcher: Launcher,
        command: Sequence[str],
        env: Mapping[str, str],
        logs: Path,
        name: str,
        retirement: Callable[[str], Fault | None] = lambda log: None,
    ) -> None:
        self._given_launcher = launcher
        self._launcher = launcher  # which avoids the nodes of broken workers
        self._retirement = retirement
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
        self._last_cause: str | None = None  # of the last ending that the user was told of
        self._last_ended: object = None
        # By slot: the jobs that ended by themselves since a block was last begun.
        self._crashes: Counter[int] = Counter()
        self._strikes: Counter[int] = (
            Counter()
        )  # by slot: the workers in a row that were broken from the start
        self._never_listed = 0  # jobs in a row that the scheduler took and then did not know
        self._shown_reasons: set[str] = set()
        self._deaths = 0  # jobs that ended in any way since a block last ended
        self.ended_logs: set[str] = set()  # the logs of the jobs that have ended
        self.dismissed: list[str] = []  # the names of the jobs that count as ended, but may still be running

    def logs(self, *, queued: bool) -> set[str]:
        """Return the logs of the jobs that are queued, or of those that are running."""
        return {str(job.log) for job in self._jobs.values() if job.queued == queued}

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
        for slot, job, ending in self._collect_ended():
            self._handle_ending(slot, job, ending, activity())
        for slot in self._open_slots():
            if len(self._jobs) >= self._wanted_jobs:
                break
            if slot not in self._jobs and not self._start(slot):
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

    def _open_slots(self) -> Iterator[int]:
        return (slot for slot in range(self._launcher.n) if self._strikes[slot] < _STRIKES)

    def _start(self, slot: int) -> bool:
        """Start a job. Return False if the scheduler refuses it for now."""
        log_path = next(self._log_paths)
        command = [*self._command, f"--name={log_path.stem}"]
        try:
            handle = self._launcher.start(slot, command, log_path, self._env)
        except InputError as error:
            if not self._has_started_a_job:
                raise
            if self._launcher is not self._given_launcher:  # no other node may suit the job
                self._launcher = self._given_launcher
                return self._start(slot)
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

    def _collect_ended(self) -> list[tuple[int, _Job, Ended]]:
        """Ask the launcher about all jobs. Remove those that have ended, and return how they did."""
        if not self._jobs:
            return []
        jobs = dict(self._jobs)
        states = self._launcher.poll([job.handle for job in jobs.values()])
        self._show_reasons(states)
        ended = []
        for (slot, job), state in zip(jobs.items(), states, strict=True):
            ending = _update(job, state)
            if ending is not None:
                ended.append((slot, job, ending))
        # These may still be there, and must not run beside their replacements.
        self._stop([slot for slot, _, ending in ended if ending.lost])
        for slot, job, ending in ended:
            self._jobs.pop(slot, None)
            self.ended_logs.add(str(job.log))
            if ending.killed:
                self.dismissed.append(job.log.stem)
        return ended

    def _show_reasons(self, states: list[JobState]) -> None:
        """Say why jobs wait, once for each reason."""
        waiting = Counter(state for state in states if isinstance(state, Waiting) and state.reason)
        for state, count in waiting.items():
            without_counts = re.sub(r"\d+", "", state.reason)
            if self._wanted_jobs and without_counts not in self._shown_reasons:
                self._shown_reasons.add(without_counts)
                how = "suspended" if state.suspended else "waiting in the queue"
                log.warning("%s %s: %s", counted(count, "job"), how, state.reason)

    def _stop(self, slots: list[int]) -> None:
        if slots:
            self._launcher.stop([self._jobs[slot].handle for slot in slots])
        for slot in slots:
            del self._jobs[slot]

    def _handle_ending(self, slot: int, job: _Job, ending: Ended, activity: Activity) -> None:
        """Warn that a job has ended, or raise an error if replacing it would be of no use."""
        if ending.status == DISK_FULL_STATUS:
            raise disk_full_error(f"under {job.log.parents[1]}")
        if self._wanted_jobs == 0:
            return
        fault = self._retirement(str(job.log))
        self._count_strike(slot, fault)
        self._count_death(slot, ending, activity)
        self._never_listed = 0 if job.was_listed else self._never_listed + 1
        self._stop_if_hopeless(job, ending)

        if fault is not None:
            return  # the user has been told
        if ending.status == TIMED_OUT_STATUS:
            log.warning("a block timed out, and its worker is replaced. Log: %s", job.log)
        elif not self._crashes or self._deaths == 1 or ending.cause != self._last_cause:
            self._last_cause = ending.cause  # a series of like crashes gets only one warning
            advice = f"; if it ran out of memory, {MEMORY_ADVICE}" if ending.short_of_memory else ""
            log.warning("a worker ended (%s), and is replaced%s. Log: %s", ending.cause, advice, job.log)

    def _count_strike(self, slot: int, fault: Fault | None) -> None:
        """Keep later jobs away from the place of a worker that has never finished a block."""
        if fault is None or fault.finished:
            self._strikes[slot] = 0
        else:
            self._strikes[slot] += 1
            self._launcher = self._launcher.avoiding(fault.node)

    def _count_death(self, slot: int, ending: Ended, activity: Activity) -> None:
        begun, ended = activity
        if begun != self._last_begun:
            self._last_begun = begun
            self._crashes.clear()
        if ended != self._last_ended:
            self._last_ended = ended
            self._deaths = 0
        self._deaths += 1
        if not ending.killed:
            self._crashes[slot] += 1

    def _stop_if_hopeless(self, job: _Job, ending: Ended) -> None:
        if self._never_listed >= max(self._most_jobs, 2):
            raise RunStopped(
                f"the scheduler took {self._never_listed} jobs, but knows none of them ({ending.cause}). "
                "If they went to another cluster, cancel them there, and check the flags and the environment"
            )
        if self._crashes.total() >= self._most_jobs + 3:
            has_survivor = any(
                not each.queued and not self._crashes[slot] for slot, each in self._jobs.items()
            )
            if not has_survivor:
                raise RunStopped(
                    f"workers end before they begin a block ({ending.cause}).{_log_tail(job.log)}"
                )
            self._close_crashing_slots(job)
        if not any(True for _ in self._open_slots()):
            raise RunStopped(f"every worker was broken, and so was its replacement.{_log_tail(job.log)}")
        if self._deaths >= 4 * self._most_jobs + 16:
            raise RunStopped(
                f"{self._deaths} workers ended with no block finished ({ending.cause}). If they ran "
                f"out of memory or of time, {MEMORY_ADVICE}.{_log_tail(job.log)}"
            )

    def _close_crashing_slots(self, job: _Job) -> None:
        """Go on without the workers that cannot start, since others can."""
        slots = [slot for slot, count in self._crashes.items() if count >= _STRIKES]
        for slot in slots:
            self._strikes[slot] = _STRIKES
        self._crashes.clear()
        lacking = counted(len(slots), "worker")
        log.warning("the run goes on without %s that cannot start.%s", lacking, _log_tail(job.log))


def _update(job: _Job, state: JobState) -> Ended | None:
    """Note what the launcher says of a job. If the job counts as ended, return how."""
    is_unknown = isinstance(state, Ended) and state.lost
    is_suspended = isinstance(state, Waiting) and state.suspended
    job.bad_polls = job.bad_polls + 1 if is_unknown or is_suspended else 0
    job.was_listed = job.was_listed or not is_unknown
    job.queued = state != "running"
    if is_suspended and job.bad_polls > _PATIENT_POLLS:
        return Ended("it stayed suspended", killed=True, lost=True)
    may_yet_appear = not job.was_listed and job.bad_polls < _POLLS_TO_APPEAR
    return state if isinstance(state, Ended) and not may_yet_appear else None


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
