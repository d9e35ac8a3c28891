"""The Zarr or N5 image that an operation writes."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.errors import InputError
from volproc.storage.file_metadata import OpenOptions
from volproc.storage.fs import paths
from volproc.storage.manifest import Manifest
from volproc.storage.meta import Meta
from volproc.storage.options import Storage
from volproc.storage.output import Output
from volproc.storage.zarr_n5 import chunking, containers, deleting, display, images, nodes, tables
from volproc.storage.zarr_n5.added_levels import AddedLevels
from volproc.storage.zarr_n5.array_writer import ArrayWriter, default_codec, level_node, suits_bio_formats
from volproc.storage.zarr_n5.manifests import LEVELS_MANIFEST_KEY, MANIFEST_KEY, without_progress
from volproc.storage.zarr_n5.metadata import dialects, extras, ome
from volproc.storage.zarr_n5.nodes import Json, Node
from volproc.text import listed

# The format "zarr", a bare array, is missing here because it can be Zarr 2 or Zarr 3.
_KIND_OF_FORMAT = {"ome-zarr-0.5": "zarr3", "ome-zarr-0.4": "zarr2", "n5": "n5"}
_FORMAT_OF_KIND = {kind: format for format, kind in _KIND_OF_FORMAT.items()}
_READ_ONLY_SUFFIXES = (".tif", ".tiff", ".h5", ".hdf5", ".hdf", ".npy")


class ImageOutput(Output):
    """An image with the levels s0, s1 and so on, or a bare Zarr array. Constructing one writes nothing.

    An output at IMAGE/labels/NAME becomes one of the labels of that OME-Zarr image, its parent image. The
    package's docstring gives the order in which the methods are called.
    """

    def __init__(self, out: str | os.PathLike[str], storage: Storage | None = None) -> None:
        if not isinstance(out, str | os.PathLike):
            raise InputError(f"the output must be a path or a URL, not {type(out).__name__}")
        if storage is not None and not isinstance(storage, Storage):
            raise InputError(f"storage must be a vp.Storage, not {storage!r}")
        self.path = paths.absolute(out)
        self.storage = storage or Storage()
        self.container = containers.outermost(self.path)
        self._kind: str | None = None  # set once it has been found in the store

    @classmethod
    def at(cls, path: str) -> ImageOutput:
        """Return the output for what is stored at `path`, whoever wrote it, in the format that it has."""
        output = cls(path)
        node = images.find_node(output.path)
        if node is not None:
            is_bare = node.array is not None and node.kind != "n5"
            output.storage = Storage("zarr" if is_bare else _FORMAT_OF_KIND[node.kind])
            output._kind = node.kind
        return output

    @property
    def kind(self) -> str:
        """The kind of store: "zarr3", "zarr2" or "n5". Unless the format says, the container decides."""
        if self._kind is not None:
            return self._kind
        if self.storage.format in _KIND_OF_FORMAT:
            return _KIND_OF_FORMAT[self.storage.format]
        if self.storage.format is None and self.container.lower().endswith(".n5"):
            return "n5"
        # Readers of a Zarr 2 group do not see Zarr 3 members, so the nearest group is followed.
        # Labels follow their image, whose group of labels may be left from before it was replaced.
        parent_image = self._parent_image()
        for folder in containers.groups_above(self.path, self.container):
            group = parent_image or nodes.read_node(folder)
            if group is not None:
                self._kind = "zarr2" if group.kind == "zarr2" else "zarr3"
                return self._kind
        return "zarr3"  # not remembered, because the same run may yet create a group above

    @property
    def format(self) -> str:
        return self.storage.format or _FORMAT_OF_KIND[self.kind]

    @property
    def codec(self) -> str | None:
        """The codec that the user chose, if any."""
        return self.storage.codec

    @property
    def bare(self) -> bool:
        """Whether the output is a single Zarr array, with no group and no levels."""
        return self.storage.format == "zarr"

    # Planning. These methods write nothing.

    def exists(self) -> bool:
        if not paths.is_remote(self.path) and os.path.isfile(self.path):
            return True
        return self._node() is not None or bool(paths.entries(self.path))

    def check(self, inputs: Sequence[str]) -> None:
        """Raise `InputError` if this cannot be written, or if that could harm `inputs` or other files."""
        if self.path.startswith(("http://", "https://")):
            raise InputError(f"{self.path} can only be read; write to a folder, s3:// or gs://")
        if self.path.lower().endswith(_READ_ONLY_SUFFIXES):
            raise InputError(
                f"volproc writes Zarr and N5, not {self.path}; name the output NAME.ome.zarr. "
                "vp.convert also writes NAME.ome.tif"
            )
        paths.require_fit_for_volume(self.path)
        containers.check_safe_to_overwrite(self.path, inputs)
        if self.storage.shards is not None and self.kind != "zarr3":
            store = "N5" if self.kind == "n5" else "Zarr 2"
            raise InputError(
                f"{self.path} lies in a {store} store, which has no shards; "
                "leave them out, or write it elsewhere"
            )
        image = self._parent_image()
        if image is not None and (self.bare or image.kind != self.kind):
            raise InputError(
                f"labels must have the format of their image {image.path}, not {self.format}; "
                "leave format out"
            )

    def require_levels(self) -> None:
        """Raise `InputError` unless this output can hold several levels."""
        if self.bare:
            raise InputError(f'{self.path} is a bare Zarr array, which has one level; use "ome-zarr-0.5"')

    def image_levels(self) -> list[Meta] | None:
        """Return the levels of the parent image, or None if there is none, or if it lists no levels yet."""
        image = self._parent_image()
        if image is None or ome.multiscale(image) is None:
            return None
        try:
            readers = images.open_node(image, OpenOptions(recalibrated=True))
        except images.Unfinished:  # a kill came while its levels were being deleted
            return None
        return [reader.meta for reader in readers]

    def block_multiple(self, meta: Meta) -> tuple[int, ...] | None:
        """Return the shape that a block must be a multiple of, or None if any block will do."""
        return chunking.block_multiple(meta, self.storage)

    def fit(self, meta: Meta, block: Sequence[int]) -> Meta:
        """Return `meta` as it will be stored, with chunks and shards that no two blocks share."""
        if meta.dtype == np.float16 and self.kind == "n5":
            raise InputError(f"N5 has no float16, so {self.path} cannot hold it; use Zarr or float32")
        if self._parent_image() is not None:
            if meta.dtype.kind == "f":
                raise InputError(
                    f"{self.path} is among an image's labels, which hold integers, not {meta.dtype}"
                )
            meta = replace(meta, labels=True)
        return chunking.fit(meta, block, self.storage)

    def level_path(self, level: int) -> str:
        """Return the path of the array that holds a level."""
        if level:
            self.require_levels()
        return self.path if self.bare else f"{self.path}/s{level}"

    def read_manifest(self, workdir: str | None = None) -> Manifest | None:
        stored = self._stored_manifest()
        return None if stored is None else Manifest.from_json(stored, self.path)

    # Writing.

    def write_manifest(self, manifest: Manifest, workdir: str | None = None) -> None:
        self._store_manifest(manifest.to_json())

    def create_level(self, level: int, meta: Meta) -> None:
        """Create the array of a level, empty, in place of any earlier one."""
        has_parent_image = self._parent_image() is not None  # OME's labels are integers, and never bool
        codec = self.codec or default_codec(self.kind, meta, self.read_manifest())
        array = level_node(self.level_path(level), self.kind, meta, codec, as_bytes=has_parent_image)
        if self._node() is None:
            self._store_manifest(None)  # creates the output's group, and those above it
        if not self.bare:
            self._check_level_is_deletable(array.path)
            deleting.replace_with_empty_array(array)
            return
        # A bare array carries the manifest itself, which has to survive each of these steps.
        manifest = self._stored_manifest()
        kept = {} if manifest is None else {MANIFEST_KEY: manifest}
        nodes.write_node(Node(self.path, self.kind, kept))
        deleting.delete_chunks(self.path)
        deleting.delete_tables(self.path)
        nodes.write_node(replace(array, attributes=array.attributes | kept))

    def open_level(self, level: int, meta: Meta) -> ArrayWriter:
        """Return a writer for a level that `create_level` has made."""
        return ArrayWriter(self.path, self.level_path(level), self.kind, level, meta)

    def publish(self, metas: Sequence[Meta]) -> None:
        """Write the metadata by which viewers find the levels. `metas` has an entry for each level."""
        if self.kind == "n5":
            for level, meta in enumerate(metas):
                level_path = self.level_path(level)
                nodes.update_attributes(level_path, "n5", dialects.n5_level_attributes(metas[0], meta))
            nodes.update_attributes(self.path, "n5", dialects.n5_group_attributes(metas))
            return
        if not self.bare:
            names = [paths.name(self.level_path(level)) for level in range(len(metas))]
            has_parent_image = self._parent_image() is not None
            windows = self._choose_windows(metas[0])
            attributes = ome.image_attributes(
                metas, names, self.kind, windows, has_parent_image=has_parent_image
            )
            nodes.update_ome(self.path, self.kind, attributes)
            self._list_in_parent_image(listed=True)
        containers.refresh_consolidated(self.path, self.container)

    def write_table(self, name: str, table: NDArray[Any]) -> None:
        """Keep an array of numbers with the output."""
        codec = "blosc" if suits_bio_formats(self.kind, self.read_manifest()) else "gzip"
        tables.write(self.path, self.kind, name, table, codec)

    def read_table(self, name: str) -> NDArray[Any] | None:
        """Return an array that `write_table` stored, or None if there is none."""
        return tables.read(self.path, name)

    # Deleting.

    def check_overwritable(self) -> None:
        node = images.find_node(self.path)
        if node is None or node.array is not None or images.level_names(node):
            return
        members = deleting.other_members(node)
        if members:
            raise InputError(
                f"{self.path} is no image, but a store that holds {listed(members)}; "
                f"name an output inside it, such as {self.path}/NAME, or choose another"
            )

    def replaced_paths(self) -> list[str]:
        node = images.find_node(self.path)
        if node is None:
            return []
        replaced = [f"{self.path}/{name}" for name in deleting.deletable_levels(node)]
        if node.array is not None:
            replaced.append(self.path)
        if deleting.TABLES_GROUP in paths.entries(self.path):
            replaced.append(f"{self.path}/{deleting.TABLES_GROUP}")
        beside = self._levels_added_beside()
        return replaced if beside is None else replaced + beside.replaced_paths()

    def other_members(self) -> list[str]:
        node = images.find_node(self.path)
        return [] if node is None else deleting.other_members(node)

    def obstacles(self) -> list[str]:
        node = images.find_node(self.path)
        if node is None or node.array is not None:
            return []
        if self.bare:  # an array can have no members
            return deleting.foreign_levels(node) + deleting.other_members(node)
        return deleting.foreign_levels(node)

    def unpublish(self) -> None:
        """Remove the list of levels, then delete the tables and all levels but the first."""
        self._delete_levels_added_beside()
        node = self._node()
        if node is None:
            return
        self._list_in_parent_image(listed=False)
        if node.array is None:
            coarser = [name for name in deleting.deletable_levels(node) if name != "s0"]
            nodes.update_ome(self.path, node.kind, {"multiscales": None, "image-label": None, "omero": None})
            nodes.update_attributes(self.path, node.kind, {"scales": None, "multiScale": None})  # N5's list
            deleting.delete_levels(node, coarser)
        deleting.delete_tables(self.path)
        nodes.update_attributes(self.path, node.kind, {LEVELS_MANIFEST_KEY: None})

    def delete(self, workdir: str | None = None) -> None:
        """Delete the array or image. An empty group is left, whose manifest lets the next run go on."""
        self._delete_levels_added_beside()
        node = self._node() or images.find_node(self.path)
        if node is None:
            return
        self._list_in_parent_image(listed=False)
        if node.array is not None:
            deleting.delete_chunks(self.path)
        deleting.delete_levels(node, deleting.deletable_levels(node))
        deleting.delete_tables(self.path)

        # The JSON files of the new kind are written before those of the old kind go.
        manifest = node.attributes.get(MANIFEST_KEY)
        attributes = {MANIFEST_KEY: without_progress(manifest)} if isinstance(manifest, dict) else {}
        containers.create_groups(self.path, self.container, self.kind)
        nodes.write_node(Node(self.path, self.kind, self._root_attributes() | attributes))
        for name in deleting.JSON_FILES:
            if name not in nodes.FILES_OF_GROUP[self.kind]:
                paths.remove(self.path, name)

    def _delete_levels_added_beside(self) -> None:
        beside = self._levels_added_beside()
        if beside is not None:
            beside.delete()

    def _levels_added_beside(self) -> AddedLevels | None:
        """If this is a bare array named s0, return the levels that volproc adds to the group around it."""
        if self.bare and paths.name(self.path) == "s0":
            group_path = paths.ancestors(self.path)[0]
            return AddedLevels(group_path, self)
        return None

    # Shared steps.

    def _choose_windows(self, finest: Meta) -> list[Json | None]:
        """Return display ranges from the voxels, and note with level 0 that they are not the user's."""
        windows = display.data_windows(self.open_level(0, finest))
        if any(windows):
            nodes.update_attributes(
                self.level_path(0), self.kind, {extras.KEY: extras.to_json(finest, windows)}
            )
        return windows

    def _node(self) -> Node | None:
        return nodes.read_node(self.path, self.kind)

    def _parent_image(self) -> Node | None:
        return containers.image_above(self.path, self.container)

    def _list_in_parent_image(self, *, listed: bool) -> None:
        image = self._parent_image()
        if image is not None:
            containers.list_labels(self.path, image.kind, listed=listed)

    def _stored_manifest(self) -> Json | None:
        node = self._node()
        return node.attributes.get(MANIFEST_KEY) if node else None

    def _store_manifest(self, manifest: Json | None) -> None:
        """Store a manifest, or remove it if it is None.

        If the output does not exist yet, it is created as a group. Even a bare array starts as one, until
        `create_level` is called.
        """
        node = self._node()
        if node is not None:
            nodes.update_attributes(self.path, node.kind, {MANIFEST_KEY: manifest})
            return
        containers.create_groups(self.path, self.container, self.kind)
        nodes.update_attributes(self.path, self.kind, self._root_attributes() | {MANIFEST_KEY: manifest})

    def _root_attributes(self) -> Json:
        is_n5_root = self.kind == "n5" and self.path == self.container
        return dict(nodes.N5_VERSION) if is_n5_root else {}

    def _check_level_is_deletable(self, level_path: str) -> None:
        """Something may have been put in the place of a level since the run was planned."""
        node = self._node()
        if node is not None and level_path in deleting.foreign_levels(node):
            raise InputError(f"{level_path} is in the way of a level of {self.path}; move it away")
