"""Levels added to an image in place.

Their record, in the image's attributes, names them before they are made. Nothing else is ever replaced.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from volproc.errors import InputError
from volproc.storage.file_metadata import OpenOptions
from volproc.storage.fs import paths
from volproc.storage.manifest import Manifest
from volproc.storage.meta import Meta
from volproc.storage.output import Output
from volproc.storage.zarr_n5 import containers, images, nodes
from volproc.storage.zarr_n5.array_reader import LEVELS_MANIFEST_KEY, MANIFEST_KEY, added_names
from volproc.storage.zarr_n5.array_writer import ArrayWriter, level_node, replace_array
from volproc.storage.zarr_n5.metadata import dialects, extras, ome
from volproc.storage.zarr_n5.nodes import Json, Node

_NAMING = ("axis_names", "axes", "_ARRAY_DIMENSIONS", "types", "units", "unit")


class AddedLevels(Output):
    """The levels that follow the image's own. Constructing one writes nothing."""

    in_place = True

    def __init__(self, path: str, kind: str, codec: str | None = None) -> None:
        self.path, self.kind, self.codec = path, kind, codec
        self.container = containers.outermost(path)

    def added_names(self) -> list[str]:
        return added_names(self._group())

    def own_names(self) -> list[str]:
        """The levels that were not added in place."""
        added = self.added_names()
        return [name for name in images.level_names(self._group()) if name not in added]

    def work_folder(self, workdir: str | None) -> Path:
        """The work folder lies inside that of the image."""
        return super().work_folder(workdir) / "levels.volproc"

    def exists(self) -> bool:
        return self._stored_manifest() is not None

    def check(self, inputs: Sequence[str]) -> None:
        self.check_levels(range(0))

    def check_levels(self, levels: range) -> None:
        """Raise unless `levels` can be added without harm."""
        if self.path.startswith(("http://", "https://")):
            raise InputError(f"{self.path} can only be read; give an output for the pyramid")
        if not levels or not (own := self.own_names()):
            return
        if (image := ome.multiscale(self._group())) is not None:
            steps = [step["type"] for step in image["datasets"][0].get("coordinateTransformations") or ()]
            if steps not in ([], ["scale"], ["scale", "translation"]):
                raise InputError(
                    f"{self.path} is placed by {', '.join(steps)}; give an output for the pyramid"
                )
        added = self.added_names()
        for name in (_name(own, level) for level in levels):
            place = f"{self.path}/{name}"
            if name not in added and (paths.entries(place) or os.path.isfile(place)):
                raise InputError(
                    f"{place} is in the way of a new level, and volproc did not add it; "
                    "move it away, or give an output for the pyramid"
                )

    def read_manifest(self, workdir: str | None = None) -> Manifest | None:
        stored = self._stored_manifest()
        return None if stored is None else Manifest.from_json(stored, self.path)

    def _stored_manifest(self) -> Json | None:
        group = self._group()
        record = group.attributes.get(LEVELS_MANIFEST_KEY)
        if isinstance(record, dict) and record.get("complete"):
            listed = images.level_names(group)
            arrays = (name in listed and self._array(name) for name in record.get("levels", ()))
            if not all(arrays):  # deleted by hand
                return record | {"complete": False, "tokens": {}}
        return record

    def write_manifest(self, manifest: Manifest, workdir: str | None = None) -> None:
        record = manifest.to_json()
        containers.create_groups(self.path, self.container, self.kind)
        nodes.update_attributes(
            self.path, self.kind, {LEVELS_MANIFEST_KEY: record | {"levels": self.added_names()}}
        )

    def create_level(self, level: int, meta: Meta) -> None:
        """Make a level's array, empty, in place of any earlier one."""
        self.check_levels(range(level, level + 1))
        group, own = self._group(), self.own_names()
        name, finest = _name(own, level), self._array(own[0])
        assert finest is not None and finest.array is not None
        self._claim(list(dict.fromkeys([*self.added_names(), name])))
        nested = containers.image_above(self.path, self.container) is not None
        array = level_node(f"{self.path}/{name}", self.kind, meta, self.codec, as_bytes=nested)
        if array.array and finest.array.get("dimension_names"):
            array.array["dimension_names"] = finest.array["dimension_names"]
        if self.kind != "n5" and ome.multiscale(group) is None and "transform" not in finest.attributes:
            placing = _funlib_attributes(group, finest, meta)
            array = replace(array, attributes=placing | {extras.KEY: array.attributes[extras.KEY]})
        replace_array(array)

    def open_level(self, level: int, meta: Meta) -> ArrayWriter:
        return ArrayWriter(self.path, f"{self.path}/{_name(self.own_names(), level)}", self.kind, level, meta)

    def publish(self, metas: Sequence[Meta]) -> None:
        """List the added levels. `metas` covers the image's own too."""
        own = self.own_names()
        added = {_name(own, level): metas[level] for level in range(len(own), len(metas))}
        if added and self.kind == "n5":
            for name, meta in added.items():
                attributes = dialects.n5_level_attributes(metas[0], meta)
                nodes.update_attributes(f"{self.path}/{name}", "n5", attributes)
            scales = dialects.n5_group_attributes(list(metas))["scales"]
            keys = self._factor_lists() or ["scales"]
            nodes.update_attributes(self.path, "n5", {"multiScale": True} | dict.fromkeys(keys, scales))
        if (image := ome.multiscale(self._group())) is not None:
            entries = [_dataset(image, self.kind, name, metas[0], meta) for name, meta in added.items()]
            self._list(image, [*image["datasets"][: len(own)], *entries])
        containers.refresh_consolidated(self.path, self.container)

    def unpublish(self) -> None:
        """Take the added levels off the list, and delete them."""
        if not (added := self.added_names()):
            return
        group, count = self._group(), len(self.own_names())
        if (image := ome.multiscale(group)) is not None:
            names = zip(ome.dataset_names(group), image["datasets"], strict=True)
            self._list(image, [dataset for name, dataset in names if name not in added])
        shortened = {key: group.attributes[key][:count] for key in self._factor_lists()}
        nodes.update_attributes(self.path, self.kind, shortened)
        for name in reversed(added):
            nodes.delete_node(f"{self.path}/{name}")
        self._claim([])
        containers.refresh_consolidated(self.path, self.container)

    def delete(self, workdir: str | None = None) -> None:
        """Leave the image as it was before any level was added."""
        self.unpublish()
        if LEVELS_MANIFEST_KEY in self._group().attributes:
            nodes.update_attributes(self.path, self.kind, {LEVELS_MANIFEST_KEY: None})

    def labels(self) -> dict[str, bool]:
        """The path of each of the image's label volumes, and whether volproc wrote and finished it."""
        folder = nodes.read_node(f"{self.path}/labels", self.kind)
        names = folder.ome.get("labels") if folder else None
        inside = [name for name in names or () if isinstance(name, str) and ".." not in name.split("/")]
        found = (nodes.read_node(f"{self.path}/labels/{name}", self.kind) for name in inside)
        return {
            node.path: bool(node.attributes.get(MANIFEST_KEY, {}).get("complete")) for node in found if node
        }

    def _group(self) -> Node:
        return nodes.read_node(self.path, self.kind) or Node(self.path, self.kind, {})

    def _array(self, name: str) -> Node | None:
        return nodes.read_node(f"{self.path}/{name}", self.kind)

    def _claim(self, names: list[str]) -> None:
        record = self._group().attributes[LEVELS_MANIFEST_KEY]
        nodes.update_attributes(self.path, self.kind, {LEVELS_MANIFEST_KEY: record | {"levels": names}})

    def _factor_lists(self) -> list[str]:
        """The attributes in which an N5 group lists the factors of its levels."""
        stated = self._group().attributes if self.kind == "n5" else {}
        return [key for key in ("scales", "downsamplingFactors") if np.ndim(stated.get(key, ())) == 2]

    def _list(self, image: Json, datasets: list[Json]) -> None:
        group = self._group()
        stated = group.ome["multiscales"]
        changes = {
            "multiscales": [image | {"datasets": datasets}, *(stated[1:] if isinstance(stated, list) else ())]
        }
        update = nodes.update_attributes if "multiscales" in group.attributes else nodes.update_ome
        update(self.path, self.kind, changes)


