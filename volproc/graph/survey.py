"""Surveys: finding out, before a stage begins, which of its blocks have any work.

A block has none if it lies outside the mask, or if its source has no stored chunk under it. The driver keeps
the answer in the stage's folder, so that the workers and later runs agree on it.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.boxes import Box
from volproc.storage.fs.atomic import replacing

_SURVEY_FILE = "wanted.npy"

Spans = Sequence[Sequence[slice]]  # for each spatial axis, the source voxels under each block along it


def store_survey(folder: Path, wanted: NDArray[np.bool_]) -> None:
    """Store for each block whether it has work."""
    with replacing(folder / _SURVEY_FILE) as file:
        np.save(file, wanted.ravel())


def surveyed(folder: Path) -> NDArray[np.bool_] | None:
    """Return what `store_survey` stored in `folder`, or None if nothing is stored."""
    path = folder / _SURVEY_FILE
    return np.load(path) if path.exists() else None


def blocks_touching(boxes: Iterable[Box], times: int, spans: Spans) -> NDArray[np.bool_]:
    """Return for each block whether one of `boxes` lies under it. A box has the time points first."""

    @functools.cache
    def blocks_along(axis: int, start: int, stop: int) -> slice:
        numbers = [
            number for number, span in enumerate(spans[axis]) if max(span.start, start) < min(span.stop, stop)
        ]
        return slice(numbers[0], numbers[-1] + 1) if numbers else slice(0)

    touched = np.zeros((times, *map(len, spans)), bool)
    for time_points, *parts in boxes:
        blocks = [blocks_along(axis, part.start, part.stop) for axis, part in enumerate(parts)]
        touched[(time_points, *blocks)] = True
    return touched.ravel()
