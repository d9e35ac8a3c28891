"""Opening tiles, and working out where the microscope's stage put them."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from volproc import checks
from volproc.algorithms.stitching.overlaps import grid_positions
from volproc.algorithms.stitching.sampling import Array
from volproc.errors import InputError
from volproc.graph.opening import open
from volproc.graph.replay import reopenable
from volproc.ops.stitch.tile_metadata import find_channels, join_channels, stage_positions, stated_position
from volproc.ops.stitch.tiles import Tiles, to_image_axes
from volproc.storage import conventions
from volproc.storage.fs import paths
from volproc.storage.tiles.finding import find_tiles, is_position_file, suggest_position_file
from volproc.storage.tiles.grids import check_distinct, indices_from_grid, indices_from_names
from volproc.storage.tiles.position_files import locate_tiles, read_positions
from volproc.storage.tiles.positions import PIXELS, Positions
from volproc.storage.units import unit_ratio

_MAX_SPAN = 2**31  # voxels between the tiles that are furthest apart
_MIN_SPAN = 0.02  # of a tile; if all tiles lie this close together, the unit is probably wrong


def open_tiles(
    source: Any,
    *,
    grid: Sequence[Any] | None = None,
    overlap: float | Sequence[float] | None = None,
    voxel_size: float | Sequence[float] | None = None,
    flip: str = "",
    swap: bool = False,
    unit: str | None = None,
    axes: str | None = None,
    labels: bool | None = None,
) -> Tiles:
    """Open overlapping tiles without reading their voxels.

    The first of these that applies gives the tiles' positions: a file of positions, `grid`, the tiles' own
    translations, the stage positions in their files, or names such as tile_X_0001_Y_0000. Files that are the
    channels of one tile, such as a_ch488.tif and a_ch561.tif, become one tile with those channels.

    Parameters
    ----------
    source : str, path or list
        The file of a mosaic such as "scan.czi", a folder, a pattern such as "tiles/*.tif", a list of anything
        that `vp.open` reads, or a file of positions: Fiji's TileConfiguration.txt, MIST's global positions,
        or a CSV file.
    grid : tuple of int or nested list, optional
        (rows, columns) or (layers, rows, columns), which the tiles fill row by row. Or the tiles' indices
        as they lie, such as ``[[0, 1], [3, 2]]``, with None for a gap.
    overlap : float or sequence of float, optional
        The fraction of a tile that its neighbour on a grid shares, or one fraction for each axis.
        Without it, `vp.register` searches for the overlap.
    voxel_size : float or sequence of float, optional
        The size of a voxel, in place of the size that the files state.
    flip : str
        The axes of the microscope's stage that run against those of the images, such as "xy". For stage
        positions from the tiles' files, `vp.register` finds this and `swap` if neither is given.
    swap : bool
        Whether to exchange the stage's x and y, after `flip`.
    unit : str, optional
        The unit of the voxel size, such as "um".
    axes : str, optional
        The axes of each tile as it is stored, such as "yxc".
    labels : bool, optional
        Whether the values are object ids. By default this is decided as in `vp.open`.

    Returns
    -------
    Tiles
        A sequence of volumes with `positions`, `voxel_size` and `unit`, for `vp.register` and `vp.fuse`.

    Examples
    --------
    >>> import numpy as np
    >>> import volproc as vp
    >>> tiles = vp.open_tiles([np.zeros((10, 20), np.uint8)] * 4, grid=(2, 2), overlap=0.2)
    >>> len(tiles), tiles[0].shape
    (4, (10, 20))
    >>> tiles.positions.tolist()
    [[0.0, 0.0], [0.0, 16.0], [8.0, 0.0], [8.0, 16.0]]
    """
    open_options: dict[str, Any] = {"voxel_size": voxel_size, "unit": unit, "axes": axes, "labels": labels}
    return as_tiles(source, grid=grid, overlap=overlap, flip=flip or "", swap=swap or False, **open_options)


@reopenable
def as_tiles(
    source: Any,
    *,
    need_positions: bool = True,
    grid: Any = None,
    overlap: Any = None,
    flip: str = "",
    swap: bool = False,
    **open_options: Any,
) -> Tiles:
    """Do the work of `open_tiles`. Without `open_options`, tiles that are open already stay as they are.

    A caller that has a layout gives `need_positions=False`, which accepts tiles that state no positions.
    """
    if not isinstance(flip, str) or not set(flip.lower()) <= set("xyz"):
        raise InputError(f"flip names stage axes, such as 'x' or 'xy', not {flip!r}")
    if not isinstance(swap, bool | np.bool_):
        raise InputError(f"swap must be True or False, not {swap!r}")
    if isinstance(source, Tiles) and not open_options:
        return source
    flip = flip.lower()

    if isinstance(source, str | os.PathLike) and is_position_file(paths.absolute(source)):
        if grid is not None or overlap is not None:
            raise InputError(f"{source} gives the tiles' positions, so leave out grid= and overlap=")
        tiles = _open_position_file(Path(paths.absolute(source)), open_options, flip, swap)
    else:
        tiles = Tiles([open(member, **open_options) for member in _list_members(source)])
        tiles = _with_channels_joined(tiles, grid)
        _set_positions(tiles, grid, overlap, flip, swap)

    if tiles.stage_positions is not None:
        _check_span(tiles.stage_positions)
    elif need_positions and tiles.grid_indices is None:
        raise InputError(_no_positions_message(source, tiles))
    return tiles


def _list_members(source: Any) -> list[Any]:
    """Return what `vp.open` is to be given for each tile."""
    if isinstance(source, str | os.PathLike):
        return find_tiles(paths.absolute(source))
    is_list = isinstance(source, Iterable) and not hasattr(source, "dtype")  # an array is one image
    members = list(source) if is_list else []
    if not members:
        raise InputError("tiles are a folder, a file of positions, or a list of at least one volume")
    return members


def _with_channels_joined(tiles: Tiles, grid: Any) -> Tiles:
    """Return `tiles` with the files that are channels of one tile made into one volume."""
    if grid is not None:
        with suppress(InputError):
            indices_from_grid(grid, len(tiles))
            return tiles  # the grid has a place for each file
    places = tiles.translations if np.ptp(tiles.translations, axis=0).any() else stage_positions(tiles)
    if places is None:
        with suppress(InputError):  # if the names are needed, `_set_positions` reports it
            indices = indices_from_names([volume.path for volume in tiles])
            places = None if indices is None else indices[:, -tiles.ndim :] * tiles.shapes.max(0)
    groups = find_channels(tiles, places, c_is_channel=grid is not None and places is None)
    return tiles if groups is None else Tiles([join_channels(tiles, channels) for channels in groups])


def _set_positions(tiles: Tiles, grid: Any, overlap: Any, flip: str, swap: bool) -> None:
    """Give `tiles` their stage positions or their grid indices, if `grid` or the tiles state any."""
    is_single = len(tiles) == 1
    has_translations = is_single or np.ptp(tiles.translations, axis=0).any()
    if grid is None and overlap is None and has_translations:
        tiles.stage_positions = tiles.translations
        tiles.stage_positions = tiles.reoriented(flip, swap)
        return

    stated = stage_positions(tiles) if grid is None and overlap is None else None
    if stated is not None and conventions.in_force().corrects("the stage positions in the tiles' files"):
        tiles.stage_positions = stated
        tiles.stage_positions = tiles.reoriented(flip, swap)
        tiles.orientation_is_unsure = not flip and not swap
        return

    if grid is None:
        tile_paths = [volume.path for volume in tiles]
        indices = indices_from_names(tile_paths)
        if indices is not None:
            check_distinct(indices, tile_paths)
    else:
        indices = indices_from_grid(grid, len(tiles))
    if indices is None:
        if overlap is not None:
            raise InputError("overlap= applies to a grid: give grid= too, or names like tile_X_0001_Y_0000")
        return
    if tiles.ndim == 2 and np.ptp(indices[:, 0]) > 0:
        raise InputError(
            "the grid has several layers along z, but its tiles are 2D; stack each tile's planes"
        )
    indices = to_image_axes(indices[:, -tiles.ndim :], flip, swap)
    indices -= indices.min(0)
    if overlap is None and not is_single:
        tiles.grid_indices = indices
    else:
        tiles.stage_positions = grid_positions(indices, tiles.shapes, _overlap_fractions(overlap or 0, tiles))


def _overlap_fractions(overlap: Any, tiles: Tiles) -> Array:
    """Return `overlap` as a fraction for each axis. For 3D tiles, two numbers are those of y and x."""
    if isinstance(overlap, list | tuple) and len(overlap) == 2 and tiles.ndim == 3:
        overlap = (0, *overlap)
    fractions = np.array(checks.reals_per_axis("overlap", overlap, tiles.meta.spatial_axes, "a tile"))
    if (fractions < 0).any() or (fractions >= 1).any():
        raise InputError(f"overlap is a fraction of a tile, such as 0.1 for 10%, not {overlap!r}")
    return fractions


def _open_position_file(path: Path, open_options: dict[str, Any], flip: str, swap: bool) -> Tiles:
    """Return the tiles that a file of positions lists, at those positions."""
    positions = read_positions(path)
    volumes = [open(tile, **open_options) for tile in locate_tiles(positions, path)]
    length_units = [unit for unit in positions.units if unit not in (None, PIXELS)]
    takes_unit_from_file = bool(length_units) and volumes[0].unit is None
    if takes_unit_from_file:
        unit = length_units[0]
        if not volumes[0].meta.calibrated:
            raise InputError(f"{path} is in {unit}s, but the tiles have no voxel size; give voxel_size=")
        volumes = [open(volume, unit=unit) for volume in volumes]

    tiles = Tiles(volumes)
    coordinates = to_image_axes(_stated_coordinates(positions, tiles.ndim, path), flip, swap)
    tiles.stage_positions = coordinates * _voxels_per_unit(positions, tiles, path, swap)

    in_one_place = (np.ptp(tiles.stage_positions, axis=0) < _MIN_SPAN * tiles.shapes.max(0)).all()
    if takes_unit_from_file and len(tiles) > 1 and in_one_place:
        raise InputError(
            f"with voxels of {tiles.voxel_size} {tiles.unit}s, the unit of {path}, all tiles lie in one "
            "place; name the voxel size's unit with unit="
        )

    groups = find_channels(tiles, tiles.stage_positions, c_is_channel=False)
    if groups is None:
        return tiles
    joined = Tiles([join_channels(tiles, channels) for channels in groups])
    joined.stage_positions = tiles.stage_positions[[next(iter(channels.values())) for channels in groups]]
    return joined


def _stated_coordinates(positions: Positions, ndim: int, path: Path) -> Array:
    """Return a file's coordinates in the order (z,) y, x, for tiles with `ndim` axes. A missing z is 0."""
    xyz = np.zeros((len(positions.names), 3))
    xyz[:, : len(positions.units)] = positions.coordinates
    if ndim == 2 and np.ptp(xyz[:, 2]) > 0:
        if len(np.unique(xyz[:, :2], axis=0)) < len(xyz):
            raise InputError(f"{path} stacks tiles along z, but they are 2D; stack each tile's planes first")
        logging.getLogger("volproc").warning("the tiles are 2D, so the z positions in %s are not used", path)
    return xyz[:, :ndim][:, ::-1]


