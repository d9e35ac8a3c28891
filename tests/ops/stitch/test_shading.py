"""Correcting shading and the distortion of the lens."""

import numpy as np
import pytest
import tifffile
from click.testing import CliRunner

import volproc as vp
from tests.runs import QUIET
from tests.tiles import as_staged, computed, distorted, field_error, placed, rms, seam_error, shaded
from volproc.cli import main


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("blend", ["feather", "max", "nearest"])
def test_a_given_field_and_dark_image_are_taken_out_whatever_the_block(blend):
    rng = np.random.default_rng(0)
    scene = rng.integers(100, 1000, (2, 3, 20, 44))
    flat, dark = rng.uniform(0.8, 1.2, (2, 1, 20, 26)), rng.uniform(50, 60, (20, 26))
    flat /= flat.mean((2, 3), keepdims=True)
    arrays = [scene[..., x : x + 26] * flat + dark for x in (0, 18)]
    tiles = placed(arrays, [(0, 0, 0), (0, 0, 18)])
    fused = computed(vp.fuse(tiles, "a.zarr", flat=7 * flat[:, 0], dark=dark, blend=blend, block=(2, 8, 16)))
    np.testing.assert_allclose(fused.read(), scene, rtol=1e-5)


def test_integers_are_rounded_and_clipped_to_their_range():
    tile = np.uint8([[5, 40, 250, 250]])
    fused = computed(vp.fuse([tile], "a.zarr", flat=np.array([[1, 1.1, 0.5, 1.4]]), dark=10))
    assert (fused.dtype, fused.read().tolist()) == ("uint8", [[0, 27, 255, 171]])


def test_a_field_serves_for_a_coarser_level_and_may_be_unfinished():
    flat = np.linspace(0.5, 1.5, 32, dtype="float32") * np.ones((16, 1), "float32")
    tile = computed(vp.pyramid(200 * flat, "tile.zarr", factors=[2]))
    fused = computed(vp.fuse([tile], "a.zarr", level=1, flat=vp.convert(flat, "flat.zarr")))
    np.testing.assert_allclose(fused.read(), np.full((8, 16), 200), rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"flat": np.ones((4, 5))}, r"one plane of \(4, 6\)"),
        ({"dark": np.ones((3, 4, 6))}, r"one plane of \(4, 6\)"),
        ({"flat": np.eye(4, 6)}, "positive and finite, but 20 pixels"),
        ({"flat": 2}, "image of a tile's plane"),
        ({"dark": float("nan")}, "dark"),
        ({"flat": "auto"}, "tiles that overlap"),
    ],
)
def test_a_correction_that_cannot_apply_is_refused_before_any_work(folder, options, message):
    tiles = vp.open_tiles([np.ones((4, 6), "uint8")] * 2, grid=(1, 2), overlap=0)
    with pytest.raises(vp.InputError, match=message):
        computed(vp.fuse(tiles, "a.zarr", **options))
    assert not list(folder.iterdir())


def test_labels_are_not_corrected():
    with pytest.raises(vp.InputError, match="labels=False"):
        vp.fuse([np.ones((4, 6), "uint32")], "a.zarr", dark=1)


def test_another_correction_is_another_recipe():
    tiles = placed(*shaded(shape=(32, 32))[:2])
    computed(vp.fuse(tiles, "a.zarr", dark=100))
    for options in ({}, {"dark": 99}, {"dark": 100, "flat": "auto"}):
        with pytest.raises(vp.StaleOutput):
            computed(vp.fuse(tiles, "a.zarr", **options))


@pytest.mark.parametrize("kind", ["texture", "nuclei"])
@pytest.mark.parametrize(
    "options",
    [{}, {"gains": 0.2}, {"falloff": 0.4, "off_centre": 0.3}, {"grid": (4, 4)}, {"shape": (12, 96, 96)}],
    ids=str,
)
def test_the_estimated_field_is_within_two_percent(kind, options):
    assert field_error(*shaded(kind=kind, **options)) < 0.02


@pytest.mark.parametrize("kind", ["texture", "nuclei"])
def test_flat_tiles_are_left_as_they_are_even_if_their_gains_differ(kind):
    tiles = placed(*shaded(kind=kind, falloff=0, gains=0.2)[:2])
    corrected = computed(vp.fuse(tiles, "a.zarr", flat="auto"))
    np.testing.assert_array_equal(corrected.read(), computed(vp.fuse(tiles, "b.zarr")).read())


@pytest.mark.slow
def test_each_channel_has_a_field_of_its_own():
    (first, corners, weak), (second, _, strong) = shaded(falloff=0.1), shaded(seed=1, falloff=0.4)
    arrays = list(map(np.stack, zip(first, second, strict=True)))
    assert field_error(arrays, corners, weak, channel=0) < 0.01
    assert field_error(arrays, corners, strong, channel=1) < 0.01


def test_overlaps_without_light_are_reported():
    tiles = vp.open_tiles([np.zeros((40, 40), "uint8")] * 4, grid=(2, 2), overlap=0.3)
    fused = vp.fuse(tiles, "a.zarr", flat="auto")
    assert "too little light" in vp.run(fused, **QUIET).findings[fused.path][0]


@pytest.mark.slow
def test_the_command_corrects_real_tiles_and_the_report_shows_the_field(data, folder):
    """MIST's tiles were cut from one image, so they are given a field here."""
    source = data / "tiles/mist_5x5"
    for file in source.glob("*.tif"):
        tile = tifffile.imread(file)
        y, x = np.meshgrid(*(np.linspace(-1, 1, length) for length in tile.shape), indexing="ij")
        field = np.cos(0.3 * np.hypot(y - 0.1, x)) ** 4
        tifffile.imwrite(file.name, (tile * field / field.mean() + 50).round().astype("uint16"))
    (folder / "positions.txt").symlink_to(source / "global-positions-1.txt")
    flags = ["--flat", "auto", "--dark", "50", "--elastic", "off", "--workers", "0"]
    assert CliRunner().invoke(main, ["stitch", "positions.txt", "a.zarr", *flags]).exit_code == 0

    truth = computed(vp.fuse(source / "global-positions-1.txt", "b.zarr", layout="a.layout.json")).read()
    assert np.abs(vp.open("a.zarr")[...][truth > 0] / truth[truth > 0] - 1).mean() < 0.01
    assert CliRunner().invoke(main, ["report", "a.zarr"]).exit_code == 0
    page = (folder / "a.zarr.report.html").read_text()
    assert "The flat field of channel 0" in page and "before and 0." in page


@pytest.mark.parametrize("kind", ["texture", "nuclei"])
def test_a_barrel_of_one_percent_leaves_seams_under_a_tenth_of_a_voxel(kind):
    arrays, truth = distorted(kind=kind)
    layout = computed(vp.register(as_staged(arrays, truth), "layout.json"))
    assert rms(seam_error(truth, layout.place)) < 0.1
    assert layout.elastic["lens"] == pytest.approx(1.8, abs=0.3)


def test_a_lens_without_distortion_gets_no_warp():
    layout = computed(vp.register(as_staged(*distorted(barrel=0)), "layout.json"))
    assert "lens" not in layout.elastic and not layout.elastic["kept"]
