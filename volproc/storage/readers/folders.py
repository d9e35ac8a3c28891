"""Reading many files as one volume: a folder of slices, or of blocks that abut."""

from __future__ import annotations

import fnmatch
import glob
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.boxes import Box, shape_of
from volproc.errors import InputError
from volproc.storage.axes import ORDER, UNNAMED
from volproc.storage.file_metadata import ArrayLayout, FileMetadata, OpenOptions, interpret
from volproc.storage.fs import paths
from volproc.storage.meta import Meta
from volproc.storage.reader import Reader
from volproc.storage.readers import formats, naming
from volproc.storage.readers.chunk_grid import plane_chunk, touched_chunks
from volproc.storage.readers.naming import FileGrid
from volproc.storage.readers.tiff import ome_xml

# How many files are checked before any work. Every file is checked again when it is read.
_MOST_CHECKED_LOCAL = 256
_MOST_CHECKED_REMOTE = 4


def open_folder(folder: str, options: OpenOptions) -> list[Reader]:
    """Return the levels of the volume in a folder of image files."""
    names = paths.entries(folder)
    companions = [name for name in names if name.lower().endswith(".companion.ome") and name[0] != "."]
    if len(companions) == 1 and options.pattern is None:
        return formats.open_file(f"{folder}/{companions[0]}", "", options)
    files = _image_files([f"{folder}/{name}" for name in names], options)
    if not files:
        stores = [name for name in names if name.lower().endswith((".zarr", ".n5"))]
        hint = f"; did you mean {folder}/{stores[0]}?" if stores else ""
        raise InputError(f"{folder} is neither a Zarr or N5 store nor a folder of images{hint}")
    # An OME-TIFF in many files says itself where each of them belongs.
    if options.pattern is None and any(file_set >= set(files) for file_set in ome_xml.file_sets(files[0])):
        return formats.open_file(files[0], "", options)
    return _open_by_names(folder, files, options)


def open_glob(path: str, options: OpenOptions) -> list[Reader]:
    """Return the levels of the volume in the image files that match a path with wildcards."""
    folder, _, name = path.rpartition("/")
    if paths.is_remote(path) or os.path.isdir(folder):
        matches = [f"{folder}/{match}" for match in fnmatch.filter(paths.entries(folder), name)]
    else:
        # The folders that exist may have brackets in their names, which are no wildcards.
        existing = next(filter(os.path.isdir, paths.ancestors(path)), "")
        matches = glob.glob(glob.escape(existing) + path.removeprefix(existing), recursive=True)
    files = _image_files(matches, options)
    if not files:
        raise InputError(f"no image file matches {path}")
    # An OME-TIFF in many files is opened as such only if the user has chosen all of them.
    if options.pattern is None and set(files) in ome_xml.file_sets(files[0]):
        return formats.open_file(files[0], "", options)
    return _open_by_names(path, files, options)


def open_list(files: Sequence[str], options: OpenOptions) -> list[Reader]:
    """Return the only level of the volume in `files`. Without a pattern, they stay in the order given."""
    grid = naming.in_given_order(files) if options.pattern is None else naming.arrange(files, options.pattern)
    return [FolderReader(paths.shared_folder(files), grid, options)]


def _open_by_names(path: str, files: list[str], options: OpenOptions) -> list[Reader]:
    if len(files) == 1 and options.pattern is None:
        return formats.open_file(files[0], "", replace(options, alone=True))
    return [FolderReader(path, naming.arrange(files, options.pattern), options)]


def _image_files(candidates: list[str], options: OpenOptions) -> list[str]:
    """Return the files of the most common format, in natural order. Hidden files are ignored."""
    files_of: dict[formats.Format | None, list[str]] = {row: [] for row in formats.FORMATS}
    for path in candidates:
        is_hidden = paths.name(path).startswith(".")
        if formats.has_image_suffix(path) and not is_hidden and not os.path.isdir(path):
            files_of[formats.by_suffix(path)].append(path)
    exported = [files for row, files in files_of.items() if files and row and not row.is_native]
    files = max(exported or files_of.values(), key=len)
    others = [group[0] for group in files_of.values() if group and group is not files]
    if others:
        options.warnings.append(f"{others[0]} is left out, like all images in another format than {files[0]}")
    return sorted(files, key=paths.natural_key)


