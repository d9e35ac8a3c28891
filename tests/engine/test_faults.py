"""Each fault ends with the output of an unbroken run."""

import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

import volproc as vp
from tests import runs, services
from tests.runs import IMAGE, QUIET, chain, children, components, copy, done, driver, succeeds, until, volproc

slow = pytest.mark.slow


def running(tmp_path, block=16, **options):
    return driver(f"vp.run(runs.chain({str(tmp_path)!r}, {block})[0], **{ ({'workers': 2} | options)!r})")


def unbroken(tmp_path):
    return np.array_equal(vp.open(tmp_path / "cells.zarr").read(), components())


def test_one_bad_block_is_named_and_its_hole_is_not_used(tmp_path, db):
    cells, trace = chain(tmp_path)
    trace.tell("raise", "16_0_16")
    with pytest.raises(vp.RunFailed, match=r"(?s)\[16:32, 0:16, 16:32\].*Traceback.*no good") as caught:
        vp.run(cells, workers=2, db=db, progress=False)
    assert [(stage.done, stage.failed) for stage in caught.value.report.stages[:2]] == [(7, 1), (0, 0)]
    assert trace.corners("begun").count("16_0_16") == 3
    (stage,) = json.loads(volproc("status", tmp_path / "copy.zarr", "--json").stdout)["stages"]
    assert (stage["done"], stage["failed"], stage["remaining"]) == (7, 1, 0)
    (failure,) = stage["failures"]
    assert failure["roi"] == [[16, 32], [0, 16], [16, 32]] and failure["host"]
    with open(failure["log"]) as log:
        assert "no good at 16_0_16" in log.read()
    trace.untell("raise", "16_0_16")
    vp.run(cells, db=db, **QUIET)
    assert unbroken(tmp_path)


@slow
def test_failures_in_several_linked_stages_end_the_run(tmp_path, db):
    first, before = copy(tmp_path, 8, "first")
    second, after = copy(tmp_path, 8, "second", first, halo=1)
    third, _ = copy(tmp_path, 8, "third", second, halo=1)
    apart, _ = copy(tmp_path, 32, "apart", copy(tmp_path, 16, "other")[0])
    for trace, corner in [(before, "0_0_0"), (before, "0_0_8"), (after, "23_23_23"), (after, "23_23_15")]:
        trace.tell("raise", corner)
    with pytest.raises(vp.RunFailed) as caught:
        vp.run(third, apart, workers=2, db=db, progress=False)
    assert [(stage.done, stage.failed) for stage in caught.value.report.stages[:2]] == [(62, 2), (50, 2)]
    assert np.array_equal(apart.read(), IMAGE)


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=slow)])
def test_a_stage_that_fails_on_every_block_stops_early(tmp_path, workers):
    copied, trace = copy(tmp_path, 2)
    trace.tell("raise")
    with pytest.raises(vp.RunFailed, match="stopped early"):
        vp.run(copied, workers=workers, progress=False)
    assert len(set(trace.corners("begun"))) < 4096 / 4


@slow
def test_workers_that_die_on_import_are_tried_a_few_times(tmp_path):
    class Fragile:
        def __call__(self, image):
            return image

        def __reduce__(self):
            return __import__, ("no_such_module",)

    with pytest.raises(vp.RunFailed, match=r"(?s)Traceback.*No module named 'no_such_module'"):
        vp.run(vp.map_blocks(IMAGE, tmp_path / "out.zarr", fn=Fragile()), workers=1, progress=False)
    assert len(list(tmp_path.glob("out.zarr.volproc/logs/*cpu*"))) == 4


@slow
def test_a_block_that_hangs_is_ended_and_tried_again(tmp_path, db):
    cells, trace = chain(tmp_path)
    trace.tell("once-hang", "0_16_0")
    vp.run(cells, workers=2, db=db, timeout=3, progress=False)
    assert unbroken(tmp_path) and trace.corners("begun").count("0_16_0") == 2


@slow
def test_a_block_that_always_hangs_fails_with_its_stack(tmp_path):
    copied, trace = copy(tmp_path)
    trace.tell("hang", "0_16_0")
    with pytest.raises(vp.RunFailed, match=r"(?s)timed out after 2 s.*time.sleep\(1000\)"):
        vp.run(copied, workers=1, timeout=2, retries=0, progress=False)
    assert done(copied.path) == 7


