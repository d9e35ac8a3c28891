"""Sending the tiles of a block through the network, and adding up their weighted results.

The image and the sum stay on the network's device, and nothing waits for the device until the block is done.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.boxes import box_within
from volproc.algorithms.flows.tiling import TileBlock
from volproc.errors import VolprocError
from volproc.ops.segment.flows.job import TileChoice
from volproc.ops.segment.models.cellpose.network import Network

# A share holds by how much cellprob exceeds this, in each view. So a tile that is left out is background.
SKIPPED_CELLPROB = -10.0


def blend_tiles(
    network: Network,
    image: NDArray[np.float32],
    block: TileBlock,
    choice: TileChoice,
    shape: tuple[int, ...],
    *,
    flips: bool,
) -> NDArray[np.float32]:
    """Return the share of the flows that the chosen tiles give, in an array of this `shape`.

    `image` covers the block's box. The share begins there too, and `shape` may be larger.
    """
    import torch

    with torch.inference_mode(), network.explaining_memory():
        on_device = torch.from_numpy(image).to(network.device)
        share = torch.zeros(shape, dtype=torch.float32, device=network.device)
        for view, chosen in choice.items():
            planes = _Planes(block, view, network, flips)
            tiles = planes.tiles(chosen)
            while batch := list(itertools.islice(tiles, network.batch_size)):
                results = network.forward(planes.cut(on_device, batch))
                planes.add(results, batch, share)
        if not share.sum().isfinite():
            raise VolprocError(f"the network on {network.device} returned values that are not numbers")
        return share.cpu().numpy()


Tile = tuple[int, int, int]  # its plane in the block's box, and its row and column among the axes' tiles


class _Planes:
    """One view of a block: the planes across one axis. The two other axes are their rows and columns."""

    def __init__(self, block: TileBlock, view: int, network: Network, flips: bool) -> None:
        import torch

        self._view = view
        self._network = network
        self._flips = flips
        self._across = block.parts[view]
        self._axes = [axis for axis in range(3) if axis != view]
        self._rows, self._columns = (block.parts[axis] for axis in self._axes)
        self._row_weights, self._column_weights = (
            torch.from_numpy(part.axis.weights[part.tiles.start : part.tiles.stop]).to(network.device)
            for part in (self._rows, self._columns)
        )

    def tiles(self, chosen: NDArray[np.bool_]) -> Iterator[Tile]:
        """Yield the chosen tiles. Their order is fixed, so that the sum does not depend on the batches."""
        first_plane = self._across.planes.start - self._across.span.start
        for row, column, plane in np.argwhere(np.moveaxis(chosen, self._view, -1)).tolist():
            yield first_plane + plane, self._rows.tiles[row], self._columns.tiles[column]

    def cut(self, image: Any, tiles: list[Tile]) -> Any:
        """Return a batch for the network. Beyond the volume, it is 0."""
        channels = self._network.input_channels(len(image))
        batch = image.new_zeros((len(tiles), channels, self._rows.axis.size, self._columns.axis.size))
        for pixels, tile in zip(batch, tiles, strict=True):
            in_block, in_tile = self._place(image, tile)
            pixels[(slice(len(image)), *in_tile)] = in_block
            if flipped := self._flipped_axes(tile):
                pixels[...] = pixels.flip(flipped)
        return batch

    def add(self, results: Any, tiles: list[Tile], share: Any) -> None:
        """Add the network's weighted results for a batch to `share`."""
        # The directions of a plane go to those of the volume. Without dz, each channel comes one earlier.
        channels = [axis - (4 - len(share)) for axis in (*self._axes, 3)]
        for result, tile in zip(results, tiles, strict=True):
            if flipped := self._flipped_axes(tile):
                result = result.flip(flipped)
                for axis in flipped:
                    result[axis - 1] *= -1
            _, row, column = tile
            in_block, (rows, columns) = self._place(share, tile)
            row_weights = self._row_weights[row - self._rows.tiles.start, rows]
            column_weights = self._column_weights[column - self._columns.tiles.start, columns]
            weights = row_weights[:, None] * column_weights
            dy, dx, cellprob = result[:, rows, columns]
            for channel, values in zip(channels, (dy, dx, cellprob - SKIPPED_CELLPROB), strict=True):
                in_block[channel] += values * weights

    def _place(self, array: Any, tile: Tile) -> tuple[Any, tuple[slice, slice]]:
        """Return a tile's part of an array that covers the block, and where that part lies in the tile."""
        plane, row, column = tile
        row_axis, column_axis = self._rows.axis, self._columns.axis
        spans = row_axis.tile_span(row), column_axis.tile_span(column)
        in_plane = box_within(spans, (self._rows.span, self._columns.span))
        in_block = array.select(1 + self._view, plane)[(slice(None), *in_plane)]
        return in_block, (row_axis.within_tile(row), column_axis.within_tile(column))

    def _flipped_axes(self, tile: Tile) -> list[int]:
        """Return the axes of a tile, after its channels, that Cellpose's `augment` flips."""
        _, row, column = tile
        return [axis for axis, number in ((1, column), (2, row)) if self._flips and number % 2]
