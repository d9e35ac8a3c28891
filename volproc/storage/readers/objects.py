"""Reading arrays that the caller holds: numpy, zarr, dask, tensorstore, funlib, and any that slice alike."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.boxes import Box
from volproc.errors import InputError
from volproc.storage.file_metadata import ArrayLayout, FileMetadata, OpenOptions, interpret, parsing
from volproc.storage.fs import paths
from volproc.storage.reader import Reader
from volproc.storage.readers import hdf5
from volproc.storage.zarr_n5 import nodes
from volproc.storage.zarr_n5.chunk_files import chunk_files
from volproc.storage.zarr_n5.images import require_finished_array
from volproc.storage.zarr_n5.metadata import dialects

_STORED_ARRAY_TYPES = ("zarr.Array", "tensorstore.TensorStore", "h5py.Dataset")


class ObjectReader(Reader):
    """An array object, which travels to the workers inside the reader's pickle.

    `stores` are the paths that a lazy array reads from. No output may replace one of them.
    """

    def __init__(
        self, array: Any, stated: FileMetadata, options: OpenOptions, stores: Sequence[str] = ()
    ) -> None:
        try:
            shape = tuple(map(int, array.shape))
            dtype = np.dtype(getattr(array.dtype, "numpy_dtype", array.dtype))  # tensorstore has its own
        except (TypeError, ValueError):
            raise InputError(
                f"cannot read a {type(array).__name__} of {array.dtype}, shape {array.shape}"
            ) from None
        for store in stores:
            require_finished_array(store)
        path = stores[0] if stores else None
        layout = ArrayLayout(shape, dtype, _chunks_of(array))
        meta, stored_axes = interpret(layout, stated, options, path or "the array")
        super().__init__(path, meta, stored_axes)
        self.other_stores = list(stores[1:])
        self.array = array

    def connect(self) -> Any:
        return self.array

    def fetch(self, handle: Any, index: Box) -> NDArray[Any]:
        voxels = handle[index]
        if _is_instance(voxels, "dask.array.Array"):
            voxels = voxels.compute(scheduler="synchronous")  # the workers already use all cores
        return np.array(voxels, order="C")

    def local_files(self, index: Box) -> Iterator[tuple[str, str]]:
        """All files of the stores count, since nothing tells which of them a box of a lazy array reads."""
        mapped_file = getattr(self.array, "filename", None) if isinstance(self.array, np.memmap) else None
        for number, store in enumerate([self.path or mapped_file, *self.other_stores]):
            if store is None or paths.is_remote(store := os.fspath(store)):
                continue
            node = nodes.read_node(store)
            if node is not None and node.array is not None:
                yield from ((f"{number}/{key}", file) for key, file in chunk_files(node))
            else:
                for file in filter(os.path.isfile, (store, *paths.ancestors(store))):
                    yield str(number), file

    def in_memory(self) -> bool:
        return isinstance(self.array, np.ndarray) and not isinstance(self.array, np.memmap)


def open_object(source: Any, options: OpenOptions) -> Reader:
    """Return a reader for an array object, with the axes and coordinates that its library keeps."""
    if not all(hasattr(source, name) for name in ("shape", "dtype", "__getitem__")):
        raise InputError(f"a volume is a path, a URL or an array, not {type(source).__name__}")
    with parsing("the array"):
        if _is_instance(source, "funlib.persistence.Array"):
            return _open_funlib(source, options)
        if _is_instance(source, "tensorstore.TensorStore"):
            return _open_tensorstore(source, options)
        if _is_instance(source, "zarr.Array"):
            return _open_zarr(source, options)
        if _is_instance(source, "h5py.Dataset"):
            # Only a dataset without a path gets here. h5py objects cannot be pickled, so it is read now.
            return ObjectReader(source[...], hdf5.read_metadata(source), options)
        xarray_names = getattr(source, "dims", None)
        stated = FileMetadata(dialects.letters(xarray_names))
        return ObjectReader(source, stated, options, _stores_behind(source))


def stored_path(source: Any) -> str | None:
    """Return the path by which a zarr or h5py object can be opened again, or None if there is none."""
    if _is_instance(source, "h5py.Dataset", "h5py.Group"):
        if source.file.driver in ("core", "fileobj"):  # the file is in memory
            return None
        source.file.flush()
        return paths.absolute(source.file.filename + source.name)
    if _is_instance(source, "zarr.Array", "zarr.Group"):
        root = getattr(source.store, "root", None)
        return None if root is None else paths.absolute(f"{root}/{source.path}")
    return None


def _open_funlib(array: Any, options: OpenOptions) -> Reader:
    attributes = {key: list(getattr(array, key)) for key in ("voxel_size", "offset", "units", "types")}
    stated = dialects.from_funlib(attributes, array.axis_names)
    return ObjectReader(array.data, stated, options, _stores_behind(array.data))


def _open_zarr(array: Any, options: OpenOptions) -> Reader:
    names = array.attrs.get("axis_names") or getattr(array.metadata, "dimension_names", None)
    stated = dialects.from_funlib(dict(array.attrs), names)
    store = _store_of(array)
    return ObjectReader(array, stated, options, [store] if store else [])


def _open_tensorstore(array: Any, options: OpenOptions) -> Reader:
    units = array.dimension_units
    scale = [1.0 if unit is None else unit.multiplier for unit in units]
    stated = FileMetadata(
        axes=dialects.letters(array.domain.labels),
        scale=scale,
        translation=np.multiply(array.origin, scale).tolist(),
        units=[None if unit is None else unit.base_unit for unit in units],
    )
    store = _store_of(array)
    if store is None:
        # The pickle of a store in memory would open as an empty store in the workers, so it is read now.
        return ObjectReader(array.read().result(), stated, options)
    return ObjectReader(array.translate_to[0], stated, options, [store])


def stores_of_array(value: Any) -> list[str]:
    """Return the path of a stored array that another library has opened. Any other value has none."""
    if not _is_instance(value, *_STORED_ARRAY_TYPES):
        return []
    store = _store_of(value)
    return [] if store is None else [store]


def _stores_behind(array: Any) -> list[str]:
    """Return the paths of the stores that a lazy array, such as a dask array, reads from.

    Pickling visits every object that the array holds, so it is pickled to nowhere, and the stores are noted.
    """
    import cloudpickle

    stores: list[str | None] = []

    class StoreFinder(cloudpickle.Pickler):
        def persistent_id(self, held: Any) -> int | None:
            if isinstance(held, Reader | np.ndarray) or _is_instance(held, *_STORED_ARRAY_TYPES):
                stores.append(_store_of(held))
                return 0  # any id keeps pickle from going into the object
            return None

    with open(os.devnull, "wb") as nowhere, suppress(Exception):  # the run reports what cannot be pickled
        StoreFinder(nowhere).dump(array)
    return list(dict.fromkeys(filter(None, stores)))


def _store_of(array: Any) -> str | None:
    """Return the path or URL where a reader or an array is stored, or None if it is in memory."""
    if isinstance(array, Reader):
        return array.location if array.path else None
    if _is_instance(array, "tensorstore.TensorStore"):
        if array.kvstore is None:
            return None
        if array.kvstore.spec().to_json()["driver"] == "file":
            url = array.kvstore.path  # a store at a relative path has no URL
        else:
            url = array.kvstore.url.partition("|")[0]
        return None if url.startswith("memory://") else paths.absolute(url)
    if _is_instance(array, "zarr.Array") and hasattr(array.store, "fs"):  # dask opens any path with fsspec
        filesystem = getattr(array.store.fs, "sync_fs", array.store.fs)
        url = filesystem.unstrip_protocol(f"{array.store.path}/{array.path}")
        url = url.replace("gcs://", "gs://", 1).removeprefix("file://")
        with suppress(InputError):  # no output can be written where volproc cannot reach
            return paths.absolute(url)
    return stored_path(array)


def _chunks_of(array: Any) -> tuple[int, ...] | None:
    """Return the shape of an array's chunks, or None unless it has one along every axis."""
    if _is_instance(array, "tensorstore.TensorStore"):
        chunks = array.chunk_layout.read_chunk.shape
    elif hasattr(array, "chunksize"):  # dask's `chunks` lists every single chunk
        chunks = array.chunksize
    else:
        chunks = getattr(array, "chunks", None)
    if chunks and all(isinstance(size, int) and size > 0 for size in chunks):
        return tuple(chunks)
    return None


def _is_instance(value: Any, *type_names: str) -> bool:
    """Like `isinstance` with names such as "zarr.Array", but imports no library that the caller has not."""
    for type_name in type_names:
        module, _, name = type_name.rpartition(".")
        if isinstance(value, getattr(sys.modules.get(module), name, ())):
            return True
    return False
