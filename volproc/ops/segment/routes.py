"""The ways from a source to fragments. `choose_route` picks one for a segmentation.

| Route | For | Stages after the statistics |
|---|---|---|
| `ByBlocks` | Any model, which labels each block with its halo | predict |
| `ByAffinities` | `MutexWatershed`, which stores affinities in place of slabs | predict |
| `ByNetwork` | Cellpose in two steps | network, (extents,) follow |
| `ByFlows` | `FollowFlows`, whose source holds the flows | (extents,) follow |

A route also labels single patches in the calling process, as its stages would, for a preview or an audit.
"""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from volproc.algorithms.flows.following import MaskOptions
from volproc.errors import InputError
from volproc.graph.grid import Grid
from volproc.graph.stage import Stage
from volproc.ops.segment.flows import follow, network
from volproc.ops.segment.flows.follow import Extents, Follow, Following, SeedRules, stored_extents
from volproc.ops.segment.flows.job import FlowReader, NetworkJob
from volproc.ops.segment.flows.live import LiveFlows
from volproc.ops.segment.flows.model import FollowFlows, flows_in
from volproc.ops.segment.flows.shares import precision_for
from volproc.ops.segment.fragment_store import FragmentStore
from volproc.ops.segment.merging import MergeRules
from volproc.ops.segment.models.base import LabelFunction
from volproc.ops.segment.models.cellpose.model import Cellpose, LoadedCellpose
from volproc.ops.segment.models.statistics import Statistics
from volproc.ops.segment.mutex.model import MutexWatershed
from volproc.ops.segment.mutex.stage import MutexFragments
from volproc.ops.segment.predict import GatherStatistics, Predict, needs_own_count
from volproc.ops.segment.segmenter import Segmenter
from volproc.storage.manifest import Recipe

Folders = Mapping[str, Path]  # by name, the folders of those stages that a finished run has left


def choose_route(segmenter: Segmenter, earlier: Recipe) -> Route:
    """Return the route for a segmenter's model. `earlier` is the recipe by which the output was begun."""
    model = segmenter.model
    if isinstance(model, FollowFlows):
        return ByFlows(segmenter)
    if isinstance(model, MutexWatershed):
        return ByAffinities(segmenter)
    if not isinstance(model, Cellpose):
        return ByBlocks(segmenter)

    began_by_blocks = earlier.get("predict", {}).get("model") == "cellpose"
    notes = []
    if model.method is None and began_by_blocks:
        notes.append(
            "this output was begun with Cellpose on each block, and goes on so; "
            'overwrite=True makes it anew, with method="flows" if its options allow'
        )
    elif model.method != "blocks":
        job = NetworkJob(segmenter)
        obstacle = job.settings.obstacle
        if obstacle is None:
            return ByNetwork(job, earlier)
        if model.method == "flows":
            raise InputError(
                f'method="flows" cannot honour {obstacle}; leave that out, or use method="blocks"'
            )
        notes.append(
            f'method="flows" cannot honour {obstacle}, so Cellpose runs on each block, and blocks may show'
        )
    if began_by_blocks:
        segmenter = copy.copy(segmenter)
        segmenter.model = model.continuing(earlier["predict"])
    return ByBlocks(segmenter, notes)


class Route(ABC):
    """Makes the stages that turn a segmenter's source into fragments.

    In the calling process, `load` does what is slow, and `label_function` finishes the work. Routes with the
    same `load_recipe` can share what one of them has loaded.
    """

    # True if the labels in a patch's core are exact, and each object there is labelled whole.
    finds_whole_objects = False

    def __init__(self, segmenter: Segmenter, notes: list[str] | None = None) -> None:
        self.segmenter = segmenter
        self.notes = notes or []  # for the user

    @abstractmethod
    def stages(self, grid: Grid, needs: str | None) -> tuple[list[Stage], FragmentStore]:
        """Return the stages, and the store that the last one fills. `needs` is for the one with the model."""

    @abstractmethod
    def load(self, statistics: Callable[[], Statistics], folders: Folders) -> AbstractContextManager[Any]:
        """Return a context that holds what `label_function` needs. `statistics` is called only if needed."""

    @abstractmethod
    def label_function(self, loaded: Any, folders: Folders) -> LabelFunction:
        """Return the function that labels a patch. It does not clear labels outside the mask."""

    def load_recipe(self) -> dict[str, Any]:
        """Return the settings of the model that decide what `load` gives."""
        return self.segmenter.model.recipe()

    def merge_rules(self) -> MergeRules:
        return self.segmenter.merge_rules()

    def labelled_halo(self) -> tuple[int, ...]:
        """Return how far beyond a patch's core its objects are labelled."""
        return self.segmenter.halo

    def network_cost(self, loaded: Any) -> tuple[float, int]:
        """Return the seconds and the bytes that a stage for the network would take, without a mask."""
        return 0.0, 0


