"""Small local files that a kill or a power cut leaves either whole or absent."""

from __future__ import annotations

import hashlib
import json
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from volproc.errors import InputError

_TEMPORARY_NAME = re.compile(r"\..+\.[0-9a-f]{8}")


@contextmanager
def replacing(path: Path, *, private: bool = False) -> Iterator[IO[bytes]]:
    """Yield a temporary file that durably replaces `path` if the `with` statement ends without an error.

    If `private`, only the file's owner can read it.
    """
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    mode = 0o600 if private else 0o666
    try:
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    # The new name survives a power cut only once the folder is on the disk too.
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def is_temporary(name: str) -> bool:
    """Return whether a file is named like the temporary file of `replacing`, which a kill leaves behind."""
    return _TEMPORARY_NAME.fullmatch(name) is not None


def remove_temporaries(path: Path) -> None:
    """Delete what kills have left of earlier attempts at `replacing` a file. No other may be going on."""
    for name in os.listdir(path.parent):
        if is_temporary(name) and name.rpartition(".")[0] == f".{path.name}":
            path.with_name(name).unlink(missing_ok=True)


def write_bytes(path: Path, data: bytes, *, private: bool = False) -> None:
    with replacing(path, private=private) as file:
        file.write(data)


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, json.dumps(value).encode())


def read_json(path: Path) -> Any:
    """Return the content of a JSON file, or None if there is no such file."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None


def file_digest(path: str | os.PathLike[str]) -> str:
    """Return the first 32 hexadecimal digits of the SHA-256 of a file."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]
