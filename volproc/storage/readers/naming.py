"""Finding where each file of a folder belongs, from the numbers in the files' names."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from volproc.errors import InputError
from volproc.storage.axes import ORDER, UNNAMED
from volproc.storage.conventions import in_force
from volproc.storage.fs import paths

Cell = tuple[int, ...]  # the numbers in a file's name, one for each axis of the grid

_BLOCK_NAME = re.compile(r"z(?P<z>\d+)[_-]?y(?P<y>\d+)[_-]?x(?P<x>\d+)", re.I)
# The word before a number that tells its axis, such as the "ch" of "a_ch488".
_AXIS_WORD = re.compile(r"(?<![a-z])(?:(?P<t>t|tp|time)|(?P<c>c|ch|channel)|(?P<z>z|slice|plane))[_=-]?$")
_AXES_OF_UNNAMED_GROUPS = {1: "z", 2: "yx", 3: "zyx"}
_USE_A_LIST = "pass a list of the files to take them as they are"


@dataclass(frozen=True)
class FileGrid:
    """Files that fill a grid.

    Attributes
    ----------
    files
        The paths, in C order.
    counts
        The number of files along each axis of the grid, in the order tczyx.
    steps
        By how much the numbers in neighbouring names differ along an axis, where that is known.
    is_sequence
        Whether the files are simply one after another. The only axis in `counts` is then a hint from the
        names, or `UNNAMED`, and what the files hold decides along which axis they are stacked.
    """

    files: list[str]
    counts: dict[str, int]
    steps: dict[str, int]
    is_sequence: bool = False


def in_given_order(files: Sequence[str]) -> FileGrid:
    """Return the files as a sequence, whatever their names."""
    return FileGrid(list(files), {UNNAMED: len(files)}, {}, is_sequence=True)


def arrange(files: Sequence[str], pattern: str | None) -> FileGrid:
    """Return the grid that `pattern` finds in the names of `files`, or else that their numbers suggest."""
    if pattern is not None:
        return _arrange_by_pattern(files, _compile_pattern(pattern))

    stems = [name.rpartition(".")[0].casefold() for name in _distinct_names(files)]
    split_stems = [_split_at_numbers(stem) for stem in stems]
    texts = [tuple(parts[::2]) for parts in split_stems]  # each name without its numbers
    usual_text, usual_count = Counter(texts).most_common(1)[0]
    if usual_count == 1 or len(set(stems)) == 1:  # nothing is numbered
        return in_given_order(files)
    if usual_count < len(files):
        usual = [file for file, text in zip(files, texts, strict=True) if text == usual_text]
        unusual = [file for file, text in zip(files, texts, strict=True) if text != usual_text]
        glob = re.sub(r"\d+", "*", paths.name(usual[-1]))
        raise InputError(
            f"{unusual[-1]} is not named like the {usual_count} other files; choose the slices with a glob "
            f"such as '{glob}', or {_USE_A_LIST}"
        )

    # A column holds one number of the name for every file. Only the columns that vary matter.
    columns = []
    for position, text_before in enumerate(usual_text[:-1]):
        numbers = [int(parts[2 * position + 1]) for parts in split_stems]
        if len(set(numbers)) > 1:
            columns.append((text_before, numbers))
    varies_in_plane = any(text_before.endswith(("x", "y")) for text_before, _ in columns)
    if varies_in_plane and all(map(_BLOCK_NAME.search, stems)):
        return _arrange_by_pattern(files, _BLOCK_NAME)
    return _arrange_by_columns(files, [(_axis_named_by(text), numbers) for text, numbers in columns])


def _arrange_by_columns(files: Sequence[str], columns: list[tuple[str, list[int]]]) -> FileGrid:
    """Return the grid that the varying numbers suggest. Each column comes with its axis, or `UNNAMED`."""

    def numbers_each_file(numbers: list[int]) -> bool:
        return len(set(numbers)) == len(files)

    named = {axis: numbers for axis, numbers in columns if axis != UNNAMED}
    if "c" in named:  # a number that follows the channel, such as Yokogawa's action, is no axis of its own
        independent = [
            column for column in columns if column[0] != UNNAMED or _varies_within(column[1], named["c"])
        ]
        only_channels_vary = numbers_each_file(named["c"]) and columns[0][0] == UNNAMED
        if not only_channels_vary or in_force().corrects(f"that {files[0]} is named after its channel"):
            columns = independent
    counters = [(axis, numbers) for axis, numbers in columns if numbers_each_file(numbers)]
    if counters and all(map(numbers_each_file, named.values())):
        # Beside the slice's number, a name may hold a time stamp or a stage position. Those spread wider.
        axis, numbers = min(counters, key=lambda column: max(column[1]) - min(column[1]))
        grid = _fill_grid(files, {axis: numbers})
        return FileGrid(grid.files, {axis: len(files)}, grid.steps, is_sequence=True)

    if len(named) == len(columns) - 1 and "z" not in named:  # the one number that is left counts slices
        named["z"] = next(numbers for axis, numbers in columns if named.get(axis) is not numbers)
    if len(named) < max(len(columns), 2):
        raise InputError(
            f"cannot tell the order of files such as {files[0]} and {paths.name(files[1])}; say where "
            "each belongs with pattern=, as in 'z{z}_c{c}'. Separate images are for vp.open_images "
            "(--each), and tiles that overlap are for vp.open_tiles (volproc stitch)"
        )
    return _fill_grid(files, {axis: named[axis] for axis in ORDER if axis in named})


def _varies_within(numbers: list[int], groups: list[int]) -> bool:
    """Return whether two files of one group have different numbers."""
    return len(set(zip(groups, numbers, strict=True))) > len(set(groups))


def _axis_named_by(text_before_number: str) -> str:
    match = _AXIS_WORD.search(text_before_number)
    return str(match.lastgroup) if match else UNNAMED


def _split_at_numbers(name: str) -> list[str]:
    """Return the parts of a name: text at the even positions, and digits at the odd ones."""
    return re.split(r"(\d+)", name)


def _distinct_names(files: Sequence[str]) -> list[str]:
    """Return the names of the files. If some are equal, all names include the folders that differ."""
    names = [paths.name(file) for file in files]
    if len(set(names)) == len(set(files)):
        return names
    shared = paths.shared_folder(files)
    return [file.removeprefix(shared) for file in files]


def _compile_pattern(pattern: str | re.Pattern[str]) -> re.Pattern[str]:
    """Return the user's pattern as a regular expression, in which `{z}` has become a group named z."""
    try:
        if isinstance(pattern, str):
            pattern = re.sub(r"\{([tczyx])\}", r"(?P<\1>\\d+)", pattern)
        compiled = re.compile(pattern)
    except (re.error, TypeError) as error:
        raise InputError(f"pattern {pattern!r} is not a regular expression: {error}") from None
    if compiled.groupindex:
        marks_axes = {name.lower() for name in compiled.groupindex} <= set(ORDER)
    else:
        marks_axes = compiled.groups in _AXES_OF_UNNAMED_GROUPS
    if not marks_axes:
        raise InputError(
            f"pattern {pattern!r} must mark the numbers of a name, as in '_Z{{z}}Y{{y}}X{{x}}': "
            "with t, c, z, y or x in braces, or with groups of those names"
        )
    return compiled


