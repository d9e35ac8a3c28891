"""Finding an image and its levels in a Zarr or N5 store, and making a reader for each level."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from volproc.errors import InputError
from volproc.storage.axes import SPACE
from volproc.storage.file_metadata import (
    MOST_LISTED_IMAGES,
    FileMetadata,
    OpenOptions,
    coarser,
    interpret,
    parsing,
    several_images_error,
)
from volproc.storage.fs import paths
from volproc.storage.meta import Meta
from volproc.storage.reader import Reader
from volproc.storage.zarr_n5 import nodes
from volproc.storage.zarr_n5.array_reader import ChunkedReader
from volproc.storage.zarr_n5.manifests import LEVELS_MANIFEST_KEY, MANIFEST_KEY, added_level_names
from volproc.storage.zarr_n5.metadata import arrays, dialects, extras, n5_projects, ome
from volproc.storage.zarr_n5.nodes import Json, Node

_MAX_LEVEL_DEPTH = 2  # a level lies at most this many folders below its image, as in IMAGE/scale0/image
_MAX_SEARCH_DEPTH = 5  # of the groups in which images are looked for
_MAX_REMOTE_SERIES = 10_000  # ends the search on a server that answers every request


class Unfinished(InputError):
    """The output at `path` has been begun, but has no array to open yet. `manifest` is its JSON."""

    def __init__(self, path: str, manifest: Json) -> None:
        super().__init__(path, manifest)
        self.path = path
        self.manifest = manifest

    def __str__(self) -> str:
        return f"{self.path} is unfinished; continue it with vp.run or `volproc resume`"


def find_node(path: str) -> Node | None:
    """Return the group or array at `path`, or None.

    Unlike `nodes.read_node`, this also finds groups that have no JSON file: any folder that holds a level
    s0, and any folder in an N5 store.
    """
    in_n5 = any(place.lower().endswith(".n5") for place in (path, *paths.ancestors(path)))
    node = nodes.read_node(path, "n5" if in_n5 else None)
    if node is not None:
        return node
    finest = nodes.read_node(f"{path}/s0")
    if finest is not None:
        return Node(path, finest.kind, {})
    if in_n5 and os.path.isdir(path):
        return Node(path, "n5", {})
    return None


def level_names(group: Node) -> list[str]:
    """Return the paths of an image's levels, relative to its group. For other nodes the list is empty.

    They are the levels that its OME metadata lists, or else the arrays s0, s1 and so on, without any that
    volproc is still adding.
    """
    if group.array is not None:
        return []
    listed = ome.dataset_names(group)
    if listed:
        return listed
    names = numbered_level_names(group)
    levels_manifest = group.attributes.get(LEVELS_MANIFEST_KEY) or {}
    if levels_manifest.get("complete"):
        return names
    unfinished = added_level_names(group)
    return [name for name in names if name not in unfinished]


def numbered_level_names(group: Node) -> list[str]:
    """Return the names of the arrays s0, s1 and so on in a group, up to the first that is missing."""
    names: list[str] = []
    while True:
        name = f"s{len(names)}"
        node = nodes.read_node(f"{group.path}/{name}", group.kind)
        if node is None or node.array is None:
            return names
        names.append(name)


def open_node(node: Node, options: OpenOptions) -> list[Reader]:
    """Return a reader for each level of the image that a node stands for, finest first.

    The node may be an image, or a group with exactly one image somewhere in it. It may also be an array. If
    that is a level of an image, the result has this level and the coarser ones.
    """
    if node.array is not None:
        return _open_array(node, options)
    names = level_names(node)
    if names:
        return _open_levels(node, names, 0, options)

    _require_finished(node, MANIFEST_KEY)
    found = list(itertools.islice(_images_below(node), MOST_LISTED_IMAGES + 1))
    if not found:
        raise InputError(f"{node.path} is a group with no image in it that volproc can find")
    if len(found) > 1:
        raise several_images_error(node.path, [image.path.removeprefix(f"{node.path}/") for image in found])
    return open_node(found[0], options)


def names_below(node: Node) -> list[str]:
    """Return the paths of the images in a group, relative to it. An image or an array holds none."""
    if _is_image_or_array(node):
        return []
    return [image.path.removeprefix(f"{node.path}/") for image in _images_below(node)]


def _open_array(array: Node, options: OpenOptions) -> list[Reader]:
    """Open an array as a level of the image above it, if there is one, and else on its own."""
    is_output_itself = MANIFEST_KEY in array.attributes
    folders = [] if is_output_itself else paths.ancestors(array.path)[:_MAX_LEVEL_DEPTH]
    for folder in folders:
        group = nodes.read_node(folder, array.kind)
        if group is None and array.kind == "n5":  # an N5 group needs no JSON file
            group = Node(folder, "n5", {})
        if group is None:
            continue
        name = array.path.removeprefix(f"{folder}/")
        names = level_names(group)
        if name in names:
            return _open_levels(group, names, names.index(name), options)
        if extras.KEY in array.attributes and "/" not in name:
            # volproc made this array, but its group does not list it. It may still be being written.
            _require_finished(group, MANIFEST_KEY)
            _require_finished(group, LEVELS_MANIFEST_KEY)

    with parsing(array.path):
        meta, stored_axes = interpret(arrays.layout_of(array), dialects.stated_by(array), options, array.path)
        meta = extras.restored(meta, array, has_ome=False)
    return [ChunkedReader(array.path, array.path, array.kind, 0, meta, stored_axes)]


def _open_levels(group: Node, names: list[str], first: int, options: OpenOptions) -> list[Reader]:
    """Return readers for the levels of an image from number `first` on.

    The finer levels are opened too, because a level may be placed relative to them. Only level `first` has
    to be sound: a broken finer level is skipped, and a broken coarser one ends the list with a warning.
    """
    readers: list[Reader] = []
    finest = None
    for level, name in enumerate(names):
        try:
            array = _read_level(group, name)
            if finest is None:
                finest = array
            finer = readers[-1] if readers else None
            with parsing(group.path):
                readers.append(_open_level(group, level, array, finest, finer, options))
        except InputError as error:
            if level == first:
                raise
            if level > first:
                options.warnings.append(f"{error}; levels from {level} on are left out")
                break
    return [reader for reader in readers if reader.level >= first]


def _read_level(group: Node, name: str) -> Node:
    array = nodes.read_node(f"{group.path}/{name}", group.kind)
    if array is None or array.array is None:
        _require_finished(group, MANIFEST_KEY)
        raise InputError(f"{group.path} lists the level {name}, but there is no such array")
    return array


def _open_level(
    group: Node, level: int, array: Node, finest: Node, finer: Reader | None, options: OpenOptions
) -> Reader:
    """Return the reader of one level. `finer` is the reader of the level before it, if there is one."""
    has_ome = ome.multiscale(group) is not None
    stated = (
        ome.stated_by(group, level, array) if has_ome else _stated_without_ome(group, level, array, finest)
    )
    layout = arrays.layout_of(array)
    if finer is not None and stated.axes is None and len(finer.stored_axes) == len(layout.shape):
        # An axis that the finer level dropped ("-") is stated as one that is not spatial ("o").
        stated = replace(stated, axes=finer.stored_axes.replace("-", "o"))

    backwards = _backward_axes(stated, layout.shape) if has_ome else []
    if backwards and options.conventions.corrects(f"the negative scale of {group.path}"):
        stated = _turned_forwards(stated, layout.shape, backwards)
    else:
        backwards = []
    meta, stored_axes = interpret(layout, stated, options, group.path if has_ome else array.path)
    if finer is not None:
        _check_is_coarser_level(array, meta, finer.meta)
        meta = _placed_like(finer.meta, meta, stated)
    meta = extras.restored(meta, array, has_ome=has_ome)
    if finer is not None:
        # A level that was added in place has extras of its own, but these two must be those of its image.
        meta = replace(meta, labels=finer.meta.labels, channels=finer.meta.channels)
    reader = ChunkedReader(group.path, array.path, array.kind, level, meta, stored_axes)
    reader.flipped_axes = "".join(stored_axes[at] for at in backwards if stored_axes[at] in meta.axes)
    return reader


def _backward_axes(stated: FileMetadata, shape: tuple[int, ...]) -> list[int]:
    """Return the places of the spatial axes along which OME's scale is negative."""
    scale = np.ravel(np.array(stated.scale, float))
    if not len(scale) == len(shape) == len(stated.axes or ""):
        return []
    return [at for at, axis in enumerate(str(stated.axes)) if axis in f"zyx{SPACE}" and scale[at] < 0]


