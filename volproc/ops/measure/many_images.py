"""One table for all images of a collection."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.errors import InputError
from volproc.graph.collection import Collection
from volproc.graph.image_by_image import ImageByImage
from volproc.graph.stage import Stage
from volproc.ops.measure.table import Table, write_table
from volproc.text import counted

_TEXT = np.dtype(object)


def one_table(measures: dict[str, Any], failures: dict[str, str], labels: Collection) -> Table:
    """Return the table with the rows that the operations in `measures` would each give for one image."""
    operation = MeasureImages(measures, failures, is_plate=labels.plate is not None)
    return Table(operation, operation.column_types)


class MeasureImages(ImageByImage):
    """The operation behind `vp.measure` on a collection. `measures` has the `Measure` of each image."""

    name = "measure"
    needs_every_image = True

    def __init__(self, measures: Mapping[str, Any], failures: dict[str, str], *, is_plate: bool) -> None:
        self.measures = measures
        self.output = next(iter(measures.values())).output
        super().__init__(self.output, measures, failures)
        self.is_plate = is_plate
        units = {measure.labels.unit: image for image, measure in measures.items()}
        if len(units) > 1:
            stated = " and ".join(f"{image} has {unit or 'none'}" for unit, image in units.items())
            raise InputError(f"a table has one unit of length, but {stated}; give unit= or voxel_size=")

    def stage_for(self, image: str) -> Stage:
        [stage] = self.measures[image].stages()
        return stage

    def notes(self) -> list[str]:
        return [note for measure in self.measures.values() for note in measure.notes()][:1]

    def column_types(self) -> dict[str, np.dtype[Any]]:
        """Return the type of each column. One that some images lack holds floats, so that it can be NaN."""
        of_images = [measure.column_types() for measure in self.measures.values()]
        types = dict.fromkeys(self._labels_of(next(iter(self.measures))), _TEXT)
        for name in dict.fromkeys(name for columns in of_images for name in columns):
            types[name] = np.result_type(*{columns.get(name, np.dtype(float)) for columns in of_images})
        return types

    def finish(self, stages: Sequence[Stage]) -> list[str]:
        types = self.column_types()
        parts: dict[str, list[NDArray[Any]]] = {name: [] for name in types}
        for stage, (image, measure) in zip(stages, self.measures.items(), strict=True):
            columns: dict[str, Any] = self._labels_of(image) | measure.columns(stage)
            for name, dtype in types.items():
                parts[name].append(np.full(len(columns["label"]), columns.get(name, np.nan), dtype))
        joined = {name: np.concatenate(parts.pop(name)) for name in types}
        write_table(self.output, self.workdir, joined, measure.labels.unit)
        return [f"{counted(len(joined['label']), 'object')} in {counted(len(stages), 'image')}"]

    def _labels_of(self, image: str) -> dict[str, Any]:
        """Return the columns that say where an image's rows come from."""
        if not self.is_plate:
            return {"image": image}
        row, column, field = image.split("/", 2)
        return {"image": image, "well": row + column, "row": row, "column": column, "field": field}
