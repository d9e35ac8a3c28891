"""What `preview` returns."""

from __future__ import annotations

import io
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.labels import bounding_boxes
from volproc.algorithms.segmentation.sections import sections
from volproc.errors import InputError
from volproc.storage.fs.atomic import write_bytes


@dataclass(frozen=True, eq=False, repr=False)
class Preview:
    """One segmented block, and what it suggests for the whole run. Print it for a summary."""

    image: NDArray[Any]  # the block after preprocessing, without its halo
    labels: NDArray[np.uint32]  # its objects, 1..N
    crop: tuple[slice, ...]  # where it lies in the volume
    time: int | None
    at: tuple[int, ...] | None
    voxel_size: tuple[float, ...]
    halo: tuple[int, ...]
    blocks: int  # that the run would compute
    seconds: float  # to read and segment this one
    total_seconds: float  # for all, on one worker like this process
    memory: int  # bytes for each worker
    gpu_memory: int | None
    notes: Sequence[str]
    warnings: Sequence[str]

    def boxes(self) -> list[tuple[slice, ...]]:
        """The box of each object within the block, in id order and in voxels of the volume."""
        boxes = self._boxes() + [part.start for part in self.crop]
        return [tuple(map(slice, *box)) for box in boxes.tolist()]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a PNG of the outlines over the image, in three planes."""
        write_bytes(picture_path(path), self._repr_png_())

    def _repr_png_(self) -> bytes:
        """Notebooks call this."""
        origin = np.array([part.start for part in self.crop])
        through = np.array(self.labels.shape) // 2 if self.at is None else self.at - origin
        if self.at is None and len(centres := (self._boxes().sum(axis=1) - 1) // 2):
            through = centres[np.argmin(np.abs(centres - through).sum(axis=1))]
        picture = sections(self.image, self.labels, through.tolist(), self.voxel_size, origin.tolist())
        picture.save(buffer := io.BytesIO(), "PNG")
        return buffer.getvalue()

    def __repr__(self) -> str:
        count = int(self.labels.max())
        place = ",".join(f"{part.start}:{part.stop}" for part in self.crop)
        when = "" if self.time is None else f" at time {self.time}"
        gpu = "" if self.gpu_memory is None else f" and {_size(self.gpu_memory)} on its GPU"
        lines = [
            f"block {place}{when}, halo {','.join(map(str, self.halo))}: "
            f"{count:,} object{'s' * (count != 1)} in {_duration(self.seconds)}",
            f"whole run: {self.blocks:,} block{'s' * (self.blocks != 1)}, about "
            f"{_duration(self.total_seconds)} on one worker like this, with {_size(self.memory)}{gpu}",
        ]
        return "\n".join([*lines, *self.notes])

    def _boxes(self) -> NDArray[np.int64]:
        return bounding_boxes(self.labels, int(self.labels.max()))[1:]


def picture_path(path: str | os.PathLike[str]) -> Path:
    """The checked path of a PNG to write. The suffix keeps a slip from replacing an image."""
    file = Path(path).expanduser().absolute()
    if file.suffix.lower() != ".png" or file.is_dir():
        raise InputError(f"the picture is a PNG file, so its name must end in .png, unlike {path}")
    if not file.parent.is_dir():
        raise InputError(f"the folder {file.parent} does not exist")
    return file


def _duration(seconds: float) -> str:
    for unit, length in {"days": 86400, "h": 3600, "min": 60}.items():
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.2f} s" if seconds < 10 else f"{seconds:.0f} s"


def _size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"
