"""Fiji's TileConfiguration.txt, and the global positions of MIST. Both count pixels, with x first."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from volproc.errors import InputError
from volproc.storage.tiles.numbers import read_numbers
from volproc.storage.tiles.positions import PIXELS, NumberedLine, Positions

EXPORT_HEADER = "# Registered by volproc"  # the first line of each file that volproc exports

_FIJI_EXAMPLE = "a.tif; ; (921.0, 0.0)"
_FIJI_TILE = re.compile(r"(?P<name>.+?)\s*;\s*(?P<series>\d{0,9})\s*;\s*\((?P<position>[^()]*)\)[\s;,]*")
_LIKE_A_FIJI_TILE = re.compile(r";.*[\d(]|\(.*\d.*,.*\d")
_FIJI_DIM = re.compile(r"dim\s*=\s*(\S*?)[\s;,]*", re.I)
_FIJI_MULTISERIES = re.compile(r"multiseries\s*=\s*true[\s;,]*", re.I)
_FIJI_SETTING = re.compile(r"(dim|multiseries)\s*=", re.I)

_WIDE_SEPARATOR = re.compile(r";|,\s")
_LIKE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")

_MIST_EXAMPLE = "file: a.tif; corr: 0.9; position: (248, 3); grid: (1, 0);"
_MIST_TILE = re.compile(
    r"file\s*:\s*(?P<name>.+?)\s*;(?:.*;)?\s*position\s*:\s*\((?P<position>[^()]*)\).*", re.I
)
_LIKE_A_MIST_TILE = re.compile(r"file\s*:|position\s*:", re.I)

_MatchedLine = tuple[int, re.Match[str]]  # a tile's line number, and the parts of its line


def is_mist(lines: list[NumberedLine]) -> bool:
    return any(_MIST_TILE.fullmatch(line) for _, line in lines)


def is_fiji(lines: list[NumberedLine]) -> bool:
    return any(_FIJI_DIM.fullmatch(line) or _FIJI_TILE.fullmatch(line) for _, line in lines)


def parse_mist(lines: list[NumberedLine], file_name: str) -> Positions:
    """Return the tiles of a file of MIST's global positions, which is always 2D."""
    tiles = _match_tiles(lines, _MIST_TILE, _LIKE_A_MIST_TILE, _MIST_EXAMPLE, file_name)
    return _to_positions(tiles, 2, file_name)


def parse_fiji(lines: list[NumberedLine], file_name: str) -> Positions:
    """Return the tiles of a TileConfiguration.txt."""
    ndim = _stated_ndim(lines, file_name)
    is_multiseries = any(_FIJI_MULTISERIES.fullmatch(line) for _, line in lines)
    lines = [(number, line) for number, line in lines if not _FIJI_SETTING.match(line)]
    tiles = _match_tiles(lines, _FIJI_TILE, _LIKE_A_FIJI_TILE, _FIJI_EXAMPLE, file_name)
    for number, tile in tiles:
        if int(tile["series"] or 0) != 0 and not is_multiseries:  # Fiji would read series 0 in silence
            raise InputError(
                f"{file_name}, line {number}: series {tile['series']} of {tile['name']} counts only in a "
                "file with the line 'multiseries = true'; add that line"
            )
    series = [int(tile["series"]) if tile["series"] else None for _, tile in tiles]
    return replace(_to_positions(tiles, ndim, file_name), series=series)


def format_fiji(
    names: Sequence[str], coordinates: Iterable[Sequence[float]], series: Sequence[int | None] = ()
) -> str:
    """Return the text of a TileConfiguration.txt.

    `coordinates` are pixels, with x first. `series` numbers the tiles that are one of a file's images.
    """
    for name in names:
        if re.search(r"[;\r\n]|^#", name):
            raise InputError(f"Fiji's format cannot hold the name {name!r}; rename that tile")
    # Adding 0.0 turns -0.0 into 0.0.
    rows = [[repr(round(float(value), 4) + 0.0) for value in position] for position in coordinates]
    settings = f"dim = {len(rows[0])}\n"
    numbers = [""] * len(names)
    if any(number is not None for number in series):
        settings += "multiseries = true\n"
        numbers = [str(number or 0) for number in series]
    tiles = [
        f"{name}; {number}; ({', '.join(row)})\n"
        for name, number, row in zip(names, numbers, rows, strict=True)
    ]
    return f"{EXPORT_HEADER}\n{settings}\n{''.join(tiles)}"


def _stated_ndim(lines: list[NumberedLine], file_name: str) -> int | None:
    """Return the number of axes that a line such as "dim = 2" states, or None if there is no such line."""
    ndim = None
    for number, line in lines:
        match = _FIJI_DIM.fullmatch(line)
        if match is None:
            continue
        stated = match[1]
        if stated not in ("2", "3") or ndim not in (None, int(stated)):
            raise InputError(f"{file_name}, line {number}: dim must be 2 or 3 throughout, not {stated!r}")
        ndim = int(stated)
    return ndim


def _match_tiles(
    lines: list[NumberedLine],
    tile: re.Pattern[str],
    like_a_tile: re.Pattern[str],
    example: str,
    file_name: str,
) -> list[_MatchedLine]:
    """Return the lines that match the pattern `tile`.

    Comments are skipped, and so are titles above the first tile. Any other line is refused. A line that
    is `like_a_tile` never counts as a title, so that a damaged first tile is not silently lost.
    """
    tiles = []
    for number, line in lines:
        if line.startswith("#"):
            continue
        if match := tile.fullmatch(line):
            tiles.append((number, match))
        elif tiles or like_a_tile.search(line):
            raise InputError(
                f"{file_name}, line {number}: expected a line like {example!r}, not {line[:80]!r}"
            )
    return tiles


def _to_positions(tiles: list[_MatchedLine], ndim: int | None, file_name: str) -> Positions:
    """Return the names and coordinates in the matched lines. If `ndim` is None, the first tile decides it."""
    # Where numbers are set apart by more than a comma, a bare one may be a decimal or thousands mark.
    has_wide_separators = any(_WIDE_SEPARATOR.search(tile["position"].strip()) for _, tile in tiles)
    rows = []
    for number, tile in tiles:
        position = tile["position"]
        parts = _WIDE_SEPARATOR.split(position)
        if len(parts) < (ndim or 2):
            if has_wide_separators and any(_LIKE_THOUSANDS.fullmatch(part.strip()) for part in parts):
                raise InputError(
                    f"{file_name}, line {number}: ({position}) has too few numbers, unless a comma without a "
                    "space parts two; add the space, or the missing number"
                )
            parts = position.split(",")
        if ndim is None:
            ndim = 3 if len(parts) >= 3 else 2
        if len(parts) != ndim:
            raise InputError(f"{file_name}, line {number}: ({position}) is not a position of {ndim} numbers")
        rows.append(parts)
    line_numbers = [number for number, _ in tiles]
    return Positions(
        names=[tile["name"].strip('"') for _, tile in tiles],
        line_numbers=line_numbers,
        coordinates=read_numbers(rows, line_numbers, file_name),
        units=(PIXELS,) * (ndim or 2),
    )
