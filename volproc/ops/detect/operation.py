"""`vp.detect`, its operations and its stage."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc import checks
from volproc.graph.block import Block
from volproc.graph.collection import Collection
from volproc.graph.grid import Grid, default_block
from volproc.graph.image_by_image import ImageByImage
from volproc.graph.opening import open, open_ids
from volproc.graph.operation import Operation
from volproc.graph.replay import as_begun
from volproc.graph.stage import BlockFunction, Stage
from volproc.graph.volume import Volume
from volproc.ledger import BlockRecord
from volproc.ops.detect.points import checked_columns, joined, points_in_core, row_count
from volproc.ops.each_image import for_each_image
from volproc.ops.mask import Mask, mask_notes
from volproc.ops.measure.many_images import common_unit, place_of
from volproc.ops.measure.table import PLACE_COLUMNS, TEXT, Columns, Table, Types, table_output, write_table
from volproc.ops.user_function import UserFunction
from volproc.text import counted

_COLUMN_PREFIX = "column "  # in a block's record, before the name of each column


def _one_table(detections: dict[str, Any], failures: dict[str, str], source: Collection) -> Table:
    operation = DetectImages(detections, failures, is_plate=source.plate is not None)
    return Table(operation, operation.column_types, has_more_columns=True)


@for_each_image(combine=_one_table)
@as_begun
def detect(
    source: Any,
    out: str | os.PathLike[str],
    *,
    fn: Callable[..., Any],
    kwargs: Mapping[str, Any] | None = None,
    halo: checks.PerAxis = 0,
    block: checks.PerAxis | None = None,
    mask: Any = None,
    needs: str = "cpu",
    version: object = None,
) -> Table:
    """Make a table of the points that a function finds in each block, such as spots or synapses.

    A point is kept only by the block that holds its rounded position, so it is listed once.

    Parameters
    ----------
    source : path, array, Volume or Collection
        The input: anything that `vp.open` takes. A collection gives one table, as for `vp.measure`.
    out : path
        The table's file, which must end in .parquet or .csv.
    fn : callable
        It is called on each block with its halo, as by `vp.map_blocks`. It returns a frame or a dict with the
        columns `(z,) y, x` in voxels of its array, and any other columns of numbers or text. None stands for
        no points.
    kwargs : dict, optional
        Keyword arguments for `fn`. A `Volume` among them is an input, and is computed first.
    halo : int or sequence of int, default 0
        The voxels of context on each side of a block. If this is at least as far as `fn` looks, the points
        are those that it finds in the whole volume.
    block : int or sequence of int, optional
        The spatial voxels of a block, without its halo. The default suits the chunks and the halo.
    mask : path, array or Volume, optional
        A volume of any resolution. Points where it is 0 are dropped, and blocks outside it are not read.
    needs : {"cpu", "gpu"}, default "cpu"
        The kind of worker that `fn` needs.
    version : object, optional
        Replaces the code of `fn`, and the values that it captures, in the recipe.

    Returns
    -------
    Table
        A row for each point, with `(z,) y, x` in voxels of the volume, `position_*` in its unit, `t` if it
        has a time axis, and the other columns of `fn`. It is computed when it is passed to `vp.run`.

    Examples
    --------
    >>> import numpy as np
    >>> import volproc as vp
    >>> def bright(image):
    ...     y, x = np.nonzero(image)
    ...     return {"y": y, "x": x, "value": image[y, x]}
    >>> image = vp.open(np.diag([0, 7, 0, 9]), voxel_size=0.5)
    >>> spots = vp.detect(image, "spots.parquet", fn=bright, block=2, halo=1)
    >>> report = vp.run(spots, workers=0, progress=False)
    >>> spots.read()
       y  x  position_y  position_x  value
    0  1  1         0.5         0.5      7
    1  3  3         1.5         1.5      9
    """
    function = UserFunction("fn", fn, kwargs)
    source = open(source)
    axes = source.meta.spatial_axes
    operation = Detect(
        source,
        out,
        function=function,
        halo=checks.per_axis("halo", halo, axes, source),
        block=None if block is None else checks.per_axis("block", block, axes, source, minimum=1),
        mask=None if mask is None else open_ids(mask),
        needs=needs,
        version=version,
    )
    operation.stages()  # raises now, and not in the run, if the arguments do not fit each other
    return Table(operation, operation.column_types, has_more_columns=True)


class Detect(Operation):
    """The operation behind `vp.detect`. Its stage writes no voxels; `finish` writes the whole table."""

    name = "detect"

    def __init__(
        self,
        source: Volume,
        out: str | os.PathLike[str],
        *,
        function: UserFunction,
        halo: tuple[int, ...],
        block: tuple[int, ...] | None,
        mask: Volume | None,
        needs: str,
        version: object,
    ) -> None:
        self.output = table_output(out)
        super().__init__([self.output], {"source": source, "mask": mask, **function.inputs()})
        self.source = source
        self.function = function
        self.halo = halo
        self.block = block
        self.mask = mask
        self.needs = needs
        self.version = version
        self.places: Sequence[str] = ()  # the columns that say which image of a collection has a point

    def column_types(self) -> Types:
        """Return the type of each column that volproc adds to those of the function."""
        meta = self.source.meta
        types: Types = {f"position_{axis}": np.dtype(float) for axis in meta.spatial_axes}
        return (types | {"t": np.dtype(np.int64)}) if "t" in meta.axes else types

    def stages(self) -> list[Stage]:
        return [DetectStage(self)]

    def notes(self) -> list[str]:
        return mask_notes(self.mask, self.source)

    def points(self, stage: Stage) -> tuple[Columns, int]:
        """Return the table from the records of the finished stage, and the number of points left outside."""
        meta = self.source.meta
        no_rows = {axis: np.empty(0) for axis in meta.spatial_axes}
        tables = [no_rows | {name: np.empty(0, dtype) for name, dtype in self.column_types().items()}]
        outside = 0
        for index, record in stage.records():
            outside += record.pop("outside")
            found = {name.removeprefix(_COLUMN_PREFIX): _as_array(each) for name, each in record.items()}
            table = {axis: found[axis] for axis in meta.spatial_axes}
            for axis, size, origin in zip(meta.spatial_axes, meta.voxel_size, meta.translation, strict=True):
                table[f"position_{axis}"] = found[axis] * float(size) + origin
            if "t" in meta.axes:
                table["t"] = np.full(row_count(table), stage.grid.cell(index)[0])
            tables.append(table | found)
        points = joined(tables)
        order = np.lexsort([points[axis] for axis in reversed(meta.axes) if axis != "c"])
        return {name: column[order] for name, column in points.items()}, outside

    def finish(self, stages: Sequence[Stage]) -> list[str]:
        points, outside = self.points(stages[0])
        write_table(self.output, self.workdir, points, self.source.unit)
        return _findings(points, outside)


class DetectImages(ImageByImage):
    """The operation behind `vp.detect` on a collection. `detections` has the `Detect` of each image."""

    name = "detect"
    needs_every_image = True

    def __init__(self, detections: Mapping[str, Detect], failures: dict[str, str], *, is_plate: bool) -> None:
        self.detections = detections
        self.output = next(iter(detections.values())).output
        super().__init__(self.output, detections, failures)
        self.is_plate = is_plate
        self.unit = common_unit({image: each.source for image, each in detections.items()})
        for detection in detections.values():
            detection.places = PLACE_COLUMNS if is_plate else PLACE_COLUMNS[:1]

    def stage_for(self, image: str) -> Stage:
        return DetectStage(self.detections[image])

    def column_types(self) -> Types:
        first = next(iter(self.detections.values()))
        return dict.fromkeys(first.places, TEXT) | first.column_types()

    def finish(self, stages: Sequence[Stage]) -> list[str]:
        tables = []
        all_outside = 0
        for stage, (image, detection) in zip(stages, self.detections.items(), strict=True):
            points, outside = detection.points(stage)
            place = place_of(image, is_plate=self.is_plate)
            tables.append({name: np.full(row_count(points), place[name], TEXT) for name in place} | points)
            all_outside += outside
        points = joined(tables)
        write_table(self.output, self.workdir, points, self.unit)
        return _findings(points, all_outside)


class DetectStage(Stage):
    """Returns the points of each block as the block's record, which the ledger keeps."""

    def __init__(self, operation: Detect) -> None:
        source = operation.source
        grid = Grid.over(source.meta, operation.block or default_block(source.meta, operation.halo))
        super().__init__(
            name="detect", inputs=[source], grid=grid, halo=operation.halo, needs=operation.needs
        )
        self._operation = operation
        self._mask = None if operation.mask is None else Mask(operation.mask, source)
        self.reads_ahead = self._mask is None  # a block may turn out to be outside the mask

    def recipe(self) -> dict[str, Any]:
        operation = self._operation
        return operation.function.recipe(operation.version) | {"mask": operation.mask}

    def prepare(self) -> None:
        if self._mask is not None:
            self._mask.survey(self.grid, self.folder)

    def setup(self) -> Iterator[BlockFunction]:
        operation = self._operation
        meta = operation.source.meta
        reserved = [*operation.column_types(), *operation.places]

        def find_points(block: Block) -> BlockRecord | None:
            inside = None if self._mask is None else self._mask.read(block.time, block.write_roi)
            if inside is not None and not inside.any():
                return None
            returned = operation.function.call(block.read(operation.source), block.crop, block.time)
            columns = checked_columns(returned, meta.spatial_axes, reserved)
            points, outside = points_in_core(columns, meta, block.read_roi, block.write_roi, inside)
            record: BlockRecord = {"outside": outside}
            for name, column in points.items():  # the arrays of a record hold only numbers
                record[_COLUMN_PREFIX + name] = column.tolist() if column.dtype == TEXT else column
            return record

        yield find_points


def _as_array(column: Any) -> NDArray[Any]:
    return np.array(column, TEXT) if isinstance(column, list) else column


def _findings(points: Columns, outside: int) -> list[str]:
    findings = [counted(row_count(points), "point")]
    if outside:
        findings.append(f"warning: left out {counted(outside, 'point')} beyond the border of the volume")
    return findings
