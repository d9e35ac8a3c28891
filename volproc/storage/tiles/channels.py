"""Telling from their names which files are the channels of one tile.

A result has, for each tile, the indices of its files by the names of their channels.
"""

from __future__ import annotations

import functools
import operator
import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from volproc.errors import InputError
from volproc.storage.fs.paths import natural_key, shared_folder

Channels = dict[str, int]

_CHANNEL = re.compile(r"(?<![a-z])(?:ch|chan|channel)[_=-]?(\d+)", re.I)
_CHANNEL_OR_COLUMN = re.compile(r"(?<![a-z])(?:c|ch|chan|channel)[_=-]?(\d+)", re.I)
_TIME_OR_SLICE = re.compile(r"(?<![a-z])(?:t|tp|time|z|slice|plane)[_=-]?\d+", re.I)
_WORD = re.compile(r"[^\W\d_]+|\d+")


def channels_by_name(paths: Sequence[str], *, c_is_channel: bool) -> list[Channels] | None:
    """Group files whose names differ only in a part such as ch_488. Return None if there are no such files.

    A lone c often counts columns, so the caller says whether it may mean a channel.
    """
    pattern = _CHANNEL_OR_COLUMN if c_is_channel else _CHANNEL
    folder = shared_folder(paths)
    tiles: dict[str, Channels] = defaultdict(dict)
    for index, path in enumerate(paths):
        name = path.removeprefix(folder)
        numbers = pattern.findall(name)
        tile = tiles[pattern.sub("", name)]
        if not numbers or numbers[-1] in tile:
            return None
        tile[numbers[-1]] = index
    if len(tiles) == len(paths):
        return None

    all_channels = sorted({channel for tile in tiles.values() for channel in tile}, key=natural_key)
    for tile in tiles.values():
        for channel in all_channels:
            if channel not in tile:
                raise InputError(
                    f"{paths[min(tile.values())]} has no file for channel {channel} beside it, as other "
                    "tiles have; restore it, or pick one channel with a pattern"
                )
    return [{channel: tile[channel] for channel in all_channels} for tile in tiles.values()]


def channels_by_place(paths: Sequence[str], groups: Sequence[Sequence[int]]) -> list[Channels] | None:
    """Take the files that lie in one place for channels, if their names differ alike in each place.

    They may differ in DAPI and GFP, for example, but not in the number of a time point or slice.
    """
    tiles = []
    for group in groups:
        names = [paths[index] for index in group]
        if len({tuple(_TIME_OR_SLICE.findall(name)) for name in names}) > 1:
            return None
        words = [Counter(_WORD.findall(name)) for name in names]
        common = functools.reduce(operator.and_, words)
        labels = [" ".join((own - common).elements()) for own in words]
        if len(set(labels)) < max(len(group), 2):
            return None
        tiles.append(dict(sorted(zip(labels, group, strict=True), key=lambda pair: natural_key(pair[0]))))
    are_alike = len(tiles) > 1 and all(tile.keys() == tiles[0].keys() for tile in tiles)
    return tiles if are_alike else None
