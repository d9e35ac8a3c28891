"""Origins: where the levels of a volume come from, which is either an input or an output.

Both kinds have the same members: `path`, `operation`, `output`, and the methods `levels`, `open`,
`identity`, `identity_is_exact`, `output_id` and `output_position`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, cast

from volproc.errors import InputError
from volproc.graph import run_state
from volproc.graph.result import Producer, Result
from volproc.storage.fs import paths
from volproc.storage.meta import Meta
from volproc.storage.ome_tiff import OmeTiffOutput
from volproc.storage.reader import Reader
from volproc.storage.readers import formats
from volproc.storage.zarr_n5.added_levels import AddedLevels
from volproc.storage.zarr_n5.image_output import ImageOutput

VolumeOutput = ImageOutput | AddedLevels


class InputOrigin:
    """An image that is stored already, or an array in memory."""

    operation: Producer | None = None
    output = None
    # If true, the voxels of local files stay out of the identity, and only the check of the files sees edits.
    counts_by_files = False

    def __init__(self, readers: Sequence[Reader]) -> None:
        self._readers = readers
        self.path = readers[0].path

    def levels(self) -> Sequence[Meta]:
        """Return the shape, type and placement of each level, finest first."""
        return [reader.meta for reader in self._readers]

    def open(self, level: int) -> Reader:
        return self._readers[level]

    def identity(self, level: int) -> dict[str, Any]:
        """Return what stands for one level in a recipe."""
        taken = run_state.current().input_identities
        if (self, level) not in taken:
            taken[self, level] = self._take_identity(level)
        return dict(taken[self, level])

    def identity_is_exact(self, level: int) -> bool:
        """Return whether any edit of a level changes its identity. If not, its files must be checked."""
        return "content" in self.identity(level) and self._readers[level].identity_is_exact()

    def output_id(self, level: int) -> dict[str, Any] | None:
        """Return the id and revision of one level, or None if volproc did not make it."""
        manifest = self._readers[level].manifest()
        return None if manifest is None else manifest.identity()

    def output_position(self, level: int) -> int:
        """Return the place of the image among the outputs of the operation that made it, from 0."""
        manifest = self._readers[level].manifest()
        if manifest is None or manifest.lead is None:
            return 0
        return manifest.position or 1  # release 0.1.0 says only that it is not the first

    def changed(self) -> bool:
        """Return whether a stored level differs from when the current run took its identity."""
        if self.path is None:
            return False
        taken = run_state.current().input_identities
        levels = [level for level in range(len(self._readers)) if (self, level) in taken]
        return any(self._take_identity(level) != taken[self, level] for level in levels)

    def _take_identity(self, level: int) -> dict[str, Any]:
        """An image that volproc made counts by its id. Any other counts by its metadata and content."""
        reader = self._readers[level]
        meta = reader.meta
        manifest = reader.manifest()
        if manifest is not None:
            identity = manifest.identity() | {"level": reader.level}
            if reader.stored_axes != meta.axes:
                identity["read as"] = reader.stored_axes
            return identity
        identity = _described(meta)
        if self.counts_by_files and self.path is not None and "://" not in self.path:
            _, name_in_file = formats.split(self.path) or (None, "")
            return identity | {"read as": reader.stored_axes, "image in file": name_in_file}
        return identity | {"content": reader.identity()}


class FilledOrigin(InputOrigin):
    """An image that exists already, and whose voxels the user's code writes during `operation`.

    Its content is not known when a run is planned. So it counts by the id of that operation, and once that
    is finished, by its files.
    """

    operation: Producer

    def __init__(self, stored: InputOrigin, operation: Producer) -> None:
        super().__init__(stored._readers)
        self.operation = operation

    def identity(self, level: int) -> dict[str, Any]:
        # The path tells apart the images that one operation fills.
        place = {"path": paths.relative(str(self.path), self.operation.path), "level": level}
        return _described(self._readers[level].meta) | self.operation.output_id() | place

    def identity_is_exact(self, level: int) -> bool:
        return False

    def output_id(self, level: int) -> dict[str, Any] | None:
        return self.operation.output_id()

    def changed(self) -> bool:
        return not self.operation.is_finished()


class OutputOrigin:
    """An image that stages write. Every writable volume has an origin of this type.

    Parameters
    ----------
    output
        Where the levels are stored.
    plan_levels
        Returns the levels. It is called each time, since they may depend on results still to be computed.
    operation
        The operation that owns the output. A volume from `Volume.like` has none until a stage claims it.
    base
        For levels that are added in place: the image's own levels, which come before them.
    template
        For a volume from `Volume.like`: the volume whose grid it has.
    """

    def __init__(
        self,
        output: VolumeOutput | OmeTiffOutput,
        plan_levels: Callable[[], Sequence[Meta]],
        operation: Producer | None = None,
        *,
        base: Origin | None = None,
        template: Result | None = None,
    ) -> None:
        self.output = cast(VolumeOutput, output)  # no stage writes to an OME-TIFF, so it is only opened
        self.path = output.path
        self.plan_levels = plan_levels
        self.base = base
        self.template = template
        self._operation = operation

    @property
    def operation(self) -> Producer:
        if self._operation is None:
            raise InputError(f"no stage lists {self.path} among its outputs")
        return self._operation

    def claim(self, operation: Producer, plan_levels: Callable[[], Sequence[Meta]]) -> None:
        """Give a volume from `Volume.like` to the operation that will write it."""
        if self._operation is not None:
            raise InputError(f"{self.path} is the output of another stage already")
        self._operation = operation
        self.plan_levels = plan_levels

    def levels(self) -> Sequence[Meta]:
        return self.plan_levels()

    def open(self, level: int) -> Reader:
        if self.base is not None and level < len(self.base.levels()):
            return self.base.open(level)
        return self.output.open_level(level, self.levels()[level])

    def identity(self, level: int) -> dict[str, Any]:
        if self.base is not None and level < len(self.base.levels()):
            return self.base.identity(level)
        return self.operation.output_id() | {"level": level}

    def identity_is_exact(self, level: int) -> bool:
        if self.base is not None and level < len(self.base.levels()):
            return self.base.identity_is_exact(level)
        return False

    def output_id(self, level: int) -> dict[str, Any] | None:
        if self.base is not None and level < len(self.base.levels()):
            return self.base.output_id(level)
        return self.operation.output_id()

    def output_position(self, level: int) -> int:
        if self.base is not None and level < len(self.base.levels()):
            return self.base.output_position(level)
        return list(self.operation.outputs).index(self.output)


Origin = InputOrigin | OutputOrigin


def _described(meta: Meta) -> dict[str, Any]:
    return {
        "shape": meta.shape,
        "dtype": meta.dtype.name,
        "axes": meta.axes,
        "voxel_size": meta.voxel_size,
        "translation": meta.translation,
        "unit": meta.unit,
    }
