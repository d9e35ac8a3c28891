"""Arrays that the caller holds: numpy, zarr, dask, tensorstore, funlib, and whatever slices like them."""

from __future__ import annotations

import os
import sys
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
from volproc.storage.zarr_n5.metadata import dialects


class ObjectReader(Reader):
    """An array that travels to the workers inside the pickle."""

    def __init__(self, array: Any, stated: FileMetadata, request: OpenOptions, *stores: str | None) -> None:
        try:
            shape, dtype = (
                tuple(map(int, array.shape)),
                np.dtype(getattr(array.dtype, "numpy_dtype", array.dtype)),
            )
        except (TypeError, ValueError):
            raise InputError(
                f"cannot read a {type(array).__name__} of {array.dtype}, shape {array.shape}"
            ) from None
        grain = ArrayLayout(shape, dtype, _chunks(array))
        path, self.other_stores = next(iter(stores), None), list(filter(None, stores[1:]))
        super().__init__(path, *interpret(grain, stated, request, path or "the array"))
        self.array = array

    def connect(self) -> Any:
        return self.array

    def fetch(self, handle: Any, index: Box) -> NDArray[Any]:
        box = handle[index]
        if _is(box, "dask.array", "Array"):
            box = box.compute(scheduler="synchronous")  # the workers are the parallelism
        return np.array(box, order="C")

    def in_memory(self) -> bool:
        return isinstance(self.array, np.ndarray) and not isinstance(self.array, np.memmap)


def stored_path(source: Any) -> str | None:
    """The path of a zarr or h5py object that can be opened again by that name."""
    if _is(source, "h5py", "Dataset") or _is(source, "h5py", "Group"):
        if source.file.driver in ("core", "fileobj"):
            return None
        source.file.flush()
        return paths.absolute(source.file.filename + source.name)
    if _is(source, "zarr", "Array") or _is(source, "zarr", "Group"):
        root = getattr(source.store, "root", None)
        return None if root is None else paths.absolute(f"{root}/{source.path}")
    return None


def open_object(source: Any, request: OpenOptions) -> Reader:
    if not all(hasattr(source, name) for name in ("shape", "dtype", "__getitem__")):
        raise InputError(f"a volume is a path, a URL or an array, not {type(source).__name__}")
    with parsing("the array"):
        if _is(source, "funlib.persistence", "Array"):
            placing = {key: list(getattr(source, key)) for key in ("voxel_size", "offset", "units", "types")}
            stated = dialects.from_funlib(placing, source.axis_names)
            return ObjectReader(source.data, stated, request, *_behind(source.data))
        if _is(source, "tensorstore", "TensorStore"):
            return _from_tensorstore(source, request)
        if _is(source, "zarr", "Array"):
            names = source.attrs.get("axis_names") or getattr(source.metadata, "dimension_names", None)
            return ObjectReader(
                source, dialects.from_funlib(dict(source.attrs), names), request, _store_of(source)
            )
        if _is(source, "h5py", "Dataset"):  # in memory, and h5py objects cannot be pickled
            return ObjectReader(source[...], hdf5.read_metadata(source), request)
        stated = FileMetadata(dialects.letters(getattr(source, "dims", None)))  # xarray's names
        return ObjectReader(source, stated, request, *_behind(source))


def _from_tensorstore(array: Any, request: OpenOptions) -> Reader:
    units = array.dimension_units
    scale = [1.0 if unit is None else unit.multiplier for unit in units]
    stated = FileMetadata(
        dialects.letters(array.domain.labels),
        scale,
        np.multiply(array.origin, scale).tolist(),
        [None if unit is None else unit.base_unit for unit in units],
    )
    if (path := _store_of(array)) is None:  # its pickle would open as an empty store in the workers
        return ObjectReader(array.read().result(), stated, request)
    return ObjectReader(array.translate_to[0], stated, request, path)


def _behind(array: Any) -> list[str]:
    """The stores that a lazy array reads, which no output may replace. Pickling visits all that it holds."""
    import cloudpickle

    found: list[str | None] = []

    class Visitor(cloudpickle.Pickler):
        def persistent_id(self, held: Any) -> int | None:
            stores = (("zarr", "Array"), ("tensorstore", "TensorStore"), ("h5py", "Dataset"))
            if isinstance(held, Reader | np.ndarray) or any(_is(held, *kind) for kind in stores):
                found.append(_store_of(held))
                return 0
            return None

    with open(os.devnull, "wb") as nowhere, suppress(Exception):  # the run reports what cannot be pickled
        Visitor(nowhere).dump(array)
    return list(dict.fromkeys(filter(None, found)))


def _store_of(array: Any) -> str | None:
    if isinstance(array, Reader):
        return array.path and array.location
    if _is(array, "tensorstore", "TensorStore"):
        if array.kvstore is None:
            return None
        # A store at a relative path has no URL.
        local = array.kvstore.spec().to_json()["driver"] == "file"
        url = array.kvstore.path if local else array.kvstore.url.partition("|")[0]
        return None if url.startswith("memory://") else paths.absolute(url)
    if _is(array, "zarr", "Array") and hasattr(array.store, "fs"):  # as dask opens any path
        files = getattr(array.store.fs, "sync_fs", array.store.fs)
        url = files.unstrip_protocol(f"{array.store.path}/{array.path}").replace("gcs://", "gs://", 1)
        with suppress(InputError):  # no output can be written where volproc cannot reach
            return paths.absolute(url.removeprefix("file://"))
    return stored_path(array)


def _chunks(array: Any) -> tuple[int, ...] | None:
    if _is(array, "tensorstore", "TensorStore"):
        chunks = array.chunk_layout.read_chunk.shape
    else:
        chunks = getattr(array, "chunksize", getattr(array, "chunks", None))
    return tuple(chunks) if chunks and all(isinstance(n, int) and n for n in chunks) else None


def _is(value: Any, module: str, name: str) -> bool:
    """`isinstance`, without importing a library that the caller has not."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
