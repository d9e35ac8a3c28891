"""The flags that say which workers a run gets, and the value of `workers=` that they stand for."""

from __future__ import annotations

import shlex
from typing import Any

import click

# Each of these also exists as --gpu-NAME, for the jobs of GPU stages. {} stands for the word "GPU ".
_JOB_FLAGS = {
    "cpus": (int, "Cores for each {}job."),
    "memory": (str, "Memory for each {}job, such as 16G."),
    "time-limit": (str, "Time limit of each {}job, such as 4h."),
    "partition": (str, "Partition or queue of {}jobs."),
}
_FLAGS_OF_LOCAL_WORKERS = {"workers", "threads", "gpus", "gpu_workers"}


def _job_flags(prefix: str, word: str) -> list[click.Option]:
    return [
        click.Option([f"--{prefix}{name}"], type=value_type, help=text.format(word))
        for name, (value_type, text) in _JOB_FLAGS.items()
    ]


WORKER_FLAGS = (
    click.Option(["--workers"], type=int, help="Workers; 0 computes in this process.  [default: all cores]"),
    click.Option(["--threads"], type=int, help="Threads of each local worker."),
    click.Option(["--gpus"], metavar="IDS|[TYPE:]N", help="Local device ids, or the GPUs of each job."),
    click.Option(["--gpu-workers"], type=int, help="Workers of GPU stages.  [default: as --workers]"),
    click.Option(["--cluster"], type=click.Choice(["slurm", "lsf", "external"]), help="Where workers run."),
    *_job_flags("", ""),
    *_job_flags("gpu-", "GPU "),
    click.Option(["--account"], help="The account or project that jobs are charged to."),
    click.Option(["--setup"], multiple=True, metavar="LINE", help="Shell line run before each job's worker."),
    click.Option(["--extra"], multiple=True, metavar="FLAGS", help="More flags for sbatch or bsub."),
    click.Option(["--gpu-extra"], multiple=True, metavar="FLAGS", help="The same, for GPU jobs."),
)


def workers_from_flags(flags: dict[str, Any]) -> Any:
    """Return the value of `workers=` for those of `WORKER_FLAGS` that were given."""
    import volproc as vp

    cluster = flags.pop("cluster", None)
    if cluster is None:
        _refuse_flags(flags.keys() - _FLAGS_OF_LOCAL_WORKERS, "without --cluster slurm or lsf")
        return _local_workers(flags)
    if cluster == "external":
        _refuse_flags(set(flags), "with --cluster external")
        return vp.External()
    _refuse_flags(flags.keys() & {"threads"}, f"with --cluster {cluster}")
    return _cluster_workers({"slurm": vp.Slurm, "lsf": vp.LSF}[cluster], flags)


def _refuse_flags(names: set[str], where: str) -> None:
    if names:
        flag = min(names).replace("_", "-")
        raise click.UsageError(f"--{flag} has no meaning {where}.")


def _local_workers(flags: dict[str, Any]) -> Any:
    from volproc.launch.local import Local, cores

    if flags.keys() <= {"workers"}:
        return flags.get("workers")
    if ":" in flags.get("gpus", ""):
        raise click.UsageError("Without --cluster, --gpus lists device ids, such as 0,1.")
    threads = flags.get("threads")
    count = flags.get("workers", max(cores() // (threads or 1), 1))
    gpus = flags["gpus"].split(",") if "gpus" in flags else None
    if "gpu_workers" not in flags:
        return Local(count, threads=threads, gpus=gpus)
    return {
        "cpu": Local(count, threads=threads),
        "gpu": Local(flags["gpu_workers"], threads=threads, gpus=gpus),
    }


def _cluster_workers(launcher: Any, flags: dict[str, Any]) -> Any:
    if "workers" not in flags:
        raise click.UsageError("--cluster needs --workers, the number of jobs.")
    gpus = flags.get("gpus", "1")
    if "," in gpus:
        raise click.UsageError(f"With --cluster, --gpus is a number for each job, or TYPE:N, not {gpus!r}.")
    cpu_jobs = _jobs(launcher, flags, gpus=None)
    gpu_flags = {name.removeprefix("gpu_"): value for name, value in flags.items() if name.startswith("gpu_")}
    if not gpu_flags and "gpus" not in flags:
        return cpu_jobs
    return {
        "cpu": cpu_jobs,
        "gpu": _jobs(launcher, flags | gpu_flags, gpus=int(gpus) if gpus.isdecimal() else gpus),
    }


def _jobs(launcher: Any, flags: dict[str, Any], gpus: int | str | None) -> Any:
    return launcher(
        flags["workers"],
        gpus=gpus,
        cpus=flags.get("cpus"),
        memory=flags.get("memory"),
        time=flags.get("time_limit"),
        partition=flags.get("partition"),
        account=flags.get("account"),
        setup=flags.get("setup", ()),
        extra=[word for line in flags.get("extra", ()) for word in shlex.split(line)],
    )
