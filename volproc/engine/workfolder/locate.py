"""From the path of an output to its record and work folder."""

from __future__ import annotations

import os
from dataclasses import dataclass

from volproc.engine.workfolder.folder import WorkFolder
from volproc.errors import InputError
from volproc.graph.destination import LEVELS, Destination, FileDestination, VolumeDestination
from volproc.storage.manifest import Manifest
from volproc.storage.zarr_n5.array_reader import LEVELS_MANIFEST_KEY
from volproc.storage.zarr_n5.image_output import ImageOutput


@dataclass(frozen=True)
class Place:
    path: str
    record: Manifest
    folder: WorkFolder
    in_place: bool  # whether it is the levels that were added to what is at `path`


def locate(out: str | os.PathLike[str], workdir: str | None = None) -> list[Place]:
    """What volproc has made or begun at `out`: the output, and the levels added to it in place."""
    workdir = workdir and os.path.abspath(workdir)
    output, places = ImageOutput(out), []
    if "://" in output.path or os.path.isdir(output.path):
        destination: Destination = VolumeDestination(ImageOutput.at(output.path))
        levels = ImageOutput.at(output.path).read_manifest(LEVELS_MANIFEST_KEY)
        records = {
            "": destination.read_manifest(),
            LEVELS: levels and Manifest.from_json(levels, output.path),
        }
    else:
        destination = FileDestination(out)
        destination.workdir = workdir
        records = {"": destination.read_manifest()}
    for inner, record in records.items():
        if isinstance(record, Manifest):
            owner = destination
            if lead := record.lead:
                owner = VolumeDestination(
                    ImageOutput(lead if "://" in lead else os.path.join(output.path, lead))
                )
            owner.workdir = workdir or record.workdir
            places.append(Place(output.path, record, WorkFolder(owner.work_folder() / inner), bool(inner)))
    if not places:
        why = (
            "was not made by volproc" if destination.occupied() else "does not exist, and no run has begun it"
        )
        raise InputError(f"{output.path} {why}")
    return places
