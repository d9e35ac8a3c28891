"""Padding a block's planes so that the network of Cellpose 3 pools them as it would the whole volume.

Cellpose centres each plane in a margin of zeros, so its pooling grid would shift from block to block,
and with it the fate of doubtful cells. Where the volume goes on, the margin is also wasted work.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

_POOLED = 8  # pixels that the network's deepest layer takes as one


@dataclass(frozen=True)
class Span:
    """A block along one axis of a volume, and the factor by which Cellpose resizes that axis."""

    part: slice
    whole: int
    zoom: float

    def pads(self, length: int, usual: tuple[int, int]) -> tuple[int, int]:
        """Before and after the `length` resized pixels, given the pads of the whole axis."""
        before = (round(self.part.start * self.zoom) + usual[0]) % _POOLED if self.part.start else usual[0]
        after = usual[1] if self.part.stop == self.whole else 0
        return before, after + -(before + length + after) % _POOLED


# The spans of the rows and columns of each set of planes that Cellpose will pad, in its order.
_VIEWS: ContextVar[Iterator[tuple[Span, ...]] | None] = ContextVar("views", default=None)


@contextmanager
def padded_as_whole(spans: Sequence[Span]) -> Iterator[None]:
    """Around one `eval`: with two spans of planes, with three in 3D."""
    _hook()
    token = _VIEWS.set(reversed(list(itertools.combinations(spans, 2))))
    try:
        yield
    finally:
        _VIEWS.reset(token)


@functools.cache
def _hook() -> None:
    """Cellpose has no option for this. Outside `padded_as_whole`, its function is unchanged."""
    from cellpose import transforms

    usual = transforms.get_pad_yx

    @functools.wraps(usual)
    def get_pad_yx(*lengths: int, **options: Any) -> Any:
        if (views := _VIEWS.get()) is None:
            return usual(*lengths, **options)
        rows, columns = next(views)
        whole = usual(int(rows.whole * rows.zoom), int(columns.whole * columns.zoom))
        return (*rows.pads(lengths[0], whole[:2]), *columns.pads(lengths[1], whole[2:]))

    transforms.get_pad_yx = get_pad_yx