def _arrange_by_pattern(files: Sequence[str], pattern: re.Pattern[str]) -> FileGrid:
    """Return the grid of the files whose names match `pattern`. The other files are left out."""
    if pattern.groupindex:
        group_of = {name.lower(): group for name, group in pattern.groupindex.items()}
    else:
        group_of = {axis: group for group, axis in enumerate(_AXES_OF_UNNAMED_GROUPS[pattern.groups], 1)}

    matches = {}
    for file, name in zip(files, _distinct_names(files), strict=True):
        match = pattern.search(name)
        if match is None:
            continue
        if not all(re.fullmatch(r"-?\d+", match[group] or "") for group in group_of.values()):
            raise InputError(f"pattern '{pattern.pattern}' finds {match.groups()} in {file}, not numbers")
        matches[file] = match
    if not matches:
        raise InputError(f"pattern '{pattern.pattern}' matches none of the files, such as {files[0]}")

    axes = [axis for axis in ORDER if axis in group_of]
    columns = {axis: [int(match[group_of[axis]]) for match in matches.values()] for axis in axes}
    return _fill_grid(list(matches), columns)


def _fill_grid(files: Sequence[str], columns: dict[str, list[int]]) -> FileGrid:
    """Return the grid in which `columns` gives each file's number along each axis.

    Raise if a cell of the grid has no file, or two.
    """
    expected_numbers: dict[str, Sequence[int]] = {}
    steps = {}
    for axis, column in columns.items():
        numbers = sorted(set(column))
        if axis == "c":  # channels are often named after their wavelengths, so a gap means nothing
            expected_numbers[axis] = numbers
        else:
            gaps = [after - before for before, after in itertools.pairwise(numbers)]
            steps[axis] = math.gcd(*gaps) or 1
            expected_numbers[axis] = range(numbers[0], numbers[-1] + 1, steps[axis])

    file_at: dict[Cell, str] = {}
    cells = zip(*columns.values(), strict=True)
    for file, cell in zip(files, cells, strict=True):
        if file_at.setdefault(cell, file) != file:
            raise InputError(
                f"{file_at[cell]} and {paths.name(file)} claim the same place; keep one, or use a glob"
            )

    ordered: list[str] = []
    for cell in _lazy_product(list(expected_numbers.values())):
        if cell not in file_at:
            neighbour = ordered[-1] if ordered else files[-1]
            missing = _guess_name(cell, neighbour, file_at)
            raise InputError(f"{missing} is missing, next to {neighbour}; restore it, or {_USE_A_LIST}")
        ordered.append(file_at[cell])
    counts = {axis: len(numbers) for axis, numbers in expected_numbers.items()}
    return FileGrid(ordered, counts, steps)


def _lazy_product(sequences: list[Sequence[int]]) -> Iterator[Cell]:
    """Like `itertools.product`, which would list each range first. One between time stamps is too long."""
    if not sequences:
        yield ()
        return
    for number in sequences[0]:
        for rest in _lazy_product(sequences[1:]):
            yield (number, *rest)


def _guess_name(missing: Cell, neighbour: str, file_at: dict[Cell, str]) -> str:
    """Return the path that the file of an empty cell would have, by changing the numbers in `neighbour`."""
    parts = _split_at_numbers(neighbour)
    parts_at = {cell: _split_at_numbers(file) for cell, file in file_at.items()}

    def counts_along(position: int, axis: int) -> bool:
        return all(
            len(other) == len(parts) and int(other[position]) == cell[axis]
            for cell, other in parts_at.items()
        )

    for axis, number in enumerate(missing):
        for position in range(1, len(parts), 2):
            if counts_along(position, axis):
                digits = min(len(other[position]) for other in parts_at.values())
                parts[position] = str(number).zfill(digits)
                break
    guess = "".join(parts)
    return f"the file for {missing}" if guess in file_at.values() else guess