def _voxels_per_unit(positions: Positions, tiles: Tiles, path: Path, swap: bool) -> list[float]:
    """Return, for each axis of the images, the factor that converts a file's coordinates to voxels."""
    units = {"z": PIXELS} | dict(zip("xyz", positions.units, strict=False))
    stage_axes = "zxy" if swap else "zyx"
    factors = []
    for axis, voxel_size in zip(stage_axes[-tiles.ndim :], tiles.voxel_size, strict=True):
        unit = units[axis]
        if unit is None and voxel_size != 1:
            raise InputError(
                f"{path} does not say whether its positions are pixels or lengths; "
                "put the unit in the header, as in 'x (um)' or 'x (px)'"
            )
        factors.append(1 if unit in (None, PIXELS) else unit_ratio(unit, tiles.unit) / voxel_size)
    return factors


def _check_span(stage_positions: Array) -> None:
    span = np.ptp(stage_positions, axis=0).max()
    if not np.isfinite(span) or span >= _MAX_SPAN:
        raise InputError(
            f"the tiles lie {span:.3g} voxels apart; check the positions' unit and the voxel size"
        )


def _no_positions_message(source: Any, tiles: Tiles) -> str:
    if not tiles.meta.calibrated and len(set(map(stated_position, tiles)) - {None}) > 1:
        return f"the {len(tiles)} tiles state their stage positions, but no voxel size; give voxel_size="
    message = (
        f"the {len(tiles)} tiles state no positions, by their metadata or their names; give "
        "grid=(rows, columns), or open a file of positions"
    )
    if isinstance(source, str | os.PathLike):
        name = suggest_position_file(paths.absolute(source))
        if name is not None:
            message += f", such as {os.path.join(source, name)}"
    return message
