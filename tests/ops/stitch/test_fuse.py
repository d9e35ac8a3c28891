import itertools

import numpy as np
import psutil
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import volproc as vp
from tests.properties import examples
from tests.stores import served
from tests.tiles import as_staged, computed, cut, make_tiles, simulate, specimen
from volproc.ops.stitch.tiles import TileReader

FLAT = {"grid": (2, 2), "shape": (160, 160), "overlap": 0.25, "stage_error": 5}
RNG = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def fused(tiles, name="fused.zarr", **options):
    return computed(vp.fuse(tiles, name, **options))


def constants(*values, dtype=np.uint8, **opening):
    return vp.open_tiles(
        [np.full((4, 20), v, dtype) for v in values], grid=(1, len(values)), overlap=0.5, **opening
    )


@examples(15)
@given(
    seed=st.integers(0, 2**32),
    axes=st.sampled_from(["yx", "zyx", "cyx", "tczyx"]),
    dtype=st.sampled_from(["u1", "i2", "u8", "f4", "f8", "?"]),
    blend=st.sampled_from(["feather", "max", "nearest"]),
)
def test_whole_voxel_positions_copy_values_exactly(tmp_path_factory, seed, axes, dtype, blend):
    rng, ndim = np.random.default_rng(seed), len(axes.lstrip("tc"))
    image = (rng.random((2,) * (len(axes) - ndim) + (30,) * ndim) * 2**62).astype("u8")
    image = image % 2 == 0 if dtype == "?" else image.astype(dtype)
    corners, expected, tiles = rng.integers(0, 15, (4, ndim)), np.zeros_like(image), []
    ends = corners + rng.integers(1, 15, corners.shape)
    for corner, end in zip(corners, ends, strict=True):
        box = (..., *map(slice, corner, end))
        expected[box] = image[box]
        tiles.append(vp.open(image[box], axes=axes, voxel_size=0.1, translation=corner * 0.1 - 0.73))
    out = fused(tiles, tmp_path_factory.mktemp("fuse") / "f.zarr", blend=blend)
    np.testing.assert_array_equal(out.read(), expected[(..., *map(slice, corners.min(0), ends.max(0)))])
    assert out.translation == pytest.approx(corners.min(0) * 0.1 - 0.73)
    assert (out.axes, out.dtype) == (axes, image.dtype)


@pytest.mark.parametrize(
    ("blend", "overlap"),
    [("feather", np.arange(195, 100, -10)), ("max", [200] * 10), ("nearest", [200] * 5 + [100] * 5)],
)
def test_each_blend_treats_the_overlap_in_its_way(blend, overlap):
    assert (
        fused(constants(200, 100), blend=blend).read().tolist() == [[200] * 10 + [*overlap] + [100] * 10] * 4
    )


@pytest.mark.parametrize(
    ("dtype", "labels", "note"), [("u8", None, "labels=False"), ("u2", True, "invent ids")]
)
def test_labels_get_no_new_ids_and_the_run_says_why(dtype, labels, note):
    ids = np.array([0, 7, 1000, 2**60 + 1001], "u8").astype(dtype)
    tiles = [vp.open(RNG.choice(ids, (12, 12)), translation=at, labels=labels) for at in ((0, 0), (1.3, 6.5))]
    assert note in str(vp.plan(vp.fuse(tiles, "fused.zarr")))
    out = fused(tiles)
    assert out.is_labels and set(out.read().ravel()) == set(ids)


def test_a_position_between_voxels_is_interpolated():
    ramp = np.tile(np.arange(20, dtype=np.float32), (3, 1))
    out = fused([vp.open(ramp), vp.open(ramp + 12.25, translation=(0, 12.25))]).read()
    np.testing.assert_allclose(out, np.tile(np.arange(32), (3, 1)), atol=0.02)


@pytest.mark.parametrize(
    "options",
    [FLAT, pytest.param({**FLAT, "shape": (32, 128, 128)}, marks=pytest.mark.slow)],
    ids=["2D", "3D"],
)
def test_the_fused_volume_matches_the_specimen_in_blended_regions_too(options):
    arrays, truth, scene = simulate(photons=5000, **options)
    arrays = [(a - np.float32(100)) / tile["gain"] for a, tile in zip(arrays, truth["tiles"], strict=True)]
    tiles = as_staged(arrays, truth)
    out = fused(tiles, layout=(layout := vp.register(tiles, "layout.json")))
    true = np.array([tile["position"] for tile in truth["tiles"]])
    at = np.moveaxis(np.indices(out.shape), 0, -1) + out.translation + (true - layout.positions).mean(0)
    expected = ndimage.map_coordinates(scene, np.moveaxis(at + truth["pad"], -1, 0), order=3) * 5000 + 10
    covering = sum(((at >= p) & (at <= p + options["shape"] - 1)).all(-1) for p in true)
    assert (at.flat[: true.shape[1]] < true + 0.6).all()  # nothing is cropped
    assert (at.flat[-true.shape[1] :] > true + options["shape"] - 1.6).all()
    for region in (covering == 1, covering > 1):
        assert np.std((out.read() - expected)[region]) < 0.06 * np.std(expected[region])


