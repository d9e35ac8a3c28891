"""Doing the same for many outputs at once. Most of it is waiting for the disk to confirm small writes."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_THREADS = 3  # more only take the interpreter from each other


def for_each(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Return the result of `function` for each item, in order. The calls must not depend on each other."""
    if len(items) < 2 * _THREADS:
        return [function(item) for item in items]
    pool = ThreadPoolExecutor(_THREADS)
    try:
        # Each call gets this thread's context, which holds the state of the run.
        futures = [pool.submit(contextvars.copy_context().run, function, item) for item in items]
        return [future.result() for future in futures]
    finally:
        pool.shutdown(cancel_futures=True)
