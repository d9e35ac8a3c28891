"""From what a user's function returns for one block to the columns of a table of points."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from funlib.geometry import Roi
from numpy.typing import NDArray

from volproc.errors import VolprocError
from volproc.ops.measure.columns import common_types
from volproc.ops.measure.many_images import filled_column
from volproc.ops.measure.table import TEXT, Columns
from volproc.storage.meta import Meta


def checked_columns(returned: Any, axes: str, reserved: Sequence[str]) -> Columns:
    """Return a function's frame or dict as arrays, with the coordinates along `axes` first."""
    no_points = {axis: np.empty(0) for axis in axes}
    if returned is None:
        return no_points
    if not isinstance(returned, Mapping) and not hasattr(returned, "columns"):
        raise VolprocError(
            f"fn returned a {type(returned).__name__}, but must return a frame or a dict with the columns "
            f'{", ".join(axes)}; for an array of points, that is dict(zip("{axes}", points.T))'
        )
    columns = {str(name): _checked_column(str(name), values) for name, values in returned.items()}
    lengths = {name: len(column) for name, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise VolprocError(f"fn returned columns of different lengths: {lengths}")
    for name in reserved:
        if name in columns:
            raise VolprocError(f"fn returned the column {name!r}, which volproc adds itself; rename it")
    if not any(lengths.values()):
        return columns | no_points
    for axis in axes:
        if axis not in columns:
            raise VolprocError(f"fn returned the columns {', '.join(columns)}, but {axis!r} is missing")
        if columns[axis].dtype.kind not in "iuf" or not np.isfinite(columns[axis]).all():
            raise VolprocError(f"fn returned a value of {axis!r} that is not a finite number")
    # A narrow type that holds a position in the block may not hold that in the volume.
    wide = {
        axis: columns[axis].astype(float if columns[axis].dtype.kind == "f" else np.int64) for axis in axes
    }
    return wide | {name: column for name, column in columns.items() if name not in wide}


def points_in_core(
    columns: Columns, meta: Meta, read_roi: Roi, core: Roi, inside: NDArray[np.bool_] | None
) -> tuple[Columns, int]:
    """Return the points that round to a voxel of `core` and of its mask, now in voxels of the volume.

    Also return how many points lie outside the volume, next to this core.
    """
    begin = dict(zip(meta.spatial_axes, read_roi.begin, strict=True))
    # Halves go up. Rounding them to even numbers would depend on where the block begins.
    voxels = np.column_stack([np.floor(columns[axis] + 0.5) + begin[axis] for axis in begin])
    nearest = voxels.clip(0, np.subtract(meta.spatial_shape, 1))
    is_nearest_to_core = ((nearest >= core.begin) & (nearest < core.end)).all(axis=1)
    is_in_volume = (nearest == voxels).all(axis=1)
    rows = np.flatnonzero(is_nearest_to_core & is_in_volume)
    if inside is not None:
        rows = rows[inside[tuple((voxels[rows] - core.begin).astype(np.intp).T)]]
    kept = {name: column[rows] for name, column in columns.items()}
    kept |= {axis: kept[axis] + begin[axis] for axis in begin}
    return kept, int(np.count_nonzero(is_nearest_to_core & ~is_in_volume))


def joined(tables: Sequence[Columns]) -> Columns:
    """Return the rows of all tables. A table without rows has a say in the columns only if all are such."""
    with_rows = [table for table in tables if row_count(table)] or tables
    types = common_types([{name: column.dtype for name, column in table.items()} for table in with_rows])
    return {
        name: np.concatenate([filled_column(table.get(name), row_count(table), dtype) for table in with_rows])
        for name, dtype in types.items()
    }


def row_count(table: Columns) -> int:
    return len(table["x"])


def _checked_column(name: str, values: Any) -> NDArray[Any]:
    column = np.asarray(values)
    if column.dtype == TEXT:  # as pandas holds text, and sometimes numbers
        column = np.asarray(column.tolist())
    if column.ndim != 1 or column.dtype.kind not in "biufU":
        raise VolprocError(
            f"a column has one number or text for each point, but fn returned {column.dtype} of shape "
            f"{column.shape} for {name!r}"
        )
    if column.dtype == np.float16:  # not all readers of Parquet know it
        return column.astype(np.float32)
    return column.astype(TEXT) if column.dtype.kind == "U" else column
