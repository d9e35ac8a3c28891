"""What a file of tile positions says, whichever format it has."""

from __future__ import annotations

import unicodedata
from dataclasses import dataclass

PIXELS = "pixel"
NumberedLine = tuple[int, str]  # a line's number, counted from 1, and its text


@dataclass(frozen=True)
class Positions:
    """The tiles that a file lists, in the order of the file."""

    names: list[str]  # paths or URLs, as they are written
    line_numbers: list[int]  # for messages
    coordinates: list[tuple[float, ...]]  # (x, y) or (x, y, z): x comes first, unlike elsewhere in volproc
    units: tuple[str | None, ...]  # for each axis: PIXELS, a unit of length, or None if the file does not say
    series: list[int | None] | None = None  # for each tile, the number of its image in the file, if any


def fold_case(text: str) -> str:
    """Return `text` in a form that is the same whatever its case, and however its accents are composed."""
    return unicodedata.normalize("NFKC", text).casefold()
