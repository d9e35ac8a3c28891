"""The mutex watershed in blocks, beside mwatershed on the whole volume: accuracy, and then time and memory.

The real neurons need the folder VOLPROC_TEST_DATA. The timed volume has 256³ voxels and nine offsets.
"""

import os
import sys
from pathlib import Path

import h5py
import numpy as np
import zarr
from scipy import ndimage

import volproc as vp
from benchmarks.harness import measure, show
from tests.affinities import BIAS, OFFSETS, STRIDES, affinities_of, cells, distance, whole_volume

SIDE, WORKERS = 256, 2
STEPS = np.array(OFFSETS).tolist()

WHOLE = f"""
import mwatershed, numpy as np, zarr
weights = zarr.open("affinities.zarr", mode="r")[...] + np.reshape({BIAS}, (-1, 1, 1, 1))
labels = mwatershed.agglom(weights, {STEPS}, strides={STRIDES})
zarr.create_array("whole.zarr", data=labels, chunks=(64,) * 3)
"""
BLOCKS = f"""
import volproc as vp
model = vp.MutexWatershed({STEPS}, strides={STRIDES})
labels = vp.segment(vp.open("affinities.zarr", axes="czyx"), "blocks.zarr", model=model)
vp.run(labels, workers={WORKERS})
"""


def from_boundaries(probability):
    """Two voxels belong together if no boundary lies on the line between them."""
    channels = []
    for offset in np.array(OFFSETS):
        length = offset.max()
        highest = ndimage.maximum_filter1d(
            probability, length + 1, offset.argmax(), origin=-((length + 1) // 2)
        )
        channels.append(1 - highest)
    return np.stack(channels)


def score(name, affinities, truth, out, block=64):
    model = vp.MutexWatershed(OFFSETS, strides=STRIDES)
    labels = vp.segment(vp.open(affinities, axes="czyx"), out, model=model, block=block)
    vp.run(labels, workers=0, progress=False, overwrite=True)
    found = labels.read()
    whole = whole_volume(affinities / 255 if affinities.dtype == np.uint8 else affinities)
    known = truth != 0
    figures = (
        distance(found, whole),
        distance(found[known], truth[known]),
        distance(whole[known], truth[known]),
    )
    print(f"{name:42}" + "".join(f"{each:18.4f}" for each in figures), flush=True)


def accuracy(scratch):
    print(f"\n{'Variation of information, bits':42}   blocks to whole   blocks to truth    whole to truth")
    out = scratch / "out.zarr"
    truth = cells((128,) * 3, 150)
    for noise in (0.08, 0.2):
        affinities = affinities_of(truth, noise=noise)
        score(f"generated, noise {noise}", affinities, truth, out)
    score("the same, as uint8", np.round(affinities * 255).astype(np.uint8), truth, out)
    if "VOLPROC_TEST_DATA" not in os.environ:
        print("the real neurons are left out: set VOLPROC_TEST_DATA")
        return
    folder = Path(os.environ["VOLPROC_TEST_DATA"], "em")
    with h5py.File(folder / "neurons.h5") as neurons, h5py.File(folder / "boundaries.h5") as boundaries:
        truth, probability = neurons["stack"][...], boundaries["stack"][...]
    score("real neurons, noise 0.2", affinities_of(truth, noise=0.2), truth, out)
    predicted = from_boundaries(probability)
    score("real neurons, predicted boundaries", predicted, truth, out)
    untied = 0.999 * predicted + 0.001 * np.random.default_rng(0).random(predicted.shape)
    score("the same, with ties broken", untied, truth, out)


def speed(scratch, side=SIDE):
    affinities = affinities_of(cells((side,) * 3, 1200), noise=0.08)
    zarr.create_array(scratch / "affinities.zarr", data=affinities, chunks=(1, 64, 64, 64))
    del affinities
    usages = {
        "volproc": measure([sys.executable, "-c", BLOCKS], cwd=scratch),
        "mwatershed": measure([sys.executable, "-c", WHOLE], cwd=scratch),
    }
    show(f"Mutex watershed of {side}³ voxels, {WORKERS} workers", usages)
    found, whole = (vp.open(scratch / name).read() for name in ("blocks.zarr", "whole.zarr"))
    print(f"They differ by {distance(found, whole):.4f} bits")


def main(scratch: Path) -> None:
    accuracy(scratch)
    speed(scratch)
