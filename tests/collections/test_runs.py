"""Runs of many images: failures, additions, resuming, and what they cost."""

import json
import os
import shutil
from collections import Counter

import h5py
import numpy as np
import pytest
import tifffile

import volproc as vp
from tests import runs
from tests.plates import THRESHOLD, labels_of, nuclei, small_plate, write_tiffs
from tests.runs import QUIET, volproc
from volproc.engine.status import status
from volproc.engine.workfolder.clean import clean

BLOCKS_OF_AN_IMAGE = 5  # predict, faces, agglomerate, relabel and measure


def job(folder, min_size=0):
    images = vp.open_images(folder / "raw")
    cells = vp.segment(images, folder / "cells", model=vp.Threshold(THRESHOLD), min_size=min_size)
    return vp.measure(cells, folder / "cells.csv", intensity=images)


def counts(table):
    return table.read().groupby("image").size().to_dict()


def cut_short(file):
    file.write_bytes(file.read_bytes()[:1000])


def garble(file):
    """Leave the header whole, so that the image opens and its block fails."""
    tifffile.imwrite(file, nuclei(1), compression="zlib")
    with tifffile.TiffFile(file) as tiff:
        offset = tiff.pages[0].dataoffsets[0]
    with open(file, "r+b") as stream:
        stream.seek(offset)
        stream.write(bytes(64))


@pytest.mark.parametrize("damage", [cut_short, garble])
def test_a_bad_image_stops_no_other_and_is_computed_alone_once_mended(tmp_path, db, damage):
    images = write_tiffs(tmp_path / "raw", {"a": 1, "b": 2, "c": 3})
    damage(tmp_path / "raw/b.tif")
    for _ in range(2):
        with pytest.raises(vp.RunFailed, match=r"1 image failed.*\n  b: .*b\.tif"):
            vp.run(job(tmp_path), db=db, **QUIET)
    assert np.array_equal(vp.open(tmp_path / "cells/c.ome.zarr").read(), labels_of(images["c"]))
    assert not (tmp_path / "cells.csv").exists()
    found = status(tmp_path / "cells", db)
    assert not found.complete and list(found.failed_images) == ["b"]
    assert found.findings == ["2 of 3 images are complete", "4 objects"]

    write_tiffs(tmp_path / "raw", {"b": 2})
    assert vp.run(table := job(tmp_path), db=db, **QUIET).computed == BLOCKS_OF_AN_IMAGE
    assert counts(table) == {"a": 1, "b": 2, "c": 3}
    assert status(tmp_path / "cells", db).complete


def test_an_added_image_is_computed_alone_and_an_edited_one_needs_redo(tmp_path):
    write_tiffs(tmp_path / "raw", {"a": 1, "c": 3})
    vp.run(job(tmp_path), **QUIET)
    write_tiffs(tmp_path / "raw", {"b": 2})
    assert vp.run(table := job(tmp_path), **QUIET).computed == BLOCKS_OF_AN_IMAGE
    assert list(counts(table).items()) == [("a", 1), ("b", 2), ("c", 3)]

    write_tiffs(tmp_path / "raw", {"a": 7})
    with pytest.raises(vp.StaleOutput, match=r"a\.tif: its files have been edited"):
        vp.run(job(tmp_path), **QUIET)
    assert vp.run(table := job(tmp_path), on_change="redo", **QUIET).computed == BLOCKS_OF_AN_IMAGE
    assert counts(table) == {"a": 7, "b": 2, "c": 3}

    (tmp_path / "raw/b.tif").unlink()
    with pytest.raises(vp.StaleOutput, match="the image b is gone"):
        vp.run(job(tmp_path), **QUIET)
    assert vp.run(table := job(tmp_path), on_change="redo", **QUIET).computed == 0
    assert counts(table) == {"a": 7, "c": 3}


