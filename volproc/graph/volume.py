"""Volumes, stored or still to be made, and `open`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

from volproc import checks
from volproc.errors import InputError
from volproc.graph.origin import Stored
from volproc.graph.result import Result
from volproc.graph.view import View, ViewReader
from volproc.storage.funlib_bridge import to_funlib
from volproc.storage.meta import Meta
from volproc.storage.options import Storage
from volproc.storage.reader import Reader
from volproc.storage.readers.opening import open_levels
from volproc.storage.zarr_n5.image_output import ImageOutput

if TYPE_CHECKING:
    from volproc.graph.operation import Operation


class Origin(Protocol):
    """Where the levels of a volume come from: a file, an array or an operation."""

    @property
    def path(self) -> str | None: ...
    @property
    def operation(self) -> Operation | None: ...
    def levels(self) -> Sequence[Meta]: ...
    def open(self, level: int) -> Reader: ...
    def identity(self, level: int) -> dict[str, Any]: ...


class Volume(Result):
    """An image or label volume. `vp.open` and the operations make them."""

    def __init__(self, origin: Origin, level: int = 0, views: tuple[View, ...] = ()) -> None:
        self.origin, self.level, self.views = origin, level, views

    @property
    def path(self) -> str | None:
        return self.origin.path

    @property
    def shape(self) -> tuple[int, ...]:
        return self._final_meta().shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.meta.dtype

    @property
    def axes(self) -> str:
        """The volume's axes, in the order tczyx."""
        return self.meta.axes

    @property
    def voxel_size(self) -> tuple[float, ...]:
        return self.meta.voxel_size

    @property
    def translation(self) -> tuple[float, ...]:
        """The centre of voxel 0."""
        return self._final_meta().translation

    @property
    def unit(self) -> str | None:
        return self.meta.unit

    @property
    def is_labels(self) -> bool:
        return self.meta.is_labels

    def read(self) -> NDArray[Any]:
        """All voxels. An unfinished result raises; reading never computes."""
        return self[...]

    def __getitem__(self, key: Any) -> NDArray[Any]:
        self.require_finished()
        source = self.source()
        index, steps = _bounds(key, source.meta.shape)
        lengths = [part.stop - part.start for part in index]
        return (source.read(index) if all(lengths) else np.empty(lengths, source.meta.dtype))[steps]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.read(), dtype)

    def boxes(self) -> list[tuple[slice, ...]]:
        """The bounding box of each object of a segmentation, in id order: one slice for each axis."""
        self.require_finished()
        whole = self.source().level == 0 and all(v.roi is None and v.time is None for v in self.views)
        table = ImageOutput.at(self.path).read_table("boxes") if whole and self.path else None
        if table is None:
            raise InputError(
                f"{self} has no stored boxes: they cover the whole of level 0 of what vp.segment "
                "wrote. vp.measure finds them for any labels"
            )
        return [tuple(map(slice, *box)) for box in table.tolist()]

    def to_funlib(self) -> Any:
        """This volume as a `funlib.persistence.Array`, for other daisy code."""
        self.require_finished()
        return to_funlib(self.source())

    def like(
        self,
        out: str | os.PathLike[str],
        *,
        dtype: DTypeLike | None = None,
        channels: int | None = None,
        labels: bool | None = None,
        storage: Storage | None = None,
    ) -> Volume:
        """A volume at `out` on this one's grid, to list among the outputs of a `vp.Stage`."""
        from volproc.ops.custom import Draft  # which builds on this module

        return Volume(Draft(self, out, dtype, channels, labels, storage))

    def __repr__(self) -> str:
        return f"<Volume {self}: {self.axes} {self.meta.shape} {self.dtype}>"

    # What follows is for volproc's own operations.

    @property
    def operation(self) -> Operation | None:
        return self.origin.operation

    @property
    def meta(self) -> Meta:
        """The geometry. It is an estimate while an operation before it is not settled."""
        meta = self.origin.levels()[self.level]
        for view in self.views:
            meta = view.meta(meta)
        return meta

    def source(self) -> Reader:
        """A reader, whether or not the volume is finished."""
        source = self.origin.open(self.level)
        for view in self.views:
            source = ViewReader(source, view)
        return source

    def levels(self) -> list[Volume]:
        """This volume, then its coarser levels. A region of a volume has none."""
        if any(view.roi is not None for view in self.views):
            return [self]
        metas, found = self.origin.levels(), [self]
        for level in range(self.level + 1, len(metas)):
            fine, coarse, views = metas[self.level], metas[level], []
            for view in self.views:
                views.append(view.for_level(fine, coarse))
                fine, coarse = view.meta(fine), views[-1].meta(coarse)
            found.append(Volume(self.origin, level, tuple(views)))
        return found

    def identity(self) -> dict[str, Any]:
        identity = self.origin.identity(self.level)
        if "id" in identity:  # one of ours, whose calibration the user may have mended since
            meta = self.origin.levels()[self.level]
            numbers = {"voxel_size": meta.voxel_size, "translation": meta.translation}
            identity |= {key: [float(f"{x:.9g}") for x in values] for key, values in numbers.items()}
            identity |= {"axes": meta.axes, "unit": meta.unit}
        for view in self.views:
            identity |= {f"{key}'" if key in identity else key: v for key, v in view.options().items()}
        return identity

    def require_finished(self) -> None:
        if self.operation is not None:
            self.operation.require_finished()
        elif (stored := self.origin.open(self.level).manifest()) is not None:
            stored.require_complete(self.path)

    def stores(self) -> list[str]:
        others = self.origin.open(0).other_stores if isinstance(self.origin, Stored) else ()
        return [*super().stores(), *others]

    def changed(self) -> bool:
        return self.origin.changed() if isinstance(self.origin, Stored) else super().changed()

    def _final_meta(self) -> Meta:
        if self.operation is not None and not self.operation.settled():
            raise InputError(f"the extent of {self} is not known until its layout is computed: call vp.run")
        return self.meta


