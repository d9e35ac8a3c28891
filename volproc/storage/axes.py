"""Deciding which stored axis is t, c, z, y and x, where a file says only part of it.

Axes are strings with one character for each axis, slowest first. What a file states may hold the three
placeholders below besides the letters tczyx. `resolve_axes` replaces each by a letter, or by `DROPPED`.
"""

from __future__ import annotations

from volproc.errors import InputError

ORDER = "tczyx"

SPACE = "s"  # one of z, y and x
OTHER = "o"  # t or c
UNNAMED = "?"  # any of them
DROPPED = "-"  # an axis of length 1 for which no letter is left

# The letters that each placeholder may become, the most likely first.
_CANDIDATES = {SPACE: "xyz", OTHER: "ct", UNNAMED: "xyzct"}


def resolve_axes(stated_axes: str, shape: tuple[int, ...], owner: str) -> str:
    """Return `stated_axes` with a letter for each placeholder, so that "????" becomes "czyx"."""
    axes = list(stated_axes)
    for placeholder, candidates in _CANDIDATES.items():
        free_letters = [letter for letter in candidates if letter not in axes]
        positions = [i for i, axis in enumerate(axes) if axis == placeholder]

        surplus = max(len(positions) - len(free_letters), 0)
        droppable = [i for i in positions if shape[i] == 1]
        for position in droppable[:surplus]:
            axes[position] = DROPPED
            positions.remove(position)

        letters = sorted(free_letters[: len(positions)], key=ORDER.index)
        for position, letter in zip(positions, letters, strict=False):
            axes[position] = letter

    resolved = "".join(axes)
    if not _are_valid(resolved.replace(DROPPED, "")):
        raise InputError(
            f"cannot tell the axes of {owner}, of shape {shape}. A volume has y and x, and at most one each "
            "of t, c and z; name them with axes="
        )
    return resolved


def check_given_axes(axes: object, ndim: int, owner: str) -> str:
    """Return the user's `axes=` in lower case, or raise if they do not suit an array with `ndim` axes."""
    if not isinstance(axes, str) or not _are_valid(axes.lower()):
        raise InputError(f"axes must be distinct letters of {ORDER}, with y and x among them, not {axes!r}")
    if len(axes) != ndim:
        raise InputError(f"axes {axes!r} has {len(axes)} letters, but {owner} has {ndim} axes")
    return axes.lower()


def _are_valid(axes: str) -> bool:
    are_distinct = len(set(axes)) == len(axes)
    return are_distinct and {"y", "x"} <= set(axes) <= set(ORDER)