def _turned_forwards(stated: FileMetadata, shape: tuple[int, ...], backwards: list[int]) -> FileMetadata:
    """Return the metadata of the array once it is flipped, so that each voxel keeps its position."""
    scale = np.array(stated.scale, float)
    translation = np.zeros(len(shape)) + (0 if stated.translation is None else stated.translation)
    translation[backwards] += (scale * np.subtract(shape, 1))[backwards]
    scale[backwards] *= -1
    return replace(stated, scale=scale.tolist(), translation=translation.tolist())


def _stated_without_ome(group: Node, level: int, array: Node, finest: Node) -> FileMetadata:
    group_attributes = n5_projects.big_data_viewer_attributes(group) | group.attributes
    stated = dialects.stated_by(array, level, group_attributes, finest.attributes)
    if group.kind == "n5" and paths.name(group.path) == "data":
        stated = replace(stated, labels=n5_projects.paintera_holds_labels(group))
    return stated


def _check_is_coarser_level(array: Node, meta: Meta, finer: Meta) -> None:
    if (meta.axes, meta.n_times, meta.n_channels) != (finer.axes, finer.n_times, finer.n_channels):
        raise InputError(f"{array.path} has shape {meta.shape}, which is no level of {finer.shape}")


def _placed_like(finer: Meta, meta: Meta, stated: FileMetadata) -> Meta:
    """Return `meta`, with whatever the file does not state about the level taken from the finer level."""
    if stated.scale is None:
        meta = coarser(finer, meta)
    elif stated.translation is None:
        # The two levels begin at the same corner, so the centre of the larger voxel lies further in.
        axes = zip(finer.translation, finer.voxel_size, meta.voxel_size, strict=True)
        centre = [finer_centre + (size - finer_size) / 2 for finer_centre, finer_size, size in axes]
        meta = replace(meta, translation=tuple(centre))
    return replace(meta, calibrated=finer.calibrated, unit=meta.unit or finer.unit)


