"""Tables of objects, and their Parquet and CSV files. pyarrow is slow to import, so it is loaded on use."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from volproc.errors import InputError
from volproc.graph.lineage.reading import warn_if_out_of_date
from volproc.graph.operation import Operation
from volproc.graph.result import Result
from volproc.storage.output import FileOutput

if TYPE_CHECKING:
    import pandas as pd

FORMAT = 1  # the version of the columns, which a Parquet file states in its metadata
_SUFFIXES = (".parquet", ".pq", ".csv")


def table_output(out: str | os.PathLike[str]) -> FileOutput:
    """Return the output for a table. Raise unless the suffix of `out` is that of Parquet or CSV."""
    output = FileOutput(out)
    if Path(output.path).suffix.lower() not in _SUFFIXES:
        raise InputError(f"a table is a .parquet or a .csv file, but the output is {output.path}")
    return output


def write_table(
    output: FileOutput, workdir: str | None, columns: Mapping[str, NDArray[Any]], unit: str | None
) -> None:
    """Write the whole table. Only a Parquet file keeps the `unit` of length."""
    import pyarrow as pa
    from pyarrow import csv, parquet

    arrays = {name: pa.array(column, _arrow_type(column.dtype)) for name, column in columns.items()}
    table = pa.table(arrays, metadata={"volproc_format": str(FORMAT), "unit": unit or ""})
    with output.writing(workdir) as file:
        if _is_csv(output.path):
            # This writes integers digit for digit, and quotes each column name.
            csv.write_csv(table, file)
        else:
            parquet.write_table(table, file)


def _arrow_type(dtype: np.dtype[Any]) -> Any:
    import pyarrow as pa

    return pa.string() if dtype.hasobject else pa.from_numpy_dtype(dtype)


def _is_csv(path: str) -> bool:
    return Path(path).suffix.lower() == ".csv"


class Table(Result):
    """A table with a row for each object, as `vp.measure` returns it.

    It is computed when it is passed to `vp.run`.

    Examples
    --------
    >>> import numpy as np
    >>> import volproc as vp
    >>> table = vp.measure(np.array([[0, 4, 4], [9, 0, 4]], np.uint8), "objects.parquet")
    >>> report = vp.run(table, workers=0, progress=False)
    >>> table.read()[["label", "voxels"]]
       label  voxels
    0      4       3
    1      9       1
    """

    def __init__(self, operation: Operation, column_types: Callable[[], dict[str, np.dtype[Any]]]) -> None:
        self._operation = operation
        self._column_types = column_types  # a CSV file does not keep them

    @property
    def path(self) -> str:
        """The absolute path of the table's file."""
        return self._operation.path

    def read(self) -> pd.DataFrame:
        """Read the whole table. Reading never computes, so this raises if the table is unfinished.

        If its inputs have been redone since it was made, this logs a warning and returns the old rows.

        Returns
        -------
        pandas.DataFrame
            A row for each object, sorted by time point and label.
        """
        import pyarrow as pa
        from pyarrow import csv, parquet

        self.require_finished()
        warn_if_out_of_date(self, self)
        with pa.OSFile(os.fsencode(self.path)) as file:  # as bytes, since the path need not be UTF-8
            if not _is_csv(self.path):
                return parquet.read_table(file).to_pandas()
            types = {name: _arrow_type(dtype) for name, dtype in self._column_types().items()}
            return csv.read_csv(file, convert_options=csv.ConvertOptions(column_types=types)).to_pandas()

    def __repr__(self) -> str:
        return f"<Table {self.path}>"

    # What follows is for volproc's own operations.

    @property
    def operation(self) -> Operation:
        return self._operation

    def identity(self) -> dict[str, Any]:
        return self._operation.output_id()
