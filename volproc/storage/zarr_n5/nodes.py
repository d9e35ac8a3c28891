"""Reading and changing the groups and arrays of a store, by way of their JSON files.

The three kinds of store keep the same facts in different files:

- "zarr3" keeps everything in zarr.json.
- "zarr2" keeps the attributes in .zattrs, and has either .zarray or .zgroup.
- "n5" keeps everything in attributes.json, where an array's metadata is mixed with its attributes.
"""

from __future__ import annotations

import fcntl
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from volproc.errors import InputError
from volproc.storage.fs import paths

Json = dict[str, Any]

MARKERS = ("zarr.json", ".zarray", ".zgroup", ".zattrs", "attributes.json")  # files that make a folder a node
N5_ARRAY_KEYS = ("dimensions", "blockSize", "dataType", "compression")
N5_VERSION = {"n5": "4.0.0"}  # the attribute by which N5 readers know the root of a store

FILES_OF_GROUP = {"zarr3": ["zarr.json"], "zarr2": [".zgroup", ".zattrs"], "n5": ["attributes.json"]}

_ATTRIBUTES_FILE = {"zarr3": "zarr.json", "zarr2": ".zattrs", "n5": "attributes.json"}
_ZARR3_GROUP: Json = {"zarr_format": 3, "node_type": "group"}
_ZARR2_GROUP = {"zarr_format": 2}


@dataclass(frozen=True)
class Node:
    """A group or an array, as its JSON files describe it."""

    path: str
    kind: str  # "zarr3", "zarr2" or "n5"
    attributes: Json
    array: Json | None = None  # an array's metadata: its shape, type, chunks and codecs. None for a group.

    @property
    def ome(self) -> Json:
        """The attributes, with OME's keys at the top level. Version 0.5 stores those under "ome"."""
        nested = self.attributes.get("ome")
        return self.attributes | nested if isinstance(nested, dict) else self.attributes


def read_node(path: str, kind: str | None = None) -> Node | None:
    """Return the group or array at `path`, or None if there is none.

    It may be of any kind. `kind` only says which to try first, which saves requests to a remote store.
    """
    readers = {"zarr3": _read_zarr3, "zarr2": _read_zarr2, "n5": _read_n5}
    likely_first = sorted(readers, key=lambda candidate: candidate != kind)
    for candidate in likely_first:
        node = readers[candidate](path)
        if node is not None:
            return node
    return None


def is_consolidated(path: str) -> bool:
    """Return whether `path` is a Zarr 3 group that holds a copy of its members' metadata."""
    document = _read_json(path, "zarr.json") or {}
    return bool(document.get("consolidated_metadata"))


def update_attributes(path: str, kind: str, changes: Mapping[str, Any]) -> None:
    """Set some attributes of a node in one atomic write, and remove those whose new value is None.

    If there is no node at `path`, a group is created.
    """
    file = _ATTRIBUTES_FILE[kind]
    stored = _read_json(path, file)
    if kind == "zarr3":
        document = dict(stored or _ZARR3_GROUP)
        document["attributes"] = _with_changes(document.get("attributes") or {}, changes)
    else:
        document = _with_changes(stored or {}, changes)
    if document != stored:
        _write_json(path, file, document)
    # This comes after the attributes, so that a kill cannot leave a group without its manifest.
    if kind == "zarr2" and _read_json(path, ".zarray") is None and _read_json(path, ".zgroup") is None:
        _write_json(path, ".zgroup", _ZARR2_GROUP)


def update_ome(path: str, kind: str, changes: Mapping[str, Any]) -> None:
    """Change OME's keys as `update_attributes` does, in the place where this kind of store keeps them."""
    if kind != "zarr3":
        update_attributes(path, kind, changes)
        return
    node = read_node(path, kind)
    stored = node.attributes.get("ome", {}) if node else {}
    merged = {"version": "0.5", **stored, **changes}
    ome = {key: value for key, value in merged.items() if value is not None}
    only_the_version_is_left = len(ome) <= 1
    update_attributes(path, kind, {"ome": None if only_the_version_is_left else ome})


def write_node(node: Node) -> None:
    """Write the JSON files of a node, in place of any group or array of its kind. Chunks are left alone."""
    if node.kind == "zarr3":
        document = node.array or _ZARR3_GROUP
        _write_json(node.path, "zarr.json", document | {"attributes": node.attributes})
    elif node.kind == "n5":
        _write_json(node.path, "attributes.json", node.attributes | (node.array or {}))
    elif node.array:
        _write_json(node.path, ".zattrs", node.attributes)
        _write_json(node.path, ".zarray", node.array)
        paths.remove(node.path, ".zgroup")
    else:
        _write_json(node.path, ".zattrs", node.attributes)
        _write_json(node.path, ".zgroup", _ZARR2_GROUP)
        paths.remove(node.path, ".zarray")


@contextmanager
def editing(path: str) -> Iterator[None]:
    """Lock a local group, so that no other run edits its attributes at the same time.

    The folder is created if it is missing. A remote group cannot be locked.
    """
    if paths.is_remote(path):
        yield
        return
    os.makedirs(path, exist_ok=True)
    folder = os.open(path, os.O_RDONLY)
    try:
        with suppress(OSError):  # some network file systems cannot lock a folder
            fcntl.flock(folder, fcntl.LOCK_EX)
        yield
    finally:
        os.close(folder)


def _with_changes(attributes: Json, changes: Mapping[str, Any]) -> Json:
    """Return a copy of `attributes` with the changes made. A change to None removes its key."""
    changed = {**attributes, **changes}
    for key, value in changes.items():
        if value is None:
            del changed[key]
    return changed


def _read_zarr3(path: str) -> Node | None:
    document = _read_json(path, "zarr.json")
    if document is None:
        return None
    attributes = document.get("attributes") or {}
    node_type = document.get("node_type")
    if node_type not in ("array", "group") or not isinstance(attributes, dict):
        raise InputError(f"{path}/zarr.json describes neither an array nor a group of Zarr 3")
    return Node(path, "zarr3", attributes, document if node_type == "array" else None)


def _read_zarr2(path: str) -> Node | None:
    array = _read_json(path, ".zarray")
    attributes = _read_json(path, ".zattrs")
    if array is None and attributes is None and _read_json(path, ".zgroup") is None:
        return None
    return Node(path, "zarr2", attributes or {}, array)


def _read_n5(path: str) -> Node | None:
    document = _read_json(path, "attributes.json")
    if document is None:
        return None
    return Node(path, "n5", document, document if "dimensions" in document else None)


def _read_json(folder: str, name: str) -> Json | None:
    """Return the JSON object in a file, or None if there is no such file."""
    try:
        data = paths.read(folder, name)
    except paths.Forbidden:
        # Some buckets answer so for a missing file. If nothing at all is found at a path, the code that
        # opens it asks once more, and then reports the refusal.
        return None
    if data is None:
        return None
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{folder}/{name} is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise InputError(f"{folder}/{name} should hold a JSON object, not {type(document).__name__}")
    return document


def _write_json(folder: str, name: str, document: Json) -> None:
    paths.write(folder, name, json.dumps(document).encode())  # indenting would take ten times as long
