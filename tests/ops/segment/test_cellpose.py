"""The real Cellpose, 3 or 4, around a network that needs no training."""

import http.server
import importlib.metadata
import logging
import shutil
import ssl
import threading
from functools import partial

import numpy as np
import pytest

import volproc as vp
from tests import networks
from tests.networks import balls
from volproc.algorithms.labels import renumber
from volproc.algorithms.segmentation.seams import seam_score
from volproc.ops.segment.models.cellpose.installed import cellpose_models, major_version

pytestmark = pytest.mark.cellpose
slow = partial(pytest.param, marks=pytest.mark.slow)
DISCS = balls((80, 120), [(20, 20), (40, 60), (60, 100)])
both_methods = pytest.mark.parametrize("method", ["flows", "blocks"])
BALLS = balls((36, 36, 72), [(18, 18, 17), (18, 18, 54)])


def lit(labels):
    return np.where(labels > 0, 200, 10).astype(np.uint8)


def same(found, expected):
    return np.array_equal(renumber(found)[0], renumber(expected)[0])


def segmented(image, out, model, **options):
    cells = vp.segment(image, out / "cells.ome.zarr", model=model, **options)
    vp.run(cells, workers=0, progress=False)
    return cells.read()


@pytest.fixture
def cellpose(uphill_weights):
    return partial(vp.Cellpose, uphill_weights, diameter=30, flow_threshold=0, niter=40)


