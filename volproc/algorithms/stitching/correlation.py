"""Finding the shift between two images by normalised cross-correlation, over all shifts at once.

A shift says where in image `a` the first voxel of image `b` lies.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from scipy import fft, ndimage

from volproc.algorithms.stitching.blurring import blur, gaussian_weights
from volproc.algorithms.stitching.confidence import Match
from volproc.algorithms.stitching.sampling import Array, along

_MIN_OVERLAP_WIDTH = 4  # voxels, along each axis that has as many
_MIN_OVERLAP_VOXELS = 64
_PEAK_RADIUS = 2  # voxels; a maximum this close to a higher one is part of the same peak
_SPOT_WIDTH = 24  # voxels, for a speck of dust and its surroundings

# Takes a box's `begin` and `end`, and returns its voxels, or None if the image ends before the box does.
BoxReader = Callable[[Array, Array], Array | None]


def best_shift(a: Array, b: Array, low: Array, high: Array) -> Match | None:
    """Return the best match among the shifts from `low` to `high`, or None if no shift correlates."""
    min_width = np.minimum(_MIN_OVERLAP_WIDTH, np.minimum(a.shape, b.shape))
    low = np.maximum(low, min_width - b.shape)
    high = np.minimum(high, a.shape - min_width)
    if (low > high).any():
        return None
    scores, voxels = correlate(_band_pass(a), _band_pass(b), low, high)
    # A small overlap correlates well by chance, so shifts compete on Fisher's z.
    evidence = np.arctanh(np.clip(scores, -0.99, 0.99)) * np.sqrt(voxels) * (voxels >= _MIN_OVERLAP_VOXELS)
    peak = _argmax(evidence)
    height = evidence[tuple(peak)]
    if height <= 0:
        return None
    return Match(
        shift=low + peak + _subvoxel_offset(scores, peak),
        score=float(scores[tuple(peak)]),
        peak_ratio=float(_second_peak_height(evidence, peak) / height),
        precision=np.ones(a.ndim),
    )


def is_dust(a: Array, b: Array, shift: Array, a_in_other: BoxReader, b_in_other: BoxReader) -> bool:
    """Return whether a match rests on a single spot, and that spot is dust on the camera.

    Dust shows at the same pixels in every tile. For a box of `a`, `a_in_other` reads what the same pixels
    of the camera saw in the other tile; `b_in_other` does that for a box of `b`.
    """
    whole_shift = np.round(shift).astype(int)
    begin_a = whole_shift.clip(0)
    end_a = np.minimum(whole_shift + b.shape, a.shape)
    begin_b = begin_a - whole_shift
    overlap_a = _crop(a, begin_a, end_a)
    overlap_b = _crop(b, begin_b, end_a - whole_shift)

    products = _band_pass(overlap_a) * _band_pass(overlap_b)
    centre = _argmax(blur(products, np.full(5, 1 / 5)))
    spot_begin = (centre - _SPOT_WIDTH // 2).clip(0)
    spot_end = np.minimum(centre + _SPOT_WIDTH // 2, products.shape)
    if _crop(products, spot_begin, spot_end).sum() < 0.5 * products.sum():
        return False

    spot_a = _crop(overlap_a, spot_begin, spot_end)
    spot_b = _crop(overlap_b, spot_begin, spot_end)
    spot_score = _score(spot_a, spot_b)
    for spot, begin, read_other in ((spot_a, begin_a, a_in_other), (spot_b, begin_b, b_in_other)):
        same_pixels = read_other(begin + spot_begin, begin + spot_end)
        if same_pixels is not None and _score(spot, same_pixels) > 0.9 * spot_score:
            return True
    return False


def correlate(a: Array, b: Array, low: Array, high: Array) -> tuple[Array, Array]:
    """Return Pearson's correlation of the overlap, and its voxels, for each shift from `low` to `high`."""
    shifts = [np.arange(first, last + 1) for first, last in zip(low, high, strict=True)]
    # With this much padding, the FFT's wrap-around reaches none of the wanted shifts.
    padded = np.maximum(np.maximum(a.shape - low, b.shape + high), np.maximum(a.shape, b.shape))
    size = [fft.next_fast_len(int(length), real=True) for length in padded]
    products = fft.irfftn(fft.rfftn(a, size) * fft.rfftn(b, size).conj(), size)[np.ix_(*shifts)]

    spans_a, spans_b = [], []
    voxels = np.ones(products.shape)
    for axis, shift in enumerate(shifts):
        begin = shift.clip(0)
        end = np.minimum(shift + b.shape[axis], a.shape[axis])
        spans_a.append((begin, end))
        spans_b.append((begin - shift, end - shift))
        voxels *= along(end - begin, axis, a.ndim)
    sum_a, squares_a = _box_sums(a, spans_a, voxels)
    sum_b, squares_b = _box_sums(b, spans_b, voxels)
    return (products - sum_a * sum_b / voxels) / np.sqrt(squares_a * squares_b), voxels


