"""From the `workers` argument to a pool of workers for each class of stage."""

from __future__ import annotations

import ipaddress
import numbers
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from volproc import checks
from volproc.errors import InputError
from volproc.graph.stage import RESOURCES, Stage
from volproc.launch import local
from volproc.launch.base import Launcher
from volproc.launch.batch import Batch
from volproc.launch.external import External
from volproc.launch.local import Local
from volproc.ledger import Database

Pool = Launcher | External
Workers = int | Pool | Mapping[str, int | Pool] | None
WORKER_MEMORY = 150 * 2**20  # of the interpreter and its libraries
_LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Pools:
    """`host` is the address that workers dial."""

    by_class: dict[str, Pool]
    host: str

    def resource(self, stage: Stage) -> str:
        return "gpu" if "gpu" in self.by_class and (stage.needs == "gpu" or stage.prefers_gpu) else "cpu"

    @property
    def local(self) -> bool:
        return all(isinstance(pool, Local) for pool in self.by_class.values())


def is_serial(workers: Workers) -> bool:
    """Whether blocks run in the calling process. This also refuses what is no value for `workers`."""
    if isinstance(workers, Mapping):
        for name, pool in workers.items():
            checks.one_of("a key of workers", name, RESOURCES)
            if is_serial(pool):
                raise InputError(f'workers=0 applies to a whole run; give "{name}" at least 1')
        return False
    if workers is None or isinstance(workers, Launcher | External):
        return False
    if not isinstance(workers, numbers.Real):
        raise InputError(
            f"workers must be a number, a launcher such as vp.Local(4), or a dict, not {workers!r}"
        )
    return checks.whole("workers", workers) == 0


def pools_for(workers: Workers, stages: Sequence[Stage], db: Database, host: str | None) -> Pools:
    needed = next((stage.name for stage in stages if stage.needs == "gpu"), None)
    wished = needed is not None or any(stage.prefers_gpu for stage in stages)
    given: Mapping[str, Any] = workers if isinstance(workers, Mapping) else {"cpu": workers}
    cpu, gpu = given.get("cpu"), None
    if wished and "gpu" in given:
        gpu = _on_devices(given["gpu"]) or (None if isinstance(given["gpu"], numbers.Real) else given["gpu"])
    elif wished and (needed or isinstance(cpu, Local | Batch | numbers.Real | None)):
        gpu = _on_devices(cpu)
        if gpu is not None and isinstance(cpu, Local | Batch):
            cpu = replace(cpu, gpus=None)
    if needed and gpu is None:
        raise InputError(
            f"stage {needed} needs a GPU, but the workers have none; name them, as in "
            "vp.Local(1, gpus=[0]) or vp.Slurm(4, gpus=1), or run it on the CPU"
        )
    if not isinstance(cpu, Launcher | External):
        cpu = Local(_default_count(stages) if cpu is None else int(cpu))
    pools = Pools({"cpu": cpu} | ({"gpu": gpu} if gpu else {}), _LOOPBACK)
    used = {pools.resource(stage) for stage in stages}
    pools = Pools(_sharing_cores({c: p for c, p in pools.by_class.items() if c in used}, stages), _LOOPBACK)
    pools = replace(pools, host=_host(pools, db, host))
    for pool in pools.by_class.values():
        if isinstance(pool, Launcher):
            pool.check()
    return pools


def _on_devices(pool: Any) -> Pool | None:
    """The same kind of workers, one for each GPU. None if they have no GPU."""
    if isinstance(pool, Batch):
        return pool if pool.gpus or any("gpu" in flag for flag in pool.extra_flags()) else None
    if isinstance(pool, Launcher | External) and not isinstance(pool, Local):
        return pool
    devices = list(pool.gpus) if isinstance(pool, Local) and pool.gpus is not None else local.devices()
    if not devices:
        return None
    pool = pool if isinstance(pool, Local) else Local(int(pool or len(devices)))
    return replace(pool, n=min(pool.n, len(devices)), gpus=devices)


def _default_count(stages: Sequence[Stage]) -> int:
    """A worker for each core, as far as memory allows."""
    import psutil

    each = WORKER_MEMORY + max((stage.memory() for stage in stages if stage.grid.count > 1), default=0)
    return max(1, min(local.cores(), int(0.8 * psutil.virtual_memory().available // each)))


def _sharing_cores(pools: dict[str, Pool], stages: Sequence[Stage]) -> dict[str, Pool]:
    most = max(stage.grid.count for stage in stages)
    pools = {c: replace(p, n=min(p.n, most)) if isinstance(p, Local) else p for c, p in pools.items()}
    threads = max(1, local.cores() // max(1, sum(p.n for p in pools.values() if isinstance(p, Local))))
    return {
        c: replace(p, threads=p.threads or threads) if isinstance(p, Local) else p for c, p in pools.items()
    }


def _host(pools: Pools, db: Database, host: str | None) -> str:
    if host is not None:
        try:
            near = ipaddress.ip_address(socket.gethostbyname(host)).is_loopback
        except (OSError, TypeError, UnicodeError):
            raise InputError(f"host {host!r} is not a known name or address") from None
    for pool in pools.by_class.values():
        if db.shared or isinstance(pool, Local):
            continue
        # A command may well start its workers on this machine; a loopback host says that it does.
        if isinstance(pool, Batch) or (not isinstance(pool, External) if host is None else not near):
            raise InputError(
                f"{type(pool).__name__} workers may run on other hosts, which cannot share an SQLite ledger; "
                'use MongoDB, with db="mongodb://HOST/volproc" (--db)'
                + ("" if isinstance(pool, Batch) else ', or host="127.0.0.1" if they all run here')
            )
    return host or (_LOOPBACK if pools.local or not db.shared else socket.gethostname())
