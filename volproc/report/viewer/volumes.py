"""One channel of any volume, presented as OME-Zarr. Each chunk is read when the browser asks for it."""

from __future__ import annotations

import gzip
import json
import math
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.boxes import box_of
from volproc.graph.grid import Grid, default_block
from volproc.graph.volume import Volume
from volproc.storage.meta import Meta
from volproc.storage.units import unit_ratio

_CHUNK_PATH = re.compile(r"([0-9]{1,3})/(\.zarray|[0-9]{1,12}(?:\.[0-9]{1,12})*)")
_FEWEST_CHUNK_VOXELS = 2**18
_MOST_CHUNK_VOXELS = 2**21
_SAMPLED_CHUNKS = 8
_PERCENTILES = (0.1, 99.9)


class ServedVolume:
    """The files of an OME-Zarr 0.4 image with the voxels of `volume`, which has no channel axis.

    Its lengths are stated in `unit`.
    """

    def __init__(self, volume: Volume, unit: str | None) -> None:
        self._unit = unit
        self._readers = [level.reader() for level in volume.levels()]
        self._grids = [Grid.over(reader.meta, _chunk_shape(reader.meta)) for reader in self._readers]
        self._dtype = _shown_dtype(volume.meta)

    @property
    def is_flat(self) -> bool:
        """Whether a section across the planes would read far more than one along them."""
        return len(self._grids[0].block) == 2 or self._grids[0].block[0] == 1

    def __call__(self, path: str) -> bytes | None:
        """Return the content of a file, or None if there is no such file."""
        if path == ".zattrs":
            return json.dumps({"multiscales": [self._multiscale()]}).encode()
        if path == ".zgroup":
            return b'{"zarr_format": 2}'
        match = _CHUNK_PATH.fullmatch(path)
        if match is None or int(match[1]) >= len(self._readers):
            return None
        level = int(match[1])
        if match[2] == ".zarray":
            return json.dumps(self._array_metadata(level)).encode()
        grid = self._grids[level]
        has_time = "t" in self._readers[level].meta.axes
        cell = [*(() if has_time else (0,)), *map(int, match[2].split("."))]
        if len(cell) != len(grid.counts) or np.greater_equal(cell, grid.counts).any():
            return None
        voxels = self._read(level, grid.index(tuple(cell)))
        chunk = np.zeros(grid.block, self._dtype)
        with np.errstate(invalid="ignore", over="ignore"):
            chunk[tuple(map(slice, voxels.shape))] = voxels
        return gzip.compress(chunk.tobytes(), compresslevel=1)

    def contrast(self) -> list[float] | None:
        """Return the values to show as black and as brightest, or None if the samples hold only zeros."""
        for level in dict.fromkeys([len(self._readers) - 1, 0]):  # coarser levels may still be empty
            count = self._grids[level].count
            # A run begins with the first block. The others are spread so that they fall in no one column.
            spread = np.random.default_rng(0).choice(count, min(count, _SAMPLED_CHUNKS), replace=False)
            samples = [self._read(level, index).ravel() for index in {0, *spread.tolist()}]
            values = np.concatenate([each[:: each.size // 2**16 + 1] for each in samples]).astype(float)
            values = values[np.isfinite(values) & (values != 0)]  # 0 is also where no tile or block lies
            if len(values):
                low, high = np.percentile(values, _PERCENTILES, method="nearest").tolist()
                return [low, high] if low < high else [min(low, 0), max(high, 0)]
        return None

    def _read(self, level: int, index: int) -> NDArray[Any]:
        reader = self._readers[level]
        grid = self._grids[level]
        time = grid.cell(index)[0]
        roi = grid.roi(index)
        leading = [slice(time, time + 1)] if "t" in reader.meta.axes else []
        return reader.read((*leading, *box_of(roi))).reshape(roi.shape)

    def _array_metadata(self, level: int) -> dict[str, Any]:
        meta = self._readers[level].meta
        return {
            "zarr_format": 2,
            "shape": list(map(int, meta.shape)),
            "chunks": [1] * ("t" in meta.axes) + list(map(int, self._grids[level].block)),
            "dtype": self._dtype.str,
            "compressor": {"id": "gzip", "level": 1},
            "fill_value": 0,
            "filters": None,
            "order": "C",
        }

    def _multiscale(self) -> dict[str, Any]:
        finest = self._readers[0].meta
        time_axes = [{"name": "t", "type": "time"}] if "t" in finest.axes else []
        space = {"type": "space"} | ({"unit": self._unit} if self._unit else {})
        ratio = unit_ratio(finest.unit, self._unit)
        datasets = []
        for level, reader in enumerate(self._readers):
            scale = [1] * len(time_axes) + [size * ratio for size in reader.meta.voxel_size]
            translation = [0] * len(time_axes) + [position * ratio for position in reader.meta.translation]
            transformations = [
                {"type": "scale", "scale": scale},
                {"type": "translation", "translation": translation},
            ]
            datasets.append({"path": str(level), "coordinateTransformations": transformations})
        axes = time_axes + [{"name": axis} | space for axis in finest.spatial_axes]
        return {"version": "0.4", "axes": axes, "datasets": datasets}


def _shown_dtype(meta: Meta) -> np.dtype[Any]:
    """Return a type that neuroglancer can show. It knows no bool, int64, float16 or float64."""
    dtype = meta.dtype
    if meta.is_labels or dtype.kind == "b":
        return np.dtype("<u8" if dtype.kind == "f" else f"<u{dtype.itemsize}")
    return np.dtype("<f4") if dtype.kind == "f" or dtype.itemsize == 8 else dtype.newbyteorder("<")


def _chunk_shape(meta: Meta) -> tuple[int, ...]:
    """Return the volume's own chunks, joined or cut if they are too small or too large for a browser."""
    chunk = list(map(min, meta.chunks or (64,) * len(meta.spatial_shape), meta.spatial_shape))
    while math.prod(chunk) > _MOST_CHUNK_VOXELS:
        longest = chunk.index(max(chunk))
        chunk[longest] = math.ceil(chunk[longest] / 2)
    return default_block(meta, step=tuple(chunk), voxels=_FEWEST_CHUNK_VOXELS)
