"""`segment`: label a volume in blocks, and join the objects that the faces of blocks cut."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from volproc import checks
from volproc.errors import InputError
from volproc.graph.grid import Grid
from volproc.graph.replay import as_begun
from volproc.graph.stage import RESOURCES, Stage
from volproc.graph.volume import Volume
from volproc.ops.each_image import for_each_image
from volproc.ops.mask import mask_notes
from volproc.ops.segment.agglomerate import Agglomerate
from volproc.ops.segment.faces import Faces
from volproc.ops.segment.merging import DEFAULT_MIN_IOU, MergeRules, check_merge_options
from volproc.ops.segment.model_operation import ModelOperation
from volproc.ops.segment.models.base import Model
from volproc.ops.segment.models.cellpose.model import Cellpose
from volproc.ops.segment.models.function import FunctionModel
from volproc.ops.segment.models.watershed import Watershed
from volproc.ops.segment.predict import read_statistics
from volproc.ops.segment.relabel import Relabel
from volproc.ops.segment.routes import Route, choose_route
from volproc.ops.segment.segmenter import PreprocessStep, Segmenter
from volproc.ops.volume_operation import grid_for
from volproc.storage.meta import Meta
from volproc.storage.options import Storage
from volproc.text import counted

MAX_OVERSIZED_FRACTION = 0.05  # the user is warned if more of the objects are too large for the halo


@for_each_image
@as_begun
def segment(
    source: Any,
    out: str | os.PathLike[str],
    *,
    model: Model | Callable[..., Any],
    block: checks.PerAxis | None = None,
    halo: checks.PerAxis | None = None,
    mask: Any = None,
    preprocess: Sequence[PreprocessStep] = (),
    merge: str | None = None,
    min_iou: float = DEFAULT_MIN_IOU,
    min_size: int = 0,
    needs: str | None = None,
    version: object = None,
    storage: Storage | None = None,
    statistics: str = "all",
) -> Volume:
    """Label the objects of a volume, block by block.

    The model labels each block with its halo, and the fragments of an object that spans several blocks are
    joined afterwards. Objects get the ids 1..N in the raster order of their first voxels.

    Parameters
    ----------
    source : Volume, path or array
        The image to segment, in 2D or 3D. Each time point is segmented by itself.
    out : str or path
        Where to write the labels.
    model : Cellpose, FollowFlows, MutexWatershed, Watershed, Threshold or callable
        What labels a block. A function gets the block with its halo, and returns integer labels.
    block : int or sequence of int, optional
        The shape of a block, in spatial voxels. By default it has about 128**3 voxels. The blocks in which
        `Cellpose` runs its network do not depend on it.
    halo : int or sequence of int, optional
        The context around each block, in spatial voxels. By default it is one diameter of an object, or 1
        for `Threshold`, or for `MutexWatershed` its longest offsets and 3. A function needs it to be given.
    mask : Volume, path or array, optional
        A mask of any resolution. The output is 0 where the mask is 0, and blocks outside it are not read.
    preprocess : list, optional
        Functions, or ``(function, kwargs)`` pairs, that are applied in turn to each block with its halo.
        A `Volume` among the kwargs is an input, and is computed first.
    merge : {"best", "any"}, optional
        "best" joins two fragments across a face if each is the other's best match. "any" joins fragments
        that share a voxel. The default is "any" for `Threshold`, and otherwise "best".
    min_iou : float, default 0.25
        The intersection over union that a best match must exceed.
    min_size : int, default 0
        Objects of fewer voxels, once merged, are dropped.
    needs : {"cpu", "gpu"}, optional
        The class of worker that runs the model. By default, the model chooses.
    version : object, optional
        Stands in the recipe for the code of your functions and for the values that they capture.
    storage : Storage, optional
        The format, chunks and codec of the output.
    statistics : {"all", "image", "time"}, default "all"
        What shares an automatic threshold or a range of intensities: all images of a collection with all
        their time points, the time points of each image, or nothing but one time point.

    Returns
    -------
    Volume
        The uint32 labels, with 0 as background. They are computed when you pass them to `run`.

    Examples
    --------
    >>> import numpy as np
    >>> import volproc as vp
    >>> image = np.zeros((16, 16), np.uint8)
    >>> image[1:3, 1:3] = 200
    >>> image[6:10, 6:10] = 200  # on the corner of four blocks
    >>> cells = vp.segment(image, "cells.ome.zarr", model=vp.Threshold(100), block=8)
    >>> report = vp.run(cells, workers=0, progress=False)
    >>> np.bincount(cells.read().ravel()).tolist()  # the voxels of the background and of each object
    [236, 4, 16]
    """
    segmenter = Segmenter(
        source, model, halo=halo, mask=mask, preprocess=preprocess, version=version, statistics=statistics
    )
    merge_options = check_merge_options(segmenter.merge_rules(), merge, min_iou, min_size)
    if needs is not None:
        checks.one_of("needs", needs, RESOURCES)
    if needs == "cpu" and segmenter.model.gpu:
        raise InputError(f"needs='cpu', but {segmenter.model} was asked to use a GPU")
    return Segmentation(segmenter, out, storage, block, merge_options, needs).result()


class Segmentation(ModelOperation):
    """The operation behind `segment`."""

    name = "segment"

    def __init__(
        self,
        segmenter: Segmenter,
        out: str | os.PathLike[str],
        storage: Storage | None,
        block: checks.PerAxis | None,
        merge_options: dict[str, Any],
        needs: str | None,
    ) -> None:
        super().__init__(segmenter, out, storage)
        self._block = block
        self._merge_options = merge_options
        self._needs = needs

    def grid(self) -> Grid:
        """Return the grid of blocks that all stages share."""
        segmenter = self.segmenter
        block = self._block
        if block is None:
            meta = segmenter.source.meta
            block = segmenter.model.default_block(meta, segmenter.halo, self.output.block_multiple(meta))
        return grid_for(segmenter.source, self.output, block)

    def route(self) -> Route:
        """Return the way from the source to fragments. For Cellpose, it depends on how the output began."""
        is_cellpose = isinstance(self.segmenter.model, Cellpose)
        return choose_route(self.segmenter, self.earlier_recipe() if is_cellpose else {})

    def merge_rules(self) -> MergeRules:
        """Return the route's rules with the user's options applied."""
        return replace(self.route().merge_rules(), **self._merge_options)

    def levels(self) -> list[Meta]:
        meta = replace(self.segmenter.source.meta.with_channels(None), dtype=np.dtype(np.uint32), labels=True)
        return [self.output.fit(meta, self.grid().block)]

    def stages(self) -> list[Stage]:
        rules = self.merge_rules()
        first_stages, store = self.route().stages(self.grid(), self._needs)
        faces = Faces(store, rules)
        agglomerate = Agglomerate(store, faces, rules)
        return [*first_stages, faces, agglomerate, Relabel(store, agglomerate, self.volume())]

    def joins_any_size(self) -> bool:
        """Return whether objects come out right even if no block sees them whole.

        A user who merges a function's labels with "any" is trusted that the function allows it.
        """
        rules = self.merge_rules()
        if rules.exact or not rules.compares_overlaps:
            return True
        return rules.joins_any_overlap and isinstance(self.segmenter.model, FunctionModel)

    def notes(self) -> list[str]:
        segmenter = self.segmenter
        rules = self.merge_rules()
        route = self.route()
        notes = mask_notes(segmenter.mask, segmenter.source) + route.notes
        if segmenter.preprocess and not segmenter.halo_given and not route.finds_whole_objects:
            notes.append(
                f"the default halo {segmenter.halo} leaves no room for preprocess; "
                "if a step looks at neighbouring voxels, add its reach with halo="
            )
        if isinstance(segmenter.model, Watershed) and not rules.exact:
            one_diameter = segmenter.model.halo(segmenter.source.meta.voxel_size)
            notes.append(
                f"the halo {segmenter.halo} is less than one diameter, {one_diameter}, "
                "so blocks may differ from the whole volume"
            )
        meta = segmenter.source.meta
        is_uncalibrated_stack = "z" in meta.axes and not meta.calibrated and segmenter.source.path is not None
        if is_uncalibrated_stack and _has_3d_diameter(segmenter.model):
            notes.append(
                f"{segmenter.source} states no voxel size, so its voxels count as cubes; "
                "if its slices are further apart, give voxel_size= (--voxel-size)"
            )
        if rules.exact and rules.min_iou != DEFAULT_MIN_IOU:
            notes.append(
                f"with this halo the blocks of {segmenter.model} agree exactly: every match has IoU 1"
            )
        return notes

    def finish(self, stages: Sequence[Stage]) -> list[str]:
        by_name = {stage.name: stage for stage in stages}
        agglomerate = by_name["agglomerate"]
        assert isinstance(agglomerate, Agglomerate)
        boxes = agglomerate.load("boxes")
        if "t" not in self.segmenter.source.axes:
            boxes = boxes[..., 1:]
        self.output.write_table("boxes", boxes)
        self.output.write_table("sizes", np.asarray(agglomerate.load("sizes"), np.int64))
        super().finish(stages)

        findings = [counted(len(boxes), "object")]
        for stage in stages:
            if (stage.folder / "statistics.json").exists():
                findings += read_statistics(stage.folder).findings()
        cut_off = agglomerate.count_cut_off()
        oversized = cut_off / max(len(boxes), 1)
        if cut_off and self.route().finds_whole_objects:
            findings.append(
                f"warning: around {counted(cut_off, 'object')}, the flows lead further than a block reads, "
                f"so they may be wrong; a halo larger than {self.segmenter.halo} lets it read more"
            )
        elif oversized > MAX_OVERSIZED_FRACTION and not self.joins_any_size():
            findings.append(
                f"warning: {oversized:.0%} of the objects reach past the halo {self.segmenter.halo} of a "
                "block that holds part of them, and may be wrong there; a halo of one diameter avoids that"
            )
        return findings


def _has_3d_diameter(model: Model) -> bool:
    """Return whether the model works out the depth of its objects from the voxel size."""
    if not isinstance(model, Cellpose):
        return isinstance(model, Watershed)
    is_in_planes = "stitch_threshold" in model.options or not model.options.get("do_3D", True)
    return not is_in_planes and "anisotropy" not in model.options
