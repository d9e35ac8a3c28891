"""Indexing a volume as numpy indexes an array."""

from __future__ import annotations

from typing import Any

import numpy as np

from volproc.algorithms.boxes import Box


def split_index(key: Any, shape: tuple[int, ...]) -> tuple[Box, tuple[slice | int, ...]]:
    """Split an index of integers and slices into the box to read, and an index into that box."""
    box: list[slice] = []
    index_into_box: list[slice | int] = []
    for part, length in zip(_one_for_each_axis(key, len(shape)), shape, strict=True):
        if not isinstance(part, slice | int | np.integer):
            raise IndexError(f"a volume takes integers and slices as indices, not {part!r}")
        picked = range(length)[part]
        if isinstance(picked, range):
            box.append(_covering_slice(picked))
            index_into_box.append(slice(None, None, picked.step))
        else:
            box.append(slice(picked, picked + 1))
            index_into_box.append(0)
    return tuple(box), tuple(index_into_box)


def _one_for_each_axis(key: Any, ndim: int) -> list[Any]:
    """Put whole slices in place of `...`, or at the end."""
    parts = list(key) if isinstance(key, tuple) else [key]
    ellipses = [position for position, part in enumerate(parts) if part is Ellipsis]
    gap = ellipses[0] if ellipses else len(parts)
    before = parts[:gap]
    after = parts[gap + 1 :]
    given = len(before) + len(after)
    if given > ndim:
        raise IndexError(f"{given} indices for a volume of {ndim} axes")
    return before + [slice(None)] * (ndim - given) + after


def _covering_slice(picked: range) -> slice:
    """Return the shortest slice with step 1 that holds all of `picked`."""
    if not picked:
        return slice(0, 0)
    low, high = sorted((picked[0], picked[-1]))
    return slice(low, high + 1)
