"""Cellpose 3 in 3D by both methods, beside `cellpose.contrib` and Cellpose on the whole volume.

All use the tests' weights (tests/networks.py), the same blocks, and their own default halo. The volume has
several tiles along x, and inner blocks along y and x. With a GPU it is larger, and has both along each axis.
"""

import sys
from pathlib import Path

import numpy as np
import zarr

import volproc as vp
from benchmarks import contrib
from benchmarks.harness import measure, show
from tests import networks
from volproc.algorithms.segmentation.cells import cells, render
from volproc.algorithms.segmentation.seams import seam_score
from volproc.launch.local import devices

DIAMETER = int(networks.DIAMETER)
# cellpose.contrib misplaces its labels unless the block is larger than its halo, two diameters.
ON_CPU = {"shape": (40, 120, 240), "block": (40, 40, 80)}
ON_GPU = {"shape": (768, 768, 768), "block": (256, 256, 256)}

# Each script imports this module, which notes the pixels and the seconds of each call of the network.
COUNTER = """
import time

import torch
from cellpose.resnet_torch import CPnet

forward = CPnet.forward


def counted(net, batch):
    wait = torch.cuda.synchronize if batch.is_cuda else lambda: None
    wait()
    started = time.perf_counter()
    result = forward(net, batch)
    wait()
    with open("calls.txt", "a") as file:
        print(batch[:, 0].numel(), time.perf_counter() - started, file=file)
    return result


CPnet.forward = counted
"""

WHOLE = """
import sys

import counter
import zarr
from cellpose.models import CellposeModel

weights, diameter, gpu = sys.argv[1], int(sys.argv[2]), sys.argv[3] == "1"
model = CellposeModel(gpu=gpu, pretrained_model=weights)
image = zarr.open("raw.zarr", mode="r")[:]
labels = model.eval(image, diameter=diameter, do_3D=True, z_axis=0, channels=[0, 0])[0]
zarr.create_array("whole.zarr", data=labels)
"""

VOLPROC = """
import sys

import volproc as vp


class Counted(vp.Cellpose):
    def load(self, context):
        import counter

        return super().load(context)


method, weights, diameter, gpu, workers, *block = *sys.argv[1:3], *map(int, sys.argv[3:])
model = Counted(weights, diameter=diameter, gpu=bool(gpu), method=method)
report = vp.run(vp.segment("raw.zarr", f"{method}.zarr", model=model, block=block), workers=workers)
stage = next(stage for stage in report.stages if stage.name in ("network", "predict"))
print(stage.total / stage.rate)
"""

CONTRIB = """
import sys

import counter
from cellpose.contrib.distributed_segmentation import distributed_eval

if __name__ == "__main__":
    weights, diameter, gpu, workers, *block = sys.argv[1], *map(int, sys.argv[2:])
    distributed_eval(
        input_zarr=zarr.open("raw.zarr", "r"),
        blocksize=block,
        write_path="contrib.zarr",
        model_kwargs={"pretrained_model": weights, "gpu": bool(gpu)},
        eval_kwargs={"diameter": diameter, "do_3D": True, "z_axis": 0, "channels": [0, 0]},
        cluster_kwargs=CLUSTER | {"n_workers": workers},
    )
"""


def main(scratch: Path, sizes=None):
    """With a GPU, each tool runs one network on it. Otherwise it has two workers on the CPU."""
    gpu = bool(devices())
    shape, block = (sizes or (ON_GPU if gpu else ON_CPU)).values()
    weights = networks.trained()
    zarr.create_array(scratch / "raw.zarr", data=_image(shape), chunks=block)
    for name, script in {"counter": COUNTER, "whole": WHOLE, "ours": VOLPROC}.items():
        (scratch / f"{name}.py").write_text(script)

    common = [weights, DIAMETER, int(gpu)]
    runs = {
        "flows": lambda: measure([sys.executable, "ours.py", "flows", *common, 2, *block], cwd=scratch),
        "blocks": lambda: measure([sys.executable, "ours.py", "blocks", *common, 2, *block], cwd=scratch),
        "whole": lambda: measure([sys.executable, "whole.py", *common], cwd=scratch),
        "contrib": lambda: contrib.measure_script(scratch, CONTRIB, *common, 1 if gpu else 2, *block),
    }
    usages, calls = {}, {}
    for name, run in runs.items():
        usages[name] = run()
        calls[name] = np.loadtxt(scratch / "calls.txt", ndmin=2).sum(axis=0)
        (scratch / "calls.txt").unlink()
    show(f"Cellpose 3 in 3D on the {'GPU' if gpu else 'CPU'}: {shape} in blocks of {block}", usages)

    whole = vp.open(scratch / "whole.zarr").read()
    for name, (pixels, seconds) in calls.items():
        score = seam_score(whole, vp.open(scratch / f"{name}.zarr").read(), block)
        print(
            f"{name}: {score.wrong} wrong of {score.cut} cut objects; "
            f"{pixels / whole.size:.2f} network pixels a voxel; {seconds:.1f} s inside the network"
        )
    stage_seconds = float(usages["flows"].output)
    print(f"flows: the network stage took {stage_seconds:.1f} s, with the start of its workers")


def _image(shape):
    """Generated cells. A large volume repeats a part, since generating takes much memory."""
    part = render(cells(np.minimum(shape, 256).tolist(), DIAMETER, seed=7))
    return np.pad(part, [(0, missing) for missing in np.subtract(shape, part.shape)], "symmetric")
