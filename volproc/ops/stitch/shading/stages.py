"""The stages that measure shading before a fusion: "brightness" and "shading"."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from volproc.algorithms.stitching.blending import blend_tiles
from volproc.algorithms.stitching.overlaps import overlap_shapes, overlapping_pairs
from volproc.algorithms.stitching.sampling import Array
from volproc.algorithms.stitching.shading import (
    DEGREE,
    Cells,
    cell_statistics,
    cell_sums,
    fit_field,
    mismatch,
    tile_coordinates,
)
from volproc.algorithms.stitching.warping import as_3d
from volproc.graph.block import Block
from volproc.graph.grid import Grid
from volproc.graph.stage import BlockFunction, Stage
from volproc.ledger import BlockRecord
from volproc.ops.stitch.mosaic import Mosaic
from volproc.ops.stitch.shading.correction import Corrector, Shading
from volproc.ops.stitch.tiles import TileReader
from volproc.storage.meta import Meta
from volproc.storage.zarr_n5.image_output import ImageOutput

FIELD_TABLE = "flat"  # the picture of the field that is kept with the output
_PICTURE_PIXELS = 96  # along its longer side

_MOST_PAIRS = 160
_MOST_PARTNERS = 200  # of the average tile
_CELLS = 12  # along each side of an overlap, at most
_MIN_CELL_WIDTH = 4  # voxels
_SLABS = 4  # of a 3D overlap are read, spread along z
_SLAB_DEPTH = 4
_PIECE_VOXELS = 2**20  # are compared at once, over all channels
_BYTES_PER_VOXEL = 100


def sampled_pairs(mosaic: Mosaic) -> Array:
    """Return the pairs of tiles whose overlaps are compared. Of very many, these are a sample."""
    pairs = overlapping_pairs(mosaic.begin, mosaic.end, _MOST_PARTNERS * len(mosaic.tiles))
    if pairs is None or len(pairs) == 0:
        return np.empty((0, 2), int)
    areas = overlap_shapes(mosaic.begin, mosaic.end - mosaic.begin, pairs)[:, -2:].prod(1)
    if len(pairs) <= _MOST_PAIRS:
        return pairs
    larger = pairs[areas >= areas.mean() / 2]  # no corners
    return larger[np.sort(np.random.default_rng(0).permutation(len(larger))[:_MOST_PAIRS])]


class CompareOverlaps(Stage):
    """Measures the cells of each overlap, at the first time point. A block's record holds `Cells`."""

    reads_anywhere = True

    def __init__(self, shading: Shading, mosaic: Mosaic, pairs: Array, recipe: dict[str, Any]) -> None:
        super().__init__(name="brightness", grid=Grid.items(len(pairs)))
        self._shading = shading
        self._mosaic = mosaic
        self._pairs = pairs
        self._recipe = recipe

    def recipe(self) -> dict[str, Any]:
        return self._recipe

    def memory(self) -> int:
        return _PIECE_VOXELS * _BYTES_PER_VOXEL

    def setup(self) -> Iterator[BlockFunction]:
        reader = TileReader(self._shading.level.volumes)
        corrector = Corrector(self._shading)
        meta = self._mosaic.meta
        saturated = np.iinfo(meta.dtype).max if meta.dtype.kind in "iu" else np.inf

        def read_with_validity(tile: int, begin: Array, end: Array) -> Array:
            """Return a box with one more channel, which is 1 where the voxels can be compared."""
            raw = reader.read(tile, 0, begin, end)
            is_valid = (np.isfinite(raw) & (raw < saturated)).all(0, keepdims=True)
            return np.concatenate([np.where(is_valid, corrector.without_dark(raw, begin), 0), is_valid])

        def placed(tile: int, begin: Array, end: Array) -> Array:
            """Return a box of the fused volume as one tile shows it, with a z axis."""
            voxels = np.zeros((meta.n_channels + 1, *(end - begin)), corrector.float_type)
            source = (self._mosaic.tiles[tile], partial(read_with_validity, tile))
            blend_tiles([source], begin, voxels, "feather", labels=False)
            return as_3d(voxels, 1)

        def compare(block: Block) -> BlockRecord:
            pair = self._pairs[block.index]
            begin = self._mosaic.begin[pair].max(0)
            end = self._mosaic.end[pair].min(0)
            edges = [_cell_edges(begin[axis], end[axis]) for axis in (-2, -1)]
            sums = np.zeros((6, meta.n_channels, len(edges[0]) - 1, len(edges[1]) - 1))
            for piece_begin, piece_end, rows in _pieces(begin, end, edges, meta.n_channels):
                a, b = (placed(tile, piece_begin, piece_end) for tile in pair)
                is_valid = np.minimum(a[-1], b[-1]) > 0.999
                starts = [edges[0][rows] - piece_begin[-2], edges[1][:-1] - piece_begin[-1]]
                sums[:, :, rows] += cell_sums(a[:-1], b[:-1], is_valid, starts)

            centres = np.array(list(itertools.product(*((each[:-1] + each[1:] - 1) / 2 for each in edges))))
            in_tiles = np.stack([centres - self._mosaic.tiles[tile].position[-2:] for tile in pair], 1)
            points = tile_coordinates(in_tiles, self._shading.plane_shape)
            return vars(Cells(np.tile(pair, (len(points), 1)), points, *cell_statistics(sums)))

        yield compare

    def cells(self) -> Cells:
        """Return the cells of all overlaps."""
        return Cells.joined([Cells(**record) for _, record in self.records()])


