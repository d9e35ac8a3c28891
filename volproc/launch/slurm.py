"""Workers as Slurm jobs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from volproc.launch.base import Ended, JobState
from volproc.launch.batch import Batch, run_tool, states_by_job, submitted_job_id

# Slurm must not requeue a job, because the driver replaces the jobs that end.
_FIXED_FLAGS = ("--parsable", "--job-name=volproc", "--ntasks=1", "--no-requeue", "--open-mode=append")
_KILLED_STATES = {"BOOT_FAIL", "CANCELLED", "DEADLINE", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"}


@dataclass(frozen=True)
class Slurm(Batch):
    """Run each worker as a job on a Slurm cluster.

    Pass it as `workers` to `volproc.run`, on a host that can submit jobs. The run needs a MongoDB database,
    and the jobs must see the same files as the driver. Options that you leave out get the cluster's defaults.

    Parameters
    ----------
    n : int
        The most jobs that are queued or running at once.
    gpus : int, optional
        The number of GPUs for each job.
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
        options = {
            "--gres": f"gpu:{self.gpus}" if self.gpus else None,
            "--cpus-per-task": self.cpus,
            "--mem": f"{megabytes}M" if megabytes else None,
            "--time": self.minutes(),
            "--partition": self.partition,
            "--account": self.account,
        }
        flags = [f"{flag}={value}" for flag, value in options.items() if value]
        return flags + self.extra_flags()

    def start(self, slot: int, command: Sequence[str], log: Path, env: Mapping[str, str]) -> str:
        # In this name, Slurm expands % and drops backslashes. The script writes to the log in any case.
        output = "/dev/null" if "\\" in str(log) else str(log).replace("%", "%%")
        sbatch = ["sbatch", *_FIXED_FLAGS, f"--output={output}", *self.flags()]
        reply = run_tool(sbatch, self.script(command, log))
        return submitted_job_id(reply, r"^(\d+)(;\S+)?$")  # "id" or "id;cluster"

    def poll(self, jobs: Sequence[str]) -> list[JobState]:
        squeue = ["squeue", "--noheader", "--states=all", "--format=%i %T", f"--jobs={','.join(jobs)}"]
        reply = run_tool(squeue)
        if reply.returncode and "Invalid job id" not in reply.stderr:
            # The controller does not answer, which does not mean that any job has ended.
            return ["queued"] * len(jobs)
        states = states_by_job(reply.stdout)
        return [_job_state(job, states.get(job)) for job in jobs]

    def stop(self, jobs: Sequence[str]) -> None:
        run_tool(["scancel", *jobs])


def _job_state(job: str, slurm_state: str | None) -> JobState:
    """Translate Slurm's name for the state of a job. It is None if Slurm no longer lists the job."""
    if slurm_state is None:
        return Ended(f"Slurm job {job}: gone", killed=True, lost=True)
    if slurm_state in _KILLED_STATES:
        return Ended(f"Slurm job {job}: {slurm_state}", killed=True)
    if slurm_state in ("COMPLETED", "FAILED"):
        return Ended(f"Slurm job {job}: {slurm_state}")
    return "queued" if slurm_state == "PENDING" else "running"
