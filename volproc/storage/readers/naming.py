"""The places that the names of a set of files give them."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from volproc.errors import InputError
from volproc.storage.fs import paths

STACKED = "?"  # the axis of a sequence that the names do not label
_BLOCKS = re.compile(r"z(?P<z>\d+)[_-]?y(?P<y>\d+)[_-]?x(?P<x>\d+)", re.I)
_LABELS = re.compile(r"(?<![a-z])(?:(?P<t>t|tp|time)|(?P<c>c|ch|channel)|(?P<z>z|slice|plane))[_=-]?$")
_AS_LIST = "pass a list of the files to take them as they are"


@dataclass(frozen=True)
class Arrangement:
    """Files that fill a grid, in C order."""

    files: list[str]
    counts: dict[str, int]  # by axis, in the order tczyx
    steps: dict[str, int]  # between the numbers in neighbouring names


def arrange(files: Sequence[str], pattern: str | None) -> Arrangement:
    """The grid that `pattern` finds in the names, or else that their numbers suggest."""
    if pattern is not None:
        return _by_pattern(files, _compiled(pattern))
    stems = [name.rpartition(".")[0].casefold() for name in _names(files)]
    parts = [re.split(r"(\d+)", stem) for stem in stems]
    forms = Counter(tuple(each[::2]) for each in parts)
    usual, count = forms.most_common(1)[0]
    if count == 1 or len(set(stems)) == 1:  # nothing is numbered
        return Arrangement(list(files), {STACKED: len(files)}, {})
    if count < len(files):
        named = {tuple(each[::2]) == usual: file for file, each in zip(files, parts, strict=True)}
        glob = re.sub(r"\d+", "*", paths.name(named[True]))
        raise InputError(
            f"{named[False]} is not named like the {count} other files; choose the slices with a glob "
            f"such as '{glob}', or {_AS_LIST}"
        )
    columns = {i: [int(each[i]) for each in parts] for i in range(1, len(parts[0]), 2)}
    varying = {i: column for i, column in columns.items() if len(set(column)) > 1}
    labelled = {m.lastgroup: varying[i] for i in varying if (m := _LABELS.search(parts[0][i - 1]))}
    if all(map(_BLOCKS.search, stems)) and any(parts[0][i - 1].endswith(("x", "y")) for i in varying):
        return _by_pattern(files, _BLOCKS)
    # Beside the slice's number, a name may hold a time stamp or a stage position.
    unique = [i for i, column in varying.items() if len(set(column)) == len(files)]
    if unique and all(len(set(column)) == len(files) for column in labelled.values()):
        best = min(unique, key=lambda i: max(varying[i]) - min(varying[i]))
        label = _LABELS.search(parts[0][best - 1])
        axis = str(label.lastgroup if label else "")
        grid = _filled(files, {axis: varying[best]})
        return Arrangement(grid.files, {STACKED + axis: len(files)}, grid.steps)
    if len(labelled) == len(varying) - 1 and "z" not in labelled:
        labelled["z"] = next(
            c for c in varying.values() if all(c is not other for other in labelled.values())
        )
    if len(labelled) < max(len(varying), 2):
        raise InputError(
            f"cannot tell the order of files such as {files[0]} and {paths.name(files[1])}; say where "
            "each belongs with pattern=, as in 'z{z}_c{c}'. Tiles that overlap are for vp.open_tiles"
        )
    return _filled(files, {axis: labelled[axis] for axis in "tcz" if axis in labelled})


def _names(files: Sequence[str]) -> list[str]:
    """With their folders, if those are all that tells some of them apart."""
    names = [paths.name(file) for file in files]
    if len(set(names)) == len(set(files)):
        return names
    shared = paths.shared_folder(files)
    return [file.removeprefix(shared) for file in files]


def _compiled(pattern: str | re.Pattern[str]) -> re.Pattern[str]:
    try:
        if isinstance(pattern, str):
            pattern = re.sub(r"\{([tczyx])\}", r"(?P<\1>\\d+)", pattern)
        compiled = re.compile(pattern)
    except (re.error, TypeError) as error:
        raise InputError(f"pattern {pattern!r} is not a regular expression: {error}") from None
    names = [name.lower() for name in compiled.groupindex]
    if not (set(names) <= set("tczyx") if names else 1 <= compiled.groups <= 3):
        raise InputError(
            f"pattern {pattern!r} must mark the numbers of a name, as in '_Z{{z}}Y{{y}}X{{x}}': "
            "with t, c, z, y or x in braces, or with groups of those names"
        )
    return compiled


def _by_pattern(files: Sequence[str], pattern: re.Pattern[str]) -> Arrangement:
    groups = {name.lower(): number for name, number in pattern.groupindex.items()}
    groups = groups or {axis: i + 1 for i, axis in enumerate(("z", "yx", "zyx")[pattern.groups - 1])}
    named = zip(files, _names(files), strict=True)
    found = {file: match for file, name in named if (match := pattern.search(name))}
    if not found:
        raise InputError(f"pattern '{pattern.pattern}' matches none of the files, such as {files[0]}")
    for file, match in found.items():
        if not all(re.fullmatch(r"-?\d+", match[number] or "") for number in groups.values()):
            raise InputError(f"pattern '{pattern.pattern}' finds {match.groups()} in {file}, not numbers")
    columns = {axis: [int(m[groups[axis]]) for m in found.values()] for axis in "tczyx" if axis in groups}
    return _filled(list(found), columns)


def _filled(files: Sequence[str], columns: dict[str, list[int]]) -> Arrangement:
    spans = {}
    for axis, column in columns.items():
        numbers = sorted(set(column))
        step = math.gcd(*(b - a for a, b in itertools.pairwise(numbers))) or 1
        # Channels are often named after their wavelengths.
        spans[axis] = numbers if axis == "c" else range(numbers[0], numbers[-1] + 1, step)
    cells: dict[tuple[int, ...], str] = {}
    for file, cell in zip(files, zip(*columns.values(), strict=True), strict=True):
        if cells.setdefault(cell, file) != file:
            raise InputError(
                f"{cells[cell]} and {paths.name(file)} claim the same place; keep one, or use a glob"
            )
    ordered: list[str] = []
    for cell in _cells(list(spans.values())):
        if cell not in cells:
            raise InputError(_missing(cells, cell, ordered))
        ordered.append(cells[cell])
    steps = {axis: span.step for axis, span in spans.items() if isinstance(span, range)}
    return Arrangement(ordered, {axis: len(span) for axis, span in spans.items()}, steps)


def _cells(spans: list[Sequence[int]]) -> Iterator[tuple[int, ...]]:
    """`itertools.product`, but lazy: a range between time stamps is too long to list."""
    return ((n, *rest) for n in spans[0] for rest in _cells(spans[1:])) if spans else iter([()])


def _missing(cells: dict[tuple[int, ...], str], cell: tuple[int, ...], before: list[str]) -> str:
    """Names the absent file after the model of a present one, if the names show which numbers change."""
    model = (before or list(cells.values()))[-1]
    parts = re.split(r"(\d+)", model)
    named = {place: re.split(r"(\d+)", file) for place, file in cells.items()}
    for axis, number in enumerate(cell):
        for i in range(1, len(parts), 2):
            if all(len(each) == len(parts) and int(each[i]) == place[axis] for place, each in named.items()):
                parts[i] = str(number).zfill(min(len(each[i]) for each in named.values()))
                break
    name = "".join(parts)
    absent = f"the file for {cell}" if name in cells.values() else name
    return f"{absent} is missing, next to {model}; restore it, or {_AS_LIST}"
