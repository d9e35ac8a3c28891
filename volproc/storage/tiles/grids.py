"""Each tile's layer, row and column on a grid, from `grid=` or from the tiles' names.

These grid indices are an array of shape (n, 3), with the axes z, y and x.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc import checks
from volproc.errors import InputError

# The ways in which names label z, y and x, as regular expressions. They are tried in this order.
_AXIS_LABELS = (("z", "y", "x"), ("z", "row|r", "column|col|c"))
_COORDINATE_STEP = 10  # numbers in names that are all this far apart are stage coordinates, not indices
_MAX_STEPS_PER_TILE = 1000  # names that imply more grid positions for each tile describe no grid


def indices_from_grid(grid: Any, count: int) -> NDArray[Any]:
    """Return the grid indices of `count` tiles.

    `grid` is a shape that the tiles fill row by row, or nested lists of the tiles' numbers.
    """
    if isinstance(grid, np.ndarray):
        grid = grid.tolist()
    if not isinstance(grid, list | tuple) or not grid:
        raise InputError(f"grid must be (rows, columns) or a nested list of tile indices, not {grid!r}")
    if _is_list(grid[0]):
        return _indices_from_lists(grid, count)
    return _indices_from_shape(grid, count)


def indices_from_names(paths: Sequence[str | None]) -> NDArray[Any] | None:
    """Return the grid indices in names like tile_X_0001_Y_0000 or img_r02_c03, or None for other names.

    Several tiles may have the same indices; see `check_distinct`.
    """
    for labels in _AXIS_LABELS:
        z, y, x = (_numbers_after(label, paths) for label in labels)
        if y is None or x is None:
            continue
        if z is None:
            z = [0] * len(paths)
        return np.stack([_numbers_to_indices(numbers) for numbers in (z, y, x)], axis=1)
    return None


def _indices_from_shape(grid: Sequence[Any], count: int) -> NDArray[Any]:
    shape = tuple(checks.whole("grid", length, 1) for length in grid)
    if len(shape) not in (2, 3):
        raise InputError(f"grid must be (rows, columns) or (layers, rows, columns), not {shape}")
    if math.prod(shape) != count:
        raise InputError(f"grid {shape} holds {math.prod(shape)} tiles, but there are {count}")
    if len(shape) == 2:
        shape = (1, *shape)
    return np.array(list(np.ndindex(*shape)))


def _indices_from_lists(grid: Sequence[Any], count: int) -> NDArray[Any]:
    """Return the grid indices for a list of rows, or a list of layers of rows. None or -1 is a gap."""
    has_layers = len(grid[0]) > 0 and _is_list(grid[0][0])
    layers = grid if has_layers else [grid]
    if not all(_is_list(layer) and all(map(_is_list, layer)) for layer in layers):
        raise InputError("each row of a nested grid must be a list of tile indices, with None for a gap")
    indices: dict[int, tuple[int, int, int]] = {}
    for z, layer in enumerate(layers):
        for y, row in enumerate(layer):
            for x, entry in enumerate(row):
                tile = -1 if entry is None else checks.whole("a tile's index in grid", entry, -1)
                if tile == -1:
                    continue
                if tile >= count or tile in indices:
                    raise InputError(f"grid names tile {tile}, but must name each of 0 to {count - 1} once")
                indices[tile] = z, y, x
    missing = set(range(count)) - indices.keys()
    if missing:
        raise InputError(f"grid leaves out tile {min(missing)}; it must name each of 0 to {count - 1} once")
    return np.array([indices[tile] for tile in range(count)])


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | range | np.ndarray)


def _numbers_after(label: str, paths: Sequence[str | None]) -> list[int] | None:
    """Return the number that follows `label` in each path, or None if some path has none.

    If the label occurs several times, as x does in 20x_1_X3_Y4, the last number that varies is taken.
    """
    pattern = re.compile(rf"(?<![a-z])(?:{label})([_ =]?)(-?\d{{1,12}})", re.I)
    # The folder above counts as part of the name, since a tile may be an image inside a container.
    names = ["/".join((path or "").split("/")[-2:]) for path in paths]
    # Each occurrence, counted from the end of the names, has a (separator, number) for every tile.
    occurrences = list(zip(*(reversed(pattern.findall(name)) for name in names), strict=False))
    if not occurrences:
        return None
    varying = [occurrence for occurrence in occurrences if len(set(occurrence)) > 1]
    chosen = varying[0] if varying else occurrences[0]
    numbers = [int(number) for _, number in chosen]
    # A dash that every name has, as in, is a separator. In X-1 beside X0, it is a minus.
    if all(not separator and number.startswith("-") for separator, number in chosen):
        return [abs(number) for number in numbers]
    return numbers


def _numbers_to_indices(numbers: list[int]) -> NDArray[Any]:
    """Return indices from 0 for the numbers of one axis. A missing row or column leaves a gap."""
    distinct = np.unique(numbers)
    steps = np.diff(distinct)
    if len(steps) and steps.min() >= _COORDINATE_STEP:
        steps = np.round(steps / steps.min()).astype(int)
    if steps.sum() > _MAX_STEPS_PER_TILE * len(numbers):
        raise InputError(f"the numbers {distinct[0]} to {distinct[-1]} in the tiles' names fit no grid")
    index_of_distinct = np.concatenate([[0], steps.cumsum()])
    return index_of_distinct[np.searchsorted(distinct, numbers)]


def check_distinct(indices: NDArray[Any], paths: Sequence[str | None]) -> None:
    """Refuse two tiles with the same grid indices."""
    path_at: dict[tuple[int, ...], str | None] = {}
    for path, index in zip(paths, map(tuple, indices), strict=True):
        if index in path_at:
            raise InputError(
                f"by their names, {path_at[index]} and {path} lie in one place; if they are channels or "
                "time points, pick one with a pattern such as 'tiles/*_ch0.tif'"
            )
        path_at[index] = path
