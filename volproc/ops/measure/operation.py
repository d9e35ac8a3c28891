"""`vp.measure`, its operation and its stage."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc import checks
from volproc.algorithms.measuring import as_ids, merge_tallies, tally_block
from volproc.errors import InputError
from volproc.graph.block import Block
from volproc.graph.grid import Grid, default_block
from volproc.graph.operation import Operation
from volproc.graph.replay import as_begun
from volproc.graph.stage import BlockFunction, Stage
from volproc.graph.volume import Volume, open, open_ids
from volproc.ledger import BlockRecord
from volproc.ops.each_image import for_each_image
from volproc.ops.measure.columns import channel_suffixes, empty_tally, table_columns
from volproc.ops.measure.many_images import one_table
from volproc.ops.measure.table import Table, table_output, write_table
from volproc.storage.meta import Meta
from volproc.storage.units import unit_ratio
from volproc.text import counted

_MAX_SHIFT = 0.1  # voxels between labels and intensity, anywhere in the volume; files round their voxel sizes
_SAMPLE_SIDE = 64  # voxels along each axis of the sample that is checked if the labels are floats


@for_each_image(combine=one_table)
@as_begun
def measure(
    labels: Any, out: str | os.PathLike[str], *, intensity: Any = None, block: checks.PerAxis | None = None
) -> Table:
    """Make a table of the size, position and brightness of each object in a label volume.

    An object is all the voxels of one value other than 0 at one time point, whether connected or not.

    Parameters
    ----------
    labels : path, array, Volume or Collection
        The labels, with one channel: anything that `vp.open` takes. A collection gives one table, with the
        column `image`, and for a plate also `well`, `row`, `column` and `field`.
    out : path
        The table's file, which must end in .parquet or .csv.
    intensity : path, array or Volume, optional
        An image on the grid of `labels`. The table gets the mean, minimum, maximum and standard deviation
        of each of its channels in each object.
    block : int or sequence of int, optional
        The spatial voxels that a worker reads at a time. The default suits the chunks of `labels`.

    Returns
    -------
    Table
        The table. Nothing is computed until it is passed to `vp.run`.

    Examples
    --------
    >>> import numpy as np
    >>> import volproc as vp
    >>> labels = np.array([[1, 1, 0], [0, 2, 2]], np.uint8)
    >>> image = np.array([[10, 20, 0], [0, 5, 6]], np.uint8)
    >>> table = vp.measure(labels, "objects.csv", intensity=image)
    >>> report = vp.run(table, workers=0, progress=False)
    >>> table.read()[["label", "centroid_x", "mean_intensity"]]
       label  centroid_x  mean_intensity
    0      1         0.5            15.0
    1      2         1.5             5.5
    """
    labels = open_ids(labels)
    if intensity is not None:
        intensity = open(intensity)
    if block is not None:
        block = checks.per_axis("block", block, labels.meta.spatial_axes, labels, minimum=1)
    operation = Measure(labels, intensity, out, block)
    operation.stages()  # raises now, and not in the run, if the inputs do not fit each other
    return Table(operation, operation.column_types)


class Measure(Operation):
    """The operation behind `vp.measure`. Its stage writes no voxels; `finish` writes the whole table."""

    name = "measure"

    def __init__(
        self,
        labels: Volume,
        intensity: Volume | None,
        out: str | os.PathLike[str],
        block: tuple[int, ...] | None,
    ) -> None:
        self.output = table_output(out)
        super().__init__([self.output], {"labels": labels, "intensity": intensity})
        if labels.meta.n_channels > 1:
            raise InputError(f"{labels} has {labels.meta.n_channels} channels; pick the labels with channel=")
        self.labels = labels
        self.intensity = intensity
        self.block = block

    @property
    def intensity_meta(self) -> Meta | None:
        return None if self.intensity is None else self.intensity.meta

    def column_types(self) -> dict[str, np.dtype[Any]]:
        """Return the type of each column of the table, by its name."""
        tally = empty_tally(self.labels.meta, self.intensity_meta)
        columns = table_columns(tally, self.labels.meta, self.intensity_meta)
        return {name: column.dtype for name, column in columns.items()}

    def preflight(self) -> None:
        # Floats are often an image that was given by mistake. A sample shows that before any worker starts.
        meta = self.labels.meta
        if meta.dtype.kind == "f" and self.labels.operation is None:
            sample = tuple(slice(length // 2, length // 2 + _SAMPLE_SIDE) for length in meta.shape)
            as_ids(self.labels[sample])

    def notes(self) -> list[str]:
        if self.intensity is None or self.labels.meta.calibrated or not self.intensity.meta.calibrated:
            return []
        return [
            f"{self.labels} states no voxel size, so volumes and centroids count voxels; give voxel_size="
        ]

    def stages(self) -> list[Stage]:
        if self.intensity is not None:
            _check_same_grid(self.labels, self.intensity)
        return [MeasureStage(self.labels, self.intensity, self.block or default_block(self.labels.meta))]

    def columns(self, stage: Stage) -> dict[str, NDArray[Any]]:
        """Return the table's columns by name, from the records of the finished stage."""
        labels = self.labels.meta
        block_tallies = (record for _, record in stage.records())
        # The empty tally gives the table its columns even if no block holds an object.
        tally = merge_tallies(itertools.chain([empty_tally(labels, self.intensity_meta)], block_tallies))
        return table_columns(tally, labels, self.intensity_meta)

    def finish(self, stages: Sequence[Stage]) -> list[str]:
        columns = self.columns(stages[0])
        write_table(self.output, self.workdir, columns, self.labels.meta.unit)

        findings = [counted(len(columns["label"]), "object")]
        maxima = [column for name, column in columns.items() if name.startswith("max_intensity")]
        with_nan = np.isnan(maxima).any(axis=0).sum()
        if with_nan:
            findings.append(
                f"{with_nan:,} of them hold a NaN of {self.intensity}, so their intensities are NaN"
            )
        return findings