@pytest.mark.parametrize(("fault", "workers"), [("memory", 0), pytest.param("die", 2, marks=slow)])
def test_running_out_of_memory_suggests_a_smaller_block(tmp_path, fault, workers):
    copied, trace = copy(tmp_path)
    trace.tell(fault, "0_16_0")
    with pytest.raises(vp.RunFailed, match="a smaller block"):
        vp.run(copied, workers=workers, retries=0, progress=False)
    assert done(copied.path) == 7


@slow
def test_workers_killed_in_every_stage_are_replaced(tmp_path, db):
    from volproc.engine.status import status

    chance, struck = random.Random(0), set()
    with running(tmp_path, 8, db=db) as run:
        while run.poll() is None:
            with contextlib.suppress(vp.InputError, psutil.Error, IndexError):
                stages = [s for name in ("copy", "cells") for s in status(tmp_path / f"{name}.zarr").stages]
                due = {(s.name, 2 * s.done // s.total) for s in stages if 0 < s.done < s.total}
                due |= {("agglomerate", 0)} if not stages[2].remaining and stages[3].remaining else set()
                if due - struck:
                    time.sleep(chance.random() / 50)
                    chance.choice(children(run, "worker")).kill()
                    struck |= due
            time.sleep(0.02)
        succeeds(run)
    assert unbroken(tmp_path) and len({name for name, _ in struck}) >= 3


def test_a_killed_run_loses_only_unfinished_blocks(tmp_path, db):
    cells, trace = chain(tmp_path)
    for corner in ("0_16_16", "16_0_0", "16_0_16", "16_16_0", "16_16_16"):
        trace.tell("wait", corner)
    with running(tmp_path, db=db, workers=0):
        until(lambda: done(tmp_path / "copy.zarr") == 3)
        shown = volproc("status", tmp_path / "copy.zarr").stdout
        assert "running" in shown and shown.splitlines()[-1].split()[:4] == ["map", "3", "0", "5"]
        with pytest.raises(vp.InputError, match="another run is writing"):
            vp.run(cells, db=db, **QUIET)
    for file in trace.folder.iterdir():
        file.unlink()
    vp.run(cells, db=db, **QUIET)
    assert unbroken(tmp_path) and len(trace.corners()) == 5


@slow
def test_a_driver_killed_at_random_moments_gets_there(tmp_path, db):
    chance, trace = random.Random(1), runs.Trace(tmp_path / "copy-trace")
    for kills in range(1, 7):
        before = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*.volproc/run.json")}
        with running(tmp_path, 8, db=db, workers=kills % 3) as run:
            until(lambda: run.poll() is not None or any(
                before.get(path) != path.stat().st_mtime_ns for path in tmp_path.glob("*.volproc/run.json")  # noqa: B023
            ))  # fmt: skip
            time.sleep(chance.random() * (0.1 if kills < 3 else 2.5))
    vp.run(chain(tmp_path, 8)[0], db=db, **QUIET)
    assert unbroken(tmp_path) and len(trace.corners()) <= 64 + 2 * 2 * kills


@slow
def test_a_late_write_of_an_old_run_cannot_reach_the_new_one(tmp_path, db):
    copied, trace = copy(tmp_path)
    trace.tell("wait")
    with driver(f"vp.run(runs.copy({str(tmp_path)!r})[0], workers=2, db={db!r})") as run:
        until(lambda: len(trace.calls("begun")) == 2)
        workers = children(run, "worker")
        try:
            for worker in workers:
                worker.suspend()
            run.kill()
            run.wait()
            trace.untell("wait")
            other = vp.map_blocks(IMAGE, copied.path, fn=np.invert, block=16)
            vp.run(other, db=db, overwrite=True, **QUIET)
        finally:
            for worker in workers:
                worker.resume()
        until(lambda: not any(map(runs.alive, workers)))
    assert np.array_equal(other.read(), ~IMAGE)


def test_the_fence_refuses_the_writes_of_an_earlier_run(tmp_path):
    from volproc.engine.errors import RunStopped
    from volproc.engine.workfolder.folder import WorkFolder

    folder = WorkFolder(tmp_path)
    folder.fence("old")
    code = (
        "import pathlib, time; from volproc.engine.workfolder.folder import WorkFolder\n"
        f"folder = pathlib.Path({str(tmp_path)!r})\n"
        "with WorkFolder(folder).committing('old', 'stage', 5):\n"
        "    (folder / 'begun').touch(); time.sleep(0.5); (folder / 'written').touch()"
    )
    with driver(code):
        until((tmp_path / "begun").exists)
        folder.fence("new")
        assert (tmp_path / "written").exists()
    with pytest.raises(RunStopped), folder.committing("old", "stage", 6):
        pytest.fail("the old run may write")


@slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR2, signal.SIGKILL])
def test_no_process_outlives_its_driver(tmp_path, ending):
    cells, trace = chain(tmp_path)
    trace.tell("wait", "16_16_16")
    with running(tmp_path):
        until(lambda: "16_16_16" in trace.corners("begun"))
    trace.forget()
    with runs.started(sys.executable, "-m", "volproc", "resume", cells.path, "--workers=2") as run:
        until(lambda: "16_16_16" in trace.corners("begun"))
        family = children(run)
        run.send_signal(ending)
        errors = run.communicate(timeout=60)[1]
        until(lambda: not any(map(runs.alive, family)))
    assert run.returncode == (-9 if ending == signal.SIGKILL else 130) and "Traceback" not in errors


