"""Reading a box that reaches beyond a volume, as if the whole volume had gone through `numpy.pad`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.boxes import Box, box_within

_COPYING_MODES = ("edge", "reflect", "symmetric", "wrap")  # they repeat voxels of the volume
# The other modes of numpy, such as "mean", would need the whole length of an axis for each block.
MODES = ("constant", "linear_ramp", *_COPYING_MODES)

Read = Callable[[Box], NDArray[Any]]  # takes a spatial box within the volume; a channel axis may come first


def read_padded(read: Read, box: Box, shape: Sequence[int], mode: Any, width: Sequence[int]) -> NDArray[Any]:
    """Return `box` of a volume of `shape` that is padded by `width`, or as far as `box` reaches."""
    before = [
        max(reach, -part.start) if part.start < 0 else 0 for part, reach in zip(box, width, strict=True)
    ]
    after = [
        max(reach, part.stop - length) if part.stop > length else 0
        for part, reach, length in zip(box, width, shape, strict=True)
    ]
    if not any(before + after):
        return read(box)
    widths = list(zip(before, after, strict=True))
    if mode in _COPYING_MODES:
        return _read_copies(read, box, shape, mode, widths)

    inner = tuple(map(_nearest_part, box, shape))
    data = read(inner)
    padded = np.pad(data, [(0, 0)] * (data.ndim - len(box)) + widths, mode)
    covered = tuple(
        slice(part.start - low, part.stop + high) for part, (low, high) in zip(inner, widths, strict=True)
    )
    return np.ascontiguousarray(padded[(..., *box_within(box, covered))])


def _read_copies(
    read: Read, box: Box, shape: Sequence[int], mode: Any, widths: Sequence[tuple[int, int]]
) -> NDArray[Any]:
    """Pad the indices along each axis, and read the voxels that they name."""
    runs = []  # for each axis, the unbroken runs of voxels to read. Only "wrap" can have two.
    positions = []  # for each axis, where the voxels of the box lie in those runs
    for part, length, (low, high) in zip(box, shape, widths, strict=True):
        indices = np.pad(np.arange(length), (low, high), mode)[part.start + low : part.stop + low]
        needed, position = np.unique(indices, return_inverse=True)
        gaps = np.flatnonzero(np.diff(needed) > 1) + 1
        runs.append([slice(int(run[0]), int(run[-1]) + 1) for run in np.split(needed, gaps)])
        positions.append(position)

    pieces = np.empty([len(along_axis) for along_axis in runs], object)
    for place, piece in zip(np.ndindex(pieces.shape), itertools.product(*runs), strict=True):
        pieces[place] = read(piece)
    data = np.block(pieces.tolist())
    for axis, position in enumerate(positions, start=-len(box)):
        data = data.take(position, axis)
    return data


def _nearest_part(part: slice, length: int) -> slice:
    """Return what lies of `part` on an axis of this length, or else the voxel that is nearest to it."""
    start = min(max(part.start, 0), length - 1)
    return slice(start, min(max(part.stop, start + 1), length))
