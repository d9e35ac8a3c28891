"""A watershed that gives the same objects in blocks as on the whole volume.

The usual watershed floods from markers, so its result depends on the order of a queue that spans the image.
In this one, each voxel is linked to its neighbours using only the data within one object diameter of it.
A block can therefore find true parts of the whole volume's objects, however far those extend.

1. `heights` makes a landscape that is highest in the middle of each object.
2. `_climb` lets each voxel follow the steepest way uphill, to a peak.
3. `_crests` finds the regions that are nearly as high as anything around them.
4. `_join_peaks` makes one object of all the peaks that are reached from the same crest.

Every filter has a finite radius, and does the same arithmetic wherever the array begins. So even the
rounding errors agree between blocks.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.boxes import Box
from volproc.algorithms.labels import components
from volproc.algorithms.segmentation.agglomeration import connected_groups

Field = NDArray[np.float32]  # one number for each voxel
Diameters = tuple[float, ...]  # the diameter of a typical object, in voxels along each axis

# Radii, in object diameters. The first three use up part of the halo. The rest of the halo lets a block
# follow slopes to their peaks.
_DENOISE_RADIUS = 0.1  # of the blur that removes noise from the image
_MAX_DEPTH = 0.35  # the distance to the background is measured up to this far
_SMOOTHING_RADIUS = 0.25  # of the blur that smooths the heights
_CREST_RADIUS = 0.2  # within which a voxel is compared with the highest point

_SIGMA_PER_RADIUS = 0.55  # of both blurs
_CREST_HEIGHT = 0.96  # a saddle with this share of the height of the highest point nearby divides no objects


def watershed(
    excess: Field, diameters: Diameters, core: Box, inside: NDArray[np.bool_] | None = None
) -> NDArray[Any]:
    """Label the objects of a block.

    Parameters
    ----------
    excess
        How far each voxel is above the threshold, or 0 if it is not.
    diameters
        The diameter of a typical object, in voxels along each axis.
    core
        Where the block's core lies in `excess`.
    inside
        The mask, if there is one. Voxels outside it are background.

    Returns
    -------
    numpy.ndarray
        Labels with the shape of `excess`. The ids are not consecutive.

        If `excess` reaches one diameter beyond `core`, or to the border of the volume, the labels are exact
        within one voxel of `core`. Each is then a part of one object of the whole volume, and the parts in
        neighbouring blocks overlap wherever they belong together.
    """
    labels = np.zeros(excess.shape, np.min_scalar_type(excess.size))
    margin = _valid_margin(diameters)
    valid = _grown(core, margin, excess.shape)
    height = np.ascontiguousarray(heights(excess, diameters, inside)[valid])
    if not height.any():
        return labels

    # From here on, boxes are relative to the region with valid heights.
    core = _relative_to(core, valid)
    crest_radius = np.minimum(_radius_in_voxels(diameters, _CREST_RADIUS), margin - 1)
    crests = _crests(height, crest_radius, _grown(core, margin - crest_radius, height.shape))
    peaks = _climb(height, diameters, _grown(core, margin - 1, height.shape))
    labels[valid] = _join_peaks(peaks, crests) * (height > 0)
    return labels


def heights(excess: Field, diameters: Diameters, inside: NDArray[np.bool_] | None = None) -> Field:
    """Return a landscape that is 0 in the background, and highest where objects are both thick and bright."""
    if inside is not None:
        excess = excess * inside
    # The voxels nearby vote on what is foreground. Blurring the image instead would spread the objects, if
    # the threshold lies close to the background.
    foreground = _blurred((excess > 0).astype(np.float32), diameters, _DENOISE_RADIUS) > 0.5
    if inside is not None:
        foreground &= inside
    if not foreground.any():
        return np.zeros_like(excess)
    height = _squared_depth(foreground, diameters)
    height *= _blurred(excess, diameters, _DENOISE_RADIUS)
    np.sqrt(height, out=height)
    return _blurred(height, diameters, _SMOOTHING_RADIUS) * foreground


def _radius_in_voxels(diameters: Diameters, radius: float) -> NDArray[np.int64]:
    """Convert a radius in diameters to the nearest whole number of voxels along each axis."""
    return np.floor(np.multiply(diameters, radius) + 0.5).astype(np.int64)


def _max_depth_in_voxels(diameters: Diameters) -> NDArray[np.int64]:
    """Return how many voxels away the background is looked for, along each axis."""
    return np.floor(np.multiply(diameters, _MAX_DEPTH)).astype(np.int64)


def _valid_margin(diameters: Diameters) -> NDArray[np.int64]:
    """Return how far beyond a block's core the heights are right, given a halo of one diameter.

    The margin is at least one voxel.
    """
    halo = np.ceil(np.subtract(diameters, 1e-6)).astype(np.int64)  # 1e-6 absorbs rounding errors
    needed_for_a_height = (
        _radius_in_voxels(diameters, _DENOISE_RADIUS)
        + _max_depth_in_voxels(diameters)
        + _radius_in_voxels(diameters, _SMOOTHING_RADIUS)
    )
    return np.maximum(halo - needed_for_a_height, 1)


def _blurred(field: Field, diameters: Diameters, radius: float) -> Field:
    """Apply a Gaussian filter that is cut off at `radius` diameters."""
    from scipy import ndimage

    sigmas = np.multiply(diameters, radius * _SIGMA_PER_RADIUS)
    cutoff = _radius_in_voxels(diameters, radius)
    return ndimage.gaussian_filter(field, sigmas, mode="nearest", radius=cutoff.tolist())


def _squared_depth(foreground: NDArray[np.bool_], diameters: Diameters) -> Field:
    """Return the square of each voxel's distance to the background, in diameters and up to `_MAX_DEPTH`."""
    depth = foreground * np.float32(_MAX_DEPTH**2)
    max_depth = _max_depth_in_voxels(diameters)
    for axis, diameter in enumerate(diameters):
        before = np.moveaxis(depth.copy(), axis, 0)
        after = np.moveaxis(depth, axis, 0)  # a view, so writing to it updates `depth`
        for shift in range(1, max_depth[axis] + 1):
            candidates = before + np.float32((shift / diameter) ** 2)
            np.minimum(after[shift:], candidates[:-shift], out=after[shift:])
            np.minimum(after[:-shift], candidates[shift:], out=after[:-shift])
    return depth