@slow
def test_a_run_goes_on_when_its_scheduler_dies(tmp_path):
    trace = runs.Trace(tmp_path / "copy-trace")
    trace.tell("wait", "16_0_0")
    with running(tmp_path) as run:
        until(lambda: "16_0_0" in trace.corners("begun"))
        children(run, "volproc.engine.daisy_adapter")[0].kill()
        trace.untell("wait", "16_0_0")
        succeeds(run)
    assert unbroken(tmp_path)


@slow
@pytest.mark.timeout(120)
def test_a_last_block_that_daisy_never_hears_of_holds_nothing_up(tmp_path):
    def last_words(image):
        from volproc.engine.worker.attempt import Attempt

        commit = Attempt.commit
        Attempt.commit = lambda *arguments: (commit(*arguments), time.sleep(0.5), os._exit(1))
        return image

    copied = vp.map_blocks(IMAGE, tmp_path / "copy.zarr", fn=last_words, version=1)
    cells = vp.segment(copied, tmp_path / "cells.zarr", model=vp.Threshold(runs.THRESHOLD))
    vp.run(cells, workers=1, progress=False)
    assert unbroken(tmp_path)


@slow
@pytest.mark.mongo
def test_a_run_waits_for_a_restarted_mongod(tmp_path):
    trace = runs.Trace(tmp_path / "copy-trace")
    trace.tell("dawdle")
    with services.Mongod(tmp_path / "db") as server, running(tmp_path, 8, db=server.url) as run:
        until(lambda: len(trace.calls()) > 10)
        server.kill()
        assert "does not answer" in next(line for line in run.stderr if "MongoDB" in line)
        server.start()
        succeeds(run)
    assert unbroken(tmp_path)


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", disk], capture_output=True
    ).returncode:
        pytest.skip("only root can mount a small disk")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@slow
@pytest.mark.parametrize("workers", [0, 2])
def test_a_full_disk_is_a_clear_error_and_then_a_resume(tmp_path, small_disk, db, workers):
    noise = np.random.default_rng(0).integers(0, 256, (128, 256, 256), np.uint8)
    vp.run(source := vp.convert(noise, tmp_path / "noise.zarr"), **QUIET)
    trace = runs.Trace(tmp_path / "trace")
    copied = vp.map_blocks(source.path, small_disk / "copy.zarr", fn=trace, block=64)
    with pytest.raises(vp.RunFailed, match="the disk is full"):
        vp.run(copied, workers=workers, db=db, progress=False)
    subprocess.run(["mount", "-o", "remount,size=64m", small_disk], check=True)
    assert 0 < vp.run(copied, db=db, **QUIET).computed < 32
    assert np.array_equal(copied.read(), noise)


@slow
def test_blocks_that_each_fail_once_do_not_stop_the_stage(tmp_path):
    copied, trace = copy(tmp_path, 8)
    for cell in np.ndindex(4, 4, 4):
        trace.tell("once-raise", "_".join(str(8 * at) for at in cell))
    vp.run(copied, workers=1, progress=False)
    assert np.array_equal(copied.read(), IMAGE)
