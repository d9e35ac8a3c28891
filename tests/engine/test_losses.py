"""Ledgers, outputs and chunks that are lost between runs or during one."""

import contextlib
import os
import shutil
import sqlite3
import subprocess
from pathlib import Path

import numpy as np
import pytest

import volproc as vp
from tests import runs, services
from tests.engine.test_faults import small_disk  # noqa: F401
from tests.engine.test_resuming import interrupted
from tests.runs import IMAGE, QUIET, chain, components, copy, until, volproc
from tests.storage.test_remote import bucket, s3  # noqa: F401
from volproc.engine.driver.progress import Progress

slow = pytest.mark.slow
STAGES = ["predict", "faces", "agglomerate", "relabel"]
# Each format, with the path of the files of the first row of blocks.
STORAGES = {
    "zarr3": (vp.Storage(chunks=8), "s0/c/0"),
    "shards": (vp.Storage(chunks=8, shards=16), "s0/c/0"),
    "zarr2": (vp.Storage("ome-zarr-0.4"), "s0/0"),
    "n5": (vp.Storage("n5", chunks=8), "s0/0"),
    "bare": (vp.Storage("zarr"), "c/0"),
}


@pytest.fixture
def during(monkeypatch):
    """Have something happen once, as soon as a stage has finished `blocks` of its blocks."""

    def arrange(stage, event, blocks=1):
        events = [event]

        def update(_, phase):
            if events and any(each.stage.name == stage and each.done >= blocks for each in phase):
                events.pop()()

        monkeypatch.setattr(Progress, "update", update)

    return arrange


def cells(folder):
    return vp.segment(IMAGE, folder / "cells.zarr", model=vp.Threshold(runs.THRESHOLD), block=16)


def first_stage(result):
    return vp.plan(result).stages[0].name


@pytest.mark.parametrize("name", STORAGES)
def test_blocks_whose_chunks_were_deleted_are_computed_again(tmp_path, db, name, caplog):
    storage, files = STORAGES[name]
    copied, trace = interrupted(tmp_path, lambda folder: copy(folder, storage=storage), db=db)
    shutil.rmtree(Path(copied.path, files))
    vp.run(copied, db=db, **QUIET)
    assert "chunks of 4 finished blocks are gone" in caplog.text
    assert len(trace.corners()) == 5 and np.array_equal(copied.read(), IMAGE)


@pytest.mark.parametrize("name", STORAGES)
def test_chunks_of_zeros_are_not_taken_for_lost(tmp_path, name):
    sparse = np.zeros((2, 2, 30, 27, 21), np.float32)
    sparse[1, 0, 29, 26, 20] = 1
    sparse[0, 1, 3, 20, 5] = np.nan
    sparse[0, 0, :16] = -0.0
    source = vp.open(sparse, axes="tczyx")

    def job(folder):
        return copy(folder, source=source, storage=STORAGES[name][0])

    copied, trace = interrupted(tmp_path, job)
    vp.run(copied, **QUIET)
    assert trace.corners() == ["16_0_16"] * 2
    np.testing.assert_array_equal(copied.read(), sparse)


def test_a_deleted_level_is_made_again(tmp_path):
    copied, _ = interrupted(tmp_path)
    shutil.rmtree(tmp_path / "copy.zarr/s0")
    assert vp.run(copied, **QUIET).computed == 8
    assert np.array_equal(copied.read(), IMAGE)


@pytest.mark.parametrize("lost", ["s0/c", "s1/c", "s2/c", "s1"])
def test_a_pyramid_that_loses_chunks_during_the_run_is_not_complete(tmp_path, during, lost):
    vp.run(whole := vp.pyramid(IMAGE, tmp_path / "whole.zarr", factors=[2, 2]), **QUIET)
    pyramid = vp.pyramid(IMAGE, tmp_path / "p.zarr", factors=[2, 2], block=16, storage=vp.Storage(chunks=4))
    last = vp.plan(pyramid).stages[-1].name
    during(last, lambda: shutil.rmtree(tmp_path / "p.zarr" / lost))
    with pytest.raises(vp.RunFailed, match="gone"):
        vp.run(pyramid, **QUIET)
    vp.run(pyramid, **QUIET)
    for level in range(3):
        assert np.array_equal(vp.open(pyramid, level=level).read(), vp.open(whole, level=level).read())


