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


def box_within(inner: Box, outer: Box) -> Box:
    """Return `inner` counted from the start of `outer`, so that it indexes an array that covers `outer`."""
    return tuple(
        slice(part.start - origin.start, part.stop - origin.start)
        for part, origin in zip(inner, outer, strict=True)
    )


def grown(box: Box, margin: Sequence[int], shape: Sequence[int]) -> Box:
    """Return `box` with a margin on both sides of each axis, as far as a volume of `shape` reaches."""
    return tuple(
        slice(max(part.start - width, 0), min(part.stop + width, length))
        for part, width, length in zip(box, margin, shape, strict=True)
    )


def intersection(a: Box, b: Box) -> Box:
    """Return the voxels that two overlapping boxes share."""
    return tuple(
        slice(max(one.start, other.start), min(one.stop, other.stop)) for one, other in zip(a, b, strict=True)
    )


def whole_box(shape: Sequence[int]) -> Box:
    """Return the box of all voxels of a volume."""
    return tuple(slice(0, length) for length in shape)
