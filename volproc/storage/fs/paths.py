"""Naming, listing, reading, writing and deleting small files, on a disk or behind a URL.

Apart from `absolute`, the functions here expect paths as `absolute` returns them.
"""

from __future__ import annotations

import importlib.util
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from volproc.errors import InputError
from volproc.storage.fs import atomic, aws, kvstore, outages

LARGEST_METADATA = 64 * 2**20  # bytes
_DELETIONS_AT_ONCE = 1000


class Forbidden(InputError):
    """A server refused a request. A bucket that may not be listed also refuses a key that is missing."""


def absolute(source: str | os.PathLike[str]) -> str:
    """Return `source` as an absolute path or a URL, with no slash at its end. Raise if it is neither."""
    text = os.fsdecode(source)
    if not text or "\0" in text:
        raise InputError(f"{text!r} is not a path")
    # pathlib folds the two slashes of a URL into one.
    text = re.sub(r"^(s3|gs|https?):/(?!/)", r"\1://", text)
    if not is_remote(text):
        return os.path.abspath(os.path.expanduser(text))
    try:
        url = urlsplit(text)
    except ValueError as error:
        raise InputError(f"not a valid URL: {error}") from None
    if url.scheme == "file":
        return os.path.abspath(unquote(url.path))
    if "@" in url.netloc or (url.query and url.scheme.startswith("http")):
        raise InputError(
            f"the URL of {url.hostname}{url.path} holds a password or a query, which would end up in logs "
            "and recipes; use s3:// or gs:// with your usual credentials"
        )
    if url.scheme not in ("s3", "gs", "http", "https") or not url.netloc:
        raise InputError(f"cannot reach {text}: a URL starts with s3://, gs:// or https://, then a name")
    address = text.partition("://")[2]
    return f"{url.scheme}://{address}".rstrip("/")


def require_fit_for_volume(path: str) -> None:
    """Refuse a path that tensorstore cannot write to. Other files, such as tables, may have any name."""
    if "\\" in path and not is_remote(path):  # tensorstore would take it for a slash
        raise InputError(
            f"the path of a volume cannot hold a backslash, as {path} does; choose another output"
        )
    try:
        path.encode()
    except UnicodeEncodeError:
        shown = os.fsencode(path).decode(errors="backslashreplace")
        raise InputError(
            f"the path of a volume must be UTF-8, but {shown} is not; choose another output"
        ) from None


def is_remote(path: str) -> bool:
    return "://" in path


def name(path: str) -> str:
    """Return the last part of a path."""
    return path.rpartition("/")[2]


def ancestors(path: str) -> list[str]:
    """Return the folders that hold `path`, innermost first. They include s3://bucket, but not /."""
    folders = []
    folder = path.rpartition("/")[0]
    while folder and not folder.endswith(":/"):
        folders.append(folder)
        folder = folder.rpartition("/")[0]
    return folders


def shared_folder(paths: Sequence[str]) -> str:
    """Return the innermost folder that holds all of `paths`."""
    for folder in ancestors(paths[0]):
        if all(path.startswith(f"{folder}/") for path in paths):
            return folder
    return "/"


def holds(outer: str, inner: str) -> bool:
    """Return whether `inner` is `outer` or lies in it, either by name or once links are followed."""
    if _holds_by_name(outer, inner):
        return True
    if is_remote(outer) or is_remote(inner):
        return False
    return _holds_by_name(os.path.realpath(outer), os.path.realpath(inner))


def _holds_by_name(outer: str, inner: str) -> bool:
    return f"{inner}/".startswith(f"{outer.rstrip('/')}/")


def relative(path: str, start: str) -> str:
    """Return the way from `start` to `path`, which stays right when a local folder with both is moved."""
    return path if is_remote(path) or is_remote(start) else os.path.relpath(path, start)