def _box_sums(data: Array, spans: list[tuple[Array, Array]], voxels: Array) -> tuple[Array, Array]:
    """Return the sum in each of many boxes, and the sum of squares about the box's mean.

    `spans` has, for each axis, a vector of begins and one of ends. The boxes are all their combinations.
    """
    sums = np.stack([data, np.square(data)])
    floor = 1e-6 * float(sums[1].sum()) + 1e-30  # a flat box would otherwise magnify the FFT's rounding
    # The axis that shrinks most goes first, which leaves the least work for the others.
    fractions_left = [len(begin) / length for (begin, _), length in zip(spans, data.shape, strict=True)]
    for axis in np.argsort(fractions_left):
        sums = _sum_spans(sums, axis + 1, *spans[axis])
    return sums[0], np.maximum(sums[1] - sums[0] ** 2 / voxels, floor)


def _sum_spans(data: Array, axis: int, begins: Array, ends: Array) -> Array:
    """Return the float64 sums of `data` from each of `begins` to its end, along one axis."""
    from volproc.algorithms.stitching.kernels import sum_spans

    before, length, after = data.shape[:axis], data.shape[axis], data.shape[axis + 1 :]
    rows = np.ascontiguousarray(data, float).reshape(math.prod(before), length, math.prod(after))
    sums = np.empty((len(rows), len(begins), rows.shape[2]))
    sum_spans(rows, begins, ends, np.zeros((length + 1, rows.shape[2])), sums)
    return sums.reshape(*before, len(begins), *after)


def _band_pass(data: Array) -> Array:
    """Return `data` with less noise, and without shading, which belongs to the lens and not the specimen."""
    data = data - np.float32(data.mean())
    data /= np.abs(data).max() or 1
    return blur(data, gaussian_weights(0.6, radius=1)) - blur(data, np.full(9, 1 / 9))


def _score(a: Array, b: Array) -> float:
    """Return the correlation of two images of one shape, with no shift."""
    no_shift = np.zeros(a.ndim, int)
    scores, _ = correlate(_band_pass(a), _band_pass(b), no_shift, no_shift)
    return scores.item()


def _second_peak_height(evidence: Array, peak: Array) -> float:
    """Return the height of the highest local maximum other than `peak`."""
    is_maximum = evidence == ndimage.maximum_filter(evidence, 2 * _PEAK_RADIUS + 1)
    maxima = evidence * is_maximum
    _crop(maxima, (peak - _PEAK_RADIUS).clip(0), peak + _PEAK_RADIUS + 1)[...] = 0
    return maxima.max()


def _subvoxel_offset(scores: Array, peak: Array) -> Array:
    """Return the offset from `peak` to the top of a parabola through it and its neighbours, on each axis."""
    offset = np.zeros(len(peak))
    for axis, step in enumerate(np.eye(len(peak), dtype=int)):
        if 0 < peak[axis] < scores.shape[axis] - 1:
            before = scores[tuple(peak - step)]
            after = scores[tuple(peak + step)]
            curvature = before - 2 * scores[tuple(peak)] + after
            if curvature < 0:
                offset[axis] = np.clip((before - after) / (2 * curvature), -0.5, 0.5)
    return offset


def _argmax(data: Array) -> Array:
    """Return the coordinates of the largest value."""
    return np.array(np.unravel_index(data.argmax(), data.shape))


def _crop(data: Array, begin: Array, end: Array) -> Array:
    return data[tuple(map(slice, begin, end))]
