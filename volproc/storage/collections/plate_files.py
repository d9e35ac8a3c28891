"""Grouping files that are named by well and field, as Yokogawa, Opera and ImageXpress save them."""

from __future__ import annotations

import re
import string
from collections.abc import Sequence

from volproc.errors import InputError
from volproc.storage.fs import paths

# A well is named B03, B3 or "B - 03", or by Opera r02c03.
_WELL = r"(?:r\d+c\d+|[A-Za-z]{1,2}(?: - )?\d+)"
_LETTERED_WELL = re.compile(r"(?P<row>[A-Za-z]+)(?: - )?(?P<column>\d+)")
_NUMBERED_WELL = re.compile(r"r(?P<row>\d+)c(?P<column>\d+)")
_AXIS = re.compile(r"\{[tczyx]\}")
_AXIS_GROUP = re.compile(r"\(\?P<[tczyx]>")
# ImageXpress appends an identifier to the number of the wavelength, with nothing between the two.
_CHANNEL = r"(?P<c>\d(?=[0-9A-Fa-f]{8}-[0-9A-Fa-f]{4}-)|\d+)"
_THUMBNAIL = re.compile("_thumb", re.IGNORECASE)  # ImageXpress saves one beside each image


def names_wells(pattern: object) -> bool:
    return isinstance(pattern, str) and "{well}" in pattern


def group(files: Sequence[str], pattern: str) -> dict[str, str | list[str]]:
    """Return the file or files of each field, by a name such as B/03/1. Other files are left out.

    A field has the number that the files give it. Without `{field}` in the pattern, that is 0.
    """
    expression = pattern.replace("{well}", f"(?P<well>{_WELL})", 1).replace("{field}", r"(?P<field>\d+)", 1)
    try:
        compiled = re.compile(_AXIS.sub(r"\\d+", expression))
    except re.error as error:
        raise InputError(f"pattern {pattern!r} is not a regular expression: {error}") from None

    place = paths.shared_folder(files)
    fields: dict[tuple[int, int, int], list[str]] = {}
    for file in files:
        match = compiled.search(paths.name(file)) or compiled.search(file.removeprefix(place))
        if match is not None and not _THUMBNAIL.search(paths.name(file)):
            field = int(match.groupdict().get("field") or 0)
            fields.setdefault((*_row_and_column(match["well"]), field), []).append(file)
    if not fields:
        raise InputError(f"pattern {pattern!r} matches none of the files, such as {files[0]}")

    has_axes = within_field(pattern) is not None
    grouped: dict[str, str | list[str]] = {}
    for (row, column, field), field_files in sorted(fields.items()):
        if len(field_files) > 1 and not has_axes:
            raise InputError(
                f"{field_files[0]} and {paths.name(field_files[1])} are the same field; add {{c}}, {{z}} or "
                f"{{t}} to the pattern {pattern!r} for the numbers in which they differ"
            )
        grouped[f"{_row_name(row)}/{column:02}/{field}"] = field_files if has_axes else field_files[0]
    return grouped


def within_field(pattern: str) -> str | None:
    """Return the pattern that arranges the files of one field, or None if it names no axis."""
    if not _AXIS.search(pattern) and not _AXIS_GROUP.search(pattern):
        return None
    return pattern.replace("{well}", _WELL).replace("{field}", r"\d+").replace("{c}", _CHANNEL)


def _row_and_column(well: str) -> tuple[int, int]:
    """Return both counted from 1. The row after Z is AA."""
    if numbered := _NUMBERED_WELL.fullmatch(well):
        return int(numbered["row"]), int(numbered["column"])
    lettered = _LETTERED_WELL.fullmatch(well)
    assert lettered is not None
    row = 0
    for letter in lettered["row"].upper():
        row = 26 * row + string.ascii_uppercase.index(letter) + 1
    return row, int(lettered["column"])


def _row_name(row: int) -> str:
    before, last = divmod(row - 1, 26)
    return (_row_name(before) if before > 0 else "") + string.ascii_uppercase[last]
