"""Volumes, whether stored or still to be computed."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from volproc import checks
from volproc.algorithms.boxes import shape_of
from volproc.errors import InputError
from volproc.graph.grid import default_block
from volproc.graph.indexing import split_index
from volproc.graph.lineage.reading import warn_if_out_of_date
from volproc.graph.origin import InputOrigin, Origin, OutputOrigin
from volproc.graph.result import Producer, Result
from volproc.graph.view import View, ViewReader
from volproc.storage.fs.file_state import Listing
from volproc.storage.funlib_bridge import to_funlib
from volproc.storage.meta import Meta
from volproc.storage.options import Storage
from volproc.storage.reader import Reader
from volproc.storage.readers.opening import open_levels
from volproc.storage.zarr_n5.array_reader import ChunkedReader
from volproc.storage.zarr_n5.image_output import ImageOutput


class Volume(Result):
    """An image or a volume of labels, which may be far larger than memory.

    `vp.open` and the operations return volumes. Index one with integers and slices to read a part of it.
    Reading never computes: a result must go through `vp.run` first.

    Examples
    --------
    >>> import numpy as np
    >>> import volproc as vp
    >>> volume = vp.open(np.arange(24, dtype="uint8").reshape(2, 3, 4), voxel_size=(2, 0.5, 0.5), unit="um")
    >>> volume.axes, volume.shape, volume.voxel_size
    ('zyx', (2, 3, 4), (2.0, 0.5, 0.5))
    >>> volume[1, 0, :2]
    array([12, 13], dtype=uint8)
    """

    def __init__(self, origin: Origin, level: int = 0, views: tuple[View, ...] = ()) -> None:
        self.origin = origin
        self.level = level
        self.views = views  # one for each call of `open` with options, in order
        self._seen_meta: tuple[Meta, Meta] | None = None  # the last level's, and that through the views

    @property
    def path(self) -> str | None:
        """Where the volume is or will be stored. None for an array in memory."""
        return self.origin.path

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each of `axes`."""
        self._require_known_shape()
        return self.meta.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.axes)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the voxels."""
        return self.meta.dtype

    @property
    def axes(self) -> str:
        """A letter for each axis, in the order tczyx."""
        return self.meta.axes

    @property
    def voxel_size(self) -> tuple[float, ...]:
        """The size of a voxel along each spatial axis, in `unit`."""
        return self.meta.voxel_size

    @property
    def translation(self) -> tuple[float, ...]:
        """The position of the centre of voxel 0 along each spatial axis, in `unit`."""
        self._require_known_shape()
        return self.meta.translation

    @property
    def unit(self) -> str | None:
        """The unit of length, if one is known."""
        return self.meta.unit

    @property
    def is_labels(self) -> bool:
        """Whether the values are object ids. If nobody said, it is true for bool and wide integers."""
        return self.meta.is_labels

    def read(self) -> NDArray[Any]:
        """Read all voxels into memory. For an unfinished result, this is an error.

        If the inputs of a result have been redone since it was made, reading it logs a warning.

        Returns
        -------
        numpy.ndarray
        """
        return self[...]

    def __getitem__(self, key: Any) -> NDArray[Any]:
        reader = self._finished_reader()
        box, index_into_box = split_index(key, reader.meta.shape)
        shape = shape_of(box)
        data = np.empty(shape, reader.meta.dtype) if 0 in shape else reader.read(box)
        return data[index_into_box]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.read(), dtype)

    def boxes(self) -> list[tuple[slice, ...]]:
        """Return the bounding boxes that `vp.segment` or `vp.select` stored with its labels.

        Returns
        -------
        list of tuple of slice
            For each object in the order of the ids, one slice for each axis.
        """
        table = self.stored_boxes()
        if table is None:
            raise InputError(
                f"{self} has no stored boxes: only the whole of level 0 of a result of vp.segment or "
                "vp.select has them. vp.measure finds them for any labels"
            )
        return [tuple(map(slice, starts, stops)) for starts, stops in table.tolist()]

    def to_dask(self) -> Any:
        """Wrap the volume in a lazy array, whose chunks are made of whole chunks of the file.

        Returns
        -------
        dask.array.Array
        """
        import dask.array

        stored = Volume(InputOrigin([self._finished_reader()]))
        meta = stored.meta
        chunks = (1,) * (self.ndim - len(meta.spatial_axes)) + default_block(meta)
        empty = np.empty((0,) * self.ndim, meta.dtype)
        return dask.array.from_array(stored, chunks, name=False, fancy=False, meta=empty)

    def to_funlib(self) -> Any:
        """Wrap the volume for other daisy code.

        Returns
        -------
        funlib.persistence.Array
        """
        return to_funlib(self._finished_reader())

    def like(
        self,
        out: str | os.PathLike[str],
        *,
        dtype: DTypeLike | None = None,
        channels: int | None = None,
        labels: bool | None = None,
        storage: Storage | None = None,
    ) -> Volume:
        """Declare a new volume with this one's shape and calibration, as an output of a `vp.Stage`.

        Parameters
        ----------
        out : path or URL
            Where the new volume will be stored.
        dtype : numpy dtype, optional
            Its type. By default, the type of this volume.
        channels : int, optional
            Its number of channels. By default, as many as this volume has.
        labels : bool, optional
            Whether its values are object ids.
        storage : Storage, optional
            Its format, chunks, shards and codec.

        Returns
        -------
        Volume
            To be listed among the `outputs` of one stage.
        """
        output = ImageOutput(out, storage)
        plan_levels = partial(self._levels_like, dtype, channels, labels)
        plan_levels()  # raises if an argument is wrong
        return Volume(OutputOrigin(output, plan_levels, template=self))

    def __repr__(self) -> str:
        return f"<Volume {self}: {self.axes} {self.meta.shape} {self.dtype}>"

    # What follows is for volproc's own operations.

    @property
    def operation(self) -> Producer | None:
        return self.origin.operation

    @property
    def meta(self) -> Meta:
        """The shape, type and placement. They are an estimate until the operation knows its shape."""
        stored = self.origin.levels()[self.level]
        if self._seen_meta is None or self._seen_meta[0] is not stored:
            meta = stored
            for view in self.views:
                meta = view.meta(meta)
            self._seen_meta = (stored, meta)
        return self._seen_meta[1]

    def stored_boxes(self) -> NDArray[Any] | None:
        """Return the start and stop of each object of finished labels, or None if they are not stored."""
        reader = self._finished_reader()
        is_cropped = any(view.roi is not None or view.time is not None for view in self.views)
        if not self.path or reader.level > 0 or is_cropped:
            return None
        return ImageOutput.at(self.path).read_table("boxes")

    def reader(self) -> Reader:
        """Return a reader, whether or not the volume is finished."""
        reader = self.origin.open(self.level)
        for view in self.views:
            reader = ViewReader(reader, view)
        return reader

    def levels(self) -> list[Volume]:
        """Return this volume, followed by its coarser levels. A region of a volume has no coarser ones."""
        if any(view.roi is not None for view in self.views):
            return [self]
        metas = self.origin.levels()
        levels = [self]
        for level in range(self.level + 1, len(metas)):
            fine = metas[self.level]
            coarse = metas[level]
            coarse_views = []
            for view in self.views:
                coarse_view = view.for_level(fine, coarse)
                coarse_views.append(coarse_view)
                fine = view.meta(fine)
                coarse = coarse_view.meta(coarse)
            levels.append(Volume(self.origin, level, tuple(coarse_views)))
        return levels

    def identity(self) -> dict[str, Any]:
        identity = self.origin.identity(self.level)
        made_by_volproc = "id" in identity
        if made_by_volproc:
            # The id does not change if the user corrects the stored calibration, so that counts too.
            meta = self.origin.levels()[self.level]
            identity["voxel_size"] = _rounded(meta.voxel_size)
            identity["translation"] = _rounded(meta.translation)
            identity["axes"] = meta.axes
            identity["unit"] = meta.unit
        for view in self.views:
            for option, value in view.options().items():
                key = f"{option}'" if option in identity else option
                identity[key] = value
        return identity

    def output_id(self) -> dict[str, Any] | None:
        return self.origin.output_id(self.level)

    def output_position(self) -> int:
        return self.origin.output_position(self.level)

    def require_finished(self) -> None:
        if self.operation is not None:
            self.operation.require_finished()
            return
        manifest = self.origin.open(self.level).manifest()
        if manifest is not None:
            manifest.require_complete(self.path)

    def stores(self) -> list[str]:
        if isinstance(self.origin, InputOrigin):
            return [*super().stores(), *self.origin.open(0).other_stores]
        return super().stores()

    def file_listing(self) -> Listing | None:
        if self.origin.identity_is_exact(self.level):
            return None
        reader = self.reader()
        whole = tuple(slice(0, length) for length in reader.meta.shape)
        return partial(reader.local_files, reader.stored_index(whole))

    def changed(self) -> bool:
        if isinstance(self.origin, InputOrigin):
            return self.origin.changed()
        return super().changed()

    def become(self, other: Result) -> None:
        assert isinstance(other, Volume)
        self.origin.__dict__ = other.origin.__dict__  # the views of this volume share its origin
        self.level = other.level
        self.views = other.views

    def _finished_reader(self) -> Reader:
        """Return a reader for the user. Raise if the volume is unfinished, and warn if it is out of date."""
        self.require_finished()
        if self.operation is None:
            stored = self.origin.open(self.level)
            if isinstance(stored, ChunkedReader):  # volproc writes no other format
                warn_if_out_of_date(self, self.origin, stored.level)
        elif warn_if_out_of_date(self, self.origin, self.level):
            # The operation would plan the shape from its new inputs, so ask the store instead.
            return Volume(InputOrigin(open_levels(self.path)), self.level, self.views).reader()
        return self.reader()

    def _levels_like(self, dtype: DTypeLike | None, channels: int | None, labels: bool | None) -> list[Meta]:
        return [derived_meta(self.meta, dtype, channels, labels)]

    def _require_known_shape(self) -> None:
        if self.operation is not None and not self.operation.shape_is_known():
            raise InputError(f"the extent of {self} is not known until its layout is computed: call vp.run")


def derived_meta(meta: Meta, dtype: DTypeLike | None, channels: int | None, labels: bool | None) -> Meta:
    """Return `meta` with the type, number of channels and kind of values that the user asked for."""
    if channels is not None:
        count = checks.whole("channels", channels, 1)
        meta = meta.with_channels(count if count > 1 else None)
    if dtype is not None and _checked_dtype(dtype) != meta.dtype:
        meta = replace(meta, dtype=_checked_dtype(dtype), labels=None)
    if labels is not None:
        meta = replace(meta, labels=labels)
    return meta


def _checked_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    refusal = InputError(f"dtype must be a bool, integer or float type, not {dtype!r}")
    try:
        native = np.dtype(dtype).newbyteorder("=")
    except TypeError:
        raise refusal from None
    if native.kind not in "biuf":
        raise refusal
    return native


def _rounded(numbers: Sequence[float]) -> list[float]:
    """Drop the last digits, which change when a calibration is stored and read back."""
    return [float(f"{number:.9g}") for number in numbers]
