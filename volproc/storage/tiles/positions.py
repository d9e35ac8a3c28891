"""Files that list tiles and their positions: Fiji's, MIST's and tables. All put x first."""

from __future__ import annotations

import csv
import json
import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from volproc.errors import InputError
from volproc.storage.tiles.numbers import read_numbers
from volproc.storage.units import normalise_unit

PIXELS = "pixel"
FIJI_HEAD = "# Registered by volproc"
_LARGEST = 2**26  # bytes
_DIM = re.compile(r"dim\s*=\s*(\S*?)[\s;,]*", re.I)
_FIJI = re.compile(r"(?P<name>.+?)\s*;\s*(?P<series>\d*)\s*;\s*\((?P<at>[^()]*)\)[\s;,]*")
_MIST = re.compile(r"file\s*:\s*(?P<name>.+?)\s*;(?:.*;)?\s*position\s*:\s*\((?P<at>[^()]*)\).*", re.I)
_FILE_COLUMNS = (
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
_AXIS_COLUMN = re.compile(
    r"(?:(?:stage|position|pos) ?)*([xyz])(?: ?(?:stage|position|pos))*(?: (?:in )?(\S+))?"
)
_PIXEL_WORDS = ("px", "pix", "pixel", "pixels", "vx", "voxel", "voxels")


@dataclass(frozen=True)
class Positions:
    """Tiles in the order of the file. `units` has one entry for each of x, y and z that is given."""

    names: list[str]
    lines: list[int]
    coordinates: list[tuple[float, ...]]
    units: tuple[str | None, ...]  # PIXELS, a length, or None if the file does not say


def read_positions(path: Path) -> Positions:
    if path.stat().st_size > _LARGEST:
        raise InputError(f"{path} is over {_LARGEST >> 20} MiB, too large for a list of tiles")
    data = path.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:  # what Excel saves; guessing libraries take some valid UTF-8 for it
        text = data.decode("cp1252", "replace")
    return parse_positions(text, str(path))


def parse_positions(text: str, owner: str) -> Positions:
    """Tell the format from the content, and parse it."""
    lines = [(number, line) for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1)]
    used = [(number, line.strip()) for number, line in lines if line.strip(' \t\xa0;,"\x1a')]
    if any(_MIST.fullmatch(line) for _, line in used):
        found = _parse_mist(used, owner)
    elif any(_DIM.fullmatch(line) or _FIJI.fullmatch(line) for _, line in used):
        found = _parse_fiji(used, owner)
    else:
        found = _parse_table(used, owner)
    if not found.names:
        raise InputError(f"{owner} lists no tiles")
    return found


def fiji_text(names: Sequence[str], coordinates: Iterable[Sequence[float]]) -> str:
    """A TileConfiguration.txt. Coordinates are pixels, x first."""
    if odd := [name for name in names if re.search(r"[;\r\n]|^#", name)]:
        raise InputError(f"Fiji's format cannot hold the name {odd[0]!r}; rename that tile")
    rows = [[repr(round(float(value), 4) + 0.0) for value in at] for at in coordinates]
    tiles = (f"{name}; ; ({', '.join(row)})\n" for name, row in zip(names, rows, strict=True))
    return f"{FIJI_HEAD}\ndim = {len(rows[0])}\n\n{''.join(tiles)}"


def locate(positions: Positions, path: Path) -> list[str]:
    """Each tile's path or URL. A name that is not there as written may differ in case, accents or slashes."""
    listings: dict[Path, dict[str, list[Path]]] = {}

    def find(folder: Path, part: str) -> Path:
        if (folder / part).exists() or not folder.is_dir():
            return folder / part
        if folder not in listings:
            listings[folder] = {}
            for entry in folder.iterdir():
                listings[folder].setdefault(_folded(entry.name), []).append(entry)
        alike = listings[folder].get(_folded(part), [])
        return alike[0] if len(alike) == 1 else folder / part

    found: dict[str, int] = {}
    for name, line in zip(positions.names, positions.lines, strict=True):
        if "://" not in name:
            tile = path.parent
            for part in Path(name.replace("\\", "/")).parts:
                tile = find(tile, part)
            if not tile.exists():
                raise InputError(f"{path}, line {line}: there is no tile {tile}")
            name = os.path.abspath(tile)
        if found.setdefault(name, line) != line:
            raise InputError(f"{path}, line {line}: {name} is on line {found[name]} already")
    return list(found)


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()


def _parse_mist(lines: list[tuple[int, str]], owner: str) -> Positions:
    example = "file: a.tif; corr: 0.9; position: (248, 3); grid: (1, 0);"
    return _in_pixels(_matches(lines, _MIST, r"file\s*:|position\s*:", example, owner), 2, owner)


