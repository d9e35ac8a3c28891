"""The stages that place whole tiles: overlap (on a grid that states none), pairs and solve."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from volproc.algorithms.stitching.overlaps import common_step, grid_positions, offsets
from volproc.algorithms.stitching.sampling import OVERLAP_VOXELS, Array
from volproc.algorithms.stitching.verdicts import KEPT, is_plausible
from volproc.errors import InputError
from volproc.graph.block import Block
from volproc.graph.grid import Grid
from volproc.graph.stage import BlockFunction, Stage
from volproc.ledger import BlockRecord
from volproc.ops.stitch.reading import PIECE_VOXELS
from volproc.ops.stitch.scene import Scene

if TYPE_CHECKING:
    from volproc.algorithms.stitching.solve import Links

_SAMPLED = 32  # pairs along each axis of a grid
_LARGEST_OVERLAP = 0.85  # nearer to none at all, dust and shading would match themselves


class PairStage(Stage):
    """One block for each of some pairs of tiles."""

    reads_anywhere = True

    def __init__(self, name: str, scene: Scene, pairs: Array) -> None:
        super().__init__(name=name, grid=Grid.items(len(pairs)))
        self.scene, self.pairs = scene, pairs

    def memory(self) -> int:
        voxels = int(self.scene.level.shapes.prod(1).max())
        return 80 * min(voxels, OVERLAP_VOXELS) + 12 * min(voxels, PIECE_VOXELS)


def tiles_recipe(scene: Scene) -> dict[str, Any]:
    """For the first stage. The others are redone whenever that one is."""
    tiles = scene.tiles
    return {
        "tiles": scene.volumes,
        "paths": [path and path.rpartition("/")[2] for path in (volume.path for volume in tiles)],
        "stage positions": tiles.cells.tolist() if tiles.cells is not None else tiles.positions.tolist(),
        "level": scene.level.number,
        "max_shift": scene.max_shift.tolist(),
    }


class Overlap(PairStage):
    """Searches a sample of a grid's neighbours over all overlaps, to find the grid's steps."""

    def __init__(self, scene: Scene) -> None:
        assert scene.tiles.cells is not None
        self.cells = scene.tiles.cells
        steps = self.cells[scene.pairs[:, 1]] - self.cells[scene.pairs[:, 0]]
        forward = np.where(steps.sum(1, keepdims=True) > 0, scene.pairs, scene.pairs[:, ::-1])
        picked, self.axes = [], []
        for axis in np.flatnonzero(np.ptp(self.cells, axis=0)).tolist():
            along = forward[(np.abs(steps).sum(1) == 1) & (steps[:, axis] != 0)]
            if not len(along):
                name = scene.tiles.meta.spatial_axes[axis]
                raise InputError(f"no two tiles are neighbours along {name}, so give overlap=")
            picked.append(along[np.linspace(0, len(along) - 1, min(len(along), _SAMPLED)).astype(int)])
            self.axes += [axis] * len(picked[-1])
        super().__init__("overlap", scene, np.concatenate(picked))

    def recipe(self) -> dict[str, Any]:
        return tiles_recipe(self.scene)

    def setup(self) -> Iterator[BlockFunction]:
        from volproc.algorithms.stitching.pairs import search

        scene, image = self.scene, self.scene.images()

        def measure(block: Block) -> BlockRecord | None:
            (i, j), axis = self.pairs[block.index], self.axes[block.index]
            low, high, length = -scene.max_shift, scene.max_shift.copy(), scene.tiles.shapes[i, axis]
            low[axis], high[axis] = (
                length - _LARGEST_OVERLAP * min(length, scene.tiles.shapes[j, axis]),
                length,
            )
            match = search(image(i), image(j), scene.to_level(i, j, low), scene.to_level(i, j, high))
            if match is None:
                return None
            step = scene.from_level(i, j, match.shift)
            step[axis] -= length
            return {"step": step, "score": match.score, "rivalry": match.rivalry}

        yield measure

    def steps(self) -> Array:
        """For each axis of the grid: from the far face of a tile to the next one's first voxel."""
        tiles, records = self.scene.tiles, list(self.records())
        steps = np.zeros((self.cells.shape[1],) * 2)
        for axis in set(self.axes):
            found = [record for index, record in records if self.axes[index] == axis]
            columns = (np.array([record[key] for record in found]) for key in ("step", "score", "rivalry"))
            step = common_step(*columns, tolerance=self.scene.max_shift / 2 + 1)
            if step is None:
                raise InputError(
                    f"no overlap was found between neighbours along {tiles.meta.spatial_axes[axis]}; "
                    "check grid=, flip=, swap= and channel=, or give overlap=; then run with overwrite=True"
                )
            steps[axis] = step
        return steps

    def positions(self) -> Array:
        steps, shapes = self.steps(), self.scene.tiles.shapes
        sideways = self.cells @ (steps - np.diag(steps.diagonal()))  # from a camera that is turned
        return (
            grid_positions(self.cells, shapes, -steps.diagonal() / np.median(shapes, axis=0))
            + sideways.round()
        )


