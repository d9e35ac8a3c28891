"""The stage "orientation", which finds how the axes of the microscope's stage lie against the camera's."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from volproc.algorithms.stitching.confidence import certainty
from volproc.algorithms.stitching.overlaps import overlap_shapes, pair_shifts
from volproc.algorithms.stitching.sampling import Array
from volproc.graph.block import Block
from volproc.graph.grid import Grid
from volproc.graph.stage import BlockFunction, Stage
from volproc.ledger import BlockRecord
from volproc.ops.stitch.settings import RegistrationSettings

# The options flip and swap of `open_tiles`. Where several fit equally well, the first one wins.
_ORIENTATIONS = [(flip, swap) for swap in (False, True) for flip in ("", "x", "y", "xy")]
_SAMPLED_PAIRS = 12  # along each of y and x


def sampled_neighbours(settings: RegistrationSettings) -> Array:
    """Return some pairs that lie side by side along y, and some along x."""
    tiles = settings.tiles
    distances = np.abs(pair_shifts(tiles.positions, settings.pairs))[:, -2:]
    samples = []
    for along, across in (distances.T, distances.T[::-1]):
        side_by_side = across < along / 2
        step = np.median(along[side_by_side]) if side_by_side.any() else 0
        is_neighbour = side_by_side & (along < 1.5 * step)
        pairs = settings.pairs[is_neighbour]
        samples.append(pairs[np.linspace(0, len(pairs) - 1, min(len(pairs), _SAMPLED_PAIRS)).astype(int)])
    return np.concatenate(samples)


class FindOrientation(Stage):
    """Searches a sample of neighbours in each orientation.

    A block's record has, for each orientation, the `scores` of its match if that is distinct, and else 0. It
    also says in which orientations the pair lies `as_stated`.
    """

    reads_anywhere = True

    def __init__(self, settings: RegistrationSettings, pairs: Array) -> None:
        super().__init__(name="orientation", grid=Grid.items(len(pairs)))
        self._settings = settings
        self._pairs = pairs

    def recipe(self) -> dict[str, Any]:
        return self._settings.recipe()

    def memory(self) -> int:
        return self._settings.memory_for_a_pair()

    def setup(self) -> Iterator[BlockFunction]:
        from volproc.algorithms.stitching.pairs import search_shift

        settings = self._settings
        tiles = settings.lazy_tiles()
        candidates = [settings.tiles.reoriented(flip, swap) for flip, swap in _ORIENTATIONS]

        def score(pair: Array, positions: Array) -> float:
            if not overlap_shapes(positions, settings.tiles.shapes, pair[None]).all():
                return 0
            i, j = pair
            shift = positions[j] - positions[i]
            low = settings.level.shift_from_level_0(i, j, shift - settings.max_shift)
            high = settings.level.shift_from_level_0(i, j, shift + settings.max_shift)
            match = search_shift(tiles[i], tiles[j], low, high)
            return match.score if match is not None and certainty(match.score, match.peak_ratio) > 0 else 0

        def measure(block: Block) -> BlockRecord:
            pair = self._pairs[block.index]
            shifts = np.array([positions[pair[1]] - positions[pair[0]] for positions in candidates])
            # A flip across the pair hardly changes its shift, and needs no search of its own.
            are_alike = (np.abs(shifts[:, None] - shifts) <= settings.max_shift / 2).all(2)
            first_alike = are_alike.argmax(1)
            scores = {first: score(pair, candidates[first]) for first in set(first_alike)}
            return {
                "scores": np.array([scores[first] for first in first_alike], float),
                "as_stated": are_alike[0],
            }

        yield measure

    def orientation(self) -> tuple[str, bool]:
        """Return the flip and the swap that fit clearly best. Those are none, unless the overlaps insist."""
        records = [record for _, record in self.records()]
        scores = np.array([record["scores"] for record in records])
        best = int(scores.sum(0).argmax())
        differs = ~np.array([record["as_stated"][best] for record in records])
        stated, found = scores[differs, 0], scores[differs, best]
        # One pair may match by chance, so it decides only if there is no other.
        is_borne_out = np.count_nonzero(found) >= min(2, len(found))
        return _ORIENTATIONS[best if is_borne_out and found.sum() > 1.5 * stated.sum() else 0]

    def stage_positions(self) -> Array:
        """Return the stage positions in the orientation that was found."""
        return self._settings.tiles.reoriented(*self.orientation())

    def findings(self) -> list[str]:
        flip, swap = self.orientation()
        options = []
        if flip:
            options.append(f'flip="{flip}"')
        if swap:
            options.append("swap=True")
        if not options:
            return []
        return [
            "the overlaps show that the stage's axes are flipped or swapped against the camera's, so the "
            f"tiles are placed as with {' and '.join(options)}"
        ]
