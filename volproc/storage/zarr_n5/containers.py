"""The store around an output: how far it reaches, how it lists the output, and what must not be harmed.

An output's container is the outermost store that holds it. For all.zarr/raw/labels/cells, that is all.zarr.
"""

from __future__ import annotations

import logging
import os
import warnings
from collections.abc import Sequence

from volproc.errors import InputError
from volproc.storage.fs import paths
from volproc.storage.zarr_n5 import images, nodes
from volproc.storage.zarr_n5.manifests import MANIFEST_KEY
from volproc.storage.zarr_n5.metadata import ome
from volproc.storage.zarr_n5.nodes import Node

log = logging.getLogger("volproc")


def outermost(path: str) -> str:
    """Return the outermost store that holds `path`, or `path` itself if no store does.

    A folder is a store if its name ends in .zarr or .n5. A local folder with another name counts only if Zarr
    groups lead all the way up to it. The answer is the same before and after an output is written at `path`.
    """
    container = path
    only_groups_so_far = not paths.is_remote(path)
    for folder in paths.ancestors(path):
        name = paths.name(folder).lower()
        if name.endswith(".volproc"):  # the intermediates in a work folder belong to no store around it
            break
        if name.endswith((".zarr", ".n5")):
            container = folder
        elif only_groups_so_far and os.path.isdir(folder):
            if _has_any_file(folder, ("zarr.json", ".zgroup")):
                container = folder
            elif name != "labels":
                only_groups_so_far = False
    return container


def groups_above(path: str, container: str) -> list[str]:
    """Return the paths of the groups from the parent of `path` up to `container`, innermost first."""
    return [folder for folder in paths.ancestors(path) if len(folder) >= len(container)]


def image_above(path: str, container: str) -> Node | None:
    """If `path` has the form IMAGE/labels/NAME, return that Zarr image, finished or not. Else return None."""
    above = groups_above(path, container)
    if len(above) < 2 or paths.name(above[0]) != "labels":
        return None
    node = nodes.read_node(above[1])
    if node is None or node.kind == "n5" or not _is_image(node):
        return None
    return node


def create_groups(path: str, container: str, kind: str) -> None:
    """Create the groups that are missing above `path`, outermost first."""
    for folder in reversed(groups_above(path, container)):
        with nodes.editing(folder):
            if nodes.read_node(folder, kind) is None:
                is_n5_root = kind == "n5" and folder == container
                nodes.write_node(Node(folder, kind, nodes.N5_VERSION if is_n5_root else {}))


def list_labels(path: str, kind: str, *, listed: bool) -> None:
    """Put the labels at IMAGE/labels/NAME on the image's list of labels, or take them off it."""
    folder, _, name = path.rpartition("/")
    with nodes.editing(folder):
        node = nodes.read_node(folder, kind)
        names = node.ome.get("labels", []) if node else []
        if listed and name not in names:
            nodes.update_ome(folder, kind, {"labels": [*names, name]})
        elif not listed and name in names:
            nodes.update_ome(folder, kind, {"labels": [other for other in names if other != name]})


def refresh_consolidated(path: str, container: str) -> None:
    """Update the consolidated metadata of `path` and of the groups above it, where they have any.

    That is a group's copy of its members' metadata. zarr-python trusts it, so a stale copy hides new members.
    """
    for folder in (path, *groups_above(path, container)):
        is_zarr2 = paths.read(folder, ".zmetadata") is not None
        if not is_zarr2 and not nodes.is_consolidated(folder):
            continue
        if paths.is_remote(folder):
            log.warning("run zarr.consolidate_metadata on %s again", folder)
            continue
        import zarr

        with nodes.editing(folder), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # zarr warns that consolidation is not in the specification
            zarr.consolidate_metadata(folder, zarr_format=2 if is_zarr2 else 3)


def check_safe_to_overwrite(path: str, inputs: Sequence[str]) -> None:
    """Raise `InputError` if replacing `path` could destroy more than a Zarr or N5 node that is no input.

    `inputs` are the paths that the run reads.
    """
    check_spares_others(path, inputs)
    _check_holds_no_other_files(path)


