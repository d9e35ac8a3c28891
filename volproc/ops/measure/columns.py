"""The columns of a table of objects, from the sums in a tally. To add a column, start here."""

from __future__ import annotations

import math
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.measuring import Tally, tally_block
from volproc.storage.meta import Meta

# A spreadsheet may start a new cell at any of these, and take the rest of a column's name for a formula.
_CELL_SEPARATORS = re.compile(r'[\x00-\x1f,;"]')


def table_columns(tally: Tally, labels: Meta, intensity: Meta | None) -> dict[str, NDArray[Any]]:
    """Return the columns by name, in the order of the table."""
    voxels = tally["voxels"]
    columns = {"label": tally["label"], "voxels": voxels, "volume": voxels * math.prod(labels.voxel_size)}
    centroid = tally["moment"] / voxels[:, None] * labels.voxel_size + labels.translation
    for name, positions in (("centroid", centroid), ("start", tally["start"]), ("stop", tally["stop"])):
        for number, axis in enumerate(labels.spatial_axes):
            columns[f"{name}_{axis}"] = positions[:, number]
    reaches_face = (tally["start"] == 0) | (tally["stop"] == labels.spatial_shape)
    has_border = np.greater(labels.spatial_shape, 1)  # or else every object of a single plane would touch it
    columns["touches_border"] = (reaches_face & has_border).any(axis=1)
    if "t" in labels.axes:
        columns["t"] = tally["t"]
    if intensity is not None:
        columns |= _intensity_columns(tally, intensity)
    return columns


def _intensity_columns(tally: Tally, intensity: Meta) -> dict[str, NDArray[Any]]:
    # Not all readers of Parquet know float16, and a bool is of no use as a brightness.
    narrowest = np.float32 if tally["min"].dtype.kind == "f" else np.uint8
    dtype = np.promote_types(tally["min"].dtype, narrowest)
    columns = {}
    for channel, suffix in enumerate(channel_suffixes(intensity)):
        columns[f"mean_intensity{suffix}"] = tally["sum"][:, channel] / tally["voxels"]
        columns[f"min_intensity{suffix}"] = tally["min"][:, channel].astype(dtype)
        columns[f"max_intensity{suffix}"] = tally["max"][:, channel].astype(dtype)
        columns[f"std_intensity{suffix}"] = np.sqrt(tally["spread"][:, channel] / tally["voxels"])
    return columns


def channel_suffixes(intensity: Meta) -> list[str]:
    """Return how the columns of each channel end: in its name if the names all differ, else in its index."""
    if intensity.n_channels == 1:
        return [""]
    names = [_CELL_SEPARATORS.sub("_", str(each.get("label") or "")) for each in intensity.channels or ()]
    if all(names) and len(set(names)) == intensity.n_channels:
        return [f"_{name}" for name in names]
    return [f"_{index}" for index in range(intensity.n_channels)]


def empty_tally(labels: Meta, intensity: Meta | None) -> Tally:
    """Return a tally of no objects, whose arrays have the types and widths that real ones will have."""
    one_voxel = (1,) * len(labels.spatial_shape)
    image = None if intensity is None else np.zeros((intensity.n_channels, *one_voxel), intensity.dtype)
    return tally_block(np.zeros(one_voxel, labels.dtype), origin=one_voxel, intensity=image)