@pytest.fixture
def calls(monkeypatch):
    """The image and options of each call of Cellpose."""
    seen, real = [], cellpose_models().CellposeModel.eval

    def spy(self, x, **options):
        seen.append((x.copy(), options))
        return real(self, x, **options)

    spy.__wrapped__ = real
    monkeypatch.setattr(cellpose_models().CellposeModel, "eval", spy)
    return seen


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("torch.backends.mps.is_available", lambda: False)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A folder that Cellpose downloads its pretrained models from, over loopback, into an empty cache."""
    (folder := tmp_path / "hub").mkdir()
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(cellpose_models(), "_MODEL_URL", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setattr(cellpose_models(), "MODEL_DIR", tmp_path / "cache")
        yield folder
        server.shutdown()


@pytest.mark.parametrize(
    ("truth", "ours", "theirs"),
    [
        (DISCS, {}, {}),
        slow(BALLS, {}, {"do_3D": True, "z_axis": 0}),
        slow(BALLS, {"stitch_threshold": 0.2}, {"stitch_threshold": 0.2, "z_axis": 0}),
    ],
)
def test_a_whole_array_gets_the_labels_that_cellpose_gives_it(cellpose, uphill_weights, truth, ours, theirs):
    image = lit(truth) + np.random.default_rng(0).integers(0, 20, truth.shape, np.uint8)
    itself = cellpose_models().CellposeModel(pretrained_model=str(uphill_weights))
    expected = itself.eval(image, diameter=30, flow_threshold=0, niter=40, **theirs)[0]
    assert expected.max() == truth.max()
    assert same(cellpose(**ours)(image), expected)


def test_the_real_network_runs_with_the_weights_of_the_file(random_weights, monkeypatch):
    outputs, kind = [], networks.network_class()
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", lambda *call: outputs.append(forward(*call)) or outputs[-1])
    vp.Cellpose(random_weights, gpu=False)(lit(DISCS))
    cellpose_models().CellposeModel(pretrained_model=str(random_weights)).eval(lit(DISCS))
    (ours, *_), (theirs, *_) = outputs
    assert ours.std() > 0
    assert ours.float().allclose(theirs.float(), atol=1e-4)


@pytest.mark.parametrize(
    ("truth", "block", "options"),
    [
        (DISCS, (40, 60), {}),
        slow(BALLS, (18, 36, 54), {}),
        slow(BALLS, (18, 36, 54), {"stitch_threshold": 0.2}),
    ],
)
@both_methods
def test_blocks_do_not_show(cellpose, tmp_path, truth, block, options, method):
    model = cellpose(**options, method=method)
    score = seam_score(model(lit(truth)), segmented(lit(truth), tmp_path, model, block=block), block)
    assert (score.cut > 0, score.wrong) == (True, 0)


@pytest.mark.cellpose(version=3)
@pytest.mark.parametrize("shape", [(70, 90), (21, 37, 45)])
def test_the_network_pools_each_block_as_it_pools_the_whole_volume(cellpose, monkeypatch, tmp_path, shape):
    image, places = np.zeros(shape, np.uint8), []
    image[(19,) * len(shape)] = 1

    def forward(net, batch):
        places.extend((batch[:, 0].nonzero()[:, 1:] % 8).tolist())
        return networks.uphill(net, 0 * batch)

    monkeypatch.setattr(networks.network_class(), "forward", forward)
    model = cellpose(normalize=False, method="blocks")
    model(image)
    whole = places.copy()
    segmented(image, tmp_path, model, block=(21, 19, 23)[-len(shape) :], halo=(1, 6, 7)[-len(shape) :])
    assert places == 5 * whole


def test_faint_noise_beside_bright_nuclei_makes_no_objects(cellpose, tmp_path):
    truth = balls((64, 256), [(32, 20), (32, 60)])
    image = lit(truth) + np.random.default_rng(0).integers(0, 12, truth.shape, np.uint8)
    assert cellpose()(image[:, 128:]).any()  # scaled alone, the noise is cells
    assert same(segmented(image, tmp_path, cellpose(), block=64), truth)


@both_methods
def test_an_object_that_fills_a_small_block_is_kept(cellpose, tmp_path, method):
    truth = balls((30, 120), [(15, 104)])
    assert same(segmented(lit(truth), tmp_path, cellpose(method=method), block=(30, 90), halo=2), truth)


@both_methods
def test_min_size_counts_the_whole_object(cellpose, tmp_path, method):
    truth = balls((40, 120), [(20, 60)])
    image = lit(truth + balls(truth.shape, [(20, 20)], radius=9))
    model = cellpose(min_size=500, method=method)
    assert same(segmented(image, tmp_path, model, block=(40, 60), halo=3), truth)
    assert same(model(image), truth)


@pytest.mark.parametrize("options", [{}, {"stitch_threshold": 0.2}])
def test_a_volume_of_one_plane_is_segmented_as_that_plane(cellpose, tmp_path, options):
    assert same(segmented(lit(DISCS)[None], tmp_path, cellpose(**options), block=64), DISCS[None])


@pytest.mark.parametrize("shape", [(1, 40), (40, 1), (2, 40, 40), (3, 1, 40), (5, 40, 2)])
@pytest.mark.parametrize("diameter", [30, 100])
def test_thin_arrays_keep_their_shape(cellpose, tmp_path, shape, diameter):
    image = np.random.default_rng(0).integers(0, 200, shape, np.uint8)
    assert cellpose(diameter=diameter)(image).shape == shape
    assert segmented(image, tmp_path, cellpose(diameter=diameter)).shape == shape


def test_stitching_gives_a_new_id_after_an_empty_plane(cellpose, tmp_path):
    truth = np.stack([DISCS, 0 * DISCS, np.where(DISCS > 0, DISCS + 3, 0)])
    assert same(cellpose(stitch_threshold=0.2)(lit(truth)), truth)
    assert same(segmented(lit(truth), tmp_path, cellpose(stitch_threshold=0.2)), truth)


@both_methods
def test_planes_stay_apart_without_3d_or_stitching(cellpose, tmp_path, method):
    truth = np.stack([np.where(DISCS > 0, DISCS + 3 * z, 0) for z in range(3)])
    assert same(
        segmented(lit(truth), tmp_path, cellpose(do_3D=False, method=method), block=(2, 80, 60)), truth
    )


def test_anisotropy_and_halo_come_from_the_voxel_size(cellpose, calls, tmp_path):
    truth = balls((10, 36, 36), [(5, 18, 18)], squash=4)
    labels = segmented(vp.open(lit(truth), voxel_size=(2, 0.5, 0.5)), tmp_path, cellpose(method="blocks"))
    assert labels.max() == 1
    assert [(options["do_3D"], options["anisotropy"]) for _, options in calls] == [(True, 4)]
    assert cellpose().halo((2, 0.5, 0.5)) == cellpose(anisotropy=4).halo((1, 1, 1)) == (8, 30, 30)
    assert cellpose(diameter=17.5).halo((1, 1)) == (18, 18)


def test_each_channel_has_its_own_range_and_channels_picks_them(cellpose, calls):
    image = np.stack([1000 + 7 * lit(DISCS[::-1]).astype(np.uint16), lit(DISCS)])
    assert same(cellpose(channels=[2, 1])(image, voxel_size=(1, 1)), DISCS)
    np.testing.assert_allclose(calls[0][0], np.stack([DISCS > 0, DISCS[::-1] > 0], axis=-1))


def test_channels_that_cellpose_would_drop_are_refused(cellpose, tmp_path):
    with pytest.raises(vp.InputError, match=r"at most [23] channels, but .* has 4"):
        vp.segment(np.zeros((4, 8, 8, 8), np.uint8), tmp_path / "out.zarr", model=cellpose())
    with pytest.raises(vp.InputError, match="does not pick"):
        cellpose(channels=[0, 0])(np.zeros((2, 8, 8, 8)))
    with pytest.raises(vp.InputError, match="does not pick"):
        cellpose(channels=[2, 1])(np.zeros((8, 8)))


@pytest.mark.parametrize(
    ("image", "options"),
    [
        (lit(DISCS) / 200, {"normalize": False}),
        (lit(DISCS), {"normalize": {"lowhigh": (10, 200)}}),
        (255 - lit(DISCS), {"invert": True}),
        (lit(DISCS) * 1e-9, {}),
        (lit(DISCS).astype(np.int64) + 2**40, {}),
        (np.where(np.arange(120) == 40, np.nan, lit(DISCS)), {}),
        (lit(DISCS), {"normalize": (1, 50)}),  # both percentiles are the background
    ],
)
def test_any_scale_of_intensities_gives_the_same_objects(cellpose, image, options):
    assert same(cellpose(**options)(image), DISCS)


def test_an_empty_volume_has_no_objects(cellpose, tmp_path):
    assert not segmented(np.full((40, 80), 7, np.uint8), tmp_path, cellpose(), block=40).any()


def test_the_defaults_of_cellpose_are_left_alone(cellpose):
    before = dict(cellpose_models().normalize_default)
    cellpose()(lit(DISCS))
    assert cellpose_models().normalize_default == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "cyto9"}, "'cyto9' is neither a file of weights nor a model"),
        ({"model": "no/such/weights"}, "neither a file"),
        ({"model": ""}, "neither a file"),
        ({"model": 3}, "name of a Cellpose model or a path"),
        ({"flow_treshold": 0.5}, "no option 'flow_treshold'.*flow_threshold"),
        ({"model_type": "nuclei"}, "give weights as model="),
        ({"cellprob_threshold": "high"}, "must be a number"),
        ({"max_size_fraction": 0.4}, "fraction of the block"),
        ({"channel_axis": 1}, "vp.open"),
        ({"diameter": 0}, "diameter must be a positive"),
        ({"method": "tiles"}, "one of flows, blocks"),
        ({"batch_size": 0}, "at least 1"),
        ({"gpu": 1}, "True, False or unset"),
        ({"normalize": (99, 1)}, "a low and a higher"),
        ({"normalize": (1, 101)}, "from 0 to 100"),
        ({"normalize": {"tile_norm_blocksize": 64}}, "scaled alike"),
        ({"do_3D": True, "stitch_threshold": 0.5}, "give one"),
    ],
)
def test_mistakes_are_refused_at_once(random_weights, arguments, message):
    with pytest.raises(vp.InputError, match=message):
        vp.Cellpose(**{"model": random_weights} | arguments)


def test_3d_options_are_refused_for_a_plane(cellpose):
    with pytest.raises(vp.InputError, match="do_3D needs a z axis"):
        cellpose(do_3D=True)(lit(DISCS))


def test_a_missing_cellpose_says_what_to_install(monkeypatch):
    def absent(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(importlib.metadata, "version", absent)
    major_version.cache_clear()
    with pytest.raises(vp.InputError, match=r"not installed.*pip install 'cellpose"):
        vp.Cellpose()


def test_files_that_are_not_these_weights_are_refused_before_any_block(random_weights, tmp_path):
    import torch

    (tmp_path / "cut").write_bytes(random_weights.read_bytes()[:2000])
    torch.save({"layer": torch.ones(2)}, tmp_path / "foreign")
    torch.save({"W2" if major_version() == 3 else "output.2.weight": torch.ones(2)}, tmp_path / "version")
    for name, message in {"cut": "is it whole", "foreign": "standard network", "version": "pip"}.items():
        with pytest.raises(vp.InputError, match=message):
            segmented(lit(DISCS), tmp_path, vp.Cellpose(tmp_path / name, diameter=30))
    assert not (tmp_path / "cells.ome.zarr").exists()


def test_weights_that_would_leave_layers_random_are_refused(tmp_path):
    import torch

    state = networks.untrained().state_dict()
    del state[next(key for key, value in state.items() if value.ndim == 4 and key != "W2")]
    torch.save(state, tmp_path / "partial")
    with pytest.raises(vp.InputError, match="for another network"):
        vp.Cellpose(tmp_path / "partial")(lit(DISCS))


@both_methods
def test_other_weights_are_a_change_but_a_moved_file_or_device_is_not(
    uphill_weights, monkeypatch, tmp_path, method
):
    calls = []
    monkeypatch.setattr(
        networks.network_class(), "forward", lambda *call: calls.append(1) or networks.uphill(*call)
    )
    first = segmented(lit(DISCS), tmp_path, vp.Cellpose(uphill_weights, method=method))
    moved = shutil.copy(uphill_weights, tmp_path / "moved")
    assert same(segmented(lit(DISCS), tmp_path, vp.Cellpose(moved, gpu=False, batch_size=2)), first)
    assert len(calls) == 1
    networks.untrained(seed=1).save_model(moved)
    with pytest.raises(vp.StaleOutput, match="weights"):
        segmented(lit(DISCS), tmp_path, vp.Cellpose(moved))


def test_a_worker_refuses_weights_that_changed_during_the_run(random_weights, tmp_path):
    import torch

    model = vp.Cellpose(path := shutil.copy(random_weights, tmp_path / "weights"))
    model.preflight()
    networks.untrained(seed=1).save_model(path)
    with pytest.raises(vp.InputError, match="changed since the run began"):
        model.weights.load(torch.device("cpu"))


def test_the_default_model_is_fetched_once_by_the_run_and_not_by_a_plan(uphill_weights, hub, tmp_path):
    verifying = ssl._create_default_https_context
    model = vp.Cellpose(diameter=30)
    served = shutil.copy(uphill_weights, hub / {3: "cyto3", 4: "cpsam_v2"}[major_version()])
    vp.plan(vp.segment(lit(DISCS), tmp_path / "cells.ome.zarr", model=model))
    assert not (tmp_path / "cache").exists()
    assert same(segmented(lit(DISCS), tmp_path, model), DISCS)
    served.unlink()
    assert same(vp.Cellpose()(lit(DISCS)), DISCS)
    assert ssl._create_default_https_context is verifying


def test_a_failed_download_says_where_to_put_the_weights(hub, tmp_path):
    with pytest.raises(vp.InputError, match=r"could not be fetched.*404.*Copy it to .*cache"):
        segmented(lit(DISCS), tmp_path, vp.Cellpose())
    assert not (tmp_path / "cells.ome.zarr").exists()


@pytest.mark.cellpose(version=3)
def test_without_a_diameter_the_halo_is_the_one_that_the_weights_were_trained_on(tmp_path):
    networks.untrained(diameter=12).save_model(tmp_path / "weights")
    assert vp.Cellpose(tmp_path / "weights").halo((2, 1, 1)) == (6, 12, 12)


def test_gpu_true_without_a_gpu_is_an_error_before_any_block(cellpose, calls, no_gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(vp.InputError, match="gpu=True, but torch"):
        cellpose(gpu=True)(lit(DISCS))
    with pytest.raises(vp.InputError, match="GPU"):
        segmented(lit(DISCS), tmp_path, cellpose(gpu=True))
    assert not calls


def test_an_unset_gpu_says_so_when_torch_cannot_use_the_device(cellpose, no_gpu, monkeypatch, caplog):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with caplog.at_level(logging.WARNING, "volproc"):
        assert same(cellpose()(lit(DISCS)), DISCS)
    assert "Cellpose runs on the CPU" in caplog.text


@pytest.mark.cellpose(version=4)
@both_methods
def test_version_4_runs_in_worker_processes(random_weights, tmp_path, method):
    class Tiny(vp.Cellpose):
        def load(self, context):
            networks.network_class().forward = networks.uphill
            return super().load(context)

    model = Tiny(random_weights, diameter=30, use_bfloat16=False, method=method)
    vp.run(cells := vp.segment(lit(DISCS), tmp_path / "out.zarr", model=model, block=64), workers=2)
    assert same(cells.read(), DISCS)
