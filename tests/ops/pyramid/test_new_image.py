import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
import tensorstore as ts
import zarr
from hypothesis import given
from hypothesis import strategies as st

import volproc as vp
from tests import resampled
from tests.properties import examples
from tests.scaled import files, interrupted, levels, made, noise, run, validate
from volproc.storage.reader import Reader

METHODS = ["mean", "gaussian", "mode", "nearest", "max", "min"]
pytestmark = pytest.mark.usefixtures("in_scratch")


@pytest.fixture
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def build(source, chunks=4, out="out.ome.zarr", **options):
    return levels(made(vp.pyramid(source, out, storage=vp.Storage(chunks=chunks), **options)).path)


@st.composite
def cases(draw):
    shape = draw(st.lists(st.integers(1, 11), min_size=2, max_size=3))
    step = st.tuples(*[st.integers(1, 3)] * len(shape)).filter(lambda factors: max(factors) > 1)
    return shape, draw(st.lists(step, min_size=1, max_size=3)), draw(st.integers(2, 5))


@pytest.mark.parametrize("method", METHODS)
@examples(7)
@given(cases(), st.sampled_from(["uint8", "float32"]), st.sampled_from([1, 2, 6]))
@pytest.mark.slow
def test_each_level_is_the_whole_level_before_it_reduced(method, case, dtype, chunks_in_block):
    shape, factors, chunks = case
    data = noise(shape, dtype) % (4 if method == "mode" else 251)
    options = {"factors": factors, "method": method, "block": chunks_in_block * chunks}
    with tempfile.TemporaryDirectory(dir=".") as folder:
        found = [v.read() for v in build(data, chunks, f"{folder}/o.zarr", **options)]
    np.testing.assert_array_equal(found[0], data)
    for finer, level, step in zip(found[:-1], found[1:], factors, strict=True):
        tolerance = 0.5 + 1e-9 if dtype == "uint8" else 1e-4
        np.testing.assert_allclose(level, resampled.coarser(finer, step, method), rtol=0, atol=tolerance)


@pytest.mark.parametrize("method", ["mean", "gaussian", "mode"])
@pytest.mark.parametrize(("chunks", "block"), [(4, 4), (2, (4, 12, 12)), (None, (5, 7, 19))])
def test_blocks_do_not_show(method, chunks, block):
    data = noise((13, 22, 19)) % 5 * 50
    whole = build(data, 32, "whole.zarr", factors=[2, 3, 2], method=method)
    parts = build(data, chunks, "parts.zarr", factors=[2, 3, 2], method=method, block=block)
    for one, other in zip(whole, parts, strict=True):
        np.testing.assert_array_equal(one.read(), other.read())


@pytest.mark.parametrize(
    ("storage", "other_storage", "opening", "is_copied"),
    [
        ({}, {}, {}, True),
        ({"format": "ome-zarr-0.4"}, {}, {}, True),
        ({"shards": 8}, {}, {}, True),
        ({}, {"chunks": 2}, {}, False),
        ({}, {"shards": 8}, {}, False),
        ({}, {"codec": "gzip"}, {}, False),
        ({}, {"format": "ome-zarr-0.4"}, {}, False),
        ({}, {}, {"axes": "cxyz"}, False),
        ({}, {}, {"channel": [1, 0]}, False),
    ],
)
def test_files_of_level_0_are_copied_only_if_they_suit(
    monkeypatch, storage, other_storage, opening, is_copied
):
    data = noise((2, 11, 11, 11))
    data[:, :8, :8, :8] = 0
    storage = {"chunks": 4} | storage
    made(vp.convert(vp.open(data, axes="czyx"), "raw.ome.zarr", storage=vp.Storage(**storage)))
    source = vp.open("raw.ome.zarr", **opening)
    copied, read_bytes = [], Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: copied.append(path) or read_bytes(path))
    options = {"factors": [2], "storage": vp.Storage(**storage | other_storage)}
    found = levels(made(vp.pyramid(source, "out.ome.zarr", **options)).path)
    assert any(path.name.isdecimal() for path in copied) == is_copied
    assert np.array_equal(zarr.open_array("out.ome.zarr/s0")[:], source.read())
    expected = levels(made(vp.pyramid(vp.open(source.read(), axes="czyx"), "plain.ome.zarr", **options)).path)
    assert np.array_equal(found[1].read(), expected[1].read())
    assert files("out.ome.zarr/s0").keys() == files("plain.ome.zarr/s0").keys()


