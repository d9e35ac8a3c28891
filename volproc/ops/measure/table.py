"""Tables of objects, and their Parquet and CSV files. pyarrow is slow to import, so it is loaded on use."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from volproc.errors import InputError
from volproc.graph.lineage.reading import warn_if_out_of_date
from volproc.graph.operation import Operation
from volproc.graph.result import Result
from volproc.storage.output import FileOutput
from volproc.storage.units import normalise_unit

if TYPE_CHECKING:
    import pandas as pd

FORMAT = 1  # the version of the columns, which a Parquet file states in its metadata
_SUFFIXES = (".parquet", ".pq", ".csv")
PLACE_COLUMNS = ("image", "well", "row", "column", "field")  # they say which image of a collection has a row
TEXT = np.dtype(object)
# A spreadsheet would run such text as a formula, so in a CSV file it gets an apostrophe in front.
_FORMULA = r"'*[=+\-@\t\r]"

Columns = dict[str, NDArray[Any]]
Types = dict[str, np.dtype[Any]]


def is_table_path(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix.lower() in _SUFFIXES


def table_output(out: str | os.PathLike[str]) -> FileOutput:
    """Return the output for a table. Raise unless the suffix of `out` is that of Parquet or CSV."""
    output = FileOutput(out)
    if not is_table_path(output.path):
        raise InputError(f"a table is a .parquet or a .csv file, but the output is {output.path}")
    return output


def write_table(
    output: FileOutput,
    workdir: str | None,
    columns: Mapping[str, NDArray[Any]] | Iterable[Columns],
    unit: str | None,
) -> None:
    """Write the whole table, which may come in parts. Only a Parquet file keeps the `unit` of length."""
    import pyarrow as pa
    from pyarrow import csv, parquet

    parts = iter([columns] if isinstance(columns, Mapping) else columns)
    first = next(parts)
    types = {name: _arrow_type(column.dtype) for name, column in first.items()}
    schema = pa.schema(types, metadata={"volproc_format": str(FORMAT), "unit": unit or ""})
    tables: Iterable[Any] = (
        pa.table([pa.array(part[name], types[name]) for name in types], schema=schema)
        for part in itertools.chain([first], parts)
    )
    open_writer = parquet.ParquetWriter
    if _is_csv(output.path):
        open_writer = csv.CSVWriter  # it writes integers digit for digit, and quotes all text
        tables = map(_with_formulas_as_text, tables)
        schema = _with_formulas_as_text(schema.empty_table()).schema
    with output.writing(workdir) as file, open_writer(file, schema) as writer:
        for table in tables:
            writer.write_table(table)


def read_table(path: str, csv_types: Types) -> pd.DataFrame:
    """Read a whole table. The types of a CSV file's columns are guessed, unless they are in `csv_types`."""
    import pyarrow as pa
    from pyarrow import csv, parquet

    with pa.OSFile(os.fsencode(path)) as file:  # as bytes, since the path need not be UTF-8
        if not _is_csv(path):
            return parquet.read_table(file).to_pandas()
        types = {name: _arrow_type(dtype) for name, dtype in csv_types.items()}
        table = csv.read_csv(file, convert_options=csv.ConvertOptions(column_types=types))
    return _replace_in_text(table, f"^'({_FORMULA})", r"\1").to_pandas()


def unit_of(path: str) -> str | None:
    """Return the unit of length that a table's file states."""
    import pyarrow as pa
    from pyarrow import parquet

    if _is_csv(path):
        return None
    with pa.OSFile(os.fsencode(path)) as file:
        metadata = parquet.read_schema(file).metadata or {}
    return normalise_unit(metadata.get(b"unit", b"").decode()) if b"volproc_format" in metadata else None


def _with_formulas_as_text(table: Any) -> Any:
    return _replace_in_text(table, f"^({_FORMULA})", r"'\1")


def _replace_in_text(table: Any, pattern: str, replacement: str) -> Any:
    """Return a pyarrow table in whose text, and in whose header, a regular expression is replaced."""
    import pyarrow as pa
    from pyarrow import compute

    columns = [
        compute.replace_substring_regex(column, pattern, replacement)
        if column.type == pa.string()
        else column
        for column in table.columns
    ]
    return pa.table(columns, names=[re.sub(pattern, replacement, name) for name in table.column_names])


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

    def __init__(
        self, operation: Operation, column_types: Callable[[], Types], *, has_more_columns: bool = False
    ) -> None:
        self._has_more_columns = has_more_columns  # true if a user's function adds some in the run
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
        self.require_finished()
        warn_if_out_of_date(self, self)
        return read_table(self.path, self._column_types() if _is_csv(self.path) else {})

    def __repr__(self) -> str:
        return f"<Table {self.path}>"

    # What follows is for volproc's own operations.

    @property
    def operation(self) -> Operation:
        return self._operation

    def planned_types(self) -> Types | None:
        """Return the type of each column, or None if only the run can tell which columns there are."""
        return None if self._has_more_columns else self._column_types()

    def identity(self) -> dict[str, Any]:
        return self._operation.output_id()
