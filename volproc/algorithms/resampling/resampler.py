"""Voxels on one grid from voxels on another, in bounded memory however much finer the source is.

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
from volproc.algorithms.resampling.taps import Taps, taps_for
from volproc.algorithms.runs import ranked

AVERAGING = ("linear", "mean", "gaussian")
PIECE_VOXELS = 2**24
Read = Callable[[Box], NDArray[Any]]


class Resampler:
    """Applies taps to a source that `read` hands out box by box.

    `dtype` is that of the result: the source's, or float64 to keep averages unrounded.
    `nans` counts the NaNs met, each once over all the parts of one set of taps.
    `shortcut` makes the target voxels from the span of their taps, where the caller knows a quicker way.
    """

    def __init__(
        self,
        read: Read,
        method: str,
        dtype: np.dtype[Any],
        *,
        channels: int = 1,
        chunks: Sequence[int] | None = None,
        shortcut: Callable[[NDArray[Any]], NDArray[Any]] | None = None,
        limit: int = PIECE_VOXELS,
    ) -> None:
        self._read, self._method, self._dtype = read, method, dtype
        self._channels, self._chunks, self._shortcut = channels, chunks, shortcut
        # Ranking values takes several times their size.
        self._limit = max(limit // channels // (4 if method == "mode" else 1), 1)
        self.nans = 0

    def __call__(self, taps: Sequence[Taps]) -> NDArray[Any]:
        out = np.empty((self._channels, *map(len, taps)), self._dtype)
        for box, part in _pieces(taps, self._limit, self._chunks):
            piece = self._piece(part) if _size(part) <= self._limit else self._voxel(part)
            if piece.shape == out.shape:
                return piece.astype(self._dtype, copy=False)
            out[(..., *box)] = piece
        return out

    def _fetch(self, taps: Sequence[Taps]) -> tuple[NDArray[Any], list[Taps], NDArray[np.bool_] | None]:
        """The span of `taps`, the taps within it, and where it is NaN if anywhere."""
        data, local = self._read(tuple(axis.span for axis in taps)), [axis.local() for axis in taps]
        if data.dtype.kind != "f" or not (missing := np.isnan(data)).any():
            return data, local, None
        self.nans += int(np.count_nonzero(_take(missing, [axis.owned() for axis in local])))
        return data, local, missing

    def _piece(self, taps: Sequence[Taps]) -> NDArray[Any]:
        data, taps, missing = self._fetch(taps)
        if all((axis.stop - axis.first == 1).all() for axis in taps):
            return _take(data, [axis.first for axis in taps])
        if self._shortcut is not None:
            return self._shortcut(data)
        if self._method == "mode":
            return np.stack([_mode(channel, taps) for channel in data])
        if self._method not in AVERAGING:
            return _extreme(data, taps, self._method)
        if missing is None:
            return _weigh(data, taps, self._dtype)
        total, weight = _sums(data, taps, missing)
        if self._method == "linear":  # a hole keeps its size, where filling it would invent values
            weight[_take(missing, [axis.first + (axis.weights[:, 0] <= 0.5) for axis in taps])] = 0
        return _quotient(total, weight)

    def _voxel(self, taps: Sequence[Taps]) -> NDArray[Any]:
        """One target voxel whose source voxels do not fit in memory together."""
        parts = map(self._fetch, _shares(list(taps), self._limit))
        if self._method == "mode":
            return _streamed_mode(parts).reshape(-1, *map(len, taps))
        if self._method not in AVERAGING:
            extremes = (_extreme(data, local, self._method) for data, local, _ in parts)
            return functools.reduce(_PICK[self._method], extremes)
        total, weight = functools.reduce(np.add, (np.stack(_sums(*part)) for part in parts))
        return _rounded(_quotient(total, weight), self._dtype)


def _pieces(
    taps: Sequence[Taps], limit: int, chunks: Sequence[int] | None
) -> Iterator[tuple[Box, list[Taps]]]:
    """Boxes of target voxels, with their taps, that span at most `limit` source voxels or are one voxel.

    None spans a chunk of the source that it does not need.
    """
    waiting = [tuple(slice(0, len(axis)) for axis in taps)]
    while waiting:
        box = waiting.pop()
        part = [axis[span] for axis, span in zip(taps, box, strict=True)]
        cut = _cut(part, limit, chunks)
        if cut is None:
            yield box, part
            continue
        axis, at = cut[0], box[cut[0]].start + cut[1]
        for half in (slice(at, box[axis].stop), slice(box[axis].start, at)):
            waiting.append((*box[:axis], half, *box[axis + 1 :]))


def _cut(taps: Sequence[Taps], limit: int, chunks: Sequence[int] | None) -> tuple[int, int] | None:
    """The axis along which to divide a box, and the target voxel at which."""
    for index, (axis, chunk) in enumerate(zip(taps, chunks or (), strict=False)):
        gaps = np.flatnonzero(axis.first[1:] // chunk > (axis.stop[:-1] - 1) // chunk + 1)
        if len(gaps):
            return index, int(gaps[len(gaps) // 2]) + 1
    long = [index for index, axis in enumerate(taps) if len(axis) > 1]
    if _size(taps) <= limit or not long:
        return None
    index = max(long, key=lambda a: _size([taps[a]]) / (chunks[a] if chunks else 1))
    return index, len(taps[index]) // 2


def _shares(taps: list[Taps], limit: int) -> Iterator[list[Taps]]:
    if _size(taps) <= limit:
        yield taps
        return
    index = max(range(len(taps)), key=lambda a: _size([taps[a]]))
    for half in taps[index].halves():
        yield from _shares([*taps[:index], half, *taps[index + 1 :]], limit)


def _size(taps: Sequence[Taps]) -> int:
    return math.prod(axis.span.stop - axis.span.start for axis in taps)


def _take(data: NDArray[Any], picks: Sequence[NDArray[np.int64]]) -> NDArray[Any]:
    for axis, pick in enumerate(picks, 1):
        if not np.array_equal(pick, np.arange(data.shape[axis])):
            data = data.take(pick, axis)
    return data


_PICK: dict[str, Any] = {"max": np.fmax, "min": np.fmin}


def _extreme(data: NDArray[Any], taps: Sequence[Taps], method: str) -> NDArray[Any]:
    for index, axis in enumerate(taps, 1):
        found = data.take(axis.first, index)
        for tap in range(1, int((axis.stop - axis.first).max())):
            _PICK[method](found, data.take(np.minimum(axis.first + tap, axis.stop - 1), index), out=found)
        data = found
    return data


def _kernel_axes(taps: Sequence[Taps]) -> list[Any]:
    padded = [taps_for("nearest", np.zeros(1), 1, 1), *taps][-3:]
    return [(a.first.astype(np.uint32), a.stop.astype(np.uint32), a.weights.copy()) for a in padded]


def _as_3d(data: NDArray[Any]) -> NDArray[Any]:
    return data.reshape(-1, *data.shape[-2:])


def _weigh(data: NDArray[Any], taps: Sequence[Taps], dtype: np.dtype[Any]) -> NDArray[Any]:
    from volproc.algorithms.resampling.tap_kernels import weigh

    if dtype.name in ("bool", "float16", "int64", "uint64"):  # which the kernel cannot store, or not safely
        return _rounded(_weigh(data, taps, np.dtype(float)), dtype)
    if data.dtype.name in ("bool", "float16"):
        data = data.astype(np.float32)
    out, axes = np.empty((len(data), *map(len, taps)), dtype), _kernel_axes(taps)
    for channel, result in zip(np.require(data, requirements=["C", "W"]), out, strict=True):
        weigh(_as_3d(channel), axes[0], axes[1], axes[2], dtype.kind != "f", _as_3d(result))
    return out


def _sums(
    data: NDArray[Any], taps: Sequence[Taps], missing: NDArray[np.bool_] | None
) -> tuple[NDArray[Any], NDArray[Any]]:
    """The weighted sum of the values that are not NaN, and the sum of their weights."""
    if missing is None:
        total = _weigh(data, taps, np.dtype(float))
        shares = [axis.weights[0, : axis.stop[0] - axis.first[0]].sum() for axis in taps]
        return total, np.full_like(total, math.prod(shares))
    present = (~missing).astype(data.dtype)
    return _weigh(np.where(missing, 0, data), taps, np.dtype(float)), _weigh(present, taps, np.dtype(float))


def _quotient(total: NDArray[Any], weight: NDArray[Any]) -> NDArray[Any]:
    return np.divide(total, weight, out=np.full_like(total, np.nan), where=weight > 0)


def _rounded(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    if dtype.kind == "f":
        return values.astype(dtype, copy=False)
    if dtype.kind != "b":  # as a float, the largest 64-bit integer is one too large
        values = np.minimum(values, np.nextafter(float(np.iinfo(dtype).max), 0))
    return np.rint(values).astype(dtype)


def _mode(data: NDArray[Any], taps: Sequence[Taps]) -> NDArray[Any]:
    from volproc.algorithms.resampling.tap_kernels import vote

    values, ranks = ranked(data)
    winners, axes = np.empty(tuple(map(len, taps)), np.int32), _kernel_axes(taps)
    vote(_as_3d(ranks), int((values == values).sum()), axes[0], axes[1], axes[2], _as_3d(winners))
    return values[winners]


def _streamed_mode(parts: Iterator[tuple[NDArray[Any], list[Taps], Any]]) -> NDArray[Any]:
    from volproc.algorithms.resampling.tap_kernels import TIE

    tallies: dict[int, tuple[NDArray[Any], NDArray[Any]]] = {}
    for data, taps, _ in parts:
        weights = functools.reduce(np.multiply.outer, [axis.weights[0, : axis.stop[0]] for axis in taps])
        for channel, voxels in enumerate(data):
            values, ranks = ranked(voxels)
            tally: NDArray[Any] = np.bincount(ranks.ravel(), weights.ravel())
            if channel in tallies:
                values, places = np.unique(np.append(tallies[channel][0], values), return_inverse=True)
                tally = np.bincount(places, np.append(tallies[channel][1], tally))
            tallies[channel] = values, np.where(values == values, tally, 0)
    return np.array([values[np.argmax(tally >= tally.max() * TIE)] for values, tally in tallies.values()])