def _images_below(group: Node, depth: int = 0) -> Iterator[Node]:
    """Yield the images, finished or not, and the lone arrays below a group."""
    for member in _members(group):
        if _is_image_or_array(member):
            yield member
        elif depth < _MAX_SEARCH_DEPTH:
            yield from _images_below(member, depth + 1)


def _is_image_or_array(node: Node) -> bool:
    return node.array is not None or MANIFEST_KEY in node.attributes or bool(level_names(node))


def _members(group: Node) -> Iterator[Node]:
    """Yield the groups and arrays in a group. A plain folder counts as a group with no attributes."""
    with parsing(group.path):
        names = _member_names(group)
    for name in names:
        if name in nodes.MARKERS or ".." in name.split("/"):
            continue
        path = f"{group.path}/{name}"
        member = nodes.read_node(path, group.kind)
        if member is not None:
            yield member
        elif os.path.isdir(path) or paths.is_remote(path):
            yield Node(path, group.kind, {})


def _member_names(group: Node) -> list[str]:
    """Return the names in a group, from its metadata if that has them.

    Listing the folder is the last resort, since a web server cannot be listed and a bucket takes long.
    """
    attributes = group.ome
    if "plate" in attributes:
        return [str(well["path"]) for well in attributes["plate"]["wells"]]
    if "well" in attributes:
        return [str(image["path"]) for image in attributes["well"]["images"]]
    if "painteraData" in attributes:
        return ["data"]
    if isinstance(attributes.get("labels"), list):
        return [str(name) for name in attributes["labels"]]
    if "bioformats2raw.layout" in attributes and paths.is_remote(group.path):
        # Its series are named 0, 1 and so on.
        series = map(str, range(_MAX_REMOTE_SERIES))
        return list(itertools.takewhile(lambda name: nodes.read_node(f"{group.path}/{name}"), series))
    return sorted(paths.entries(group.path), key=paths.natural_key)


def require_finished_array(path: str) -> None:
    """Raise `Unfinished` if volproc is still writing the local array at `path`. Any other path passes."""
    array = nodes.read_node(path) if os.path.isdir(path) else None
    if array is None:
        return
    _require_finished(array, MANIFEST_KEY)
    folder, name = os.path.split(array.path)
    is_level = extras.KEY in array.attributes and MANIFEST_KEY not in array.attributes
    group = nodes.read_node(folder, array.kind) if is_level else None
    if group is not None:
        _require_finished(group, MANIFEST_KEY)
        if name not in level_names(group):
            _require_finished(group, LEVELS_MANIFEST_KEY)


def _require_finished(group: Node, manifest_key: str) -> None:
    """Raise `Unfinished` if the group has a manifest under this key that does not say "complete"."""
    manifest = group.attributes.get(manifest_key)
    if isinstance(manifest, dict) and not manifest.get("complete"):
        raise Unfinished(group.path, manifest)
