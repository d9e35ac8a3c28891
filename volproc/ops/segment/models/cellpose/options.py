"""Checking the arguments of `vp.Cellpose`."""

from __future__ import annotations

import inspect
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from volproc import checks
from volproc.errors import InputError
from volproc.ops.segment.models.cellpose.installed import cellpose_models, major_version

# The options that go to the constructor of `CellposeModel`. All others go to its `eval`.
CONSTRUCTOR_OPTIONS = ("use_bfloat16",)

# The options of `eval` that volproc sets itself, each with the values that a user may still give, and the
# reason why others are refused.
_FIXED_OPTIONS: dict[str, tuple[tuple[Any, ...], str]] = {
    "x": ((), "volproc passes the image"),
    "z_axis": ((None, 0), "name the axes with vp.open(axes=)"),
    "channel_axis": ((None,), "name the axes with vp.open(axes=)"),
    "rescale": ((None,), "give diameter="),
    "compute_masks": ((True,), "a segmentation needs the masks"),
    "progress": ((None,), "volproc shows the progress"),
    "max_size_fraction": ((1,), "it is a fraction of the block, so it deletes objects in small blocks"),
}
# The keys of Cellpose's `normalize` dict that do not make the scaling differ from block to block.
_GLOBAL_NORMALIZE_KEYS = ("normalize", "percentile", "lowhigh", "invert", "norm3D", "tile_norm_smooth3D")
_DEFAULT_PERCENTILES = (1, 99)


def parse_normalize(normalize: Any) -> tuple[tuple[float, ...], list[list[float]] | None, bool]:
    """Return what `normalize=` asks for, as `(percentiles, lowhigh, invert)`.

    `percentiles` is empty unless they have to be measured. `lowhigh` is None unless the ranges are fixed.
    """
    if normalize is None or isinstance(normalize, bool):
        normalize = {"normalize": bool(normalize)}
    elif not isinstance(normalize, Mapping):
        normalize = {"percentile": normalize}

    refused = [key for key, value in normalize.items() if value and key not in _GLOBAL_NORMALIZE_KEYS]
    if not normalize.get("norm3D", True):
        refused.append("norm3D=False")
    if refused:
        raise InputError(
            f"normalize cannot take {refused[0]}, since all blocks must be scaled alike: "
            "it takes percentile, lowhigh and invert. Filter in preprocess="
        )

    invert = bool(normalize.get("invert"))
    if not normalize.get("normalize", True):
        return (), None, invert
    if normalize.get("lowhigh") is not None:
        return (), _parse_ranges("lowhigh", normalize["lowhigh"]), invert
    return _parse_percentiles(normalize.get("percentile")), None, invert


def parse_channels(value: Any) -> tuple[int | str, ...] | None:
    """Return `channels=` as names and whole numbers. As in Cellpose 3, those count from 1, and 0 is none."""
    if value is None:
        return None
    if isinstance(value, str):
        return (value,)
    if not isinstance(value, list | tuple | np.ndarray) or not len(value):
        raise InputError(
            f"channels must be a list of names, or such as [2, 1], counted from 1, not {value!r}"
        )
    listed = np.ravel(np.array(value, object)).tolist()
    return tuple(each if isinstance(each, str) else checks.whole("each of channels", each) for each in listed)


def parse_sigmas(value: Any) -> tuple[float, ...]:
    """Return `flow3D_smooth` as a sigma for each of z, y and x. As in Cellpose, one below 0 means none."""
    if isinstance(value, list | tuple) and len(value) == 1:
        value = value[0]
    return tuple(
        max(sigma, 0.0) for sigma in checks.reals_per_axis("flow3D_smooth", value, "zyx", "a volume")
    )


def check_mask_options(options: Mapping[str, Any]) -> None:
    """Raise `InputError` for a value of those options that turn flows into objects."""
    for name in ("cellprob_threshold", "flow_threshold"):
        if options.get(name) is not None:
            checks.real(name, options[name])
    if checks.real("niter", options.get("niter", 0)) < 0:
        raise InputError(f"niter must be a number of steps, not {options['niter']}")
    parse_sigmas(options.get("flow3D_smooth", 0))
    if not 0 <= checks.real("stitch_threshold", options.get("stitch_threshold", 0)) <= 1:
        raise InputError(f"stitch_threshold must be from 0 to 1, not {options['stitch_threshold']}")
    if options.get("do_3D") and options.get("stitch_threshold"):
        raise InputError("do_3D and stitch_threshold are two ways to segment in 3D; give one")


def parse_eval_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options to pass on to Cellpose, as plain numbers and lists.

    Mistakes are refused here, since Cellpose would ignore them, or refuse them only once a worker runs.
    """
    options = {}
    for name, value in given.items():
        if name in _FIXED_OPTIONS:
            _check_fixed_option(name, value)
            continue
        _check_option(name, value)
        # None stands for Cellpose's default, except that flow_threshold=None turns the check of flows off.
        if value is not None or name == "flow_threshold":
            options[name] = np.asarray(value).tolist()

    if "anisotropy" in options:
        checks.real("anisotropy", options["anisotropy"], positive=True)
    for name in ("batch_size", "bsize"):
        if name in options:
            checks.whole(name, options[name], minimum=1)
    checks.real("tile_overlap", options.get("tile_overlap", 0))
    check_mask_options(options)
    return options


def _check_fixed_option(name: str, value: Any) -> None:
    allowed, reason = _FIXED_OPTIONS[name]
    if not isinstance(value, numbers.Real | None) or value not in allowed:
        raise InputError(f"vp.Cellpose does not take {name}={value!r}: {reason}")


def _check_option(name: str, value: Any) -> None:
    """Raise `InputError` unless the installed Cellpose has this option, and the value is numeric or None."""
    model_class = cellpose_models().CellposeModel
    known = set(inspect.signature(model_class.eval).parameters) - {"self", *_FIXED_OPTIONS}
    known |= set(CONSTRUCTOR_OPTIONS) & set(inspect.signature(model_class).parameters)
    if name not in known:
        raise InputError(
            f"Cellpose {major_version()} has no option {name!r}; give weights as model=, "
            f"or one of {', '.join(sorted(known))}"
        )
    if value is not None and np.asarray(value).dtype.kind not in "biuf":
        raise InputError(f"{name} must be a number, not {value!r}")


def _parse_percentiles(value: Any) -> tuple[float, float]:
    ranges = _parse_ranges("normalize", _DEFAULT_PERCENTILES if value is None else value)
    low, high = ranges[0]
    if len(ranges) > 1 or low < 0 or high > 100:
        raise InputError(f"normalize must be two percentiles from 0 to 100, not {value!r}")
    return low, high


def _parse_ranges(name: str, value: Any) -> list[list[float]]:
    """Return one `(low, high)` pair, or several, as a list of pairs."""
    try:
        pairs = np.atleast_2d(np.asarray(value, float))
    except (TypeError, ValueError):
        pairs = np.empty(0)
    are_finite_pairs = pairs.shape[1:] == (2,) and np.isfinite(pairs).all()
    if not are_finite_pairs or (pairs[:, 0] >= pairs[:, 1]).any():
        raise InputError(f"{name} must be a low and a higher number, such as (1, 99), not {value!r}")
    return pairs.tolist()