def check_spares_others(path: str, inputs: Sequence[str]) -> None:
    """Raise `InputError` if an output at `path` would harm one of `inputs`, or what lies above it."""
    for source in inputs:
        _check_spares_input(path, source)
    # What lies above the output is checked both as it was named and with links followed.
    real_path = path if paths.is_remote(path) else os.path.realpath(path)
    for place in dict.fromkeys((path, real_path)):
        for folder in paths.ancestors(place):
            _check_spares_ancestor(path, folder)


def _check_spares_input(path: str, source: str) -> None:
    """Refuse an output that is the input `source`, holds it, or is one of its levels."""
    if paths.holds(path, source):
        relation = "is an input" if paths.holds(source, path) else f"holds {source}, an input"
        raise InputError(f"{path} {relation} of this run; choose another output")
    if paths.holds(source, path):
        image = images.find_node(source)
        if image is not None:
            _check_spares_levels(path, image, images.level_names(image))


def _check_spares_ancestor(path: str, folder: str) -> None:
    """Refuse an output that would harm `folder`, which lies above it, and may be a file, array or image."""
    if paths.is_remote(folder):
        is_outside_the_store = len(folder) < len(outermost(path))
        if is_outside_the_store:
            return
    elif os.path.isfile(folder):
        raise InputError(f"{path} lies inside the file {folder}; outputs are Zarr or N5 folders")
    elif not _has_any_file(folder, nodes.MARKERS):
        return
    node = nodes.read_node(folder)
    if node is None:
        return
    if node.array is not None:
        raise InputError(f"{path} lies inside the array {folder}; choose an output outside it")
    if _is_image(node):
        _check_spares_levels(path, node, ome.dataset_names(node) or ["s0"])
        if path == f"{folder}/labels":
            raise InputError(f"{path} is the list of an image's labels; name the output {path}/NAME")


def _check_spares_levels(path: str, image: Node, level_names: Sequence[str]) -> None:
    """Refuse an output that would replace a level of `image`.

    The exception is a coarser level with a manifest of its own, which volproc wrote as a separate output.
    """
    for name in level_names:
        level_path = f"{image.path}/{name}"
        if not paths.holds(path, level_path):
            continue
        level = nodes.read_node(level_path)
        is_separate_output = level is not None and MANIFEST_KEY in level.attributes
        if name == level_names[0] or not is_separate_output:
            raise InputError(f"{path} is a level of the image {image.path}; choose another output")


def _check_holds_no_other_files(path: str) -> None:
    """Refuse an output unless what is there now is a Zarr or N5 node, an empty folder, or nothing."""
    if not paths.is_remote(path) and os.path.lexists(path) and not os.path.isdir(path):
        raise InputError(
            f"{path} is a file, which volproc never replaces with a volume; choose another output"
        )
    if _is_surely_a_node(path):
        return
    entries = paths.entries(path)
    # A folder with the level s0 in it is an image, even if it has no JSON file of its own.
    if entries and nodes.read_node(f"{path}/s0") is None:
        raise InputError(
            f"{path} is a folder with other files in it ({entries[0]}), not a Zarr or N5 store; "
            "volproc never replaces those, so choose another output"
        )


def _is_surely_a_node(path: str) -> bool:
    node = nodes.read_node(path)
    if node is None:
        return False
    if node.kind == "n5" and not outermost(path).lower().endswith(".n5"):
        # Other programs also write files named attributes.json, so the file alone is no proof.
        return any(key in node.attributes for key in ("n5", "dimensions", MANIFEST_KEY))
    return True


def _is_image(node: Node) -> bool:
    """Return whether a node is a group that lists levels, or one that volproc has begun to write."""
    return node.array is None and ("multiscales" in node.ome or MANIFEST_KEY in node.attributes)


def _has_any_file(folder: str, names: Sequence[str]) -> bool:
    return any(os.path.exists(f"{folder}/{name}") for name in names)
