"""Tables of tile positions, with a header such as "file,x (um),y (um)"."""

from __future__ import annotations

import csv
import re

from volproc.errors import InputError
from volproc.storage.tiles.numbers import read_numbers
from volproc.storage.tiles.positions import PIXELS, NumberedLine, Positions, fold_case
from volproc.storage.units import normalise_unit

_DELIMITERS = ",;\t|"
# If a table has several of these columns, the first in this list names the tiles.
_FILE_TITLES = (
    "file",
    "filename",
    "filepath",
    "path",
    "url",
    "image",
    "imagename",
    "name",
    "tilename",
    "tile",
)
# Such as "x", "stage x um" or "x position in microns", once `_title_words` has removed the punctuation.
_AXIS_TITLE = re.compile(
    r"(?:(?:stage|position|pos) ?)*(?P<axis>[xyz])(?: ?(?:stage|position|pos))*(?: (?:in )?(?P<unit>\S+))?"
)
_PIXEL_WORDS = ("px", "pix", "pixel", "pixels", "vx", "voxel", "voxels")
# What is left of "µm" in text that has been through the wrong encoding. It must not pass for meters.
_LOST_PREFIX = re.compile("[?\N{REPLACEMENT CHARACTER}]m", re.I)


def parse_table(lines: list[NumberedLine], file_name: str) -> Positions | None:
    """Return the tiles of a table, or None if no line is a header. Lines above the header are skipped."""
    for index, (number, line) in enumerate(lines):
        for delimiter in _DELIMITERS:
            header = _split(line.lstrip("# "), delimiter)
            if _is_header(header):
                return _parse_rows(header, number, lines[index + 1 :], delimiter, file_name)
    return None


def _parse_rows(
    header: list[str], header_number: int, lines: list[NumberedLine], delimiter: str, file_name: str
) -> Positions:
    """Return the tiles in the `lines` below a header."""
    file_column = _file_columns(header)[0]
    units = _position_columns(header, f"{file_name}, line {header_number}")
    last_needed = max(file_column, *units)
    names, line_numbers, rows = [], [], []
    for number, line in lines:
        if line.startswith("#"):
            continue
        cells = _split(line, delimiter)
        # More cells than the header has come from decimal commas without quotes, which shift the columns.
        if len(cells) <= last_needed or any(cells[len(header) :]) or not cells[file_column]:
            raise InputError(
                f"{file_name}, line {number}: {line[:80]!r} does not have a file and a position "
                f"in the header's {len(header)} columns"
            )
        names.append(cells[file_column])
        line_numbers.append(number)
        rows.append([cells[column] for column in units])
    usual_mark = "," if delimiter == ";" else "."
    coordinates = read_numbers(rows, line_numbers, file_name, usual_mark=usual_mark)
    return Positions(names, line_numbers, coordinates, tuple(units.values()))


def _split(line: str, delimiter: str) -> list[str]:
    """Return the cells of one line."""
    line = line[: csv.field_size_limit()]  # the csv module raises an error for a longer cell
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def _title_words(title: str) -> str:
    """Return a column's title in lower case, with single spaces in place of its punctuation."""
    return re.sub(r"[\W_]+", " ", fold_case(title)).strip()


def _is_header(cells: list[str]) -> bool:
    axes = _axis_columns(cells)
    return bool(_file_columns(cells)) and "x" in axes and "y" in axes


def _file_columns(header: list[str]) -> list[int]:
    """Return the columns that may name the tiles, the likeliest first."""
    titles = [_title_words(title).replace(" ", "") for title in header]
    return [titles.index(title) for title in _FILE_TITLES if title in titles]


def _axis_columns(header: list[str]) -> dict[str, dict[int, str | None]]:
    """Return, for each axis, the columns that name it, each with the word that follows the axis, if any."""
    axes: dict[str, dict[int, str | None]] = {}
    for column, title in enumerate(header):
        if match := _AXIS_TITLE.fullmatch(_title_words(title)):
            axes.setdefault(match["axis"], {})[column] = match["unit"]
    return axes


def _position_columns(header: list[str], where: str) -> dict[int, str | None]:
    """Return the columns of x, y and perhaps z, in that order, each with its unit."""
    units: dict[int, str | None] = {}
    for axis, candidates in sorted(_axis_columns(header).items()):
        # A column such as "x index" names the axis too, but holds no position.
        usable = [
            column
            for column, word in candidates.items()
            if word is None or (_unit_named(word) and not _LOST_PREFIX.search(header[column]))
        ]
        if len(usable) != 1:
            titles = " and ".join(repr(header[column]) for column in candidates)
            raise InputError(f"{where}: need one column such as '{axis} (um)' or '{axis} (px)', not {titles}")
        (column,) = usable
        units[column] = _unit_named(candidates[column])
    return units


def _unit_named(word: str | None) -> str | None:
    """Return PIXELS or the unit of length that `word` names, or None if it names neither."""
    if word in _PIXEL_WORDS:
        return PIXELS
    try:
        return normalise_unit(word)
    except InputError:
        return None
