"""Checks of arguments that many operations share."""

from __future__ import annotations

import math
import numbers
from collections.abc import Collection, Sequence
from typing import Any

from volproc.errors import InputError

PerAxis = int | Sequence[int]


def whole(name: str, value: Any, minimum: int = 0) -> int:
    """`value` as an int of at least `minimum`."""
    number = isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
    if not number or value != int(value) or value < minimum:
        raise InputError(f"{name} must be a whole number of at least {minimum}, not {value!r}")
    return int(value)


def real(name: str, value: Any, *, positive: bool = False) -> float:
    """`value` as a finite float."""
    number = isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
    if not number or (positive and value <= 0):
        raise InputError(f"{name} must be a {'positive' if positive else 'finite'} number, not {value!r}")
    return float(value)


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    return value


def per_axis(name: str, value: Any, axes: str, owner: object, *, minimum: int = 0) -> tuple[int, ...]:
    """One whole number for each spatial axis of `owner`. A single number stands for all."""
    return tuple(whole(name, each, minimum) for each in _spread(name, value, axes, owner))


def reals_per_axis(
    name: str, value: Any, axes: str, owner: object, *, positive: bool = False
) -> tuple[float, ...]:
    """One finite number for each spatial axis of `owner`. A single number stands for all."""
    return tuple(real(name, each, positive=positive) for each in _spread(name, value, axes, owner))


def _spread(name: str, value: Any, axes: str, owner: object) -> tuple[Any, ...]:
    if isinstance(value, str) or not hasattr(value, "__len__"):
        return (value,) * len(axes)
    if len(value) != len(axes):
        raise InputError(
            f"{name} {tuple(value)} has {len(value)} numbers, "
            f"but {owner} has {len(axes)} spatial axes ({axes})"
        )
    return tuple(value)