class FolderReader(Reader):
    """Files that fill a grid. All have the shape of the first, but blocks at the far edges may be smaller."""

    def __init__(self, path: str, grid: FileGrid, options: OpenOptions) -> None:
        self._files = grid.files
        self._are_blocks = grid.counts.keys() >= set("zyx")
        first_options = replace(options, axes=None, pattern=None, is_block=self._are_blocks, alone=True)
        first = _open_part(grid.files[0], first_options)
        self._first = first.meta
        self.stage_position = first.stage_position
        # Only the first file's voxel size is used, so that of the others does not matter.
        self._options = replace(first_options, recalibrated=True, warnings=[])

        counts = _file_counts(grid, self._first, options)
        # The three shapes below have a number for each of these axes.
        self._axes = "".join(axis for axis in ORDER if axis in self._first.axes or axis in counts)
        self._grid_shape = tuple(counts.get(axis, 1) for axis in self._axes)
        self._file_shape = self._first.lengths(self._axes)
        self._shape = self._find_shape()

        self._check_steps(grid.steps, path)
        if not options.reopening:
            for number in _numbers_to_check(grid.files):
                self._open_checked(number)

        layout = ArrayLayout(self._shape, self._first.dtype, self._chunks())
        meta, stored_axes = interpret(layout, _metadata_like(self._first, self._axes), options, path)
        super().__init__(path, meta, stored_axes)

    def connect(self) -> None:
        """Do nothing, since each file is opened when it is read."""

    def fetch(self, handle: None, index: Box) -> NDArray[Any]:
        data = np.empty(shape_of(index), self.meta.dtype)
        for position, in_file, in_data in touched_chunks(index, self._file_shape):
            reader = self._open_checked(int(np.ravel_multi_index(position, self._grid_shape)))
            slice_of = dict(zip(self._axes, in_file, strict=True))
            voxels = reader.read(tuple(slice_of[axis] for axis in reader.meta.axes))
            data[in_data] = voxels.reshape(shape_of(in_data))
        return data

    def files(self) -> list[str]:
        return [_split(path)[0] for path in self._files]

    def local_files(self, index: Box) -> Iterator[tuple[str, str]]:
        for position, _, _ in touched_chunks(index, self._file_shape):
            number = int(np.ravel_multi_index(position, self._grid_shape))
            if not paths.is_remote(self._files[number]):
                yield str(number), _split(self._files[number])[0]

    def _find_shape(self) -> tuple[int, ...]:
        """Return the shape of the whole volume. The last file shows how far the edges reach."""
        last = self._first if len(self._files) == 1 else self._open(self._files[-1]).meta
        shape = []
        for axis, count, length, last_length in zip(
            self._axes, self._grid_shape, self._file_shape, last.lengths(self._axes), strict=True
        ):
            # Only blocks may end short. A slice of another size is a mistake, which `_open_checked` reports.
            may_end_short = count > 1 and axis in "zyx"
            edge = min(last_length, length) if may_end_short else length
            shape.append((count - 1) * length + edge)
        return tuple(shape)

    def _check_steps(self, steps: dict[str, int], path: str) -> None:
        """Raise unless the numbers in the names of blocks count either blocks or voxels."""
        for axis, count, length in zip(self._axes, self._grid_shape, self._file_shape, strict=True):
            if count > 1 and length > 1 and steps.get(axis, 1) not in (1, length):
                raise InputError(
                    f"the names in {path} go up by {steps[axis]} along {axis}, but a block has {length} "
                    "voxels, so blocks are missing or overlap. Tiles that overlap are for vp.open_tiles"
                )

    def _open(self, file: str) -> Reader:
        return _open_part(file, replace(self._options, warnings=[]))

    def _open_checked(self, number: int) -> Reader:
        """Return a reader for the file `number`, or raise if its shape or type does not fit its place."""
        reader = self._open(self._files[number])
        position = map(int, np.unravel_index(number, self._grid_shape))
        expected = tuple(
            min(length, total - files_before * length)
            for files_before, length, total in zip(position, self._file_shape, self._shape, strict=True)
        )
        meta = reader.meta
        has_extra_axes = math.prod(meta.shape) != math.prod(expected)
        if meta.lengths(self._axes) != expected or has_extra_axes or meta.dtype != self._first.dtype:
            raise InputError(
                f"{reader.path} is {meta.shape} {meta.dtype}, but {paths.name(self._files[0])} is "
                f"{self._first.shape} {self._first.dtype}; the files of a volume must be alike"
            )
        return reader

    def _chunks(self) -> tuple[int, ...]:
        """Return the shape that is best read at once, with a number for each axis."""
        first = self._first
        sizes = dict(zip(first.spatial_axes, first.chunks or (), strict=False))
        plane = first.shape[-2:]
        stored_chunk = (sizes.get("y", 1), sizes.get("x", plane[1]))  # one row, if the file has no chunks
        sizes["y"], sizes["x"] = plane_chunk(plane, stored_chunk)
        return tuple(sizes.get(axis, 1) for axis in self._axes)


