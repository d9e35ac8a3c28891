"""Layouts: the results of `register`, which say where each tile lies."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from volproc import checks
from volproc.errors import InputError, StaleOutput
from volproc.graph.lineage.reading import warn_if_out_of_date
from volproc.graph.result import Result
from volproc.ops.stitch.layout_file import LayoutFile
from volproc.storage.fs.atomic import file_digest, write_bytes
from volproc.storage.tiles.fiji import EXPORT_HEADER, format_fiji
from volproc.storage.tiles.position_files import file_and_series

if TYPE_CHECKING:
    from PIL.Image import Image

    from volproc.graph.operation import Operation


class Layout(Result):
    """Where tiles lie, and how they are warped.

    `vp.register` returns a layout, which can be read once it has been run. `vp.Layout(path)` opens a
    stored one.

    Parameters
    ----------
    path : str or path
        The layout's .json file.
    operation : Operation, optional
        The registration that will write the file. Only `vp.register` gives this.

    Examples
    --------
    >>> import numpy as np
    >>> import volproc as vp
    >>> image = np.random.default_rng(0).random((60, 100))
    >>> tiles = vp.open_tiles([image[:, :60], image[:, 40:]], grid=(1, 2), overlap=0.3)
    >>> _ = vp.run(vp.register(tiles, "layout.json", elastic=False), workers=0, progress=False)
    >>> layout = vp.Layout("layout.json")
    >>> layout.links[0]["tiles"], layout.links[0]["status"]
    ([0, 1], 'kept')

    Voxel (5, 45) of the first tile is voxel (5, 5) of the second:

    >>> np.allclose(layout.place(0, [[5, 45]]), layout.place(1, [[5, 5]]), atol=0.05)
    True
    """

    def __init__(self, path: str | os.PathLike[str], operation: Operation | None = None) -> None:
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"a layout is the result of vp.register or the path of its file, not {path!r}")
        self._path = os.path.abspath(os.path.expanduser(path))
        self._operation = operation
        self._cached_file: LayoutFile | None = None
        self._cached_stamp: tuple[int, int, int] | None = None
        self._recipe_compared = False
        if operation is None:
            self.read_file()  # to refuse a missing or damaged file at once

    @property
    def path(self) -> str:
        """The absolute path of the layout's file."""
        return self._path

    @property
    def positions(self) -> NDArray[np.float64]:
        """Where each tile's first voxel lies before any warp, as an array (tiles, axes) in physical units."""
        return self._finished_file().positions.copy()

    @property
    def unlinked(self) -> list[int]:
        """The indices of the tiles that matched no neighbour, and so lie at their stage positions."""
        return self._finished_file().unlinked()

    @property
    def links(self) -> list[dict[str, Any]]:
        """A dict for each pair of tiles that overlap.

        It has their indices as `tiles`, a `status` ("kept", "empty", "ambiguous" or "inconsistent"), the
        correlation as `score`, the measured `shift`, and that shift's `residual` before any warp. The last
        two count voxels, and are None if the overlap is empty.
        """
        return [dict(link) for link in self._finished_file().links]

    @property
    def elastic(self) -> dict[str, Any]:
        """A dict that says whether the warps were `kept`, and how much they help.

        `rigid_error` and `elastic_error` are the median errors of held-out patches without and with the
        warps, in voxels. Each is None if it was not measured. If the warps include a distortion of the lens,
        `lens` says by how many voxels that moves a tile's corners.
        """
        return dict(self._finished_file().elastic)

    def place(self, i: int, points: ArrayLike) -> NDArray[np.float64]:
        """Return where points of a tile lie in the stitched volume, with the tile's warp.

        Parameters
        ----------
        i : int
            The index of the tile.
        points : array of shape (k, axes)
            Voxel coordinates in level 0 of the tile.

        Returns
        -------
        ndarray of shape (k, axes)
            Physical coordinates.
        """
        file = self._finished_file()
        points = np.asarray(points, float)
        ndim = len(file.axes)
        if checks.whole("tile", i) >= len(file.paths):
            raise InputError(f"there is no tile {i}: {self} has {len(file.paths)} (counted from 0)")
        if points.ndim != 2 or points.shape[1] != ndim or not np.isfinite(points).all():
            raise InputError(f"points must be finite, of shape (k, {ndim}); got shape {points.shape}")
        return file.place(i, points)

    def to_fiji(self, out: str | os.PathLike[str]) -> None:
        """Write the positions as a TileConfiguration.txt for Fiji. That format has no place for warps.

        Parameters
        ----------
        out : str or path
            The file to write. If it exists, it is replaced only if it is an earlier export.
        """
        file = self._finished_file()
        target = self.check_export(out)
        names = []
        series = []
        for path in file.paths:
            if path is None:
                raise InputError("Fiji's format names files, but some of these tiles are arrays in memory")
            path, number = file_and_series(path)
            series.append(number)
            names.append(path if "://" in path else os.path.relpath(path, target.parent))
        pixels_x_first = (file.positions / file.voxel_size)[:, ::-1]
        text = format_fiji(names, pixels_x_first.tolist(), series)
        target.parent.mkdir(parents=True, exist_ok=True)
        write_bytes(target, text.encode())

    def picture(self) -> Image:
        """Draw the tiles from above, with their links coloured by quality.

        Returns
        -------
        PIL.Image.Image
            The picture. Red lines are dropped links, and red tiles matched no neighbour.
        """
        return self._finished_file().picture()

    def __repr__(self) -> str:
        return f"<Layout {self}>"

    # What follows is for volproc's own operations.

    @property
    def operation(self) -> Operation | None:
        """The registration that writes the file, or None for a layout that was opened from its path."""
        return self._operation

    def identity(self) -> dict[str, Any]:
        """Return what stands for the layout in recipes: the digest of its file, once that is finished.

        So a layout from `register` and one opened from its path count as the same.
        """
        return {"content": file_digest(self.path) if self.is_finished() else None}

    def check_export(self, out: str | os.PathLike[str]) -> Path:
        """Return `out` as an absolute path, if it is new or an earlier export.

        Any other file is refused, because it may be the only copy of the stage positions.
        """
        target = Path(os.path.abspath(os.path.expanduser(out)))
        if target.is_file():
            with target.open("rb") as file:
                if file.read(len(EXPORT_HEADER)) == EXPORT_HEADER.encode():
                    return target
        if target.exists() or str(target) == self.path:
            raise InputError(f"{target} exists, and is not an export of volproc's; choose another name")
        return target

    def is_finished(self) -> bool:
        """Return whether the file is this layout, not an older one that a run would replace or refuse."""
        operation = self._operation
        if operation is None:
            return True
        if operation.manifest is None and not self._recipe_compared:
            self._recipe_compared = True
            with contextlib.suppress(InputError, StaleOutput):
                operation.require_finished()  # which remembers the manifest, if the recipe is the same
        return operation.manifest is not None and operation.is_finished()

    def read_file(self) -> LayoutFile:
        """Return the file's content, finished or not. It is parsed again only if the file has changed."""
        stamp = None
        if os.path.isfile(self.path):
            status = os.stat(self.path)
            stamp = (status.st_ino, status.st_mtime_ns, status.st_size)
        if self._cached_file is None or stamp != self._cached_stamp:
            self._cached_file = LayoutFile.read(self.path)
            self._cached_stamp = stamp
        return self._cached_file

    def _finished_file(self) -> LayoutFile:
        self.require_finished()
        warn_if_out_of_date(self, self)
        return self.read_file()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cached_file": None, "_recipe_compared": False}
