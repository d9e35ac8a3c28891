"""Padding a block's planes so that the network of Cellpose 3 pools them as it would the whole volume.

Cellpose centres each plane in a margin of zeros whose width depends on the plane's size. So its pooling grid
would shift from block to block, and doubtful cells would come and go with it. Where the volume continues
beyond the block, the margin is also wasted work.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

_POOLING = 8  # the network's deepest layer takes this many pixels as one
_REPLACING = threading.Lock()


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


@contextmanager
def padded_as_whole_volume(spans: Sequence[AxisSpan]) -> Iterator[None]:
    """Change Cellpose's padding for one call of `eval`. Give two spans for planes, and three for `do_3D`.

    Cellpose has no option for that, so its function is replaced until the call ends.
    """
    if all(span.part == slice(0, span.volume_length) for span in spans):
        yield
        return
    from cellpose import transforms

    planes = list(itertools.combinations(spans, 2))  # zy, zx, yx; Cellpose takes them in reverse
    caller = threading.get_ident()

    def get_pad_yx(*lengths: int, **options: Any) -> Any:
        if threading.get_ident() != caller:
            return original(*lengths, **options)
        rows, columns = planes.pop()
        volume_height = int(rows.volume_length * rows.zoom)
        volume_width = int(columns.volume_length * columns.zoom)
        top, bottom, left, right = original(volume_height, volume_width)
        return (*rows.padding(lengths[0], (top, bottom)), *columns.padding(lengths[1], (left, right)))

    with _REPLACING:
        original = transforms.get_pad_yx
        with mock.patch.object(transforms, "get_pad_yx", get_pad_yx):
            yield
