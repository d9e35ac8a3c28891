"""A result whose inputs have been redone says so, and one whose inputs were only moved or copied does not."""

import json
import logging
import shutil
import tarfile
import time
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import volproc as vp
from tests import runs, tiles
from tests.runs import IMAGE, QUIET, THRESHOLD
from tests.stored.archive import ARCHIVES, copy_run
from volproc.cli import main


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def warnings(caplog):
    """A function that returns the warnings about results that are out of date."""
    caplog.set_level(logging.WARNING, "volproc")
    return lambda: [message for message in caplog.messages if "out of date" in message]


def volproc(*words, status=0):
    result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def status_of(path, *flags):
    return json.loads(volproc("status", path, "--json", *flags))


def redone(path, *flags):
    return [str(Path(each).relative_to(Path.cwd())) for each in status_of(path, "--json", *flags)["redone"]]


def cells(min_size=0, folder="a"):
    model = vp.Threshold(THRESHOLD)
    return vp.segment(IMAGE, f"{folder}/cells.zarr", model=model, block=16, min_size=min_size)


def make_chain(**options):
    """Make labels, a copy of them, and a table of the copy."""
    copy = vp.convert(cells(), "a/copy.zarr")
    table = vp.measure(copy, "a/table.csv")
    vp.run(table, **QUIET, **options)
    return copy, table


def redo_cells(folder="a", **options):
    vp.run(cells(20, folder), **QUIET, **(options or {"on_change": "redo"}))


@pytest.mark.parametrize("how", [{"on_change": "redo"}, {"overwrite": True}])
def test_status_resume_and_reading_say_that_near_and_far_inputs_were_redone(how, warnings):
    copy, table = make_chain()
    rows, voxels = table.read(), copy.read()
    assert not status_of(table.path)["out_of_date"]
    assert not warnings()

    redo_cells(**how)
    for result in (copy, table):
        assert redone(result.path) == ["a/cells.zarr"]
        assert status_of(result.path)["complete"]
        assert volproc("status", result.path).startswith(f"{result.path}: out of date")
        assert "--on-change redo" in volproc("resume", result.path, status=2)
    opened = vp.open(copy.path)
    for _ in range(3):
        assert table.read().equals(rows)
        assert np.array_equal(copy.read(), voxels)
        assert np.array_equal(opened.read(), voxels)
        assert np.array_equal(vp.open(opened, roi=np.s_[:2, :, :]).read(), voxels[:2])
    assert len(warnings()) == 3


def test_the_remedy_brings_a_result_up_to_date(warnings):
    make_chain()
    redo_cells()
    table = vp.measure(vp.convert("a/cells.zarr", "a/copy.zarr"), "a/table.csv")
    vp.run(table, on_change="redo", **QUIET)
    assert table.read().voxels.min() >= 20
    assert "nothing to do" in volproc("resume", table.path)
    assert not warnings()


def test_a_new_script_reads_the_old_table_with_a_warning_but_not_for_other_options(warnings):
    vp.run(vp.measure(cells(), "table.csv"), **QUIET)
    redo_cells()
    for labels in ("a/cells.zarr", cells(20)):
        assert len(vp.measure(labels, "table.csv").read()) == runs.components().max()
    assert len(warnings()) == 2

    shutil.copytree("a", "b")
    for table in (vp.measure("a/cells.zarr", "table.csv", block=8), vp.measure("b/cells.zarr", "table.csv")):
        with pytest.raises(vp.StaleOutput):
            table.read()
    with pytest.raises(vp.StaleOutput):
        vp.run(vp.measure("a/cells.zarr", "table.csv"), **QUIET)


def test_reading_notices_that_another_process_has_redone_an_input(warnings):
    copy, _ = make_chain()
    copy.read()
    np.save("image.npy", IMAGE)
    words = ["convert", "image.npy", "a/cells.zarr", "--overwrite", "--workers=0"]
    assert runs.volproc(*words).returncode == 0
    assert runs.until(lambda: copy[0].size and warnings())


