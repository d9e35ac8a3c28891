"""From the path of an output to its record and work folder."""

from __future__ import annotations

import os
from dataclasses import dataclass

from volproc.engine.folder import WorkFolder
from volproc.errors import InputError
from volproc.graph.destination import LEVELS, Destination, FileDestination, VolumeDestination
from volproc.graph.record import Record
from volproc.storage.chunked import LEVELS_RECORD
from volproc.storage.output import Output


@dataclass(frozen=True)
class Place:
    path: str
    record: Record
    folder: WorkFolder
    in_place: bool  # whether it is the levels that were added to what is at `path`


def locate(out: str | os.PathLike[str], workdir: str | None = None) -> list[Place]:
    """What volproc has made or begun at `out`: the output, and the levels added to it in place."""
    workdir = workdir and os.path.abspath(workdir)
    output, places = Output(out), []
    if "://" in output.path or os.path.isdir(output.path):
        destination: Destination = VolumeDestination(Output.at(output.path))
        levels = Output.at(output.path).read_record(LEVELS_RECORD)
        records = {"": destination.read_record(), LEVELS: levels and Record.from_json(levels, output.path)}
    else:
        destination = FileDestination(out)
        destination.workdir = workdir
        records = {"": destination.read_record()}
    for inner, record in records.items():
        if isinstance(record, Record):
            owner = destination
            if lead := record.lead:
                owner = VolumeDestination(Output(lead if "://" in lead else os.path.join(output.path, lead)))
            owner.workdir = workdir or record.workdir
            places.append(Place(output.path, record, WorkFolder(owner.work_folder() / inner), bool(inner)))
    if not places:
        why = (
            "was not made by volproc" if destination.occupied() else "does not exist, and no run has begun it"
        )
        raise InputError(f"{output.path} {why}")
    return places
