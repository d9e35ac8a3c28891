"""Datasets in HDF5 files."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.boxes import Box
from volproc.errors import InputError
from volproc.storage.file_metadata import (
    ArrayLayout,
    FileMetadata,
    OpenOptions,
    interpret,
    parsing,
    several_images,
)
from volproc.storage.fs import paths
from volproc.storage.fs.remote_file import open_file
from volproc.storage.reader import Reader
from volproc.storage.zarr_n5.metadata import dialects

_ATTRIBUTES = (
    "element_size_um",
    "axistags",
    "axis_names",
    "voxel_size",
    "resolution",
    "offset",
    "units",
    "unit",
)


class HDF5Reader(Reader):
    """One dataset. A local file is open only during a read, so that its owner can still write to it."""

    def __init__(self, file: str, inner: str, request: OpenOptions) -> None:
        with _opened(file) as root:
            # Not the dataset's own name: behind a link to another file, that is its name there.
            self._file, self._name = file, _dataset_name(root, file, inner)
            dataset, path = root[self._name], f"{file}/{self._name}"
            _require_sources(dataset, path, file if paths.is_remote(file) else dataset.file.filename)
            with parsing(path):
                grain, stated = (
                    ArrayLayout(dataset.shape or (), dataset.dtype, dataset.chunks),
                    stated_by(dataset),
                )
        super().__init__(path, *interpret(grain, stated, request, path))

    def connect(self) -> Any:
        import h5py

        return h5py.File(open_file(self._file)) if paths.is_remote(self._file) else False

    def fetch(self, handle: Any, index: Box) -> NDArray[Any]:
        with ExitStack() as stack:
            dataset = (handle or stack.enter_context(_opened(self._file)))[self._name]
            self.require_shape(dataset.shape, dataset.dtype)
            return dataset[index]


def stated_by(dataset: Any) -> FileMetadata:
    """What the attributes of Fiji's HDF5 plug-in, ilastik and funlib state, and HDF5's own axis labels."""
    found = {key: _plain(dataset.attrs[key]) for key in _ATTRIBUTES if key in dataset.attrs}
    tags = json.loads(found["axistags"])["axes"] if "axistags" in found else []
    names = [tag["key"] for tag in tags] or found.get("axis_names") or [axis.label for axis in dataset.dims]
    stated = dialects.from_funlib(found, names)
    if "element_size_um" in found:  # z, y and x, even for a plane
        sizes = np.ravel(found["element_size_um"]).tolist()
        return replace(stated, scale=sizes * 3 if len(sizes) == 1 else sizes, units="um", zyx=True)
    if stated.scale is None and any(tag.get("resolution") for tag in tags):  # 0 means unknown
        units = [tag.get("unit") for tag in tags]
        return replace(stated, scale=[tag.get("resolution") or 1 for tag in tags], units=units)
    return stated


@contextmanager
def _opened(file: str) -> Iterator[Any]:
    try:
        import h5py
    except ImportError:
        raise InputError(f"reading {file} needs volproc's extra hdf5: pip install h5py") from None
    with suppress(ImportError):
        import hdf5plugin  # noqa: F401 (it registers Blosc, LZ4 and Zstandard)

    with ExitStack() as stack:
        try:
            root = h5py.File(stack.enter_context(open_file(file)) if paths.is_remote(file) else file)
        except OSError as error:
            raise InputError(f"cannot read {file} as HDF5: {str(error)[:200]}") from None
        yield stack.enter_context(root)


def _dataset_name(root: Any, file: str, inner: str) -> str:
    found = root.get(inner or "/")
    if hasattr(found, "shape"):
        return inner
    names: list[str] = []
    group, prefix = (root, "") if found is None or not inner else (found, f"{inner}/")
    group.visititems(
        lambda name, each: names.append(prefix + name) if getattr(each, "ndim", 0) >= 2 else None
    )
    if found is None or not names:
        listing = f"; it has {', '.join(names[:12])}" if names else ""
        raise InputError(f"{file} has no dataset {inner or 'with two axes or more'}{listing}")
    if len(names) > 1:
        raise several_images(file, names)
    return names[0]


def _require_sources(dataset: Any, path: str, file: str) -> None:
    """HDF5 reads the missing parts of a virtual dataset as its fill value."""
    for part in dataset.virtual_sources() if dataset.is_virtual else ():
        beside = os.path.join(os.path.dirname(file), part.file_name)
        if part.file_name != "." and not os.path.exists(beside):
            raise InputError(f"{path} has parts in {beside}, which does not exist")


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return [_plain(each) for each in value] if value.ndim else _plain(value[()])
    if isinstance(value, np.floating):
        return float(str(value))  # a float32 0.1 means 0.1
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value.item() if isinstance(value, np.generic) else value
