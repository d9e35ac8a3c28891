"""Adding pyramid levels to an existing image, in place.

The image may be the user's only copy, so nothing of it is ever replaced or deleted except what volproc added.
To know what that is, even after a kill, each level is named in the manifest before it is created.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import numpy as np

from volproc.errors import InputError
from volproc.storage.file_metadata import OpenOptions
from volproc.storage.fs import paths
from volproc.storage.manifest import Manifest
from volproc.storage.meta import Meta
from volproc.storage.output import Output
from volproc.storage.zarr_n5 import containers, deleting, images, nodes
from volproc.storage.zarr_n5.array_writer import ArrayWriter, default_codec, level_node
from volproc.storage.zarr_n5.manifests import (
    LEVELS_MANIFEST_KEY,
    MANIFEST_KEY,
    added_level_names,
    without_progress,
)
from volproc.storage.zarr_n5.metadata import dialects, extras, new_levels, ome
from volproc.storage.zarr_n5.nodes import Json, Node

# The OME transformations of level 0 from which those of a new level can be derived.
_SUPPORTED_TRANSFORMATIONS: tuple[list[str], ...] = ([], ["scale"], ["scale", "translation"])


class Image(Protocol):
    """A stored image, or the output that will write it. The kind of an output may not be settled yet."""

    @property
    def kind(self) -> str: ...


class AddedLevels(Output):
    """The levels that volproc adds to the image at `path`. Constructing one writes nothing.

    They follow the image's own levels, and are numbered on from those. The methods are used as those of
    `ImageOutput` are.
    """

    in_place = True

    def __init__(self, path: str, image: Image, codec: str | None = None) -> None:
        self.path = path
        self._image = image
        self.codec = codec
        self.container = containers.outermost(path)

    @property
    def kind(self) -> str:
        """The kind of store, which is that of the image."""
        return self._image.kind

    # Planning. These methods write nothing.

    def added_names(self) -> list[str]:
        """Return the names of the levels that volproc added, finished or not."""
        return added_level_names(self._group())

    def own_names(self) -> list[str]:
        """Return the names of the image's own levels: those that were not added in place."""
        added = self.added_names()
        return [name for name in images.level_names(self._group()) if name not in added]

    def labels(self) -> dict[str, bool]:
        """Return the path of each of the image's label volumes, and whether volproc wrote and finished it."""
        listing = nodes.read_node(f"{self.path}/labels", self.kind)
        names = listing.ome.get("labels") if listing else None
        is_finished = {}
        for name in names or ():
            if not isinstance(name, str) or ".." in name.split("/"):  # it must lie inside the image
                continue
            node = self._member(f"labels/{name}")
            if node is not None:
                manifest = node.attributes.get(MANIFEST_KEY, {})
                is_finished[node.path] = bool(manifest.get("complete"))
        return is_finished

    def work_folder(self, workdir: str | None) -> Path:
        """Return the path of the work folder, which lies inside that of the image."""
        return super().work_folder(workdir) / "levels.volproc"

    def exists(self) -> bool:
        return self._stored_manifest() is not None

    def check(self, inputs: Sequence[str]) -> None:
        # Which levels will be added is not known yet, so only the image itself is checked.
        self.check_levels(range(0))

    def check_levels(self, levels: range) -> None:
        """Raise `InputError` unless the levels with these numbers can be added without harm."""
        if self.path.startswith(("http://", "https://")):
            raise InputError(f"{self.path} can only be read; give an output for the pyramid")
        if not levels:
            return
        own = self.own_names()
        if not own:  # the image is yet to be written
            return
        self._check_transformations()
        added = self.added_names()
        for level in levels:
            name = _name_of_new_level(own, level)
            path = f"{self.path}/{name}"
            if name not in added and (paths.entries(path) or os.path.isfile(path)):
                raise InputError(
                    f"{path} is in the way of a new level, and volproc did not add it; "
                    "move it away, or give an output for the pyramid"
                )

    def read_manifest(self, workdir: str | None = None) -> Manifest | None:
        stored = self._stored_manifest()
        return None if stored is None else Manifest.from_json(stored, self.path)

    # Writing.

    def write_manifest(self, manifest: Manifest, workdir: str | None = None) -> None:
        stored = manifest.to_json()
        containers.create_groups(self.path, self.container, self.kind)
        self._store_manifest(stored, self.added_names())

    def create_level(self, level: int, meta: Meta) -> None:
        """Create the array of a level, empty, in place of any that volproc added earlier."""
        self.check_levels(range(level, level + 1))
        group = self._group()
        own = self.own_names()
        name = _name_of_new_level(own, level)
        finest = self._member(own[0])
        assert finest is not None and finest.array is not None

        self._set_added_names(list(dict.fromkeys([*self.added_names(), name])))
        deleting.replace_with_empty_array(self._new_level_node(group, finest, name, meta))

    def open_level(self, level: int, meta: Meta) -> ArrayWriter:
        """Return a writer for a level that `create_level` has made."""
        name = _name_of_new_level(self.own_names(), level)
        return ArrayWriter(self.path, f"{self.path}/{name}", self.kind, level, meta)

    def publish(self, metas: Sequence[Meta]) -> None:
        """List the added levels in the image's metadata. `metas` has all levels, the image's own included."""
        own = self.own_names()
        added = {_name_of_new_level(own, level): metas[level] for level in range(len(own), len(metas))}
        if added and self.kind == "n5":
            for name, meta in added.items():
                attributes = dialects.n5_level_attributes(metas[0], meta)
                nodes.update_attributes(f"{self.path}/{name}", "n5", attributes)
            factors = dialects.n5_group_attributes(metas)["scales"]
            keys = self._n5_factor_keys() or ["scales"]
            nodes.update_attributes(self.path, "n5", {"multiScale": True} | dict.fromkeys(keys, factors))

        multiscale = ome.multiscale(self._group())
        if multiscale is not None:
            datasets = list(multiscale["datasets"][: len(own)])
            for name, meta in added.items():
                datasets.append(new_levels.ome_dataset(multiscale, self.kind, name, metas[0], meta))
            self._set_ome_datasets(multiscale, datasets)
        containers.refresh_consolidated(self.path, self.container)

    # Deleting.

    def replaced_paths(self) -> list[str]:
        return [f"{self.path}/{name}" for name in self.added_names()]

    def unpublish(self) -> None:
        """Take the added levels off the image's lists, and then delete them, coarsest first."""
        added = self.added_names()
        if not added:
            return
        group = self._group()
        own_count = len(self.own_names())
        multiscale = ome.multiscale(group)
        if multiscale is not None:
            listed = zip(ome.dataset_names(group), multiscale["datasets"], strict=True)
            self._set_ome_datasets(multiscale, [dataset for name, dataset in listed if name not in added])
        own_factors = {key: group.attributes[key][:own_count] for key in self._n5_factor_keys()}
        nodes.update_attributes(self.path, self.kind, own_factors)

        deleting.delete_levels(group, added)
        self._set_added_names([])
        containers.refresh_consolidated(self.path, self.container)

    def delete(self, workdir: str | None = None) -> None:
        """Leave the image as it was before any level was added."""
        self.unpublish()
        if LEVELS_MANIFEST_KEY in self._group().attributes:
            nodes.update_attributes(self.path, self.kind, {LEVELS_MANIFEST_KEY: None})

    # Shared steps.

    def _group(self) -> Node:
        """Read the image's group. A plain folder of levels counts as a group with no attributes."""
        return nodes.read_node(self.path, self.kind) or Node(self.path, self.kind, {})

    def _member(self, name: str) -> Node | None:
        return nodes.read_node(f"{self.path}/{name}", self.kind)

    def _stored_manifest(self) -> Json | None:
        """Return the manifest as JSON. If a level was deleted by hand, it no longer says "complete"."""
        group = self._group()
        manifest = group.attributes.get(LEVELS_MANIFEST_KEY)
        if isinstance(manifest, dict) and manifest.get("complete"):
            listed = images.level_names(group)
            for name in manifest.get("levels", ()):
                if name not in listed or self._member(name) is None:
                    return without_progress(manifest)
        return manifest

    def _store_manifest(self, manifest: Json, added_names: list[str]) -> None:
        stored = manifest | {"levels": added_names}
        nodes.update_attributes(self.path, self.kind, {LEVELS_MANIFEST_KEY: stored})

    def _set_added_names(self, names: list[str]) -> None:
        """Store which levels are volproc's, and so may be replaced or deleted."""
        self._store_manifest(self._group().attributes[LEVELS_MANIFEST_KEY], names)

    def _check_transformations(self) -> None:
        multiscale = ome.multiscale(self._group())
        if multiscale is None:
            return
        transformations = multiscale["datasets"][0].get("coordinateTransformations") or ()
        types = [transformation["type"] for transformation in transformations]
        if types not in _SUPPORTED_TRANSFORMATIONS:
            raise InputError(f"{self.path} is placed by {', '.join(types)}; give an output for the pyramid")

    def _new_level_node(self, group: Node, finest: Node, name: str, meta: Meta) -> Node:
        """Return the node of a new level, which names its axes and its place as the array `finest` does."""
        assert finest.array is not None
        has_parent_image = containers.image_above(self.path, self.container) is not None
        codec = self.codec or default_codec(self.kind, meta, self.read_manifest())
        array = level_node(f"{self.path}/{name}", self.kind, meta, codec, as_bytes=has_parent_image)
        if array.array and finest.array.get("dimension_names"):
            array.array["dimension_names"] = finest.array["dimension_names"]

        placed_as_by_funlib = (
            self.kind != "n5" and ome.multiscale(group) is None and "transform" not in finest.attributes
        )
        if not placed_as_by_funlib:
            return array
        finest_meta = images.open_node(group, OpenOptions(recalibrated=True))[0].meta
        attributes = new_levels.funlib_attributes(group, finest, finest_meta, meta)
        attributes[extras.KEY] = array.attributes[extras.KEY]
        return replace(array, attributes=attributes)

    def _n5_factor_keys(self) -> list[str]:
        """Return the attributes in which an N5 image lists the downsampling factors of all its levels."""
        if self.kind != "n5":
            return []
        attributes = self._group().attributes
        return [key for key in ("scales", "downsamplingFactors") if np.ndim(attributes.get(key, ())) == 2]

    def _set_ome_datasets(self, multiscale: Json, datasets: list[Json]) -> None:
        """Store the list of levels of the image's first multiscale. Any other multiscales are kept."""
        group = self._group()
        stored = group.ome["multiscales"]
        others = stored[1:] if isinstance(stored, list) else []
        changes = {"multiscales": [multiscale | {"datasets": datasets}, *others]}
        # The list stays where its writer put it, even if that is the wrong place for this kind of store.
        if "multiscales" in group.attributes:
            nodes.update_attributes(self.path, self.kind, changes)
        else:
            nodes.update_ome(self.path, self.kind, changes)


def _name_of_new_level(own_names: Sequence[str], level: int) -> str:
    """Return a name in the style of the image's own levels: 0, 1, 2 or s0, s1, s2."""
    if own_names and own_names[-1].isdecimal():
        last_own_level = len(own_names) - 1
        return str(int(own_names[-1]) + level - last_own_level)
    return f"s{level}"
