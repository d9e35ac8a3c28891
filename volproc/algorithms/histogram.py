"""Histograms that add up to the same total however a volume was divided into blocks.

A threshold or a percentile that comes from such a histogram does not depend on the block size.
"""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_BINS = 2**14  # the most occupied bins, except for integers of up to 16 bits
_SIGN_BIT = np.uint64(2**63)  # of a float64. It is also the key of the value 0.

# What a noisy background looks like: it has at least this many grey levels, and over this share of voxels.
_MIN_NOISE_LEVELS = 5
_MIN_BACKGROUND_SHARE = 0.75


@dataclass(frozen=True)
class Histogram:
    """The counts of the finite values of an array. Histograms of parts can be added with `+`.

    Only occupied bins are kept, and each is named by a key. The key of a value is its float64 bit pattern,
    rearranged so that keys sort as values do, without the lowest `shift` bits. A larger shift thus means
    wider bins.

    The shift is the smallest that leaves at most `limit` bins. A part of a volume never needs a larger
    shift than the whole does, so the parts add up to exactly the histogram of the whole.
    """

    keys: NDArray[np.uint64]  # in rising order
    counts: NDArray[np.int64]
    shift: int = 0
    limit: int = MAX_BINS

    @classmethod
    def of(cls, data: NDArray[Any]) -> Histogram:
        """Return the histogram of an array.

        It is exact for 8 and 16-bit integers, and for any data with at most `MAX_BINS` distinct values.
        """
        if data.dtype.kind in "biu" and data.dtype.itemsize <= 2:
            lowest = int(data.min(initial=0))
            counts = np.bincount(np.subtract(data, lowest, dtype=np.intp).ravel())
            occupied = np.flatnonzero(counts)
            return cls(_keys_of(occupied + lowest), counts[occupied], limit=2**16)
        values, counts = np.unique(data[np.isfinite(data)], return_counts=True)
        return cls(_keys_of(values), counts)._rebinned()

    @classmethod
    def of_zeros(cls, count: int, dtype: np.dtype[Any]) -> Histogram:
        """Return the histogram of `count` zeros of a type."""
        return replace(cls.of(np.zeros(1, dtype)), counts=np.array([count]))

    def packed(self) -> NDArray[np.uint8]:
        """Return the histogram as a few bytes for each bin, to be stored in a block's record.

        The bytes are two compressed rows of 64-bit numbers. The first row holds the shift and the
        differences between successive keys. The second holds the limit and the counts.
        """
        key_differences = np.diff(self.keys, prepend=np.uint64(0))
        parts = ([self.shift], key_differences, [self.limit], self.counts)
        numbers = np.concatenate([np.asarray(part, "<u8") for part in parts])
        return np.frombuffer(zlib.compress(numbers.tobytes(), level=1), np.uint8)

    @classmethod
    def unpacked(cls, packed: NDArray[np.uint8]) -> Histogram:
        """Return the histogram whose `packed` method gave these bytes."""
        numbers = np.frombuffer(zlib.decompress(packed.tobytes()), "<u8")
        key_row, count_row = numbers.reshape(2, -1)
        return cls(
            keys=np.cumsum(key_row[1:]),
            counts=count_row[1:].astype(np.int64),
            shift=int(key_row[0]),
            limit=int(count_row[0]),
        )

    def __add__(self, other: Histogram) -> Histogram:
        shift = max(self.shift, other.shift)
        keys = np.concatenate([part.keys >> np.uint64(shift - part.shift) for part in (self, other)])
        counts = np.concatenate([self.counts, other.counts])
        order = np.argsort(keys, kind="stable")
        return Histogram(keys[order], counts[order], shift, max(self.limit, other.limit))._rebinned()

    def percentiles(self, ranks: Sequence[float]) -> tuple[float, ...]:
        """Return percentiles as `numpy.percentile` computes them, or zeros if the histogram is empty."""
        if not len(self.keys):
            return (0.0,) * len(ranks)
        values = self._bin_centres()
        cumulative = np.cumsum(self.counts)
        # Where each percentile lies among the sorted voxels. In general that is between two of them.
        positions = np.asarray(ranks, float) / 100 * (cumulative[-1] - 1)
        lower = values[np.searchsorted(cumulative, np.floor(positions), "right")]
        upper = values[np.searchsorted(cumulative, np.ceil(positions), "right")]
        return tuple((lower + (upper - lower) * (positions % 1)).tolist())

    def contrast(self) -> float:
        """Return by how much the mean above Otsu's threshold exceeds the mean of the other values."""
        values = self._bin_centres()
        is_above = values > self.otsu()
        if not is_above.any():
            return 0.0
        foreground = np.average(values[is_above], weights=self.counts[is_above])
        background = np.average(values[~is_above], weights=self.counts[~is_above])
        return float(foreground - background)

    def otsu(self) -> float:
        """Return Otsu's threshold: the values above it are foreground.

        A histogram with a single value returns that value, and an empty one returns 0.
        """
        values = self._bin_centres()
        if len(values) == 0:
            return 0.0
        if len(values) == 1:
            return float(values[0])
        counts = np.cumsum(self.counts, dtype=float)
        sums = np.cumsum(self.counts * (values - values[0]))
        # Every value but the largest is a candidate, which divides the voxels into two classes.
        count_below = counts[:-1]
        count_above = counts[-1] - count_below
        mean_below = sums[:-1] / count_below
        mean_above = (sums[-1] - sums[:-1]) / count_above
        variance_between = count_below * count_above * (mean_below - mean_above) ** 2
        return float(values[np.argmax(variance_between)])

    def unpadded(self) -> Histogram | None:
        """If the volume looks padded with zeros, return the histogram without the padding. Else return None.

        Otsu's method would take such padding for the background, and the whole image for foreground. So
        the volume counts as padded if the voxels up to the threshold are mostly zeros, while those above
        it are the majority, and themselves look like an image: a noisy background with a bright minority.
        """
        values = self._bin_centres()
        above = values > self.otsu()
        image = replace(self, keys=self.keys[above], counts=self.counts[above])

        key_of_zero = _SIGN_BIT >> np.uint64(self.shift)
        count_of_zeros = self.counts[self.keys == key_of_zero].sum()
        count_below = self.counts[~above].sum()
        count_above = image.counts.sum()
        mostly_zeros_below = count_below < 2 * count_of_zeros
        if not (mostly_zeros_below and count_below < count_above and values[above][0] > 0):
            return None

        background = values[above] <= image.otsu()
        is_noisy = background.sum() >= _MIN_NOISE_LEVELS
        is_mostly_background = image.counts[background].sum() > _MIN_BACKGROUND_SHARE * count_above
        return image if is_noisy and is_mostly_background else None

    def _rebinned(self, extra_shift: int = 0) -> Histogram:
        """Drop `extra_shift` more bits, join bins with equal keys, and widen the bins until `limit` holds."""
        keys = self.keys >> np.uint64(extra_shift)
        is_new_key = np.ones(len(keys), bool)
        is_new_key[1:] = keys[1:] != keys[:-1]
        starts = np.flatnonzero(is_new_key)
        counts = np.add.reduceat(self.counts, starts)
        joined = Histogram(keys[starts], counts, self.shift + extra_shift, self.limit)
        if len(starts) <= self.limit:
            return joined
        # Two neighbouring bins stay apart for as long as the highest bit in which they differ is kept.
        # At most `limit - 1` pairs may stay apart, so the pair that is next in line has to be joined.
        differing_bits = joined.keys[1:] ^ joined.keys[:-1]
        next_in_line = np.partition(differing_bits, -self.limit)[-self.limit]
        return joined._rebinned(int(next_in_line).bit_length())

    def _bin_centres(self) -> NDArray[np.float64]:
        """Return the value in the middle of each bin. This undoes `_keys_of`."""
        half_a_bin = np.uint64(2**self.shift // 2)
        keys = (self.keys << np.uint64(self.shift)) | half_a_bin
        return np.where(keys & _SIGN_BIT, keys ^ _SIGN_BIT, ~keys).view(np.float64)


def _keys_of(values: NDArray[Any]) -> NDArray[np.uint64]:
    """Return the float64 bits of each value, rearranged so that they sort as the values do."""
    bits = (values.astype(np.float64) + 0.0).view(np.uint64)  # adding 0 turns -0.0 into 0.0
    return np.where(bits & _SIGN_BIT, ~bits, bits | _SIGN_BIT)
