"""Workers as LSF jobs."""

from __future__ import annotations

import re
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from volproc.launch.base import Ended, JobState, Waiting
from volproc.launch.batch import Batch, rows_by_job, run_tool, submitted_job_id, take_flag
from volproc.launch.processes import KILLING_SIGNALS, SHELL_SIGNAL_OFFSET

_GPU_RESERVATION = re.compile(r"\bngpus\w*=(?P<count>[\d.]+)(/\w+)?[:,]?\s*")  # the older way, within -R
_SUSPENDED_STATES = {"SSUSP": "by the system", "USUSP": "by a user", "UNKWN": "its host does not answer"}
# Some releases give only the description of the reason for which they ended a job.
_LIMITS = {"memory usage limit": "TERM_MEMLIMIT", "run time limit": "TERM_RUNLIMIT"}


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
    gpus : int or str, optional
        The number of GPUs for each job, or their type and number, such as "a100:1". `lshosts -gpu` lists
        the types. The jobs of stages that need no GPU ask for none, whether you ask here or in `extra`.
        No other job shares a job's GPUs, unless `-gpu` in `extra` allows it.
    cpus : int, optional
        The number of cores for each job. Its worker uses as many threads, and by default one.
    memory : float or str, optional
        The memory for each job: a number of gigabytes, or text such as "500M". It is for all the job's cores
        together, even where a site reserves memory for each slot.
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
            # Some sites reserve for each slot, unless the request says otherwise.
            per = "/host" if (self.cpus or 1) > 1 else ""
            requirements += f" rusage[mem={memory}{per}]"
        extra_requests, other_flags = take_flag(self.extra_flags(), "-gpu")
        options = {
            "-n": self.cpus,
            "-gpu": self._gpu_requirement(extra_requests),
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
        return flags + other_flags

    def split_gpu_flags(self, words: list[str]) -> tuple[bool, list[str]]:
        """Return whether the user's flags ask for a GPU, and those of them that do not concern GPUs."""
        requests, words = take_flag(words, "-gpu")
        asks = any(not re.search(r"\bnum=0\b", request) for request in requests)
        requirements, other_words = take_flag(words, "-R")
        counts = [float(found["count"]) for each in requirements for found in _GPU_RESERVATION.finditer(each)]
        if not counts:
            return asks, words
        for requirement in filter(None, map(_without_gpu_reservation, requirements)):
            other_words += ["-R", requirement]
        return asks or any(counts), other_words

    def avoiding(self, node: str) -> LSF:
        """Return a launcher of the same jobs that also excludes `node`."""
        selection = f"select[hname!='{node}']"
        if selection in self.extra_flags() or not re.fullmatch(r"[\w.-]+", node):
            return self
        return replace(self, extra=[*self.extra_flags(), "-R", selection])

    def _gpu_requirement(self, extra_requests: list[str]) -> str:
        """Return the value of -gpu. The settings in the user's own -gpu win."""
        model, count = self.gpu_request()
        if not count and not extra_requests:
            return ""
        settings = {"num": str(count or ""), "j_exclusive": "yes", "gmodel": model}  # by default, jobs share
        for request in extra_requests:
            pairs = [setting.partition("=") for setting in request.split(":")]
            settings |= {name.strip(): value for name, _, value in pairs}
        return ":".join(f"{name}={value}" for name, value in settings.items() if value)

    def start(self, slot: int, command: Sequence[str], log: Path, env: Mapping[str, str]) -> str:
        # Without -o, LSF mails its report. It expands %J and %I in the name, with no way to escape them.
        output = "/dev/null" if "%" in str(log) else str(log)
        reply = run_tool(["bsub", "-J", "volproc", "-o", output, *self.flags()], self.script(command, log))
        return submitted_job_id(reply, r"Job <(\d+)>")

    def poll(self, jobs: Sequence[str]) -> list[JobState]:
        reply = run_tool(["bjobs", "-noheader", "-o", "jobid stat", *jobs])
        lsf_states = {job: state for job, (state,) in rows_by_job(reply.stdout, columns=1).items()}
        # The details come in calls of their own, since older releases refuse the names of these fields.
        reasons = _details([job for job in jobs if lsf_states.get(job) == "PEND"], "pend_reason")
        exits = _details([job for job in jobs if lsf_states.get(job) == "EXIT"], "exit_code", "exit_reason")
        states: list[JobState] = []
        for job in jobs:
            if f"Job <{job}> is not found" in reply.stdout + reply.stderr:
                states.append(Ended(f"LSF job {job}: gone", killed=True, lost=True))
            elif job in exits:
                states.append(_ending(job, *exits[job]))
            elif job in reasons and reasons[job] not in ([""], ["-"]):
                states.append(Waiting(reasons[job][0].rstrip("; ")))
            else:
                states.append(_job_state(job, lsf_states.get(job)))
        return states

    def stop(self, jobs: Sequence[str]) -> None:
        run_tool(["bkill", *jobs])


def _without_gpu_reservation(requirement: str) -> str:
    remaining = re.sub(r"[:,]\s*\]", "]", _GPU_RESERVATION.sub("", requirement))
    return remaining.replace("rusage[]", "").strip()


def _details(jobs: list[str], *fields: str) -> dict[str, list[str]]:
    if not jobs:
        return {}
    reply = run_tool(["bjobs", "-noheader", "-o", " ".join(["jobid", *fields]), *jobs])
    return rows_by_job(reply.stdout, len(fields))


def _ending(job: str, exit_code: str, reason: str) -> Ended:
    """Return how a job in the state EXIT ended. LSF gives a dash for what it does not know."""
    status = int(exit_code) if exit_code.isdecimal() else None
    names = re.findall(r"TERM_[A-Z_]+", reason) or [name for text, name in _LIMITS.items() if text in reason]
    if names and names[0] != "TERM_UNKNOWN":
        return Ended(f"LSF job {job}: {names[0]}", killed=True)
    if status is None:
        return Ended(f"LSF job {job}: EXIT")
    signal_number = status - SHELL_SIGNAL_OFFSET
    if signal_number in (*KILLING_SIGNALS, signal.SIGINT):  # bkill begins with SIGINT
        return Ended(f"LSF job {job}: killed by {signal.Signals(signal_number).name}", killed=True)
    return Ended(f"LSF job {job}: exit status {status}", status=status)


def _job_state(job: str, lsf_state: str | None) -> JobState:
    """Translate LSF's name for the state of a job. It is None if bjobs gave no answer."""
    if lsf_state == "ZOMBI":
        return Ended(f"LSF job {job}: its host is gone", killed=True)
    if lsf_state in ("DONE", "EXIT"):
        return Ended(f"LSF job {job}: {lsf_state}")
    if lsf_state in _SUSPENDED_STATES:
        return Waiting(f"{lsf_state}, {_SUSPENDED_STATES[lsf_state]}", suspended=True)
    if lsf_state == "PSUSP":
        return Waiting("it is held; `bresume` releases it")
    return "queued" if lsf_state in ("PEND", "PROV", "WAIT", None) else "running"
