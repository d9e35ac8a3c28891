"""Many files as one volume: a folder of slices, or of blocks that abut."""

from __future__ import annotations

import fnmatch
import glob
import itertools
import math
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.boxes import Box
from volproc.errors import InputError
from volproc.storage.file_metadata import ORDER, ArrayLayout, FileMetadata, OpenOptions, interpret
from volproc.storage.fs import paths
from volproc.storage.meta import Meta
from volproc.storage.reader import Reader, plane_chunk
from volproc.storage.readers import formats, naming
from volproc.storage.readers.naming import STACKED, Arrangement
from volproc.storage.readers.tiff import ome_xml

_CHECKED_FILES = 256  # before any work, and more if their lengths differ; all are checked as they are read
_CHECKED_REMOTE = 4


class FolderReader(Reader):
    """Files that fill a grid. Those at its far edges may be smaller than the first."""

    def __init__(self, path: str, grid: Arrangement, request: OpenOptions) -> None:
        self._files, self._blocks = grid.files, grid.counts.keys() >= set("zyx")
        self._first = first = _member(
            grid.files[0], replace(request, axes=None, pattern=None, block=self._blocks)
        )
        counts = _counts(grid, first, request)
        self._axes = "".join(axis for axis in ORDER if axis in first.axes or axis in counts)
        self._counts = [counts.get(axis, 1) for axis in self._axes]
        self._piece = _lengths(first, self._axes)
        last = first if len(grid.files) == 1 else self._open(grid.files[-1]).meta
        # Only blocks may end short: a slice of another size is a mistake.
        ends = zip(self._axes, self._counts, self._piece, _lengths(last, self._axes), strict=True)
        self._shape = [(k - 1) * n + (min(m, n) if k > 1 and a in "zyx" else n) for a, k, n, m in ends]
        for axis, piece in zip(self._axes, self._piece, strict=True):
            if piece > 1 and counts.get(axis, 1) > 1 and grid.steps.get(axis, 1) not in (1, piece):
                raise InputError(
                    f"the names in {path} go up by {grid.steps[axis]} along {axis}, but a block has {piece} "
                    "voxels, so blocks are missing or overlap. Tiles that overlap are for vp.open_tiles"
                )
        for number in () if request.again else _to_check(grid.files):
            self._checked(number)
        grain = ArrayLayout(tuple(self._shape), first.dtype, self._chunks())
        super().__init__(path, *interpret(grain, self._stated(), request, path))

    def connect(self) -> bool:
        return True  # files are opened as they are read

    def fetch(self, handle: Any, index: Box) -> NDArray[Any]:
        data = np.empty([part.stop - part.start for part in index], self.meta.dtype)
        spans = [range(p.start // n, -(-p.stop // n)) for p, n in zip(index, self._piece, strict=True)]
        for cell in itertools.product(*spans):
            member = self._checked(int(np.ravel_multi_index(cell, self._counts)))
            inside, target = {}, []
            for axis, at, n, part in zip(self._axes, cell, self._piece, index, strict=True):
                begin, end = max(at * n, part.start), min((at + 1) * n, part.stop)
                inside[axis] = slice(begin - at * n, end - at * n)
                target.append(slice(begin - part.start, end - part.start))
            box = data[tuple(target)]
            box[...] = member.read(tuple(inside[axis] for axis in member.meta.axes)).reshape(box.shape)
        return data

    def files(self) -> list[str]:
        return self._files

    def _open(self, file: str) -> Reader:
        return formats.open_file(file, "", OpenOptions(recalibrated=True, block=self._blocks, alone=True))[0]

    def _checked(self, number: int) -> Reader:
        member, first = self._open(self._files[number]), self._first
        cell = map(int, np.unravel_index(number, self._counts))
        wanted = [min(n, end - at * n) for at, n, end in zip(cell, self._piece, self._shape, strict=True)]
        meta = member.meta
        if (_lengths(meta, self._axes), meta.dtype) != (wanted, first.dtype) or math.prod(
            meta.shape
        ) != math.prod(wanted):
            raise InputError(
                f"{member.path} is {meta.shape} {meta.dtype}, but {paths.name(self._files[0])} is "
                f"{first.shape} {first.dtype}; the files of a volume must be alike"
            )
        return member

    def _chunks(self) -> tuple[int, ...]:
        first = self._first
        sizes = dict(zip(first.spatial_axes, first.chunks or (), strict=False))
        plane, piece = first.shape[-2:], (sizes.get("y", 1), sizes.get("x", first.shape[-1]))
        sizes |= zip("yx", plane_chunk(plane, piece), strict=True)
        return tuple(sizes.get(axis, 1) for axis in self._axes)

    def _stated(self) -> FileMetadata:
        first = self._first
        scale = dict(zip(first.spatial_axes, first.voxel_size, strict=True)) | {"t": first.time_step}
        shift = dict(zip(first.spatial_axes, first.translation, strict=True))
        units = dict.fromkeys(first.spatial_axes, first.unit) | {"t": first.time_unit}
        return FileMetadata(
            self._axes,
            [scale.get(axis, 1.0) for axis in self._axes],
            [shift.get(axis, 0.0) for axis in self._axes],
            [units.get(axis) for axis in self._axes],
            channels=first.channels,
        )


def open_folder(folder: str, request: OpenOptions) -> list[Reader]:
    """The volume in a folder that is no array store."""
    names = paths.entries(folder)
    companions = [name for name in names if name.lower().endswith(".companion.ome") and name[0] != "."]
    if len(companions) == 1 and request.pattern is None:
        return formats.open_file(f"{folder}/{companions[0]}", "", request)
    files = _images([f"{folder}/{name}" for name in names], request)
    if not files:
        stores = [name for name in names if name.lower().endswith((".zarr", ".n5"))]
        hint = f"; did you mean {folder}/{stores[0]}?" if stores else ""
        raise InputError(f"{folder} is neither a Zarr or N5 store nor a folder of images{hint}")
    return _open_files(folder, files, request, chosen=False)


def open_glob(path: str, request: OpenOptions) -> list[Reader]:
    folder, _, name = path.rpartition("/")
    if paths.is_remote(path) or os.path.isdir(folder):
        found = [f"{folder}/{each}" for each in fnmatch.filter(paths.entries(folder), name)]
    else:
        root = next((each for each in paths.ancestors(path) if os.path.isdir(each)), "")
        found = glob.glob(glob.escape(root) + path.removeprefix(root), recursive=True)
    if not (files := _images(found, request)):
        raise InputError(f"no image file matches {path}")
    return _open_files(path, files, request, chosen=True)


def open_list(files: Sequence[str], request: OpenOptions) -> list[Reader]:
    """Files in the order given, whatever their names."""
    given = Arrangement(list(files), {STACKED: len(files)}, {})
    grid = given if request.pattern is None else naming.arrange(files, request.pattern)
    return [FolderReader(paths.shared_folder(files), grid, request)]


def _open_files(path: str, files: list[str], request: OpenOptions, *, chosen: bool) -> list[Reader]:
    """One OME-TIFF in many files says itself where each belongs, unless the user has `chosen` a few."""
    if request.pattern is None:
        sets = ome_xml.file_sets(files[0])
        if any(each == set(files) if chosen else each >= set(files) for each in sets):
            return formats.open_file(files[0], "", request)
        if len(files) == 1:
            return formats.open_file(files[0], "", replace(request, alone=True))
    return [FolderReader(path, naming.arrange(files, request.pattern), request)]


def _images(candidates: list[str], request: OpenOptions) -> list[str]:
    """The files of the most common format, in natural order. Hidden files are not images."""
    visible = [
        path for path in candidates if not paths.name(path).startswith(".") and not os.path.isdir(path)
    ]
    kinds = [[path for path in visible if path.lower().endswith(endings)] for endings in formats.SLICES]
    files = max(kinds, key=len)
    if others := [path for kind in kinds if kind is not files for path in kind]:
        request.warnings.append(f"{others[0]} is left out, like all images in another format than {files[0]}")
    return sorted(files, key=paths.natural_key)


def _member(file: str, request: OpenOptions) -> Meta:
    return formats.open_file(file, "", replace(request, alone=True))[0].meta


def _counts(grid: Arrangement, first: Meta, request: OpenOptions) -> dict[str, int]:
    """The number of files along each axis. A plain sequence is a stack of planes, or of time points."""
    (name, count), *_ = grid.counts.items()
    if not name.startswith(STACKED):
        return {axis: n for axis, n in grid.counts.items() if n > 1 or axis in first.axes}
    label, lengths = name.removeprefix(STACKED), dict(zip(first.axes, first.shape, strict=True))
    if lengths.get("z", 1) == 1:
        return {label if label and label not in first.axes else "z": count}
    wanted = label or next(
        (axis for axis in "tc" if axis in str(request.axes) and axis not in first.axes), ""
    )
    if not wanted:
        raise InputError(
            f"{grid.files[0]} and the files beside it are stacks of {first.shape}. Say where each belongs "
            "with pattern=, as in '_t{t}' or '_Z{z}Y{y}X{x}'. Tiles that overlap are for vp.open_tiles"
        )
    return {wanted: count}


def _lengths(meta: Meta, axes: str) -> list[int]:
    lengths = dict(zip(meta.axes, meta.shape, strict=True))
    return [lengths.get(axis, 1) for axis in axes]


def _to_check(files: list[str]) -> list[int]:
    if paths.is_remote(files[0]):
        return list(range(0, len(files), -(-len(files) // _CHECKED_REMOTE)))
    if len(files) <= _CHECKED_FILES:
        return list(range(len(files)))
    by_length = {os.path.exists(file) and os.path.getsize(file): i for i, file in enumerate(files)}
    return sorted(by_length.values())
