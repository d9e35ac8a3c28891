"""Finding tiles, and where the stage put them."""

from __future__ import annotations

import glob
import itertools
import logging
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volproc import checks
from volproc.algorithms.stitching.overlaps import grid_positions
from volproc.errors import InputError
from volproc.graph.volume import open
from volproc.ops.stitch.cells import cells_of_grid, cells_of_names
from volproc.ops.stitch.tiles import Tiles
from volproc.storage.fs import paths
from volproc.storage.readers import formats
from volproc.storage.tiles.positions import PIXELS, Positions, locate, read_positions
from volproc.storage.units import unit_ratio
from volproc.storage.zarr_n5 import images, nodes
from volproc.storage.zarr_n5.array_reader import MANIFEST_KEY

_IMAGES = (*itertools.chain(*formats.SLICES), ".zarr", ".n5")
_WIDEST = 2**31  # voxels
_NO_TILE = re.compile(r"[._].*|OME|.*\.(volproc|layout\.png)")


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

    Parameters
    ----------
    source
        A folder, a pattern such as "tiles/*.tif", a list of anything `vp.open` reads, or a file of
        positions: Fiji's TileConfiguration.txt, MIST's global positions, or a CSV file.
    grid
        (rows, columns), which the tiles fill row by row, or a nested list of tile indices.
    overlap
        The fraction of a tile that its neighbour on a grid shares. Without it, `vp.register` searches.
    flip, swap
        The stage axes to reverse, such as "xy", and whether x and y are then exchanged.
    voxel_size, unit, axes, labels
        As for `vp.open`, for every tile.
    """
    opening: dict[str, Any] = {"voxel_size": voxel_size, "unit": unit, "axes": axes, "labels": labels}
    return as_tiles(source, grid=grid, overlap=overlap, flip=flip or "", swap=swap or False, **opening)


def as_tiles(
    source: Any,
    *,
    placed: bool = True,
    grid: Any = None,
    overlap: Any = None,
    flip: str = "",
    swap: bool = False,
    **opening: Any,
) -> Tiles:
    """`open_tiles`, for tiles that may be open already. Unless `placed`, they need state no positions."""
    if not isinstance(flip, str) or not set(flip.lower()) <= set("xyz"):
        raise InputError(f"flip names stage axes, such as 'x' or 'xy', not {flip!r}")
    if not isinstance(swap, bool | np.bool_):
        raise InputError(f"swap must be True or False, not {swap!r}")
    if isinstance(source, Tiles) and not opening:
        return source
    tiles = _gather(source, opening, grid, overlap, flip.lower(), swap)
    if tiles.stage is not None and not (span := np.ptp(tiles.stage, axis=0).max()) < _WIDEST:
        raise InputError(
            f"the tiles lie {span:.3g} voxels apart; check the positions' unit and the voxel size"
        )
    if placed and tiles.stage is None and tiles.cells is None:
        raise InputError(
            f"the {len(tiles)} tiles state no positions, by their metadata or their names; give "
            f"grid=(rows, columns), or open a file of positions{_listings_in(source)}"
        )
    return tiles


def _gather(source: Any, opening: dict[str, Any], grid: Any, overlap: Any, flip: str, swap: bool) -> Tiles:
    """The tiles, with their positions if anything states them."""
    if _is_listing(source):
        if grid is not None or overlap is not None:
            raise InputError(f"{source} gives the tiles' positions, so leave out grid= and overlap=")
        return _listed(Path(paths.absolute(source)), opening, flip, swap)
    tiles = Tiles([open(each, **opening) for each in _members(source)])
    ndim, carried = tiles.shapes.shape[1], len(tiles) == 1 or np.ptp(tiles.carried, axis=0).any()
    if grid is None and overlap is None and carried:
        tiles.stage = _turned(tiles.carried * tiles.voxel_size, flip, swap) / tiles.voxel_size
        return tiles
    cells = cells_of_names([v.path for v in tiles]) if grid is None else cells_of_grid(grid, len(tiles))
    if cells is None:
        if overlap is not None:
            raise InputError("overlap= applies to a grid: give grid= too, or names like tile_X_0001_Y_0000")
        return tiles
    if ndim == 2 and np.ptp(cells[:, 0]):
        raise InputError(
            "the grid has several layers along z, but its tiles are 2D; stack each tile's planes"
        )
    cells = _turned(cells[:, -ndim:], flip, swap)
    cells -= cells.min(0)
    if overlap is not None or len(tiles) == 1:
        tiles.stage = grid_positions(cells, tiles.shapes, _fractions(overlap or 0, tiles))
    else:
        tiles.cells = cells
    return tiles


def _is_listing(source: Any) -> bool:
    if not isinstance(source, str | os.PathLike):
        return False
    path = paths.absolute(source)
    return os.path.isfile(path) and not path.lower().endswith(_IMAGES)


def _listings_in(source: Any) -> str:
    names = paths.entries(paths.absolute(source)) if isinstance(source, str | os.PathLike) else []
    found = [name for name in names if re.fullmatch(r".*(tileconf|global-pos).*\.txt|.*\.csv", name, re.I)]
    return f", such as {os.path.join(source, found[0])}" if found else ""


def _members(source: Any) -> list[Any]:
    if not isinstance(source, str | os.PathLike):
        if not isinstance(source, Iterable) or hasattr(source, "dtype") or not (members := list(source)):
            raise InputError("tiles are a folder, a file of positions, or a list of at least one volume")
        return members
    path = paths.absolute(source)
    if not paths.is_remote(path) and not os.path.exists(path):
        entries = glob.glob(path)
        if not entries:
            raise InputError(f"{path} {'matches nothing' if glob.has_magic(path) else 'does not exist'}")
    elif os.path.isfile(path) or _is_image(path):
        raise InputError(f"{path} is one image; tiles are a folder of images, a list, or a file of positions")
    elif path.startswith(("http://", "https://")):
        raise InputError(f"{path} cannot be listed; give a list of the tiles' URLs, or a local file of them")
    else:
        entries = [f"{path}/{name}" for name in paths.entries(path)]
    entries = [each for each in entries if not _NO_TILE.fullmatch(paths.name(each)) and not _is_fused(each)]
    stores = [
        each for each in entries if each.lower().endswith(_IMAGES) or images.find_node(each) is not None
    ]
    # Plain folders count only where there is nothing else: each then holds a tile's slices.
    if not (found := stores or list(filter(os.path.isdir, entries))):
        raise InputError(f"{path} holds no tiles that volproc can read")
    return sorted(found, key=paths.natural_key)


def _is_image(path: str) -> bool:
    node = images.find_node(path)
    return node is not None and (node.array is not None or bool(images.level_names(node)))


def _is_fused(path: str) -> bool:
    """An output among its own tiles must not become one of them when the command is run again."""
    record = node.attributes.get(MANIFEST_KEY) if (node := nodes.read_node(path)) else None
    return isinstance(record, dict) and record.get("operation") == "fuse"


def _listed(path: Path, opening: dict[str, Any], flip: str, swap: bool) -> Tiles:
    listing = read_positions(path)
    volumes = [open(each, **opening) for each in locate(listing, path)]
    lengths = [unit for unit in listing.units if unit not in (None, PIXELS)]
    borrowed = bool(lengths) and volumes[0].unit is None
    if borrowed:
        if not volumes[0].meta.calibrated:
            raise InputError(
                f"{path} is in {lengths[0]}s, but the tiles have no voxel size; give voxel_size="
            )
        volumes = [open(volume, unit=lengths[0]) for volume in volumes]
    tiles = Tiles(volumes)
    tiles.stage = _in_voxels(listing, tiles, path, flip, swap)
    if borrowed and len(tiles) > 1 and (np.ptp(tiles.stage, axis=0) < 0.02 * tiles.shapes.max(0)).all():
        raise InputError(
            f"with voxels of {tiles.voxel_size} {tiles.unit}s, the unit of {path}, all tiles lie in one "
            "place; name the voxel size's unit with unit="
        )
    return tiles


def _in_voxels(listing: Positions, tiles: Tiles, path: Path, flip: str, swap: bool) -> NDArray[Any]:
    stated, units = np.zeros((len(tiles), 3)), [*listing.units, PIXELS][:3]
    stated[:, : len(listing.units)] = listing.coordinates
    ndim = tiles.shapes.shape[1]
    if ndim == 2 and np.ptp(stated[:, 2]):
        if len(np.unique(stated[:, :2], axis=0)) < len(stated):
            raise InputError(f"{path} stacks tiles along z, but they are 2D; stack each tile's planes first")
        logging.getLogger("volproc").warning("the tiles are 2D, so the z positions in %s are not used", path)
    units = ([units[1], units[0], units[2]] if swap else units)[ndim - 1 :: -1]
    scales = []
    for unit, size in zip(units, tiles.voxel_size, strict=True):
        if unit is None and size != 1:
            raise InputError(
                f"{path} does not say whether its positions are pixels or lengths; "
                "put the unit in the header, as in 'x (um)' or 'x (px)'"
            )
        scales.append(1 if unit in (None, PIXELS) else unit_ratio(unit, tiles.unit) / size)
    return _turned(stated[:, ndim - 1 :: -1], flip, swap) * scales


def _turned(stage: NDArray[Any], flip: str, swap: bool) -> NDArray[Any]:
    """(n, ndim) coordinates along the stage's axes, as coordinates along the images'."""
    turned = stage * [-1 if axis in flip else 1 for axis in "zyx"[-stage.shape[1] :]] + 0
    if swap:
        turned[:, [-2, -1]] = turned[:, [-1, -2]]
    return turned


def _fractions(overlap: Any, tiles: Tiles) -> NDArray[Any]:
    axes = tiles.meta.spatial_axes
    if isinstance(overlap, list | tuple) and len(overlap) == 2 < len(axes):
        overlap = (0, *overlap)
    fractions = np.array(checks.reals_per_axis("overlap", overlap, axes, "a tile"))
    if not ((fractions >= 0) & (fractions < 1)).all():
        raise InputError(f"overlap is a fraction of a tile, such as 0.1 for 10%, not {overlap!r}")
    return fractions
