"""Measuring the errors that blocks left in a finished segmentation, without ground truth.

1. `Auditor.candidate_zones` picks places on the corners, edges and faces of blocks.
2. `Auditor.audit_window` runs the model again on a window around each place, where it sees whole the objects
   that the run saw in parts. It compares these fresh labels with the stored labels.
3. `Audit` collects the counts and the errors.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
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
from volproc.ops.segment.models.base import LabelFunction
from volproc.ops.segment.models.statistics import Statistics
from volproc.ops.segment.operation import Segmentation
from volproc.ops.segment.predict import read_statistics
from volproc.ops.segment.preview.sampling import sample_blocks
from volproc.storage.manifest import Manifest

FORMAT = 1  # the version of audit.json

_MAX_BOXES = 10**6  # at most this many stored objects guide the choice of windows
_MIN_SIZE_LIMIT = 32  # voxels; objects up to this width fit in a window even if the blocks are tiny
_ZONES_PER_WINDOW = 4  # more zones are drawn than windows are wanted, since some may be outside the mask


@dataclass
class Audit:
    """The findings of an audit, as `audit.json` holds them."""

    output: dict[str, Any]  # the id and revision of the labels that were audited
    seed: int
    halo: tuple[int, ...]  # the halo of the run
    object_size: tuple[int, ...]  # 95% of the stored objects fit in this; at least the model's default halo
    windows: list[dict[str, Any]] = field(default_factory=list)  # each has time, begin and end
    objects: int = 0  # the number of objects that were compared
    cut: int = 0  # how many of the compared objects a face cuts
    too_large: int = 0  # the number of objects that did not fit in their window, and were not compared
    errors: list[dict[str, Any]] = field(default_factory=list)  # each has kind, time, at, label and cut

    @property
    def per_thousand(self) -> float | None:
        """The errors per 1,000 objects that a face cuts, or None if no such object was compared."""
        return 1000 * len(self.errors) / self.cut if self.cut else None

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, "wrong": len(self.errors), "per_thousand": self.per_thousand} | asdict(self)


def audit(
    operation: Operation, predict_folder: Path, *, windows: int, seed: int, tell: Callable[[str], None]
) -> Audit:
    """Compare the stored labels of a segmentation with fresh labels, in up to `windows` windows.

    `predict_folder` is the folder of the run's predict stage. `tell` is called with each line of progress.
    """
    assert isinstance(operation, Segmentation)
    count = checks.whole("windows", windows, 1)
    rng = np.random.default_rng(checks.whole("seed", seed))
    manifest = _read_current_manifest(operation)
    auditor = Auditor(operation, rng)
    result = Audit(manifest.identity(), seed, operation.segmenter.halo, auditor.object_size)
    with operation.segmenter.load_model(_run_statistics(operation, predict_folder, tell)) as label:
        for time, zone in auditor.candidate_zones(_ZONES_PER_WINDOW * count):
            if auditor.audit_window(label, time, zone, result):
                tell(f"window {len(result.windows)}: {len(result.errors)} wrong, {result.cut} cut so far")
            if len(result.windows) == count:
                break
    return result


class Auditor:
    """Picks the windows of an audit, and compares the labels in each.

    The volume is tiled with `Zones`. A window shows one zone with a margin, and only the objects whose
    centres lie in that zone count for it.
    """

    def __init__(self, operation: Segmentation, rng: np.random.Generator) -> None:
        self._segmenter = operation.segmenter
        self._grid = operation.grid()
        self._rng = rng
        self._min_size = operation.merge_rules().min_size
        self._stored_labels = operation.volume().source()
        self._read_patch = self._segmenter.patch_reader()
        if self._grid.count == self._grid.times:
            raise InputError(f"{operation.path} was segmented in one block, so it has no seams to audit")

        boxes = operation.output.read_table("boxes")
        if boxes is None:
            raise InputError(f"{operation.path} cannot be audited, since the table of its boxes is gone")
        boxes = boxes[rng.choice(len(boxes), min(len(boxes), _MAX_BOXES), replace=False)]
        ndim = len(self._grid.shape)
        has_time = boxes.shape[-1] > ndim
        self._times = boxes[:, 0, 0] if has_time else np.zeros(len(boxes), boxes.dtype)
        self._boxes = boxes[..., -ndim:]

        self.object_size = self._estimate_object_size()
        # The run's halo is what is being tested, so the window's context must not depend on it alone.
        self._margin = np.maximum(self.object_size, self._segmenter.halo)
        self._zones = Zones(self._grid.shape, self._grid.block, self.object_size)

    def candidate_zones(self, count: int) -> Iterator[tuple[int, NDArray[np.int64]]]:
        """Yield the time point and position of zones that a face runs through, each zone once.

        Up to `count` zones with stored objects come first. Random zones follow, since objects may have been
        lost there.
        """
        of_objects = np.column_stack([self._times, self._zones.of(self._boxes)])
        with_objects = self._rng.permutation(np.unique(of_objects, axis=0))
        random_times = self._rng.integers(self._grid.times, size=count)
        at_random = np.column_stack([random_times, self._zones.random(count, self._rng)])
        ranked = self._corners_first(with_objects)[:count].tolist() + self._corners_first(at_random).tolist()
        for time, *zone in dict.fromkeys(map(tuple, ranked)):
            yield time, np.array(zone)

    def audit_window(self, label: LabelFunction, time: int, zone: NDArray[np.int64], result: Audit) -> bool:
        """Add the findings in one zone's window to `result`. Return False if it is outside the mask."""
        begin, end = self._zones.window(zone, self._margin.tolist())
        window = Roi(begin, end - begin)
        patch = self._read_patch(time, window, window)
        if patch is None:
            return False
        fresh, _ = renumber(patch.clear_outside_mask(label(patch)), self._min_size)
        stored = read_region(self._stored_labels, time, window)
        found = verdicts(fresh, stored)

        boxes = found.boxes + begin
        in_zone = (self._zones.of(boxes) == zone).all(axis=1)
        judged = in_zone & self._clear_of_border(boxes, begin, end)
        first_block = boxes[:, 0] // self._grid.block
        last_block = (boxes[:, 1] - 1) // self._grid.block
        is_cut = (first_block != last_block).any(axis=1)

        result.windows.append({"time": time, "begin": begin.tolist(), "end": end.tolist()})
        result.objects += int((judged & found.fresh).sum())
        result.cut += int((judged & found.fresh & is_cut).sum())
        result.too_large += int((in_zone & ~judged & found.fresh).sum())
        for row in np.flatnonzero(judged & (found.kinds >= 0)):
            voxel = found.voxels[row]
            error = {
                "kind": KINDS[found.kinds[row]],
                "time": time,
                "at": (voxel + begin).tolist(),
                "label": int(stored[tuple(voxel)]),
                "cut": bool(is_cut[row]),
            }
            result.errors.append(error)
        return True

    def _estimate_object_size(self) -> tuple[int, ...]:
        """Return the width along each axis that a window must have room for."""
        extents = self._boxes[:, 1] - self._boxes[:, 0]
        size = np.percentile(extents, 95, axis=0, method="higher") if len(extents) else 1
        # An object as large as the volume must not make the window that large.
        half_block = np.array(self._grid.block) // 2
        limit = np.maximum(np.maximum(half_block, _MIN_SIZE_LIMIT), self._segmenter.halo)
        size = np.minimum(size, limit)
        with contextlib.suppress(InputError):  # a function has no default halo
            size = np.maximum(size, self._segmenter.model.halo(self._segmenter.source.meta.voxel_size))
        return tuple(size.tolist())

    def _corners_first(self, places: NDArray[np.int64]) -> NDArray[np.int64]:
        """Sort rows of (time, *zone) by how many faces run through the zone, and drop those with none."""
        faces = self._zones.faces(places[:, 1:])
        order = np.argsort(-faces, kind="stable")
        return places[order[: np.count_nonzero(faces)]]

    def _clear_of_border(self, boxes: Boxes, begin: NDArray[Any], end: NDArray[Any]) -> NDArray[np.bool_]:
        """Return which boxes keep away from the window's border, where the fresh labels lack context.

        Where the volume ends too, no context is missing.
        """
        gap = (self._margin + 1) // 2
        clear_of_begin = (boxes[:, 0] >= begin + gap) | (begin == 0)
        clear_of_end = (boxes[:, 1] <= end - gap) | (end == self._grid.shape)
        return (clear_of_begin & clear_of_end).all(axis=1)


def _read_current_manifest(operation: Segmentation) -> Manifest:
    """Return the manifest of the labels. Raise `StaleOutput` if their source or model has changed since."""
    manifest = operation.read_manifest(operation.workdir)
    assert manifest is not None
    stored_recipe = (manifest.recipe or {}).get("predict")
    current_recipe = operation.recipe(operation.stages())["predict"]
    changes = differences(stored_recipe, current_recipe)
    if changes:
        raise StaleOutput(
            f"{operation.path} cannot be audited, since its run would now differ: {'; '.join(changes)}"
        )
    return manifest


def _run_statistics(operation: Segmentation, predict_folder: Path, tell: Callable[[str], None]) -> Statistics:
    """Return exactly the statistics that the run used. Any others would change objects that no face cuts."""
    if operation.segmenter.model.statistics() is None:
        return Statistics()
    if predict_folder.is_dir():
        return read_statistics(predict_folder)
    tell("the work folder was cleaned, so the whole source is read again for its intensities")
    return sample_blocks(operation.segmenter, operation.grid(), index=0, read_all=True).statistics
