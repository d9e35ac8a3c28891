"""Sums over the voxels of each object. `tally_block` takes them in one block, and `merge_tallies` adds up.

A tally is a dict of arrays, so that the ledger can store it as a block's record. Each array has a row for
each object, and the rows are sorted by time point and label. The keys are:

- `t` and `label`, which identify the object;
- `voxels`, the number of its voxels;
- `moment`, the sum of their positions, and `start` and `stop`, the bounding box: a column for each axis;
- if there is an intensity image, its `sum`, `min` and `max`, and its `spread`, which is the sum of the
  squared distances from the mean: a column for each channel. Further images have the keys "sum 2" and so on.
  An image on another grid also has a `count` of its samples, which is otherwise `voxels`;
- if shapes are measured, `scatter`, the sum of the products of the distances from the centroid, with a column
  for each pair of axes, and `surface`, the surface area or perimeter.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.runs import rank_values, row_runs
from volproc.errors import InputError

Tally = dict[str, NDArray[Any]]

BOX_KEYS = ("t", "label", "voxels", "start", "stop")
INTENSITY_KEYS = ("sum", "min", "max", "spread")

# How two rows of the same object are merged. `spread` and `scatter` need more than one function.
_MERGE: dict[str, Any] = {
    "voxels": np.add,
    "count": np.add,
    "surface": np.add,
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
    labels: NDArray[Any],
    origin: Sequence[int],
    time: int = 0,
    intensity: NDArray[Any] | None = None,
    *,
    with_scatter: bool = False,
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
    if with_scatter:
        rows["scatter"] = np.zeros((len(voxels), labels.ndim * (labels.ndim + 1) // 2))
        rows["scatter"][:, -1] = voxels * (voxels**2.0 - 1) / 12  # a run extends only along the last axis
    if intensity is not None:
        in_object = np.repeat(values != 0, lengths)
        channels = [_intensity_of_runs(channel.ravel()[in_object], voxels) for channel in intensity]
        for key in channels[0]:
            rows[key] = np.stack([channel[key] for channel in channels], axis=1)
    return _merge_rows(rows)


def intensity_sums(labels: NDArray[Any], intensity: NDArray[Any], ids: NDArray[Any]) -> Tally:
    """Return the `count` and the sums of `intensity` for each of the sorted `ids`, which hold all `labels`.

    An id that is not among the labels gets values that change nothing when they are merged.
    """
    dtype = intensity.dtype
    if dtype.kind in "iu":
        lowest, highest = np.iinfo(dtype).min, np.iinfo(dtype).max
    else:
        lowest, highest = np.array([-np.inf, np.inf] if dtype.kind == "f" else [False, True])
    shape = (len(ids), len(intensity))
    sums = {
        "count": np.zeros(len(ids), np.int64),
        "sum": np.zeros(shape),
        "min": np.full(shape, highest, dtype),
        "max": np.full(shape, lowest, dtype),
        "spread": np.zeros(shape),
    }
    if labels.any():
        found = tally_block(labels, (0,) * labels.ndim, intensity=intensity)
        rows = np.searchsorted(ids, found["label"])
        for key, column in sums.items():
            column[rows] = found["voxels" if key == "count" else key]
    return sums


def overlaps(labels: NDArray[Any], parents: NDArray[Any], time: int) -> Tally:
    """Return a row for each `label` and `parent` that share `voxels`. Neither of them is 0."""
    in_both = (labels != 0) & (parents != 0)
    label_ids, label_ranks = rank_values(labels[in_both])
    parent_ids, parent_ranks = rank_values(parents[in_both])
    _, lengths, pairs_of_runs = row_runs(label_ranks.astype(np.int64) * len(parent_ids) + parent_ranks)
    pairs, pair_of_run = np.unique(pairs_of_runs, return_inverse=True)
    label_rows, parent_rows = np.divmod(pairs, max(len(parent_ids), 1))
    return {
        "t": np.full(len(pairs), time),
        "label": as_ids(label_ids)[label_rows],
        "parent": as_ids(parent_ids)[parent_rows],
        "voxels": np.bincount(pair_of_run, lengths).astype(np.int64),
    }


def largest_overlaps(tally: Tally, overlaps: Tally) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return for each object of `tally` the parent with which it shares most voxels, and their number.

    A tie goes to the lowest parent, and an object without any gets 0. A pair may have many rows.
    """
    nothing = np.zeros(len(tally["label"]), np.int64)
    no_parent = {"t": tally["t"], "label": tally["label"], "voxels": nothing}
    rows = concatenate([no_parent | {"parent": nothing.astype(overlaps["parent"].dtype)}, overlaps])
    rows = rows_of(rows, np.lexsort((rows["parent"], rows["label"], rows["t"])))
    starts = np.flatnonzero(_differs_from_previous(rows["t"], rows["label"], rows["parent"]))
    pairs = rows_of(rows, starts) | {"voxels": np.add.reduceat(rows["voxels"], starts)}
    pairs = rows_of(pairs, np.lexsort((-pairs["voxels"], pairs["label"], pairs["t"])))  # a stable sort
    is_best = _differs_from_previous(pairs["t"], pairs["label"])
    return pairs["parent"][is_best], pairs["voxels"][is_best]