class Nearby:
    """Finds, among thousands of paths, the few that hold another path or lie in it."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._at: dict[str, list[str]] = {}
        self._below: dict[str, list[str]] = {}
        for path in dict.fromkeys(paths):
            for place in _named_and_real(path):
                self._at.setdefault(place, []).append(path)
                for folder in ancestors(place):
                    self._below.setdefault(folder, []).append(path)

    def of(self, path: str) -> list[str]:
        found = []
        for place in _named_and_real(path) if self._at else ():
            found += self._below.get(place, [])
            found += [other for folder in (place, *ancestors(place)) for other in self._at.get(folder, ())]
        return list(dict.fromkeys(found))


def _named_and_real(path: str) -> set[str]:
    return {path} if is_remote(path) else {path, os.path.realpath(path)}


def natural_key(text: str) -> list[Any]:
    """Return a sort key that ignores case and puts `z2` before `z10`."""
    parts = re.split(r"(\d+)", text)  # the numbers are at the odd positions
    return [int(part) if position % 2 else part.casefold() for position, part in enumerate(parts)]


@outages.waits
def read(folder: str, key: str) -> bytes | None:
    """Return the content of the metadata file `key` in `folder`, or None if there is no such file."""
    if is_remote(folder):
        with reaching("read", folder) as store:
            reply = store.read(key).result()
        if reply.state != "value":
            return None
        data = reply.value
    else:
        try:
            with open(f"{folder}/{key}", "rb") as file:
                size = os.fstat(file.fileno()).st_size
                data = file.read(min(size, LARGEST_METADATA) + 1)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None
        except OSError as error:
            raise InputError(f"cannot read {folder}/{key}: {error.strerror}") from None
    if len(data) > LARGEST_METADATA:
        raise InputError(f"{folder}/{key} is over {LARGEST_METADATA // 2**20} MB, too large for metadata")
    return data


@outages.waits
def write(folder: str, key: str, data: bytes) -> None:
    """Create or replace the file `key` in `folder`, atomically and durably."""
    if is_remote(folder):
        with reaching("write", folder) as store:
            store.write(key, data).result()
    else:
        os.makedirs(folder, exist_ok=True)
        atomic.write_bytes(Path(folder, key), data)


@outages.waits
def remove(folder: str, key: str) -> None:
    """Delete the file `key` in `folder`, if there is one."""
    if is_remote(folder):
        with reaching("write", folder) as store:
            store.write(key, None).result()
    elif os.path.isdir(folder):
        Path(folder, key).unlink(missing_ok=True)


@outages.waits
def entries(folder: str) -> list[str]:
    """Return the sorted names in a folder. A missing folder and a web server give none.

    In a bucket this can be slow, since every key below the folder is listed.
    """
    if folder.startswith(("s3://", "gs://")):
        with reaching("list", folder) as store:
            names = {key.decode().partition("/")[0] for key in store.list().result()}
        return sorted(names - {""})
    if is_remote(folder) or not os.path.isdir(folder):
        return []
    try:
        return sorted(entry for entry in os.listdir(folder) if not atomic.is_temporary(entry))
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}") from None


@outages.waits
def remove_matching(folder: str, pattern: re.Pattern[str]) -> None:
    """Delete the files below `folder` whose names, and those of all folders between, match `pattern`.

    Links are deleted, and never followed.
    """
    if is_remote(folder):
        with reaching("delete", folder) as store:
            keys = [key.decode() for key in store.list().result()]
            _delete_keys(store, [key for key in keys if all(map(pattern.fullmatch, key.split("/")))])
        return
    if not os.path.isdir(folder):
        return
    for entry in list(os.scandir(folder)):
        if not pattern.fullmatch(entry.name):
            continue
        if entry.is_dir(follow_symlinks=False):
            remove_matching(entry.path, pattern)
            remove_if_empty(entry.path)
        else:
            os.unlink(entry.path)


def remove_if_empty(folder: str) -> None:
    """Delete a local folder that holds nothing but the temporary files that a kill has left."""
    if is_remote(folder) or not os.path.isdir(folder) or entries(folder):
        return
    for temporary_file in os.listdir(folder):
        os.unlink(f"{folder}/{temporary_file}")
    os.rmdir(folder)


def remove_if_link(path: str) -> bool:
    """Delete `path` if it is a symbolic link, and return whether it was one."""
    if is_remote(path) or not os.path.islink(path):
        return False
    os.unlink(path)
    return True


def _delete_keys(store: Any, keys: list[str]) -> None:
    for start in range(0, len(keys), _DELETIONS_AT_ONCE):
        deletions = [store.write(key, None) for key in keys[start : start + _DELETIONS_AT_ONCE]]
        for deletion in deletions:
            deletion.result()


def fsspec_options(url: str) -> dict[str, Any]:
    """Return the `storage_options` for reading `url` with zarr-python, or raise if a package is missing.

    zarr-python reads the codecs that tensorstore lacks.
    """
    scheme = url.partition("://")[0]
    package = {"s3": "s3fs", "gs": "gcsfs"}.get(scheme, "aiohttp")
    if importlib.util.find_spec(package) is None:
        raise InputError(f"reading {url} needs one more package: pip install {package}")
    if scheme != "s3":
        return {}
    import botocore.session

    anonymous = aws.is_anonymous() or botocore.session.get_session().get_credentials() is None
    return {"anon": anonymous, "endpoint_url": aws.endpoint()}


@contextmanager
def reaching(action: str, folder: str, name: str = "") -> Iterator[Any]:
    """Yield the `tensorstore.KvStore` of a remote folder.

    Its errors become "cannot {action} {folder}/{name}: ...", and a refusal becomes `Forbidden`.
    """
    path = f"{folder}/{name}".rstrip("/")
    try:
        yield kvstore.open_store(folder)
    except ValueError as error:
        if str(error).startswith(("PERMISSION_DENIED", "UNAUTHENTICATED")):
            raise Forbidden(
                f"cannot {action} {path}: access denied. Check the URL and your credentials"
            ) from None
        raise kvstore.translate_error(error, action, path) from None
