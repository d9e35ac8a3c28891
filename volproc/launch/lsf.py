"""Workers as LSF jobs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from volproc.launch.base import Ended, JobState
from volproc.launch.batch import Batch, call, job_id


@dataclass(frozen=True)
class LSF(Batch):
    """`n` LSF jobs, each one worker. The options are those of `Slurm`.

    `partition` is the queue, `account` the project, and `extra` holds flags for `bsub`.
    """

    tools = ("bsub", "bjobs", "bkill")

    def flags(self) -> list[str]:
        memory = self.megabytes() and f"{self.megabytes()}MB"  # a bare number is in the site's own unit
        values = {
            "-n": self.cpus,
            "-gpu": self.gpus and f"num={self.gpus}",
            "-M": memory,
            "-R": "span[hosts=1]" + (f" rusage[mem={memory}]" if memory else ""),
            "-W": self.minutes(),
            "-q": self.partition,
            "-P": self.account,
        }
        given = [word for flag, value in values.items() if value for word in (flag, str(value))]
        return [*given, *self.extra_flags()]

    def start(self, slot: int, command: Sequence[str], log: Path, env: Mapping[str, str]) -> str:
        # Without -o, LSF mails its report. It expands %J and %I in the name, with no way to escape them.
        output = "/dev/null" if "%" in str(log) else str(log)
        reply = call(["bsub", "-J", "volproc", "-o", output, *self.flags()], self.script(command, log))
        return job_id(reply, r"Job <(\d+)>")

    def poll(self, jobs: Sequence[str]) -> list[JobState]:
        reply = call(["bjobs", "-noheader", "-o", "jobid stat", *jobs])
        states = dict(line.split()[:2] for line in reply.stdout.splitlines() if len(line.split()) > 1)
        return [_state(job, states.get(job), reply.stdout + reply.stderr) for job in jobs]

    def stop(self, jobs: Sequence[str]) -> None:
        call(["bkill", *jobs])


def _state(job: str, state: str | None, reply: str) -> JobState:
    if f"Job <{job}> is not found" in reply or state == "ZOMBI":
        return Ended(f"LSF job {job}: gone", killed=True)
    if state in ("DONE", "EXIT"):
        return Ended(f"LSF job {job}: {state}")
    return "queued" if state in ("PEND", "PSUSP", None) else "running"
