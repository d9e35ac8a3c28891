import json
import shutil

import numpy as np
import pytest
import tensorstore as ts
import zarr

import volproc as vp
from tests import resampled, tiles
from tests.scaled import files, interrupted, levels, made, noise, ome_image, run, validate

DATA = noise((9, 20, 31))


def assert_reduced(path, method="mean", first=1):
    found = levels(path)
    assert len(found) > first
    for finer, level in zip(found[first - 1 :], found[first:], strict=False):
        factors = np.rint(np.divide(level.voxel_size, finer.voxel_size)).astype(int).tolist()
        windows = [1] * (len(finer.shape) - len(factors)) + factors
        np.testing.assert_array_equal(level.read(), ts.downsample(ts.array(finer.read()), windows, method))
        corners = [np.subtract(v.translation, np.divide(v.voxel_size, 2)) for v in (finer, level)]
        np.testing.assert_allclose(*corners, atol=1e-9)


@pytest.fixture
def image(tmp_path):
    return ome_image(tmp_path / "image.ome.zarr", [DATA], [[25, 9.8, 9.8]])


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_levels_join_an_image_whose_level_0_is_not_touched(tmp_path, zarr_format):
    moved = [{"type": "scale", "scale": [2, 2, 2]}, {"type": "translation", "translation": [5, 6, 7]}]
    path = tmp_path / "image.ome.zarr"
    ome_image(path, [DATA], [[25, 9.8, 9.8]], 8, zarr_format, name="mine", coordinateTransformations=moved)
    before, identity = files(path / "0"), vp.open(path).identity()
    result = made(vp.pyramid(path))
    assert (files(path / "0"), vp.open(path).identity(), result.identity()) == (before, identity, identity)
    assert [v.meta for v in result.levels()] == [v.meta for v in levels(path)]
    assert levels(path)[1].voxel_size == (50, 39.2, 39.2)
    assert "mine" in str(zarr.open_group(path).attrs.asdict())
    assert sorted(zarr.open_group(path).array_keys()) == ["0", "1", "2"]
    assert_reduced(path)
    validate(path)
    assert run(vp.pyramid(path)).computed == 0


def test_only_added_levels_are_replaced(image):
    before = files(image / "0")
    run(vp.pyramid(image, factors=[2, 2, 2]))
    with pytest.raises(vp.StaleOutput, match="method"):
        run(vp.pyramid(image, factors=[2, 2, 2], method="max"))
    for options, policy in [
        ({"factors": [3, 2]}, {"on_change": "redo"}),
        ({"factors": [4]}, {"overwrite": True}),
    ]:
        run(vp.pyramid(image, method="max", **options), **policy)
        assert (
            len(list(zarr.open_group(image).array_keys()))
            == len(levels(image))
            == len(options["factors"]) + 1
        )
        assert_reduced(image, "max")
    assert files(image / "0") == before


def test_levels_that_an_image_came_with_are_kept_and_continued(tmp_path):
    path = ome_image(tmp_path / "image.ome.zarr", [DATA, DATA[:, ::2, ::2]], [[1, 1, 1], [1, 2, 2]])
    before, identity = files(path / "1"), vp.open(path, level=1).identity()
    with pytest.raises(vp.InputError, match=r"level 1 of .* is reduced by"):
        vp.pyramid(path, factors=[2, 2])
    run(vp.pyramid(path, factors=[(1, 2, 2), 2]), overwrite=True)
    assert (files(path / "1"), vp.open(path, level=1).identity()) == (before, identity)
    assert_reduced(path, first=2)


def test_a_folder_in_the_way_of_a_level_is_left_alone(image):
    (image / "2").mkdir()
    (image / "2" / "notes.txt").write_text("mine")
    before = files(image)
    with pytest.raises(vp.InputError, match="in the way"):
        run(vp.pyramid(image), overwrite=True)
    assert files(image) == before


def bare_group(tmp_path):
    group = zarr.open_group(tmp_path / "data.zarr", zarr_format=2).create_group("raw")
    group.create_array("s0", data=DATA, chunks=(8, 8, 8), attributes={"resolution": [4, 4, 4]})
    return tmp_path / "data.zarr/raw"


