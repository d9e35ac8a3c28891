"""The surface area or perimeter of objects, as sums over their voxels, so that blocks can be added up.

The functions take a block of labels with a margin of `MARGIN` voxels on every side, which holds 0 beyond the
volume. They return the share of each of `ids`, the sorted labels within the margin.
"""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

MARGIN = {2: 2, 3: 1}  # by the number of axes
_CORNERS = list(itertools.product((0, 1), repeat=3))


def surface_areas(labels: NDArray[Any], ids: NDArray[Any], voxel_size: tuple[float, ...]) -> NDArray[Any]:
    """Return the area of the surface that marching cubes lays around each object.

    A cube joins the centres of 8 voxels. Its area counts for the first of its corners that is in the object.
    """
    lengths = np.subtract(labels.shape, 1)
    views = [labels[tuple(map(slice, corner, corner + lengths))] for corner in _CORNERS]
    is_mixed = np.zeros(labels.shape, bool)
    for view in views[1:]:
        is_mixed[:-1, :-1, :-1] |= view != views[0]
    cubes = np.flatnonzero(is_mixed)
    in_core = np.pad(np.ones(lengths - 1, bool), 1).ravel()
    offsets = np.ravel_multi_index(tuple(np.transpose(_CORNERS)), labels.shape)
    corners = [labels.ravel()[cubes + offset] for offset in offsets]

    areas = np.zeros(len(ids))
    for number, (corner, offset) in enumerate(zip(corners, offsets, strict=True)):
        counts = (corner != 0) & in_core[cubes + offset]
        for earlier in corners[:number]:
            counts &= corner != earlier
        counted = np.flatnonzero(counts)
        owners = corner[counted]
        patterns = np.full(len(counted), 1 << number, np.uint8)
        for later in range(number + 1, len(corners)):
            patterns |= (corners[later][counted] == owners).view(np.uint8) << later
        rows = np.searchsorted(ids, owners.astype(ids.dtype))
        areas += np.bincount(rows, _cube_areas(voxel_size)[patterns], len(ids))
    return areas


@functools.lru_cache(8)
def _cube_areas(voxel_size: tuple[float, ...]) -> NDArray[Any]:
    """Return the area within a cube, for each pattern of corners that are in the object."""
    from skimage.measure import marching_cubes, mesh_surface_area

    areas = np.zeros(256)
    for pattern in range(1, 255):
        cube = np.unpackbits(np.uint8(pattern), bitorder="little").reshape(2, 2, 2)
        vertices, faces, _, _ = marching_cubes(cube, 0.5)
        areas[pattern] = mesh_surface_area(vertices.astype(float) * voxel_size, faces)
    return areas


def perimeters(labels: NDArray[Any], ids: NDArray[Any], voxel_size: tuple[float, ...]) -> NDArray[Any]:
    """Return the length of the line through the centres of each object's outermost pixels.

    For square pixels, this is the estimate of `skimage.measure.perimeter`.
    """
    inner = labels[1:-1, 1:-1]
    is_rim = np.zeros(labels.shape, bool)
    for neighbour in (labels[:-2, 1:-1], labels[2:, 1:-1], labels[1:-1, :-2], labels[1:-1, 2:]):
        is_rim[1:-1, 1:-1] |= inner != neighbour
    is_rim &= labels != 0
    y, x = np.add(np.nonzero(is_rim[2:-2, 2:-2]), 2)
    owners = labels[y, x]

    def rim_neighbours(*steps: tuple[int, int]) -> NDArray[Any]:
        return np.sum([is_rim[y + dy, x + dx] & (labels[y + dy, x + dx] == owners) for dy, dx in steps], 0)

    along_y = rim_neighbours((-1, 0), (1, 0))
    along_x = rim_neighbours((0, -1), (0, 1))
    diagonal = rim_neighbours((-1, -1), (-1, 1), (1, -1), (1, 1))
    straight = along_y + along_x
    straight_step = (along_y * voxel_size[0] + along_x * voxel_size[1]) / np.maximum(straight, 1)
    diagonal_step = math.hypot(*voxel_size)

    goes_straight = np.isin(straight, (2, 3)) & (diagonal <= 2)
    goes_diagonally = ((straight == 0) & (diagonal == 2)) | ((straight == 1) & (diagonal == 3))
    turns = (straight == 1) & np.isin(diagonal, (1, 2))
    lengths = np.select(
        [goes_straight, goes_diagonally, turns],
        [straight_step, diagonal_step, (straight_step + diagonal_step) / 2],
    )
    return np.bincount(np.searchsorted(ids, owners.astype(ids.dtype)), lengths, len(ids)).astype(float)
