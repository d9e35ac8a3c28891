"""Reading the images of a BigDataViewer or BigStitcher project, from HDF5, N5 or Zarr.

`bdv_xml` reads the project, and explains the words setup and view. An image is the setups that are the
channels of one tile, at all time points.
"""

from __future__ import annotations

import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc.errors import InputError
from volproc.storage.file_metadata import OpenOptions, parsing
from volproc.storage.fs import paths
from volproc.storage.reader import Reader
from volproc.storage.readers import acquisitions, hdf5
from volproc.storage.readers.five_axes import Header, Stack, StackedReader, channel_settings, coarser_level
from volproc.storage.readers.microscopes.bdv_xml import Project, Setup, View, read_project
from volproc.storage.stage_position import StagePosition
from volproc.storage.zarr_n5 import images

_HDF5 = "bdv.hdf5"
_N5 = "bdv.n5"
_OME_ZARR = "bdv.ome.zarr"  # one image for all views
_LOADERS = (_HDF5, _N5, "bdv.multimg.zarr", _OME_ZARR)
_INNER_PATH = re.compile(r"(t(?P<time>\d+)/)?s(?P<setup>\d+)(/(?P<level>\d+)(/cells)?)?")
_LARGEST_TURN = 0.02  # radians; an affine registration of tiles turns them by less, which meshes take up
_LARGEST_STRETCH = 0.02
_NEGLIGIBLE = 0.5  # voxels


def is_bdv(root: Any) -> bool:
    """Return whether an open HDF5 file is BigDataViewer's."""
    return any(re.fullmatch(r"s\d+", name) and f"{name}/resolutions" in root for name in root)


def list_images(file: str) -> list[str]:
    """Return the names of the images of an XML file."""
    with parsing(file):
        return list(read_project(file).images())


def list_hdf5_images(root: Any, file: str) -> list[str]:
    return list(_project_of(root, file).images())


def open_xml(file: str, image_name: str, options: OpenOptions) -> list[Reader]:
    """Return the levels of an image of an XML file."""
    return _open_named(read_project(file), file, image_name, options)


def open_hdf5(root: Any, file: str, image_name: str, options: OpenOptions) -> list[Reader]:
    """Return the levels of an image in an HDF5 file, with what the XML file beside it says.

    A path such as t00000/s01/2/cells picks a view and a level. It is read as stored, even if it is rotated.
    """
    project = _project_of(root, file)
    inner = _INNER_PATH.fullmatch(image_name)
    if inner is None:
        return _open_named(project, file, image_name, options)
    if image_name not in root:
        raise InputError(f"{file} has no dataset {image_name}")
    setup_id = int(inner["setup"])
    setup = next((setup for setup in project.setups if setup.id == setup_id), Setup(setup_id))
    times = project.times if inner["time"] is None else [int(inner["time"])]
    as_stored = replace(project, times=times, missing=set(), transforms={})
    return _open_image(as_stored, [setup], f"{file}/{image_name}", options)[int(inner["level"] or 0) :]


def _project_of(root: Any, file: str) -> Project:
    """Return the project of the XML file that names the HDF5 `file`, or else one of its bare setups."""
    folder, _, name = file.rpartition("/")
    same_stem = f"{name.rpartition('.')[0]}.xml"
    others = [entry for entry in paths.entries(folder) if entry.lower().endswith(".xml")]
    for candidate in dict.fromkeys([same_stem, *others]):
        with suppress(InputError, FileNotFoundError):
            project = read_project(f"{folder}/{candidate}")
            if project.loader == _HDF5 and (candidate == same_stem or project.container == file):
                return replace(project, container=file)
    setups = sorted(int(name[1:]) for name in root if re.fullmatch(r"s\d+", name))
    times = sorted(int(name[1:]) for name in root if re.fullmatch(r"t\d+", name))
    return Project(_HDF5, file, list(map(Setup, setups)), times)


def _open_named(project: Project, file: str, image_name: str, options: OpenOptions) -> list[Reader]:
    with parsing(file):
        named = project.images()
    names = list(named)
    # Asking the user to pick a tile or to resave the project would hide why it cannot be stitched.
    if not image_name or project.loader not in _LOADERS:
        for name, setups in named.items():
            _placement(project, setups[0], project.times_of(setups[0])[0], f"{file}/{name}")
    name = names[acquisitions.choose_image(names, file, image_name)]
    return _open_image(project, named[name], f"{file}/{name}" if len(names) > 1 else file, options)


@dataclass(frozen=True)
class _Level:
    factors: dict[str, float]
    stack: Reader  # of the first view


