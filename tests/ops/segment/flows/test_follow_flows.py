"""`vp.FollowFlows` on generated flows. Only the comparisons with Cellpose need it installed."""

import logging
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import volproc as vp
from tests.flows import assert_like_cellpose, ideal_flows, segmented
from tests.networks import balls
from tests.properties import examples
from tests.runs import QUIET
from volproc.algorithms.labels import renumber
from volproc.algorithms.segmentation.cells import cells

slow = partial(pytest.param, marks=pytest.mark.slow)


def opened(flows):
    return vp.open(flows, axes="czyx" if flows.ndim == 4 else "cyx")


def plane_by_plane(labels, noise):
    return np.stack([ideal_flows(plane, noise, seed) for seed, plane in enumerate(labels)], axis=1)


@pytest.mark.cellpose
@pytest.mark.parametrize("shape", [(150, 170), slow((30, 44, 50))])
@pytest.mark.parametrize("noise", [0.5, 2])
def test_noisy_flows_give_the_objects_that_cellpose_makes_of_them(tmp_path, shape, noise):
    from cellpose import dynamics

    flows = ideal_flows(cells(shape, 16, keep=0.8), noise)
    options = {"cellprob_threshold": 0.5, "flow_threshold": 0.5, "niter": 150}
    expected = dynamics.resize_and_compute_masks(
        flows[:-1], flows[-1], do_3D=len(shape) == 3, min_size=-1, **options
    )
    found = segmented(opened(flows), tmp_path / "cells.zarr", vp.FollowFlows(**options), block=32, halo=8)
    assert found.max() > 20
    assert_like_cellpose(found, renumber(expected, min_size=15)[0])


@pytest.mark.parametrize(
    ("make_flows", "options"),
    [
        pytest.param(lambda: ideal_flows(cells((70, 90), 16), 2.5), {"flow_threshold": 0.9}, id="2D"),
        slow(lambda: ideal_flows(cells((24, 40, 40), 14), 3), {"min_size": 0}, id="3D"),
        slow(lambda: ideal_flows(cells((24, 40, 40), 14), 3), {"flow3D_smooth": (0.5, 1, 1)}, id="smoothed"),
        slow(lambda: plane_by_plane(cells((20, 50, 60), 14), 1.5), {"stitch_threshold": 0.1}, id="stitched"),
        slow(lambda: plane_by_plane(cells((6, 50, 60), 14), 1.5), {}, id="planes apart"),
    ],
)
def test_no_block_or_halo_changes_a_voxel(tmp_path, make_flows, options):
    flows, model = make_flows(), vp.FollowFlows(**options)
    whole = model(flows)
    assert whole.max() > 10
    for number, (block, halo) in enumerate([(13, 1), (29, None)]):
        found = segmented(opened(flows), tmp_path / f"{number}.zarr", model, block=block, halo=halo)
        assert np.array_equal(found, whole)


@pytest.mark.slow
@examples(25)
@given(
    seed=st.integers(0, 10**6),
    noise=st.floats(0, 4),
    block=st.tuples(st.integers(9, 40), st.integers(9, 40)),
    flow_threshold=st.sampled_from([0, 0.4, 1]),
)
def test_blocks_do_not_show_in_any_flows(tmp_path_factory, seed, noise, block, flow_threshold):
    flows = ideal_flows(cells((48, 56), 14, keep=0.8, seed=seed), noise, seed)
    model = vp.FollowFlows(flow_threshold=flow_threshold, min_size=0)
    out = tmp_path_factory.mktemp("blocks") / "cells.zarr"
    assert np.array_equal(segmented(opened(flows), out, model, block=block, halo=2), model(flows))


def test_an_object_far_larger_than_block_and_halo_is_whole(tmp_path):
    truth = balls((110, 110), [(55, 55)], radius=50)
    found = segmented(opened(ideal_flows(truth)), tmp_path / "cells.zarr", vp.FollowFlows(), block=22, halo=1)
    assert np.array_equal(found, truth)


def test_a_block_that_may_not_read_far_enough_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr("volproc.algorithms.flows.following.MAX_WINDOW_VOXELS", 0)
    flows = opened(ideal_flows(balls((110, 110), [(55, 55)], radius=50)))
    labels = vp.segment(
        flows, tmp_path / "cells.zarr", model=vp.FollowFlows(flow_threshold=0), block=22, halo=1
    )
    [findings] = vp.run(labels, **QUIET).findings.values()
    assert "the flows lead further than a block reads" in findings[-1]


