"""Checks of the user's arguments.

Each takes the `name` of the argument for its message. It returns the value in a plain type, or raises
`InputError`.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Collection, Sequence
from typing import Any

from volproc.errors import InputError

PerAxis = int | Sequence[int]  # one number for each spatial axis, or one for all


def whole(name: str, value: Any, minimum: int = 0) -> int:
    """Return `value` as an int of at least `minimum`."""
    if not _is_finite_number(value) or value != int(value) or value < minimum:
        raise InputError(f"{name} must be a whole number of at least {minimum}, not {value!r}")
    return int(value)


def real(name: str, value: Any, *, positive: bool = False) -> float:
    """Return `value` as a finite float."""
    if not _is_finite_number(value) or (positive and value <= 0):
        kind = "positive" if positive else "finite"
        raise InputError(f"{name} must be a {kind} number, not {value!r}")
    return float(value)


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    """Return `value` if it is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    return value


def per_axis(name: str, value: Any, axes: str, owner: object, *, minimum: int = 0) -> tuple[int, ...]:
    """Return a whole number for each of the spatial `axes` of `owner`. A single number stands for all."""
    return tuple(whole(name, each, minimum) for each in _one_for_each_axis(name, value, axes, owner))


def reals_per_axis(
    name: str, value: Any, axes: str, owner: object, *, positive: bool = False
) -> tuple[float, ...]:
    """Return a finite float for each of the spatial `axes` of `owner`. A single number stands for all."""
    return tuple(real(name, each, positive=positive) for each in _one_for_each_axis(name, value, axes, owner))


def _is_finite_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)


def _one_for_each_axis(name: str, value: Any, axes: str, owner: object) -> tuple[Any, ...]:
    if isinstance(value, str) or not hasattr(value, "__len__"):
        return (value,) * len(axes)
    if len(value) != len(axes):
        raise InputError(
            f"{name} {tuple(value)} has {len(value)} numbers, "
            f"but {owner} has {len(axes)} spatial axes ({axes})"
        )
    return tuple(value)
