"""Tasks that were written for daisy, run by volproc. The reference is daisy itself."""

import json
import os
import sys
import tempfile
from pathlib import Path

import daisy
import numpy as np
import pytest
import zarr
from daisy import Roi
from funlib.persistence import open_ds, prepare_ds
from hypothesis import assume, given
from hypothesis import strategies as st

import volproc as vp
from tests import runs
from tests.properties import examples
from tests.runs import IMAGE, QUIET, THRESHOLD

pytestmark = pytest.mark.filterwarnings("ignore:Task\\(")  # daisy advises against check functions
ROW = Roi((0, 0), (1, 8))


@pytest.fixture(autouse=True)
def no_daisy_logs():
    daisy.logging.set_log_basedir(None)


def run_in_daisy(task):
    assert daisy.run_blockwise([task], multiprocessing=False, progress=False, summary=False)


class Log:
    """A process function that notes its blocks in a file, and fails on the row that the file `fail` names."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def __call__(self, block):
        if (self.folder / f"fail-{block.write_roi.begin[0]}").exists():
            raise ValueError("no good")
        with open(self.folder / "log", "a") as file:
            file.write(json.dumps([*block.block_id, str(block.read_roi), str(block.write_roi)]) + "\n")

    def take(self):
        (path := self.folder / "log").touch()
        lines = path.read_text().splitlines()
        path.unlink()
        return [tuple(json.loads(line)) for line in lines]


def rows(function, name="rows", **options):
    return daisy.Task(name, Roi((0, 0), (4, 8)), ROW, ROW, function, **options)


axes = st.tuples(*(st.integers(*bounds) for bounds in [(-9, 9), (1, 14), (-5, 5), (3, 6), (0, 7), (0, 7)]))


@examples(8)
@given(
    st.lists(axes, min_size=1, max_size=2), st.sampled_from(["valid", "overhang", "shrink"]), st.booleans()
)
def test_the_blocks_and_their_order_are_those_of_daisy(axes, fit, conflict):
    begin, length, write_begin, size, before, after = map(daisy.Coordinate, zip(*axes, strict=True))
    assume(fit != "valid" or all(np.greater_equal(length, size)))
    total = Roi(begin, length).grow(before, after)
    write = Roi(write_begin, size)
    read = write.grow(before, after)
    with tempfile.TemporaryDirectory() as folder:
        log = Log(folder)
        task = daisy.Task("task", total, read, write, log, fit=fit, read_write_conflict=conflict)
        run_in_daisy(task)
        expected = log.take()
        vp.run(vp.from_daisy(task, f"{folder}/record"), **QUIET)
        found = log.take()
    assert sorted(found) == sorted(expected)
    order = [entry[:2] for entry in found]
    graph = daisy.BlockwiseDependencyGraph("task", read, write, conflict, fit, total)
    for block, earlier in graph.enumerate_all_dependencies():
        assert all(order.index(each.block_id) < order.index(block.block_id) for each in earlier)


def in_place_tasks(path):
    """Two tasks on one array of 4 nm voxels. The result of the second depends on the order of its blocks."""
    array = prepare_ds(path, (12, 12), offset=(40, -8), voxel_size=(4, 4), chunk_shape=(4, 4), dtype="uint32")
    write = Roi((0, 0), (16, 16))

    def number(block):
        array[block.write_roi] = block.block_id[1]

    def add_up(block):
        array[block.write_roi] = array.to_ndarray(block.read_roi, fill_value=0).sum() % 1000

    first = daisy.Task("number", array.roi, write, write, number)
    return daisy.Task("add up", array.roi.grow(4, 4), write.grow(4, 4), write, add_up, upstream_tasks=[first])


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_conflicts_and_upstream_tasks_give_the_result_of_daisy(tmp_path, workers):
    run_in_daisy(in_place_tasks(tmp_path / "daisy.zarr"))
    result = vp.from_daisy(in_place_tasks(tmp_path / "ours.zarr"), tmp_path / "record")
    assert [(stage.name, stage.blocks) for stage in vp.plan(result).stages] == [("number", 9), ("add up", 9)]
    report = vp.run(result, workers=workers, progress=False)
    assert [(stage.name, stage.done) for stage in report.stages] == [("number", 9), ("add up", 9)]
    assert np.array_equal(open_ds(tmp_path / "ours.zarr")[:], open_ds(tmp_path / "daisy.zarr")[:])


def test_checked_and_masked_blocks_are_skipped(tmp_path):
    log = Log(tmp_path)
    task = rows(
        log,
        check_function=lambda block: [False, True][block.write_roi.begin[0]],
        skip_mask=[[0], [0], [1], [0]],
    )
    run_in_daisy(task)
    expected = log.take()
    vp.run(vp.from_daisy(task, tmp_path / "record"), **QUIET)
    assert log.take() == expected and len(expected) == 2  # on the last row, the check raises


def test_a_pipeline_runs_in_the_order_of_its_edges(tmp_path):
    log = Log(tmp_path)
    a, b, c = (rows(log, name) for name in "abc")
    vp.run(vp.from_daisy(daisy.Pipeline([a, b, c], [(c, b), (b, a)]), tmp_path / "record"), **QUIET)
    assert "".join(entry[0] for entry in log.take()) == "ccccbbbbaaaa"


def test_a_failed_task_resumes(tmp_path, db):
    log = Log(tmp_path)
    (tmp_path / "fail-2").touch()
    with pytest.raises(vp.RunFailed, match=r"1 of 4 blocks of rows failed(.|\n)*write ROI \[2:3, 0:8\]"):
        vp.run(vp.from_daisy(rows(log), tmp_path / "record"), db=db, retries=0, **QUIET)
    assert runs.done(tmp_path / "record", db) == len(log.take()) == 3
    (tmp_path / "fail-2").unlink()
    assert vp.run(vp.from_daisy(rows(log), tmp_path / "record"), db=db, **QUIET).computed == 1
    assert len(log.take()) == 1


def test_a_block_that_is_marked_as_failed_fails(tmp_path):
    def give_up(block):
        block.status = daisy.BlockStatus.FAILED

    with pytest.raises(vp.RunFailed, match="FAILED"):
        vp.run(vp.from_daisy(rows(give_up), tmp_path / "record"), retries=0, **QUIET)


def between_operations(folder, offset=0):
    """A task that reads a result of volproc and fills an array, and that array as a volume."""
    inverted = vp.map_blocks(IMAGE, folder / "inverted.zarr", fn=np.invert)
    path = folder / "data.zarr" / "back" / "s0"
    if not path.exists():
        prepare_ds(path, IMAGE.shape, chunk_shape=(16, 32, 32), dtype="uint8")
    back = open_ds(path, "r+")

    def invert(block):
        back[block.write_roi] = np.invert(inverted[block.read_roi.to_slices()]) + offset

    half = Roi((0, 0, 0), (16, 32, 32))
    result = vp.from_daisy(
        daisy.Task("invert", back.roi, half, half, invert), folder / "record", inputs=[inverted]
    )
    return vp.open(path, after=result)


def cells_in(volume, folder):
    return vp.segment(volume, folder / "cells.zarr", model=vp.Threshold(THRESHOLD))


def test_operations_wait_for_a_task_and_notice_its_changes(tmp_path):
    filled = between_operations(tmp_path)
    with pytest.raises(vp.InputError, match="not been computed"):
        filled.read()
    vp.run(cells := cells_in(filled, tmp_path), **QUIET)
    assert np.array_equal(cells.read(), runs.components()) and np.array_equal(filled.read(), IMAGE)
    assert vp.run(cells_in(between_operations(tmp_path), tmp_path), **QUIET).computed == 0

    changed = cells_in(between_operations(tmp_path, offset=1), tmp_path)
    with pytest.raises(vp.StaleOutput, match="offset"):
        vp.run(changed, **QUIET)
    vp.run(changed, on_change="redo", **QUIET)
    assert np.array_equal(changed.read(), runs.components(IMAGE + 1))

    zarr.open_array(filled.path)[0] = 7
    with pytest.raises(vp.StaleOutput):
        vp.run(cells_in(between_operations(tmp_path, offset=1), tmp_path), **QUIET)


def test_levels_are_added_to_an_array_once_it_is_filled(tmp_path):
    vp.run(vp.pyramid(between_operations(tmp_path), factors=[2], method="max"), **QUIET)
    expected = IMAGE.reshape(16, 2, 16, 2, 16, 2).max(axis=(1, 3, 5))
    assert np.array_equal(vp.open(tmp_path / "data.zarr/back/s1").read(), expected)
    assert vp.run(vp.pyramid(between_operations(tmp_path), factors=[2], method="max"), **QUIET).computed == 0


SCRIPT = f"""
import daisy, volproc as vp
from funlib.persistence import open_ds
raw = vp.open("raw.zarr").to_funlib()
back = open_ds("back.zarr", "r+")

