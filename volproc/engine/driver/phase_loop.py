"""The course of a run: phase after phase, until nothing more can be done."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

from volproc.engine.driver.outcome import full_disk_message
from volproc.engine.driver.outputs.claiming import Claims
from volproc.engine.driver.outputs.input_digests import InputDigests
from volproc.engine.driver.outputs.mending import allow_mending
from volproc.engine.driver.outputs.stage_run import StageRun, recount
from volproc.engine.driver.phases import Phase, next_phase
from volproc.engine.driver.progress import Progress
from volproc.engine.errors import DISK_FULL, RunStopped, disk_full_error, is_out_of_space
from volproc.ledger import FAILED, OPEN

# Computes a phase, and returns whether it tried every block. It calls its second argument often, and stops
# early if that returns True.
PhaseRunner = Callable[[Phase, Callable[[], bool]], bool]

_EARLY_FAILURES = 20  # failed blocks that stop a stage that has finished none
_MANY_FAILURES = 1000  # failed blocks that stop any stage
_IDLE_ROUNDS = 3  # phases without a finished block that stop a stage
_CHECK_SECONDS = 1.0  # between two checks that the outputs and their ledgers are still there


def drive(claims: Claims, run_phase: PhaseRunner, progress: Progress, retries: int) -> str | None:
    """Run phases until no stage can go on. If the run has to stop as a whole, return the reason."""
    digests = InputDigests()
    try:
        while phase := next_phase(claims, digests):
            progress.track(each for output_run in claims.runs.values() for each in output_run.stage_runs)
            progress.track(phase)
            _run_once(phase, run_phase, progress, retries)
        for output_run in claims.open_runs():
            allow_mending(output_run)
    except RunStopped as error:
        return str(error)
    except OSError as error:
        if not is_out_of_space(error):
            raise
        return full_disk_message(error)
    return None


def _run_once(phase: Phase, run_phase: PhaseRunner, progress: Progress, retries: int) -> None:
    """Run a phase, and give up on those of its stages that another round would not help."""
    done_at_start = {stage_run: stage_run.done for stage_run in phase}
    for stage_run in phase:
        stage_run.began = stage_run.began or time.monotonic()
    monitor = PhaseMonitor(phase, progress, retries)
    monitor.recount()
    tried_every_block = run_phase(phase, monitor.should_stop)
    monitor.recount()

    stopped_early = any(stage_run.given_up for stage_run in phase)
    for stage_run, links in phase.items():
        if stage_run.finished or stage_run.given_up:
            continue
        waits_in_vain = tried_every_block and any(before.given_up for before in links)
        if waits_in_vain or _out_of_retries(stage_run, retries) == stage_run.remaining:
            stage_run.give_up()
        elif not stopped_early:
            # daisy may have died, or been told of blocks that the ledger lacks. Another round mends both.
            made_progress = stage_run.done > done_at_start[stage_run]
            stage_run.idle_rounds = 0 if made_progress else stage_run.idle_rounds + 1
            if stage_run.idle_rounds >= _IDLE_ROUNDS:
                stage_run.give_up(f"no worker finished a block in {_IDLE_ROUNDS} rounds")


class PhaseMonitor:
    """Counts a phase's blocks in the ledger, and notices when a stage has failed too often to go on."""

    def __init__(self, phase: Phase, progress: Progress, retries: int) -> None:
        self._phase = phase
        self._progress = progress
        self._retries = retries
        self._next_count = 0.0
        self._next_check = time.monotonic() + _CHECK_SECONDS
        self._failures_seen: dict[StageRun, int] = {}

    def should_stop(self) -> bool:
        """Count the blocks if that is due, and return whether a stage has been given up."""
        start = time.monotonic()
        if start < self._next_count:
            return False
        if start >= self._next_check:
            for output_run in dict.fromkeys(stage_run.output_run for stage_run in self._phase):
                output_run.require_intact()
            # The outputs may be thousands, and then the check too gets a thirtieth of the time.
            self._next_check = start + max(_CHECK_SECONDS, 30 * (time.monotonic() - start))
            start = time.monotonic()
        self.recount()
        # Counting a million rows takes a while and slows the workers, so it gets a thirtieth of the time.
        self._next_count = start + max(0.02, 30 * (time.monotonic() - start))
        for stage_run in self._phase:
            if self._has_failed_too_often(stage_run):
                stage_run.give_up(f"stopped early, since {stage_run.failing:,} blocks failed")
        return any(stage_run.given_up for stage_run in self._phase)

    def recount(self) -> None:
        """Count the blocks and show the progress. Raise an error if a block failed on a full disk."""
        recount(self._phase)
        for stage_run in self._phase:
            if stage_run.failing > self._failures_seen.get(stage_run, 0):
                self._failures_seen[stage_run] = stage_run.failing
                _raise_if_disk_is_full(stage_run)
        self._progress.update(self._phase)

    def _has_failed_too_often(self, stage_run: StageRun) -> bool:
        has_finished_blocks = stage_run.done > stage_run.done_before
        limit = _MANY_FAILURES if has_finished_blocks else _EARLY_FAILURES
        limit += stage_run.failed_before  # so that each new run gets further than the last
        if stage_run.failing < limit or stage_run.failing >= stage_run.remaining:
            return False
        # Broken workers can fail many blocks while the others are still busy with their first.
        stage = stage_run.stage
        attempts_under_way = [] if has_finished_blocks else stage.ledger.rows(stage.key, OPEN)
        oldest_attempt = min((row.time for row in attempts_under_way), default=math.inf)
        failures = _out_of_retries(stage_run, self._retries)
        early_failures = _out_of_retries(stage_run, self._retries, before=oldest_attempt)
        return early_failures >= limit or failures >= _MANY_FAILURES + stage_run.failed_before


def _raise_if_disk_is_full(stage_run: StageRun) -> None:
    stage = stage_run.stage
    for row in stage.ledger.rows(stage.key, FAILED):
        if row.error.startswith(DISK_FULL):
            cause = row.error.partition("\n")[0]
            raise disk_full_error(cause.removeprefix(f"{DISK_FULL}: "))


def _out_of_retries(stage_run: StageRun, retries: int, before: float = math.inf) -> int:
    """Return the number of blocks that have no attempt left, and had none at the time `before`."""
    stage = stage_run.stage
    return sum(row.errors > retries and row.time < before for row in stage.ledger.rows(stage.key, FAILED))
