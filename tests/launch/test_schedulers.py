"""What the launchers make of their schedulers' answers, which follow the vendors' references."""

import pytest

import volproc as vp
from tests.launch import programs
from volproc.engine.driver.jobs import JobSupervisor
from volproc.launch.base import Ended, Waiting


def test_jobs_on_another_cluster_are_polled_and_cancelled_there(tmp_path, monkeypatch):
    calls = programs.install(
        tmp_path,
        monkeypatch,
        sbatch='echo "$(grep -c ^sbatch "${0%/*}/calls");gpu"',
        squeue='[ "$1" = --clusters=gpu ] && echo "CLUSTER: gpu" && seq -f "%g RUNNING None" 8; true',
        scancel="",
    )
    monkeypatch.setattr(vp.Slurm, "poll_seconds", 0)
    supervisor = JobSupervisor(vp.Slurm(8, extra="--clusters=gpu"), ["true"], {}, tmp_path, "gpu")
    supervisor.resize(100)
    for _ in range(6):
        supervisor.poll(lambda: (0, 0))
    supervisor.stop_all()
    assert sum(call.startswith("sbatch") for call in calls()) == 8
    assert calls()[-1] == "scancel --clusters=gpu 1 2 3 4 5 6 7 8"


def test_a_job_that_a_federation_has_moved_is_found_on_the_sibling(tmp_path, monkeypatch):
    squeue = (
        'if [ "$1" = --federation ]; then echo -e "1 RUNNING None\\n2 TIMEOUT x"; else echo 2 REVOKED x; fi'
    )
    programs.install(tmp_path, monkeypatch, squeue=squeue)
    running, ended, gone = vp.Slurm(3).poll(["1", "2", "3"])
    assert (running, ended.cause, gone.lost) == ("running", "Slurm job 2: TIMEOUT", True)


@pytest.mark.parametrize(
    ("answer", "state"),
    [
        ("echo 1 PENDING ReqNodeNotAvail, Reserved", Waiting("ReqNodeNotAvail, Reserved")),
        ("echo 1 PENDING None", "queued"),
        ("echo 1 SUSPENDED None", Waiting("Slurm's state is SUSPENDED", suspended=True)),
        ("echo Socket timed out >&2; exit 1", "queued"),
        ('[ -n "$SQUEUE_PARTITION" ] || echo 1 RUNNING None', "running"),
    ],
)
def test_slurm_states(tmp_path, monkeypatch, answer, state):
    monkeypatch.setenv("SQUEUE_PARTITION", "other")
    programs.install(tmp_path, monkeypatch, squeue=answer)
    assert vp.Slurm(1).poll(["1"]) == [state]


@pytest.mark.parametrize(
    ("stat", "details", "state"),
    [
        ("PEND", "Not enough job slot(s): 3 hosts;", Waiting("Not enough job slot(s): 3 hosts")),
        ("PEND", "-", "queued"),
        ("SSUSP", "", Waiting("SSUSP, by the system", suspended=True)),
        ("EXIT", "130 TERM_MEMLIMIT: job killed", Ended("LSF job 1: TERM_MEMLIMIT", killed=True)),
        (
            "EXIT",
            "140 job killed after reaching LSF run time limit",
            Ended("LSF job 1: TERM_RUNLIMIT", killed=True),
        ),
        ("EXIT", "140 -", Ended("LSF job 1: killed by SIGUSR2", killed=True)),
        ("EXIT", "28 -", Ended("LSF job 1: exit status 28", status=28)),
    ],
)
def test_lsf_states(tmp_path, monkeypatch, stat, details, state):
    bjobs = f'if [ "$3" = "jobid stat" ]; then echo 1 {stat}; else echo "1 {details}"; fi'
    programs.install(tmp_path, monkeypatch, bjobs=bjobs)
    assert vp.LSF(1).poll(["1"]) == [state]
    assert getattr(state, "short_of_memory", False) == ("MEMLIMIT" in details)


def test_the_node_of_a_broken_worker_joins_those_that_the_user_excludes():
    assert vp.Slurm(1, extra="-x a[1,2]").avoiding("b").avoiding("b").flags() == ["--exclude=a[1,2],b"]
    assert vp.LSF(1).avoiding("b").avoiding("b").flags()[2:] == ["-R", "select[hname!='b']"]
