"""`vp.Stage`: a stage that the user writes, and the operation that runs it."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from volproc import checks
from volproc.errors import InputError, VolprocError
from volproc.graph import stage as internal
from volproc.graph.grid import Grid
from volproc.graph.opening import open
from volproc.graph.operation import Operation
from volproc.graph.origin import OutputOrigin
from volproc.graph.volume import Volume
from volproc.ops.pyramid.label_levels import levels_for_labels
from volproc.ops.volume_operation import grid_for
from volproc.storage.fs.atomic import file_digest
from volproc.storage.meta import Meta
from volproc.storage.reader import Reader
from volproc.storage.zarr_n5.image_output import ImageOutput

# What `Stage.__init__` sets. A recipe holds all these names if an attribute refers back to the stage, as a
# bound method does. So adding or renaming one would make such outputs stale.
_BASE_ATTRIBUTES = {"inputs", "outputs", "needs", "name", "halo", "_files", "_version", "_block"}


class Stage(ABC):
    """A pass over the blocks of a volume that you write yourself.

    Subclass it to load something once in each worker, or to have several inputs or outputs, and write
    `setup`. The code and attributes of your class are part of the recipe. You may give them any names
    but `inputs`, `outputs`, `halo`, `needs`, `name`, `reads_anywhere`, `setup` and `recipe`.

    Parameters
    ----------
    inputs : list of Volume, path or array
        The volumes that the block function reads, finished or not.
    outputs : list of Volume
        The volumes that it writes, each from `Volume.like`. They must have one shape.
    block : int or sequence of int, optional
        The shape of a block, in spatial voxels. By default it is chosen to suit the first output.
    halo : int or sequence of int
        The voxels that a block reads beyond its own.
    needs : {"cpu", "gpu"}
        The class of worker.
    name : str, optional
        The name in progress bars and recipes. By default it is the name of your class, in lower case.
    files : list of path
        Files whose content belongs in the recipe, such as weights.
    version : optional
        A value that stands in the recipe for the code and attributes of your class.

    Attributes
    ----------
    inputs, outputs : tuple of Volume
        The outputs can feed later operations.
    reads_anywhere : bool
        Set it to True on your class to read beyond a block's halo, or to read an input in `setup`. The
        stage then waits until its inputs are finished.

    Examples
    --------
    >>> import numpy as np
    >>> import volproc as vp
    >>> class Double(vp.Stage):
    ...     def setup(self):
    ...         def process(block):
    ...             block.write(self.outputs[0], 2 * block.read(self.inputs[0]))
    ...
    ...         yield process
    >>> image = vp.open(np.ones((4, 4), "uint8"))
    >>> stage = Double(inputs=[image], outputs=[image.like("double.ome.zarr")], block=2)
    >>> vp.run(stage, workers=0, progress=False).computed
    4
    >>> stage.outputs[0][0]
    array([2, 2, 2, 2], dtype=uint8)
    """

    reads_anywhere = False

    def __init__(
        self,
        *,
        inputs: Sequence[Any] = (),
        outputs: Sequence[Volume] = (),
        block: checks.PerAxis | None = None,
        halo: checks.PerAxis = 0,
        needs: str = "cpu",
        name: str | None = None,
        files: Sequence[str | os.PathLike[str]] = (),
        version: object = None,
    ) -> None:
        if not isinstance(inputs, list | tuple) or not isinstance(outputs, list | tuple):
            raise InputError("the inputs and outputs of a stage are lists of volumes")
        self.inputs = tuple(map(open, inputs))
        self.outputs = tuple(outputs)
        self.needs = checks.one_of("needs", needs, internal.RESOURCES)
        self.name = name or type(self).__name__.lower()
        self._files = [os.path.abspath(file) for file in files]
        self._version = version
        self._block = block
        for file in self._files:
            if not os.path.isfile(file):
                raise InputError(f"{file} does not exist")
        if not self.outputs or not all(map(_is_from_like, self.outputs)):
            raise InputError(f"stage {self.name} needs at least one output, each made with Volume.like")
        template = _template(self.outputs[0])
        self.halo = checks.per_axis("halo", halo, template.meta.spatial_axes, template)
        CustomOperation(self).claim_outputs()

    @abstractmethod
    def setup(self) -> Iterator[internal.BlockFunction]:
        """Load what a worker needs, yield the block function, and then clean up.

        This runs once in each worker. Attributes that it sets are no part of the recipe.

        Yields
        ------
        callable
            A function that takes a `Block`, reads it from the inputs, and writes it to the outputs.
        """

    def recipe(self) -> dict[str, Any]:
        """Return all that decides the result, besides the inputs, files, block and halo.

        Returns
        -------
        dict
            By default, the code and attributes of your class, or else `version`.
        """
        if self._version is not None:
            return {"version": self._version}
        attributes = {name: value for name, value in vars(self).items() if name not in _BASE_ATTRIBUTES}
        return {"code": type(self), "attributes": attributes}


class CustomOperation(Operation):
    """Runs one `Stage` that the user wrote, and owns all its outputs."""

    extra_operations = staticmethod(levels_for_labels)

    def __init__(self, stage: Stage) -> None:
        self.name = stage.name
        self.stage = stage
        inputs = {f"input {position}": volume for position, volume in enumerate(stage.inputs)}
        for position, template in enumerate(map(_template, stage.outputs)):
            if template not in stage.inputs:  # the shape of an output depends on it all the same
                inputs[f"grid {position}"] = template
        super().__init__([_image_output(volume) for volume in stage.outputs], inputs)

    def claim_outputs(self) -> None:
        """Become the operation of the stage's output volumes, and give them chunks that suit the blocks."""
        grid = self.grid()
        for volume in self.stage.outputs:
            meta = _template(volume).meta
            if meta.spatial_shape != grid.shape or meta.n_times != grid.times:
                raise InputError(f"the outputs of stage {self.name} differ in shape; they must share a grid")
            origin = volume.origin
            assert isinstance(origin, OutputOrigin)
            origin.claim(self, partial(self._fit_levels, _image_output(volume), origin.plan_levels))
            origin.levels()  # raises if the blocks cut the chunks that the user chose

    def grid(self) -> Grid:
        first = self.stage.outputs[0]
        return grid_for(_template(first), _image_output(first), self.stage._block, self.stage.halo)

    def stages(self) -> list[internal.Stage]:
        return [CustomStage(self.stage, self.grid())]

    def _fit_levels(self, output: ImageOutput, plan_levels: Callable[[], Sequence[Meta]]) -> list[Meta]:
        return [output.fit(meta, self.grid().block) for meta in plan_levels()]


