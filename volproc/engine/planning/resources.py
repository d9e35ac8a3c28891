"""From the argument `workers` to a pool of workers for each class of stage."""

from __future__ import annotations

import numbers
import socket
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from volproc import checks
from volproc.engine import network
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
WORKER_MEMORY = 150 * 2**20  # the bytes that the interpreter and its libraries take
_USABLE_MEMORY = 0.8  # the share of the free memory that the default workers may take


@dataclass(frozen=True)
class Pools:
    """The workers of a run."""

    by_class: dict[str, Pool]  # by "cpu" and "gpu"
    host: str = network.LOOPBACK  # the driver's address, as the workers dial it
    port: int | None = None  # None for any free one

    def class_of(self, stage: Stage) -> str:
        """Return the class of the workers that compute `stage`."""
        wants_gpu = stage.needs == "gpu" or stage.prefers_gpu
        return "gpu" if wants_gpu and "gpu" in self.by_class else "cpu"

    def takes_any_class(self, stage: Stage) -> bool:
        """Return whether `stage` prefers a GPU, and goes to workers that may or may not have one."""
        if not stage.prefers_gpu or self.class_of(stage) == "gpu":
            return False
        return not isinstance(self.by_class["cpu"], Local | Batch)

    @property
    def all_local(self) -> bool:
        return all(isinstance(pool, Local) for pool in self.by_class.values())


def is_serial(workers: Workers) -> bool:
    """Return whether blocks are computed in the calling process. Refuse a value that makes no sense."""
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


def pools_for(
    workers: Workers, stages: Sequence[Stage], db: Database, host: str | None, port: int | None = None
) -> Pools:
    """Return the pools that compute `stages`, and check that their workers can start."""
    offered = Pools(_offered_pools(workers, stages))
    used_classes = {offered.class_of(stage) for stage in stages}
    used = {name: pool for name, pool in offered.by_class.items() if name in used_classes}
    return _checked(Pools(_share_cores(used, stages)), db, host, port)


def one_of_each_class(workers: Workers, db: Database, host: str | None, port: int | None) -> Pools:
    """Return a pool for each class of worker that a run could get, and check that their workers can start."""
    if is_serial(workers):
        raise InputError("workers=0 starts no worker; give at least 1")
    given = _by_class(workers)
    pools = {"cpu": _cpu_pool(given, default_count=1)}
    gpu = _gpu_pool(given, is_needed=False)
    if gpu is not None:
        pools["gpu"] = gpu
    elif isinstance(given.get("gpu"), numbers.Real):
        raise InputError("GPU workers were asked for, but this machine shows no GPU")
    return _checked(Pools(pools), db, host, port)


def _checked(pools: Pools, db: Database, host: str | None, port: int | None) -> Pools:
    """Check that the workers can start, and return the pools with the driver's address."""
    _check_ledger_is_reachable(pools, db, host)
    for pool in pools.by_class.values():
        if isinstance(pool, Launcher):
            pool.check()
    if not host:
        host = socket.gethostname() if db.shared and not pools.all_local else network.LOOPBACK
    if port is not None:
        network.listen(host, port).close()  # refuses a port that is in use
    return replace(pools, host=host, port=port)


def _offered_pools(workers: Workers, stages: Sequence[Stage]) -> dict[str, Pool]:
    """Return a CPU pool, and a GPU pool if a stage wants one and the workers have GPUs."""
    given = _by_class(workers)
    needing_gpu = [stage.name for stage in stages if stage.needs == "gpu"]
    wants_gpu = bool(needing_gpu) or any(stage.prefers_gpu for stage in stages)
    gpu = _gpu_pool(given, is_needed=bool(needing_gpu)) if wants_gpu else None
    if needing_gpu and gpu is None:
        raise InputError(
            f"stage {needing_gpu[0]} needs a GPU, but the workers have none; name them, as in "
            "vp.Local(1, gpus=[0]) or vp.Slurm(4, gpus=1), or run it on the CPU"
        )
    cpu = _cpu_pool(given, _default_count(stages) if given.get("cpu") is None else 0)
    return {"cpu": cpu} if gpu is None else {"cpu": cpu, "gpu": gpu}


def _by_class(workers: Workers) -> Mapping[str, Any]:
    return workers if isinstance(workers, Mapping) else {"cpu": workers}


