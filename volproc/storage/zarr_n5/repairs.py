"""Descriptions of arrays as real writers leave them, put so that tensorstore finds and decodes the chunks."""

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
_TOP_OF_KEY = {"/": re.compile(r"\d+"), ".": re.compile(r"\d+(\.\d+)+")}


def mended(array: Node) -> Json | None:
    """The description to use in place of the stored one, if that will not do."""
    described = array.array or {}
    if array.kind == "n5":
        return _bare_n5(array.path, described)
    if array.kind == "zarr3":
        return None
    # Early writers nested the chunks without saying so, and chunks that are not found read as zeros.
    stated = described.get("dimension_separator")
    if paths.is_remote(array.path):
        found = stated or _remote_separator(array.path, len(described["shape"]))
    else:
        found = _local_separator(array.path, stated or ".")
    return None if found == (stated or ".") else described | {"dimension_separator": found}


def _bare_n5(path: str, described: Json) -> Json:
    """Only what decoding needs: tensorstore refuses options and attributes that Java and zarr-python add."""
    stated = described.get("compression") or {"type": described.get("compressionType")}
    if (codec := stated["type"]) not in _N5_CODECS:
        raise InputError(
            f"{path} has the N5 compression {codec!r}; volproc reads {', '.join(_N5_CODECS)}, "
            "so save it again with one of those"
        )
    needed: Json = {
        "gzip": {"useZlib": stated.get("useZlib", False)},
        "blosc": {"cname": "lz4", "clevel": 1, "shuffle": 0},  # any will do, since each chunk names its own
    }
    compression = {"type": codec} | needed.get(codec, {})
    return {key: described.get(key) for key in nodes.N5_ARRAY_KEYS} | {"compression": compression}


def _local_separator(path: str, stated: str) -> str:
    """The stated one, unless all chunks have the other."""
    found = stated
    with suppress(PermissionError), os.scandir(path) as entries:  # some folders cannot be listed
        for entry in entries:
            if _TOP_OF_KEY[stated].fullmatch(entry.name):
                return stated
            found = next((mark for mark, top in _TOP_OF_KEY.items() if top.fullmatch(entry.name)), found)
    return found


def _remote_separator(path: str, ndim: int) -> str:
    """That of the first chunk. If that is empty, the one that the image's version of OME-Zarr prescribes."""
    for mark in "./":
        with suppress(paths.Forbidden), paths.reaching("read", path) as store:
            if store.read(mark.join("0" * ndim), byte_range=slice(0, 0)).result().state == "value":
                return mark
    group = nodes.read_node(path.rpartition("/")[0], "zarr2") if paths.ancestors(path) else None
    image = (group and ome.multiscale(group)) or {}
    return "/" if image.get("version") in ("0.2", "0.3") else "."
