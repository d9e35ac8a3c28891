import json
import os
import sys

import numpy as np
import pytest
from scipy import ndimage

import volproc as vp
from tests import runs
from tests.runs import IMAGE, QUIET, Trace, chain, components, copy, driver, succeeds, until
from volproc.engine.planning.resources import pools_for
from volproc.launch.local import cores
from volproc.ledger import Database


def test_a_linked_block_starts_early_but_never_before_what_it_reads(tmp_path):
    line = IMAGE[:8, :8].repeat(2, axis=2)
    first, before = copy(tmp_path, 8, "first", line)
    second, after = copy(tmp_path, 8, "second", first, halo=2)
    before.tell("wait", "0_0_56")

    def release(image, crop):
        after(image, crop)
        (before.folder / "wait-0_0_56").unlink(missing_ok=True)  # the stage before cannot end until now
        return image

    second = vp.map_blocks(first, second.path, fn=release, block=8, halo=2)
    vp.run(second, workers=2, progress=False)
    ended = {int(call["corner"].split("_")[2]): call["time"] for call in before.calls()}
    for call in after.calls():
        start = int(call["corner"].split("_")[2])
        assert all(
            call["began"] >= time
            for at, time in ended.items()
            if start - 8 < at < start + 12 - 2 * (not start)
        )
    assert min(call["began"] for call in after.calls()) < ended[56]
    assert np.array_equal(second.read(), line)


