"""The things that the user asks to see, finished or not."""

from __future__ import annotations

import logging
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from volproc.engine.status import stage_reports
from volproc.engine.workfolder.locate import Location, locate
from volproc.errors import InputError, VolprocError
from volproc.graph.lineage.sources import sources_of
from volproc.graph.opening import open
from volproc.graph.operation import operation_of
from volproc.graph.origin import InputOrigin
from volproc.graph.result import Result
from volproc.graph.volume import Volume
from volproc.ops.measure.stored_table import StoredTable
from volproc.ops.measure.table import Table, is_table_path, unit_of
from volproc.ops.mesh.result import Meshes
from volproc.storage.meshes import MeshOutput
from volproc.storage.readers.opening import open_levels

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger("volproc")


@dataclass(frozen=True)
class Rows:
    """A table that has been read."""

    frame: pd.DataFrame
    unit: str | None


class Item:
    """One argument of `vp.view`.

    Attributes
    ----------
    content : Volume, Rows, MeshOutput or None
        What there is to show. It is None until a run has made something.
    version : int
        Grows whenever the content changes.
    """

    def __init__(self, given: Any) -> None:
        self.given = given
        self.path: str | None = None
        if isinstance(given, Result):
            self.path = given.path
        elif isinstance(given, str | os.PathLike):
            self.path = (
                os.fspath(given) if "://" in str(given) else os.path.abspath(os.path.expanduser(given))
            )
        operation = operation_of(given) if isinstance(given, Result) else None
        self._is_lazy = operation is not None
        self._workdir = operation.workdir if operation else None
        self.image = operation.image if operation else None  # its name in a collection
        self.version = 0
        self._progress = self._current_progress()
        self.content = self._open()
        if self.content is None:
            log.warning("%s has nothing to show yet; it will appear when a run has made it", self.path)

    @property
    def name(self) -> str:
        """A name for its layer. The fields of a plate have names like "0", so they get that of the plate."""
        if self.path is None:
            return "table" if isinstance(self.content, Rows) else "array"
        parts = Path(self.path).parts
        stores = [part for part in parts[:-1] if part.lower().endswith((".zarr", ".n5"))]
        name = stores[0] if stores and parts[-1].isdecimal() else parts[-1]
        return os.fsencode(name.partition(".")[0] or name).decode(errors="replace")

    @property
    def is_finished(self) -> bool:
        return self._progress is None

    def labels_paths(self) -> set[str]:
        """Return the paths of the labels that volproc made a table or meshes from."""
        sources = [source for each in self._locations() for source in sources_of(each.stored, self._workdir)]
        return {source.path for source in sources if source.name.startswith("labels")}

    def refresh(self) -> bool:
        """Open it again if a run has added to it, and return whether one has."""
        if self.is_finished:
            return False
        progress = self._current_progress()
        if progress == self._progress:
            return False
        self._progress, self.content = progress, self._open(progress is None)
        self.version += 1
        return True

    def _locations(self) -> list[Location]:
        if self.path is None or self.path.startswith(("http://", "https://")):
            return []
        try:
            return locate(self.path, self._workdir)
        except InputError:  # volproc has not begun it, or it is remote and its work folder is unknown
            return []

    def _current_progress(self) -> Any:
        """Return None if it is finished, and else a value that changes as blocks are done."""
        locations = self._locations()
        if all(each.manifest.complete for each in locations) and (locations or not self._is_lazy):
            return None
        try:
            done = [report.done for report in stage_reports(locations, None)]
        except (VolprocError, OSError):
            return time.monotonic()  # without its ledger, any moment may have brought new blocks
        return [each.manifest.edition for each in locations], done

    def _open(self, is_finished: bool | None = None) -> Volume | Rows | MeshOutput | None:
        is_finished = self.is_finished if is_finished is None else is_finished
        try:
            return self._open_finished() if is_finished else self._open_unfinished()
        except InputError:
            if is_finished:
                raise
            return None

    def _open_finished(self) -> Volume | Rows | MeshOutput:
        import pandas as pd

        given = self.given
        if isinstance(given, pd.DataFrame):
            return Rows(given, None)
        if self.path is not None and is_table_path(self.path):
            return Rows(StoredTable(self.path).read(), unit_of(self.path))
        if self.path is not None and self._is_meshes():
            return MeshOutput(self.path)
        if isinstance(given, Volume) and self._is_lazy:
            return self._as_stored(given)
        return open(given)

    def _open_unfinished(self) -> Volume | None:
        if isinstance(self.given, Table | Meshes) or is_table_path(str(self.path)) or self._is_meshes():
            return None
        return self._as_stored(self.given) if isinstance(self.given, Volume) else open(self.given)

    def _is_meshes(self) -> bool:
        is_local_folder = self.path is not None and os.path.isdir(self.path)
        return is_local_folder and MeshOutput(str(self.path)).read_manifest() is not None

    @staticmethod
    def _as_stored(volume: Volume) -> Volume:
        """Return a result as it is stored now, with all the levels that it has by now."""
        readers = open_levels(volume.path)
        if volume.level >= len(readers):
            raise InputError(f"{volume} has no level {volume.level} yet")
        return Volume(InputOrigin(readers), volume.level, volume.views)
