"""The attribute in which volproc keeps the facts that no standard has a place for.

With them, an output opens exactly as it was written. Where a standard states the same fact, the standard
wins, since that is what users and other programs edit.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from volproc.errors import InputError
from volproc.storage.meta import Meta
from volproc.storage.zarr_n5.metadata import ome
from volproc.storage.zarr_n5.nodes import Json, Node

KEY = "volproc_meta"
FORMAT = 1


def to_json(meta: Meta, windows: Sequence[Json | None] = ()) -> Json:
    """Return the value of the attribute `KEY` for the array of a level.

    `windows` are display ranges that volproc chose. They suit only these voxels, so no result gets them.
    """
    chosen = {"windows": list(windows)} if windows else {}
    return {
        "format": FORMAT,
        "shape": list(meta.shape),
        "bool": meta.dtype == bool,
        "voxel_size": list(meta.voxel_size),
        "unit": meta.unit,
        "calibrated": meta.calibrated,
        "labels": meta.labels,
        "channels": None if meta.channels is None else list(meta.channels),
        "time_step": meta.time_step,
        "time_unit": meta.time_unit,
        **chosen,
    }


def restored(meta: Meta, array: Node, *, has_ome: bool) -> Meta:
    """Return `meta` with the array's extras, if any. `has_ome` says that `meta` is from OME metadata."""
    extras = array.attributes.get(KEY)
    if extras is None:
        return meta
    if extras["format"] != FORMAT:
        raise InputError(f"{array.path} has format {extras['format']!r}, not {FORMAT}: upgrade volproc")
    if tuple(extras["shape"]) != meta.shape:
        # The attributes were copied onto another array, or the array is being read with other axes.
        return meta

    if extras["bool"] and meta.dtype == np.uint8:
        meta = replace(meta, dtype=np.dtype(bool))
    calibration_is_unedited = (tuple(extras["voxel_size"]), extras["unit"]) == (meta.voxel_size, meta.unit)
    if calibration_is_unedited:
        meta = replace(meta, calibrated=extras["calibrated"])
    ome_states_time = has_ome and "t" in meta.axes
    if not ome_states_time:
        meta = replace(meta, time_step=extras["time_step"], time_unit=extras["time_unit"])

    # OME's channels have defaults filled in. Unless they were edited since, the channels as given are used.
    channels = extras["channels"]
    as_written = replace(meta, channels=tuple(channels) if channels else None)
    if not has_ome or ome.omero_channels(as_written, extras.get("windows", ())) == list(meta.channels or ()):
        meta = as_written
    return replace(meta, labels=meta.labels or extras["labels"])
