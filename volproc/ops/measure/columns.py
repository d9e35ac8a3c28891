"""The columns of a table of objects, from the records of the stages. To add a column, start here."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms import measuring
from volproc.algorithms.measuring import Tally
from volproc.errors import InputError
from volproc.graph.stage import Stage, numbered_key
from volproc.ops.measure.sampling import covers
from volproc.ops.measure.sorting import SortedRows
from volproc.ops.measure.table import PLACE_COLUMNS, TEXT, Columns, Types
from volproc.ops.measure.tallying import MeasureStage, split_record
from volproc.ops.measure.whole_objects import COLUMN
from volproc.storage.meta import Meta


def planned_types(stage: MeasureStage) -> Types:
    """Return the type of each column, without those that the user's functions will add."""
    columns = _tallied_columns(stage, *split_record(stage.empty_record()))
    return {name: column.dtype for name, column in columns.items()} | _median_types(stage)


def final_types(stages: Sequence[Stage]) -> Types:
    """Return the type of each column, once the stages are finished."""
    return planned_types(_first(stages)) | _whole_object_types(stages)


def table_parts(stages: Sequence[Stage]) -> Iterator[Columns]:
    """Yield the columns of the finished stages in parts of bounded size. There is at least one."""
    stage = _first(stages)
    extra_types = _whole_object_types(stages)
    empty = stage.empty_record()  # it gives the table its columns even if no block holds an object
    folder = stage.folder
    with SortedRows(folder) as tallies, SortedRows(folder) as overlaps, SortedRows(folder) as extras:
        for _, record in itertools.chain([(0, empty)], stage.records()):
            tally, its_overlaps = split_record(record)
            tallies.add(tally)
            if its_overlaps:
                overlaps.add(its_overlaps)
        if extra_types:
            for _, record in itertools.chain([(0, empty)], stages[1].records()):
                extras.add(_with_all_columns(record, extra_types))

        for low, high in tallies.ranges():
            tally = measuring.merge_tallies([tallies.between(low, high)])
            columns = _tallied_columns(stage, tally, overlaps.between(low, high) if stage.parents else {})
            if extra_types:
                rows = extras.in_order(extras.between(low, high))
                columns |= {name: rows[COLUMN + name].astype(dtype) for name, dtype in extra_types.items()}
            yield columns


def common_types(tables: Sequence[Types]) -> Types:
    """Return types that hold the columns of all `tables`. Numbers that some lack become floats, for NaN."""
    types = {}
    for name in dict.fromkeys(name for table in tables for name in table):
        types[name] = np.result_type(*{table.get(name, np.dtype(float)) for table in tables})
    return types


def _first(stages: Sequence[Stage]) -> MeasureStage:
    assert isinstance(stages[0], MeasureStage)
    return stages[0]


def _tallied_columns(stage: MeasureStage, tally: Tally, overlaps: Tally) -> Columns:
    """Return the columns that come from sums, in the order of the table."""
    labels = stage.meta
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
    for position, suffixes in enumerate(stage.request.suffixes()):
        columns |= _intensity_columns(stage, tally, position, suffixes)
    if "shape" in stage.request.features:
        columns |= _shape_columns(tally, labels)
    if overlaps:
        columns["parent"], shared_voxels = measuring.largest_overlaps(tally, overlaps)
        columns["parent_fraction"] = shared_voxels / voxels
    return columns


@np.errstate(invalid="ignore")
def _intensity_columns(stage: MeasureStage, tally: Tally, position: int, suffixes: list[str]) -> Columns:
    sums, minima, maxima, spreads = (tally[numbered_key(key, position)] for key in measuring.INTENSITY_KEYS)
    count = tally.get(numbered_key("count", position), tally["voxels"])
    # Not all readers of Parquet know float16, and a bool is of no use as a brightness.
    narrowest = np.float32 if minima.dtype.kind == "f" else np.uint8
    dtype = np.promote_types(minima.dtype, narrowest)
    if not covers(stage.intensities[position], stage.meta.spatial_shape):
        dtype = np.dtype(float)
        sums, minima, maxima = (np.where(count[:, None] > 0, each, np.nan) for each in (sums, minima, maxima))
    columns = {}
    for channel, suffix in enumerate(suffixes):
        columns[f"mean_intensity{suffix}"] = sums[:, channel] / count
        columns[f"min_intensity{suffix}"] = minima[:, channel].astype(dtype)
        columns[f"max_intensity{suffix}"] = maxima[:, channel].astype(dtype)
        columns[f"std_intensity{suffix}"] = np.sqrt(spreads[:, channel] / count)
        if "sum" in stage.request.features:
            columns[f"sum_intensity{suffix}"] = sums[:, channel]
    return columns


def _shape_columns(tally: Tally, labels: Meta) -> Columns:
    ndim = len(labels.spatial_axes)
    volume = tally["voxels"] * math.prod(labels.voxel_size)
    axis_lengths = measuring.axis_lengths(tally, labels.voxel_size)
    return {
        "equivalent_diameter": (2 * ndim * volume / math.pi) ** (1 / ndim),
        "axis_major_length": axis_lengths[:, -1],
        "axis_minor_length": axis_lengths[:, 0],
        "surface_area" if ndim == 3 else "perimeter": tally["surface"],
    }


def _median_types(stage: MeasureStage) -> Types:
    suffixes = itertools.chain(*stage.request.suffixes()) if "median" in stage.request.features else ()
    return {f"median_intensity{suffix}": np.dtype(float) for suffix in suffixes}


def _whole_object_types(stages: Sequence[Stage]) -> Types:
    """Return the types of the medians, and of the columns that the user's functions have returned."""
    stage = _first(stages)
    medians = _median_types(stage)
    if not stage.request.functions:
        return medians
    distinct: list[Types] = []
    for _, record in stages[1].records():
        columns = {key.removeprefix(COLUMN): record[key] for key in record if key.startswith(COLUMN)}
        types = {name: getattr(column, "dtype", TEXT) for name, column in columns.items()}
        if types not in distinct:
            distinct.append(types)
    found = medians | common_types(distinct)
    taken = (
        found.keys() & {*planned_types(stage), *(PLACE_COLUMNS if stage.image else ()), "t"} - medians.keys()
    )
    if taken:
        raise InputError(f"a feature returns {min(taken)}, which is a column of the table already; rename it")
    return found


def _with_all_columns(record: Mapping[str, Any], types: Types) -> Tally:
    """Return a record of the stage of whole objects as a table with the given columns."""
    table = {"t": record["t"], "label": record["label"]}
    for name, dtype in types.items():
        values: NDArray[Any] = np.asarray(record.get(COLUMN + name, np.full(len(record["t"]), np.nan)))
        if dtype == TEXT and values.dtype.kind != "U":
            values = np.where(np.isnan(values), "", values.astype(str))
        table[COLUMN + name] = values if dtype == TEXT else values.astype(dtype)
    return table
