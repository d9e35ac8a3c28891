"""What the network has to do for one volume: its tiles, its input, and the way back from its scale."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.boxes import Box
from volproc.algorithms.flows.resizing import Resizer
from volproc.algorithms.flows.tiling import TileBlock, TileLayout
from volproc.ops.mask import Mask, Spans
from volproc.ops.segment.models.cellpose.model import Cellpose
from volproc.ops.segment.models.statistics import Statistics
from volproc.ops.segment.segmenter import Segmenter

# From a time point and a box to a new array of flows. Here, as in `algorithms.flows`, boxes have three axes.
FlowReader = Callable[[int, Box], NDArray[np.float32]]
TileChoice = dict[int, NDArray[np.bool_]]  # for each view of a block: whether each tile is to be computed

# For the inputs and the shares of two blocks: one is computed while another is read or written.
_BLOCK_BYTES = 3_600_000_000
_FLOAT_BYTES = 4


def in_3d(box: Box) -> Box:
    """Return a box of an image as that of a volume with one plane. A box of a volume stays as it is."""
    return (slice(0, 1), *box)[-3:]


class NetworkJob:
    """The work of a segmenter's Cellpose network on the segmenter's source."""

    def __init__(self, segmenter: Segmenter) -> None:
        assert isinstance(segmenter.model, Cellpose)
        meta = segmenter.source.meta
        self.segmenter = segmenter
        self.model = segmenter.model
        self.ndim = len(meta.spatial_shape)
        self.settings = self.model.two_steps(meta.spatial_shape, meta.voxel_size)
        self.channels = 4 if self.settings.masks.do_3D else 3  # of the flows
        # An object that reaches into the mask needs the flows of all its voxels.
        self._mask_reach = (0, *self.model.object_size(meta.voxel_size))[-3:]

    @cached_property
    def layout(self) -> TileLayout:
        settings = self.settings
        max_voxels = _BLOCK_BYTES // self._bytes_per_voxel
        return TileLayout(settings.network_shape, settings.tiles, settings.masks.do_3D, max_voxels)

    @cached_property
    def to_network(self) -> Resizer:
        return Resizer(self.settings.shape, self.settings.network_shape)

    @cached_property
    def to_source(self) -> Resizer:
        return Resizer(self.settings.network_shape, self.settings.shape)

    def recipe(self) -> dict[str, Any]:
        """Return all that decides the flows, besides the source and the layout."""
        segmenter = self.segmenter
        recipe = self.network_recipe() | segmenter.patch_recipe() | segmenter.statistics_recipe()
        if segmenter.preprocess:
            recipe["halo of preprocess"] = segmenter.halo
        return recipe

    def network_recipe(self) -> dict[str, Any]:
        """Return the model's part of `recipe`."""
        return self.model.input_recipe() | {"use_bfloat16": self.model.options.get("use_bfloat16")}

    def layout_recipe(self) -> dict[str, Any]:
        """Return all that decides the tiles."""
        settings = self.settings
        return {"shape": settings.network_shape, "do_3D": settings.masks.do_3D, "tiles": vars(settings.tiles)}

    def memory(self) -> int:
        """Return an estimate of the bytes that a worker needs, with its network."""
        return self.model.network_memory() + self._bytes_per_voxel * int(np.prod(self.layout.block_shape))

    def image_reader(self, statistics: Statistics) -> FlowReader:
        """Return a function that reads a box of the network's input: preprocessed, scaled and resized."""
        read_core = self.segmenter.core_reader()

        def read_scaled(time: int, box: Box) -> NDArray[np.float32]:
            patch = read_core(time, box[-self.ndim :])
            scaled = self.model.scaled(patch, statistics)[(..., *patch.core_box())]
            return scaled if self.ndim == 3 else scaled[:, None]

        return lambda time, box: self.to_network.read(partial(read_scaled, time), box)

    def on_source_grid(self, read: FlowReader) -> FlowReader:
        """Turn a reader of flows at the network's scale into one of flows on the source's grid."""
        return lambda time, box: self.to_source.read(partial(read, time), box)

    def choose_tiles(self, block: TileBlock, mask: Mask | None, time: int) -> TileChoice:
        """Return the tiles of a block that lie within one diameter of the mask."""
        choice = {}
        for view in block.views:
            spans = block.tile_spans(view)
            counts = tuple(map(len, spans))
            if mask is None:
                choice[view] = np.ones(counts, bool)
            else:
                choice[view] = mask.any_inside(time, self.mask_spans(spans)).reshape(counts)
        return choice

    def mask_spans(self, spans: Spans) -> Spans:
        """Turn spans of the network's voxels into those of the source in which the mask matters to them."""
        widened = []
        for axis, reach in enumerate(self._mask_reach):
            in_source = [self.to_network.source_span(axis, span) for span in spans[axis]]
            widened.append([slice(max(span.start - reach, 0), span.stop + reach) for span in in_source])
        return widened[-self.ndim :]

    @property
    def _bytes_per_voxel(self) -> int:
        return 2 * _FLOAT_BYTES * (self.model.weights.facts.channels + self.channels)
