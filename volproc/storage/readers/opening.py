"""Choosing the reader for a path or an object."""

from __future__ import annotations

import logging
import os
from dataclasses import replace
from functools import partial
from typing import Any

from volproc.errors import InputError
from volproc.storage.file_metadata import OpenOptions
from volproc.storage.fs import paths
from volproc.storage.reader import Reader
from volproc.storage.readers import folders, formats, objects
from volproc.storage.zarr_n5 import images, nodes


def open_levels(
    source: Any, *, axes: str | None = None, pattern: str | None = None, recalibrated: bool = False
) -> list[Reader]:
    """The levels of a volume, finest first. `recalibrated` says that the caller has its own voxel size."""
    request = OpenOptions(axes, pattern, recalibrated)
    if (place := _place(source)) is None:
        _require_no_pattern(request, f"a {type(source).__name__}")
        levels = [objects.open_object(source, request)]
    else:
        levels = _open(place, request)
        for position, level in enumerate(levels):
            level.reopen = partial(_reopened, place, request, position)
    for warning in dict.fromkeys(request.warnings):
        logging.getLogger("volproc").warning(warning)
    return levels


def _place(source: Any) -> str | list[str] | None:
    if isinstance(source, str | os.PathLike):
        return paths.absolute(source)
    if isinstance(source, list | tuple) and source and all(isinstance(s, str | os.PathLike) for s in source):
        return list(map(paths.absolute, source))
    return objects.stored_path(source)


def _reopened(place: str | list[str], request: OpenOptions, position: int) -> Reader:
    levels = _open(place, replace(request, again=True, warnings=[]))
    if position >= len(levels):
        raise InputError(f"{place} changed since it was opened: it no longer has a level {position}")
    return levels[position]


def _open(path: str | list[str], request: OpenOptions) -> list[Reader]:
    if isinstance(path, list):
        return folders.open_list(path, request)
    if paths.name(path) in nodes.MARKERS:  # what a file dialog lets people pick
        path = path.rpartition("/")[0]
    if _is_glob(path):
        return folders.open_glob(path, request)
    if (found := formats.split(path)) is not None:
        _require_no_pattern(request, f"the file {found[0]}")
        return formats.open_file(*found, request)
    if (node := images.find_node(path)) is not None:
        _require_no_pattern(request, f"the store {path}")
        return images.open_node(node, request)
    if paths.is_remote(path):
        paths.read(path, "zarr.json")  # raises if the server refuses us
    if os.path.isdir(path) or paths.entries(path):
        return folders.open_folder(path, request)
    raise InputError(f"{path} does not exist" + ", or is no Zarr or N5 store" * paths.is_remote(path))


def _is_glob(path: str) -> bool:
    """Names may hold these marks too, so what exists under that name comes first."""
    if paths.is_remote(path):
        return not path.startswith("http") and "*" in paths.name(path)
    literal = next((each for each in (path, *paths.ancestors(path)) if os.path.exists(each)), "")
    return not os.path.isfile(literal) and any(mark in path.removeprefix(literal) for mark in "*?[")


def _require_no_pattern(request: OpenOptions, what: str) -> None:
    if request.pattern is not None:
        raise InputError(f"pattern= applies to a folder of files, not to {what}")
