"""The stages that bend tiles: patches and mesh."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from volproc.algorithms.stitching.mesh import node_counts
from volproc.algorithms.stitching.sampling import Array
from volproc.algorithms.stitching.verdicts import INCONSISTENT, KEPT
from volproc.graph.block import Block
from volproc.graph.grid import Grid
from volproc.graph.stage import BlockFunction, Stage
from volproc.ledger import BlockRecord
from volproc.ops.stitch.rigid import PairStage, Solve
from volproc.ops.stitch.scene import Scene


class MatchPatches(PairStage):
    """Matches small patches of each overlap."""

    def __init__(self, scene: Scene, solve: Solve) -> None:
        super().__init__("patches", scene, scene.pairs)
        self._solve = solve

    def recipe(self) -> dict[str, Any]:
        return {"stride": self.scene.stride.tolist()}

    def detail(self) -> str:
        return f"every {tuple(self.scene.stride.tolist())} voxels"

    def setup(self) -> Iterator[BlockFunction]:
        from volproc.algorithms.stitching.pairs import correspondences

        scene, image, solved = self.scene, self.scene.images(), self._solve.result()
        factor, offsets, positions = scene.level.factor, scene.level.offsets, solved["positions"]

        def match(block: Block) -> BlockRecord | None:
            i, j = self.pairs[block.index]
            if solved["groups"][i] != solved["groups"][j]:
                return None
            own, placed, status = (
                solved["shifts"][block.index],
                positions[j] - positions[i],
                solved["status"][block.index],
            )
            # A dropped link gets a second look where the others put it. A near miss may come from a warp.
            near_miss = status == INCONSISTENT and (np.abs(own - placed) < 3 * scene.tolerance).all()
            shifts = [own] if status == KEPT else [placed, own] if near_miss else [placed]
            starts = [scene.to_level(i, j, shift) for shift in shifts]
            if (found := correspondences(image(i), image(j), starts, scene.stride / factor)) is None:
                return None
            in_level_0 = {
                "points": found.points * factor + offsets[i],
                "displacements": found.displacements * factor + offsets[j] - offsets[i],
                "information": found.information / np.outer(factor, factor),
            }
            return {key: value.astype(np.float32) for key, value in in_level_0.items()}

        yield match


class FitMeshes(Stage):
    """Fits a mesh to each tile, all at once."""

    def __init__(self, scene: Scene, solve: Solve, patches: MatchPatches, *, always: bool) -> None:
        super().__init__(name="mesh", grid=Grid.items(1))
        self._scene, self._solve, self._patches, self._always = scene, solve, patches, always

    def recipe(self) -> dict[str, Any]:
        return {"elastic": self._always or "auto"}

    def detail(self) -> str:
        return "" if self._always else "kept if it helps held-out patches"

    def memory(self) -> int:
        """A guess: overlaps that cover half of each tile, with 2**ndim patches a node."""
        shapes = self._scene.tiles.shapes
        return int(node_counts(shapes, self._scene.spacing).prod(1).sum()) * 300 * 2 ** shapes.shape[1]

    def setup(self) -> Iterator[BlockFunction]:
        from volproc.algorithms.stitching.elastic import fit_meshes
        from volproc.algorithms.stitching.patches import Patches

        def fit(block: Block) -> BlockRecord:
            scene, positions = self._scene, self._solve.result()["positions"]
            matches = [(scene.pairs[index], Patches(**record)) for index, record in self._patches.records()]
            found = fit_meshes(scene.tiles.shapes, positions, matches, scene.spacing, always=self._always)
            errors = {"rigid_error": found.rigid_error, "elastic_error": found.elastic_error}
            return errors | {f"mesh {tile}": mesh for tile, mesh in found.meshes.items()}

        yield fit

    def result(self) -> tuple[list[Array | None], dict[str, Any]]:
        """Each tile's mesh, and the figures."""
        record = self.record(0)
        assert record is not None
        meshes = [record.get(f"mesh {tile}") for tile in range(len(self._scene.tiles))]
        errors = {key: record[key] and round(record[key], 4) for key in ("rigid_error", "elastic_error")}
        return meshes, {"kept": any(mesh is not None for mesh in meshes)} | errors
