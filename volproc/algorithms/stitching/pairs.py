"""Measuring two tiles against each other, in bounded memory however large their overlap."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from volproc.algorithms.stitching.correlation import best_shift, is_dust
from volproc.algorithms.stitching.patches import Patches, match_patches, refine_shift
from volproc.algorithms.stitching.sampling import Array, binned, bins_for
from volproc.algorithms.stitching.verdicts import certainty, is_plausible

_SEARCH_VOXELS = 2**18
_SEARCH_LENGTH = 256  # binned this far, a lens's distortion is about a voxel and does not blur the peak
_CONVINCING = 0.15  # a certainty at which no other scale is tried


@dataclass(frozen=True)
class Image:
    """A tile that is read on demand. `read(begin, end, bins)` gives float32 means over whole bins."""

    shape: Array
    voxel_size: Array
    read: Callable[[Array, Array, Array], Array]


@dataclass(frozen=True)
class Match:
    """Where in the first tile the second one's first voxel lies, and how sure that is."""

    shift: Array
    score: float
    rivalry: float
    precision: Array  # for each axis, 1 / variance


def search(a: Image, b: Image, low: Array, high: Array) -> Match | None:
    """The best shift from `low` to `high`, to a fraction of a bin. None if nothing correlates."""
    low, high = np.floor(low).astype(int), np.ceil(high).astype(int)
    begin_a, end_a = low.clip(0), np.minimum(high + b.shape, a.shape)
    begin_b, end_b = (-high).clip(0), np.minimum(a.shape - low, b.shape)
    if (begin_a >= end_a).any() or (begin_b >= end_b).any():
        return None
    shape = np.maximum(end_a - begin_a, end_b - begin_b)
    most = np.minimum(end_a - begin_a, end_b - begin_b)
    fine = np.minimum(bins_for(shape, a.voxel_size, 8 * _SEARCH_VOXELS), most)
    images = a.read(begin_a, end_a, fine), b.read(begin_b, end_b, fine)
    usual = bins_for(shape // fine, a.voxel_size * fine, _SEARCH_VOXELS, _SEARCH_LENGTH)
    coarse = usual * np.where(shape // fine // usual >= 32, 2, 1)
    best, origin = None, begin_a - begin_b
    # Fine detail shows best with no binning, and a faint or warped specimen with more.
    for more in dict.fromkeys(tuple(np.minimum(k, most // fine)) for k in (usual, usual**0, coarse)):
        bins = fine * more
        small_a, small_b = (binned(image, more) for image in images)
        found = best_shift(small_a, small_b, (low - origin) // bins, -((origin - high) // bins))
        if found is None:
            continue
        shift, score, rivalry = found
        twins = partial(_box, b, begin_a, bins), partial(_box, a, begin_b, bins)
        if is_plausible(score, rivalry) and is_dust(small_a, small_b, shift, twins):
            rivalry = 1.0
        if best is None or certainty(score, rivalry) > certainty(best.score, best.rivalry):
            best = Match(origin + shift * bins, score, rivalry, 1 / bins**2)
        if certainty(best.score, best.rivalry) > _CONVINCING:
            break
    return best


def _box(image: Image, origin: Array, bins: Array, begin: Array, end: Array) -> Array | None:
    """A box that is counted in bins from `origin`. None if the image ends before it does."""
    begin, end = origin + begin * bins, origin + end * bins
    return image.read(begin, end, bins) if (end <= image.shape).all() else None


def refine(a: Image, b: Image, match: Match) -> Match:
    """`match` to a small fraction of a voxel."""
    overlap = _Overlap(a, b, match.shift)
    displacement, information = refine_shift(*overlap.images, overlap.displacement)
    precision = (
        match.precision + 1 / np.linalg.inv(information + np.eye(len(a.shape))).diagonal() / overlap.bins**2
    )
    return Match(overlap.whole - displacement * overlap.bins, match.score, match.rivalry, precision)


def correspondences(a: Image, b: Image, shifts: list[Array], stride: Array) -> Patches | None:
    """Points of `a`, each with the displacement to the point of `b` that shows the same.

    They start from the first of `shifts`, unless another gives clearly more.
    """
    best, most = None, 0.0
    for shift in shifts:
        if ((-b.shape < shift) & (shift < a.shape)).all():
            found = _patches(a, b, shift, stride)
            if (information := np.trace(found.information, axis1=1, axis2=2).sum()) > 1.15 * most:
                best, most = found, information
    return best


def _patches(a: Image, b: Image, shift: Array, stride: Array) -> Patches:
    overlap = _Overlap(a, b, shift)
    bins = overlap.bins
    found = match_patches(*overlap.images, overlap.displacement, np.maximum(stride / bins, 4))
    return Patches(
        overlap.begin + (found.points + 0.5) * bins - 0.5,
        found.displacements * bins - overlap.whole,
        found.information / np.outer(bins, bins),
    )


class _Overlap:
    """What two tiles share at the whole-voxel shift nearest to `shift`."""

    def __init__(self, a: Image, b: Image, shift: Array) -> None:
        self.whole = np.round(shift).astype(int).clip(1 - b.shape, a.shape - 1)
        self.begin, end = self.whole.clip(0), np.minimum(self.whole + b.shape, a.shape)
        self.bins = bins_for(end - self.begin, a.voxel_size)
        self.displacement = (self.whole - shift) / self.bins
        self.images = (
            a.read(self.begin, end, self.bins),
            b.read(self.begin - self.whole, end - self.whole, self.bins),
        )
