"""Changing an array's type without changing its values."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.errors import VolprocError


def cast_exactly(data: NDArray[Any], dtype: np.dtype[Any], *, copy: bool = True) -> NDArray[Any]:
    """Return `data` as `dtype`, in C order, or raise if that would change a value.

    The one change allowed is that a float is rounded to a narrower float.
    """
    if data.dtype.kind not in "biuf":
        raise VolprocError(f"got an array of {data.dtype}, but the output holds {dtype}")
    with np.errstate(invalid="ignore", over="ignore"):
        cast = data.astype(dtype, order="C", copy=copy)
        if data.dtype == dtype:
            return cast
        if data.dtype.kind == dtype.kind == "f":
            changed = np.isinf(cast) & np.isfinite(data)
        else:
            # Casting back is not enough: -1 becomes 255 as uint8, and then -1 again as int8.
            changed = (cast.astype(data.dtype) != data) | ((cast < 0) != (data < 0))
    if changed.any():
        raise VolprocError(
            f"the value {data[changed][0]} ({data.dtype}) does not fit the output's {dtype}; "
            "give dtype=, or round and clip in the function"
        )
    return cast
