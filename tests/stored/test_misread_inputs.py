"""An output that release 0.1.0 began goes on as it began, even where that release misread its input."""

import json
import tarfile

import numpy as np
import pytest

import volproc as vp
from tests.stored.misread import ARCHIVE, JOBS, QUIET


@pytest.fixture
def home(tmp_path):
    with tarfile.open(ARCHIVE) as packed:
        packed.extractall(tmp_path, filter="data")
    return tmp_path


def assert_same(volume, other):
    assert (volume.axes, volume.voxel_size) == (other.axes, other.voxel_size)
    np.testing.assert_array_equal(volume.read(), other.read(), strict=True)


def assert_same_but_for_rounding(volume, other):
    """Tiles that are registered today lie about 1e-7 voxels from where the release put them."""
    assert (volume.axes, volume.voxel_size, volume.dtype) == (other.axes, other.voxel_size, other.dtype)
    difference = np.abs(volume.read().astype(int) - other.read())
    assert difference.max() <= 1
    assert difference.mean() < 0.001


def codecs(store):
    return {json.loads(file.read_text())["compressor"]["id"] for file in store.rglob(".zarray")}


@pytest.mark.parametrize("name", JOBS)
def test_a_begun_output_ends_as_the_release_would_have_ended_it(home, caplog, name):
    finished = JOBS[name](home / "inputs", home / "finished" / name)
    assert vp.run(*finished, **QUIET).computed == 0
    assert "overwrite=True" in caplog.text
    caplog.clear()

    begun = JOBS[name](home / "inputs", home / "begun" / name)
    assert vp.run(*begun, **QUIET).computed == json.loads((home / "blocks_left.json").read_text())[name]
    assert "overwrite=True" in caplog.text
    if name in ("channels", "positions", "lens"):
        assert_same_but_for_rounding(begun[0], finished[0])
    else:
        assert_same(begun[0], finished[0])
    assert codecs(home / "begun" / name) == codecs(home / "finished" / name)


@pytest.mark.parametrize("name", [name for name in JOBS if name != "lens"])
@pytest.mark.slow
def test_overwrite_gives_what_a_new_output_gets(home, caplog, name):
    new = JOBS[name](home / "inputs", home / "new")
    vp.run(*new, **QUIET)
    replaced = JOBS[name](home / "inputs", home / "finished" / name)
    vp.run(*replaced, overwrite=True, **QUIET)
    assert_same(replaced[0], new[0])
    assert codecs(home / "finished" / name) <= {"blosc"}
    assert vp.run(*JOBS[name](home / "inputs", home / "finished" / name), **QUIET).computed == 0
    assert "0.1.0" not in caplog.text


def test_only_a_layout_that_is_named_gets_the_lens(home):
    fused, other_layout = JOBS["lens"](home / "inputs", home / "finished/lens")
    vp.run(fused, other_layout, overwrite=True, **QUIET)
    assert "lens" in other_layout.elastic
    assert "lens" not in vp.Layout(home / "finished/lens/layout.json").elastic


def test_a_new_output_of_the_same_volume_gets_the_right_values(home):
    raw = vp.open(home / "inputs/signed.tif")
    old = vp.map_blocks(raw, home / "begun/signed/a.zarr", fn=np.invert, block=8)
    new = vp.convert(raw, home / "new.zarr")
    vp.run(old, new, **QUIET)
    assert (old.dtype, new.dtype, raw.dtype) == ("uint16", "int16", "int16")
    np.testing.assert_array_equal((~old.read()).astype(int) - 2**15, new.read())


def test_overwriting_a_table_leaves_its_labels_as_they_began(home):
    labels, table = JOBS["cells"](home / "inputs", home / "finished/cells")
    table = vp.measure(labels, table.path)
    assert vp.run(table, overwrite=True, **QUIET).computed == 1
    assert not labels.meta.calibrated


@pytest.mark.slow
def test_a_finished_output_is_read_without_a_run_and_with_workers_it_goes_on(home):
    [finished] = JOBS["ndtiff"](home / "inputs", home / "finished/ndtiff")
    [begun] = JOBS["ndtiff"](home / "inputs", home / "begun/ndtiff")
    vp.run(begun, workers=1, progress=False)
    assert finished.axes == "zyx"
    assert_same(begun, finished)


def test_options_that_suit_only_the_old_reading_serve_only_the_old_output(home):
    def copy(out):
        return vp.map_blocks(home / "inputs/ndtiff", out, fn=np.invert, block=(8, 8, 8))

    assert vp.run(copy(home / "finished/ndtiff/a.zarr"), **QUIET).computed == 0
    with pytest.raises(vp.InputError, match="2 spatial axes"):
        copy(home / "new.zarr")
