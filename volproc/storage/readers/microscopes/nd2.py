"""Reading Nikon's ND2 files.

A file is a sequence of frames, each with all channels of one plane. Nested loops over time, stage positions
and z number the frames.
"""

from __future__ import annotations

import math
import mmap
import threading
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.algorithms.boxes import Box
from volproc.errors import InputError
from volproc.storage.file_metadata import OpenOptions
from volproc.storage.reader import Reader
from volproc.storage.readers import acquisitions
from volproc.storage.readers.five_axes import (
    FiveAxesReader,
    Header,
    channel_settings,
    colour_channels,
    positions_in,
)
from volproc.storage.readers.microscopes.libraries import using
from volproc.storage.stage_position import StagePosition

_POSITION = "position"
_AXIS_OF_LOOP = {"TimeLoop": "t", "NETimeLoop": "t", "ZStackLoop": "z", "XYPosLoop": _POSITION}


def list_images(file: str) -> list[str]:
    """Return the name of each stage position that the acquisition reached."""
    return _open(file).names


def open_nd2(file: str, image_name: str, options: OpenOptions) -> list[Reader]:
    """Return the only level of one stage position."""
    opened = _open(file)
    position = acquisitions.choose_image(opened.names, file, image_name)
    planned = opened.length(_POSITION)
    if len(opened.names) < planned:
        options.warnings.append(acquisitions.stopped_warning(file, len(opened.names), planned, "positions"))
    path = f"{file}/{opened.names[position]}" if len(opened.names) > 1 else file
    with using("nd2", "nd2", file):
        header = _header(opened, position, path, options)
    return [ND2Reader(path, file, position, header, options)]


class _File:
    """An open file, which threads may share. It closes when nothing refers to it any more."""

    def __init__(self, file: str, library: Any) -> None:
        self.nd2 = library.ND2File(file)
        weakref.finalize(self, self.nd2.close)
        self.lock = threading.Lock()
        self.loops: dict[str, Any] = {}  # outermost first
        for loop in self.nd2.experiment:
            axis = _AXIS_OF_LOOP.get(loop.type)
            if axis is not None and axis not in self.loops:
                self.loops[axis] = loop
            elif loop.count > 1:
                raise acquisitions.unnamed_axis_error(file, loop.type, loop.count)
        attributes = self.nd2.attributes
        self.frame_count = attributes.sequenceCount  # fewer than the loops say, if they were stopped
        self.frame_shape = (attributes.channelCount or 1, attributes.heightPx, attributes.widthPx, -1)
        self.points = self.loops[_POSITION].parameters.points if _POSITION in self.loops else []
        names = acquisitions.usable_names([point.name for point in self.points] or [None])
        self.names = [name for at, name in enumerate(names) if self.frame_number(at, 0, 0) < self.frame_count]

    def length(self, axis: str) -> int:
        return self.loops[axis].count if axis in self.loops else 1

    def frame_number(self, position: int, time: int, z: int) -> int:
        steps = {_POSITION: position, "t": time, "z": z}
        number = 0
        for axis, loop in self.loops.items():
            number = number * loop.count + steps[axis]
        return number


@acquisitions.cached_by_file
def _open(file: str) -> _File:
    with using("nd2", "nd2", file) as library:
        return _File(file, library)


