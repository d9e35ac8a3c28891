"""Previews of one block with each combination of a model's options, and their contact sheet."""

from __future__ import annotations

import inspect
import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from volproc.algorithms.segmentation.sections import contact_sheet
from volproc.errors import InputError
from volproc.ops.segment.models.base import Model
from volproc.ops.segment.preview.result import Preview, as_png, picture_path
from volproc.storage.fs.atomic import write_bytes
from volproc.text import aligned, counted, duration

MAX_COMBINATIONS = 100
_MAX_COLUMNS = 6


@dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    """One block, segmented with each combination of some options. Print it for a table of the counts.

    Attributes
    ----------
    options : list of dict
        The combinations. The last option of `sweep` changes fastest.
    previews : list of Preview
        The preview with each combination.
    """

    options: list[dict[str, Any]]
    previews: list[Preview]

    @property
    def counts(self) -> list[int]:
        """The number of objects in the block, for each combination."""
        return [int(preview.labels.max()) for preview in self.previews]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a contact sheet: the same plane of the block for each combination, with its count.

        Parameters
        ----------
        path : str or path
            The file to write. Its name must end in ".png".
        """
        write_bytes(picture_path(path), self._repr_png_())

    def _repr_png_(self) -> bytes:
        """Return the contact sheet as a PNG. Notebooks call this to show the sweep."""
        fullest = self.previews[int(np.argmax(self.counts))]
        plane = (int(fullest.voxel_to_show()[0]),) if fullest.labels.ndim == 3 else ()
        panels = [
            ([*described(options), counted(count, "object")], preview.labels[plane])
            for options, count, preview in zip(self.options, self.counts, self.previews, strict=True)
        ]
        # A row has the values of the last option.
        leading = [described(options)[:-1] for options in self.options]
        columns = min(leading.count(leading[0]), _MAX_COLUMNS)
        image = fullest.image[(..., *plane, slice(None), slice(None))]
        return as_png(contact_sheet(image, panels, fullest.voxel_size[-2:], columns))

    def __repr__(self) -> str:
        rows = [[*self.options[0], "objects", "whole run"]]
        for options, count, preview in zip(self.options, self.counts, self.previews, strict=True):
            rows.append([*map(str, options.values()), f"{count:,}", duration(preview.total_seconds)])
        first = self.previews[0]
        return "\n".join([f"block {first.place()}", *aligned(rows), *first.notes])


def described(options: Mapping[str, Any]) -> list[str]:
    """Return each option as NAME=VALUE."""
    return [f"{name}={value}" for name, value in options.items()]


def combinations(sweep: Any) -> list[dict[str, Any]]:
    """Check the argument `sweep`, and return each combination of its values."""
    example = '{"cellprob_threshold": [-2, 0, 2]}'
    if not isinstance(sweep, Mapping) or not sweep:
        raise InputError(f"sweep must give values for options of the model, as in {example}, not {sweep!r}")
    listed = {}
    for name, values in sweep.items():
        if isinstance(values, str) or not isinstance(values, Sequence | np.ndarray) or not len(values):
            raise InputError(f"sweep needs a list of values for {name}, as in {example}, not {values!r}")
        listed[name] = values.tolist() if isinstance(values, np.ndarray) else list(values)
    count = np.prod([len(values) for values in listed.values()], dtype=float)
    if count > MAX_COMBINATIONS:
        raise InputError(f"sweep has {count:,.0f} combinations, but a sheet holds at most {MAX_COMBINATIONS}")
    return [dict(zip(listed, values, strict=True)) for values in itertools.product(*listed.values())]


def changed(model: Any, options: Mapping[str, Any]) -> Model:
    """Return a model like `model`, but with these options."""
    if not isinstance(model, Model):
        raise InputError(
            "sweep changes the options of a model such as vp.Cellpose(), but a function has none"
        )
    signature = inspect.signature(type(model))
    arguments = model.arguments() | dict(options)
    try:
        signature.bind(**arguments)
    except TypeError:
        raise InputError(
            f"sweep names {', '.join(map(str, options))}, "
            f"but the options of {type(model).__name__} are {', '.join(signature.parameters)}"
        ) from None
    return type(model)(**arguments)
