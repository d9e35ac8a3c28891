"""Where an operation's output and its record live."""

from __future__ import annotations

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from volproc.errors import InputError
from volproc.storage.fs.atomic import file_digest, read_json, replacing, write_json
from volproc.storage.manifest import Manifest
from volproc.storage.zarr_n5.image_output import ImageOutput

LEVELS = "levels.volproc"  # the work folder of levels added in place, inside their image's


class Destination(ABC):
    """The place that one operation owns."""

    path: str
    workdir: str | None = None  # set by the run
    in_place = False  # whether it only adds levels to what is at `path`

    @property
    def container(self) -> str:
        """The outermost store that holds the output."""
        return self.path

    @property
    def paths(self) -> Sequence[str]:
        """What the operation may overwrite."""
        return [self.path]

    @property
    def layout(self) -> dict[str, str]:
        """Settings that cannot change without replacing the whole output."""
        return {}

    def work_folder(self) -> Path:
        inner = self.path.removeprefix(self.container).strip("/")
        # However a link leads to the output, there is one lock.
        container = self.container if "://" in self.container else os.path.realpath(self.container)
        if self.workdir is not None:
            # Outputs of the same name in different places may share a workdir.
            place = hashlib.sha256(os.fsencode(container)).hexdigest()[:8]
            return Path(self.workdir, f"{Path(container).name}-{place}.volproc", inner)
        if "://" in self.container:
            raise InputError(f"{self.path} is remote, so give workdir=: a folder that all workers can reach")
        return Path(f"{container}.volproc", inner)

    @abstractmethod
    def read_manifest(self) -> Manifest | None: ...

    @abstractmethod
    def write_manifest(self, record: Manifest) -> None: ...

    @abstractmethod
    def occupied(self) -> bool:
        """Whether something is there, ours or not."""

    @abstractmethod
    def check(self, inputs: Sequence[str]) -> None:
        """Raise if writing here would harm one of `inputs`, or what must never be replaced."""

    @abstractmethod
    def remove(self) -> None:
        """Delete the output and its record."""


class VolumeDestination(Destination):
    """An array store. Its attributes hold the record."""

    def __init__(self, output: ImageOutput) -> None:
        self.output, self.path = output, output.path

    @property
    def container(self) -> str:
        return self.output.container

    @property
    def layout(self) -> dict[str, str]:
        return {"format": self.output.format}

    def read_manifest(self) -> Manifest | None:
        stored = self.output.read_manifest()
        return None if stored is None else Manifest.from_json(stored, self.path)

    def write_manifest(self, record: Manifest) -> None:
        self.output.write_manifest(record.to_json())

    def occupied(self) -> bool:
        return self.output.exists()

    def check(self, inputs: Sequence[str]) -> None:
        self.output.check(inputs)

    def remove(self) -> None:
        self.output.delete()


class FileDestination(Destination):
    """One local file, written whole at the end. It has no attributes, so the work folder holds the record."""

    def __init__(self, out: str | os.PathLike[str]) -> None:
        if not isinstance(out, str | os.PathLike) or "://" in os.fspath(out):
            raise InputError(f"the output must be the path of a local file, not {out!r}")
        self.path = os.path.abspath(os.path.expanduser(out))

    def read_manifest(self) -> Manifest | None:
        stored = read_json(self._record_path())
        if stored is None:
            return None
        record = Manifest.from_json(stored, self.path)
        # A file that was deleted, edited or put there by someone else is not the one on record.
        return record if self._holds(stored) or not (record.complete or self.occupied()) else None

    def write_manifest(self, record: Manifest) -> None:
        digest = file_digest(self.path) if record.complete else None
        if not record.complete and self._holds(read_json(self._record_path())):
            Path(self.path).unlink()  # with no record of its own, it would pass for current
        Path(self.path).parent.mkdir(parents=True, exist_ok=True)
        write_json(self._record_path(), record.to_json() | {"digest": digest})

    @contextmanager
    def writing(self) -> Iterator[IO[bytes]]:
        """Open the file. Its digest is recorded before it appears, so that it is known after a kill."""
        with replacing(Path(self.path)) as file:
            yield file
            file.flush()
            stored = read_json(self._record_path())
            if self.occupied() and not self._holds(stored):
                raise InputError(f"{self.path} was put there during the run; move it away, and run again")
            write_json(self._record_path(), stored | {"digest": file_digest(file.name)})

    def _record_path(self) -> Path:
        return self.work_folder() / "record.json"

    def _holds(self, stored: Any) -> bool:
        return bool(stored) and os.path.isfile(self.path) and file_digest(self.path) == stored.get("digest")

    def occupied(self) -> bool:
        return os.path.lexists(self.path)

    def check(self, inputs: Sequence[str]) -> None:
        if os.path.isdir(self.path):
            raise InputError(f"{self.path} is a folder; name a file as the output")
        if os.path.realpath(self.path) in map(os.path.realpath, inputs):
            raise InputError(f"{self.path} is an input of this run; choose another output")

    def remove(self) -> None:
        self._record_path().unlink(missing_ok=True)
        Path(self.path).unlink(missing_ok=True)


class JointDestination(Destination):
    """The outputs of one stage. They share a record, and the first one's work folder."""

    def __init__(self, outputs: Sequence[ImageOutput]) -> None:
        self._parts = [VolumeDestination(output) for output in outputs]
        self.path = outputs[0].path

    @property
    def container(self) -> str:
        return self._parts[0].container

    @property
    def paths(self) -> Sequence[str]:
        return [part.path for part in self._parts]

    @property
    def layout(self) -> dict[str, str]:
        return {"format": ", ".join(part.output.format for part in self._parts)}

    def read_manifest(self) -> Manifest | None:
        records = [part.read_manifest() for part in self._parts]
        found = [record for record in records if record is not None]
        if not found or any(r is None and p.occupied() for r, p in zip(records, self._parts, strict=True)):
            return None
        if len(found) < len(records) or any(r.identity() != found[0].identity() for r in found):
            return replace(found[0], complete=False, tokens={})
        return replace(found[0], complete=all(record.complete for record in found))

    def write_manifest(self, record: Manifest) -> None:
        for part in self._parts:
            lead = self.path if "://" in self.path + part.path else os.path.relpath(self.path, part.path)
            part.write_manifest(replace(record, lead=None if part is self._parts[0] else lead))

    def occupied(self) -> bool:
        return any(part.occupied() for part in self._parts)

    def check(self, inputs: Sequence[str]) -> None:
        for part in self._parts:
            part.check(inputs)

    def remove(self) -> None:
        for part in self._parts:
            part.remove()
