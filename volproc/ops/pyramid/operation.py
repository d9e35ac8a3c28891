"""`vp.pyramid`, and the operation that writes a volume with its coarser levels to a new image."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from volproc import checks
from volproc.errors import InputError
from volproc.graph.grid import default_block
from volproc.graph.opening import open
from volproc.graph.operation import Operation
from volproc.graph.origin import OutputOrigin
from volproc.graph.replay import as_begun
from volproc.graph.stage import Stage
from volproc.graph.volume import Volume
from volproc.ops.each_image import for_each_image
from volproc.ops.pyramid.add_levels import AddLevels
from volproc.ops.pyramid.label_levels import levels_for_labels
from volproc.ops.pyramid.levels import LevelChunking, describe_levels, steps_for
from volproc.ops.pyramid.options import PyramidOptions
from volproc.ops.pyramid.passes import PyramidPasses, Shape, shard_or_chunk
from volproc.ops.pyramid.stage import pyramid_stages
from volproc.ops.resampling_methods import method_notes, refuse_averaged_labels
from volproc.storage.meta import Meta
from volproc.storage.options import Storage
from volproc.storage.zarr_n5.image_output import ImageOutput

_MIN_THICKNESS = 16  # of the default chunks of level 0, if memory allows
_SLAB_BYTES = 2**27  # the usual limit of a default block that is grown to hold whole chunks of the source
_MAX_SLAB_BYTES = 4 * _SLAB_BYTES  # the limit if the source's own chunks are that large
_MAX_QUIET_DECODES = 4  # if each chunk of the source is decoded more often, the plan advises another way


@for_each_image
@as_begun
def pyramid(
    source: Any,
    out: str | os.PathLike[str] | None = None,
    *,
    factors: Sequence[checks.PerAxis] | None = None,
    method: str | None = None,
    min_length: int | None = None,
    align: str | None = None,
    block: checks.PerAxis | None = None,
    storage: Storage | None = None,
) -> Volume:
    """Make the coarser levels of a volume, in a new image or in place.

    Parameters
    ----------
    source : path, array or Volume
        The input: anything that `vp.open` takes.
    out : path, optional
        Where to write a copy of `source` with its coarser levels. Without it, the levels are added to
        `source` itself, which must then be a Zarr or N5 group. Its own levels are never rewritten.
    factors : list, optional
        The steps from each level to the next. A step is a whole number, or one for each spatial axis, as in
        `[(1, 2, 2), 2]`. By default the finest axes are halved until a level fits one chunk.
    method : {"mean", "gaussian", "mode", "nearest", "max", "min"}, optional
        How finer voxels become a coarser one. The default is "mode" for labels and "mean" for images.
    min_length : int, optional
        End the default steps before one of them would leave an axis with fewer voxels than this.
    align : {"corner", "world"}, optional
        With "corner", the default, all levels begin at the same corner. With "world", each level is grown
        to the grid of its own voxel size, as funlib expects.
    block : int or sequence of int, optional
        The spatial voxels that a worker computes at a time, counted in the finest level that a stage
        writes. For the first stage that is level 0 of `out`, or else the first added level. The block must
        be a multiple of any chunks or shards in `storage`, and of the shards of an image that gains levels.
        It changes neither the number of levels nor their voxels.
    storage : Storage, optional
        The chunks, shards and codec of the levels that are written, and with `out` their format.

    Returns
    -------
    Volume
        Level 0 of the pyramid. `vp.open(result, level=1)` gives the next level. Nothing is computed until
        one of them is passed to `vp.run`.

    Notes
    -----
    Each level is made from the one before it. "mean" rounds halves to even. "gaussian" has a sigma of a third
    of the coarse voxel. "mode" counts 0 too, and takes the smallest of several. "nearest" takes the later of
    two voxels. "max" keeps thin structures visible. An odd edge is kept and does not darken, and NaN is left
    out. Each level states the position of its first voxel's centre.

    Levels that are added in place follow those that the image came with, so `factors` must begin with the
    steps that it has. Nothing that was computed from level 0 becomes stale. "redo" and `overwrite` replace
    only the added levels. A channel or region of an image needs `out`, and so do axes in another order.

    OME-Zarr requires labels at ``image.ome.zarr/labels/NAME`` to have as many levels as their image. Those
    that volproc wrote follow the image by themselves. For others, call this function on the labels.

    Examples
    --------
    >>> import numpy as np
    >>> import volproc as vp
    >>> image = vp.pyramid(np.ones((4, 16, 16), np.uint8), "image.ome.zarr", factors=[(1, 2, 2), 2])
    >>> report = vp.run(image, workers=0, progress=False)
    >>> [vp.open("image.ome.zarr", level=level).shape for level in range(3)]
    [(4, 16, 16), (4, 8, 8), (2, 4, 4)]
    """
    source = open(source)
    if storage is not None and not isinstance(storage, Storage):
        raise InputError(f"storage must be a vp.Storage, not {storage!r}")
    options = PyramidOptions.from_arguments(source, factors, method, min_length, align, block)
    if out is not None:
        return Pyramid(source, out, storage, options).result()
    operation = AddLevels(source, options, storage)
    # The hook itself creates `AddLevels` operations, so that class cannot import it.
    operation.extra_operations = levels_for_labels  # type: ignore[method-assign]
    return operation.result()


class Pyramid(Operation):
    """Copies `source` to level 0 of a new image, and makes the coarser levels from it.

    This is not a `VolumeOperation`, only because that class imports this package for `levels_for_labels`.
    """

    name = "pyramid"
    extra_operations = staticmethod(levels_for_labels)

    def __init__(
        self, source: Volume, out: str | os.PathLike[str], storage: Storage | None, options: PyramidOptions
    ) -> None:
        self.output = ImageOutput(out, storage)
        super().__init__([self.output], {"source": source})
        self.output.require_levels()
        self.source = source
        self.options = options
        self.origin = OutputOrigin(self.output, self.levels, self)

    def result(self) -> Volume:
        """Return the lazy volume for the user. Planning once here finds what is wrong with the arguments."""
        self.stages()
        return Volume(self.origin)

    def levels(self) -> list[Meta]:
        """Return all the levels of the new image."""
        return self._passes().levels

    def stages(self) -> list[Stage]:
        return pyramid_stages(self._passes(), self.source, self.origin)

    def notes(self) -> list[str]:
        passes = self._passes()
        if not passes.steps:
            return [f"{self.source} is too small for a coarser level; give factors= or smaller chunks"]
        notes = method_notes(self.source, passes.method, user_chosen=self.options.method is not None)
        meta = self.source.meta
        source_chunks = np.minimum(meta.chunks or 1, meta.spatial_shape)
        decodes = np.maximum(source_chunks / self.stages()[0].grid.block, 1).prod()
        if decodes > _MAX_QUIET_DECODES:
            notes.append(
                f"each chunk or slice of {self.source} is decoded about {decodes:.0f} times; "
                "it is quicker to `volproc convert` it, and then add the levels in place"
            )
        return notes

    def finish(self, stages: Sequence[Stage]) -> list[str]:
        return [*super().finish(stages), describe_levels(self.levels())]

    def _passes(self) -> PyramidPasses:
        # The levels are chosen without regard to the user's block, so that it cannot change their number.
        base = self._level_0()
        method = self.options.method_for(base)
        refuse_averaged_labels(self.source, method)
        storage = self.output.storage
        chunking = LevelChunking.like(base, user_chosen=bool(storage.chunks or storage.shards))
        factors = self.options.remaining_factors([base], chunking, self.source)
        return PyramidPasses(
            base,
            steps_for(base, factors, chunking, self.options.origin_for(base)),
            method,
            adjustable_chunks=chunking.adjustable,
            copy_block=self._copy_block(base),
            block=self.options.block,
        )

    def _level_0(self) -> Meta:
        """Return level 0 with the user's chunks, or else with chunks that suit those of the source."""
        meta = self.source.meta
        block_step = self.output.block_multiple(meta)
        if block_step is None and meta.chunks is not None:
            # Slices are gathered into slabs if they fit, since flat chunks serve later operations badly.
            slab = _block_of_whole_chunks(meta, meta.chunks, at_least=_MIN_THICKNESS)
            block_step = slab or _block_of_whole_chunks(meta, meta.chunks, at_least=1)
        return self.output.fit(meta, default_block(meta, step=block_step))

    def _copy_block(self, level_0: Meta) -> Shape:
        """Return the smallest block of level 0 that holds a whole chunk of the source, if memory allows."""
        meta = self.source.meta
        chunk = shard_or_chunk(level_0)
        return _block_of_whole_chunks(meta, chunk, at_least=meta.chunks or chunk) or chunk


def _block_of_whole_chunks(source: Meta, chunk: Shape, at_least: int | Shape) -> Shape | None:
    """Return the smallest multiple of `chunk` that is `at_least` long, or None if that is too large."""
    counts = np.ceil(np.divide(at_least, chunk)).astype(int)
    block = tuple(np.minimum(counts * chunk, source.spatial_shape).tolist())
    voxel_bytes = source.n_channels * source.dtype.itemsize
    # Reading any part of a chunk of the source takes the memory for all of it.
    source_chunk_bytes = math.prod(source.chunks or ()) * voxel_bytes
    max_bytes = min(max(_SLAB_BYTES, 2 * source_chunk_bytes), _MAX_SLAB_BYTES)
    return block if math.prod(block) * voxel_bytes <= max_bytes else None
