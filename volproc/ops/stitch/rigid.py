"""The stages that place whole tiles: "overlap", "pairs" and "solve".

The numerics need scipy, which is slow to import, so each stage imports them in `setup`.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from volproc.algorithms.stitching.confidence import KEPT, Match, is_plausible
from volproc.algorithms.stitching.overlaps import common_step, grid_positions, overlap_shapes, pair_shifts
from volproc.algorithms.stitching.sampling import Array
from volproc.errors import InputError
from volproc.graph.block import Block
from volproc.graph.grid import Grid
from volproc.graph.stage import BlockFunction, Stage
from volproc.ledger import BlockRecord
from volproc.ops.stitch.orientation import FindOrientation
from volproc.ops.stitch.settings import RegistrationSettings

_SAMPLED_PAIRS = 32  # along each axis of a grid
_MAX_OVERLAP = 0.85  # of a tile; at a shift nearer to 0, dust and shading would match themselves
_PEAK_RATIO_KEY = "rivalry"  # in block records, which are a stored format
_BYTES_PER_LINK = 4000  # an estimate


class FindGridSteps(Stage):
    """Finds the overlap of a grid that states none, by searching a sample of its neighbours.

    A block's record has the `step` from the far face of one tile to the first voxel of the next, with the
    score and peak ratio of that match.
    """

    reads_anywhere = True

    def __init__(self, settings: RegistrationSettings) -> None:
        assert settings.tiles.grid_indices is not None
        self._settings = settings
        self._grid_indices = settings.tiles.grid_indices
        self._axis_of_block: list[int] = []
        samples = []
        for axis in np.flatnonzero(np.ptp(self._grid_indices, axis=0)).tolist():
            neighbours = _neighbours_along(axis, self._grid_indices, settings.pairs)
            if len(neighbours) == 0:
                name = settings.tiles.meta.spatial_axes[axis]
                raise InputError(f"no two tiles are neighbours along {name}, so give overlap=")
            count = min(len(neighbours), _SAMPLED_PAIRS)
            evenly_spread = np.linspace(0, len(neighbours) - 1, count).astype(int)
            samples.append(neighbours[evenly_spread])
            self._axis_of_block += [axis] * count
        self._pairs = np.concatenate(samples)  # one for each block
        super().__init__(name="overlap", grid=Grid.items(len(self._pairs)))

    def recipe(self) -> dict[str, Any]:
        return self._settings.recipe()

    def memory(self) -> int:
        return self._settings.memory_for_a_pair()

    def setup(self) -> Iterator[BlockFunction]:
        from volproc.algorithms.stitching.pairs import search_shift

        tiles = self._settings.lazy_tiles()
        level = self._settings.level
        shapes = self._settings.tiles.shapes

        def measure(block: Block) -> BlockRecord | None:
            i, j = self._pairs[block.index]
            axis = self._axis_of_block[block.index]
            length = shapes[i, axis]
            # Search all overlaps along the axis, and up to max_shift across it.
            low = -self._settings.max_shift
            high = self._settings.max_shift.copy()
            low[axis] = length - _MAX_OVERLAP * min(length, shapes[j, axis])
            high[axis] = length
            low = level.shift_from_level_0(i, j, low)
            high = level.shift_from_level_0(i, j, high)
            match = search_shift(tiles[i], tiles[j], low, high)
            if match is None:
                return None
            step = level.shift_to_level_0(i, j, match.shift)
            step[axis] -= length
            return {"step": step, "score": match.score, _PEAK_RATIO_KEY: match.peak_ratio}

        yield measure

    def overlap_fractions(self) -> Array:
        """Return the overlap that was found along each axis, as a fraction of the median tile."""
        return -self._steps().diagonal() / np.median(self._settings.tiles.shapes, axis=0)

    def stage_positions(self) -> Array:
        """Return the tiles' positions on the grid that was found, in whole voxels."""
        steps = self._steps()
        sideways_steps = steps - np.diag(steps.diagonal())  # from a camera that is rotated
        sideways = self._grid_indices @ sideways_steps
        straight = grid_positions(self._grid_indices, self._settings.tiles.shapes, self.overlap_fractions())
        return straight + sideways.round()

    def _steps(self) -> Array:
        """Return a row for each axis of the grid, with the step on which the sampled pairs agree."""
        tiles = self._settings.tiles
        all_records = list(self.records())
        steps = np.zeros((tiles.ndim, tiles.ndim))
        for axis in sorted(set(self._axis_of_block)):
            records = [record for index, record in all_records if self._axis_of_block[index] == axis]
            step = common_step(
                steps=np.array([record["step"] for record in records]),
                scores=np.array([record["score"] for record in records]),
                peak_ratios=np.array([record[_PEAK_RATIO_KEY] for record in records]),
                tolerance=self._settings.max_shift / 2 + 1,
            )
            if step is None:
                raise InputError(
                    f"no overlap was found between neighbours along {tiles.meta.spatial_axes[axis]}; "
                    "check grid=, flip=, swap= and channel=, or give overlap=; then run with overwrite=True"
                )
            steps[axis] = step
        return steps


