"""Applying `where` to a table, which gives the ids that are kept."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from volproc.errors import InputError
from volproc.graph.image_by_image import ImageByImage
from volproc.graph.operation import operation_of
from volproc.graph.volume import Volume
from volproc.ops.measure.stored_table import StoredTable
from volproc.ops.measure.table import TEXT, Table
from volproc.text import listed

if TYPE_CHECKING:
    import pandas as pd

Where = str | Callable[[Any], Any]
Rows = dict[str, NDArray[Any]]  # the column `label` of some rows, and `t` if the table has it


class Selection:
    """The rows of a table that pass `where`. A path or frame is read at once, and a lazy table in the run."""

    def __init__(self, table: Any, where: Where) -> None:
        import pandas as pd

        if not callable(where) and not (isinstance(where, str) and where.strip()):
            raise InputError(f'where must be a query such as "voxels > 100", or a function, not {where!r}')
        self.table = table if isinstance(table, Table) else None
        self.where = where if self.table else None
        self._by_image: dict[str | None, Rows] = {}  # a table of one image has the key None
        self._version: dict[str, Any] | None = None  # of the lazy table that `_by_image` is from
        if isinstance(table, str | os.PathLike):
            self._by_image = _passing_by_image(StoredTable(table).read(), where)
        elif isinstance(table, pd.DataFrame):
            self._by_image = _passing_by_image(table, where)
        elif not isinstance(table, Table):
            raise InputError(
                f"table must be a vp.Table, a path or a pandas frame, not a {type(table).__name__}"
            )
        elif isinstance(where, str) and (types := table.planned_types()) is not None:
            # This shows a mistyped column before any work.
            row = {name: np.full(1, "" if dtype == TEXT else 1, dtype) for name, dtype in types.items()}
            _passing_by_image(pd.DataFrame(row), where)

    def recipe(self, labels: Volume, image: str | None) -> dict[str, Any]:
        """Return what decides the ids. For a path or a frame, that is the ids themselves."""
        if self.table is None:
            return {"kept": self.rows(labels, image)}
        return {"table": self.table, "where": self.where}

    def rows(self, labels: Volume, image: str | None) -> Rows:
        """Return the passing rows of `labels`. `image` is their name, if they are one of a collection."""
        if self.table is not None and self.where is not None and self._version != self.table.identity():
            self._by_image = _passing_by_image(self.table.read(), self.where)
            self._version = self.table.identity()
        if None in self._by_image:
            rows = self._by_image[None]
        else:
            name = image or image_among(labels, map(str, self._by_image))
            rows = self._by_image.get(name, {"label": np.zeros(0, np.int64)})
        if "t" in rows and "t" not in labels.axes and len(np.unique(rows["t"])) > 1:
            raise InputError(
                f'the rows are of several time points, but {labels} has one; add "and t == 0" to where'
            )
        return rows

    def require_images(self, names: Iterable[str]) -> None:
        """Raise unless the table says which of the images of a collection each row belongs to."""
        types = None if self.table is None else self.table.planned_types()
        if None in self._by_image or (types is not None and "image" not in types):
            raise InputError(
                "the labels are many images, so the table needs the column image; measure them all"
            )
        known = [str(image) for image in self._by_image]
        if self.table is not None and isinstance(self.table.operation, ImageByImage):
            known = self.table.operation.images
        if known and set(known).isdisjoint(names):
            raise InputError(f"the table is of other images than the labels: {listed(known)}")

    def __getstate__(self) -> dict[str, Any]:
        """Rows of a lazy table stay out of the saved plan, since they can be read again."""
        return vars(self) if self.table is None else vars(self) | {"_by_image": {}, "_version": None}


def image_among(labels: Volume, names: Iterable[str]) -> str | None:
    """Return which of the images in a table `labels` is. None says that the table has no row of it."""
    operation = operation_of(labels)
    if operation is not None and operation.image is not None:
        return operation.image
    names = list(names)
    path = labels.path or ""
    matches = [name for name in names if f"/{name}/" in f"{path}/" or f"/{name}." in path]
    if len(matches) == 1 or len(names) <= 1:
        return next(iter(matches or names), None)
    raise InputError(
        f"the table has rows of the images {listed(names)}, and it is unclear which one {labels} is; "
        "give the whole collection, or a frame with only its rows"
    )


def _passing_by_image(frame: pd.DataFrame, where: Where) -> dict[str | None, Rows]:
    """Return the passing rows of each image that has any rows at all."""
    if frame.index.name == "label" and "label" not in frame:
        frame = frame.reset_index()
    passing = _passing(frame, where)
    for name in ("label", *frame.columns.intersection(["image", "t"])):
        if name not in passing:
            raise InputError(f"the selected rows need the column {name}; {_columns_of(passing)}")
    keys = {name: _whole_numbers(passing, name) for name in ("label", "t") if name in frame}
    if "image" not in frame:
        return {None: keys}
    positions = passing.groupby(passing["image"].astype(str).to_numpy()).indices
    return {
        image: {name: column[positions.get(image, [])] for name, column in keys.items()}
        for image in frame["image"].astype(str).unique()
    }


def _passing(frame: pd.DataFrame, where: Where) -> pd.DataFrame:
    """Return the rows that pass. A function may return those rows, or a bool for each row."""
    import pandas as pd

    try:
        if isinstance(where, str):
            # Without these dicts, "@name" would find volproc's own variables.
            result = frame.eval(where, engine="python", local_dict={}, global_dict={})
        else:
            result = where(frame.copy())
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
        raise InputError(f"where={where!r} fails with {problem}; {_columns_of(frame)}") from error
    if isinstance(result, pd.DataFrame) and not isinstance(where, str):
        return result.reset_index() if result.index.name == "label" and "label" not in result else result
    passes = pd.Series(result) if np.shape(result) == (len(frame),) else None
    is_empty_list = frame.empty and not isinstance(where, str)  # it has no type to check
    if passes is None or not (is_empty_list or pd.api.types.is_bool_dtype(passes)):
        raise InputError(
            f'where must give true or false for each row, as "voxels > 100" does; {where!r} does not'
        )
    if isinstance(result, pd.Series) and not result.index.equals(frame.index):
        passes = passes.reindex(frame.index)  # as after sorting
    return frame[passes.to_numpy(bool, na_value=False)]


def _whole_numbers(frame: pd.DataFrame, name: str) -> NDArray[Any]:
    values = frame[name].to_numpy()
    is_exact = values.dtype.kind == "f" and ((values == np.rint(values)) & (np.abs(values) < 2**53)).all()
    if values.dtype.kind not in "iu" and not is_exact and len(values):
        raise InputError(f"the column {name} must hold whole numbers, not {values.dtype}")
    return values if values.dtype == np.uint64 else values.astype(np.int64)


def _columns_of(frame: pd.DataFrame) -> str:
    return f"the columns are {', '.join(map(str, frame.columns))}"
