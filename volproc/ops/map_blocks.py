"""`vp.map_blocks`: apply a user's function to every block of a volume.

This is the simplest complete operation, and the one to copy when you add another. It has three parts:

1. The public function, `map_blocks`, opens the inputs and checks the arguments. It computes nothing.
2. The operation, `MapBlocks`, says what the output looks like, and which stages make it. It is pickled and
   sent to every worker.
3. The stage, `MapStage`, says how one block is computed, and what decides the result: its recipe.

The engine does the rest: it starts workers, retries blocks, resumes runs and notices stale outputs.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from volproc import checks
from volproc.algorithms import padding
from volproc.algorithms.boxes import box_of
from volproc.graph.block import Block
from volproc.graph.grid import Grid
from volproc.graph.opening import open, open_ids
from volproc.graph.replay import as_begun
from volproc.graph.stage import BlockFunction, Stage
from volproc.graph.volume import Volume, derived_meta
from volproc.ops.each_image import for_each_image
from volproc.ops.mask import Mask, mask_notes
from volproc.ops.user_function import UserFunction
from volproc.ops.volume_operation import VolumeOperation, grid_for
from volproc.storage.meta import Meta
from volproc.storage.options import Storage


@for_each_image
@as_begun
def map_blocks(
    source: Any,
    out: str | os.PathLike[str],
    *,
    fn: Callable[..., Any],
    kwargs: Mapping[str, Any] | None = None,
    halo: checks.PerAxis = 0,
    block: checks.PerAxis | None = None,
    dtype: DTypeLike | None = None,
    channels: int | None = None,
    mask: Any = None,
    needs: str = "cpu",
    version: object = None,
    storage: Storage | None = None,
    pad: str | None = None,
) -> Volume:
    """Apply a function to each block with its halo, and store the results without the halos.

    Parameters
    ----------
    source : path, array or Volume
        The input: anything that `vp.open` takes.
    out : path
        Where to write the result.
    fn : callable
        `fn(array, **kwargs)` must return an array of the same spatial shape. The array holds one time point,
        and has a leading channel axis only if there are several channels. If `fn` has a parameter `crop`,
        it also gets the spatial slices of the volume that the array covers. If it has a parameter
        `time` without a default, it gets the time point.
    kwargs : dict, optional
        Keyword arguments for `fn`. A `Volume` among them is an input, and is computed first.
    halo : int or sequence of int, default 0
        The voxels of context that are added on each side of a block. If this is at least as far as `fn`
        looks, the result is the same as that of `fn` on the whole volume.
    block : int or sequence of int, optional
        The spatial voxels of a block, without its halo. It must be a multiple of any chunks or shards in
        `storage`. The default suits the chunks and the halo.
    dtype : dtype, optional
        The type of the output. The default is that of the source. A block fails if `fn` returns a value that
        this type cannot hold.
    channels : int, optional
        The number of channels of the output. The default is that of the source.
    mask : path, array or Volume, optional
        A volume of any resolution. The output is 0 wherever the mask is 0, and blocks that lie wholly
        outside it are not computed.
    needs : {"cpu", "gpu"}, default "cpu"
        The kind of worker that `fn` needs.
    version : object, optional
        Replaces the code of `fn`, and the values that it captures, in the recipe. The output then becomes
        stale when you change `version`, and no longer when you edit `fn`.
    storage : Storage, optional
        The format, chunks, shards and codec of the output.
    pad : {"constant", "edge", "reflect", "symmetric", "linear_ramp", "wrap"}, optional
        Fill the halo beyond the border of the volume as `numpy.pad` would, instead of clipping it. `fn` may
        then return just the block without its halo, as a valid convolution does. `crop` reaches beyond the
        volume too, so it may start below 0.

    Returns
    -------
    Volume
        The result. Nothing is computed until it is passed to `vp.run`.

    Examples
    --------
    >>> import numpy as np
    >>> import volproc as vp
    >>> from scipy.ndimage import maximum_filter
    >>> image = np.random.default_rng(0).integers(0, 256, (8, 8), np.uint8)
    >>> dilated = vp.map_blocks(image, "out.ome.zarr", fn=maximum_filter, kwargs={"size": 3}, halo=1, block=4)
    >>> report = vp.run(dilated, workers=0, progress=False)
    >>> np.array_equal(dilated.read(), maximum_filter(image, size=3))
    True
    """
    function = UserFunction("fn", fn, kwargs)
    source = open(source)
    operation = MapBlocks(
        source,
        out,
        storage,
        function=function,
        halo=checks.per_axis("halo", halo, source.meta.spatial_axes, source),
        block=block,
        dtype=dtype,
        channels=channels,
        mask=None if mask is None else open_ids(mask),
        needs=needs,
        version=version,
        pad=None if pad is None else checks.one_of("pad", pad, padding.MODES),
    )
    return operation.result()


class MapBlocks(VolumeOperation):
    """The operation behind `vp.map_blocks`.

    It keeps the arguments, and works out the geometry anew whenever it is asked. The source may be the
    result of another operation, such as `vp.fuse`, whose shape is not final until the run is under way.
    """

    name = "map_blocks"  # stored in the output's manifest, so it must never change

    def __init__(
        self,
        source: Volume,
        out: str | os.PathLike[str],
        storage: Storage | None,
        *,
        function: UserFunction,
        halo: tuple[int, ...],
        block: checks.PerAxis | None,
        dtype: DTypeLike | None,
        channels: int | None,
        mask: Volume | None,
        needs: str,
        version: object,
        pad: str | None,
    ) -> None:
        # List every volume that is read, so that a run makes it first, and never overwrites it.
        super().__init__(out, storage, {"source": source, "mask": mask, **function.inputs()})
        self.source = source
        self.function = function
        self.halo = halo
        self.block = block
        self.dtype = dtype
        self.channels = channels
        self.mask = mask
        self.needs = needs
        self.version = version
        self.pad = pad

    def grid(self) -> Grid:
        """Return the blocks: of the user's size, or of a default that suits the source and the output."""
        return grid_for(self.source, self.output, self.block, self.halo)

    def levels(self) -> list[Meta]:
        """Return the one level of the output, with chunks that no two blocks share."""
        meta = derived_meta(self.source.meta, self.dtype, self.channels, None)
        return [self.output.fit(meta, self.grid().block)]

    def stages(self) -> list[Stage]:
        return [MapStage(self)]

    def notes(self) -> list[str]:
        return mask_notes(self.mask, self.source)


