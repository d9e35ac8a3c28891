"""Noticing that tifffile has met a damaged file.

Where it meets damage, tifffile logs a line and goes on with fewer pages, so a truncated stack would pass for
a thinner one. The line is the only sign. To find the same damage from the file's structure, volproc would
have to walk all pages a second time, and repeat tifffile's rules for the metadata of each kind of writer.

This is the only module that depends on tifffile's wording. A test provokes each phrase, and fails if
tifffile no longer logs it.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

DAMAGE_PHRASES = (
    "corrupted",  # a page's tags are unreadable, or the file is shorter than ImageJ's metadata says
    "invalid page",  # the next page would lie beyond the end of the file
    "invalid offset",  # the file ends before the first page, or within a page's tags
    "circular",  # the chain of pages is a loop
    "incorrect Strip",  # a page lists too few or too many strips
    "shaped series",  # the pages do not have the shape that tifffile wrote into the description
)

_damage_found: ContextVar[list[str] | None] = ContextVar("damage_found", default=None)


@contextmanager
def collecting_damage(found: list[str]) -> Iterator[None]:
    """Silence tifffile's warnings and errors in this thread, and add those that mean damage to `found`."""
    token = _damage_found.set(found)
    try:
        yield
    finally:
        _damage_found.reset(token)


def _intercept(log: Callable[..., None]) -> Callable[..., None]:
    """Wrap a method of tifffile's logger. Outside `collecting_damage`, it logs as before."""

    def intercepted(message: object, *args: Any, **kwargs: Any) -> None:
        found = _damage_found.get()
        if found is None:
            log(message, *args, **{"stacklevel": 2} | kwargs)
            return
        text = str(message) % args if args else str(message)
        if any(phrase in text for phrase in DAMAGE_PHRASES):
            found.append(text.rpartition("> ")[2])  # without the "<tifffile.TiffPages @8> " at its start

    return intercepted


# A filter or a handler would see nothing once the user has silenced this logger, as many do.
_logger: Any = logging.getLogger("tifffile")
_logger.warning = _intercept(_logger.warning)
_logger.error = _intercept(_logger.error)
