"""Finding the tiles in a folder, or those that match a pattern."""

from __future__ import annotations

import glob
import os
import re
from collections import defaultdict

from volproc.errors import InputError
from volproc.storage.fs import paths
from volproc.storage.readers import formats
from volproc.storage.readers.tiff import ome_xml
from volproc.storage.zarr_n5 import images, nodes
from volproc.storage.zarr_n5.array_reader import MANIFEST_KEY
from volproc.text import listed

# Hidden files, the metadata of bioformats2raw, and volproc's work folders and pictures of layouts.
_NEVER_A_TILE = re.compile(r"[._].*|OME|.*\.(volproc|layout\.png)")
_LIKE_A_POSITION_FILE = re.compile(r".*(tileconf|global-pos).*\.txt|.*\.csv", re.I)


def find_tiles(path: str) -> list[str]:
    """Return the paths of the tiles. `path` is an absolute folder, pattern or URL, or a file of a mosaic.

    Files are in natural order, and the images of a file in its own order.
    """
    if inside := _tiles_in_file(path):
        return inside
    entries = [
        entry
        for entry in _list_entries(path)
        if not _NEVER_A_TILE.fullmatch(paths.name(entry)) and not _is_fused_output(entry)
    ]
    tiles = [entry for entry in entries if _is_named_like_image(entry) or images.find_node(entry) is not None]
    tiles = [tile for tile in tiles if not formats.is_native(tile)] or tiles
    if not tiles:
        # Plain folders count only where there is nothing else. Each then holds the slices of one tile.
        tiles = [entry for entry in entries if os.path.isdir(entry)]
    if not tiles:
        raise InputError(f"{path} holds no tiles that volproc can read")
    tiles.sort(key=paths.natural_key)
    # One file may hold or describe all tiles, as for an OME-TIFF that has several files for each.
    if len(tiles) == 1 and formats.has_image_suffix(tiles[0]) and formats.images_in(tiles[0])[1:]:
        return _tiles_in_file(tiles[0])
    file_sets = ome_xml.file_sets(tiles[0]) if os.path.isfile(tiles[0]) else []
    if len(file_sets) not in (0, 1, len(tiles)) and set().union(*file_sets) == set(tiles):
        return _tiles_in_file(tiles[0])
    return tiles


def is_position_file(path: str) -> bool:
    """Return whether `path` is to be read as a file of positions: it is a local file, and no image."""
    return os.path.isfile(path) and not _is_named_like_image(path) and formats.by_suffix(path) is None


def suggest_position_file(folder: str) -> str | None:
    """Return the name of a file in `folder` that looks like a file of positions, or None."""
    return next(filter(_LIKE_A_POSITION_FILE.fullmatch, paths.entries(folder)), None)


def _tiles_in_file(path: str) -> list[str]:
    """Return the tiles in the file that `path` names or leads into. One image, or no file, gives none."""
    file, chosen = formats.split(path) or ("", "")
    if not file or (not os.path.isfile(path) and "*" in chosen):
        return []
    # Each file of an OME-TIFF opens as its own stage position, but describes them all.
    names = formats.images_in(file) or [str(number) for number in range(len(ome_xml.file_sets(file)))]
    mosaics = defaultdict(list)
    for name in names:
        mosaic, _, last = name.rpartition("/")
        mosaics[mosaic if last.isdecimal() else ""].append(name)

    owner = path.removesuffix(f"/{chosen}") if chosen else path
    with_tiles = [mosaic for mosaic, tiles in mosaics.items() if mosaic and len(tiles) > 1]
    if chosen:
        names = [name for name in names if name.startswith(f"{chosen}/")]
        if not names:
            remedy = f"which has {listed(with_tiles)}" if with_tiles else "so name the file alone"
            raise InputError(f"{path} is no mosaic of {owner}, {remedy}")
    elif len(with_tiles) > 1:
        raise InputError(
            f"{path} holds several mosaics: {listed(with_tiles)}. Name one, as in {path}/{with_tiles[0]}"
        )
    elif with_tiles:  # the other images are then an overview, or the tiles as the microscope merged them
        names = mosaics[with_tiles[0]]
    return [f"{owner}/{name}" for name in names] if len(names) > 1 else []


def _list_entries(path: str) -> list[str]:
    """Return the paths of everything in a folder, or of everything that matches a pattern."""
    if not paths.is_remote(path) and not os.path.exists(path):
        # The folders that exist may have brackets in their names, which are no wildcards.
        existing = next(filter(os.path.isdir, paths.ancestors(path)), "")
        pattern = path.removeprefix(existing)
        matches = glob.glob(glob.escape(existing) + pattern)
        if not matches:
            problem = "matches nothing" if glob.has_magic(pattern) else "does not exist"
            raise InputError(f"{path} {problem}")
        return matches
    if formats.split(path) is not None or _is_zarr_or_n5_image(path):
        raise InputError(
            f"{path} is one image; tiles are a folder of images, a list, a file of positions, "
            "or a file of several images"
        )
    if path.startswith(("http://", "https://")):
        raise InputError(f"{path} cannot be listed; give a list of the tiles' URLs, or a local file of them")
    return [f"{path}/{name}" for name in paths.entries(path)]


def _is_named_like_image(path: str) -> bool:
    return formats.has_image_suffix(path) or path.lower().endswith((".zarr", ".n5"))


def _is_zarr_or_n5_image(path: str) -> bool:
    node = images.find_node(path)
    return node is not None and (node.array is not None or bool(images.level_names(node)))


def _is_fused_output(path: str) -> bool:
    """Return whether `fuse` wrote `path`.

    An output that lies among its own tiles must not become one of them when the command is run again.
    """
    node = nodes.read_node(path)
    if node is None:
        return False
    manifest = node.attributes.get(MANIFEST_KEY)
    return isinstance(manifest, dict) and manifest.get("operation") == "fuse"