def test_another_image_of_the_same_file_or_other_axes_make_an_image_stale(tmp_path):
    with h5py.File(tmp_path / "both.h5", "w") as file:
        file["first"], file["second"] = nuclei(1, (32, 32)), nuclei(2, (32, 32))

    def copy_of(name, **options):
        return vp.convert(vp.open_images({"a": tmp_path / "both.h5" / name}, **options), tmp_path / "copies")

    vp.run(copy_of("first"), **QUIET)
    for other in (copy_of("second"), copy_of("first", axes="xy")):
        with pytest.raises(vp.StaleOutput):
            vp.run(other, **QUIET)


def test_redo_overwrite_clean_and_a_copy(tmp_path):
    first = tmp_path / "first"
    first.mkdir()
    write_tiffs(first / "raw", {"a": 1, "b": 2})
    vp.run(job(first), **QUIET)
    assert vp.run(job(first, min_size=3), on_change="redo", **QUIET).computed == 2 * 3
    cells = vp.segment(vp.open_images(first / "raw"), first / "cells", model=vp.Threshold(THRESHOLD))
    assert vp.run(cells, overwrite=True, **QUIET).computed == 2 * 4
    assert len(list((first / "cells.volproc/stages").iterdir())) == 2 * 4
    assert status(first / "cells.csv").out_of_date
    vp.run(job(first), on_change="redo", **QUIET)

    clean(first / "cells")
    clean(first / "cells.csv")
    assert not (first / "cells.volproc/stages").exists()
    second = shutil.copytree(first, tmp_path / "second", copy_function=shutil.copyfile)
    assert vp.run(job(second), **QUIET).computed == 0
    write_tiffs(second / "raw", {"c": 3})
    vp.run(table := job(second), **QUIET)
    assert counts(table) == {"a": 1, "b": 2, "c": 3}


def test_progress_and_the_plan_have_a_line_for_each_stage(tmp_path, capsys):
    write_tiffs(tmp_path / "raw", dict.fromkeys("abcdef", 1))
    plan = vp.plan(job(tmp_path))
    assert [stage.blocks for stage in plan.stages] == [6] * BLOCKS_OF_AN_IMAGE
    assert len(str(plan).splitlines()) < 12
    vp.run(job(tmp_path), workers=0)
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) < 16
    assert any(line.startswith("cells predict: 6/6 blocks") for line in lines)
    assert f"{tmp_path}/cells: 6 images; 6 objects" in lines


@pytest.mark.slow
def test_the_commands_on_a_plate_with_a_broken_field(tmp_path):
    images = small_plate(tmp_path / "plate.ome.zarr")
    chunk = tmp_path / "plate.ome.zarr/B/04/0/0/0.0.0"
    whole = chunk.read_bytes()
    chunk.write_bytes(whole[:30])
    segment = ["segment", "plate.ome.zarr", "nuclei.ome.zarr", "--channel=DAPI", "--model=threshold"]
    failed = volproc(*segment, f"--threshold={THRESHOLD}", "--workers=2", "--retries=0", cwd=tmp_path)
    assert failed.returncode == 1 and "B/04/0: " in failed.stderr
    shown = volproc("status", "nuclei.ome.zarr", cwd=tmp_path).stdout
    assert "3 of 4 images are complete; 7 objects" in shown and "B/04/0: " in shown

    chunk.write_bytes(whole)
    resumed = volproc("resume", tmp_path / "nuclei.ome.zarr")
    assert resumed.returncode == 0 and "computed 4 blocks" in resumed.stderr, resumed.stderr
    assert np.array_equal(vp.open(tmp_path / "nuclei.ome.zarr/B/04/0").read(), labels_of(images["B/04/0"][0]))
    measure = ["measure", "nuclei.ome.zarr", "nuclei.parquet", "--intensity", "plate.ome.zarr", "--workers=0"]
    assert "10 objects in 4 images" in volproc(*measure, cwd=tmp_path).stderr
    found = json.loads(volproc("status", "nuclei.parquet", "--json", cwd=tmp_path).stdout)
    assert [each["path"] for each in found["inputs"]] == [
        f"{tmp_path}/{name}.ome.zarr" for name in ("nuclei", "plate")
    ]
    assert len(volproc("status", tmp_path).stdout.splitlines()) == 3

    assert volproc("report", "nuclei.parquet", cwd=tmp_path).returncode == 0
    page = (tmp_path / "nuclei.parquet.report.html").read_text()
    assert 'title="B/03/0: 1, B/03/1: 2"' in page and "Objects in each well" in page


