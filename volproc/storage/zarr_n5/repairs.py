"""Repairing the array metadata that other programs wrote, so that tensorstore finds and decodes the chunks.

The repaired metadata is only used to open the array. The files are never changed.
"""

from __future__ import annotations

import os
import re
from contextlib import suppress

from volproc.errors import InputError
from volproc.storage.fs import paths
from volproc.storage.zarr_n5 import nodes
from volproc.storage.zarr_n5.metadata import ome
from volproc.storage.zarr_n5.nodes import Json, Node

_N5_CODECS = ("raw", "gzip", "bzip2", "xz", "blosc", "zstd")
# For each separator of Zarr 2, what the entries of an array's folder look like: folders such as "0", or
# chunks such as "0.0.0".
_ENTRY_PATTERNS = {"/": re.compile(r"\d+"), ".": re.compile(r"\d+(\.\d+)+")}
_NESTED_OME_VERSIONS = ("0.2", "0.3")  # they prescribe "/", but their arrays need not say so


def repaired_metadata(array: Node) -> Json | None:
    """Return the metadata to open an array with, or None if the stored metadata will do."""
    metadata = array.array or {}
    if array.kind == "n5":
        return _minimal_n5_metadata(array.path, metadata)
    if array.kind == "zarr2":
        return _with_true_separator(array.path, metadata)
    return None


def _minimal_n5_metadata(path: str, metadata: Json) -> Json:
    """Return only what decoding needs.

    tensorstore refuses some of the options and attributes that Java and zarr-python add.
    """
    stated = metadata.get("compression") or {"type": metadata.get("compressionType")}
    codec = stated["type"]
    if codec not in _N5_CODECS:
        raise InputError(
            f"{path} has the N5 compression {codec!r}; volproc reads {', '.join(_N5_CODECS)}, "
            "so save it again with one of those"
        )
    compression = {"type": codec}
    if codec == "gzip":
        compression["useZlib"] = stated.get("useZlib", False)
    elif codec == "blosc":
        # Any settings will do, since each chunk names its own.
        compression |= {"cname": "lz4", "clevel": 1, "shuffle": 0}
    return {key: metadata.get(key) for key in nodes.N5_ARRAY_KEYS} | {"compression": compression}


def _with_true_separator(path: str, metadata: Json) -> Json | None:
    """Return Zarr 2 metadata with the separator that the chunks really have, or None if it is right already.

    Early writers nested the chunks in folders without saying so, and chunks that are not found read as zeros.
    """
    stated = metadata.get("dimension_separator")
    assumed = stated or "."
    if not paths.is_remote(path):
        actual = _local_separator(path, assumed)
    elif stated:
        actual = stated
    else:
        actual = _remote_separator(path, len(metadata["shape"]))
    if actual == assumed:
        return None
    return metadata | {"dimension_separator": actual}


def _local_separator(path: str, assumed: str) -> str:
    """Return the `assumed` separator, unless there are chunks and all of them have the other one."""
    found = assumed
    with suppress(PermissionError), os.scandir(path) as entries:  # some folders cannot be listed
        for entry in entries:
            if _ENTRY_PATTERNS[assumed].fullmatch(entry.name):
                return assumed
            for separator, pattern in _ENTRY_PATTERNS.items():
                if pattern.fullmatch(entry.name):
                    found = separator
    return found


def _remote_separator(path: str, ndim: int) -> str:
    """Return the separator of the first chunk, or, if it has no file, that of the image's OME version."""
    for separator in (".", "/"):
        first_chunk = separator.join(["0"] * ndim)
        with suppress(paths.Forbidden), paths.reaching("read", path) as store:
            if store.read(first_chunk, byte_range=slice(0, 0)).result().state == "value":
                return separator
    parents = paths.ancestors(path)
    group = nodes.read_node(parents[0], "zarr2") if parents else None
    multiscale = ome.multiscale(group) if group else None
    if multiscale and multiscale.get("version") in _NESTED_OME_VERSIONS:
        return "/"
    return "."