def copy(block):
    back[block.write_roi] = raw[block.read_roi]

half = daisy.Roi((0, 0, 0), (16, 32, 32))
filled = vp.open("back.zarr", after=vp.from_daisy(daisy.Task("copy", back.roi, half, half, copy), "record"))
report = vp.run(vp.segment(filled, "cells.zarr", model=vp.Threshold({THRESHOLD})), workers=2)
open("computed", "a").write(f"{{report.computed > 0}} ")
"""


@pytest.mark.slow
def test_a_script_with_funlib_arrays_runs_on_workers_only_once(tmp_path):
    vp.run(vp.convert(IMAGE, tmp_path / "raw.zarr"), **QUIET)
    prepare_ds(tmp_path / "back.zarr", IMAGE.shape, chunk_shape=(16, 32, 32), dtype="uint8")
    (tmp_path / "script.py").write_text(SCRIPT)
    for _ in range(2):
        with runs.started(sys.executable, "script.py", cwd=tmp_path) as script:
            runs.succeeds(script)
    assert (tmp_path / "computed").read_text() == "True False "
    assert np.array_equal(vp.open(tmp_path / "cells.zarr").read(), runs.components())
    status = json.loads(runs.volproc("status", tmp_path / "record", "--json").stdout)
    assert status["complete"] and [(stage["name"], stage["done"]) for stage in status["stages"]] == [
        ("copy", 2)
    ]


@pytest.mark.slow
def test_a_gpu_worker_serves_all_levels_of_a_task(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4")

    def note_worker(block):
        (tmp_path / f"worker {os.getpid()} on {os.environ['CUDA_VISIBLE_DEVICES']}").touch()

    total, read = Roi((-2, 0), (8, 8)), Roi((-2, 0), (5, 8))
    task = daisy.Task("rows", total, read, ROW, note_worker, requires={"gpu": 1})
    assert vp.run(vp.from_daisy(task, tmp_path / "record"), workers={"gpu": 1}, progress=False).computed == 4
    assert len(list(tmp_path.glob("worker * on 4"))) == 1


def test_overwriting_runs_again_and_deletes_nothing(tmp_path):
    log = Log(tmp_path)
    result = vp.from_daisy(rows(log), tmp_path / "record")
    vp.run(result, **QUIET)
    zarr.create_array(tmp_path / "record/s0", data=IMAGE)
    vp.run(result, overwrite=True, **QUIET)
    assert len(log.take()) == 8
    assert np.array_equal(zarr.open_array(tmp_path / "record/s0")[:], IMAGE)
    with pytest.raises(vp.InputError, match="new folder"):
        vp.from_daisy(rows(log), tmp_path / "record/s0")


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (rows(lambda: None), "spawns workers.*acquire_block"),
        (rows(None), "spawns workers"),
        (rows(lambda block, config: None), "config"),
        ([rows(abs), rows(abs)], "two tasks"),
        ([rows(abs), 3], "daisy.Task"),
        ("task", "daisy.Task"),
        ([], "at least one"),
        (daisy.Task("t", ROW, ROW * 2, ROW * 2, abs), "no block"),
    ],
)
def test_tasks_that_cannot_run_are_refused(tmp_path, task, message):
    with pytest.raises(vp.InputError, match=message):
        vp.from_daisy(task, tmp_path / "record")


def test_after_needs_a_result_and_a_stored_array(tmp_path):
    with pytest.raises(vp.InputError, match="from_daisy"):
        vp.open(IMAGE, after=rows(abs))
    with pytest.raises(vp.InputError, match="stored array"):
        vp.open(IMAGE, after=vp.from_daisy(rows(abs), tmp_path / "record"))
