"""Waiting for a store that has stopped answering.

A run waits, so that an outage fails no block. Outside a run nothing does, since the address may be mistyped.
"""

from __future__ import annotations

import errno
import functools
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

from volproc.errors import InputError
from volproc.text import duration

P = ParamSpec("P")
T = TypeVar("T")

_LONGEST_OUTAGE = 900  # seconds
_PAUSE_SECONDS = 1
_SECONDS_BETWEEN_WARNINGS = 120
# tensorstore says this when it has given up on a server that is busy, failing or out of reach.
_GAVE_UP = "retry attempts failed"
# The errors of a network, and of a mounted file system whose server is away.
_UNREACHABLE = {
    errno.ECONNREFUSED,
    errno.ECONNRESET,
    errno.EHOSTDOWN,
    errno.EHOSTUNREACH,
    errno.ENETDOWN,
    errno.ENETUNREACH,
    errno.ENOTCONN,
    errno.ESHUTDOWN,
    errno.ETIMEDOUT,
}

_runs: list[object] = []  # one item for each run that this process takes part in
_waiting_calls: set[object] = set()
_last_warning = -float("inf")


class _LongOutage(InputError):
    """A store has been away for too long. No caller should wait for it again."""


@contextmanager
def waiting_enabled() -> Iterator[None]:
    """Have all threads of this process wait for their stores during the `with` block."""
    _runs.append(None)
    try:
        yield
    finally:
        _runs.pop()


def is_ongoing() -> bool:
    """Return whether a thread of this process is waiting for a store."""
    return bool(_waiting_calls)


def waits(access: Callable[P, T]) -> Callable[P, T]:
    """Decorate a function that uses a store and is harmless to repeat, so that it outlasts an outage."""

    @functools.wraps(access)
    def repeat_during_outage(*arguments: P.args, **options: P.kwargs) -> T:
        call = object()
        deadline = time.monotonic() + _LONGEST_OUTAGE
        try:
            while True:
                try:
                    return access(*arguments, **options)
                except Exception as error:
                    if not _runs or not _is_outage(error):
                        raise
                    if time.monotonic() > deadline:
                        raise _LongOutage(f"{error} (tried for {duration(_LONGEST_OUTAGE)})") from None
                    _waiting_calls.add(call)
                    _warn(error)
                time.sleep(_PAUSE_SECONDS)
        finally:
            _waiting_calls.discard(call)

    return repeat_during_outage


def _is_outage(error: BaseException | None) -> bool:
    """Return whether an error, or one that led to it, says that the store is away."""
    while error is not None and not isinstance(error, _LongOutage):
        if _GAVE_UP in str(error) or (isinstance(error, OSError) and error.errno in _UNREACHABLE):
            return True
        error = error.__cause__ or error.__context__
    return False


def _warn(error: Exception) -> None:
    global _last_warning
    if time.monotonic() - _last_warning > _SECONDS_BETWEEN_WARNINGS:
        _last_warning = time.monotonic()
        logging.getLogger("volproc").warning("%s; waiting for the store", error)
