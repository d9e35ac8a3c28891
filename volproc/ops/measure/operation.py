"""A table of the objects in a label volume."""

from __future__ import annotations

import itertools
import math
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.measuring import Tally, as_ids, merged, tally
from volproc.errors import InputError
from volproc.graph.block import Block
from volproc.graph.grid import Grid, default_block
from volproc.graph.stage import BlockFunction, Stage
from volproc.graph.volume import Volume, open
from volproc.ledger import BlockRecord
from volproc.ops.measure.table import Table, TableOperation
from volproc.storage.meta import Meta
from volproc.storage.units import unit_ratio

_SAME_PLACE = 0.1  # of a voxel, anywhere in the volume; files round their voxel sizes
_SAMPLE = 64  # voxels along each axis, of labels stored as floats


def measure(labels: Any, out: str | os.PathLike[str], *, intensity: Any = None) -> Table:
    """Tabulate the size, place and brightness of each object: each value but 0, at each time point.

    Parameters
    ----------
    out
        A .parquet or .csv file.
    intensity
        An image on the grid of `labels`. Each channel gets its mean, min, max and std in each object.
    """
    operation = _Measure(open(labels), None if intensity is None else open(intensity), out)
    operation.stages()
    return Table(operation)


class _Measure(TableOperation):
    name = "measure"

    def __init__(self, labels: Volume, intensity: Volume | None, out: str | os.PathLike[str]) -> None:
        super().__init__(out, {"labels": labels, "intensity": intensity})
        self.labels, self.intensity = labels, intensity
        if labels.meta.n_channels > 1:
            raise InputError(f"{labels} has {labels.meta.n_channels} channels; pick the labels with channel=")

    def preflight(self) -> None:
        meta = self.labels.meta
        if meta.dtype.kind == "f" and self.labels.operation is None:  # often an image given by mistake
            as_ids(self.labels[tuple(slice(n // 2, n // 2 + _SAMPLE) for n in meta.shape)])

    def notes(self) -> list[str]:
        if self.intensity is None or self.labels.meta.calibrated or not self.intensity.meta.calibrated:
            return []
        return [
            f"{self.labels} states no voxel size, so volumes and centroids count voxels; give voxel_size="
        ]

    def stages(self) -> list[Stage]:
        if self.intensity is not None:
            _require_same_grid(self.labels, self.intensity)
        return [_Tally([self.labels] if self.intensity is None else [self.labels, self.intensity])]

    def finish(self, stages: Sequence[Stage]) -> list[str]:
        found = merged(itertools.chain([self._nothing()], (record for _, record in stages[0].records())))
        self.write(self._columns(found), self.labels.unit)
        findings = [f"{len(found['label']):,} object{'s' * (len(found['label']) != 1)}"]
        if "max" in found and (spoilt := np.isnan(found["max"]).any(axis=1).sum()):
            findings.append(
                f"{spoilt:,} of them hold a NaN of {self.intensity}, so their intensities are NaN"
            )
        return findings

    def dtypes(self) -> dict[str, np.dtype[Any]]:
        return {name: column.dtype for name, column in self._columns(self._nothing()).items()}

    def _nothing(self) -> Tally:
        """The tally of no objects."""
        voxel = (1,) * len(self.labels.meta.spatial_shape)
        meta = self.intensity.meta if self.intensity else None
        image = None if meta is None else np.zeros((meta.n_channels, *voxel), meta.dtype)
        return tally(np.zeros(voxel, self.labels.dtype), voxel, 0, image)

    def _columns(self, found: Tally) -> dict[str, NDArray[Any]]:
        meta, voxels = self.labels.meta, found["voxels"]
        columns = {"label": found["label"], "voxels": voxels, "volume": voxels * math.prod(meta.voxel_size)}
        centroid = found["moment"] / voxels[:, None] * meta.voxel_size + meta.translation
        for name, values in (("centroid", centroid), ("start", found["start"]), ("stop", found["stop"])):
            columns |= {f"{name}_{axis}": values[:, i] for i, axis in enumerate(meta.spatial_axes)}
        columns["touches_border"] = ((found["start"] == 0) | (found["stop"] == meta.spatial_shape)).any(
            axis=1
        )
        if "t" in meta.axes:
            columns["t"] = found["t"]
        for channel, suffix in enumerate(_suffixes(self.intensity.meta) if self.intensity else ()):
            # Parquet's readers are unsure of float16, and a bool has no use as a brightness.
            exact = np.promote_types(
                found["min"].dtype, np.float32 if found["min"].dtype.kind == "f" else "u1"
            )
            columns |= {
                f"mean_intensity{suffix}": found["sum"][:, channel] / voxels,
                f"min_intensity{suffix}": found["min"][:, channel].astype(exact),
                f"max_intensity{suffix}": found["max"][:, channel].astype(exact),
                f"std_intensity{suffix}": np.sqrt(found["spread"][:, channel] / voxels),
            }
        return columns


class _Tally(Stage):
    def __init__(self, volumes: list[Volume]) -> None:
        meta = volumes[0].meta
        super().__init__(name="measure", inputs=volumes, grid=Grid.over(meta, default_block(meta)))

    def recipe(self) -> dict[str, Any]:
        return {"channels": [_suffixes(image.meta) for image in self.inputs[1:]]}

    def setup(self) -> Iterator[BlockFunction]:
        def count(block: Block) -> BlockRecord | None:
            roi = block.write_roi
            labels = block.read(self.inputs[0])
            if not labels.any():
                return None
            image = block.read(self.inputs[1]).reshape(-1, *roi.shape) if len(self.inputs) > 1 else None
            return tally(labels, roi.begin, block.time, image)

        yield count


def _suffixes(meta: Meta) -> list[str]:
    """For each channel: its name if the names tell the channels apart, else its index."""
    if meta.n_channels == 1:
        return [""]
    # A spreadsheet may start a new cell at any of these, and take the rest of the name for a formula.
    names = [re.sub(r'[\x00-\x1f,;"]', "_", str(shown.get("label") or "")) for shown in meta.channels or ()]
    distinct = all(names) and len(set(names)) == meta.n_channels
    return [f"_{name}" for name in (names if distinct else range(meta.n_channels))]


def _require_same_grid(labels: Volume, intensity: Volume) -> None:
    ours, theirs = labels.meta, intensity.meta
    if theirs.n_times not in (1, ours.n_times):
        raise InputError(
            f"{intensity} has {theirs.n_times} time points, but {labels} has {ours.n_times}; "
            "pick one with time="
        )
    if ours.spatial_shape != theirs.spatial_shape:
        difference = f"shape {theirs.spatial_shape} against {ours.spatial_shape}"
    elif ours.calibrated and theirs.calibrated and not _coincide(ours, theirs):
        places = [
            f"voxels of {m.voxel_size} from {m.translation} {m.unit or ''}".strip() for m in (theirs, ours)
        ]
        difference = " against ".join(places)
    else:
        return
    raise InputError(
        f"the intensity, {intensity}, is not on the grid of {labels}: {difference}. "
        "Put it there with vp.resample(intensity, out, like=labels), or pick its level="
    )


def _coincide(ours: Meta, theirs: Meta) -> bool:
    corners = np.outer([0, 1], ours.spatial_shape) - 0.5
    there = (corners * theirs.voxel_size + theirs.translation) * unit_ratio(theirs.unit, ours.unit)
    return bool((np.abs((there - ours.translation) / ours.voxel_size - corners) < _SAME_PLACE).all())
