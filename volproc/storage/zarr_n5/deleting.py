"""What may be deleted from a Zarr or N5 store. All deletions in a store go through this module.

Nothing is ever deleted as a whole folder. Replacing an array deletes its JSON files and its chunks.
Replacing an image deletes its levels and its tables. Whatever else lies there stays: labels, other arrays,
notes, and the targets of links.
"""

from __future__ import annotations

import re

from volproc.errors import InputError
from volproc.storage.fs import paths
from volproc.storage.zarr_n5 import images, nodes
from volproc.storage.zarr_n5.manifests import MANIFEST_KEY, added_level_names
from volproc.storage.zarr_n5.metadata import extras
from volproc.storage.zarr_n5.nodes import Node

TABLES_GROUP = "volproc_tables"
# The attributes come last, since they say who wrote an array. ".zmetadata" is a copy of the others.
JSON_FILES = (".zmetadata", "zarr.json", ".zarray", ".zgroup", ".zattrs", "attributes.json")
# A chunk, or a folder of chunks: "c", "3", "c.0.1" or "0.1.2". A kill can leave an unfinished ".__lock".
_CHUNK_NAME = re.compile(r"(c|\d+)(\.\d+)*(([._]\w+)?\.__lock)?")
_LEVEL_NAME = re.compile(r"s\d+")
_FILES_OF_FILE_MANAGERS = (".DS_Store", "Thumbs.db", "desktop.ini")  # they stay, but are nobody's data


# Looking.


def deletable_levels(group: Node) -> list[str]:
    """Return the names of the levels that replacing the image `group` deletes, finest first.

    Of an image that volproc wrote, these are the levels that volproc wrote. Of any other, which the user
    must have asked to overwrite, they are the levels that it lists. A level that is an output of its own is
    never among them.
    """
    manifest = group.attributes.get(MANIFEST_KEY)
    is_being_overwritten = not isinstance(manifest, dict) or manifest.get("void")
    listed = images.level_names(group)
    deletable = []
    for name in _level_like_names(group):
        try:
            level = nodes.read_node(f"{group.path}/{name}", group.kind)
        except InputError:
            if name not in listed:
                raise
            level = None  # a damaged image can still be replaced
        if level is None:  # after a kill, only its chunks may be left
            deletable.append(name)
        elif MANIFEST_KEY not in level.attributes:
            written_by_volproc = extras.KEY in level.attributes
            if written_by_volproc or (is_being_overwritten and name in listed):
                deletable.append(name)
    return deletable


def foreign_levels(group: Node) -> list[str]:
    """Return the paths of the levels that stay when `group` is replaced. They would pass for new ones."""
    deletable = deletable_levels(group)
    return [f"{group.path}/{name}" for name in _level_like_names(group) if name not in deletable]


def other_members(node: Node) -> list[str]:
    """Return the paths of all that lies in an array or image but is no part of it, such as its labels."""
    own_names = {*JSON_FILES, TABLES_GROUP, *_FILES_OF_FILE_MANAGERS}
    own_names |= {name.partition("/")[0] for name in _level_like_names(node)}
    members = []
    for name in paths.entries(node.path):
        is_chunk = node.array is not None and _CHUNK_NAME.fullmatch(name)
        if name in own_names or is_chunk:
            continue
        if name == "labels":
            ignored = (*JSON_FILES, *_FILES_OF_FILE_MANAGERS)
            labels = [each for each in paths.entries(f"{node.path}/labels") if each not in ignored]
            members += [f"{node.path}/labels/{each}" for each in labels]
        else:
            members.append(f"{node.path}/{name}")
    return members


def _level_like_names(group: Node) -> list[str]:
    if group.array is not None:
        return []
    numbered = [name for name in paths.entries(group.path) if _LEVEL_NAME.fullmatch(name)]
    numbered.sort(key=paths.natural_key)
    return list(dict.fromkeys([*images.level_names(group), *added_level_names(group), *numbered]))


# Deleting.


def delete_chunks(path: str) -> None:
    """Delete the chunks of the array at `path`, and leave its JSON files."""
    paths.remove_matching(path, _CHUNK_NAME)


def delete_array(path: str) -> None:
    """Delete the array at `path`, if there is one. Of a link to an array, only the link is deleted.

    The JSON files go before the chunks, so that what a kill leaves does not open as an array with holes.
    """
    if paths.remove_if_link(path):
        return
    for name in JSON_FILES:
        paths.remove(path, name)
    delete_chunks(path)
    paths.remove_if_empty(path)


def replace_with_empty_array(array: Node) -> None:
    """Delete any array at the path of `array`, then create the new one there, with no chunks."""
    delete_array(array.path)
    nodes.write_node(array)


def delete_levels(group: Node, names: list[str]) -> None:
    """Delete levels of an image, which are named finest first."""
    # Levels are found by counting up from s0, so a gap that a kill left would hide those after it.
    for name in reversed(names):
        if not _remove_link_on_the_way(group.path, name):
            delete_array(f"{group.path}/{name}")


def delete_tables(path: str) -> None:
    """Delete the tables that are kept with the output at `path`."""
    group = f"{path}/{TABLES_GROUP}"
    if paths.remove_if_link(group):
        return
    for name in paths.entries(group):
        if name not in JSON_FILES:
            delete_array(f"{group}/{name}")
    delete_array(group)  # a group has the same JSON files


def _remove_link_on_the_way(folder: str, name: str) -> bool:
    """Delete a link that leads to a level such as scale0/image, and return whether there was one."""
    for part in name.split("/"):
        folder = f"{folder}/{part}"
        if paths.remove_if_link(folder):
            return True
    return False
