"""Tables of objects, and their files."""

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

FORMAT = 1
_SUFFIXES = (".parquet", ".pq", ".csv")


class TableOperation(Operation):
    """An operation that writes a table, as Parquet or CSV by its suffix."""

    def __init__(self, out: str | os.PathLike[str], inputs: Mapping[str, Result | None]) -> None:
        self.output = FileOutput(out)
        self.suffix = Path(self.output.path).suffix.lower()
        if self.suffix not in _SUFFIXES:
            raise InputError(f"a table is a .parquet or a .csv file, but the output is {self.output.path}")
        super().__init__([self.output], inputs)

    @abstractmethod
    def dtypes(self) -> dict[str, np.dtype[Any]]:
        """The type of each column, which a CSV file does not keep."""

    def write(self, columns: Mapping[str, NDArray[Any]], unit: str | None) -> None:
        import pyarrow as pa
        from pyarrow import csv, parquet

        about = {"volproc_format": str(FORMAT), "unit": unit or ""}
        table = pa.table(dict(columns), metadata=about)
        with self.output.writing(self.workdir) as file:
            # pyarrow writes integers digit for digit, and quotes every name in the header.
            (csv.write_csv if self.suffix == ".csv" else parquet.write_table)(table, file)


class Table(Result):
    """A table with a row for each object. `vp.measure` makes them."""

    def __init__(self, operation: TableOperation) -> None:
        self._operation = operation

    @property
    def path(self) -> str:
        return self._operation.path

    def read(self) -> pd.DataFrame:
        """The whole table. An unfinished one raises; reading never computes."""
        import pyarrow as pa
        from pyarrow import csv, parquet

        self.require_finished()
        if self._operation.suffix != ".csv":
            return parquet.read_table(self.path).to_pandas()
        types = {name: pa.from_numpy_dtype(dtype) for name, dtype in self._operation.dtypes().items()}
        return csv.read_csv(self.path, convert_options=csv.ConvertOptions(column_types=types)).to_pandas()

    def __repr__(self) -> str:
        return f"<Table {self.path}>"

    # What follows is for volproc's own operations.

    @property
    def operation(self) -> Operation:
        return self._operation

    def identity(self) -> dict[str, Any]:
        return self._operation.output_id()
