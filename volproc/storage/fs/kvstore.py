"""Setting up tensorstore once for a process: its threads, its cloud drivers and its errors."""

from __future__ import annotations

import functools
import os
import re
from typing import Any
from urllib.parse import unquote

from volproc.errors import InputError
from volproc.storage.fs import aws

# With tensorstore's default of 32 tries, a mistyped host keeps the user waiting for a quarter of an hour.
_RETRIES = {"max_retries": 6, "initial_delay": "0.2s", "max_delay": "5s"}
# These threads only wait for the disk, so a few of them overlap the fsyncs of one block.
_FEWEST_FILE_THREADS = 4
_OS_ERROR_NUMBER = re.compile(r"os_error_code='(\d+)'|OS error (\d+)")
_ERROR_DETAILS = re.compile(r" \[[\w ]+='")  # tensorstore appends long details, as " [name='value']"


@functools.cache
def context() -> Any:
    """Return the process's tensorstore context. VOLPROC_THREADS limits its threads."""
    import tensorstore

    settings: dict[str, Any] = {f"{driver}_request_retries": _RETRIES for driver in ("http", "s3", "gcs")}
    # No two workers write the same chunk, and some cluster file systems have no locks. Writes stay atomic.
    settings["file_io_locking"] = {"mode": "none"}
    threads = os.environ.get("VOLPROC_THREADS", "")
    if threads.isdecimal() and int(threads) > 0:
        settings["data_copy_concurrency"] = {"limit": int(threads)}
        settings["file_io_concurrency"] = {"limit": max(_FEWEST_FILE_THREADS, int(threads))}
    return tensorstore.Context(settings)


def store_spec(folder: str) -> dict[str, Any]:
    """Return tensorstore's specification of the key-value store at a folder or URL."""
    if "://" not in folder:
        return {"driver": "file", "path": f"{folder}/"}
    scheme, _, address = folder.partition("://")
    host, _, prefix = address.partition("/")
    if prefix:
        prefix += "/"
    if scheme == "gs":
        return {"driver": "gcs", "bucket": host, "path": prefix}
    if scheme == "s3":
        return _s3_spec(host, prefix)
    return {"driver": "http", "base_url": f"{scheme}://{host}", "path": f"/{unquote(prefix)}"}


def _s3_spec(bucket: str, prefix: str) -> dict[str, Any]:
    spec: dict[str, Any] = {"driver": "s3", "bucket": bucket, "path": prefix}
    if endpoint := aws.endpoint():  # on Amazon's own servers, tensorstore looks the bucket's region up
        spec["endpoint"] = endpoint
        spec["aws_region"] = aws.region()
    if aws.is_anonymous():
        spec["aws_credentials"] = {"type": "anonymous"}
    return spec


def open_store(folder: str) -> Any:
    """Return the `tensorstore.KvStore` at a folder or URL."""
    import tensorstore

    return tensorstore.KvStore.open(store_spec(folder), context=context()).result()


def open_array(path: str, kind: str, metadata: dict[str, Any] | None = None, cache_size: int = 0) -> Any:
    """Return the array at `path` as a `TensorStore`, with its slowest axis first.

    `kind` is "zarr2", "zarr3" or "n5". If `metadata` is given, it is used in place of the stored metadata.
    Up to `cache_size` bytes of decoded chunks are kept, and are used again if their files are unchanged.
    """
    import tensorstore

    driver = "zarr" if kind == "zarr2" else kind
    spec: dict[str, Any] = {"driver": driver, "kvstore": store_spec(path)}
    if metadata:
        spec["metadata"] = metadata
    if cache_size:
        spec["cache_pool"] = {"total_bytes_limit": cache_size}
    array = tensorstore.open(spec, open=True, assume_metadata=bool(metadata), context=context()).result()
    return array.T if kind == "n5" else array


def translate_error(error: Exception, action: str, path: str) -> Exception:
    """Return the error to raise in place of one from tensorstore or another library.

    That is an OSError if the operating system is the cause, as with a full disk. Otherwise it is an
    InputError of one line: "cannot {action} {path}: {cause}".
    """
    if isinstance(error, OSError) and error.errno:
        return OSError(error.errno, error.strerror, error.filename or path)
    if match := _OS_ERROR_NUMBER.search(str(error)):
        number = int(match[1] or match[2])
        return OSError(number, os.strerror(number), path)
    summary = _ERROR_DETAILS.split(str(error))[0].strip()
    cause = summary.partition("\n")[0] or type(error).__name__
    return InputError(f"cannot {action} {path}: {cause[:400]}")
