"""Layouts: where each tile lies, and the file that says so."""

from __future__ import annotations

import base64
import contextlib
import json
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from volproc import checks
from volproc.algorithms.stitching.mesh import displacement
from volproc.errors import InputError, StaleOutput
from volproc.graph.result import Result
from volproc.storage.fs.atomic import file_digest, replacing, write_bytes
from volproc.storage.manifest import require_format
from volproc.storage.tiles.positions import FIJI_HEAD, fiji_text

if TYPE_CHECKING:
    from PIL.Image import Image

    from volproc.graph.operation import Operation

FORMAT = 1
_KEY = "volproc_layout"


@dataclass(frozen=True)
class TilePlacement:
    """The content of a layout file. Positions are physical; shapes and meshes are in voxels of level 0."""

    axes: str
    unit: str | None
    voxel_size: NDArray[Any]
    paths: list[str | None]
    shapes: NDArray[Any]
    stage: NDArray[Any]
    positions: NDArray[Any]
    meshes: list[NDArray[Any] | None]
    links: list[dict[str, Any]]
    elastic: dict[str, Any]

    def unlinked(self) -> list[int]:
        linked = {tile for link in self.links if link["status"] == "kept" for tile in link["tiles"]}
        return [tile for tile in range(len(self.paths)) if tile not in linked]

    def place(self, tile: int, points: NDArray[Any]) -> NDArray[Any]:
        if (mesh := self.meshes[tile]) is not None:
            points = points + displacement(mesh, self.shapes[tile], points)
        return self.positions[tile] + points * self.voxel_size

    def figures(self) -> list[str]:
        """How well the tiles fit, in a sentence or two."""
        kept = [link for link in self.links if link["status"] == "kept"]
        figures = [f"{len(self.paths):,} tiles; {len(kept):,} of {len(self.links):,} links kept"]
        if kept:
            score = np.median([link["score"] for link in kept])
            residual = np.sqrt(np.mean([link["residual"] ** 2 for link in kept]))
            figures[0] += f", with a median score of {score:.2f} and residuals of {residual:.2f} voxels rms"
        rigid, elastic = self.elastic["rigid_error"], self.elastic["elastic_error"]
        if rigid is not None:
            warped = "" if elastic is None else f", and {elastic:.2f} with them"
            figures.append(
                f"warps {'kept' if self.elastic['kept'] else 'not needed'}: "
                f"held-out patches are {rigid:.2f} voxels off without them{warped}"
            )
        return figures

    def picture(self) -> Image:
        from volproc.algorithms.stitching.picture import draw_layout

        end = self.positions + self.shapes * self.voxel_size
        return draw_layout(self.positions, end, self.links, set(self.unlinked()))

    def draw(self, path: str) -> None:
        with replacing(Path(path)) as file:
            self.picture().save(file, "PNG")

    def encoded(self) -> bytes:
        head = {_KEY: FORMAT, "axes": self.axes, "unit": self.unit, "voxel_size": self.voxel_size.tolist()}
        columns = zip(
            self.paths, self.shapes.tolist(), self.stage.tolist(), self.positions.tolist(), strict=True
        )
        tiles = [dict(zip(("path", "shape", "stage", "position"), row, strict=True)) for row in columns]
        lists: dict[str, list[Any]] = {
            "tiles": tiles,
            "links": self.links,
            "meshes": [*map(_packed, self.meshes)],
        }
        # One tile, link or mesh a line, so that the file can be read and searched.
        parts = [f'"{key}": {json.dumps(value)}' for key, value in (head | {"elastic": self.elastic}).items()]
        for key, rows in lists.items():
            parts.append(f'"{key}": [\n  ' + ",\n  ".join(map(json.dumps, rows)) + "\n ]")
        return ("{\n " + ",\n ".join(parts) + "\n}\n").encode()

    @classmethod
    def read(cls, path: str) -> TilePlacement:
        if not os.path.isfile(path):
            raise InputError(f"there is no layout file {path}")
        try:
            stored = json.loads(Path(path).read_bytes())
        except ValueError:
            stored = None
        if not isinstance(stored, dict) or _KEY not in stored:
            raise InputError(
                f"{path} is not a layout from vp.register; other tools' files go to vp.open_tiles"
            )
        require_format(stored[_KEY], FORMAT, f"the layout {path}")
        try:
            return cls._checked(stored)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"the layout {path} is damaged ({error!r}); register the tiles again") from None

    @classmethod
    def _checked(cls, stored: dict[str, Any]) -> TilePlacement:
        tiles, ndim = stored["tiles"], len(stored["axes"])
        shapes, stage, positions = (
            np.array([tile[key] for tile in tiles], float).reshape(len(tiles), ndim)
            for key in ("shape", "stage", "position")
        )
        voxel_size = np.array(stored["voxel_size"], float).reshape(ndim)
        meshes = [_unpacked(mesh, ndim) for mesh, _ in zip(stored["meshes"], tiles, strict=True)]
        numbers = (shapes, stage, positions, voxel_size, *(mesh for mesh in meshes if mesh is not None))
        if not all(np.isfinite(part).all() for part in numbers):
            raise ValueError("a number is not finite")
        if not tiles or voxel_size.min() <= 0 or shapes.min() < 1:
            raise ValueError("it has no tiles, or a size that is not positive")
        if not all(
            0 <= tile < len(tiles) and link["status"] for link in stored["links"] for tile in link["tiles"]
        ):
            raise ValueError("a link names a tile that is not there")
        paths, rest = [tile["path"] for tile in tiles], (meshes, stored["links"], stored["elastic"])
        return cls(
            stored["axes"], stored["unit"], voxel_size, paths, shapes.astype(int), stage, positions, *rest
        )


