"""Segment a volume in blocks, and join the objects that their faces cut."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from volproc import checks
from volproc.errors import InputError
from volproc.graph.grid import Grid
from volproc.graph.stage import RESOURCES, Stage
from volproc.graph.volume import Volume
from volproc.ops.mask import mask_notes
from volproc.ops.segment.agglomerate import Agglomerate, Merging
from volproc.ops.segment.faces import Faces
from volproc.ops.segment.models.base import Model
from volproc.ops.segment.models.watershed import Watershed
from volproc.ops.segment.predict import GatherStatistics, Predict
from volproc.ops.segment.relabel import Relabel
from volproc.ops.segment.segmenter import Segmenter, Step
from volproc.ops.volume_operation import VolumeOperation, grid_for
from volproc.storage.meta import Meta
from volproc.storage.options import Storage

_CUT_OFF = 0.05  # the share of objects that may outgrow the halo before the user is warned


def segment(
    source: Any,
    out: str | os.PathLike[str],
    *,
    model: Model | Callable[..., Any],
    block: checks.PerAxis | None = None,
    halo: checks.PerAxis | None = None,
    mask: Any = None,
    preprocess: Sequence[Step] = (),
    merge: str | None = None,
    min_iou: float = 0.25,
    min_size: int = 0,
    needs: str | None = None,
    version: object = None,
    storage: Storage | None = None,
) -> Volume:
    """Label the objects of `source` 1..N, in the raster order of their first voxels.

    Parameters
    ----------
    model
        `vp.Cellpose`, `vp.Watershed`, `vp.Threshold`, or a function from a block to integer labels.
    block, halo
        Spatial voxels. The halo is by default one diameter; a function as the model needs it given.
    mask
        A volume of any resolution. The output is 0 wherever it is, and blocks outside it are not read.
    preprocess
        Functions, or `(function, kwargs)` pairs, applied in turn to each block with its halo.
    merge
        "best" joins two fragments across a face if each is the other's best match, with an intersection
        over union above `min_iou`. "any" joins those that share a voxel; it is `Threshold`'s default.
    min_size
        Objects of fewer voxels, once merged, are dropped.
    needs
        The class of worker that runs the model, "cpu" or "gpu"; by default, the model's choice.
    version
        Stands in the recipe for the code of your functions and the values that they capture.
    """
    segmenter = Segmenter(source, model, halo=halo, mask=mask, preprocess=preprocess, version=version)
    merging = Merging.checked(segmenter, merge, min_iou, min_size)
    needs = None if needs is None else checks.one_of("needs", needs, RESOURCES)
    if needs == "cpu" and segmenter.model.needs == "gpu":
        raise InputError(f"needs='cpu', but {segmenter.model} was asked to use a GPU")
    return _Segment(segmenter, out, storage, block, merging, needs).result()


class _Segment(VolumeOperation):
    name = "segment"

    def __init__(
        self,
        segmenter: Segmenter,
        out: str | os.PathLike[str],
        storage: Storage | None,
        block: checks.PerAxis | None,
        merging: Merging,
        needs: str | None,
    ) -> None:
        super().__init__(out, storage, {"source": segmenter.source, "mask": segmenter.mask})
        self.segmenter, self.block, self.merging, self.needs = segmenter, block, merging, needs

    def grid(self) -> Grid:
        return grid_for(self.segmenter.source, self.output, self.block, self.segmenter.halo)

    def levels(self) -> list[Meta]:
        meta = replace(self.segmenter.source.meta.with_channels(None), dtype=np.dtype(np.uint32), labels=True)
        return [self.output.fit(meta, self.grid().block)]

    def stages(self) -> list[Stage]:
        segmenter, grid = self.segmenter, self.grid()
        statistics = GatherStatistics(segmenter, grid) if segmenter.model.wants_statistics else None
        predict = Predict(segmenter, grid, statistics, self.needs)
        faces = Faces(predict)
        agglomerate = Agglomerate(predict, faces, self.merging)
        relabel = Relabel(predict, agglomerate, self.volume())
        return [stage for stage in (statistics, predict, faces, agglomerate, relabel) if stage]

    def joins_any_size(self) -> bool:
        """Whether no block needs to see an object whole. With "any", a function is taken at its word."""
        model = self.segmenter.model
        return model.exact(self.segmenter.setting) or (self.merging.merge == "any" and not model.built_in)

    def preflight(self) -> None:
        self.segmenter.model.preflight()

    def notes(self) -> list[str]:
        segmenter, notes = self.segmenter, mask_notes(self.segmenter.mask, self.segmenter.source)
        if segmenter.preprocess and not segmenter.halo_given:
            notes.append(
                f"the default halo {segmenter.halo} leaves no room for preprocess; "
                "if a step looks at neighbouring voxels, add its reach with halo="
            )
        model, setting = segmenter.model, segmenter.setting
        if not model.exact(setting) and isinstance(model, Watershed):
            notes.append(
                f"the halo {segmenter.halo} is less than one diameter, {model.halo(setting.voxel_size)}, "
                "so blocks may differ from the whole volume"
            )
        if model.exact(setting) and self.merging.min_iou != Merging.min_iou:
            notes.append(
                f"with this halo the blocks of {segmenter.model} agree exactly: every match has IoU 1"
            )
        return notes

    def finish(self, stages: Sequence[Stage]) -> list[str]:
        *_, predict, _, agglomerate, _ = stages
        assert isinstance(predict, Predict) and isinstance(agglomerate, Agglomerate)
        boxes = agglomerate.boxes()
        self.output.write_table("boxes", boxes if "t" in self.segmenter.source.axes else boxes[..., 1:])
        self.output.write_table("sizes", np.asarray(agglomerate.load("sizes"), np.int64))
        super().finish(stages)
        findings = [f"{len(boxes):,} object{'s' * (len(boxes) != 1)}"]
        if (threshold := predict.statistics().threshold) is not None:
            findings.append(f"automatic threshold {threshold:g}")
        cut_off = agglomerate.cut_off() / max(len(boxes), 1)
        if cut_off > _CUT_OFF and not self.joins_any_size():
            findings.append(
                f"warning: {cut_off:.0%} of the objects reach past the halo {self.segmenter.halo} of a block "
                "that holds part of them, and may be wrong there; a halo of one diameter avoids that"
            )
        return findings
