"""The one compiled loop. It has a module of its own because numba is slow to import."""

from __future__ import annotations

from typing import Any

import numba
from numpy.typing import NDArray


@numba.njit(cache=True, nogil=True)
def trilinear(
    data: NDArray[Any],
    begin: NDArray[Any],
    zs: NDArray[Any],
    ys: NDArray[Any],
    xs: NDArray[Any],
    out: NDArray[Any],
) -> None:
    """Interpolate `data`, whose first voxel is at `begin`, at points that lie within it."""
    for n in range(len(out)):
        z, y, x = int(zs[n]), int(ys[n]), int(xs[n])
        # The fractions come before `begin` is taken off, so that they round alike in every block.
        fz, fy, fx = zs[n] - z, ys[n] - y, xs[n] - x
        z, y, x = z - begin[0], y - begin[1], x - begin[2]
        z1, y1, x1 = z + (fz > 0), y + (fy > 0), x + (fx > 0)
        a = data[z, y, x] * (1 - fx) + data[z, y, x1] * fx
        b = data[z, y1, x] * (1 - fx) + data[z, y1, x1] * fx
        c = data[z1, y, x] * (1 - fx) + data[z1, y, x1] * fx
        d = data[z1, y1, x] * (1 - fx) + data[z1, y1, x1] * fx
        out[n] = (a * (1 - fy) + b * fy) * (1 - fz) + (c * (1 - fy) + d * fy) * fz