class MeasureStage(Stage):
    """Returns the tally of each block as the block's record, which the ledger keeps."""

    def __init__(self, labels: Volume, intensity: Volume | None, block: tuple[int, ...]) -> None:
        self.labels = labels
        self.intensity = intensity
        inputs = [labels] if intensity is None else [labels, intensity]
        super().__init__(name="measure", inputs=inputs, grid=Grid.over(labels.meta, block))

    def recipe(self) -> dict[str, Any]:
        # The names of the channels are in the table's header, but not in the identity of the intensity.
        return {"channels": [] if self.intensity is None else [channel_suffixes(self.intensity.meta)]}

    def setup(self) -> Iterator[BlockFunction]:
        yield self._tally

    def _tally(self, block: Block) -> BlockRecord | None:
        labels = block.read(self.labels)
        if not labels.any():
            return None
        roi = block.write_roi
        image = None if self.intensity is None else block.read(self.intensity).reshape(-1, *roi.shape)
        return tally_block(labels, roi.begin, block.time, image)


def _check_same_grid(labels: Volume, intensity: Volume) -> None:
    """Raise unless each voxel of `labels` has exactly one voxel of `intensity` at the same place."""
    if intensity.meta.n_times not in (1, labels.meta.n_times):
        raise InputError(
            f"{intensity} has {intensity.meta.n_times} time points, but {labels} has {labels.meta.n_times}; "
            "pick one with time="
        )
    difference = _grid_difference(labels.meta, intensity.meta)
    if difference is not None:
        raise InputError(
            f"the intensity, {intensity}, is not on the grid of {labels}: {difference}. "
            "Put it there with vp.resample(intensity, out, like=labels), or pick its level="
        )


def _grid_difference(labels: Meta, intensity: Meta) -> str | None:
    """Return how the grid of `intensity` differs from that of `labels`, or None if it does not."""
    if labels.spatial_shape != intensity.spatial_shape:
        return f"shape {intensity.spatial_shape} against {labels.spatial_shape}"
    if not labels.calibrated or not intensity.calibrated:
        return None
    corners = np.outer([0, 1], labels.spatial_shape) - 0.5  # the first and the last, in voxels
    physical = corners * intensity.voxel_size + intensity.translation
    physical = physical * unit_ratio(intensity.unit, labels.unit)
    shift = (physical - labels.translation) / labels.voxel_size - corners
    if (np.abs(shift) < _MAX_SHIFT).all():
        return None
    return f"{_describe_calibration(intensity)} against {_describe_calibration(labels)}"


def _describe_calibration(meta: Meta) -> str:
    return f"voxels of {meta.voxel_size} from {meta.translation} {meta.unit or ''}".strip()
