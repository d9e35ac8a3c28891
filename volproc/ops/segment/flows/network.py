"""The stage that sends each tile of the volume through the network once."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.flows.tiling import TileBlock
from volproc.graph.block import Block, read_region
from volproc.graph.opening import open
from volproc.graph.stage import BlockFunction, Stage
from volproc.ops.segment.flows.blending import blend_tiles
from volproc.ops.segment.flows.job import FlowReader, NetworkJob, TileChoice
from volproc.ops.segment.flows.shares import ShareStore
from volproc.ops.segment.models.cellpose.model import LoadedCellpose
from volproc.ops.segment.predict import (
    GatherStatistics,
    choose_workers,
    needs_own_count,
    read_statistics,
    store_statistics,
)
from volproc.storage.reader import Reader

NAME = "network"
# The key of the recipe that says how the shares are stored. As it begins with "storage", `on_change="keep"`
# refuses to keep blocks across a change of it.
STORAGE_KEY = "storage of flows"
_SHARES = "shares"

BlockInput = tuple[TileChoice, NDArray[np.float32] | None]  # no image if no tile is chosen


def network_stages(
    job: NetworkJob, needs: str | None, keeps_background: bool
) -> tuple[list[Stage], RunNetwork]:
    """Return the stage that counts intensities, if the model needs one, and the stage of the network."""
    if not needs_own_count(job.segmenter):
        return [], RunNetwork(job, None, needs, keeps_background)
    # Neither stage depends on the user's block, so that a new one does not run the network again.
    gather = GatherStatistics.on_default_grid(job.segmenter)
    return [gather], RunNetwork(job, gather, needs, keeps_background)


class RunNetwork(Stage):
    """Stores each block's share of the flows. Its grid is that of `shares.ShareStore`, not the source's."""

    reads_anywhere = True
    reuses_arrays = False
    uses_threads = True

    def __init__(
        self, job: NetworkJob, gather: GatherStatistics | None, needs: str | None, keeps_background: bool
    ) -> None:
        self._job = job
        self._gather = gather
        self._store = ShareStore(job, keeps_background)
        super().__init__(
            name=NAME,
            grid=self._store.grid(),
            inputs=[job.segmenter.source],
            intermediates={_SHARES: self._store.meta()},
            intermediate_chunks=self._store.chunks,
        )
        choose_workers(self, job.model, needs)
        self._mask = job.segmenter.open_mask()
        # One thread reads, so that the user's preprocessing never runs twice at once.
        self._reading = ThreadPoolExecutor(1)
        self._read_ahead: WeakKeyDictionary[Block, Future[BlockInput]] = WeakKeyDictionary()

    def recipe(self) -> dict[str, Any]:
        return self._job.recipe() | {STORAGE_KEY: self._store.recipe()}

    def detail(self) -> str:
        pixels_per_voxel = self._job.layout.pixels / np.prod(self._job.settings.shape, dtype=float)
        return f"{self._job.model}, {pixels_per_voxel:.3g} pixels a voxel"

    def memory(self) -> int:
        return self._job.memory()

    def disk(self) -> int:
        return self._store.disk()

    def prepare(self) -> None:
        super().prepare()
        store_statistics(self.folder, self._job.segmenter, self._gather)
        if self._mask:
            spans = [[part.span for part in parts] for parts in self._job.layout.parts]
            self._mask.survey(self.grid, self.folder, self._job.mask_spans(spans))

    def read_ahead(self, block: Block) -> None:
        # The block function waits for the result, so that a time limit covers the preprocessing too.
        self._read_ahead[block] = self._reading.submit(self._read_input, block.index)

    def setup(self) -> Iterator[BlockFunction]:
        with self._job.segmenter.load_model(read_statistics(self.folder), self.may_use_gpu) as loaded:
            assert isinstance(loaded, LoadedCellpose)
            flips = self._job.settings.tiles.augment

            def run_network(block: Block) -> None:
                reading = self._read_ahead.pop(block, None)
                choice, image = self._read_input(block.index) if reading is None else reading.result()
                if image is None:
                    return
                tiles = self._tiles(block.index)
                share = blend_tiles(
                    loaded.network, image, tiles, choice, self._store.share_shape, flips=flips
                )
                # Packing is left to the thread that writes, so that the next block can begin at once.
                block.defer(lambda: block.write(self.intermediate(_SHARES), self._store.pack(share, tiles)))

            yield run_network

    def flow_reader(self) -> FlowReader:
        """Return a reader of the flows on the source's grid, for a later stage of the run."""
        return self._flow_reader(self.reader(self.intermediate(_SHARES)))

    def stored_flow_reader(self, folder: Path) -> FlowReader:
        """Return a reader of the flows that a finished run has left in this stage's `folder`."""
        return self._flow_reader(open(folder / f"{_SHARES}.zarr").reader())

    def _flow_reader(self, reader: Reader) -> FlowReader:
        return self._job.on_source_grid(
            lambda time, box: self._store.read(partial(read_region, reader, time), box)
        )

    def _tiles(self, index: int) -> TileBlock:
        _, *cell = self.grid.cell(index)
        return self._job.layout.block((0, *cell)[-3:])

    def _read_input(self, index: int) -> BlockInput:
        time = self.grid.cell(index)[0]
        tiles = self._tiles(index)
        choice = self._job.choose_tiles(tiles, self._mask, time)
        if not any(chosen.any() for chosen in choice.values()):
            return choice, None
        return choice, self._read_image(time, tiles.box)

    @cached_property
    def _read_image(self) -> FlowReader:
        return self._job.image_reader(read_statistics(self.folder))
