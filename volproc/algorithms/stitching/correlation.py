"""The search for the shift between two images, over all shifts at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from scipy import fft, ndimage

from volproc.algorithms.stitching.sampling import Array, along

_THINNEST = 4  # voxels of overlap, along any axis that has as many
_FEWEST = 64  # voxels of overlap in all
_SPOT = 24  # voxels across
Twin = Callable[[Array, Array], Array | None]


def best_shift(a: Array, b: Array, low: Array, high: Array) -> tuple[Array, float, float] | None:
    """Where in `a` the first voxel of `b` lies, from `low` to `high`; None if no shift correlates.

    Also gives the correlation there, and the rivalry: the evidence for the next best shift as a
    fraction of that for the best. It is near 1 for noise and for periodic patterns.
    """
    thinnest = np.minimum(_THINNEST, np.minimum(a.shape, b.shape))
    low, high = np.maximum(low, thinnest - b.shape), np.minimum(high, a.shape - thinnest)
    if (low > high).any():
        return None
    score, count = correlate(_band_pass(a), _band_pass(b), low, high)
    # A small overlap correlates well by chance, so shifts compete on Fisher's z.
    evidence = np.arctanh(np.clip(score, -0.99, 0.99)) * np.sqrt(count) * (count >= _FEWEST)
    peak = np.array(np.unravel_index(evidence.argmax(), evidence.shape))
    best = evidence[tuple(peak)]
    if best <= 0:
        return None
    rivals = evidence * (evidence == ndimage.maximum_filter(evidence, 5))
    rivals[tuple(slice(max(at - 2, 0), at + 3) for at in peak)] = 0
    return low + peak + _vertex(score, peak), float(score[tuple(peak)]), float(rivals.max() / best)


def is_dust(a: Array, b: Array, shift: Array, twins: Sequence[Twin]) -> bool:
    """Whether a match rests on one spot, and that spot is on the camera.

    The `twins` give, for a box of `a` and of `b`, what those pixels of the camera saw in the other tile.
    """
    whole = np.round(shift).astype(int)
    begin, end = whole.clip(0), np.minimum(whole + b.shape, a.shape)
    here, there = a[tuple(map(slice, begin, end))], b[tuple(map(slice, begin - whole, end - whole))]
    products = _band_pass(here) * _band_pass(there)
    peak = np.array(np.unravel_index(ndimage.uniform_filter(products, 5).argmax(), products.shape))
    first, last = (peak - _SPOT // 2).clip(0), np.minimum(peak + _SPOT // 2, products.shape)
    spot = tuple(map(slice, first, last))
    if products[spot].sum() < 0.5 * products.sum():
        return False
    matched = _likeness(here[spot], there[spot])
    return any(
        (same := twin(at + first, at + last)) is not None and _likeness(own[spot], same) > 0.9 * matched
        for own, at, twin in zip((here, there), (begin, begin - whole), twins, strict=True)
    )


def _likeness(a: Array, b: Array) -> float:
    none = np.zeros(a.ndim, int)
    return correlate(_band_pass(a), _band_pass(b), none, none)[0].item()


def correlate(a: Array, b: Array, low: Array, high: Array) -> tuple[Array, Array]:
    """For each shift from `low` to `high`: Pearson's correlation over the overlap, and the overlap's size."""
    shifts = [np.arange(first, last + 1) for first, last in zip(low, high, strict=True)]
    needed = np.maximum(np.maximum(a.shape - low, b.shape + high), np.maximum(a.shape, b.shape))
    size = [fft.next_fast_len(int(n), real=True) for n in needed]
    products = fft.irfftn(fft.rfftn(a, size) * fft.rfftn(b, size).conj(), size)[np.ix_(*shifts)]
    in_a = [(s.clip(0), np.minimum(s + m, n)) for s, n, m in zip(shifts, a.shape, b.shape, strict=True)]
    in_b = [(begin - s, end - s) for s, (begin, end) in zip(shifts, in_a, strict=True)]
    count = np.ones(products.shape)
    for axis, (begin, end) in enumerate(in_a):
        count *= along(end - begin, axis, a.ndim)
    (sum_a, spread_a), (sum_b, spread_b) = _moments(a, in_a, count), _moments(b, in_b, count)
    return (products - sum_a * sum_b / count) / np.sqrt(spread_a * spread_b), count


def _moments(data: Array, spans: list[tuple[Array, Array]], count: Array) -> tuple[Array, Array]:
    """The sum in each box, and the sum of squares about its mean."""
    sums = np.stack([data, np.square(data)])
    floor = 1e-6 * float(sums[1].sum()) + 1e-30  # a flat box would otherwise magnify the FFT's rounding
    for axis in np.argsort([len(begin) / n for (begin, _), n in zip(spans, data.shape, strict=True)]):
        begin, end = spans[axis]
        running = np.cumsum(sums, axis + 1, dtype=np.float64)
        before = running.take(begin - 1, axis + 1) * along(begin > 0, axis, data.ndim)
        sums = running.take(end - 1, axis + 1) - before
    return sums[0], np.maximum(sums[1] - sums[0] ** 2 / count, floor)


def _band_pass(data: Array) -> Array:
    """Without shading, which belongs to the lens and not the specimen, and with less noise."""
    data = data - np.float32(data.mean())
    data /= np.abs(data).max() or 1
    return ndimage.gaussian_filter(data, 0.6, radius=1) - ndimage.uniform_filter(data, 9)


def _vertex(score: Array, peak: Array) -> Array:
    """The top of a parabola through the peak along each axis, from the peak."""
    offset = np.zeros(len(peak))
    for axis, step in enumerate(np.eye(len(peak), dtype=int)):
        if 0 < peak[axis] < score.shape[axis] - 1:
            before, top, after = (score[tuple(peak + side * step)] for side in (-1, 0, 1))
            if (curve := before - 2 * top + after) < 0:
                offset[axis] = np.clip((before - after) / (2 * curve), -0.5, 0.5)
    return offset
