"""Cellpose 3 with trained weights, against Cellpose itself on the whole volume."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

import volproc as vp
from tests.flows import assert_like_cellpose, segmented, whole_volume
from tests.networks import DIAMETER
from volproc.algorithms.segmentation.cells import cells, render
from volproc.algorithms.segmentation.seams import seam_score
from volproc.launch.local import devices
from volproc.ops.segment.models.cellpose.installed import cellpose_models

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]
on_cpu = pytest.mark.cellpose(version=3)
# Without the mark `cellpose`, since a machine with no GPU may skip these even in CI.
on_gpu = pytest.mark.skipif(not devices(), reason="there is no GPU")


def whole(weights, image, gpu=False, **options):
    if image.ndim == 3:
        options |= {"z_axis": 0, "do_3D": "stitch_threshold" not in options}
    network = cellpose_models().CellposeModel(gpu=gpu, pretrained_model=str(weights))
    return network.eval(image, channels=[0, 0], **{"diameter": DIAMETER} | options)[0]


def score(
    weights, folder, shape, block, gpu=False, keep=1, squash=1, diameter=DIAMETER, method=None, **options
):
    image = render(cells(shape, diameter, keep, seed=3))[::squash]
    source = vp.open(image, voxel_size=(squash, *[1] * (len(shape) - 1)))
    model = vp.Cellpose(weights, diameter=diameter, gpu=gpu, method=method, **options)
    labels = vp.segment(source, folder / "cells.ome.zarr", model=model, block=block)
    vp.run(labels, workers=0, progress=False)
    expected = whole(weights, image, gpu, anisotropy=squash, diameter=diameter, **options)
    print(found := seam_score(expected, labels.read(), block), expected.max(), "objects")
    return found


@on_cpu
@pytest.mark.parametrize(
    ("shape", "block", "cut"),
    [((384, 384), (96, 96), 100), ((24, 64, 96), (24, 64, 48), 4)],
    ids=["2D", "3D"],
)
def test_by_blocks_at_most_20_in_1000_cut_objects_are_wrong(cellpose_weights, tmp_path, shape, block, cut):
    found = score(cellpose_weights, tmp_path, shape, block, method="blocks")
    assert found.cut >= cut
    assert found.per_thousand <= 20


@on_cpu
@pytest.mark.parametrize(
    ("shape", "squash", "options"),
    [((240, 300), 1, {"diameter": 22}), ((16, 20, 230), 2, {"flow3D_smooth": 1})],
    ids=["2D, resized", "3D, anisotropic"],
)
def test_by_flows_no_object_is_wrong(cellpose_weights, tmp_path, shape, squash, options):
    labels = cells(shape, options.get("diameter", DIAMETER), seed=3)
    image = ((render(labels)[::squash] - 20.0) / 180).astype(np.float32)
    source = vp.open(image, voxel_size=(squash, *[1] * (len(shape) - 1)))
    model = vp.Cellpose(cellpose_weights, gpu=False, normalize=False, **options)
    expected, _ = whole_volume(cellpose_weights, image, anisotropy=squash, **options)
    assert expected.max() > 20
    assert_like_cellpose(segmented(source, tmp_path / "cells.zarr", model, block=50), expected)


@on_cpu
def test_a_block_of_noise_beside_nuclei_has_no_objects(cellpose_weights, tmp_path):
    truth = cells((96, 288), DIAMETER) * (np.arange(288) < 80)
    image, model = render(truth), vp.Cellpose(cellpose_weights, gpu=False)
    assert model(image[:, 192:], voxel_size=1).any()  # scaled alone, the noise has objects
    vp.run(labels := vp.segment(image, tmp_path / "out.zarr", model=model, block=96), workers=0)
    assert labels[:, :80].any() and not labels[:, 96:].any()


@on_cpu
def test_the_command_leaves_no_seams_and_the_audit_agrees(cellpose_weights, tmp_path):
    def volproc(*words):
        command = [sys.executable, "-m", "volproc", *map(str, words)]
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout

    np.save(tmp_path / "raw.npy", image := render(cells((128, 128), DIAMETER, seed=3)))
    flags = ["--model", "cellpose", "--weights", cellpose_weights, "--block", 64]
    volproc("segment", "raw.npy", "cells.ome.zarr", *flags, "--workers", 1)
    found = seam_score(whole(cellpose_weights, image), vp.open(tmp_path / "cells.ome.zarr").read(), (64, 64))
    audit = json.loads(volproc("audit", "cells.ome.zarr", "--json"))
    assert found.cut > 10 and audit["cut"] > 10
    assert found.wrong == audit["wrong"] == 0


@on_gpu
@pytest.mark.parametrize(
    ("shape", "block", "options"),
    [
        ((2048, 2048), (128, 128), {}),
        ((192, 192, 192), (64, 64, 64), {}),
        ((192, 192, 192), (64, 64, 64), {"keep": 0.4}),
        ((192, 192, 192), (32, 64, 64), {"squash": 2}),
        ((192, 192, 192), (64, 64, 64), {"diameter": 23}),
    ],
    ids=["2D", "3D", "sparse", "anisotropic", "resized"],
)
@pytest.mark.parametrize("method", ["flows", "blocks"])
def test_on_a_gpu_at_most_20_in_1000_cut_objects_are_wrong(
    cellpose_weights, tmp_path, shape, block, options, method
):
    assert (
        score(cellpose_weights, tmp_path, shape, block, gpu=True, method=method, **options).per_thousand <= 20
    )


@on_gpu
def test_on_a_gpu_the_flows_are_those_of_the_whole_volume(cellpose_weights, tmp_path):
    image = ((render(cells((240, 100, 460), DIAMETER)) - 20.0) / 180).astype(np.float32)
    flows = vp.flows(
        image, tmp_path / "flows.zarr", model=vp.Cellpose(cellpose_weights, gpu=True, normalize=False)
    )
    vp.run(flows, progress=False)
    np.testing.assert_allclose(flows.read(), whole_volume(cellpose_weights, image, gpu=True)[1], atol=0.05)


@on_gpu
@pytest.mark.parametrize("gpu", [True, None, False])
def test_each_gpu_gets_one_worker_whose_network_is_on_it(cellpose_weights, tmp_path, gpu):
    class Watched(vp.Cellpose):
        def load(self, context):
            for loaded in super().load(context):
                where = f"{loaded.network.cellpose.net.device.type} {os.environ.get('CUDA_VISIBLE_DEVICES')}"
                (tmp_path / f"{os.getpid()}.pid").write_text(where)
                yield loaded

    image = render(cells((256, 256), DIAMETER))
    labels = vp.segment(image, tmp_path / "out.zarr", model=Watched(cellpose_weights, gpu=gpu), block=64)
    vp.run(labels, workers=len(devices()) + 1)
    workers = [file.read_text() for file in tmp_path.glob("*.pid")]
    if gpu is False:
        assert {worker.split()[0] for worker in workers} == {"cpu"}
    else:
        assert len(set(workers)) == len(workers) and set(workers) <= {f"cuda {each}" for each in devices()}
    assert seam_score(whole(cellpose_weights, image, gpu=True), labels.read(), (64, 64)).per_thousand <= 20


@on_gpu
def test_on_a_gpu_one_block_gets_the_labels_that_cellpose_gives(cellpose_weights):
    image = render(cells((64, 64, 64), DIAMETER))
    ours, theirs = vp.Cellpose(cellpose_weights, gpu=True)(image), whole(cellpose_weights, image, gpu=True)
    assert seam_score(theirs, ours, image.shape).wrong == 0
    assert np.mean((ours > 0) != (theirs > 0)) < 1e-4