def axis_lengths(tally: Tally, voxel_size: Sequence[float]) -> NDArray[Any]:
    """Return the axes of the ellipsoid that has each object's second moments, shortest first."""
    ndim = len(voxel_size)
    first, second = np.triu_indices(ndim)
    covariance = np.zeros((len(tally["label"]), ndim, ndim))
    covariance[:, first, second] = tally["scatter"] / tally["voxels"][:, None]
    variances = np.linalg.eigvalsh(covariance * np.outer(voxel_size, voxel_size), "U")
    return 2 * np.sqrt((ndim + 2) * np.maximum(variances, 0))


class ValueCounts:
    """Finds the exact median of values that come in parts. It holds each distinct value only once."""

    def __init__(self) -> None:
        self._parts: list[tuple[NDArray[Any], NDArray[Any]]] = []  # values, and how often each was seen
        self._waiting = 0  # the number of values since the parts were last joined

    def add(self, values: NDArray[Any]) -> None:
        self._parts.append(np.unique(values, return_counts=True))
        self._waiting += len(self._parts[-1][0])
        if self._waiting > max(len(self._parts[0][0]), _BATCH_ROWS):
            self._join()

    def median(self) -> float:
        """Return the median, or NaN if there are no values or one of them is NaN."""
        if not any(len(values) for values, _ in self._parts):
            return np.nan
        values, counts = self._join()
        ends = np.cumsum(counts)
        middle = np.searchsorted(ends, [(ends[-1] - 1) // 2, ends[-1] // 2], side="right")
        return np.nan if np.isnan(values[-1]) else float(values[middle].astype(float).mean())

    def _join(self) -> tuple[NDArray[Any], NDArray[Any]]:
        all_values, all_counts = map(np.concatenate, zip(*self._parts, strict=True))
        values, rows = np.unique(all_values, return_inverse=True)
        self._parts = [(values, np.bincount(rows, all_counts).astype(np.int64))]
        self._waiting = 0
        return self._parts[0]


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
            batch = [_merge_rows(concatenate(batch))]
            rows = len(batch[0]["label"])
            max_rows = max(2 * rows, _BATCH_ROWS)
    return _merge_rows(concatenate(batch))


def concatenate(tallies: Sequence[Tally]) -> Tally:
    return {key: np.concatenate([tally[key] for tally in tallies]) for key in tallies[0]}


def rows_of(tally: Tally, rows: NDArray[Any]) -> Tally:
    return {key: column[rows] for key, column in tally.items()}


def _differs_from_previous(*columns: NDArray[Any]) -> NDArray[np.bool_]:
    """Return for each row whether it is the first, or differs from the one before it in any column."""
    differs = np.ones(len(columns[0]), bool)
    differs[1:] = np.any([column[1:] != column[:-1] for column in columns], axis=0)
    return differs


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
    starts_an_object = _differs_from_previous(times, labels)
    starts = np.flatnonzero(starts_an_object)
    object_of_row = np.cumsum(starts_an_object) - 1

    merged = {"t": times[starts], "label": labels[starts]}
    for key, column in rows.items():
        merge = _MERGE.get(key.partition(" ")[0])
        if merge is not None:
            merged[key] = merge.reduceat(column[order], starts, dtype=column.dtype)

    # Work with distances from means. Sums of squares would cancel when the spread is small.
    def deviations(sum_key: str, count_key: str) -> NDArray[Any]:
        row_means = rows[sum_key][order] / np.maximum(rows[count_key][order, None], 1)
        object_means = merged[sum_key] / np.maximum(merged[count_key][:, None], 1)
        return row_means - object_means[object_of_row]

    for key in [key for key in rows if key.startswith("spread")]:
        number = key.removeprefix("spread")
        count_key = f"count{number}" if f"count{number}" in rows else "voxels"
        between_rows = rows[count_key][order, None] * deviations(f"sum{number}", count_key) ** 2
        merged[key] = np.add.reduceat(rows[key][order] + between_rows, starts)
    if "scatter" in rows:
        distances = deviations("moment", "voxels")
        first, second = np.triu_indices(distances.shape[1])
        between_rows = rows["voxels"][order, None] * distances[:, first] * distances[:, second]
        merged["scatter"] = np.add.reduceat(rows["scatter"][order] + between_rows, starts)
    return merged
