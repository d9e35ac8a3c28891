import json
import re
import shutil

import numpy as np
import pytest
import skimage.data
from scipy import ndimage

import volproc as vp
from tests import tiles as made
from tests.tiles import as_staged, computed, cut, position_error, rms, seam_error, simulate, specimen
from volproc.algorithms.stitching import pairs, sampling
from volproc.ops.stitch.tiles import TileReader

FLAT = {"grid": (2, 2), "shape": (160, 160), "overlap": 0.25, "stage_error": 5}
SOLID = {"grid": (2, 2), "shape": (32, 128, 128), "overlap": 0.25, "stage_error": 6}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def registered(tiles, name="layout.json", **options):
    return computed(vp.register(tiles, name, **options))


def findings(layout):
    return "\n".join(layout.operation.manifest.findings)


def texture(*shape):
    return (specimen("texture", shape, np.random.default_rng(0)) * 1000).astype(np.uint16)


def misplaced(volumes, error=3):
    rng = np.random.default_rng(0)
    return [
        vp.open(v, translation=v.translation + rng.uniform(-error, error, len(v.voxel_size))) for v in volumes
    ]


def assert_at(layout, corners, atol=0.01):
    np.testing.assert_allclose(
        layout.positions - layout.positions[0], np.subtract(corners, corners[0]), atol=atol
    )


