import os

import numpy as np
import pytest
import tifffile

import volproc as vp
from tests.runs import volproc
from tests.scaled import interrupted, made, noise, run


def test_the_file_has_tiles_levels_a_voxel_size_and_names(tmp_path):
    voxels = noise((2, 3, 600, 524)) * 4
    names = ["DAPI", '<GFP & "µ">']
    path = tmp_path / "in.ome.tif"
    tifffile.imwrite(
        path, voxels, photometric="minisblack", metadata={"axes": "CZYX", "Channel": {"Name": names}}
    )
    source = vp.open(path, voxel_size=(0.9, 0.25, 0.25), unit="um", translation=(1, 2, 3))
    result = made(vp.convert(source, tmp_path / "x.ome.tif", block=(2, 512, 512)))
    with tifffile.TiffFile(result.path) as tiff:
        assert tiff.is_bigtiff and tiff.is_ome and tiff.pages[0].is_tiled
        finest, halved, coarsest = (level.asarray() for level in tiff.series[0].levels)
    np.testing.assert_array_equal(finest, voxels)
    np.testing.assert_array_equal(halved, voxels.reshape(2, 3, 300, 2, 262, 2).mean((3, 5)))
    assert coarsest.shape == (2, 3, 150, 131)
    opened = vp.open(result.path, channel=names[1])
    assert (opened.voxel_size, opened.unit) == (pytest.approx((0.9, 0.25, 0.25)), "micrometer")
    np.testing.assert_array_equal(vp.open(result, level=1).read(), halved)


@pytest.mark.parametrize(
    ("shape", "axes", "dtype"),
    [((3, 4), "yx", "bool"), ((2, 1, 1, 257), "tzyx", "float16"), ((2, 3, 2, 5, 3), "tczyx", "int64")],
)
def test_any_axes_and_types_feed_a_later_step(tmp_path, shape, axes, dtype):
    voxels = noise(shape, dtype)
    tiff = vp.convert(vp.open(voxels, axes=axes), tmp_path / "x.ome.tiff")
    np.testing.assert_array_equal(made(vp.convert(tiff, tmp_path / "back.zarr")).read(), voxels)
    np.testing.assert_array_equal(tifffile.imread(tiff.path).ravel(), voxels.ravel())


def test_levels_of_labels_invent_no_ids_and_wide_ids_are_refused(tmp_path):
    labels = noise((4, 515), "uint64") % 2 * 1000
    assert set(vp.open(made(vp.convert(labels, tmp_path / "a.ome.tif")), level=2).read().flat) <= {0, 1000}
    with pytest.raises(vp.RunFailed, match="wider than 32 bits"):
        run(vp.convert(labels << 32, tmp_path / "b.ome.tif"), retries=0)


def test_the_file_appears_only_when_whole_and_a_stop_keeps_the_tiles(tmp_path):
    voxels = noise((5, 8, 8))
    result = vp.convert(voxels, path := tmp_path / "x.ome.tif", block=1)
    with interrupted(after=3):
        run(result)
    assert not path.exists()
    (left_by_a_kill := tmp_path / ".x.ome.tif.0123abcd").write_bytes(b"II+")
    assert run(result).computed == 2 and run(result).computed == 0
    np.testing.assert_array_equal(tifffile.imread(path), voxels)
    assert not left_by_a_kill.exists()


def test_other_files_and_options_of_zarr_are_refused(tmp_path):
    (path := tmp_path / "x.ome.tif").write_text("mine")
    with pytest.raises(vp.InputError, match="overwrite"):
        run(vp.convert(noise((4, 4)), path))
    with pytest.raises(vp.InputError, match="takes no format"):
        vp.convert(noise((4, 4)), path, storage=vp.Storage(chunks=2))
    assert path.read_text() == "mine"


def test_a_collection_needs_a_template_and_gets_a_file_for_each_image(tmp_path):
    images = vp.open_images({"B/03/0": noise((4, 4)), "B/03/1": noise((5, 5))})
    with pytest.raises(vp.InputError, match=r"\{name\}"):
        vp.convert(images, tmp_path / "all.ome.tif")
    files = made(vp.convert(images, tmp_path / "out/{name}.ome.tif"))
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "out/B/03/1.ome.tif"), noise((5, 5)))
    assert run(files).computed == 0


@pytest.mark.slow
def test_the_command_writes_it_on_workers(tmp_path):
    np.save(tmp_path / "in.npy", voxels := noise((9, 300, 1100)))
    done = volproc("convert", tmp_path / "in.npy", out := tmp_path / "x.ome.tif", "--workers", 2)
    assert done.returncode == 0, done.stderr
    assert volproc("clean", out).returncode == 0
    np.testing.assert_array_equal(vp.open(out).read(), voxels)


def test_a_large_file_is_still_known_when_touched_and_not_when_edited(tmp_path, monkeypatch):
    monkeypatch.setattr("volproc.storage.output._LARGE_FILE_BYTES", 1)
    result = made(vp.convert(noise((4, 4)), path := tmp_path / "x.ome.tif"))
    os.utime(path, (1, 1))
    assert run(result).computed == 0
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    os.utime(path, (2, 2))
    with pytest.raises(vp.InputError, match="edited"):
        run(result)
