"""The options `flat` and `dark` of a fusion, and applying them to what is read from a tile."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Number
from typing import Any

import numpy as np

from volproc import checks
from volproc.algorithms.stitching.blending import ReadBox
from volproc.algorithms.stitching.sampling import Array, bin_means, sample_lattice
from volproc.algorithms.stitching.shading import field_at, tile_coordinates
from volproc.errors import InputError
from volproc.graph.opening import open
from volproc.graph.volume import Volume
from volproc.ops.stitch.tiles import TileLevel, Tiles

AUTO = "auto"


@dataclass(frozen=True)
class Shading:
    """How the tiles at `level` are corrected. At least one of `flat` and `dark` is given."""

    tiles: Tiles
    level: TileLevel
    flat: Volume | str | None
    dark: Volume | float | None

    @classmethod
    def checked(cls, tiles: Tiles, level: TileLevel, flat: Any, dark: Any) -> Shading | None:
        """Return the options of `fuse`, or None if it corrects nothing."""
        if flat is None and dark is None:
            return None
        if tiles.meta.is_labels:
            raise InputError(
                "flat= and dark= correct images, but these tiles are taken for labels; "
                "open them with labels=False if they are images"
            )
        if isinstance(flat, Number | np.generic):
            raise InputError(f"flat must be an image of a tile's plane, or 'auto', not {flat!r}")
        if flat is not None and not (isinstance(flat, str) and flat == AUTO):
            flat = open(flat)
        if dark is not None:
            dark = checks.real("dark", dark) if isinstance(dark, Number | np.generic) else open(dark)
        shading = cls(tiles, level, flat, dark)
        shading._check_shapes()
        return shading

    @property
    def plane_shape(self) -> Array:
        """The height and width of a tile at the level that is fused."""
        return self.level.shapes[0, -2:]

    def images(self) -> dict[str, Volume]:
        """Return by name those of `flat` and `dark` that are images."""
        options = {"flat": self.flat, "dark": self.dark}
        return {name: value for name, value in options.items() if isinstance(value, Volume)}

    def load(self, name: str) -> Array:
        """Return one of `images` at the level that is fused, as (channels or 1, y, x). A flat's mean is 1."""
        volume = self.images()[name]
        reader = volume.reader()
        whole = tuple(slice(0, length) for length in reader.meta.shape)
        planes = reader.read(whole).reshape(-1, *reader.meta.shape[-2:]).astype(np.float32)
        is_usable = np.isfinite(planes) & (planes > 0 if name == "flat" else True)
        if not is_usable.all():
            needed = "positive and finite" if name == "flat" else "finite"
            raise InputError(
                f"{name}= must be {needed}, but {(~is_usable).sum():,} pixels of {volume} are not"
            )
        if name == "flat":
            planes /= planes.mean((1, 2), float, keepdims=True)
        if planes.shape[1:] == tuple(self.plane_shape):
            return planes
        factor, offset = self.level.factor[-2:], self.level.offsets[0, -2:]
        bins = np.maximum(factor.astype(int), 1)
        coordinates = [
            (np.arange(self.plane_shape[axis]) * factor[axis] + offset[axis] + 0.5) / bins[axis] - 0.5
            for axis in range(2)
        ]
        return sample_lattice(bin_means(planes, (1, *bins)), coordinates)

    def _check_shapes(self) -> None:
        tiles = self.tiles
        if self.flat is None and not self.images():
            return
        plane = tuple(tiles.shapes[0, -2:].tolist())
        for index, shape in enumerate(tiles.shapes[:, -2:].tolist()):
            if tuple(shape) != plane:
                raise InputError(
                    f"a field belongs to one camera, but {tiles.name(index)} has planes of {tuple(shape)}, "
                    f"and {tiles.name(0)} of {plane}"
                )
        channels = tiles.meta.n_channels
        for name, volume in self.images().items():
            *leading, height, width = volume.meta.shape
            has_planes = (height, width) in (plane, tuple(self.plane_shape))
            if not has_planes or math.prod(leading) not in (1, channels) or sum(n > 1 for n in leading) > 1:
                raise InputError(
                    f"{name}= must be one plane of {plane}, or one for each of the tiles' {channels} "
                    f"channels, but {volume} has shape {volume.meta.shape}"
                )


class Corrector:
    """Corrects the boxes that one worker reads. `coefficients` are the fields that "auto" has estimated."""

    def __init__(self, shading: Shading, coefficients: Array | None = None) -> None:
        images = {name: shading.load(name) for name in shading.images()}
        self._flat = images.get("flat")
        self._dark = images.get("dark", shading.dark or 0.0)
        self._coefficients = coefficients
        self._plane_shape = shading.plane_shape
        self.float_type = np.result_type(shading.tiles.meta.dtype, np.float32)

    def read(self, read_tile: ReadBox, begin: Array, end: Array) -> Array:
        """Return a corrected box of a tile, as floats, with the channels first."""
        voxels = self.without_dark(read_tile(begin, end), begin)
        rows, columns = map(np.arange, begin[-2:], end[-2:])
        if self._flat is not None:
            voxels /= _like(voxels, self._flat[:, begin[-2] : end[-2], begin[-1] : end[-1]])
        elif self._coefficients is not None:
            voxels /= _like(voxels, self.flat_at(rows, columns))
        return voxels

    def without_dark(self, voxels: Array, begin: Array) -> Array:
        """Return as floats the voxels of a box that begins at `begin`, less the dark level."""
        dark = self._dark
        if isinstance(dark, np.ndarray):
            dark = _like(voxels, dark[:, begin[-2] :, begin[-1] :][:, : voxels.shape[-2], : voxels.shape[-1]])
        return np.subtract(voxels, dark, dtype=self.float_type)

    def flat_at(self, rows: Array, columns: Array) -> Array:
        """Return the field on a lattice of voxel coordinates, as (channels or 1, y, x)."""
        if self._flat is not None:
            return sample_lattice(self._flat, [rows, columns])
        assert self._coefficients is not None
        height, width = self._plane_shape
        return field_at(self._coefficients, tile_coordinates(rows, height), tile_coordinates(columns, width))


def _like(voxels: Array, planes: Array) -> Array:
    """Return `planes` with an axis for z, if `voxels` have one."""
    return planes if voxels.ndim == 3 else planes[:, None]
