"""The groups and arrays of Zarr 2, Zarr 3 and N5 stores, as their JSON files describe them."""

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
MARKERS = ("zarr.json", ".zarray", ".zgroup", ".zattrs", "attributes.json")
N5_ARRAY_KEYS = ("dimensions", "blockSize", "dataType", "compression")


@dataclass(frozen=True)
class Node:
    """A group or an array. `kind` is "zarr2", "zarr3" or "n5"."""

    path: str
    kind: str
    attributes: Json
    array: Json | None = None  # the description of an array; None for a group

    @property
    def ome(self) -> Json:
        """The OME attributes: version 0.5 nests them, and earlier ones do not."""
        nested = self.attributes.get("ome")
        return self.attributes | nested if isinstance(nested, dict) else self.attributes


def read_node(path: str, kind: str | None = None) -> Node | None:
    """What is stored at `path`, if anything. Naming its likely kind saves requests."""
    readers = {"zarr3": _zarr3, "zarr2": _zarr2, "n5": _n5}
    for reader in [readers[each] for each in sorted(readers, key=lambda each: each != kind)]:
        if (node := reader(path)) is not None:
            return node
    return None


def is_consolidated(path: str) -> bool:
    """Whether a Zarr 3 group holds a copy of its members' metadata."""
    return bool((_document(path, "zarr.json") or {}).get("consolidated_metadata"))


def update_attributes(path: str, kind: str, changes: Mapping[str, Any]) -> None:
    """Set attributes, atomically, and remove those given as None. A missing node becomes a group."""
    key = {"zarr3": "zarr.json", "zarr2": ".zattrs", "n5": "attributes.json"}[kind]
    stored = _document(path, key)
    document: Json = dict(stored or ({"zarr_format": 3, "node_type": "group"} if kind == "zarr3" else {}))
    old = (document.get("attributes") or {}) if kind == "zarr3" else document
    new = {k: v for k, v in {**old, **changes}.items() if v is not None or k not in changes}
    document = document | {"attributes": new} if kind == "zarr3" else new
    if document != stored:
        _write(path, key, document)
    # After the attributes, so that a kill cannot leave a group without its record.
    if kind == "zarr2" and _document(path, ".zarray") is None and _document(path, ".zgroup") is None:
        _write(path, ".zgroup", {"zarr_format": 2})


def update_ome(path: str, kind: str, changes: Mapping[str, Any]) -> None:
    """`update_attributes` for OME's keys, wherever this kind of store keeps them."""
    if kind != "zarr3":
        return update_attributes(path, kind, changes)
    node = read_node(path, kind)
    ome = {"version": "0.5", **(node.attributes.get("ome", {}) if node else {}), **changes}
    ome = {key: value for key, value in ome.items() if value is not None}
    return update_attributes(path, kind, {"ome": ome if len(ome) > 1 else None})


def write_node(node: Node) -> None:
    """Make `node.path` that group or array, whichever it was before. Chunks are left alone."""
    if node.kind == "zarr3":
        document = node.array or {"zarr_format": 3, "node_type": "group"}
        _write(node.path, "zarr.json", document | {"attributes": node.attributes})
    elif node.kind == "n5":
        _write(node.path, "attributes.json", node.attributes | (node.array or {}))
    else:
        new, old = (".zarray", ".zgroup") if node.array else (".zgroup", ".zarray")
        _write(node.path, ".zattrs", node.attributes)
        _write(node.path, new, node.array or {"zarr_format": 2})
        paths.remove(node.path, old)


def delete_node(path: str) -> None:
    """Descriptions go first: what a kill leaves must not open as an array with holes."""
    paths.clear(path, MARKERS)


def empty_node(node: Node) -> None:
    """Leave of a group or array only a group with `node.attributes`."""
    attributes = {k: v for k, v in node.attributes.items() if node.kind != "n5" or k not in N5_ARRAY_KEYS}
    write_node(Node(node.path, node.kind, attributes))
    paths.clear(node.path, MARKERS, keep=MARKERS)


@contextmanager
def editing(path: str) -> Iterator[None]:
    """Keeps other runs from editing a local group's attributes at the same time."""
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


def _zarr3(path: str) -> Node | None:
    if (document := _document(path, "zarr.json")) is None:
        return None
    attributes = document.get("attributes") or {}
    if document.get("node_type") not in ("array", "group") or not isinstance(attributes, dict):
        raise InputError(f"{path}/zarr.json describes neither an array nor a group of Zarr 3")
    return Node(path, "zarr3", attributes, document if document["node_type"] == "array" else None)


def _zarr2(path: str) -> Node | None:
    array, attributes = _document(path, ".zarray"), _document(path, ".zattrs")
    if array is None and attributes is None and _document(path, ".zgroup") is None:
        return None
    return Node(path, "zarr2", attributes or {}, array)


def _n5(path: str) -> Node | None:
    if (document := _document(path, "attributes.json")) is None:
        return None
    return Node(path, "n5", document, document if "dimensions" in document else None)


def _document(folder: str, key: str) -> Json | None:
    try:
        data = paths.read(folder, key)
    except paths.Forbidden:
        return None  # `reading` asks again, if nothing at all is there
    if data is None:
        return None
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{folder}/{key} is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise InputError(f"{folder}/{key} should hold a JSON object, not {type(document).__name__}")
    return document


def _write(folder: str, key: str, document: Json) -> None:
    paths.write(folder, key, json.dumps(document, indent=1).encode())
