"""Histograms whose sum is the same however the voxels were divided, and what follows from them."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

BINS = 2**14  # occupied bins, for types wider than 16 bits
_SIGN = np.uint64(2**63)


@dataclass(frozen=True)
class Histogram:
    """Counts of the finite values of an array.

    A key is a value's float64 bits, in an order-keeping form, without the lowest `shift` bits. The
    shift is the least that leaves `limit` bins. A part never needs more of it than the whole does,
    so parts add up to exactly the histogram of the whole.
    """

    keys: NDArray[np.uint64]
    counts: NDArray[np.int64]
    shift: int = 0
    limit: int = BINS

    @classmethod
    def of(cls, data: NDArray[Any]) -> Histogram:
        """Exact for 8 and 16-bit integers, and for any data of at most `BINS` distinct values."""
        if data.dtype.kind in "biu" and data.dtype.itemsize <= 2:
            low = int(data.min(initial=0))
            counts = np.bincount(np.subtract(data, low, dtype=np.intp).ravel())
            values = np.flatnonzero(counts)
            return cls(_keys(values + low), counts[values], limit=2**16)
        values, counts = np.unique(data[np.isfinite(data)], return_counts=True)
        return cls(_keys(values), counts)._narrowed(0)

    @classmethod
    def unpacked(cls, packed: NDArray[np.uint8]) -> Histogram:
        steps, counts = np.frombuffer(zlib.decompress(packed.tobytes()), "<u8").reshape(2, -1)
        return cls(np.cumsum(steps[1:]), counts[1:].astype(np.int64), int(steps[0]), int(counts[0]))

    def packed(self) -> NDArray[np.uint8]:
        """A few bytes for each bin: the shift and the steps between keys, then the limit and the counts."""
        numbers = ([self.shift], np.diff(self.keys, prepend=np.uint64(0)), [self.limit], self.counts)
        joined = np.concatenate([np.asarray(part, "<u8") for part in numbers])
        return np.frombuffer(zlib.compress(joined.tobytes(), 1), np.uint8)

    def __add__(self, other: Histogram) -> Histogram:
        shift = max(self.shift, other.shift)
        keys = np.concatenate([part.keys >> np.uint64(shift - part.shift) for part in (self, other)])
        order = np.argsort(keys, kind="stable")
        counts = np.concatenate([self.counts, other.counts])[order]
        return Histogram(keys[order], counts, shift, max(self.limit, other.limit))._narrowed(0)

    def percentiles(self, ranks: Sequence[float]) -> tuple[float, ...]:
        """As `numpy.percentile` gives them; 0 if there are no values."""
        if not len(self.keys):
            return (0.0,) * len(ranks)
        ends, values = np.cumsum(self.counts), self._values()
        at = np.asarray(ranks, float) / 100 * (ends[-1] - 1)
        low, high = (values[np.searchsorted(ends, rank, "right")] for rank in (np.floor(at), np.ceil(at)))
        return tuple((low + (high - low) * (at % 1)).tolist())

    def otsu(self) -> float:
        """The value above which Otsu's method sees foreground; the largest, if there are not two."""
        values = self._values()
        if len(values) < 2:
            return float(values[0]) if len(values) else 0.0
        below, mass = np.cumsum(self.counts, dtype=float), np.cumsum(self.counts * (values - values[0]))
        above = below[-1] - below[:-1]
        gap = mass[:-1] / below[:-1] - (mass[-1] - mass[:-1]) / above
        return float(values[np.argmax(below[:-1] * above * gap**2)])

    def unpadded(self) -> Histogram | None:
        """Without the zeros, if they are padding that Otsu's method would take for the background.

        They are if it finds little else below its threshold, while what lies above is most of the voxels,
        and is itself a noisy background with a bright minority.
        """
        values = self._values()
        above = values > self.otsu()
        zeros = self.counts[self.keys == _SIGN >> np.uint64(self.shift)].sum()
        rest = replace(self, keys=self.keys[above], counts=self.counts[above])
        count, dark = rest.counts.sum(), values[above] <= rest.otsu()
        mistaken = self.counts[~above].sum() < min(2 * zeros, count) and values[above][0] > 0
        return rest if mistaken and dark.sum() > 4 and rest.counts[dark].sum() > 0.75 * count else None

    def _narrowed(self, by: int) -> Histogram:
        """With `by` more bits dropped, equal keys joined, and then no more than `limit` bins."""
        keys = self.keys >> np.uint64(by)
        starts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))[: len(keys)]
        joined = Histogram(keys[starts], np.add.reduceat(self.counts, starts), self.shift + by, self.limit)
        if len(starts) <= self.limit:
            return joined
        # Two neighbours stay apart for as long as the highest bit in which they differ is kept.
        differences = joined.keys[1:] ^ joined.keys[:-1]
        return joined._narrowed(int(np.partition(differences, -self.limit)[-self.limit]).bit_length())

    def _values(self) -> NDArray[np.float64]:
        """The middle of each bin."""
        keys = self.keys << np.uint64(self.shift) | np.uint64(2**self.shift // 2)
        return np.where(keys & _SIGN, keys ^ _SIGN, ~keys).view(np.float64)


def _keys(values: NDArray[Any]) -> NDArray[np.uint64]:
    bits = (values.astype(np.float64) + 0.0).view(np.uint64)  # adding 0 turns -0.0 into 0.0
    return np.where(bits & _SIGN, ~bits, bits | _SIGN)
