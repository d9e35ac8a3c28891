"""What a run of the two steps keeps, stores, refuses and says."""

import importlib.metadata
import json
import logging
import shutil
from collections import namedtuple
from functools import partial

import numpy as np
import pytest
from click.testing import CliRunner

import volproc as vp
from tests import networks
from tests.flows import assert_like_cellpose, segmented, whole_volume
from tests.networks import hills
from tests.runs import QUIET
from volproc.algorithms.labels import renumber
from volproc.cli import main
from volproc.engine.worker.attempt import Attempt
from volproc.ops.segment.models.cellpose.installed import cellpose_models

pytestmark = pytest.mark.cellpose
slow = partial(pytest.param, marks=pytest.mark.slow)
IMAGE = hills((70, 260), keep=0.7)
REDO = {"on_change": "redo"}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "cells.ome.zarr"


def stage_names(result, **options):
    return [stage.name for stage in vp.plan(result, **options).stages]


def volproc(*words):
    result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


class InWorkers(vp.Cellpose):
    """Has `networks.climbing` for its network in worker processes too."""

    def load(self, context):
        networks.network_class().forward = networks.climbing
        return super().load(context)


def test_new_mask_options_blocks_and_halos_run_no_network(cellpose, batches, out, tmp_path):
    model = partial(cellpose, normalize=(0, 100))
    first = segmented(IMAGE, out, model())
    changed = model(cellprob_threshold=-2, flow_threshold=0.3, niter=50, min_size=100, batch_size=2)
    expected = segmented(IMAGE, tmp_path / "fresh.zarr", changed)
    batches.clear()

    with pytest.raises(vp.StaleOutput, match="cellprob_threshold"):
        segmented(IMAGE, out, changed)
    assert np.array_equal(segmented(IMAGE, out, changed, REDO, block=50, halo=9), expected)
    assert not np.array_equal(first, expected)
    assert not batches


@pytest.mark.slow
def test_only_a_threshold_in_the_dropped_background_runs_the_network_again(
    cellpose, random_weights, batches, out
):
    segmented(IMAGE, out, cellpose())
    with pytest.raises(vp.StaleOutput, match="cannot be kept"):
        segmented(IMAGE, out, cellpose(cellprob_threshold=-4.5), {"on_change": "keep"})
    for threshold, runs_network in [(-4.5, True), (0, False), (-4.4, False)]:
        expected, _ = whole_volume(random_weights, IMAGE, cellprob_threshold=threshold)
        batches.clear()
        assert_like_cellpose(segmented(IMAGE, out, cellpose(cellprob_threshold=threshold), REDO), expected)
        assert bool(batches) == runs_network


@pytest.mark.slow
def test_a_new_threshold_needs_no_gpu_worker(cellpose, random_weights, out, monkeypatch):
    segmented(IMAGE, out, cellpose())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    found = segmented(IMAGE, out, cellpose(gpu=True, cellprob_threshold=2), REDO | {"workers": 1})
    assert_like_cellpose(found, whole_volume(random_weights, IMAGE, cellprob_threshold=2)[0])


@pytest.mark.slow
@pytest.mark.cellpose(version=3)
def test_workers_and_a_stop_in_each_step_change_no_label(
    cellpose, random_weights, batches, out, tmp_path, monkeypatch
):
    image = hills((600, 800), keep=0.3)
    expected = segmented(image, tmp_path / "serial.zarr", cellpose())
    all_tiles = sum(shape[0] for shape in batches)
    model = InWorkers(random_weights, normalize=False, batch_size=3)
    assert np.array_equal(segmented(image, tmp_path / "two.zarr", model, {"workers": 2}, block=200), expected)

    commit, stops = Attempt.commit, ["network", "follow"]

    def stopping(attempt):
        commit(attempt)
        if stops and attempt.context.stage.name == stops[0]:
            del stops[0]
            raise KeyboardInterrupt

    monkeypatch.setattr(Attempt, "commit", stopping)
    batches.clear()
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            segmented(image, out, cellpose(), block=300)
    assert np.array_equal(segmented(image, out, cellpose(), block=300), expected)
    assert sum(shape[0] for shape in batches) == all_tiles


