"""From the path of an output to its manifest and its work folder."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from volproc.engine.workfolder import image_list
from volproc.engine.workfolder.folder import WorkFolder
from volproc.errors import InputError
from volproc.graph.lineage.sources import StoredResult
from volproc.storage.collections.output import work_folder_of
from volproc.storage.fs import paths
from volproc.storage.manifest import Manifest
from volproc.storage.output import FileOutput, Output
from volproc.storage.zarr_n5 import nodes
from volproc.storage.zarr_n5.added_levels import AddedLevels
from volproc.storage.zarr_n5.image_output import ImageOutput
from volproc.storage.zarr_n5.manifests import LEVELS_MANIFEST_KEY, MANIFEST_KEY


@dataclass(frozen=True)
class Location:
    """An output that volproc has begun or finished, as it is found on disk."""

    path: str
    manifest: Manifest
    folder: WorkFolder
    in_place: bool  # true if it is the levels that were added to the image at `path`
    # If it was found by way of its collection: the path of that, and the name of this image.
    collection: str | None = None
    image: str | None = None

    @property
    def place(self) -> str:
        """The path that was asked for."""
        return self.collection or self.path

    @property
    def stored(self) -> StoredResult:
        return StoredResult(self.path, self.manifest.id, self.manifest)


def locate(out: str | os.PathLike[str], workdir: str | None = None) -> list[Location]:
    """Return what volproc has begun or finished at `out`.

    That is an output, levels added in place, or both. For a collection, it is each image that has been begun.
    """
    workdir = os.path.abspath(workdir) if workdir else None
    outputs = _possible_outputs(out)
    locations = _locate_outputs(outputs, workdir) or _locate_images(outputs[0].path, workdir)
    if locations:
        return locations
    if outputs[0].exists():
        raise InputError(f"{outputs[0].path} was not made by volproc")
    raise InputError(f"{outputs[0].path} does not exist, and no run has begun it")


def locate_whole(out: str | os.PathLike[str], workdir: str | None = None) -> list[Location]:
    """Like `locate`, but an image of a collection stands for all its images, which share a work folder."""
    found: list[Location] = []
    for location in locate(out, workdir):
        collection = None if location.collection else collection_of(location.stored)
        images = _locate_images(collection, workdir or location.manifest.workdir) if collection else []
        found += images or [location]
    return found


def collection_of(stored: StoredResult) -> str | None:
    """Return the path of the collection that an output belongs to, if any."""
    relative = stored.manifest.collection
    if relative is None or paths.is_remote(relative):
        return relative
    return os.path.normpath(os.path.join(stored.path, relative))


def missing_images(locations: Sequence[Location]) -> dict[str, str]:
    """Return by name why images of the collections among `locations` have no output."""
    missing: dict[str, str] = {}
    for folder in dict.fromkeys(each.folder for each in locations if each.collection):
        images = image_list.read(folder)
        if images is not None:
            begun = {each.image for each in locations if each.folder == folder}
            missing |= {name: "no run has begun it" for name in images.paths if name not in begun}
            missing |= images.failures
    return missing


def _locate_outputs(outputs: Sequence[Output], workdir: str | None) -> list[Location]:
    locations = []
    for output in outputs:
        manifest = output.read_manifest(workdir)
        if manifest is None:
            continue
        collection = collection_of(StoredResult(output.path, manifest.id, manifest))
        if collection is None:
            folder = _work_folder_owner(output, manifest).work_folder(workdir or manifest.workdir)
        else:
            folder = work_folder_of(collection, workdir or manifest.workdir)
        locations.append(Location(output.path, manifest, WorkFolder(folder), output.in_place))
    return locations


def _locate_images(collection: str, workdir: str | None) -> list[Location]:
    if paths.is_remote(collection) and workdir is None:
        return []
    folder = WorkFolder(work_folder_of(collection, workdir))
    images = image_list.read(folder)
    locations = []
    for name in images.paths if images else ():
        assert images is not None
        for location in _locate_outputs(_possible_outputs(images.path_of(name, collection)), workdir):
            if location.folder == folder:
                locations.append(replace(location, collection=collection, image=name))
    return locations


def is_folder_of_outputs(path: str, workdir: str | None) -> bool:
    """Return whether `path` is a local folder that is no output itself, and so may hold some."""
    if not os.path.isdir(path) or _has_manifest(nodes.read_node(path)):
        return False
    return image_list.read(WorkFolder(work_folder_of(path, workdir))) is None


def outputs_in(folder: str, workdir: str | None) -> list[str]:
    """Return the path of each output and each collection in a local folder, at any depth."""
    found = []
    for path in _outputs_below(folder, workdir):
        for location in locate(path, workdir):
            collection = collection_of(location.stored)
            has_list = collection is not None and (location.folder.path / image_list.FILE).exists()
            found.append(collection if collection and has_list else path)
    return list(dict.fromkeys(found))


def _outputs_below(folder: str, workdir: str | None) -> Iterator[str]:
    """Work folders and arrays are skipped."""
    # A table or layout that is not written yet has only its work folder.
    names = {name.removesuffix(".volproc") for name in paths.entries(folder)}
    for name in sorted(names - {""}, key=paths.natural_key):
        path = os.path.join(folder, name)
        try:
            if not os.path.isdir(path):
                if FileOutput(path).read_manifest(workdir) is not None:
                    yield path
                continue
            node = nodes.read_node(path)
            if _has_manifest(node):
                yield path
            is_array = node is not None and node.array is not None
            if not is_array and not os.path.islink(path):
                yield from _outputs_below(path, workdir)
        except (InputError, OSError) as error:
            logging.getLogger("volproc").warning("%s is left out: %s", path, error)


def _has_manifest(node: nodes.Node | None) -> bool:
    return node is not None and any(key in node.attributes for key in (MANIFEST_KEY, LEVELS_MANIFEST_KEY))


def _possible_outputs(out: str | os.PathLike[str]) -> list[Output]:
    path = ImageOutput(out).path
    if "://" not in path and not os.path.isdir(path):
        return [FileOutput(out)]
    image = ImageOutput.at(path)
    return [image, AddedLevels(path, image)]


def _work_folder_owner(output: Output, manifest: Manifest) -> Output:
    """The later outputs of an operation share the work folder of its first."""
    if not manifest.lead:
        return output
    if "://" in manifest.lead:
        return ImageOutput(manifest.lead)
    return ImageOutput(os.path.join(output.path, manifest.lead))