class ByBlocks(Route):
    def stages(self, grid: Grid, needs: str | None) -> tuple[list[Stage], FragmentStore]:
        gather = GatherStatistics(self.segmenter, grid) if needs_own_count(self.segmenter) else None
        predict = Predict(self.segmenter, grid, gather, needs)
        return [stage for stage in (gather, predict) if stage is not None], predict.store

    def load(self, statistics: Callable[[], Statistics], folders: Folders) -> AbstractContextManager[Any]:
        return self.segmenter.load_model(statistics())

    def label_function(self, loaded: Any, folders: Folders) -> LabelFunction:
        return loaded


class ByAffinities(ByBlocks):
    def __init__(self, segmenter: Segmenter) -> None:
        super().__init__(segmenter)
        dtype = segmenter.source.dtype
        if dtype.kind in "iu" and dtype != "uint8" and not segmenter.preprocess:
            raise InputError(
                f"affinities are floats or uint8, but {segmenter.source} is {dtype}; "
                "scale it from 0 to 1 with preprocess="
            )

    def stages(self, grid: Grid, needs: str | None) -> tuple[list[Stage], FragmentStore]:
        predict = MutexFragments(self.segmenter, grid, None, needs)
        return [predict], predict.store


class _ByFollowing(Route):
    """Base of the routes that follow flows. Their `load` gives a reader of the flows."""

    finds_whole_objects = True

    def __init__(self, segmenter: Segmenter, options: MaskOptions) -> None:
        super().__init__(segmenter)
        self.following = Following(segmenter.source.meta.spatial_shape, segmenter.halo, options)

    def merge_rules(self) -> MergeRules:
        no_slab = (1,) * len(self.segmenter.halo)
        return SeedRules(no_slab, min_size=self.following.options.min_size)

    def label_function(self, loaded: Any, folders: Folders) -> LabelFunction:
        has_extents = self.following.options.checks_whole_planes and follow.NAME in folders
        return partial(
            self.following.label, loaded, stored_extents(folders[follow.NAME]) if has_extents else None
        )

    def labelled_halo(self) -> tuple[int, ...]:
        halo = self.segmenter.halo
        return (0, *halo[1:]) if self.following.options.stitch_threshold else halo

    def _following_stages(
        self, grid: Grid, open_flows: Callable[[], FlowReader], flows_recipe: dict[str, Any]
    ) -> tuple[list[Stage], FragmentStore]:
        shared = (self.segmenter, grid, self.following, open_flows, flows_recipe)
        extents = Extents(*shared) if self.following.options.checks_whole_planes else None
        last = Follow(*shared, extents=extents)
        return [stage for stage in (extents, last) if stage is not None], last.store


class ByNetwork(_ByFollowing):
    def __init__(self, job: NetworkJob, earlier: Recipe) -> None:
        super().__init__(job.segmenter, job.settings.masks)
        self._job = job
        # Flows that are stored with their background serve any threshold, so they stay as they are.
        stored = earlier.get(network.NAME, {}).get(network.STORAGE_KEY)
        has_background = stored is not None and stored["cutoff"] is None
        needs_background = job.settings.masks.cellprob_threshold < precision_for(job).lowest_threshold
        self._keeps_background = has_background or needs_background

    def stages(self, grid: Grid, needs: str | None) -> tuple[list[Stage], FragmentStore]:
        before, run_network = network.network_stages(self._job, needs, self._keeps_background)
        following_stages, store = self._following_stages(grid, run_network.flow_reader, {})
        return [*before, run_network, *following_stages], store

    @contextmanager
    def load(self, statistics: Callable[[], Statistics], folders: Folders) -> Iterator[FlowReader]:
        if network.NAME in folders:
            _, run_network = network.network_stages(self._job, None, self._keeps_background)
            yield run_network.stored_flow_reader(folders[network.NAME])
            return
        with self.segmenter.load_model(statistics()) as loaded:
            assert isinstance(loaded, LoadedCellpose)
            yield LiveFlows(self._job, loaded)

    def load_recipe(self) -> dict[str, Any]:
        return self._job.network_recipe() | self._job.layout_recipe()

    def network_cost(self, loaded: LiveFlows) -> tuple[float, int]:
        return loaded.seconds_for_volume() * self.segmenter.source.meta.n_times, self._job.memory()


class ByFlows(_ByFollowing):
    def __init__(self, segmenter: Segmenter) -> None:
        assert isinstance(segmenter.model, FollowFlows)
        meta = segmenter.source.meta
        model = segmenter.model.for_source(segmenter.source)  # its defaults may have changed with its weights
        super().__init__(segmenter, model.mask_options(meta.spatial_shape, meta.n_channels))

    def stages(self, grid: Grid, needs: str | None) -> tuple[list[Stage], FragmentStore]:
        if needs == "gpu":
            raise InputError("needs='gpu', but FollowFlows runs on CPUs")
        segmenter = self.segmenter
        recipe = segmenter.model.recipe() | {"source": segmenter.source} | segmenter.patch_recipe()
        return self._following_stages(grid, self._flow_reader, recipe)

    @contextmanager
    def load(self, statistics: Callable[[], Statistics], folders: Folders) -> Iterator[FlowReader]:
        yield self._flow_reader()

    def _flow_reader(self) -> FlowReader:
        read_core = self.segmenter.core_reader()
        ndim = len(self.segmenter.halo)
        return lambda time, box: flows_in(read_core(time, box[-ndim:]))
