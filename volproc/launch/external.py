"""Workers that the user starts."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class External:
    """Start no workers, and wait for those that you start with the command `volproc worker OUT`.

    Pass it as `workers` to `volproc.run`. Workers may join before or during the run, in any number. Those on
    other hosts need a MongoDB database, and must see the same files as the driver.

    Examples
    --------
    >>> import numpy as np
    >>> import volproc as vp
    >>> copy = vp.convert(np.ones((8, 8), np.uint8), "copy.zarr")
    >>> workers = vp.External()

    This call waits until `volproc worker copy.zarr`, in another terminal, has done the work:

    >>> vp.run(copy, workers=workers)  # doctest: +SKIP
    """
