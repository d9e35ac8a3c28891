"""OME-Zarr plates: reading the list of their fields, and writing it.

A plate is a group with a group for each row, and in that a group for each well. A well lists its fields,
which are ordinary images. A field's name is its path within the plate, such as B/03/0.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from volproc.errors import InputError
from volproc.storage.file_metadata import parsing
from volproc.storage.fs import paths
from volproc.storage.zarr_n5 import containers, nodes
from volproc.storage.zarr_n5.nodes import Json

KEY = "volproc_plate"  # the attribute that marks a plate as written by volproc
_FORMAT = 1
_FIELD_NAME = re.compile(r"[A-Z]{1,2}/\d+/[A-Za-z0-9]+")
_KEPT_KEYS = ("name", "acquisitions")


@dataclass(frozen=True)
class Plate:
    """The layout of a plate."""

    rows: list[str]
    columns: list[str]
    fields: dict[str, Json]  # by the name of each field, what its well says of it besides its path
    about: Json = field(default_factory=dict)  # the plate's name and acquisitions
    unreadable: dict[str, str] = field(default_factory=dict)  # by well, why its fields are unknown

    @classmethod
    def of_names(cls, names: Collection[str]) -> Plate | None:
        """Return the plate with these fields, or None unless all are named like B/03/0."""
        if not all(map(_FIELD_NAME.fullmatch, names)):
            return None
        rows = sorted({name.split("/")[0] for name in names}, key=lambda row: (len(row), row))
        columns = sorted({name.split("/")[1] for name in names}, key=int)
        return cls(rows, columns, {name: {} for name in names})


def read(path: str) -> Plate | None:
    """Return the plate at `path`, or None if there is something else."""
    node = nodes.read_node(path)
    if node is None or "plate" not in node.ome:
        return None
    with parsing(path):
        stored = node.ome["plate"]
        rows = [str(row["name"]) for row in stored["rows"]]
        columns = [str(column["name"]) for column in stored["columns"]]
        wells = [_checked_path(well["path"], parts=2) for well in stored["wells"]]
    plate = Plate(rows, columns, {}, {key: stored[key] for key in _KEPT_KEYS if key in stored})
    for well in wells:
        try:
            plate.fields.update(_fields_of(path, well, node.kind))
        except InputError as error:
            plate.unreadable[well] = str(error)
    return plate


def _fields_of(plate_path: str, well: str, kind: str) -> dict[str, Json]:
    node = nodes.read_node(f"{plate_path}/{well}", kind)
    if node is None:
        raise InputError(f"{plate_path} lists the well {well}, but does not hold it")
    if "well" not in node.ome:  # some copies lack the hidden file that lists the fields
        names = [name for name in _members(node.path) if nodes.read_node(f"{node.path}/{name}", kind)]
        if not names:
            raise InputError(f"the well {node.path} lists no fields, and none is found in it")
        return {f"{well}/{name}": {} for name in sorted(names, key=paths.natural_key)}
    fields = {}
    with parsing(node.path):
        for image in node.ome["well"]["images"]:
            name = f"{well}/{_checked_path(image['path'], parts=1)}"
            fields[name] = {key: value for key, value in image.items() if key != "path"}
    return fields


def _checked_path(path: object, parts: int) -> str:
    """A name becomes part of the path of an output, so it must not lead out of the plate."""
    names = str(path).strip("/").split("/")
    if len(names) != parts or not {"", ".", ".."}.isdisjoint(names):
        raise ValueError(f"the path {path!r} of a well or field")
    return "/".join(names)


def check_writable(path: str, kind: str) -> None:
    """Raise `InputError` unless `path` is free, or holds a plate of this kind that volproc wrote."""
    node = nodes.read_node(path)
    if node is None and not paths.entries(path):
        return
    if node is None or (KEY not in node.attributes and (node.attributes or node.array or _members(path))):
        raise InputError(f"{path} exists, and is no plate that volproc wrote; choose another output")
    if node.kind != kind:
        raise InputError(f"the plate {path} has another format; leave format out, or choose another output")


def _members(path: str) -> list[str]:
    return [name for name in paths.entries(path) if name not in nodes.MARKERS]


def write(path: str, container: str, kind: str, plate: Plate, names: Iterable[str]) -> None:
    """Make `path` a plate that lists these fields of `plate`, and those that it has already."""
    before = read(path) or Plate([], [], {})
    fields = before.fields | {name: plate.fields[name] for name in names}
    wells: dict[str, list[Json]] = {}
    for name in sorted(fields, key=paths.natural_key):
        well, _, field_name = name.rpartition("/")
        wells.setdefault(well, []).append({"path": field_name, **fields[name]})
    rows = list(dict.fromkeys([*plate.rows, *before.rows, *(well.split("/")[0] for well in wells)]))
    columns = list(dict.fromkeys([*plate.columns, *before.columns, *(well.split("/")[1] for well in wells)]))

    containers.create_groups(path, container, kind)
    nodes.update_attributes(path, kind, {KEY: {"format": _FORMAT}})
    version = {"version": "0.4"} if kind == "zarr2" else {}
    listed_wells = []
    for well, images in wells.items():
        row, column = well.split("/")
        nodes.update_attributes(f"{path}/{row}", kind, {})
        nodes.update_ome(f"{path}/{well}", kind, {"well": {"images": images, **version}})
        listed_wells.append({"path": well, "rowIndex": rows.index(row), "columnIndex": columns.index(column)})
    attributes = {
        **plate.about,
        "rows": [{"name": row} for row in rows],
        "columns": [{"name": column} for column in columns],
        "wells": listed_wells,
        "field_count": max(map(len, wells.values())),
        "version": version.get("version", "0.5"),
    }
    nodes.update_ome(path, kind, {"plate": attributes})
