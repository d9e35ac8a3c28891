"""What holds for all formats of microscopes, on generated files and on real ones."""

import hashlib
import json
import pickle
import sys

import cloudpickle
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import volproc as vp
from tests.microscopes import MOSAIC_WRITERS, VOXEL_SIZE, bright
from tests.properties import examples
from tests.tiles import computed
from volproc.storage.readers.opening import image_names

SCENE = bright(2, 2, 5, 22, 30)
CORNERS = [(0, 0), (0, 12), (8, 0), (8, 12)]
TILES = [SCENE[..., y : y + 14, x : x + 18] for y, x in CORNERS]


@pytest.fixture(scope="module", params=MOSAIC_WRITERS)
def mosaic(request, tmp_path_factory):
    return MOSAIC_WRITERS[request.param](tmp_path_factory.mktemp("mosaic"), TILES, CORNERS)


def test_each_tile_opens_by_its_name_and_by_its_index(mosaic):
    names = image_names(mosaic)
    assert len(names) == len(TILES)
    for index, name in enumerate(names):
        tile = pickle.loads(cloudpickle.dumps(vp.open(f"{mosaic}/{name}")))
        assert (tile.axes, tile.voxel_size, tile.unit) == ("tczyx", VOXEL_SIZE, "micrometer")
        np.testing.assert_array_equal(tile.read(), TILES[index], strict=True)
        np.testing.assert_array_equal(vp.open(f"{mosaic}/{index}", channel="GFP").read(), TILES[index][:, 1])


@examples(8)
@given(st.tuples(*map(st.slices, TILES[0].shape)))
def test_any_box_of_a_tile_has_its_voxels(mosaic, box):
    np.testing.assert_array_equal(vp.open(f"{mosaic}/3")[box], TILES[3][box])


def test_a_mosaic_asks_for_one_of_its_tiles(mosaic):
    with pytest.raises(vp.InputError, match="several images"):
        vp.open(mosaic)
    with pytest.raises(vp.InputError, match="no image 4"):
        vp.open(f"{mosaic}/4")


def test_the_tiles_fuse_to_the_scene_at_their_stage_positions(mosaic, tmp_path):
    tiles = vp.open_tiles(mosaic)
    np.testing.assert_allclose(tiles.positions[:, 1:], np.multiply(CORNERS, 0.5), atol=1e-9)
    fused = computed(vp.fuse(tiles, tmp_path / "fused.zarr"))
    np.testing.assert_array_equal(vp.open(fused.path, channel="DAPI").read(), SCENE[:, 0])


def test_a_grid_wins_over_the_stage_positions(mosaic):
    tiles = vp.open_tiles(mosaic, grid=(1, 4), overlap=0.5)
    assert tiles.positions[:, 2].tolist() == [0, 4.5, 9, 13.5]


def test_the_files_that_hold_a_tile_are_listed(mosaic):
    files = [file for _, file in vp.open(f"{mosaic}/0").reader().local_files((slice(0, 1),) * 5)]
    assert files and not any(file.endswith((".xml", ".index")) for file in files)
    assert all(file.startswith(str(mosaic.parent)) for file in files)


@pytest.mark.parametrize(
    ("name", "package"),
    [("a.czi", "czifile"), ("a.nd2", "nd2"), ("a.lif", "liffile"), ("a.mrc", "mrcfile"), ("a.ims", "h5py")],
)
def test_a_damaged_file_and_a_missing_library_each_get_one_line(tmp_path, monkeypatch, name, package):
    (tmp_path / name).write_bytes(b"damaged " * 100)
    with pytest.raises(vp.InputError, match=rf"^[^\n]*{name}[^\n]*$"):
        vp.open(tmp_path / name)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(vp.InputError, match=rf"^[^\n]*pip install {package}$"):
        vp.open(tmp_path / name)


def test_real_files_have_their_expected_voxels_and_positions(data, tmp_path, subtests):
    samples = json.loads((data / "microscopes/expected.json").read_text())
    assert samples
    for number, (name, expected) in enumerate(samples.items()):
        with subtests.test(name):
            path = data / "microscopes" / name
            if "tiles" in expected:
                check_mosaic(vp.open_tiles(path), expected, tmp_path / f"{number}.zarr")
            else:
                check_image(vp.open(path, unit="um"), expected)


def check_image(volume, expected):
    assert [volume.axes, list(volume.shape), volume.dtype] == [
        expected[key] for key in ("axes", "shape", "dtype")
    ]
    assert volume.voxel_size == pytest.approx(expected["voxel_size_um"], abs=1e-6)
    assert hashlib.sha256(volume.read()).hexdigest() == expected["sha256"]
    if "channels" in expected:
        assert [channel["label"] for channel in volume.meta.channels] == expected["channels"]


def check_mosaic(tiles, expected, out):
    positions = (tiles.positions - tiles.positions.min(0))[:, -2:]
    np.testing.assert_allclose(sorted(positions.tolist()), sorted(expected["positions_um_yx"]), atol=1e-3)
    if "fused_sum" in expected:
        fused = computed(vp.fuse(tiles, out)).read()
        assert (list(fused.shape), fused.sum()) == (expected["fused_shape"], expected["fused_sum"])


def test_a_real_project_of_several_angles_is_refused_as_rotated(data):
    for opening in (vp.open, vp.open_tiles):
        with pytest.raises(vp.InputError, match="rotated"):
            opening(data / "microscopes/bdv/rhapso_dataset.xml")