def test_levels_added_in_place_are_checked_too(tmp_path, during):
    vp.run(whole := vp.pyramid(IMAGE, tmp_path / "whole.zarr", factors=[2]), **QUIET)
    vp.run(image := vp.convert(IMAGE, tmp_path / "image.zarr"), **QUIET)
    during("level 1", lambda: shutil.rmtree(tmp_path / "image.zarr/s1/c"))
    with pytest.raises(vp.RunFailed, match="gone"):
        vp.run(vp.pyramid(image.path, factors=[2]), **QUIET)
    vp.run(vp.pyramid(image.path, factors=[2]), **QUIET)
    assert np.array_equal(vp.open(image.path, level=1).read(), vp.open(whole, level=1).read())


def test_what_was_copied_from_a_lost_intermediate_is_copied_again(tmp_path, during):
    noise = np.random.default_rng(0).integers(1, 256, (64, 1024, 1024), np.uint8)
    planes = vp.convert(noise, tmp_path / "planes.zarr", storage=vp.Storage(chunks=(1, 1024, 1024)))
    vp.run(planes, **QUIET)
    cubes = vp.convert(planes.path, tmp_path / "cubes.zarr", block=(64, 256, 256))
    during("copy", lambda: shutil.rmtree(next(tmp_path.glob("cubes.zarr.volproc/stages/*/split.zarr/c"))))
    with pytest.raises(vp.RunFailed, match="gone from stage split"):
        vp.run(cubes, **QUIET)
    vp.run(cubes, **QUIET)
    assert np.array_equal(cubes.read(), noise)


def test_a_result_that_may_have_read_lost_chunks_is_stale(tmp_path, during):
    def job():
        return copy(tmp_path, name="second", source=copy(tmp_path)[0])[0]

    during(first_stage(job()), lambda: shutil.rmtree(tmp_path / "copy.zarr/s0/c"), blocks=4)
    with pytest.raises(vp.RunFailed, match="gone"):
        vp.run(job(), **QUIET)
    with pytest.raises(vp.StaleOutput, match="redo"):
        vp.run(job(), **QUIET)
    vp.run(second := job(), on_change="redo", **QUIET)
    assert np.array_equal(second.read(), IMAGE)


@slow
def test_a_large_stage_is_sampled_when_it_resumes(tmp_path):
    copied, _ = interrupted(tmp_path, lambda folder: copy(folder, block=2))
    shutil.rmtree(tmp_path / "copy.zarr/s0/c/3")
    assert vp.run(copied, **QUIET).computed == 16 * 16 + 1
    assert np.array_equal(copied.read(), IMAGE)


@slow
@pytest.mark.parametrize("few_blocks", [0, 100])
def test_chunks_that_a_bucket_lost_are_written_again(tmp_path, s3, bucket, monkeypatch, few_blocks):  # noqa: F811
    monkeypatch.setattr("volproc.engine.driver.outputs.lost_blocks._FEW_BLOCKS", few_blocks)

    def job(folder):
        trace = runs.Trace(folder / "trace")
        return vp.map_blocks(IMAGE, f"s3://{bucket}/copy.zarr", fn=trace, block=16), trace

    copied, trace = interrupted(tmp_path, job, workdir=tmp_path)
    s3.delete_object(Bucket=bucket, Key="copy.zarr/s0/c/0/1/0")
    vp.run(copied, workdir=tmp_path, **QUIET)
    assert trace.corners() == ["0_16_0", "16_0_16"] and np.array_equal(copied.read(), IMAGE)


@pytest.mark.parametrize("blocks", [1, 8])
@pytest.mark.parametrize("put_back", [False, True])
def test_an_output_that_is_renamed_stops_the_run(tmp_path, during, blocks, put_back):
    copied, _ = copy(tmp_path)
    during(first_stage(copied), lambda: os.rename(copied.path, tmp_path / "moved"), blocks)
    with pytest.raises(vp.RunFailed, match="moved, deleted or replaced"):
        vp.run(copied, **QUIET)
    assert not os.path.exists(copied.path)
    if put_back:
        os.rename(tmp_path / "moved", copied.path)
    assert (vp.run(copied, **QUIET).computed < 8) == put_back
    assert np.array_equal(copied.read(), IMAGE)


