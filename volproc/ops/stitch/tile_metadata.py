"""What the tiles' own files say: where the stage was, and which files are channels of one tile."""

from __future__ import annotations

import copy
import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from volproc.algorithms.stitching.overlaps import overlapping_pairs
from volproc.algorithms.stitching.sampling import Array
from volproc.errors import InputError
from volproc.graph.origin import InputOrigin
from volproc.graph.volume import Volume
from volproc.ops.stitch.tiles import Tiles
from volproc.storage import conventions
from volproc.storage.reader import Reader
from volproc.storage.readers.five_axes import Stack, StackedReader
from volproc.storage.stage_position import StagePosition
from volproc.storage.tiles.channels import Channels, channels_by_name, channels_by_place
from volproc.storage.units import unit_ratio

_SAME_PLACE = 0.02  # of a tile; the stage does not return to exactly the same place for the next channel
_NEGLIGIBLE = 0.5  # voxels


def stage_positions(tiles: Tiles) -> Array | None:
    """Return the stage positions in the tiles' files, in voxels.

    Return None unless all tiles have one, they differ, and the voxel size is known that they need.
    """
    positions = []
    for volume in tiles:
        stated = stated_position(volume)
        if stated is None:
            return None
        coordinates = np.array([stated.z, stated.y, stated.x][-tiles.ndim :])
        if stated.unit is None:
            finest, level = (volume.origin.levels()[number] for number in (0, volume.level))
            positions.append(coordinates * finest.voxel_size / level.voxel_size)
        elif tiles.meta.calibrated:
            positions.append(coordinates * unit_ratio(stated.unit, tiles.unit) / tiles.voxel_size)
        else:
            return None
    differ = np.isfinite(positions).all() and np.ptp(positions, axis=0).any()
    return np.array(positions) if differ else None


def stated_position(volume: Volume) -> StagePosition | None:
    return volume.origin.open(0).stage_position if volume.operation is None else None


def find_channels(tiles: Tiles, places: Array | None, *, c_is_channel: bool) -> list[Channels] | None:
    """Return the files of each tile by the names of their channels, or None if each file is a tile.

    `places` are the positions of the files in voxels, if they are known.
    """
    paths = [volume.path for volume in tiles if volume.path]
    if len(paths) < len(tiles):
        return None
    groups = channels_by_name(paths, c_is_channel=c_is_channel)
    if groups is None and places is not None:
        groups = channels_by_place(paths, _groups_by_place(places, tiles.shapes.min(0)))
    if groups is None:
        return None

    spread = np.zeros(tiles.ndim)
    if places is not None:
        spread = np.max([np.ptp(places[list(group.values())], axis=0) for group in groups], axis=0)
    are_apart = (spread > tiles.shapes.min(0) / 2).any()  # so the names mean something else
    first, second, *_ = groups[0].values()
    correction = f"that {tiles.name(first)} and {tiles.name(second)} are channels of one tile"
    if are_apart or not conventions.in_force().corrects(correction):
        return None
    if spread.max() > _NEGLIGIBLE:
        logging.getLogger("volproc").warning(
            "the channels of a tile lie up to %.1f voxels apart, but all are put where the first is",
            spread.max(),
        )
    return groups


def join_channels(tiles: Tiles, channels: Channels) -> Volume:
    """Return one volume with the channels of several files, and the levels that they all have."""
    volumes = [tiles[index] for index in channels.values()]
    for volume in volumes:
        if volume.operation is not None:
            raise InputError(f"{volume} is one channel of a tile; compute it first, and open it by its path")
        volume.require_finished()
        if volume.shape != volumes[0].shape:
            raise InputError(
                f"{volume} has shape {volume.shape}, but {volumes[0]}, a channel of the same tile, "
                f"has {volumes[0].shape}"
            )

    levels: list[Reader] = []
    for level_volumes in zip(*(volume.levels() for volume in volumes), strict=False):
        readers = [volume.reader() for volume in level_volumes]
        first = readers[0].meta
        if any(reader.meta.shape != first.shape for reader in readers):
            break
        meta = first.with_channels(first.n_channels * len(readers))
        meta = replace(meta, channels=_channel_settings(readers, list(channels)))
        joined = StackedReader(
            str(volumes[0].path), meta, meta.axes, meta.axes, partial(_find_stack, readers)
        )
        joined.level = len(levels)
        joined.other_stores = [path for volume in volumes for path in volume.stores()]
        joined.stage_position = stated_position(volumes[0])
        levels.append(joined)
    return Volume(InputOrigin(levels))


def _groups_by_place(places: Array, shape: Array) -> list[list[int]]:
    """Return the indices of the files that lie in each place."""
    pairs = overlapping_pairs(places, places + _SAME_PLACE * shape + 1, max_pairs=100 * len(places))
    first_at_place = list(range(len(places)))
    for first, second in () if pairs is None else pairs.tolist():
        first_at_place[second] = first_at_place[first]
    groups = defaultdict(list)
    for index, first in enumerate(first_at_place):
        groups[first].append(index)
    return list(groups.values())


def _channel_settings(readers: Sequence[Reader], names: Sequence[str]) -> tuple[dict[str, str], ...]:
    """Return the settings that the files state, with labels from their names unless theirs are distinct."""
    count = readers[0].meta.n_channels
    settings = [channel for reader in readers for channel in reader.meta.channels or [{}] * count]
    labels = {channel.get("label") for channel in settings} - {None}
    if len(labels) == len(settings):
        return tuple(settings)
    new_labels = [name if count == 1 else f"{name} {number}" for name in names for number in range(count)]
    are_colours_distinct = len({channel.get("color") for channel in settings}) == len(settings)
    return tuple(
        {key: value for key, value in channel.items() if key != "color" or are_colours_distinct}
        | {"label": label}
        for channel, label in zip(settings, new_labels, strict=True)
    )


def _find_stack(readers: Sequence[Reader], time: int, channel: int) -> Stack:
    file, channel_in_file = divmod(channel, readers[0].meta.n_channels)
    # A reader keeps its file open for as long as it lives, so the joined reader gets a copy to cache.
    return Stack(copy.deepcopy(readers[file]), time, channel_in_file)
