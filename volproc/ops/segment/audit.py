"""Measure a finished segmentation's seams without ground truth, by running its model across them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from funlib.geometry import Roi
from numpy.typing import NDArray

from volproc import checks
from volproc.algorithms.labels import renumber
from volproc.algorithms.segmentation.auditing import KINDS, Boxes, Zones, verdicts
from volproc.errors import InputError, StaleOutput
from volproc.graph.block import read_region
from volproc.graph.operation import Operation
from volproc.graph.recipe.comparison import differences
from volproc.ops.segment.models.base import Statistics
from volproc.ops.segment.predict import stored_statistics
from volproc.ops.segment.preview.sampling import Sampler
from volproc.storage.manifest import Manifest

FORMAT = 1
_BOXES = 10**6  # of the stored objects, as many as guide the choice of windows
_LARGEST = 32  # voxels; objects up to this size get their room in a window even if blocks are tiny


@dataclass
class Audit:
    """What `audit.json` holds."""

    output: dict[str, Any]  # the id and revision of the labels that were audited
    seed: int
    halo: tuple[int, ...]  # the run's
    object_size: tuple[int, ...]  # voxels that 95% of the stored objects stay within, or the default halo
    windows: list[dict[str, Any]] = field(default_factory=list)  # time, begin, end
    objects: int = 0  # that were compared
    cut: int = 0  # those of them that a face cuts
    too_large: int = 0  # objects that did not fit in their window, and were not compared
    errors: list[dict[str, Any]] = field(default_factory=list)  # kind, time, at, label, cut

    @property
    def per_thousand(self) -> float | None:
        return 1000 * len(self.errors) / self.cut if self.cut else None

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, "wrong": len(self.errors), "per_thousand": self.per_thousand} | asdict(self)


def audit(
    operation: Operation, predicted: Path, *, windows: int, seed: int, tell: Callable[[str], None]
) -> Audit:
    """Compare the stored labels with fresh ones in up to `windows` windows.

    `predicted` is the folder of the run's predict stage.
    """
    count, rng = checks.whole("windows", windows, 1), np.random.default_rng(checks.whole("seed", seed))
    record = _current(operation)
    auditor = _Auditor(operation, rng)
    result = Audit(record.identity(), seed, auditor.segmenter.halo, auditor.size)
    with auditor.segmenter.loaded(_statistics(operation, predicted, tell)) as model:
        for time, zone in auditor.places(count):
            if auditor.compare(model, time, zone, result):
                tell(f"window {len(result.windows)}: {len(result.errors)} wrong, {result.cut} cut so far")
            if len(result.windows) == count:
                break
    return result


class _Auditor:
    def __init__(self, operation: Any, rng: np.random.Generator) -> None:
        self.segmenter, self._grid, self._rng = operation.segmenter, operation.grid(), rng
        self._min_size, self._stored = operation.merging.min_size, operation.volume().source()
        self._source, self._mask = self.segmenter.source.source(), self.segmenter.open_mask()
        if self._grid.count == self._grid.times:
            raise InputError(f"{operation.path} was segmented in one block, so it has no seams to audit")
        boxes = operation.output.read_table("boxes")
        boxes = boxes[rng.choice(len(boxes), min(len(boxes), _BOXES), replace=False)]
        ndim = len(self._grid.shape)
        self._times = boxes[:, 0, 0] * (boxes.shape[-1] > ndim)
        self._boxes = boxes[..., -ndim:]
        self.size = self._object_size()
        # The run's halo is under test, so the context must not rest on it alone.
        self._margin = np.maximum(self.size, self.segmenter.halo)
        self._zones = Zones(self._grid.shape, self._grid.block, self.size)

    def _object_size(self) -> tuple[int, ...]:
        extents = self._boxes[:, 1] - self._boxes[:, 0]
        size = np.percentile(extents, 95, axis=0, method="higher") if len(extents) else 1
        halo = np.array(self.segmenter.halo)
        # An object as large as the volume must not make the window so.
        size = np.minimum(size, np.maximum(np.maximum(self._grid.block, 2 * _LARGEST) // 2, halo))
        with contextlib.suppress(InputError):  # a function has no default halo
            size = np.maximum(size, self.segmenter.model.halo(self.segmenter.source.meta.voxel_size))
        return tuple(size.tolist())

    def places(self, count: int) -> Iterator[tuple[int, NDArray[np.int64]]]:
        """Zones on faces that have stored objects, then any others, where objects may have been lost."""
        rng, spare = self._rng, 4 * count  # the mask may leave nothing of some
        filled = rng.permutation(
            np.unique(np.column_stack([self._times, self._zones.of(self._boxes)]), axis=0)
        )
        others = np.column_stack([rng.integers(self._grid.times, size=spare), self._zones.random(spare, rng)])
        ranked = [*self._corners_first(filled)[:spare].tolist(), *self._corners_first(others).tolist()]
        for time, *zone in dict.fromkeys(map(tuple, ranked)):
            yield time, np.array(zone)

    def _corners_first(self, places: NDArray[np.int64]) -> NDArray[np.int64]:
        faces = self._zones.faces(places[:, 1:])
        return places[np.argsort(-faces, kind="stable")[: np.count_nonzero(faces)]]

    def compare(self, model: Any, time: int, zone: NDArray[np.int64], result: Audit) -> bool:
        """Add one window to `result`, unless the mask leaves nothing of it."""
        begin, end = self._zones.window(zone, self._margin.tolist())
        roi = Roi(begin, end - begin)
        patch = self.segmenter.patch(
            partial(read_region, self._source, time, roi), self._mask, time, roi, roi
        )
        if patch is None:
            return False
        fresh = model(patch) if patch.inside is None else model(patch) * patch.inside
        stored = read_region(self._stored, time, roi)
        found = verdicts(renumber(fresh, self._min_size)[0], stored)
        boxes = found.boxes + begin
        own = (self._zones.of(boxes) == zone).all(axis=1)
        judged = own & self._clear_of_border(boxes, begin, end)
        cut = (boxes[:, 0] // self._grid.block != (boxes[:, 1] - 1) // self._grid.block).any(axis=1)
        result.windows.append({"time": time, "begin": begin.tolist(), "end": end.tolist()})
        result.objects += int((judged & found.fresh).sum())
        result.cut += int((judged & found.fresh & cut).sum())
        result.too_large += int((own & ~judged & found.fresh).sum())
        for row in np.flatnonzero(judged & (found.kinds >= 0)):
            voxel = found.voxels[row]
            place = {"time": time, "at": (voxel + begin).tolist(), "label": int(stored[tuple(voxel)])}
            result.errors.append({"kind": KINDS[found.kinds[row]], **place, "cut": bool(cut[row])})
        return True

    def _clear_of_border(self, boxes: Boxes, begin: NDArray[Any], end: NDArray[Any]) -> NDArray[np.bool_]:
        """Near the window's border the fresh labels lack context, unless the volume ends there too."""
        gap = (self._margin + 1) // 2
        low = (boxes[:, 0] >= begin + gap) | (begin == 0)
        high = (boxes[:, 1] <= end - gap) | (end == self._grid.shape)
        return (low & high).all(axis=1)


def _current(operation: Operation) -> Manifest:
    """The record of labels whose source and model are still those of their run."""
    path, record = operation.path, operation.read_manifest(operation.workdir)
    assert record is not None
    now = operation.recipe(operation.stages())["predict"]
    if changes := differences((record.recipe or {}).get("predict"), now):
        raise StaleOutput(f"{path} cannot be audited, since its run would now differ: {'; '.join(changes)}")
    return record


def _statistics(operation: Any, predicted: Path, tell: Callable[[str], None]) -> Statistics:
    """Exactly the run's, since any others would change objects that no face cuts."""
    if not operation.segmenter.model.wants_statistics:
        return Statistics()
    if predicted.is_dir():
        return stored_statistics(predicted)
    tell("the work folder was cleaned, so the whole source is read again for its intensities")
    return Sampler(operation.segmenter, operation.grid()).sample(0, whole=True).statistics