@pytest.mark.slow
def test_lost_chunks_of_flows_are_computed_again(cellpose, out):
    expected = segmented(IMAGE, out, cellpose())
    [chunks] = out.parent.glob("*.volproc/stages/network-*/shares.zarr/c")
    shutil.rmtree(chunks / "2")
    assert np.array_equal(segmented(IMAGE, out, cellpose(niter=201), REDO), expected)


def test_batches_are_full_across_planes(cellpose, batches, out):
    segmented(hills((20, 30, 30)), out, cellpose(batch_size=7))
    assert [shape[0] for shape in batches] == [7, 7, 6] + 2 * [7, 7, 7, 7, 2]


def test_an_output_by_blocks_stays_so_until_it_is_overwritten(cellpose, out, caplog):
    segmented(IMAGE, out, cellpose(method="blocks"), block=130)
    unset = vp.segment(IMAGE, out, model=cellpose(), block=130)
    assert vp.run(unset, **QUIET).computed == 0
    with caplog.at_level(logging.WARNING, "volproc"):
        segmented(IMAGE, out, cellpose(cellprob_threshold=1), REDO, block=130)
    assert "overwrite=True" in caplog.text
    assert "predict" in stage_names(unset, **REDO)
    with pytest.raises(vp.StaleOutput):
        segmented(IMAGE, out, cellpose(cellprob_threshold=1, method="flows"), block=130)

    table = vp.measure(unset, out.parent / "cells.csv")
    assert "network" in stage_names(table, overwrite=True)  # as a stale input that is replaced
    report = vp.run(unset, overwrite=True, **QUIET)
    assert {"network", "follow"} <= {stage.name for stage in report.stages}
    assert vp.run(unset, **QUIET).computed == 0


@pytest.mark.slow
def test_an_option_that_only_blocks_honour_is_named(cellpose, out, caplog):
    model = partial(cellpose, diameter=20, resample=False)
    with caplog.at_level(logging.WARNING, "volproc"):
        assert np.array_equal(segmented(IMAGE, out, model()), model(method="blocks")(IMAGE))
    assert "cannot honour resample=False" in caplog.text
    with pytest.raises(vp.InputError, match="cannot honour resample=False"):
        vp.segment(IMAGE, out, model=model(method="flows"))
    with pytest.raises(vp.InputError, match="resample=False"):
        vp.flows(IMAGE, out, model=model())
    assert "network" in stage_names(
        vp.segment(IMAGE, out.parent / "same.zarr", model=cellpose(resample=False))
    )


@pytest.mark.parametrize("model", [vp.Threshold(), "blocks"])
def test_only_cellposes_network_gives_flows(cellpose, out, model):
    with pytest.raises(vp.InputError, match=r"must be vp\.Cellpose|stores no flows"):
        vp.flows(IMAGE, out, model=cellpose(method=model) if model == "blocks" else model)


def test_flows_that_are_smoothed_are_not_smoothed_again(cellpose, out):
    flows = vp.flows(np.ones((8, 8, 8)), out.parent / "flows.zarr", model=cellpose(flow3D_smooth=1))
    vp.segment(flows, out, model=vp.FollowFlows(flow3D_smooth=1))
    with pytest.raises(vp.InputError, match="already"):
        vp.segment(flows, out, model=vp.FollowFlows(flow3D_smooth=2))


@pytest.mark.parametrize(("keep", "most_bytes"), [(1, 9), (0.08, 3)])
@pytest.mark.parametrize("shape", [(300, 500), slow((40, 60, 480))])
def test_stored_flows_are_small_and_within_the_plans_figure(cellpose, out, shape, keep, most_bytes):
    cells = vp.segment(hills(shape, keep=keep), out, model=cellpose(niter=1))
    planned = vp.plan(cells)
    vp.run(cells, **QUIET)
    stored = sum(
        file.stat().st_size for file in out.parent.glob("*.volproc/stages/network-*/**/*") if file.is_file()
    )
    assert stored <= most_bytes * np.prod(shape)
    assert stored <= 1.1 * sum(stage.disk for stage in planned.stages) <= 1.1 * 9 * np.prod(shape)
    assert "disk: stage network keeps up to" in str(planned)