def test_parts_of_an_object_that_do_not_touch_get_one_id_and_holes_are_filled(tmp_path):
    truth = balls((40, 60), [(20, 20)])
    truth[18:23, 36:40] = 1  # an island, beyond a gap of one pixel and a block's face
    ring = truth.copy()
    ring[11, 16] = 0
    flows = ideal_flows(ring)
    flows[1, 18:23, 36:40] = -5 * np.arange(6, 10)  # one long step crosses the gap
    found = segmented(
        opened(flows), tmp_path / "cells.zarr", vp.FollowFlows(flow_threshold=0), block=(40, 35)
    )
    assert ndimage.label(truth)[1] == 2
    assert np.array_equal(found, truth)


@pytest.mark.cellpose
def test_objects_that_match_equally_well_are_stitched_as_cellpose_does(tmp_path):
    from cellpose import utils

    planes = np.zeros((4, 30, 50), np.int32)
    planes[0, 8:22, 8:42] = 1
    planes[1, 8:22, 8:24], planes[1, 8:22, 26:42] = 1, 2  # a tie: both halves continue the object
    planes[2:, 8:22, 8:25], planes[2:, 8:22, 27:42] = 1, 2  # so only the better of these does
    expected = renumber(utils.stitch3D(planes.copy(), stitch_threshold=0.25))[0]
    model = vp.FollowFlows(flow_threshold=0, stitch_threshold=0.25)
    found = segmented(opened(plane_by_plane(planes, 0)), tmp_path / "cells.zarr", model, block=(1, 30, 25))
    assert expected.max() == 2
    assert np.array_equal(found, expected)


def test_voxels_that_are_not_numbers_are_background():
    truth = balls((40, 80), [(20, 20), (20, 60)])
    flows = ideal_flows(truth)
    flows[0, :, 40:] = np.nan
    assert np.array_equal(vp.FollowFlows()(flows), truth == 1)


def test_a_sweep_shows_each_combination_on_the_same_block(tmp_path, caplog):
    from PIL import Image

    flows = opened(ideal_flows(cells((90, 90), 16), noise=1.5))
    sweep = {"flow_threshold": [0.2, 0], "cellprob_threshold": np.array([-1, 2, 20])}
    with caplog.at_level(logging.WARNING, "volproc"):
        swept = vp.preview(flows, model=vp.FollowFlows(min_size=20), block=45, at=(50, 10), sweep=sweep)
    assert swept.options[1] == {"flow_threshold": 0.2, "cellprob_threshold": 2}
    for options, seen, count in zip(swept.options, swept.previews, swept.counts, strict=True):
        expected = renumber(vp.FollowFlows(min_size=20, **options)(flows)[45:, :45])
        assert np.array_equal(seen.labels, expected[0]) and count == expected[1]
    assert len(set(swept.counts)) > 2
    assert "with flow_threshold=0, cellprob_threshold=20: the model found no object" in caplog.text
    assert str(swept).splitlines()[1].split()[:3] == ["flow_threshold", "cellprob_threshold", "objects"]
    swept.save(tmp_path / "sheet.png")
    width, height = Image.open(tmp_path / "sheet.png").size
    assert width > 1.2 * height  # three columns and two rows


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((2, 8, 8), {}, "takes the channels"),
        ((4, 8, 8), {}, "takes the channels"),
        ((4, 4, 8, 8), {"stitch_threshold": 0.5}, "no channel dz"),
        ((3, 8, 8), {"stitch_threshold": 0.5}, "a z axis"),
        ((3, 8, 8), {"cellprob_threshold": "high"}, "finite number"),
        ((3, 8, 8), {"niter": -5}, "number of steps"),
        ((4, 4, 8, 8), {"flow3D_smooth": (1, 2)}, "has 2 numbers"),
    ],
)
def test_mistakes_are_refused_at_once(tmp_path, shape, options, message):
    with pytest.raises(vp.InputError, match=message):
        vp.segment(
            opened(np.ones(shape, np.float32)), tmp_path / "cells.zarr", model=vp.FollowFlows(**options)
        )
