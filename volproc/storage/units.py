"""Units of length and time, spelled as OME does."""

from __future__ import annotations

import unicodedata
from fractions import Fraction

from volproc.errors import InputError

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
_METERS = {f"{prefix}meter": Fraction(10) ** power for prefix, (_, power) in _PREFIXES.items()} | {
    "angstrom": Fraction("1e-10"),
    "inch": Fraction("0.0254"),
    "foot": Fraction("0.3048"),
}
_LENGTHS = (
    {name: name for name in _METERS}
    | {f"{symbol}m": f"{prefix}meter" for prefix, (symbol, _) in _PREFIXES.items()}
    | {"micron": "micrometer", "å": "angstrom", "ångström": "angstrom", "in": "inch", "inches": "inch"}
)
_TIMES = (
    {
        spelling: f"{prefix}second"
        for prefix, (symbol, _) in _PREFIXES.items()
        for spelling in (f"{prefix}second", f"{prefix}sec", f"{symbol}s", f"{symbol}sec")
    }
    | {name: name for name in ("minute", "hour", "day")}
    | {"min": "minute", "h": "hour", "hr": "hour", "d": "day"}
)
_NO_UNIT = ("", "pixel", "px", "voxel", "none", "unit", "index", "a.u.", "reference frame")


def normalise_unit(unit: object) -> str | None:
    """OME's name for a unit of length. `pixel` means no unit."""
    if unit is None or _find(unit, dict.fromkeys(_NO_UNIT, "none")):
        return None
    if (name := _find(unit, _LENGTHS)) is None:
        raise InputError(f"{unit!r} is not a unit of length such as nm, um or mm")
    return name


def time_unit(unit: object) -> str | None:
    """OME's name for a unit of time, or None if it is not one."""
    return _find(unit, _TIMES)


def unit_ratio(given: str | None, wanted: str | None) -> float:
    """What turns a length in `given` into one in `wanted`; 1 if either is None."""
    return 1.0 if given is None or wanted is None else float(_METERS[given] / _METERS[wanted])


def symbol(unit: str | None) -> str:
    """The short spelling that N5 viewers and funlib expect."""
    spellings = [spelling for spelling, name in (_LENGTHS | _TIMES).items() if name == unit]
    return min(filter(str.isascii, spellings), key=len, default="")


def _find(unit: object, spellings: dict[str, str]) -> str | None:
    if not isinstance(unit, str):
        return None
    # ImageJ stores the micro sign as an escape, and some writers encode it twice.
    text = unicodedata.normalize("NFKC", unit).strip().lower().replace("\\u00b5", "u").replace("\\u00c5", "å")
    text = text.replace("âμ", "u").replace("μ", "u").replace("metre", "meter")
    return spellings.get(text) or (spellings.get(text.removesuffix("s")) if len(text) > 3 else None)
