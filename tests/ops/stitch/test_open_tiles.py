import logging

import numpy as np
import pytest
import tifffile

import volproc as vp
from tests.tiles import computed, write_ome_zarr

PLANE = np.ones((10, 20), np.uint8)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def tiffs(*names, shape=(10, 20)):
    for value, name in enumerate(names):
        tifffile.imwrite(name, np.full(shape, value, np.uint8), photometric="minisblack")


def listed(folder, text, **options):
    (folder / "list.txt").write_text(text)
    return vp.open_tiles("list.txt", **options)


def test_a_folder_gives_its_tiles_in_natural_order_and_nothing_else(folder):
    for n in (10, 2, 1):
        write_ome_zarr(folder / f"t{n}.ome.zarr", PLANE, [0.5, 3.0 * n])
    for stray in ("Thumbs.db", "._t1.tif", "notes.txt", "fused.layout.png"):
        (folder / stray).write_text("x")
    (folder / "logs").mkdir()
    computed(vp.fuse(folder, "fused.ome.zarr"))
    tiles = vp.open_tiles(folder)
    assert (tiles.positions.tolist(), tiles.unit) == ([[0.5, 3], [0.5, 6], [0.5, 30]], "micrometer")


def test_a_tile_may_be_a_folder_of_slices(folder):
    for name in ("tile_X_0_Y_0", "tile_X_1_Y_0"):
        (folder / name).mkdir()
        tiffs(*(f"{name}/z{z}.tif" for z in range(3)))
    tiles = vp.open_tiles(folder, overlap=0.1)
    assert (tiles[1].shape, tiles.positions.tolist()) == ((3, 10, 20), [[0, 0, 0], [0, 0, 18]])


def test_positions_in_other_units_are_converted():
    first = vp.open(PLANE, voxel_size=0.5, unit="um")
    second = vp.open(PLANE, voxel_size=500, translation=(0, 8000), unit="nm")
    np.testing.assert_allclose(vp.open_tiles([first, second]).positions, [[0, 0], [0, 8]])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"grid": (2, 2)}, [[0, 0], [0, 16], [8, 0], [8, 16]]),
        ({"grid": (1, 4), "flip": "x"}, [[0, 48], [0, 32], [0, 16], [0, 0]]),
        ({"grid": (2, 2), "swap": True}, [[0, 0], [8, 0], [0, 16], [8, 16]]),
        ({"grid": (2, 2), "swap": True, "flip": "X"}, [[8, 0], [0, 0], [8, 16], [0, 16]]),
        ({"grid": [[0, 1], [3, 2]]}, [[0, 0], [0, 16], [8, 16], [8, 0]]),
        ({"grid": [[None, 0], [1, 2, 3]]}, [[0, 16], [8, 0], [8, 16], [8, 32]]),
        ({"grid": (2, 2), "overlap": (0.5, 0.1), "voxel_size": 2}, [[0, 0], [0, 36], [10, 0], [10, 36]]),
    ],
)
def test_a_grid_places_its_tiles(options, expected):
    assert vp.open_tiles([PLANE] * 4, **{"overlap": 0.2} | options).positions.tolist() == expected


@pytest.mark.parametrize(
    "name",
    [
        "tile_X_{x:04d}_Y_{y:04d}.tif",
        "img_r{y:03d}_c{x:03d}.TIF",
        "x{x}00-y{y}00.tif",
        "Row{y}Col{x}.tif",
        "liver_20x_1_X-{x}_Y-{y}.tif",
        "C1_r{y}_c{x}_z0.tif",
    ],
)
def test_names_place_their_tiles(folder, name):
    tiffs(*(name.format(x=x, y=y) for x, y in ((1, 1), (2, 1), (1, 2))))
    tiles = vp.open_tiles(folder, overlap=0.2)
    by_value = {int(tile[0, 0]): at for tile, at in zip(tiles, tiles.positions.tolist(), strict=True)}
    assert by_value == {0: [0, 0], 1: [0, 16], 2: [8, 0]}


def test_a_dash_that_only_some_names_have_is_a_minus(folder):
    names = ["X-600_Y0.tif", "X-1200_Y0.tif", "X0_Y0.tif"]
    tiffs(*names)
    assert vp.open_tiles(names, overlap=0.2).positions[:, 1].tolist() == [16, 0, 32]


