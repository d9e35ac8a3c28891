"""The two steps against `CellposeModel.eval` on the whole volume, with either version of Cellpose."""

import os
from functools import partial

import numpy as np
import pytest
import tifffile
from scipy import ndimage

import volproc as vp
from tests.flows import assert_like_cellpose, segmented, whole_volume
from tests.networks import hills, installed
from tests.runs import QUIET
from volproc.algorithms.labels import renumber
from volproc.algorithms.segmentation.seams import seam_score

pytestmark = pytest.mark.cellpose
slow = partial(pytest.param, marks=pytest.mark.slow)


def pixels(batches):
    return sum(count * height * width for count, _, height, width in batches)


@pytest.mark.parametrize(
    ("shape", "block", "options"),
    [
        pytest.param((270, 430), 100, {}, id="2D"),
        slow((150, 333), 64, {"diameter": 19}, id="enlarged"),
        slow((620, 800), 256, {"cellprob_threshold": 1}, id="many network blocks"),
        slow((470, 610), 128, {"diameter": 43.3}, id="shrunk"),
        slow((100, 300), 64, {"augment": True}, id="augment"),
        slow((300, 500), 128, {"tile_overlap": 0.3, "niter": 60, "flow_threshold": 0.2}, id="options"),
        slow((20, 260, 250), (12, 100, 100), {}, id="3D"),
        slow((470, 24, 30), 64, {}, id="3D, long in z"),
        slow((16, 40, 400), (16, 20, 64), {"flow3D_smooth": 1.5}, id="smoothed"),
        slow((24, 50, 190), 32, {"anisotropy": 1.7, "diameter": 21}, id="anisotropic and resized"),
        slow((30, 60, 260), (7, 32, 100), {"stitch_threshold": 0.3}, id="stitched"),
        slow((12, 60, 180), (1, 32, 64), {"stitch_threshold": 0.6, "diameter": 22}, id="stitched, resized"),
    ],
)
def test_labels_and_work_are_those_of_the_whole_volume(
    cellpose, random_weights, batches, tmp_path, shape, block, options
):
    image = hills(shape, keep=0.3 if len(shape) == 3 and "stitch_threshold" not in options else 0.8)
    expected, _ = whole_volume(random_weights, image, **options)
    whole_pixels = pixels(batches)
    batches.clear()

    found = segmented(image, tmp_path / "cells.zarr", cellpose(**options), block=block)
    assert seam_score(expected, found, np.broadcast_to(block, len(shape))).cut >= 5
    assert_like_cellpose(found, expected)
    assert pixels(batches) == whole_pixels


def test_two_channels_are_picked_by_name_and_scaled_by_the_whole_volume(cellpose, random_weights, tmp_path):
    cells, nuclei = hills((90, 300)), hills((90, 300), diameter=30, seed=1)
    stored = np.stack([3000 * nuclei + 200, 0 * nuclei, 200 * cells + 10]).astype(np.uint16)
    names = {"axes": "CYX", "Channel": {"Name": ["DAPI", "empty", "GFP"]}}
    tifffile.imwrite(tmp_path / "raw.ome.tif", stored, metadata=names, photometric="minisblack")
    low, high = np.percentile(stored[[2, 0]], (1, 99), axis=(1, 2), keepdims=True)
    expected, _ = whole_volume(
        random_weights, ((stored[[2, 0]] - low) / (high - low)).astype(np.float32), ndim=2
    )

    model = partial(cellpose, normalize=True)
    found = segmented(
        tmp_path / "raw.ome.tif", tmp_path / "cells.zarr", model(channels=["GFP", "DAPI"]), block=64
    )
    assert expected.max() > 20
    assert_like_cellpose(found, expected)
    by_number = vp.segment(
        tmp_path / "raw.ome.tif", tmp_path / "cells.zarr", model=model(channels=[3, 1]), block=64
    )
    assert vp.run(by_number, **QUIET).computed == 0
    with pytest.raises(vp.InputError, match=r"'RFP' does not pick one channel.*DAPI"):
        vp.segment(tmp_path / "raw.ome.tif", tmp_path / "other.zarr", model=model(channels="RFP"))
    with pytest.raises(vp.InputError, match="names no channels"):
        model(channels="GFP")(cells)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((100, 280), {"diameter": 21}),
        slow((14, 40, 250), {"anisotropy": 2, "flow3D_smooth": 1, "diameter": 25, "niter": 120}),
        slow((8, 60, 250), {"stitch_threshold": 0.3}),
    ],
)
def test_flows_are_the_networks_whole_result_and_give_its_objects(
    cellpose, random_weights, tmp_path, shape, options
):
    image = hills(shape, keep=0.5)
    expected, expected_flows = whole_volume(random_weights, image, **options)
    flows = vp.flows(
        vp.open(image, voxel_size=0.5, unit="um"), tmp_path / "flows.ome.zarr", model=cellpose(**options)
    )
    lazy = segmented(flows, tmp_path / "lazy.zarr", vp.FollowFlows(), block=48)
    np.testing.assert_allclose(flows.read(), expected_flows, atol=0.005)
    assert_like_cellpose(lazy, expected)

    stored = vp.open(tmp_path / "flows.ome.zarr")
    assert stored.voxel_size == (0.5,) * len(shape)
    assert np.array_equal(vp.open(stored, channel="dx").read(), flows.read()[-2])
    assert np.array_equal(vp.FollowFlows()(stored), lazy)
    again = vp.segment(stored, tmp_path / "lazy.zarr", model=vp.FollowFlows(), block=48)
    assert vp.run(again, **QUIET).computed == 0