@pytest.mark.parametrize("method", [None, "nearest", "max", "min"])
def test_no_level_invents_an_id(method):
    data = np.random.default_rng(0).choice(resampled.IDS, (5, 5, 5)).repeat(3, 0).repeat(3, 1).repeat(3, 2)
    found = build(data, method=method)
    assert len(found) == 3
    assert set(found[1].read().ravel().tolist()) == set(resampled.IDS.tolist())
    assert set(found[2].read().ravel().tolist()) <= set(resampled.IDS.tolist())


def test_levels_have_their_scale_and_half_voxel_shift():
    found = build(vp.open(noise((8, 8, 8)), voxel_size=4, unit="nm"), factors=[2, 2])
    assert [(v.voxel_size[0], v.translation[0], v.unit) for v in found] == [
        (size, at, "nanometer") for size, at in [(4, 0), (8, 2), (16, 6)]
    ]
    validate("out.ome.zarr")


def test_an_odd_edge_is_kept_and_not_darkened():
    found = build(np.arange(11.0)[None], factors=[2])
    assert found[1].read().tolist() == [[0.5, 2.5, 4.5, 6.5, 8.5, 10]]


def test_means_are_rounded_and_not_truncated():
    assert build(np.array([[255, 255], [255, 254]], np.uint8), factors=[2])[1].read().tolist() == [[255]]


@pytest.mark.parametrize(
    ("size", "expected"),
    [((4, 1, 1), [(4, 2, 2), (4, 4, 4), (8, 8, 8)]), ((25, 9.8, 9.8), [(25, 19.6, 19.6), (50, 39.2, 39.2)])],
)
def test_the_default_steps_make_voxels_approach_cubes(size, expected):
    found = build(vp.open(noise((8, 32, 32)), voxel_size=size))
    assert [v.voxel_size for v in found[: len(expected) + 1]] == [size, *expected]
    assert max(found[-1].shape) <= 4 < max(found[-2].shape)


def test_min_length_ends_the_default_steps():
    assert [v.shape for v in build(noise((40, 64)), min_length=10)] == [(40, 64), (20, 32), (10, 16)]


def test_channels_and_time_points_stay_apart():
    data = noise((2, 3, 5, 9, 8))
    found = build(data, factors=[2, (1, 2, 2)], block=4)
    once = ts.downsample(ts.array(data), [1, 1, 2, 2, 2], "mean").read().result()
    np.testing.assert_array_equal(found[1].read(), once)
    np.testing.assert_array_equal(found[2].read(), ts.downsample(ts.array(once), [1, 1, 1, 2, 2], "mean"))


def test_a_nan_does_not_spread():
    data = np.array([[1, np.nan, np.nan, np.nan], [3, 5, np.nan, np.nan]])
    np.testing.assert_array_equal(build(data, factors=[2])[1].read(), [[3, np.nan]])


def test_a_mask_stays_a_mask():
    found = build(np.eye(4, dtype=bool).repeat(2, 0).repeat(2, 1))[1].read()
    assert found.dtype == bool
    np.testing.assert_array_equal(found, np.eye(4))