def open(
    source: Any,
    *,
    level: int = 0,
    channel: int | str | None = None,
    time: int | None = None,
    roi: Any = None,
    axes: str | None = None,
    voxel_size: float | Sequence[float] | None = None,
    translation: float | Sequence[float] | None = None,
    unit: str | None = None,
    labels: bool | None = None,
    pattern: str | None = None,
) -> Volume:
    """Open a volume without reading its voxels.

    Parameters
    ----------
    source
        A path or URL, an array, or a `Volume`, finished or not.
    level
        The level of a multiscale image; 0 is the finest.
    channel, time
        Take one channel (by index or name) or one time point, and drop that axis.
    roi
        A region in voxels of `level`: a tuple of spatial slices, or a funlib `Roi`.
    axes
        The axes in the order in which they are stored, such as "yxc".
    voxel_size, translation, unit
        The calibration of `level`, in place of the file's. `translation` is the centre of voxel 0.
    labels
        Whether the values are object ids.
    pattern
        For a folder of blocks: a regular expression that finds each block's place in its name.
    """
    if isinstance(source, Volume):
        if axes not in (None, source.axes) or pattern is not None:
            raise InputError(f"axes= and pattern= apply to files and arrays; {source} is open already")
        volume = source
    elif isinstance(source, Result):
        raise InputError(f"{source} is a {type(source).__name__.lower()}, but a volume is needed here")
    else:
        sized = voxel_size is not None
        volume = Volume(Stored(open_levels(source, axes=axes, pattern=pattern, recalibrated=sized)))
    if checks.whole("level", level):
        levels = volume.levels()
        if level >= len(levels):
            raise InputError(f"{volume} has no level {level}: its last is {len(levels) - 1}")
        volume = levels[int(level)]
    placement = {"roi": roi, "voxel_size": voxel_size, "translation": translation, "unit": unit}
    view = View.checked(volume.meta, volume, channel=channel, time=time, labels=labels, **placement)
    if roi is not None:
        volume._final_meta()
    return Volume(volume.origin, volume.level, (*volume.views, view)) if view.options() else volume


def _bounds(key: Any, shape: tuple[int, ...]) -> tuple[tuple[slice, ...], tuple[Any, ...]]:
    """Split a numpy-style index into a box to read, and an index into that box."""
    parts = list(key) if isinstance(key, tuple) else [key]
    gap = next((i for i, part in enumerate(parts) if part is Ellipsis), len(parts))
    parts = parts[:gap] + parts[gap + 1 :]
    if len(parts) > len(shape):
        raise IndexError(f"{len(parts)} indices for a volume of {len(shape)} axes")
    parts[gap:gap] = [slice(None)] * (len(shape) - len(parts))
    box: list[slice] = []
    steps: list[slice | int] = []
    for part, n in zip(parts, shape, strict=True):
        if not isinstance(part, slice | int | np.integer):
            raise IndexError(f"a volume takes integers and slices as indices, not {part!r}")
        picked = range(n)[part]
        if isinstance(picked, range):
            low, high = sorted((picked[0], picked[-1])) if picked else (0, -1)
            box.append(slice(low, high + 1))
            steps.append(slice(None, None, picked.step))
        else:
            box.append(slice(picked, picked + 1))
            steps.append(0)
    return tuple(box), tuple(steps)
