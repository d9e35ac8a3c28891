"""Measure where overlapping tiles lie."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from volproc import checks
from volproc.algorithms.stitching.mesh import node_points
from volproc.algorithms.stitching.overlaps import grid_positions, offsets
from volproc.algorithms.stitching.sampling import Array
from volproc.algorithms.stitching.verdicts import STATUSES
from volproc.errors import InputError
from volproc.graph.operation import Operation
from volproc.graph.stage import Stage
from volproc.ledger import BlockRecord
from volproc.ops.stitch.layout import Layout, TilePlacement
from volproc.ops.stitch.opening import as_tiles
from volproc.ops.stitch.rigid import Overlap, Pairs, Solve
from volproc.ops.stitch.scene import Scene
from volproc.ops.stitch.warps import FitMeshes, MatchPatches
from volproc.storage.output import FileOutput

_USUAL_OVERLAP = 0.1
_NAMED = 8  # tiles or links in one finding


def register(
    tiles: Any,
    out: str | os.PathLike[str],
    *,
    elastic: bool | str = "auto",
    level: int | None = None,
    channel: int | str = 0,
    time: int = 0,
    max_shift: checks.PerAxis | None = None,
    stride: checks.PerAxis | None = None,
) -> Layout:
    """Measure each overlap, place all tiles at once, and bend them so that their seams close.

    Parameters
    ----------
    tiles
        From `vp.open_tiles`, or what that takes.
    out
        The layout, a .json file.
    elastic
        True, False, or "auto": keep the warps only if they help patches that their fit has not seen.
    level
        The level that is read. By default it is 0, unless overlaps are so large that they would be binned.
    channel, time
        What is compared. The layout serves for all channels and time points.
    max_shift
        How far two neighbours may be from where the stage put them, in voxels of level 0.
    stride
        The distance between the patches of the elastic step, in voxels of level 0.
    """
    if not isinstance(elastic, bool | np.bool_) and not (isinstance(elastic, str) and elastic == "auto"):
        raise InputError(f"elastic must be True, False or 'auto', not {elastic!r}")
    if stride is not None and not elastic:
        raise InputError("stride= applies to the elastic step, which elastic=False leaves out")
    scene = Scene(as_tiles(tiles), level, channel or 0, time or 0, max_shift, stride)
    if elastic:
        scene.require_meshes_fit()
    operation = Registration(scene, out, elastic if isinstance(elastic, str) else bool(elastic))
    operation.stages()
    return Layout(operation.path, operation)


class Registration(Operation):
    name = "register"
    picture: str | None = None  # drawn as soon as the layout is there, which may be days before the fusion

    def __init__(self, scene: Scene, out: str | os.PathLike[str], elastic: bool | str) -> None:
        self.output = FileOutput(out)
        if not self.output.path.lower().endswith(".json"):
            raise InputError(f"a layout is a .json file, but the output is {self.output.path}")
        super().__init__([self.output], scene.tiles.inputs())
        self.scene, self.elastic = scene, elastic

    def stages(self) -> list[Stage]:
        scene = self.scene
        overlap = None if scene.tiles.cells is None else Overlap(scene)
        pairs = Pairs(scene, overlap) if len(scene.pairs) else None
        solve = Solve(scene, pairs)
        stages: list[Stage] = [stage for stage in (overlap, pairs, solve) if stage is not None]
        if not (pairs and self.elastic):
            return stages
        patches = MatchPatches(scene, solve)
        return [*stages, patches, FitMeshes(scene, solve, patches, always=self.elastic is True)]

    def notes(self) -> list[str]:
        if len(self.scene.pairs) or len(self.scene.tiles) == 1:
            return []
        return ["no two tiles overlap at their stage positions; check the positions' unit and the voxel size"]

    def estimate(self) -> TilePlacement:
        """The layout as far as it is known beforehand."""
        tiles, size = self.scene.tiles, np.array(self.scene.tiles.voxel_size)
        stage = tiles.stage
        if tiles.cells is not None:
            stage = grid_positions(tiles.cells, tiles.shapes, np.full(len(size), _USUAL_OVERLAP))
        return TilePlacement(
            axes=tiles.meta.spatial_axes,
            unit=tiles.unit,
            voxel_size=size,
            paths=[volume.path for volume in tiles],
            shapes=tiles.shapes,
            stage=stage * size,
            positions=stage * size,
            meshes=[None] * len(tiles),
            links=[],
            elastic={"kept": False, "rigid_error": None, "elastic_error": None},
        )

    def finish(self, stages: Sequence[Stage]) -> list[str]:
        tiles, solved = self.scene.tiles, next(stage for stage in stages if isinstance(stage, Solve)).result()
        placed = {key: solved[key] * tiles.voxel_size for key in ("stage", "positions")}
        placement = replace(self.estimate(), links=_links(self.scene.pairs, solved), **placed)
        if isinstance(stages[-1], FitMeshes):
            meshes, elastic = stages[-1].result()
            placement = replace(placement, meshes=meshes, elastic=elastic)
            for link in placement.links:
                if link["status"] == "inconsistent" and _warps_explain(link, placement, self.scene.tolerance):
                    link["status"] = "kept"
        with self.output.writing(self.workdir) as file:
            file.write(placement.encoded())
        if self.picture is not None:
            placement.draw(self.picture)
        findings = placement.figures()
        if isinstance(stages[0], Overlap):
            fractions = -stages[0].steps().diagonal() / np.median(tiles.shapes, axis=0)
            spans = [f"{f:.1%} along {axis}" for axis, f in zip(placement.axes, fractions, strict=True) if f]
            findings.insert(0, f"the tiles overlap by {', '.join(spans)}")
        return findings + self._troubles(placement, solved["groups"])

    def _troubles(self, placement: TilePlacement, groups: Array) -> list[str]:
        found, tiles = [], self.scene.tiles
        for status, why in (
            ("inconsistent", "contradict the others"),
            ("ambiguous", "are ambiguous"),
        ):
            if dropped := [
                "{}-{}".format(*link["tiles"]) for link in placement.links if link["status"] == status
            ]:
                found.append(f"dropped links that {why}: {_some(dropped)}")
        if len(tiles) > 1 and (unlinked := placement.unlinked()):
            found.append(f"with no link, and so at the stage position: {_some([*map(tiles.name, unlinked)])}")
            if len(unlinked) > len(tiles) / 2:
                found.append("most tiles have no link: check flip=, swap=, channel= and max_shift=")
        if (islands := int((np.bincount(groups) > 1).sum())) > 1:
            found.append(
                f"no link joins {islands} groups of tiles, so each group stays where the stage put it"
            )
        if self.elastic is True and not placement.elastic["kept"]:
            found.append("no patches matched, so no tile is warped")
        return found


def _links(pairs: Array, solved: BlockRecord) -> list[dict[str, Any]]:
    residuals = np.linalg.norm(solved["shifts"] - offsets(solved["positions"], pairs), axis=1)
    rows = zip(pairs.tolist(), solved["status"], solved["scores"], solved["shifts"], residuals, strict=True)
    links = []
    for pair, status, score, shift, residual in rows:
        found = STATUSES[status] != "empty"
        link = {"tiles": pair, "status": STATUSES[status], "score": round(float(score), 4)}
        link["shift"] = shift.round(4).tolist() if found else None
        links.append(link | {"residual": round(float(residual), 4) if found else None})
    return links


def _warps_explain(link: dict[str, Any], placement: TilePlacement, tolerance: Array) -> bool:
    """Whether the tiles are clearly warped, and so warped have the link's shift in part of their overlap."""
    rigid, elastic = placement.elastic["rigid_error"], placement.elastic["elastic_error"]
    if elastic is None or elastic > rigid / 2:
        return False
    (i, j), shift, shapes = link["tiles"], np.array(link["shift"]), placement.shapes
    begin, end = shift.clip(0), np.minimum(shift + shapes[j], shapes[i])
    points = begin + node_points(end - begin, np.full(len(shift), 12))
    gaps = (placement.place(i, points) - placement.place(j, points - shift)) / placement.voxel_size
    return bool((np.abs(gaps) <= tolerance / 2).all(1).mean() > 0.02)


def _some(names: list[str]) -> str:
    return ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else "")
