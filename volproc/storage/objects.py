"""Arrays that the caller holds: numpy, zarr, dask, tensorstore, funlib, and whatever slices like them."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.errors import InputError
from volproc.storage import dialects, hdf5, places
from volproc.storage.reader import Reader
from volproc.storage.source import Index
from volproc.storage.stated import Grain, Request, Stated, interpret, parsing


class ObjectReader(Reader):
    """An array that travels to the workers inside the pickle."""

    def __init__(self, array: Any, stated: Stated, request: Request, path: str | None = None) -> None:
        try:
            shape, dtype = (
                tuple(map(int, array.shape)),
                np.dtype(getattr(array.dtype, "numpy_dtype", array.dtype)),
            )
        except (TypeError, ValueError):
            raise InputError(
                f"cannot read a {type(array).__name__} of {array.dtype}, shape {array.shape}"
            ) from None
        grain = Grain(shape, dtype, _chunks(array))
        super().__init__(path, *interpret(grain, stated, request, path or "the array"))
        self.array = array

    def connect(self) -> Any:
        return self.array

    def fetch(self, handle: Any, index: Index) -> NDArray[Any]:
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
        return places.absolute(source.file.filename + source.name)
    if _is(source, "zarr", "Array") or _is(source, "zarr", "Group"):
        root = getattr(source.store, "root", None)
        return None if root is None else places.absolute(f"{root}/{source.path}")
    return None


def open_object(source: Any, request: Request) -> Reader:
    if not all(hasattr(source, name) for name in ("shape", "dtype", "__getitem__")):
        raise InputError(f"a volume is a path, a URL or an array, not {type(source).__name__}")
    with parsing("the array"):
        if _is(source, "funlib.persistence", "Array"):
            placing = {key: list(getattr(source, key)) for key in ("voxel_size", "offset", "units", "types")}
            stated = dialects.from_funlib(placing, source.axis_names)
            return ObjectReader(source.data, stated, request, _behind(source.data))
        if _is(source, "tensorstore", "TensorStore"):
            return _from_tensorstore(source, request)
        if _is(source, "zarr", "Array"):
            names = source.attrs.get("axis_names") or getattr(source.metadata, "dimension_names", None)
            return ObjectReader(source, dialects.from_funlib(dict(source.attrs), names), request)
        if _is(source, "h5py", "Dataset"):  # in memory, and h5py objects cannot be pickled
            return ObjectReader(source[...], hdf5.stated_by(source), request)
        stated = Stated(dialects.letters(getattr(source, "dims", None)))  # xarray's names
        return ObjectReader(source, stated, request, _behind(source))


def _from_tensorstore(array: Any, request: Request) -> Reader:
    url = array.kvstore.url if array.kvstore is not None else "memory://"
    units = array.dimension_units
    scale = [1.0 if unit is None else unit.multiplier for unit in units]
    stated = Stated(
        dialects.letters(array.domain.labels),
        scale,
        np.multiply(array.origin, scale).tolist(),
        [None if unit is None else unit.base_unit for unit in units],
    )
    if url.startswith("memory://"):  # its pickle would open as an empty store in the workers
        return ObjectReader(array.read().result(), stated, request)
    return ObjectReader(array.translate_to[0], stated, request, places.absolute(url.partition("|")[0]))


def _behind(array: Any) -> str | None:
    """The store that a dask array reads, so that no output replaces it."""
    if not _is(array, "dask.array", "Array"):
        return None
    for name, layer in getattr(array.dask, "layers", {}).items():
        if name.startswith("original-") and (path := stored_path(layer[name])):
            return path
    return None


def _chunks(array: Any) -> tuple[int, ...] | None:
    if _is(array, "tensorstore", "TensorStore"):
        chunks = array.chunk_layout.read_chunk.shape
    else:
        chunks = getattr(array, "chunksize", getattr(array, "chunks", None))
    return tuple(chunks) if chunks and all(isinstance(n, int) and n for n in chunks) else None


def _is(value: Any, module: str, name: str) -> bool:
    """`isinstance`, without importing a library that the caller has not."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
