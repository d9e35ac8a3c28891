"""From the path of an output to its manifest and its work folder."""

from __future__ import annotations

import os
from dataclasses import dataclass

from volproc.engine.workfolder.folder import WorkFolder
from volproc.errors import InputError
from volproc.storage.manifest import Manifest
from volproc.storage.output import FileOutput, Output
from volproc.storage.zarr_n5.added_levels import AddedLevels
from volproc.storage.zarr_n5.image_output import ImageOutput


@dataclass(frozen=True)
class Location:
    """An output that volproc has begun or finished, as it is found on disk."""

    path: str
    manifest: Manifest
    folder: WorkFolder
    in_place: bool  # true if it is the levels that were added to the image at `path`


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


def _possible_outputs(out: str | os.PathLike[str]) -> list[Output]:
    path = ImageOutput(out).path
    if "://" not in path and not os.path.isdir(path):
        return [FileOutput(out)]
    image = ImageOutput.at(path)
    return [image, AddedLevels(path, image.kind)]


def _work_folder_owner(output: Output, manifest: Manifest) -> Output:
    """The later outputs of an operation share the work folder of its first."""
    if not manifest.lead:
        return output
    if "://" in manifest.lead:
        return ImageOutput(manifest.lead)
    return ImageOutput(os.path.join(output.path, manifest.lead))