def test_workers_last_through_all_phases_and_share_the_cores(tmp_path, db, monkeypatch):
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)
    cells, trace = chain(tmp_path)
    again, later = copy(tmp_path, 8, "again", cells)
    report = vp.run(again, workers=2, db=db, progress=False)
    assert np.array_equal(again.read(), components()) and report.computed == 8 * 4 + 1 + 64
    calls = trace.calls() + later.calls()
    assert len({call["pid"] for call in calls}) <= 2 and os.getpid() not in {call["pid"] for call in calls}
    assert {call["OMP_NUM_THREADS"] for call in calls} == {str(max(cores() // 2, 1))}
    assert not list(here.iterdir())


def test_a_stage_sets_up_once_in_each_worker_and_cleans_up(tmp_path):
    class Smooth(vp.Stage):
        def setup(self):
            (tmp_path / f"up-{os.getpid()}").open("x").close()
            yield lambda block: block.write(
                self.outputs[0], block.trim(ndimage.maximum_filter(block.read(self.inputs[0]), 3))
            )
            (tmp_path / f"down-{os.getpid()}").touch()

    source = vp.open(IMAGE)
    stage = Smooth(inputs=[source], outputs=[source.like(tmp_path / "out.zarr")], block=8, halo=1)
    vp.run(stage, workers=2, progress=False)
    assert np.array_equal(stage.outputs[0].read(), ndimage.maximum_filter(IMAGE, 3))
    assert 1 <= len(list(tmp_path.glob("up-*"))) == len(list(tmp_path.glob("down-*"))) <= 2


def test_each_gpu_worker_sees_only_its_own_device_and_leaves_with_its_stage(tmp_path):
    on_gpu, trace = copy(tmp_path, 8, needs="gpu")
    trace.tell("dawdle")

    def later(image):
        pids = {call["pid"] for call in trace.calls()}
        assert not any(os.path.exists(f"/proc/{pid}") for pid in pids)
        return image

    result = vp.map_blocks(on_gpu, tmp_path / "out.zarr", fn=later, block=32)
    vp.run(result, workers=vp.Local(3, gpus=[4, 7]), retries=0, progress=False)
    seen = {(call["pid"], call["CUDA_VISIBLE_DEVICES"]) for call in trace.calls()}
    assert sorted(device for _, device in seen) == ["4", "7"]
    assert np.array_equal(result.read(), IMAGE)


def test_a_gpu_stage_with_no_gpu_is_refused_before_any_work(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(vp.InputError, match="needs a GPU"):
        vp.run(copy(tmp_path, needs="gpu")[0], workers=2)
    assert not list(tmp_path.glob("*.zarr*"))


def test_cpu_stages_do_not_take_the_gpus_of_a_scheduler(tmp_path, monkeypatch):
    monkeypatch.setattr(vp.Slurm, "check", lambda self: None)
    stages = [copy(tmp_path, needs=needs)[0].operation.stages()[0] for needs in ("cpu", "gpu")]
    pools = pools_for(vp.Slurm(4, gpus=1), stages, Database("mongodb://127.0.0.1/x"), "127.0.0.1").by_class
    assert pools == {"cpu": vp.Slurm(4), "gpu": vp.Slurm(4, gpus=1)}


def test_a_script_needs_no_main_guard_and_large_arrays_reach_workers(tmp_path):
    (tmp_path / "script.py").write_text(
        "import numpy as np, volproc as vp\n"
        "data, more = np.arange(2**20, dtype='f4').reshape(1024, 1024), 3\n"
        "out = vp.map_blocks(data, 'it\\'s $(a) \"b\" %j.zarr', fn=lambda x: x + more, block=512)\n"
        "vp.run(out, workers=1)\n"
        "assert (out.read() == data + 3).all()\n"
    )
    with runs.started(sys.executable, "script.py", cwd=tmp_path) as script:
        errors = succeeds(script)
    assert "map: 4/4 blocks" in errors and "computed 4 blocks" in errors and "\x1b" not in errors


def test_a_terminal_gets_a_bar_for_each_stage(tmp_path):
    import pty
    import subprocess

    ours, theirs = pty.openpty()
    code = (
        f"import volproc as vp; from tests import runs; vp.run(runs.chain({str(tmp_path)!r})[0], workers=1)"
    )
    env = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen([sys.executable, "-c", code], stderr=theirs, cwd=runs.ROOT, env=env):
        os.close(theirs)
        shown = b""
        with pytest.raises(OSError):  # the terminal's other end has closed
            while True:
                shown += os.read(ours, 9999)
    assert "━".encode() in shown and b"cells.zarr relabel" in shown and b"a second" in shown


def test_what_cannot_be_pickled_is_refused_but_runs_in_the_calling_process(tmp_path):
    import threading

    lock = threading.Lock()
    result = vp.map_blocks(IMAGE, tmp_path / "out.zarr", fn=lambda x: x if lock else None)
    with pytest.raises(vp.InputError, match="workers=0"):
        vp.run(result, workers=1)
    vp.run(result, **QUIET)
    assert np.array_equal(result.read(), IMAGE)


def external(tmp_path, **options):
    return driver(f"vp.run(runs.chain({str(tmp_path)!r})[0], workers=vp.External(), **{options!r})")


def test_a_worker_waits_for_its_run_and_follows_it_to_the_end(tmp_path, db):
    out = tmp_path / "cells.zarr"
    with runs.started(sys.executable, "-m", "volproc", "worker", out) as worker:
        with external(tmp_path, db=db, host="127.0.0.1") as run:
            assert "volproc worker" in succeeds(run)
        succeeds(worker)
    assert np.array_equal(vp.open(out).read(), components())
    assert runs.volproc("worker", out).returncode == 0


def test_a_worker_gives_up_on_a_run_that_never_begins(tmp_path):
    ended = runs.volproc("worker", tmp_path / "out.zarr", "--wait", 0.1)
    assert ended.returncode == 2 and "no run" in ended.stderr


@pytest.mark.slow
def test_a_worker_refuses_other_code_than_the_driver_s(tmp_path):
    (module := tmp_path / "mine.py").write_text("BY = 2\ndef halve(x):\n    return x // BY\n")
    job = "vp.map_blocks(runs.IMAGE, 'out.zarr', fn=mine.halve)"
    plan = tmp_path / "out.zarr.volproc/plan.json"
    with driver(f"import mine; vp.run({job}, workers=vp.External())", cwd=tmp_path) as run:
        until(plan.with_name("board.json").exists)
        module.write_text("BY = 30\ndef halve(x):\n    return x // BY\n")
        ended = runs.volproc("worker", tmp_path / "out.zarr")
        assert ended.returncode == 2 and "2 -> 30" in ended.stderr
        module.write_text("BY = 2  # a comment is no change\ndef halve(x):\n    return x // BY\n")
        plan.write_text(json.dumps(json.loads(ours := plan.read_text()) | {"volproc": "9.9"}))
        ended = runs.volproc("worker", tmp_path / "out.zarr")
        assert ended.returncode == 2 and "the driver has 9.9" in ended.stderr
        plan.write_text(ours)
        assert runs.volproc("worker", tmp_path / "out.zarr").returncode == 0
        succeeds(run)
    assert np.array_equal(vp.open(tmp_path / "out.zarr").read(), IMAGE // 2)


@pytest.mark.slow
def test_a_block_reported_done_without_a_ledger_row_does_not_count(tmp_path):
    from daisy import v2 as daisy

    board = tmp_path / "copy.zarr.volproc/board.json"
    with external(tmp_path) as run:
        posted = until(
            lambda: board.exists() and (found := json.loads(board.read_text()))["address"] and found
        )
        host, port = posted["address"]
        task = posted["tasks"][0]["id"]
        client = daisy.Client(daisy.Context(hostname=host, port=port, task_id=task, worker_id=-1, logdir=""))
        for _ in range(3):
            with client.acquire_block() as block:
                assert block is not None
        del client
        assert runs.volproc("worker", tmp_path / "cells.zarr").returncode == 0
        succeeds(run)
    assert len(Trace(tmp_path / "copy-trace").corners()) == 8
    assert np.array_equal(vp.open(tmp_path / "cells.zarr").read(), components())