def test_another_image_in_place_of_the_output_is_not_marked_as_the_result(tmp_path, during):
    vp.run(other := vp.convert(IMAGE // 2, tmp_path / "other.zarr"), **QUIET)
    labels = cells(tmp_path)
    during("faces", lambda: (shutil.rmtree(labels.path), os.rename(other.path, labels.path)))
    with pytest.raises(vp.RunFailed, match="moved, deleted or replaced"):
        vp.run(labels, **QUIET)
    assert np.array_equal(vp.open(labels.path).read(), IMAGE // 2)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("swapped", [False, True])
def test_a_lost_sqlite_ledger_stops_the_run_and_the_next_starts_over(tmp_path, during, stage, swapped):
    ledger = tmp_path / "cells.zarr.volproc/ledger.sqlite"

    def swap():
        subprocess.run(["cp", ledger, tmp_path / "backup"], check=True)
        os.replace(tmp_path / "backup", ledger)

    during(stage, swap if swapped else ledger.unlink)
    with pytest.raises(vp.RunFailed, match="deleted or replaced during the run"):
        vp.run(cells(tmp_path), **QUIET)
    vp.run(labels := cells(tmp_path), **QUIET)
    assert np.array_equal(labels.read(), components())


@pytest.mark.parametrize("stage", STAGES[1:])
def test_a_ledger_that_is_set_back_gives_no_wrong_labels(tmp_path, during, stage):
    def set_back():
        with contextlib.closing(sqlite3.connect(tmp_path / "cells.zarr.volproc/ledger.sqlite")) as db, db:
            db.execute("DELETE FROM blocks WHERE stage NOT LIKE 'predict%' OR block > 3")

    during(stage, set_back)
    with pytest.raises(vp.RunFailed, match="deleted or replaced during the run"):
        vp.run(cells(tmp_path), **QUIET)
    vp.run(labels := cells(tmp_path), **QUIET)
    assert np.array_equal(labels.read(), components())


@pytest.mark.mongo
@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=slow)])
@pytest.mark.parametrize("stage", STAGES)
def test_an_emptied_mongodb_stops_the_run(tmp_path, mongod, during, stage, workers):
    import pymongo

    db = f"{mongod.url}_emptied"
    with pymongo.MongoClient(db) as client:
        during(stage, lambda: client.drop_database("volproc_emptied"))
        with pytest.raises(vp.RunFailed, match="deleted or replaced during the run"):
            vp.run(cells(tmp_path), db=db, workers=workers, progress=False)
    with pytest.raises(vp.InputError, match="overwrite=True"):
        vp.run(cells(tmp_path), db=db, **QUIET)
    vp.run(labels := cells(tmp_path), db=db, overwrite=True, **QUIET)
    assert np.array_equal(labels.read(), components())


@slow
@pytest.mark.mongo
def test_overwrite_gets_a_whole_graph_past_a_mongod_that_came_back_empty(tmp_path):
    labels, trace = chain(tmp_path)
    trace.tell("wait", "16_0_16")
    with services.Mongod(tmp_path / "db") as server:
        code = f"vp.run(runs.chain({str(tmp_path)!r})[0], workers=2, db={server.url!r})"
        with runs.driver(code) as run:
            until(lambda: runs.done(tmp_path / "copy.zarr", server.url))
            server.kill()
            shutil.rmtree(server.folder)
            server.start()
            assert "deleted or replaced during the run" in run.communicate(timeout=100)[1]
        trace.untell("wait", "16_0_16")
        vp.run(labels, db=server.url, overwrite=True, **QUIET)
    assert np.array_equal(labels.read(), components())


@pytest.mark.parametrize("name", ["copy", "cells"])
@pytest.mark.parametrize("sound_bytes", [0, 4096])
def test_overwrite_is_the_way_out_of_a_damaged_ledger(tmp_path, name, sound_bytes):
    labels, _ = interrupted(tmp_path, chain)
    ledger = tmp_path / f"{name}.zarr.volproc/ledger.sqlite"
    ledger.write_bytes(ledger.read_bytes()[:sound_bytes] + b"garbage!" * 4096)
    with pytest.raises(vp.InputError, match=r"damaged.*overwrite=True"):
        vp.run(labels, **QUIET)
    vp.run(labels, overwrite=True, **QUIET)
    assert np.array_equal(labels.read(), components())


@slow
def test_clean_frees_a_full_disk_as_the_message_advises(small_disk):  # noqa: F811
    vp.run(labels := cells(small_disk), **QUIET)
    (small_disk / "cells.zarr.volproc/lock").write_bytes(b"")  # so that not even its page comes free
    with contextlib.suppress(OSError):
        (small_disk / "filler").write_bytes(bytes(2**23))
    with pytest.raises(vp.RunFailed, match=r"the disk is full.*volproc clean"):
        vp.run(vp.convert(IMAGE, small_disk / "more.zarr"), **QUIET)
    cleaned = volproc("clean", labels.path)
    assert cleaned.returncode == 0, cleaned.stderr
    assert shutil.disk_usage(small_disk).free > 0 and not list(small_disk.glob("*.volproc/stages"))
    assert np.array_equal(labels.read(), components())
