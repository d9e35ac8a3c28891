"""How much memory this process has used."""

from __future__ import annotations

import resource
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

_POLL_SECONDS = 0.01


def peak_memory() -> int:
    """Return the most memory that this process has held since it started, in bytes."""
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, getrusage would also count the memory of the process that started this one.
    status = Path("/proc/self/status").read_text()
    kilobytes = status.partition("VmHWM:")[2].split()[0]
    return int(kilobytes) * 1024


def resident_memory() -> int:
    """Return the memory that this process holds now, in bytes."""
    import psutil

    return psutil.Process().memory_info().rss


def call_with_peak_memory(function: Callable[..., T], *arguments: Any) -> tuple[T, int]:
    """Call a function. Return its result, and the most bytes that this process held during the call."""
    peak = resident_memory()
    earlier_peak = peak_memory()
    finished = threading.Event()

    def watch() -> None:
        nonlocal peak
        while not finished.wait(_POLL_SECONDS):
            peak = max(peak, resident_memory())

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        result = function(*arguments)
    finally:
        finished.set()
        watcher.join()
    # Polling can miss a short peak. The system misses none, but it counts from the start of the process.
    if peak_memory() > earlier_peak:
        peak = max(peak, peak_memory())
    return result, peak


def format_bytes(count: int) -> str:
    """Return an amount of memory such as "350 MB" or "1.2 GB"."""
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"
