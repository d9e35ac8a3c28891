"""Numbers as people and spreadsheets write them, with a decimal point or a decimal comma.

A file does not name its locale, so the decimal mark is taken from the numbers themselves.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from volproc.errors import InputError


def _number_pattern(decimal_mark: str, thousands_mark: str) -> re.Pattern[str]:
    return re.compile(
        rf"""
        [-+]?
        (   \d+                                             # 1234
          | [1-9]\d{{0,2}} ([{thousands_mark} ']\d{{3}})+   # 1,234 or 1 234 or 1'234
          | (?=[{decimal_mark}]\d)                          # nothing, as in .5
        )
        ([{decimal_mark}]\d*)?
        (e[-+]?\d+)?
        """,
        re.IGNORECASE | re.VERBOSE,
    )


_PATTERNS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}  # by decimal mark
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # 1.234 is a little over one, or over a thousand


def read_numbers(
    rows: Sequence[Sequence[str]], line_numbers: Sequence[int], file_name: str, *, usual_mark: str = "."
) -> list[tuple[float, ...]]:
    """Return the values of all the numbers of one file, which must share one decimal mark.

    `usual_mark` is the decimal mark that such a file normally has. `line_numbers` has an entry for each
    row, for messages.
    """
    rows = [[_with_plain_characters(text) for text in row] for row in rows]
    cells = [(number, text) for number, row in zip(line_numbers, rows, strict=True) for text in row]
    mark = _find_decimal_mark(cells, usual_mark, file_name)
    for number, text in cells:
        if not _PATTERNS[mark].fullmatch(text) or not math.isfinite(_to_float(text, mark)):
            raise InputError(f"{file_name}, line {number}: {text!r} is not a number like -1234{mark}5")
    return [tuple(_to_float(text, mark) for text in row) for row in rows]


def _with_plain_characters(text: str) -> str:
    """Return `text` with ASCII in place of typographic spaces and minus signs."""
    return re.sub(r"\s", " ", text).strip().replace("\N{MINUS SIGN}", "-")


def _to_float(text: str, decimal_mark: str) -> float:
    without_thousands_marks = re.sub(rf"[^-+\deE{decimal_mark}]", "", text)
    return float(without_thousands_marks.replace(",", "."))


def _find_decimal_mark(cells: list[tuple[int, str]], usual_mark: str, file_name: str) -> str:
    """Return the decimal mark of the first number that can be read in only one way.

    If there is no such number, return `usual_mark`, but refuse a number like 1.234 that has the other mark.
    """
    for _, text in cells:
        possible = [mark for mark, pattern in _PATTERNS.items() if pattern.fullmatch(text)]
        if len(possible) == 1:
            return possible[0]
    for number, text in cells:
        if _AMBIGUOUS.fullmatch(text) and usual_mark not in text:
            raise InputError(
                f"{file_name}, line {number}: {text} may have decimals or thousands; "
                "save the numbers without a thousands separator, and with one decimal more"
            )
    return usual_mark
