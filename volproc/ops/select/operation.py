"""`vp.select`, its operation and its stage."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc import checks
from volproc.algorithms.labels import ids_of_type, keep_ids
from volproc.algorithms.measuring import BOX_KEYS, concatenate, tally_block
from volproc.errors import InputError
from volproc.graph.block import Block
from volproc.graph.collection import Collection
from volproc.graph.grid import Grid
from volproc.graph.opening import open_ids
from volproc.graph.stage import BlockFunction, Stage
from volproc.graph.volume import Volume
from volproc.ledger import BlockRecord
from volproc.ops.each_image import for_each_image
from volproc.ops.measure.operation import require_ids
from volproc.ops.measure.whole_objects import tallied_boxes
from volproc.ops.select.selection import Selection, Where
from volproc.ops.volume_operation import VolumeOperation, grid_for
from volproc.storage.fs.atomic import replacing
from volproc.storage.meta import Meta
from volproc.storage.options import Storage
from volproc.text import counted


def select(
    labels: Any,
    out: str | os.PathLike[str],
    *,
    table: Any,
    where: Where,
    block: checks.PerAxis | None = None,
    storage: Storage | None = None,
) -> Any:
    """Keep the objects whose rows of a table pass a condition, and erase the others.

    The objects keep their ids. One that has no row is erased.

    Parameters
    ----------
    labels : path, array, Volume or Collection
        The labels, with one channel: anything that `vp.open` takes.
    out : path
        Where to write the labels that are kept.
    table : Table, path or pandas.DataFrame
        The rows, with the ids in the column `label`. A column `t` says at which time point a row counts, and
        `image` in which image of a collection. What `vp.measure` returned may still be unfinished.
    where : str or function
        A pandas query, such as "volume > 50 and not touches_border". Or a function of the frame that returns
        a bool for each row, or the rows to keep. Either sees the rows of all images at once.
    block : int or sequence of int, optional
        The spatial voxels that a worker reads at a time. The default suits the chunks of `labels`.
    storage : Storage, optional
        The format, chunks, shards and codec of the output.

    Returns
    -------
    Volume or Collection
        The labels, with their `boxes()`. Nothing is computed until they are passed to `vp.run`.

    Examples
    --------
    >>> import numpy as np
    >>> import volproc as vp
    >>> labels = np.array([[3, 3, 0], [0, 0, 8]], np.uint8)
    >>> table = vp.measure(labels, "objects.parquet")
    >>> large = vp.select(labels, "large.ome.zarr", table=table, where="voxels > 1")
    >>> report = vp.run(large, workers=0, progress=False)
    >>> large.read().tolist()
    [[3, 3, 0], [0, 0, 0]]
    """
    selection = Selection(table, where)
    result = _select(labels, out, selection=selection, block=block, storage=storage)
    if isinstance(result, Collection):
        selection.require_images(result)
    elif selection.table is None:
        selection.rows(result.operation.labels, None)  # raises now if the table does not fit the labels
    return result


@for_each_image
def _select(labels: Any, out: Any, *, selection: Selection, block: Any, storage: Storage | None) -> Volume:
    return Select(open_ids(labels), out, storage, selection, block).result()


class Select(VolumeOperation):
    """The operation behind `vp.select`."""

    name = "select"

    def __init__(
        self, labels: Volume, out: Any, storage: Storage | None, selection: Selection, block: Any
    ) -> None:
        super().__init__(out, storage, {"labels": labels, "table": selection.table})
        if labels.meta.n_channels > 1:
            raise InputError(f"{labels} has {labels.meta.n_channels} channels; pick the labels with channel=")
        self.labels = labels
        self.selection = selection
        self.block = block

    def grid(self) -> Grid:
        return grid_for(self.labels, self.output, self.block)

    def levels(self) -> list[Meta]:
        return [self.output.fit(replace(self.labels.meta, labels=True), self.grid().block)]

    def preflight(self) -> None:
        require_ids(self.labels)

    def stages(self) -> list[Stage]:
        return [SelectStage(self)]

    def finish(self, stages: Sequence[Stage]) -> list[str]:
        [stage] = stages
        one_voxel = (1,) * len(stage.grid.shape)
        empty = tally_block(np.zeros(one_voxel, self.labels.dtype), one_voxel)
        objects = concatenate(list(tallied_boxes(stage, empty)))
        boxes = np.stack([objects.pop("start"), objects.pop("stop")], axis=1)
        if "t" in self.labels.axes:
            times = objects["t"][:, None, None] + [[0], [1]]
            boxes = np.concatenate([times, boxes], axis=2)
        self.output.write_table("ids", objects["label"])
        self.output.write_table("boxes", boxes)
        self.output.write_table("sizes", objects["voxels"])
        super().finish(stages)

        findings = [counted(len(boxes), "object")]
        wanted = np.unique(self.selection.rows(self.labels, self.image)["label"])
        missing = len(wanted) - len(np.unique(objects["label"]))
        if missing:
            findings.append(
                f"warning: {self.labels} lacks {missing:,} of the selected ids; is the table its own?"
            )
        return findings


class SelectStage(Stage):
    """Writes the objects that are kept, and returns their tally as the block's record."""

    reuses_arrays = False

    def __init__(self, operation: Select) -> None:
        self._operation = operation
        super().__init__(
            name="select", inputs=[operation.labels], outputs=[operation.volume()], grid=operation.grid()
        )

    def recipe(self) -> dict[str, Any]:
        return self._operation.selection.recipe(self.inputs[0], self._operation.image)

    def prepare(self) -> None:
        """Store the sorted ids of one time point after another, and where those of each begin and end."""
        labels = self.inputs[0]
        rows = self._operation.selection.rows(labels, self._operation.image)
        if "t" in rows and "t" in labels.axes:
            of_times = [rows["label"][rows["t"] == time] for time in range(self.grid.times)]
        else:
            of_times = [rows["label"]]
        of_times = [ids_of_type(ids, labels.dtype) for ids in of_times]
        ends = np.cumsum([len(ids) for ids in of_times])
        spans = np.column_stack([np.append(0, ends[:-1]), ends])
        self._save("ids", np.concatenate(of_times))
        self._save("spans", np.broadcast_to(spans, (self.grid.times, 2)))
        super().prepare()

    def sparse_source(self) -> Volume:
        return self.inputs[0]

    def setup(self) -> Iterator[BlockFunction]:
        ids = np.load(self.folder / "ids.npy", mmap_mode="r")
        spans = np.load(self.folder / "spans.npy")

        def select_block(block: Block) -> BlockRecord | None:
            start, stop = spans[block.time]
            kept = keep_ids(block.read(self.inputs[0]), ids[start:stop])
            block.write(self.outputs[0], kept)
            tally = tally_block(kept, block.write_roi.begin, block.time)
            return {key: tally[key] for key in BOX_KEYS} if len(tally["label"]) else None

        yield select_block

    def _save(self, name: str, array: NDArray[Any]) -> None:
        with replacing(self.folder / f"{name}.npy") as file:
            np.save(file, array)
