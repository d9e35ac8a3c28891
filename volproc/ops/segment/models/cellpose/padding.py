"""Padding a block's planes so that the network of Cellpose 3 pools them as it would the whole volume.

Cellpose centres each plane in a margin of zeros whose width depends on the plane's size. So its pooling grid
would shift from block to block, and doubtful cells would come and go with it. Where the volume continues
beyond the block, the margin is also wasted work.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

_POOLING = 8  # the network's deepest layer takes this many pixels as one


@dataclass(frozen=True)
class AxisSpan:
    """Where a block lies along one axis of the volume, and how Cellpose resizes that axis."""

    part: slice
    volume_length: int
    zoom: float

    def padding(self, length: int, volume_padding: tuple[int, int]) -> tuple[int, int]:
        """Return the padding before and after the block, which is `length` pixels long once resized.

        `volume_padding` is what Cellpose would put before and after the whole volume.
        """
        before, after = volume_padding
        if self.part.start > 0:
            before = (before + round(self.part.start * self.zoom)) % _POOLING
        if self.part.stop != self.volume_length:
            after = 0
        up_to_a_multiple = -(before + length + after) % _POOLING
        return before, after + up_to_a_multiple


# The spans of the rows and columns of each stack of planes that Cellpose is about to pad, in its order.
_PLANES: ContextVar[Iterator[tuple[AxisSpan, ...]] | None] = ContextVar("planes", default=None)


@contextmanager
def padded_as_whole_volume(spans: Sequence[AxisSpan]) -> Iterator[None]:
    """Change Cellpose's padding for one call of `eval`. Give two spans for planes, and three for `do_3D`."""
    _patch_cellpose()
    planes = list(itertools.combinations(spans, 2))  # zy, zx, yx; Cellpose takes them in reverse
    token = _PLANES.set(reversed(planes))
    try:
        yield
    finally:
        _PLANES.reset(token)


@functools.cache
def _patch_cellpose() -> None:
    """Replace the function with which Cellpose picks its padding, since it has no option for that.

    Outside `padded_as_whole_volume`, the replacement behaves as the original does.
    """
    from cellpose import transforms

    original = transforms.get_pad_yx

    @functools.wraps(original)
    def get_pad_yx(*lengths: int, **options: Any) -> Any:
        planes = _PLANES.get()
        if planes is None:
            return original(*lengths, **options)
        rows, columns = next(planes)
        volume_height = int(rows.volume_length * rows.zoom)
        volume_width = int(columns.volume_length * columns.zoom)
        top, bottom, left, right = original(volume_height, volume_width)
        return (*rows.padding(lengths[0], (top, bottom)), *columns.padding(lengths[1], (left, right)))

    transforms.get_pad_yx = get_pad_yx
