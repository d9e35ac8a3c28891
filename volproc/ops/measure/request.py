"""What `vp.measure` is asked for: its arguments, opened and checked."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from volproc import checks
from volproc.errors import InputError
from volproc.graph.opening import open, open_ids
from volproc.graph.volume import Volume
from volproc.ops.measure.sampling import Placed, place
from volproc.storage.meta import Meta

FEATURES = ("sum", "median", "shape")
# A spreadsheet may start a new cell at any of these, and take the rest of a column's name for a formula.
_CELL_SEPARATORS = re.compile(r'[\x00-\x1f,;"]')


@dataclass(frozen=True)
class Request:
    """The volumes and features of one table."""

    labels: Volume
    intensities: dict[str, Volume]  # by the user's keys; an intensity that came in no dict has the key ""
    parents: Volume | None
    features: tuple[str, ...]  # in the order of `FEATURES`
    functions: tuple[Callable[..., Any], ...]

    @classmethod
    def checked(cls, labels: Any, intensity: Any, features: Any, parents: Any) -> Request:
        labels = _one_channel(open_ids(labels), "labels")
        if parents is not None:
            parents = _one_channel(open_ids(parents), "parents")
        intensities = _open_intensities(intensity)

        is_list = isinstance(features, Iterable) and not isinstance(features, str)
        features = list(features or ()) if is_list or features is None else [features]
        functions = tuple(_checked_function(each) for each in features if callable(each))
        names = {checks.one_of("a feature", each, FEATURES) for each in features if not callable(each)}
        of_intensity = sorted(names - {"shape"})
        if of_intensity and not intensities:
            raise InputError(f"the feature {of_intensity[0]} needs intensity= (--intensity)")

        request = cls(labels, intensities, parents, tuple(sorted(names, key=FEATURES.index)), functions)
        suffixes = [suffix for of_volume in request.suffixes() for suffix in of_volume]
        if len(set(suffixes)) < len(suffixes):
            raise InputError(f"the columns would end alike, in {', '.join(suffixes)}; choose other keys")
        return request

    @property
    def needs_whole_objects(self) -> bool:
        """Whether a feature cannot be added up from the parts of an object."""
        return "median" in self.features or bool(self.functions)

    def inputs(self) -> dict[str, Volume]:
        """Return all volumes, named as the inputs of an operation."""
        inputs = {"labels": self.labels}
        inputs |= {f"intensity {key}".strip(): volume for key, volume in self.intensities.items()}
        return inputs if self.parents is None else inputs | {"parents": self.parents}

    def placed_intensities(self) -> list[Placed]:
        return [place(volume, self.labels, "intensity") for volume in self.intensities.values()]

    def suffixes(self) -> list[list[str]]:
        """Return for each intensity how the columns of each of its channels end."""
        suffixes = []
        for key, volume in self.intensities.items():
            ending = f"_{column_name(key)}" if key else ""
            suffixes.append([channel + ending for channel in _channel_suffixes(volume.meta)])
        return suffixes


def column_name(text: str) -> str:
    """Return a user's text as a part of a column's name."""
    return _CELL_SEPARATORS.sub("_", text)


def _channel_suffixes(intensity: Meta) -> list[str]:
    """Return how the columns of each channel end: in its name if the names all differ, else in its index."""
    if intensity.n_channels == 1:
        return [""]
    names = [column_name(str(each.get("label") or "")) for each in intensity.channels or ()]
    if all(names) and len(set(names)) == intensity.n_channels:
        return [f"_{name}" for name in names]
    return [f"_{index}" for index in range(intensity.n_channels)]


def _open_intensities(intensity: Any) -> dict[str, Volume]:
    if intensity is None:
        return {}
    if not isinstance(intensity, dict):
        return {"": open(intensity)}
    for key in intensity:
        if not isinstance(key, str) or not key.strip():
            raise InputError(f"the keys of intensity end the names of columns, so one cannot be {key!r}")
    return {key: open(volume) for key, volume in intensity.items()}


def _one_channel(volume: Volume, role: str) -> Volume:
    if volume.meta.n_channels > 1:
        raise InputError(f"{volume} has {volume.meta.n_channels} channels; pick the {role} with channel=")
    return volume


def _checked_function(function: Callable[..., Mapping[str, Any]]) -> Callable[..., Any]:
    try:
        inspect.signature(function).bind(None, None)
    except TypeError as error:
        raise InputError(
            f"a feature is called as f(mask, image), but {function!r} cannot be: {error}"
        ) from None
    except ValueError:
        pass  # a compiled function may have no signature
    return function