def test_a_loop_of_reads_is_hardly_slower_for_a_result_with_many_inputs():
    def seconds_to_read(path):
        volume = vp.open(path)
        began = time.process_time()
        for _ in range(300):
            volume[0, 0, 0]
        return time.process_time() - began

    parts = [vp.convert(IMAGE, f"part{number}.zarr") for number in range(20)]
    result = vp.map_blocks(IMAGE, "result.zarr", fn=lambda block, parts: block, kwargs={"parts": parts})
    vp.run(result, **QUIET)
    assert seconds_to_read(result.path) < 4 * seconds_to_read(parts[0].path)


def test_kept_blocks_are_not_out_of_date():
    make_chain()
    vp.run(cells(20, "b"), **QUIET)
    vp.run(vp.convert("b/cells.zarr", "a/copy.zarr"), on_change="keep", **QUIET)
    assert redone("a/table.csv") == []


@pytest.mark.parametrize("remove", [shutil.rmtree, lambda path: shutil.move(path, "elsewhere.zarr")])
def test_an_input_that_is_gone_is_no_alarm(remove, warnings):
    _, table = make_chain()
    remove("a/cells.zarr")
    table.read()
    assert redone(table.path) == []
    assert "moved or deleted" in volproc("status", table.path)
    assert not warnings()


@pytest.mark.parametrize(("changed", "other"), ["ab", "ba"])
@pytest.mark.parametrize("how", [{"on_change": "redo"}, {"overwrite": True}])
def test_a_copied_folder_follows_its_own_inputs(changed, other, how):
    make_chain()
    shutil.copytree("a", "b")
    redo_cells(changed, **how)
    assert redone(f"{changed}/table.csv") == [f"{changed}/cells.zarr"]
    assert redone(f"{other}/table.csv") == []


def test_a_result_that_was_moved_alone_follows_the_input_that_stayed():
    make_chain()
    vp.run(cells(20, "b"), **QUIET)
    shutil.move("a/copy.zarr", "b/from_a.zarr")
    assert redone("b/from_a.zarr") == []
    redo_cells()
    assert redone("b/from_a.zarr") == ["a/cells.zarr"]


def test_a_table_in_a_workdir_is_checked(warnings):
    _, table = make_chain(workdir="work")
    redo_cells()
    table.read()
    assert len(warnings()) == 1
    assert redone(table.path, "--workdir=work") == ["a/cells.zarr"]
    assert len(status_of("a", "--workdir=work")["outputs"]) == 3


def test_added_levels_count_only_for_results_that_read_them():
    raw = vp.convert(IMAGE, "raw.ome.zarr")
    vp.run(vp.pyramid(raw, factors=[2]), **QUIET)
    vp.run([vp.convert(vp.open(raw.path, level=level), f"{level}.zarr") for level in (0, 1)], **QUIET)
    assert redone("0.zarr") == redone("1.zarr") == []
    vp.run(vp.pyramid(raw, factors=[2], method="max"), on_change="redo", **QUIET)
    assert redone("0.zarr") == redone(raw.path) == []
    assert redone("1.zarr") == ["raw.ome.zarr"]


def test_a_bare_array_that_is_read_through_its_group_is_followed():
    raw = vp.convert(IMAGE, "all.zarr/raw/s0", storage=vp.Storage(format="zarr"))
    vp.run(vp.pyramid(raw, factors=[2]), **QUIET)
    vp.run(vp.convert("all.zarr/raw", "copy.zarr"), **QUIET)
    assert redone("copy.zarr") == []
    vp.run(raw, overwrite=True, **QUIET)
    assert redone("copy.zarr") == ["all.zarr/raw/s0"]


def test_a_mask_and_kwargs_count_but_a_volume_that_lends_its_grid_does_not():
    masked = vp.map_blocks(IMAGE, "masked.zarr", fn=np.invert, mask=cells())
    passed = vp.map_blocks(IMAGE, "passed.zarr", fn=lambda block, other: block, kwargs={"other": masked})
    matched = vp.resample(IMAGE, "matched.zarr", like=masked)
    vp.run(passed, matched, **QUIET)
    redo_cells()
    assert redone(masked.path) == redone(passed.path) == ["a/cells.zarr"]
    assert redone(matched.path) == []