class CustomStage(internal.Stage):
    """What the engine sees of a user's `Stage`. The names of the user's class cannot clash with it."""

    def __init__(self, stage: Stage, grid: Grid) -> None:
        super().__init__(
            name=stage.name,
            grid=grid,
            inputs=stage.inputs,
            outputs=stage.outputs,
            halo=stage.halo,
            needs=stage.needs,
        )
        self.reads_anywhere = stage.reads_anywhere
        self._stage = stage

    def recipe(self) -> dict[str, Any]:
        recipe = {}
        for position, file in enumerate(self._stage._files):
            recipe[internal.numbered_key("file", position)] = file_digest(file)
        return recipe | self._stage.recipe()

    def reader(self, volume: Volume) -> Reader:
        # The recipe knows only the volumes that the stage lists, so a change of any other would go unseen.
        if volume not in self.inputs and volume not in self.outputs:
            raise VolprocError(f"{volume} is not among the inputs of stage {self.name}")
        return super().reader(volume)

    def setup(self) -> Iterator[internal.BlockFunction]:
        attributes = vars(self._stage)
        before = dict(attributes)
        try:
            steps = self._stage.setup()
            function = next(steps, None) if isinstance(steps, Iterator) else None
            if not callable(function):
                raise TypeError(f"setup of stage {self.name} must yield its block function")
            yield function
            next(steps, None)
        finally:
            # What `setup` kept on the stage, such as a network, must not change the recipe of a later run.
            attributes.clear()
            attributes.update(before)


def _is_from_like(volume: object) -> bool:
    if not isinstance(volume, Volume) or not isinstance(volume.origin, OutputOrigin):
        return False
    return volume.origin.template is not None


def _template(volume: Volume) -> Volume:
    """Return the volume whose `like` made `volume`."""
    assert isinstance(volume.origin, OutputOrigin) and isinstance(volume.origin.template, Volume)
    return volume.origin.template


def _image_output(volume: Volume) -> ImageOutput:
    assert isinstance(volume.origin.output, ImageOutput)
    return volume.origin.output
