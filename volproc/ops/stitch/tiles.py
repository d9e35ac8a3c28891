"""A set of tiles that agree in kind, and their levels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc import checks
from volproc.errors import InputError
from volproc.graph.volume import Volume
from volproc.storage.meta import Meta
from volproc.storage.units import unit_ratio

_DRIFT = 0.25  # voxels across a tile by which voxel sizes may differ; files round them


@dataclass(frozen=True)
class TileLevel:
    """One level of all tiles. Voxel p of tile i is `p * factor + offsets[i]` in its level 0."""

    number: int
    volumes: list[Volume]
    shapes: NDArray[Any]
    factor: NDArray[Any]
    offsets: NDArray[Any]


class Tiles:
    """Volumes and their stage positions. `vp.open_tiles` makes them."""

    stage: NDArray[Any] | None = None  # (n, ndim), in voxels
    cells: NDArray[Any] | None = None  # in place of `stage`, on a grid whose overlap is to be searched for

    def __init__(self, volumes: Sequence[Volume]) -> None:
        self.volumes = list(volumes)
        metas = [volume.meta for volume in volumes]
        self.meta = metas[0]
        for index, meta in enumerate(metas):
            self._require_alike(index, meta)
        self.shapes = np.array([meta.spatial_shape for meta in metas])
        ratios = np.array([[unit_ratio(meta.unit, self.unit)] for meta in metas])
        self._require_one_size(np.array([meta.voxel_size for meta in metas]) * ratios, self.shapes, 0)
        self.carried = np.array([meta.translation for meta in metas]) * ratios / self.voxel_size

    @property
    def positions(self) -> NDArray[np.float64]:
        """Where the stage put each tile's first voxel: (n, ndim), in physical units."""
        if self.stage is None:
            raise InputError("the overlap of these tiles is not known: give overlap=, or vp.register them")
        return self.stage * self.voxel_size

    @property
    def voxel_size(self) -> tuple[float, ...]:
        return self.meta.voxel_size

    @property
    def unit(self) -> str | None:
        return self.meta.unit

    def __len__(self) -> int:
        return len(self.volumes)

    def __getitem__(self, index: int) -> Volume:
        return self.volumes[index]

    def __iter__(self) -> Iterator[Volume]:
        return iter(self.volumes)

    def __repr__(self) -> str:
        return f"<{len(self)} tiles: {self.meta.axes} {self.meta.shape} {self.meta.dtype}>"

    # What follows is for volproc's own operations.

    def name(self, index: int) -> str:
        path = self.volumes[index].path
        return f"tile {index}" + (f" ({path.rpartition('/')[2]})" if path else "")

    def inputs(self) -> dict[str, Volume]:
        return {f"tile {index}": volume for index, volume in enumerate(self.volumes)}

    def level(self, level: int) -> TileLevel:
        level, volumes, factors, offsets = checks.whole("level", level), [], [], []
        for index, volume in enumerate(self.volumes):
            levels = volume.levels() if level else [volume]
            if level >= len(levels):
                raise InputError(
                    f"{self.name(index)} has no level {level}: its last is {len(levels) - 1}; "
                    "vp.pyramid adds levels"
                )
            fine, coarse = volume.meta, levels[level].meta
            volumes.append(levels[level])
            factors.append(np.divide(coarse.voxel_size, fine.voxel_size))
            offsets.append(np.subtract(coarse.translation, fine.translation) / fine.voxel_size)
        shapes = np.array([volume.meta.spatial_shape for volume in volumes])
        self._require_one_size(np.multiply(factors, self.voxel_size), shapes, level)
        return TileLevel(level, volumes, shapes, factors[0], np.array(offsets))

    def _require_alike(self, index: int, meta: Meta) -> None:
        def kind(of: Meta) -> str:
            counts = f"{of.n_channels} channels and {of.n_times} time points"
            return f"is {of.dtype} with the spatial axes {of.spatial_axes}, {counts}"

        if kind(meta) != kind(self.meta):
            raise InputError(
                f"{self.name(index)} {kind(meta)}, but {self.name(0)} {kind(self.meta)}; "
                "name the tiles alone, with a list or a pattern such as 'tiles/*.tif'"
            )

    def _require_one_size(self, sizes: NDArray[Any], shapes: NDArray[Any], level: int) -> None:
        for index in np.flatnonzero((np.abs(sizes / sizes[0] - 1) * shapes > _DRIFT).any(1))[:1]:
            remedy = "use another level" if level else "give voxel_size=, or vp.resample it"
            raise InputError(
                f"{self.name(index)} has voxels of {tuple(sizes[index].tolist())} at level {level}, "
                f"but {self.name(0)} of {tuple(sizes[0].tolist())}; {remedy}"
            )
