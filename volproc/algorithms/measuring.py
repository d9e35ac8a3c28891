"""Sums over each object's voxels, taken block by block and then merged.

A tally is a dict of arrays with a row for each object, sorted by `t` and `label`:
`voxels`; `moment`, `start` and `stop`, with a column for each axis; and, with a column for
each channel of the intensity, `sum`, `min`, `max` and `spread` (squared distances from the mean).
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.runs import row_runs
from volproc.errors import InputError

Tally = dict[str, NDArray[Any]]
_MERGE: dict[str, Any] = {
    "voxels": np.add,
    "moment": np.add,
    "start": np.minimum,
    "stop": np.maximum,
    "sum": np.add,
    "min": np.minimum,
    "max": np.maximum,
}
_BATCH = 2**18


def tally(
    labels: NDArray[Any], origin: Sequence[int], time: int = 0, intensity: NDArray[Any] | None = None
) -> Tally:
    """The tally of a block whose first voxel is at `origin`. `intensity` has a leading channel axis."""
    starts, lengths, ids = row_runs(labels)
    kept = np.flatnonzero(ids != 0)
    first = np.stack(np.unravel_index(starts[kept], labels.shape), axis=1) + np.asarray(origin)
    stop, voxels = first + 1, lengths[kept]
    stop[:, -1] += voxels - 1
    runs = {
        "t": np.full(len(kept), time),
        "label": as_ids(ids[kept]),
        "voxels": voxels,
        "moment": (first + stop - 1) / 2 * voxels[:, None],
        "start": first,
        "stop": stop,
    }
    if intensity is not None:
        inside = np.repeat(ids != 0, lengths)
        channels = [_intensities(channel.ravel()[inside], voxels) for channel in intensity]
        runs |= {key: np.stack([channel[key] for channel in channels], axis=1) for key in channels[0]}
    return _combined(runs)


def as_ids(values: NDArray[Any]) -> NDArray[Any]:
    """As int64, or uint64 if they are. Floats, in which ImageJ keeps labels, must be whole."""
    if values.dtype.kind == "f":
        whole = (values == np.rint(values)) & (np.abs(values.astype(float)) < 2.0**63)
        if not whole.all():
            raise InputError(
                f"the labels hold {values[~whole][0]}, which is not an object id; "
                "measure labels, and give the image as intensity="
            )
    return values if values.dtype == np.uint64 else values.astype(np.int64)


def merged(tallies: Iterable[Tally]) -> Tally:
    """One tally from at least one, holding at any time no more than a few rows for each object."""
    batch: list[Tally] = []
    rows, room = 0, _BATCH
    for part in tallies:
        batch.append(part)
        rows += len(part["label"]) + 16  # for what its arrays cost even when empty
        if rows > room:
            batch = [_combined(_joined(batch))]
            rows = len(batch[0]["label"])
            room = max(2 * rows, _BATCH)
    return _combined(_joined(batch))


def _joined(batch: Sequence[Tally]) -> Tally:
    return {key: np.concatenate([part[key] for part in batch]) for key in batch[0]}


@np.errstate(invalid="ignore", over="ignore")
def _intensities(values: NDArray[Any], lengths: NDArray[np.intp]) -> Tally:
    starts = np.cumsum(lengths) - lengths
    away = values.astype(float)
    sums = np.add.reduceat(away, starts)
    away -= np.repeat(sums / lengths, lengths)
    return {
        "sum": sums,
        "min": np.minimum.reduceat(values, starts),
        "max": np.maximum.reduceat(values, starts),
        "spread": np.add.reduceat(np.square(away, out=away), starts),
    }


@np.errstate(invalid="ignore", over="ignore")
def _combined(rows: Tally) -> Tally:
    """One row for each object, from any number."""
    order = np.lexsort((rows["label"], rows["t"]))
    time, label = rows["t"][order], rows["label"][order]
    begins = np.ones(len(order), bool)
    begins[1:] = (label[1:] != label[:-1]) | (time[1:] != time[:-1])
    starts = np.flatnonzero(begins)
    found = {"t": time[starts], "label": label[starts]}
    found |= {
        key: merge.reduceat(rows[key][order], starts, dtype=rows[key].dtype)
        for key, merge in _MERGE.items()
        if key in rows
    }
    if "spread" in rows:
        # Distances from means, and never sums of squares, which cancel when the spread is small.
        voxels, mean = rows["voxels"][order, None], found["sum"] / found["voxels"][:, None]
        away = rows["sum"][order] / voxels - mean[np.cumsum(begins) - 1]
        found["spread"] = np.add.reduceat(rows["spread"][order] + voxels * away**2, starts)
    return found
