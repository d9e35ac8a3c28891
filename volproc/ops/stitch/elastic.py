"""The stages that warp tiles so that their seams close: "patches" and "mesh".

The numerics need scipy, which is slow to import, so each stage imports them in `setup`.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from volproc.algorithms.stitching.confidence import INCONSISTENT, KEPT
from volproc.algorithms.stitching.sampling import Array
from volproc.graph.block import Block
from volproc.graph.grid import Grid
from volproc.graph.stage import BlockFunction, Stage
from volproc.ledger import BlockRecord
from volproc.ops.stitch.rigid import SolvePositions
from volproc.ops.stitch.settings import RegistrationSettings

_NEAR_MISS = 3  # tolerances; a link that is contradicted by less may be right in part of a warped overlap
_BYTES_PER_PATCH = 300


class MatchPatches(Stage):
    """Matches small patches of each overlap. A block's record holds `Patches`, in voxels of level 0."""

    reads_anywhere = True

    def __init__(self, settings: RegistrationSettings, solve: SolvePositions) -> None:
        super().__init__(name="patches", grid=Grid.items(len(settings.pairs)))
        self._settings = settings
        self._solve = solve

    def recipe(self) -> dict[str, Any]:
        return {"stride": self._settings.stride.tolist()}

    def detail(self) -> str:
        return f"every {tuple(self._settings.stride.tolist())} voxels"

    def memory(self) -> int:
        return self._settings.memory_for_a_pair()

    def setup(self) -> Iterator[BlockFunction]:
        from volproc.algorithms.stitching.pairs import match_overlap

        tiles = self._settings.lazy_tiles()
        level = self._settings.level
        solved = self._solve.result()

        def match(block: Block) -> BlockRecord | None:
            i, j = self._settings.pairs[block.index]
            if solved["groups"][i] != solved["groups"][j]:
                return None
            shifts = [level.shift_from_level_0(i, j, shift) for shift in self._starts(solved, block.index)]
            patches = match_overlap(tiles[i], tiles[j], shifts, self._settings.stride / level.factor)
            if patches is None:
                return None
            record = {
                "points": patches.points * level.factor + level.offsets[i],
                "displacements": patches.displacements * level.factor + level.offsets[j] - level.offsets[i],
                "information": patches.information / np.outer(level.factor, level.factor),
            }
            return {key: values.astype(np.float32) for key, values in record.items()}

        yield match

    def _starts(self, solved: BlockRecord, link: int) -> list[Array]:
        """Return the shifts from which the patches of one link are searched, the likeliest first."""
        measured = solved["shifts"][link]
        status = solved["status"][link]
        if status == KEPT:
            return [measured]
        # A dropped link gets a second look at the shift that the other links give its tiles.
        i, j = self._settings.pairs[link]
        placed = solved["positions"][j] - solved["positions"][i]
        is_near_miss = (np.abs(measured - placed) < _NEAR_MISS * self._settings.tolerance).all()
        if status == INCONSISTENT and is_near_miss:
            return [placed, measured]
        return [placed]


class FitMeshes(Stage):
    """Fits the lens and a mesh for each tile, in one block. Its record holds the meshes and their errors."""

    def __init__(
        self,
        settings: RegistrationSettings,
        solve: SolvePositions,
        patches: MatchPatches,
        *,
        always_keep: bool,
        lens: bool,
    ) -> None:
        super().__init__(name="mesh", grid=Grid.items(1))
        self._settings = settings
        self._solve = solve
        self._patches = patches
        self._always_keep = always_keep
        self._fits_lens = lens

    def recipe(self) -> dict[str, Any]:
        recipe: dict[str, Any] = {"elastic": True if self._always_keep else "auto"}
        return recipe | {"lens": True} if self._fits_lens else recipe

    def detail(self) -> str:
        return "" if self._always_keep else "kept if it helps held-out patches"

    def memory(self) -> int:
        """Return a guess, for overlaps that cover half of each tile, and 2**ndim patches for each node."""
        patches = self._settings.count_nodes() * 2**self._settings.tiles.ndim
        return patches * _BYTES_PER_PATCH

    def setup(self) -> Iterator[BlockFunction]:
        from volproc.algorithms.stitching.elastic import fit_meshes
        from volproc.algorithms.stitching.lens import fit_lens
        from volproc.algorithms.stitching.patches import Patches

        settings = self._settings

        def fit(block: Block) -> BlockRecord:
            positions = self._solve.result()["positions"]
            matches = [
                (settings.pairs[index], Patches(**record)) for index, record in self._patches.records()
            ]
            lens = fit_lens(settings.tiles.shapes, matches) if self._fits_lens else None
            meshes, rigid_error, elastic_error = fit_meshes(
                settings.tiles.shapes,
                positions,
                matches,
                settings.node_spacing,
                always_keep=self._always_keep,
                lens=lens,
            )
            errors = {"rigid_error": rigid_error, "elastic_error": elastic_error}
            if lens is not None:
                errors["lens"] = lens.corner_shift()
            return errors | {f"mesh {tile}": mesh for tile, mesh in meshes.items()}

        yield fit

    def result(self) -> tuple[list[Array | None], dict[str, Any]]:
        """Return each tile's mesh or None, and the summary that becomes `Layout.elastic`."""
        record = self.record(0)
        assert record is not None
        meshes = [record.get(f"mesh {tile}") for tile in range(len(self._settings.tiles))]
        summary: dict[str, Any] = {"kept": any(mesh is not None for mesh in meshes)}
        for key in ("rigid_error", "elastic_error"):
            summary[key] = None if record[key] is None else round(record[key], 4)
        if "lens" in record:
            summary["lens"] = round(record["lens"], 4)
        return meshes, summary