def test_a_pattern_picks_one_time_point_of_the_files(folder):
    tiffs(*(f"X{x}_Y0_t{c}.tif" for x in (0, 1) for c in (0, 1)))
    with pytest.raises(vp.InputError, match=r"lie in one place.*pattern"):
        vp.open_tiles(folder)
    assert [tile[0, 0] for tile in vp.open_tiles("*_t1.tif")] == [1, 3]


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("dim = 3\nb.tif; ; (0, 0, 0)\na.tif; ; (15.5, 2, 1)", {"voxel_size": (4, 2, 2)}, [4, 4, 31]),
        ("dim = 2\nb.tif; ; (0, 0)\na.tif; ; (15, 2)", {"flip": "y", "swap": True}, [0, 15, -2]),
        ("file,x (mm),y (um),z_px\nb.tif,0,0,0\na.tif,0.01,2,3", {"voxel_size": 2, "unit": "um"}, [6, 2, 10]),
        ("file,x (um),y (um)\nb.tif,0,0\na.tif,8,1", {"voxel_size": 0.5}, [0, 1, 8]),
        ("file,x,y\nb.tif,0,0\na.tif,8,1", {}, [0, 1, 8]),
    ],
)
def test_a_file_of_positions_puts_x_first(folder, text, options, expected):
    tiffs("a.tif", "b.tif", shape=(5, 10, 20))
    tiles = listed(folder, text, **options)
    assert [tile.path for tile in tiles] == [str(folder / "b.tif"), str(folder / "a.tif")]
    np.testing.assert_allclose(tiles.positions, [[0, 0, 0], expected])


def test_focus_heights_of_flat_tiles_are_left_out_with_a_warning(folder, caplog):
    tiffs("a.tif", "b.tif")
    with caplog.at_level(logging.WARNING, "volproc"):
        assert listed(folder, "file,x,y,z\na.tif,0,0,5\nb.tif,9,0,6").positions.tolist() == [[0, 0], [0, 9]]
    assert "z positions" in caplog.text


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("file,x (um),y (um)\na.tif,0,0\nb.tif,9,0", {}, "give voxel_size="),
        ("file,x,y\na.tif,0,0\nb.tif,9,0", {"voxel_size": 2}, "pixels or lengths"),
        ("file,x (mm),y (mm)\na.tif,0,0\nb.tif,0.01,0", {"voxel_size": 0.65}, "unit="),
        ("file,x,y,z\na.tif,0,0,0\nb.tif,0,0,1", {}, "stacks tiles along z"),
        ("file,x,y\na.tif,0,0\nb.tif,9,0", {"grid": (1, 2)}, "leave out grid="),
    ],
)
def test_positions_that_could_mean_two_things_are_refused(folder, text, options, message):
    tiffs("a.tif", "b.tif")
    with pytest.raises(vp.InputError, match=message):
        listed(folder, text, **options)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (".", {}, "state no positions.*TileConfiguration.txt"),
        ("a.tif", {}, "is one image"),
        ("nowhere", {}, "does not exist"),
        ("*.png", {}, "matches nothing"),
        ([], {}, "at least one"),
        (PLANE, {}, "a list"),
        (".", {"grid": (2, 2)}, "holds 4 tiles, but there are 2"),
        (".", {"grid": [[0, 0]]}, "each of 0 to 1 once"),
        (".", {"grid": [[0]]}, "leaves out tile 1"),
        (".", {"grid": (2, 1, 1)}, "tiles are 2D"),
        (".", {"grid": (1, 2), "overlap": 10}, "0.1 for 10%"),
        (".", {"overlap": 0.1}, "give grid="),
        (".", {"grid": (1, 2), "flip": "w"}, "flip names"),
        ([PLANE, PLANE.astype("u2")], {"grid": (1, 2)}, "tile 1 is uint16"),
        ([PLANE, vp.open(PLANE, voxel_size=2)], {"grid": (1, 2)}, r"tile 1 has voxels of \(2.0, 2.0\)"),
    ],
)
def test_bad_tiles_are_refused(folder, source, options, message):
    tiffs("a.tif", "b.tif")
    (folder / "TileConfiguration.txt").touch()
    with pytest.raises(vp.InputError, match=message):
        vp.open_tiles(source, **options)


@pytest.mark.parametrize(("overlap", "key"), [(0.2, "stage"), (None, "cells")])
def test_captured_tiles_keep_the_keys_of_stored_recipes(overlap, key):
    state = vp.open_tiles([PLANE] * 2, grid=(1, 2), overlap=overlap).captured_state()
    assert state.keys() == {"carried", "meta", "shapes", "volumes", key}
