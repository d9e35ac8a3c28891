"""Pictures of a plane with its objects outlined."""

from __future__ import annotations

import colorsys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Steps of the golden ratio around the hues give close ids, which are often neighbours, distant colours.
_COLOURS = np.array([colorsys.hsv_to_rgb(i * 0.618034 % 1, 0.75, 255) for i in range(251)], np.float32)


def grey(plane: NDArray[Any], limits: Sequence[float] | None = None) -> NDArray[np.uint8]:
    """A plane as RGB, from black to white over `limits`; by default, over nearly all of its values."""
    finite = plane[np.isfinite(plane)].astype(np.float64)
    if limits is None:
        limits = np.percentile(finite, (0.5, 99.8)) if finite.size else (0, 1)
    low, high = limits if limits[0] < limits[1] else (finite.min(initial=0), finite.max(initial=0))
    light = np.nan_to_num((plane.astype(np.float64) - low) / (high - low or 1)).clip(0, 1)
    return np.repeat((255 * light).round().astype(np.uint8)[..., None], 3, axis=-1)


def outlined(picture: NDArray[np.uint8], labels: NDArray[Any], tint: float = 0.2) -> NDArray[np.uint8]:
    """An RGB picture with each object of a plane of the same size tinted and outlined in its own colour."""
    padded = np.pad(labels, 1, mode="edge")
    edge = np.zeros(labels.shape, bool)
    for neighbour in (padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]):
        edge |= neighbour != labels
    weight = (np.where(edge, 1, tint) * (labels != 0))[..., None]
    colour = _COLOURS[(labels.astype(np.uint64) % np.uint64(len(_COLOURS))).astype(np.intp)]
    return (picture * (1 - weight) + colour * weight).round().astype(np.uint8)


def zoomed(plane: NDArray[Any], zoom: Sequence[float]) -> NDArray[Any]:
    """A plane or picture with its rows and columns repeated or skipped. Zoom first, for thin outlines."""
    for axis, factor in enumerate(zoom):
        length = plane.shape[axis]
        count = max(round(length * factor), 1)
        plane = plane.take((2 * np.arange(count) + 1) * length // (2 * count), axis)
    return plane
