"""The store around an output: where it ends, what in it must not be harmed, and its lists of members."""

from __future__ import annotations

import logging
import os
import warnings
from collections.abc import Sequence

from volproc.errors import InputError
from volproc.storage.fs import paths
from volproc.storage.zarr_n5 import images, nodes
from volproc.storage.zarr_n5.array_reader import MANIFEST_KEY
from volproc.storage.zarr_n5.metadata import ome
from volproc.storage.zarr_n5.nodes import Node


def outermost(path: str) -> str:
    """The outermost store that holds `path`, or `path` itself. Writing there does not change it."""
    container, unbroken = path, not paths.is_remote(path)
    for folder in paths.ancestors(path):
        name = paths.name(folder).lower()
        if name.endswith(".volproc"):  # intermediates belong to no store
            break
        if name.endswith((".zarr", ".n5")):
            container = folder
        elif unbroken and os.path.isdir(folder):
            # A store with another name counts only if groups lead all the way up to it.
            if any(os.path.exists(f"{folder}/{marker}") for marker in ("zarr.json", ".zgroup")):
                container = folder
            elif name != "labels":
                unbroken = False
    return container


def groups_above(path: str, container: str) -> list[str]:
    """The groups from `path`'s parent up to `container`."""
    return [folder for folder in paths.ancestors(path) if len(folder) >= len(container)]


def image_above(path: str, container: str) -> Node | None:
    """The image, finished or not, for a `path` of the form image/labels/NAME."""
    above = groups_above(path, container)
    if len(above) < 2 or paths.name(above[0]) != "labels":
        return None
    node = nodes.read_node(above[1])
    return node if node and node.kind != "n5" and is_image(node) else None


def is_image(node: Node) -> bool:
    return node.array is None and ("multiscales" in node.ome or MANIFEST_KEY in node.attributes)


def create_groups(path: str, container: str, kind: str) -> None:
    """The missing groups above `path`."""
    for folder in reversed(groups_above(path, container)):
        with nodes.editing(folder):
            if nodes.read_node(folder, kind) is None:
                root = kind == "n5" and folder == container
                nodes.write_node(Node(folder, kind, {"n5": "4.0.0"} if root else {}))


def list_labels(path: str, kind: str, *, listed: bool) -> None:
    """Add the labels at `path` to their image's list, or take them off it."""
    folder, _, name = path.rpartition("/")
    with nodes.editing(folder):
        node = nodes.read_node(folder, kind)
        names = node.ome.get("labels", []) if node else []
        if listed != (name in names):
            names = [*names, name] if listed else [each for each in names if each != name]
            nodes.update_ome(folder, kind, {"labels": names})


def refresh_consolidated(path: str, container: str) -> None:
    """zarr-python trusts a group's consolidated copy of its members' metadata, so a stale one hides them."""
    for folder in (path, *groups_above(path, container)):
        v2 = paths.read(folder, ".zmetadata") is not None
        if not v2 and not nodes.is_consolidated(folder):
            continue
        if paths.is_remote(folder):
            logging.getLogger("volproc").warning("run zarr.consolidate_metadata on %s again", folder)
            continue
        import zarr

        with nodes.editing(folder), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that consolidation is not in the specification
            zarr.consolidate_metadata(folder, zarr_format=2 if v2 else 3)


def check_safe_to_overwrite(path: str, inputs: Sequence[str]) -> None:
    """Raise unless all that replacing `path` could destroy is an array store that the run does not read."""
    for source in inputs:
        if paths.holds(path, source):
            relation = "is an input" if paths.holds(source, path) else f"holds {source}, an input"
            raise InputError(f"{path} {relation} of this run; choose another output")
        if paths.holds(source, path) and (image := images.find_node(source)) is not None:
            _require_no_level(path, image, images.level_names(image))
    for place in {path, path if paths.is_remote(path) else os.path.realpath(path)}:
        for folder in paths.ancestors(place):
            _require_no_array(path, folder)
    if not paths.is_remote(path) and os.path.lexists(path) and not os.path.isdir(path):
        raise InputError(
            f"{path} is a file, which volproc never replaces with a volume; choose another output"
        )
    node = nodes.read_node(path)
    if node is not None and node.kind == "n5" and not outermost(path).lower().endswith(".n5"):
        # Other programs also write files named attributes.json.
        node = node if node.attributes.keys() & {"n5", "dimensions", MANIFEST_KEY} else None
    if node is None and (found := paths.entries(path)) and nodes.read_node(f"{path}/s0") is None:
        raise InputError(
            f"{path} is a folder with other files in it ({found[0]}), not a Zarr or N5 store; "
            "volproc never replaces those, so choose another output"
        )


def _require_no_array(path: str, folder: str) -> None:
    if paths.is_remote(folder):
        if len(folder) < len(outermost(path)):
            return
    elif os.path.isfile(folder):
        raise InputError(f"{path} lies inside the file {folder}; outputs are Zarr or N5 folders")
    elif not any(os.path.exists(f"{folder}/{marker}") for marker in nodes.MARKERS):
        return
    node = nodes.read_node(folder)
    if node is None:
        return
    if node.array is not None:
        raise InputError(f"{path} lies inside the array {folder}; choose an output outside it")
    if is_image(node):
        _require_no_level(path, node, ome.dataset_names(node) or ["s0"])
        if path == f"{folder}/labels":
            raise InputError(f"{path} is the list of an image's labels; name the output {path}/NAME")


def _require_no_level(path: str, image: Node, names: Sequence[str]) -> None:
    for name in names:
        if paths.holds(path, f"{image.path}/{name}"):
            level = nodes.read_node(f"{image.path}/{name}")
            if name == names[0] or level is None or MANIFEST_KEY not in level.attributes:
                raise InputError(f"{path} is a level of the image {image.path}; choose another output")
