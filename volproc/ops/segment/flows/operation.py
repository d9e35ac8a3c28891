"""`flows`: write what Cellpose's network makes of a whole volume."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from volproc import checks
from volproc.algorithms.boxes import box_of
from volproc.algorithms.flows.following import smoothed
from volproc.errors import InputError
from volproc.graph.block import Block
from volproc.graph.grid import Grid
from volproc.graph.replay import as_begun
from volproc.graph.stage import BlockFunction, Stage
from volproc.graph.volume import Volume
from volproc.ops.each_image import for_each_image
from volproc.ops.mask import mask_notes
from volproc.ops.segment.flows.job import NetworkJob, in_3d
from volproc.ops.segment.flows.network import RunNetwork, network_stages
from volproc.ops.segment.model_operation import ModelOperation
from volproc.ops.segment.models.cellpose.installed import major_version
from volproc.ops.segment.models.cellpose.model import DEFAULT_MIN_SIZE, Cellpose
from volproc.ops.segment.models.cellpose.two_steps import DEFAULT_NITER
from volproc.ops.segment.segmenter import PreprocessStep, Segmenter
from volproc.ops.volume_operation import grid_for
from volproc.storage.meta import Meta
from volproc.storage.options import Storage

_CHANNEL_NAMES = ("dz", "dy", "dx", "cellprob")
_BLEND = "blend"
_LATEST_VERSION = 4
_BYTES_PER_VOXEL = 64
_BYTES_FOR_RESIZING = 2**28


@for_each_image
@as_begun
def flows(
    source: Any,
    out: str | os.PathLike[str],
    *,
    model: Cellpose,
    mask: Any = None,
    preprocess: Sequence[PreprocessStep] = (),
    halo: checks.PerAxis | None = None,
    storage: Storage | None = None,
) -> Volume:
    """Write the flows and the cell probability that Cellpose gives the whole volume.

    `segment` with the model `FollowFlows` turns them into objects. If only the objects matter, give `segment`
    the `Cellpose` model itself, which keeps the flows in far less space.

    Parameters
    ----------
    source : Volume, path or array
        The image, in 2D or 3D.
    out : str or path
        Where to write the flows.
    model : Cellpose
        The network and its options. Its `flow3D_smooth` is applied. Its `min_size`, `niter` and
        `stitch_threshold` are stored as the defaults of `FollowFlows`.
    mask : Volume, path or array, optional
        A mask of any resolution. The output is 0 where the mask is 0, and tiles far from it are skipped.
    preprocess : list, optional
        Functions, or ``(function, kwargs)`` pairs, that are applied in turn to pieces of the source.
    halo : int or sequence of int, optional
        The context that `preprocess` gets around a piece, in spatial voxels. By default it is one diameter.
    storage : Storage, optional
        The format, chunks and codec of the output.

    Returns
    -------
    Volume
        On the source's grid, the float32 channels dz, dy, dx and cellprob, in Cellpose's units. An image,
        or a volume that is segmented plane by plane, has no dz. Pass them to `run` to compute them.

    Examples
    --------
    >>> import numpy as np
    >>> import volproc as vp
    >>> flows = vp.flows(np.zeros((40, 64, 64), np.uint8), "flows.ome.zarr", model=vp.Cellpose(diameter=30))
    >>> flows.axes, flows.shape
    ('czyx', (4, 40, 64, 64))
    >>> cells = vp.segment(flows, "cells.ome.zarr", model=vp.FollowFlows(cellprob_threshold=-1))

    The run downloads the weights:

    >>> report = vp.run(cells)  # doctest: +SKIP
    """
    if not isinstance(model, Cellpose):
        raise InputError(
            f"flows come from Cellpose's network, so model must be vp.Cellpose(...), not {model!r}"
        )
    if model.method == "blocks":
        raise InputError('method="blocks" stores no flows; leave method out')
    if halo is not None and not np.any(halo):
        halo = 1  # a segmenter takes no less
    segmenter = Segmenter(source, model, halo=halo, mask=mask, preprocess=preprocess)
    obstacle = NetworkJob(segmenter).settings.obstacle
    if obstacle is not None:
        raise InputError(f"the flows of a whole volume cannot be computed with {obstacle}")
    return Flows(segmenter, out, storage).result()


@dataclass(frozen=True)
class FlowDefaults:
    """What a volume of flows tells `FollowFlows`. The names are stored in the recipe of the stage `Blend`."""

    version: int  # of Cellpose
    diameter: float = 30
    min_size: int = DEFAULT_MIN_SIZE
    niter: int = DEFAULT_NITER
    stitch_threshold: float = 0
    flow3D_smooth: Sequence[float] = (0, 0, 0)  # which the flows have had already

    @classmethod
    def for_foreign_flows(cls) -> FlowDefaults:
        """Return Cellpose's own defaults: those of the installed version, or else of the latest."""
        with contextlib.suppress(InputError):
            return cls(major_version())
        return cls(_LATEST_VERSION)


