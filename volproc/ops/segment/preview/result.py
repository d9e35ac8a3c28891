"""The result of `preview`, and its picture."""

from __future__ import annotations

import io
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.boxes import Box
from volproc.algorithms.labels import bounding_boxes
from volproc.algorithms.segmentation.sections import sections
from volproc.errors import InputError
from volproc.memory import format_bytes
from volproc.storage.fs.atomic import write_bytes
from volproc.text import counted, duration


@dataclass(frozen=True, eq=False, repr=False)
class Preview:
    """One segmented block, and what it suggests for the whole run. Print it for a summary.

    Attributes
    ----------
    image : numpy.ndarray
        The block after preprocessing, without its halo.
    labels : numpy.ndarray of uint32
        The objects in the block, as 1..N.
    crop : tuple of slice
        Where the block lies in the volume.
    time : int or None
        The block's time point, if the volume has a time axis.
    at : tuple of int or None
        The voxel that was asked for, if any.
    voxel_size : tuple of float
        The voxel size of the volume.
    halo : tuple of int
        The halo with which the block was segmented.
    blocks : int
        The number of blocks that the run would compute.
    seconds : float
        The time to read and segment this block, without loading the model.
    total_seconds : float
        An estimate of the time for all blocks, on one worker like this process.
    memory : int
        An estimate of the bytes that one worker needs.
    gpu_memory : int or None
        The bytes that torch reserved on the GPU, if it used one.
    notes : sequence of str
        Remarks on how the preview differs from a run.
    warnings : sequence of str
        The warnings that were also logged.
    """

    image: NDArray[Any]
    labels: NDArray[np.uint32]
    crop: Box
    time: int | None
    at: tuple[int, ...] | None
    voxel_size: tuple[float, ...]
    halo: tuple[int, ...]
    blocks: int
    seconds: float
    total_seconds: float
    memory: int
    gpu_memory: int | None
    notes: Sequence[str]
    warnings: Sequence[str]

    def boxes(self) -> list[Box]:
        """Return the bounding box of each object's part of the block.

        Returns
        -------
        list of tuple of slice
            The boxes in id order, in voxels of the volume.
        """
        boxes = self._boxes_in_block() + self._origin()
        return [tuple(map(slice, begin, end)) for begin, end in boxes.tolist()]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a picture of the objects' outlines over the image, in three planes.

        Parameters
        ----------
        path : str or path
            The file to write. Its name must end in ".png".
        """
        write_bytes(picture_path(path), self._repr_png_())

    def _repr_png_(self) -> bytes:
        """Return the picture as a PNG. Notebooks call this to show the preview."""
        voxel = self.voxel_to_show().tolist()
        return as_png(sections(self.image, self.labels, voxel, self.voxel_size, self._origin().tolist()))

    def place(self) -> str:
        """Return where the block lies, as text."""
        place = ",".join(f"{part.start}:{part.stop}" for part in self.crop)
        return place if self.time is None else f"{place} at time {self.time}"

    def __repr__(self) -> str:
        halo = ",".join(map(str, self.halo))
        objects = counted(int(self.labels.max()), "object")
        memory = format_bytes(self.memory)
        if self.gpu_memory is not None:
            memory += f" and {format_bytes(self.gpu_memory)} on its GPU"
        lines = [
            f"block {self.place()}, halo {halo}: {objects} in {duration(self.seconds)}",
            f"whole run: {counted(self.blocks, 'block')}, "
            f"about {duration(self.total_seconds)} on one worker like this, with {memory}",
        ]
        return "\n".join([*lines, *self.notes])

    def _origin(self) -> NDArray[np.int64]:
        return np.array([part.start for part in self.crop])

    def _boxes_in_block(self) -> NDArray[np.int64]:
        return bounding_boxes(self.labels, int(self.labels.max()))[1:]

    def voxel_to_show(self) -> NDArray[np.int64]:
        """Return the voxel of the block that the picture's planes pass through.

        It is the voxel that was asked for, or else the centre of the object nearest to the block's middle.
        """
        if self.at is not None:
            return self.at - self._origin()
        middle = np.array(self.labels.shape) // 2
        centres = (self._boxes_in_block().sum(axis=1) - 1) // 2
        if not len(centres):
            return middle
        return centres[np.argmin(np.abs(centres - middle).sum(axis=1))]


def as_png(picture: Any) -> bytes:
    """Return a picture of Pillow's as the content of a PNG file."""
    buffer = io.BytesIO()
    picture.save(buffer, "PNG")
    return buffer.getvalue()


def picture_path(path: str | os.PathLike[str]) -> Path:
    """Return the checked path of a PNG to write. Requiring the suffix keeps a slip from replacing data."""
    file = Path(path).expanduser().absolute()
    if file.suffix.lower() != ".png" or file.is_dir():
        raise InputError(f"the picture is a PNG file, so its name must end in .png, unlike {path}")
    if not file.parent.is_dir():
        raise InputError(f"the folder {file.parent} does not exist")
    return file
