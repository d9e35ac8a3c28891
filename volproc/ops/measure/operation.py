"""`vp.measure` and its operation."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from volproc import checks
from volproc.algorithms.measuring import as_ids
from volproc.graph.grid import BLOCK_VOXELS, default_block
from volproc.graph.operation import Operation
from volproc.graph.replay import as_begun
from volproc.graph.stage import Stage
from volproc.graph.volume import Volume
from volproc.ops.each_image import for_each_image
from volproc.ops.measure.columns import planned_types, table_parts
from volproc.ops.measure.many_images import one_table
from volproc.ops.measure.request import Request
from volproc.ops.measure.sampling import covers, place
from volproc.ops.measure.table import Columns, Table, Types, table_output, write_table
from volproc.ops.measure.tallying import MeasureStage
from volproc.ops.measure.whole_objects import WholeObjectStage
from volproc.storage.meta import Meta
from volproc.text import counted

_FEW_OBJECTS = 20
_SAMPLE_SIDE = 64  # voxels along each axis of the sample that is checked if the labels are floats


@for_each_image(combine=one_table)
@as_begun
def measure(
    labels: Any,
    out: str | os.PathLike[str],
    *,
    intensity: Any = None,
    features: Sequence[str | Callable[..., Any]] = (),
    parents: Any = None,
    block: checks.PerAxis | None = None,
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
    intensity : path, array, Volume or dict of them, optional
        An image. The table gets the mean, minimum, maximum and standard deviation of each of its channels in
        each object. The keys of a dict end the names of the columns. If an image and `labels` both state a
        voxel size, their grids may differ: the coarser counts as if it were enlarged to the finer.
    features : list of {"sum", "median", "shape"} or functions, optional
        Further columns. "sum" and "median" add `sum_intensity` and `median_intensity`. "shape" adds
        `equivalent_diameter`, `axis_major_length`, `axis_minor_length`, and `surface_area` or in 2D
        `perimeter`, in physical units. A function `f(mask, image)` gets each object once, and returns
        a dict of numbers or text. `mask` is the object within its box, and `image` is `intensity` within that
        box: an array with any channels first, a dict of them, or None.
    parents : path, array or Volume, optional
        Other labels, such as the cells around nuclei. The table gets `parent`, the id other than 0 with the
        largest overlap (the lowest on a tie, and 0 if there is none), and `parent_fraction`, the share of the
        object's voxels that lie in it.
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
    request = Request.checked(labels, intensity, features, parents)
    labels = request.labels
    if block is not None:
        block = checks.per_axis("block", block, labels.meta.spatial_axes, labels, minimum=1)
    operation = Measure(request, out, block)
    operation.stages()  # raises now, and not in the run, if the inputs do not fit each other
    return Table(operation, operation.column_types, has_more_columns=bool(request.functions))


class Measure(Operation):
    """The operation behind `vp.measure`. Its stages write no voxels; `finish` writes the whole table."""

    name = "measure"

    def __init__(self, request: Request, out: str | os.PathLike[str], block: tuple[int, ...] | None) -> None:
        self.output = table_output(out)
        super().__init__([self.output], request.inputs())
        self.request = request
        self.labels = request.labels
        self.block = block

    def column_types(self) -> Types:
        """Return the type of each column by its name, without those of the user's functions."""
        return planned_types(self._tally_stage())

    def preflight(self) -> None:
        for volume in filter(None, (self.labels, self.request.parents)):
            require_ids(volume)

    def notes(self) -> list[str]:
        notes = []
        meta = self.labels.meta
        if not meta.calibrated and any(each.meta.calibrated for each in self.request.intensities.values()):
            notes.append(
                f"{self.labels} states no voxel size, so volumes and centroids count voxels; give voxel_size="
            )
        for role, volume in self.request.inputs().items():
            if not covers(place(volume, self.labels, role), meta.spatial_shape):
                notes.append(
                    f"{volume} covers only a part of {self.labels}, and only that part counts for it"
                )
        return notes

    def stages(self) -> list[Stage]:
        tallies = self._tally_stage()
        return [tallies, WholeObjectStage(tallies)] if self.request.needs_whole_objects else [tallies]

    def finish(self, stages: Sequence[Stage]) -> list[str]:
        counts: Counter[str] = Counter()

        def counted_parts() -> Iterator[Columns]:
            for columns in table_parts(stages):
                counts["objects"] += len(columns["label"])
                counts["scattered"] += _count_scattered(columns, self.labels.meta)
                maxima = [columns[f"max_intensity{end}"] for ends in self.request.suffixes() for end in ends]
                counts["with NaN"] += int(np.isnan(maxima).any(axis=0).sum())
                yield columns

        write_table(self.output, self.workdir, counted_parts(), self.labels.meta.unit)
        findings = [counted(counts["objects"], "object")]
        if not self.labels.meta.is_labels and counts["scattered"] > max(counts["objects"] / 2, _FEW_OBJECTS):
            findings.append(
                f"warning: most objects are scattered over much of {self.labels}, so it looks like an image "
                "and not like labels; segment it first"
            )
        if counts["with NaN"]:
            images = " or ".join(map(str, self.request.intensities.values()))
            findings.append(
                f"{counts['with NaN']:,} of them hold a NaN of {images}, or lie outside it, "
                "so their intensities are NaN"
            )
        return findings

    def _tally_stage(self) -> MeasureStage:
        return MeasureStage(self.request, self.block or self._default_block())

    def _default_block(self) -> tuple[int, ...]:
        """Return a block that suits the labels, or a smaller one if it would cover much of a finer image."""
        meta = self.labels.meta
        others = [place(volume, self.labels, role) for role, volume in self.request.inputs().items()]
        samples_per_voxel = max(placed.samples_per_voxel for placed in others)
        if samples_per_voxel < 2:
            return default_block(meta)
        voxels = max(int(2 * BLOCK_VOXELS / samples_per_voxel), 1)
        return default_block(meta, step=(1,) * len(meta.spatial_axes), voxels=voxels)


def _count_scattered(columns: Columns, meta: Meta) -> int:
    """Return how many objects fill little of a box that covers much of the volume, as a grey value does."""
    lengths = [columns[f"stop_{axis}"] - columns[f"start_{axis}"] for axis in meta.spatial_axes]
    box_voxels = np.prod(lengths, axis=0, dtype=float)
    is_large = box_voxels > np.prod(meta.spatial_shape, dtype=float) / 4
    return int(np.count_nonzero(is_large & (columns["voxels"] < box_voxels / 20)))


def require_ids(labels: Volume) -> None:
    """Raise if a sample of stored floats holds no ids. They are often an image that was given by mistake."""
    meta = labels.meta
    if meta.dtype.kind == "f" and labels.operation is None:
        as_ids(labels[tuple(slice(length // 2, length // 2 + _SAMPLE_SIDE) for length in meta.shape)])