def _split(path: str) -> tuple[str, str]:
    """Return the file and the name of the image in it, since a list may hold paths such as a.tif/0."""
    return formats.split(path) or (path, "")


def _open_part(path: str, options: OpenOptions) -> Reader:
    return formats.open_file(*_split(path), options)[0]


def _metadata_like(first: Meta, axes: str) -> FileMetadata:
    """Return the metadata of a volume with `axes` that has the calibration and channels of its first file."""
    scale = dict(zip(first.spatial_axes, first.voxel_size, strict=True)) | {"t": first.time_step}
    translation = dict(zip(first.spatial_axes, first.translation, strict=True))
    units = dict.fromkeys(first.spatial_axes, first.unit) | {"t": first.time_unit}
    return FileMetadata(
        axes=axes,
        scale=[scale.get(axis, 1.0) for axis in axes],
        translation=[translation.get(axis, 0.0) for axis in axes],
        units=[units.get(axis) for axis in axes],
        channels=first.channels,
    )


def _file_counts(grid: FileGrid, first: Meta, options: OpenOptions) -> dict[str, int]:
    """Return the number of files along each axis of the volume."""
    if grid.is_sequence:
        return {_stacking_axis(grid, first, options): len(grid.files)}
    return {axis: count for axis, count in grid.counts.items() if count > 1 or axis in first.axes}


def _stacking_axis(sequence: FileGrid, first: Meta, options: OpenOptions) -> str:
    """Return the axis along which a sequence is stacked. Planes are slices unless named t or c."""
    [named_axis] = sequence.counts
    are_planes = first.lengths("z") == (1,)
    if are_planes:
        return "z" if named_axis == UNNAMED or named_axis in first.axes else named_axis
    if named_axis != UNNAMED:
        return named_axis
    for axis in "tc":
        if axis in str(options.axes) and axis not in first.axes:
            return axis
    raise InputError(
        f"{sequence.files[0]} and the files beside it are stacks of {first.shape}. Say where each belongs "
        "with pattern=, as in '_t{t}' or '_Z{z}Y{y}X{x}'. Separate images are for vp.open_images "
        "(--each), and tiles that overlap are for vp.open_tiles (volproc stitch)"
    )


def _numbers_to_check(files: list[str]) -> Sequence[int]:
    """Return the numbers of the files to check before any work."""
    if paths.is_remote(files[0]):
        return range(0, len(files), math.ceil(len(files) / _MOST_CHECKED_REMOTE))
    if len(files) <= _MOST_CHECKED_LOCAL:
        return range(len(files))
    # A file that is truncated or unlike the rest has another size, so check one file of each size.
    number_by_size = {}
    for number, file in enumerate(files):
        size = os.path.getsize(file) if os.path.exists(file) else 0
        number_by_size[size] = number
    return sorted(number_by_size.values())
