"""What `resample` and `pyramid` share: checks of the method, and reading the source for a `Resampler`."""

from __future__ import annotations

from typing import Any

from numpy.typing import NDArray

from volproc.algorithms.boxes import Box, roi_of
from volproc.algorithms.resampling.resampler import AVERAGING, ReadBox
from volproc.errors import InputError
from volproc.graph.block import Block
from volproc.graph.volume import Volume

# Files round their voxel sizes, so two sizes that differ by less than this fraction count as equal.
VOXEL_SIZE_TOLERANCE = 1e-4


def refuse_averaged_labels(source: Volume, method: str) -> None:
    """Raise if `source` is marked as labels and `method` would average them."""
    if method in AVERAGING and source.meta.labels:
        raise InputError(
            f"{source} is marked as labels, and method={method!r} would invent ids between them; "
            "use 'mode' or 'nearest', or open it with labels=False"
        )


def method_notes(source: Volume, method: str, *, user_chosen: bool) -> list[str]:
    """Return a note if the method's fitness rests on a guess about whether `source` holds labels."""
    meta = source.meta
    if meta.labels is not None:
        return []
    if not user_chosen:
        guess, alternative = ("labels", "an image") if meta.is_labels else ("an image", "labels")
        return [
            f"{source} is {meta.dtype}, so it is taken for {guess} and gets method {method}; "
            f"open it with labels={not meta.is_labels} if it is {alternative}"
        ]
    if meta.is_labels and method in AVERAGING:
        return [
            f"{source} is {meta.dtype}, as labels often are, and method {method} averages its values; "
            "open it with labels=False to confirm that it is an image"
        ]
    return []


def box_reader(block: Block, volume: Volume) -> ReadBox:
    """Return a function that reads any box of `volume` at the block's time point, with a channel axis."""

    def read(box: Box) -> NDArray[Any]:
        roi = roi_of(box)
        return block.read(volume, roi).reshape(-1, *roi.shape)

    return read
