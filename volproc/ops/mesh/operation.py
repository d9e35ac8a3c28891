"""`vp.mesh` and its operation."""

from __future__ import annotations

import importlib.util
import numbers
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc import checks
from volproc.errors import InputError, VolprocError
from volproc.graph.grid import Grid, default_block
from volproc.graph.opening import open_ids
from volproc.graph.operation import Operation
from volproc.graph.stage import Stage
from volproc.graph.volume import Volume
from volproc.ledger import BlockRecord
from volproc.ops.each_image import for_each_image
from volproc.ops.measure.operation import require_ids
from volproc.ops.measure.sorting import SortedRows
from volproc.ops.mesh.result import Meshes
from volproc.ops.mesh.stage import MeshStage
from volproc.storage.meshes import OPERATION, MeshOutput
from volproc.text import counted

_USUAL_SIMPLIFICATION = 10


@for_each_image(writes_images=False)
def mesh(
    labels: Any,
    out: str | os.PathLike[str],
    *,
    ids: Iterable[int] | None = None,
    simplify: int | None = None,
    block: checks.PerAxis | None = None,
) -> Meshes:
    """Make a closed surface of triangles around each object, in neuroglancer's precomputed format.

    This needs the package zmesh, which the extra `mesh` installs.

    Parameters
    ----------
    labels : path, array, Volume or Collection
        Labels in 3D, with one channel and one time point: anything that `vp.open` takes.
    out : path
        A local folder. A collection gets a folder in it for each image.
    ids : sequence of int, optional
        The objects to mesh. By default, all.
    simplify : int, optional
        Make up to so many times fewer triangles, as far as the surface moves by less than a voxel. True
        stands for 10. Edges on the faces of blocks stay, so simplified meshes depend on `block`.
    block : int or sequence of int, optional
        The spatial voxels that a worker meshes at a time. The default suits the chunks of `labels`.

    Returns
    -------
    Meshes or Collection
        The meshes. Nothing is computed until they are passed to `vp.run`.

    Examples
    --------
    >>> import numpy as np
    >>> import volproc as vp
    >>> labels = vp.open(np.ones((2, 4, 4), np.uint8), voxel_size=(2, 1, 1), unit="um")
    >>> meshes = vp.mesh(labels, "meshes")
    >>> report = vp.run(meshes, workers=0, progress=False)
    >>> vertices, faces = meshes.read(1)
    >>> vertices.min(axis=0).tolist(), vertices.max(axis=0).tolist()
    ([-1.0, -0.5, -0.5], [3.0, 3.5, 3.5])
    """
    labels = open_ids(labels)
    meta = labels.meta
    if meta.spatial_axes != "zyx":
        raise InputError(f"meshes need labels in 3D, but {labels} has the axes {meta.axes}")
    if meta.n_channels > 1:
        raise InputError(f"{labels} has {meta.n_channels} channels; pick the labels with channel=")
    if meta.n_times > 1:
        raise InputError(f"{labels} has {meta.n_times} time points; pick one with time=")
    if block is not None:
        block = checks.per_axis("block", block, meta.spatial_axes, labels, minimum=1)
    factor = _USUAL_SIMPLIFICATION if simplify is True else checks.whole("simplify", simplify or 0)
    operation = MakeMeshes(labels, out, None if ids is None else _checked_ids(ids), factor, block)
    return Meshes(operation, operation.output)


class MakeMeshes(Operation):
    """The operation behind `vp.mesh`."""

    name = OPERATION

    def __init__(
        self,
        labels: Volume,
        out: str | os.PathLike[str],
        ids: NDArray[np.uint64] | None,
        simplify: int,
        block: tuple[int, ...] | None,
    ) -> None:
        self.output = MeshOutput(out)
        super().__init__([self.output], {"labels": labels})
        self.labels = labels
        self.ids = ids
        self.simplify = simplify
        self.block = block

    def preflight(self) -> None:
        if importlib.util.find_spec("zmesh") is None:
            raise InputError("meshes need volproc's extra mesh: pip install zmesh")
        require_ids(self.labels)

    def stages(self) -> list[Stage]:
        meta = self.labels.meta
        grid = Grid.over(meta, self.block or default_block(meta))
        return [MeshStage(self.labels, self.output, grid, self.ids, self.simplify)]

    def finish(self, stages: Sequence[Stage]) -> list[str]:
        [stage] = stages
        objects = 0
        fragments = 0
        lost_blocks = []
        with SortedRows(stage.folder) as rows:
            rows.add(_rows(0, np.zeros(0, np.uint64)))
            for index, record in stage.records():
                rows.add(_rows(index, record["label"]))
                if not self._has_fragments(index, record):
                    lost_blocks.append(index)
            if lost_blocks:  # as after a power cut
                stage.ledger.forget(stage.key, lost_blocks)
                raise VolprocError(
                    f"{self.path} has lost the meshes of {counted(len(lost_blocks), 'block')}; "
                    "run it again to compute them anew"
                )
            for low, high in rows.ranges():
                part = rows.in_order(rows.between(low, high))
                labels, starts = np.unique(part["label"], return_index=True)
                for label, blocks in zip(labels.tolist(), np.split(part["block"], starts)[1:], strict=True):
                    self.output.list_fragments(label, blocks.tolist())
                objects += len(labels)
                fragments += len(part["label"])
        self.output.publish(self.labels.meta.unit)

        findings = [f"{counted(objects, 'object')} in {counted(objects + fragments, 'file')}"]
        if self.ids is not None and objects < len(self.ids):
            findings.append(f"warning: {self.labels} lacks {len(self.ids) - objects:,} of the ids")
        return findings

    def _has_fragments(self, block: int, record: BlockRecord) -> bool:
        paths = [self.output.fragment_path(label, block) for label in record["label"].tolist()]
        try:
            return list(map(os.path.getsize, paths)) == record["size"].tolist()
        except FileNotFoundError:
            return False


def _rows(block: int, labels: NDArray[np.uint64]) -> dict[str, NDArray[Any]]:
    return {"t": np.zeros(len(labels), np.uint8), "label": labels, "block": np.full(len(labels), block)}


def _checked_ids(ids: Any) -> NDArray[np.uint64]:
    listed = list(ids) if isinstance(ids, Iterable) and not isinstance(ids, str) else [ids]
    for each in listed:
        if not isinstance(each, numbers.Integral) or not 0 < int(each) < 2**64:
            raise InputError(f"ids must be whole numbers above 0, not {each!r}")
    return np.unique(np.array([int(each) for each in listed], np.uint64))
