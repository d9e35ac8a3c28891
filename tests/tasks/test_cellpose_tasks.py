"""The Cellpose scripts in tasks/, run as a user runs them."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage

import volproc as vp
from tests.networks import DIAMETER
from volproc.algorithms.segmentation.cells import cells, render
from volproc.algorithms.segmentation.seams import seam_score

pytestmark = [pytest.mark.slow, pytest.mark.cellpose(version=3), pytest.mark.timeout(1200)]
TASKS = Path(__file__).parents[2] / "tasks"


@pytest.fixture
def task(cellpose_weights, tmp_path):
    """Runs a script on two channels, and compares its labels with those of the whole image."""
    bodies = render(cells((96, 128), DIAMETER, seed=3))
    nuclei = np.zeros_like(bodies)  # the network was trained without any, so they stay far from the faces
    nuclei[90:92, 120:122] = 100
    image = np.stack([nuclei, bodies])
    stored = vp.convert(vp.open(image, axes="cyx"), tmp_path / "raw.ome.zarr")
    vp.run(stored, workers=0, progress=False)
    smooth = ndimage.gaussian_filter(image[::-1].astype(np.float32), (0, 0.5, 0.5), truncate=3)
    expected = vp.Cellpose(cellpose_weights, gpu=False)(smooth, voxel_size=(1, 1))

    def run(script, *flags):
        words = ["raw.ome.zarr", "raw.ome.zarr", "cells.ome.zarr", "--channels", 1, 0, "--sigma", 0.5]
        words += ["--diameter", DIAMETER, "--weights", cellpose_weights, "--block", 64, *flags]
        subprocess.run([sys.executable, TASKS / script, *map(str, words)], cwd=tmp_path, check=True)
        score = seam_score(expected, vp.open(tmp_path / "cells.ome.zarr").read(), (64, 64))
        assert (score.cut > 5, score.wrong) == (True, 0)
        [statistics] = tmp_path.glob("cells.ome.zarr.volproc/stages/*/statistics.json")
        assert json.loads(statistics.read_text())["percentiles"][1] == pytest.approx(
            [0, smooth[1].max()], 0.01
        )

    return run


def test_two_channels_give_the_labels_of_the_whole_image(task):
    task("cellpose_two_channels.py", "--workers", 1)


@pytest.mark.mongo
@pytest.mark.slurm
def test_the_same_runs_on_slurm_with_mongodb(task, slurm, mongod):
    jobs = ["--gpu-jobs", 0, "--cpu-jobs", 1, "--cpus", 1, "--memory", "3G"]
    task("cellpose_on_slurm.py", "--db", mongod.url, "--host", "127.0.0.1", *jobs)
