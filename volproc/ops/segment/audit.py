"""Measuring the errors that blocks left in a finished segmentation, without ground truth.

1. `_candidate_zones` picks places on the corners, edges and faces of blocks. The volume is divided into
   `Zones`, and a window shows one zone with a margin around it.
2. `audit` runs the model again on each window. There the model sees whole the objects that the run saw in
   parts. Of Cellpose in two steps, the network runs again only if its flows have been cleaned away.
3. `_compare_window` compares these fresh labels with the stored labels, and adds its findings to an `Audit`.
"""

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
from volproc.algorithms.segmentation.auditing import CORRECT, INVENTED, KINDS, Boxes, Zones, verdicts
from volproc.errors import InputError, StaleOutput
from volproc.graph.block import read_region
from volproc.graph.operation import Operation
from volproc.graph.recipe.comparison import differences
from volproc.ops.segment.models.statistics import Statistics
from volproc.ops.segment.operation import Segmentation
from volproc.ops.segment.predict import read_statistics
from volproc.ops.segment.preview.sampling import sample_blocks
from volproc.ops.segment.routes import Folders
from volproc.storage.manifest import Manifest

FORMAT = 1  # the version of audit.json

_MODEL_STAGES = ("predict", "network", "follow")  # those that the audit repeats, whichever the run had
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
    def margin(self) -> NDArray[np.int64]:
        """The context around a zone. The run's halo is being tested, so it must not decide this alone."""
        return np.maximum(self.object_size, self.halo)

    @property
    def per_thousand(self) -> float | None:
        """The errors per 1,000 objects that a face cuts, or None if no such object was compared."""
        return 1000 * len(self.errors) / self.cut if self.cut else None

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, "wrong": len(self.errors), "per_thousand": self.per_thousand} | asdict(self)


def audit(
    operation: Operation, stages_folder: Path, *, windows: int, seed: int, tell: Callable[[str], None]
) -> Audit:
    """Compare the stored labels of a segmentation with fresh labels, in up to `windows` windows.

    `stages_folder` holds the folders of the run's stages. `tell` is called with each line of progress.
    """
    assert isinstance(operation, Segmentation)
    count = checks.whole("windows", windows, 1)
    rng = np.random.default_rng(checks.whole("seed", seed))
    manifest = _read_current_manifest(operation)
    segmenter = operation.segmenter
    grid = operation.grid()
    if grid.count == grid.times:
        raise InputError(f"{operation.path} was segmented in one block, so it has no seams to audit")

    times, boxes = _stored_objects(operation, rng)
    result = Audit(manifest.identity(), seed, segmenter.halo, _estimate_object_size(operation, boxes))
    zones = Zones(grid.shape, grid.block, result.object_size)
    occupied = np.column_stack([times, zones.of(boxes)])

    min_size = operation.merge_rules().min_size
    stored_labels = operation.volume().reader()
    read_patch = segmenter.patch_reader()
    route = operation.route()
    folders = {name: stages_folder / manifest.stage_key(name) for name in manifest.tokens}
    folders = {name: folder for name, folder in folders.items() if folder.is_dir()}
    with route.load(partial(_run_statistics, operation, folders, tell), folders) as loaded:
        label = route.label_function(loaded, folders)
        for time, zone in _candidate_zones(zones, occupied, grid.times, _ZONES_PER_WINDOW * count, rng):
            begin, end = zones.window(zone, result.margin.tolist())
            window = Roi(begin, end - begin)
            patch = read_patch(time, window, window)
            if patch is None:  # the window is outside the mask
                continue
            fresh, _ = renumber(patch.clear_outside_mask(label(patch)), min_size)
            stored = read_region(stored_labels, time, window)
            _compare_window(result, zones, time, zone, fresh, stored)
            tell(f"window {len(result.windows)}: {len(result.errors)} wrong, {result.cut} cut so far")
            if len(result.windows) == count:
                break
    return result


def _stored_objects(operation: Segmentation, rng: np.random.Generator) -> tuple[NDArray[np.int64], Boxes]:
    """Return the time points and the spatial bounding boxes of a random sample of the stored objects."""
    boxes = operation.output.read_table("boxes")
    if boxes is None:
        raise InputError(f"{operation.path} cannot be audited, since the table of its boxes is gone")
    boxes = boxes[rng.choice(len(boxes), min(len(boxes), _MAX_BOXES), replace=False)]
    ndim = len(operation.segmenter.halo)
    has_time = boxes.shape[-1] > ndim
    times = boxes[:, 0, 0] if has_time else np.zeros(len(boxes), boxes.dtype)
    return times, boxes[..., -ndim:]