class MapStage(Stage):
    """Calls the function on each block. `prepare` and `wanted` are needed only because of the mask."""

    def __init__(self, operation: MapBlocks) -> None:
        super().__init__(
            name="map",  # stored in recipes, so it must never change
            inputs=[operation.source],
            outputs=[operation.volume()],
            grid=operation.grid(),
            halo=operation.halo,
            needs=operation.needs,
        )
        self.function = operation.function
        self.version = operation.version
        self.pad = operation.pad
        self.reads_anywhere = self.pad == "wrap"  # it reads the opposite side of the volume
        self.mask = None if operation.mask is None else Mask(operation.mask, operation.source)
        # Reading the next block in advance is wasted if the mask then turns out to exclude it.
        self.reads_ahead = self.mask is None

    def recipe(self) -> dict[str, Any]:
        """Return what decides the result, besides the inputs, block, halo and storage, which always count.

        If any of it changes, the output is stale. Whatever is left out here can change without notice.
        """
        mask = None if self.mask is None else self.mask.volume
        recipe = self.function.recipe(self.version) | {"mask": mask}
        if self.pad is not None:  # an option that was added later is left out while it is unused
            recipe["pad"] = self.pad
        return recipe

    def prepare(self) -> None:
        """On the driver, before the first block: create the output, and find the blocks inside the mask."""
        super().prepare()
        if self.mask is not None:
            self.mask.survey(self.grid, self.folder)

    def setup(self) -> Iterator[BlockFunction]:
        """Run once in each worker. Anything slow to load would be loaded here, before the `yield`."""
        yield self._compute_block

    def _compute_block(self, block: Block) -> None:
        """Read, compute and write one block. After a crash it may run again, and must write the same."""
        inside = None if self.mask is None else self.mask.read(block.time, block.write_roi)
        if inside is not None and not inside.any():  # only if the mask was too large for `prepare` to survey
            return
        with_halo = block.read(self.inputs[0], pad=self.pad)
        crop = block.crop if self.pad is None else box_of(block.padded_roi)
        core = None if self.pad is None else tuple(block.write_roi.shape)
        result = block.trim(self.function(with_halo, crop, block.time_if_any, core))
        if inside is not None:
            result = np.where(inside, result, result.dtype.type(0))
        block.write(self.outputs[0], result)
