"""Loading the optional library of a format, and reporting its failures."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from volproc.errors import InputError, VolprocError
from volproc.storage.fs import paths


@contextmanager
def using(package: str, extra: str, file: str) -> Iterator[Any]:
    """Yield the library that reads the local `file`. Its errors become one that names the file."""
    if paths.is_remote(file):
        raise InputError(f"volproc reads {extra.upper()} files only from a disk; download {file} first")
    try:
        library = importlib.import_module(package)
    except ImportError:
        raise InputError(f"reading {file} needs volproc's extra {extra}: pip install {package}") from None
    try:
        yield library
    except (VolprocError, MemoryError, FileNotFoundError, PermissionError):
        raise
    except Exception as error:  # a damaged file makes these libraries raise errors of many kinds
        cause = str(error)[:200] or type(error).__name__
        raise InputError(
            f"{file} is truncated, damaged or no {extra.upper()} file ({cause}). If other programs read it, "
            "bioformats2raw may turn it into OME-Zarr"
        ) from None
