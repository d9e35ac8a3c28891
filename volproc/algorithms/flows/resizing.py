"""Resizing any box of a volume linearly, with the result that OpenCV gives the whole volume."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.boxes import Box, box_within, shape_of
from volproc.algorithms.resampling.taps import Taps, taps_for

# Returns the voxels of a box, with a leading axis of channels.
BoxReader = Callable[[Box], NDArray[np.float32]]

_PIECE_VOXELS = 2**23  # at most this many voxels are read at once


class Resizer:
    """Resizes a volume of `shape` to `new_shape`, such that the outer faces of the two coincide."""

    def __init__(self, shape: tuple[int, ...], new_shape: tuple[int, ...]) -> None:
        self.is_identity = shape == new_shape
        self._taps = [_linear_taps(*lengths) for lengths in zip(shape, new_shape, strict=True)]

    def source_span(self, axis: int, part: slice) -> slice:
        """Return the voxels of the original along `axis` that make `part` of the resized volume."""
        return self._taps[axis][part].span

    def source_box(self, box: Box) -> Box:
        """Return the voxels of the original that make a box of the resized volume."""
        return tuple(self.source_span(axis, part) for axis, part in enumerate(box))

    def read(self, read_source: BoxReader, box: Box) -> NDArray[np.float32]:
        """Return a box of the resized volume. The original is read in pieces, as it may be far larger."""
        first, *others = self._pieces(box)
        data = self._read_piece(read_source, first)
        if not others:
            return data
        result = np.empty((len(data), *shape_of(box)), np.float32)
        result[(..., *box_within(first, box))] = data
        for piece in others:
            result[(..., *box_within(piece, box))] = self._read_piece(read_source, piece)
        return result

    def _pieces(self, box: Box) -> list[Box]:
        """Halve a box along its longest side, until the original of each piece is small enough."""
        source_shape = shape_of(self.source_box(box))
        divisible = [axis for axis, length in enumerate(shape_of(box)) if length > 1]
        if math.prod(source_shape) <= _PIECE_VOXELS or not divisible:
            return [box]
        axis = max(divisible, key=source_shape.__getitem__)
        part = box[axis]
        middle = (part.start + part.stop) // 2
        halves = slice(part.start, middle), slice(middle, part.stop)
        return [piece for half in halves for piece in self._pieces((*box[:axis], half, *box[axis + 1 :]))]

    def _read_piece(self, read_source: BoxReader, box: Box) -> NDArray[np.float32]:
        data = read_source(self.source_box(box))
        if self.is_identity:
            return data
        from volproc.algorithms.resampling.tap_kernels import weigh

        z, y, x = (_for_kernel(taps[part]) for taps, part in zip(self._taps, box, strict=True))
        resized = np.empty((len(data), *shape_of(box)), np.float32)
        for channel, resized_channel in zip(data, resized, strict=True):
            weigh(np.ascontiguousarray(channel), z, y, x, False, resized_channel)
        return resized


def _linear_taps(length: int, new_length: int) -> Taps:
    width = length / new_length
    centres = (np.arange(new_length) + 0.5) * width - 0.5
    return taps_for("linear", centres, width, length)


def _for_kernel(taps: Taps) -> Any:
    taps = taps.relative_to_span()
    return taps.first.astype(np.uint32), taps.stop.astype(np.uint32), np.ascontiguousarray(taps.weights)
