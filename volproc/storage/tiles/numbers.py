"""Numbers as people and spreadsheets write them."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from volproc.errors import InputError

_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # 1.234 is a little over one, or over a thousand
_WRITTEN = {
    point: re.compile(
        rf"[-+]?(\d+|[1-9]\d{{0,2}}([{group} ']\d{{3}})+|(?=[{point}]\d))([{point}]\d*)?(e[-+]?\d+)?", re.I
    )
    for point, group in (".,", ",.")
}


def read_numbers(
    rows: Sequence[Sequence[str]], lines: Sequence[int], owner: str, *, semicolons: bool = False
) -> list[tuple[float, ...]]:
    """The numbers of one file, which has one decimal mark. `lines` are the rows' places, for messages."""
    tidy = [[re.sub(r"\s", " ", text).strip().replace("\u2212", "-") for text in row] for row in rows]
    cells = [(line, text) for line, row in zip(lines, tidy, strict=True) for text in row]
    point = _decimal_mark(cells, owner, semicolons)
    for line, text in cells:
        if not _WRITTEN[point].fullmatch(text) or not math.isfinite(_value(text, point)):
            raise InputError(f"{owner}, line {line}: {text!r} is not a number like -1234{point}5")
    return [tuple(_value(text, point) for text in row) for row in tidy]


def _value(text: str, point: str) -> float:
    return float(re.sub(rf"[^-+\deE{point}]", "", text).replace(",", "."))


def _decimal_mark(cells: list[tuple[int, str]], owner: str, semicolons: bool) -> str:
    for _, text in cells:
        fits = [point for point, written in _WRITTEN.items() if written.fullmatch(text)]
        if len(fits) == 1:
            return fits[0]
    # Whatever has a mark now reads either way, and the mark that goes with the delimiter is taken as decimal.
    usual = "," if semicolons else "."
    for line, text in cells:
        if _EITHER.fullmatch(text) and usual not in text:
            raise InputError(
                f"{owner}, line {line}: {text} may have decimals or thousands; "
                "save the numbers without a thousands separator, and with one decimal more"
            )
    return usual
