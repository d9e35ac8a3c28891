"""tensorstore's downsampling, for arrays in memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorstore as ts
from numpy.typing import NDArray


def reduce_windows(data: NDArray[Any], factors: Sequence[int], method: Any) -> NDArray[Any]:
    """The mean, mode, max or min of each window of integers. Windows at the far edges may be short.

    Means are exact and round half to even; of several modes, the smallest wins.
    """
    windows = [*(1,) * (data.ndim - len(factors)), *factors]
    return ts.downsample(ts.array(data, copy=False), windows, method).read(order="C").result()
