"""The checks on a worker's host. They are run as `python -m volproc.engine.doctor.probe FOLDER CLASS`."""

from __future__ import annotations

import importlib
import importlib.util
import os
import socket
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from urllib.parse import unquote_to_bytes

from volproc.engine import network
from volproc.engine.doctor import places
from volproc.engine.doctor.findings import Caution, Request, describe_code, run_check
from volproc.engine.errors import describe_error
from volproc.engine.workfolder import locks
from volproc.engine.workfolder.folder import SECRET_FILE, WorkFolder
from volproc.errors import InputError
from volproc.launch.local import devices
from volproc.ledger import Database, LedgerUnavailable, Row
from volproc.storage.fs import paths

_CONNECT_SECONDS = 10
_LARGEST_CLOCK_OFFSET = 10  # seconds; the heartbeat of a lock allows for this much
_WORKER_MODULES = ("daisy", "tensorstore", "volproc.engine.worker.process")


def probe(folder: WorkFolder, worker_class: str) -> None:
    """Make all checks for one class of worker, and store the findings in `folder`."""
    stored = folder.read("request")
    if stored is None:
        sys.exit(f"{socket.gethostname()} does not see {folder.path}")
    request = Request(**stored["request"])
    checks: dict[str, Callable[[], str]] = {
        "code": partial(_check_code, request),
        "paths": partial(_check_paths, request, folder),
        "locks": partial(_check_locks, request, folder),
        "database": partial(_check_database, request, folder),
        "route": partial(_check_route, request),
    }
    if worker_class == "gpu":
        checks["gpu"] = _check_gpu
    findings = [asdict(run_check(name, check)) for name, check in checks.items()]
    folder.write(worker_class, host=socket.gethostname(), findings=findings)


def _check_code(request: Request) -> str:
    remedy = "install volproc in one environment on a shared file system, and load what it needs with --setup"
    for module in _WORKER_MODULES:
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise InputError(f"{module} does not load ({error}); {remedy}") from None
    code = describe_code()
    if code != request.code:
        raise InputError(f"this is {code}, but the driver has {request.code}; {remedy}")
    return code


def _check_paths(request: Request, folder: WorkFolder) -> str:
    for path, described in request.paths.items():
        remedy = "put it on a file system that all nodes mount at the same path"
        if paths.is_remote(path):
            remedy = "give the jobs your credentials and any proxy with --setup, or copy the data"
        try:
            if not places.is_same(path, described):
                raise InputError(f"{path} here is not the one that the driver sees")
        except InputError as error:
            raise InputError(f"{error}; {remedy}") from None
    return "sees " + ", ".join(dict.fromkeys([str(folder.path.parent), *request.paths]))


def _check_locks(request: Request, folder: WorkFolder) -> str:
    folder.fence(request.token)  # raises if there are no locks
    if not locks.is_locked_here(folder.path / "lock"):
        raise Caution(
            "locks do not reach from the driver's host to this one. Runs work, but after a `kill -9`, wait "
            "until the old jobs have ended before you resume. Or give --workdir: a folder with shared locks"
        )
    return "they are shared with the driver"


def _check_database(request: Request, folder: WorkFolder) -> str:
    db = Database(request.db)
    if not db.shared and socket.gethostname() != request.driver:
        raise InputError("other hosts cannot share an SQLite ledger; use MongoDB (--db)")
    if (folder.path / SECRET_FILE).exists():
        db = Database((folder.path / SECRET_FILE).read_text())
    remedy = "Name the server by an address that the nodes reach, and have mongod listen there (--bind_ip)"
    try:
        with db.open(request.token, folder.path) as ledger:
            if ledger.marker() != request.token:
                raise LedgerUnavailable(f"{db} is another server here than on the driver")
            ledger.put("probe", [(Row(0), None)])
    except LedgerUnavailable as error:
        raise InputError(f"{error}. {remedy}" if db.shared else str(error)) from None
    return f"writes to {db}"


def _check_route(request: Request) -> str:
    address = f"{request.host}:{request.port}"
    try:
        with socket.create_connection((request.host, request.port), _CONNECT_SECONDS) as connection:
            token, _, driver_time = connection.makefile(errors="replace").readline(100).partition(" ")
    except OSError as error:
        raise InputError(f"cannot reach the driver at {address} ({error}); {network.ROUTE_ADVICE}") from None
    if token != request.token:
        raise InputError(f"another program answers at {address}; {network.ROUTE_ADVICE}")
    offset = abs(time.time() - float(driver_time))
    if offset > _LARGEST_CLOCK_OFFSET:
        raise Caution(f"this host's clock is {offset:.0f} s off the driver's; ask an administrator to set it")
    return f"reaches the driver at {address}"


def _check_gpu() -> str:
    visible = devices()
    if not visible:
        raise InputError("the job sees no GPU; ask for one with --gpus, and check --gpu-partition")
    if importlib.util.find_spec("torch") is None:
        raise Caution(f"GPU {', '.join(visible)} is visible, but was not tried; install torch for that")
    try:
        return _compute_on_gpu()
    except (ImportError, OSError, RuntimeError) as error:
        raise InputError(
            f"GPU {', '.join(visible)} does not work ({describe_error(error)}); install a build of torch "
            "for this GPU and its driver. If other nodes work, exclude this one and tell an administrator"
        ) from None


def _compute_on_gpu() -> str:
    import torch

    has_cuda = torch.cuda.is_available()  # torch also says so of AMD's GPUs
    if not has_cuda and not torch.backends.mps.is_available():
        raise RuntimeError(f"torch {torch.__version__} can use no GPU")
    ones = torch.ones(1, 1, 8, 8, device="cuda" if has_cuda else "mps")
    if torch.nn.functional.conv2d(ones, ones).item() != 64:
        raise RuntimeError("it gives a wrong result")
    name = torch.cuda.get_device_name() if has_cuda else "Apple's GPU"
    return f"torch {torch.__version__} computes on {name}"


if __name__ == "__main__":
    quoted_folder, its_class = sys.argv[1:]
    probe(WorkFolder(Path(os.fsdecode(unquote_to_bytes(quoted_folder)))), its_class)