class ND2Reader(FiveAxesReader):
    """One stage position. The colours of a camera are channels."""

    def __init__(self, path: str, file: str, position: int, header: Header, options: OpenOptions) -> None:
        super().__init__(path, *header.interpreted(path, options), header.axes)
        self.stage_position = header.stage_position
        self._file = file
        self._position = position

    def connect(self) -> None:
        """Do nothing, since all positions share the open file."""

    def fill(self, handle: None, index: Box, out: NDArray[Any]) -> None:
        opened = _open(self._file)
        times, channels, slices, rows, columns = index
        for (time, z), (time_in_out, z_in_out) in positions_in((times, slices)):
            with opened.lock:
                frame = opened.nd2.read_frame(opened.frame_number(self._position, time, z))
            memory = _memory_behind(frame)
            if memory is None and not opened.nd2.is_legacy:  # the library makes up zeros for a lost frame
                raise acquisitions.missing_plane_error(self.location, (time, channels.start, z))
            if frame.dtype != out.dtype:
                raise InputError(f"{self.location} changed since it was opened: it now holds {frame.dtype}")
            frame = frame.reshape(opened.frame_shape)
            for (channel,), (channel_in_out,) in positions_in((channels,)):
                camera, colour = divmod(channel, frame.shape[-1])
                out[time_in_out, channel_in_out, z_in_out] = frame[camera, rows, columns, colour]
            if isinstance(memory, mmap.mmap):  # the pages read would count as a worker's memory
                memory.madvise(mmap.MADV_DONTNEED)


def _memory_behind(array: Any) -> Any:
    """Return the map of a file or the bytes that `array` shows, or None if it has memory of its own."""
    while isinstance(array, np.ndarray):
        array = array.base
    return array


def _header(opened: _File, position: int, path: str, options: OpenOptions) -> Header:
    nd2 = opened.nd2
    planned = {"t": opened.length("t"), "z": opened.length("z")}
    present = [
        (time, 0, z)
        for time, z in np.ndindex(*planned.values())
        if opened.frame_number(position, time, z) < opened.frame_count
    ]
    lengths = acquisitions.whole_lengths(present, planned, path, options)
    attributes = nd2.attributes
    lengths |= {"c": attributes.componentCount, "y": attributes.heightPx, "x": attributes.widthPx}

    channels = nd2.metadata.channels or []
    steps = {}
    if channels:
        volume = channels[0].volume
        calibrations = zip("xy", volume.axesCalibration, volume.axesCalibrated, strict=False)
        steps = {axis: size for axis, size, is_calibrated in calibrations if is_calibrated}
    if "z" in opened.loops:
        steps["z"] = abs(opened.loops["z"].parameters.stepUm)
    if "t" in opened.loops:
        steps["t"] = _time_step(opened.loops["t"].parameters)

    settings = []
    for channel in (each.channel for each in channels):
        if nd2.components_per_channel == 3:
            settings += colour_channels(channel.name)
        else:
            settings.append(channel_settings(channel.name, channel.color[:3]))
    is_compressed = nd2.is_legacy or attributes.compressionType == "lossless"
    return Header(
        lengths,
        nd2.dtype,
        steps,
        chunks={"y": lengths["y"], "x": lengths["x"]} if is_compressed else None,
        channels=settings,
        stage_position=_stage_position(opened, position),
    )


def _time_step(parameters: Any) -> float:
    """Return the seconds between time points: as planned, or else as measured. 0 means that they vary."""
    phases = getattr(parameters, "periods", [parameters])
    first, *others = (phase.periodMs or phase.periodDiff.avg or 0 for phase in phases)
    return first / 1000 if all(math.isclose(first, other) for other in others) else 0


def _stage_position(opened: _File, position: int) -> StagePosition | None:
    nd2 = opened.nd2
    if opened.points:
        x, y, z = opened.points[position].stagePositionUm
    elif nd2.is_legacy or nd2.version < (3, 0):
        return None
    else:
        # `frame_metadata` has these too, but fails on a file without time stamps.
        [[picture]] = map(dict.values, nd2.unstructured_metadata(include={"ImageMetadataSeqLV|0"}).values())
        x, y, z = (picture.get(f"{axis}Pos", 0) for axis in "XYZ")
    if "z" in opened.loops and not opened.loops["z"].parameters.bottomToTop:
        z = -z
    if not nd2.metadata.channels:
        return StagePosition(z, y, x)
    volume = nd2.metadata.channels[0].volume
    matrix = volume.cameraTransformationMatrix
    if (affine := volume.pixelToStageTransformationMatrix) is not None:  # it knows mirrored stages too
        matrix = (*affine[0:2], *affine[3:5])
    return StagePosition(z, y, x).seen_by_camera(matrix)
