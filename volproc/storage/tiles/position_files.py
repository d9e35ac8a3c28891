"""Reading a file of tile positions in any format, and finding the tiles that it names."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable
from pathlib import Path

from volproc.errors import InputError
from volproc.storage.readers import formats
from volproc.storage.tiles import fiji, tables
from volproc.storage.tiles.positions import Positions, fold_case

_MAX_BYTES = 2**26
# Unicode, and what Excel saves in western Europe and America. Given a free choice, chardet takes short
# files in that encoding for others, and so garbles their names and units.
_ENCODINGS = (
    "utf-8",
    "utf-8-sig",
    "utf-16",
    "utf-16-le",
    "utf-16-be",
    "utf-32",
    "utf-32-le",
    "utf-32-be",
    "cp1252",
)
_DOS_END_OF_FILE = "\x1a"
_BLANK = ' \t\N{NO-BREAK SPACE};,"' + _DOS_END_OF_FILE  # a spreadsheet saves an empty row as its delimiters
_FORMATS = (
    "Fiji's TileConfiguration.txt, MIST's global positions, or a table with a header such as "
    "'file,x (um),y (um)'"
)


def read_positions(path: Path) -> Positions:
    """Return the tiles that a file lists.

    A wrong guess at the encoding changes only characters outside ASCII. It cannot move a tile, because a
    garbled number or unit is refused, and a garbled name is not found.
    """
    import chardet

    if path.stat().st_size > _MAX_BYTES:
        raise InputError(f"{path} is over {_MAX_BYTES >> 20} MiB, too large for a list of tiles")
    data = path.read_bytes()
    content = data.removesuffix(_DOS_END_OF_FILE.encode())  # that mark makes a short file look binary
    encoding = chardet.detect(content, include_encodings=_ENCODINGS, max_bytes=_MAX_BYTES)["encoding"]
    if encoding is None:
        raise InputError(f"{path} is not text, so it is not {_FORMATS}")
    return parse_positions(data.decode(encoding, "replace"), str(path))


def parse_positions(text: str, file_name: str) -> Positions:
    """Return the tiles that `text` lists. Its content tells the format; `file_name` is for messages."""
    numbered = enumerate(re.split(r"\r\n|\r|\n", text), 1)
    lines = [(number, line.strip()) for number, line in numbered if line.strip(_BLANK)]
    positions: Positions | None
    if fiji.is_mist(lines):
        positions = fiji.parse_mist(lines, file_name)
    elif fiji.is_fiji(lines):
        positions = fiji.parse_fiji(lines, file_name)
    else:
        positions = tables.parse_table(lines, file_name)
    if positions is None:
        message = f"{file_name} is not {_FORMATS}"
        if lines:
            number, line = lines[0]
            message += f" (line {number} is {line[:60]!r})"
        raise InputError(message)
    if not positions.names:
        raise InputError(f"{file_name} lists no tiles")
    return positions


def locate_tiles(positions: Positions, path: Path) -> list[str]:
    """Return the absolute path or the URL of each tile that the file at `path` lists.

    Names are relative to that file. They may differ from those on disk in case, in the way their accents
    are composed, and in the direction of their slashes.
    """
    list_folder = functools.cache(_entries_by_folded_name)
    line_of_tile: dict[str, int] = {}
    list_images = functools.cache(formats.images_in)
    all_series = positions.series or [None] * len(positions.names)
    for name, number, series in zip(positions.names, positions.line_numbers, all_series, strict=True):
        if "://" in name:
            tile = name
        else:
            found = _resolve(path.parent, name, list_folder)
            if not found.exists() and formats.split(str(found)) is None:
                raise InputError(f"{path}, line {number}: there is no tile {found}")
            tile = os.path.abspath(found)
        # Series 0 of a file of one image is that file.
        if series or (series == 0 and os.path.isfile(tile) and list_images(tile)[1:]):
            tile = f"{tile}/{series}"
        if tile in line_of_tile:
            raise InputError(f"{path}, line {number}: {tile} is on line {line_of_tile[tile]} already")
        line_of_tile[tile] = number
    return list(line_of_tile)


def file_and_series(tile: str) -> tuple[str, int | None]:
    """Return the file of a tile that is one of a file's numbered images, and its number. Else just `tile`."""
    file, name = formats.split(tile) or (tile, "")
    if not name or not tile.startswith(f"{file}/"):
        return tile, None
    names = formats.images_in(file)
    if name in names and formats.is_native(file):
        return file, names.index(name)
    return (file, int(name)) if name.isdecimal() else (tile, None)


def _resolve(folder: Path, name: str, list_folder: Callable[[Path], dict[str, list[Path]]]) -> Path:
    """Return `folder / name`. A part that is not there as written gives way to the one entry like it."""
    path = folder
    for part in Path(name.replace("\\", "/")).parts:
        alike = []
        if not (path / part).exists() and path.is_dir():
            alike = list_folder(path).get(fold_case(part), [])
        path = alike[0] if len(alike) == 1 else path / part
    return path


def _entries_by_folded_name(folder: Path) -> dict[str, list[Path]]:
    entries: dict[str, list[Path]] = {}
    for entry in folder.iterdir():
        entries.setdefault(fold_case(entry.name), []).append(entry)
    return entries
