"""The content of a layout's JSON file, and how it is read and written."""

from __future__ import annotations

import base64
import json
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from volproc.algorithms.stitching.sampling import Array
from volproc.algorithms.stitching.warping import displacements_at
from volproc.errors import InputError
from volproc.storage.fs.atomic import replacing
from volproc.storage.manifest import require_format

if TYPE_CHECKING:
    from PIL.Image import Image

_FORMAT_KEY = "volproc_layout"
_FORMAT = 1


@dataclass(frozen=True)
class LayoutFile:
    """The content of a layout's file. The fields from `paths` to `meshes` have an entry for each tile."""

    axes: str
    unit: str | None
    voxel_size: Array
    paths: list[str | None]  # None for a tile in memory
    shapes: Array  # in voxels of level 0
    stage_positions: Array  # in physical units
    positions: Array  # in physical units, before any warp
    meshes: list[Array | None]  # in voxels of level 0; None for a tile that is not warped
    links: list[dict[str, Any]]  # see `Layout.links`
    elastic: dict[str, Any]  # see `Layout.elastic`

    def unlinked(self) -> list[int]:
        """Return the tiles that have no kept link."""
        linked = {tile for link in self.links if link["status"] == "kept" for tile in link["tiles"]}
        return [tile for tile in range(len(self.paths)) if tile not in linked]

    def place(self, tile: int, points: Array) -> Array:
        """Return the physical coordinates of (k, ndim) voxel coordinates of a tile, with its warp."""
        mesh = self.meshes[tile]
        if mesh is not None:
            points = points + displacements_at(mesh, self.shapes[tile], points)
        return self.positions[tile] + points * self.voxel_size

    def picture(self) -> Image:
        """Return a picture of the tiles and their links."""
        from volproc.ops.stitch.picture import draw_layout

        end = self.positions + self.shapes * self.voxel_size
        return draw_layout(self.positions, end, self.links, set(self.unlinked()))

    def save_picture(self, path: str) -> None:
        """Write the picture as a PNG file."""
        with replacing(Path(path)) as file:
            self.picture().save(file, "PNG")

    def encode(self) -> bytes:
        """Return the file's bytes. Each tile, link and mesh has a line, for people to read and search."""
        header = {
            _FORMAT_KEY: _FORMAT,
            "axes": self.axes,
            "unit": self.unit,
            "voxel_size": self.voxel_size.tolist(),
            "elastic": self.elastic,
        }
        tiles = [
            {
                "path": path,
                "shape": self.shapes[tile].tolist(),
                "stage": self.stage_positions[tile].tolist(),
                "position": self.positions[tile].tolist(),
            }
            for tile, path in enumerate(self.paths)
        ]
        lists: dict[str, list[Any]] = {
            "tiles": tiles,
            "links": self.links,
            "meshes": [_encode_mesh(mesh) for mesh in self.meshes],
        }
        members = [f'"{key}": {json.dumps(value)}' for key, value in header.items()]
        for key, items in lists.items():
            lines = ",\n  ".join(map(json.dumps, items))
            members.append(f'"{key}": [\n  {lines}\n ]')
        return ("{\n " + ",\n ".join(members) + "\n}\n").encode()

    @classmethod
    def read(cls, path: str) -> LayoutFile:
        """Read a layout's file. Refuse one that is damaged, or that a newer volproc wrote."""
        if not os.path.isfile(path):
            raise InputError(f"there is no layout file {path}")
        try:
            stored = json.loads(Path(path).read_bytes())
        except ValueError:
            stored = None
        if not isinstance(stored, dict) or _FORMAT_KEY not in stored:
            raise InputError(
                f"{path} is not a layout from vp.register; other tools' files go to vp.open_tiles"
            )
        require_format(stored[_FORMAT_KEY], _FORMAT, f"the layout {path}")
        try:
            return _decode(stored)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"the layout {path} is damaged ({error!r}); register the tiles again") from None


def _decode(stored: dict[str, Any]) -> LayoutFile:
    """Return the layout in a file's JSON. Raise KeyError, TypeError or ValueError if it makes no sense."""
    tiles = stored["tiles"]
    ndim = len(stored["axes"])

    def column(key: str) -> Array:
        return np.array([tile[key] for tile in tiles], float).reshape(len(tiles), ndim)

    shapes = column("shape")
    stage_positions = column("stage")
    positions = column("position")
    voxel_size = np.array(stored["voxel_size"], float).reshape(ndim)
    meshes = [_decode_mesh(mesh, ndim) for mesh in stored["meshes"]]

    if len(meshes) != len(tiles):
        raise ValueError(f"it has {len(meshes)} meshes for {len(tiles)} tiles")
    for numbers in (shapes, stage_positions, positions, voxel_size, *meshes):
        if numbers is not None and not np.isfinite(numbers).all():
            raise ValueError("a number is not finite")
    if not tiles or voxel_size.min() <= 0 or shapes.min() < 1:
        raise ValueError("it has no tiles, or a size that is not positive")
    for link in stored["links"]:
        if not link["status"] or not all(0 <= tile < len(tiles) for tile in link["tiles"]):
            raise ValueError("a link has no status, or names a tile that is not there")
    return LayoutFile(
        axes=stored["axes"],
        unit=stored["unit"],
        voxel_size=voxel_size,
        paths=[tile["path"] for tile in tiles],
        shapes=shapes.astype(int),
        stage_positions=stage_positions,
        positions=positions,
        meshes=meshes,
        links=stored["links"],
        elastic=stored["elastic"],
    )


def _encode_mesh(mesh: Array | None) -> dict[str, Any] | None:
    if mesh is None:
        return None
    return {"nodes": mesh.shape[1:], "float32": base64.b64encode(mesh.astype("<f4").tobytes()).decode()}


def _decode_mesh(stored: dict[str, Any] | None, ndim: int) -> Array | None:
    if stored is None:
        return None
    if len(stored["nodes"]) != ndim or math.prod(stored["nodes"]) < 1:
        raise ValueError(f"a mesh has {stored['nodes']} nodes")
    return np.frombuffer(base64.b64decode(stored["float32"]), "<f4").reshape(ndim, *stored["nodes"])
