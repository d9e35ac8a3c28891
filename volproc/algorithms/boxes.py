"""Boxes of voxels. A `Box` indexes an array; a funlib `Roi` is the same region, for arithmetic."""

from __future__ import annotations

from collections.abc import Sequence

from funlib.geometry import Roi

Box = tuple[slice, ...]  # one slice for each axis, each with a start, a stop and step 1


def box_of(roi: Roi) -> Box:
    return tuple(map(slice, roi.begin, roi.end))


def roi_of(box: Sequence[slice]) -> Roi:
    return Roi([part.start for part in box], shape_of(box))


def shape_of(box: Sequence[slice]) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in box)
