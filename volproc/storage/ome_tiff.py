"""The OME-TIFF file that `vp.convert` writes: BigTIFF, in tiles, with its coarser levels as sub-images."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.boxes import Box, shape_of
from volproc.storage.meta import Meta
from volproc.storage.output import FileOutput
from volproc.storage.reader import Reader
from volproc.storage.readers.opening import open_levels
from volproc.storage.units import symbol

TILE = 256  # pixels along y and x
_NEAREST_TYPES = {
    "bool": "uint8",
    "float16": "float32",
    "int64": "int32",
    "uint64": "uint32",
}  # OME lacks these
_OME_SYMBOLS = {"um": "µm", "us": "µs", "angstrom": "Å", "foot": "ft"}
_NOT_IN_XML = re.compile(r"[\x00-\x1f\ud800-\udfff\ufffe\uffff]")


def is_ome_tiff(out: Any) -> bool:
    return isinstance(out, str | os.PathLike) and os.fspath(out).lower().endswith((".ome.tif", ".ome.tiff"))


def stored_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the type in which an OME-TIFF holds voxels of `dtype`."""
    return np.dtype(_NEAREST_TYPES.get(dtype.name, dtype.name))


class OmeTiffOutput(FileOutput):
    """A file that is written whole at the end, and can then be read as a volume."""

    def open_level(self, level: int, meta: Meta) -> Reader:
        return _LevelReader(self.path, level, meta)


class _LevelReader(Reader):
    """Reads a level with the axes that it was written from. The file does not keep those of length 1."""

    def __init__(self, path: str, level: int, meta: Meta) -> None:
        super().__init__(path, meta, meta.axes)
        self.level = level

    def connect(self) -> Reader:
        reader = open_levels(self.path)[self.level]
        self.check_unchanged(reader.meta.lengths(self.meta.axes), reader.meta.dtype)
        return reader

    def fetch(self, handle: Reader, index: Box) -> NDArray[Any]:
        slices = dict(zip(self.meta.axes, index, strict=True))
        in_file = tuple(slices.get(axis, slice(0, 1)) for axis in handle.meta.axes)
        return handle.read(in_file).reshape(shape_of(index))


def encode_tiles(planes: NDArray[Any]) -> Iterator[bytes]:
    """Yield the compressed tiles of each plane in turn, row by row. The last two axes are y and x."""
    import imagecodecs

    for plane in planes.reshape(-1, *planes.shape[-2:]):
        for y in range(0, plane.shape[0], TILE):
            for x in range(0, plane.shape[1], TILE):
                part = plane[y : y + TILE, x : x + TILE]
                tile = np.zeros((TILE, TILE), planes.dtype.newbyteorder("<"))
                tile[: part.shape[0], : part.shape[1]] = part
                yield bytes(imagecodecs.deflate_encode(tile.tobytes(), level=1))


def write_levels(file: IO[bytes], levels: Sequence[Meta], tiles: Iterable[Iterator[bytes]]) -> None:
    """Write an image. For each level, `tiles` has those of `encode_tiles`, with the planes in tcz order."""
    import tifffile

    with tifffile.TiffWriter(file, bigtiff=True, byteorder="<", ome=True) as tiff:
        for number, (meta, its_tiles) in enumerate(zip(levels, tiles, strict=True)):
            role: dict[str, Any] = {"subfiletype": 1, "metadata": None}
            if number == 0:
                role = {"subifds": len(levels) - 1, "metadata": _ome_metadata(meta)}
            tiff.write(
                its_tiles,
                shape=meta.lengths("tczyx"),
                dtype=meta.dtype,
                tile=(TILE, TILE),
                compression="zlib",
                photometric="minisblack",
                **role,
            )


def _ome_metadata(meta: Meta) -> dict[str, Any]:
    metadata: dict[str, Any] = {"axes": "TCZYX"}
    # Without a unit, OME would take the numbers for micrometers.
    unit = _ome_symbol(meta.unit) or "pixel"
    planes = int(np.prod(meta.lengths("tcz")))
    for axis, size, position in zip(
        meta.spatial_axes.upper(), meta.voxel_size, meta.translation, strict=True
    ):
        if meta.calibrated:
            metadata |= {f"PhysicalSize{axis}": size, f"PhysicalSize{axis}Unit": unit}
        if any(meta.translation):
            steps = np.arange(planes) % meta.lengths("z")[0] * (axis == "Z")
            positions = {
                f"Position{axis}": (position + steps * size).tolist(),
                f"Position{axis}Unit": [unit] * planes,
            }
            metadata.setdefault("Plane", {}).update(positions)
    if "t" in meta.axes and meta.time_unit is not None:
        metadata |= {"TimeIncrement": meta.time_step, "TimeIncrementUnit": _ome_symbol(meta.time_unit)}
    names = [_NOT_IN_XML.sub("_", str(channel.get("label") or "")) for channel in meta.channels or ()]
    if any(names):
        metadata["Channel"] = {"Name": names}
    return metadata


def _ome_symbol(unit: str | None) -> str:
    return _OME_SYMBOLS.get(symbol(unit), symbol(unit))
