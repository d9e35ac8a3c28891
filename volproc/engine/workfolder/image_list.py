"""images.json: which images a collection has. It lies in their shared work folder."""

from __future__ import annotations

import os
from dataclasses import asdict, dataclass

from volproc.engine.workfolder.folder import WorkFolder
from volproc.storage.collections.output import CollectionOutput
from volproc.storage.fs import paths

FILE = "images.json"


@dataclass(frozen=True)
class ImageList:
    """The names of the fields are the keys that are stored."""

    paths: dict[str, str]  # by name, the path of each image's output, from the path of the collection
    failures: dict[str, str]  # by name, why an image could not be begun
    rows: list[str]  # of the plate, if the images are the fields of one
    columns: list[str]

    def path_of(self, name: str, collection_path: str) -> str:
        path = self.paths[name]
        return path if paths.is_remote(path) else os.path.normpath(os.path.join(collection_path, path))


def read(folder: WorkFolder) -> ImageList | None:
    stored = folder.read("images")
    if stored is None:
        return None
    return ImageList(stored["paths"], stored["failures"], stored["rows"], stored["columns"])


def write(folder: WorkFolder, collection: CollectionOutput) -> None:
    folder.write("images", **asdict(_list_of(collection)))


def is_current(folder: WorkFolder, collection: CollectionOutput) -> bool:
    return read(folder) == _list_of(collection)


def _list_of(collection: CollectionOutput) -> ImageList:
    relative = {name: paths.relative(path, collection.path) for name, path in collection.images.items()}
    plate = collection.plate
    return ImageList(
        relative, collection.failures, plate.rows if plate else [], plate.columns if plate else []
    )
