"""Tiles whose files say where they lie, or which channel they are."""

import numpy as np
import pytest
import tifffile

import volproc as vp
from tests.microscopes import bright, write_czi, write_metamorph, write_ome_tiff
from tests.stores import converted
from tests.tiles import computed, specimen, write_ome_zarr

SCENE = bright(2, 12, 30)
COLUMNS = (0, 12)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def part(channel, x):
    return SCENE[channel, :, x : x + 18]


def assert_fuses_to_the_scene(tiles, labels):
    fused = computed(vp.fuse(tiles, "fused.zarr"))
    np.testing.assert_array_equal(fused.read(), SCENE)
    assert [channel["label"] for channel in fused.meta.channels] == labels


@pytest.mark.parametrize(
    ("name", "labels"),
    [("tile_x_{x:04}_y_0000_ch_{label}.zarr", ["488", "561"]), ("{label}_{x}.zarr", ["DAPI", "GFP"])],
)
def test_files_in_one_place_are_channels(folder, name, labels):
    for channel, label in enumerate(labels):
        for x in COLUMNS:
            write_ome_zarr(folder / "tiles" / name.format(x=x, label=label), part(channel, x), [0, x])
    assert_fuses_to_the_scene(vp.open_tiles("tiles"), labels)


@pytest.mark.parametrize("way", ["names", "grid", "list"])
def test_channels_are_joined_however_the_tiles_are_placed(folder, way):
    lines = []
    for channel, column in np.ndindex(2, 2):
        name = f"X{column}_Y0_ch{channel}.tif" if way == "names" else f"s{column}_c{channel}.tif"
        tifffile.imwrite(name, part(channel, COLUMNS[column]))
        lines.append(f"{name}; ; ({COLUMNS[column]}, 0)")
    (folder / "list.txt").write_text("\n".join(lines))
    if way == "list":
        tiles = vp.open_tiles("list.txt")
    else:
        tiles = vp.open_tiles(folder, grid=(1, 2) if way == "grid" else None, overlap=1 / 3)
    assert_fuses_to_the_scene(tiles, ["0", "1"])


def test_a_tile_that_lacks_a_channel_is_named():
    for name in ("X0_Y0_ch1.tif", "X0_Y0_ch2.tif", "X1_Y0_ch1.tif"):
        tifffile.imwrite(name, SCENE[0])
    with pytest.raises(vp.InputError, match=r"X1_Y0_ch1\.tif has no file for channel 2"):
        vp.open_tiles(".")


def test_an_edit_of_the_second_channel_is_noticed():
    def fusion():
        return vp.fuse(vp.open_tiles("*.tif", overlap=0.5), "fused.zarr")

    for channel, column in np.ndindex(2, 2):
        tifffile.imwrite(f"X{column}_Y0_ch{channel}.tif", part(channel, 0))
    computed(fusion())
    tifffile.imwrite("X1_Y0_ch1.tif", part(0, 0))
    with pytest.raises(vp.StaleOutput):
        computed(fusion())


def test_files_of_one_tile_each_lie_at_their_stage_positions(folder):
    for x in COLUMNS:
        write_ome_tiff(folder / f"{x}.ome.tif", [SCENE[None, :, None, :, x : x + 18]], [(0, x)])
        write_metamorph(folder / f"site{x}.tiff", part(0, x), position=(0, 0.65 * x))
    assert vp.open("12.ome.tif").translation == (0, 0)
    assert_fuses_to_the_scene(vp.open_tiles("*.ome.tif"), ["DAPI", "GFP"])
    assert vp.open_tiles("*.ome.tif", voxel_size=250, unit="nm").positions[1].tolist() == [0, 6000]
    assert vp.open_tiles("site*").positions[1] == pytest.approx([0, 7.8])


def test_a_multiseries_configuration_is_read_and_written(folder):
    write_czi(folder / "a.czi", [SCENE[None, :, None, :, x : x + 18] for x in COLUMNS], [(0, 0), (5, 5)])
    (folder / "list.txt").write_text(
        "dim = 2\nmultiseries = true\na.czi; 1; (12.0, 0.0)\na.czi; 0; (0.0, 0.0)"
    )
    assert_fuses_to_the_scene(vp.open_tiles("list.txt"), ["DAPI", "GFP"])
    computed(vp.register("list.txt", "layout.json", elastic=False)).to_fiji("again.txt")
    assert [tile.path for tile in vp.open_tiles("again.txt")] == [f"{folder}/a.czi/1", f"{folder}/a.czi/0"]


@pytest.mark.parametrize(
    "second", ["dim = 2\na; ; (0.0, 0.0)\nb; ; (1,234)", "dim = 3\na; ; (0, 0, 0)\nb; ; (1,234, 5)"]
)
def test_a_comma_that_may_mark_thousands_does_not_part_coordinates(folder, second):
    (folder / "list.txt").write_text(second)
    with pytest.raises(vp.InputError, match=r"line 3: \(1,234.*too few numbers"):
        vp.open_tiles("list.txt")


def test_bare_commas_throughout_part_coordinates(folder):
    for name in "ab":
        converted(SCENE[0], f"{name}.zarr")
    (folder / "list.txt").write_text("dim = 2\na.zarr; ; (0,0)\nb.zarr; ; (1,234)")
    assert vp.open_tiles("list.txt").positions[1].tolist() == [234, 1]


def scan_with_a_stage(folder, flip, swap, shape=(48, 72), grid=(2, 3)):
    """Write tiles whose stage positions need `flip` and `swap`, and return their true corners."""
    corners = np.array(list(np.ndindex(*grid))) * np.multiply(shape, 0.75).astype(int)
    scene = (specimen("texture", tuple(corners[-1] + shape), np.random.default_rng(0)) * 1000).astype(
        "uint16"
    )
    tiles = [scene[None, None, None, y : y + shape[0], x : x + shape[1]] for y, x in corners]
    stage = (corners[:, ::-1] if swap else corners) * [-1 if axis in flip else 1 for axis in "yx"]
    write_ome_tiff(folder / "scan.ome.tif", tiles, stage)
    return corners


@pytest.mark.parametrize(
    ("flip", "swap"), [("", False), ("y", False), ("xy", False), ("", True), ("x", True)]
)
def test_flipped_or_swapped_stage_axes_are_found_and_reported(folder, flip, swap):
    corners = scan_with_a_stage(folder, flip, swap)
    layout = vp.register("scan.ome.tif", "layout.json", elastic=False)
    findings = " ".join(vp.run(layout, workers=0, progress=False).findings[layout.path])
    np.testing.assert_allclose(layout.positions - layout.positions[0], corners * 0.5, atol=0.05)
    assert (f'flip="{flip}"' in findings, "swap=True" in findings) == (bool(flip), swap)
    assert len(layout.links) == 11


def test_a_given_flip_is_not_second_guessed(folder):
    scan_with_a_stage(folder, "", False, grid=(1, 2))
    layout = computed(vp.register(vp.open_tiles("scan.ome.tif", flip="x"), "layout.json", elastic=False))
    assert layout.positions[1, 1] < layout.positions[0, 1]