class Layout(Result):
    """Where tiles lie. `vp.register` returns one, and `vp.Layout(path)` opens a stored one."""

    def __init__(self, path: str | os.PathLike[str], operation: Operation | None = None) -> None:
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"a layout is the result of vp.register or the path of its file, not {path!r}")
        self._path, self._operation = os.path.abspath(os.path.expanduser(path)), operation
        self._read: tuple[object, TilePlacement] | None = None
        self._compared = False
        if operation is None:
            self.placement()

    @property
    def path(self) -> str:
        return self._path

    @property
    def positions(self) -> NDArray[np.float64]:
        """Each tile's first voxel before any warp: (n, ndim), in physical units."""
        return self._finished().positions.copy()

    @property
    def unlinked(self) -> list[int]:
        """The tiles that matched no neighbour, and so lie at their stage positions."""
        return self._finished().unlinked()

    @property
    def links(self) -> list[dict[str, Any]]:
        """For each overlapping pair: its `tiles`, `status`, `score`, `shift` and `residual`."""
        return [dict(link) for link in self._finished().links]

    @property
    def elastic(self) -> dict[str, Any]:
        """Whether meshes were `kept`, and held-out patches' `rigid_error` and `elastic_error` in voxels."""
        return dict(self._finished().elastic)

    def place(self, i: int, points: ArrayLike) -> NDArray[np.float64]:
        """The physical coordinates of (k, ndim) voxel coordinates of tile `i`, warp included."""
        found, at = self._finished(), np.asarray(points, float)
        if checks.whole("tile", i) >= len(found.paths):
            raise InputError(f"there is no tile {i}: {self} has {len(found.paths)} (counted from 0)")
        if at.ndim != 2 or at.shape[1] != len(found.axes) or not np.isfinite(at).all():
            raise InputError(f"points must be finite, of shape (k, {len(found.axes)}); got shape {at.shape}")
        return found.place(i, at)

    def to_fiji(self, out: str | os.PathLike[str]) -> None:
        """Write the positions as a TileConfiguration.txt, which has no place for warps."""
        found, target = self._finished(), self.check_export(out)
        if None in found.paths:
            raise InputError("Fiji's format names files, but some of these tiles are arrays in memory")
        names = [p if "://" in p else os.path.relpath(p, target.parent) for p in map(str, found.paths)]
        text = fiji_text(names, (found.positions / found.voxel_size)[:, ::-1].tolist())
        target.parent.mkdir(parents=True, exist_ok=True)
        write_bytes(target, text.encode())

    def picture(self) -> Image:
        """The tiles from above, with their links coloured by quality, as a pillow image."""
        return self._finished().picture()

    def __repr__(self) -> str:
        return f"<Layout {self}>"

    # What follows is for volproc's own operations.

    @property
    def operation(self) -> Operation | None:
        return self._operation

    def identity(self) -> dict[str, Any]:
        """The file's content once there is one, so that a layout and its path stand for the same."""
        return {"content": file_digest(self.path) if self.ready() else None}

    def check_export(self, out: str | os.PathLike[str]) -> Path:
        """Only an earlier export is replaced: another file may be the one record of the stage positions."""
        target = Path(os.path.abspath(os.path.expanduser(out)))
        if target.is_file():
            with target.open("rb") as file:
                if file.read(len(FIJI_HEAD)) == FIJI_HEAD.encode():
                    return target
        if target.exists() or str(target) == self.path:
            raise InputError(f"{target} exists, and is not an export of volproc's; choose another name")
        return target

    def ready(self) -> bool:
        """Whether the file is this layout, and not an earlier one that a run would replace or refuse."""
        if self._operation is None:
            return True
        if self._operation.manifest is None and not self._compared:
            self._compared = True
            with contextlib.suppress(InputError, StaleOutput):
                self._operation.require_finished()  # which remembers the manifest, if the recipe is the same
        return self._operation.manifest is not None and self._operation.is_finished()

    def placement(self) -> TilePlacement:
        """The file's content. It is parsed again only if the file has changed."""
        stamp = None
        if os.path.isfile(self.path):
            status = os.stat(self.path)
            stamp = (status.st_ino, status.st_mtime_ns, status.st_size)
        if self._read is None or self._read[0] != stamp:
            self._read = stamp, TilePlacement.read(self.path)
        return self._read[1]

    def _finished(self) -> TilePlacement:
        self.require_finished()
        return self.placement()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_read": None, "_compared": False}


def _packed(mesh: NDArray[Any] | None) -> dict[str, Any] | None:
    if mesh is None:
        return None
    return {"nodes": mesh.shape[1:], "float32": base64.b64encode(mesh.astype("<f4").tobytes()).decode()}


def _unpacked(stored: dict[str, Any] | None, ndim: int) -> NDArray[Any] | None:
    if stored is None:
        return None
    if len(stored["nodes"]) != ndim or math.prod(stored["nodes"]) < 1:
        raise ValueError(f"a mesh has {stored['nodes']} nodes")
    return np.frombuffer(base64.b64decode(stored["float32"]), "<f4").reshape(ndim, *stored["nodes"])