def _open_image(project: Project, setups: list[Setup], path: str, options: OpenOptions) -> list[Reader]:
    first = setups[0]
    times = _whole_times(project, setups, path, options)
    corner, flipped = _common_placement(project, setups, times, path, options)
    _check_container(project, path)
    with parsing(path):
        stored_levels, dtype = _stored_levels(project, (first.id, times[0]))
    steps = dict(zip("xyz", first.voxel_size or (), strict=False))
    header = Header(
        lengths={"t": len(times), "c": len(setups)} | _lengths(stored_levels[0].stack),
        dtype=dtype,
        steps=steps,
        unit=first.unit,
        translation={axis: at * steps.get(axis, 1) for axis, at in zip("xyz", corner, strict=True)},
        channels=[channel_settings(setup.label) for setup in setups],
    )
    # The reader travels to the workers, and needs no other tile's views there.
    views = [[(setup.id, time) for setup in setups] for time in times]
    zarr_images = {
        view: project.zarr_images[view] for row in views for view in row if view in project.zarr_images
    }
    store = Project(project.loader, project.container, [], [], zarr_images=zarr_images)

    levels: list[Reader] = []
    for number, stored in enumerate(stored_levels):
        meta = stored.stack.meta
        chunks = dict(zip(meta.spatial_axes, meta.chunks or (), strict=False)) or None
        level = replace(header, lengths={**header.lengths, **_lengths(stored.stack)}, chunks=chunks)
        if level.axes != header.axes:  # a level of one slice would lose its z
            break
        find_stack = partial(_find_stack, store, views, number)
        reader = StackedReader(path, *level.interpreted(path, options), header.axes, find_stack)
        names = dict(zip(header.axes, reader.stored_axes, strict=True))
        reader.flipped_axes = "".join(names[axis] for axis in flipped if axis in names)
        reader.other_stores = [project.container]
        if project.transforms:
            reader.stage_position = StagePosition(corner[2], corner[1], corner[0], unit=None)
        levels.append(coarser_level(levels[0], reader, stored.factors, number) if levels else reader)
    return levels


def _lengths(stack: Reader) -> dict[str, int]:
    return dict(zip("zyx", stack.meta.lengths("zyx"), strict=True))


def _whole_times(project: Project, setups: list[Setup], path: str, options: OpenOptions) -> list[int]:
    """Return the time points up to the last at which all of `setups` are there."""
    times = list(project.times)
    while len(times) > 1 and not all(_has_view(project, (setup.id, times[-1])) for setup in setups):
        times.pop()
    for time in times:
        for setup in setups:
            if (setup.id, time) in project.missing:
                raise InputError(
                    f"{path} is incomplete: its setup {setup.id} is missing at time point {time}"
                )
    if times != project.times:
        options.warnings.append(acquisitions.stopped_warning(path, len(times), len(project.times)))
    return times


def _has_view(project: Project, view: View) -> bool:
    if view in project.missing:
        return False
    if project.loader not in _LOADERS or paths.is_remote(project.container):
        return True
    try:
        _open_view(project, view, 0)
    except InputError:
        return False
    return True


def _common_placement(
    project: Project, setups: list[Setup], times: list[int], path: str, options: OpenOptions
) -> tuple[NDArray[Any], str]:
    """Return the placement of an image's first view. Warn if it does not hold for all the others."""
    placements = [_placement(project, setup, time, path) for time in times for setup in setups]
    corner, flipped, _ = placements[0]
    if any(other_flipped != flipped for _, other_flipped, _ in placements):
        raise InputError(f"the views of {path} are mirrored in different ways, so they are not one image")
    error = max(np.abs(other - corner).max() + turn for other, _, turn in placements)
    if error > _NEGLIGIBLE:
        options.warnings.append(
            f"{path} is placed by the translation of its first view alone, which is up to {error:.1f} voxels "
            "from what the transforms of its views say"
        )
    return corner, flipped