def _cpu_pool(given: Mapping[str, Any], default_count: int) -> Pool:
    pool = given.get("cpu")
    if isinstance(pool, Launcher):
        return pool.without_gpus()
    if isinstance(pool, External):
        return pool
    return Local(default_count if pool is None else int(pool))


def _gpu_pool(given: Mapping[str, Any], *, is_needed: bool) -> Pool | None:
    """Return the workers that have GPUs, if there are any."""
    if "gpu" in given:
        pool = given["gpu"]
        # A launcher that the user names for GPU stages is trusted to have GPUs.
        return _on_gpus(pool) or (pool if isinstance(pool, Launcher | External) else None)
    pool = given.get("cpu")
    # Nothing tells whether the workers of a command, or external ones, have GPUs.
    gpus_are_known = isinstance(pool, Local | Batch | numbers.Real | None)
    return _on_gpus(pool) if is_needed or gpus_are_known else None


def _on_gpus(pool: Any) -> Pool | None:
    """Return workers of the same kind as `pool` that have a GPU each, or None if there are no GPUs."""
    if isinstance(pool, Batch):
        return pool if pool.asks_for_gpus() else None
    if isinstance(pool, Launcher | External) and not isinstance(pool, Local):
        return pool
    names_devices = isinstance(pool, Local) and pool.gpus is not None
    gpus = list(pool.gpus if names_devices else range(len(local.devices())))
    if not gpus:
        return None
    if not isinstance(pool, Local):
        pool = Local(int(pool or len(gpus)))
    return replace(pool, n=min(pool.n, len(gpus)), gpus=gpus)


def _default_count(stages: Sequence[Stage]) -> int:
    """Return one worker for each core, as far as the memory allows."""
    import psutil

    blocks = _blocks_by_title(stages)
    block_memory = max((stage.memory() for stage in stages if blocks[stage.title] > 1), default=0)
    usable_memory = _USABLE_MEMORY * psutil.virtual_memory().available
    fitting = int(usable_memory // (WORKER_MEMORY + block_memory))
    return max(1, min(local.cores(), fitting))


def _blocks_by_title(stages: Sequence[Stage]) -> Counter[str]:
    """Count the blocks that may run side by side: those of the same stage of all outputs."""
    blocks: Counter[str] = Counter()
    for stage in stages:
        blocks[stage.title] += stage.grid.count
    return blocks


def _share_cores(pools: dict[str, Pool], stages: Sequence[Stage]) -> dict[str, Pool]:
    """Start no more local workers than there are blocks, and divide the cores among them as threads."""
    most_blocks = max(_blocks_by_title(stages).values())
    local_pools = {name: pool for name, pool in pools.items() if isinstance(pool, Local)}
    counts = {name: min(pool.n, most_blocks) for name, pool in local_pools.items()}
    threaded = [stage for stage in stages if stage.uses_threads and Pools(pools).class_of(stage) == "cpu"]
    if threaded and "cpu" in local_pools and not local_pools["cpu"].threads:
        # Such a stage takes most of the time, and workers without a block of it would leave their cores idle.
        counts["cpu"] = min(counts["cpu"], sum(stage.grid.count for stage in threaded))
    shared = dict(pools)
    for name, pool in local_pools.items():
        threads = max(1, local.cores() // sum(counts.values()))
        shared[name] = replace(pool, n=counts[name], threads=pool.threads or threads)
    return shared


def _check_ledger_is_reachable(pools: Pools, db: Database, host: str | None) -> None:
    """Refuse an SQLite ledger if workers may run on other hosts."""
    host_is_loopback = host is not None and network.is_loopback(host)
    if db.shared:
        return
    for pool in pools.by_class.values():
        if isinstance(pool, Local):
            continue
        message = (
            f"{type(pool).__name__} workers may run on other hosts, which cannot share an SQLite ledger; "
            'use MongoDB, with db="mongodb://HOST/volproc" (--db)'
        )
        if isinstance(pool, Batch):
            raise InputError(message)
        # A command may well start its workers on this machine, and a loopback host says that it does.
        # An external worker checks for itself when it joins.
        runs_here = host_is_loopback or (host is None and isinstance(pool, External))
        if not runs_here:
            raise InputError(f'{message}, or host="127.0.0.1" if they all run here')
