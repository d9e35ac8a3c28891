"""How a worker notices that it is broken, and leaves its blocks to the others.

After an error of its GPU, a worker retires at once, since such an error lasts until the process ends. After
other failures it cannot know whether the blocks are at fault, so it asks the driver's `FaultReview`.
"""

from __future__ import annotations

import os
import socket
import threading
import time
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import replace

from volproc.engine.worker.attempt import Attempt
from volproc.engine.workfolder.faults import FAILURES_IN_A_ROW, Fault, FaultFolder
from volproc.ledger import LedgerUnavailable

_POLL_SECONDS = 0.1


class Health:
    """Keeps count of a worker's successes and failures, by the name of the stage. Threads may share it."""

    def __init__(self, faults: FaultFolder, log: str) -> None:
        self._faults = faults
        self._log = log
        self._finished: Counter[str] = Counter()
        # The latest attempt at each block that has failed since the stage's last success.
        self._failed: defaultdict[str, dict[str, Attempt]] = defaultdict(dict)
        self._lock = threading.Lock()
        self.fault: Fault | None = None  # set once the worker has to retire

    def note(self, attempt: Attempt) -> bool:
        """Count an attempt that has ended, and return whether the worker may go on.

        While the driver decides that, this call and those of the other threads wait.
        """
        stage = attempt.context.stage
        if attempt.error:  # outside the lock, so that `hand_back` also finds the blocks of waiting threads
            self.note_failure(attempt)
        with self._lock:
            if self.fault is not None:
                return False
            if attempt.is_done:
                self._finished[stage.title] += 1
                self._failed[stage.title].clear()
            elif attempt.error and not attempt.should_retry and self._is_suspect(stage.title):
                self._ask_driver(self._describe(stage.title, attempt.error))
            return self.fault is None

    def note_failure(self, attempt: Attempt) -> None:
        stage = attempt.context.stage
        self._failed[stage.title][f"{stage.key} {attempt.block.index}"] = attempt

    def note_device_error(self, stage_name: str, error: str, attempt: Attempt | None = None) -> None:
        """Have the worker retire. `attempt` is the one that met the error, unless that came in the setup."""
        if attempt is not None:
            # A block that breaks one working GPU after another must fail in the end.
            attempt.hand_back(as_lost_worker=self._finished[stage_name] > 0)
        self.fault = replace(self._describe(stage_name, error), state="retired")
        self._faults.write(self.fault)

    def hand_back(self) -> None:
        """Give their retries back to the blocks that this worker has failed since its last success."""
        for attempts in list(self._failed.values()):
            for attempt in list(attempts.values()):
                with suppress(LedgerUnavailable):  # the run may have closed that output since
                    attempt.hand_back()

    def _is_suspect(self, stage_name: str) -> bool:
        count = len(self._out_of_retries(stage_name))
        # A worker that has never succeeded reports sooner, since it may have replaced a broken one.
        is_untried = self._finished[stage_name] == 0
        return count % FAILURES_IN_A_ROW == 0 or (is_untried and count < FAILURES_IN_A_ROW)

    def _out_of_retries(self, stage_name: str) -> dict[str, Attempt]:
        attempts = self._failed[stage_name].copy()
        return {block: attempt for block, attempt in attempts.items() if not attempt.should_retry}

    def _describe(self, stage_name: str, error: str) -> Fault:
        failed = self._out_of_retries(stage_name)
        return Fault(
            state="suspect",
            host=socket.gethostname(),
            node=os.environ.get("SLURMD_NODENAME") or socket.gethostname(),
            device=_device(),
            log=self._log,
            error=error,
            stage=stage_name,
            finished=self._finished[stage_name],
            blocks=list(failed),
            since=min((attempt.last_change for attempt in failed.values()), default=time.time()),
        )

    def _ask_driver(self, fault: Fault) -> None:
        self._faults.write(fault)
        while fault.state == "suspect":
            time.sleep(_POLL_SECONDS)
            fault = self._faults.read(self._log) or replace(fault, state="cleared")
        if fault.state == "retired":
            self.fault = fault


def _device() -> str:
    """Return the id of this worker's GPU, as an administrator would know it."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", os.environ.get("ROCR_VISIBLE_DEVICES", ""))
    # Within a Slurm job, the devices may be numbered from 0 again.
    of_job = os.environ.get("SLURM_JOB_GPUS", "")
    has_all_of_job = visible and of_job and visible.count(",") == of_job.count(",")
    return of_job if has_all_of_job else visible
