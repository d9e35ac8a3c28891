"""The stage that meshes each block.

Marching cubes lays triangles in the cubes between the centres of 8 voxels. A block takes the cubes whose last
corner it holds, and at the volume's border also those beyond it. So each cube has exactly one block.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.labels import ids_of_type, keep_ids
from volproc.algorithms.measuring import as_ids
from volproc.errors import VolprocError
from volproc.graph.block import Block, read_region
from volproc.graph.grid import Grid
from volproc.graph.stage import BlockFunction, Stage
from volproc.graph.volume import Volume
from volproc.ledger import BlockRecord
from volproc.ops.measure.tallying import with_margin
from volproc.storage import meshes
from volproc.storage.meshes import MeshOutput

_BYTES_PER_VOXEL = 100  # for densely packed objects
_STEPS_PER_VOXEL = 1024  # vertices are rounded to these, so that two blocks agree on those that they share
_SAMPLED_BLOCKS = 8  # for the plan's count of files


class MeshStage(Stage):
    """Writes a fragment for each object in a block. The record has their `label`s and `size`s in bytes."""

    def __init__(
        self, labels: Volume, output: MeshOutput, grid: Grid, ids: NDArray[np.uint64] | None, simplify: int
    ) -> None:
        super().__init__(name="mesh", inputs=[labels], grid=grid, halo=1)
        self._labels = labels
        self._meta = labels.meta
        self._output = output
        self._ids = ids
        self._simplify = simplify

    def recipe(self) -> dict[str, Any]:
        return {"ids": self._ids, "simplify": self._simplify}

    def memory(self) -> int:
        return _BYTES_PER_VOXEL * math.prod(self.grid.block)

    def prepare(self) -> None:
        self._output.delete()

    def detail(self) -> str:
        """Say how many files the meshes take: one for each object, and one more for each of its blocks."""
        try:
            self._labels.require_finished()
        except VolprocError:
            count = "2 files for each object" if self._ids is None else f"{2 * len(self._ids):,} files"
            return f"{count}, and 1 more for each further block that an object reaches"
        return self._files_by_boxes() or self._files_by_sample()

    def sparse_source(self) -> Volume:
        return self._labels

    def setup(self) -> Iterator[BlockFunction]:
        import zmesh

        meta = self._meta
        ids = None if self._ids is None else ids_of_type(self._ids, meta.dtype)
        proportions = np.divide(meta.voxel_size, min(meta.voxel_size))
        nanometers = meshes.nanometers_per(meta.unit)
        voxel_size = np.multiply(meta.voxel_size, nanometers)
        translation = np.multiply(meta.translation, nanometers)

        def mesh_block(block: Block) -> BlockRecord | None:
            labels = block.read(self._labels)
            if ids is not None:
                labels = keep_ids(labels, ids)
            if not labels.any():
                return None
            is_last = np.equal(block.write_roi.end, meta.spatial_shape)
            corners = with_margin(block, _unsigned(labels), 1)[
                tuple(slice(None if last else -1) for last in is_last)
            ]
            origin = np.subtract(block.write_roi.begin, 1)
            mesher = zmesh.Mesher(proportions)
            mesher.mesh(np.ascontiguousarray(corners))

            fragments = {}
            for label in sorted(mesher.ids()):
                mesh = mesher.get(label, reduction_factor=self._simplify)
                mesher.erase(label)
                if not mesh.empty():
                    in_block = np.rint(mesh.vertices * (_STEPS_PER_VOXEL / proportions)) / _STEPS_PER_VOXEL
                    vertices = (in_block + origin) * voxel_size + translation
                    # The format has x first. Reversing the triangles too keeps their outside out.
                    fragments[label] = meshes.encode_fragment(vertices[:, ::-1], mesh.faces[:, ::-1])
            block.defer(partial(self._output.write_fragments, block.index, fragments))
            sizes = [len(data) for data in fragments.values()]
            return {"label": np.array(list(fragments), np.uint64), "size": np.array(sizes, np.int64)}

        yield mesh_block

    def _files_by_boxes(self) -> str | None:
        boxes = self._labels.stored_boxes() if self._ids is None else None
        if boxes is None:
            return None
        first_cells = boxes[:, 0, -3:] // self.grid.block
        last_cells = np.minimum(boxes[:, 1, -3:] // self.grid.block, np.subtract(self.grid.counts[1:], 1))
        return f"up to {len(boxes) + np.prod(last_cells - first_cells + 1, axis=1).sum():,} files"

    def _files_by_sample(self) -> str:
        count = self.grid.count
        sampled = np.random.default_rng(0).choice(count, min(count, _SAMPLED_BLOCKS), replace=False)
        found = []
        for index in sampled:
            roi = self.grid.roi(index).grow(1, 0).intersect(self.grid.roi(index, self.halo))
            present = np.unique(read_region(self.reader(self._labels), 0, roi))
            wanted = (
                present if self._ids is None else keep_ids(present, ids_of_type(self._ids, present.dtype))
            )
            found.append(wanted[wanted != 0])
        files = (sum(map(len, found)) + len(np.unique(np.concatenate(found)))) * count // len(sampled)
        if self._ids is not None and len(sampled) < count:
            files = max(files, 2 * len(self._ids))
        return f"about {files:,} files"


def _unsigned(labels: NDArray[Any]) -> NDArray[Any]:
    """Return the labels in a type that zmesh takes."""
    if labels.dtype.kind == "f":
        labels = as_ids(labels)
    if labels.dtype.kind == "i" and labels.min() < 0:
        raise VolprocError(f"the labels hold {labels.min()}, but the ids of meshes cannot be negative")
    return labels.view(f"u{labels.dtype.itemsize}")
