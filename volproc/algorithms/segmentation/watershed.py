"""A watershed in which each voxel's part is decided within one diameter of it.

Flooding from markers depends on the order of a queue that spans the image. Here each voxel only names its
steepest neighbour uphill, and an object is what these steps connect. A block can therefore find true
pieces of the whole volume's objects, however far they extend. Every filter is of finite reach and does the
same arithmetic wherever the array begins, so that even the rounding agrees.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.boxes import Box
from volproc.algorithms.labels import components
from volproc.algorithms.segmentation.agglomeration import groups

Field = NDArray[np.float32]

# In diameters. What the first three leave of the halo lets a block follow slopes to their peaks.
_DENOISE, _DEPTH, _BLUR, _CREST = 0.1, 0.35, 0.25, 0.2
_CREST_HEIGHT = 0.96  # a saddle this high, beside the highest point near it, does not divide two objects


@dataclass(frozen=True)
class Scale:
    """The diameter of an object, in voxels along each axis."""

    diameters: tuple[float, ...]

    def voxels(self, share: float) -> NDArray[np.int64]:
        return np.floor(np.multiply(self.diameters, share) + 0.5).astype(np.int64)

    def depth(self) -> NDArray[np.int64]:
        return np.floor(np.multiply(self.diameters, _DEPTH)).astype(np.int64)

    def context(self) -> NDArray[np.int64]:
        """How far the voxels lie that decide a height."""
        return self.voxels(_DENOISE) + self.depth() + self.voxels(_BLUR)

    def sight(self) -> NDArray[np.int64]:
        """How far beyond a block, with a halo of one diameter, the heights are right: 1 or more."""
        return np.maximum(np.ceil(np.subtract(self.diameters, 1e-6)).astype(np.int64) - self.context(), 1)


def watershed(
    excess: Field, scale: Scale, core: Box, inside: NDArray[np.bool_] | None = None
) -> NDArray[Any]:
    """Label the objects, given how far each voxel is above the threshold, or 0.

    If `excess` reaches one diameter beyond `core`, or to the border of the volume, then within one voxel
    of `core` each label is a piece of one object of the whole volume, and the pieces of neighbouring
    blocks overlap wherever they belong together. Ids are not consecutive.
    """
    labels, sight = np.zeros(excess.shape, np.min_scalar_type(excess.size)), scale.sight()
    zone = _grown(core, sight, excess.shape)
    height = np.ascontiguousarray(heights(excess, scale, inside)[zone])
    if height.any():
        core = tuple(slice(c.start - z.start, c.stop - z.start) for c, z in zip(core, zone, strict=True))
        radius = np.minimum(scale.voxels(_CREST), sight - 1)
        crests = _crests(height, radius, _grown(core, sight - radius, height.shape))
        peaks = _peaks(height, scale, _grown(core, sight - 1, height.shape))
        labels[zone] = _joined(peaks, crests) * (height > 0)
    return labels


def heights(excess: Field, scale: Scale, inside: NDArray[np.bool_] | None = None) -> Field:
    """0 in the background, and highest where the foreground is both thick and bright."""
    if inside is not None:
        excess = excess * inside
    # A vote, since a blurred image would spread past a threshold that lies close to the background.
    foreground = _blurred((excess > 0).astype(np.float32), scale, _DENOISE) > 0.5
    if inside is not None:
        foreground &= inside
    if not foreground.any():
        return np.zeros_like(excess)
    height = _squared_depth(foreground, scale)
    height *= _blurred(excess, scale, _DENOISE)
    return _blurred(np.sqrt(height, out=height), scale, _BLUR) * foreground


def _blurred(field: Field, scale: Scale, reach: float) -> Field:
    from scipy import ndimage

    sigmas = np.multiply(scale.diameters, reach * 0.55)
    return ndimage.gaussian_filter(field, sigmas, mode="nearest", radius=scale.voxels(reach).tolist())


def _squared_depth(foreground: NDArray[np.bool_], scale: Scale) -> Field:
    """The squared distance to the background, in diameters, up to `_DEPTH`."""
    depth = foreground * np.float32(_DEPTH**2)
    for axis, (reach, diameter) in enumerate(zip(scale.depth(), scale.diameters, strict=True)):
        before, after = np.moveaxis(depth.copy(), axis, 0), np.moveaxis(depth, axis, 0)
        for step in range(1, reach + 1):
            farther = before + np.float32((step / diameter) ** 2)
            np.minimum(after[step:], farther[:-step], out=after[step:])
            np.minimum(after[:-step], farther[step:], out=after[:-step])
    return depth


def _crests(height: Field, radius: NDArray[np.int64], known: Box) -> NDArray[Any]:
    """Within `known`, the connected sets of voxels that are nearly the highest around."""
    from scipy import ndimage

    highest = ndimage.maximum_filter(height, (2 * radius + 1).tolist(), mode="nearest")[known]
    crest = np.zeros(height.shape, bool)
    crest[known] = (height[known] >= highest * np.float32(_CREST_HEIGHT)) & (height[known] > 0)
    return components(crest, crest.ndim)


def _peaks(height: Field, scale: Scale, known: Box) -> NDArray[Any]:
    """The raveled place where each voxel's steepest ascent ends, or leaves `known`."""
    steps = sorted(itertools.product((-1, 0, 1), repeat=height.ndim), key=np.count_nonzero)
    padded, own = np.pad(height, 1), height[known]
    steepest, way = np.zeros(own.shape, np.float32), np.zeros(own.shape, np.uint8)
    for number, step in enumerate(steps[1:], 1):
        moved = tuple(slice(at.start + by + 1, at.stop + by + 1) for at, by in zip(known, step, strict=True))
        slope = padded[moved] - own
        slope *= np.float32(1 / math.hypot(*np.divide(step, scale.diameters)))
        np.maximum(way, (slope > steepest) * np.uint8(number), out=way)
        np.maximum(steepest, slope, out=steepest)
    strides = np.array(height.strides) // height.itemsize
    peaks = np.arange(height.size, dtype=np.min_scalar_type(-height.size - 1)).reshape(height.shape)
    peaks[known] += np.dot(steps, strides).astype(peaks.dtype)[way * (own > 0)]
    while not np.array_equal(further := peaks.take(peaks), peaks):
        peaks = further
    return peaks


def _joined(peaks: NDArray[Any], crests: NDArray[Any]) -> NDArray[Any]:
    """Each voxel's peak, from 1. Peaks that are climbed from the same crest count as one."""
    on = np.flatnonzero(crests)
    reached, which = np.unique(peaks.take(on), return_inverse=True)
    count = len(reached)
    group = groups(count + int(crests.max()), which, crests.take(on).astype(np.intp) + count - 1)[:count]
    _, first, group = np.unique(group, return_index=True, return_inverse=True)
    names = np.arange(1, peaks.size + 1, dtype=peaks.dtype)
    names[reached] = reached[first[group]] + 1
    return names.take(peaks)


def _grown(box: Box, margin: NDArray[np.int64], shape: Sequence[int]) -> Box:
    spans = zip(box, margin.tolist(), shape, strict=True)
    return tuple(slice(max(at.start - by, 0), min(at.stop + by, n)) for at, by, n in spans)
