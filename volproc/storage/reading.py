"""Choosing the reader for a path or an object."""

from __future__ import annotations

import logging
import os
from functools import partial
from typing import Any

from volproc.errors import InputError
from volproc.storage import images, objects, places
from volproc.storage.reader import Reader
from volproc.storage.stated import Request


def open_levels(
    source: Any, *, axes: str | None = None, pattern: str | None = None, recalibrated: bool = False
) -> list[Reader]:
    """The levels of a volume, finest first. `recalibrated` says that the caller has its own voxel size."""
    request = Request(axes, pattern, recalibrated)
    named = isinstance(source, str | os.PathLike)
    path = places.absolute(source) if named else objects.stored_path(source)
    if path is None:
        if pattern is not None:
            raise InputError(f"pattern= applies to a folder of blocks, not to a {type(source).__name__}")
        levels = [objects.open_object(source, request)]
    else:
        levels = _open_path(path, request)
        for position, level in enumerate(levels):
            level.afresh = partial(_reopened, path, Request(axes, pattern, recalibrated), position)
    for warning in dict.fromkeys(request.warnings):
        logging.getLogger("volproc").warning(warning)
    return levels


def _reopened(path: str, request: Request, position: int) -> Reader:
    levels = _open_path(path, request)
    if position >= len(levels):
        raise InputError(f"{path} changed since it was opened: it no longer has a level {position}")
    return levels[position]


def _open_path(path: str, request: Request) -> list[Reader]:
    if (node := images.find_node(path)) is not None:
        return images.open_node(node, request)
    raise InputError(f"{path} does not exist")