def _name(own: Sequence[str], level: int) -> str:
    """Levels are named as the image names its own: 0, 1, 2 or s0, s1, s2."""
    if own and own[-1].isdecimal():
        return str(int(own[-1]) + level - len(own) + 1)
    return f"s{level}"


def _dataset(image: Json, kind: str, name: str, finest: Meta, meta: Meta) -> Json:
    """A level's entry, in the terms of level 0's: the image may go on to scale and move them all."""
    first = image["datasets"][0]
    if not first.get("coordinateTransformations"):  # before version 0.4; the array's attributes place it
        return {"path": name} | (dialects.placing_attributes(meta, "n5") if "transform" in first else {})
    order = -1 if kind == "n5" and (dialects.letters(image.get("axes")) or "").startswith("x") else 1
    stated = {step["type"]: step[step["type"]][::order] for step in first["coordinateTransformations"]}
    scale, shift = _carried(stated["scale"], stated.get("translation"), finest, meta)
    steps = [
        {"type": "scale", "scale": scale[::order]},
        {"type": "translation", "translation": shift[::order]},
    ]
    return {"path": name, "coordinateTransformations": steps}


def _funlib_attributes(group: Node, array: Node, meta: Meta) -> Json:
    """A level's place, in the words that level 0, `array`, uses: other programs must read both alike."""
    finest = images.open_node(group, OpenOptions(recalibrated=True))[0].meta
    stated, seen = dialects.stated_by(array, 0, group.attributes), group.attributes | array.attributes
    scale: Any = stated.scale or 1
    scale = scale if np.ndim(scale) else [scale] * len(stated.translation or meta.voxel_size)
    scale, shift = _carried(scale, stated.translation, finest, meta, corner=stated.corner)
    keys = [key for key in ("voxel_size", "resolution", "scale") if isinstance(seen.get(key), list)]
    attributes = {key: seen[key] for key in _NAMING if key in seen}
    attributes |= dict.fromkeys(keys or ["voxel_size"], _plain(scale))
    if stated.translation is not None:
        return attributes | {"offset" if stated.corner else "translation": _plain(shift)}
    # With no offset, funlib puts the corner of voxel 0 at the origin, and OME its centre. Both line up
    # the levels that state none either.
    if not stated.corner or not np.allclose(shift, 0):
        attributes["translation"] = _carried(finest.voxel_size, None, finest, meta)[1]
    return attributes


def _carried(
    scale: Sequence[Any], shift: Sequence[Any] | None, finest: Meta, meta: Meta, *, corner: bool = False
) -> tuple[list[float], list[float]]:
    """The `scale` and `shift` that a file states for level 0, carried over to the level `meta`."""
    sizes, shifts = np.array(scale, float), np.array(shift or [0] * len(scale), float)
    space = slice(-len(meta.voxel_size), None)
    unit = sizes[space] / finest.voxel_size
    moved = np.subtract(meta.translation, finest.translation)
    if corner:
        moved -= np.subtract(meta.voxel_size, finest.voxel_size) / 2
    sizes[space] = meta.voxel_size * unit
    shifts[space] += moved * unit
    return sizes.tolist(), shifts.tolist()


def _plain(numbers: Sequence[float]) -> list[float]:
    """Whole numbers as integers, which is all that funlib takes."""
    return [round(n) if abs(n - round(n)) < 1e-9 * max(abs(n), 1e-3) else n for n in numbers]