def test_warps_make_tiles_agree_and_blocks_do_not_show():
    arrays, truth, _ = simulate(warp=3, photons=5000, **FLAT)
    arrays = [(a - np.float32(100)) / tile["gain"] for a, tile in zip(arrays, truth["tiles"], strict=True)]
    tiles, apart = as_staged(arrays, truth), {}
    for elastic in (False, True):
        layout = vp.register(tiles, f"{elastic}.json", elastic=elastic)
        mean, most = (
            fused(tiles, f"{elastic}{b}.zarr", layout=layout, blend=b).read() for b in ("feather", "max")
        )
        apart[elastic] = np.mean(most - mean)
    assert apart[True] < apart[False] / 3
    blockwise = fused(tiles, layout="True.json", block=(70, 50))
    np.testing.assert_array_equal(blockwise.read(), mean)


@pytest.mark.parametrize("elastic", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_coarse_level_lies_where_level_0_does(folder, elastic):
    make_tiles(folder / "raw", warp=3 * elastic, kind="texture", photons=5000, **FLAT)
    tiles = [computed(vp.pyramid(v, f"t{i}.zarr", factors=[2])) for i, v in enumerate(vp.open_tiles("raw"))]
    layout = vp.register(tiles, "layout.json", elastic=elastic)
    fine, coarse = fused(tiles, layout=layout), fused(tiles, "coarse.zarr", layout=layout, level=1)
    assert coarse.voxel_size == (2, 2)
    inner = np.mgrid[15:125, 15:125]
    at = (inner.T * 2 + coarse.translation - fine.translation).T
    smooth = ndimage.gaussian_filter(fine.read().astype(float), 0.7)

    def likeness(shift):
        theirs = ndimage.map_coordinates(smooth, (at.T + shift).T, order=3)
        return np.corrcoef(coarse.read()[tuple(inner)].ravel(), theirs.ravel())[0, 1]

    assert max(itertools.product((-0.3, 0, 0.3), repeat=2), key=likeness) == (0, 0)


def test_a_layout_serves_for_the_files_of_another_channel(folder):
    image, corners = (specimen("texture", (90, 190), RNG) * 200).astype("u1"), [(0, 0), (3, 50), (1, 105)]
    for name, channel in (("a", image), ("b", 255 - image)):
        (folder / name).mkdir()
        for i, tile in enumerate(cut(channel, corners, (80, 80))):
            tifffile.imwrite(f"{name}/{name}{i}.tif", tile.read())
    first = vp.open_tiles("a", grid=(1, 3), overlap=0.3, voxel_size=0.5, unit="um")
    computed(vp.register(first, "layout.json"))
    other = fused("b", layout="layout.json")
    np.testing.assert_array_equal(other[3:80, :], 255 - image[3:80, :185])
    assert (other.voxel_size, other.unit) == ((0.5, 0.5), "micrometer")
    np.testing.assert_array_equal(
        fused(list(first)[::-1], "back.zarr", layout="layout.json")[3:80], image[3:80, :185]
    )
    for tiles, message in ((list(first)[:2], "has 3 tiles"), ([image] * 3, r"shape \(90, 190\)")):
        with pytest.raises(vp.InputError, match=message):
            vp.fuse(tiles, "wrong.zarr", layout="layout.json")


def test_the_extent_is_unknown_until_the_layout_is_there_and_follows_it():
    arrays, truth, _ = simulate(**FLAT)
    tiles = as_staged(arrays, truth)
    out = vp.fuse(tiles, "fused.zarr", layout=vp.register(tiles, "layout.json"))
    with pytest.raises(vp.InputError, match="not known until"):
        _ = out.shape
    doubled = computed(vp.map_blocks(out, "doubled.zarr", fn=lambda block: 2 * block))
    assert out.shape != (280, 280)
    np.testing.assert_array_equal(doubled.read(), 2 * out.read())
    assert fused(tiles, layout="layout.json").shape == out.shape
    blank = as_staged([0 * a for a in arrays], truth)
    computed(vp.register(blank, "layout.json"), overwrite=True)
    with pytest.raises(vp.StaleOutput, match="layout"):
        fused(tiles, layout="layout.json")


def test_a_block_reads_only_its_own_tiles_and_a_run_resumes(monkeypatch):
    image, reads, read = RNG.integers(1, 255, (32, 320), np.uint8), [], TileReader.read
    tiles = cut(image, [(0, 0), (0, 48), (0, 256)], (32, 64))

    def interrupted(self, tile, *box):
        reads.append(tile)
        if len(reads) == 4:
            raise KeyboardInterrupt
        return read(self, tile, *box)

    monkeypatch.setattr(TileReader, "read", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fused(tiles, block=32)
    expected = image * ((np.arange(320) < 112) | (np.arange(320) >= 256))
    np.testing.assert_array_equal(fused(tiles, block=32).read(), expected)
    assert reads == [0, 0, 1, 1, 1, 1, 2, 2]


def test_tiles_may_lie_on_a_web_server(folder):
    image = RNG.integers(1, 255, (20, 50), np.uint8)
    tifffile.imwrite("a.tif", image[:, :30])
    computed(vp.convert(image[:, 20:], "b.zarr"))
    with served(folder) as url:
        (folder / "tiles.csv").write_text(f"file,x,y\n{url}/a.tif,0,0\n{url}/b.zarr,20,0")
        np.testing.assert_array_equal(fused("tiles.csv").read(), image)
        with pytest.raises(vp.InputError, match="cannot be listed"):
            vp.open_tiles(url)


def test_tiles_may_be_results_of_the_same_run():
    corners, image = [(0, 0), (3, 50)], (specimen("texture", (90, 130), RNG) * 100).astype("u1")
    raw = vp.open_tiles(cut(image, corners, (80, 80)))
    lifted = [vp.map_blocks(tile, f"{i}.zarr", fn=lambda block: block + 9) for i, tile in enumerate(raw)]
    out = fused(lifted, layout=vp.register(lifted, "layout.json", elastic=False))
    np.testing.assert_array_equal(out[3:80], image[3:80] + 9)


def test_many_tiles_keep_few_files_open(monkeypatch):
    for i in range(256):
        tifffile.imwrite(f"t{i}.tif", np.full((8, 8), i, np.uint8))
    before, counts, read = psutil.Process().num_fds(), [], TileReader.read
    monkeypatch.setattr(TileReader, "read", lambda *a: counts.append(psutil.Process().num_fds()) or read(*a))
    out = fused(vp.open_tiles(".", grid=(16, 16), overlap=0))
    np.testing.assert_array_equal(out[::8, ::8].ravel(), np.arange(256))
    assert max(counts) < before + 128  # a process keeps up to 64 TIFFs open, whoever opened them


@pytest.mark.parametrize(
    ("tiles", "options", "message"),
    [
        (constants(1, 2), {"blend": "mean"}, "one of feather, max, nearest"),
        (constants(1, 2), {"block": 0}, "block must be a whole number of at least 1"),
        (constants(1, 2), {"block": (4, 4, 4)}, "3 numbers, but a tile has 2 spatial axes"),
        (constants(1, 2), {"block": (4, 12), "storage": vp.Storage(chunks=(4, 8))}, "multiple"),
        (constants(1, 2), {"level": 2}, "no level 2"),
        (constants(1, 2), {"layout": "none.json"}, "no layout file"),
        (constants(1, 2), {"layout": __file__}, "not a layout"),
        (vp.open_tiles(constants(1, 2), grid=(1, 2)), {}, "overlap of these tiles is not known"),
        ([vp.open(np.ones((4, 4)), translation=at) for at in (0, 1e9)], {}, "check the positions' unit"),
        ([vp.open(np.ones((4, 4)), translation=at) for at in (0, 1e30)], {}, "check the positions' unit"),
    ],
)
def test_bad_options_are_refused_before_any_work(folder, tiles, options, message):
    with pytest.raises(vp.InputError, match=message):
        vp.fuse(tiles, "fused.zarr", **options)
    assert not list(folder.iterdir())


def test_no_tile_is_overwritten(folder):
    truth = make_tiles(folder, **FLAT)
    with pytest.raises(vp.InputError, match="is an input"):
        vp.fuse(folder, truth["tiles"][2]["path"])
