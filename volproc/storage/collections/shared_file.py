"""A file that is made from all images of a collection, and is kept in their work folder."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from volproc.storage.collections.output import CollectionOutput
from volproc.storage.fs.atomic import read_json, write_json
from volproc.storage.manifest import Manifest
from volproc.storage.output import Output


class SharedFile(Output):
    """The file `name`.bin, with its manifest in `name`.json. Its `path` serves only for messages."""

    def __init__(self, collection: CollectionOutput, name: str) -> None:
        self.path = f"{collection.path} ({name})"
        self.container = collection.path
        self._collection = collection
        self._name = name

    def file(self, workdir: str | None) -> Path:
        return self.work_folder(workdir) / f"{self._name}.bin"

    def work_folder(self, workdir: str | None) -> Path:
        return self._collection.work_folder(workdir)

    def read_manifest(self, workdir: str | None = None) -> Manifest | None:
        stored = read_json(self.file(workdir).with_suffix(".json"))
        manifest = None if stored is None else Manifest.from_json(stored, self.path)
        is_lost = manifest is not None and manifest.complete and not self.file(workdir).exists()
        return None if is_lost else manifest

    def write_manifest(self, manifest: Manifest, workdir: str | None = None) -> None:
        write_json(self.file(workdir).with_suffix(".json"), manifest.to_json())

    # Nothing else can be in its place, and a new file simply replaces the old one.

    def exists(self) -> bool:
        return False

    def check(self, inputs: Sequence[str]) -> None:
        return None

    def delete(self, workdir: str | None = None) -> None:
        return None

    def replaced_paths(self) -> list[str]:
        return []
