"""Recognising units of length and time, and giving them the names that OME uses."""

from __future__ import annotations

import unicodedata
from collections.abc import Container
from fractions import Fraction

from volproc.errors import InputError

# Each SI prefix, with its symbol and its power of ten.
_PREFIXES = {
    "yocto": ("y", -24),
    "zepto": ("z", -21),
    "atto": ("a", -18),
    "femto": ("f", -15),
    "pico": ("p", -12),
    "nano": ("n", -9),
    "micro": ("u", -6),
    "milli": ("m", -3),
    "centi": ("c", -2),
    "deci": ("d", -1),
    "": ("", 0),
    "hecto": ("h", 2),
    "kilo": ("k", 3),
}
# Fractions keep a conversion such as micrometers to nanometers exact.
_METERS_PER_UNIT = {
    **{f"{prefix}meter": Fraction(10) ** power for prefix, (_, power) in _PREFIXES.items()},
    "angstrom": Fraction("1e-10"),
    "inch": Fraction("0.0254"),
    "foot": Fraction("0.3048"),
}

# These two map each spelling that is understood to OME's name.
_LENGTH_NAMES = {
    **{name: name for name in _METERS_PER_UNIT},
    **{f"{symbol}m": f"{prefix}meter" for prefix, (symbol, _) in _PREFIXES.items()},
    "micron": "micrometer",
    "å": "angstrom",
    "ångström": "angstrom",
    "in": "inch",
    "inches": "inch",
}
_TIME_NAMES = {
    **{
        spelling: f"{prefix}second"
        for prefix, (symbol, _) in _PREFIXES.items()
        for spelling in (f"{prefix}second", f"{prefix}sec", f"{symbol}s", f"{symbol}sec")
    },
    **{name: name for name in ("minute", "hour", "day")},
    "min": "minute",
    "h": "hour",
    "hr": "hour",
    "d": "day",
}
_NO_UNIT = ("", "pixel", "px", "voxel", "none", "unit", "index", "a.u.", "reference frame")

# Applied in this order, to text in lower case.
_RESPELLINGS = {
    "\\u00b5": "u",  # ImageJ stores the micro and angstrom signs as escapes
    "\\u00c5": "å",
    "âμ": "u",  # some writers encode the micro sign twice
    "μ": "u",
    "metre": "meter",
}
_LONGEST_SYMBOL = 3  # in a word this short, such as "ms", a final s is no plural


def normalise_unit(unit: object) -> str | None:
    """Return OME's name for a unit of length, or None for "pixel" and the like. Raise if it is unknown."""
    if unit is None or _known_spelling(unit, _NO_UNIT) is not None:
        return None
    spelling = _known_spelling(unit, _LENGTH_NAMES)
    if spelling is None:
        raise InputError(f"{unit!r} is not a unit of length such as nm, um or mm")
    return _LENGTH_NAMES[spelling]


def time_unit(unit: object) -> str | None:
    """Return OME's name for a unit of time, or None if `unit` is not one."""
    spelling = _known_spelling(unit, _TIME_NAMES)
    return None if spelling is None else _TIME_NAMES[spelling]


def unit_ratio(given: str | None, wanted: str | None) -> float:
    """Return the factor that converts a length from the unit `given` to `wanted`, or 1 if either is None."""
    if given is None or wanted is None:
        return 1.0
    return float(_METERS_PER_UNIT[given] / _METERS_PER_UNIT[wanted])


def symbol(unit: str | None) -> str:
    """Return the short spelling of a unit, such as "um", which N5 viewers and funlib expect."""
    spellings = [spelling for spelling, name in (_LENGTH_NAMES | _TIME_NAMES).items() if name == unit]
    return min(filter(str.isascii, spellings), key=len, default="")


def _known_spelling(unit: object, spellings: Container[str]) -> str | None:
    """Return the one of `spellings` that `unit` is, apart from case, encoding and plural, or None."""
    if not isinstance(unit, str):
        return None
    text = unicodedata.normalize("NFKC", unit).strip().lower()
    for old, new in _RESPELLINGS.items():
        text = text.replace(old, new)
    if text in spellings:
        return text
    singular = text.removesuffix("s")
    if len(text) > _LONGEST_SYMBOL and singular in spellings:
        return singular
    return None
