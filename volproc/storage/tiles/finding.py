"""Finding the tiles in a folder, or those that match a pattern."""

from __future__ import annotations

import glob
import os
import re

from volproc.errors import InputError
from volproc.storage.fs import paths
from volproc.storage.readers import formats
from volproc.storage.zarr_n5 import images, nodes
from volproc.storage.zarr_n5.array_reader import MANIFEST_KEY

# Hidden files, the metadata of bioformats2raw, and volproc's work folders and pictures of layouts.
_NEVER_A_TILE = re.compile(r"[._].*|OME|.*\.(volproc|layout\.png)")
_LIKE_A_POSITION_FILE = re.compile(r".*(tileconf|global-pos).*\.txt|.*\.csv", re.I)


def find_tiles(path: str) -> list[str]:
    """Return the paths of the tiles, in natural order. `path` is an absolute folder, pattern or URL."""
    entries = [
        entry
        for entry in _list_entries(path)
        if not _NEVER_A_TILE.fullmatch(paths.name(entry)) and not _is_fused_output(entry)
    ]
    tiles = [entry for entry in entries if _is_named_like_image(entry) or images.find_node(entry) is not None]
    if not tiles:
        # Plain folders count only where there is nothing else. Each then holds the slices of one tile.
        tiles = [entry for entry in entries if os.path.isdir(entry)]
    if not tiles:
        raise InputError(f"{path} holds no tiles that volproc can read")
    return sorted(tiles, key=paths.natural_key)


def is_position_file(path: str) -> bool:
    """Return whether `path` is to be read as a file of positions: it is a local file, and no image."""
    return os.path.isfile(path) and not _is_named_like_image(path)


def suggest_position_file(folder: str) -> str | None:
    """Return the name of a file in `folder` that looks like a file of positions, or None."""
    return next(filter(_LIKE_A_POSITION_FILE.fullmatch, paths.entries(folder)), None)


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
    if os.path.isfile(path) or _is_zarr_or_n5_image(path):
        raise InputError(f"{path} is one image; tiles are a folder of images, a list, or a file of positions")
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
