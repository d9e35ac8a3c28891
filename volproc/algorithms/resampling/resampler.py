"""Compute target voxels from a source in bounded memory, however much finer the source is.

Arrays are `c, (z,) y, x`. A NaN has no weight, so it never spreads.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.boxes import Box
from volproc.algorithms.resampling import reductions
from volproc.algorithms.resampling.taps import Taps

AVERAGING = ("linear", "mean", "gaussian")  # the methods that make values which the source does not hold
MAX_READ_VOXELS = 2**24
_MODE_COST = 4  # ranking the values of an array takes several times the array's memory

ReadBox = Callable[[Box], NDArray[Any]]  # returns a spatial box of the source, with a leading channel axis


class Resampler:
    """Computes target voxels from a source. Call it with one `Taps` for each spatial axis.

    The taps of an axis say which source voxels make each target voxel, and with what weights.

    Parameters
    ----------
    read : callable
        Returns a box of the source.
    method : str
        The method that the taps were made for.
    dtype : numpy.dtype
        The type of the result: that of the source, or float64 to keep averages unrounded.
    channels : int
        The number of channels that `read` returns.
    chunks : sequence of int, optional
        The chunks of the source. A chunk that holds no tap is not read.
    shortcut : callable, optional
        Makes the target voxels from the box that their taps span, if the caller knows a quicker way.
    limit : int
        The most voxels to read at once, over all channels.

    Attributes
    ----------
    nans : int
        How many of the source voxels used so far were NaN. If one set of taps is shared out among several
        calls or resamplers, each NaN is counted only once.
    """

    def __init__(
        self,
        read: ReadBox,
        method: str,
        dtype: np.dtype[Any],
        *,
        channels: int = 1,
        chunks: Sequence[int] | None = None,
        shortcut: Callable[[NDArray[Any]], NDArray[Any]] | None = None,
        limit: int = MAX_READ_VOXELS,
    ) -> None:
        self._read = read
        self._method = method
        self._dtype = dtype
        self._channels = channels
        self._chunks = chunks
        self._shortcut = shortcut
        cost = _MODE_COST if method == "mode" else 1
        self._limit = max(limit // channels // cost, 1)
        self.nans = 0

    def __call__(self, taps: Sequence[Taps]) -> NDArray[Any]:
        out = np.empty((self._channels, *map(len, taps)), self._dtype)
        for box, box_taps in _split_target(taps, self._limit, self._chunks):
            if _voxels_spanned(box_taps) <= self._limit:
                values = self._resample_box(box_taps)
            else:
                values = self._resample_huge_voxel(box_taps)
            if values.shape == out.shape:  # the only box, which need not be copied
                return values.astype(self._dtype, copy=False)
            out[(..., *box)] = values
        return out

    def _read_span(self, taps: Sequence[Taps]) -> tuple[NDArray[Any], list[Taps], NDArray[np.bool_] | None]:
        """Read the box that `taps` span, and count its NaNs.

        Return the voxels, the taps as indices into them, and which voxels are NaN, or None if none is.
        """
        data = self._read(tuple(along.span for along in taps))
        relative = [along.relative_to_span() for along in taps]
        if data.dtype.kind != "f":
            return data, relative, None
        is_nan = np.isnan(data)
        if not is_nan.any():
            return data, relative, None
        not_yet_counted = reductions.take_voxels(is_nan, [along.new_voxels() for along in relative])
        self.nans += int(np.count_nonzero(not_yet_counted))
        return data, relative, is_nan

    def _resample_box(self, taps: Sequence[Taps]) -> NDArray[Any]:
        """Return a box of target voxels whose source voxels can be read at once."""
        data, taps, is_nan = self._read_span(taps)
        has_one_tap_each = all((along.stop - along.first == 1).all() for along in taps)
        if has_one_tap_each:
            return reductions.take_voxels(data, [along.first for along in taps])
        if self._shortcut is not None:
            return self._shortcut(data)
        if self._method == "mode":
            return reductions.mode(data, taps)
        if self._method not in AVERAGING:
            return reductions.extreme(data, taps, self._method)
        if is_nan is None:
            return reductions.weighted_sum(data, taps, self._dtype)
        total, weight = reductions.sums_without_nans(data, taps, is_nan)
        if self._method == "linear":
            # Filling a hole would invent values, so a voxel is NaN if its nearest source voxel is.
            nearest = [_nearest_of_two(axis_taps) for axis_taps in taps]
            weight[reductions.take_voxels(is_nan, nearest)] = 0
        return reductions.mean_or_nan(total, weight)

    def _resample_huge_voxel(self, taps: Sequence[Taps]) -> NDArray[Any]:
        """Return a single target voxel whose source voxels are too many to read at once."""
        parts = map(self._read_span, _split_source(list(taps), self._limit))
        if self._method == "mode":
            modes = reductions.mode_of_parts((data, relative) for data, relative, _ in parts)
            return modes.reshape(-1, *map(len, taps))
        if self._method not in AVERAGING:
            extremes = (reductions.extreme(data, relative, self._method) for data, relative, _ in parts)
            return functools.reduce(reductions.EXTREMES[self._method], extremes)
        sums = (np.stack(reductions.sums_without_nans(*part)) for part in parts)
        total, weight = functools.reduce(np.add, sums)
        return reductions.round_to(reductions.mean_or_nan(total, weight), self._dtype)


def _split_target(
    taps: Sequence[Taps], limit: int, chunks: Sequence[int] | None
) -> Iterator[tuple[Box, list[Taps]]]:
    """Divide the target voxels into boxes, and yield each box with its taps.

    A box spans at most `limit` source voxels, unless it is a single target voxel. It never spans a chunk of
    the source that it does not need.
    """
    waiting = [tuple(slice(0, len(along)) for along in taps)]
    while waiting:
        box = waiting.pop()
        box_taps = [along[part] for along, part in zip(taps, box, strict=True)]
        cut = _where_to_cut(box_taps, limit, chunks)
        if cut is None:
            yield box, box_taps
            continue
        axis, offset = cut
        middle = box[axis].start + offset
        for half in (slice(middle, box[axis].stop), slice(box[axis].start, middle)):
            waiting.append((*box[:axis], half, *box[axis + 1 :]))


def _where_to_cut(taps: Sequence[Taps], limit: int, chunks: Sequence[int] | None) -> tuple[int, int] | None:
    """Return the axis and the target voxel at which to cut a box in two, or None to leave it whole."""
    for axis, chunk in enumerate(chunks or ()):
        first_chunk = taps[axis].first // chunk
        last_chunk = (taps[axis].stop - 1) // chunk
        before_unused_chunk = np.flatnonzero(first_chunk[1:] > last_chunk[:-1] + 1)
        if len(before_unused_chunk):
            return axis, int(before_unused_chunk[len(before_unused_chunk) // 2]) + 1
    divisible = [axis for axis, along in enumerate(taps) if len(along) > 1]
    if _voxels_spanned(taps) <= limit or not divisible:
        return None

    def chunks_spanned(axis: int) -> float:
        return taps[axis].span_length / (chunks[axis] if chunks else 1)

    axis = max(divisible, key=chunks_spanned)
    return axis, len(taps[axis]) // 2


def _split_source(taps: list[Taps], limit: int) -> Iterator[list[Taps]]:
    """Divide the taps of a single target voxel into parts that span at most `limit` source voxels."""
    if _voxels_spanned(taps) <= limit:
        yield taps
        return
    longest = max(range(len(taps)), key=lambda axis: taps[axis].span_length)
    for half in taps[longest].halves():
        yield from _split_source([*taps[:longest], half, *taps[longest + 1 :]], limit)


def _voxels_spanned(taps: Sequence[Taps]) -> int:
    return math.prod(along.span_length for along in taps)


def _nearest_of_two(taps: Taps) -> NDArray[Any]:
    """Return the nearer of the two source voxels between which each target voxel is interpolated."""
    second_is_nearer = taps.weights[:, 0] <= 0.5
    return taps.first + second_is_nearer
