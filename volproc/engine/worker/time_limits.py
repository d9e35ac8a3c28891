"""The time limit of a block, which only ending its worker can enforce."""

from __future__ import annotations

import faulthandler
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from volproc.engine.worker.attempt import Attempt
from volproc.storage.fs import outages

_GRACE_SECONDS = 10  # beyond the limit, after which the process ends without the monitor's help


@dataclass
class _Watch:
    timeout: float
    thread: threading.Thread
    deadline: float = 0.0

    def restart(self) -> None:
        self.deadline = time.monotonic() + self.timeout
        if self.thread is threading.main_thread():
            # The monitor cannot run while compiled code holds the interpreter's lock, but this can.
            faulthandler.dump_traceback_later(self.timeout + _GRACE_SECONDS, exit=True)


class TimeLimits:
    """The deadlines of the attempts that a worker is computing or writing."""

    def __init__(self) -> None:
        self._watches: dict[Attempt, _Watch] = {}
        self._lock = threading.Lock()

    @contextmanager
    def watching(self, attempt: Attempt, timeout: float | None) -> Iterator[None]:
        """Give the `with` block `timeout` seconds."""
        if timeout is None:
            yield
            return
        watch = _Watch(timeout, threading.current_thread())
        with self._lock:
            watch.restart()
            self._watches[attempt] = watch
        try:
            yield
        finally:
            with self._lock:
                del self._watches[attempt]
                if watch.thread is threading.main_thread():
                    faulthandler.cancel_dump_traceback_later()

    def fail_overdue_attempt(self) -> bool:
        """Record an attempt that is past its deadline as failed, and return whether there was one."""
        with self._lock:
            for attempt, watch in self._watches.items():
                if outages.is_ongoing():
                    watch.restart()
                elif time.monotonic() > watch.deadline:
                    frame = sys._current_frames()[watch.thread.ident or 0]
                    stack = "".join(traceback.format_stack(frame))
                    attempt.fail(f"timed out after {watch.timeout:g} s\nIt was at:\n{stack}")
                    return True
        return False