def _cell_edges(begin: int, end: int) -> Array:
    count = np.clip((end - begin) // _MIN_CELL_WIDTH, 1, _CELLS)
    return np.linspace(begin, end, count + 1).round().astype(int)


def _pieces(
    begin: Array, end: Array, edges: list[Array], channels: int
) -> Iterator[tuple[Array, Array, Array]]:
    """Yield the boxes in which an overlap is read, each with the rows of cells that it covers."""
    z_ranges: list[list[int]] = [[]]
    if len(begin) == 3:
        parts = np.array_split(np.arange(begin[0], end[0]), min(_SLABS, end[0] - begin[0]))
        slabs = [part[max(len(part) - _SLAB_DEPTH, 0) // 2 :][:_SLAB_DEPTH] for part in parts]
        z_ranges = [[slab[0], slab[-1] + 1] for slab in slabs]
    voxels = (end - begin)[-2:].prod() * channels * (_SLAB_DEPTH if len(begin) == 3 else 1)
    all_rows = np.arange(len(edges[0]) - 1)
    for z_range in z_ranges:
        for rows in np.array_split(all_rows, min(-(-voxels // _PIECE_VOXELS), len(all_rows))):
            piece_begin = np.array([*z_range[:1], edges[0][rows[0]], begin[-1]])
            piece_end = np.array([*z_range[1:], edges[0][rows[-1] + 1], end[-1]])
            yield piece_begin, piece_end, rows


class FitFields(Stage):
    """Estimates the field of each channel, in a single block.

    Its record has their `coefficients`, and says for each channel whether it `is_known`.
    """

    def __init__(self, shading: Shading, overlaps: CompareOverlaps) -> None:
        super().__init__(name="shading", grid=Grid.items(1))
        self._shading = shading
        self._overlaps = overlaps

    def recipe(self) -> dict[str, Any]:
        return {}

    def setup(self) -> Iterator[BlockFunction]:
        tiles = self._shading.tiles
        extent = (tiles.shapes[0] * tiles.voxel_size)[-2:]

        def fit(block: Block) -> BlockRecord:
            cells = self._overlaps.cells()
            fields = [fit_field(cells, channel, extent) for channel in range(tiles.meta.n_channels)]
            flat = np.zeros((DEGREE + 1, DEGREE + 1))
            return {
                "coefficients": np.array([flat if field is None else field for field in fields]),
                "is_known": np.array([field is not None for field in fields]),
            }

        yield fit

    def result(self) -> BlockRecord:
        """Return the record of the finished stage."""
        record = self.record(0)
        assert record is not None
        return record


def publish(
    shading: Shading, overlaps: CompareOverlaps | None, fields: FitFields | None, output: ImageOutput
) -> list[str]:
    """Keep a picture of each channel's field with the output, and return a finding for each."""
    meta = shading.tiles.meta
    fitted = {} if fields is None else fields.result()
    corrector = Corrector(shading, fitted.get("coefficients"))
    shape = shading.plane_shape
    counts = np.maximum(np.round(shape * min(_PICTURE_PIXELS / shape.max(), 1)), 1).astype(int)
    picture = corrector.flat_at(*map(np.linspace, (0, 0), shape - 1, counts))
    picture = np.broadcast_to(picture, (meta.n_channels, *counts))
    output.write_table(FIELD_TABLE, np.array(picture, np.float32))

    findings = [
        f"the field goes from {field.min():.2f} to {field.max():.2f}" if np.ptp(field) else "none was found"
        for field in picture
    ]
    for channel in np.flatnonzero(np.logical_not(fitted.get("is_known", []))):
        findings[channel] = "not corrected, since the overlaps hold too little light"
    if overlaps is not None:
        cells = overlaps.cells()
        voxels = ((cells.points + 1) * shape - 1) / 2
        in_picture = (
            (voxels * (counts - 1) / np.maximum(shape - 1, 1)).round().astype(int).clip(0, counts - 1)
        )
        field_at_cells = np.moveaxis(picture[:, in_picture[..., 0], in_picture[..., 1]], 0, -1)
        changes = zip(mismatch(cells.means), mismatch(cells.means / field_at_cells), strict=True)
        for channel, (before, after) in enumerate(changes):
            findings[channel] += f"; the mismatch in overlaps is {before:.1%} before and {after:.1%} after"
    return [f"shading{_of_channel(meta, channel)}: {finding}" for channel, finding in enumerate(findings)]


def _of_channel(meta: Meta, channel: int) -> str:
    if meta.n_channels == 1:
        return ""
    label = meta.channels[channel].get("label") if meta.channels else None
    return f" of channel {label or channel}"
