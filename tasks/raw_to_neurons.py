"""From the raw voxels of electron microscopy to meshed neurons, in one run that can be stopped at any time.

    python tasks/raw_to_neurons.py raw.ome.zarr weights.pt results/

GPU workers predict affinities with the U-Net of torch_stage.py. CPU workers turn them into neurons, and
measure and mesh those. With another --min-size and --on-change redo, the network does not run again.
"""

import shlex

from torch_stage import OFFSETS, PredictAffinities, argument_parser

import volproc as vp

STRIDES = [1] * 3 + [2] * 6  # the long offsets mostly repel, and an eighth of them is enough

if __name__ == "__main__":
    parser = argument_parser(__doc__, "folder")
    parser.add_argument("--min-size", type=int, default=500, help="drop objects of fewer voxels")
    parser.add_argument("--on-change", choices=["refuse", "redo", "keep"], default="refuse")
    args = parser.parse_args()
    folder = args.folder

    raw = vp.open(args.raw)
    network = PredictAffinities(
        raw, args.weights, folder / "affinities.ome.zarr", block=args.block, needs=args.needs
    )
    model = vp.MutexWatershed(OFFSETS, strides=STRIDES)
    neurons = vp.segment(network.outputs[0], folder / "neurons.ome.zarr", model=model, min_size=args.min_size)
    table = vp.measure(neurons, folder / "neurons.parquet")
    meshes = vp.mesh(neurons, folder / "meshes", simplify=10)
    vp.run(table, meshes, workers=args.workers, on_change=args.on_change)
    print(
        "To look at them:", shlex.join(["volproc", "view", args.raw, neurons.path, table.path, meshes.path])
    )