def overlap_correlation(arrays, place, pairs):
    """The mean correlation of the overlaps of side neighbours, with `place` inverted by fixed point."""
    found, shape = [], np.array(arrays[0].shape)
    for i, j in pairs:
        own = np.indices(shape // 2, float).reshape(2, -1).T * 2
        shift = place(j, own[:1]) - place(i, own[:1])
        own = own[((own - shift > -20) & (own - shift < shape + 20)).all(1)]
        other, target = own - shift, place(i, own)
        for _ in range(5):
            other += target - place(j, other)
        both = ((other >= 0) & (other <= shape - 1)).all(1)
        values = [
            ndimage.map_coordinates(arrays[k], at[both].T, float, 1) for k, at in ((i, own), (j, other))
        ]
        found.append(np.corrcoef(values)[0, 1])
    return np.mean(found)


@pytest.mark.parametrize(
    ("seed", "options"),
    [(0, FLAT), (1, FLAT), *(pytest.param(seed, SOLID, marks=pytest.mark.slow) for seed in range(3))],
)
def test_rigid_tiles_are_placed_within_a_twentieth_of_a_voxel_and_not_warped(seed, options):
    arrays, truth, _ = simulate(seed, **options)
    layout = registered(as_staged(arrays, truth))
    assert rms(position_error(truth, layout.positions)) < 0.05
    assert rms(seam_error(truth, layout.place)) < 0.1
    assert not layout.elastic["kept"]
    assert all(link["score"] > 0.7 and link["residual"] < 0.3 for link in layout.links)


@pytest.mark.parametrize(
    ("seed", "options"),
    [(0, FLAT), *(pytest.param(seed, SOLID, marks=pytest.mark.slow) for seed in range(3))],
)
def test_warps_close_the_seams(seed, options):
    arrays, truth, _ = simulate(seed, warp=3, **options)
    tiles = as_staged(arrays, truth)
    assert rms(seam_error(truth, registered(tiles, "rigid.json", elastic=False).place)) > 1
    assert rms(seam_error(truth, registered(tiles).place)) < 0.3
    assert rms(seam_error(truth, vp.Layout("layout.json").place)) < 0.3


def test_shading_does_not_hide_the_warp_of_a_faint_specimen():
    arrays, truth, _ = simulate(kind="texture", warp=3, **FLAT)
    shading = 1 - 0.2 * np.square(np.indices(FLAT["shape"]) / 80 - 1).sum(0)
    layout = registered(as_staged([(3000 + a) * shading for a in arrays], truth))
    assert rms(seam_error(truth, layout.place)) < 0.3


def test_links_that_disagree_only_by_the_warps_are_kept():
    arrays, truth, _ = simulate(7, warp=5, **FLAT)
    rigid = registered(as_staged(arrays, truth), "rigid.json", elastic=False)
    assert "inconsistent" in {link["status"] for link in rigid.links}
    layout = registered(as_staged(arrays, truth))
    assert "inconsistent" not in {link["status"] for link in layout.links}
    assert rms(seam_error(truth, layout.place)) < 0.3


@pytest.mark.parametrize("on_camera", [True, False])
def test_one_speck_links_two_blank_tiles_unless_it_is_dust_on_the_camera(on_camera):
    specks = np.zeros((2, 160, 160))
    specks[0, 70, 140] = specks[1, 80, 30] = 1
    specks = ndimage.gaussian_filter(specks[::-1] * on_camera + specks, (0, 3, 3))
    arrays = np.random.default_rng(0).normal(200 - 5000 * specks, 1)
    layout = registered(vp.open_tiles(list(arrays), grid=(1, 2), overlap=0.25), elastic=False)
    assert_at(layout, [(0, 0), (0, 120) if on_camera else (-10, 110)], 0.1)
    assert layout.unlinked == [0, 1] * on_camera


@pytest.mark.slow
def test_warps_undo_the_lens_of_large_colour_tiles():
    arrays, truth = made.through_a_lens(np.stack([skimage.data.grass()] * 3), shape=(900, 1200), corner=10)
    tiles, grey = as_staged(arrays, truth, axes="cyx"), [a.mean(0) for a in arrays]
    rigid, elastic = registered(tiles, "rigid.json", elastic=False), registered(tiles)
    sides = [(0, 1), (0, 2), (1, 3), (2, 3)]
    assert overlap_correlation(grey, rigid.place, sides) < 0.75
    assert overlap_correlation(grey, elastic.place, sides) > 0.9


@pytest.mark.parametrize("stated", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_real_tiles_fit_better_than_at_the_positions_of_mist(data, stated):
    theirs = vp.open_tiles(data / "tiles/mist_5x5/global-positions-1.txt")
    layout = registered(theirs if stated else vp.open_tiles(list(theirs), grid=(5, 5)), elastic=False)
    arrays = [tile.read() for tile in theirs]
    sides = [(i, i + 1) for i in range(25) if i % 5 < 4] + [(i, i + 5) for i in range(20)]
    assert overlap_correlation(arrays, lambda i, points: theirs.positions[i] + points, sides) < 0.95
    assert overlap_correlation(arrays, layout.place, sides) > 0.999


@pytest.mark.parametrize("blank", ["noise", "zeros", "nan"])
def test_a_tile_with_nothing_in_it_stays_put_and_is_reported(blank):
    arrays, truth, _ = simulate(**FLAT)
    noise = np.random.default_rng(0).poisson(110, FLAT["shape"])
    arrays[1] = {"noise": noise, "zeros": 0 * noise, "nan": np.nan * noise}[blank]
    layout = registered(as_staged([a.astype(np.float32) for a in arrays], truth), elastic=True)
    assert layout.unlinked == [1]
    assert layout.place(1, [[0, 0], [9, 9]]).tolist() == [[0, 120], [9, 129]]
    assert "no link, and so at the stage position: tile 1" in findings(layout)


@pytest.mark.parametrize(("period", "status"), [(14, "ambiguous"), (None, "inconsistent")])
@pytest.mark.parametrize("elastic", [False, True])
def test_a_link_that_is_confident_and_wrong_is_dropped_and_reported(period, status, elastic):
    corners = [(0, 0), (2, 118), (121, 1), (119, 122)]
    arrays = [tile.read() for tile in cut(texture(290, 290), corners, (160, 160))]
    pattern = 4 * texture(110, 60)[::-1]
    if period:
        pattern = np.tile(pattern[:, :period], 5)[:, :60]
    arrays[0][:110, -60:], arrays[1][:110, :60] = pattern, pattern
    layout = registered(vp.open_tiles(arrays, grid=(2, 2), overlap=0.25), elastic=elastic)
    assert_at(layout, corners)
    assert [(link["tiles"], link["status"]) for link in layout.links if link["status"] != "kept"] == [
        ([0, 1], status)
    ]
    assert "dropped links" in findings(layout) and "0-1" in findings(layout)


def test_tiles_of_unequal_size_may_be_stacked_along_z():
    image, corners = texture(64, 60, 90), [(0, 0, 0), (22, 3, 1), (10, 2, 35)]
    shapes = [(36, 50, 50), (42, 44, 56), (40, 56, 55)]
    volumes = [cut(image, [corner], shape)[0] for corner, shape in zip(corners, shapes, strict=True)]
    assert_at(registered(misplaced(volumes)), corners)


def test_tiles_one_plane_deep_are_registered():
    corners = [(0, 0, 0), (0, 3, 50)]
    tiles = vp.open_tiles(cut(texture(90, 140)[None], corners, (1, 80, 80)), grid=(1, 2), overlap=0.3)
    assert_at(registered(tiles, elastic=True), corners)


def test_the_channel_and_time_to_compare_can_be_chosen():
    image, corners = np.zeros((2, 3, 90, 140), np.uint16), [(0, 0), (3, 50)]
    image[1, 2] = texture(90, 140)
    tiles = misplaced(cut(image, corners, (80, 80), axes="tcyx"))
    assert registered(tiles, "blank.json").unlinked == [0, 1]
    assert_at(registered(tiles, channel=2, time=1), corners)


@pytest.mark.parametrize("step", [50, 90, 108])
def test_the_overlap_of_a_grid_is_searched_for(step):
    corners = [(step * y + 2 * x, step * x + 3 - 3 * y) for y in range(2) for x in range(3)]
    layout = registered(
        vp.open_tiles(cut(texture(250, 350), corners, (120, 120)), grid=(2, 3)), elastic=False
    )
    assert_at(layout, corners)
    found = re.search(r"([\d.]+)% along x", findings(layout))
    assert float(found[1]) == pytest.approx(100 - step / 1.2, abs=0.5)


def test_a_grid_the_wrong_way_round_is_refused():
    tiles = vp.open_tiles(
        cut(texture(120, 320), [(0, 0), (0, 100), (0, 200)], (120, 120)), grid=(1, 3), flip="x"
    )
    with pytest.raises(vp.InputError, match=r"no overlap was found.*along x.*flip="):
        registered(tiles)


def test_a_coarse_level_gives_positions_for_level_0():
    corners, image = [(0, 0), (5, 171)], ndimage.zoom(texture(140, 220), 2, order=1)
    tiles = [vp.open(v, voxel_size=0.5) for v in misplaced(cut(image, corners, (255, 256)))]
    tiles = [computed(vp.pyramid(v, f"t{i}.zarr", factors=[2])).path for i, v in enumerate(tiles)]
    for tile in tiles:  # so that level 0 cannot have been used
        shutil.rmtree(f"{tile}/s0/c")
    assert_at(registered(tiles, level=1), np.multiply(corners, 0.5), atol=0.03)


def test_only_the_overlap_is_read_and_never_much_at_once(monkeypatch):
    monkeypatch.setattr("volproc.ops.stitch.tiles.MAX_READ_VOXELS", 2**13)

    def bins_for_small_images(shape, voxel_size, max_voxels=2**14, *more):
        return sampling.choose_bins(shape, voxel_size, min(max_voxels, 2**14), *more)

    monkeypatch.setattr(pairs, "choose_bins", bins_for_small_images)
    boxes, read = [], TileReader.read
    monkeypatch.setattr(TileReader, "read", lambda *given: boxes.append(given[1:]) or read(*given))
    corners = [(0, 0), (3, 301)]
    assert_at(registered(misplaced(cut(texture(410, 710), corners, (400, 400))), max_shift=10), corners, 0.05)
    assert max((end - begin).prod() for *_, begin, end in boxes) <= 2**13
    assert all(begin[1] > 280 if tile == 0 else end[1] < 120 for tile, _, begin, end in boxes)


def test_a_registration_resumes_with_the_pairs_that_are_left(monkeypatch):
    arrays, truth, _ = simulate(**FLAT)
    calls, search = [], pairs.search_shift

    def interrupted(*given):
        calls.append(given)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return search(*given)

    monkeypatch.setattr(pairs, "search_shift", interrupted)
    with pytest.raises(KeyboardInterrupt):
        registered(as_staged(arrays, truth))
    resumed = registered(as_staged(arrays, truth))
    assert len(calls) == 6 + 1
    np.testing.assert_array_equal(resumed.positions, registered(as_staged(arrays, truth), "b.json").positions)


def test_another_elastic_setting_keeps_the_pairs_and_other_tiles_are_refused(monkeypatch):
    arrays, truth, _ = simulate(**FLAT)
    registered(as_staged(arrays, truth), elastic=False)
    monkeypatch.delattr(pairs, "search_shift")
    with pytest.raises(vp.StaleOutput, match="tiles"):
        registered(as_staged(arrays[::-1], truth), elastic=False)
    again = vp.register(as_staged(arrays, truth), "layout.json", elastic=True)
    assert computed(again, on_change="redo").elastic["kept"]


def test_tiles_that_do_not_overlap_stay_where_they_are():
    layout = registered(cut(texture(20, 50), [(0, 0), (0, 30)], (20, 20)))
    assert (layout.positions.tolist(), layout.unlinked, layout.links) == ([[0, 0], [0, 30]], [0, 1], [])


def test_a_layout_exports_to_fiji_but_replaces_no_other_file(folder):
    made.make_tiles(folder / "tiles", **FLAT)
    layout = registered(vp.open_tiles("tiles", voxel_size=0.5), elastic=False)
    for _ in range(2):
        layout.to_fiji("out/registered.txt")
    exported = vp.open_tiles("out/registered.txt", voxel_size=0.5)
    np.testing.assert_allclose(exported.positions, layout.positions, atol=1e-4)
    with pytest.raises(vp.InputError, match="not an export"):
        layout.to_fiji("tiles/truth.json")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"volproc_layout": 2}, "upgrade volproc"),
        ({"tiles": [{}]}, "damaged"),
        ({"voxel_size": [0, 1]}, "damaged"),
        ({"links": [{"tiles": [0, 7]}]}, "damaged"),
    ],
)
def test_a_newer_or_damaged_layout_is_refused(folder, change, message):
    registered([np.ones((9, 9))])
    (folder / "other.json").write_text(json.dumps(json.loads((folder / "layout.json").read_text()) | change))
    with pytest.raises(vp.InputError, match=message):
        vp.Layout("other.json")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"elastic": "yes"}, "True, False or 'auto'"),
        ({"level": 1}, "has no level 1"),
        ({"channel": 1}, "channel=1"),
        ({"max_shift": (1, 2, 3)}, "3 numbers"),
        ({"stride": 2}, "at least 4"),
        ({"stride": 8, "elastic": False}, "leaves out"),
        ({"out": "layout.txt"}, ".json"),
    ],
)
def test_bad_options_are_refused_before_any_work(folder, options, message):
    with pytest.raises(vp.InputError, match=message):
        vp.register(cut(texture(20, 50), [(0, 0), (0, 10)], (20, 20)), **{"out": "layout.json"} | options)
    assert not list(folder.iterdir())


def test_a_heap_of_tiles_is_refused():
    with pytest.raises(vp.InputError, match="overlaps more than 200 others"):
        vp.register(vp.open_tiles([np.ones((50, 50))] * 225, grid=(15, 15), overlap=0.98), "layout.json")