class Pairs(PairStage):
    """Measures the shift between each two tiles that overlap."""

    def __init__(self, scene: Scene, overlap: Overlap | None) -> None:
        super().__init__("pairs", scene, scene.pairs)
        self._overlap = overlap

    def recipe(self) -> dict[str, Any]:
        return {} if self._overlap else tiles_recipe(self.scene)

    def detail(self) -> str:
        return f"level {self.scene.level.number}, up to {tuple(self.scene.max_shift.tolist())} voxels off"

    def prepare(self) -> None:
        self.stage()  # which refuses, before any block, if no overlap was found

    def stage(self) -> Array:
        stage = self._overlap.positions() if self._overlap else self.scene.tiles.stage
        assert stage is not None
        return stage

    def setup(self) -> Iterator[BlockFunction]:
        from volproc.algorithms.stitching.pairs import refine, search

        scene, image, stage = self.scene, self.scene.images(), self.stage()

        def measure(block: Block) -> BlockRecord | None:
            i, j = self.pairs[block.index]
            low, high = (
                scene.to_level(i, j, stage[j] - stage[i] + side * scene.max_shift) for side in (-1, 1)
            )
            if (match := search(image(i), image(j), low, high)) is None:
                return None
            if is_plausible(match.score, match.rivalry):
                match = refine(image(i), image(j), match)
            return {
                "shift": scene.from_level(i, j, match.shift),
                "score": match.score,
                "rivalry": match.rivalry,
                "precision": match.precision / scene.level.factor**2,
            }

        yield measure


class Solve(Stage):
    """Places all tiles at once. Its one record holds their positions, and each link with its status."""

    def __init__(self, scene: Scene, pairs: Pairs | None) -> None:
        super().__init__(name="solve", grid=Grid.items(1))
        self._scene, self._pairs = scene, pairs

    def recipe(self) -> dict[str, Any]:
        return {} if self._pairs else tiles_recipe(self._scene)

    def memory(self) -> int:
        return 4000 * (len(self._scene.pairs) + 1)

    def result(self) -> BlockRecord:
        record = self.record(0)
        assert record is not None
        return record

    def setup(self) -> Iterator[BlockFunction]:
        from volproc.algorithms.stitching.solve import connected, solve_positions

        def solve(block: Block) -> BlockRecord:
            stage = self._pairs.stage() if self._pairs else self._scene.tiles.stage
            assert stage is not None
            links = self._links(stage)
            positions, status = solve_positions(stage, self._scene.tiles.shapes, links, self._scene.tolerance)
            placed = {"stage": stage, "positions": positions}
            placed["groups"] = connected(len(stage), links.pairs[status == KEPT])
            return placed | {"status": status, "shifts": links.shifts, "scores": links.scores}

        yield solve

    def _links(self, stage: Array) -> Links:
        from volproc.algorithms.stitching.solve import Links

        pairs = self._scene.pairs
        shifts = offsets(stage, pairs)
        links = Links(pairs, shifts, np.zeros(len(pairs)), np.ones(len(pairs)), np.ones(shifts.shape))
        for index, record in self._pairs.records() if self._pairs else ():
            links.shifts[index], links.precisions[index] = record["shift"], record["precision"]
            links.scores[index], links.rivalries[index] = record["score"], record["rivalry"]
        return links
