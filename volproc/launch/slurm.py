"""Workers as Slurm jobs."""

from __future__ import annotations

import os
import re
import subprocess
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from volproc.launch.base import Ended, JobState, Waiting
from volproc.launch.batch import Batch, rows_by_job, run_tool, submitted_job_id, take_flag

# Slurm must not requeue a job, because the driver replaces the jobs that end.
_FIXED_FLAGS = ("--parsable", "--job-name=volproc", "--ntasks=1", "--no-requeue", "--open-mode=append")
_KILLED_STATES = {"BOOT_FAIL", "CANCELLED", "DEADLINE", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"}
_QUEUED_STATES = {"CONFIGURING", "PENDING", "REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "RESV_DEL_HOLD"}

_GPU_COUNT_FLAGS = ("-G", "--gpus", "--gpus-per-node", "--gpus-per-socket", "--gpus-per-task")
# sbatch refuses these in a job that has no GPU.
_PER_GPU_FLAGS = ("--cpus-per-gpu", "--gpu-bind", "--gpu-freq", "--mem-per-gpu", "--ntasks-per-gpu")
_RESOURCE_LIST_FLAGS = ("--gres", "--tres-per-task")
_GPU_RESOURCE = re.compile(r"(gres[/:])?(gpu|mps|shard)([:=].*)?")  # the last two are shares of a GPU
_NONE_OF_IT = re.compile(r"(.*[:=])?0+")


@dataclass(frozen=True)
class Slurm(Batch):
    """Run each worker as a job on a Slurm cluster.

    Pass it as `workers` to `volproc.run`, on a host that can submit jobs. The run needs a MongoDB database,
    and the jobs must see the same files as the driver. Options that you leave out get the cluster's defaults.

    Parameters
    ----------
    n : int
        The most jobs that are queued or running at once.
    gpus : int or str, optional
        The number of GPUs for each job, or their type and number, such as "a100:1". `sinfo -o %G` lists
        the types. The jobs of stages that need no GPU ask for none, whether you ask here or in `extra`.
    cpus : int, optional
        The number of cores for each job. Its worker uses as many threads, and by default one.
    memory : float or str, optional
        The memory for each job: a number of gigabytes, or text such as "500M".
    time : float or str, optional
        The time limit of each job: a number of minutes, or text such as "4h" or "1-12:00:00". A job that
        reaches its limit is replaced.
    partition : str, optional
        The partition to submit to.
    account : str, optional
        The account to charge.
    setup : str or sequence of str, optional
        Shell lines to run before the worker starts, such as "module load cuda". If one fails, the job ends.
    extra : str or sequence of str, optional
        More flags for `sbatch`, such as "--qos=long".

    Examples
    --------
    >>> import volproc as vp
    >>> workers = vp.Slurm(8, gpus=1, memory="32G", time="4h", setup="module load cuda")
    >>> workers.flags()
    ['--gres=gpu:1', '--mem=32768M', '--time=240']
    >>> vp.run(cells, workers=workers, db="mongodb://head-node/volproc")  # doctest: +SKIP
    """

    tools = ("sbatch", "squeue", "scancel")

    def flags(self) -> list[str]:
        """Return the flags for `sbatch` that ask for the resources of one job."""
        megabytes = self.megabytes()
        # Of two --gres, sbatch keeps only the last.
        resources, other_flags = take_flag(self.extra_flags(), "--gres")
        gpu_type, count = self.gpu_request()
        extra_asks, _ = self.split_gpu_flags(self.extra_flags())
        if count and not extra_asks:
            resources.insert(0, f"gpu:{gpu_type}:{count}" if gpu_type else f"gpu:{count}")
        options = {
            "--gres": ",".join(resources),
            "--cpus-per-task": self.cpus,
            "--mem": f"{megabytes}M" if megabytes else None,
            "--time": self.minutes(),
            "--partition": self.partition,
            "--account": self.account,
        }
        flags = [f"{flag}={value}" for flag, value in options.items() if value]
        return flags + other_flags

    def split_gpu_flags(self, words: list[str]) -> tuple[bool, list[str]]:
        """Return whether the user's flags ask for a GPU, and those of them that do not concern GPUs."""
        requests, words = take_flag(words, *_GPU_COUNT_FLAGS)
        _, words = take_flag(words, *_PER_GPU_FLAGS)
        for flag in _RESOURCE_LIST_FLAGS:
            lists, words = take_flag(words, flag)
            resources = [resource for each in lists for resource in each.split(",")]
            requests += filter(_GPU_RESOURCE.fullmatch, resources)
            others = [resource for resource in resources if not _GPU_RESOURCE.fullmatch(resource)]
            if others:
                words.append(f"{flag}={','.join(others)}")
        return not all(map(_NONE_OF_IT.fullmatch, requests)), words

    def avoiding(self, node: str) -> Slurm:
        """Return a launcher of the same jobs that also excludes `node`."""
        lists, words = take_flag(self.extra_flags(), "-x", "--exclude")
        excluded = lists[-1].split(",") if lists else []
        is_file = any("/" in each for each in excluded)
        if is_file or node in excluded:
            return self
        return replace(self, extra=[*words, f"--exclude={','.join([*excluded, node])}"])

    def start(self, slot: int, command: Sequence[str], log: Path, env: Mapping[str, str]) -> str:
        # In this name, Slurm expands % and drops backslashes. The script writes to the log in any case.
        output = "/dev/null" if "\\" in str(log) else str(log).replace("%", "%%")
        sbatch = ["sbatch", *_FIXED_FLAGS, f"--output={output}", *self.flags()]
        reply = run_tool(sbatch, self.script(command, log))
        return submitted_job_id(reply, r"^(\d+(;\S+)?)$")  # "id" or "id;cluster"

    def poll(self, jobs: Sequence[str]) -> list[JobState]:
        states: dict[str, JobState] = {}
        for cluster, jobs_there in _by_cluster(jobs).items():
            rows = _list_jobs(cluster, list(jobs_there))
            for job_id, job in jobs_there.items():
                # If the controller does not answer, that does not mean that any job has ended.
                states[job] = "queued" if rows is None else _job_state(job_id, rows.get(job_id))
        return [states[job] for job in jobs]

    def stop(self, jobs: Sequence[str]) -> None:
        for cluster, jobs_there in _by_cluster(jobs).items():
            _run_on(cluster, "scancel", *jobs_there)


def _by_cluster(jobs: Sequence[str]) -> dict[str, dict[str, str]]:
    """Return the jobs by the name of their cluster, which is empty for the local one, and then by id."""
    grouped: dict[str, dict[str, str]] = defaultdict(dict)
    for job in jobs:
        job_id, _, cluster = job.partition(";")
        grouped[cluster][job_id] = job
    return grouped


def _run_on(cluster: str, tool: str, *arguments: str) -> subprocess.CompletedProcess[str]:
    # Variables such as SQUEUE_PARTITION would hide some jobs.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
    cluster_flags = [f"--clusters={cluster}"] if cluster else []
    return run_tool([tool, *cluster_flags, *arguments], env=env)


def _list_jobs(cluster: str, job_ids: list[str]) -> dict[str, list[str]] | None:
    """Return the state of each job that Slurm knows, and its reason. Return None if Slurm does not answer."""
    listing = ["--noheader", "--states=all", "--format=%i %T %r"]
    reply = _run_on(cluster, "squeue", *listing, f"--jobs={','.join(job_ids)}")
    if reply.returncode and "Invalid job id" not in reply.stderr:
        return None
    rows = rows_by_job(reply.stdout, columns=2)
    # A federation may have started a job on a sibling. Without one, clusters do not share their ids.
    moved = [job_id for job_id, (state, _) in rows.items() if state == "REVOKED"]
    if not cluster:
        moved += [job_id for job_id in job_ids if job_id not in rows]
    if moved:
        reply = _run_on("", "squeue", "--federation", *listing, f"--jobs={','.join(moved)}")
        rows |= rows_by_job(reply.stdout, columns=2)
    return rows


def _job_state(job_id: str, row: list[str] | None) -> JobState:
    """Translate Slurm's state of a job, and its reason. `row` is None if Slurm does not list the job."""
    if row is None:
        return Ended(f"Slurm job {job_id}: gone", killed=True, lost=True)
    state, reason = row
    if state in _KILLED_STATES:
        return Ended(f"Slurm job {job_id}: {state}", killed=True)
    if state in ("COMPLETED", "FAILED"):
        return Ended(f"Slurm job {job_id}: {state}")
    if state in _QUEUED_STATES:
        return "queued" if reason in ("", "None") else Waiting(reason)
    if state in ("SUSPENDED", "STOPPED"):
        return Waiting(f"Slurm's state is {state}", suspended=True)
    if state == "COMPLETING":  # usually for a moment, but for long on a node that does not answer
        return Waiting("", suspended=True)
    return "running"
