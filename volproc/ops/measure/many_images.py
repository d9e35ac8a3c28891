"""One table for all images of a collection."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.measuring import concatenate
from volproc.errors import InputError
from volproc.graph.collection import Collection
from volproc.graph.image_by_image import ImageByImage
from volproc.graph.stage import Stage
from volproc.graph.volume import Volume
from volproc.ops.measure.columns import common_types, final_types, table_parts
from volproc.ops.measure.table import TEXT, Columns, Table, Types, write_table
from volproc.text import counted

_ROWS_PER_PART = 2**16


def one_table(measures: dict[str, Any], failures: dict[str, str], labels: Collection) -> Table:
    """Return the table with the rows that the operations in `measures` would each give for one image."""
    operation = MeasureImages(measures, failures, is_plate=labels.plate is not None)
    has_functions = bool(next(iter(measures.values())).request.functions)
    return Table(operation, operation.column_types, has_more_columns=has_functions)


class MeasureImages(ImageByImage):
    """The operation behind `vp.measure` on a collection. `measures` has the `Measure` of each image."""

    name = "measure"
    needs_every_image = True

    def __init__(self, measures: Mapping[str, Any], failures: dict[str, str], *, is_plate: bool) -> None:
        self.measures = measures
        self.output = next(iter(measures.values())).output
        super().__init__(self.output, measures, failures)
        self.is_plate = is_plate
        self.unit = common_unit({image: measure.labels for image, measure in measures.items()})

    def stage_for(self, image: str) -> Stage:
        return self.stages_for(image)[0]

    def stages_for(self, image: str) -> list[Stage]:
        return self.measures[image].stages()

    def notes(self) -> list[str]:
        return [note for measure in self.measures.values() for note in measure.notes()][:1]

    def column_types(self) -> Types:
        """Return the type of each column, without those of the user's functions."""
        return self._joined_types([measure.column_types() for measure in self.measures.values()])

    def finish(self, stages: Sequence[Stage]) -> list[str]:
        by_image: dict[str, list[Stage]] = {image: [] for image in self.measures}
        for stage in stages:
            by_image[str(stage.image)].append(stage)
        types = self._joined_types([final_types(its_stages) for its_stages in by_image.values()])
        lengths = []

        def parts() -> Iterator[Columns]:
            for image, its_stages in by_image.items():
                for part in table_parts(its_stages):
                    length = len(part["label"])
                    lengths.append(length)
                    columns: dict[str, Any] = place_of(image, is_plate=self.is_plate) | part
                    yield {
                        name: filled_column(columns.get(name), length, dtype) for name, dtype in types.items()
                    }

        write_table(self.output, self.workdir, _in_larger_parts(parts()), self.unit)
        return [f"{counted(sum(lengths), 'object')} in {counted(len(by_image), 'image')}"]

    def _joined_types(self, of_images: list[Types]) -> Types:
        place = place_of(next(iter(self.measures)), is_plate=self.is_plate)
        return dict.fromkeys(place, TEXT) | common_types(of_images)


def common_unit(volumes: Mapping[str, Volume]) -> str | None:
    """Return the unit of length of the images that share a table."""
    units = {volume.unit: image for image, volume in volumes.items()}
    if len(units) > 1:
        stated = " and ".join(f"{image} has {unit or 'none'}" for unit, image in units.items())
        raise InputError(f"a table has one unit of length, but {stated}; give unit= or voxel_size=")
    return next(iter(units))


def place_of(image: str, *, is_plate: bool) -> dict[str, Any]:
    """Return the columns that say where an image's rows come from."""
    if not is_plate:
        return {"image": image}
    row, column, field = image.split("/", 2)
    return {"image": image, "well": row + column, "row": row, "column": column, "field": field}


def filled_column(values: Any, length: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return an image's column, or its one value, in the table's type. A column that it lacks is empty."""
    if dtype == TEXT and isinstance(values, np.ndarray) and values.dtype != TEXT:
        values = np.where(np.isnan(values), "", values.astype(str))
    nothing = "" if dtype == TEXT else np.nan
    return np.full(length, nothing if values is None else values, dtype)


def _in_larger_parts(parts: Iterator[Columns]) -> Iterator[Columns]:
    """Join the rows of many small images, since each part becomes a row group of a Parquet file."""
    waiting: list[Columns] = []
    rows = 0
    for part in parts:
        if rows > _ROWS_PER_PART:
            yield concatenate(waiting)
            waiting, rows = [], 0
        waiting.append(part)
        rows += len(part["label"])
    yield concatenate(waiting)
