"""Finding the inputs of a stored result, which may have been moved or copied along with it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from volproc.errors import InputError
from volproc.graph.lineage.versions import Version, version_used
from volproc.storage.fs import paths
from volproc.storage.fs.atomic import file_digest
from volproc.storage.manifest import Manifest
from volproc.storage.output import FileOutput
from volproc.storage.zarr_n5 import images, nodes
from volproc.storage.zarr_n5.manifests import LEVELS_MANIFEST_KEY, MANIFEST_KEY

# The states of a source. A source that cannot be read has the reason as its state.
UNCHANGED = "unchanged"
REDONE = "redone"
GONE = "moved or deleted"
NOT_COMPARED = "not compared"  # another program made it, it only lent its grid, or it is on a web server

_SEARCH_DEPTH = 3  # in folders, for the inputs of a result that does not say where it was made


@dataclass(frozen=True)
class StoredResult:
    """An output that volproc has begun or finished, or the levels that it added to an image."""

    path: str
    manifest_id: str
    manifest: Manifest = field(compare=False)


@dataclass(frozen=True)
class InputState:
    """One input of a stored result, as it is now."""

    name: str
    path: str
    state: str
    stored: StoredResult | None = None  # None if no manifest is found there


def stored_at(path: str, workdir: str | None, level: int | None = None) -> list[StoredResult]:
    """Return what volproc made at `path`. With `level`, also look in that level, which may be an output."""
    if path.startswith(("http://", "https://")):  # no server is asked merely because a manifest names it
        return []
    if not paths.is_remote(path) and not os.path.isdir(path):
        manifest = FileOutput(path).read_manifest(workdir) or FileOutput(path).read_manifest()
        return [] if manifest is None else [StoredResult(path, manifest.id, manifest)]
    node = nodes.read_node(path) or images.find_node(path)
    if node is None:
        return []
    keys = [key for key in (MANIFEST_KEY, LEVELS_MANIFEST_KEY) if node.attributes.get(key)]
    manifests = [Manifest.from_json(node.attributes[key], path) for key in keys]
    found = [StoredResult(path, manifest.id, manifest) for manifest in manifests]
    if level is not None:
        for name in images.level_names(node)[level : level + 1]:
            found += stored_at(f"{path}/{name}", workdir)
    return found


def sources_of(result: StoredResult, workdir: str | None, *, only_compared: bool = False) -> list[InputState]:
    """Return the inputs of `result` that have a path. `only_compared` leaves out those without a version."""
    sources = []
    for name, path in result.manifest.inputs.items():
        version = version_used(result.manifest, name)
        if path is None or (only_compared and version is None):
            continue
        try:
            sources.append(_find(result, name, path, version, workdir or result.manifest.workdir))
        except (InputError, OSError) as error:
            sources.append(InputState(name, path, f"{NOT_COMPARED}: {error}"))
    return sources


def _find(
    result: StoredResult, name: str, recorded: str, version: Version | None, workdir: str | None
) -> InputState:
    """Return an input that lay at `recorded`. If it was copied along with `result`, return the copy."""
    if result.manifest.made_at is not None:
        moved = _moved_along(recorded, result.manifest.made_at, _first_output(result))
        if moved != recorded:
            source = _compare(name, moved, version, workdir)
            if source.stored is not None or _exists_locally(moved):
                return source
    elif version is not None:
        # Without the old place of the result, only the id can tell a copy from another volume of that name.
        for nearby in _places_nearby(recorded, result.path):
            source = _compare(name, nearby, version, workdir)
            has_same_id = source.stored is not None and source.stored.manifest.id == version.get("id")
            if source.state == UNCHANGED or has_same_id:
                return source
    return _compare(name, recorded, version, workdir)


def _compare(name: str, path: str, version: Version | None, workdir: str | None) -> InputState:
    """Compare what lies at `path` with the version that was used."""
    found = stored_at(path, workdir, None if version is None else version.get("level", 0))
    first = found[0] if found else None
    if version is None:
        return InputState(name, path, NOT_COMPARED, first)
    if "content" in version:
        if not os.path.isfile(path):
            return InputState(name, path, GONE, first)
        return InputState(name, path, UNCHANGED if file_digest(path) == version["content"] else REDONE, first)
    for stored in found:
        if stored.manifest.id == version["id"]:
            is_same = stored.manifest.revision == version.get("revision")
            return InputState(name, stored.path, UNCHANGED if is_same else REDONE, stored)
    if first is not None:
        return InputState(name, first.path, REDONE, first)
    is_there = path.startswith(("http://", "https://")) or _exists_locally(path)
    return InputState(name, path, NOT_COMPARED if is_there else GONE)


def _first_output(result: StoredResult) -> str:
    """Return the path of the first output of the operation that made `result`."""
    lead = result.manifest.lead
    if lead is None:
        return result.path
    return lead if paths.is_remote(lead) else os.path.normpath(os.path.join(result.path, lead))


def _moved_along(path: str, old_place: str, new_place: str) -> str:
    """Return where `path` lies now, if it was in the folder that took a result from one place to another."""
    old_parts = old_place.split("/")
    new_parts = new_place.split("/")
    while len(old_parts) > 1 and len(new_parts) > 1 and old_parts[-1] == new_parts[-1]:
        old_parts.pop()
        new_parts.pop()
    old_folder = "/".join(old_parts)
    if not f"{path}/".startswith(f"{old_folder}/"):
        return path
    return "/".join(new_parts) + path.removeprefix(old_folder)


def _places_nearby(recorded: str, result_path: str) -> Iterator[str]:
    """Yield where an input could lie if it was copied along with a result, until `recorded` comes up."""
    parts = Path(recorded).parts[1:]
    endings = ["/".join(parts[-count:]) for count in range(1, _SEARCH_DEPTH + 1)]
    places = [result_path]  # added levels lie in their input, and so do the labels of an image
    for folder in paths.ancestors(result_path)[:_SEARCH_DEPTH]:
        places += [f"{folder}/{ending}" for ending in endings]
        places.append(folder)
    for place in places:
        if place == recorded:
            return
        if _exists_locally(place):
            yield place


def _exists_locally(path: str) -> bool:
    return not paths.is_remote(path) and os.path.exists(path)
