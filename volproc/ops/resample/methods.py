"""What pyramids and resampling share: the choice of a method, and reading for a `Resampler`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from volproc.algorithms.boxes import Box, roi_of
from volproc.algorithms.resampling.resampler import AVERAGING, Read
from volproc.errors import InputError
from volproc.graph.block import Block
from volproc.graph.volume import Volume
from volproc.storage.meta import Meta


def refuse_averaged_labels(source: Volume, method: str) -> None:
    if method in AVERAGING and source.meta.labels:
        raise InputError(
            f"{source} is marked as labels, and method={method!r} would invent ids between them; "
            "use 'mode' or 'nearest', or open it with labels=False"
        )


def guess_notes(source: Volume, method: str, *, given: bool) -> list[str]:
    """What to tell the user if nobody said whether `source` holds labels, and that matters."""
    meta = source.meta
    if meta.labels is not None:
        return []
    if given:
        risky = meta.is_labels and method in AVERAGING
        said = f"{source} is {meta.dtype}, as labels often are, and method {method} averages its values"
        return [f"{said}; open it with labels=False to confirm that it is an image"] if risky else []
    kind, other = ("labels", "an image") if meta.is_labels else ("an image", "labels")
    return [
        f"{source} is {meta.dtype}, so it is taken for {kind} and gets method {method}; "
        f"open it with labels={not meta.is_labels} if it is {other}"
    ]


def levels_found(levels: Sequence[Meta]) -> str:
    return f"{len(levels)} levels, down to shape {levels[-1].shape}" if len(levels) > 1 else "1 level"


def box_reader(block: Block, volume: Volume) -> Read:
    """Reads boxes of `volume` at the block's time point, always with a channel axis."""

    def read(box: Box) -> NDArray[Any]:
        roi = roi_of(box)
        return block.read(volume, roi).reshape(-1, *roi.shape)

    return read
