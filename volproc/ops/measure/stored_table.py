"""Tables that are given by their path, whoever wrote them."""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING, Any

from volproc.errors import InputError
from volproc.graph.lineage.reading import warn_if_out_of_date
from volproc.graph.result import Result
from volproc.ops.measure.table import PLACE_COLUMNS, TEXT, is_table_path, read_table
from volproc.storage.fs.atomic import file_digest

if TYPE_CHECKING:
    import pandas as pd

_ID_COLUMNS = ("label", "parent")


class StoredTable(Result):
    """A Parquet or CSV file that exists."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = os.path.abspath(os.path.expanduser(path))
        if not is_table_path(self._path):
            raise InputError(f"a table is a .parquet or a .csv file, not {self._path}")
        if not os.path.isfile(self._path):
            raise InputError(
                f"{self._path} does not exist; if this run makes it, give what vp.measure returned"
            )

    @property
    def path(self) -> str:
        return self._path

    @property
    def operation(self) -> None:
        return None

    def identity(self) -> dict[str, Any]:
        return {"content": file_digest(self.path)}

    def read(self) -> pd.DataFrame:
        """Read all rows. If volproc made the table from inputs that have been redone since, log a warning."""
        import pandas as pd

        warn_if_out_of_date(self, self)
        try:
            # Left to guess, the CSV reader would take the column "03" for 3, and round the largest ids.
            frame = read_table(self.path, dict.fromkeys((*PLACE_COLUMNS, *_ID_COLUMNS), TEXT))
        except ValueError as error:
            raise InputError(f"{self.path} cannot be read as a table: {error}") from None
        if len(frame.columns) == 1 and re.search("[;\t]", frame.columns[0]):
            raise InputError(
                f"{self.path} has semicolons or tabs between its columns; "
                "save it with commas there, and with decimal points"
            )
        frame = frame.rename(columns=str.strip)
        is_blank = (frame.isna() | (frame == "")).all(axis=1)  # as a spreadsheet saves a row that was cleared
        frame = frame[~is_blank].infer_objects()
        for name in frame.columns.intersection(_ID_COLUMNS):
            frame[name] = pd.to_numeric(frame[name], errors="coerce")
        return frame
