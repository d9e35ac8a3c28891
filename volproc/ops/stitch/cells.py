"""The cells of tiles on a grid: from `grid=`, or from their names. Cells are (n, 3): z, y, x."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc import checks
from volproc.errors import InputError

_SPELLINGS = (("z", "y", "x"), ("z", "row|r", "column|col|c"))
_COORDINATE_STEP = 10  # numbers in names that are all this far apart are stage coordinates, not indices


def cells_of_grid(grid: Any, count: int) -> NDArray[Any]:
    """`grid` is a shape that the tiles fill row by row, or nested lists of their indices."""
    grid = grid.tolist() if isinstance(grid, np.ndarray) else grid
    if not isinstance(grid, list | tuple) or not grid:
        raise InputError(f"grid must be (rows, columns) or a nested list of tile indices, not {grid!r}")
    if not _is_list(grid[0]):
        shape = [checks.whole("grid", n, 1) for n in grid]
        if len(shape) not in (2, 3):
            raise InputError(f"grid must be (rows, columns) or (layers, rows, columns), not {tuple(shape)}")
        if math.prod(shape) != count:
            raise InputError(f"grid {tuple(shape)} holds {math.prod(shape)} tiles, but there are {count}")
        return np.array(list(np.ndindex(*[1, *shape][-3:])))
    layers = grid if len(grid[0]) and _is_list(grid[0][0]) else [grid]
    if not all(_is_list(layer) and all(map(_is_list, layer)) for layer in layers):
        raise InputError("each row of a nested grid must be a list of tile indices, with None for a gap")
    cells: dict[int, tuple[int, int, int]] = {}
    for z, layer in enumerate(layers):
        for y, row in enumerate(layer):
            for x, entry in enumerate(row):
                if entry is None or (index := checks.whole("a tile's index in grid", entry, -1)) == -1:
                    continue
                if index >= count or index in cells:
                    raise InputError(f"grid names tile {index}, but must name each of 0 to {count - 1} once")
                cells[index] = z, y, x
    if missing := set(range(count)) - cells.keys():
        raise InputError(f"grid leaves out tile {min(missing)}; it must name each of 0 to {count - 1} once")
    return np.array([cells[index] for index in range(count)])


def cells_of_names(paths: Sequence[str | None]) -> NDArray[Any] | None:
    """From names like tile_X_0001_Y_0000 or img_r02_c03. None if the names are not of that kind."""
    for spellings in _SPELLINGS:
        found = [_numbers(paths, spelling) for spelling in spellings]
        if found[1] is None or found[2] is None:
            continue
        cells = np.stack([_indices(numbers or [0] * len(paths)) for numbers in found], 1)
        seen: dict[tuple[int, ...], str | None] = {}
        for path, cell in zip(paths, map(tuple, cells), strict=True):
            if cell in seen:
                raise InputError(
                    f"by their names, {seen[cell]} and {path} lie in one place; if they are channels or "
                    "time points, pick one with a pattern such as 'tiles/*_ch0.tif'"
                )
            seen[cell] = path
        return cells
    return None


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | range | np.ndarray)


def _numbers(paths: Sequence[str | None], spelling: str) -> list[int] | None:
    """Each tile's number on one axis. Of several in a name, as in 20x_1_X3_Y4, the last that varies."""
    pattern = re.compile(rf"(?<![a-z])(?:{spelling})([_ =]?)(-?\d{{1,12}})", re.I)
    # The folder above counts too, as for an image in a container.
    found = [pattern.findall("/".join((path or "").split("/")[-2:]))[::-1] for path in paths]
    if not (choices := list(zip(*found, strict=False))):
        return None
    picked = next((choice for choice in choices if len(set(choice)) > 1), choices[0])
    dashed = all(not gap and number.startswith("-") for gap, number in picked)  # X-1 beside X0 is negative
    return [abs(int(number)) if dashed else int(number) for _, number in picked]


def _indices(numbers: list[int]) -> NDArray[Any]:
    distinct = np.unique(numbers)
    step = np.diff(distinct).min() if len(distinct) > 1 else 1
    steps = np.round(np.diff(distinct) / (step if step >= _COORDINATE_STEP else 1)).astype(int)
    if steps.sum() > 1000 * len(numbers):
        raise InputError(f"the numbers {distinct[0]} to {distinct[-1]} in the tiles' names fit no grid")
    return np.concatenate([[0], steps.cumsum()])[np.searchsorted(distinct, numbers)]
