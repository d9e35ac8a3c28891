"""Tables of objects, and their Parquet and CSV files. pyarrow is slow to import, so it is loaded on use."""

from __future__ import annotations

import os
from abc import abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from volproc.errors import InputError
from volproc.graph.operation import Operation
from volproc.graph.result import Result
from volproc.storage.output import FileOutput

if TYPE_CHECKING:
    import pandas as pd

FORMAT = 1  # the version of the columns, which a Parquet file states in its metadata
_SUFFIXES = (".parquet", ".pq", ".csv")


class TableOperation(Operation):
    """An operation whose output is a table: Parquet or CSV, by the suffix of `out`.

    A subclass writes `stages` and `column_types`, and calls `write` in its `finish`.
    """

    def __init__(self, out: str | os.PathLike[str], inputs: Mapping[str, Result | None]) -> None:
        self.output = FileOutput(out)
        suffix = Path(self.output.path).suffix.lower()
        if suffix not in _SUFFIXES:
            raise InputError(f"a table is a .parquet or a .csv file, but the output is {self.output.path}")
        self.is_csv = suffix == ".csv"
        super().__init__([self.output], inputs)

    @abstractmethod
    def column_types(self) -> dict[str, np.dtype[Any]]:
        """Return the type of each column by its name. Reading needs them, since a CSV file keeps none."""

    def write(self, columns: Mapping[str, NDArray[Any]], unit: str | None) -> None:
        """Write the whole table. Only a Parquet file keeps the `unit` of length."""
        import pyarrow as pa
        from pyarrow import csv, parquet

        table = pa.table(dict(columns), metadata={"volproc_format": str(FORMAT), "unit": unit or ""})
        with self.output.writing(self.workdir) as file:
            if self.is_csv:
                csv.write_csv(
                    table, file
                )  # this writes integers digit for digit, and quotes each column name
            else:
                parquet.write_table(table, file)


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

    def __init__(self, operation: TableOperation) -> None:
        self._operation = operation

    @property
    def path(self) -> str:
        """The absolute path of the table's file."""
        return self._operation.path

    def read(self) -> pd.DataFrame:
        """Read the whole table. Reading never computes, so this raises if the table is unfinished.

        Returns
        -------
        pandas.DataFrame
            A row for each object, sorted by time point and label.
        """
        import pyarrow as pa
        from pyarrow import csv, parquet

        self.require_finished()
        if not self._operation.is_csv:
            return parquet.read_table(self.path).to_pandas()
        types = {name: pa.from_numpy_dtype(dtype) for name, dtype in self._operation.column_types().items()}
        return csv.read_csv(self.path, convert_options=csv.ConvertOptions(column_types=types)).to_pandas()

    def __repr__(self) -> str:
        return f"<Table {self.path}>"

    # What follows is for volproc's own operations.

    @property
    def operation(self) -> Operation:
        return self._operation

    def identity(self) -> dict[str, Any]:
        return self._operation.output_id()
