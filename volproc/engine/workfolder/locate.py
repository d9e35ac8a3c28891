"""From the path of an output to its manifest and its work folder."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass

from volproc.engine.workfolder.folder import WorkFolder
from volproc.errors import InputError
from volproc.graph.lineage.sources import StoredResult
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

    @property
    def stored(self) -> StoredResult:
        return StoredResult(self.path, self.manifest.id, self.manifest)


def locate(out: str | os.PathLike[str], workdir: str | None = None) -> list[Location]:
    """Return what volproc has begun or finished at `out`: an output, levels added in place, or both."""
    workdir = os.path.abspath(workdir) if workdir else None
    outputs = _possible_outputs(out)
    locations = []
    for output in outputs:
        manifest = output.read_manifest(workdir)
        if manifest is not None:
            owner = _work_folder_owner(output, manifest)
            folder = WorkFolder(owner.work_folder(workdir or manifest.workdir))
            locations.append(Location(output.path, manifest, folder, output.in_place))
    if locations:
        return locations
    if outputs[0].exists():
        raise InputError(f"{outputs[0].path} was not made by volproc")
    raise InputError(f"{outputs[0].path} does not exist, and no run has begun it")


def is_folder_of_outputs(path: str) -> bool:
    """Return whether `path` is a local folder that is no output itself, and so may hold some."""
    return os.path.isdir(path) and not _has_manifest(nodes.read_node(path))


def outputs_in(folder: str, workdir: str | None) -> Iterator[str]:
    """Yield the path of each output in a local folder, at any depth. Work folders and arrays are skipped."""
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
                yield from outputs_in(path, workdir)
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
