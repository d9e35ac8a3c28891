"""Files and folders, on a disk or behind a URL."""

from __future__ import annotations

import importlib.util
import os
import re
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from volproc.errors import InputError
from volproc.storage.fs import kvstore
from volproc.storage.fs.atomic import write_bytes

LARGEST_METADATA = 64 * 2**20
_DRAFT = re.compile(r"\..+\.[0-9a-f]{8}")  # what a kill leaves of `files.replacing`


class Forbidden(InputError):
    """A server refused a request. Buckets that cannot be listed answer so for a missing key, too."""


def absolute(source: str | os.PathLike[str]) -> str:
    """An absolute path or a URL, with no slash at its end."""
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
    return f"{url.scheme}://{text.partition('://')[2]}".rstrip("/")


def is_remote(path: str) -> bool:
    return "://" in path


def name(path: str) -> str:
    return path.rpartition("/")[2]


def ancestors(path: str) -> list[str]:
    """The folders that hold `path`, innermost first, down to a URL's host and without the disk's root."""
    found = []
    while (path := path.rpartition("/")[0]) and not path.endswith(":/"):
        found.append(path)
    return found


def shared_folder(paths: Sequence[str]) -> str:
    """The innermost folder that holds all of `paths`."""
    return next((each for each in ancestors(paths[0]) if all(p.startswith(f"{each}/") for p in paths)), "/")


def holds(outer: str, inner: str) -> bool:
    """Whether `inner` is `outer` or lies in it, by name or once links are followed."""
    pairs = [(outer, inner)]
    if not is_remote(outer) and not is_remote(inner):
        pairs.append((os.path.realpath(outer), os.path.realpath(inner)))
    return any(f"{b}/".startswith(f"{a.rstrip('/')}/") for a, b in pairs)


def read(folder: str, key: str) -> bytes | None:
    """A file of metadata, or None if there is none."""
    if is_remote(folder):
        with reaching("read", folder) as store:
            found = store.read(key).result()
        data = found.value if found.state == "value" else None
    else:
        try:
            with open(f"{folder}/{key}", "rb") as file:
                data = file.read(min(os.fstat(file.fileno()).st_size, LARGEST_METADATA) + 1)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None
        except OSError as error:
            raise InputError(f"cannot read {folder}/{key}: {error.strerror}") from None
    if data is not None and len(data) > LARGEST_METADATA:
        raise InputError(f"{folder}/{key} is over {LARGEST_METADATA // 2**20} MB, too large for metadata")
    return data


def write(folder: str, key: str, data: bytes) -> None:
    """Replace a file, atomically and durably."""
    if is_remote(folder):
        with reaching("write", folder) as store:
            store.write(key, data).result()
    else:
        os.makedirs(folder, exist_ok=True)
        write_bytes(Path(folder, key), data)


def remove(folder: str, key: str) -> None:
    if is_remote(folder):
        with reaching("write", folder) as store:
            store.write(key, None).result()
    else:
        Path(folder, key).unlink(missing_ok=True)


def entries(folder: str) -> list[str]:
    """The names in a folder. In a bucket this lists every key below it; a web server gives none."""
    if folder.startswith(("s3://", "gs://")):
        with reaching("list", folder) as store:
            return sorted({key.decode().partition("/")[0] for key in store.list().result()} - {""})
    if is_remote(folder) or not os.path.isdir(folder):
        return []
    try:
        return sorted(entry for entry in os.listdir(folder) if not _DRAFT.fullmatch(entry))
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}") from None


def clear(folder: str, first: Collection[str], keep: Collection[str] = ()) -> None:
    """Delete a folder, or all in it but `keep`. At any depth, files named in `first` go before the rest."""
    if is_remote(folder):
        with reaching("delete", folder) as store:
            keys = [key for key in map(bytes.decode, store.list().result()) if key not in keep]
            for group in ([k for k in keys if name(k) in first], [k for k in keys if name(k) not in first]):
                for start in range(0, len(group), 1000):
                    for deleted in [store.write(key, None) for key in group[start : start + 1000]]:
                        deleted.result()
        return
    if not os.path.isdir(folder):
        return
    for inner, _, files in os.walk(folder):
        for file in files:
            if file in first and (inner != folder or file not in keep):
                os.unlink(f"{inner}/{file}")
    for entry in list(os.scandir(folder)):
        if entry.name not in keep:
            (shutil.rmtree if entry.is_dir(follow_symlinks=False) else os.unlink)(entry.path)
    if not keep and not os.path.islink(folder):
        os.rmdir(folder)


def fsspec_options(url: str) -> dict[str, Any]:
    """For zarr-python, which reads the codecs that tensorstore lacks."""
    scheme = url.partition("://")[0]
    package = {"s3": "s3fs", "gs": "gcsfs"}.get(scheme, "aiohttp")
    if importlib.util.find_spec(package) is None:
        raise InputError(f"reading {url} needs one more package: pip install {package}")
    if scheme != "s3":
        return {}
    import botocore.session

    anonymous = kvstore.s3_anonymous() or botocore.session.get_session().get_credentials() is None
    return {"anon": anonymous, "endpoint_url": kvstore.s3_endpoint()}


def natural_key(text: str) -> list[Any]:
    """Sorts `z2` before `z10`."""
    return [int(part) if i % 2 else part.casefold() for i, part in enumerate(re.split(r"(\d+)", text))]


def key_of(folder: str, name: str) -> str:
    """The key of `name` in a remote folder. tensorstore escapes it again for a web server."""
    return unquote(name) if folder.startswith("http") else name


@contextmanager
def reaching(action: str, folder: str, name: str = "") -> Iterator[Any]:
    """The store of a remote folder, with errors that name it."""
    place = f"{folder}/{name}".rstrip("/")
    try:
        yield kvstore.open_store(folder)
    except ValueError as error:
        if str(error).startswith(("PERMISSION_DENIED", "UNAUTHENTICATED")):
            raise Forbidden(
                f"cannot {action} {place}: access denied. Check the URL and your credentials"
            ) from None
        raise kvstore.translate_error(error, action, place) from None
