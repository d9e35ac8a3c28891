"""Workers as LSF jobs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from volproc.launch.base import Ended, JobState
from volproc.launch.batch import Batch, run_tool, states_by_job, submitted_job_id


@dataclass(frozen=True)
class LSF(Batch):
    """Run each worker as a job on an LSF cluster.

    Pass it as `workers` to `volproc.run`, on a host that can submit jobs. The run needs a MongoDB database,
    and the jobs must see the same files as the driver. Options that you leave out get the cluster's defaults.

    The flags follow IBM's reference for LSF 10.1, but have not been tried on a real cluster.

    Parameters
    ----------
    n : int
        The most jobs that are queued or running at once.
    gpus : int, optional
        The number of GPUs for each job.
    cpus : int, optional
        The number of cores for each job. Its worker uses as many threads, and by default one.
    memory : float or str, optional
        The memory for each job: a number of gigabytes, or text such as "500M". Where a site reserves memory
        for each slot, LSF multiplies it by `cpus`.
    time : float or str, optional
        The time limit of each job: a number of minutes, or text such as "4h" or "1-12:00:00". A job that
        reaches its limit is replaced.
    partition : str, optional
        The queue to submit to.
    account : str, optional
        The project to charge.
    setup : str or sequence of str, optional
        Shell lines to run before the worker starts, such as "module load cuda". If one fails, the job ends.
    extra : str or sequence of str, optional
        More flags for `bsub`.

    Examples
    --------
    >>> import volproc as vp
    >>> workers = vp.LSF(8, cpus=4, time="4h", partition="short")
    >>> workers.flags()
    ['-n', '4', '-R', 'span[hosts=1]', '-W', '240', '-q', 'short']
    >>> vp.run(cells, workers=workers, db="mongodb://head-node/volproc")  # doctest: +SKIP
    """

    tools = ("bsub", "bjobs", "bkill")

    def flags(self) -> list[str]:
        """Return the flags for `bsub` that ask for the resources of one job."""
        megabytes = self.megabytes()
        memory = f"{megabytes}MB" if megabytes else None  # a bare number would be in the site's own unit
        requirements = "span[hosts=1]"  # a worker is one process, so all its cores must be on one host
        if memory:
            requirements += f" rusage[mem={memory}]"
        options = {
            "-n": self.cpus,
            "-gpu": f"num={self.gpus}" if self.gpus else None,
            "-M": memory,
            "-R": requirements,
            "-W": self.minutes(),
            "-q": self.partition,
            "-P": self.account,
        }
        flags = []
        for flag, value in options.items():
            if value:
                flags += [flag, str(value)]
        return flags + self.extra_flags()

    def start(self, slot: int, command: Sequence[str], log: Path, env: Mapping[str, str]) -> str:
        # Without -o, LSF mails its report. It expands %J and %I in the name, with no way to escape them.
        output = "/dev/null" if "%" in str(log) else str(log)
        reply = run_tool(["bsub", "-J", "volproc", "-o", output, *self.flags()], self.script(command, log))
        return submitted_job_id(reply, r"Job <(\d+)>")

    def poll(self, jobs: Sequence[str]) -> list[JobState]:
        reply = run_tool(["bjobs", "-noheader", "-o", "jobid stat", *jobs])
        states = states_by_job(reply.stdout)
        return [_job_state(job, states.get(job), reply.stdout + reply.stderr) for job in jobs]

    def stop(self, jobs: Sequence[str]) -> None:
        run_tool(["bkill", *jobs])


def _job_state(job: str, lsf_state: str | None, reply: str) -> JobState:
    """Translate LSF's name for the state of a job. It is None if `reply`, the output of bjobs, gives none."""
    if f"Job <{job}> is not found" in reply or lsf_state == "ZOMBI":
        return Ended(f"LSF job {job}: gone", killed=True, lost=True)
    if lsf_state in ("DONE", "EXIT"):
        return Ended(f"LSF job {job}: {lsf_state}")
    return "queued" if lsf_state in ("PEND", "PSUSP", None) else "running"
