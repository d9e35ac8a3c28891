"""Drawing a plane of an image with its objects outlined. A picture is an RGB array of (rows, columns, 3)."""

from __future__ import annotations

import colorsys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

DISPLAY_PERCENTILES = (0.5, 99.8)  # the intensities that are shown as black and as white, by default

# Close ids are often neighbours. Stepping round the hues by the golden ratio gives them distant colours.
_GOLDEN_RATIO = 0.618034
_HUES = [number * _GOLDEN_RATIO % 1 for number in range(251)]
_COLOURS = np.array([colorsys.hsv_to_rgb(hue, s=0.75, v=255) for hue in _HUES], np.float32)


def grey(plane: NDArray[Any], limits: Sequence[float] | None = None) -> NDArray[np.uint8]:
    """Return a plane as a grey picture, in which the two intensities in `limits` are black and white.

    By default, the limits span nearly all of the plane's values.
    """
    finite = plane[np.isfinite(plane)].astype(np.float64)
    if limits is None:
        limits = np.percentile(finite, DISPLAY_PERCENTILES) if finite.size else (0, 1)
    black, white = limits
    if not black < white:
        black = finite.min(initial=0)
        white = finite.max(initial=0)
    span = 1 if white == black else white - black
    lightness = np.nan_to_num((plane.astype(np.float64) - black) / span).clip(0, 1)
    levels = (255 * lightness).round().astype(np.uint8)
    return np.repeat(levels[..., None], 3, axis=-1)


def outlined(picture: NDArray[np.uint8], labels: NDArray[Any], tint: float = 0.2) -> NDArray[np.uint8]:
    """Return `picture` with each object of `labels`, a plane of the same size, outlined in its own colour.

    `tint` is the opacity of that colour inside the outline.
    """
    padded = np.pad(labels, 1, mode="edge")
    is_outline = np.zeros(labels.shape, bool)
    for neighbour in (padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]):
        is_outline |= neighbour != labels
    opacity = np.where(is_outline, 1, tint)
    opacity = np.where(labels != 0, opacity, 0)[..., None]
    colour_numbers = (labels.astype(np.uint64) % np.uint64(len(_COLOURS))).astype(np.intp)
    blended = picture * (1 - opacity) + _COLOURS[colour_numbers] * opacity
    return blended.round().astype(np.uint8)


def zoomed(plane: NDArray[Any], zoom: Sequence[float]) -> NDArray[Any]:
    """Return a plane or a picture scaled by one factor for each axis, by repeating or skipping pixels.

    Zoom before calling `outlined`, so that the outlines stay thin.
    """
    for axis, factor in enumerate(zoom):
        length = plane.shape[axis]
        new_length = max(round(length * factor), 1)
        under_each_centre = (2 * np.arange(new_length) + 1) * length // (2 * new_length)
        plane = plane.take(under_each_centre, axis)
    return plane