@pytest.mark.parametrize("listed", [True, False])
def test_no_level_shows_until_all_are_complete_and_the_run_resumes(tmp_path, image, listed):
    path = image if listed else bare_group(tmp_path)
    options = {"block": (4, 8, 8), "storage": vp.Storage(chunks=4)}
    result = vp.pyramid(path, **options)
    total = sum(stage.blocks for stage in vp.plan(result).stages)
    with interrupted(after=3):
        run(result)
    assert len(levels(path)) == 1
    np.testing.assert_array_equal(vp.open(path).read(), DATA)
    assert run(vp.pyramid(path, **options)).computed == total - 3
    assert_reduced(path)


def test_the_block_counts_voxels_of_the_first_added_level_whose_chunks_give_way(image):
    usual = [level.shape for level in vp.pyramid(image).levels()]
    result = vp.pyramid(image, block=5)
    assert run(result).computed == 2 * 2 * 4 + 1 * 1 * 2
    assert [level.shape for level in levels(image)] == usual == [DATA.shape, (9, 10, 16), (5, 5, 8)]
    assert [level.meta.chunks for level in levels(image)] == [(8, 8, 8), (5, 5, 5), (5, 5, 5)]
    assert_reduced(image)


def test_another_block_replaces_the_added_levels_only_when_asked(image):
    run(vp.pyramid(image, block=8))
    with pytest.raises(vp.StaleOutput, match="block"):
        run(vp.pyramid(image, block=5))
    run(vp.pyramid(image, block=5), on_change="redo")
    assert_reduced(image)


def test_a_block_may_not_cut_the_shards_that_added_levels_inherit(tmp_path):
    path = made(vp.convert(DATA, tmp_path / "image.ome.zarr", storage=vp.Storage(chunks=4, shards=8))).path
    with pytest.raises(vp.InputError, match="not a multiple of the shards"):
        vp.pyramid(path, block=4)
    run(vp.pyramid(path, block=8))
    assert_reduced(path)


def test_a_level_that_was_deleted_by_hand_is_made_again(image):
    run(vp.pyramid(image))
    shutil.rmtree(image / "1")
    run(vp.pyramid(image))
    assert len(levels(image)) == 3
    assert_reduced(image)


@pytest.mark.parametrize(
    "stated", [{}, {"resolution": [2, 2, 4]}, {"resolution": [2, 2, 4], "offset": [6, 8, 4]}]
)
def test_n5_levels_get_their_factors(tmp_path, stated):
    path = tmp_path / "data.n5/raw"
    spec = {"driver": "n5", "kvstore": f"file://{path}/s0", "metadata": {"blockSize": [8, 8, 8], **stated}}
    ts.open(spec, create=True, shape=DATA.T.shape, dtype="uint16").result().write(DATA.T).result()
    before, identity = files(path / "s0"), vp.open(path).identity()
    run(vp.pyramid(path / "s0", factors=[(1, 2, 2), 2]))
    assert (files(path / "s0"), vp.open(path).identity()) == (before, identity)
    assert json.loads((path / "s2/attributes.json").read_text())["downsamplingFactors"] == [4, 4, 2]
    assert json.loads((path / "attributes.json").read_text())["scales"] == [[1, 1, 1], [2, 2, 1], [4, 4, 2]]
    assert_reduced(path)