@pytest.mark.slow
def test_each_takes_a_glob_and_a_template(tmp_path):
    images = write_tiffs(tmp_path / "day1", {"a": 1, "b c": 2})
    flags = ["--each", "--model=threshold", f"--threshold={THRESHOLD}", "--workers=0"]
    assert volproc("segment", "day1/*.tif", "labels/{name}.ome.zarr", *flags, cwd=tmp_path).returncode == 0
    assert np.array_equal(vp.open(tmp_path / "labels/b c.ome.zarr").read(), labels_of(images["b c"]))
    assert "complete; 2 images" in volproc("status", "labels/{name}.ome.zarr", cwd=tmp_path).stdout
    measured = volproc(
        "measure", "labels", "t.csv", "--each", "--intensity=day1", "--workers=0", cwd=tmp_path
    )
    assert "3 objects in 2 images" in measured.stderr


@pytest.mark.slow
def test_a_killed_run_of_many_images_resumes(tmp_path, db):
    write_tiffs(tmp_path / "raw", {f"i{number}": number % 5 + 1 for number in range(20)})
    imports = "from pathlib import Path; from tests.collections.test_runs import job"
    with runs.driver(f"{imports}\nvp.run(job(Path.cwd()), workers=2, db={db!r})", cwd=tmp_path):
        runs.until(lambda: runs.done(tmp_path / "cells", db) > 5)
    runs.until(lambda: not status(tmp_path / "cells", db).running)
    assert volproc("resume", tmp_path / "cells").returncode == 0
    assert counts(job(tmp_path)) == {f"i{number}": number % 5 + 1 for number in range(20)}


@pytest.mark.slow
def test_many_separate_results_need_few_descriptors(tmp_path, db):
    code = f"""
import resource
from tests.plates import nuclei
resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
images = [nuclei(number % 5 + 1) for number in range(24)]
cells = [vp.segment(image, f"{{n}}.zarr", model=vp.Threshold(500)) for n, image in enumerate(images)]
tables = [vp.measure(labels, f"{{n}}.csv") for n, labels in enumerate(cells)]
assert vp.run(tables, workers=2, db={db!r}).computed == 120
assert [len(table.read()) for table in tables] == [number % 5 + 1 for number in range(24)]
"""
    with runs.driver(code, cwd=tmp_path) as process:
        assert len(runs.succeeds(process).splitlines()) < 40


class NotesSetUps(vp.Stage):
    def setup(self):
        folder = self.outputs[0].path.rpartition("/")[0]

        def note(event):
            with open(f"{folder}/events", "a") as file:
                file.write(f"{os.getpid()} {event}\n")

        def wait_for_all_workers(block):
            with open(f"{folder}/events") as file:
                return len({line.split()[0] for line in file}) == 4

        note("up")
        yield lambda block: runs.until(lambda: wait_for_all_workers(block)) and None
        note("down")


@pytest.mark.slow
def test_images_of_one_block_use_all_workers_with_one_set_up_each(tmp_path):
    image = vp.open(nuclei(1))
    stages = [
        NotesSetUps(inputs=[image], outputs=[image.like(tmp_path / f"{n}.zarr")], version=1) for n in range(8)
    ]
    vp.run(stages, workers=4, progress=False)
    held = Counter()
    for worker, event in map(str.split, (tmp_path / "events").read_text().splitlines()):
        held[worker] += 1 if event == "up" else -1
        assert held[worker] <= 1
    assert len(held) == 4


def test_a_table_of_one_image_is_not_taken_for_that_of_many(tmp_path):
    write_tiffs(tmp_path / "raw", {"a": 1, "b": 2})
    one = vp.segment(tmp_path / "raw/a.tif", tmp_path / "one.zarr", model=vp.Threshold(THRESHOLD))
    vp.run(vp.measure(one, tmp_path / "cells.csv"), **QUIET)
    with pytest.raises(vp.StaleOutput, match="made from a single image"):
        vp.run(job(tmp_path), **QUIET)
