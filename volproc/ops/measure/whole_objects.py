"""The stage for medians and the user's functions, which need all of an object at once.

Each object belongs to the block that holds the first corner of its box. The tallies give the boxes.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.boxes import Box, box_of, roi_of, shape_of
from volproc.algorithms.measuring import BOX_KEYS, Tally, ValueCounts, merge_tallies
from volproc.errors import InputError, VolprocError
from volproc.graph.block import Block
from volproc.graph.grid import Grid
from volproc.graph.stage import BlockFunction, Stage
from volproc.ledger import BlockRecord
from volproc.memory import format_bytes
from volproc.ops.measure.request import column_name
from volproc.ops.measure.sampling import Placed, Window
from volproc.ops.measure.sorting import SortedRows, as_records
from volproc.ops.measure.tallying import MeasureStage
from volproc.storage.fs.atomic import replacing

MAX_OBJECT_BYTES = 2**32
COLUMN = "column "  # in a record, how the key of each of the table's columns begins
_BYTES_PER_DISTINCT_VALUE = 48  # while the values of a large object are counted


class WholeObjectStage(Stage):
    """Returns as each block's record the keys `t` and `label` of its objects, and their columns."""

    reads_anywhere = True

    def __init__(self, tallies: MeasureStage) -> None:
        self._tallies = tallies
        self._request = tallies.request
        self._intensities = tallies.intensities
        self._with_median = "median" in self._request.features
        super().__init__(name="objects", inputs=tallies.inputs, grid=tallies.grid)

    def recipe(self) -> dict[str, Any]:
        return self._tallies.recipe() | {"functions": self._request.functions}

    def memory(self) -> int:
        return 3 * self._tallies.memory()  # the boxes of a block's objects reach beyond it

    def prepare(self) -> None:
        """Store the objects in the order of their blocks, and the row at which those of each block begin."""
        counts = np.zeros(self.grid.count + 1, np.int64)
        with SortedRows(self.folder, "block") as by_block, replacing(self.folder / "objects.bin") as file:
            for objects in tallied_boxes(self._tallies, self._tallies.empty_record()):
                self._require_room(objects)
                by_block.add(self._with_blocks(objects))
            for low, high in by_block.ranges():
                rows = as_records(by_block.in_order(by_block.between(low, high)))
                np.add.at(counts, rows["block"] + 1, 1)
                file.write(rows.tobytes())
        with replacing(self.folder / "offsets.npy") as file:
            np.save(file, counts.cumsum())

    def wanted(self) -> NDArray[np.bool_]:
        return np.diff(np.load(self.folder / "offsets.npy")) > 0

    def setup(self) -> Iterator[BlockFunction]:
        offsets = np.load(self.folder / "offsets.npy", mmap_mode="r")
        dtype = as_records(self._with_blocks(self._tallies.empty_record())).dtype

        def measure_block(block: Block) -> BlockRecord:
            start, stop = offsets[block.index : block.index + 2].tolist()
            objects = np.fromfile(
                self.folder / "objects.bin", dtype, stop - start, offset=start * dtype.itemsize
            )
            rows = self._measure(block, objects)
            record: BlockRecord = {"t": np.full(len(objects), block.time), "label": objects["label"].copy()}
            for name in dict.fromkeys(name for row in rows for name in row):
                record[COLUMN + name] = _as_column(name, [row.get(name) for row in rows])
            return record

        yield measure_block

    def _with_blocks(self, objects: Tally) -> Tally:
        cells = np.column_stack([objects["t"], objects["start"] // self.grid.block])
        blocks = np.ravel_multi_index(tuple(cells.T), self.grid.counts)
        return {"block": blocks} | {key: objects[key] for key in ("label", "start", "stop")}

    def _require_room(self, objects: Tally) -> None:
        """Raise if an object would take too much of a worker's memory."""
        sizes = np.zeros(len(objects["label"]))
        metas = [placed.volume.meta for placed in self._intensities]
        if self._request.functions:
            scales = [(1.0,) * len(self.grid.shape), *(each.scale for each in self._intensities)]
            finest = np.min(scales, axis=0)
            samples = np.prod((objects["stop"] - objects["start"]) / finest, axis=1)
            images = sum(2 * meta.n_channels * meta.dtype.itemsize for meta in metas)
            sizes = samples * (self._tallies.meta.dtype.itemsize + 1 + images)
        for placed, meta in zip(self._intensities if self._with_median else (), metas, strict=False):
            distinct = np.minimum(objects["voxels"] * placed.samples_per_voxel, 256.0**meta.dtype.itemsize)
            sizes = np.maximum(sizes, distinct * meta.n_channels * _BYTES_PER_DISTINCT_VALUE)
        if (sizes > MAX_OBJECT_BYTES).any():
            row = sizes.argmax()
            extent = tuple((objects["stop"][row] - objects["start"][row]).tolist())
            raise InputError(
                f"object {objects['label'][row]} of {self._request.labels} is too large to be read whole: "
                f"it spans {extent} voxels and would take {format_bytes(int(sizes[row]))}, over the limit of "
                f"{format_bytes(MAX_OBJECT_BYTES)}. Drop it with vp.select, or measure a coarser level"
            )

    def _measure(self, block: Block, objects: NDArray[Any]) -> list[dict[str, Any]]:
        """Return a row for each object. Those no larger than a block are all read at once."""
        is_small = (objects["stop"] - objects["start"] <= self.grid.block).all(axis=1)
        windows = []
        if is_small.any():
            small = objects[is_small]
            around = _box(small["start"].min(axis=0), small["stop"].max(axis=0))
            groups = [[placed] for placed in self._intensities if self._with_median]
            if self._request.functions and groups != [self._intensities]:
                groups.append(self._intensities)
            windows = self._windows(block, around, groups)

        median_suffixes = self._request.suffixes() if self._with_median else []
        rows = []
        for each, in_windows in zip(objects, is_small, strict=True):
            label = each["label"]
            box = _box(each["start"], each["stop"])
            row: dict[str, Any] = {}
            for number, suffixes in enumerate(median_suffixes):
                if in_windows:
                    medians = _medians(*windows[number].crop(label, box))
                else:
                    medians = self._medians_in_pieces(block, label, box, self._intensities[number])
                row |= {f"median_intensity{end}": value for end, value in zip(suffixes, medians, strict=True)}
            if self._request.functions:
                window = windows[-1] if in_windows else self._windows(block, box, [self._intensities])[0]
                self._call_functions(label, *window.crop(label, box), row)
            rows.append(row)
        return rows

    def _windows(self, block: Block, box: Box, groups: list[list[Placed]]) -> list[Window]:
        labels = block.read(self._request.labels, roi_of(box))
        return [Window(block, box, labels, volumes) for volumes in groups]

    def _medians_in_pieces(self, block: Block, label: Any, box: Box, intensity: Placed) -> list[float]:
        """Return the median of each channel, without holding more than a block of the object's box."""
        pieces = Grid(shape_of(box), self.grid.block)
        channels = [ValueCounts() for _ in range(intensity.volume.meta.n_channels)]
        for index in range(pieces.count):
            roi = pieces.roi(index) + roi_of(box).begin
            in_object = block.read(self._request.labels, roi) == label
            if in_object.any():
                window = Window(block, box_of(roi), in_object, [intensity])
                for counts, channel in zip(channels, window.images[0], strict=True):
                    counts.add(channel[window.labels])
        return [counts.median() for counts in channels]

    def _call_functions(
        self, label: Any, mask: NDArray[np.bool_], images: list[NDArray[Any]], row: dict[str, Any]
    ) -> None:
        """Add what the user's functions return to `row`. Each gets arrays that it may change."""
        for function in self._request.functions if mask.any() else ():
            copies = [np.array(image[0] if len(image) == 1 else image) for image in images]
            by_key = dict(zip(self._request.intensities, copies, strict=True))
            try:
                values = function(mask.copy(), by_key.get("", by_key or None))
            except Exception as error:
                raise VolprocError(f"{type(error).__name__} for object {label}: {error}") from error
            if not isinstance(values, Mapping):
                raise VolprocError(f"a feature must return a dict of columns, not a {type(values).__name__}")
            for key, value in values.items():
                name = column_name(str(key))
                if name in row:
                    raise VolprocError(f"two features give the column {name}; rename one")
                row[name] = value


def tallied_boxes(stage: Stage, empty: Tally) -> Iterator[Tally]:
    """Yield in parts the size and box of each object, from a stage whose records are tallies like `empty`."""
    with SortedRows(stage.folder) as rows:
        rows.add({key: empty[key] for key in BOX_KEYS})
        for _, record in stage.records():
            rows.add({key: record[key] for key in BOX_KEYS})
        for low, high in rows.ranges():
            yield merge_tallies([rows.between(low, high)])


def _box(start: NDArray[Any], stop: NDArray[Any]) -> Box:
    return tuple(map(slice, start.tolist(), stop.tolist()))


def _medians(mask: NDArray[np.bool_], images: list[NDArray[Any]]) -> list[float]:
    [image] = images
    if not mask.any():
        return [math.nan] * len(image)
    return [float(np.median(channel[mask].astype(float), overwrite_input=True)) for channel in image]


def _as_column(name: str, values: list[Any]) -> NDArray[Any] | list[str]:
    """Return the values of a column as a record holds them: numbers as an array, and text as a list."""
    values = [
        value.item() if isinstance(value, np.generic | np.ndarray) and not value.ndim else value
        for value in values
    ]
    given = [value for value in values if value is not None]
    if given and all(isinstance(value, str) for value in given):
        return [value or "" for value in values]
    for value in given:
        if not isinstance(value, numbers.Real):
            raise VolprocError(
                f"the column {name} must hold numbers or text, one for each object, not {value!r:.80}"
            )
    return np.array([math.nan if value is None else value for value in values])