def _climb(height: Field, diameters: Diameters, region: Box) -> NDArray[Any]:
    """Return, for each voxel, the raveled index at which its steepest ascent ends or leaves `region`."""
    # The move that stays in place is number 0. Among equally steep moves, the straightest wins.
    moves = sorted(itertools.product((-1, 0, 1), repeat=height.ndim), key=np.count_nonzero)
    padded = np.pad(height, 1)
    here = height[region]
    steepest = np.zeros(here.shape, np.float32)
    best_move = np.zeros(here.shape, np.uint8)
    for number, move in enumerate(moves[1:], start=1):
        neighbours = _shifted(region, [offset + 1 for offset in move])  # the 1 is for the padding
        length = math.hypot(*np.divide(move, diameters))
        slope = padded[neighbours] - here
        slope *= np.float32(1 / length)
        # The numbers only rise, so this maximum replaces the best move wherever the new one is steeper.
        np.maximum(best_move, (slope > steepest) * np.uint8(number), out=best_move)
        np.maximum(steepest, slope, out=steepest)
    best_move *= here > 0  # the background stays in place

    # Each voxel points to its neighbour uphill.
    signed_index_type = np.min_scalar_type(-height.size - 1)
    strides = np.array(height.strides) // height.itemsize
    raveled_moves = np.dot(moves, strides).astype(signed_index_type)
    pointers = np.arange(height.size, dtype=signed_index_type).reshape(height.shape)
    pointers[region] += raveled_moves[best_move]

    # Each round doubles the distance that a pointer covers, until all of them point to a peak.
    while True:
        further = pointers.take(pointers)
        if np.array_equal(further, pointers):
            return pointers
        pointers = further


def _crests(height: Field, radius: NDArray[np.int64], region: Box) -> NDArray[Any]:
    """Label the connected sets of voxels in `region` that are nearly the highest within `radius`."""
    from scipy import ndimage

    highest = ndimage.maximum_filter(height, (2 * radius + 1).tolist(), mode="nearest")[region]
    here = height[region]
    is_crest = np.zeros(height.shape, bool)
    is_crest[region] = (here >= highest * np.float32(_CREST_HEIGHT)) & (here > 0)
    return components(is_crest, connectivity=is_crest.ndim)


def _join_peaks(peaks: NDArray[Any], crests: NDArray[Any]) -> NDArray[Any]:
    """Return each voxel's label, given its peak. Peaks that are reached from the same crest share a label."""
    crest_voxels = np.flatnonzero(crests)
    reached_peaks, peak_nodes = np.unique(peaks.take(crest_voxels), return_inverse=True)
    peak_count = len(reached_peaks)

    # In this graph the peaks are the first nodes, and the crests follow. Each crest voxel is an edge.
    crest_nodes = crests.take(crest_voxels).astype(np.intp) - 1 + peak_count
    node_count = peak_count + int(crests.max())
    groups = connected_groups(node_count, peak_nodes, crest_nodes)[:peak_count]
    _, first_in_group, group_of_peak = np.unique(groups, return_index=True, return_inverse=True)

    # A peak's label is its raveled index plus 1. The peaks of a group all take the label of the first.
    label_of_peak = np.arange(1, peaks.size + 1, dtype=peaks.dtype)
    label_of_peak[reached_peaks] = reached_peaks[first_in_group[group_of_peak]] + 1
    return label_of_peak.take(peaks)


def _grown(box: Box, margin: NDArray[np.int64], shape: Sequence[int]) -> Box:
    """Return `box` with `margin` added on all sides, as far as it fits in an array of the given shape."""
    return tuple(
        slice(max(part.start - width, 0), min(part.stop + width, size))
        for part, width, size in zip(box, margin.tolist(), shape, strict=True)
    )


def _shifted(box: Box, offsets: Sequence[int]) -> Box:
    return tuple(
        slice(part.start + offset, part.stop + offset) for part, offset in zip(box, offsets, strict=True)
    )


def _relative_to(box: Box, outer: Box) -> Box:
    return _shifted(box, [-part.start for part in outer])