def _parse_fiji(lines: list[tuple[int, str]], owner: str) -> Positions:
    count = None
    for number, line in lines:
        if stated := _DIM.fullmatch(line):
            if stated[1] not in ("2", "3") or count not in (None, int(stated[1])):
                raise InputError(f"{owner}, line {number}: dim must be 2 or 3 throughout, not {stated[1]!r}")
            count = int(stated[1])
    rest = [(n, line) for n, line in lines if not re.match(r"(dim|multiseries)\s*=", line, re.I)]
    rows = _matches(rest, _FIJI, r";.*[\d(]|\(.*\d.*,.*\d", "a.tif; ; (921.0, 0.0)", owner)
    for number, row in rows:
        if int(row["series"] or 0):
            raise InputError(
                f"{owner}, line {number}: series {row['series']} of {row['name']} cannot be read "
                "from here; save each tile as a file of its own"
            )
    return _in_pixels(rows, count, owner)


def _matches(
    lines: list[tuple[int, str]], pattern: re.Pattern[str], telltale: str, example: str, owner: str
) -> list[tuple[int, re.Match[str]]]:
    """The tiles' lines. Others before the first are titles, unless they have the `telltale` of a tile's."""
    rows = []
    for number, line in lines:
        if line.startswith("#"):
            continue
        if row := pattern.fullmatch(line):
            rows.append((number, row))
        elif rows or re.search(telltale, line, re.I):
            raise InputError(f"{owner}, line {number}: expected a line like {example!r}, not {line[:80]!r}")
    return rows


def _in_pixels(rows: list[tuple[int, re.Match[str]]], count: int | None, owner: str) -> Positions:
    coordinates = []
    for number, row in rows:
        parts = re.split(r";|,\s", row["at"])  # which leaves decimal commas alone
        if len(parts) < (count or 2):
            parts = row["at"].split(",")
        count = count or min(max(len(parts), 2), 3)
        if len(parts) != count:
            raise InputError(f"{owner}, line {number}: ({row['at']}) is not a position of {count} numbers")
        coordinates.append(parts)
    lines = [number for number, _ in rows]
    names = [row["name"].strip('"') for _, row in rows]
    return Positions(names, lines, read_numbers(coordinates, lines, owner), (PIXELS,) * (count or 2))


def _parse_table(lines: list[tuple[int, str]], owner: str) -> Positions:
    for at, (number, line) in enumerate(lines):
        for delimiter in ",;\t|":
            header = _cells(line.lstrip("# "), delimiter)
            if columns := _columns(header, f"{owner}, line {number}"):
                return _table_rows(lines[at + 1 :], delimiter, len(header), *columns, owner)
    first = f" (line {lines[0][0]} is {lines[0][1][:60]!r})" if lines else ""
    raise InputError(
        f"{owner} is not Fiji's TileConfiguration.txt, MIST's global positions, "
        f"or a table with a header such as 'file,x (um),y (um)'{first}"
    )


def _table_rows(
    lines: list[tuple[int, str]],
    delimiter: str,
    width: int,
    columns: list[int],
    units: tuple[str | None, ...],
    owner: str,
) -> Positions:
    numbers, rows = [], []
    for number, line in lines:
        if line.startswith("#"):
            continue
        cells = _cells(line, delimiter)
        # More cells than the header has are decimal commas without quotes, which shift the columns.
        if len(cells) <= max(columns) or any(cells[width:]) or not cells[columns[0]]:
            raise InputError(
                f"{owner}, line {number}: {line[:80]!r} does not have a file and a position "
                f"in the header's {width} columns"
            )
        numbers.append(number)
        rows.append([cells[column] for column in columns])
    coordinates = read_numbers([row[1:] for row in rows], numbers, owner, semicolons=delimiter == ";")
    return Positions([row[0] for row in rows], numbers, coordinates, units)


def _cells(line: str, delimiter: str) -> list[str]:
    line = line[: csv.field_size_limit()]
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]


def _columns(header: list[str], where: str) -> tuple[list[int], tuple[str | None, ...]] | None:
    """The columns of file, x, y and maybe z, and the axes' units; None if this is no header."""
    words = [re.sub(r"[\W_]+", " ", _folded(cell)).strip() for cell in header]
    joined = [word.replace(" ", "") for word in words]
    files = [joined.index(name) for name in _FILE_COLUMNS if name in joined]
    axes: dict[str, list[tuple[int, str | None]]] = {}
    for column, word in enumerate(words):
        if named := _AXIS_COLUMN.fullmatch(word):
            axes.setdefault(named[1], []).append((column, named[2]))
    if not files or not {"x", "y"} <= axes.keys():
        return None
    picked = []
    for axis, named_columns in sorted(axes.items()):
        known = [(column, unit) for column, word in named_columns if (unit := _unit(word)) != ""]
        if len(known) != 1:
            shown = " and ".join(repr(header[column]) for column, _ in named_columns)
            raise InputError(f"{where}: need one column such as '{axis} (um)' or '{axis} (px)', not {shown}")
        picked += known
    return [files[0], *(column for column, _ in picked)], tuple(unit for _, unit in picked)


def _unit(word: str | None) -> str | None:
    """The unit that a header names; "" if the word is not one."""
    if word is None:
        return None
    if word in _PIXEL_WORDS:
        return PIXELS
    try:
        return normalise_unit(word) or ""
    except InputError:
        return ""
