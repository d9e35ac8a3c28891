"""Numbers and tables as they appear in messages."""

from __future__ import annotations

from collections.abc import Sequence

_MINUTES_IN_A_DAY = 24 * 60
_MOST_LISTED = 6


def duration(seconds: float) -> str:
    """Return a time such as "3.2 s", "14 min" or "2 h 5 min"."""
    if seconds < 1:
        return f"{seconds:.2f} s"
    if seconds < 10:
        return f"{seconds:.1f} s"
    if seconds < 60:
        return f"{seconds:.0f} s"
    minutes = round(seconds / 60)
    if minutes < 60:
        return f"{minutes} min"
    if minutes < 2 * _MINUTES_IN_A_DAY:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes / _MINUTES_IN_A_DAY:,.1f} days"


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 block" or "2,048 blocks"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return one line for each row of a table, with its columns lined up."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def listed(items: Sequence[str], separator: str = ", ") -> str:
    """Return the first few items, and how many more there are."""
    text = separator.join(items[:_MOST_LISTED])
    if len(items) > _MOST_LISTED:
        text += f"{separator}and {len(items) - _MOST_LISTED:,} more"
    return text
