"""The flags of every command that computes."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import click

from volproc.cli.options import gathered

DB = click.option("--db", metavar="URL", help="MongoDB, or sqlite.  [default: VOLPROC_DB, else sqlite]")
WORKDIR = click.option("--workdir", metavar="DIR", help="Where the work folder is, if not beside OUT.")
_JOB = {
    "cpus": (int, "Cores for each {}job."),
    "memory": (str, "Memory for each {}job, such as 16G."),
    "time-limit": (str, "Time limit of each {}job, such as 4h."),
    "partition": (str, "Partition or queue of {}jobs."),
}
_FLAGS = (
    click.Option(["--workers"], type=int, help="Workers; 0 computes in this process.  [default: all cores]"),
    click.Option(["--threads"], type=int, help="Threads of each local worker."),
    click.Option(["--gpus"], metavar="IDS|N", help="Local device ids, or a cluster job's number of GPUs."),
    click.Option(["--gpu-workers"], type=int, help="Workers of GPU stages.  [default: as --workers]"),
    click.Option(["--cluster"], type=click.Choice(["slurm", "lsf", "external"]), help="Where workers run."),
    *(click.Option([f"--{name}"], type=kind, help=text.format("")) for name, (kind, text) in _JOB.items()),
    *(click.Option([f"--gpu-{n}"], type=kind, help=text.format("GPU ")) for n, (kind, text) in _JOB.items()),
    click.Option(["--account"], help="The account or project that jobs are charged to."),
    click.Option(["--setup"], multiple=True, metavar="LINE", help="Shell line run before each job's worker."),
    click.Option(["--extra"], multiple=True, metavar="FLAGS", help="More flags for sbatch or bsub."),
    click.Option(["--gpu-extra"], multiple=True, metavar="FLAGS", help="The same, for GPU jobs."),
    click.Option(["--host"], help="This machine's address, as workers dial it."),
    click.Option(["--db"], metavar="URL", help="MongoDB, or sqlite.  [default: VOLPROC_DB, else sqlite]"),
    click.Option(["--workdir"], metavar="DIR", help="Put the work folder here, and not beside OUT."),
    click.Option(["--retries"], type=int, help="Further attempts at a block that raises.  [default: 2]"),
    click.Option(["--timeout"], type=float, metavar="SECONDS", help="Fail a block that takes longer."),
    click.Option(
        ["--on-change"],
        type=click.Choice(["refuse", "redo", "keep"]),
        help="If OUT was made by another recipe.  [default: refuse]",
    ),
    click.Option(["--overwrite"], is_flag=True, default=None, help="Replace OUT."),
    click.Option(["--progress/--no-progress"], default=None, help="Show progress.  [default: on]"),
    click.Option(["--dry-run"], is_flag=True, default=None, help="Show the plan, and write nothing."),
)
_OF_PLAN = ("db", "workdir", "on_change", "overwrite")
_OF_RUN = (*_OF_PLAN, "retries", "timeout", "host", "progress")


@dataclass
class Runner:
    """Computes results as the flags say. It returns the report, or None after a dry run."""

    flags: dict[str, Any]
    before: dict[str, Any] = field(default_factory=dict)  # options of the run that this one resumes

    def __call__(self, *results: Any) -> Any:
        import volproc as vp
        from volproc.engine.workfolder import saved_plan

        options = self.before | {name: value for name, value in self.flags.items() if name in _OF_RUN}
        if staffing := {k: v for k, v in self.flags.items() if k not in (*_OF_RUN, "dry_run")}:
            options["workers"] = _workers(staffing)
        if self.flags.get("dry_run"):
            click.echo(vp.plan(*results, **{k: v for k, v in options.items() if k in _OF_PLAN}))
            return None
        arguments = click.get_current_context().find_root().meta["arguments"]
        with saved_plan.made_by(None if arguments[0] in ("resume", "demo") else list(_job_words(arguments))):
            return vp.run(*results, **options)


def _runner(**flags: Any) -> Runner:
    """`volproc resume` hands its own runner to the command that it repeats."""
    return click.get_current_context().find_object(Runner) or Runner(flags)


run_options = gathered("runner", _runner, *_FLAGS)


def _job_words(arguments: Sequence[str]) -> Iterator[str]:
    """A command without the flags that say how it is run, among which may be a password."""
    takes_value = {name: not flag.is_flag for flag in _FLAGS for name in (*flag.opts, *flag.secondary_opts)}
    words = iter(arguments)
    for word in words:
        name, equals, _ = word.partition("=")
        if name not in takes_value:
            yield word
        elif takes_value[name] and not equals:
            next(words, None)


def _workers(flags: dict[str, Any]) -> Any:
    cluster = flags.pop("cluster", None)
    local = {"workers", "threads", "gpus", "gpu_workers"}
    allowed = local if cluster is None else set() if cluster == "external" else flags.keys() - {"threads"}
    if stray := sorted(flags.keys() - allowed):
        where = f"with --cluster {cluster}" if cluster else "without --cluster slurm or lsf"
        raise click.UsageError(f"--{stray[0].replace('_', '-')} has no meaning {where}.")
    import volproc as vp

    if cluster is None:
        return _local(flags)
    return (
        vp.External() if cluster == "external" else _jobs(vp.Slurm if cluster == "slurm" else vp.LSF, flags)
    )


def _local(flags: dict[str, Any]) -> Any:
    from volproc.launch.local import Local, cores

    if flags.keys() <= {"workers"}:
        return flags.get("workers")
    count, threads = flags.get("workers", max(cores() // flags.get("threads", 1), 1)), flags.get("threads")
    pool = Local(count, threads=threads, gpus=flags["gpus"].split(",") if "gpus" in flags else None)
    if "gpu_workers" not in flags:
        return pool
    return {
        "cpu": Local(count, threads=threads),
        "gpu": Local(flags["gpu_workers"], threads=threads, gpus=pool.gpus),
    }


def _jobs(kind: Any, flags: dict[str, Any]) -> Any:
    if "workers" not in flags:
        raise click.UsageError("--cluster needs --workers, the number of jobs.")
    if not flags.get("gpus", "1").isdecimal():
        raise click.UsageError(f"With --cluster, --gpus is a number for each job, not {flags['gpus']!r}.")

    def pool(given: dict[str, Any], gpus: int | None) -> Any:
        options = {name: given.get(name) for name in ("cpus", "memory", "partition", "account")}
        extra = [word for line in given.get("extra", ()) for word in shlex.split(line)]
        time, setup = given.get("time_limit"), given.get("setup", ())
        return kind(given["workers"], gpus=gpus, time=time, setup=setup, extra=extra, **options)

    own = {name.removeprefix("gpu_"): value for name, value in flags.items() if name.startswith("gpu_")}
    if not own and "gpus" not in flags:
        return pool(flags, None)
    return {"cpu": pool(flags, None), "gpu": pool(flags | own, int(flags.get("gpus", 1)))}