def test_a_run_warns_if_the_flows_may_not_fit(cellpose, out, monkeypatch, caplog):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    with caplog.at_level(logging.WARNING, "volproc"):
        segmented(IMAGE, out, cellpose())
        assert "may not fit" in caplog.text
        caplog.clear()
        segmented(IMAGE, out, cellpose(cellprob_threshold=1), REDO)
    assert "may not fit" not in caplog.text


def test_the_networks_memory_does_not_grow_with_the_volume(cellpose, out):
    import zarr

    network_bytes = cellpose().network_memory()
    for side, diameter in [(2000, 30), (20000, 30), (20000, 120), (5000, 8)]:
        volume = zarr.create_array(
            out.parent / f"{side}-{diameter}.zarr", shape=(side,) * 3, dtype="u2", chunks=(128,) * 3
        )
        stages = vp.plan(vp.segment(volume, out, model=cellpose(diameter=diameter))).stages
        [network] = [stage for stage in stages if stage.name == "network"]
        assert network.memory - network_bytes < 4e9


@pytest.mark.slow
def test_cellpose_is_left_unpatched_and_shows_no_progress_bar(cellpose, out, capfd):
    from cellpose import transforms, utils

    originals = transforms.get_pad_yx, utils.trange
    for method in ("flows", "blocks"):
        model = cellpose(stitch_threshold=0.3, method=method, niter=20)
        segmented(hills((3, 30, 60)), out, model, {"overwrite": True}, block=(3, 30, 30), halo=8)
    assert (transforms.get_pad_yx, utils.trange) == originals
    assert not capfd.readouterr().err


@pytest.mark.slow
def test_a_preview_has_the_runs_labels_from_only_the_tiles_that_it_needs(cellpose, batches, out):
    image = hills((100, 1300), keep=0.7)
    labels = segmented(image, out, cellpose(), block=100)
    all_tiles = sum(shape[0] for shape in batches)
    batches.clear()
    seen = vp.preview(image, model=cellpose(), block=100, at=(0, 650))
    assert np.array_equal(seen.labels, renumber(labels[seen.crop])[0])
    assert 0 < sum(shape[0] for shape in batches) < all_tiles / 2


@pytest.mark.slow
def test_a_sweep_runs_the_network_once_for_each_diameter(cellpose, batches):
    tiles = 0
    for diameter in (20, 30):
        vp.preview(IMAGE, model=cellpose(diameter=diameter))
        tiles += sum(shape[0] for shape in batches)
        batches.clear()
    swept = vp.preview(
        IMAGE, model=cellpose(), sweep={"cellprob_threshold": [-4, 0, 4], "diameter": [20, 30]}
    )
    assert sum(shape[0] for shape in batches) == tiles
    for options, seen in zip(swept.options, swept.previews, strict=True):
        assert_like_cellpose(seen.labels, cellpose(**options, method="flows")(IMAGE))


