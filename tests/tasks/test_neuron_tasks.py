import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import ndimage

import volproc as vp
from tests.affinities import cells, distance
from tests.runs import IMAGE, QUIET, ROOT

pytestmark = [pytest.mark.slow, pytest.mark.cellpose(version=3)]  # Cellpose brings torch


def test_the_unet_in_blocks_equals_its_prediction_for_the_whole_volume(tmp_path):
    import torch

    from tasks.torch_stage import CONTEXT, PredictAffinities, UNet

    torch.manual_seed(0)
    network = UNet()
    for name, weights in network.named_parameters():
        if name.endswith("weight"):  # with the default weights, the output hardly depends on the input
            torch.nn.init.kaiming_normal_(weights)
    torch.save(network.state_dict(), tmp_path / "weights.pt")
    raw = IMAGE[:13, :20, :27]
    stage = PredictAffinities(
        vp.open(raw), tmp_path / "weights.pt", tmp_path / "o.zarr", block=12, needs="cpu"
    )
    vp.run(stage, **QUIET)
    padded = np.pad(raw / np.float32(255), [(CONTEXT, CONTEXT + length % 2) for length in raw.shape])
    whole = network(torch.from_numpy(padded)[None, None])[0, :, :13, :20, :27].detach().numpy()
    assert whole.std(axis=(1, 2, 3)).min() > 1e-3
    np.testing.assert_allclose(stage.outputs[0].read(), whole, atol=1e-5)


def membrane_weights():
    """Weights by which a bright voxel attracts its direct neighbours, and a dark one repels them."""
    from tasks.torch_stage import UNet

    weights = {name: values.zero_() for name, values in UNet().state_dict().items()}
    for layer in ("down.0", "down.2", "up.0", "up.2"):
        weights[f"{layer}.weight"][0, 0, 1, 1, 1] = 1
    weights["head.weight"][:3, 0] = 10
    weights["head.bias"][:3] = -5
    weights["head.bias"][3:] = 0.8  # the long offsets repel very weakly
    return weights


def test_raw_voxels_become_meshed_neurons(tmp_path):
    import torch

    truth = cells((24, 40, 40), 4)
    is_membrane = ndimage.maximum_filter(truth, 3) != ndimage.minimum_filter(truth, 3)
    raw = vp.open(np.where(is_membrane, 20, 230).astype(np.uint8), voxel_size=8, unit="nm")
    vp.run(vp.convert(raw, tmp_path / "raw.zarr"), **QUIET)
    torch.save(membrane_weights(), tmp_path / "weights.pt")
    words = ["raw.zarr", "weights.pt", "out", "--needs=cpu", "--block=24", "--workers=1"]
    script = ROOT / "tasks/raw_to_neurons.py"
    subprocess.run([sys.executable, script, *words], cwd=tmp_path, check=True)
    neurons = vp.open(tmp_path / "out/neurons.ome.zarr").read()
    assert distance(neurons[~is_membrane], truth[~is_membrane]) < 0.01
    assert pd.read_parquet(tmp_path / "out/neurons.parquet")["label"].tolist() == [1, 2, 3, 4]
    assert {f"{label}:0" for label in range(1, 5)} <= set(os.listdir(tmp_path / "out/meshes"))
