"""The exceptions that volproc raises."""

from __future__ import annotations

from typing import Any


class VolprocError(Exception):
    """The base of every error that volproc raises.

    Examples
    --------
    >>> import volproc as vp
    >>> try:
    ...     vp.open("missing.ome.zarr")
    ... except vp.VolprocError as error:
    ...     print(error)
    /.../missing.ome.zarr does not exist
    """


class InputError(VolprocError):
    """An argument or an input file cannot be used, or another run holds the output.

    Examples
    --------
    >>> import numpy as np
    >>> import volproc as vp
    >>> try:
    ...     vp.open(np.zeros((8, 8)), voxel_size=(1, 2, 3))
    ... except vp.InputError as error:
    ...     print(error)
    voxel_size (1, 2, 3) has 3 numbers, but the array has 2 spatial axes (yx)
    """


class StaleOutput(VolprocError):
    """An output exists, but was made by another recipe. The message shows the difference.

    Examples
    --------
    >>> import numpy as np
    >>> import volproc as vp
    >>> def cells(threshold):
    ...     return vp.segment(np.eye(8), "cells.ome.zarr", model=vp.Threshold(threshold))
    >>> report = vp.run(cells(0.5), workers=0, progress=False)
    >>> try:
    ...     vp.run(cells(0.7), workers=0, progress=False)
    ... except vp.StaleOutput as error:
    ...     print(error)
    /.../cells.ome.zarr was made by another recipe: predict.threshold: 0.5 -> 0.7
    Use on_change="redo" ...
    """


class RunFailed(VolprocError):
    """A run ended with blocks left to do. The finished ones are kept.

    Attributes
    ----------
    report : Report
        Its `stages` list the blocks that failed, and why.

    Examples
    --------
    >>> import numpy as np
    >>> import volproc as vp
    >>> broken = vp.map_blocks(np.eye(8), "broken.ome.zarr", fn=lambda image: 1 / 0)
    >>> try:
    ...     vp.run(broken, workers=0, progress=False)
    ... except vp.RunFailed as error:
    ...     print(error.report.stages[0].failures[0].cause)
    ZeroDivisionError: division by zero
    """

    def __init__(self, message: str, report: Any = None) -> None:
        super().__init__(message)
        self.report = report
