"""Workers as Slurm jobs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from volproc.launch.base import Ended, JobState
from volproc.launch.batch import Batch, call, job_id

_KILLED = {"BOOT_FAIL", "CANCELLED", "DEADLINE", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"}


@dataclass(frozen=True)
class Slurm(Batch):
    """`n` Slurm jobs, each one worker.

    Parameters
    ----------
    gpus, cpus, memory
        For each job. `memory` is gigabytes, or text such as "500M".
    time
        Each job's limit: minutes, or text such as "4h" or "1-12:00:00". A job that reaches it is replaced.
    setup
        Shell lines to run before the worker, such as "module load cuda".
    extra
        More flags for `sbatch`.
    """

    tools = ("sbatch", "squeue", "scancel")

    def flags(self) -> list[str]:
        values = {
            "gres": self.gpus and f"gpu:{self.gpus}",
            "cpus-per-task": self.cpus,
            "mem": self.megabytes() and f"{self.megabytes()}M",
            "time": self.minutes(),
            "partition": self.partition,
            "account": self.account,
        }
        return [*(f"--{name}={value}" for name, value in values.items() if value), *self.extra_flags()]

    def start(self, slot: int, command: Sequence[str], log: Path, env: Mapping[str, str]) -> str:
        # Slurm expands % in the name, and drops backslashes; the script redirects its own output anyway.
        output = "/dev/null" if "\\" in str(log) else str(log).replace("%", "%%")
        ours = ["--parsable", "--job-name=volproc", "--ntasks=1", "--no-requeue", "--open-mode=append"]
        reply = call(["sbatch", *ours, f"--output={output}", *self.flags()], self.script(command, log))
        return job_id(reply, r"^(\d+)(;\S+)?$")

    def poll(self, jobs: Sequence[str]) -> list[JobState]:
        reply = call(["squeue", "--noheader", "--states=all", "--format=%i %T", f"--jobs={','.join(jobs)}"])
        if reply.returncode and "Invalid job id" not in reply.stderr:
            return ["queued"] * len(jobs)  # a controller that does not answer has ended no job
        states = dict(line.split()[:2] for line in reply.stdout.splitlines() if " " in line)
        return [_state(job, states.get(job)) for job in jobs]

    def stop(self, jobs: Sequence[str]) -> None:
        call(["scancel", *jobs])


def _state(job: str, state: str | None) -> JobState:
    if state is None or state in _KILLED:
        return Ended(f"Slurm job {job}: {state or 'gone'}", killed=True)
    if state in ("COMPLETED", "FAILED"):
        return Ended(f"Slurm job {job}: {state}")
    return "queued" if state == "PENDING" else "running"
