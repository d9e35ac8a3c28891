"""Finding an image and its levels in a Zarr or N5 store."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from xml.etree import ElementTree

from volproc.errors import InputError
from volproc.storage.file_metadata import LISTED, OpenOptions, coarser, interpret, parsing, several_images
from volproc.storage.fs import paths
from volproc.storage.reader import Reader
from volproc.storage.zarr_n5 import nodes
from volproc.storage.zarr_n5.array_reader import (
    LEVELS_MANIFEST_KEY,
    MANIFEST_KEY,
    ChunkedReader,
    added_names,
    layout_of,
)
from volproc.storage.zarr_n5.metadata import dialects, extras, ome
from volproc.storage.zarr_n5.nodes import Json, Node


class Unfinished(InputError):
    """An output of ours that has no array to open yet."""

    def __init__(self, path: str, record: Json) -> None:
        super().__init__(path, record)
        self.path, self.record = path, record

    def __str__(self) -> str:
        return f"{self.path} is unfinished; continue it with vp.run or `volproc resume`"


def find_node(path: str) -> Node | None:
    """`read_node`, and also the N5 groups that are no more than a folder."""
    in_n5 = any(place.lower().endswith(".n5") for place in (path, *paths.ancestors(path)))
    node = nodes.read_node(path, "n5" if in_n5 else None)
    if node is None and (finest := nodes.read_node(f"{path}/s0")) is not None:
        return Node(path, finest.kind, {})
    return Node(path, "n5", {}) if node is None and in_n5 and os.path.isdir(path) else node


def level_names(group: Node) -> list[str]:
    """The levels of an image, relative to its group: those it lists, or else s0, s1 and so on."""
    if group.array is not None:
        return []
    if names := ome.dataset_names(group):
        return names
    found = (nodes.read_node(f"{group.path}/s{i}", group.kind) for i in itertools.count())
    names = [paths.name(n.path) for n in itertools.takewhile(lambda n: n and n.array is not None, found) if n]
    unfinished = (
        [] if (group.attributes.get(LEVELS_MANIFEST_KEY) or {}).get("complete") else added_names(group)
    )
    return [name for name in names if name not in unfinished]


def open_node(node: Node, request: OpenOptions) -> list[Reader]:
    """The levels of an image, of the only image in a container, or from one array on."""
    if node.array is not None:
        return _from_array(node, request)
    if names := level_names(node):
        return _levels(node, names, 0, request)
    _require_complete(node, MANIFEST_KEY)
    found = list(itertools.islice(_images_in(node), LISTED + 1))
    if len(found) == 1:
        return open_node(found[0], request)
    if not found:
        raise InputError(f"{node.path} is a group with no image in it that volproc can find")
    raise several_images(node.path, [each.path.removeprefix(f"{node.path}/") for each in found])


def _from_array(array: Node, request: OpenOptions) -> list[Reader]:
    for above in [] if MANIFEST_KEY in array.attributes else paths.ancestors(array.path)[:2]:
        name = array.path.removeprefix(f"{above}/")
        group = nodes.read_node(above, array.kind)
        if group is None and array.kind == "n5":
            group = Node(above, "n5", {})
        if group is None:
            continue
        if name in (names := level_names(group)):
            return _levels(group, names, names.index(name), request)
        if extras.KEY in array.attributes and "/" not in name:
            _require_complete(group, MANIFEST_KEY)
            _require_complete(group, LEVELS_MANIFEST_KEY)
    with parsing(array.path):
        meta, stored = interpret(layout_of(array), dialects.stated_by(array), request, array.path)
        meta = extras.restored(meta, array, listed=False)
    return [ChunkedReader(array.path, array.path, array.kind, 0, meta, stored)]


def _levels(group: Node, names: list[str], first: int, request: OpenOptions) -> list[Reader]:
    levels: list[Reader] = []
    finest = None
    for level, name in enumerate(names):
        try:
            array = nodes.read_node(f"{group.path}/{name}", group.kind)
            if array is None or array.array is None:
                _require_complete(group, MANIFEST_KEY)
                raise InputError(f"{group.path} lists the level {name}, but there is no such array")
            finest = finest or array
            with parsing(group.path):
                levels.append(_level(group, level, array, finest, levels[-1] if levels else None, request))
        except InputError as error:
            if level == first:
                raise
            if level > first:
                request.warnings.append(f"{error}; levels from {level} on are left out")
                break
    return [source for source in levels if source.level >= first]


def _level(
    group: Node, level: int, array: Node, finest: Node, finer: Reader | None, request: OpenOptions
) -> Reader:
    listed = ome.multiscale(group) is not None
    if listed:
        stated = ome.stated_by(group, level, array)
    else:
        shared = _big_data_viewer(group) | group.attributes
        stated = dialects.stated_by(array, level, shared, finest.attributes)
        if group.kind == "n5" and paths.name(group.path) == "data":
            stated = replace(stated, labels=_paintera_labels(group))
    grain = layout_of(array)
    if finer is not None and stated.axes is None and len(finer.stored_axes) == len(grain.shape):
        stated = replace(stated, axes=finer.stored_axes.replace("-", "o"))
    meta, stored = interpret(grain, stated, request, group.path if listed else array.path)
    if finer is not None:
        fine = finer.meta
        if (meta.axes, meta.n_times, meta.n_channels) != (fine.axes, fine.n_times, fine.n_channels):
            raise InputError(f"{array.path} has shape {meta.shape}, which is no level of {fine.shape}")
        if stated.scale is None:
            meta = coarser(fine, meta)
        elif stated.translation is None:
            shift = [(a - b) / 2 for a, b in zip(meta.voxel_size, fine.voxel_size, strict=True)]
            meta = replace(meta, translation=tuple(map(sum, zip(fine.translation, shift, strict=True))))
        meta = replace(meta, calibrated=fine.calibrated, unit=meta.unit or fine.unit)
    meta = extras.restored(meta, array, listed=listed)
    if finer is not None:  # levels that were added in place follow their image
        meta = replace(meta, labels=finer.meta.labels, channels=finer.meta.channels)
    return ChunkedReader(group.path, array.path, array.kind, level, meta, stored)


def _paintera_labels(data: Node) -> bool | None:
    dataset = nodes.read_node(data.path.rpartition("/")[0], "n5")
    described = dataset.attributes.get("painteraData") if dataset else None
    return None if described is None else described.get("type") == "label"


def _big_data_viewer(group: Node) -> Json:
    """BigDataViewer keeps the factors on the setup, and the voxel size in an XML file beside the store."""
    found = re.fullmatch(r"(.*)/([^/]*)\.n5/setup(\d+)/timepoint\d+", group.path)
    if found is None:
        return {}
    setup = nodes.read_node(group.path.rpartition("/")[0], "n5")
    shared = {"scales": setup.attributes.get("downsamplingFactors")} if setup else {}
    if not paths.is_remote(group.path) and (xml := paths.read(found[1], f"{found[2]}.xml")):
        size = ElementTree.fromstring(xml).find(f".//ViewSetup[id='{found[3]}']/voxelSize")
        if size is not None:
            numbers = [float(n) for n in size.findtext("size", "").split()]
            shared |= {"resolution": numbers, "unit": size.findtext("unit")}
    return shared


def _images_in(group: Node, depth: int = 0) -> Iterator[Node]:
    """The images and lone arrays below a group."""
    for child in _children(group):
        if child.array is not None or MANIFEST_KEY in child.attributes or level_names(child):
            yield child
        elif depth < 5:
            yield from _images_in(child, depth + 1)


def _children(group: Node) -> Iterator[Node]:
    """Metadata is asked first, since a web server cannot be listed and a bucket takes long."""
    stated = group.ome
    with parsing(group.path):
        if "plate" in stated or "well" in stated:
            members = stated["plate"]["wells"] if "plate" in stated else stated["well"]["images"]
            names = [str(member["path"]) for member in members]
        elif "painteraData" in stated:
            names = ["data"]
        elif isinstance(stated.get("labels"), list):
            names = list(map(str, stated["labels"]))
        elif "bioformats2raw.layout" in stated and paths.is_remote(group.path):
            series = map(str, range(LISTED + 1))
            names = list(itertools.takewhile(lambda n: nodes.read_node(f"{group.path}/{n}"), series))
        else:
            names = sorted(paths.entries(group.path), key=paths.natural_key)
    for name in names:
        path = f"{group.path}/{name}"
        if name not in nodes.MARKERS and ".." not in name.split("/"):
            child = nodes.read_node(path, group.kind)
            if child is not None or os.path.isdir(path) or paths.is_remote(path):
                yield child or Node(path, group.kind, {})


def _require_complete(group: Node, key: str) -> None:
    record = group.attributes.get(key)
    if isinstance(record, dict) and not record.get("complete"):
        raise Unfinished(group.path, record)