def test_the_source_is_read_once_and_level_0_never(monkeypatch):
    result = vp.pyramid(data := noise((16, 16, 16)), "out.zarr", block=8, storage=vp.Storage(chunks=2))
    voxels, read = {}, Reader.read

    def counting(reader, index):
        found = read(reader, index)
        voxels[reader.path, reader.level] = voxels.get((reader.path, reader.level), 0) + found.size
        return found

    monkeypatch.setattr(Reader, "identity", lambda reader: "not sampled")
    monkeypatch.setattr(Reader, "read", counting)
    run(result)
    assert voxels.pop((None, 0)) == data.size
    assert 0 < sum(voxels.values()) <= data.size / 64


def test_n5_levels_state_their_factors(tmp_path):
    source = vp.open(noise((8, 16, 16)), voxel_size=(4, 2, 2), unit="nm")
    found = build(source, out="out.n5/raw", factors=[(1, 2, 2), 2])
    stated = [json.loads((tmp_path / f"out.n5/raw/s{n}/attributes.json").read_text()) for n in range(3)]
    assert [each["downsamplingFactors"] for each in stated] == [[1, 1, 1], [2, 2, 1], [4, 4, 2]]
    assert (found[2].voxel_size, found[2].translation) == ((8, 8, 8), (2, 3, 3))


def test_shards_hold_the_same_levels():
    data = noise((20, 20, 20))
    run(vp.pyramid(data, "sharded.zarr", block=8, storage=vp.Storage(chunks=4, shards=8)))
    for one, other in zip(levels("sharded.zarr"), build(data), strict=True):
        np.testing.assert_array_equal(one.read(), other.read())


def test_an_interrupted_pyramid_lists_nothing_and_resumes(tmp_path):
    data = noise((16, 16, 16))
    result = vp.pyramid(data, "out.ome.zarr", block=8, storage=vp.Storage(chunks=4))
    total = sum(stage.blocks for stage in vp.plan(result).stages)
    with interrupted(after=3):
        run(result)
    assert "multiscales" not in (tmp_path / "out.ome.zarr/zarr.json").read_text()
    with pytest.raises(vp.StaleOutput, match="block"):
        run(vp.pyramid(data, "out.ome.zarr", block=(8, 8, 16), storage=vp.Storage(chunks=4)))
    assert run(result).computed == total - 3
    for one, other in zip(levels("out.ome.zarr"), build(data, out="other.zarr"), strict=True):
        np.testing.assert_array_equal(one.read(), other.read())


@pytest.mark.slow
def test_redoing_with_another_last_step_leaves_every_level_filled():
    data, options = noise((32, 32)), {"block": 8, "storage": vp.Storage(chunks=2)}
    run(vp.pyramid(data, "out.zarr", factors=[2, 2, 2, 2], **options))
    run(vp.pyramid(data, "out.zarr", factors=[2, 2, 4], **options), on_change="redo")
    for one, other in zip(levels("out.zarr"), build(data, factors=[2, 2, 4]), strict=True):
        np.testing.assert_array_equal(one.read(), other.read())


@pytest.mark.slow
def test_workers_make_a_pyramid_of_a_lazy_result_and_levels_in_place():
    data, storage = noise((16, 40, 40)), vp.Storage(chunks=8)
    doubled = vp.map_blocks(data, "doubled.zarr", fn=lambda block: block * 2, block=8)
    run(vp.pyramid(doubled, "copy.zarr", storage=storage), vp.pyramid(doubled), workers=2)
    for path in ("copy.zarr", "doubled.zarr"):
        assert len(levels(path)) == 4
        np.testing.assert_array_equal(
            levels(path)[1].read(), np.rint(resampled.coarser(data * 2, [2] * 3, "mean"))
        )


def test_a_stage_writes_all_the_levels_in_which_the_block_covers_whole_chunks():
    result = vp.pyramid(noise((64, 64)), "out.zarr", block=8, storage=vp.Storage(chunks=4))
    stages = [(stage.name, stage.grid.block) for stage in result.operation.stages()]
    assert stages == [("levels 0-1", (8, 8)), ("levels 2-3", (8, 8)), ("level 4", (4, 4))]


