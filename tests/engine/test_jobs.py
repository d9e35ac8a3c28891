import pytest

from volproc.engine.driver.jobs import JobSupervisor
from volproc.engine.errors import RunStopped
from volproc.launch.base import Ended, Launcher


class Pretend(Launcher):
    n, poll_seconds, ending = 32, 0, None

    def start(self, slot, command, log, env):
        return slot

    def poll(self, jobs):
        return [self.ending or "running"] * len(jobs)

    def stop(self, jobs):
        pass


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