@pytest.mark.slow
def test_the_commands_take_the_two_steps(random_weights, batches, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("raw.npy", IMAGE)
    network = ["--weights", random_weights, "--eval", "normalize=False"]
    running = ["--workers", 0, "--no-progress"]
    volproc("segment", "raw.npy", "cells.zarr", "--model", "cellpose", *network, "--block", 40, *running)
    volproc("flows", "raw.npy", "flows.ome.zarr", *network, *running)
    following = ["--model", "follow-flows", "--eval", "flow_threshold=0.4", "--block", 40]
    volproc("segment", "flows.ome.zarr", "followed.zarr", *following, *running)
    assert np.array_equal(vp.open("followed.zarr").read(), vp.open("cells.zarr").read())
    by_blocks = ["--model", "cellpose", *network, "--method", "blocks", "--dry-run"]
    assert "predict" in volproc("segment", "raw.npy", "other.zarr", *by_blocks)
    assert "flow_threshold" in volproc(
        "preview", "flows.ome.zarr", *following, "--sweep", "flow_threshold=0.1,None"
    )

    batches.clear()
    audits = [
        json.loads(volproc("audit", name, "--json", "--windows", 3))
        for name in ("cells.zarr", "followed.zarr")
    ]
    assert not batches
    volproc("clean", "cells.zarr")
    audits.append(json.loads(volproc("audit", "cells.zarr", "--json", "--windows", 3)))
    assert batches
    assert [(audit["cut"] > 0, audit["wrong"]) for audit in audits] == 3 * [(True, 0)]


@pytest.mark.cellpose(version=4)
@pytest.mark.parametrize(
    ("release", "shape", "options"),
    [
        ("4.0.1", (8, 8, 8), {"anisotropy": 2}),
        ("4.0.4", (8, 8, 8), {"anisotropy": 2}),
        ("4.0.6", (8, 8), {}),
        ("4.0.8", (8, 8, 8), {"resample": False}),
        ("4.1.1", (8, 8, 8), {"resample": False}),
    ],
)
def test_releases_that_are_known_to_fail_are_refused(cellpose, out, monkeypatch, release, shape, options):
    real = importlib.metadata.version
    monkeypatch.setattr(
        importlib.metadata, "version", lambda name: release if name == "cellpose" else real(name)
    )
    monkeypatch.setattr(np, "__version__", "2.4.0")
    with pytest.raises(vp.InputError, match=f"Cellpose {release} .*pip install"):
        vp.segment(np.ones(shape), out, model=cellpose(**options))
    vp.segment(np.ones((8, 8, 8)), out, model=cellpose())


@pytest.mark.cellpose(version=4)
def test_new_outputs_use_float32_on_a_cpu_and_those_of_the_first_release_do_not(
    random_weights, out, monkeypatch
):
    types = []

    def forward(net, batch):
        types.append(str(batch.dtype))
        return networks.climbing(net, batch)

    monkeypatch.setattr(networks.network_class(), "forward", forward)
    model = partial(vp.Cellpose, random_weights, gpu=False, niter=5)
    for method in ("flows", "blocks"):
        segmented(IMAGE, out, model(method=method), {"overwrite": True})
    assert set(types) == {"torch.float32"}

    attributes = json.loads((out / "zarr.json").read_text())
    del attributes["attributes"]["volproc"]["recipe"]["predict"]["float32 on CPUs"]
    (out / "zarr.json").write_text(json.dumps(attributes))
    assert vp.run(vp.segment(IMAGE, out, model=model()), **QUIET).computed == 0
    segmented(IMAGE, out, model(niter=6), REDO)
    assert types[-1] == "torch.bfloat16"


@pytest.mark.cellpose(version=3)
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("method", ["flows", "blocks"])
def test_weights_for_one_or_three_channels_work(batches, tmp_path, out, channels, method):
    networks.network_class()([channels, 32, 64, 128, 256], 3, sz=3).save_model(tmp_path / "weights")
    image = np.stack([IMAGE, IMAGE[::-1], IMAGE[:, ::-1], IMAGE])
    model = vp.Cellpose(tmp_path / "weights", diameter=25, method=method)
    assert segmented(vp.open(image[:channels], axes="cyx"), out, model).max() > 10
    assert {shape[1] for shape in batches} == {channels}
    with pytest.raises(vp.InputError, match=f"at most {channels} channel"):
        vp.segment(vp.open(image[: channels + 1], axes="cyx"), out, model=model)


@pytest.mark.cellpose(version=3)
@pytest.mark.parametrize("name", ["nuclei", "cyto3"])
def test_a_pretrained_name_loads_the_checked_file_at_its_own_scale(batches, tmp_path, out, monkeypatch, name):
    network = networks.untrained()
    network.diam_labels.data[:] = 23
    (home := tmp_path / "driver").mkdir()
    network.save_model(home / {"nuclei": "nucleitorch_0", "cyto3": "cyto3"}[name])
    monkeypatch.setattr(cellpose_models(), "MODEL_DIR", home)
    expected, _ = whole_volume(name, IMAGE)
    model = vp.Cellpose(name, normalize=False)

    monkeypatch.setattr(cellpose_models(), "MODEL_DIR", tmp_path / "worker")
    monkeypatch.setattr("cellpose.utils.download_url_to_file", pytest.fail)
    assert_like_cellpose(segmented(IMAGE, out, model), expected)
    assert_like_cellpose(model(IMAGE), expected)
