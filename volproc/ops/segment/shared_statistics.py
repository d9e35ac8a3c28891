"""The statistics that all images of a collection share: one threshold, or one range of intensities."""

from __future__ import annotations

import json
import logging
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from volproc.algorithms.histogram import Histogram
from volproc.errors import InputError
from volproc.graph.image_by_image import ImageByImage
from volproc.graph.recipe.syntax import digest
from volproc.graph.result import Result
from volproc.graph.stage import Stage
from volproc.ledger.records import decode, encode
from volproc.ops.segment.models.base import Model
from volproc.ops.segment.models.statistics import Statistics, add_histograms
from volproc.ops.segment.predict import FORMAT, GatherStatistics
from volproc.storage.collections.shared_file import SharedFile
from volproc.storage.fs.atomic import write_bytes
from volproc.storage.manifest import Manifest, Recipe, require_format
from volproc.text import counted, listed

log = logging.getLogger("volproc")

_summarizing = threading.Lock()  # the driver prepares several images at once


def share_statistics(operations: Mapping[str, Any]) -> None:
    """Give the segmenters of a collection's operations one source of statistics, if they want that."""
    segmenter = next(iter(operations.values())).segmenter
    if segmenter.scope != "all" or segmenter.model.statistics() is None:
        return
    shared = SharedStatistics(CountAllImages(operations))
    for operation in operations.values():
        use_statistics(operation, shared)


def use_statistics(operation: Any, shared: SharedStatistics | None) -> None:
    if shared is not None:
        operation.segmenter.shared = shared
        operation.inputs["statistics"] = shared


class CountAllImages(ImageByImage):
    """Adds up the histograms of all images, and stores them in the collection's work folder."""

    name = "statistics"
    needs_every_image = False
    why_changes_matter = (
        "This would change the statistics that all images share, and so their threshold or range of "
        'intensities. on_change="keep" goes on with the stored ones'
    )

    def __init__(self, operations: Mapping[str, Any]) -> None:
        self._segmenters = {image: operation.segmenter for image, operation in operations.items()}
        self.collection = next(iter(operations.values())).collection
        assert self.collection is not None
        self.output = SharedFile(self.collection, "statistics")
        super().__init__(self.output, operations, failures={})
        channels = {each.source.meta.n_channels: image for image, each in self._segmenters.items()}
        if len(channels) > 1:
            stated = " and ".join(f"{image} has {count}" for count, image in channels.items())
            raise InputError(
                f"images that share their statistics need the same channels, but {stated}; "
                'pick some with channel=, or give statistics="image"'
            )

    def stage_for(self, image: str) -> Stage:
        return GatherStatistics.on_default_grid(self._segmenters[image])

    def first_identity(self, recipe: Recipe) -> dict[str, str]:
        # If the work folder is deleted, they are counted again. The finished images must not become stale.
        return {"id": digest(json.dumps(recipe, sort_keys=True)), "revision": "first"}

    def notes(self) -> list[str]:
        types = {each.source.dtype.name for each in self._segmenters.values()}
        if len(types) == 1:
            return []
        return [
            f"the images share their statistics, but hold {' and '.join(sorted(types))}; "
            'if their intensities cannot be compared, give statistics="image"'
        ]

    def finish(self, stages: Sequence[Stage]) -> list[str]:
        total: list[Histogram] = []
        left_out = []
        warnings = []
        for stage in stages:
            assert isinstance(stage, GatherStatistics)
            if not stage.has_all_rows():
                left_out.append(str(stage.image))
                continue
            histograms, warning = stage.pooled_histograms()
            total = add_histograms(total, histograms) if histograms else total
            warnings += [warning] if warning else []
        record: dict[str, Any] = {f"channel {i}": histogram.packed() for i, histogram in enumerate(total)}
        write_bytes(self.output.file(self.workdir), encode(record | {"format": FORMAT}))

        findings = []
        if warnings:
            findings.append(f"warning: {warnings[0]} ({counted(len(warnings), 'image')})")
        if left_out:
            findings.append(f"warning: the shared statistics lack {listed(left_out)}, which failed at first")
        for finding in findings:
            log.warning("%s", finding)
        return findings


class SharedStatistics(Result):
    """The result of `CountAllImages`. It is an input of each image's operation."""

    def __init__(self, operation: CountAllImages) -> None:
        self._operation = operation
        self._summarized: dict[str, Statistics] = {}  # by the result's identity, and the model's recipe

    @property
    def path(self) -> None:
        return None

    @property
    def operation(self) -> CountAllImages:
        return self._operation

    def identity(self) -> dict[str, Any]:
        operation = self._operation
        if operation.manifest is None:  # outside a run. Each image that is read asks, so it is remembered.
            stored = operation.read_manifest(operation.workdir)
            if stored is None:
                first: dict[str, Any] = operation.first_identity(operation.recipe(operation.stages()))
                stored = Manifest(operation.name, **first)
            operation.remember_finished(stored)
        return operation.output_id()

    def changed(self) -> bool:
        return False  # its manifest grows with the images, so it must not be read once for each

    def for_model(self, model: Model) -> Statistics:
        """Return what a model makes of the histograms of all images."""
        key = repr([self.identity(), model.recipe()])
        with _summarizing:
            if key not in self._summarized:
                record = decode(self._operation.output.file(self._operation.workdir).read_bytes())
                require_format(record.pop("format"), FORMAT, self._operation.path)
                histograms = [Histogram.unpacked(packed) for packed in record.values()]
                self._summarized[key] = model.summarized(histograms)
            return self._summarized[key]

    def __str__(self) -> str:
        return self._operation.path