def defaults_of(volume: Volume) -> FlowDefaults:
    """Return the defaults that a volume of flows has, whether it is finished or not."""
    if isinstance(volume.operation, Flows):
        return volume.operation.defaults()
    manifest = volume.origin.open(0).manifest() if volume.operation is None else None
    if manifest is not None and manifest.operation == Flows.name and manifest.recipe:
        return FlowDefaults(**manifest.recipe[_BLEND]["defaults"])
    return FlowDefaults.for_foreign_flows()


class Flows(ModelOperation):
    """The operation behind `flows`."""

    name = "flows"

    def grid(self) -> Grid:
        return grid_for(self.segmenter.source, self.output, None)

    def defaults(self) -> FlowDefaults:
        """Return what the output tells `FollowFlows`."""
        job = NetworkJob(self.segmenter)
        masks = job.settings.masks
        diameter = job.model.object_size((1, 1))[0]
        return FlowDefaults(
            masks.version, diameter, masks.min_size, masks.niter, masks.stitch_threshold, masks.flow3D_smooth
        )

    def levels(self) -> list[Meta]:
        names = _CHANNEL_NAMES[-NetworkJob(self.segmenter).channels :]
        meta = self.segmenter.source.meta.with_channels(len(names))
        meta = replace(
            meta, dtype=np.dtype(np.float32), labels=False, channels=tuple({"label": n} for n in names)
        )
        return [self.output.fit(meta, self.grid().block)]

    def stages(self) -> list[Stage]:
        job = NetworkJob(self.segmenter)
        before, network = network_stages(job, needs=None, keeps_background=True)
        return [*before, network, Blend(self, job, network)]

    def notes(self) -> list[str]:
        options = NetworkJob(self.segmenter).model.options
        unused = [name for name in ("cellprob_threshold", "flow_threshold") if name in options]
        notes = [f"{name} has no effect on the flows; give it to vp.FollowFlows" for name in unused]
        return mask_notes(self.segmenter.mask, self.segmenter.source) + notes


class Blend(Stage):
    """Adds up the network's shares, and writes them on the source's grid."""

    reuses_arrays = False

    def __init__(self, operation: Flows, job: NetworkJob, network: RunNetwork) -> None:
        super().__init__(name=_BLEND, grid=operation.grid(), outputs=[operation.volume()])
        self._defaults = operation.defaults()
        self._job = job
        self._network = network
        self._mask = job.segmenter.open_mask()

    def recipe(self) -> dict[str, Any]:
        return {"defaults": asdict(self._defaults)}

    def memory(self) -> int:
        return _BYTES_PER_VOXEL * math.prod(self.grid.block) + _BYTES_FOR_RESIZING

    def prepare(self) -> None:
        super().prepare()
        if self._mask:
            self._mask.survey(self.grid, self.folder)

    def setup(self) -> Iterator[BlockFunction]:
        read = self._network.flow_reader()
        settings = self._job.settings

        def blend(block: Block) -> None:
            inside = None if self._mask is None else self._mask.read(block.time, block.write_roi)
            if inside is not None and not inside.any():
                return
            box = in_3d(box_of(block.write_roi))
            values = smoothed(partial(read, block.time), settings.shape, settings.masks.flow3D_smooth, box)
            values = values.reshape(-1, *block.write_roi.shape)
            if inside is not None:
                values[:, ~inside] = 0
            block.write(self.outputs[0], values)

        yield blend
