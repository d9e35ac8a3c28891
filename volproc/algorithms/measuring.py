"""Sums over the voxels of each object. `tally_block` takes them in one block, and `merge_tallies` adds up.

A tally is a dict of arrays, so that the ledger can store it as a block's record. Each array has a row for
each object, and the rows are sorted by time point and label. The keys are:

- `t` and `label`, which identify the object;
- `voxels`, the number of its voxels;
- `moment`, the sum of their positions, and `start` and `stop`, the bounding box: a column for each axis;
- if there is an intensity image, its `sum`, `min` and `max`, and its `spread`, which is the sum of the
  squared distances from the mean: a column for each channel.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.runs import row_runs
from volproc.errors import InputError

Tally = dict[str, NDArray[Any]]

# How two rows of the same object are merged. `spread` needs more than one function.
_MERGE: dict[str, Any] = {
    "voxels": np.add,
    "moment": np.add,
    "start": np.minimum,
    "stop": np.maximum,
    "sum": np.add,
    "min": np.minimum,
    "max": np.maximum,
}
_BATCH_ROWS = 2**18  # at least this many rows are gathered before they are merged
_OVERHEAD_ROWS = 16  # even an empty tally takes about the memory of this many rows


def tally_block(
    labels: NDArray[Any], origin: Sequence[int], time: int = 0, intensity: NDArray[Any] | None = None
) -> Tally:
    """Return the tally of a block whose first voxel is at `origin`. `intensity` has its channels first."""
    starts, lengths, values = row_runs(labels)
    object_runs = np.flatnonzero(values != 0)
    voxels = lengths[object_runs]
    start = np.stack(np.unravel_index(starts[object_runs], labels.shape), axis=1) + np.asarray(origin)
    stop = start + 1
    stop[:, -1] += voxels - 1
    # Each run gets a row, as if it were an object. The rows of each label are then merged.
    rows = {
        "t": np.full(len(object_runs), time),
        "label": as_ids(values[object_runs]),
        "voxels": voxels,
        "moment": (start + stop - 1) / 2 * voxels[:, None],
        "start": start,
        "stop": stop,
    }
    if intensity is not None:
        in_object = np.repeat(values != 0, lengths)
        channels = [_intensity_of_runs(channel.ravel()[in_object], voxels) for channel in intensity]
        for key in channels[0]:
            rows[key] = np.stack([channel[key] for channel in channels], axis=1)
    return _merge_rows(rows)


def as_ids(values: NDArray[Any]) -> NDArray[Any]:
    """Return label values as int64, or as uint64 if they have that type.

    ImageJ stores labels as floats, so floats are accepted, but they must be whole numbers.
    """
    if values.dtype.kind == "f":
        is_id = (values == np.rint(values)) & (np.abs(values.astype(float)) < 2.0**63)
        if not is_id.all():
            raise InputError(
                f"the labels hold {values[~is_id][0]}, which is not an object id; "
                "measure labels, and give the image as intensity="
            )
    return values if values.dtype == np.uint64 else values.astype(np.int64)


def merge_tallies(tallies: Iterable[Tally]) -> Tally:
    """Merge one or more tallies into one.

    They are merged in batches as they come, so that memory holds only a few rows for each object.
    """
    batch: list[Tally] = []
    rows = 0
    max_rows = _BATCH_ROWS
    for tally in tallies:
        batch.append(tally)
        rows += len(tally["label"]) + _OVERHEAD_ROWS
        if rows > max_rows:
            batch = [_merge_rows(_concatenate(batch))]
            rows = len(batch[0]["label"])
            max_rows = max(2 * rows, _BATCH_ROWS)
    return _merge_rows(_concatenate(batch))


def _concatenate(tallies: Sequence[Tally]) -> Tally:
    return {key: np.concatenate([tally[key] for tally in tallies]) for key in tallies[0]}


@np.errstate(invalid="ignore", over="ignore")
def _intensity_of_runs(values: NDArray[Any], lengths: NDArray[np.intp]) -> Tally:
    """Return the intensity columns of one channel. `values` holds the voxels of one run after another."""
    starts = np.cumsum(lengths) - lengths
    deviations = values.astype(float)
    sums = np.add.reduceat(deviations, starts)
    deviations -= np.repeat(sums / lengths, lengths)
    return {
        "sum": sums,
        "min": np.minimum.reduceat(values, starts),
        "max": np.maximum.reduceat(values, starts),
        "spread": np.add.reduceat(np.square(deviations, out=deviations), starts),
    }


@np.errstate(invalid="ignore", over="ignore")
def _merge_rows(rows: Tally) -> Tally:
    """Return one row for each object, from unsorted rows in which an object may appear many times."""
    order = np.lexsort((rows["label"], rows["t"]))
    times = rows["t"][order]
    labels = rows["label"][order]
    starts_an_object = np.ones(len(order), bool)
    starts_an_object[1:] = (labels[1:] != labels[:-1]) | (times[1:] != times[:-1])
    starts = np.flatnonzero(starts_an_object)

    merged = {"t": times[starts], "label": labels[starts]}
    for key, merge in _MERGE.items():
        if key in rows:
            merged[key] = merge.reduceat(rows[key][order], starts, dtype=rows[key].dtype)
    if "spread" in rows:
        # Work with distances from means. Sums of squares would cancel when the spread is small.
        voxels = rows["voxels"][order, None]
        object_means = merged["sum"] / merged["voxels"][:, None]
        object_of_row = np.cumsum(starts_an_object) - 1
        deviations = rows["sum"][order] / voxels - object_means[object_of_row]
        merged["spread"] = np.add.reduceat(rows["spread"][order] + voxels * deviations**2, starts)
    return merged
