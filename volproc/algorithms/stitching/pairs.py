"""Measuring two tiles against each other, in bounded memory however large their overlap is.

A shift says where in tile `a` the first voxel of tile `b` lies.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from volproc.algorithms.stitching.confidence import Match, certainty, is_plausible
from volproc.algorithms.stitching.correlation import best_shift, is_dust
from volproc.algorithms.stitching.patches import Patches, match_patches, refine_displacement
from volproc.algorithms.stitching.sampling import Array, bin_means, choose_bins

_SEARCH_VOXELS = 2**18  # the usual size of the images that are correlated
_SEARCH_LENGTH = 256  # binned to this length, a lens's distortion is about a voxel and does not blur the peak
_MAX_SEARCH_VOXELS = 8 * _SEARCH_VOXELS
_MIN_HALVED_LENGTH = 32  # the coarsest search bins an axis once more only if it is this long
_SUFFICIENT_CERTAINTY = 0.15  # above this, no other binning is tried
_MIN_STRIDE = 4  # bins between patches
# A later starting shift wins only if its patches have this many times the information of an earlier one's.
# Information is the inverse of a displacement's variance: it is high where a patch has much texture.
_CLEARLY_MORE = 1.15


@dataclass(frozen=True)
class LazyTile:
    """A tile whose voxels are read on demand."""

    shape: Array
    voxel_size: Array
    read: Callable[[Array, Array, Array], Array]  # (begin, end, bins) -> float32 means over whole bins


def search_shift(a: LazyTile, b: LazyTile, low: Array, high: Array) -> Match | None:
    """Return the best shift from `low` to `high`, to a fraction of a bin, or None if nothing correlates."""
    low = np.floor(low).astype(int)
    high = np.ceil(high).astype(int)
    # The part of each tile that overlaps the other at some shift.
    begin_a, end_a = low.clip(0), np.minimum(high + b.shape, a.shape)
    begin_b, end_b = (-high).clip(0), np.minimum(a.shape - low, b.shape)
    if (begin_a >= end_a).any() or (begin_b >= end_b).any():
        return None
    larger = np.maximum(end_a - begin_a, end_b - begin_b)
    smaller = np.minimum(end_a - begin_a, end_b - begin_b)
    read_bins = np.minimum(choose_bins(larger, a.voxel_size, _MAX_SEARCH_VOXELS), smaller)
    part_a = a.read(begin_a, end_a, read_bins)
    part_b = b.read(begin_b, end_b, read_bins)
    origin = begin_a - begin_b  # the shift between the tiles when that between their parts is 0

    best = None
    for more_bins in _bins_to_try(larger // read_bins, a.voxel_size * read_bins, smaller // read_bins):
        bins = read_bins * more_bins
        binned_a = bin_means(part_a, more_bins)
        binned_b = bin_means(part_b, more_bins)
        binned_low = (low - origin) // bins
        binned_high = -((origin - high) // bins)  # rounded up
        match = best_shift(binned_a, binned_b, binned_low, binned_high)
        if match is None:
            continue
        if is_plausible(match.score, match.peak_ratio):
            # Dust lies at the same pixels of the camera in both tiles, so each is read at the other's pixels.
            a_in_other = partial(_read_bins, b, begin_a, bins)
            b_in_other = partial(_read_bins, a, begin_b, bins)
            if is_dust(binned_a, binned_b, match.shift, a_in_other, b_in_other):
                match = replace(match, peak_ratio=1.0)  # which makes it ambiguous
        if best is None or _certainty(match) > _certainty(best):
            best = replace(match, shift=origin + match.shift * bins, precision=match.precision / bins**2)
        if _certainty(best) > _SUFFICIENT_CERTAINTY:
            break
    return best


def refine_match(a: LazyTile, b: LazyTile, match: Match) -> Match:
    """Return `match` with its shift refined to a small fraction of a voxel."""
    whole_shift = _nearest_whole_shift(a, b, match.shift)
    in_a, in_b, bins = _read_overlap(a, b, whole_shift)
    rounding_error = (whole_shift - match.shift) / bins
    # The displacement leads from a point in `a` to its match in `b`, so the shift of `b` is its opposite.
    displacement, information = refine_displacement(in_a, in_b, rounding_error)
    variance = np.linalg.inv(information + np.eye(len(a.shape))).diagonal()  # in bins
    return replace(
        match,
        shift=whole_shift - displacement * bins,
        precision=match.precision + 1 / variance / bins**2,
    )


def match_overlap(a: LazyTile, b: LazyTile, shifts: list[Array], stride: Array) -> Patches | None:
    """Return points of `a`, each with its displacement to the point of `b` that shows the same thing.

    The search starts from each of `shifts`. The result from the first is returned, unless another has
    clearly more information. Return None if no patch matches.
    """
    best = None
    most_information = 0.0
    for shift in shifts:
        tiles_overlap = ((-b.shape < shift) & (shift < a.shape)).all()
        if not tiles_overlap:
            continue
        patches = _match_from(a, b, shift, stride)
        information = np.trace(patches.information, axis1=1, axis2=2).sum()
        if information > _CLEARLY_MORE * most_information:
            best = patches
            most_information = information
    return best


def _bins_to_try(shape: Array, voxel_size: Array, max_bins: Array) -> list[tuple[int, ...]]:
    """Return the distinct bin shapes for a search, in order: the usual one, none, and a coarser one.

    Fine detail shows best with no binning, and a faint or warped specimen with more.
    """
    usual = choose_bins(shape, voxel_size, _SEARCH_VOXELS, _SEARCH_LENGTH)
    coarse = usual * np.where(shape // usual >= _MIN_HALVED_LENGTH, 2, 1)
    candidates = [tuple(np.minimum(bins, max_bins)) for bins in (usual, np.ones_like(usual), coarse)]
    return list(dict.fromkeys(candidates))


def _certainty(match: Match) -> float:
    return certainty(match.score, match.peak_ratio)


def _read_bins(tile: LazyTile, origin: Array, bins: Array, begin: Array, end: Array) -> Array | None:
    """Read a box that is counted in bins from `origin`. Return None if the tile ends before the box does."""
    voxel_begin = origin + begin * bins
    voxel_end = origin + end * bins
    if (voxel_end > tile.shape).any():
        return None
    return tile.read(voxel_begin, voxel_end, bins)


def _match_from(a: LazyTile, b: LazyTile, shift: Array, stride: Array) -> Patches:
    """Return the patches that match near one `shift`, in voxels of the tiles."""
    whole_shift = _nearest_whole_shift(a, b, shift)
    in_a, in_b, bins = _read_overlap(a, b, whole_shift)
    rounding_error = (whole_shift - shift) / bins
    binned_stride = np.maximum(stride / bins, _MIN_STRIDE)
    patches = match_patches(in_a, in_b, rounding_error, binned_stride)
    begin_in_a = whole_shift.clip(0)
    return Patches(
        points=begin_in_a + (patches.points + 0.5) * bins - 0.5,
        displacements=patches.displacements * bins - whole_shift,
        information=patches.information / np.outer(bins, bins),
    )


def _nearest_whole_shift(a: LazyTile, b: LazyTile, shift: Array) -> Array:
    """Round `shift` to whole voxels, such that the tiles still share at least one voxel."""
    return np.round(shift).astype(int).clip(1 - b.shape, a.shape - 1)


def _read_overlap(a: LazyTile, b: LazyTile, whole_shift: Array) -> tuple[Array, Array, Array]:
    """Return the overlap as `a` shows it and as `b` shows it, binned if it is large, and the bins' shape."""
    begin = whole_shift.clip(0)
    end = np.minimum(whole_shift + b.shape, a.shape)
    bins = choose_bins(end - begin, a.voxel_size)
    in_a = a.read(begin, end, bins)
    in_b = b.read(begin - whole_shift, end - whole_shift, bins)
    return in_a, in_b, bins
