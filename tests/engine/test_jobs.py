import pytest

from volproc.engine.driver.jobs import JobSupervisor
from volproc.engine.errors import RunStopped
from volproc.launch.base import Ended, Launcher, Waiting


class Pretend(Launcher):
    n, poll_seconds, ending = 32, 0, None

    def __init__(self):
        self.started, self.stopped = [], []

    def start(self, slot, command, log, env):
        self.started.append(slot)
        return slot

    def poll(self, jobs):
        return [self.ending or "running"] * len(jobs)

    def stop(self, jobs):
        self.stopped += jobs


def supervised(tmp_path, needs, ending):
    """Jobs that all end after each step, while no block does."""
    supervisor = JobSupervisor(launcher := Pretend(), [], {}, tmp_path, "cpu")
    for blocks in needs:
        supervisor.resize(blocks)
        supervisor.poll(lambda: (0, 0))
        launcher.ending = ending
    return supervisor


@pytest.mark.parametrize(("left", "ending"), [(0, Ended("COMPLETED")), (1, Ended("EXIT"))])
def test_idle_jobs_may_all_end_without_ending_the_run(tmp_path, left, ending):
    assert len(supervised(tmp_path, [100, left], ending).ended_logs) == 32


def test_jobs_are_not_replaced_for_ever_without_progress(tmp_path):
    with pytest.raises(RunStopped, match="no block finished"):
        supervised(tmp_path, [100] * 9, Ended("TIMEOUT", killed=True))


def polled(tmp_path, launcher, times):
    supervisor = JobSupervisor(launcher, [], {}, tmp_path, "cpu")
    supervisor.resize(100)
    for poll in range(times):
        supervisor.poll(lambda: (poll, poll))  # noqa: B023
    return supervisor


def test_a_scheduler_that_loses_every_job_gets_no_more_even_while_blocks_are_finished(tmp_path):
    launcher = Pretend()
    launcher.ending = Ended("gone", killed=True, lost=True)
    with pytest.raises(RunStopped, match="took 32 jobs, but knows none"):
        polled(tmp_path, launcher, 10)
    assert launcher.started == launcher.stopped == list(range(32))


def test_the_reason_why_jobs_wait_is_shown_once(tmp_path, caplog):
    launcher = Pretend()
    launcher.ending = Waiting("PartitionTimeLimit")
    polled(tmp_path, launcher, 20)
    assert caplog.messages == ["32 jobs waiting in the queue: PartitionTimeLimit"] and not launcher.stopped


def test_a_job_that_stays_suspended_is_cancelled_and_replaced(tmp_path):
    launcher = Pretend()
    launcher.ending = Waiting("preempted", suspended=True)
    supervisor = polled(tmp_path, launcher, 9)
    assert (len(launcher.started), len(launcher.stopped), len(supervisor.dismissed)) == (64, 32, 32)


def test_a_worker_that_cannot_start_does_not_end_the_run_of_those_that_can(tmp_path):
    launcher = Pretend()
    launcher.poll = lambda jobs: [Ended("exit status 1") if job == 5 else "running" for job in jobs]
    supervisor = JobSupervisor(launcher, [], {}, tmp_path, "cpu")
    supervisor.resize(100)
    for _ in range(200):
        supervisor.poll(lambda: (0, 0))
    assert launcher.started.count(5) < 40 and len(supervisor.logs(queued=False)) == 31