def _estimate_object_size(operation: Segmentation, boxes: Boxes) -> tuple[int, ...]:
    """Return the width along each axis that a window must have room for."""
    segmenter = operation.segmenter
    extents = boxes[:, 1] - boxes[:, 0]
    size = np.percentile(extents, 95, axis=0, method="higher") if len(extents) else 1
    # An object as large as the volume must not make the window that large.
    half_block = np.array(operation.grid().block) // 2
    limit = np.maximum(np.maximum(half_block, _MIN_SIZE_LIMIT), segmenter.halo)
    size = np.minimum(size, limit)
    with contextlib.suppress(InputError):  # a function has no default halo
        size = np.maximum(size, segmenter.model.halo(segmenter.source.meta.voxel_size))
    return tuple(size.tolist())


def _candidate_zones(
    zones: Zones, occupied: NDArray[np.int64], n_times: int, count: int, rng: np.random.Generator
) -> Iterator[tuple[int, NDArray[np.int64]]]:
    """Yield the time point and position of zones that a face runs through, each zone once.

    `occupied` has a row of (time, *zone) for each stored object. Up to `count` of those zones come first.
    Random zones follow, since objects may have been lost there.
    """

    def corners_first(places: NDArray[np.int64]) -> NDArray[np.int64]:
        """Sort rows of (time, *zone) by how many faces run through the zone, and drop those with none."""
        faces = zones.faces(places[:, 1:])
        order = np.argsort(-faces, kind="stable")
        return places[order[: np.count_nonzero(faces)]]

    with_objects = rng.permutation(np.unique(occupied, axis=0))
    random_times = rng.integers(n_times, size=count)
    at_random = np.column_stack([random_times, zones.random(count, rng)])
    ranked = corners_first(with_objects)[:count].tolist() + corners_first(at_random).tolist()
    for time, *zone in dict.fromkeys(map(tuple, ranked)):
        yield time, np.array(zone)


def _compare_window(
    result: Audit, zones: Zones, time: int, zone: NDArray[np.int64], fresh: NDArray[Any], stored: NDArray[Any]
) -> None:
    """Add the findings in one zone's window to `result`. Only objects with their centre in the zone count."""
    begin, end = zones.window(zone, result.margin.tolist())
    kinds, boxes, voxels = verdicts(fresh, stored)
    boxes = boxes + begin
    is_fresh = kinds != INVENTED
    in_zone = (zones.of(boxes) == zone).all(axis=1)

    # Near the window's border the fresh labels lack context, unless the volume ends there too.
    gap = (result.margin + 1) // 2
    clear_of_begin = (boxes[:, 0] >= begin + gap) | (begin == 0)
    clear_of_end = (boxes[:, 1] <= end - gap) | (end == zones.shape)
    judged = in_zone & (clear_of_begin & clear_of_end).all(axis=1)

    first_block = boxes[:, 0] // zones.block
    last_block = (boxes[:, 1] - 1) // zones.block
    is_cut = (first_block != last_block).any(axis=1)

    result.windows.append({"time": time, "begin": begin.tolist(), "end": end.tolist()})
    result.objects += int((judged & is_fresh).sum())
    result.cut += int((judged & is_fresh & is_cut).sum())
    result.too_large += int((in_zone & ~judged & is_fresh).sum())
    for row in np.flatnonzero(judged & (kinds != CORRECT)):
        error = {
            "kind": KINDS[kinds[row]],
            "time": time,
            "at": (voxels[row] + begin).tolist(),
            "label": int(stored[tuple(voxels[row])]),
            "cut": bool(is_cut[row]),
        }
        result.errors.append(error)


def _read_current_manifest(operation: Segmentation) -> Manifest:
    """Return the manifest of the labels. Raise `StaleOutput` if their source or model has changed since."""
    manifest = operation.read_manifest(operation.workdir)
    assert manifest is not None
    stored_recipe = manifest.recipe or {}
    current_recipe = operation.recipe(operation.stages())
    changes = [
        change
        for name in _MODEL_STAGES
        for change in differences(stored_recipe.get(name), current_recipe.get(name))
    ]
    if changes:
        raise StaleOutput(
            f"{operation.path} cannot be audited, since its run would now differ: {'; '.join(changes)}"
        )
    return manifest


def _run_statistics(operation: Segmentation, folders: Folders, tell: Callable[[str], None]) -> Statistics:
    """Return exactly the statistics that the run used. Any others would change objects that no face cuts."""
    if operation.segmenter.model.statistics() is None:
        return Statistics()
    if "predict" in folders:
        return read_statistics(folders["predict"])
    if operation.segmenter.shared is not None:
        return operation.segmenter.shared.for_model(operation.segmenter.model)
    tell("the work folder was cleaned, so the whole source is read again for its intensities")
    if operation.segmenter.counts_each_time:
        grid = operation.grid()
        first_blocks = range(0, grid.count, grid.count // grid.times)
        samples = (sample_blocks(operation.segmenter, grid, index, read_all=True) for index in first_blocks)
        return Statistics(by_time=[sample.statistics(operation.segmenter.model) for sample in samples])
    return sample_blocks(operation.segmenter, operation.grid(), index=0, read_all=True).statistics(
        operation.segmenter.model
    )