@pytest.mark.parametrize(
    ("shape", "options"), [((100, 800), {}), slow((20, 40, 500), {"cellprob_threshold": -3})]
)
def test_a_mask_saves_tiles_and_only_clears_the_labels(
    cellpose, random_weights, batches, tmp_path, shape, options
):
    image = hills(shape, keep=0.4)
    mask = np.broadcast_to(np.arange(shape[-1]) < 170, shape)
    unmasked = segmented(image, tmp_path / "all.zarr", cellpose(**options), block=64)
    all_pixels = pixels(batches)
    batches.clear()

    masked = segmented(image, tmp_path / "part.zarr", cellpose(**options), block=64, mask=mask[..., ::10])
    assert pixels(batches) <= 0.7 * all_pixels
    assert np.array_equal(masked, renumber(unmasked * mask, min_size=15)[0])

    flows = vp.flows(image, tmp_path / "flows.zarr", model=cellpose(), mask=mask)
    vp.run(flows, **QUIET)
    assert np.array_equal(flows.read().any(axis=0), mask)
    assert not vp.FollowFlows(cellprob_threshold=-1)(flows)[..., 171:].any()


@pytest.mark.slow
def test_preprocessing_and_time_points_give_what_the_whole_image_gives(
    cellpose, random_weights, tmp_path, monkeypatch
):
    monkeypatch.setattr("volproc.algorithms.flows.resizing._PIECE_VOXELS", 5000)
    series = np.stack([hills((120, 300), seed=seed) for seed in (1, 2)])
    steps = [(ndimage.uniform_filter, {"size": 3})]
    model = cellpose(diameter=26)
    found = segmented(
        vp.open(series, axes="tyx"), tmp_path / "cells.zarr", model, preprocess=steps, halo=2, block=80
    )
    for labels, image in zip(found, series, strict=True):
        expected, _ = whole_volume(random_weights, ndimage.uniform_filter(image, 3), diameter=26)
        assert_like_cellpose(renumber(labels)[0], expected)


def test_the_real_network_gets_cellposes_tiles_in_float32(random_weights, tmp_path):
    image = hills((20, 300))
    _, expected = whole_volume(random_weights, image, flow_threshold=0, niter=1)
    flows = vp.flows(
        image, tmp_path / "flows.zarr", model=vp.Cellpose(random_weights, normalize=False, gpu=False)
    )
    vp.run(flows, **QUIET)
    assert expected.std() > 0.01
    np.testing.assert_allclose(flows.read(), expected, atol=2e-4)


@pytest.mark.slow
def test_pretrained_weights_give_the_labels_of_the_whole_image(data, tmp_path):
    """It runs if Cellpose has its default weights, or if VOLPROC_TEST_FETCH lets it download them."""
    model = vp.Cellpose(diameter=22, normalize=False, gpu=False)
    if not os.path.exists(model.weights.path) and not os.environ.get("VOLPROC_TEST_FETCH"):
        pytest.skip("no pretrained weights: set VOLPROC_TEST_FETCH=1 where they can be downloaded")
    try:
        model.preflight()
    except vp.InputError as error:
        pytest.skip(f"no pretrained weights, in spite of VOLPROC_TEST_FETCH: {error}")
    nuclei = vp.open(data / "volumes" / "idr0062_nuclei_lamin_dapi.tif", channel=1)
    plane = nuclei[nuclei.shape[0] // 2]
    image = (plane / np.percentile(plane, 99)).astype(np.float32)
    path = model.weights.path if installed() == 4 else model.weights.pretrained
    expected, _ = whole_volume(path, image, diameter=22)
    assert expected.max() >= 5
    assert_like_cellpose(segmented(image, tmp_path / "cells.zarr", model, block=64), expected)
