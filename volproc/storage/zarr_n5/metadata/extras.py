"""The attribute that keeps what no standard has a place for, so that an output opens as it was written.

Whatever a standard does state wins, since that is what users and other programs edit.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from volproc.errors import InputError
from volproc.storage.meta import Meta
from volproc.storage.zarr_n5.metadata import ome
from volproc.storage.zarr_n5.nodes import Json, Node

KEY, FORMAT = "volproc_meta", 1


def to_json(meta: Meta) -> Json:
    return {
        "format": FORMAT,
        "shape": list(meta.shape),
        "bool": meta.dtype == bool,
        "voxel_size": list(meta.voxel_size),
        "unit": meta.unit,
        "calibrated": meta.calibrated,
        "labels": meta.labels,
        "channels": meta.channels and list(meta.channels),
        "time_step": meta.time_step,
        "time_unit": meta.time_unit,
    }


def restored(meta: Meta, array: Node, *, listed: bool) -> Meta:
    """`meta` with the array's extras. `listed` says that it came from OME metadata."""
    extras = array.attributes.get(KEY)
    if extras is None:
        return meta
    if extras["format"] != FORMAT:
        raise InputError(f"{array.path} has format {extras['format']!r}, not {FORMAT}: upgrade volproc")
    if tuple(extras["shape"]) != meta.shape:  # copied onto another array, or read with other axes
        return meta
    if extras["bool"] and meta.dtype == np.uint8:
        meta = replace(meta, dtype=np.dtype(bool))
    if (tuple(extras["voxel_size"]), extras["unit"]) == (meta.voxel_size, meta.unit):
        meta = replace(meta, calibrated=extras["calibrated"])
    if not listed or "t" not in meta.axes:
        meta = replace(meta, time_step=extras["time_step"], time_unit=extras["time_unit"])
    written = replace(meta, channels=extras["channels"] and tuple(extras["channels"]))
    if not listed or ome.displayed(written) == list(meta.channels or ()):
        meta = written
    return replace(meta, labels=meta.labels or extras["labels"])
