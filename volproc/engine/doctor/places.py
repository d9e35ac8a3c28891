"""Telling whether two hosts see the same thing at a path. Each may have its own /tmp or /scratch."""

from __future__ import annotations

import itertools
import os
from typing import Any

from volproc.errors import InputError
from volproc.storage.fs import paths

_SAMPLED_NAMES = 20


def describe(path: str) -> dict[str, Any]:
    """Return a few facts about a file, a folder or a URL. Raise `InputError` if it cannot be read."""
    if paths.is_remote(path):
        paths.read(path, "zarr.json")  # any key shows whether the server answers and takes the credentials
        return {}
    try:
        status = os.stat(path)
        if not os.path.isdir(path):
            open(path, "rb").close()
            return {"size": status.st_size, "modified": int(status.st_mtime)}
        with os.scandir(path) as entries:
            names = [entry.name for entry in itertools.islice(entries, _SAMPLED_NAMES)]
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    return {"names": names} if names else {"modified": int(status.st_mtime)}


def is_same(path: str, described: dict[str, Any]) -> bool:
    """Return whether this host sees at `path` what another has `described`."""
    here = describe(path)
    if "names" in described:  # one of them may have been removed meanwhile
        missing = [name for name in described["names"] if not os.path.lexists(os.path.join(path, name))]
        return 2 * len(missing) < len(described["names"])
    return here == described