def test_a_layout_of_many_tiles_and_its_fused_volume_notice_one_redone_tile(warnings):
    image = np.random.default_rng(0).random((110, 140)).astype("float32")
    corners = [(y, x) for y in (0, 30, 60) for x in (0, 30, 60, 90)]
    parts = [vp.convert(image[y : y + 50, x : x + 50], f"{y}_{x}.zarr") for y, x in corners]
    vp.run(parts, **QUIET)
    found = vp.open_tiles([part.path for part in parts], grid=(3, 4), overlap=0.4)
    layout = vp.register(found, "layout.json", elastic=False)
    vp.run(vp.fuse(found, "fused.zarr", layout=layout), **QUIET)
    assert redone("fused.zarr") == []

    vp.run(parts[5], overwrite=True, **QUIET)
    assert redone("layout.json") == redone("fused.zarr") == ["30_30.zarr"]
    assert np.array_equal(layout.positions, vp.Layout("layout.json").positions)
    assert len(warnings()) == 2


def test_a_fused_volume_is_read_as_stored_after_its_layout_was_redone(warnings):
    tiles.make_tiles(Path("tiles"), grid=(2, 2), shape=(72, 72), overlap=0.4, stage_error=3, warp=1)
    found = vp.open_tiles("tiles")
    fused = vp.fuse(found, "fused.zarr", layout=vp.register(found, "layout.json", elastic=False))
    vp.run(fused, **QUIET)
    voxels = fused.read()
    vp.run(vp.register(found, "layout.json", elastic=True), on_change="redo", **QUIET)
    assert redone(fused.path) == ["layout.json"]
    assert np.array_equal(fused.read(), voxels)
    assert len(warnings()) == 1


def test_what_the_first_release_stored_is_checked_and_so_is_a_copy_of_it(tmp_path):
    with tarfile.open(ARCHIVES / "0.1.0.tar.xz") as packed:
        packed.extractall("unpacked", filter="data")
    copy_run(tmp_path / "unpacked", "every_operation_script/finished", tmp_path / "a")
    shutil.copytree("a", "b")
    assert not status_of("a")["out_of_date"]

    vp.run(vp.convert(IMAGE, "a/bright.ome.zarr"), overwrite=True, **QUIET)
    stale = {Path(each["path"]).name for each in status_of("a")["outputs"] if each["out_of_date"]}
    assert stale == {"spots.ome.zarr", "spots.csv", "matched.ome.zarr", "levels.n5"}
    assert not status_of("b")["out_of_date"]


def test_status_shows_the_graph_that_leads_to_an_output_and_takes_a_folder(tmp_path):
    labels, trace = runs.chain(tmp_path)
    trace.tell("raise", "0_0_0")
    with pytest.raises(vp.RunFailed):
        vp.run(vp.measure(labels, "tables/cells.csv"), retries=0, **QUIET)

    upstream = status_of("tables/cells.csv")["upstream"]
    assert [each["operation"] for each in upstream] == ["segment", "map_blocks"]
    last_line = volproc("status", "tables/cells.csv").splitlines()[-1]
    assert last_line.startswith(f"    source: {tmp_path}/copy.zarr (map_blocks; unfinished")
    assert last_line.endswith("map has 7 of 8 blocks; 1 block failed)")
    listed = [line.split()[0] for line in volproc("status", ".").splitlines()[1:]]
    assert listed == ["cells.zarr", "copy.zarr", "tables/cells.csv"]
    assert "holds no output" in volproc("status", "copy-trace", status=2)


def test_the_report_says_which_outputs_are_out_of_date():
    make_chain()
    redo_cells()
    volproc("report", "a/table.csv", "--html", "report.html")
    assert Path("report.html").read_text().count("is out of date") == 2
