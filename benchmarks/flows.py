"""The two steps of Cellpose apart, on one core, with Cellpose 3 and the tests' weights.

1. Following flows, beside Cellpose's own code.
2. The network stage on a small volume: its share of time inside the network.
3. The network stage on blocks of the largest size: its memory, and its time besides the network.
   A real network would take hours for those on a CPU, so a stand-in returns a tile that it computed once.
"""

import contextlib
import math
import subprocess
import sys
import time
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import zarr

import volproc as vp
from tests import networks
from volproc.algorithms.segmentation.cells import cells, render
from volproc.algorithms.segmentation.seams import seam_score
from volproc.engine.worker.attempt import Attempt
from volproc.memory import peak_memory, resident_memory

SHAPES = {"2D": (400, 400), "3D": (48, 64, 64)}
SHARES_OF_CELLS = (1, 0.1)
LARGE_SHAPE = (2048, 2048, 2048)
LARGE_BLOCKS = 2  # that are computed of it


def main(scratch: Path):
    import torch

    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "Sparse invariant checks")
    for name, shape in SHAPES.items():
        for keep in SHARES_OF_CELLS:
            _small_volume(scratch / f"{name}-{keep}", name, shape, keep)
    # In a process of its own, for the peak of its memory.
    subprocess.run([sys.executable, "-m", __name__, scratch], check=True)


def _model():
    return vp.Cellpose(networks.trained(), gpu=False, normalize={"lowhigh": (20, 200)})


def _small_volume(folder, name, shape, keep):
    from cellpose import dynamics

    image = render(cells(shape, networks.DIAMETER, keep, seed=3))
    labels = vp.segment(image, folder / "cells.zarr", model=_model())
    stage_seconds, inside_seconds = _run_network_stage(labels, networks.network_class().forward)
    stored = sum(file.stat().st_size for file in folder.glob("**/shares.zarr/**/*") if file.is_file())
    flows = vp.flows(image, folder / "flows.zarr", model=_model())
    vp.run(flows, workers=0, progress=False)
    array = flows.read()

    ours, our_seconds = _timed(lambda: vp.FollowFlows(min_size=0)(array))
    options = {"do_3D": name == "3D", "min_size": -1}
    theirs, their_seconds = _timed(
        lambda: dynamics.resize_and_compute_masks(array[:-1], array[-1], **options)
    )
    print(
        f"{name} {shape}, {np.mean(theirs > 0):.0%} foreground: {stored / image.size:.1f} bytes a voxel; "
        f"{inside_seconds / stage_seconds:.1%} of the network stage inside the network; "
        f"following {our_seconds:.3f} CPU s, Cellpose {their_seconds:.3f}; "
        f"{seam_score(theirs, ours, shape).wrong} wrong of {theirs.max()} objects",
        flush=True,
    )


def _large_volume(folder):
    import torch

    torch.set_num_threads(1)
    plane = render(cells((224, 224), networks.DIAMETER, seed=3))
    network = networks.untrained()
    network.load_model(networks.trained())
    with torch.inference_mode():
        result = network.eval()(torch.tensor(np.array([[(plane - 20.0) / 180, 0 * plane]], np.float32)))[0]
    raw = zarr.create_array(
        folder / "raw.zarr", shape=(2, *LARGE_SHAPE), dtype="uint8", fill_value=100, chunks=(1, 128, 128, 128)
    )

    labels = vp.segment(vp.open(raw, axes="czyx"), folder / "cells.zarr", model=_model())
    network_stage = vp.plan(labels).stages[0]
    memory_before = resident_memory()
    seconds, _ = _run_network_stage(
        labels, lambda _, batch: (result.expand(len(batch), -1, -1, -1),), LARGE_BLOCKS
    )
    voxels = math.prod(LARGE_SHAPE) * LARGE_BLOCKS / network_stage.blocks
    print(
        f"{LARGE_SHAPE} with 2 channels, in {network_stage.blocks} blocks of {network_stage.block}: "
        f"{(peak_memory() - memory_before) / 1e9:.2f} GB beside the network, "
        f"and {seconds / voxels * 1e9:.0f} CPU ns a voxel outside it"
    )


def _run_network_stage(result, forward, blocks=math.inf):
    """Run a result with this `forward`, until its network stage ends or has done `blocks`.

    Return the CPU seconds from the stage's first block to its end, and those inside the network.
    """
    begin = Attempt.begin
    times = {"inside": 0.0}

    def timed_forward(net, batch):
        started = time.process_time()
        outputs = forward(net, batch)
        times["inside"] += time.process_time() - started
        return outputs

    def timed_begin(attempt):
        if attempt.context.stage.name != "network" or attempt.block.index >= blocks:
            raise KeyboardInterrupt
        times.setdefault("first", time.process_time())
        return begin(attempt)

    with (
        mock.patch.object(networks.network_class(), "forward", timed_forward),
        mock.patch.object(Attempt, "begin", timed_begin),
        contextlib.suppress(KeyboardInterrupt),
    ):
        vp.run(result, workers=0, progress=False)
    return time.process_time() - times["first"], times["inside"]


def _timed(function):
    """The result, and the least CPU time of two calls."""
    times = []
    for _ in range(2):
        started = time.process_time()
        result = function()
        times.append(time.process_time() - started)
    return result, min(times)


if __name__ == "__main__":
    _large_volume(Path(sys.argv[1]))
