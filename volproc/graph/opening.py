"""Opening a file, a store or an array as a volume, or a part of one."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from volproc import checks
from volproc.errors import InputError
from volproc.graph.origin import FilledOrigin, InputOrigin
from volproc.graph.replay import reopenable
from volproc.graph.result import Result
from volproc.graph.view import View
from volproc.graph.volume import Volume
from volproc.storage.readers.opening import open_levels


@reopenable
def open(
    source: Any,
    *,
    level: int = 0,
    channel: int | str | Sequence[int | str] | None = None,
    time: int | slice | None = None,
    roi: Any = None,
    axes: str | None = None,
    voxel_size: float | Sequence[float] | None = None,
    translation: float | Sequence[float] | None = None,
    unit: str | None = None,
    labels: bool | None = None,
    pattern: str | None = None,
    after: Result | None = None,
) -> Volume:
    """Open a volume without reading its voxels.

    Parameters
    ----------
    source : path, URL, array or Volume
        A file, a store, a folder or glob of slices, an array, or a volume that may be unfinished.
    level : int
        The level of a multiscale image. Level 0 is the finest.
    channel : int, str or list of them, optional
        Take one channel, by index or name, and drop the channel axis. A list takes several, in its order.
    time : int or slice, optional
        Take one time point, and drop the time axis. A slice takes a range of them.
    roi : tuple of slice or funlib.geometry.Roi, optional
        Take a spatial region, in voxels of `level`.
    axes : str, optional
        The axes in the order in which they are stored, such as "yxc", in place of what the file says.
    voxel_size : float or sequence of float, optional
        The size of a voxel of `level`, in place of what the file says.
    translation : float or sequence of float, optional
        The position of the centre of voxel 0, in place of what the file says.
    unit : str, optional
        The unit of length. Sizes that the file gives in another unit are converted.
    labels : bool, optional
        Whether the values are object ids. If they are, a picture with a palette gives its indices.
    pattern : str, optional
        For a folder of blocks: a regular expression that finds each block's position in its name.
    after : result of `vp.from_daisy`, optional
        What fills this array, which must exist already. Operations on the volume wait until that is
        finished, and are stale once it has been redone.

    Returns
    -------
    Volume

    Examples
    --------
    >>> import numpy as np
    >>> import volproc as vp
    >>> np.save("stack.npy", np.zeros((2, 8, 64, 64), "uint16"))
    >>> vp.open("stack.npy", axes="czyx").shape
    (2, 8, 64, 64)
    >>> vp.open("stack.npy", axes="czyx", channel=1, roi=np.s_[:4, :32, :32]).shape
    (4, 32, 32)
    """
    if isinstance(source, Volume):
        if axes not in (None, source.axes) or pattern is not None:
            raise InputError(f"axes= and pattern= apply to files and arrays; {source} is open already")
        volume = source
    elif isinstance(source, Mapping) and source and not hasattr(source, "file"):  # h5py's groups are mappings
        raise InputError(f"one volume is needed here; pick one of the images, such as {next(iter(source))!r}")
    elif isinstance(source, Result):
        raise InputError(f"{source} is a {type(source).__name__.lower()}, but a volume is needed here")
    else:
        recalibrated = voxel_size is not None
        readers = open_levels(
            source, axes=axes, pattern=pattern, recalibrated=recalibrated, labels=bool(labels)
        )
        volume = Volume(InputOrigin(readers))
    if after is not None:
        volume = _filled_by(after, volume)

    level = checks.whole("level", level)
    if level > 0:
        levels = volume.levels()
        if level >= len(levels):
            raise InputError(f"{volume} has no level {level}: its last is {len(levels) - 1}")
        volume = levels[level]

    view = View.checked(
        volume.meta,
        volume,
        channel=channel,
        time=time,
        labels=labels,
        roi=roi,
        voxel_size=voxel_size,
        translation=translation,
        unit=unit,
    )
    if roi is not None:
        volume._require_known_shape()
    if not view.options():
        return volume
    return Volume(volume.origin, volume.level, (*volume.views, view))


@reopenable
def open_ids(source: Any, **options: Any) -> Volume:
    """Open labels or a mask. Unlike `open`, this takes a picture with a palette for its indices."""
    if isinstance(source, str | os.PathLike):
        readers = open_levels(
            source,
            axes=options.pop("axes", None),
            pattern=options.pop("pattern", None),
            recalibrated="voxel_size" in options,
            labels=options.get("labels", True),
        )
        source = Volume(InputOrigin(readers))
    return open(source, **options)


def _filled_by(result: Result, volume: Volume) -> Volume:
    if not isinstance(result, Result) or result.operation is None:
        raise InputError(f"after= takes what vp.from_daisy returns, not {result!r}")
    if type(volume.origin) is not InputOrigin or volume.path is None:
        raise InputError(f"after= needs the path of a stored array that {result} fills, not {volume!r}")
    return Volume(FilledOrigin(volume.origin, result.operation), volume.level, volume.views)
