"""Cellpose 3 in 3D, beside `cellpose.contrib`: the same weights and blocks, and each tool's default halo.

The weights are the tests' (tests/networks.py), and the reference is Cellpose on the whole volume.
"""

import sys
from pathlib import Path

import zarr

import volproc as vp
from benchmarks import contrib
from benchmarks.harness import measure, show
from tests import networks
from volproc.algorithms.segmentation.cells import cells, render
from volproc.algorithms.segmentation.seams import seam_score
from volproc.graph.grid import Grid

# cellpose.contrib misplaces its labels unless the block is larger than its halo, two diameters.
SHAPE, BLOCK, DIAMETER = (40, 80, 80), (40, 40, 40), int(networks.DIAMETER)

CONTRIB = """
import sys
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


def main(scratch: Path, shape=SHAPE, block=BLOCK, gpu=False):
    """With `gpu`, each tool gets one worker on it; else two on the CPU."""
    from cellpose.models import CellposeModel

    weights, image, workers = networks.trained(), render(cells(shape, DIAMETER, seed=7)), 1 if gpu else 2
    zarr.create_array(scratch / "raw.zarr", data=image, chunks=block)

    flags = {"model": "cellpose", "weights": weights, "diameter": DIAMETER, "workers": workers}
    flags["block"] = ",".join(map(str, block))
    ours = [sys.executable, "-m", "volproc", "segment", "raw.zarr", "volproc.zarr"]
    ours += ["--gpu" if gpu else "--no-gpu", *(f"--{name}={value}" for name, value in flags.items())]
    usages = {
        "volproc": measure(ours, cwd=scratch),
        "contrib": contrib.measure_script(scratch, CONTRIB, weights, DIAMETER, int(gpu), workers, *block),
    }
    show(f"Cellpose 3 in 3D on the {'GPU' if gpu else 'CPU'}: {shape} in blocks of {block}", usages)

    network = CellposeModel(gpu=gpu, pretrained_model=str(weights))
    whole = network.eval(image, diameter=DIAMETER, do_3D=True, z_axis=0, channels=[0, 0])[0]
    for name, halo in {"volproc": DIAMETER, "contrib": 2 * DIAMETER}.items():
        score = seam_score(whole, vp.open(scratch / f"{name}.zarr").read(), block)
        print(
            f"{name}: {score.wrong} wrong of {score.cut} cut objects ({score.per_thousand:.0f} per 1,000); "
            f"{Grid(shape, block).overhead((halo,) * 3):.2f} voxels through the network per output voxel"
        )
