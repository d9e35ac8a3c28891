"""The store that an operation writes."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.errors import InputError
from volproc.storage.file_metadata import ArrayLayout, OpenOptions
from volproc.storage.fs import kvstore, paths
from volproc.storage.manifest import Manifest
from volproc.storage.meta import Meta
from volproc.storage.options import Storage
from volproc.storage.output import Output
from volproc.storage.zarr_n5 import chunking, containers, images, nodes
from volproc.storage.zarr_n5.added_levels import AddedLevels
from volproc.storage.zarr_n5.array_reader import LEVELS_MANIFEST_KEY, MANIFEST_KEY
from volproc.storage.zarr_n5.array_writer import ArrayWriter, described, level_node, replace_array
from volproc.storage.zarr_n5.metadata import dialects, ome
from volproc.storage.zarr_n5.nodes import Json, Node

_KINDS = {"ome-zarr-0.5": "zarr3", "ome-zarr-0.4": "zarr2", "n5": "n5"}
_TABLES = "volproc_tables"
_TABLE_FORMAT = 1


class ImageOutput(Output):
    """An image with levels s0, s1 and so on, or a bare Zarr array. Constructing one writes nothing."""

    def __init__(self, out: str | os.PathLike[str], storage: Storage | None = None) -> None:
        if not isinstance(out, str | os.PathLike):
            raise InputError(f"the output must be a path or a URL, not {type(out).__name__}")
        if storage is not None and not isinstance(storage, Storage):
            raise InputError(f"storage must be a vp.Storage, not {storage!r}")
        self.path, self.storage = paths.absolute(out), storage or Storage()
        self.container = containers.outermost(self.path)
        self._kind: str | None = None

    @classmethod
    def at(cls, path: str) -> ImageOutput:
        """The image or array that is stored at `path`, whoever wrote it."""
        output = cls(path)
        if (node := images.find_node(output.path)) is not None:
            named = next(name for name, kind in _KINDS.items() if kind == node.kind)
            output.storage = Storage("zarr" if node.array is not None and node.kind != "n5" else named)
            output._kind = node.kind
        return output

    @property
    def kind(self) -> str:
        """The kind of store: "zarr3", "zarr2" or "n5"."""
        wanted = self.storage.format
        if self._kind is not None or wanted in _KINDS:
            return self._kind or _KINDS[str(wanted)]
        if wanted is None and self.container.lower().endswith(".n5"):
            return "n5"
        # Readers of a Zarr 2 group do not see Zarr 3 members. The group may yet be made by the same run.
        for folder in containers.groups_above(self.path, self.container):
            if (node := nodes.read_node(folder)) is not None:
                self._kind = "zarr2" if node.kind == "zarr2" else "zarr3"
                break
        return self._kind or "zarr3"

    @property
    def format(self) -> str:
        return self.storage.format or next(name for name, kind in _KINDS.items() if kind == self.kind)

    @property
    def codec(self) -> str | None:
        """The codec that the user chose, if any."""
        return self.storage.codec

    @property
    def bare(self) -> bool:
        return self.storage.format == "zarr"

    def exists(self) -> bool:
        if not paths.is_remote(self.path) and os.path.isfile(self.path):
            return True
        return self._node() is not None or bool(paths.entries(self.path))

    def check(self, inputs: Sequence[str]) -> None:
        """Raise if this cannot be written, or if writing it could harm one of `inputs` or other files."""
        if self.path.startswith(("http://", "https://")):
            raise InputError(f"{self.path} can only be read; write to a folder, s3:// or gs://")
        if self.path.lower().endswith((".tif", ".tiff", ".h5", ".hdf5", ".hdf", ".npy")):
            raise InputError(f"volproc writes Zarr and N5, not {self.path}; name the output NAME.ome.zarr")
        containers.check_safe_to_overwrite(self.path, inputs)
        if self.storage.shards is not None and self.kind != "zarr3":
            raise InputError(
                f"{self.path} lies in a {'N5' if self.kind == 'n5' else 'Zarr 2'} store, "
                "which has no shards; leave them out, or write it elsewhere"
            )
        if (image := self._image()) is not None and (self.bare or image.kind != self.kind):
            raise InputError(
                f"labels must have the format of their image {image.path}, not {self.format}; "
                "leave format out"
            )

    def require_levels(self) -> None:
        """Raise unless this can hold several levels."""
        if self.bare:
            raise InputError(f'{self.path} is a bare Zarr array, which has one level; use "ome-zarr-0.5"')

    def image_levels(self) -> list[Meta] | None:
        """For an output at image/labels/NAME, the levels of that image, once it lists them."""
        image = self._image()
        if image is None or ome.multiscale(image) is None:
            return None
        return [source.meta for source in images.open_node(image, OpenOptions(recalibrated=True))]

    def read_manifest(self, workdir: str | None = None) -> Manifest | None:
        stored = self._stored_manifest()
        return None if stored is None else Manifest.from_json(stored, self.path)

    def write_manifest(self, manifest: Manifest, workdir: str | None = None) -> None:
        self._store_manifest(manifest.to_json())

    def _stored_manifest(self) -> Json | None:
        node = self._node()
        return node.attributes.get(MANIFEST_KEY) if node else None

    def _store_manifest(self, record: Json | None) -> None:
        """Store `record`, or remove it if None. Until `create_level`, a bare array is a group."""
        node = self._node()
        if node is None:
            containers.create_groups(self.path, self.container, self.kind)
        kind = node.kind if node else self.kind
        root = {"n5": "4.0.0"} if node is None and kind == "n5" and self.path == self.container else {}
        nodes.update_attributes(self.path, kind, root | {MANIFEST_KEY: record})

    def delete(self, workdir: str | None = None) -> None:
        self._drop_levels_beside()
        if (node := self._node()) is not None:
            self._list_as_labels(False)
            # What a kill leaves must be known as ours, and must pass neither for complete nor for begun.
            record = node.attributes.get(MANIFEST_KEY)
            kept = (
                {MANIFEST_KEY: record | {"complete": False, "tokens": {}}} if isinstance(record, dict) else {}
            )
            nodes.empty_node(
                Node(self.path, node.kind, kept | ({"n5": "4.0.0"} if node.kind == "n5" else {}))
            )
            paths.remove(self.path, ".zgroup")
        nodes.delete_node(self.path)

    def step(self, meta: Meta) -> tuple[int, ...] | None:
        """What a block must be a multiple of, if anything."""
        return chunking.step(meta, self.storage)

    def fit(self, meta: Meta, block: Sequence[int]) -> Meta:
        """`meta` as it will be stored: with chunks and shards that no two blocks share."""
        if meta.dtype == np.float16 and self.kind == "n5":
            raise InputError(f"N5 has no float16, so {self.path} cannot hold it; use Zarr or float32")
        if self._image() is not None:
            if meta.dtype.kind == "f":
                raise InputError(
                    f"{self.path} is among an image's labels, which hold integers, not {meta.dtype}"
                )
            meta = replace(meta, labels=True)
        return chunking.fit(meta, block, self.storage)

    def level_path(self, level: int) -> str:
        if level:
            self.require_levels()
        return self.path if self.bare else f"{self.path}/s{level}"

    def create_level(self, level: int, meta: Meta) -> None:
        """Make a level's array, empty, in place of any earlier one."""
        nested = self._image() is not None
        array = level_node(self.level_path(level), self.kind, meta, self.codec, as_bytes=nested)
        if self._node() is None:
            self._store_manifest(None)
        if self.bare:
            record = self._stored_manifest()
            kept = {} if record is None else {MANIFEST_KEY: record}
            nodes.empty_node(Node(self.path, self.kind, kept))
            nodes.write_node(replace(array, attributes=array.attributes | kept))
        else:
            replace_array(array)

    def open_level(self, level: int, meta: Meta) -> ArrayWriter:
        return ArrayWriter(self.path, self.level_path(level), self.kind, level, meta)

    def publish(self, metas: Sequence[Meta]) -> None:
        """Write the metadata by which viewers find the levels."""
        if self.kind == "n5":
            for level, meta in enumerate(metas):
                nodes.update_attributes(
                    self.level_path(level), "n5", dialects.n5_level_attributes(metas[0], meta)
                )
            nodes.update_attributes(self.path, "n5", dialects.n5_group_attributes(list(metas)))
            return
        if not self.bare:
            names = [paths.name(self.level_path(level)) for level in range(len(metas))]
            nested = self._image() is not None
            nodes.update_ome(
                self.path, self.kind, ome.image_attributes(metas, names, self.kind, nested=nested)
            )
            self._list_as_labels(True)
        containers.refresh_consolidated(self.path, self.container)

    def unpublish(self) -> None:
        """Take down the listing of levels, the levels above 0, and the tables."""
        self._drop_levels_beside()
        if (node := self._node()) is None:
            return
        self._list_as_labels(False)
        listed = ome.dataset_names(node)[1:]
        if node.array is None:
            nodes.update_ome(self.path, node.kind, dict.fromkeys(("multiscales", "image-label", "omero")))
            nodes.update_attributes(self.path, node.kind, {"scales": None, "multiScale": None})
            # The coarsest goes first, so that a kill leaves no gap to hide the rest.
            for name in reversed(
                dict.fromkeys([*images.level_names(replace(node, attributes={}))[1:], *listed])
            ):
                nodes.delete_node(f"{self.path}/{name}")
        nodes.delete_node(f"{self.path}/{_TABLES}")
        nodes.update_attributes(self.path, node.kind, {LEVELS_MANIFEST_KEY: None})

    def write_table(self, name: str, table: NDArray[Any]) -> None:
        """Keep an array of integers with the output, as a member that any Zarr or N5 reader can list."""
        path = f"{self.path}/{_TABLES}/{name}"
        chunks = (min(len(table), 2**18) or 1, *table.shape[1:])
        nodes.update_attributes(f"{self.path}/{_TABLES}", self.kind, {})
        replace_array(
            Node(
                path,
                self.kind,
                {},
                described(self.kind, ArrayLayout(table.shape, table.dtype, chunks), "gzip"),
            )
        )
        try:
            kvstore.open_array(path, self.kind).write(table).result()
        except ValueError as error:
            raise kvstore.translate_error(error, "write", path) from error
        nodes.update_attributes(path, self.kind, {"format": _TABLE_FORMAT})  # last: it marks the table whole

    def read_table(self, name: str) -> NDArray[Any] | None:
        node = nodes.read_node(f"{self.path}/{_TABLES}/{name}")
        if node is None or "format" not in node.attributes:
            return None
        if node.attributes["format"] != _TABLE_FORMAT:
            raise InputError(f"{node.path} has format {node.attributes['format']!r}: upgrade volproc")
        try:
            return kvstore.open_array(node.path, node.kind).read().result()
        except ValueError as error:
            raise kvstore.translate_error(error, "read", node.path) from error

    def _node(self) -> Node | None:
        return nodes.read_node(self.path, self.kind)

    def _drop_levels_beside(self) -> None:
        """A bare array named s0 may have had levels added to its group."""
        if self.bare and paths.name(self.path) == "s0":
            AddedLevels(paths.ancestors(self.path)[0], self.kind).delete()

    def _image(self) -> Node | None:
        return containers.image_above(self.path, self.container)

    def _list_as_labels(self, listed: bool) -> None:
        if (image := self._image()) is not None:
            containers.list_labels(self.path, image.kind, listed=listed)
