"""The model that segments a volume of flows."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from volproc import checks
from volproc.algorithms.boxes import Box
from volproc.algorithms.flows.following import BYTES_PER_VOXEL, MaskOptions
from volproc.errors import InputError
from volproc.graph.volume import Volume
from volproc.ops.segment.flows.follow import Following, SeedRules
from volproc.ops.segment.flows.job import in_3d
from volproc.ops.segment.flows.operation import FlowDefaults, defaults_of
from volproc.ops.segment.merging import MergeRules
from volproc.ops.segment.models.base import LabelFunction, Model, ModelContext, diameter_halo
from volproc.ops.segment.models.cellpose.options import check_mask_options, parse_sigmas
from volproc.ops.segment.models.patch import Patch


class FollowFlows(Model):
    """A model that finds the objects in a volume of Cellpose's flows, such as `flows` writes.

    It gives what Cellpose would make of the whole volume's flows, on CPU workers and without torch. The
    volume has the channels dz, dy, dx and cellprob. Without dz, each plane is segmented by itself. A voxel
    whose channels are all 0, as outside a mask, is background.

    Pass the model to `segment`, or call it on an array as ``model(flows, voxel_size=None)``.

    Parameters
    ----------
    cellprob_threshold : float, default 0
        Foreground is where cellprob is above this. A lower one finds more and larger objects.
    flow_threshold : float or None, default 0.4
        In planes, an object is dropped if its flows differ by more than this from those of its shape.
        0 or None turns that check off.
    min_size : int, optional
        Objects of fewer voxels are dropped.
    niter : int, optional
        For how many steps the flows are followed.
    stitch_threshold : float, optional
        The intersection over union at which objects of neighbouring planes are joined, or 0 for never.
    flow3D_smooth : float or sequence of float, optional
        The sigma, in voxels, with which flows in 3D are smoothed first.

    Notes
    -----
    The last four options default to those of the `Cellpose` model that made the volume. For other flows,
    the defaults are Cellpose's for objects 30 voxels wide: 15, 200, 0 and 0.

    Examples
    --------
    In these flows, each pixel of a disc points to its centre:

    >>> import numpy as np
    >>> import volproc as vp
    >>> to_centre = 15.5 - np.indices((32, 32))
    >>> distance = np.hypot(*to_centre)
    >>> flows = vp.open(np.array([*(5 * to_centre / distance), 10 - distance]), axes="cyx")
    >>> cells = vp.segment(flows, "cells.ome.zarr", model=vp.FollowFlows(), block=16)
    >>> report = vp.run(cells, workers=0, progress=False)
    >>> np.array_equal(cells.read(), distance < 10)
    True
    """

    def __init__(
        self,
        cellprob_threshold: float = 0,
        flow_threshold: float | None = 0.4,
        *,
        min_size: int | None = None,
        niter: int | None = None,
        stitch_threshold: float | None = None,
        flow3D_smooth: float | Sequence[float] | None = None,
    ) -> None:
        given = {
            "cellprob_threshold": checks.real("cellprob_threshold", cellprob_threshold),
            "flow_threshold": flow_threshold or 0,
            "min_size": None if min_size is None else max(checks.whole("min_size", min_size, minimum=-1), 0),
            "niter": niter or None,  # as in Cellpose, 0 stands for the default
            "stitch_threshold": stitch_threshold,
            "flow3D_smooth": flow3D_smooth,
        }
        # These attributes are part of the recipe of any function that captures the model: keep their names.
        self.options: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        self.defaults: FlowDefaults | None = None  # of the source, once there is one
        check_mask_options(self.options)

    def __repr__(self) -> str:
        return f"FollowFlows({', '.join(f'{name}={value}' for name, value in self.options.items())})"

    def __call__(
        self, image: ArrayLike, voxel_size: float | Sequence[float] | None = None
    ) -> NDArray[np.uint32]:
        """Segment a whole array of flows in memory.

        Parameters
        ----------
        image : array_like or Volume
            The flows, with the axes cyx or czyx. A volume also brings its defaults.
        voxel_size : float or sequence of float, optional
            One size for each spatial axis. It has no effect on the result.

        Returns
        -------
        numpy.ndarray of uint32
            The objects as 1..N, in the raster order of their first voxels, with 0 as background.
        """
        model = self.for_source(image) if isinstance(image, Volume) else self
        flows = np.asarray(image)
        return Model.__call__(model, flows, [1.0] * (flows.ndim - 1))

    def arguments(self) -> dict[str, Any]:
        return dict(self.options)

    def for_source(self, source: Volume) -> FollowFlows:
        model = copy.copy(self)
        model.defaults = defaults_of(source)
        model.check(source.meta.spatial_shape, source.meta.n_channels, source)
        return model

    def mask_options(self, shape: tuple[int, ...], channels: int) -> MaskOptions:
        """Return how flows of this spatial shape are followed. Refuse an option that cannot apply."""
        defaults = self.defaults or FlowDefaults.for_foreign_flows()
        options = asdict(defaults) | self.options
        has_dz = channels == 4
        if self.options.get("stitch_threshold") and (has_dz or len(shape) == 2):
            raise InputError(
                "stitch_threshold needs the flows of a stack of planes: a z axis, and no channel dz"
            )
        sigmas = parse_sigmas(options["flow3D_smooth"] if has_dz else 0)
        if any(defaults.flow3D_smooth):
            if sigmas != parse_sigmas(defaults.flow3D_smooth):
                raise InputError(
                    f"these flows are smoothed with flow3D_smooth={defaults.flow3D_smooth} already; "
                    "to try other values, write them with a model that has none"
                )
            sigmas = parse_sigmas(0)
        return MaskOptions(
            version=defaults.version,
            do_3D=has_dz,
            cellprob_threshold=options["cellprob_threshold"],
            flow_threshold=0.0 if has_dz else max(float(options["flow_threshold"]), 0.0),
            niter=math.ceil(options["niter"]),
            min_size=options["min_size"],
            stitch_threshold=float(options["stitch_threshold"]) if (1, *shape)[-3] > 1 else 0.0,
            flow3D_smooth=sigmas,
        )

    def halo(self, voxel_size: tuple[float, ...]) -> tuple[int, ...]:
        return diameter_halo((self.defaults or FlowDefaults.for_foreign_flows()).diameter, voxel_size)

    def recipe(self) -> dict[str, Any]:
        return {"model": "follow flows"}  # the stages add `mask_options`

    def load(self, context: ModelContext) -> Iterator[LabelFunction]:
        def label(patch: Patch) -> NDArray[Any]:
            following = Following(patch.shape, context.halo, self.mask_options(patch.shape, patch.channels))
            return following.label(partial(_read_from, flows_in(patch)), None, patch)

        yield label

    def check(self, shape: tuple[int, ...], channels: int | None, owner: object) -> None:
        if channels is None:
            return
        if channels not in (3, len(shape) + 1):
            raise InputError(
                f"FollowFlows takes the channels (dz,) dy, dx and cellprob, but {owner} has {channels} "
                f"for {len(shape)} spatial axes; vp.flows makes such a volume from an image"
            )
        self.mask_options(shape, channels)

    def merge_rules(self, voxel_size: tuple[float, ...], halo: tuple[int, ...]) -> MergeRules:
        default = (self.defaults or FlowDefaults.for_foreign_flows()).min_size
        return SeedRules(overlap_width=(1,) * len(halo), min_size=self.options.get("min_size", default))

    def memory(self, shape: tuple[int, ...], channels: int) -> int:
        return BYTES_PER_VOXEL * math.prod(shape)


def flows_in(patch: Patch) -> NDArray[np.float32]:
    """Return the flows in a patch's core as a new array with three spatial axes. Gaps are background."""
    flows = patch.data[(..., *patch.core_box())].astype(np.float32, order="C")
    is_missing = ~flows.any(axis=0) | ~np.isfinite(flows).all(axis=0)
    flows[:-1, is_missing] = 0
    flows[-1, is_missing] = -np.inf
    return flows if len(patch.shape) == 3 else flows[:, None]


def _read_from(flows: NDArray[np.float32], time: int, box: Box) -> NDArray[np.float32]:
    return flows[(..., *in_3d(box))].copy()
