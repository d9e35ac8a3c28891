"""Reading MRC and CCP4 files, the volumes and image stacks of electron microscopy."""

from __future__ import annotations

import math
import warnings
from typing import Any

import numpy as np

from volproc.errors import InputError
from volproc.storage.file_metadata import OpenOptions
from volproc.storage.reader import Reader
from volproc.storage.readers.five_axes import Header
from volproc.storage.readers.microscopes.libraries import using
from volproc.storage.readers.microscopes.mapped import MappedReader, Placement

_AXIS_OF_NUMBER = {1: "x", 2: "y", 3: "z"}
# IMOD marks its files in a part of the header that the standard leaves free, and keeps its flags beside that.
_IMOD_STAMP = 1146047817
_IMOD_STAMP_WORD = 10
_IMOD_SIGNED_BYTES = 1


def open_mrc(file: str, image_name: str, options: OpenOptions) -> list[Reader]:
    """Return the only level of an MRC file. A stack of volumes has them along t."""
    with using("mrcfile", "mrc", file) as mrcfile:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # many programs leave out the marks that mrcfile warns of
            with mrcfile.open(file, header_only=True, permissive=True) as mrc:
                stated = mrc.header.copy()
                is_compressed = type(mrc) is not mrcfile.mrcfile.MrcFile
        if is_compressed:
            raise InputError(f"{file} is compressed as a whole, so no part of it can be read; unpack it")
        dtype = mrcfile.utils.data_dtype_from_header(stated)
        shape = mrcfile.utils.data_shape_from_header(stated)

        axes = ("t" + _spatial_axes(stated))[-len(shape) :]
        if len(shape) == 2 and "z" in axes:
            raise InputError(f"{file} is a single section along {axes}; volproc reads planes of y and x")
        steps = {axis: _step(stated, axis) for axis in "zyx"}
        header = Header(
            lengths=dict(zip(axes, shape, strict=True)),
            dtype=np.dtype("uint8") if dtype == np.int8 and _has_unsigned_bytes(stated) else dtype,
            steps=steps,
            unit="angstrom",
            translation=_translation(stated, steps),
        )
        strides = {axis: math.prod(shape[at + 1 :]) * dtype.itemsize for at, axis in enumerate(axes)}
        placement = Placement(file, [stated.nbytes + int(stated.nsymbt)], strides)
    return [MappedReader(file, header, placement, options)]


def _spatial_axes(stated: Any) -> str:
    """Return the axes of the sections, the rows and the columns."""
    axes = "".join(_AXIS_OF_NUMBER.get(int(number), "") for number in (stated.maps, stated.mapr, stated.mapc))
    return axes if sorted(axes) == sorted("zyx") else "zyx"  # cameras leave the numbers at 0


def _step(stated: Any, axis: str) -> float:
    """Return the size of a voxel in angstroms, or 0 if the file states none."""
    intervals = int(stated[f"m{axis}"])
    if intervals <= 0:
        return 0
    return float(f"{stated.cella[axis] / intervals:.7g}")  # the digits that a float32 holds


def _translation(stated: Any, steps: dict[str, float]) -> dict[str, float]:
    """Return the position of voxel 0: the origin if there is one, and else that of the first index."""
    origin = {axis: float(f"{stated.origin[axis]:.7g}") for axis in "zyx"}
    if any(origin.values()) and all(map(math.isfinite, origin.values())):
        return origin
    first_indices = zip(_spatial_axes(stated), (stated.nzstart, stated.nystart, stated.nxstart), strict=True)
    return {axis: int(first) * steps[axis] for axis, first in first_indices}


def _has_unsigned_bytes(stated: Any) -> bool:
    words = np.frombuffer(stated.extra2.tobytes(), stated.mode.dtype)
    stamp, flags = words[_IMOD_STAMP_WORD : _IMOD_STAMP_WORD + 2].tolist()
    return stamp == _IMOD_STAMP and not flags & _IMOD_SIGNED_BYTES
