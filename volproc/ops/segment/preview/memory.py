"""The most memory that this process holds during a stretch of code."""

from __future__ import annotations

import resource
import sys
import threading

import psutil


class PeakMemory:
    """After the `with`, `bytes` is the peak of the resident memory, and `growth` what it added."""

    def __enter__(self) -> PeakMemory:
        self._process, self._done = psutil.Process(), threading.Event()
        self.bytes = self._before = self._process.memory_info().rss
        self._record = _record()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._watcher.join()
        # The system's figure misses no peak, but it counts from the start of the process.
        if _record() > self._record:
            self.bytes = max(self.bytes, _record())
        self.growth = self.bytes - self._before

    def _watch(self) -> None:
        while not self._done.wait(0.01):
            self.bytes = max(self.bytes, self._process.memory_info().rss)


def _record() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
