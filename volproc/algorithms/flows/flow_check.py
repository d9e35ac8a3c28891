"""Cellpose's check of the objects in a plane. Importing this module loads numba.

Heat spreads from the centre of an object, and its gradient gives the flows that an object of this shape
should have. The *flow error* is the mean squared difference from the flows that the network gave.

The two versions of Cellpose differ in three details:

| | Cellpose 3 on a CPU | Cellpose 4 |
|---|---|---|
| The centre is the pixel nearest to | the mean position | the rounded mean position |
| Heat spreads for a time set by | the object's extent | the longest extent in the plane |
| Beyond the outline, the gradient sees | no heat | the heat of the neighbouring object |
"""

from __future__ import annotations

import numba
import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.flows.paths import FLOW_LENGTH


@numba.njit(cache=True, nogil=True)
def flow_errors(
    labels: NDArray[np.uint32],
    flows: NDArray[np.float32],
    ids: NDArray[np.int64],
    boxes: NDArray[np.int64],
    version: int,
    longest_extent: int,
) -> NDArray[np.float64]:
    """Return the flow error of each of the objects `ids` in a plane.

    `boxes` has the begin and end of each, as (n, 2, 2). An extent is a box's height plus
    its width. Only version 4 uses `longest_extent`.
    """
    heat = np.zeros((labels.shape[0] + 2, labels.shape[1] + 2))  # with a margin of one
    errors = np.empty(len(ids))
    for number, label in enumerate(ids):
        top, left, bottom, right = boxes[number].ravel()
        inside = labels[top:bottom, left:right] == label
        if version == 3:
            own_heat = _spread_heat(inside, False, 2 * (bottom - top + right - left + 4))
            errors[number] = _error(own_heat, inside, flows[:, top:bottom, left:right])
        else:
            heat[top : bottom + 2, left : right + 2] += _spread_heat(inside, True, 2 * (longest_extent + 2))
    if version != 3:
        for number, label in enumerate(ids):
            top, left, bottom, right = boxes[number].ravel()
            inside = labels[top:bottom, left:right] == label
            shared_heat = heat[top : bottom + 2, left : right + 2].copy()
            errors[number] = _error(shared_heat, inside, flows[:, top:bottom, left:right])
    return errors


@numba.njit(cache=True, nogil=True)
def _spread_heat(inside: NDArray[np.bool_], rounds_mean: bool, steps: int) -> NDArray[np.float64]:
    """Return the heat in an object, with a margin of one pixel."""
    height, width = inside.shape
    stride = width + 2
    rows, columns = np.nonzero(inside)
    if rounds_mean:
        distances = (rows - np.rint(rows.mean())) ** 2 + (columns - np.rint(columns.mean())) ** 2
    else:
        distances = (rows + 1 - (rows + 1).mean()) ** 2 + (columns + 1 - (columns + 1).mean()) ** 2
    pixels = (rows + 1) * stride + columns + 1
    centre = pixels[distances.argmin()]

    # One long loop over the raveled box lets the compiler use vector instructions.
    ninths = np.zeros((height + 2) * stride)
    ninths[pixels] = 1 / 9
    heat = np.zeros_like(ninths)
    spread = np.zeros_like(ninths)
    for _ in range(steps):
        heat[centre] += 1
        above, level, below = heat, heat[stride:], heat[2 * stride :]
        weights, out = ninths[stride + 1 :], spread[stride + 1 :]
        for at in range(height * stride - 2):
            cross = level[at + 1] + above[at + 1] + below[at + 1] + level[at] + level[at + 2]
            out[at] = weights[at] * (cross + above[at] + above[at + 2] + below[at] + below[at + 2])
        heat, spread = spread, heat
    return heat.reshape(height + 2, stride)


@numba.njit(cache=True, nogil=True)
def _error(heat: NDArray[np.float64], inside: NDArray[np.bool_], flows: NDArray[np.float32]) -> float:
    total = 0.0
    for y, x in np.ndindex(inside.shape):
        if inside[y, x]:
            dy = heat[y + 2, x + 1] - heat[y, x + 1]
            dx = heat[y + 1, x + 2] - heat[y + 1, x]
            length = 1e-60 + np.sqrt(dy**2 + dx**2)  # Cellpose's guard against a length of 0
            total += (dy / length - flows[0, y, x] / FLOW_LENGTH) ** 2
            total += (dx / length - flows[1, y, x] / FLOW_LENGTH) ** 2
    return total / np.count_nonzero(inside)