@pytest.mark.parametrize("block", [48, (1, 500, 500), 1000])
def test_the_block_changes_the_default_chunks_but_not_the_levels(block):
    zarr.create_array("large.zarr", shape=(600, 3000, 2500), chunks=(128, 128, 128), dtype="uint16")
    usual, given = (vp.pyramid("large.zarr", "out.zarr", block=each) for each in (None, block))
    assert [v.shape for v in given.levels()] == [v.shape for v in usual.levels()]
    for stage in given.operation.stages():
        assert stage.grid.block == tuple(np.minimum(block, stage.grid.shape))
    assert_blocks_share_no_chunk(given)


@pytest.mark.parametrize("storage", [{}, {"chunks": (16, 96, 96)}, {"chunks": 64, "shards": 256}])
@pytest.mark.parametrize("factors", [None, [(1, 2, 2), 3, 2, 5]])
def test_the_default_blocks_of_a_huge_volume_share_no_chunk(storage, factors):
    zarr.create_array("huge.zarr", shape=(3001, 9000, 7777), chunks=(64, 256, 256), dtype="uint16")
    result = vp.pyramid("huge.zarr", "out.zarr", factors=factors, storage=vp.Storage(**storage))
    assert 1 < len(result.operation.stages()) <= len(result.levels())
    assert_blocks_share_no_chunk(result)


def assert_blocks_share_no_chunk(result):
    for stage in result.operation.stages():
        for level in stage.outputs:
            block = np.multiply(stage.grid.block, stage.outputs[0].voxel_size) / level.voxel_size
            is_divided = np.less(stage.grid.block, stage.grid.shape)
            assert not (block % (level.meta.shards or level.meta.chunks))[is_divided].any()


def test_the_plan_shows_the_method_and_says_that_it_guessed():
    text = str(vp.plan(vp.pyramid(noise((8, 8), "uint32"), "out.zarr", factors=[2])))
    assert "mode by 2x2" in text
    assert "labels=False" in text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "mean"}, "marked as labels"),
        ({"method": "gaussian"}, "marked as labels"),
        ({"method": "cubic"}, "method must be one of"),
        ({"factors": 2}, "list of 1 to 40 steps"),
        ({"factors": []}, "list of 1 to 40 steps"),
        ({"factors": (1, 2, 2)}, r"write \[\(1, 2, 2\)\]"),
        ({"factors": [(2, 2)]}, "3 spatial axes"),
        ({"factors": [1.5]}, "whole number"),
        ({"factors": [10**12]}, "by 2 to 65536"),
        ({"factors": [2], "min_length": 4}, "not both"),
        ({"min_length": 0}, "at least 1"),
        ({"block": 0}, "block must be a whole number of at least 1"),
        ({"block": (4, 4)}, "3 spatial axes"),
        ({"block": 6, "storage": vp.Storage(chunks=4)}, "not a multiple of the chunks"),
        ({"block": 2, "storage": vp.Storage(chunks=2, shards=4)}, "not a multiple of the shards"),
        ({"storage": vp.Storage("zarr")}, "has one level"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(tmp_path, options, message):
    with pytest.raises(vp.InputError, match=message):
        vp.pyramid(vp.open(noise((8, 8, 8)), labels=True), "out.zarr", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("side", [2048, 12000])
def test_a_stack_of_slices_is_read_in_whole_slices_or_the_plan_says_so(side):
    zarr.create_array("slices.zarr", shape=(3000, side, side), chunks=(1, side, side), dtype="uint8")
    result = vp.pyramid("slices.zarr", "out.zarr")
    assert result.operation.stages()[0].grid.block[1:] == (side, side)
    assert all(2**17 <= np.prod(level.meta.chunks) <= 2**22 for level in result.levels())
    cubes = vp.pyramid("slices.zarr", "out.zarr", storage=vp.Storage(chunks=128))
    assert "volproc convert" in cubes.operation.notes()[-1]
