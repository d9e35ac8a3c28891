"""Deciding what kind of input a path or an object is, and opening it."""

from __future__ import annotations

import logging
import os
from dataclasses import replace
from functools import partial
from typing import Any

from volproc.errors import InputError
from volproc.storage import conventions
from volproc.storage.file_metadata import OpenOptions
from volproc.storage.fs import paths
from volproc.storage.reader import Reader
from volproc.storage.readers import folders, formats, objects
from volproc.storage.zarr_n5 import images, nodes


def open_levels(
    source: Any,
    *,
    axes: str | None = None,
    pattern: str | None = None,
    recalibrated: bool = False,
    labels: bool = False,
) -> list[Reader]:
    """Return a reader for each level of `source`, finest first. The keywords are those of `OpenOptions`."""
    options = OpenOptions(axes, pattern, recalibrated, labels=labels)
    path = _path_of(source)
    if path is None:
        _check_no_pattern(options, f"a {type(source).__name__}")
        levels = [objects.open_object(source, options)]
    else:
        levels = _open_path(path, options)
        for position, reader in enumerate(levels):
            reader.reopen = partial(_reopen, path, options, position)
    for warning in dict.fromkeys(options.warnings):  # each level may have added the same one
        logging.getLogger("volproc").warning(warning)
    return levels


def image_names(path: str | os.PathLike[str]) -> list[str]:
    """Return the names of the images in a file or container of several, which open as `path/NAME`.

    The list is empty for any other path, such as one image or a plain folder of files.
    """
    path = paths.absolute(path)
    names: list[str] = []
    if (file_and_group := formats.split(path)) is not None:
        file, group = file_and_group
        prefix = f"{group}/" if group else ""
        names = [name.removeprefix(prefix) for name in formats.images_in(file) if name.startswith(prefix)]
    elif (node := images.find_node(path)) is not None:
        names = images.names_below(node)
    return names if len(names) > 1 else []


def _path_of(source: Any) -> str | list[str] | None:
    """Return the absolute path or paths that `source` can be opened by, or None if it has none."""
    if isinstance(source, str | os.PathLike):
        return paths.absolute(source)
    is_list = isinstance(source, list | tuple) and len(source) > 0
    if is_list and all(isinstance(item, str | os.PathLike) for item in source):
        return [paths.absolute(item) for item in source]
    return objects.stored_path(source)


def _reopen(path: str | list[str], options: OpenOptions, position: int) -> Reader:
    """Open a path again, and return its level at `position`."""
    with conventions.following(options.conventions.number):
        levels = _open_path(path, replace(options, reopening=True, warnings=[]))
    if position >= len(levels):
        raise InputError(f"{path} changed since it was opened: it no longer has a level {position}")
    return levels[position]


def _open_path(path: str | list[str], options: OpenOptions) -> list[Reader]:
    if isinstance(path, list):
        return folders.open_list(path, options)
    if paths.name(path) in nodes.MARKERS:  # a file dialog lets people pick a store's zarr.json, not the store
        path = path.rpartition("/")[0]
    if is_glob(path):
        return folders.open_glob(path, options)

    if (file_and_image := formats.split(path)) is not None:
        file, image_name = file_and_image
        _check_no_pattern(options, f"the file {file}")
        return formats.open_file(file, image_name, options)

    if (node := images.find_node(path)) is not None:
        _check_no_pattern(options, f"the store {path}")
        return images.open_node(node, options)

    if paths.is_remote(path):
        paths.read(path, "zarr.json")  # if access is denied, this raises an error that says so
    if os.path.isdir(path) or paths.entries(path):
        return folders.open_folder(path, options)
    if paths.is_remote(path):
        raise InputError(f"{path} does not exist, or is no Zarr or N5 store")
    raise InputError(f"{path} does not exist")


def is_glob(path: str) -> bool:
    """Return whether `path` has wildcards. In the name of something that exists, `*?[` are no wildcards."""
    if paths.is_remote(path):
        return not path.startswith("http") and "*" in paths.name(path)
    existing_part = next(filter(os.path.exists, (path, *paths.ancestors(path))), "")
    rest = path.removeprefix(existing_part)
    return not os.path.isfile(existing_part) and any(wildcard in rest for wildcard in "*?[")


def _check_no_pattern(options: OpenOptions, source_name: str) -> None:
    if options.pattern is not None:
        raise InputError(f"pattern= applies to a folder of files, not to {source_name}")
