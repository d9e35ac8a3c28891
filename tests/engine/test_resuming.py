import json
import shutil
import sys

import numpy as np
import pytest

import volproc as vp
from tests import runs
from tests.runs import IMAGE, QUIET, chain, components, copy, volproc
from volproc.engine.workfolder import settings
from volproc.engine.workfolder.clean import clean


def interrupted(folder, job=copy, **options):
    """A job with 7 of its first 8 blocks done."""
    result, trace = job(folder)
    trace.tell("raise", "16_0_16")
    with pytest.raises(vp.RunFailed):
        vp.run(result, **QUIET, **options)
    trace.untell("raise", "16_0_16")
    trace.forget()
    return job(folder)


def test_only_unfinished_blocks_are_computed(tmp_path, db):
    cells, trace = interrupted(tmp_path, chain, db=db)
    with pytest.raises(vp.InputError, match="unfinished"):
        cells.read()
    assert vp.plan(cells, db=db).stages[0].done == 7
    vp.run(cells, db=db, **QUIET)
    assert trace.corners() == ["16_0_16"]
    assert np.array_equal(cells.read(), components())


def test_a_finished_run_does_nothing_and_writes_nothing(tmp_path):
    vp.run(chain(tmp_path)[0], **QUIET)
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    cells = chain(tmp_path)[0]
    assert vp.run(cells, workers=2, progress=False).computed == 0
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before
    assert np.array_equal(cells.read(), components())


def test_a_deleted_output_takes_its_progress_with_it(tmp_path, db):
    copied, trace = interrupted(tmp_path, db=db)
    shutil.rmtree(copied.path)
    vp.run(copied, db=db, **QUIET)
    assert len(trace.corners()) == 8 and np.array_equal(copied.read(), IMAGE)


@pytest.mark.parametrize("lost", ["", "ledger.sqlite", "stages"])
def test_a_lost_work_folder_means_starting_over(tmp_path, lost):
    copied, trace = interrupted(tmp_path)
    gone = tmp_path / "copy.zarr.volproc" / lost
    shutil.rmtree(gone) if gone.is_dir() else gone.unlink()
    vp.run(copied, **QUIET)
    assert len(trace.corners()) == 8 and np.array_equal(copied.read(), IMAGE)


def test_a_truncated_chunk_of_an_unfinished_block_is_rewritten(tmp_path):
    copied, _ = interrupted(tmp_path)
    chunks = tmp_path / "copy.zarr/s0/c"
    (chunks / "1/0/1").write_bytes((chunks / "0/0/0").read_bytes()[:20])
    vp.run(copied, **QUIET)
    assert np.array_equal(copied.read(), IMAGE)