def _placement(project: Project, setup: Setup, time: int, path: str) -> tuple[NDArray[Any], str, float]:
    """Return how a view lies, or raise if it is rotated.

    Returns
    -------
    corner
        The position of its lowest voxel, in voxels, with x first.
    flipped
        The axes along which it is mirrored.
    error
        By how many voxels its transform moves a voxel from where those two put it.
    """
    view = (setup.id, time)
    transform = project.transform(view)
    linear = transform[:3, :3]
    lengths = np.linalg.norm(linear, axis=0)
    turn = np.abs(linear - np.diag(linear.diagonal())).max(0)
    if not (turn < _LARGEST_TURN * lengths).all():
        raise InputError(
            f"{path} is a view that is rotated or sheared (setup {setup.id}, time point {time}), and volproc "
            "only shifts tiles; fuse the angles in BigStitcher, or open one view's dataset by its path"
        )
    # The transform that applies first sets the scale of all tiles. A registration stretches each a little.
    calibration = np.linalg.norm((project.transforms.get(view) or [transform])[-1][:3, :3], axis=0)
    scale = calibration if np.allclose(lengths, calibration, rtol=_LARGEST_STRETCH) else lengths
    half = (np.array(setup.size or (1, 1, 1)) - 1) / 2
    corner = (linear @ half + transform[:3, 3]) / scale - half
    signs = np.sign(linear.diagonal())
    error = np.abs(linear / scale[:, None] - np.diag(signs)) @ half
    flipped = "".join(axis for axis, sign in zip("xyz", signs, strict=True) if sign < 0)
    return corner.round(9) + 0.0, flipped, float(error.max())


def _check_container(project: Project, path: str) -> None:
    if project.loader not in _LOADERS:
        raise InputError(
            f"{path} has its voxels in the format {project.loader}; volproc reads projects on HDF5, N5 and "
            "Zarr, so resave it in BigStitcher, or open the files that it was made from"
        )
    if not paths.is_remote(project.container) and not os.path.exists(project.container):
        raise InputError(f"{path} has its voxels in {project.container}, which does not exist")


def _stored_levels(project: Project, view: View) -> tuple[list[_Level], np.dtype[Any]]:
    """Return the levels of a view, and the type of its voxels."""
    if project.loader != _HDF5:
        stacks = _open_zarr_or_n5(project, view)
        finest = stacks[0].meta
        factors = [np.divide(stack.meta.voxel_size, finest.voxel_size).tolist() for stack in stacks]
        by_axis = [dict(zip(finest.spatial_axes, each, strict=True)) for each in factors]
        return list(map(_Level, by_axis, stacks)), finest.dtype

    setup, _ = view
    with hdf5.opened(project.container) as root:
        group = root[f"s{setup:02d}"]
        factors = group["resolutions"][...].tolist()
        stated_type = np.ravel(group.attrs.get("dataType", "uint16")).astype(str)[0]
        written = [level for level in range(len(factors)) if level == 0 or _cells(view, level) in root]
    levels = [
        _Level(dict(zip("xyz", factors[level], strict=True)), _open_view(project, view, level).reader)
        for level in written
    ]
    dtype = levels[0].stack.meta.dtype
    # Java has no unsigned numbers, so they are stored as signed ones, unless the setup says that they are.
    is_unsigned = dtype.kind == "i" and stated_type == f"u{dtype.name}"
    return levels, np.dtype(stated_type) if is_unsigned else dtype


def _find_stack(project: Project, views: list[list[View]], level: int, time: int, channel: int) -> Stack:
    return _open_view(project, views[time][channel], level)


def _open_view(project: Project, view: View, level: int) -> Stack:
    if project.loader == _HDF5:
        return Stack(hdf5.open_stack(project.container, _cells(view, level)))
    levels = _open_zarr_or_n5(project, view)
    if level >= len(levels):
        raise InputError(f"{levels[0].path} has no level {level}, unlike the other views")
    _, time, channel = _zarr_or_n5_image(project, view)
    meta = levels[level].meta
    if time >= meta.n_times or channel >= meta.n_channels:
        raise InputError(f"{levels[0].path} has no channel {channel} at time point {time}")
    return Stack(levels[level], time, channel)


def _cells(view: View, level: int) -> str:
    setup, time = view
    return f"t{time:05d}/s{setup:02d}/{level}/cells"


def _zarr_or_n5_image(project: Project, view: View) -> tuple[str, int, int]:
    """Return the path of the image that holds a view, and the view's time point and channel in it."""
    setup, time = view
    if project.loader == _N5:
        return f"{project.container}/setup{setup}/timepoint{time}", 0, 0
    if project.loader == _OME_ZARR:
        return project.container, time, setup
    if view not in project.zarr_images:
        raise InputError(f"no image of {project.container} is listed for setup {setup} at time point {time}")
    return project.zarr_images[view]


def _open_zarr_or_n5(project: Project, view: View) -> list[Reader]:
    path, _, _ = _zarr_or_n5_image(project, view)
    node = images.find_node(path)
    if node is None:
        raise InputError(f"{path} does not exist")
    return images.open_node(node, OpenOptions(recalibrated=True))
