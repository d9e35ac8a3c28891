"""Reading datasets in HDF5 files. h5py is optional, so it is imported where it is used."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.boxes import Box
from volproc.errors import InputError
from volproc.storage.axes import UNNAMED
from volproc.storage.file_metadata import (
    MOST_LISTED_IMAGES,
    ArrayLayout,
    FileMetadata,
    OpenOptions,
    interpret,
    parsing,
    several_images_error,
)
from volproc.storage.fs import paths
from volproc.storage.fs.remote_file import open_file
from volproc.storage.meta import Meta
from volproc.storage.reader import Reader
from volproc.storage.zarr_n5.metadata import dialects

_ATTRIBUTES = (
    "element_size_um",  # from Fiji's HDF5 plug-in
    "axistags",  # from ilastik
    "axis_names",  # this and the rest are funlib's
    "voxel_size",
    "resolution",
    "offset",
    "units",
    "unit",
)


def open_hdf5(file: str, image_name: str, options: OpenOptions) -> list[Reader]:
    """Return the only level of the dataset `image_name`, or of the only image in that group."""
    with opened(file) as root:
        # `dataset.name` would not do: behind a link to another file, it is the name in that file.
        name = _dataset_name(root, file, image_name)
        dataset = root[name]
        path = f"{file}/{name}"
        holding_file = file if paths.is_remote(file) else dataset.file.filename
        _check_virtual_sources(dataset, path, holding_file)
        with parsing(path):
            layout = ArrayLayout(dataset.shape or (), dataset.dtype, dataset.chunks)
            stated = read_metadata(dataset)
    if _is_like_ilastiks(layout, stated, options) and options.conventions.corrects(f"the axes of {path}"):
        options.warnings.append(
            f"{path} does not name its axes, so shape {layout.shape} is read as tzyxc, which is ilastik's "
            "order. If it has another, say so with axes="
        )
        stated = replace(stated, axes="tzyxc")
    meta, stored_axes = interpret(layout, stated, options, path)
    return [HDF5Reader(file, name, meta, stored_axes)]


def open_stack(file: str, dataset_name: str) -> Reader:
    """Return a reader of a dataset with the axes z, y and x, for the formats that are built on HDF5."""
    with opened(file) as root:
        dataset = root.get(dataset_name)
        if not hasattr(dataset, "shape"):
            raise InputError(f"{file} has no dataset {dataset_name}")
        layout = ArrayLayout(dataset.shape, dataset.dtype, dataset.chunks)
    meta, stored_axes = interpret(layout, FileMetadata("zyx"), OpenOptions(), f"{file}/{dataset_name}")
    return HDF5Reader(file, dataset_name, meta, stored_axes)


def list_images(file: str) -> list[str]:
    """Return the names of the datasets with two axes or more."""
    with opened(file) as root:
        return sorted(_images_below(root), key=paths.natural_key)


class HDF5Reader(Reader):
    """One dataset. A local file is open only during a read, so that its owner can still write to it."""

    def __init__(self, file: str, dataset_name: str, meta: Meta, stored_axes: str) -> None:
        super().__init__(f"{file}/{dataset_name}", meta, stored_axes)
        self._file = file
        self._dataset_name = dataset_name

    def connect(self) -> Any:
        """Return the open file if it is remote, and otherwise None."""
        if not paths.is_remote(self._file):
            return None
        import h5py

        return h5py.File(open_file(self._file))

    def fetch(self, handle: Any, index: Box) -> NDArray[Any]:
        with opened(self._file) if handle is None else nullcontext(handle) as root:
            dataset = root[self._dataset_name]
            self.check_unchanged(dataset.shape, dataset.dtype)
            return dataset[index]

    def local_files(self, index: Box) -> list[tuple[str, str]]:
        if paths.is_remote(self._file):
            return []
        with opened(self._file) as root:
            dataset = root[self._dataset_name]
            holding_file = dataset.file.filename  # another file, if the dataset is behind a link
            files = [holding_file, *_virtual_source_files(dataset, holding_file)]
            files += [raw_file for raw_file, _, _ in dataset.external or ()]
        return [(str(number), file) for number, file in enumerate(dict.fromkeys(files))]


def read_metadata(dataset: Any) -> FileMetadata:
    """Return what a dataset states in the attributes of Fiji, ilastik or funlib, and in its axis labels."""
    attributes = {key: _to_python(dataset.attrs[key]) for key in _ATTRIBUTES if key in dataset.attrs}
    ilastik_axes = json.loads(attributes["axistags"])["axes"] if "axistags" in attributes else []
    if ilastik_axes:
        names = [axis["key"] for axis in ilastik_axes]
    else:
        names = attributes.get("axis_names") or [axis.label for axis in dataset.dims]
    stated = dialects.from_funlib(attributes, names)

    if "element_size_um" in attributes:  # it holds z, y and x, even for a plane
        sizes = np.ravel(attributes["element_size_um"]).tolist()
        if len(sizes) == 1:
            sizes *= 3
        return replace(stated, scale=sizes, units="um", scale_is_zyx=True)
    if stated.scale is None and any(axis.get("resolution") for axis in ilastik_axes):
        scale = [axis.get("resolution") or 1 for axis in ilastik_axes]  # 0 means unknown
        units = [axis.get("unit") for axis in ilastik_axes]
        return replace(stated, scale=scale, units=units)
    return stated


@contextmanager
def opened(file: str) -> Iterator[Any]:
    """Yield the root group of a local or remote file."""
    try:
        import h5py
    except ImportError:
        raise InputError(f"reading {file} needs volproc's extra hdf5: pip install h5py") from None
    with suppress(ImportError):
        import hdf5plugin  # noqa: F401 (it registers Blosc, LZ4 and Zstandard)

    with ExitStack() as stack:
        try:
            source = stack.enter_context(open_file(file)) if paths.is_remote(file) else file
            root = h5py.File(source)
        except OSError as error:
            raise InputError(f"cannot read {file} as HDF5: {str(error)[:200]}") from None
        yield stack.enter_context(root)


def _is_like_ilastiks(layout: ArrayLayout, stated: FileMetadata, options: OpenOptions) -> bool:
    """Return whether a dataset has five unnamed axes, of which the last is too short to be x."""
    are_unnamed = options.axes is None and set(stated.axes or UNNAMED) == {UNNAMED}
    return are_unnamed and len(layout.shape) == 5 and layout.shape[-1] == 1


def _dataset_name(root: Any, file: str, image_name: str) -> str:
    """Return `image_name` if it names a dataset, and otherwise the name of the only image below it."""
    found = root.get(image_name or "/")
    if hasattr(found, "shape"):
        return image_name
    if found is not None and image_name:
        names = [f"{image_name}/{name}" for name in _images_below(found)]
    else:
        names = _images_below(root)
    if found is None or not names:
        listing = f"; it has {', '.join(names[:MOST_LISTED_IMAGES])}" if names else ""
        raise InputError(f"{file} has no dataset {image_name or 'with two axes or more'}{listing}")
    if len(names) > 1:
        raise several_images_error(file, names)
    return names[0]


def _images_below(group: Any) -> list[str]:
    """Return the names of the datasets with two axes or more, at any depth below `group`."""
    names = []

    def visit(name: str, member: Any) -> None:
        if getattr(member, "ndim", 0) >= 2:
            names.append(name)

    group.visititems(visit)
    return names


def _check_virtual_sources(dataset: Any, path: str, file: str) -> None:
    """Raise if a part of a virtual dataset is missing. HDF5 would read that part as the fill value."""
    for source_file in _virtual_source_files(dataset, file):
        if not os.path.exists(source_file):
            raise InputError(f"{path} has parts in {source_file}, which does not exist")


def _virtual_source_files(dataset: Any, file: str) -> list[str]:
    """Return the other files that a virtual dataset in `file` takes its voxels from."""
    sources = dataset.virtual_sources() if dataset.is_virtual else []
    names = [source.file_name for source in sources if source.file_name != "."]
    return [os.path.join(os.path.dirname(file), name) for name in names]


def _to_python(value: Any) -> Any:
    """Return an attribute's value as plain lists, numbers and strings."""
    if isinstance(value, np.ndarray):
        if value.ndim == 0:
            return _to_python(value[()])
        return [_to_python(item) for item in value]
    if isinstance(value, np.floating):
        return float(str(value))  # a float32 0.1 means 0.1
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, np.generic):
        return value.item()
    return value