def test_a_changed_recipe_is_refused_with_the_difference(tmp_path):
    def job(**changes):
        options = {"source": IMAGE, "fn": lambda x, by: x // by, "kwargs": {"by": 2}, "block": 16} | changes
        return vp.map_blocks(options.pop("source"), tmp_path / "out.zarr", **options)

    vp.run(job(), **QUIET)
    for changes, named in [
        ({"kwargs": {"by": 3}}, "2 -> 3"),
        ({"fn": lambda x, by: x % by}, "code"),
        ({"source": IMAGE[::-1]}, "source"),
        ({"mask": np.ones((2, 2, 2), bool)}, "mask"),
        ({"block": 8}, "block"),
    ]:
        with pytest.raises(vp.StaleOutput, match=named):
            vp.run(job(**changes), **QUIET)
        with pytest.raises(vp.StaleOutput):
            job(**changes).read()
    assert np.array_equal(job().read(), IMAGE // 2)


def test_a_widened_mask_is_refused_by_name(tmp_path):
    vp.run(copy(tmp_path, mask=np.array([[[1]], [[0]]], bool))[0], **QUIET)
    with pytest.raises(vp.StaleOutput, match="mask"):
        vp.run(copy(tmp_path, mask=np.array([[[1]], [[1]]], bool))[0], **QUIET)


def test_redo_reaches_all_that_follows_from_a_change(tmp_path, db):
    def job(by):
        scaled = vp.map_blocks(IMAGE, tmp_path / "a.zarr", fn=lambda x: x // by, block=16)
        return copy(tmp_path, source=scaled)[0]

    vp.run(job(2), db=db, **QUIET)
    vp.run(job(3), db=db, on_change="redo", **QUIET)
    assert np.array_equal(job(3).read(), IMAGE // 3)


def test_keep_accepts_the_old_blocks_and_records_it(tmp_path):
    _, trace = interrupted(tmp_path)
    changed = vp.map_blocks(IMAGE, tmp_path / "copy.zarr", fn=np.zeros_like, block=16)
    with pytest.raises(vp.StaleOutput, match="cannot be kept"):
        vp.run(vp.map_blocks(IMAGE, changed.path, fn=trace, block=8), on_change="keep", **QUIET)
    vp.run(changed, on_change="keep", **QUIET)
    expected = IMAGE.copy()
    expected[16:, :16, 16:] = 0
    assert np.array_equal(changed.read(), expected)
    assert changed.operation.read_manifest(None).kept


def test_a_function_that_never_worked_can_be_mended_without_ceremony(tmp_path):
    with pytest.raises(vp.RunFailed):
        vp.run(vp.map_blocks(IMAGE, tmp_path / "out.zarr", fn=lambda x: x.nope), **QUIET)
    vp.run(mended := vp.map_blocks(IMAGE, tmp_path / "out.zarr", fn=lambda x: x), **QUIET)
    assert np.array_equal(mended.read(), IMAGE)


def test_overwrite_replaces_the_named_result_and_keeps_sound_inputs(tmp_path):
    cells, trace = chain(tmp_path)
    vp.run(cells, **QUIET)
    trace.forget()
    assert vp.run(cells, overwrite=True, **QUIET).computed == 25
    assert not trace.corners() and np.array_equal(cells.read(), components())


def test_what_volproc_did_not_make_is_not_replaced_unasked(tmp_path):
    import zarr

    zarr.create_array(tmp_path / "copy.zarr", data=np.arange(4))
    with pytest.raises(vp.InputError, match="overwrite"):
        vp.run(copy(tmp_path)[0], **QUIET)
    assert zarr.open_array(tmp_path / "copy.zarr")[3] == 3


def test_an_output_and_its_work_folder_can_be_moved(tmp_path):
    _, trace = interrupted(tmp_path)
    for name in ("copy.zarr", "copy.zarr.volproc"):
        (tmp_path / name).rename(tmp_path / name.replace("copy", "moved"))
    assert "has been moved" in volproc("resume", tmp_path / "moved.zarr").stderr
    vp.run(moved := vp.map_blocks(IMAGE, tmp_path / "moved.zarr", fn=trace, block=16), **QUIET)
    assert trace.corners() == ["16_0_16"] and np.array_equal(moved.read(), IMAGE)


def test_the_output_remembers_its_workdir(tmp_path):
    copied, trace = interrupted(tmp_path, workdir=tmp_path / "work")
    vp.run(copied, **QUIET)
    assert trace.corners() == ["16_0_16"] and not (tmp_path / "copy.zarr.volproc").exists()


@pytest.mark.mongo
@pytest.mark.parametrize("backwards", [False, True])
def test_progress_follows_a_change_of_database(tmp_path, mongod, backwards, caplog):
    old, new = (mongod.url, None) if backwards else (None, mongod.url)
    cells, trace = interrupted(tmp_path, chain, db=old)
    vp.run(cells, db=new, **QUIET)
    assert "is in the database" in caplog.text and trace.corners() == ["16_0_16"]
    assert np.array_equal(cells.read(), components())


@pytest.mark.mongo
def test_a_copy_does_not_take_the_original_s_blocks_for_its_own(tmp_path, mongod):
    copied, trace = interrupted(tmp_path, db=mongod.url)
    for name in ("copy.zarr", "copy.zarr.volproc"):
        shutil.copytree(tmp_path / name, tmp_path / name.replace("copy", "twin"))
    vp.run(copied, db=mongod.url, **QUIET)
    twin = vp.map_blocks(IMAGE, tmp_path / "twin.zarr", fn=trace, block=16)
    with pytest.raises(vp.InputError, match="a copy of the output"):
        vp.run(twin, db=mongod.url, **QUIET)
    vp.run(twin, db=mongod.url, overwrite=True, **QUIET)
    assert np.array_equal(twin.read(), IMAGE)


def test_resume_needs_no_script(tmp_path):
    cells, trace = interrupted(tmp_path, chain)
    ended = volproc("resume", cells.path, cwd="/")
    assert ended.returncode == 0, ended.stderr
    assert trace.corners() == ["16_0_16"] and np.array_equal(cells.read(), components())


def test_clean_leaves_the_output_and_refuses_an_unfinished_one(tmp_path, db):
    cells, _ = interrupted(tmp_path, chain, db=db)
    with pytest.raises(vp.InputError, match="unfinished"):
        clean(cells.path)
    vp.run(cells, db=db, **QUIET)
    record = cells.operation.manifest
    clean(cells.path)
    left = {path.name for path in (tmp_path / "cells.zarr.volproc").iterdir()}
    assert left == {"lock", "plan.json", "plan.pickle", "summary.json"}
    assert vp.run(cells, **QUIET).computed == 0 and np.array_equal(cells.read(), components())
    if db:
        import pymongo

        with pymongo.MongoClient(db) as client:
            assert not client.volproc.volproc_blocks.count_documents({"output": record.id})


def test_redo_after_clean_computes_what_is_gone(tmp_path):
    def job(size):
        return vp.segment(
            IMAGE, tmp_path / "s.zarr", model=vp.Threshold(runs.THRESHOLD), block=16, min_size=size
        )

    vp.run(job(10), **QUIET)
    clean(tmp_path / "s.zarr")
    vp.run(job(0), on_change="redo", **QUIET)
    assert np.array_equal(job(0).read(), components())


def test_resume_repeats_a_command_but_not_its_overwrite(tmp_path):
    vp.run(vp.convert(IMAGE, tmp_path / "raw.zarr", storage=vp.Storage(chunks=16)), **QUIET)
    chunk = tmp_path / "raw.zarr/s0/c/1/0/1"
    whole, words = chunk.read_bytes(), ["raw.zarr", "cells.zarr", "--model=threshold", "--block", 16]
    chunk.write_bytes(whole[:20])
    failed = volproc("segment", *words, "--threshold", 135, "--overwrite", "--workers", 0, cwd=tmp_path)
    assert failed.returncode == 1 and "raw.zarr" in failed.stderr
    chunk.write_bytes(whole)
    (tmp_path / "cells.zarr.volproc/plan.pickle").write_bytes(b"as another release wrote it")
    ended = volproc("resume", tmp_path / "cells.zarr")
    assert ended.returncode == 0, ended.stderr
    assert np.array_equal(vp.open(tmp_path / "cells.zarr").read(), components())


def test_workers_are_remembered_as_they_were_given():
    workers = {"cpu": vp.Local(np.int64(2), gpus=[0]), "gpu": vp.Slurm(2, gpus=1, setup=["a"], extra="-x")}
    assert settings.from_json(json.loads(json.dumps(settings.to_json(workers)))) == workers


@pytest.mark.parametrize("format", ["ome-zarr-0.5", "ome-zarr-0.4", "zarr", "n5"])
def test_a_result_and_its_path_are_the_same_input(tmp_path, format):
    source = vp.open(IMAGE, voxel_size=(0.7, 0.325, 0.325), translation=(0.1, -3.3, 0), unit="um")
    first = vp.convert(source, tmp_path / "first", storage=vp.Storage(format=format))
    vp.run(copy(tmp_path, source=first)[0], **QUIET)
    assert vp.run(copy(tmp_path, source=first.path)[0], **QUIET).computed == 0
    with pytest.raises(vp.StaleOutput):
        vp.run(copy(tmp_path, source=vp.open(first.path, axes="xyz"))[0], **QUIET)


def test_a_calibration_mended_by_hand_makes_later_results_stale(tmp_path):
    vp.run(first := vp.convert(vp.open(IMAGE, voxel_size=0.25, unit="um"), tmp_path / "a.zarr"), **QUIET)
    vp.run(copy(tmp_path, source=first.path)[0], **QUIET)
    (file := tmp_path / "a.zarr/zarr.json").write_text(file.read_text().replace("0.25", "0.5"))
    with pytest.raises(vp.StaleOutput, match="voxel_size"):
        vp.run(copy(tmp_path, source=first.path)[0], **QUIET)


def test_a_link_to_an_output_shares_its_progress(tmp_path):
    copied, trace = interrupted(tmp_path)
    (tmp_path / "link.zarr").symlink_to(copied.path)
    vp.run(vp.map_blocks(IMAGE, tmp_path / "link.zarr", fn=trace, block=16), **QUIET)
    assert trace.corners() == ["16_0_16"] and np.array_equal(copied.read(), IMAGE)


def test_an_older_copy_of_an_output_does_not_pass_for_the_newer(tmp_path):
    copied, _ = interrupted(tmp_path)
    shutil.copytree(copied.path, tmp_path / "backup")
    vp.run(copied, **QUIET)
    shutil.rmtree(copied.path)
    (tmp_path / "backup").rename(copied.path)
    vp.run(copied, **QUIET)
    assert np.array_equal(copied.read(), IMAGE)


def test_an_input_that_changes_during_the_run_is_noticed(tmp_path):
    import zarr

    source = zarr.create_array(path := tmp_path / "raw.zarr", data=IMAGE)

    def meddle(image):
        source[...] = 7
        return image

    with pytest.raises(vp.StaleOutput, match="changed while"):
        vp.run(vp.map_blocks(path, tmp_path / "out.zarr", fn=meddle, block=16, version=1), **QUIET)


@pytest.mark.slow
def test_resume_and_workers_take_the_code_that_scripts_have(tmp_path):
    (tmp_path / "lazy.py").write_text("M = None\ndef one():\n    global M\n    M = M or 1\n    return M\n")
    (tmp_path / "script.py").write_text(
        "import dataclasses, functools, os, lazy, numpy as np, volproc as vp\n"
        "@functools.lru_cache\n"
        "def load(): return lazy.one()\n"
        "@dataclasses.dataclass\n"
        "class Add:\n"
        "    k: int\n"
        "    @functools.cached_property\n"
        "    def twice(self): return 2 * self.k\n"
        "    def __call__(self, x, crop):\n"
        "        assert crop[0].start or os.path.exists('mended')\n"
        "        return x + self.twice + load()\n"
        "load()\n"
        "vp.run(vp.map_blocks(np.zeros((8, 4), 'u1'), 'out.zarr', fn=Add(2), block=4), workers=1)\n"
    )
    with runs.started(sys.executable, "script.py", cwd=tmp_path) as script:
        assert "1 of 2 blocks" in script.communicate()[1]
    (tmp_path / "mended").touch()
    ended = volproc("resume", tmp_path / "out.zarr")
    assert ended.returncode == 0, ended.stderr
    assert (vp.open(tmp_path / "out.zarr").read() == 5).all()