def _neighbours_along(axis: int, grid_indices: Array, pairs: Array) -> Array:
    """Return the pairs that lie side by side along `axis`, each with the tile at the lower index first."""
    offsets = pair_shifts(grid_indices, pairs)
    side_by_side = (np.abs(offsets).sum(1) == 1) & (offsets[:, axis] != 0)
    in_order = np.where(offsets[:, [axis]] > 0, pairs, pairs[:, ::-1])
    return in_order[side_by_side]


class MatchPairs(Stage):
    """Measures the shift between each two tiles that overlap. A block's record is a `Match` at level 0."""

    reads_anywhere = True

    def __init__(self, settings: RegistrationSettings, first: FindGridSteps | FindOrientation | None) -> None:
        super().__init__(name="pairs", grid=Grid.items(len(settings.pairs)))
        self._settings = settings
        self._pairs = settings.pairs  # one for each block
        self._first = first  # the stage that finds the stage positions, if any does

    def recipe(self) -> dict[str, Any]:
        is_first_stage = self._first is None
        return self._settings.recipe() if is_first_stage else {}

    def detail(self) -> str:
        max_shift = tuple(self._settings.max_shift.tolist())
        return f"level {self._settings.level.number}, up to {max_shift} voxels off"

    def memory(self) -> int:
        return self._settings.memory_for_a_pair()

    def prepare(self) -> None:
        self.stage_positions()  # to refuse, before any block, a grid whose overlap was not found

    def setup(self) -> Iterator[BlockFunction]:
        from volproc.algorithms.stitching.pairs import refine_match, search_shift

        tiles = self._settings.lazy_tiles()
        level = self._settings.level
        expected_shifts = pair_shifts(self.stage_positions(), self._pairs)
        is_wanted = self.overlapping()

        def measure(block: Block) -> BlockRecord | None:
            if not is_wanted[block.index]:
                return None
            i, j = self._pairs[block.index]
            expected = expected_shifts[block.index]
            low = level.shift_from_level_0(i, j, expected - self._settings.max_shift)
            high = level.shift_from_level_0(i, j, expected + self._settings.max_shift)
            match = search_shift(tiles[i], tiles[j], low, high)
            if match is None:
                return None
            if is_plausible(match.score, match.peak_ratio):
                match = refine_match(tiles[i], tiles[j], match)
            return {
                "shift": level.shift_to_level_0(i, j, match.shift),
                "score": match.score,
                _PEAK_RATIO_KEY: match.peak_ratio,
                "precision": match.precision / level.factor**2,
            }

        yield measure

    def stage_positions(self) -> Array:
        """Return the positions around which shifts are searched: as stated, or as they were found."""
        if self._first is not None:
            return self._first.stage_positions()
        assert self._settings.tiles.stage_positions is not None
        return self._settings.tiles.stage_positions

    def overlapping(self) -> Array:
        """Return which pairs overlap. Only those may not that are there in case the axes are swapped."""
        tiles = self._settings.tiles
        if not tiles.orientation_is_unsure:
            return np.ones(len(self._pairs), bool)
        return overlap_shapes(self.stage_positions(), tiles.shapes, self._pairs).all(1)

    def matches(self) -> list[Match]:
        """Return the match of each pair. Where nothing was found, it is the expected shift with score 0."""
        matches = [
            Match(shift, score=0, peak_ratio=1, precision=np.ones(len(shift)))
            for shift in pair_shifts(self.stage_positions(), self._pairs)
        ]
        for index, record in self.records():
            matches[index] = Match(
                record["shift"], record["score"], record[_PEAK_RATIO_KEY], record["precision"]
            )
        return matches


class SolvePositions(Stage):
    """Places all tiles at once, in a single block.

    Its record has, for each tile, the `stage` position, the solved `positions` and the number of its group
    of linked tiles (`groups`). For each pair it has the `status`, the measured `shifts` and the `scores`.
    """

    def __init__(self, settings: RegistrationSettings, match_pairs: MatchPairs | None) -> None:
        super().__init__(name="solve", grid=Grid.items(1))
        self._settings = settings
        self._match_pairs = match_pairs  # None if no tiles overlap

    def recipe(self) -> dict[str, Any]:
        is_first_stage = self._match_pairs is None
        return self._settings.recipe() if is_first_stage else {}

    def memory(self) -> int:
        return _BYTES_PER_LINK * (len(self._settings.pairs) + 1)

    def setup(self) -> Iterator[BlockFunction]:
        from volproc.algorithms.stitching.solve import connected_groups, solve_positions

        tiles = self._settings.tiles
        pairs = self._settings.pairs

        def solve(block: Block) -> BlockRecord:
            stage_positions = tiles.stage_positions
            matches = []
            if self._match_pairs is not None:
                stage_positions = self._match_pairs.stage_positions()
                matches = self._match_pairs.matches()
            assert stage_positions is not None
            positions, status = solve_positions(
                stage_positions, tiles.shapes, pairs, matches, self._settings.tolerance
            )
            return {
                "stage": stage_positions,
                "positions": positions,
                "groups": connected_groups(len(tiles), pairs[status == KEPT]),
                "status": status,
                "shifts": np.array([match.shift for match in matches], float).reshape(-1, tiles.ndim),
                "scores": np.array([match.score for match in matches], float),
            }

        yield solve

    def result(self) -> BlockRecord:
        """Return the record of the finished stage."""
        record = self.record(0)
        assert record is not None
        return record
