"""Outputs: the places that operations write."""

from __future__ import annotations

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from volproc.errors import InputError
from volproc.storage.fs import paths
from volproc.storage.fs.atomic import file_digest, read_json, remove_temporaries, replacing, write_json
from volproc.storage.manifest import Manifest

_LARGE_FILE_BYTES = 2**26


class Output(ABC):
    """A place that one operation owns, with its manifest. Constructing one writes nothing.

    Several methods take `workdir`, the option of the run, because the manifest of a single file is
    kept in its work folder.
    """

    path: str
    container: str  # the outermost store that holds the output; for a file, the file itself
    in_place = False  # true if the output is only the levels that are added to the image at `path`

    @property
    def format(self) -> str | None:
        """The storage format, if the user can choose it. Another format replaces the whole output."""
        return None

    def work_folder(self, workdir: str | None) -> Path:
        """Return the path of the work folder: under `workdir`, or else beside the container."""
        inner_path = self.path.removeprefix(self.container).strip("/")
        remote = paths.is_remote(self.container)
        # Links are resolved, so that an output has one lock whichever path leads to it.
        container = self.container if remote else os.path.realpath(self.container)
        if workdir is not None:
            # Outputs of the same name in different places may share a workdir.
            place = hashlib.sha256(os.fsencode(container)).hexdigest()[:8]
            return Path(workdir, f"{Path(container).name}-{place}.volproc", inner_path)
        if remote:
            raise InputError(f"{self.path} is remote, so give workdir=: a folder that all workers can reach")
        return Path(f"{container}.volproc", inner_path)

    @abstractmethod
    def read_manifest(self, workdir: str | None = None) -> Manifest | None:
        """Return the stored manifest, or None if volproc has not begun what is there."""

    @abstractmethod
    def write_manifest(self, manifest: Manifest, workdir: str | None = None) -> None:
        """Store the manifest durably."""

    @abstractmethod
    def exists(self) -> bool:
        """Return whether anything is there, whoever made it."""

    @abstractmethod
    def check(self, inputs: Sequence[str]) -> None:
        """Raise `InputError` if writing here could harm one of the paths `inputs`, or other data."""

    @abstractmethod
    def delete(self, workdir: str | None = None) -> None:
        """Delete what `replaced_paths` lists."""

    @abstractmethod
    def replaced_paths(self) -> list[str]:
        """Return the paths of the arrays and files that replacing the output deletes."""

    def other_members(self) -> list[str]:
        """Return the paths of what lies inside the output but is no part of it. It is never deleted."""
        return []

    def obstacles(self) -> list[str]:
        """Return the paths of what is never deleted, and yet cannot stay if the output is replaced."""
        return []

    def check_overwritable(self) -> None:
        """Raise `InputError` if the data there, which is not volproc's, is more than one array or image."""
        return None

    def unpublish(self) -> None:
        """Take down the metadata by which viewers find the output, before its blocks are redone."""
        return None


class FileOutput(Output):
    """One local file, such as a table, that is written whole at the end of its operation.

    A file has no attributes, so its manifest is kept in the work folder, with a digest of the file.
    """

    def __init__(self, out: str | os.PathLike[str]) -> None:
        if not isinstance(out, str | os.PathLike) or "://" in os.fspath(out):
            raise InputError(f"the output must be the path of a local file, not {out!r}")
        self.path = os.path.abspath(os.path.expanduser(out))
        self.container = self.path

    def read_manifest(self, workdir: str | None = None) -> Manifest | None:
        stored = read_json(self._manifest_path(workdir))
        if stored is None:
            return None
        manifest = Manifest.from_json(stored, self.path)
        not_written_yet = not manifest.complete and not self.exists()
        if not_written_yet or self._matches_digest(stored):
            return manifest
        return None  # the file was deleted or edited, or someone else put it there

    def write_manifest(self, manifest: Manifest, workdir: str | None = None) -> None:
        manifest_path = self._manifest_path(workdir)
        stored = read_json(manifest_path)
        content: dict[str, Any] = {"digest": None}
        if manifest.complete or (manifest.void and os.path.isfile(self.path)):
            content = _content_of(self.path, stored)
        elif self._matches_digest(stored):
            # The old file cannot be marked as out of date, so it would pass for the new result.
            Path(self.path).unlink()
        Path(self.path).parent.mkdir(parents=True, exist_ok=True)
        manifest_path.parent.mkdir(parents=True, exist_ok=True)
        write_json(manifest_path, manifest.to_json() | content)

    @contextmanager
    def writing(self, workdir: str | None) -> Iterator[IO[bytes]]:
        """Open the file. Its digest is stored before it appears, so it is known as ours after a kill."""
        manifest_path = self._manifest_path(workdir)
        remove_temporaries(Path(self.path))
        with replacing(Path(self.path)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())  # on a network file system, this settles the file's time
            stored = read_json(manifest_path)
            if self.exists() and not self._matches_digest(stored):
                raise InputError(f"{self.path} was put there during the run; move it away, and run again")
            write_json(manifest_path, stored | _content_of(file.name, None))

    def exists(self) -> bool:
        return os.path.lexists(self.path)

    def check(self, inputs: Sequence[str]) -> None:
        if os.path.isdir(self.path):
            raise InputError(f"{self.path} is a folder; name a file as the output")
        if os.path.realpath(self.path) in map(os.path.realpath, inputs):
            raise InputError(f"{self.path} is an input of this run; choose another output")

    def delete(self, workdir: str | None = None) -> None:
        Path(self.path).unlink(missing_ok=True)

    def replaced_paths(self) -> list[str]:
        return [self.path] if self.exists() else []

    def _manifest_path(self, workdir: str | None) -> Path:
        return self.work_folder(workdir) / "record.json"

    def _matches_digest(self, stored: Any) -> bool:
        """Return whether the file is the one that the `stored` manifest describes."""
        if not stored or not os.path.isfile(self.path):
            return False
        return _content_of(self.path, stored)["digest"] == stored.get("digest")


def _content_of(path: str, stored: Any) -> dict[str, Any]:
    """Return what a manifest says of a file. A large one is not read if it has the `stored` size and time."""
    status = os.stat(path)
    if status.st_size < _LARGE_FILE_BYTES:
        return {"digest": file_digest(path)}
    stamp = [status.st_size, status.st_mtime_ns]
    is_unchanged = stored and stored.get("stamp") == stamp
    return {"digest": stored["digest"] if is_unchanged else file_digest(path), "stamp": stamp}