@pytest.mark.parametrize(
    "name", ["v02_omezarrpy", "v03_omezarrpy_cyx", "v04_ngffzarr", "v04_ngio_tczyx_labels", "v05_ngffzarr"]
)
@pytest.mark.slow
def test_images_of_other_writers_can_be_continued(tmp_path, data, name):
    path = shutil.copytree(data / f"formats/ome_zarr/{name}.zarr", tmp_path / "image.zarr")
    for each in (path, *path.rglob("*")):
        each.chmod(0o755)
    before = levels(path)
    identities = [v.identity() for v in before]
    run(vp.pyramid(path, storage=vp.Storage(chunks=max(before[-1].shape[-1] // 3, 1))))
    assert [v.identity() for v in levels(path)[: len(before)]] == identities
    assert_reduced(path, first=len(before))


def scaled(tmp_path, gain, name="scaled.ome.zarr", **storage):
    storage = vp.Storage(chunks=8, **storage)
    return vp.map_blocks(DATA, tmp_path / name, fn=lambda a: a * gain, storage=storage)


def test_a_lazy_result_gets_levels_in_the_run_that_makes_it(tmp_path):
    image = scaled(tmp_path, 2)
    coarse = vp.open(vp.pyramid(image), level=1)
    copy = vp.map_blocks(coarse, tmp_path / "copy.zarr", fn=lambda block: block)
    table = vp.measure(image, tmp_path / "table.csv")
    run(copy, table)
    assert_reduced(image.path)
    validate(image.path)
    np.testing.assert_array_equal(copy.read(), levels(image.path)[1].read())
    assert run(vp.measure(image.path, table.path), vp.pyramid(image.path)).computed == 0


@pytest.mark.parametrize("policy", [{"on_change": "redo"}, {"overwrite": True}])
@pytest.mark.parametrize(
    "place",
    [{}, {"name": "data.n5/raw"}, {"name": "data.zarr/raw/s0", "format": "zarr"}],
    ids=["ome", "n5", "s0"],
)
@pytest.mark.slow
def test_levels_do_not_outlive_the_result_that_they_were_made_from(tmp_path, policy, place):
    path = made(vp.pyramid(scaled(tmp_path, 2, **place))).path
    run(vp.pyramid(scaled(tmp_path, 3, **place)), **policy)
    np.testing.assert_array_equal(vp.open(path).read(), DATA * 3)
    assert_reduced(path)
    run(scaled(tmp_path, 4, **place), **policy)
    assert len(levels(path)) == 1
    assert not list(tmp_path.rglob("s1"))


def test_levels_are_not_replaced_under_a_reader_in_the_same_run(tmp_path, image):
    run(vp.pyramid(image))
    reader = vp.map_blocks(vp.open(image, level=1), tmp_path / "copy.zarr", fn=lambda block: block)
    with pytest.raises(vp.InputError, match="would replace the levels"):
        run(vp.pyramid(image, method="max"), reader, on_change="redo")
    run(vp.pyramid(image), reader)
    assert_reduced(image)


@pytest.mark.parametrize(
    ("opening", "options", "message"),
    [
        ({"roi": np.s_[:4, :4, :4]}, {}, "leave out roi="),
        ({"axes": "cyx"}, {}, "is read as cyx"),
        ({"labels": True}, {"method": "mean"}, "marked as labels"),
        ({}, {"block": 6, "storage": vp.Storage(chunks=4)}, "not a multiple of the chunks"),
        ({}, {"storage": vp.Storage("n5")}, "take the format"),
        ({}, {"storage": vp.Storage(shards=16)}, "take the format"),
    ],
)
def test_what_cannot_be_done_in_place_is_refused(image, opening, options, message):
    with pytest.raises(vp.InputError, match=message):
        vp.pyramid(vp.open(image, **opening), **options)


def test_arrays_with_no_group_are_refused(tmp_path):
    zarr.create_array(tmp_path / "bare.zarr", data=DATA)
    for source in (DATA, tmp_path / "bare.zarr"):
        with pytest.raises(vp.InputError, match="give an output"):
            vp.pyramid(source)


def ids(image, name="cells"):
    path = f"{getattr(image, 'path', image)}/labels/{name}"
    return vp.map_blocks(image, path, fn=lambda a: resampled.IDS[a % 4], dtype="uint64", block=8)


def grids(path):
    return [(v.shape, v.voxel_size, v.translation) for v in levels(path)]


def test_labels_get_the_grids_of_their_image(tmp_path):
    arrays = [DATA, DATA[:, :20:2, :30:2], DATA[:8:2, :20:4, :28:4]]  # odd edges dropped, and no shift stated
    image = ome_image(tmp_path / "image.ome.zarr", arrays, [[2, 1, 1], [2, 2, 2], [4, 4, 4]])
    cells = made(ids(image))
    assert grids(cells.path) == grids(image)
    expected = resampled.coarser(cells.read()[..., :30], (1, 2, 2), "mode")
    np.testing.assert_array_equal(levels(cells.path)[1].read(), expected)
    validate(image)
    assert run(ids(image)).computed == 0


def test_labels_follow_when_their_image_gains_or_loses_levels(image):
    cells = made(ids(image))
    before = files(f"{cells.path}/s0")
    for factors in ([2, 2], [3]):
        run(vp.pyramid(image, factors=factors), on_change="redo")
        assert grids(cells.path) == grids(image)
        assert_reduced(cells.path, "mode")
        assert run(ids(image)).computed == 0
    assert files(f"{cells.path}/s0") == before


@pytest.mark.parametrize("asked", [False, True])
def test_an_image_its_labels_and_the_levels_of_both_come_from_one_run(tmp_path, asked):
    def results():
        image = scaled(tmp_path, 1)
        return [vp.pyramid(ids(image), method="nearest") if asked else ids(image), vp.pyramid(image)]

    run(cells := results())
    assert grids(cells[0].path) == grids(cells[1].path)
    assert len(grids(cells[0].path)) == 3
    assert run(results()).computed == run(ids(scaled(tmp_path, 1))).computed == 0
    validate(cells[1].path)


def test_a_result_remembers_nothing_of_the_labels_in_its_last_run(image):
    zarr.open_group(image).create_group("labels", attributes={"labels": ["theirs"]})
    theirs = ome_image(image / "labels/theirs", [DATA % 3], [[25, 9.8, 9.8]])
    result = vp.pyramid(image)
    vp.plan(result, vp.pyramid(theirs))
    assert "labels/theirs was left" in run(result).findings[str(image)][-1]


def test_labels_do_not_bring_along_the_image_pyramid_of_an_earlier_plan(image):
    zarr.open_group(image).create_group("labels", attributes={"labels": ["theirs"]})
    labels = vp.pyramid(ome_image(image / "labels/theirs", [DATA % 3], [[25, 9.8, 9.8]]))
    vp.plan(vp.pyramid(image), labels)
    run(labels)
    assert len(levels(image)) == 1


def test_labels_get_the_levels_that_their_image_has_when_they_run(image):
    zarr.open_group(image).create_group("labels", attributes={"labels": ["theirs"]})
    result = vp.pyramid(ome_image(image / "labels/theirs", [DATA % 3], [[25, 9.8, 9.8]]))
    run(vp.pyramid(image))
    assert grids(made(result).path) == grids(image)


def test_labels_may_not_have_other_levels_than_their_image(image):
    cells = made(ids(image))
    with pytest.raises(vp.InputError, match="must have the levels of that image"):
        run(vp.pyramid(cells.path, factors=[2]))


def test_labels_of_another_writer_are_named_and_left_until_asked(image):
    zarr.open_group(image).create_group("labels", attributes={"labels": ["theirs"]})
    theirs = ome_image(image / "labels/theirs", [DATA % 3], [[25, 9.8, 9.8]])
    assert "labels/theirs was left" in run(vp.pyramid(image)).findings[str(image)][-1]
    assert len(levels(theirs)) == 1
    run(vp.pyramid(theirs))
    assert grids(theirs) == grids(image)
    assert_reduced(theirs, "mode")


@pytest.mark.slow
def test_tiles_become_a_pyramid_with_labels_and_a_table_in_one_run(tmp_path):
    tiles.make_tiles(tmp_path / "tiles", grid=(1, 2), shape=(16, 64, 64), overlap=0.3, stage_error=3)

    def results(**registering):
        opened = vp.open_tiles(tmp_path / "tiles")
        layout = vp.register(opened, tmp_path / "layout.json", **registering)
        fused = vp.fuse(opened, tmp_path / "fused.ome.zarr", layout=layout, storage=vp.Storage(chunks=16))
        cells = vp.segment(fused, f"{fused.path}/labels/cells", model=vp.Threshold(150))
        return (
            vp.pyramid(fused),
            vp.pyramid(cells),
            vp.measure(cells, tmp_path / "cells.csv", intensity=fused),
        )

    for options in ({}, {"max_shift": 9}):
        run(made_now := results(**options), on_change="redo", workers=0 if options else 1)
        fused, cells, table = made_now
        assert grids(cells.path) == grids(fused.path)
        assert_reduced(fused.path)
        assert_reduced(cells.path, "mode")
        assert table.read()["voxels"].sum() == np.count_nonzero(cells.read())
        assert run(results(**options)).computed == 0
