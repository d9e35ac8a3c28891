"""tensorstore, set up once for a process: its threads, its cloud drivers and its errors."""

from __future__ import annotations

import functools
import os
import re
from typing import Any
from urllib.parse import unquote

from volproc.errors import InputError

# tensorstore's own 32 tries keep a mistyped host waiting for a quarter of an hour.
_RETRIES = {"max_retries": 6, "initial_delay": "0.2s", "max_delay": "5s"}


@functools.cache
def context() -> Any:
    import tensorstore

    settings: dict[str, Any] = {f"{driver}_request_retries": _RETRIES for driver in ("http", "s3", "gcs")}
    if (threads := os.environ.get("VOLPROC_THREADS", "")).isdecimal() and int(threads):
        settings["data_copy_concurrency"] = {"limit": int(threads)}
        # These threads only wait for the disk, so a few of them overlap the fsyncs of one block.
        settings["file_io_concurrency"] = {"limit": max(4, int(threads))}
    return tensorstore.Context(settings)


def store_spec(folder: str) -> dict[str, Any]:
    """The key-value store of a folder or URL."""
    if "://" not in folder:
        return {"driver": "file", "path": f"{folder}/"}
    scheme, _, rest = folder.partition("://")
    host, _, inner = rest.partition("/")
    inner = f"{inner}/" if inner else ""
    if scheme == "gs":
        return {"driver": "gcs", "bucket": host, "path": inner}
    if scheme != "s3":
        return {"driver": "http", "base_url": f"{scheme}://{host}", "path": f"/{unquote(inner)}"}
    spec: dict[str, Any] = {"driver": "s3", "bucket": host, "path": inner}
    if endpoint := s3_endpoint():
        spec["endpoint"] = endpoint
        spec["aws_region"] = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION", "us-east-1")
    if s3_anonymous():
        spec["aws_credentials"] = {"type": "anonymous"}
    return spec


def s3_endpoint() -> str | None:
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    return endpoint.rstrip("/") if endpoint else None


def s3_anonymous() -> bool:
    return os.environ.get("AWS_NO_SIGN_REQUEST", "").lower() in ("1", "yes", "true")


def open_store(folder: str) -> Any:
    import tensorstore

    return tensorstore.KvStore.open(store_spec(folder), context=context()).result()


def open_array(path: str, kind: str, described: dict[str, Any] | None = None) -> Any:
    """The Zarr or N5 array at `path`, with its slowest axis first. `described` stands in for its metadata."""
    import tensorstore

    spec = {"driver": "zarr" if kind == "zarr2" else kind, "kvstore": store_spec(path)}
    spec |= {"metadata": described} if described else {}
    array = tensorstore.open(spec, open=True, assume_metadata=bool(described), context=context()).result()
    return array.T if kind == "n5" else array


def translate_error(error: Exception, action: str, path: str) -> Exception:
    """What to raise for a library's error: one line, and an OSError if the system is the cause."""
    if isinstance(error, OSError) and error.errno:
        return OSError(error.errno, error.strerror, error.filename or path)
    if code := re.search(r"os_error_code='(\d+)'|OS error (\d+)", str(error)):
        number = int(code[1] or code[2])
        return OSError(number, os.strerror(number), path)
    cause = re.split(r" \[[\w ]+='", str(error))[0].strip().partition("\n")[0] or type(error).__name__
    return InputError(f"cannot {action} {path}: {cause[:400]}")
